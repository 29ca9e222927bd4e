//! Groups failed units by what went wrong.

use std::cmp::Reverse;

use gleaner_protocol::jobs::Failure;
use gleaner_protocol::units::Cause;
use gleaner_workunits::lifecycle::ExitKind;
use gleaner_workunits::output::Output;

const UNITS_NAMED: usize = 8;
const STDERR_LINES: usize = 10;
const STDERR_BYTES: u64 = 2000;

pub fn last_lines(stderr: &Output) -> String {
    let tail = stderr.after(stderr.written().saturating_sub(STDERR_BYTES));
    let tail = String::from_utf8_lossy(&tail);
    let lines: Vec<&str> = tail.trim_end().lines().collect();
    lines[lines.len().saturating_sub(STDERR_LINES)..].join("\n")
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
        let last_line = stderr.lines().last().unwrap_or_default();
        let key = (if is_code { reason.clone() } else { gist(&reason) }, gist(last_line));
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
}
