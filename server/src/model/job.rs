//! A job and its counters.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use gleaner_protocol::jobs::{Columns, EventKind, UnitCounts};
use gleaner_protocol::mpi::MpiLocation;
use gleaner_protocol::work::COMPLETE;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::params::Params;
use gleaner_workunits::split::Split;
use gleaner_workunits::{Digest, JobId, JobSpec, Name, Span, StoredFile, UnitIndex, is_default};
use serde::{Deserialize, Serialize};

use crate::rules::pace::Pace;
use crate::rules::quorum::AgreementStats;
use crate::rules::tiles::Tiles;
use crate::rules::troubles::Troubles;

#[derive(Debug, Clone)]
pub struct Job {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub metadata: JobMetadata,
    pub progress: Progress,
}

/// What the server has made of a job's spec.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobMetadata {
    pub author: Option<Name>,
    /// Unix time in milliseconds.
    pub submitted_at: i64,
    /// The size of its files, its listed units and its inputs.
    pub bytes: i64,
    /// Where an MPI job was sent within its cluster.
    pub partition: Option<String>,
    /// The clusters that have refused it, and why.
    #[serde(skip_serializing_if = "is_default")]
    pub refusals: BTreeMap<Name, String>,
    /// Holds its units, if they cannot be computed. A rerun shares it.
    #[serde(rename = "sheet")]
    pub unit_list: Option<UnitListId>,
    /// Those that its cubes fix.
    pub variables: Vec<u32>,
    pub columns: Columns,
    /// The bundles with the results of `inputs_from`.
    pub inputs: Arc<[Digest]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UnitListId(pub i64);

/// One unit of a unit list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ListedUnit {
    /// By the job's columns. A unit that was added later may lack some.
    pub values: Vec<Option<String>>,
    pub file: Option<StoredFile>,
}

impl ListedUnit {
    pub fn bytes(&self) -> usize {
        self.values.iter().flatten().map(String::len).sum::<usize>() + 32 * self.values.len()
    }

    /// With its file.
    pub fn stored(&self) -> i64 {
        self.bytes() as i64 + self.file.as_ref().map_or(0, |file| file.size.cast_signed())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pause {
    Asked,
    FirstUnitsFailed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dependency {
    /// Earlier jobs are not done, or their results are not yet packed.
    #[serde(rename = "shut")]
    Waiting,
    /// Why their results cannot be packed.
    #[serde(rename = "jammed")]
    Failed(String),
    /// The same, for a fault of the server that may pass.
    #[serde(rename = "stuck")]
    Retrying(String),
}

impl Dependency {
    pub fn may_yet_be_met(&self) -> bool {
        !matches!(self, Self::Failed(_))
    }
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
    /// Waiting units that have a checkpoint.
    pub resumable: i64,
    /// Waiting units that a volunteer has run already.
    pub unconfirmed: i64,
    /// Failed units among its very first.
    pub early_failures: i64,
    /// The sum of what unfinished units say of their progress.
    pub partial: i64,
    pub exit_codes: BTreeMap<i32, i64>,
    /// How long the latest units took, in milliseconds.
    pub times: VecDeque<u64>,
    /// The size of its checkpoints, output files and logs.
    pub bytes: i64,
    pub started_on: BTreeSet<Name>,
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "concord")]
    pub agreement: AgreementStats,
    #[serde(skip_serializing_if = "is_default")]
    pub troubles: Troubles,
    pub tiles: Tiles,
    pub pace: Pace,
    pub open: bool,
    #[serde(rename = "gate")]
    pub dependency: Option<Dependency>,
    pub pause: Option<Pause>,
    pub cancelled: bool,
    pub stopped_by: Option<UnitIndex>,
    /// Absent for a job of units.
    pub mpi: Option<MpiLocation>,
    /// Why its cluster gets no further with it.
    #[serde(skip_serializing_if = "is_default")]
    pub mpi_trouble: Option<String>,
    pub is_hung: bool,
    /// It has paused itself, and does not again before a retry.
    pub was_doubted: bool,
    /// What its log last said of its start and of its end.
    pub has_begun: bool,
    pub halt: Option<EventKind>,
    /// The last places given out among the results, and among the ended attempts.
    pub settled: i64,
    pub ended: i64,
}

impl Job {
    pub fn params(&self, index: UnitIndex, row: Option<ListedUnit>) -> Params {
        let Some(ListedUnit { values, .. }) = row else {
            return self.spec.split.computed(&self.metadata.variables, index);
        };
        let named = self.metadata.columns.params.iter().zip(values);
        named.filter_map(|(name, value)| Some((name.clone(), value?))).collect()
    }

