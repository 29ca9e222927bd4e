//! Tells whether another host is alive, without comparing clocks: its counter must keep changing.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct HeartbeatWatch<T> {
    last: Option<T>,
    changed: Instant,
}

impl<T: PartialEq> HeartbeatWatch<T> {
    pub fn new(now: Instant) -> Self {
        Self { last: None, changed: now }
    }

    /// Takes a reading, and gives how long the value has stood still. A failed reading is no change.
    pub fn silence(&mut self, reading: Option<T>, now: Instant) -> Duration {
        if reading.is_some() && reading != self.last {
            (self.last, self.changed) = (reading, now);
        }
        now.saturating_duration_since(self.changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_value_ends_the_silence() {
        let start = Instant::now();
        let mut heartbeat = HeartbeatWatch::new(start);
        let readings = [Some(1), Some(1), None, Some(1), Some(2)];
        let silences: Vec<u64> = (0..)
            .zip(readings)
            .map(|(second, value)| {
                heartbeat.silence(value, start + Duration::from_secs(second)).as_secs()
            })
            .collect();
        assert_eq!(silences, [0, 1, 2, 3, 0]);
    }
}
