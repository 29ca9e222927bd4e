//! Turns a snapshot into the [`Outlook`] that the server shows and plans with.

use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_protocol::cluster::NodeState;
use gleaner_protocol::outlook::{Booking, Load, NodeGroup, Outlook, Prospect};
use gleaner_workunits::Span;

use crate::snapshot::{
    Capacity, Node, Obstacle, Partition, PoolId, Queue, RunningJob, Snapshot, WaitingJob,
};
use crate::{node_states, resources};

/// How many waiting jobs get a place in the schedule.
const DEPTH: usize = 200;
const NEVER: u64 = u64::MAX;

/// `mpi_partitions`: those that MPI jobs may go to, where empty means all. Absent if none may come.
pub fn outlook(snapshot: &Snapshot, mpi_partitions: Option<&[String]>) -> Outlook {
    let (states, mut groups) = (node_states(snapshot), BTreeMap::<_, Vec<String>>::new());
    for (node, &state) in snapshot.nodes.iter().zip(&states) {
        groups.entry((state, node.capacity)).or_default().push(node.name.clone());
    }
    let group = |((state, each), names)| NodeGroup { state, each: resources(each), names };
    let cores = snapshot.nodes.iter().zip(&states).flat_map(|(node, &state)| {
        let rest = if state == NodeState::Owner { NodeState::Idle } else { state };
        [(NodeState::Owner, node.used.cores), (rest, node.capacity.less(node.used).cores)]
    });
    let (mut load, mut schedule) = (Load { cores: cores.collect(), ..Load::default() }, None);
    let mut calendar = None;
    match &snapshot.queue {
        Queue::Listed { running, waiting } => {
            let waiting = waiting.iter().filter(|job| job.obstacle != Obstacle::Other);
            let node_cores =
                snapshot.nodes.iter().map(|node| node.capacity.cores).min().unwrap_or(1);
            let cores = |job: &WaitingJob| {
                job.request.cores_taken(node_cores.into()).saturating_mul(job.copies.into())
            };
            load.waiting_jobs = waiting.clone().map(|job| job.copies).fold(0, u32::saturating_add);
            load.waiting_cores = Some(waiting.clone().map(cores).fold(0, u64::saturating_add));
            schedule =
                Some(calendar.insert(Calendar::new(snapshot, &states)).fill(running, waiting));
        }
        Queue::Counted { waiting, .. } => load.waiting_jobs = *waiting,
        Queue::Unknown(_) => {}
    }
    let is_offered = |(it, _): &&(Partition, bool)| {
        mpi_partitions.is_some_and(|names| names.is_empty() || names.contains(&it.name))
    };
    let offered = snapshot.all_partitions.iter().filter(is_offered);
    let partitions = offered.map(|(partition, is_default)| Prospect {
        is_default: *is_default || mpi_partitions != Some(&[]),
        free_cores: calendar.as_ref().map(|it| it.free_cores(partition.pool)).unwrap_or_default(),
        ..prospect(snapshot, &states, partition)
    });
    let nodes = groups.into_iter().map(group).collect();
    Outlook { nodes, load, schedule, partitions: partitions.collect(), ..Outlook::default() }
}

fn prospect(snapshot: &Snapshot, states: &[NodeState], partition: &Partition) -> Prospect {
    let (mut all, mut free) = (BTreeMap::<Capacity, u32>::new(), BTreeMap::<Capacity, u32>::new());
    for &id in &snapshot.pools[partition.pool] {
        let Node { capacity, used, .. } = snapshot.nodes[id];
        *all.entry(capacity).or_default() += 1;
        // No memory at all would read as unknown.
        let has_memory = capacity.memory_mib == 0 || used.memory_mib < capacity.memory_mib;
        if states[id] != NodeState::Unavailable && has_memory {
            *free.entry(capacity.less(used)).or_default() += 1;
        }
    }
    let [nodes, free_now] = [all, free]
        .map(|kinds| kinds.into_iter().map(|(each, count)| (resources(each), count)).collect());
    let (name, max_time) = (partition.name.clone(), partition.max_time.map(Span::from));
    let Partition { min_nodes, max_nodes, is_down, .. } = *partition;
    Prospect {
        name,
        max_time,
        min_nodes,
        max_nodes,
        is_down,
        nodes,
        free_now,
        ..Prospect::default()
    }
}

