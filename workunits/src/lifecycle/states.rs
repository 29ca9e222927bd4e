//! The states of jobs and of units.

use crate::states;

states!(JobState {
    #[default]
    Waiting = "waiting",
    Running = "running",
    Paused = "paused",
    Done = "done",
    Failed = "failed",
    Cancelled = "cancelled",
});

impl JobState {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }
}

states!(UnitState {
    #[default]
    Waiting = "waiting",
    Running = "running",
    Done = "done",
    Failed = "failed",
    Cancelled = "cancelled",
    /// Smaller cubes have taken its place.
    Split = "split",
});

states!(
    /// Starts the reason of a program that has failed, before its number or signal.
    ExitKind {
        #[default]
        Code = "exit code",
        Signal = "killed by",
    }
);

impl UnitState {
    pub fn is_settled(self) -> bool {
        matches!(self, Self::Done | Self::Failed)
    }

    /// Whether no result or checkpoint can change it any more. A failed unit takes a late one.
    pub fn is_closed(self) -> bool {
        matches!(self, Self::Done | Self::Cancelled | Self::Split)
    }
}
