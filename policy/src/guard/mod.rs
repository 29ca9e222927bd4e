//! Guards against overtaking.
//!
//! When a running job ends, the next in line may fit only with the placeholders' nodes. The
//! scheduler then gives the freed nodes to a narrower job at once, before any poll, and the wide
//! one waits for hours. Two things prevent that: leaving nodes free, and placeholders so short that
//! the scheduler's own reservation keeps the narrow job out. The guard plays each possible ending
//! under each such [`Guard`], and picks the one for which the idle nodes and the expected delay
//! together cost least.

mod pool;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::pool::PoolModel;
use self::pool::{Hold, Kind, Moment, Running};
use crate::{DEFAULT_CAUTION, whole_minutes};

/// Bound the work of one decision.
const MAX_ENDINGS: usize = 48;
const MAX_CHOICES: usize = 16;
const MAX_LENGTHS: usize = 4;

/// Added to each lost turn, in seconds, since even a short one is noticed.
const NUISANCE: u64 = 1800;
/// A job that waits for the nodes' return loses so many times that wait, counting the chance that the
/// queue changes meanwhile.
const HICCUP: u64 = 3;
/// No job is expected to wait longer for a second chance, in seconds.
const LONGEST_DELAY: u64 = 24 * 3600;
const SOONEST_REVIEW: u64 = 10;
const LATEST_REVIEW: u64 = 600;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    /// How many cores to leave free.
    pub keep: u64,
    /// How long placeholders may be, if they must be shorter than usual.
    pub longest: Option<Duration>,
    /// For how long this holds, if no job comes or goes.
    pub good_for: Duration,
}

/// What is at stake in one pool, beside its [`PoolModel`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stakes {
    /// The cores that placeholders could have, and how many of them go together.
    pub cores: u64,
    pub grain: u64,
    /// No waiting unit has any use for a shorter placeholder.
    pub shortest: Duration,
    /// A placeholder's usual length, and the part of it that is lost to starting and leaving.
    pub length: Duration,
    pub overhead: Duration,
    /// The seconds from an ending to the nodes' return: a poll, and the workers' leaving.
    pub reaction: u64,
    pub caution: u8,
    /// The scheduler has been seen to start jobs that delay an earlier one.
    pub is_distrusted: bool,
}

/// One way in which the scheduler may go through the queue.
struct QueueOrder {
    queue: Vec<Kind>,
    reserves: bool,
}

/// One way for things to go wrong: a job ends, and the scheduler acts.
struct Risk<'a> {
    ended: Hold,
    /// Its chance, for each second.
    rate: f64,
    /// The seconds until that chance has changed by about a half.
    steady_for: u64,
    order: &'a QueueOrder,
    /// How many of each kind would start if there were no placeholders.
    due: Vec<u64>,
}

pub fn choose(model: &PoolModel, stakes: Stakes) -> Guard {
    let queue_orders = queue_orders(model, stakes);
    let risks = risks(model, &queue_orders, stakes);
    let pool_cores = model.room + model.running.iter().map(|job| job.hold.cores).sum::<u64>();
    let core_price = 1.0 / pool_cores as f64 / weight(stakes.caution);

    let (mut best, mut least, mut steady_for) = (Guard::default(), f64::INFINITY, LATEST_REVIEW);
    let choices = choices(model, &risks, stakes);
    for length in lengths(model, stakes) {
        let waste = stakes.overhead.div_duration_f64(length);
        for &keep in &choices {
            let taken = stakes.cores - keep;
            let mut cost = core_price * (keep as f64 + taken as f64 * waste);
            if cost >= least {
                break;
            }
            let placeholders = placeholders(model, taken, length, stakes);
            for risk in &risks {
                let delay = risk.delay(model, &placeholders, stakes.reaction);
                cost += risk.rate * delay as f64;
                if delay >= NUISANCE {
                    steady_for = steady_for.min(risk.steady_for);
                }
            }
            if cost < least {
                let longest = (length < stakes.length).then_some(length);
                (best, least) = (Guard { keep, longest, ..best }, cost);
            }
        }
    }
    Guard { good_for: Duration::from_secs(steady_for.max(SOONEST_REVIEW)), ..best }
}

/// For how many seconds the whole pool may stand idle in order to spare one job a second's delay.
fn weight(caution: u8) -> f64 {
    3f64.powi(i32::from(caution) - i32::from(DEFAULT_CAUTION))
}

/// Jobs mostly fail soon after their start, or else end at any time up to their limit.
fn chance_of_ending(job: &Running) -> f64 {
    0.5 / (job.elapsed as f64 + 60.0) + 0.5 / job.hold.left as f64
}

/// That of the forecast; and for a scheduler that is distrusted, others that differ from it in every way.
fn queue_orders(model: &PoolModel, stakes: Stakes) -> Vec<QueueOrder> {
    let listed = || model.waiting.clone();
    let mut queue_orders = vec![QueueOrder { queue: listed(), reserves: true }];
    if stakes.is_distrusted {
        let (mut widest_first, mut reversed) = (listed(), listed());
        widest_first.sort_by_key(|kind| std::cmp::Reverse(kind.cores));
        reversed.reverse();
        let orders = [listed(), widest_first, reversed];
        queue_orders.extend(orders.map(|queue| QueueOrder { queue, reserves: false }));
    }
    queue_orders
}

