//! What owners' jobs ask of each node: that it be free now, or free again by some time.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, Usage};
use crate::doubt::Doubt;
use crate::forecast::{Forecast, Promise, Reservation, book};
use crate::guard::{self, Guard, PoolModel, Stakes};
use crate::snapshot::{Condition, NodeId, Placeholder, PoolId, RunningJob, WaitingJob};
use crate::{Hindrance, Settings, widths};

/// With a counted queue, the first step yields one part in this many, and each step doubles.
const FIRST_STEP: usize = 8;

/// Why a node must be free of placeholders now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim<'a> {
    Starts(&'a str),
    StillWaits(&'a str),
    Trial(&'a str),
    Guards(&'a str),
    /// Only a shorter placeholder may be there.
    TooLong(&'a str),
    Hidden,
}

impl std::fmt::Display for Claim<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Starts(job) => write!(f, "job {job} can start there now"),
            Self::StillWaits(job) => {
                write!(f, "job {job} has not started on the nodes it was given")
            }
            Self::Trial(job) => {
                write!(f, "job {job} fits there, and the scheduler may let it start")
            }
            Self::Guards(job) => {
                write!(f, "job {job} could otherwise lose its turn to a later job")
            }
            Self::TooLong(job) => write!(f, "it runs so long that job {job} could lose its turn"),
            Self::Hidden => Hindrance::HiddenJobWaits.fmt(f),
        }
    }
}

/// The part of the policy's state that concerns owners' jobs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ForecastState {
    /// By the waiting job's id.
    promises: BTreeMap<String, Promise>,
    /// When the forecast changes by itself.
    expires: Option<Duration>,
    doubt: Doubt,
    /// Kept until the queue changes, so that a close call does not flip with every poll.
    guards: Vec<StandingGuard>,
    /// How many nodes the last step for a counted queue yielded.
    step: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct StandingGuard {
    fingerprint: u64,
    until: Duration,
    guard: Guard,
}

impl ForecastState {
    pub fn alarms(&self) -> impl Iterator<Item = Duration> {
        let promises = self.promises.values().map(|promise| promise.until).chain(self.expires);
        promises.chain(self.guards.iter().map(|standing| standing.until)).chain(self.doubt.alarms())
    }
}

/// A guard's limit on the length of the placeholders in a pool.
#[derive(Debug, Clone, Copy)]
pub struct Shortening<'a> {
    pub job: &'a str,
    pub pool: PoolId,
    pub longest: Duration,
}

#[derive(Default)]
pub struct Claims<'a> {
    /// By node.
    pub now: Vec<Option<Claim<'a>>>,
    /// With what the placeholders that may stay take from them.
    pub reservations: Vec<Reservation<'a>>,
    pub shortenings: Vec<Shortening<'a>>,
    /// The jobs that would start now but for placeholders.
    pub held_jobs: Vec<&'a str>,
    /// The jobs that have had their nodes for long and not started, so something else holds them.
    pub stuck_jobs: Vec<&'a str>,
    /// An owner job is waiting for a placeholder to leave.
    pub awaits_our_nodes: bool,
}

/// All that the claims of a listed queue depend on, beside the cluster.
#[derive(Clone, Copy)]
pub struct Listed<'a, 's> {
    pub jobs: (&'a [RunningJob], &'a [WaitingJob]),
    pub settings: &'s Settings,
    /// How long the placeholders would be if no owner job waited.
    pub length: Duration,
    pub now: Duration,
}

impl<'a> Claims<'a> {
    /// Nobody knows what the waiting jobs need, so placeholders go in fast-growing steps.
    pub fn counted(cluster: &Cluster<'a>, somebody_waits: bool, state: &mut ForecastState) -> Self {
        let mut claims = Self { now: vec![None; cluster.usage.len()], ..Self::default() };
        if !somebody_waits {
            *state = ForecastState::default();
            return claims;
        }
        let widths: Vec<usize> = cluster.held.iter().map(|held| held.nodes.len()).collect();
        let held_nodes: usize = widths.iter().sum();
        let step = (2 * state.step).max(held_nodes.div_ceil(FIRST_STEP)).min(held_nodes);
        *state = ForecastState { step, ..ForecastState::default() };
        let yielded = widths::covering(&widths, step).into_iter().map(|place| cluster.held[place]);
        let unheld = cluster.spare.iter().filter(|&&node| cluster.usage[node] != Usage::Held);
        claims.claim(yielded.flat_map(|held| &held.nodes).chain(unheld).copied(), Claim::Hidden);
        Self { awaits_our_nodes: true, ..claims }
    }

