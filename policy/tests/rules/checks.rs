//! The policy's rules, each as a check of one decision against the true state of the cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use gleaner_policy::snapshot::{
    NodeId, Obstacle, Placeholder, PlaceholderState, Queue, Snapshot, WaitingJob,
};
use gleaner_policy::{Action, ActionKind, Settings};
use gleaner_protocol::cluster::Demand;

use crate::world::{CORES, World};

pub struct Step<'a> {
    pub world: &'a World,
    pub snapshot: &'a Snapshot,
    pub demand: Option<&'a Demand>,
    pub settings: &'a Settings,
    pub actions: &'a [Action],
    /// Failed polls in a row, this one included, that the scavenger can remember.
    pub failed_polls: u32,
    /// The placeholders that it remembers a poll showing, by job.
    pub known: &'a BTreeSet<String>,
    /// For how long it has had its state.
    pub remembers_for: Duration,
    /// The limit of the window that is open now.
    pub window: Option<u32>,
}

pub fn node_ids(names: &[String]) -> Vec<NodeId> {
    names.iter().map(|name| name.parse().unwrap()).collect()
}

impl Step<'_> {
    pub fn check(&self) {
        self.touches_only_its_own();
        if let Queue::Unknown(_) = self.snapshot.queue {
            return self.takes_nothing_when_blind();
        }
        self.takes_only_idle_nodes_and_only_for_work();
        self.waiting_placeholders_are_few_and_go_first();
        self.limits_hold();
        if self.world.is_counted {
            self.makes_way_for_a_counted_queue();
        } else {
            self.the_first_job_gets_its_nodes_and_no_more();
            self.the_first_job_keeps_its_reservation();
            self.a_new_job_that_fits_is_offered_nodes_whatever_the_forecast();
        }
    }

    /// The nodes and the time of each.
    fn submitted(&self) -> Vec<(Vec<NodeId>, Duration)> {
        let submissions = self.actions.iter().filter_map(|action| match &action.kind {
            ActionKind::Submit { nodes, time, .. } => Some((node_ids(nodes), time.duration())),
            _ => None,
        });
        submissions.collect()
    }

    fn ends(&self, placeholder: &Placeholder) -> bool {
        self.actions.iter().any(|action| match &action.kind {
            ActionKind::Withdraw { job, .. } | ActionKind::Yield { job, .. } => {
                *job == placeholder.id
            }
            ActionKind::Release { .. } | ActionKind::Submit { .. } => false,
        })
    }

    fn staying(&self) -> impl Iterator<Item = &Placeholder> {
        let placeholders = self.snapshot.placeholders.iter();
        placeholders.filter(|own| own.state != PlaceholderState::Leaving && !self.ends(own))
    }

    /// Each node that placeholders have or ask for after this step, and for how long.
    fn taken(&self) -> Vec<(NodeId, Duration)> {
        let all =
            self.staying().map(|own| (own.nodes.clone(), own.time_left)).chain(self.submitted());
        all.flat_map(|(nodes, time)| nodes.into_iter().map(move |node| (node, time))).collect()
    }

    fn yielded_for_jobs(&self) -> Vec<usize> {
        let for_jobs =
            self.actions.iter().filter(|action| action.reason.contains("can start there"));
        let widths = for_jobs.filter_map(|action| match &action.kind {
            ActionKind::Yield { nodes, .. } => Some(nodes.len()),
            _ => None,
        });
        widths.collect()
    }

    fn demanding(&self) -> impl Iterator<Item = &(WaitingJob, Duration)> {
        self.world.waiting.iter().filter(|(job, _)| job.obstacle != Obstacle::Other)
    }

    /// The first waiting job, while it cannot have been excused.
    fn first_job(&self) -> Option<&WaitingJob> {
        let (job, arrived) = self.demanding().next()?;
        (self.world.clock < *arrived + self.snapshot.passes.full).then_some(job)
    }

    fn touches_only_its_own(&self) {
        for action in self.actions {
            match &action.kind {
                ActionKind::Submit { tag, .. } => {
                    assert!(
                        tag.starts_with(&self.settings.tag_prefix)
                            && !self.world.tags.contains(tag)
                    );
                }
                ActionKind::Withdraw { job, .. }
                | ActionKind::Yield { job, .. }
                | ActionKind::Release { job, .. } => {
                    assert!(self.world.tags.iter().any(|tag| *job == format!("job-{tag}")));
                }
            }
        }
    }

    fn takes_nothing_when_blind(&self) {
        assert_eq!(self.submitted(), []);
        for (own, _) in self.world.placeholders.iter().filter(|_| self.failed_polls >= 3) {
            let is_held = own.state != PlaceholderState::Leaving && self.known.contains(&own.id);
            assert!(!is_held || self.ends(own), "{own:?} is kept");
        }
    }

    fn takes_only_idle_nodes_and_only_for_work(&self) {
        let has_work = self.demand.is_some_and(|demand| !demand.waiting.is_empty());
        assert!(has_work && self.settings.off.is_none() || self.submitted().is_empty());
        // A submission that has not shown up yet is known only from the state.
        let is_known =
            |taken_in: Duration| taken_in <= self.world.clock || self.remembers_for.as_secs() > 60;
        let own = self.world.placeholders.iter().filter(|(_, taken_in)| is_known(*taken_in));
        let mut own: BTreeSet<NodeId> = own.flat_map(|(own, _)| own.nodes.clone()).collect();
        for (nodes, time) in self.submitted() {
            assert!(time <= self.settings.placeholder_time && time.as_secs().is_multiple_of(60));
            assert!(nodes.iter().all(|&node| self.world.suits(node, time) && own.insert(node)));
        }
        if self.settings.off.is_some() {
            assert_eq!(self.taken(), []);
        }
    }

    fn waiting_placeholders_are_few_and_go_first(&self) {
        let rank = |action: &Action| match action.kind {
            ActionKind::Withdraw { .. } => 0,
            ActionKind::Yield { .. } => 1,
            ActionKind::Release { .. } => 2,
            ActionKind::Submit { .. } => 3,
        };
        assert!(self.actions.is_sorted_by_key(rank));
        let waiting = self.staying().filter(|own| own.state == PlaceholderState::Waiting);
        let waiting = waiting.count() + self.submitted().len();
        assert!(waiting <= 32 || self.submitted().is_empty());
        let has_one_pool = self.world.pools.len() == 1;
        assert!(waiting == 0 || !has_one_pool || self.yielded_for_jobs().is_empty());
    }

    fn limits_hold(&self) {
        let Settings { max_nodes, max_jobs, keep_free, budget, .. } = *self.settings;
        let limit = max_nodes.into_iter().chain(self.window).min().unwrap_or(u32::MAX);
        assert!(self.taken().len() <= limit as usize);
        assert!(self.staying().count() + self.submitted().len() <= max_jobs as usize);
        let unowned =
            (0..self.world.nodes.len()).filter(|&node| self.world.nodes[node].used.cores == 0);
        assert!(
            self.taken().is_empty() || unowned.count() >= self.taken().len() + keep_free as usize
        );
        if let Some(budget) = budget.filter(|_| self.remembers_for == self.world.clock) {
            // A placeholder's last moments fall between two polls.
            let slack =
                5 * u64::from(CORES) * (self.world.nodes.len() * self.world.tags.len()) as u64;
            assert!(self.world.core_seconds_spent <= (budget.core_hours * 3600.0) as u64 + slack);
        }
    }

    fn makes_way_for_a_counted_queue(&self) {
        let runs = |own: &Placeholder| own.state == PlaceholderState::Running;
        let mut running = self.snapshot.placeholders.iter().filter(|own| runs(own)).peekable();
        if !self.world.waiting.is_empty() {
            assert_eq!(self.submitted(), []);
            assert!(running.peek().is_none() || running.any(|own| self.ends(own)));
        }
    }

    fn the_first_job_gets_its_nodes_and_no_more(&self) {
        let for_a_job = self.actions.iter().find(|action| action.reason.starts_with("job "));
        assert!(self.demanding().count() > 0 || for_a_job.is_none());
        let Some(job) = self.first_job() else { return };
        let (width, taken) = (job.request.min_nodes as usize, self.taken());
        let pool = self.world.pools[job.pools[0]].iter().copied();
        let room: Vec<NodeId> =
            pool.filter(|&node| self.world.suits(node, job.time_limit.unwrap())).collect();
        let free = room.iter().filter(|node| taken.iter().all(|(other, _)| other != *node));
        assert!(room.len() < width || free.count() >= width, "{job:?} lacks nodes");

        let running =
            self.snapshot.placeholders.iter().filter(|own| own.state == PlaceholderState::Running);
        let held = running.flat_map(|own| &own.nodes).filter(|node| room.contains(node)).count();
        let lacking = if room.len() < width { 0 } else { width.saturating_sub(room.len() - held) };
        if self.demanding().count() == 1 {
            assert!(self.yielded_for_jobs().len() <= lacking, "more than {lacking} are yielded");
        }
    }

    /// Of all that fit, one at least: any of them may start, and leave no room for the others.
    fn a_new_job_that_fits_is_offered_nodes_whatever_the_forecast(&self) {
        let taken = self.taken();
        let fits = |job: &WaitingJob, is_beside_placeholders: bool| {
            let pool = self.world.pools[job.pools[0]].iter();
            let room = pool.filter(|&&node| self.world.suits(node, job.time_limit.unwrap()));
            let is_free = |node: &&NodeId| taken.iter().all(|(other, _)| other != *node);
            room.filter(|node| !is_beside_placeholders || is_free(node)).count()
                >= job.request.min_nodes as usize
        };
        let is_new = |arrived: Duration| self.world.clock < arrived + self.snapshot.passes.full;
        if self.demanding().any(|(job, arrived)| is_new(*arrived) && fits(job, false)) {
            assert!(self.demanding().any(|(job, _)| fits(job, true)), "no job has room");
        }
    }

    /// Otherwise a later job could start in front of it.
    fn the_first_job_keeps_its_reservation(&self) {
        let Some(job) = self.first_job().filter(|_| self.demanding().count() == 1) else { return };
        let free_in = |node: NodeId| {
            let user = self.world.running.iter().find(|job| job.shares.contains(&(node, CORES)));
            user.map_or(Duration::ZERO, |job| job.time_left.unwrap().max(Duration::from_secs(1)))
        };
        let pool = self.world.pools[job.pools[0]].iter().copied();
        let pool: Vec<NodeId> =
            pool.filter(|&node| self.world.is_open(node, job.time_limit.unwrap())).collect();
        let due = |mut times: Vec<Duration>| {
            times.sort_unstable();
            times.get(job.request.min_nodes as usize - 1).copied()
        };
        let taken = self.taken();
        let ours = |node| {
            taken.iter().find(|(other, _)| *other == node).map_or(Duration::ZERO, |(_, time)| *time)
        };
        assert_eq!(
            due(pool.iter().map(|&node| free_in(node).max(ours(node))).collect()),
            due(pool.iter().map(|&node| free_in(node)).collect()),
        );
    }
}
