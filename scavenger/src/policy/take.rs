//! Which idle nodes to take, and for how long.

use std::collections::HashSet;
use std::time::Duration;

use gleaner_adapters::{Condition, NodeId, Partition};
use gleaner_link::cluster::{Demand, WaitingUnits};
use gleaner_workunits::quantity::Span;
use gleaner_workunits::resources::{Resources, counted};

use super::cluster::{Cluster, Cost, longest_placeholder, resources};
use super::forecast::Forecast;
use super::memory::{Memory, Own, Phase};
use super::{Action, Deed, MINUTE, Now, START_UP, Settings, whole_minutes};

/// Bounds both the commands of one poll and the placeholders that wait in the queue.
const MAX_WAITING: usize = 32;
/// After a failure, this many placeholders find out whether the fault has cleared.
const PROBES: usize = 1;
/// Slurm backfills a job only if it ends a minute before the reservation.
const HOLE_MARGIN: Duration = MINUTE;

pub struct Taken {
    pub actions: Vec<Action>,
    pub hindrance: Option<String>,
}

struct Taker<'a> {
    cluster: &'a Cluster<'a>,
    forecast: &'a Forecast<'a>,
    settings: &'a Settings,
    /// Units that no placeholder, running or on its way, has room for.
    unserved: Vec<WaitingUnits>,
    core_seconds_left: f64,
}

pub fn actions(
    cluster: &Cluster,
    forecast: &Forecast,
    limit: usize,
    demand: Option<&Demand>,
    settings: &Settings,
    memory: &mut Memory,
    now: Now,
) -> Taken {
    let nothing = |hindrance: Option<String>| Taken { actions: Vec::new(), hindrance };
    let demand = match (&settings.off, demand) {
        (Some(off), _) => return nothing(Some(off.clone())),
        (None, None) => return nothing(Some("the server cannot be reached".into())),
        (None, Some(demand)) => demand,
    };
    if demand.waiting.is_empty() {
        return nothing(None);
    }
    let trouble = memory.trouble.as_ref().map(|trouble| format!("backing off: {}", trouble.cause));
    if now.clock < memory.pause.until {
        return nothing(trouble);
    }

    let live: Vec<&Own> = memory.placeholders.values().filter(|own| own.is_live()).collect();
    let promised: f64 =
        live.iter().map(|own| own.time_left.as_secs_f64() * f64::from(own.cores)).sum();
    let core_seconds_left = memory.spending.core_seconds_left(settings.budget) - promised;
    let mut taker =
        Taker { cluster, forecast, settings, unserved: demand.waiting.clone(), core_seconds_left };
    let ours: HashSet<&str> = live.iter().flat_map(|own| &own.nodes).map(String::as_str).collect();
    taker.count_on(live.iter().copied().filter(|own| !own.worked));

    let mut idle = cluster.usable();
    idle.retain(|&node| taker.is_idle(node) && !ours.contains(cluster.name(node)));
    let (allowed, limit_reached) = allowance(memory, idle.len(), limit, settings);
    let idle_nodes = idle.len();
    idle.retain(|&node| {
        memory.node_pauses.get(cluster.name(node)).is_none_or(|pause| now.clock >= pause.until)
    });
    let paused_nodes = idle_nodes - idle.len();

    // Nodes that have not failed go first, and so do those that no job is due to take.
    let mut idle = Vec::from_iter(idle);
    idle.sort_by_key(|&node| {
        (
            memory.node_pauses.get(cluster.name(node)).map(|p| p.strikes),
            forecast.reserved[node].is_some(),
        )
    });
    let taken = idle.into_iter().filter_map(|node| taker.take(node, memory, now.clock));
    let actions: Vec<Action> = taken.take(allowed).collect();

    let hindrance = if taker.unserved.iter().all(|units| units.count == 0) || !actions.is_empty() {
        None
    } else if idle_nodes == 0 {
        Some("no node is idle".into())
    } else if allowed == 0 {
        Some(limit_reached)
    } else if paused_nodes > 0 {
        Some(format!("placeholders came to nothing on {}", counted(paused_nodes, "idle node")))
    } else if taker.cannot_afford_any() {
        Some("the budget is spent".into())
    } else {
        Some("no waiting unit fits an idle node for as long as it is idle".into())
    };
    Taken { actions, hindrance: trouble.or(hindrance) }
}

/// How many placeholders may be added, and the limit that says so.
fn allowance(memory: &Memory, idle: usize, limit: usize, settings: &Settings) -> (usize, String) {
    let all = || memory.placeholders.values().filter(|own| own.phase != Phase::Gone);
    let nodes: usize = all().map(|own| own.nodes.len()).sum();
    let waiting =
        all().filter(|own| matches!(own.phase, Phase::Submitted | Phase::Waiting)).count();
    // One that has ended counts until the server has said whether it worked.
    let unproven =
        memory.placeholders.values().filter(|own| !own.worked && !own.given_back).count();
    let ended_unproven = memory
        .placeholders
        .values()
        .any(|own| own.phase == Phase::Gone && !own.worked && !own.given_back);
    let on_trial = memory.pause.strikes > 0 || ended_unproven;
    let Settings { max_jobs, keep_free, .. } = *settings;
    let limits = [
        (
            limit.saturating_sub(nodes),
            format!("the limit of {} is reached", counted(limit, "node")),
        ),
        ((max_jobs as usize).saturating_sub(all().count()), format!("`max_jobs` is {max_jobs}")),
        (idle.saturating_sub(keep_free as usize), format!("`keep_free` is {keep_free}")),
        (MAX_WAITING.saturating_sub(waiting), "placeholders wait in the queue".to_owned()),
        (
            if on_trial { PROBES.saturating_sub(unproven) } else { usize::MAX },
            "a placeholder is on trial".to_owned(),
        ),
    ];
    limits.into_iter().min_by_key(|(count, _)| *count).unwrap_or_default()
}

