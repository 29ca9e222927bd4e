//! Turns SUPPZ's counts into a snapshot. It names no nodes, so they are only numbered.

use std::time::Duration;

use gleaner_policy::snapshot::{
    Capacity, Condition, Limit, Measure, Node, NodeId, Obstacle, Partition, Placeholder,
    PlaceholderState, Queue, Request, RunningJob, Snapshot, WaitingJob, digest,
};

use super::text::{Pult, Row};
use crate::Settings;
use crate::settings::guess_nodes;

/// Placeholders wait at normal priority here.
const MOST_WAITING: u32 = 4;
/// Times are given in whole minutes.
const HOLE_MARGIN: Duration = Duration::from_secs(120);
/// Stands for the logical system that is used when none is named.
pub const DEFAULT_SYSTEM: &str = "default";

pub struct Observed<'a> {
    pub settings: &'a Settings,
    pub pult: Pult,
    /// From `mps`.
    pub own_jobs: Vec<(String, bool)>,
    pub mqinfo: Option<(Vec<Row>, Vec<Row>)>,
}

impl Observed<'_> {
    /// An id is the program's name, a dot and a number.
    fn tag<'a>(&self, id: &'a str) -> Option<&'a str> {
        self.settings.own_tag(&self.settings.user, id.split('.').next()?)
    }

    fn nodes_for(&self, cores: u32) -> u32 {
        cores.div_ceil(self.pult.node_cores).max(1)
    }

    /// How many jobs wait that are not this scavenger's placeholders.
    pub fn others_waiting(&self) -> u32 {
        let has_started = |id: &String| self.pult.running.iter().any(|job| job.id == *id);
        let own = self.own_jobs.iter().filter(|(id, waits)| *waits && !has_started(id));
        self.pult.waiting_jobs.saturating_sub(own.filter_map(|(id, _)| self.tag(id)).count() as u32)
    }

    /// `asked_for` gives the nodes and the time of a waiting placeholder, by its tag.
    pub fn snapshot(&self, asked_for: impl Fn(&str) -> (usize, Duration)) -> Snapshot {
        let Pult { nodes: count, free_nodes, locked_nodes, .. } = self.pult;
        // The free ones come first, then the placeholders', and the rest are owners'.
        let mut busy = free_nodes as usize..count as usize;
        let (mut placeholders, mut widths) = (Vec::new(), Vec::new());
        for (id, waits) in &self.own_jobs {
            let Some(tag) = self.tag(id) else { continue };
            let (state, (width, time_left)) =
                match self.pult.running.iter().find(|job| job.id == *id) {
                    Some(job) => (
                        PlaceholderState::Running,
                        (self.nodes_for(job.cores) as usize, job.time_left),
                    ),
                    None if *waits => (PlaceholderState::Waiting, asked_for(tag)),
                    None => (PlaceholderState::Leaving, (0, Duration::ZERO)),
                };
            let nodes = busy
                .by_ref()
                .take(if state == PlaceholderState::Running { width } else { 0 })
                .collect();
            placeholders.push(Placeholder {
                part: None,
                id: id.clone(),
                tag: tag.to_owned(),
                state,
                nodes,
                time_left,
                remark: None,
            });
            widths.push(width);
        }
        let capacity = Capacity::cores(self.pult.node_cores);
        let node = |id: NodeId| Node {
            used: if busy.contains(&id) { capacity } else { Capacity::default() },
            condition: if id < count as usize { Condition::Up } else { Condition::Closed },
            ..Node::idle(format!("node{}", id + 1), capacity)
        };
        let nodes: Vec<Node> = (0..(count + locked_nodes) as usize).map(node).collect();
        guess_nodes(&mut placeholders, &widths, &nodes);

        let name = self.settings.partitions.first().map_or(DEFAULT_SYSTEM, String::as_str);
        let is_allowed = self
            .settings
            .allowed_partitions
            .as_ref()
            .is_none_or(|all| all.iter().any(|it| it == name));
        let partition = Partition::new(name, 0);
        let (name, most) = ("the queue's length".into(), MOST_WAITING.into());
        Snapshot {
            pools: vec![(0..nodes.len()).collect()],
            nodes,
            all_partitions: Vec::from_iter(self.pult.is_open.then(|| (partition.clone(), true))),
            partitions: Vec::from_iter((self.pult.is_open && is_allowed).then_some(partition)),
            placeholders,
            hole_margin: HOLE_MARGIN,
            limits: vec![Limit { name, measure: Measure::WaitingJobs, most }],
            ..Snapshot::of(self.listed(busy).unwrap_or(Queue::counted(self.others_waiting())))
        }
    }

    /// `mqinfo` may be minutes old, so it counts only where it agrees with `pult`.
    fn listed(&self, mut owned: std::ops::Range<NodeId>) -> Option<Queue> {
        let (running, waiting) = self.mqinfo.as_ref()?;
        // It may cut a long id short.
        let is_own = |row: &&Row| {
            let own = |(id, _): &(String, bool)| id.starts_with(&row.id) && self.tag(id).is_some();
            row.user == self.pult.user && self.own_jobs.iter().any(own)
        };
        let running = running.iter().filter(|row| !is_own(row));
        let widths = running.clone().map(|row| u64::from(self.nodes_for(row.cores)));
        if waiting.len() != self.pult.waiting_jobs as usize
            || widths.sum::<u64>() != owned.len() as u64
        {
            return None;
        }
        let running = running.map(|row| {
            let nodes = owned.by_ref().take(self.nodes_for(row.cores) as usize);
            let shares = nodes.map(|node| (node, self.pult.node_cores)).collect();
            let elapsed = row
                .limit
                .saturating_sub(row.time_left.unwrap_or_default())
                .max(Duration::from_secs(30));
            RunningJob { shares, elapsed, time_left: row.time_left }
        });
        let waiting = waiting.iter().filter(|row| !is_own(row)).map(|row| {
            let id = format!("{} of {}", row.id, row.user);
            let request = Request::whole_nodes(self.nodes_for(row.cores));
            WaitingJob {
                obstacle: if row.is_deferred { Obstacle::Other } else { Obstacle::Nodes },
                origin: digest(&row.user),
                ..WaitingJob::new(id, 0, request, Some(row.limit))
            }
        });
        Some(Queue::Listed { running: running.collect(), waiting: waiting.collect() })
    }
}
