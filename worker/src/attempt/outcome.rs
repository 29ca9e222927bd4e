//! What a program's exit means.

use std::time::Duration;

use gleaner_workunits::JobSpec;
use gleaner_workunits::job::{Invocation, RUN_AGAIN, SignalTarget};
use gleaner_workunits::lifecycle::{Ending, ExitKind};
use nix::errno::Errno;
use nix::sys::signal::Signal;

use crate::keeper::{Exit, Termination};

/// A batch system signals a job's processes within moments of each other.
const SAME_SIGNAL: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    /// The worker asked the program to stop.
    Asked,
    /// The worker got a signal this long after the program's exit.
    SignalAfter(Duration),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ExitOutcome {
    Finished,
    RunAgain,
    /// `copy`: its files are a place to continue from.
    Interrupted {
        copy: bool,
    },
    Other(Ending),
}

/// An interrupted program has not finished, whatever its exit code.
pub fn of_exit(
    spec: &JobSpec,
    termination: &Termination,
    interruption: Option<Interruption>,
) -> ExitOutcome {
    let failed = |reason| ExitOutcome::Other(Ending::Failed { reason });
    if let Some(cause) = &termination.unrecorded {
        return failed(format!("its standard output cannot be kept: {cause}"));
    } else if let Some(interruption) = interruption {
        let said_saved = termination.exit == Exit::Code(RUN_AGAIN);
        // Helpers that were never told to stop are killed in any case, so the main one has the word.
        let is_alone =
            spec.checkpoint.as_ref().is_some_and(|it| it.signal_to == SignalTarget::Main);
        let killed = (termination.killed && !(is_alone && said_saved))
            || termination.exit == Exit::Signal(Signal::SIGKILL as i32);
        // An exit well before the signal was probably a real end, and running the program on from
        // there could repeat its last step. The checkpoint before is safe either way.
        let answered = !matches!(interruption, Interruption::SignalAfter(gap) if gap > SAME_SIGNAL);
        return ExitOutcome::Interrupted { copy: !killed && (answered || said_saved) };
    }
    match termination.exit {
        Exit::Code(code) if spec.is_success(code) => ExitOutcome::Finished,
        Exit::Code(RUN_AGAIN) if spec.array.is_none() => ExitOutcome::RunAgain,
        Exit::Code(code) => match loader_complaint(termination) {
            Some(reason) => ExitOutcome::Other(Ending::NodeFault { reason }),
            None if code == 0 && spec.split.formula().is_some() => {
                failed(format!("{} 0: the solver gave no answer", ExitKind::Code))
            }
            None => failed(format!("{} {code}", ExitKind::Code)),
        },
        Exit::Signal(number) => match Signal::try_from(number) {
            Ok(signal) => failed(format!("{} {signal}", ExitKind::Signal)),
            Err(_) => failed(format!("{} a signal", ExitKind::Signal)),
        },
    }
}

/// A process that was killed at its work may have left half a result, or half a checkpoint.
pub fn with_a_straggler(outcome: ExitOutcome, name: &str) -> ExitOutcome {
    match outcome {
        ExitOutcome::Finished | ExitOutcome::RunAgain => ExitOutcome::Other(Ending::Failed {
            reason: format!(
                "it exited while {name:?}, which it had started, was still at work; wait for that \
                 process, as with the shell's `wait`, or end it"
            ),
        }),
        outcome => outcome,
    }
}

/// A BOINC application exits with 0 also when it has quit. `status` is what it gave to
/// `boinc_finish`. One that was interrupted on its way out may have removed its state, so its last
/// checkpoint stands.
pub fn of_a_boinc_app(
    outcome: ExitOutcome,
    exit: Exit,
    status: Option<i32>,
    has_saved: bool,
) -> ExitOutcome {
    match outcome {
        ExitOutcome::Interrupted { copy } => {
            ExitOutcome::Interrupted { copy: copy && status.is_none() }
        }
        _ if status.is_some() => outcome,
        _ if exit == Exit::Code(0) && has_saved => ExitOutcome::RunAgain,
        _ if exit == Exit::Code(0) => ExitOutcome::Other(Ending::RunAgain),
        ExitOutcome::Finished => ExitOutcome::Other(Ending::Failed {
            reason: "it ended without calling `boinc_finish`".into(),
        }),
        _ => outcome,
    }
}

