//! The options of `sbatch`.

use super::directives::{Directives, Fate, clock, number, size};
use crate::{Invalid, Span};

const CARRIED: [&str; 13] = [
    "--nodes",
    "--ntasks",
    "--ntasks-per-node",
    "--tasks-per-node",
    "--cpus-per-task",
    "--time",
    "--mem",
    "--mem-per-cpu",
    "--gres",
    "--gpus-per-node",
    "--exclusive",
    "--job-name",
    "--export",
];
const VITAL: [&str; 18] = [
    "-D",
    "--chdir",
    "--export-file",
    "-a",
    "--array",
    "-d",
    "--dependency",
    "-b",
    "--begin",
    "-H",
    "--hold",
    "-G",
    "--gpus",
    "--gpus-per-task",
    "-i",
    "--input",
    "hetjob",
    "packjob",
];
/// Those that `--here` must not undo.
const NOTED: [&str; 3] = ["--account", "--partition", "--signal"];

/// `sbatch` takes any start of a long option that is not ambiguous.
pub(super) fn in_full(option: &str) -> &str {
    let known = CARRIED.iter().chain(&VITAL).chain(&NOTED).copied();
    match Vec::from_iter(known.filter(|it| option.starts_with("--") && it.starts_with(option)))[..]
    {
        [only] => only,
        _ => option,
    }
}

pub(super) fn take(read: &mut Directives, option: &str, value: &str) -> Result<Fate, Invalid> {
    let mpi = &mut read.mpi;
    match option {
        "-N" | "--nodes" if value.contains('-') => {
            mpi.nodes = value.split('-').next().map(number).transpose()?;
            read.warnings.push(format!("of `{option} {value}` nodes, the least is asked for"));
        }
        "-N" | "--nodes" => mpi.nodes = Some(number(value)?),
        "-n" | "--ntasks" => mpi.ranks = number(value)?,
        "--ntasks-per-node" | "--tasks-per-node" => read.ranks_per_node = Some(number(value)?),
        "-c" | "--cpus-per-task" => mpi.threads = Some(number(value)?),
        "-t" | "--time" => mpi.time = time(value)?,
        // It means all that a node has.
        "--mem" if value == "0" => return Ok(Fate::Left),
        "--mem" => mpi.memory = Some(size(value, "M")?),
        "--mem-per-cpu" => read.core_memory = Some(size(value, "M")?),
        "--gres" if value.split(':').next() != Some("gpu") || value.contains(',') => {
            return Ok(Fate::Vital);
        }
        "--gres" | "--gpus-per-node" => {
            let parts = Vec::from_iter(value.split(':').filter(|part| *part != "gpu"));
            mpi.gpus = parts.last().and_then(|count| count.parse().ok()).unwrap_or(1);
            // A type of GPU has its name from the site.
            if parts.iter().any(|part| part.parse::<u32>().is_err()) {
                return Ok(Fate::Left);
            }
        }
        "--exclusive" if value.is_empty() => mpi.exclusive = true,
        "-J" | "--job-name" => read.name = Some(value.to_owned()),
        "--export" => return Ok(read.take_variables(value)),
        _ if VITAL.contains(&option) => return Ok(Fate::Vital),
        _ => return Ok(Fate::Left),
    }
    Ok(Fate::Carried)
}

/// A bare number is minutes; after days, it is hours.
fn time(text: &str) -> Result<Span, Invalid> {
    let scales: &[u64] = match (text.contains('-'), text.matches(':').count()) {
        (false, 0) => &[60],
        (false, 1) => &[60, 1],
        (false, _) => &[3600, 60, 1],
        (true, colons) => &[86_400, 3600, 60, 1][..colons.min(2) + 2],
    };
    clock(text, scales)
}