    pub fn listed(
        cluster: &Cluster<'a>,
        listed: Listed<'a, '_>,
        state: &mut ForecastState,
    ) -> Self {
        let mut claims = Self::foreseen(cluster, listed, state);
        // The forecast takes nodes one by one, but a wide placeholder goes whole.
        let needed = cluster.held.iter().map(|held| claims.claimed(held)).sum();
        if claims.cost(cluster) > needed {
            let widths: Vec<usize> = cluster.held.iter().map(|held| held.nodes.len()).collect();
            let thriftier = cluster.yielding_first(&widths::covering(&widths, needed));
            let thriftier = Self::foreseen(&thriftier, listed, state);
            if thriftier.cost(cluster) < claims.cost(cluster) {
                claims = thriftier;
            }
        }
        claims.book_placeholders(cluster);
        claims
    }

    fn foreseen(cluster: &Cluster<'a>, listed: Listed<'a, '_>, state: &mut ForecastState) -> Self {
        let Listed { jobs, settings, now, .. } = listed;
        let forecast = Forecast::new(cluster, jobs, &state.promises, settings.patience, now);
        state.doubt.observe(&forecast, settings.margin, now);

        let mut claims = Self { now: vec![None; cluster.usage.len()], ..Self::default() };
        claims.make_way(cluster, &forecast);
        if state.doubt.is_on_trial(now) {
            claims.make_way_on_trial(cluster, &forecast);
        }
        let earlier = std::mem::take(&mut state.guards);
        for due in forecast.reservations.iter().filter(|_| settings.caution > 0) {
            let in_doubt = state.doubt.distrusts();
            state.guards.extend(claims.guard(cluster, &forecast, due, listed, in_doubt, &earlier));
        }
        state.expires = forecast.steady_for(cluster).and_then(|time| now.checked_add(time));
        (state.promises, state.step) = (forecast.promises, 0);
        Self { reservations: forecast.reservations, ..claims }
    }

    /// Whether a job is about to take the node, which is not merely being kept free.
    pub fn is_for_a_job(&self, node: NodeId) -> bool {
        matches!(self.now[node], Some(Claim::Starts(_)))
    }

    /// The first claim on a node stands.
    fn claim(&mut self, nodes: impl Iterator<Item = NodeId>, claim: Claim<'a>) {
        nodes.for_each(|node| self.now[node] = self.now[node].or(Some(claim)));
    }

    fn claimed(&self, placeholder: &Placeholder) -> usize {
        placeholder.nodes.iter().filter(|&&node| self.now[node].is_some()).count()
    }

    /// How many nodes would be yielded.
    fn cost(&self, cluster: &Cluster) -> usize {
        cluster.held.iter().filter(|held| self.claimed(held) > 0).map(|held| held.nodes.len()).sum()
    }

    fn make_way(&mut self, cluster: &Cluster<'a>, forecast: &Forecast<'a>) {
        let is_ours = |&node: &NodeId| matches!(cluster.usage[node], Usage::Freed | Usage::Held);
        for start in &forecast.starts {
            self.claim(start.nodes.iter().copied(), Claim::Starts(&start.job.id));
            self.held_jobs.extend(start.nodes.iter().any(is_ours).then_some(start.job.id.as_str()));
        }
        self.awaits_our_nodes = !self.held_jobs.is_empty();
        let mut cleared = vec![false; cluster.snapshot.pools.len()];
        for job in forecast.starts.iter().filter(|start| start.overdue).map(|start| start.job) {
            self.stuck_jobs.push(&job.id);
            for &pool in
                job.pools.iter().filter(|&&pool| !std::mem::replace(&mut cleared[pool], true))
            {
                self.claim(cluster.spare_in(pool), Claim::StillWaits(&job.id));
            }
        }
    }

