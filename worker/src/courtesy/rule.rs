//! When a worker makes way for the owner of its machine.

use std::time::Duration;

use super::Manners;

/// One busy moment, such as a cron job's, is not the owner.
const BUSY_READINGS: u32 = 2;
/// After this, somebody else could have done the units.
const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 60);
/// A unit may itself be what makes memory short, so each time within this the rest is doubled.
const LONGEST_REST: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Stance {
    #[default]
    Work,
    /// Programs are frozen, and keep their units.
    Pause(&'static str),
    /// Programs are stopped, and their units given back.
    Vacate(&'static str),
}

#[derive(Debug, Clone, Copy)]
pub struct Reading {
    /// Of all processors' time since the last reading, what other programs used.
    pub busy_percent: f64,
    /// Of all memory, what can be had without swapping.
    pub free_percent: f64,
    pub is_in_a_window: bool,
}

#[derive(Debug, Default)]
pub struct Memory {
    /// Absent before the first reading.
    stance: Option<Stance>,
    busy_readings: u32,
    paused_at: Duration,
    /// When the owner may be taken to have gone.
    quiet_at: Duration,
    /// How long it last kept away for want of memory, and since when.
    rest: Duration,
    rested_at: Duration,
}

impl Memory {
    pub fn decide(&mut self, manners: &Manners, reading: Reading, now: Duration) -> Stance {
        let (is_busy, is_working) =
            (reading.busy_percent > manners.busy_above.into(), self.stance == Some(Stance::Work));
        self.busy_readings = if is_busy { self.busy_readings.saturating_add(1) } else { 0 };
        let is_needed = self.busy_readings >= BUSY_READINGS || (is_busy && self.stance.is_none());
        // Units that start again will take some.
        let least_free = f64::from(manners.free_below) * if is_working { 1.0 } else { 1.5 };
        let is_short = reading.free_percent < least_free;
        if is_short && is_working {
            let is_again = now < self.rested_at + self.rest + LONGEST_REST;
            self.rest =
                manners.resume_after.max(LONGEST_REST.min(self.rest * 2 * u32::from(is_again)));
            (self.rested_at, self.quiet_at) = (now, now + self.rest);
        }
        if is_needed || is_short {
            self.quiet_at = self.quiet_at.max(now + manners.resume_after);
        }
        let stance = match self.stance {
            _ if !reading.is_in_a_window => Stance::Vacate("it is outside its windows"),
            _ if is_short => Stance::Vacate("memory is short"),
            _ if !is_needed && now >= self.quiet_at => Stance::Work,
            None | Some(Stance::Work) => {
                self.paused_at = now;
                Stance::Pause("other programs need the processor")
            }
            Some(Stance::Pause(_)) if now >= self.paused_at + LONGEST_PAUSE => {
                Stance::Vacate("the machine has long been busy")
            }
            Some(stance) => stance,
        };
        *self.stance.insert(stance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A letter for each reading: idle, busy, short of memory, nearly so, or outside the windows.
    fn stances(readings: &str, seconds_apart: u64) -> String {
        let resume_after = Duration::from_secs(2 * seconds_apart);
        let manners = Manners { busy_above: 25, free_below: 10, resume_after, windows: Vec::new() };
        let mut memory = Memory::default();
        let stance = |(step, letter)| {
            let reading = Reading {
                busy_percent: if letter == 'b' { 30.0 } else { 20.0 },
                free_percent: [('m', 5.0), ('n', 12.0)]
                    .iter()
                    .find_map(|it| (it.0 == letter).then_some(it.1))
                    .unwrap_or(50.0),
                is_in_a_window: letter != 'o',
            };
            match memory.decide(&manners, reading, Duration::from_secs(step * seconds_apart)) {
                Stance::Work => 'W',
                Stance::Pause(_) => 'P',
                Stance::Vacate(_) => 'V',
            }
        };
        (0..).zip(readings.chars()).map(stance).collect()
    }

    #[test]
    fn it_makes_way_at_once_and_comes_back_with_care() {
        assert_eq!(stances("ibibbiii", 1), "WWWWPPWW");
        assert_eq!(stances("biii", 1), "PPWW");
        assert_eq!(stances("inmnniii", 1), "WWVVVVWW");
        assert_eq!(stances("imiimiiiim", 1), "WVVWVVVVWV");
        assert_eq!(stances("oioi", 1), "VWVW");
    }

    #[test]
    fn units_go_back_when_the_owner_stays() {
        assert_eq!(stances("ibbbbbbii", 600), "WWPPPVVVW");
    }
}
