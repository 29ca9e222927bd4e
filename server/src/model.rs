//! What the server keeps, as the services and the store pass it to each other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use gleaner_link::Role;
use gleaner_link::cluster::Profile;
use gleaner_link::jobs::UnitCounts;
use gleaner_link::work::End;
use gleaner_workunits::ids::{AttemptId, JobId, Name, UnitIndex, WorkerId};
use gleaner_workunits::job::JobSpec;
use gleaner_workunits::lifecycle::{Ending, JobState, SaveOrder, Unit, UnitState};
use gleaner_workunits::platform::Platform;
use gleaner_workunits::quantity::Span;
use gleaner_workunits::resources::Resources;
use serde::{Deserialize, Serialize};

pub fn millis(span: Span) -> i64 {
    span.millis().cast_signed()
}

/// Negative times count as none.
pub fn span(millis: i64) -> Span {
    Span::from_millis(millis.max(0).cast_unsigned())
}

/// Unix time in milliseconds.
pub fn now() -> i64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().into())
}

/// A user or a cluster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub id: i64,
    pub name: Name,
    pub role: Role,
}

impl Account {
    /// The cluster that this account's workers count as.
    pub fn cluster(&self) -> Name {
        match self.role {
            Role::Cluster => self.name.clone(),
            Role::Admin => Name::no_cluster(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenPurpose {
    Api,
    LoginLink,
    Session,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlobPurpose {
    Files,
    Checkpoint,
    Result,
}

#[derive(Debug, Clone)]
pub struct Job {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub progress: Progress,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub total: i64,
    /// Units that have a row: the split rule is expanded this far.
    pub expanded: i64,
    pub running: i64,
    pub done: i64,
    pub failed: i64,
    pub cancelled: bool,
    pub exit_codes: BTreeMap<i32, i64>,
    /// The last places given out among the results, and among the ended attempts.
    pub settled: i64,
    pub ended: i64,
}

impl Progress {
    pub fn counts(&self) -> UnitCounts {
        let Self { total, running, done, failed, .. } = *self;
        let open = total - done - failed;
        let (waiting, running, cancelled) =
            if self.cancelled { (0, 0, open) } else { (open - running, running, 0) };
        UnitCounts { total, waiting, running, done, failed, cancelled }
    }

    pub fn state(&self) -> JobState {
        match self.counts() {
            _ if self.cancelled => JobState::Cancelled,
            UnitCounts { running: 1.., .. } => JobState::Running,
            UnitCounts { waiting: 1.., .. } => JobState::Waiting,
            UnitCounts { failed: 1.., .. } => JobState::Failed,
            _ => JobState::Done,
        }
    }

    pub fn unexpanded(&self) -> i64 {
        self.total - self.expanded
    }

    /// Waiting units that have been leased before.
    pub fn requeued(&self) -> i64 {
        self.counts().waiting - self.unexpanded()
    }

    /// Adds `change` units in this state to the counters.
    pub fn count(&mut self, state: UnitState, exit_code: Option<i32>, change: i64) {
        match state {
            UnitState::Waiting => {}
            UnitState::Running => self.running += change,
            UnitState::Done => self.done += change,
            UnitState::Failed => self.failed += change,
        }
        if let Some(code) = exit_code {
            *self.exit_codes.entry(code).or_default() += change;
            self.exit_codes.retain(|_, count| *count > 0);
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct UnitRecord {
    pub job: JobId,
    pub index: UnitIndex,
    pub life: Unit,
    pub tally: Tally,
    /// Its place among the job's results.
    pub settled: Option<i64>,
}

impl UnitRecord {
    pub fn new(job: JobId, index: UnitIndex) -> Self {
        Self { job, index, life: Unit::default(), tally: Tally::default(), settled: None }
    }
}

/// Sums over a unit's attempts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub starts: i64,
    pub resumes: i64,
    pub cpu: Span,
    pub clusters: Vec<Name>,
    /// Of the attempt that decided the unit.
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    pub id: AttemptId,
    pub job: JobId,
    pub index: UnitIndex,
    pub number: u32,
    pub worker: WorkerId,
    pub account: i64,
    pub cluster: Name,
    pub node: String,
    /// The worker's request that it was granted to.
    pub lease_sequence: u32,
    pub resumed_from: Option<SaveOrder>,
    pub started: bool,
    /// The part of its running time that went into the result or a checkpoint.
    pub kept: Span,
    /// When it was leased or last saved.
    pub safe_tick: i64,
    /// Its place among the job's ended attempts.
    pub ended: Option<i64>,
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub end: End,
    /// The server ended the attempt without its worker's word, which may still come.
    pub presumed: bool,
}

impl Attempt {
    pub fn ending(&self) -> Option<&Ending> {
        self.outcome.as_ref().map(|outcome| &outcome.end.ending)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    Active,
    /// Silent for too long. It may come back.
    Lost,
    /// Gone for good: it gets no more work.
    Left,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Worker {
    pub id: WorkerId,
    pub account: i64,
    pub placeholder: Option<Name>,
    pub state: WorkerState,
    pub machine: Machine,
    pub lease_sequence: u32,
    pub worked: bool,
    pub expiry_tick: i64,
}

/// What a worker has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub capacity: Resources,
    pub platform: Platform,
}

/// A place where a job's program cannot start.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetAside {
    pub cluster: Name,
    pub place: String,
    pub node: String,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cluster {
    /// Of its account.
    pub id: i64,
    pub name: Name,
    pub projects: Vec<Name>,
    pub profile: Profile,
    /// Absent if its scavenger has never called.
    pub silence: Option<Span>,
}

impl Cluster {
    pub fn is_silent(&self) -> bool {
        self.silence.is_none_or(|silence| silence > Span::from_secs(180))
    }
}
