//! Counts the jobs that wait where Slurm hides them (`PrivateData=jobs`).
//!
//! `sdiag` counts waiting jobs only every 30 s, but it counts submissions and starts at once. So
//! its last count is carried forward by those.

use std::path::Path;

use super::jobs::{JobRow, JobState};
use crate::Error;

/// What `sdiag` says. Times are on the controller's clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sdiag {
    /// When the counters were last reset.
    since: i64,
    submitted: i64,
    /// Submissions less starts.
    unstarted: i64,
    /// Every submission, start and end.
    events: i64,
    counted_at: i64,
    pending: i64,
}

impl Sdiag {
    pub fn has_news(self, earlier: Self) -> bool {
        Self { counted_at: earlier.counted_at, ..self } != earlier
    }

    pub fn parse(output: &[u8]) -> Result<Self, Error> {
        let text = String::from_utf8_lossy(output);
        let value = |label: &str| {
            let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            let line = whole_lines.filter_map(|line| line.strip_prefix(label)).next()?;
            line.split_whitespace()
                .next_back()?
                .trim_matches(['(', ')'])
                .parse::<u32>()
                .ok()
                .map(i64::from)
        };
        let parsed = || {
            let (since, counted_at) = (value("Data since")?, value("Job states ts:")?);
            let submitted = value("Jobs submitted:")?;
            let unstarted = submitted - value("Jobs started:")?;
            let kinds = ["submitted", "started", "completed", "canceled", "failed"];
            let events = kinds.iter().filter_map(|kind| value(&format!("Jobs {kind}:"))).sum();
            Some(Self {
                since,
                submitted,
                unstarted,
                events,
                counted_at,
                pending: value("Jobs pending:")?,
            })
        };
        parsed().ok_or(Error::cut_off("sdiag"))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Backlog {
    since: i64,
    counted_at: i64,
    /// Other jobs' submissions less starts: at the last poll, and about when they were counted.
    latest: i64,
    base: i64,
    /// The other jobs that waited at the count.
    counted: i64,
    /// How many placeholders have been submitted.
    own: i64,
}

impl Backlog {
    /// `own`: the placeholders, as seen just before.
    pub fn update(&mut self, sdiag: Sdiag, own: &[&JobRow]) -> u32 {
        let waits = |job: &JobRow| job.state == JobState::Waiting;
        let unstarted = sdiag.unstarted - own.iter().filter(|job| waits(job)).count() as i64;
        if (sdiag.since, sdiag.counted_at) != (self.since, self.counted_at) {
            let waited_then = |job: &&&JobRow| {
                let by_then = |time: Option<u64>| {
                    time.is_some_and(|it| it <= sdiag.counted_at.unsigned_abs())
                };
                // Nothing evaluates a job while it is held, or once it has started.
                by_then(job.eligible.or(job.evaluated))
                    && (waits(job) || !by_then(job.evaluated.map(|it| it + 1)))
            };
            self.counted = (sdiag.pending - own.iter().filter(waited_then).count() as i64).max(0);
            // The count fell between two polls. The lower base misses no job.
            self.base =
                if sdiag.since == self.since { self.latest.min(unstarted) } else { unstarted };
            (self.since, self.counted_at) = (sdiag.since, sdiag.counted_at);
        }
        self.latest = unstarted;
        (self.counted + unstarted - self.base).clamp(0, u32::MAX.into()) as u32
    }

    /// It changes with each submission but those of placeholders.
    pub fn arrivals(self, sdiag: Sdiag) -> i64 {
        sdiag.submitted - self.own
    }

    pub fn submitted(&mut self) {
        self.own += 1;
    }

    /// Placeholders that were withdrawn have been submitted, and will never start.
    pub fn withdrawn(&mut self, count: usize) {
        self.base += count as i64;
        self.latest += count as i64;
    }

    /// The last run's, so that a job that came just before this one is not missed.
    pub fn load(file: &Path) -> Self {
        let text = std::fs::read_to_string(file).unwrap_or_default();
        let numbers = text
            .split(' ')
            .filter_map(|word| word.parse::<i64>().ok().filter(|it| it.abs_diff(0) < 1 << 40));
        match numbers.collect::<Vec<_>>()[..] {
            [since, counted_at, latest, base, counted, ref own @ ..] => {
                Self { since, counted_at, latest, base, counted, own: own.iter().take(1).sum() }
            }
            _ => Self::default(),
        }
    }

    pub fn save(&self, file: &Path) {
        let Self { since, counted_at, latest, base, counted, own } = self;
        // Without it, the next run is blind to new jobs for one count at most.
        let _ =
            std::fs::write(file, format!("{since} {counted_at} {latest} {base} {counted} {own}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_other_jobs_arrive_even_as_one_starts() {
        let sdiag = |submitted| Sdiag {
            since: 1,
            submitted,
            unstarted: 1,
            events: 0,
            counted_at: 0,
            pending: 1,
        };
        let mut backlog = Backlog::default();
        let before = backlog.arrivals(sdiag(5));
        backlog.submitted();
        backlog.withdrawn(1);
        assert_eq!([6, 7].map(|it| backlog.arrivals(sdiag(it)) == before), [true, false]);
    }

    #[test]
    fn a_job_counts_from_its_submission_to_its_start() {
        let mut backlog = Backlog::default();
        let mut poll = |counted_at, unstarted, pending| {
            backlog.update(
                Sdiag { since: 1, submitted: 0, events: 0, unstarted, counted_at, pending },
                &[],
            )
        };
        // Seven were cancelled long ago. One comes, is counted, and starts; another comes.
        let polls = [(30, 7, 0), (30, 8, 0), (60, 8, 1), (60, 7, 1), (90, 8, 0), (120, 8, 1)];
        assert_eq!(
            polls.map(|(at, unstarted, pending)| poll(at, unstarted, pending)),
            [0, 1, 1, 0, 1, 1]
        );
    }
}
