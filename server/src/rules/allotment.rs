//! How much of each job one worker is given.

use gleaner_link::work::{Load, MAX_LEASES, Offer};
use gleaner_workunits::ids::{JobId, Name};
use gleaner_workunits::job::JobSpec;
use gleaner_workunits::quantity::Span;
use gleaner_workunits::resources::Resources;

/// Whether the worker may run the job's units at all.
pub fn suits(spec: &JobSpec, offer: &Offer, cluster: &Name) -> bool {
    offer.projects.as_ref().is_none_or(|projects| projects.contains(&spec.project))
        && spec.needs.allows(cluster)
        && offer.platform.lack(&spec.needs).is_none()
        && offer.capacity.fits(spec.needs.resources()) > 0
        && offer.time.is_none_or(|time| time.left >= spec.unbroken_time())
}

/// The time that a unit may have turned out to need and still be given to this worker. A worker
/// that is as good as its cluster gets takes any, so that the unit finishes or fails in the end.
pub fn time_on_offer(offer: &Offer) -> Span {
    offer.time.filter(|time| !time.is_about_longest(time.left)).map_or(Span::MAX, |time| time.left)
}

/// Deals a worker out to jobs, which must be taken in order of rank.
///
/// Each job reserves the part of the worker that it could fill. Later jobs get only the rest, even
/// while more is free, or a stream of narrow units would keep a wide one out for ever.
pub struct Allotment<'a> {
    loads: &'a [Load],
    unreserved: Resources,
    free: Resources,
    leases_left: u32,
}

impl<'a> Allotment<'a> {
    pub fn new(offer: &'a Offer) -> Self {
        let Offer { capacity, free, loads, .. } = offer;
        Self { loads, unreserved: *capacity, free: *free, leases_left: MAX_LEASES }
    }

    pub fn is_spent(&self) -> bool {
        self.unreserved.cores == 0 || self.leases_left == 0
    }

    fn load(&self, job: JobId) -> Load {
        let known = self.loads.iter().find(|load| load.job == job);
        known.copied().unwrap_or(Load { job, units: 0, ahead: 0 })
    }

    /// The most units of the job that could make a difference here.
    pub fn appetite(&self, job: JobId, need: Resources) -> u32 {
        let (slots, load) = (self.unreserved.fits(need), self.load(job));
        let ahead = if slots > 0 { load.ahead } else { 0 };
        slots.saturating_add(ahead).saturating_sub(load.units).min(self.leases_left)
    }

    /// How many of the job's `available` units to lease now.
    pub fn grant(&mut self, job: JobId, need: Resources, available: u32) -> u32 {
        let load = self.load(job);
        let wanted = self.appetite(job, need).min(available);
        let granted = if load.ahead > 0 { wanted } else { wanted.min(self.free.fits(need)) };
        let reserved = self.unreserved.fits(need).min(load.units.saturating_add(wanted));
        self.unreserved = self.unreserved.less(need, reserved);
        self.free = self.free.less(need, granted);
        self.leases_left -= granted;
        granted
    }
}

#[cfg(test)]
mod tests {
    use gleaner_link::work::TimeOffer;

    use super::*;

    fn cores(cores: u32) -> Resources {
        Resources { cores, ..Resources::default() }
    }

    /// Grants to jobs 0, 1, … of these widths, each with plenty of units, on a four-core worker.
    fn grants(free: u32, loads: &[(i64, u32, u32)], widths: &[u32]) -> Vec<u32> {
        let loads = loads.iter().map(|&(job, units, ahead)| Load { job: JobId(job), units, ahead });
        let offer = Offer {
            capacity: cores(4),
            free: cores(free),
            loads: loads.collect(),
            ..Offer::default()
        };
        let mut allotment = Allotment::new(&offer);
        (0..)
            .zip(widths)
            .map(|(job, &width)| allotment.grant(JobId(job), cores(width), 9999))
            .collect()
    }

    #[test]
    fn later_jobs_fill_what_earlier_ones_leave() {
        assert_eq!(grants(4, &[], &[3, 1]), [1, 1]);
        assert_eq!(grants(1, &[(0, 3, 0)], &[1, 1]), [1, 0]);
    }

    #[test]
    fn narrow_units_drain_to_let_a_wide_one_in() {
        assert_eq!(grants(2, &[(1, 2, 0)], &[3, 1]), [0, 0]);
        assert_eq!(grants(3, &[(1, 1, 0)], &[3, 1]), [1, 0]);
    }

    #[test]
    fn short_units_are_leased_ahead_within_bounds() {
        assert_eq!(grants(0, &[(0, 10, 100)], &[1]), [94]);
        assert_eq!(grants(0, &[(0, 10, u32::MAX)], &[1]), [MAX_LEASES]);
        assert_eq!(grants(0, &[(1, 4, 100)], &[1, 1]), [0, 0]);
    }

    #[test]
    fn the_longest_placeholder_takes_units_of_any_length() {
        let on_offer = |left| {
            let time = TimeOffer { left: Span::from_secs(left), longest: Span::from_secs(100) };
            time_on_offer(&Offer { time: Some(time), ..Offer::default() })
        };
        assert_eq!((on_offer(50), on_offer(90)), (Span::from_secs(50), Span::MAX));
    }
}
