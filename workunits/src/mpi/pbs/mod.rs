//! Reads the options of `qsub`, in both PBS Pro's and Torque's forms.

mod options;

use std::collections::HashMap;

pub use self::options::{job_name, log_options, options};
use super::SchedulerFamily;
use super::asked::{Asked, clock, size};
use super::directive::{self, Directive, Fate, is_a_plain_list};
use super::script::Header;
use crate::Size;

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
