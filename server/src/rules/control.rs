//! What a user's word does to a job.

use gleaner_link::jobs::Action;
use gleaner_workunits::lifecycle::JobState;

use crate::model::{Gate, Pause, Progress};

/// An action that has nothing to do is no error. The error says why one cannot be done.
pub fn apply(progress: &mut Progress, action: Action) -> Result<(), String> {
    let state = progress.state();
    match action {
        Action::Cancel | Action::Close if state.is_over() => {}
        Action::Cancel => (progress.cancelled, progress.open) = (true, false),
        Action::Close => progress.open = false,
        Action::Pause | Action::Resume if state.is_over() => return Err(format!("it is {state}")),
        Action::Pause => progress.pause = Some(Pause::Asked),
        Action::Resume => {
            progress.pause = None;
            progress.gate = progress.gate.as_ref().map(|_| Gate::Shut);
        }
        Action::Retry if progress.cancelled || progress.stopped_by.is_some() => {
            return Err(format!("it is {state}; `gleaner rerun` makes a new one"));
        }
        Action::Retry => {
            progress.pause.take_if(|pause| *pause != Pause::Asked || state == JobState::Failed);
        }
    }
    Ok(())
}

/// A slip of one digit must not throw away work that is still going on.
pub fn may_be_deleted(progress: &Progress) -> bool {
    progress.expanded == 0
        || progress.state().is_over()
        || progress.pause == Some(Pause::FirstUnitsFailed)
}
