//! The nodes that are owed to waiting jobs.
//!
//! While an owner job waits, placeholders keep a node only if the job cannot use it, or the least
//! that the job could need does not fit, or something else provably holds it, or it is excused.
//! Every other job is a claimant, and climbs the [ladder](crate::ladder).

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::claims::{Claim, Claims, Moment};
use crate::cluster::{Cluster, Usage};
use crate::forecast::{Forecast, limit_of};
use crate::ladder::{Circumstances, Offer, Pace, Prospect, Rung};
use crate::meter::Hold;
use crate::snapshot::{NodeId, Obstacle, PoolId, WaitingJob, digest};

/// How many kinds of job that the forecast does not start are looked at. Schedulers too look only
/// so deep.
const DEPTH: usize = 1000;
/// The first offer to hidden jobs is one part in this many.
const HIDDEN_SHARE: usize = 8;

/// By kind of job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offers(BTreeMap<u64, Offer>);

/// The waiting jobs of one kind.
struct Claimant<'a> {
    kind: u64,
    /// None for the jobs of a hidden queue, which count as one.
    jobs: Vec<&'a WaitingJob>,
    /// The first offer.
    nodes: Vec<NodeId>,
    circumstances: Circumstances,
    is_backfill: bool,
    is_excusable: bool,
}

impl Offers {
    pub fn stalled_kinds(&self) -> BTreeSet<u64> {
        self.0.iter().filter(|(_, offer)| offer.has_stalled()).map(|(&kind, _)| kind).collect()
    }

    pub fn alarms(&self) -> impl Iterator<Item = Duration> {
        self.0.values().map(|offer| offer.until).filter(|&until| until != Duration::MAX)
    }

    /// `queue` is that of [`Circumstances`].
    pub fn serve_listed<'a>(
        &mut self,
        (cluster, forecast): (&Cluster<'a>, &Forecast<'a>),
        queue: Option<u64>,
        moment: Moment,
        claims: &mut Claims<'a>,
    ) {
        let mut earlier = std::mem::take(&mut self.0);
        let (mut rooms, all_room) =
            (HashMap::new(), cluster.free_cores(cluster.spare.iter().copied()));
        let mut circumstances = |job: &WaitingJob, prospect| {
            let room = |&pool: &PoolId| *rooms.entry(pool).or_insert_with(|| cluster.room(pool));
            let room = match job.obstacle {
                // A job that ends anywhere may make room under the limit.
                Obstacle::SharedLimit => all_room,
                _ => job.pools.iter().map(room).sum(),
            };
            let is_planned = job.follows_a_placeholder;
            Circumstances { prospect, is_planned, room, queue }
        };

        let (mut claimants, mut places) = (Vec::<Claimant>::new(), HashMap::new());
        for start in &forecast.starts {
            let (job, kind) = (start.job, start.job.kind());
            let place = *places.entry(kind).or_insert(claimants.len());
            if place == claimants.len() {
                let claimant = Claimant::new(kind, circumstances(job, Prospect::Expected));
                claimants.push(Claimant { is_backfill: start.is_backfill, ..claimant });
            }
            claimants[place].jobs.push(job);
            claimants[place].nodes.extend(&start.nodes);
            if start.nodes.iter().any(|&node| cluster.is_ours(node)) {
                claims.holds.push(Hold { job: job.id.clone(), since: moment.now, is_sure: true });
                claims.pause(job);
            }
        }

        let (mut kinds, mut depth) = (HashSet::<u64>::from_iter(places.into_keys()), 0);
        for job in forecast.unstarted() {
            let kind = job.kind();
            if depth == DEPTH || !kinds.insert(kind) {
                continue;
            }
            let (offer, is_plain) =
                (earlier.get(&kind), job.is_exact && !job.follows_a_placeholder);
            let prospect = match offer.is_some_and(Offer::has_stalled) {
                true => Prospect::Expected,
                false if is_plain => Prospect::Unlikely,
                false => Prospect::Possible,
            };
            let seen = circumstances(job, prospect);
            let is_excused = offer.is_some_and(|it| it.excuses(&job.id, seen, moment.now));
            let is_unchanged =
                is_excused && prospect == Prospect::Unlikely && job.least == job.request;
            let may_fit = !is_unchanged && u64::from(job.least.cores) <= seen.room;
            depth += usize::from(may_fit);
            match may_fit.then(|| Claimant::unstarted(job, kind, seen, cluster, forecast)).flatten()
            {
                Some(claimant) => claimants.push(claimant),
                // Room comes and goes all day, and that alone does not help such a job.
                None if is_excused && prospect == Prospect::Unlikely => {
                    self.0.extend(earlier.remove_entry(&kind))
                }
                None => {}
            }
        }

        for claimant in claimants {
            let offer = claimant.serve(earlier.remove(&claimant.kind), cluster, moment, claims);
            self.0.insert(claimant.kind, offer);
        }
    }

    /// Nobody knows what hidden jobs need, so they could use any node.
    pub fn serve_hidden<'a>(
        &mut self,
        cluster: &Cluster<'a>,
        (waiting, may_be_held): (u32, bool),
        moment: Moment,
        claims: &mut Claims<'a>,
    ) {
        let earlier = std::mem::take(&mut self.0).remove(&0);
        if waiting > 0 {
            let room = cluster.free_cores(cluster.spare.iter().copied());
            let queue = Some(digest((waiting, may_be_held)));
            let seen =
                Circumstances { prospect: Prospect::Possible, is_planned: false, room, queue };
            let hidden = Claimant { is_excusable: may_be_held, ..Claimant::new(0, seen) };
            self.0.insert(0, hidden.serve(earlier, cluster, moment, claims));
        }
    }
}

