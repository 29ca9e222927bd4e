//! BOINC as endless work that fits anywhere, with a back-off of its own.

use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase, PlaceholderWork, WaitingUnits};
use gleaner_workunits::Name;

use crate::placeholder::{Phase, TrackedPlaceholder};
use crate::state::{FIRST_BOINC_BACKOFF, LastFailure, PolicyState};

impl PolicyState {
    pub fn is_boinc_backing_off(&self) -> bool {
        self.clock() < self.boinc_backoff.until
    }

    /// Adds BOINC's endless work, and how its placeholders are doing.
    pub fn add_boinc(&self, demand: &mut Demand, work_of: impl Fn(&Name) -> PlaceholderWork) {
        if !self.is_boinc_backing_off() {
            demand.waiting.push(WaitingUnits::any(Payload::Boinc));
        }
        for (tag, phase) in self.phases_of(Payload::Boinc) {
            let Ok(tag) = tag.parse() else { continue };
            let work =
                PlaceholderWork { settled: phase != PlaceholderPhase::Live, ..work_of(&tag) };
            demand.placeholders.insert(tag, work);
        }
    }

    /// How many tasks to suppose that BOINC has. After a client got none, one node finds out.
    pub(crate) fn boinc_tasks(&self) -> u64 {
        let got_none =
            |own: &TrackedPlaceholder| own.phase == Phase::Gone && !own.worked && !own.given_back;
        let mut clients = self.placeholders.values().filter(|own| own.payload == Payload::Boinc);
        match self.boinc_backoff.failures {
            _ if self.is_boinc_backing_off() || clients.any(got_none) => 0,
            0 => u64::MAX,
            _ => 1,
        }
    }

    /// The one that finds out, if one must. The node may have been at fault, so they take turns.
    pub(crate) fn boinc_probe<'a>(&self, idle: impl Iterator<Item = &'a str>) -> Option<&'a str> {
        let in_doubt = idle.filter(|_| self.boinc_backoff.failures > 0);
        in_doubt.min_by_key(|node| self.boinc_misses.get(*node))
    }

    /// A placeholder for BOINC could not be prepared, which is no reason to keep units waiting.
    pub fn boinc_failed(&mut self, tag: &str, cause: String) {
        self.not_submitted(tag);
        if !self.is_boinc_backing_off() {
            self.boinc_backoff.grow(FIRST_BOINC_BACKOFF, self.clock());
            self.last_failure = Some(LastFailure { tag: tag.to_owned(), cause });
        }
    }
}

#[cfg(test)]
mod tests;