/// Free cores over time, counted for each zone: a set of nodes that are in the same pools.
struct Calendar {
    zone_of_node: Vec<usize>,
    /// By zone: its pools, and the cores of its largest node.
    zones: Vec<(Vec<PoolId>, u32)>,
    /// From each of these seconds on, what is free in each zone.
    steps: BTreeMap<u64, Vec<i64>>,
}

impl Calendar {
    fn new(snapshot: &Snapshot, states: &[NodeState]) -> Self {
        let mut pools_of_node = vec![Vec::new(); snapshot.nodes.len()];
        for (pool, nodes) in snapshot.pools.iter().enumerate() {
            let open = nodes.iter().filter(|&&node| states[node] != NodeState::Unavailable);
            open.for_each(|&node| pools_of_node[node].push(pool));
        }
        let (mut places, mut zones, mut free) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut zone_of_node = Vec::new();
        for (node, pools) in snapshot.nodes.iter().zip(&pools_of_node) {
            let zone = *places.entry(pools).or_insert_with(|| {
                zones.push((pools.clone(), 0));
                free.push(0);
                zones.len() - 1
            });
            zones[zone].1 = node.capacity.cores.max(zones[zone].1);
            free[zone] += i64::from(node.capacity.cores);
            zone_of_node.push(zone);
        }
        Self { zone_of_node, zones, steps: BTreeMap::from([(0, free)]) }
    }

    /// Each waiting job in turn gets the earliest time that delays none before it.
    fn fill<'a>(
        &mut self,
        running: &[RunningJob],
        waiting: impl Iterator<Item = &'a WaitingJob>,
    ) -> Vec<Booking> {
        let mut by_end = BTreeMap::<u64, Vec<i64>>::new();
        for job in running {
            let end = job.time_left.map_or(NEVER, roughly);
            let taken = by_end.entry(end).or_insert_with(|| vec![0; self.zones.len()]);
            for &(node, cores) in &job.shares {
                taken[self.zone_of_node[node]] += i64::from(cores);
            }
        }
        let mut bookings = Vec::new();
        bookings.extend(by_end.iter().map(|(&end, taken)| self.book(None, 0, end, taken)));
        for job in waiting.flat_map(|job| (0..job.copies).map(move |_| job)).take(DEPTH) {
            let length = job.time_limit.map_or(NEVER, |limit| limit.as_secs().max(1));
            let places = job.pools.iter().filter_map(|&pool| self.earliest(job, pool, length));
            if let Some((start, taken)) = places.min() {
                let end = start.saturating_add(length);
                bookings.push(self.book(Some(job.id.clone()), start, end, &taken));
            }
        }
        bookings
    }

    /// When the job can start in a pool, and what it then takes of each zone.
    fn earliest(&self, job: &WaitingJob, pool: PoolId, length: u64) -> Option<(u64, Vec<i64>)> {
        let inside = |zone: usize| self.zones[zone].0.binary_search(&pool).is_ok();
        let zones: Vec<usize> = (0..self.zones.len()).filter(|&zone| inside(zone)).collect();
        let node_cores = zones.iter().map(|&zone| self.zones[zone].1).max()?;
        let needed = i64::try_from(job.request.cores_taken(node_cores.into())).ok()?;
        self.steps.iter().find_map(|(&start, free)| {
            let mut least: Vec<i64> = zones.iter().map(|&zone| free[zone]).collect();
            for (_, free) in self.steps.range(start..start.saturating_add(length)) {
                zones
                    .iter()
                    .zip(&mut least)
                    .for_each(|(&zone, least)| *least = free[zone].clamp(0, (*least).max(0)));
                if least.iter().sum::<i64>() < needed {
                    return None;
                }
            }
            let (mut taken, mut lacking) = (vec![0; self.zones.len()], needed);
            for (&zone, free) in zones.iter().zip(least) {
                taken[zone] = lacking.min(free);
                lacking -= taken[zone];
            }
            Some((start, taken))
        })
    }

    fn free_cores(&self, pool: PoolId) -> Vec<(Span, u64)> {
        let in_pool = |free: &[i64]| {
            let zones = self.zones.iter().zip(free).filter(|((pools, _), _)| pools.contains(&pool));
            zones.map(|(_, free)| free.max(&0).unsigned_abs()).sum()
        };
        self.steps.iter().map(|(&from, free)| (Span::from_secs(from), in_pool(free))).collect()
    }

    fn book(&mut self, job: Option<String>, start: u64, end: u64, taken: &[i64]) -> Booking {
        let at_end = self.steps.range(..=end).next_back().map(|(_, free)| free.clone());
        self.steps.extend(at_end.filter(|_| end != NEVER).map(|free| (end, free)));
        for (_, free) in self.steps.range_mut(start..end) {
            free.iter_mut().zip(taken).for_each(|(free, taken)| *free -= taken);
        }
        let (cores, starts_in) = (taken.iter().sum::<i64>().unsigned_abs(), Span::from_secs(start));
        Booking { job, cores, starts_in, ends_in: (end != NEVER).then(|| Span::from_secs(end)) }
    }
}

