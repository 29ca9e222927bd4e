//! One start of an MPI job, from its assignment to its end, as a state machine with no I/O.

use std::time::Duration;

use gleaner_protocol::work::{End, Event};
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::{Ending, ExitKind};
use gleaner_workunits::mpi::Mpi;
use serde::{Deserialize, Serialize};

/// How long a submit that gave no answer may still take effect, and files may take to show.
const LATENESS: Duration = Duration::from_secs(60);
const AFTER_A_REFUSAL: Duration = Duration::from_secs(3);
const MOST_SUBMITS: u32 = 3;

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

/// What the job's script has left.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Traces {
    pub has_started: bool,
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
    pub traces: &'a Traces,
    /// For how long it has been looked for in vain.
    pub missed_for: Duration,
    /// How many copies of the script run.
    pub copies: u32,
}

pub fn abandoned(reason: String) -> End {
    End::new(Ending::Abandoned { reason }, Span::ZERO)
}

pub fn next(phase: &Phase, seen: &Observation, mpi: &Mpi) -> Step {
    match phase {
        Phase::Submitting { .. } if seen.is_in_queue || seen.traces.has_started => Step::Adopt,
        Phase::Submitting { submits, refusal } => match refusal {
            _ if seen.missed_for < refusal.as_ref().map_or(LATENESS, |_| AFTER_A_REFUSAL) => {
                Step::Wait
            }
            Some(words) if *submits >= MOST_SUBMITS => {
                Step::Conclude(abandoned(format!("the batch system refused it: {words}")))
            }
            _ => Step::Submit,
        },
        Phase::Queued if !seen.is_in_queue => end(seen, mpi).map_or(Step::Wait, Step::Conclude),
        _ => Step::Wait,
    }
}

/// A success has no outputs yet.
fn end(Observation { traces, missed_for, copies, .. }: &Observation, mpi: &Mpi) -> Option<End> {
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
        None if *missed_for < LATENESS => return None,
        None if traces.has_started => (failed("it was killed, or its node failed"), None),
        None => return Some(abandoned("it left the queue without starting".into())),
    };
    Some(End {
        ending,
        exit_code,
        whole_stdout: None,
        time,
        cpu: Span::from_millis(time.millis().saturating_mul(mpi.cores())),
    })
}

#[cfg(test)]
mod tests {
    use super::Report::{Exit, Hung, Stopped};
    use super::*;

    fn step(phase: &Phase, is_in_queue: bool, seconds: u64, reports: Option<&[Report]>) -> Step {
        let traces = Traces {
            has_started: reports.is_some(),
            reports: reports.into_iter().flatten().map(|&report| (report, 5)).collect(),
        };
        let seen = Observation {
            is_in_queue,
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
