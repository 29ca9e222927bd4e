//! What a waiting job asks for. Whatever is not fully understood makes it a request for at least
//! that much, on every node that it could mean.

use gleaner_policy::snapshot::{Capacity, Obstacle, Request, WaitingJob, digest};

use super::config::Config;
use super::jobs::{JobRow, Sharing};
use super::machine::{Machine, Wishes, is_understood};
use super::{reasons, text};

/// What is known of a job beside its row.
pub struct Context<'a> {
    pub config: &'a Config,
    pub obstacle: Obstacle,
    /// A host list.
    pub excluded: &'a str,
    pub follows_a_placeholder: bool,
}

pub fn waiting_job<'a>(
    job: &'a JobRow,
    context: &Context<'a>,
    machine: &mut Machine<'a>,
) -> WaitingJob {
    let partitions = Vec::from_iter(job.partitions.iter().map(|name| machine.partition(name)));
    let (size, gpus) = (job.size, job.gres.as_deref().and_then(text::gpus_asked));
    let mut required = machine.find(&job.required).unwrap_or_default();
    // Since 23.02, a list with more nodes than the job has is a choice.
    let is_choice = required.len() > size.nodes as usize;
    let wishes = Wishes {
        constraint: job.features.as_deref().unwrap_or_default(),
        excluded: context.excluded,
        among: if is_choice { &job.required } else { "" },
        gpu_type: gpus.map_or("", |(kind, _)| kind),
    };
    let are_heeded = partitions.iter().all(|&pool| machine.can_heed(pool, wishes));
    let heeded = if are_heeded { wishes } else { Wishes::default() };
    // Its cores come in tasks, which may not fill the nodes that are counted for it.
    let has_odd_tasks = size.min_cores_per_node > 1
        && size.nodes > 1
        && size.cores != size.nodes.saturating_mul(size.min_cores_per_node);
    let is_exact = job.is_usual
        && are_heeded
        && gpus.is_some()
        && job.features.as_deref().is_some_and(is_understood)
        && partitions.iter().all(Option::is_some)
        && size.sharing != Sharing::Unknown
        && job.reservation.is_none()
        && job.min_time.is_none()
        && !has_odd_tasks
        && (context.obstacle != Obstacle::Nodes || reasons::is_ordinary(&job.reason));

    let is_exclusive =
        |pool: &Option<usize>| pool.is_some_and(|it| machine.partitions[it].exclusive);
    let exclusive = size.sharing == Sharing::Never
        || context.config.whole_nodes
        || partitions.iter().all(is_exclusive);
    let node_gpus = gpus.map_or(0, |(_, count)| count);
    let [mut request, mut least] = shapes(job, context.config, (exclusive, node_gpus), is_exact);
    if job.reservation.is_some() {
        // Its reservation may hold any part of what it needs.
        [request, least] = [Request::cores(1); 2];
    }
    if is_choice || job.reservation.is_some() {
        required.clear();
    }
    WaitingJob {
        id: job
            .tasks
            .map_or_else(|| job.id.clone(), |(left, _)| format!("{} (array, {left} left)", job.id)),
        copies: job.tasks.map_or(1, |(_, at_once)| at_once),
        pools: partitions.into_iter().map(|pool| machine.narrow(pool, heeded)).collect(),
        required,
        request,
        least,
        is_exact,
        time_limit: job.min_time.or(job.time_left),
        obstacle: context.obstacle,
        follows_a_placeholder: context.follows_a_placeholder,
        origin: digest((job.user, &job.partitions, &job.qos, &job.account, wishes, job.oddities)),
    }
}

/// What it most likely needs, and what it certainly needs.
fn shapes(
    job: &JobRow,
    config: &Config,
    (exclusive, gpus): (bool, u32),
    is_exact: bool,
) -> [Request; 2] {
    let size = job.size;
    let memory = |mebibytes: u64| if config.counts_memory { mebibytes } else { 0 };
    let max_nodes = (size.min_nodes == size.nodes).then_some(size.nodes);
    // For a job that names no number of nodes, Slurm shows a guess that looks like `--nodes=1`.
    let may_spread = !is_exact || size.min_nodes == 1 || !job.required.is_empty();
    let least = Request {
        min_nodes: size.min_nodes,
        max_nodes: max_nodes.filter(|_| !may_spread),
        cores: size.cores,
        each: Capacity {
            cores: size.min_cores_per_node,
            memory_mib: memory(if job.is_usual { size.min_memory_mib } else { 0 }),
            gpus,
        },
        exclusive,
    };
    let wants_all_memory = config.counts_memory && size.min_memory_mib == 0;
    let likely = Request {
        max_nodes,
        each: Capacity {
            memory_mib: memory(size.memory_mib / u64::from(size.nodes)),
            gpus: gpus.max(size.gpus / size.nodes),
            ..least.each
        },
        exclusive: exclusive || wants_all_memory || size.sharing == Sharing::Unknown,
        ..least
    };
    [likely, least]
}