    /// Frees enough for all the jobs that were passed over, since any of them may be the one.
    fn make_way_on_trial(&mut self, cluster: &Cluster<'a>, forecast: &Forecast<'a>) {
        let mut by_pool: BTreeMap<PoolId, Vec<&WaitingJob>> = BTreeMap::new();
        for &job in &forecast.passed_over {
            job.pools.iter().for_each(|&pool| by_pool.entry(pool).or_default().push(job));
            self.claim(job.required.iter().copied(), Claim::Trial(&job.id));
        }
        for (pool, jobs) in by_pool {
            let cores = |node: NodeId| u64::from(cluster.capacity(node).cores);
            let node_cores = cluster.spare_in(pool).map(cores).max().unwrap_or(1);
            let widths =
                jobs.iter().map(|job| job.request.cores_taken(node_cores) * u64::from(job.copies));
            let mut lacking = widths.fold(0, u64::saturating_add);
            let nodes = cluster.spare_in(pool).take_while(|&node| {
                // Only a whole node is sure to suit them.
                let whole = forecast.free[node] == cluster.capacity(node);
                let left = lacking.saturating_sub(if whole { cores(node) } else { 0 });
                std::mem::replace(&mut lacking, left) > 0
            });
            self.claim(nodes, Claim::Trial(&jobs[0].id));
        }
    }

    fn guard(
        &mut self,
        cluster: &Cluster<'a>,
        forecast: &Forecast<'a>,
        &Reservation { job, pool, .. }: &Reservation<'a>,
        Listed { settings, length, now, .. }: Listed,
        in_doubt: bool,
        earlier: &[StandingGuard],
    ) -> Option<StandingGuard> {
        let is_vacant = |&node: &NodeId| forecast.free[node] == cluster.capacity(node);
        let vacant = cluster.spare_in(pool).filter(is_vacant);
        let could_be_ours = |&node: &NodeId| {
            cluster.is_usable(node)
                && cluster.snapshot.nodes[node].condition != Condition::OwnersOnly
        };
        let vacant: Vec<NodeId> = vacant.filter(could_be_ours).collect();
        let cores: u64 = vacant.iter().map(|&node| u64::from(cluster.capacity(node).cores)).sum();
        let node_cores = cores.checked_div(vacant.len() as u64)?.max(1);
        let model = PoolModel::new(cluster, forecast, pool, node_cores);
        let (nodes, overhead, caution) = (vacant.len(), settings.overhead(), settings.caution);
        let stakes = Stakes { nodes, node_cores, length, overhead, caution, in_doubt };

        let mut hasher = DefaultHasher::new();
        (model.fingerprint(), stakes).hash(&mut hasher);
        let fingerprint = hasher.finish();
        let stands =
            |standing: &&StandingGuard| standing.fingerprint == fingerprint && now < standing.until;
        let standing = earlier.iter().find(stands).copied().unwrap_or_else(|| {
            let guard = guard::choose(&model, stakes);
            StandingGuard { fingerprint, until: now + guard.good_for, guard }
        });
        let Guard { keep, longest, .. } = standing.guard;
        self.claim(vacant.into_iter().take(keep), Claim::Guards(&job.id));
        self.shortenings.extend(longest.map(|longest| Shortening { job: &job.id, pool, longest }));
        Some(standing)
    }

    /// A placeholder that outlasts a reservation moves it back, which lets longer jobs in. The
    /// ones with the most unsaved work get what the reserved jobs can spare.
    fn book_placeholders(&mut self, cluster: &Cluster<'a>) {
        if self.reservations.is_empty() {
            return;
        }
        for held in cluster.held.iter().rev().copied().chain(cluster.waiting()) {
            if self.claimed(held) > 0 {
                continue;
            }
            let applies = |pool| held.nodes.iter().any(|&node| cluster.members(pool)[node]);
            let mut limits = self.shortenings.iter();
            let guarded =
                limits.find(|limit| held.time_left > limit.longest && applies(limit.pool));
            let job = guarded.map(|limit| limit.job);
            let job =
                job.or_else(|| Some(self.book(cluster, &held.nodes, held.time_left).err()?.0));
            if let Some(job) = job {
                self.claim(held.nodes.iter().copied(), Claim::TooLong(job));
            }
        }
    }

    /// Books whole nodes for a placeholder, or gives a job that it would delay and when that is due.
    pub fn book(
        &mut self,
        cluster: &Cluster,
        nodes: &[NodeId],
        time: Duration,
    ) -> Result<(), (&'a str, Duration)> {
        if self.reservations.iter().all(|due| time <= due.after) {
            return Ok(());
        }
        let shares: Vec<_> =
            nodes.iter().map(|&node| (node, cluster.capacity(node).cores)).collect();
        book(&mut self.reservations, &shares, time).map_err(|place| {
            let Reservation { job, after, .. } = self.reservations[place];
            (job.id.as_str(), after)
        })
    }
}
