//! What a worker and its keepers say to each other, as lines of JSON.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use gleaner_workunits::job::{SignalTarget, StopSignal};
use gleaner_workunits::output::Streams;
use gleaner_workunits::{Size, Span};
use serde::{Deserialize, Serialize};

use crate::confinement::Confinement;

#[derive(Debug, Serialize, Deserialize)]
pub enum KeeperCommand {
    Serve {
        /// The folder to remove when the worker has gone.
        root: OsString,
        /// The soft limit on open files that programs get.
        open_files: u64,
    },
    /// One after another. Those that have not begun are withdrawn at any other command, or if they
    /// would wait long.
    Launch(Vec<Launch>),
    /// Asks the program to save and exit.
    Ask {
        signal: StopSignal,
        target: SignalTarget,
    },
    Kill,
    /// Replaces the launch's `deadline`.
    Postpone(Duration),
    Freeze,
    Thaw,
    Peek,
}

/// How many of a keeper's launches have ended. Each command says so, since it may cross the notice
/// that its program has gone, and must not reach the next.
pub type Turn = u64;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// The keeper's own variables that the program does not get.
    pub withheld: Vec<String>,
    pub folder: String,
    pub ignore_term: bool,
    pub confinement: Option<Confinement>,
    pub stdout: Option<Recording>,
    /// The node's uptime at which it is killed.
    pub deadline: Option<Duration>,
}

/// A file to which all of a stream is appended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Recording {
    pub path: String,
    /// Otherwise only if its capture is not exact.
    pub always: bool,
}

/// `NotStarted` or `Gone` ends a launch, and what follows is about the next.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The first word of an isolated keeper, with its id as the worker sees it.
    Isolated(i32),
    NotStarted {
        errno: Option<i32>,
        message: String,
    },
    /// The main process has exited, and others remain.
    MainExited,
    Gone(Termination),
    /// The launches after the present one will not be made.
    Withdrawn,
    /// After `Freeze`: every process has stopped. After `Thaw`: none had run meanwhile.
    Still(bool),
    Latest(Streams),
}

impl Notice {
    pub fn ends_a_launch(&self) -> bool {
        matches!(self, Self::NotStarted { .. } | Self::Gone(_))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Termination {
    pub exit: Exit,
    /// The keeper had to kill some of the tree.
    pub killed: bool,
    /// Some of the tree was still there when it was asked to stop.
    pub was_asked: bool,
    /// From the launch until the tree was gone. The worker may hear of that much later.
    pub time: Span,
    pub cpu: Span,
    /// Of its largest process.
    pub peak_memory: Size,
    /// Why its standard output could not be recorded, for which it was killed.
    pub unrecorded: Option<String>,
    pub streams: Streams,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

pub fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
