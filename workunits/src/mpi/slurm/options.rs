//! Writes a job's options for `sbatch`.

use super::is_gpu;
use crate::mpi::asked::mebibytes;
use crate::mpi::directive::{STDERR, STDOUT};
use crate::mpi::request::{Follower, Options, Terms};
use crate::mpi::script::Header;
use crate::mpi::{Mpi, Part};

const LONGEST_PATH: usize = 4096;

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
    let titled =
        named.filter(|it| it.value.len() <= LONGEST_PATH && it.value.contains("%x")).map(|it| {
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