/// In seconds, rounded up by at most a minute or 3%, so that many jobs end at few times.
fn roughly(time: Duration) -> u64 {
    let minutes = time.as_secs().div_ceil(60).max(1);
    minutes.next_multiple_of(1 << minutes.ilog2().saturating_sub(5)).saturating_mul(60)
}

#[cfg(test)]
mod tests {
    use crate::snapshot::Request;

    use super::*;
    use crate::scene::Scene;

    fn starts(scene: &Scene) -> Vec<(String, u64)> {
        let schedule = outlook(&scene.snapshot, None).schedule.unwrap().into_iter();
        schedule.filter_map(|at| Some((at.job?, at.starts_in.millis() / 60_000))).collect()
    }

    #[test]
    fn short_jobs_fill_the_hole_in_front_of_a_wide_one() {
        let mut scene = Scene::new(4);
        scene.runs(0..2, 30);
        for (id, nodes, minutes) in
            [("wide", 4, 10), ("long", 2, 31), ("short", 2, 30), ("huge", 5, 1)]
        {
            scene.waits(id, nodes, minutes);
        }
        assert_eq!(starts(&scene), [("wide".into(), 30), ("long".into(), 40), ("short".into(), 0)]);
    }

    #[test]
    fn partitions_that_share_nodes_compete_for_them() {
        let mut scene = Scene::new(4);
        scene.snapshot.pools.extend([vec![0, 1], vec![2, 3]]);
        scene.waits("left", 2, 20).pools = vec![1];
        scene.waits("all", 3, 10);
        scene.waits("right", 2, 15).pools = vec![2];
        assert_eq!(starts(&scene), [("left".into(), 0), ("all".into(), 20), ("right".into(), 0)]);
    }

    #[test]
    fn the_load_counts_cores_and_only_jobs_that_could_start() {
        let mut scene = Scene::new(3);
        scene.snapshot.nodes[0].used.cores = 1;
        scene.waits("array", 1, 5).copies = 3;
        scene.waits("held", 1, 5).obstacle = Obstacle::Other;
        scene.waits("small", 1, 5).request = Request::cores(2);
        let Load { cores, waiting_jobs, waiting_cores } = outlook(&scene.snapshot, None).load;
        assert_eq!((cores.owner, cores.idle, waiting_jobs, waiting_cores), (1, 11, 4, Some(14)));
    }
}
