//! When a worker makes way for the owner of its machine.

use std::time::Duration;

use super::IdleSettings;

/// One busy moment, such as a cron job's, is not the owner.
const BUSY_READINGS: u32 = 2;
/// After this, somebody else could have done the units.
const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 60);
/// A unit may itself be what makes memory short, so each time within this the rest is doubled.
const LONGEST_REST: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RunMode {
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
pub struct History {
    /// Absent before the first reading.
    mode: Option<RunMode>,
    busy_readings: u32,
    paused_at: Duration,
    /// When the owner may be taken to have gone.
    quiet_at: Duration,
    /// How long it last kept away for want of memory, and since when.
    rest: Duration,
    rested_at: Duration,
}

impl History {
    pub fn decide(
        &mut self,
        idle_settings: &IdleSettings,
        reading: Reading,
        now: Duration,
    ) -> RunMode {
        let (is_busy, is_working) = (
            reading.busy_percent > idle_settings.busy_above.into(),
            self.mode == Some(RunMode::Work),
        );
        self.busy_readings = if is_busy { self.busy_readings.saturating_add(1) } else { 0 };
        let is_needed = self.busy_readings >= BUSY_READINGS || (is_busy && self.mode.is_none());
        // Units that start again will take some.
        let least_free = f64::from(idle_settings.free_below) * if is_working { 1.0 } else { 1.5 };
        let is_short = reading.free_percent < least_free;
        if is_short && is_working {
            let is_again = now < self.rested_at + self.rest + LONGEST_REST;
            self.rest = idle_settings
                .resume_after
                .max(LONGEST_REST.min(self.rest * 2 * u32::from(is_again)));
            (self.rested_at, self.quiet_at) = (now, now + self.rest);
        }
        if is_needed || is_short {
            self.quiet_at = self.quiet_at.max(now + idle_settings.resume_after);
        }
        let mode = match self.mode {
            _ if !reading.is_in_a_window => RunMode::Vacate("it is outside its windows"),
            _ if is_short => RunMode::Vacate("memory is short"),
            _ if !is_needed && now >= self.quiet_at => RunMode::Work,
            None | Some(RunMode::Work) => {
                self.paused_at = now;
                RunMode::Pause("other programs need the processor")
            }
            Some(RunMode::Pause(_)) if now >= self.paused_at + LONGEST_PAUSE => {
                RunMode::Vacate("the machine has long been busy")
            }
            Some(mode) => mode,
        };
        *self.mode.insert(mode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A letter for each reading: idle, busy, short of memory, nearly so, or outside the windows.
    fn modes(readings: &str, seconds_apart: u64) -> String {
        let resume_after = Duration::from_secs(2 * seconds_apart);
        let idle_settings =
            IdleSettings { busy_above: 25, free_below: 10, resume_after, windows: Vec::new() };
        let mut history = History::default();
        let mode = |(step, letter)| {
            let reading = Reading {
                busy_percent: if letter == 'b' { 30.0 } else { 20.0 },
                free_percent: [('m', 5.0), ('n', 12.0)]
                    .iter()
                    .find_map(|it| (it.0 == letter).then_some(it.1))
                    .unwrap_or(50.0),
                is_in_a_window: letter != 'o',
            };
            match history.decide(&idle_settings, reading, Duration::from_secs(step * seconds_apart))
            {
                RunMode::Work => 'W',
                RunMode::Pause(_) => 'P',
                RunMode::Vacate(_) => 'V',
            }
        };
        (0..).zip(readings.chars()).map(mode).collect()
    }

    #[test]
    fn it_makes_way_at_once_and_comes_back_with_care() {
        assert_eq!(modes("ibibbiii", 1), "WWWWPPWW");
        assert_eq!(modes("biii", 1), "PPWW");
        assert_eq!(modes("inmnniii", 1), "WWVVVVWW");
        assert_eq!(modes("imiimiiiim", 1), "WVVWVVVVWV");
        assert_eq!(modes("oioi", 1), "VWVW");
    }

    #[test]
    fn units_go_back_when_the_owner_stays() {
        assert_eq!(modes("ibbbbbbii", 600), "WWPPPVVVW");
    }
}
