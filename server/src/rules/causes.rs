//! Groups failed units by what went wrong.

use std::cmp::Reverse;

use gleaner_protocol::jobs::Failure;
use gleaner_protocol::units::Cause;
use gleaner_workunits::lifecycle::ExitKind;
use gleaner_workunits::output::Output;

const UNITS_NAMED: usize = 8;
const STDERR_LINES: usize = 10;
const STDERR_BYTES: u64 = 2000;

/// A line with one of these says what went wrong. The very last often does not: R ends every
/// failure with "Execution halted", and Java and `mpirun` go on for many lines.
const TELLING: [&str; 12] = [
    "error",
    "exception",
    "fatal",
    "panicked",
    "cannot",
    "can't",
    "could not",
    "no such",
    "not found",
    "denied",
    "assert",
    "out of memory",
];

fn is_telling(line: &str) -> bool {
    let line = line.to_lowercase();
    TELLING.iter().any(|word| line.contains(word))
}

/// Its last lines, after the latest telling one if they have none.
pub fn excerpt(stderr: &Output) -> String {
    let tail = stderr.after(stderr.written().saturating_sub(STDERR_BYTES));
    let tail = String::from_utf8_lossy(&tail);
    let lines: Vec<&str> = tail.trim_end().lines().collect();
    let last = lines[lines.len().saturating_sub(STDERR_LINES)..].join("\n");
    match stderr.text().lines().rfind(|line| is_telling(line)) {
        Some(cause) if !is_telling(&last) => format!("{cause:.500}\n…\n{last}"),
        _ => last,
    }
}

/// The latest telling line, the next if that one ends with a colon, and the last.
fn message(stderr: &str) -> String {
    let lines: Vec<&str> = stderr.lines().collect();
    let telling = lines.iter().rposition(|line| is_telling(line));
    let next = telling.filter(|&at| lines[at].trim_end().ends_with(':')).map(|at| at + 1);
    let meant = [telling, next, lines.len().checked_sub(1)].into_iter().flatten();
    Vec::from_iter(meant.filter_map(|at| lines.get(at).copied())).join("\n")
}

/// Without the words that hold digits, such as indices, sizes and paths.
fn gist(text: &str) -> String {
    text.split_whitespace().filter(|word| !word.contains(char::is_numeric)).collect()
}

/// The most common first.
pub fn group(failures: Vec<Failure>) -> Vec<Cause> {
    let mut causes: Vec<((String, String), Cause)> = Vec::new();
    for Failure { index, reason, stderr } in failures {
        // Only the numbers in such reasons tell one cause from another.
        let is_code = ExitKind::ALL.iter().any(|kind| reason.starts_with(kind.as_str()));
        let key = (if is_code { reason.clone() } else { gist(&reason) }, gist(&message(&stderr)));
        match causes.iter_mut().find(|(known, _)| *known == key) {
            Some((_, cause)) => {
                cause.count += 1;
                cause.units.extend((cause.units.len() < UNITS_NAMED).then_some(index));
            }
            None => causes.push((key, Cause { count: 1, units: vec![index], reason, stderr })),
        }
    }
    causes.sort_by_key(|(_, cause)| Reverse(cause.count));
    causes.into_iter().map(|(_, cause)| cause).collect()
}

#[cfg(test)]
mod tests {
    use gleaner_workunits::UnitIndex;

    use super::*;

    #[test]
    fn numbers_in_messages_do_not_part_failures_but_exit_codes_do() {
        let failures = [
            ("exit code 2", "step 7\nno file in7.dat"),
            ("exit code 1", "step 1\nno file in1.dat"),
            ("exit code 1", "ZeroDivisionError"),
            ("exit code 1", "step 12\nno file in12.dat"),
        ];
        let failures = (0..).zip(failures).map(|(index, (reason, stderr))| Failure {
            index: UnitIndex(index),
            reason: reason.into(),
            stderr: stderr.into(),
        });
        let units = |cause: Cause| Vec::from_iter(cause.units.iter().map(|unit| unit.0));
        assert_eq!(
            Vec::from_iter(group(failures.collect()).into_iter().map(units)),
            [vec![1, 3], vec![0], vec![2]]
        );
    }

    #[test]
    fn a_common_ending_does_not_join_different_errors() {
        let frames = "\n\tat Main.run(Main.java)".repeat(30);
        let logs = [
            "liver\nError in library(x) : no package\nExecution halted".to_owned(),
            "kidney\nError in library(x) : no package\nExecution halted".to_owned(),
            "Error in solve(a) :\n  it is singular\nExecution halted".to_owned(),
            "Error in solve(a) :\n  it is not square\nExecution halted".to_owned(),
            format!("java.lang.OutOfMemoryError{frames}"),
            format!("java.lang.NullPointerException{frames}"),
        ];
        let failures = logs.map(|log| Failure {
            index: UnitIndex(0),
            reason: "exit code 1".into(),
            stderr: excerpt(&Output { head: log.into(), ..Output::default() }),
        });
        assert!(group(failures.into()).iter().map(|cause| cause.count).eq([2, 1, 1, 1, 1]));
    }
}
