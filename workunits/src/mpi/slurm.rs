//! The options of `sbatch`: reading a script's, and writing a job's.

use super::asked::{Asked, clock, mebibytes, size};
use super::directive::{Directive, Fate, STDERR, STDOUT, is_a_plain_list};
use super::request::{Follower, Options, Terms};
use super::script::Header;
use super::{Mpi, Part};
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

/// With a script's `own` directives, only what goes before them.
pub fn options(mpi: &Mpi, own: Option<&Header>, terms: &Terms) -> Options {
    let mut all = Options::default();
    let is = |part| own.is_none() || mpi.overrides(part);
    let mut add = |is_wanted: bool, option: &str, value: Option<String>| {
        all.groups.extend(value.filter(|_| is_wanted).map(|it| vec![format!("--{option}={it}")]));
    };
    let positive = |number: u64| (number > 0).then(|| number.to_string());
    let (minutes, threads) = (mpi.minutes(), u64::from(mpi.threads()));
    let nodes = if own.is_some() { mpi.nodes } else { mpi.node_count() };
    let is_even = nodes.is_some_and(|nodes| mpi.ranks.is_multiple_of(nodes));
    add(true, "job-name", terms.name.map(String::from));
    add(is(Part::Ranks), "ntasks", positive(mpi.ranks.into()));
    add(is(Part::Time), "time", Some(format!("{:02}:{:02}:00", minutes / 60, minutes % 60)));
    add(is(Part::Nodes), "nodes", nodes.map(|nodes| nodes.to_string()));
    add(own.is_none() && is_even, "ntasks-per-node", positive(mpi.ranks_per_node().into()));
    add(is(Part::Threads) && (own.is_some() || threads > 1), "cpus-per-task", positive(threads));
    add(is(Part::Memory), "mem", positive(mebibytes(mpi.memory)));
    let core_memory = mebibytes(mpi.rank_memory).div_ceil(threads.max(1));
    add(is(Part::Memory), "mem-per-cpu", positive(core_memory));
    add(is(Part::Gpus), "gres", resources(mpi.gpus, own));
    add(true, "partition", terms.partition.map(String::from));
    add(true, "account", terms.account.map(String::from));
    add(!terms.after.is_empty(), "dependency", Some(format!("afterok:{}", terms.after.join(":"))));
    all.groups.extend((is(Part::Exclusive) && mpi.exclusive).then(|| vec!["--exclusive".into()]));
    if is(Part::Memory) {
        all.replaced.extend(["--mem", "--mem-per-cpu", "--mem-per-gpu"]);
    }
    if is(Part::Gpus) {
        all.replaced.extend(["--gres", "--gpus", "--gpus-per-node"]);
    }
    if terms.follower.is_some() && own.is_none_or(|own| own.find(&["--requeue"]).is_none()) {
        all.groups.push(vec!["--no-requeue".into()]);
    }
    // Slurm obeys `#PBS` lines anywhere in a script.
    let ignores_pbs = own.is_none() || terms.follower.is_some();
    all.groups.extend(ignores_pbs.then(|| vec!["--ignore-pbs".into()]));
    all
}

/// So many GPUs of the script's type, and its other resources.
fn resources(count: u32, own: Option<&Header>) -> Option<String> {
    let value = |names: &[&str]| own.and_then(|own| own.find(names)).map_or("", |it| &*it.value);
    let (gpu, others): (Vec<_>, Vec<_>) = value(&["--gres"]).split(',').partition(|it| is_gpu(it));
    let parts = gpu.into_iter().chain([value(&["--gpus-per-node", "--gpus"])]);
    let is_a_type = |it: &&str| !["", "gpu"].contains(it) && it.parse::<u32>().is_err();
    let kind = parts.flat_map(|it| it.split(':')).find(is_a_type);
    let gpus = format!("gpu:{}{count}", kind.map_or(String::new(), |kind| format!("{kind}:")));
    let all = others.into_iter().filter(|it| !it.is_empty()).chain((count > 0).then_some(&*gpus));
    Some(Vec::from_iter(all).join(",")).filter(|list| !list.is_empty())
}

/// The job has the follower's name, so its files get the script's from here. Where it names no file,
/// Slurm's own words go to the follower.
pub fn log_options(own: Option<&Header>, title: &str, follower: &Follower) -> Vec<String> {
    let literal = |text: &str| text.replace('%', "%%");
    let find = |names: &[&str]| own.and_then(|own| own.find(names));
    let named = [STDOUT, STDERR, &["--input"]].into_iter().filter_map(find);
    let titled = named.filter(|it| it.value.contains("%x")).map(|it| {
        let parts = it.value.split("%%").map(|part| part.replace("%x", &literal(title)));
        format!("{}={}", it.name, Vec::from_iter(parts).join("%%"))
    });
    let unnamed = match (find(STDOUT), find(STDERR)) {
        (None, None) => Some(format!("--output={}/slurm-%j.out", literal(follower.log_folder))),
        (None, Some(_)) => Some("--output=/dev/null".to_owned()),
        (Some(_), _) => None,
    };
    titled.chain(unnamed).collect()
}
