//! The options of `qsub`, in both PBS Pro's and Torque's forms: reading a script's, and writing a job's.

use std::collections::HashMap;

use super::asked::{Asked, clock, mebibytes, size};
use super::directive::{self, Directive, Fate, STDERR, STDOUT, is_a_plain_list};
use super::request::{Follower, Options, Terms};
use super::script::Header;
use super::{Mpi, Part, SchedulerFamily};
use crate::{Invalid, Size, invalid};

/// The options that take no value.
pub const FLAGS: &str = "IVXfhnxz";
/// Stands for those of `-W` that are not among [`ATTRIBUTES`]. They can set all that other options do.
pub const ANY_ATTRIBUTE: &str = "-W";
const ATTRIBUTES: &str = "Account_Name block depend group_list interactive project release_nodes_on_stageout \
                          sandbox stagein stageout tolerate_node_failures umask x";
const HARMLESS: &str =
    "-A -M -P -R -c -e -j -k -m -o -p -q -r Account_Name cput group_list project qos";
const CHUNKS: &[&str] = &["select", "nodes"];
/// Each says how many cores there are.
const COUNTS: [&str; 4] = ["select", "nodes", "procs", "ncpus"];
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
    let attribute = |item: &str| {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        let name = match ATTRIBUTES.split(' ').find(|it| *it == name.trim()) {
            Some(name @ ("block" | "interactive")) => format!("{name}={}", value.to_lowercase()),
            name => name.unwrap_or(ANY_ATTRIBUTE).to_owned(),
        };
        (name, value.to_owned(), format!("-W {}", directive::quoted(item)))
    };
    match option {
        "-l" => value.split(',').filter(|item| !item.is_empty()).map(resource).collect(),
        "-W" => {
            // A value may hold commas too.
            crate::expression!(NEXT = r",\s*\w+\s*=");
            let ends = NEXT.find_iter(value).map(|it| it.start()).chain([value.len()]);
            let item = |start: &mut usize, end: usize| {
                Some(&value[std::mem::replace(start, end + 1)..end])
            };
            ends.scan(0, item).map(attribute).collect()
        }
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
    let place = directives.iter().find(|it| it.name == "place").map(|it| it.value.split(':'));
    let spread =
        place.into_iter().flatten().find_map(|word| SPREADS.into_iter().find(|it| *it == word));
    let (mut asked, mut first_values) = (Asked::default(), HashMap::new());
    for Directive { name, value, text, fate, .. } in directives {
        // Of a resource that is given twice, PBS Pro takes the first and Torque the last.
        let kind = if COUNTS.contains(&name.as_str()) { COUNTS[0] } else { name.as_str() };
        let first = first_values.entry(kind.to_owned()).or_insert_with(|| text.clone());
        let is_in_doubt = !name.starts_with('-') && first != text;
        *fate = match take(&mut asked, name, value, spread) {
            _ if HARMLESS.split(' ').any(|it| it == name) => Fate::Harmless,
            Some(()) if !is_in_doubt => Fate::Carried,
            _ => Fate::Untranslatable,
        };
    }
    asked
}

/// Gives nothing unless another system can be asked for just the same.
fn take(asked: &mut Asked, name: &str, value: &str, spread: Option<&str>) -> Option<()> {
    match name {
        "walltime" => {
            let scales = &[86_400, 3600, 60, 1][3 - value.matches(':').count().min(3)..];
            asked.time = Some(clock(value, scales)?);
        }
        "nodes" => take_chunks(asked, value, spread.unwrap_or("scatter"))?,
        "select" => take_chunks(asked, value, spread.unwrap_or("free"))?,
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

fn take_chunks(asked: &mut Asked, text: &str, spread: &str) -> Option<()> {
    let kinds = Vec::from_iter(text.split('+').map(Chunks::read));
    let [Chunks { count, ranks, cores, gpus, memory, ref others, .. }] = kinds[..] else {
        let cores = kinds.iter().map(|it| u64::from(it.count) * u64::from(it.cores));
        asked.ranks = Asked::cores(cores.fold(0, u64::saturating_add)).ranks;
        return None;
    };
    asked.ranks = Some(count.saturating_mul(ranks.min(cores.max(1))));
    asked.threads = cores.checked_div(ranks).filter(|&threads| threads > 1);
    let times = |count: u32| memory.map(|it| Size(it.0.saturating_mul(count.into())));
    if spread == "pack" {
        (asked.nodes, asked.node_memory) = (Some(1), times(count));
        asked.node_gpus = gpus.saturating_mul(count);
    } else if spread == "free" && ranks == 1 && gpus == 0 {
        asked.rank_memory = memory;
    } else {
        // A node for each chunk is one of the ways in which PBS could have placed them.
        (asked.nodes, asked.node_memory, asked.node_gpus) = (Some(count), memory, gpus);
        asked.may_be_packed = spread != "scatter";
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
