//! Which changes of a job's state go into its log, and which go to its `webhook` and `notify`.

use gleaner_protocol::events::EventKind;
use gleaner_workunits::counted;
use gleaner_workunits::lifecycle::JobState;

use crate::model::{Pause, Progress};

/// What has happened to the job since this was last asked.
pub fn take(progress: &mut Progress) -> Vec<(EventKind, String)> {
    let mut events = Vec::new();
    if progress.mpi.is_none()
        && progress.has_leased()
        && !std::mem::replace(&mut progress.has_begun, true)
    {
        events.push((EventKind::Started, String::new()));
        progress.quiet_since = None;
    }
    let halt = match progress.state() {
        JobState::Done => Some(EventKind::Done),
        JobState::Failed if progress.is_hung => Some(EventKind::Hung),
        JobState::Failed => Some(EventKind::Failed),
        JobState::Cancelled => Some(EventKind::Cancelled),
        JobState::Paused if progress.has_run_its_sample() => Some(EventKind::Paused),
        JobState::Paused if progress.pause == Some(Pause::FirstUnitsFailed) => {
            Some(EventKind::Paused)
        }
        _ => None,
    };
    if std::mem::replace(&mut progress.halt, halt) != halt {
        events.extend(halt.map(|kind| (kind, detail(kind, progress))));
    }
    events
}

fn detail(kind: EventKind, progress: &Progress) -> String {
    let sampled = progress.sample.and(progress.estimate.as_ref());
    match (kind, progress.stopped_by) {
        (EventKind::Paused, _) => match sampled {
            Some(estimate) => format!("itself, with an estimate of {estimate}"),
            None => "itself, since its first units all failed".to_owned(),
        },
        (EventKind::Done, Some(unit)) => format!("unit {unit} met `stop_when`"),
        (EventKind::Failed, _) if progress.mpi.is_none() => counted(progress.failed, "unit"),
        _ => String::new(),
    }
}

/// Whether nothing more will come of the job without a word from its user.
pub fn is_sent_out(kind: EventKind) -> bool {
    kind != EventKind::Started
}
