//! The arguments and the input of `qsub`.

use std::time::Duration;

use super::Dialect;
use crate::command::quote;
use crate::settings::split_script;
use crate::{Capacity, Error, MpiJob, Settings, Submission};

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
    // A program, unlike a script, runs under no login shell, whose death PBS is slow to notice.
    args.extend(words(["-l", &select, "-l", "place=scatter:exclhost", "--"]));
    args.extend(pbsdsh.iter().flat_map(|path| words([&path.to_string_lossy(), "--"])));
    args.extend(words(["/bin/bash", &script.to_string_lossy()]));
    Ok((args, String::new()))
}

/// Where cgroups confine jobs, a job has only the memory and GPUs that it asked for.
fn chunk(dialect: Dialect, node: &str, Capacity { cores, memory_mib, gpus }: Capacity) -> String {
    let item = |key: &str, value: u64, unit: &str| match value {
        0 => String::new(),
        _ => format!(":{key}={value}{unit}"),
    };
    match dialect {
        Dialect::Torque => format!("{node}:ppn={cores}{}", item("gpus", gpus.into(), "")),
        Dialect::Pro => {
            let (memory, gpus) = (item("mem", memory_mib, "mb"), item("ngpus", gpus.into(), ""));
            format!("1:ncpus={cores}:mpiprocs=1:host={node}{memory}{gpus}")
        }
    }
}

pub fn mpi(dialect: Dialect, job: &MpiJob) -> (Vec<String>, String) {
    let MpiJob { nodes, ranks_per_node: ranks, time, .. } = job;
    let (folder, name) = split_script(&job.script);
    let mut args = Vec::from(words(["-N", name, "-S", "/bin/bash", "-l", &walltime(*time)]));
    args.extend(job.partition.iter().flat_map(|queue| words(["-q", queue])));
    args.extend(job.account.iter().flat_map(|account| words(["-A", account])));
    match dialect {
        Dialect::Torque => args.extend(words(["-l", &format!("nodes={nodes}:ppn={ranks}")])),
        Dialect::Pro => {
            let select = format!("select={nodes}:ncpus={ranks}:mpiprocs={ranks}");
            args.extend(words(["-l", &select, "-l", "place=scatter"]));
        }
    }
    args.extend(job.args.iter().cloned());
    (args, format!("#!/bin/bash\ncd {} && exec {}\n", quote(folder), quote(&job.script)))
}
