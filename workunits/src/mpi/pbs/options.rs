//! Writes a job's options for `qsub`.

use super::{CHUNKS, COUNTS, Chunks, SHARINGS, SPREADS};
use crate::mpi::asked::mebibytes;
use crate::mpi::directive::{Directive, STDERR, STDOUT};
use crate::mpi::request::{Follower, Options, Terms};
use crate::mpi::script::Header;
use crate::mpi::{Mpi, Part, SchedulerFamily};
use crate::{Invalid, invalid};

/// The longest that PBS takes.
const NAME_LENGTH: usize = 230;

fn pair(option: &str, value: impl Into<String>) -> Vec<String> {
    vec![option.to_owned(), value.into()]
}

/// With a script's `own` directives, only what goes before them.
pub fn options(mpi: &Mpi, own: Option<&Header>, terms: &Terms) -> Result<Options, Invalid> {
    let mut all = Options::default();
    let is = |part| own.is_none() || mpi.overrides(part);
    let value = |name: &str| own.and_then(|own| own.find(&[name])).map(|it| it.value.as_str());
    all.groups.extend(terms.name.map(|name| pair("-N", job_name(name))));
    // The wrapper is for bash, and a shell would hand it on by its `#!` line.
    if own.is_none() || value("-S").is_some_and(|it| !it.ends_with("sh")) {
        all.groups.push(pair("-S", "/bin/bash"));
    }
    let minutes = mpi.minutes();
    let time = format!("walltime={:02}:{:02}:00", minutes / 60, minutes % 60);
    all.groups.extend(is(Part::Time).then(|| pair("-l", time)));
    let (is_exclusive, is_pro) =
        (is(Part::Exclusive) && mpi.exclusive, terms.family == SchedulerFamily::Pbs);
    // PBS Pro takes a `place` only beside a `select`.
    let reshapes =
        [Part::Ranks, Part::Nodes, Part::Threads, Part::Memory, Part::Gpus].into_iter().any(is)
            || (is_pro && is_exclusive && value("select").is_none());
    if reshapes {
        own.iter().try_for_each(|own| check_reshaping(mpi, own, is_pro))?;
        let chunks = own.and_then(|own| own.find(CHUNKS)).map(|it| Chunks::read(&it.value));
        let resources = shape(mpi, &chunks.unwrap_or_default(), is_pro)?;
        all.groups.extend(resources.into_iter().map(|it| pair("-l", it)));
        all.replaced
            .extend(COUNTS.into_iter().chain(["mem"]).chain(is(Part::Memory).then_some("pmem")));
    }
    if !is_pro {
        all.groups.extend(is_exclusive.then(|| vec!["-n".to_owned()]));
    } else if is_exclusive || reshapes {
        let is_free = !is(Part::Nodes) && own.is_some_and(|own| own.asked.may_be_packed);
        let is_scattered = reshapes.then_some(mpi.node_count().is_some() && !is_free);
        all.groups.push(pair(
            "-l",
            place(value("place").unwrap_or_default(), is_scattered, is_exclusive),
        ));
        all.replaced.push("place");
    }
    all.groups.extend(terms.partition.map(|queue| pair("-q", queue)));
    all.groups.extend(terms.account.map(|account| pair("-A", account)));
    let after = format!("depend=afterok:{}", terms.after.join(":"));
    all.groups.extend((!terms.after.is_empty()).then(|| pair("-W", after)));
    all.groups.extend((terms.follower.is_some() && value("-r").is_none()).then(|| pair("-r", "n")));
    Ok(all)
}

/// The script's `own`, with a spread for a new shape if there is one.
fn place(own: &str, is_scattered: Option<bool>, is_exclusive: bool) -> String {
    let among = |kinds: &[&str]| own.split(':').find(|it| kinds.contains(it));
    let spread = match is_scattered {
        None => among(&SPREADS),
        Some(true) => Some("scatter"),
        Some(false) => among(&["vscatter"]).or(Some("free")),
    };
    let sharing = if is_exclusive { Some("excl") } else { among(&SHARINGS) };
    let group = own.split(':').find(|it| it.starts_with("group="));
    format!("place={}", Vec::from_iter([spread, sharing, group].into_iter().flatten()).join(":"))
}

