//! How the grid's units and BOINC share the nodes: as projects do on the server, the one that has
//! had least for its weight goes first.

use std::time::Duration;

use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase, PlaceholderWork, WaitingUnits};
use gleaner_workunits::ids::Name;
use serde::{Deserialize, Serialize};

use crate::memory::{Memory, Own, Phase, Trouble};
use crate::take::{may_use, time_for};
use crate::{Action, MINUTE, Settings, give_back};

pub const FIRST_BOINC_PAUSE: Duration = MINUTE;
const HALF_LIFE: Duration = Duration::from_secs(12 * 3600);

/// In core-seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares {
    units: f64,
    boinc: f64,
}

impl Shares {
    pub fn charge(&mut self, payload: Payload, core_seconds: f64) {
        match payload {
            Payload::Units => self.units += core_seconds,
            Payload::Boinc => self.boinc += core_seconds,
        }
    }

    pub fn decay(&mut self, time: Duration) {
        let left = 0.5f64.powf(time.div_duration_f64(HALF_LIFE));
        (self.units, self.boinc) = (self.units * left, self.boinc * left);
    }

    /// Who gets the next node, if it can use it.
    pub fn order(&self, units_weight: f64, boinc_weight: f64) -> [Payload; 2] {
        match self.units * boinc_weight <= self.boinc * units_weight {
            true => [Payload::Units, Payload::Boinc],
            false => [Payload::Boinc, Payload::Units],
        }
    }
}

impl Memory {
    pub fn is_boinc_paused(&self) -> bool {
        self.clock() < self.boinc_pause.until
    }

    /// Adds BOINC's endless work, and how its placeholders are doing.
    pub fn add_boinc(&self, demand: &mut Demand, work_of: impl Fn(&Name) -> PlaceholderWork) {
        if !self.is_boinc_paused() {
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
        let got_none = |own: &Own| own.phase == Phase::Gone && !own.worked && !own.given_back;
        let mut clients = self.placeholders.values().filter(|own| own.payload == Payload::Boinc);
        match self.boinc_pause.strikes {
            _ if self.is_boinc_paused() || clients.any(got_none) => 0,
            0 => u64::MAX,
            _ => 1,
        }
    }

    /// The one that finds out, if one must. The node may have been at fault, so they take turns.
    pub(crate) fn boinc_probe<'a>(&self, idle: impl Iterator<Item = &'a str>) -> Option<&'a str> {
        let in_doubt = idle.filter(|_| self.boinc_pause.strikes > 0);
        in_doubt.min_by_key(|node| self.boinc_misses.get(*node))
    }

    /// A placeholder for BOINC could not be prepared, which is no reason to keep units waiting.
    pub fn boinc_failed(&mut self, tag: &str, cause: String) {
        self.not_submitted(tag);
        if !self.is_boinc_paused() {
            self.boinc_pause.strike(FIRST_BOINC_PAUSE, self.clock());
            self.trouble = Some(Trouble { tag: tag.to_owned(), cause });
        }
    }
}

/// Ends a BOINC placeholder whose node, if it were idle, would go to waiting units. `shares`
/// count the time that placeholders have left.
pub fn make_room(
    unserved: &[WaitingUnits],
    (shares, units_weight): (Shares, f64),
    settings: &Settings,
    memory: &mut Memory,
) -> Option<Action> {
    let now = memory.clock();
    let is_beyond_its_share = |own: &Own| {
        let mut shares = shares;
        shares.charge(Payload::Boinc, -own.time_left.as_secs_f64() * own.cores());
        shares.order(units_weight, settings.boinc_weight)[0] == Payload::Units
    };
    let could_use = |own: &Own, units: &WaitingUnits| {
        let is_in_time = time_for(units, settings.max_placeholder_time, settings) <= own.time_left;
        let fits = own.each.fits(units.need) > 0 && own.nodes.iter().all(|it| may_use(units, it));
        units.payload == Payload::Units && units.count > 0 && is_in_time && fits
    };
    let may_end = now >= memory.room_pause.until && memory.pause.strikes == 0;
    let (tag, own) = memory.placeholders.iter_mut().find(|(_, own)| {
        (own.payload, own.phase, own.given_back) == (Payload::Boinc, Phase::Running, false)
            && may_end
            && is_beyond_its_share(own)
            && unserved.iter().any(|units| could_use(own, units))
    })?;
    memory.room_pause.strike(MINUTE, now);
    give_back::end(own, tag, "units wait, and BOINC has had its share".into(), settings, now)
}

#[cfg(test)]
mod tests;
