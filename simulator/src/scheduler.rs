//! How the model cluster decides which jobs start. It shares no code with the policy's forecast.

use std::collections::HashMap;

use itertools::merge;

use crate::Seconds;

const USAGE_HALF_LIFE: f64 = 7.0 * 24.0 * 3600.0;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Scheduler {
    pub backfill: Backfill,
    pub priority: Priority,
    /// It acts only at multiples of this. At 0 it reacts at once.
    pub cycle: Seconds,
}

/// What happens behind the first job that does not fit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Backfill {
    /// Later jobs start if they do not delay the first that waits
    #[default]
    Easy,
    /// Jobs start strictly in order
    Fcfs,
    /// Every job starts as soon as it fits
    NoReservation,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Priority {
    /// The oldest job first
    #[default]
    Arrival,
    /// The widest job first
    Size,
    /// First the user who has lately used least
    FairShare,
}

/// What a waiting job asks for.
#[derive(Debug, Clone, Copy)]
pub struct Ask {
    pub width: u32,
    pub limit: Seconds,
}

/// When a running job must end, and its width.
pub type Release = (Seconds, u32);

/// One scheduling pass. Gives the jobs that start. `releases` has the soonest first.
pub fn pass<Job>(
    backfill: Backfill,
    now: Seconds,
    mut free: u32,
    releases: impl Iterator<Item = Release>,
    queue: impl Iterator<Item = (Job, Ask)>,
) -> Vec<Job> {
    let (mut started, mut in_order, mut queue) = (Vec::new(), Vec::new(), queue.peekable());
    while let Some((job, ask)) = queue.next_if(|(_, ask)| ask.width <= free) {
        free -= ask.width;
        started.push(job);
        in_order.push((now + ask.limit, ask.width));
    }
    let Some((_, first)) = queue.next().filter(|_| backfill != Backfill::Fcfs && free > 0) else {
        return started;
    };

    in_order.sort_unstable();
    let (due, mut spare) = match backfill {
        Backfill::Easy => reserve(first.width, free, merge(releases, in_order)),
        _ => (Seconds::MAX, 0),
    };
    for (job, Ask { width, limit }) in queue {
        let is_over_in_time = now + limit <= due;
        if width <= free && (is_over_in_time || width <= spare) {
            spare -= if is_over_in_time { 0 } else { width };
            free -= width;
            started.push(job);
            if free == 0 {
                break;
            }
        }
    }
    started
}

/// When `width` processors are free, and how many more are free then.
fn reserve(width: u32, mut free: u32, releases: impl Iterator<Item = Release>) -> (Seconds, u32) {
    let mut due = Seconds::MAX;
    for (end, released) in releases {
        if end > due {
            break;
        }
        free += released;
        if free >= width {
            due = end;
        }
    }
    (due, free.saturating_sub(width))
}

/// Each user's decaying use of the machine.
#[derive(Debug, Default)]
pub struct Usage {
    /// The logarithm of the use, scaled to time 0 so that figures of different ages compare.
    by_user: HashMap<u32, f64>,
}

impl Usage {
    pub fn charge(&mut self, user: u32, processor_seconds: u64, now: Seconds) {
        let age = now as f64 / USAGE_HALF_LIFE;
        let earlier = (self.rank(user) - age).exp2();
        self.by_user.insert(user, (earlier + processor_seconds as f64).log2() + age);
    }

    /// Lower for a user who has used less.
    pub fn rank(&self, user: u32) -> f64 {
        self.by_user.get(&user).copied().unwrap_or(f64::NEG_INFINITY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_lets_other_jobs_past_a_wide_one() {
        // 4 are free and 6 more at 100, when the wide job leaves 1 spare.
        let queue = [("wide", 9, 50), ("long", 2, 500), ("short", 2, 100), ("narrow", 1, 500)];
        let started = |backfill| {
            let queue = queue.iter().map(|&(job, width, limit)| (job, Ask { width, limit }));
            pass(backfill, 0, 4, [(100, 6)].into_iter(), queue)
        };
        assert!(started(Backfill::Fcfs).is_empty());
        assert_eq!(started(Backfill::Easy), ["short", "narrow"]);
        assert_eq!(started(Backfill::NoReservation), ["long", "short"]);
    }

    #[test]
    fn old_use_counts_for_less() {
        let (mut usage, week) = (Usage::default(), USAGE_HALF_LIFE as Seconds);
        usage.charge(1, 1000, 0);
        usage.charge(2, 499, week);
        assert!(usage.rank(3) < usage.rank(2) && usage.rank(2) < usage.rank(1));
        usage.charge(2, 2, week);
        assert!(usage.rank(2) > usage.rank(1));
    }
}
