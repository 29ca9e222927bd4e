//! Reads the options of `sbatch`.

mod options;

pub use self::options::{log_options, options};
use super::Mpi;
use super::asked::{Asked, clock, size};
use super::directive::{Directive, Fate, is_a_plain_list};
use super::script::Header;
use crate::Span;

/// The short options that take no value.
pub const FLAGS: &str = "HOQVWhsv";
/// All that Gleaner looks at, each with its letter if it has one.
const KNOWN: &str = "A:account a:array b:begin D:chdir M:clusters comment c:cpus-per-task \
    d:dependency e:error exclusive export export-file G:gpus gpus-per-node gpus-per-socket \
    gpus-per-task gres H:hold i:input J:job-name mail-type mail-user mem mem-per-cpu mem-per-gpu nice \
    no-requeue F:nodefile N:nodes n:ntasks ntasks-per-gpu ntasks-per-node open-mode o:output O:overcommit \
    parsable p:partition priority q:qos requeue signal tasks-per-node test-only t:time time-min \
    v:verbose W:wait wait-all-nodes wckey wrap";
const HARMLESS: &str = "--account --comment --error --mail-type --mail-user --nice --no-requeue \
    --open-mode --output --parsable --partition --priority --qos --requeue --verbose --wckey";

/// `sbatch` also takes any start of a long option that is not ambiguous.
pub fn in_full(option: &str) -> String {
    let known = KNOWN.split(' ').map(|it| it.split_once(':').unwrap_or(("", it)));
    let (long, short) = (option.strip_prefix("--"), option.strip_prefix('-'));
    let is_meant = |(letter, name): &(&str, &str)| match long {
        Some(start) => name.starts_with(start),
        None => short == Some(letter),
    };
    match Vec::from_iter(known.filter(is_meant))[..] {
        [(_, "tasks-per-node")] => "--ntasks-per-node".to_owned(),
        [(_, name)] => format!("--{name}"),
        // With one dash it could be taken for one of PBS's.
        _ => format!("--{}", option.trim_start_matches('-')),
    }
}

pub fn read(mut directives: Vec<&mut Directive>) -> Asked {
    let parts = directives.split_mut(|it| it.is(&["--hetjob", "--packjob"]));
    let mut parts = Vec::from_iter(parts.map(component));
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let nothing = Mpi { overrides: Some([].into()), ..Mpi::default() };
    let cores = parts.iter().map(|it| it.describe(&nothing).cores()).fold(0, u64::saturating_add);
    Asked { time: parts.iter().find_map(|it| it.time), ..Asked::cores(cores) }
}

fn component(directives: &mut [&mut Directive]) -> Asked {
    let mut asked = Asked::default();
    for directive in directives.iter_mut() {
        directive.fate = match take(&mut asked, &directive.name, &directive.value) {
            _ if HARMLESS.split(' ').any(|name| name == directive.name) => Fate::Harmless,
            Some(()) => Fate::Carried,
            None => Fate::Untranslatable,
        };
    }
    let value = |name: &str| directives.iter().rfind(|it| it.name == name).map(|it| &*it.value);
    if let Some(each) = value("--ntasks-per-gpu").and_then(|it| it.parse::<u32>().ok()) {
        match value("--gpus").and_then(gpus) {
            Some(all) => asked.ranks = asked.ranks.or(Some(all.saturating_mul(each))),
            None => asked.ranks_per_node = Some(asked.node_gpus.max(1).saturating_mul(each)),
        }
    }
    if ["--gpus", "--gpus-per-task"].into_iter().filter_map(value).filter_map(gpus).any(|n| n > 0) {
        // It needs a node with one, and maybe no more than one such node.
        asked.node_gpus = asked.node_gpus.max(u32::from(asked.nodes.unwrap_or(1) == 1));
    }
    if value("--overcommit").is_some() {
        (asked.ranks, asked.ranks_per_node) = (asked.ranks.filter(|&ranks| ranks == 0), None);
    }
    if asked.ranks.or(asked.ranks_per_node).is_none() {
        // `mpirun` then starts a rank on each core, however many the nodes have.
        let exclusive = directives.iter_mut().filter(|it| it.name == "--exclusive");
        exclusive.for_each(|it| it.fate = Fate::Untranslatable);
    }
    asked
}

/// Gives nothing unless another system can be asked for just the same.
fn take(asked: &mut Asked, option: &str, value: &str) -> Option<()> {
    let number = || value.parse::<u32>().ok();
    match option {
        "--nodes" => {
            asked.nodes = value.split(['-', ',']).next()?.parse().ok();
            let (least, most) = value.split_once('-').unwrap_or((value, value));
            asked.nodes.filter(|_| least == most && !value.contains(','))?;
        }
        "--ntasks" => asked.ranks = Some(number()?),
        "--ntasks-per-node" => asked.ranks_per_node = Some(number()?),
        "--cpus-per-task" => asked.threads = Some(number()?),
        "--time" => asked.time = Some(time(value)?),
        "--mem" => asked.node_memory = Some(size(value, "M")?),
        "--mem-per-cpu" => asked.core_memory = Some(size(value, "M")?),
        "--gres" => {
            asked.node_gpus = value.split(',').filter(|it| is_gpu(it)).find_map(gpus)?;
            // A type of GPU has its name from the site.
            (value == "gpu" || value.strip_prefix("gpu:")?.parse::<u32>().is_ok()).then_some(())?;
        }
        "--gpus-per-node" => {
            asked.node_gpus = gpus(value)?;
            number()?;
        }
        "--exclusive" => asked.exclusive = value.is_empty().then_some(true)?,
        "--export" => is_a_plain_list(value).then_some(())?,
        "--job-name" => {}
        _ => return None,
    }
    Some(())
}

fn is_gpu(resource: &str) -> bool {
    resource.split(':').next() == Some("gpu")
}

/// Of `gpu`, `gpu:a100:2` or `a100:2`.
fn gpus(text: &str) -> Option<u32> {
    Some(text.rsplit(':').next()?.parse().unwrap_or(1))
}

/// A bare number is minutes; after days, it is hours.
fn time(text: &str) -> Option<Span> {
    let scales: &[u64] = match (text.contains('-'), text.matches(':').count()) {
        (false, 0) => &[60],
        (false, 1) => &[60, 1],
        (false, _) => &[3600, 60, 1],
        (true, colons) => &[86_400, 3600, 60, 1][..colons.min(2) + 2],
    };
    clock(text, scales)
}

/// The signal that `--signal=B:USR1@60` sends to the script alone.
pub fn warning_signal(header: &Header) -> Option<&str> {
    let (flags, rest) = header.find(&["--signal"])?.value.split_once(':')?;
    let signal = rest.split('@').next().filter(|_| flags.contains(['B', 'b']));
    signal.filter(|it| !it.is_empty() && it.chars().all(|it| it.is_ascii_alphanumeric()))
}
