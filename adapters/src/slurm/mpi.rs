//! The `#SBATCH` lines of an MPI job.

use crate::mpi::{MpiJob, directives};

pub fn header(job: &MpiJob) -> String {
    let MpiJob { name, ranks, nodes, threads, minutes, .. } = job;
    let mut options = vec![format!("--job-name={name}"), format!("--ntasks={ranks}")];
    options.push(format!("--time={:02}:{:02}:00", minutes / 60, minutes % 60));
    options.extend(nodes.map(|nodes| format!("--nodes={nodes}")));
    let is_even = nodes.is_some_and(|nodes| ranks.is_multiple_of(nodes));
    let numbers = [
        ("--ntasks-per-node=", u64::from(is_even) * u64::from(job.ranks_per_node())),
        ("--cpus-per-task=", if *threads > 1 { u64::from(*threads) } else { 0 }),
        ("--mem=", job.node_memory_mib),
        ("--mem-per-cpu=", job.rank_memory_mib.div_ceil((*threads).max(1).into())),
        ("--gres=gpu:", job.node_gpus.into()),
    ];
    options.extend(
        numbers.iter().filter(|it| it.1 > 0).map(|(option, value)| format!("{option}{value}")),
    );
    options.extend(job.exclusive.then(|| "--exclusive".to_owned()));
    options.extend(job.partition.iter().map(|name| format!("--partition={name}")));
    options.extend(job.account.iter().map(|name| format!("--account={name}")));
    options.extend(
        (!job.after.is_empty()).then(|| format!("--dependency=afterok:{}", job.after.join(":"))),
    );
    options.extend((!job.is_personal).then(|| "--no-requeue".to_owned()));
    options.push("--ignore-pbs".to_owned());
    directives("#SBATCH", options)
}
