//! Very short units share a slot as a series. Their keeper runs one after another with no word from
//! the worker, whose turnaround would cost a third as much as such a unit.
//!
//! The first attempt sends the launches of all. Each then has the keeper in its turn, and watches its
//! program as if it were alone.

use std::io;

use tokio::sync::{mpsc, oneshot};

use super::{Keeper, Keepers, Launch};

/// Dropping it says that the attempt's launch is withdrawn.
pub(super) type Follower = oneshot::Sender<io::Result<Keeper>>;

/// One attempt's place. An attempt that cannot be prepared just drops it.
pub(crate) enum Seat {
    First(mpsc::Receiver<(Launch, Follower)>),
    Later(mpsc::Sender<(Launch, Follower)>),
}

pub(crate) enum Handed {
    /// With the launches that are yet to be sent.
    Keeper(Keeper, Vec<Launch>),
    /// No keeper could be started.
    Nothing(io::Error),
    Withdrawn,
}

impl Seat {
    pub fn of_a_series(length: usize) -> impl Iterator<Item = Self> {
        let (later, first) = mpsc::channel(length.max(1));
        [Self::First(first)].into_iter().chain((1..length).map(move |_| Self::Later(later.clone())))
    }

    /// It fails if the keeper was lost, and the program may have run.
    pub async fn await_turn(self, launch: Launch, keepers: &Keepers) -> io::Result<Handed> {
        match self {
            Self::First(mut others) => {
                let mut keeper = match keepers.take().await {
                    Ok(keeper) => keeper,
                    Err(error) => return Ok(Handed::Nothing(error)),
                };
                let mut launches = vec![launch];
                while let Some((launch, follower)) = others.recv().await {
                    launches.push(launch);
                    keeper.followers.push_back(follower);
                }
                Ok(Handed::Keeper(keeper, launches))
            }
            Self::Later(first) => {
                let (follower, turn) = oneshot::channel();
                let _ = first.send((launch, follower)).await;
                drop(first);
                let Ok(keeper) = turn.await else { return Ok(Handed::Withdrawn) };
                Ok(Handed::Keeper(keeper?, Vec::new()))
            }
        }
    }
}