    /// A webhook's address often holds a secret.
    pub fn spec_for_clusters(&self) -> Arc<JobSpec> {
        match self.spec.webhook {
            Some(_) => Arc::new(JobSpec { webhook: None, ..(*self.spec).clone() }),
            None => self.spec.clone(),
        }
    }

    /// What counts toward its project's quota.
    pub fn stored(&self) -> i64 {
        self.metadata.bytes.saturating_add(self.progress.bytes)
    }

    pub fn next_fresh(&self) -> Option<UnitIndex> {
        self.spec.split.indices(self.progress.expanded, self.progress.total).next()
    }

    /// The time in one piece that its units have turned out to need, where none is declared.
    pub fn measured_time(&self) -> Span {
        let is_needed =
            self.spec.checkpointing().is_none() && self.spec.needs.expected_time.is_none();
        self.progress.time_within(0.9).filter(|_| is_needed).unwrap_or_default()
    }
}

impl Progress {
    pub fn new(spec: &JobSpec, total: i64) -> Self {
        let dependency = (!spec.earlier_jobs().is_empty()).then_some(Dependency::Waiting);
        let mpi = spec.mpi.as_ref().map(|_| MpiLocation::default());
        Self { total, dependency, mpi, open: spec.split == Split::Open, ..Self::default() }
    }

    pub fn counts(&self) -> UnitCounts {
        let Self { total, running, done, .. } = *self;
        // A cancelled MPI job's unit has failed only so that its files are a result.
        let failed = if self.cancelled && self.mpi.is_some() { 0 } else { self.failed };
        let rest = total - done - failed;
        let (waiting, running, cancelled) = match self.cancelled || self.stopped_by.is_some() {
            true => (0, 0, rest),
            false => (rest - running, running, 0),
        };
        UnitCounts { total, waiting, running, done, failed, cancelled }
    }

    pub fn state(&self) -> JobState {
        match self.counts() {
            _ if self.cancelled => JobState::Cancelled,
            _ if self.stopped_by.is_some() => JobState::Done,
            UnitCounts { waiting: 0, running: 0, failed, .. } if !self.open => {
                if failed > 0 {
                    JobState::Failed
                } else {
                    JobState::Done
                }
            }
            _ if self.pause.is_some() => JobState::Paused,
            UnitCounts { running: 1.., .. } => JobState::Running,
            _ => JobState::Waiting,
        }
    }

    fn is_ready(&self) -> bool {
        self.counts().waiting > 0 && self.pause.is_none() && self.dependency.is_none()
    }

    pub fn wants_workers(&self) -> bool {
        self.is_ready() && self.mpi.is_none()
    }

    pub fn wants_a_cluster(&self) -> bool {
        self.is_ready() && self.mpi.is_some()
    }

    /// Waiting units that have been leased before.
    pub fn requeued(&self) -> i64 {
        self.counts().waiting - (self.total - self.expanded)
    }

    pub fn fraction(&self) -> f64 {
        if self.state() == JobState::Done {
            return 1.0;
        }
        self.work() / self.total.max(1) as f64
    }

    /// In units.
    pub fn work(&self) -> f64 {
        (self.done + self.failed) as f64 + self.partial as f64 / f64::from(COMPLETE)
    }

    /// The time in which this share of the latest units finished.
    pub fn time_within(&self, share: f64) -> Option<Span> {
        let mut times = Vec::from(self.times.clone());
        times.sort_unstable();
        times.get((times.len() as f64 * share) as usize).copied().map(Span::from_millis)
    }
}