impl<'a> Claimant<'a> {
    fn new(kind: u64, circumstances: Circumstances) -> Self {
        let (jobs, nodes) = (Vec::new(), Vec::new());
        Self { kind, jobs, nodes, circumstances, is_backfill: false, is_excusable: true }
    }

    /// For a job that the forecast does not start. `None` if the least that it needs does not fit.
    fn unstarted(
        job: &'a WaitingJob,
        kind: u64,
        mut seen: Circumstances,
        cluster: &Cluster,
        forecast: &Forecast,
    ) -> Option<Self> {
        // The jobs that took its place in the forecast may not start either.
        let has_stalled = seen.prospect == Prospect::Expected;
        let room_for = |request| forecast.room_for(cluster, job, request, has_stalled);
        let nodes = room_for(&job.request).or_else(|| {
            seen.prospect = seen.prospect.max(Prospect::Possible);
            (job.least != job.request).then(|| room_for(&job.least))?
        })?;
        Some(Self { jobs: vec![job], nodes, ..Self::new(kind, seen) })
    }

    /// Claims the nodes of the rung that it has reached, and gives the offer as it then stands.
    fn serve(
        &self,
        earlier: Option<Offer>,
        cluster: &Cluster<'a>,
        Moment { settings, now, .. }: Moment,
        claims: &mut Claims<'a>,
    ) -> Offer {
        let (job, passes) = (self.jobs.first().copied(), cluster.snapshot.passes);
        let id = job.map_or("", |job| job.id.as_str());
        let mut offer = Offer::renew(earlier, id, self.circumstances, now);
        let is_expected = self.circumstances.prospect == Prospect::Expected;
        let Self { is_backfill, is_excusable, .. } = *self;
        // A first offer that is not the forecast's own is only a guess.
        let is_exact = is_expected && job.is_some_and(|job| job.is_exact);
        let pace =
            Pace { passes, patience: settings.patience, is_exact, is_backfill, is_excusable };

        while offer.rung != Rung::Excused {
            let nodes = self.offered(&mut offer, cluster);
            let is_free = !nodes.iter().any(|&node| cluster.is_ours(node));
            let is_foreseen = is_expected && offer.rung == Rung::Fewest && !self.needs_any_yield();
            offer.was_hindered |= !is_free && !is_foreseen;
            if !offer.is_spent(is_free, pace, now) {
                claims.claim(nodes.into_iter(), self.claim(offer.rung));
                claims.is_urgent |= self.is_urgent(&offer, cluster);
                if offer.was_hindered && job.is_some() {
                    let (job, since) = (id.to_owned(), offer.opened);
                    claims.holds.push(Hold { job, since, is_sure: is_expected });
                }
                break;
            }
            offer.climb(self.held(cluster).count(), now);
            if offer.rung == Rung::Excused && offer.was_declined(passes, now) {
                claims.declined.extend(self.jobs.iter().map(|job| job.id.clone()));
            }
        }
        offer
    }

    /// Nodes alone do not help it, but fewer placeholders might, wherever they are.
    fn needs_any_yield(&self) -> bool {
        self.jobs.first().is_none_or(|job| job.obstacle == Obstacle::SharedLimit)
    }

    fn offered(&self, offer: &mut Offer, cluster: &Cluster) -> Vec<NodeId> {
        if offer.rung == Rung::Fewest && !self.needs_any_yield() {
            offer.width = self.nodes.len();
            return self.nodes.clone();
        }
        let mut held = Vec::from_iter(self.held(cluster));
        if offer.width == 0 {
            let share = held.len().div_ceil(HIDDEN_SHARE);
            offer.width = if self.jobs.is_empty() { share } else { self.nodes.len() }.max(1);
            offer.may_hold = offer.may_hold.min(held.len().saturating_sub(offer.width));
        }
        let own = HashSet::<&NodeId>::from_iter(&self.nodes);
        held.sort_by_key(|node| !own.contains(node));
        held.truncate(held.len().saturating_sub(offer.may_hold));
        let unheld = self.usable(cluster).filter(|&node| cluster.usage[node] != Usage::Held);
        unheld.chain(held).chain(self.nodes.iter().copied()).collect()
    }

    /// The spare nodes on which a placeholder could be in its way, cheapest first.
    fn usable(&self, cluster: &Cluster) -> impl Iterator<Item = NodeId> {
        let job = self.jobs.first().filter(|_| !self.needs_any_yield());
        cluster.spare.iter().copied().filter(move |&node| {
            job.is_none_or(|job| {
                job.pools.iter().any(|&pool| cluster.members(pool)[node])
                    && cluster.capacity(node).covers(job.least.each)
                    && cluster.stays_open(node, limit_of(job))
            })
        })
    }

    fn held(&self, cluster: &Cluster) -> impl Iterator<Item = NodeId> {
        self.usable(cluster).filter(|&node| cluster.usage[node] == Usage::Held)
    }

    /// It has a rung left to climb, and there is more to give it.
    fn is_urgent(&self, offer: &Offer, cluster: &Cluster) -> bool {
        let may_climb = offer.rung < Rung::All && self.circumstances.prospect > Prospect::Unlikely;
        may_climb && self.held(cluster).next().is_some()
    }

    fn claim(&self, rung: Rung) -> Claim<'a> {
        let Some(job) = self.jobs.first() else { return Claim::Hidden };
        match (rung, self.circumstances.prospect) {
            _ if self.needs_any_yield() => Claim::SharesLimit(&job.id),
            (Rung::Fewest, Prospect::Expected) => Claim::Starts(&job.id),
            (Rung::Fewest, _) => Claim::MayStart(&job.id),
            _ => Claim::StillWaits(&job.id),
        }
    }
}
