//! One start of an MPI job, from its assignment to its end, as a state machine with no I/O.

use std::time::Duration;

use gleaner_adapters::Allocation;
use gleaner_protocol::work::{End, Event};
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::{Ending, ExitKind};
use gleaner_workunits::mpi::Mpi;
use serde::{Deserialize, Serialize};

/// How long a submit that gave no answer may still take effect, and files may take to show.
const LATENESS: Duration = Duration::from_secs(60);
const AFTER_A_REFUSAL: Duration = Duration::from_secs(3);
const MOST_SUBMITS: u32 = 3;
/// In the errors of a submit that may have worked all the same, or that will once other jobs have ended.
const PASSING: [&str; 9] = [
    "no answer in",
    "timed out",
    "temporarily",
    "unable to contact",
    "cannot connect",
    "maxsubmit",
    "submitjob",
    "maximum number of jobs",
    "per-user limit",
];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Its files are on their way.
    Preparing,
    /// On disk before each submit, so that a scavenger that is killed looks before it submits again.
    Submitting {
        submits: u32,
        refusal: Option<String>,
    },
    Queued,
    /// Its output files are on their way.
    Returning(End),
    Over(Box<Event>),
}

impl Phase {
    /// That of a start that is over.
    pub fn end(&self) -> Option<&End> {
        if let Self::Over(event) = self { event.end.as_ref() } else { None }
    }
}

/// What a job had been given when it was last seen to run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    /// 0 if the system does not tell.
    pub cores: u64,
    pub time: Span,
}

impl Seen {
    /// It is kept within a hundredth, or a few seconds, of the time since the job started.
    pub fn is_stale_at(self, age: Duration) -> bool {
        let time = self.time.duration();
        time.is_zero() || age > time + (time / 100).max(Duration::from_secs(5))
    }
}

/// What the job's script has left.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Traces {
    pub has_started: bool,
    /// The time since then, and the batch job that it was.
    pub age: Option<Duration>,
    pub batch_id: Option<String>,
    /// From each copy of the script: how it ended, and after how many seconds.
    pub reports: Vec<(Report, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Exit(i32),
    Stopped,
    Hung,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Wait,
    Submit,
    /// It is in the queue, or has been.
    Adopt,
    Conclude(End),
}

pub struct Observation<'a> {
    pub is_in_queue: bool,
    /// It has been cancelled, or the server wants it no longer.
    pub is_stopping: bool,
    pub traces: &'a Traces,
    /// For how long it has been looked for in vain.
    pub missed_for: Duration,
    /// How many copies of the script run.
    pub copies: u32,
}

/// Another cluster may take it.
pub fn refused(reason: String) -> End {
    End::new(Ending::NodeFault { reason }, Span::ZERO)
}

/// With the core time that the system has `given` it; or else what was seen, and what the script says.
pub fn charged(end: End, given: &[Allocation], seen: Seen, mpi: &Mpi) -> End {
    let core_time = |cores: u64, time: Span| time.millis().saturating_mul(cores);
    let (time, cpu) = match given.iter().map(|it| it.time).max() {
        Some(longest) if !longest.is_zero() => {
            let each = given.iter().map(|it| core_time(it.cores, it.time.into()));
            (longest.into(), each.fold(0, u64::saturating_add))
        }
        _ => {
            // Two clocks went into what was seen.
            let time = end.time.max(seen.time.min(Span::from_secs(60 * mpi.minutes())));
            (time, core_time(if seen.cores > 0 { seen.cores } else { mpi.cores() }, time))
        }
    };
    End { time, cpu: Span::from_millis(cpu), ..end }
}

fn may_pass(error: &str) -> bool {
    PASSING.iter().any(|words| error.to_lowercase().contains(words))
}

pub fn next(phase: &Phase, seen: &Observation, mpi: &Mpi) -> Step {
    match phase {
        Phase::Submitting { .. } if seen.is_in_queue || seen.traces.has_started => Step::Adopt,
        Phase::Submitting { submits, refusal } => match refusal.as_ref().filter(|it| !may_pass(it))
        {
            words if seen.missed_for < words.map_or(LATENESS, |_| AFTER_A_REFUSAL) => Step::Wait,
            _ if seen.is_stopping => Step::Conclude(End::new(Ending::Revoked, Span::ZERO)),
            Some(words) if *submits >= MOST_SUBMITS => Step::Conclude(refused(words.clone())),
            _ => Step::Submit,
        },
        Phase::Queued if !seen.is_in_queue => end(seen, mpi).map_or(Step::Wait, Step::Conclude),
        _ => Step::Wait,
    }
}

