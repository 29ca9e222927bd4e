//! How many units to hold ready, so that no slot waits for a slow link.

use std::collections::HashMap;
use std::time::Duration;

use gleaner_workunits::JobId;

const MOST_JOBS: usize = 1000;
const LONGEST_HORIZON: Duration = Duration::from_secs(180);

#[derive(Debug)]
pub struct Prefetch {
    /// How long a request for units takes.
    round_trip: Duration,
    /// How long each job's latest units took.
    unit_times: HashMap<JobId, Duration>,
}

impl Default for Prefetch {
    fn default() -> Self {
        Self { round_trip: Duration::from_secs(1), unit_times: HashMap::new() }
    }
}

impl Prefetch {
    /// Quick to rise and slow to fall, since a slot that waits costs more than a unit that does.
    pub fn answered_in(&mut self, time: Duration) {
        self.round_trip = time.max((self.round_trip * 7 + time) / 8);
    }

    pub fn ended_after(&mut self, job: JobId, time: Duration) {
        if self.unit_times.len() >= MOST_JOBS {
            self.unit_times.clear();
        }
        let usual = self.unit_times.entry(job).or_insert(time);
        *usual = (*usual * 3 + time) / 4;
    }

    /// Covers the request that is under way and the one after it.
    pub fn horizon(&self) -> Duration {
        LONGEST_HORIZON.min(self.round_trip * 3 + Duration::from_secs(1))
    }

    /// How many units a slot will start within the horizon, if its unit has run for `elapsed`.
    /// Long units thus leave none waiting here that another worker could start.
    pub fn starts(&self, job: JobId, elapsed: Duration) -> u32 {
        let horizon = self.horizon();
        match self.unit_times.get(&job) {
            None => u32::from(elapsed < horizon),
            Some(&usual) if elapsed > usual + horizon || elapsed + horizon < usual => 0,
            Some(&usual) => {
                horizon.div_duration_f64(usual.max(Duration::from_millis(1))).ceil() as u32
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_fetched_just_before_they_are_needed() {
        let (mut prefetch, seconds) = (Prefetch::default(), Duration::from_secs);
        prefetch.answered_in(seconds(3));
        prefetch.ended_after(JobId(1), seconds(2));
        prefetch.ended_after(JobId(2), seconds(600));
        let starts = |job, elapsed| prefetch.starts(JobId(job), seconds(elapsed));
        assert_eq!([starts(1, 0), starts(3, 0), starts(3, 60)], [5, 1, 0]);
        assert_eq!([starts(2, 0), starts(2, 595), starts(2, 900)], [0, 1, 0]);
    }
}
