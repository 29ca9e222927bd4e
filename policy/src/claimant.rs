//! The waiting jobs of one kind, and the nodes that they get on each rung of the ladder.

use std::collections::HashSet;

use crate::claims::{Claim, Claims, Moment};
use crate::cluster::Cluster;
use crate::forecast::limit_of;
use crate::ladder::{Circumstances, Offer, Pace, Prospect, Rung};
use crate::meter::Hold;
use crate::snapshot::{NodeId, Obstacle, WaitingJob};

/// The first offer to hidden jobs is one part in this many.
const HIDDEN_SHARE: usize = 8;

pub struct Claimant<'a> {
    pub kind: u64,
    /// None for the jobs of a hidden queue, which count as one.
    pub jobs: Vec<&'a WaitingJob>,
    /// The first offer.
    pub nodes: Vec<NodeId>,
    pub circumstances: Circumstances,
    pub is_backfill: bool,
    pub is_excusable: bool,
}

impl<'a> Claimant<'a> {
    pub fn new(kind: u64, circumstances: Circumstances) -> Self {
        let (jobs, nodes) = (Vec::new(), Vec::new());
        Self { kind, jobs, nodes, circumstances, is_backfill: false, is_excusable: true }
    }

    /// Claims the nodes of the rung that it has reached, and gives the offer as it then stands.
    pub fn serve(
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
                claims.is_urgent = claims.is_urgent || self.is_urgent(&offer, cluster);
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
        let unheld = cluster.unheld_and_held().0.iter().copied();
        let unheld = unheld.filter(|&node| self.could_use(node, cluster));
        unheld.chain(held).chain(self.nodes.iter().copied()).collect()
    }

    /// Whether a placeholder on the node could be in its way.
    fn could_use(&self, node: NodeId, cluster: &Cluster) -> bool {
        self.jobs.first().filter(|_| !self.needs_any_yield()).is_none_or(|job| {
            job.pools.iter().any(|&pool| cluster.members(pool)[node])
                && cluster.capacity(node).covers(job.least.each)
                && cluster.stays_open(node, limit_of(job))
        })
    }

    /// Cheapest first.
    fn held(&self, cluster: &Cluster) -> impl Iterator<Item = NodeId> {
        cluster.unheld_and_held().1.iter().copied().filter(|&node| self.could_use(node, cluster))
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