/// Refuses a script whose shape would not come through being read and written again.
fn check_reshaping(mpi: &Mpi, own: &Header, is_pro: bool) -> Result<(), Invalid> {
    let first = own.directives().find(|it| it.is(&COUNTS));
    let is_unclear = |it: &&Directive| match it.name.as_str() {
        "ngpus" | "mpiprocs" => true,
        _ if it.is(&COUNTS) && Some(*it) != first => true,
        "ncpus" => !mpi.overrides(Part::Threads) && mpi.ranks > 1,
        "select" | "nodes" => {
            let Chunks { ranks, cores, others, .. } = Chunks::read(&it.value);
            let has_spare_cores = !cores.is_multiple_of(ranks) && !mpi.overrides(Part::Threads);
            // A host's name, or a property that `select` has no form for.
            let is_bare =
                |item: &&str| !item.contains('=') && (is_pro || it.value.starts_with(item));
            it.value.contains('+') || ranks > cores || has_spare_cores || others.iter().any(is_bare)
        }
        _ => false,
    };
    own.directives().find(is_unclear).map_or(Ok(()), |it| {
        Err(invalid!("no option can change the shape of a script with {it}; change the script"))
    })
}

/// The resources that ask for the job's cores, memory and GPUs, with all else that the script's
/// `chunks` ask for.
fn shape(mpi: &Mpi, chunks: &Chunks, is_pro: bool) -> Result<Vec<String>, Invalid> {
    if (mpi.memory.is_some() || mpi.gpus > 0) && mpi.node_count().is_none() {
        return Err(invalid!("PBS needs the number of nodes to give memory or GPUs on each"));
    }
    let (count, ranks) = (mpi.nodes.unwrap_or(mpi.ranks), mpi.ranks_per_node());
    if mpi.script.is_some() && !mpi.ranks.is_multiple_of(count) {
        return Err(invalid!("PBS cannot spread {} ranks evenly over {count} nodes", mpi.ranks));
    }
    let cores = u64::from(ranks) * u64::from(mpi.threads());
    let memory = mebibytes(mpi.memory).max(mebibytes(mpi.rank_memory).saturating_mul(ranks.into()));
    let item = |key: &str, value: u64, unit: &str| match value {
        0 => String::new(),
        _ => format!(":{key}={value}{unit}"),
    };
    let others = String::from_iter(chunks.others.iter().map(|it| format!(":{it}")));
    if is_pro {
        let (memory, gpus) = (item("mem", memory, "mb"), item("ngpus", mpi.gpus.into(), ""));
        let threads = chunks.threads.filter(|_| !mpi.overrides(Part::Threads));
        let threads = threads.map_or(String::new(), |it| format!(":ompthreads={it}"));
        return Ok(vec![format!(
            "select={count}:ncpus={cores}:mpiprocs={ranks}{memory}{gpus}{threads}{others}"
        )]);
    }
    let nodes = match mpi.node_count() {
        None if cores == 1 && others.is_empty() => format!("procs={count}"),
        _ => format!("nodes={count}:ppn={cores}{}{others}", item("gpus", mpi.gpus.into(), "")),
    };
    let memory = (memory > 0).then(|| format!("mem={}mb", memory.saturating_mul(count.into())));
    Ok([nodes].into_iter().chain(memory).collect())
}

/// Of the signs that every PBS takes.
pub fn job_name(title: &str) -> String {
    let sign = |it: char| if it.is_ascii_alphanumeric() || "+-_.".contains(it) { it } else { '_' };
    let start = (!title.starts_with(|it: char| it.is_ascii_alphabetic())).then_some('j');
    start.into_iter().chain(title.chars().map(sign)).take(NAME_LENGTH).collect()
}

/// Where the script names no file, PBS's own words go to the follower.
pub fn log_options(own: Option<&Header>, follower: &Follower) -> Vec<String> {
    let has = |names| own.is_some_and(|own| own.find(names).is_some());
    match (has(STDOUT), has(STDERR)) {
        (false, false) => {
            [pair("-j", "oe"), pair("-o", format!("{}/pbs.out", follower.log_folder))].concat()
        }
        (false, true) => pair("-o", "/dev/null"),
        (true, false) => pair("-e", "/dev/null"),
        (true, true) => Vec::new(),
    }
}
