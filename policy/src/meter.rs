//! Measures harvest and held time on a real cluster, as far as polls can tell.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gleaner_protocol::cluster::{Demand, Payload};
use gleaner_protocol::outlook::Reading;
use serde::{Deserialize, Serialize};

use crate::snapshot::{Condition, Obstacle, Queue, Snapshot};
use crate::{Decision, Now};

const MONTHS_KEPT: usize = 36;
/// Nothing is known of a longer time between two polls.
const LONGEST_GAP: Duration = Duration::from_secs(300);
const MOST_FOLLOWED: usize = 10_000;

/// An owner job that placeholders are in the way of.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hold {
    pub job: String,
    pub since: Duration,
    /// The forecast would have started it. Otherwise it counts only if it starts on the offer.
    pub is_sure: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Meter {
    /// By month, as in `2026-12`.
    months: BTreeMap<String, Counts>,
    last_poll: Option<Duration>,
    /// At that poll, if there was work for them.
    idle_cores: u64,
    /// The server's count at its last answer.
    kept_core_ms: Option<u64>,
    /// The same for BOINC's folders.
    boinc_core_ms: Option<u64>,
    /// When each waiting job was first seen to be held.
    held_since: BTreeMap<String, Duration>,
    /// The same for the holds of the last poll that were not sure.
    offered_since: BTreeMap<String, Duration>,
    /// The same for jobs that seemed held, and then did not start on free nodes.
    doubted_since: BTreeMap<String, Duration>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Counts {
    idle_core_seconds: f64,
    kept_core_seconds: f64,
    owner_jobs: u64,
    /// How many jobs were held for each number of seconds, rounded up.
    held: BTreeMap<u64, u64>,
    doubtful_jobs: u64,
    doubtful_max_s: u64,
}

impl Meter {
    /// After each poll that has shown the cluster.
    pub fn observe(
        &mut self,
        snapshot: &Snapshot,
        demand: Option<&Demand>,
        decision: &Decision,
        now: Now,
    ) {
        let before = self.last_poll.replace(now.clock).unwrap_or(now.clock);
        let watched = now.clock.checked_sub(before).filter(|&gap| gap <= LONGEST_GAP);
        let counts = self.months.entry(month(now)).or_default();

        let has_work = demand.is_some_and(|demand| !demand.waiting.is_empty());
        let wanted = has_work || decision.state.holds_nodes();
        let idle =
            std::mem::replace(&mut self.idle_cores, if wanted { idle_cores(snapshot) } else { 0 });
        counts.idle_core_seconds += idle as f64 * watched.unwrap_or_default().as_secs_f64();

        if let Queue::Listed { running, waiting } = &snapshot.queue {
            // Batch systems give a job's age in whole seconds.
            let since_then = watched.map_or(0, |_| now.clock.as_secs() - before.as_secs());
            counts.owner_jobs +=
                running.iter().filter(|job| job.elapsed.as_secs() < since_then).count() as u64;
            let waiting = waiting.iter().filter(|job| job.obstacle != Obstacle::Other);
            let waiting: BTreeSet<&str> = waiting.map(|job| job.id.as_str()).collect();
            let until = if watched.is_some() { now.clock } else { before };
            let ended = |holds: &mut BTreeMap<String, Duration>| {
                let gone = holds.extract_if(.., |job, _| !waiting.contains(job.as_str()));
                Vec::from_iter(gone.map(|(_, since)| rounded(until.saturating_sub(since))))
            };
            for seconds in [ended(&mut self.held_since), ended(&mut self.offered_since)].concat() {
                *counts.held.entry(seconds).or_default() += 1;
            }
            for seconds in ended(&mut self.doubted_since) {
                counts.doubtful_jobs += 1;
                counts.doubtful_max_s = counts.doubtful_max_s.max(seconds);
            }
        }
        self.follow(decision);
        if self.months.len() > MONTHS_KEPT {
            self.months.pop_first();
        }
    }

    fn follow(&mut self, decision: &Decision) {
        self.offered_since.clear();
        let room = MOST_FOLLOWED.saturating_sub(self.held_since.len() + self.doubted_since.len());
        for Hold { job, since, is_sure } in decision.holds.iter().take(room) {
            let is_sure = *is_sure || self.held_since.contains_key(job);
            let holds = if is_sure { &mut self.held_since } else { &mut self.offered_since };
            holds.entry(job.clone()).or_insert(*since);
        }
        for (job, since) in
            decision.declined.iter().filter_map(|it| self.held_since.remove_entry(it))
        {
            self.doubted_since.entry(job).or_insert(since);
        }
    }

    /// `total` is all that was ever kept of this payload.
    pub fn count_kept(&mut self, payload: Payload, total: u64, now: Now) {
        let last = match payload {
            Payload::Units => &mut self.kept_core_ms,
            Payload::Boinc => &mut self.boinc_core_ms,
        };
        let more = total.saturating_sub(last.replace(total).unwrap_or(total));
        self.months.entry(month(now)).or_default().kept_core_seconds += more as f64 / 1000.0;
    }

    /// Absent before the first poll.
    pub fn total(&self) -> Option<Reading> {
        let mut total = Counts::default();
        for counts in self.months.values() {
            total.idle_core_seconds += counts.idle_core_seconds;
            total.kept_core_seconds += counts.kept_core_seconds;
            total.owner_jobs += counts.owner_jobs;
            total.doubtful_jobs += counts.doubtful_jobs;
            total.doubtful_max_s = total.doubtful_max_s.max(counts.doubtful_max_s);
            counts
                .held
                .iter()
                .for_each(|(&time, jobs)| *total.held.entry(time).or_default() += jobs);
        }
        Some(total.reading(self.months.keys().next()?))
    }

    pub fn by_month(&self) -> Vec<Reading> {
        self.months.iter().map(|(month, counts)| counts.reading(month)).collect()
    }
}

impl Counts {
    fn reading(&self, since: &str) -> Reading {
        let jobs_over =
            |seconds: u64| self.held.range(seconds + 1..).map(|(_, jobs)| jobs).sum::<u64>();
        let held_jobs = jobs_over(0);
        // A job that starts and ends between two polls is not seen to start.
        let owner_jobs = self.owner_jobs.max(held_jobs);
        let per_job = |sum: u64| sum as f64 / owner_jobs.max(1) as f64;
        let mut times = [0].into_iter().chain(self.held.keys().copied());
        let (idle, kept) = (self.idle_core_seconds, self.kept_core_seconds);
        Reading {
            since: since.to_owned(),
            idle_core_hours: idle / 3600.0,
            kept_core_hours: kept / 3600.0,
            harvest_pct: (idle > 0.0).then(|| 100.0 * kept / idle),
            owner_jobs,
            held_jobs,
            held_mean_s: per_job(self.held.iter().map(|(time, jobs)| time * jobs).sum()),
            held_p99_s: times.find(|&time| jobs_over(time) * 100 <= owner_jobs).unwrap_or(0),
            held_max_s: self.held.keys().next_back().copied().unwrap_or(0),
            held_over_60s_pct: 100.0 * per_job(jobs_over(60)),
            doubtful_jobs: self.doubtful_jobs,
            doubtful_max_s: self.doubtful_max_s,
        }
    }
}

fn month(now: Now) -> String {
    now.local.format("%Y-%m").to_string()
}

/// What owners leave of the nodes that placeholders may use.
fn idle_cores(snapshot: &Snapshot) -> u64 {
    let usable = snapshot.partitions.iter().flat_map(|partition| &snapshot.pools[partition.pool]);
    let nodes = BTreeSet::from_iter(usable).into_iter().map(|&node| &snapshot.nodes[node]);
    let open = nodes.filter(|node| matches!(node.condition, Condition::Up | Condition::Clearing));
    open.map(|node| u64::from(node.capacity.less(node.used).cores)).sum()
}

/// To whole seconds, and beyond a minute up by at most 3%, so that few different times are kept.
fn rounded(time: Duration) -> u64 {
    let seconds = (time + Duration::from_millis(500)).as_secs().max(1);
    seconds.next_multiple_of(1 << seconds.ilog2().saturating_sub(5))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scene::Scene;

    /// Polls at once and then every 5 s, for as long as given.
    fn watch(scene: &mut Scene, meter: &mut Meter, seconds: u64) {
        for _ in 0..seconds / 5 {
            let decision = scene.decide();
            meter.observe(&scene.snapshot, Some(&scene.demand), &decision, scene.now());
            meter.count_kept(Payload::Units, scene.demand.kept_core_ms, scene.now());
            scene.obey(&decision.actions);
            scene.pass(5);
        }
    }

    #[test]
    fn harvest_is_kept_work_over_the_idle_time_that_there_was_work_for() {
        let (mut scene, mut meter) = (Scene::new(3), Meter::default());
        scene.runs(0..1, 600);
        let waiting = std::mem::take(&mut scene.demand.waiting);
        scene.demand.kept_core_ms = 77_000;
        watch(&mut scene, &mut meter, 100);
        scene.demand.waiting = waiting;
        watch(&mut scene, &mut meter, 100);
        scene.demand.kept_core_ms += 600_000;
        watch(&mut scene, &mut meter, 5);
        assert_eq!(meter.total().unwrap().harvest_pct, Some(75.0));
    }

    #[test]
    fn a_job_is_held_from_when_it_could_start_until_it_does() {
        let (mut scene, mut meter) = (Scene::new(2), Meter::default());
        watch(&mut scene, &mut meter, 10);
        scene.waits("7", 2, 10);
        watch(&mut scene, &mut meter, 15);
        scene.starts("7", 0..2);
        watch(&mut scene, &mut meter, 10);
        let Reading { owner_jobs, held_jobs, held_mean_s, held_p99_s, .. } = meter.total().unwrap();
        assert_eq!((owner_jobs, held_jobs, held_mean_s, held_p99_s), (1, 1, 15.0, 15));
    }

    #[test]
    fn a_job_that_does_not_start_on_free_nodes_is_shown_apart() {
        let (mut scene, mut meter) = (Scene::new(2), Meter::default());
        watch(&mut scene, &mut meter, 10);
        scene.waits("7", 2, 10);
        watch(&mut scene, &mut meter, 100);
        scene.starts("7", 0..2);
        watch(&mut scene, &mut meter, 10);
        let Reading { held_jobs, doubtful_jobs, doubtful_max_s, .. } = meter.total().unwrap();
        assert_eq!((held_jobs, doubtful_jobs, doubtful_max_s), (0, 1, 100));
    }

    #[test]
    fn a_hold_counts_however_long_the_placeholder_takes_to_leave() {
        let (mut scene, mut meter) = (Scene::new(1), Meter::default());
        watch(&mut scene, &mut meter, 10);
        scene.snapshot.placeholders[0].state = crate::snapshot::PlaceholderState::Leaving;
        scene.waits("7", 1, 10);
        watch(&mut scene, &mut meter, 400);
        scene.snapshot.placeholders.clear();
        scene.starts("7", 0..1);
        watch(&mut scene, &mut meter, 10);
        assert_eq!(meter.total().unwrap().held_max_s, 400);
    }

    #[test]
    fn a_job_that_was_passed_over_counts_only_if_it_starts_on_its_offer() {
        for (waits, held_jobs) in [(10, 1), (100, 0)] {
            let (mut scene, mut meter) = (Scene::new(3), Meter::default());
            scene.runs(0..1, 600);
            scene.waits("wide", 3, 10);
            watch(&mut scene, &mut meter, 10);
            scene.waits("long", 1, 6000);
            watch(&mut scene, &mut meter, waits);
            scene.jobs().1.pop();
            watch(&mut scene, &mut meter, 10);
            let reading = meter.total().unwrap();
            assert_eq!((reading.held_jobs, reading.doubtful_jobs), (held_jobs, 0));
        }
    }
}
