//! What the API says about jobs and their results.

use std::collections::BTreeMap;
use std::num::NonZero;

use gleaner_workunits::files::InnerPath;
use gleaner_workunits::lifecycle::{JobState, UnitState};
use gleaner_workunits::output::Streams;
use gleaner_workunits::params::{Object, Params};
use gleaner_workunits::{JobId, Name, Span, StoredFile, UnitIndex, is_default};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::events::JobEvent;
use crate::mpi::MpiLocation;
use crate::search::{CostEstimate, LosingUnit, SatVerdict};

/// A reason for waiting. For a run's folder, a client puts better advice in its place.
pub const NOBODY: &str = "no cluster or worker that may run it is connected";

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Submitted {
    pub id: JobId,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// What can be done to a job with `POST /jobs/ID/ACTION`. Each may be repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Cancel,
    Pause,
    Resume,
    Close,
    Retry,
}

impl Action {
    pub const ALL: [Self; 5] = [Self::Cancel, Self::Pause, Self::Resume, Self::Close, Self::Retry];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cancel => "cancel",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Close => "close",
            Self::Retry => "retry",
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UnitsToRetry {
    pub units: Vec<UnitIndex>,
    /// Also every unit whose result or checkpoint has any of this node's work in it.
    pub node: Option<String>,
    /// The caller's word that none of the job's units runs in place on this silent node any more.
    /// It goes with neither of the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped: Option<String>,
}

/// Units in place whose worker is silent. They may still run, so they get no other attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CutOff {
    pub node: String,
    pub units: i64,
    /// Their placeholder has gone, so they need only wait for their worker's own timeout.
    pub fenced: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UnitsToCancel {
    pub units: Vec<UnitIndex>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUnits {
    pub units: Vec<NewUnit>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUnit {
    #[serde(default)]
    #[schema(value_type = Object)]
    pub params: Object,
    /// Uploaded blobs that this unit alone finds in its folder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<StoredFile>,
}

/// The new units have the indices from `first` on, in the order sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Added {
    pub first: UnitIndex,
    pub count: i64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobStatus {
    pub id: JobId,
    pub name: String,
    pub project: Name,
    /// Who submitted it.
    pub user: Option<Name>,
    /// Unix time.
    pub submitted_at: i64,
    /// From 1, and one more with each update.
    pub version: u32,
    /// The job that this is an update of, and the update of this one.
    pub replaces: Option<JobId>,
    pub replaced_by: Option<JobId>,
    pub state: JobState,
    pub units: UnitCounts,
    /// From 0 to 1: the units that are done or failed, and what the others say of themselves. For
    /// cubes, the share of the space that is done.
    pub progress: f64,
    /// Only for cubes.
    pub verdict: Option<SatVerdict>,
    /// What it rests on, or what it lacks, in words.
    pub verdict_reason: Option<String>,
    /// How many cubes have been replaced by smaller ones. `units` no longer counts them.
    pub cubes_split: i64,
    /// While only a sample may run: its size.
    pub sample: Option<u32>,
    /// Once a sample has run.
    pub estimate: Option<CostEstimate>,
    /// Work that was not saved when its node was given back, or its worker vanished.
    pub lost_core_hours: f64,
    /// The worst few.
    pub losing_units: Vec<LosingUnit>,
    /// Lately. Absent unless it runs and has made progress.
    pub units_per_second: Option<f64>,
    pub seconds_left: Option<f64>,
    /// What counts toward its project's quota.
    pub stored_bytes: u64,
    /// Units can still be added.
    pub open: bool,
    /// It is paused because its first units all failed.
    pub paused_itself: bool,
    pub columns: Columns,
    /// The first few.
    pub failures: Vec<Failure>,
    /// How many done or failed units ended with each code.
    #[schema(value_type = BTreeMap<String, i64>)]
    pub exit_codes: BTreeMap<i32, i64>,
    pub stopped_by: Option<UnitIndex>,
    /// Why units wait, in words.
    pub waiting_reasons: Vec<String>,
    /// What costs it work or nodes without failing a unit, and the fix, in words.
    pub warnings: Vec<String>,
    /// Some of the nodes that get none of its units for now.
    pub set_aside: Vec<SetAsideNode>,
    /// With those of the job's earlier versions, which it waits for.
    pub cut_off: Vec<CutOff>,
    /// Nothing more can run until those are known to have ended.
    pub held_up: bool,
    /// Absent for a job of units.
    pub mpi: Option<MpiLocation>,
    /// Of an MPI job that waits, where it can be foreseen.
    pub starts_in: Option<Span>,
    /// What an MPI job's batch system is asked, and what runs. A list of jobs leaves it out.
    pub script: Option<String>,
    /// The latest, oldest first. A list of jobs leaves them out.
    pub events: Vec<JobEvent>,
}

impl JobStatus {
    /// Whether nothing more will come of it without a word from its user.
    pub fn has_halted(&self) -> bool {
        self.state.is_over() || self.paused_itself || self.has_paused_after_its_sample()
    }

    pub fn has_paused_after_its_sample(&self) -> bool {
        self.state == JobState::Paused && self.sample.is_some() && self.estimate.is_some()
    }
}

/// The names in a job's results so far.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Columns {
    pub params: Vec<String>,
    pub fields: Vec<String>,
    /// The job is an update, so its rows may be from several versions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_versions: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub index: UnitIndex,
    pub reason: String,
    /// Its last lines, and an earlier one that names the error if they do not.
    pub stderr: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SetAsideNode {
    pub cluster: Name,
    pub node: String,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UnitCounts {
    pub total: i64,
    pub waiting: i64,
    pub running: i64,
    pub done: i64,
    pub failed: i64,
    pub cancelled: i64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
pub struct StatusQuery {
    /// How long the server may wait for the job to end before it answers.
    pub wait: Option<Span>,
}

/// Part of a list. Pass `cursor` as `after` to get what follows; an empty page is the end so far.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub cursor: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
pub struct PageQuery {
    /// The `cursor` of the page before.
    pub after: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
pub struct JobFilter {
    pub project: Option<Name>,
    /// Only the jobs that have ended, or only the others.
    pub ended: Option<bool>,
}

impl PageQuery {
    /// An empty cursor means the beginning, so that a client's loop needs no first case.
    pub fn cursor(&self) -> Option<&str> {
        self.after.as_deref().filter(|cursor| !cursor.is_empty())
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
pub struct ResultsQuery {
    pub after: Option<String>,
    #[serde(default)]
    #[param(inline, required = false)]
    pub order: ResultOrder,
    /// How long the server may wait for a row before it gives an empty page.
    pub wait: Option<Span>,
    /// The most rows in the page, up to the default of 1000.
    #[param(value_type = Option<u32>, minimum = 1)]
    pub limit: Option<NonZero<u32>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Order)]
pub enum ResultOrder {
    #[default]
    Commit,
    Index,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UnitResult {
    pub index: UnitIndex,
    #[schema(value_type = BTreeMap<String, String>)]
    pub params: Params,
    pub state: UnitState,
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stdout_truncated: bool,
    /// Which of `outputs` has all that the unit printed. Absent if `stdout` is that, byte for byte.
    pub stdout_file: Option<InnerPath>,
    /// Of `stdout`, if that is one JSON object.
    #[schema(value_type = Object)]
    pub fields: Object,
    /// Program starts.
    pub attempts: i64,
    /// Starts from a checkpoint.
    pub resumes: i64,
    pub clusters: Vec<Name>,
    pub cpu_seconds: f64,
    pub usage: UnitUsage,
    /// The `version` of the job that computed it.
    pub job_version: u32,
    pub outputs: Vec<StoredFile>,
    /// What a failed unit left in its folder. These are no results.
    pub failure_files: Vec<StoredFile>,
    /// The outputs of its results from before a retry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub discarded_files: Vec<StoredFile>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct UnitUsage {
    /// The running time that went into the result, over all its resumes.
    pub wall_seconds: f64,
    /// Absent where it was not measured, as for an MPI job.
    pub peak_memory_bytes: Option<u64>,
    /// Where it ended.
    pub node: Option<String>,
}

/// Where the files of failed units go, so that nobody takes them for results.
pub const FAILED_FOLDER: &str = "failed";

/// Where results go that a folder had, and that no longer belong to its job.
pub const EARLIER_FOLDER: &str = "earlier";

impl UnitResult {
    /// Each with its path among the job's files.
    pub fn files(&self) -> Vec<(String, StoredFile)> {
        let place = |file: &StoredFile| format!("{}/{}", self.index, file.path);
        let outputs = self.outputs.iter().map(|file| (place(file), file.clone()));
        let failed = |file: &StoredFile| (format!("{FAILED_FOLDER}/{}", place(file)), file.clone());
        outputs.chain(self.failure_files.iter().map(failed)).collect()
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
pub struct AttemptsQuery {
    pub after: Option<String>,
    pub unit: Option<UnitIndex>,
    #[serde(default)]
    #[param(inline, required = false)]
    pub select: Selection,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Selection {
    /// By unit, then by attempt.
    #[default]
    All,
    /// In the order they ended.
    Ended,
    Running,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AttemptLog {
    pub index: UnitIndex,
    /// Orders a unit's attempts.
    pub number: u32,
    pub cluster: Name,
    pub node: String,
    pub started: bool,
    pub resumed: bool,
    /// How it ended, in words; absent while it runs.
    pub outcome: Option<String>,
    pub seconds: f64,
    /// The part of its time that went into the unit's result or a checkpoint.
    pub kept_seconds: f64,
    #[serde(flatten)]
    pub streams: Streams,
}