impl Taker<'_> {
    fn is_idle(&self, node: NodeId) -> bool {
        self.cluster.cost[node] == Cost::Idle
            && self.cluster.snapshot.nodes[node].condition == Condition::Up
            && self.forecast.claims[node].is_none()
    }

    fn cannot_afford_any(&self) -> bool {
        let least_cores = self.cluster.snapshot.nodes.iter().map(|node| node.capacity.cores).min();
        self.core_seconds_left < f64::from(least_cores.unwrap_or(1)) * MINUTE.as_secs_f64()
    }

    /// Sets aside the units that placeholders on their way will take.
    fn count_on<'o>(&mut self, coming: impl Iterator<Item = &'o Own>) {
        let nodes = &self.cluster.snapshot.nodes;
        for own in coming {
            for node in nodes.iter().filter(|node| own.nodes.contains(&node.name)) {
                self.serve(&node.name, resources(node.capacity), |_| true);
            }
        }
    }

    fn serve(&mut self, node: &str, mut room: Resources, has_time: impl Fn(&WaitingUnits) -> bool) {
        for units in
            self.unserved.iter_mut().filter(|units| may_use(units, node) && has_time(units))
        {
            let count = room.fits(units.need).min(units.count.try_into().unwrap_or(u32::MAX));
            units.count -= u64::from(count);
            room = room.less(units.need, count);
        }
    }

    fn take(&mut self, node: NodeId, memory: &mut Memory, now: Duration) -> Option<Action> {
        let (cluster, settings) = (self.cluster, self.settings);
        let mut partitions = cluster.snapshot.partitions.iter();
        let (partition, time) =
            partitions.find_map(|partition| Some((partition, self.time_on(node, partition)?)))?;
        let (name, capacity) = (cluster.name(node), cluster.capacity(node));
        let longest = longest_placeholder(partition, settings);
        self.serve(name, resources(capacity), |units| time_for(units, longest, settings) <= time);
        self.core_seconds_left -= time.as_secs_f64() * f64::from(capacity.cores);

        memory.serial = memory.serial.wrapping_add(1);
        let (tag, nodes) =
            (format!("{}{:x}", settings.tag_prefix, memory.serial), vec![name.to_owned()]);
        memory.placeholders.insert(tag.clone(), Own::new(nodes.clone(), capacity.cores, time, now));
        let reason = match self.forecast.reserved[node] {
            Some(reserved) => format!(
                "it is idle until job {} is due, in {}",
                reserved.job,
                Span::from(reserved.after)
            ),
            None => "it is idle and no waiting job needs it".to_owned(),
        };
        Some(Action {
            deed: Deed::Submit { tag, nodes, partition: partition.name.clone(), time: time.into() },
            reason,
        })
    }

    /// The length of a placeholder for the first waiting units that it could serve.
    fn time_on(&self, node: NodeId, partition: &Partition) -> Option<Duration> {
        let (cluster, settings) = (self.cluster, self.settings);
        let capacity = cluster.capacity(node);
        let longest = longest_placeholder(partition, settings);
        let hole = self.forecast.reserved[node]
            .map_or(Duration::MAX, |reserved| reserved.after.saturating_sub(HOLE_MARGIN));
        let affordable = (self.core_seconds_left / f64::from(capacity.cores.max(1))).max(0.0);
        let most = whole_minutes(
            longest.min(hole).min(Duration::try_from_secs_f64(affordable).unwrap_or(Duration::MAX)),
        );
        let fitting = self.unserved.iter().filter(|units| {
            units.count > 0
                && may_use(units, cluster.name(node))
                && resources(capacity).fits(units.need) > 0
        });
        let needed = fitting
            .map(|units| time_for(units, longest, settings))
            .find(|&needed| needed <= most)?;
        let time = whole_minutes(settings.placeholder_time).max(needed).min(most);
        cluster.pools[partition.pool].contains(&node).then_some(time)
    }
}

fn may_use(units: &WaitingUnits, node: &str) -> bool {
    !units.avoid.iter().any(|avoided| avoided == node)
}

/// The shortest placeholder that is of use to these units.
fn time_for(units: &WaitingUnits, longest: Duration, settings: &Settings) -> Duration {
    let with_overhead = |work: Span| {
        whole_minutes(
            work.duration() + settings.margin + START_UP + MINUTE - Duration::from_millis(1),
        )
    };
    with_overhead(units.expected_time).max(with_overhead(units.wanted_time).min(longest))
}
