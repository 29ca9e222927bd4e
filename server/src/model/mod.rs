//! What the server keeps, as the services and the store pass it to each other.

mod cells;
mod job;

use std::time::{SystemTime, UNIX_EPOCH};

use gleaner_protocol::accounts::Role;
use gleaner_protocol::cluster::{Profile, Restraint};
use gleaner_protocol::outlook::ClusterState;
use gleaner_protocol::work::{End, Offer, Sender};
use gleaner_workunits::answer::Witness;
use gleaner_workunits::lifecycle::{Ending, Run, SaveOrder, Unit};
use gleaner_workunits::platform::Platform;
use gleaner_workunits::{
    AttemptId, JobId, Name, Resources, Size, Span, UnitIndex, VolunteerId, WorkerId, is_default,
};
use serde::{Deserialize, Serialize};

pub use self::cells::Cells;
pub use self::job::{
    Dependency, Job, JobMetadata, ListedUnit, Origin, Pause, Progress, UnitListId,
};
use crate::rules::blame::Streak;
use crate::rules::losses::{Loss, UnitLosses};
use crate::rules::search::Part;

pub fn millis(span: Span) -> i64 {
    span.millis().cast_signed()
}

/// Negative times count as none.
pub fn span(millis: i64) -> Span {
    Span::from_millis(millis.max(0).cast_unsigned())
}

pub fn hours(millis: i64) -> f64 {
    millis as f64 / 3_600_000.0
}

/// Unix time in milliseconds.
pub fn now() -> i64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().into())
}

/// A user, a cluster or a volunteer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub id: i64,
    pub name: Name,
    pub role: Role,
    /// Those that a user is a member of, or that a volunteer may work for.
    pub projects: Vec<Name>,
    /// A user has called with a token that can only run units.
    pub only_works: bool,
}

impl Account {
    /// The cluster that this account's workers count as.
    pub fn cluster(&self) -> Name {
        match self.role {
            Role::Cluster => self.name.clone(),
            Role::Volunteer => Name::volunteers(),
            _ => Name::no_cluster(),
        }
    }

    pub fn volunteer(&self) -> Option<VolunteerId> {
        (self.role == Role::Volunteer).then_some(VolunteerId(self.id))
    }

    /// A volunteer's worker goes by the volunteer's name, and cannot pass for a placeholder's.
    pub fn vet(&self, sender: &mut Sender) {
        if self.role == Role::Volunteer {
            (sender.node, sender.placeholder) = (self.name.to_string(), None);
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlobPurpose {
    /// What every unit gets.
    Files,
    /// What the splitter read.
    Source,
    /// What a unit holds on to while it is not done.
    Checkpoint,
    Result,
}

#[derive(Debug, Clone, PartialEq)]
pub struct UnitRecord {
    pub job: JobId,
    pub index: UnitIndex,
    pub lifecycle: Unit,
    pub tally: Tally,
    /// Its place among the job's results.
    pub settled: Option<i64>,
}

impl UnitRecord {
    pub fn new(job: JobId, index: UnitIndex) -> Self {
        Self { job, index, lifecycle: Unit::default(), tally: Tally::default(), settled: None }
    }
}

/// Sums over a unit's attempts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    #[serde(skip_serializing_if = "is_default")]
    pub starts: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub resumes: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub cpu: Span,
    /// What counts toward `time_limit`.
    #[serde(skip_serializing_if = "is_default")]
    pub spent: Span,
    /// The time that went into its checkpoint or result, and the most memory in that time.
    #[serde(skip_serializing_if = "is_default")]
    pub kept: Span,
    #[serde(skip_serializing_if = "is_default")]
    pub peak_memory: Option<Size>,
    /// The version of the job that made its result, if that was an earlier one.
    #[serde(skip_serializing_if = "is_default")]
    pub version: Option<u32>,
    /// What its program says, in thousandths.
    #[serde(skip_serializing_if = "is_default")]
    pub progress: u16,
    #[serde(skip_serializing_if = "is_default")]
    pub clusters: Vec<Name>,
    /// Of the attempt that decided the unit.
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    /// The latest few places, oldest first.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_at: Vec<FailedAt>,
    #[serde(skip_serializing_if = "is_default")]
    pub losses: UnitLosses,
    /// Only of a unit in a sample: its running time, less what was lost or done twice.
    #[serde(skip_serializing_if = "is_default")]
    pub cost: Option<Span>,
    /// Of a cube that has been leased: how many variables it fixes.
    #[serde(skip_serializing_if = "is_default")]
    pub fixed: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub part: Option<Part>,
    /// Of the attempt that decided the unit.
    #[serde(skip_serializing_if = "is_default")]
    pub witness: Option<Witness>,
    /// Its latest attempt runs in place, and is not known to have ended.
    #[serde(skip_serializing_if = "is_default")]
    pub is_held: bool,
}

/// Where a unit has failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedAt {
    pub cluster: Name,
    pub place: String,
    pub node: String,
    /// Until this tick it is left to other places.
    pub until: i64,
}

impl FailedAt {
    pub fn is(&self, cluster: &Name, place: &str) -> bool {
        self.cluster == *cluster && self.place == place
    }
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
    /// While it is open, its project's share counts it from this tick.
    pub charged_from: i64,
    /// Its place among the job's ended attempts.
    pub ended: Option<i64>,
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub end: End,
    /// The server ended the attempt without its worker's word, which may still come.
    pub presumed: bool,
    /// What was counted for it, so that a presumed end can be taken back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub loss: Loss,
}

impl std::fmt::Display for Attempt {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { job, index, number, node, cluster, .. } = self;
        write!(f, "job {job}, unit {index}, attempt {number} on {node} ({cluster})")
    }
}

