//! The scavengers that a replay can put on the cluster.

mod baselines;
mod gleaner;
mod view;

pub use self::baselines::{Cluborun, Naive};
pub use self::gleaner::Gleaner;
use crate::Seconds;
use crate::machine::Machine;

pub trait Scavenger {
    /// The poll that sees a change at this instant.
    fn first_poll_from(&self, change: Seconds) -> Seconds;

    /// Looks and acts. Gives its next poll that matters even if the cluster does not change.
    fn poll(&mut self, machine: &mut Machine) -> Option<Seconds>;
}
