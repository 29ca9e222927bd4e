//! What a user's word does to a job.

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::Action;
use gleaner_workunits::lifecycle::JobState;

use crate::model::{Dependency, Pause, Progress};

/// Gives the event for the job's log, unless the job's end speaks for it. An action that has nothing
/// to do is no error. The error says why one cannot be done.
pub fn apply(progress: &mut Progress, action: Action) -> Result<Option<EventKind>, String> {
    let (state, before) = (progress.state(), progress.clone());
    if let Some(successor) = progress.successor {
        return Err(format!("job {successor} has taken its place"));
    }
    match action {
        Action::Cancel | Action::Close if state.is_over() => {}
        Action::Cancel => (progress.cancelled, progress.open) = (true, false),
        Action::Close => progress.open = false,
        Action::Resume if progress.stopped_by.is_some() => {
            (progress.stopped_by, progress.pause) = (None, None);
        }
        Action::Pause | Action::Resume if state.is_over() => return Err(format!("it is {state}")),
        Action::Pause if progress.mpi.is_some() && progress.running > 0 => {
            return Err("a cluster has it; it can only be cancelled".into());
        }
        Action::Pause => progress.pause = Some(Pause::Asked),
        Action::Resume => {
            // Whoever only gets a sample going again does not mean to let the whole job loose.
            let was_held_up = progress.pause.take().is_some() || progress.dependency.is_some();
            if !was_held_up || progress.has_run_its_sample() {
                progress.sample = None;
            }
            progress.dependency = progress.dependency.as_ref().map(|_| Dependency::Waiting);
        }
        Action::Retry if progress.stopped_by.is_some() => {
            return Err("`stop_when` has ended it; `gleaner resume` continues it".into());
        }
        Action::Retry if progress.cancelled => {
            return Err(format!("it is {state}; `gleaner rerun` makes a new one"));
        }
        Action::Retry => {
            progress.pause.take_if(|pause| *pause != Pause::Asked || state == JobState::Failed);
            if let Some(place) = &mut progress.mpi
                && state == JobState::Failed
            {
                *place = Default::default();
            }
            (progress.is_hung, progress.was_doubted) = (false, false);
        }
    }
    Ok(match action {
        Action::Retry if progress.failed > 0 => Some(EventKind::Retried),
        Action::Cancel | Action::Retry => None,
        _ if *progress == before => None,
        Action::Pause => Some(EventKind::Paused),
        Action::Resume => Some(EventKind::Resumed),
        Action::Close => Some(EventKind::Closed),
    })
}

/// A slip of one digit must not throw away work that is still going on.
pub fn may_be_deleted(progress: &Progress) -> bool {
    !progress.has_leased()
        || progress.state().is_over()
        || progress.pause == Some(Pause::FirstUnitsFailed)
}
