//! What a replay counts, and the figures made from that.

use std::ops::Range;

use gleaner_policy::Unused;
use serde::Serialize;

use crate::Seconds;
use crate::machine::JobId;
use crate::workload::Workload;

/// How many stretches of time the load is kept for.
const STRETCHES: u64 = 480;
const HOUR: f64 = 3600.0;

/// Processors by use; or, summed over time, processor-seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Level {
    pub owned: u64,
    pub gleaned: u64,
    /// What the waiting owner jobs ask for.
    pub waiting: u64,
}

/// The idle time that was not kept, by the cause.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Rest<Amount> {
    pub partly_used_nodes: Amount,
    pub guard: Amount,
    pub offers_to_owners: Amount,
    pub short_gaps: Amount,
    pub start_up_and_leaving: Amount,
    pub lost_work: Amount,
    pub limits: Amount,
    /// Free until the next poll, or until the scheduler started a placeholder there.
    pub not_yet_taken: Amount,
}

impl Rest<u64> {
    fn map(self, convert: impl Fn(u64) -> f64) -> Rest<f64> {
        Rest {
            partly_used_nodes: convert(self.partly_used_nodes),
            guard: convert(self.guard),
            offers_to_owners: convert(self.offers_to_owners),
            short_gaps: convert(self.short_gaps),
            start_up_and_leaving: convert(self.start_up_and_leaving),
            lost_work: convert(self.lost_work),
            limits: convert(self.limits),
            not_yet_taken: convert(self.not_yet_taken),
        }
    }
}

