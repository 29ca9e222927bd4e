//! The options of `qsub`, in both PBS Pro's and Torque's forms: reading a script's, and writing a job's.

use std::collections::HashMap;

use super::asked::{Asked, clock, mebibytes, size};
use super::directive::{Directive, Fate, STDERR, STDOUT, is_a_plain_list};
use super::request::{Follower, Options, Terms};
use super::script::Header;
use super::{Mpi, Part, SchedulerFamily};
use crate::{Invalid, Size, invalid};

/// The options that take no value.
pub const FLAGS: &str = "IVXfhnxz";
const HARMLESS: &str = "-A -M -P -R -c -e -j -k -m -o -p -q -r cput qos";
const CHUNKS: &[&str] = &["select", "nodes"];
/// All that [`shape`] asks for.
const SHAPE: [&str; 6] = ["select", "nodes", "procs", "ncpus", "mem", "pmem"];
const SPREADS: [&str; 4] = ["free", "pack", "scatter", "vscatter"];
const SHARINGS: [&str; 3] = ["shared", "excl", "exclhost"];
/// The longest that PBS takes.
const NAME_LENGTH: usize = 230;

/// Each as its name, value and text.
pub fn items(option: &str, value: &str, text: String) -> Vec<(String, String, String)> {
    let resource = |item: &str| {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        (name.trim().to_owned(), value.to_owned(), format!("-l {}", item.trim()))
    };
    let attributes = ["depend", "block=true", "interactive=true"];
    let attribute = attributes.into_iter().find(|it| value.to_lowercase().contains(it));
    match option {
        "-l" => value.split(',').filter(|item| !item.is_empty()).map(resource).collect(),
        "-W" => vec![(attribute.unwrap_or(option).to_owned(), value.to_owned(), text)],
        _ => vec![(option.to_owned(), value.to_owned(), text)],
    }
}

/// The only one that knows a directive. Torque accepts a `select`, and ignores it.
pub fn dialect(directive: &Directive) -> Option<SchedulerFamily> {
    match directive.name.as_str() {
        "select" | "place" | "ngpus" | "mpiprocs" | "-J" | "-R" => Some(SchedulerFamily::Pbs),
        "nodes" if directive.value.contains(":gpus=") => Some(SchedulerFamily::Torque),
        "procs" | "-t" | "-d" | "-w" | "-F" | "-n" | "-L" => Some(SchedulerFamily::Torque),
        _ => None,
    }
}

/// Equal parts of a job: `2:ppn=4:gpus=1`, or `2:ncpus=4:mpiprocs=4:mem=8gb`.
#[derive(Default)]
struct Chunks<'a> {
    count: u32,
    ranks: u32,
    cores: u32,
    gpus: u32,
    memory: Option<Size>,
    threads: Option<&'a str>,
    /// The items that are not understood.
    others: Vec<&'a str>,
}

impl<'a> Chunks<'a> {
    fn read(text: &'a str) -> Self {
        let mut items = text.split(':').peekable();
        let count = items.next_if(|first| first.parse::<u32>().is_ok());
        let count = count.and_then(|it| it.parse().ok()).unwrap_or(1);
        let (mut chunks, mut cores) = (Self { count, ranks: 1, ..Self::default() }, None);
        for item in items {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            match (key, value.parse::<u32>().ok(), size(value, "B")) {
                ("ppn" | "mpiprocs", Some(ranks), _) => chunks.ranks = ranks,
                ("ncpus", Some(count), _) => cores = Some(count),
                ("ompthreads", Some(_), _) => chunks.threads = Some(value),
                ("gpus" | "ngpus", Some(gpus), _) => chunks.gpus = gpus,
                ("mem", _, Some(memory)) => chunks.memory = Some(memory),
                _ => chunks.others.push(item),
            }
        }
        Self { cores: cores.unwrap_or(chunks.ranks), ..chunks }
    }
}

/// What `ompthreads` sets `OMP_NUM_THREADS` to.
pub fn threads(header: &Header) -> Option<&str> {
    Chunks::read(&header.find(CHUNKS)?.value).threads
}

pub fn read(directives: Vec<&mut Directive>) -> Asked {
    let place = directives.iter().find(|it| it.name == "place").map(|it| it.value.clone());
    let (mut asked, mut first_values) = (Asked::default(), HashMap::new());
    for Directive { name, value, fate, .. } in directives {
        // Of a resource that is given twice, PBS Pro takes the first and Torque the last.
        let first = first_values.entry(name.clone()).or_insert_with(|| value.clone());
        let is_in_doubt = !name.starts_with('-') && first != value;
        *fate = match take(&mut asked, name, value, place.as_deref().unwrap_or_default()) {
            _ if HARMLESS.split(' ').any(|it| it == name) => Fate::Harmless,
            Some(()) if !is_in_doubt => Fate::Carried,
            _ => Fate::Untranslatable,
        };
    }
    asked
}