impl Attempt {
    pub fn new(unit: &UnitRecord, run: Run, caller: &Account, sender: &Sender, tick: i64) -> Self {
        Self {
            id: AttemptId::random_at(now()),
            job: unit.job,
            index: unit.index,
            number: run.number,
            worker: sender.worker,
            account: caller.id,
            cluster: caller.cluster(),
            node: sender.node.clone(),
            lease_sequence: 0,
            resumed_from: run.resumed_from,
            started: false,
            kept: Span::ZERO,
            safe_tick: tick,
            charged_from: tick,
            ended: None,
            outcome: None,
        }
    }

    pub fn volunteer(&self) -> Option<VolunteerId> {
        (self.cluster == Name::volunteers()).then_some(VolunteerId(self.account))
    }

    pub fn run(&self, time: Span) -> Run {
        let Self { number, resumed_from, .. } = *self;
        Run { number, resumed_from, time, volunteer: self.volunteer() }
    }

    /// Zero while it is open.
    pub fn time(&self) -> Span {
        self.outcome.as_ref().map_or(Span::ZERO, |outcome| outcome.end.time)
    }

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
    /// Its placeholder has gone, but units in place may go on until it expires. It gets no more work.
    Fenced,
    /// Gone for good: it gets no more work.
    Left,
}

impl WorkerState {
    pub fn is_dismissed(self) -> bool {
        matches!(self, Self::Fenced | Self::Left)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Worker {
    pub id: WorkerId,
    pub account: i64,
    pub node: String,
    /// Unix time in milliseconds.
    pub seen_at: i64,
    pub placeholder: Option<Name>,
    pub state: WorkerState,
    pub machine: Machine,
    pub lease_sequence: u32,
    pub worked: bool,
    /// When it last asked, no unit waited for its cluster.
    pub is_unneeded: bool,
    /// When it last asked, it had free cores and got nothing.
    pub has_room: bool,
    pub streak: Streak,
    pub expiry_tick: i64,
}

/// Who used core time, and where.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Payer {
    pub project: Name,
    pub author: Name,
    pub cluster: Name,
}

/// In milliseconds of one core.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CoreTime {
    pub used: i64,
    pub kept: i64,
    pub mpi: i64,
}

/// What a worker has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub capacity: Resources,
    pub platform: Platform,
    /// Whose units it runs; absent means all.
    pub projects: Option<Vec<Name>>,
    /// How long its units in place can outlast its last word. Absent if nothing would end them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fence: Option<Span>,
}

impl Machine {
    pub fn of(Offer { capacity, platform, projects, fence, .. }: &Offer) -> Self {
        Self {
            capacity: *capacity,
            platform: platform.clone(),
            projects: projects.clone(),
            fence: *fence,
        }
    }

    pub fn accepts(&self, project: &Name) -> bool {
        self.projects.as_ref().is_none_or(|projects| projects.contains(project))
    }
}

/// A place where a job's program cannot start, or where all programs fail.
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
    pub restraint: Restraint,
    /// The core time that went into results and checkpoints.
    pub kept: i64,
    pub retired: bool,
}

impl Cluster {
    pub fn is_silent(&self) -> bool {
        self.silence.is_none_or(|silence| silence > Span::from_secs(180))
    }

    pub fn state(&self) -> ClusterState {
        match self.silence {
            _ if self.retired => ClusterState::Retired,
            None => ClusterState::New,
            _ if self.is_silent() => ClusterState::Silent,
            _ if self.restraint.paused => ClusterState::Paused,
            _ if self.profile.is_backing_off => ClusterState::BackingOff,
            _ if self.profile.nodes.placeholder > 0 => ClusterState::Harvesting,
            _ => ClusterState::Watching,
        }
    }
}