impl Rest<f64> {
    /// Each with its words.
    pub fn causes(self) -> [(&'static str, f64); 8] {
        [
            ("partly used nodes", self.partly_used_nodes),
            ("the guard", self.guard),
            ("offers to owners", self.offers_to_owners),
            ("gaps too short for a unit", self.short_gaps),
            ("start-up and leaving", self.start_up_and_leaving),
            ("lost work", self.lost_work),
            ("limits", self.limits),
            ("not yet taken", self.not_yet_taken),
        ]
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tally {
    /// What lies outside it is not counted: the final drain only shows where the log was cut.
    pub window: Range<Seconds>,
    /// By job.
    pub starts: Vec<Seconds>,
    /// By job: when it would first have started but for placeholders.
    chances: Vec<Seconds>,
    /// These two are in processor-seconds.
    kept: u64,
    rest: Rest<u64>,
    submits: u64,
    /// For each stretch of the window.
    pub load: Vec<Level>,
    pub stretch: Seconds,
}

impl Tally {
    pub(crate) fn new(workload: &Workload) -> Self {
        let (window, jobs) = (workload.window(), workload.jobs.len());
        let stretch = (window.end - window.start).div_ceil(STRETCHES).max(1);
        let load = vec![Level::default(); (window.end - window.start).div_ceil(stretch) as usize];
        let (starts, chances) = (vec![0; jobs], vec![Seconds::MAX; jobs]);
        Self { window, starts, chances, kept: 0, rest: Rest::default(), submits: 0, load, stretch }
    }

    fn within_the_window(&self, time: Range<Seconds>) -> Range<Seconds> {
        time.start.max(self.window.start)..time.end.min(self.window.end)
    }

    pub(crate) fn pass_time(&mut self, time: Range<Seconds>, level: Level) {
        let mut time = self.within_the_window(time);
        while !time.is_empty() {
            let offset = time.start - self.window.start;
            let seconds = (self.stretch - offset % self.stretch).min(time.end - time.start);
            let sum = &mut self.load[(offset / self.stretch) as usize];
            sum.owned += level.owned * seconds;
            sum.gleaned += level.gleaned * seconds;
            sum.waiting = sum.waiting.saturating_add(level.waiting.saturating_mul(seconds));
            time.start += seconds;
        }
    }

    pub(crate) fn had_a_chance(&mut self, job: JobId, now: Seconds) {
        self.chances[job] = self.chances[job].min(now);
    }

    fn counted(&self, time: Range<Seconds>) -> Seconds {
        let time = self.within_the_window(time);
        time.end.saturating_sub(time.start)
    }

    /// A placeholder's whole time, and the parts of it whose work was kept and lost.
    pub(crate) fn hold(
        &mut self,
        time: Range<Seconds>,
        (kept, lost): (Range<Seconds>, Range<Seconds>),
        width: u32,
    ) {
        let [all, kept, lost] = [time, kept, lost].map(|it| self.counted(it) * u64::from(width));
        self.kept += kept;
        self.rest.lost_work += lost;
        self.rest.start_up_and_leaving += all - kept - lost;
    }

    pub(crate) fn leave_free(&mut self, time: Range<Seconds>, free: u32, unused: Unused) {
        let (seconds, mut free, rest) = (self.counted(time), u64::from(free), &mut self.rest);
        for (sum, cores) in [
            (&mut rest.partly_used_nodes, unused.partly_used),
            (&mut rest.guard, unused.guard),
            (&mut rest.short_gaps, unused.short_gaps),
            (&mut rest.limits, unused.limits),
            (&mut rest.offers_to_owners, unused.offers),
            (&mut rest.not_yet_taken, u64::MAX),
        ] {
            let cores = cores.min(free);
            (*sum, free) = (*sum + cores * seconds, free - cores);
        }
    }

    pub(crate) fn submitted(&mut self, now: Seconds) {
        self.submits += u64::from((self.window.start..=self.window.end).contains(&now));
    }

    pub fn total_wait(&self, workload: &Workload) -> Seconds {
        self.starts.iter().zip(&workload.jobs).map(|(start, job)| start - job.submit).sum()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Figures {
    pub jobs: usize,
    pub days: f64,
    pub total_wait_s: Seconds,
    pub mean_wait_s: f64,
    /// With no scavenger.
    pub base_mean_wait_s: f64,
    /// With no scavenger.
    pub idle_core_hours: f64,
    pub kept_core_hours: f64,
    pub harvest_pct: f64,
    /// With the harvest they make 100, unless the scavenger has moved jobs past the end of the log.
    pub rest_pct: Rest<f64>,
    pub held_mean_s: f64,
    pub held_p99_s: Seconds,
    pub held_max_s: Seconds,
    pub held_over_60s_pct: f64,
    pub submits_per_hour: f64,
}

impl Figures {
    /// `base` is of the same replay with no scavenger.
    pub fn new(workload: &Workload, base: &Tally, tally: &Tally) -> Self {
        let (jobs, span) = (workload.jobs.len(), tally.window.end - tally.window.start);
        let owned: u64 = base.load.iter().map(|level| level.owned).sum();
        let idle = u64::from(workload.processors) * span - owned;
        let held = tally.starts.iter().zip(&tally.chances);
        let mut held: Vec<Seconds> = held.map(|(start, at)| start.saturating_sub(*at)).collect();
        held.sort_unstable();
        let per_job = |sum: u64| sum as f64 / jobs as f64;
        let percent = |time: u64| 100.0 * time as f64 / idle.max(1) as f64;
        Self {
            jobs,
            days: span as f64 / (24.0 * HOUR),
            total_wait_s: tally.total_wait(workload),
            mean_wait_s: per_job(tally.total_wait(workload)),
            base_mean_wait_s: per_job(base.total_wait(workload)),
            idle_core_hours: idle as f64 / HOUR,
            kept_core_hours: tally.kept as f64 / HOUR,
            harvest_pct: percent(tally.kept),
            rest_pct: tally.rest.map(percent),
            held_mean_s: per_job(held.iter().sum()),
            held_p99_s: held[(jobs * 99).div_ceil(100) - 1],
            held_max_s: held[jobs - 1],
            held_over_60s_pct: 100.0 * per_job(held.iter().filter(|&&s| s > 60).count() as u64),
            submits_per_hour: tally.submits as f64 * HOUR / span.max(1) as f64,
        }
    }
}

/// How the mean wait changes with a scavenger, over several replays.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct WaitChange {
    pub replays: usize,
    pub mean_s: f64,
    pub mean_pct: f64,
    pub standard_error_pct: f64,
}

impl WaitChange {
    /// From the mean waits of two or more replays, each without and with the scavenger.
    pub fn new(pairs: &[(f64, f64)]) -> Self {
        let count = pairs.len() as f64;
        let changes = || pairs.iter().map(|(without, with)| with - without);
        let mean_s = changes().sum::<f64>() / count;
        let variance =
            changes().map(|change| (change - mean_s).powi(2)).sum::<f64>() / (count - 1.0);
        let base = pairs.iter().map(|(without, _)| without).sum::<f64>() / count;
        let percent = |seconds: f64| 100.0 * seconds / base.max(1.0);
        Self {
            replays: pairs.len(),
            mean_s,
            mean_pct: percent(mean_s),
            standard_error_pct: percent((variance / count).sqrt()),
        }
    }
}
