//! The options of `qsub`, in both PBS Pro's and Torque's forms.

use super::directives::{Directives, Fate, clock, number, size};
use crate::{Invalid, invalid};

pub(super) fn take(read: &mut Directives, option: &str, value: &str) -> Result<Fate, Invalid> {
    match option {
        "-l" => return resource(read, value),
        "-N" => read.name = Some(value.to_owned()),
        "-S" => read.interpreter = vec![value.to_owned()],
        "-v" => return Ok(read.take_variables(value)),
        "-V" => {
            read.inherits_all = true;
            return Ok(Fate::Left);
        }
        "-J" | "-t" | "-a" | "-h" | "-I" | "-d" | "-F" => return Ok(Fate::Vital),
        "-W" if ["depend", "stage"].iter().any(|word| value.contains(word)) => {
            return Ok(Fate::Vital);
        }
        _ => return Ok(Fate::Left),
    }
    Ok(Fate::Carried)
}

fn resource(read: &mut Directives, item: &str) -> Result<Fate, Invalid> {
    let (name, value) = item.split_once('=').unwrap_or((item, ""));
    match name {
        "walltime" => {
            read.mpi.time =
                clock(value, &[86_400, 3600, 60, 1][3 - value.matches(':').count().min(3)..])?
        }
        "nodes" | "select" => chunks(read, name, value)?,
        "procs" => read.mpi.ranks = number(value)?,
        "ncpus" => (read.mpi.ranks, read.mpi.threads) = (1, Some(number(value)?)),
        "mem" => read.total_memory = Some(size(value, "B")?),
        "pmem" => read.mpi.rank_memory = Some(size(value, "B")?),
        "place"
            if value
                .split(':')
                .all(|it| ["scatter", "free", "shared", "excl", "exclhost"].contains(&it)) =>
        {
            read.mpi.exclusive = value.contains("excl");
        }
        _ => return Ok(Fate::Left),
    }
    Ok(Fate::Carried)
}

/// `nodes=2:ppn=4:gpus=1`, or `select=2:ncpus=4:mpiprocs=4:mem=8gb`.
fn chunks(read: &mut Directives, name: &str, value: &str) -> Result<(), Invalid> {
    if value.contains('+') {
        return Err(invalid!("nodes of different kinds cannot be carried over"));
    }
    let mut items = value.split(':').peekable();
    let count = items.next_if(|first| first.parse::<u32>().is_ok()).map_or(Ok(1), number::<u32>)?;
    let (mut cores, mut ranks, mut threads, mut memory) = (None, 1, None, None);
    for item in items {
        match item.split_once('=') {
            Some(("ppn" | "mpiprocs", value)) => ranks = number::<u32>(value)?.max(1),
            Some(("ncpus", value)) => cores = Some(number::<u32>(value)?),
            Some(("ompthreads", value)) => threads = Some(number::<u32>(value)?),
            Some(("gpus" | "ngpus", value)) => read.mpi.gpus = number(value)?,
            Some(("mem", value)) => memory = Some(size(value, "B")?),
            _ => read.warnings.push(format!("`{item}` of `-l {name}={value}` is left out")),
        }
    }
    read.env.extend(threads.map(|threads| ("OMP_NUM_THREADS".to_owned(), threads.to_string())));
    let mpi = &mut read.mpi;
    mpi.ranks = count.saturating_mul(ranks);
    mpi.threads = cores.map(|cores| cores / ranks).filter(|&threads| threads > 1);
    // Chunks of one core share nodes.
    if name == "select" && cores.unwrap_or(1) == 1 && ranks == 1 && mpi.gpus == 0 {
        mpi.rank_memory = memory;
    } else {
        (mpi.nodes, mpi.memory) = (Some(count), memory);
    }
    Ok(())
}
