//! How fast a job has been going lately.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// A rate is taken over at least this many milliseconds and this many units, once there are so many.
const WINDOW: (i64, f64) = (60_000, 30.0);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Mark {
    at: i64,
    thousandths: i64,
}

impl Mark {
    fn work(self) -> f64 {
        self.thousandths as f64 / 1000.0
    }
}

/// The start of the window, and what will be the start of the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace(Option<[Mark; 2]>);

impl Pace {
    /// `work` is in units, and absent while the job is paused or has ended.
    pub fn note(&mut self, work: Option<f64>, now: i64) {
        self.0 = work.map(|work| {
            let mark = Mark { at: now, thousandths: (work * 1000.0) as i64 };
            match self.0.filter(|[start, _]| start.work() <= work) {
                Some([_, next]) if now - next.at >= WINDOW.0 && work - next.work() >= WINDOW.1 => {
                    [next, mark]
                }
                marks => marks.unwrap_or([mark; 2]),
            }
        });
    }

    /// In units a second.
    pub fn rate(self, work: f64, now: i64) -> Option<f64> {
        let [start, _] = self.0?;
        let rate = (work - start.work()) * 1000.0 / (now - start.at) as f64;
        (rate.is_finite() && rate > 0.0).then_some(rate)
    }
}

/// In units a second, for `running` units like those that took these milliseconds. Units that began
/// together end together, so a window that is shorter than they are says little of their rate.
pub fn of_long_units(times: &VecDeque<u64>, running: f64) -> Option<f64> {
    let mean = times.iter().map(|&time| time as f64).sum::<f64>() / times.len() as f64;
    (mean > WINDOW.0 as f64).then(|| running * 1000.0 / mean)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_follows_a_change_and_leaves_out_a_pause() {
        let (mut pace, mut work) = (Pace::default(), 0.0);
        for second in 0..=600 {
            work += if second < 300 { 1.0 } else { 5.0 };
            pace.note(Some(work), second * 1000);
        }
        assert_eq!(pace.rate(work, 600_000), Some(5.0));
        pace.note(None, 600_000);
        pace.note(Some(work), 9_000_000);
        assert_eq!(
            (pace.rate(work, 9_001_000), pace.rate(work + 4.0, 9_002_000)),
            (None, Some(2.0))
        );
    }
}
