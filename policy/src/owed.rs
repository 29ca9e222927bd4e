//! The nodes that are owed to waiting jobs.
//!
//! While an owner job waits, placeholders keep a node only if the job cannot use it, or the least
//! that the job could need does not fit, or something else provably holds it, or it is excused.
//! Every other job is a claimant, and climbs the [ladder](crate::ladder).

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::DEFAULT_CAUTION;
use crate::claimant::Claimant;
use crate::claims::{Claims, Moment};
use crate::cluster::Cluster;
use crate::forecast::Forecast;
use crate::ladder::{Circumstances, Offer, Prospect};
use crate::meter::Hold;
use crate::snapshot::{Obstacle, WaitingJob, digest};

/// How many kinds of job that the forecast does not start are looked at. Schedulers too look only
/// so deep.
const DEPTH: usize = 1000;
const HIDDEN_KIND: u64 = 0;

/// By kind of job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offers(BTreeMap<u64, Offer>);

/// A listed queue, as one poll and its forecast show it.
#[derive(Clone, Copy)]
pub struct Listing<'a, 'r> {
    pub cluster: &'r Cluster<'a>,
    pub forecast: &'r Forecast<'a>,
    /// As in [`Circumstances`].
    pub queue: Option<u64>,
}

impl Offers {
    pub fn stalled_kinds(&self) -> BTreeSet<u64> {
        self.0.iter().filter(|(_, offer)| offer.has_stalled()).map(|(&kind, _)| kind).collect()
    }

    pub fn alarms(&self) -> impl Iterator<Item = Duration> {
        self.0.values().map(|offer| offer.until).filter(|&until| until != Duration::MAX)
    }

    pub fn serve_listed<'a>(
        &mut self,
        listing: Listing<'a, '_>,
        moment: Moment,
        claims: &mut Claims<'a>,
    ) {
        let Listing { cluster, forecast, .. } = listing;
        for start in
            forecast.starts.iter().filter(|it| it.nodes.iter().any(|&node| cluster.is_ours(node)))
        {
            claims.holds.push(Hold { job: start.job.id.clone(), since: moment.now, is_sure: true });
            claims.pause(start.job);
        }

        let (mut earlier, mut claimants) = (std::mem::take(&mut self.0), listing.starting());
        let (mut kinds, mut depth) =
            (HashSet::<u64>::from_iter(claimants.iter().map(|it| it.kind)), 0);
        for job in forecast.unstarted() {
            let kind = job.kind();
            if depth == DEPTH || !kinds.insert(kind) {
                continue;
            }
            let offer = earlier.get(&kind);
            let seen = listing.circumstances(job, prospect(job, offer));
            // Such an excuse outlasts a lack of room, which comes and goes all day.
            let is_dormant = seen.prospect == Prospect::Unlikely
                && offer.is_some_and(|it| it.excuses(&job.id, seen, moment.now));
            let needs_a_look = u64::from(job.least.cores) <= seen.room
                && !(is_dormant && job.least == job.request);
            depth += usize::from(needs_a_look);
            if let Some(claimant) =
                needs_a_look.then(|| listing.unstarted(job, kind, seen)).flatten()
            {
                claimants.push(claimant);
            } else if is_dormant {
                self.0.extend(earlier.remove_entry(&kind));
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
        count @ (waiting, may_be_held, arrivals): (u32, bool, Option<i64>),
        moment: Moment,
        claims: &mut Claims<'a>,
    ) {
        let earlier = std::mem::take(&mut self.0).remove(&HIDDEN_KIND);
        if waiting > 0 {
            let (room, queue) = (cluster.room(), Some(digest(count)));
            let seen =
                Circumstances { prospect: Prospect::Possible, is_planned: false, room, queue };
            let is_excusable =
                may_be_held || (arrivals.is_some() && waiting <= few(moment.settings.caution));
            let hidden = Claimant { is_excusable, ..Claimant::new(HIDDEN_KIND, seen) };
            self.0.insert(HIDDEN_KIND, hidden.serve(earlier, cluster, moment, claims));
        }
    }
}

/// Nothing guards hidden jobs against overtaking, so nodes are taken again only while at most this many
/// wait. A job that waits alone has nobody behind it.
fn few(caution: u8) -> u32 {
    DEFAULT_CAUTION.checked_sub(caution).map_or(0, |steps| 1 << steps)
}

/// Of a job that the forecast does not start, if it fits.
fn prospect(job: &WaitingJob, offer: Option<&Offer>) -> Prospect {
    if offer.is_some_and(Offer::has_stalled) {
        Prospect::Expected
    } else if job.is_exact && !job.follows_a_placeholder {
        Prospect::Unlikely
    } else {
        Prospect::Possible
    }
}

impl<'a> Listing<'a, '_> {
    fn circumstances(self, job: &WaitingJob, prospect: Prospect) -> Circumstances {
        let room = match job.obstacle {
            // A job that ends anywhere may make room under the limit.
            Obstacle::SharedLimit => self.cluster.room(),
            _ => job.pools.iter().map(|&pool| self.cluster.room_in(pool)).sum(),
        };
        Circumstances { prospect, is_planned: job.follows_a_placeholder, room, queue: self.queue }
    }

    /// The jobs that the forecast starts.
    fn starting(self) -> Vec<Claimant<'a>> {
        let (mut claimants, mut places) = (Vec::new(), HashMap::new());
        for start in &self.forecast.starts {
            let place = *places.entry(start.job.kind()).or_insert_with_key(|&kind| {
                let first = Claimant::new(kind, self.circumstances(start.job, Prospect::Expected));
                claimants.push(Claimant { is_backfill: start.is_backfill, ..first });
                claimants.len() - 1
            });
            claimants[place].jobs.push(start.job);
            claimants[place].nodes.extend(&start.nodes);
        }
        claimants
    }

    /// A job that it does not start, unless even the least that the job needs does not fit.
    fn unstarted(
        self,
        job: &'a WaitingJob,
        kind: u64,
        mut seen: Circumstances,
    ) -> Option<Claimant<'a>> {
        // The jobs that took a stalled one's place in the forecast may not start either.
        let has_stalled = seen.prospect == Prospect::Expected;
        let room_for = |request| self.forecast.room_for(self.cluster, job, request, has_stalled);
        let nodes = room_for(&job.request).or_else(|| {
            seen.prospect = seen.prospect.max(Prospect::Possible);
            (job.least != job.request).then(|| room_for(&job.least))?
        })?;
        Some(Claimant { jobs: vec![job], nodes, ..Claimant::new(kind, seen) })
    }
}
