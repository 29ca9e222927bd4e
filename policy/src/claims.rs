//! What owners' jobs ask of each node: that it be free now, or free again by some time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, Usage};
use crate::distrust::Distrust;
use crate::forecast::{Forecast, Reservation, book};
use crate::guard::{self, Guard, PoolModel, Stakes};
use crate::meter::Hold;
use crate::owed::{Listing, Offers};
use crate::snapshot::{
    Capacity, Condition, NodeId, Placeholder, PoolId, Queue, WaitingJob, digest,
};
use crate::{Settings, widths};

/// Why a node must be free of placeholders now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim<'a> {
    Starts(&'a str),
    StillWaits(&'a str),
    MayStart(&'a str),
    SharesLimit(&'a str),
    /// A placeholder that waits there could be started on a node that is being given back.
    Awaited(&'a str),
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
            Self::SharesLimit(job) => {
                write!(f, "job {job} waits for a limit that placeholders count toward")
            }
            Self::Awaited(job) => write!(f, "nodes are being given back for job {job}"),
            Self::MayStart(job) => {
                write!(f, "job {job} fits there, and the scheduler may let it start")
            }
            Self::Guards(job) => {
                write!(f, "job {job} could otherwise lose its turn to a later job")
            }
            Self::TooLong(job) => write!(f, "it runs so long that job {job} could lose its turn"),
            Self::Hidden => f.write_str("an owner job waits, and its size is hidden"),
        }
    }
}

/// The part of the policy's state that concerns owners' jobs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ForecastState {
    offers: Offers,
    /// When the forecast changes by itself.
    expires: Option<Duration>,
    distrust: Distrust,
    /// Kept until the queue changes, so that a close call does not flip with every poll.
    guards: Vec<StandingGuard>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct StandingGuard {
    fingerprint: u64,
    until: Duration,
    guard: Guard,
}

impl ForecastState {
    pub fn alarms(&self) -> impl Iterator<Item = Duration> {
        let guards = self.guards.iter().map(|standing| standing.until);
        self.offers.alarms().chain(self.expires).chain(guards).chain([self.distrust.until])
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
    /// The jobs that placeholders hold up.
    pub holds: Vec<Hold>,
    /// The jobs that have just failed to start on free nodes, so that something else holds them.
    pub declined: Vec<String>,
    /// A job will be offered more nodes within seconds, unless it starts.
    pub is_urgent: bool,
    /// The pools in which a job waits for placeholders to leave.
    awaited: BTreeMap<PoolId, &'a str>,
}

/// All that the claims depend on, beside the cluster.
#[derive(Clone, Copy)]
pub struct Moment<'s> {
    pub settings: &'s Settings,
    /// No waiting unit has any use for a shorter placeholder.
    pub shortest: Duration,
    /// How long the placeholders would be if no owner job waited.
    pub length: Duration,
    pub now: Duration,
}

impl<'a> Claims<'a> {
    pub fn new(cluster: &Cluster<'a>, moment: Moment, state: &mut ForecastState) -> Self {
        let has_wide = cluster.held.iter().any(|held| held.nodes.len() > 1);
        let untouched = has_wide.then(|| state.clone());
        let mut claims = Self::in_order(cluster, moment, state);
        // Nodes are claimed one by one, but a wide placeholder goes whole.
        let needed =
            cluster.unheld_and_held().1.iter().filter(|&&it| claims.now[it].is_some()).count();
        if let Some(mut other_state) =
            untouched.filter(|_| needed > 0 && claims.cost(cluster) > needed)
        {
            let widths: Vec<usize> = cluster.held.iter().map(|held| held.nodes.len()).collect();
            let thriftier = cluster.yielding_first(&widths::covering(&widths, needed));
            let thriftier = Self::in_order(&thriftier, moment, &mut other_state);
            if thriftier.cost(cluster) < claims.cost(cluster) {
                (claims, *state) = (thriftier, other_state);
            }
        }
        for (pool, job) in std::mem::take(&mut claims.awaited) {
            let unheld = cluster.spare_in(pool).filter(|&node| cluster.usage[node] != Usage::Held);
            claims.claim(unheld, Claim::Awaited(job));
        }
        claims.book_placeholders(cluster);
        claims
    }

    /// What is owed and then what is guarded, with placeholders going in the cluster's order.
    fn in_order(cluster: &Cluster<'a>, moment: Moment, state: &mut ForecastState) -> Self {
        let mut claims = Self { now: vec![None; cluster.usage.len()], ..Self::default() };
        let earlier_guards = std::mem::take(&mut state.guards);
        let (running, waiting) = match &cluster.snapshot.queue {
            Queue::Listed { running, waiting } => (running, state.distrust.order(waiting)),
            &Queue::Counted { waiting, may_be_held, arrivals } => {
                state.offers.serve_hidden(
                    cluster,
                    (waiting, may_be_held, arrivals),
                    moment,
                    &mut claims,
                );
                return claims;
            }
            Queue::Unknown(_) => return claims,
        };
        let stalled = state.offers.stalled_kinds();
        let forecast = Forecast::new(cluster, (running, &waiting), &stalled);
        let distrust = state.distrust.observe(cluster, &forecast, moment.now);
        let listing = Listing { cluster, forecast: &forecast, queue: distrust };
        state.offers.serve_listed(listing, moment, &mut claims);

        for due in forecast.reservations.iter().filter(|_| moment.settings.caution > 0) {
            let earlier = (distrust.is_some(), &earlier_guards[..]);
            state.guards.extend(claims.guard(cluster, &forecast, due, moment, earlier));
        }
        let steady_for = match state.offers.stalled_kinds() == stalled {
            true => forecast.steady_for(cluster),
            false => Some(Duration::from_secs(1)),
        };
        state.expires = steady_for.and_then(|time| moment.now.checked_add(time));
        Self { reservations: forecast.reservations, ..claims }
    }

    /// Stops the taking of nodes in the job's own pools.
    pub fn pause(&mut self, job: &'a WaitingJob) {
        job.pools.iter().for_each(|&pool| _ = self.awaited.entry(pool).or_insert(&job.id));
    }

    /// Whether a job is about to take the node, which is not merely being kept free.
    pub fn is_for_a_job(&self, node: NodeId) -> bool {
        matches!(self.now[node], Some(Claim::Starts(_)))
    }

    /// The first claim on a node stands.
    pub fn claim(&mut self, nodes: impl Iterator<Item = NodeId>, claim: Claim<'a>) {
        nodes.for_each(|node| self.now[node] = self.now[node].or(Some(claim)));
    }

    fn claimed(&self, placeholder: &Placeholder) -> usize {
        placeholder.nodes.iter().filter(|&&node| self.now[node].is_some()).count()
    }

    /// How many nodes would be yielded.
    fn cost(&self, cluster: &Cluster) -> usize {
        cluster.held.iter().filter(|held| self.claimed(held) > 0).map(|held| held.nodes.len()).sum()
    }

    fn guard(
        &mut self,
        cluster: &Cluster<'a>,
        forecast: &Forecast<'a>,
        &Reservation { job, pool, .. }: &Reservation<'a>,
        Moment { settings, shortest, length, now }: Moment,
        (is_distrusted, earlier): (bool, &[StandingGuard]),
    ) -> Option<StandingGuard> {
        let is_whole = |node: NodeId| forecast.free[node] == cluster.capacity(node);
        let could_be_ours = |&node: &NodeId| {
            let is_takeable =
                if is_whole(node) { cluster.is_usable(node) } else { cluster.is_shareable(node) };
            is_takeable && cluster.snapshot.nodes[node].condition != Condition::OwnersOnly
        };
        let cores_of = |node: &NodeId| u64::from(forecast.free[*node].cores);
        let vacant = cluster.spare_in(pool).filter(|node| cores_of(node) > 0).filter(could_be_ours);
        let vacant = Vec::from_iter(vacant);
        let sizes: u64 = vacant.iter().map(|&node| u64::from(cluster.capacity(node).cores)).sum();
        let node_cores = sizes.checked_div(vacant.len() as u64)?;
        let model = PoolModel::new(cluster, forecast, pool, node_cores);
        let stakes = Stakes {
            cores: vacant.iter().map(cores_of).sum(),
            grain: if vacant.iter().all(|&node| is_whole(node)) { node_cores } else { 1 },
            shortest,
            length,
            overhead: settings.overhead(),
            reaction: (settings.poll + settings.margin).as_secs(),
            caution: settings.caution,
            is_distrusted,
        };

        let fingerprint = digest((model.fingerprint(), stakes));
        let stands =
            |standing: &&StandingGuard| standing.fingerprint == fingerprint && now < standing.until;
        let standing = earlier.iter().find(stands).copied().unwrap_or_else(|| {
            let guard = guard::choose(&model, stakes);
            StandingGuard { fingerprint, until: now + guard.good_for, guard }
        });
        let Guard { keep: mut lacking, longest, .. } = standing.guard;
        let kept = vacant.into_iter().take_while(|node| {
            let left = lacking.saturating_sub(cores_of(node));
            std::mem::replace(&mut lacking, left) > 0
        });
        self.claim(kept, Claim::Guards(&job.id));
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
            let is_in_time = self.reservations.iter().all(|due| held.time_left <= due.after);
            if (is_in_time && self.shortenings.is_empty()) || self.claimed(held) > 0 {
                continue;
            }
            let applies = |pool| held.nodes.iter().any(|&node| cluster.members(pool)[node]);
            let mut limits = self.shortenings.iter();
            let guarded =
                limits.find(|limit| held.time_left > limit.longest && applies(limit.pool));
            let job = guarded.map(|limit| limit.job);
            let job = job.or_else(|| {
                Some(self.book(cluster, (&held.nodes, held.part), held.time_left).err()?.0)
            });
            if let Some(job) = job {
                self.claim(held.nodes.iter().copied(), Claim::TooLong(job));
            }
        }
    }

    /// Books nodes, or a part of each, for a placeholder. Otherwise it gives a job that this would
    /// delay, and when that is due.
    pub fn book(
        &mut self,
        cluster: &Cluster,
        (nodes, part): (&[NodeId], Option<Capacity>),
        time: Duration,
    ) -> Result<(), (&'a str, Duration)> {
        if self.reservations.iter().all(|due| time <= due.after) {
            return Ok(());
        }
        // Reservations count only cores, but a part's memory or GPUs can spoil a node as well.
        let share = |&node: &NodeId| {
            let whole = cluster.capacity(node);
            let spoils = |part, due: &Reservation| {
                time > due.after
                    && due.counts_on(node)
                    && !whole.less(part).covers(due.job.request.each)
            };
            let part = part.filter(|&part| !self.reservations.iter().any(|due| spoils(part, due)));
            (node, part.unwrap_or(whole).cores)
        };
        let shares = Vec::from_iter(nodes.iter().map(share));
        book(&mut self.reservations, &shares, time).map_err(|place| {
            let Reservation { job, after, .. } = self.reservations[place];
            (job.id.as_str(), after)
        })
    }
}