/// A success has no outputs yet.
fn end(
    Observation { traces, missed_for, copies, is_stopping, .. }: &Observation,
    mpi: &Mpi,
) -> Option<End> {
    let reports = || traces.reports.iter().map(|(report, _)| *report);
    let time =
        Span::from_secs(traces.reports.iter().map(|(_, seconds)| *seconds).max().unwrap_or(0));
    let failed = |reason: &str| Ending::Failed { reason: reason.to_owned() };
    let code =
        reports().find_map(|it| if let Report::Exit(code @ 1..) = it { Some(code) } else { None });
    let (ending, exit_code) = match code {
        _ if reports().any(|it| it == Report::Hung) => {
            (Ending::Hung { silence: mpi.pulse.unwrap_or_default() }, None)
        }
        _ if reports().any(|it| it == Report::Stopped) => {
            // Its clock starts a little after the batch system's.
            let is_time_up =
                time.duration() + LATENESS / 4 >= Duration::from_secs(60 * mpi.minutes());
            (
                failed(if is_time_up {
                    "it reached its time limit"
                } else {
                    "the batch system stopped it"
                }),
                None,
            )
        }
        Some(code) => (failed(&format!("{} {code}", ExitKind::Code)), Some(code)),
        None if reports().count() >= *copies as usize => {
            (Ending::Finished { outputs: Vec::new() }, Some(0))
        }
        None if *is_stopping && !traces.has_started && *missed_for >= AFTER_A_REFUSAL => {
            (Ending::Revoked, None)
        }
        None if *missed_for < LATENESS => return None,
        None if traces.has_started => (failed("it was killed, or its node failed"), None),
        None => (Ending::Abandoned { reason: "it left the queue without starting".into() }, None),
    };
    Some(End { exit_code, ..End::new(ending, time) })
}

#[cfg(test)]
mod tests {
    use super::Report::{Exit, Hung, Stopped};
    use super::*;

    fn step(phase: &Phase, is_in_queue: bool, seconds: u64, reports: Option<&[Report]>) -> Step {
        let traces = Traces {
            has_started: reports.is_some(),
            reports: reports.into_iter().flatten().map(|&report| (report, 5)).collect(),
            ..Traces::default()
        };
        let seen = Observation {
            is_in_queue,
            is_stopping: false,
            traces: &traces,
            missed_for: Duration::from_secs(seconds),
            copies: 2,
        };
        next(phase, &seen, &Mpi { ranks: 2, time: Span::from_secs(600), ..Mpi::default() })
    }

    #[test]
    fn a_submit_that_may_have_worked_is_not_repeated() {
        let unanswered = Phase::Submitting { submits: 1, refusal: None };
        assert_eq!(step(&unanswered, true, 999, None), Step::Adopt);
        assert_eq!(step(&unanswered, false, 999, Some(&[])), Step::Adopt);
        assert_eq!(
            [step(&unanswered, false, 59, None), step(&unanswered, false, 60, None)],
            [Step::Wait, Step::Submit]
        );
        let refused = |submits| Phase::Submitting { submits, refusal: Some("no".into()) };
        assert_eq!(step(&refused(2), false, 3, None), Step::Submit);
        assert!(matches!(step(&refused(3), false, 3, None), Step::Conclude(_)));
        let full =
            Phase::Submitting { submits: 9, refusal: Some("QOSMaxSubmitJobPerUserLimit".into()) };
        assert_eq!(
            [3, 60].map(|seconds| step(&full, false, seconds, None)),
            [Step::Wait, Step::Submit]
        );
    }

    #[test]
    fn it_is_charged_what_the_system_gave_it_or_else_what_was_seen() {
        let mpi = Mpi { ranks: 2, time: Span::from_secs(600), ..Mpi::default() };
        let seconds = |given: &[(u64, u64)], cores, seen| {
            let run = |&(cores, time)| Allocation { cores, time: Duration::from_secs(time) };
            let end = End::new(Ending::Revoked, Span::from_secs(5));
            let seen = Seen { cores, time: Span::from_secs(seen) };
            charged(end, &Vec::from_iter(given.iter().map(run)), seen, &mpi).cpu.seconds()
        };
        assert_eq!(seconds(&[(8, 7), (4, 10)], 8, 3), 96.0);
        assert_eq!(
            [seconds(&[], 0, 0), seconds(&[], 8, 20), seconds(&[], 1, 9999)],
            [10.0, 160.0, 600.0]
        );
    }

    #[test]
    fn it_has_finished_only_if_every_copy_says_so_undisturbed() {
        let cases: [(Option<&[Report]>, _, _); 7] = [
            (Some(&[Exit(0), Exit(0)]), 0, "finished"),
            (Some(&[Exit(0)]), 59, "wait"),
            (Some(&[Exit(0)]), 60, "failed: it was killed"),
            (Some(&[Exit(0), Exit(3)]), 0, "failed: exit code 3"),
            (Some(&[Exit(0), Stopped, Exit(0)]), 0, "failed: the batch system stopped"),
            (Some(&[Exit(143), Hung]), 0, "hung"),
            (None, 60, "failed: it left the queue"),
        ];
        for (reports, seconds, expected) in cases {
            let words = match step(&Phase::Queued, false, seconds, reports) {
                Step::Conclude(end) => end.ending.to_string(),
                _ => "wait".to_owned(),
            };
            assert!(words.starts_with(expected), "{reports:?}: {words}");
            assert_eq!(step(&Phase::Queued, true, seconds, reports), Step::Wait);
        }
    }
}