/// Gives nothing unless another system can be asked for just the same.
fn take(asked: &mut Asked, name: &str, value: &str, place: &str) -> Option<()> {
    match name {
        "walltime" => {
            let scales = &[86_400, 3600, 60, 1][3 - value.matches(':').count().min(3)..];
            asked.time = Some(clock(value, scales)?);
        }
        "nodes" => take_chunks(asked, value, if place.is_empty() { "scatter" } else { place })?,
        "select" => take_chunks(asked, value, place)?,
        "procs" => asked.ranks = Some(value.parse().ok()?),
        "ncpus" => (asked.ranks, asked.threads) = (Some(1), Some(value.parse().ok()?)),
        "mem" => asked.total_memory = Some(size(value, "B")?),
        "pmem" => asked.rank_memory = Some(size(value, "B")?),
        "place" => {
            asked.exclusive = value.contains("excl");
            value
                .split(':')
                .all(|it| SPREADS.contains(&it) || SHARINGS.contains(&it))
                .then_some(())?;
        }
        "-n" => asked.exclusive = true,
        "-v" => is_a_plain_list(value).then_some(())?,
        "-N" | "-S" | "-V" => {}
        _ => return None,
    }
    Some(())
}

fn take_chunks(asked: &mut Asked, text: &str, place: &str) -> Option<()> {
    let kinds = Vec::from_iter(text.split('+').map(Chunks::read));
    let [Chunks { count, ranks, cores, gpus, memory, ref others, .. }] = kinds[..] else {
        let cores = kinds.iter().map(|it| u64::from(it.count) * u64::from(it.cores));
        asked.ranks = Asked::cores(cores.fold(0, u64::saturating_add)).ranks;
        return None;
    };
    asked.ranks = Some(count.saturating_mul(ranks.min(cores.max(1))));
    asked.threads = cores.checked_div(ranks).filter(|&threads| threads > 1);
    let times = |count: u32| memory.map(|it| Size(it.0.saturating_mul(count.into())));
    if place.contains("pack") {
        (asked.nodes, asked.node_memory) = (Some(1), times(count));
        asked.node_gpus = gpus.saturating_mul(count);
    } else if !place.contains("scatter") && ranks == 1 && gpus == 0 {
        asked.rank_memory = memory;
    } else {
        // A node for each chunk is one of the ways in which PBS could have placed them.
        (asked.nodes, asked.node_memory, asked.node_gpus) = (Some(count), memory, gpus);
        asked.may_be_packed = !place.split(':').any(|it| it == "scatter");
    }
    (others.is_empty() && cores > 0 && cores.is_multiple_of(ranks)).then_some(())
}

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
    if [Part::Ranks, Part::Nodes, Part::Threads, Part::Memory, Part::Gpus].into_iter().any(is) {
        let resources = shape(mpi, own.and_then(|own| own.find(CHUNKS)), terms.family)?;
        all.groups.extend(resources.into_iter().map(|it| pair("-l", it)));
        all.replaced.extend(SHAPE);
    }
    let is_exclusive = is(Part::Exclusive) && mpi.exclusive;
    if terms.family == SchedulerFamily::Torque {
        all.groups.extend(is_exclusive.then(|| vec!["-n".to_owned()]));
    } else if is_exclusive || all.replaced.contains(&"select") {
        let words = Vec::from_iter(value("place").into_iter().flat_map(|it| it.split(':')));
        let among = |kinds: &[&str]| words.iter().copied().find(|it| kinds.contains(it));
        let spread = among(&SPREADS).filter(|&it| it == "vscatter" && !is(Part::Nodes));
        let is_free = !is(Part::Nodes) && own.is_some_and(|own| own.asked.may_be_packed);
        let spread = match mpi.node_count() {
            _ if !all.replaced.contains(&"select") => among(&SPREADS),
            Some(_) if !is_free => Some("scatter"),
            _ => spread.or(Some("free")),
        };
        let sharing = if is_exclusive { Some("excl") } else { among(&SHARINGS) };
        let group = words.iter().copied().find(|it| it.starts_with("group="));
        let place = Vec::from_iter([spread, sharing, group].into_iter().flatten()).join(":");
        all.groups.push(pair("-l", format!("place={place}")));
        all.replaced.push("place");
    }
    all.groups.extend(terms.partition.map(|queue| pair("-q", queue)));
    all.groups.extend(terms.account.map(|account| pair("-A", account)));
    let after = format!("depend=afterok:{}", terms.after.join(":"));
    all.groups.extend((!terms.after.is_empty()).then(|| pair("-W", after)));
    all.groups.extend((terms.follower.is_some() && value("-r").is_none()).then(|| pair("-r", "n")));
    Ok(all)
}

/// The resources that ask for the job's cores, memory and GPUs, with all else that the script's
/// `own` chunks ask for.
fn shape(
    mpi: &Mpi,
    own: Option<&Directive>,
    family: SchedulerFamily,
) -> Result<Vec<String>, Invalid> {
    let chunks = own.map(|it| Chunks::read(&it.value)).unwrap_or_default();
    let is_even = chunks.cores.is_multiple_of(chunks.ranks) || mpi.overrides(Part::Threads);
    let names_a_host = chunks
        .others
        .first()
        .is_some_and(|it| own.is_some_and(|own| own.value.starts_with(it) && !it.contains('=')));
    if let Some(own) = own.filter(|it| it.value.contains('+') || names_a_host || !is_even) {
        return Err(invalid!("no option can change the shape of {own}; change the script"));
    }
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
    if family == SchedulerFamily::Pbs {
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