/// The endings after which placeholders could be in some job's way.
fn risks<'a>(model: &PoolModel, queue_orders: &'a [QueueOrder], stakes: Stakes) -> Vec<Risk<'a>> {
    // Of many jobs, those of one width that end on the same side of the reservation act alike.
    let reserved = model.waiting.first().map_or(0, |head| model.as_it_is().wait_for(head.cores));
    let mut alike: BTreeMap<(u64, u64), (Hold, f64, u64)> = BTreeMap::new();
    for job @ Running { hold, elapsed, .. } in &model.running {
        let few = model.running.len() <= MAX_ENDINGS;
        let key = (hold.cores, if few { hold.left } else { u64::from(hold.left > reserved) });
        let (_, rate, steady_for) = alike.entry(key).or_insert((*hold, 0.0, u64::MAX));
        *rate += chance_of_ending(job);
        *steady_for = (*steady_for).min(hold.left / 2).min(elapsed + 60);
    }
    let mut endings: Vec<_> = alike.into_values().collect();
    let together = model.running.chunk_by(|a, b| a.hold.left == b.hold.left);
    for jobs in together.filter(|jobs| jobs.len() > 1) {
        // Jobs that began together and run to their limits free all their nodes at once.
        let (cores, left) = (jobs.iter().map(|job| job.hold.cores).sum(), jobs[0].hold.left);
        endings.push((Hold { cores, left }, 0.5 / left as f64, left / 2));
    }
    endings.sort_by(|a, b| b.1.total_cmp(&a.1));
    endings.truncate(MAX_ENDINGS);

    let mut risks = Vec::new();
    for (ended, rate, steady_for) in endings {
        for order @ QueueOrder { queue, reserves } in queue_orders {
            let due = Moment { model, ended, others: Vec::new() }.pass(queue, *reserves);
            let risk = Risk { ended, rate, steady_for, order, due };
            // Even with room enough, placeholders can move the reservation that a job must pass.
            if stakes.is_distrusted || risk.due.iter().any(|&due| due > 0) {
                risks.push(risk);
            }
        }
    }
    risks
}

/// The numbers of cores worth leaving free, from the fewest.
fn choices(model: &PoolModel, risks: &[Risk], stakes: Stakes) -> Vec<u64> {
    let shortfalls = risks.iter().flat_map(|risk| risk.shortfalls(model, stakes));
    let mut choices: Vec<u64> = shortfalls.chain([0]).collect();
    choices.sort_unstable();
    choices.dedup();
    let step = choices.len().div_ceil(MAX_CHOICES);
    choices.into_iter().step_by(step).chain([stakes.cores]).collect()
}

/// The usual length, and those that just keep the shortest waiting jobs out.
fn lengths(model: &PoolModel, stakes: Stakes) -> Vec<Duration> {
    let below = |kind: &Kind| whole_minutes(Duration::from_secs(kind.limit.saturating_sub(1)));
    let mut lengths: Vec<Duration> = model.waiting.iter().map(below).collect();
    lengths.retain(|&length| {
        length > 2 * stakes.overhead && (stakes.shortest..stakes.length).contains(&length)
    });
    lengths.sort_unstable();
    lengths.dedup();
    lengths.into_iter().take(MAX_LENGTHS).chain([stakes.length]).rev().collect()
}

/// As the policy makes them: they end in time for the reserved job, unless it can spare them.
fn placeholders(model: &PoolModel, cores: u64, length: Duration, stakes: Stakes) -> Vec<Hold> {
    let (now, needed) = (model.as_it_is(), model.waiting.first().map_or(0, |head| head.cores));
    let (due, length) = (now.wait_for(needed), length.as_secs());
    let spare = now.free_after(due).saturating_sub(needed);
    let spared = (spare - spare % stakes.grain).min(cores);
    vec![
        Hold { cores: spared, left: length },
        Hold { cores: cores - spared, left: length.min(due) },
    ]
}

impl Risk<'_> {
    /// For each job that is due: the cores that must be free for it and those before it to start.
    fn shortfalls(&self, model: &PoolModel, stakes: Stakes) -> impl Iterator<Item = u64> {
        let never_ours = model.room.saturating_sub(stakes.cores);
        let due = self.order.queue.iter().zip(&self.due).filter(|(_, due)| **due > 0);
        let needs = due.scan(0, move |sum, (kind, due)| {
            *sum += kind.cores * due;
            Some(sum.saturating_sub(self.ended.cores + never_ours))
        });
        let needs = needs.filter(|&cores| cores > 0);
        needs.map(move |cores| cores.next_multiple_of(stakes.grain).min(stakes.cores))
    }

    /// The seconds that jobs would lose in all, if this ending found these placeholders.
    fn delay(&self, model: &PoolModel, placeholders: &[Hold], reaction: u64) -> u64 {
        let mut moment = Moment { model, ended: self.ended, others: placeholders.to_vec() };
        let QueueOrder { queue, reserves } = self.order;
        let started = moment.pass(queue, *reserves);
        if started == self.due {
            return 0;
        }
        // The next poll yields, and the scheduler acts again. But overtakers are there to stay,
        // and a job that only just fitted into a hole no longer does.
        moment.others.drain(..placeholders.len());
        let rest = |(kind, started): (&Kind, &u64)| Kind {
            copies: kind.copies - started,
            limit: kind.limit.saturating_add(reaction),
            ..*kind
        };
        let waiting: Vec<Kind> = queue.iter().zip(&started).map(rest).collect();
        let later = moment.pass(&waiting, *reserves);
        let is_overtaken = started.iter().zip(&self.due).any(|(started, due)| started > due);
        let mut delay = if is_overtaken { NUISANCE } else { 0 };
        for (place, kind) in waiting.iter().enumerate() {
            let held = self.due[place].saturating_sub(started[place]);
            delay += held * HICCUP * reaction;
            if held > later[place] {
                let wait = moment.wait_for(kind.cores).min(LONGEST_DELAY);
                delay += (held - later[place]) * (NUISANCE + wait / 2);
            }
        }
        delay
    }
}
