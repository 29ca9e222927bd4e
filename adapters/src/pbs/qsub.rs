//! The arguments and the input of `qsub`.

use std::time::Duration;

use gleaner_policy::snapshot::Capacity;

use super::Dialect;
use crate::command::quote;
use crate::{Error, Settings, Submission};

/// It counts only where the site lets users' priorities count, but it also marks a placeholder.
const LOWEST_PRIORITY: &str = "-1024";

fn walltime(time: Duration) -> String {
    let seconds = time.as_secs();
    format!("walltime={:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn words<const COUNT: usize>(words: [&str; COUNT]) -> [String; COUNT] {
    words.map(str::to_owned)
}

pub fn placeholder(
    dialect: Dialect,
    submission: &Submission,
    settings: &Settings,
) -> Result<(Vec<String>, String), Error> {
    let Submission { nodes, partition, time, script, .. } = submission;
    let mut args = Vec::new();
    args.extend(settings.account.iter().flat_map(|account| words(["-A", account])));
    args.extend(settings.qos.iter().flat_map(|qos| words(["-l", &format!("qos={qos}")])));
    args.extend(settings.args.iter().cloned());
    // Last, so that no argument of the user's can undo what the scavenger relies on.
    args.extend(words(["-N", &submission.name(), "-q", partition, "-p", LOWEST_PRIORITY]));
    // The script keeps its own log.
    args.extend(words([
        "-r",
        "n",
        "-m",
        "n",
        "-j",
        "oe",
        "-o",
        "/dev/null",
        "-l",
        &walltime(*time),
    ]));

    let chunks: Vec<String> =
        nodes.iter().map(|node| chunk(dialect, node, submission.each)).collect();
    let pbsdsh = (nodes.len() > 1).then(|| settings.commands.find("pbsdsh")).transpose()?;
    if dialect == Dialect::Torque {
        args.extend(words(["-S", "/bin/bash", "-l", &format!("nodes={}", chunks.join("+"))]));
        let launcher = pbsdsh.map_or(String::new(), |path| format!("{} -u ", quote(&path)));
        return Ok((args, format!("#!/bin/bash\nexec {launcher}/bin/bash {}\n", quote(script))));
    }
    let select = format!("select={}", chunks.join("+"));
    let place = if submission.is_part { "place=scatter" } else { "place=scatter:exclhost" };
    // A program, unlike a script, runs under no login shell, whose death PBS is slow to notice.
    args.extend(words(["-l", &select, "-l", place, "--"]));
    args.extend(pbsdsh.iter().flat_map(|path| words([&path.to_string_lossy(), "--"])));
    args.extend(words(["/bin/bash", &script.to_string_lossy()]));
    Ok((args, String::new()))
}

fn item(key: &str, value: u64, unit: &str) -> String {
    if value == 0 { String::new() } else { format!(":{key}={value}{unit}") }
}

/// Where cgroups confine jobs, a job has only the memory and GPUs that it asked for.
fn chunk(dialect: Dialect, node: &str, Capacity { cores, memory_mib, gpus }: Capacity) -> String {
    match dialect {
        Dialect::Torque => format!("{node}:ppn={cores}{}", item("gpus", gpus.into(), "")),
        Dialect::Pro => {
            let (memory, gpus) = (item("mem", memory_mib, "mb"), item("ngpus", gpus.into(), ""));
            format!("1:ncpus={cores}:mpiprocs=1:host={node}{memory}{gpus}")
        }
    }
}

/// A site's `qsub` may print a banner around it.
pub fn submitted_id(output: &str) -> Option<&str> {
    let is_id = |line: &&str| {
        let (number, server) = line.split_once('.').unwrap_or((line, ""));
        let is_a_name = server.chars().all(|it| it.is_ascii_alphanumeric() || ".-_@".contains(it));
        number.trim_end_matches("[]").parse::<u64>().is_ok() && is_a_name
    };
    output.lines().map(str::trim).rfind(is_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_part_leaves_room_for_other_jobs() {
        let args = |is_part| {
            let (tag, partition, time, script) = Default::default();
            let (nodes, each) =
                (vec!["n1".into()], Capacity { cores: 3, memory_mib: 900, gpus: 1 });
            let submission = Submission { tag, nodes, each, is_part, partition, time, script };
            placeholder(Dialect::Pro, &submission, &Settings::default()).unwrap().0.join(" ")
        };
        assert!(
            args(true).contains("ncpus=3:mpiprocs=1:host=n1:mem=900mb:ngpus=1 -l place=scatter --")
        );
        assert!(args(false).contains("place=scatter:exclhost"));
    }

    #[test]
    fn an_id_is_found_within_a_banner() {
        let ids = ["== 2 ==\n41.head\n3 jobs wait.\n", "7[].pbs-1.example\n", "welcome\n"];
        assert_eq!(ids.map(submitted_id), [Some("41.head"), Some("7[].pbs-1.example"), None]);
    }
}
