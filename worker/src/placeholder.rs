//! A worker inside a placeholder: what its scavenger tells it, and the files that the two share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gleaner_protocol::work::TimeOffer;
use gleaner_transport::spool::Spool;
use gleaner_workunits::{InstallationId, Name, Span};
use tokio::time::Instant;

/// Carries `[provides]` to the worker, out of sight of `ps`.
pub const PROVIDES_VARIABLE: &str = "GLEANER_PROVIDES";
/// The same for `submit.prologue`.
pub const PROLOGUE_VARIABLE: &str = "GLEANER_PROLOGUE";
/// The log's filter, which a scavenger passes on to its crontab line and its workers.
pub const LOG_VARIABLE: &str = "GLEANER_LOG";

/// The scavenger's state folder, as far as workers use it.
#[derive(Debug, Clone, Copy)]
pub struct SharedFolder<'a>(pub &'a Path);

impl SharedFolder<'_> {
    pub fn spool(self) -> Spool {
        Spool::new(self.0.join("spool"))
    }

    pub fn boinc(self) -> PathBuf {
        self.0.join("boinc")
    }

    pub fn heartbeat(self) -> PathBuf {
        self.0.join("heartbeat")
    }
}

/// How the scavenger starts a worker. These are internal.
#[derive(Debug, clap::Args)]
pub struct Options {
    #[arg(long, hide = true, requires_all = ["state_dir", "work_for", "longest", "usual"])]
    pub placeholder: Option<Name>,
    #[arg(long, hide = true)]
    pub node: Option<String>,
    /// The installation of the server that the spool leads to.
    #[arg(long, hide = true, requires = "placeholder")]
    pub spool_to: Option<InstallationId>,
    #[arg(long, hide = true)]
    stop_file: Option<PathBuf>,
    #[arg(long, hide = true, requires_all = ["placeholder", "node", "cores"])]
    pub copies: Option<Copies>,
    #[arg(long, hide = true)]
    pub state_dir: Option<PathBuf>,
    #[arg(long, hide = true)]
    work_for: Option<Span>,
    #[arg(long, hide = true)]
    longest: Option<Span>,
    #[arg(long, hide = true)]
    usual: Option<Span>,
    #[arg(long, hide = true)]
    has_neighbours: bool,
    #[arg(long, hide = true, default_value = "3min")]
    heartbeat_timeout: Span,
    /// The folders of BOINC clients, one of which is run in place of units.
    #[arg(long, hide = true, value_delimiter = ',', requires = "placeholder")]
    pub boinc: Vec<u32>,
    /// A file that confined programs must not read.
    #[arg(long, hide = true)]
    pub secret: Vec<PathBuf>,
    /// How much of `work_for` the prologue took.
    #[arg(long, hide = true, default_value = "0s")]
    late: Span,
}

/// How many copies of the worker an MPI launcher starts on the node.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Copies {
    Any,
    PerCore,
}

#[derive(Debug, Clone)]
pub struct Placeholder {
    pub tag: Name,
    /// When the worker must begin to leave.
    pub deadline: Instant,
    /// The working time of the cluster's longest placeholder.
    pub longest: Span,
    /// That of a usual one.
    pub usual: Span,
    /// Other people's jobs run on the same node.
    pub has_neighbours: bool,
    pub spool: Spool,
    /// The file with the scavenger's counter.
    pub heartbeat: PathBuf,
    pub heartbeat_timeout: Duration,
    /// Where a cancel gives no time to save, the scavenger first writes `stop` here.
    pub stop_file: Option<PathBuf>,
}

impl Placeholder {
    pub fn time_offer(&self) -> TimeOffer {
        let left = self.deadline.saturating_duration_since(Instant::now());
        TimeOffer { left: left.into(), longest: self.longest, usual: self.usual }
    }
}

impl Options {
    pub fn placeholder(&self) -> Option<Placeholder> {
        let folder = SharedFolder(self.state_dir.as_ref()?);
        Some(Placeholder {
            tag: self.placeholder.clone()?,
            deadline: Instant::now()
                + self.work_for?.duration().saturating_sub(self.late.duration()),
            longest: self.longest?,
            usual: self.usual?,
            has_neighbours: self.has_neighbours,
            spool: folder.spool(),
            heartbeat: folder.heartbeat(),
            heartbeat_timeout: self.heartbeat_timeout.duration(),
            stop_file: self.stop_file.clone(),
        })
    }
}