/// The dynamic loader fails after `exec` has succeeded, so only its words show that the program
/// never ran.
fn loader_complaint(termination: &Termination) -> Option<String> {
    let stderr = termination.streams.stderr.text();
    let first = stderr.lines().next().filter(|_| termination.streams.stdout.written() == 0)?;
    let no_library = first.contains("error while loading shared libraries");
    let old_library = first.contains(": version `") && first.contains("not found (required by");
    (no_library || old_library).then(|| first.chars().take(500).collect())
}

/// `exists`: the program's file is there, though it could not be started.
pub fn of_failed_start(
    spec: &JobSpec,
    invocation: &Invocation,
    errno: Option<i32>,
    message: &str,
    exists: bool,
) -> Ending {
    let errno = errno.map(Errno::from_raw);
    let cause = match errno {
        Some(Errno::ENOENT) if exists => "its interpreter is missing; check its `#!` line",
        Some(Errno::ENOENT) => "there is no such program",
        Some(Errno::ENOEXEC) => "it is for another processor, or is a script with no `#!` line",
        _ => message,
    };
    let program = invocation.command.first().map_or("", String::as_str);
    let reason = format!("cannot start {program:?}: {cause}");
    if spec.program_varies() || errno == Some(Errno::E2BIG) {
        Ending::Failed { reason }
    } else {
        Ending::NodeFault { reason }
    }
}

#[cfg(test)]
mod tests {
    use gleaner_workunits::UnitIndex;

    use super::*;

    fn spec(program: &str) -> JobSpec {
        JobSpec::new(vec![program.into()], "1".parse().unwrap())
    }

    fn termination(exit: Exit, killed: bool) -> Termination {
        let (was_asked, time, cpu, peak_memory, unrecorded, streams) = Default::default();
        Termination { exit, killed, was_asked, time, cpu, peak_memory, unrecorded, streams }
    }

    #[test]
    fn success_counts_only_undisturbed() {
        let after = |millis| Some(Interruption::SignalAfter(Duration::from_millis(millis)));
        let cases = [
            (false, None, ExitOutcome::Finished),
            (false, Some(Interruption::Asked), ExitOutcome::Interrupted { copy: true }),
            (true, Some(Interruption::Asked), ExitOutcome::Interrupted { copy: false }),
            (false, after(10), ExitOutcome::Interrupted { copy: true }),
            (false, after(1500), ExitOutcome::Interrupted { copy: false }),
        ];
        for (killed, interruption, outcome) in cases {
            assert_eq!(
                of_exit(&spec("a"), &termination(Exit::Code(0), killed), interruption),
                outcome
            );
        }
    }

    #[test]
    fn a_boinc_application_is_done_only_with_its_finish_file() {
        let of = |outcome, status, saved| of_a_boinc_app(outcome, Exit::Code(0), status, saved);
        let interrupted = |copy| ExitOutcome::Interrupted { copy };
        assert_eq!(of(ExitOutcome::Finished, Some(0), false), ExitOutcome::Finished);
        assert_eq!(of(ExitOutcome::Finished, None, true), ExitOutcome::RunAgain);
        assert_eq!(of(ExitOutcome::Finished, None, false), ExitOutcome::Other(Ending::RunAgain));
        assert_eq!(of(interrupted(true), None, false), interrupted(true));
        assert_eq!(of(interrupted(true), Some(0), true), interrupted(false));
    }

    #[test]
    fn a_missing_library_is_the_nodes_fault() {
        let mut termination = termination(Exit::Code(127), false);
        let outcome = |termination: &Termination| of_exit(&spec("a"), termination, None);
        assert_eq!(
            outcome(&termination),
            ExitOutcome::Other(Ending::Failed { reason: "exit code 127".into() })
        );
        termination.streams.stderr.head =
            b"./a: error while loading shared libraries: libm.so.9\n".to_vec();
        assert!(matches!(outcome(&termination), ExitOutcome::Other(Ending::NodeFault { .. })));
    }

    #[test]
    fn one_units_missing_program_bans_no_node() {
        let ending = |program| {
            let (spec, missing) = (spec(program), Some(Errno::ENOENT as i32));
            of_failed_start(
                &spec,
                &spec.invocation(UnitIndex(1), &Default::default()).unwrap(),
                missing,
                "",
                false,
            )
        };
        assert!(matches!(ending("solver"), Ending::NodeFault { .. }));
        assert!(matches!(ending("./case{index}"), Ending::Failed { .. }));
    }
}
