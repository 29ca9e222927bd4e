//! A job and its counters.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Columns, UnitCounts};
use gleaner_protocol::mpi::MpiLocation;
use gleaner_protocol::search::CostEstimate;
use gleaner_protocol::update::Changeover;
use gleaner_protocol::work::COMPLETE;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::params::Params;
use gleaner_workunits::split::Split;
use gleaner_workunits::split::cubes::{CUBE, Space};
use gleaner_workunits::{Digest, JobId, JobSpec, Name, Span, StoredFile, UnitIndex, is_default};
use serde::{Deserialize, Serialize};

use super::{Cells, UnitRecord};
use crate::rules::losses::JobLosses;
use crate::rules::needs::Use;
use crate::rules::pace::{self, Pace};
use crate::rules::quorum::AgreementStats;
use crate::rules::search::Search;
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
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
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
    /// Holds its units if they cannot be computed, and the files of single units. A rerun shares it.
    #[serde(rename = "sheet")]
    pub unit_list: Option<UnitListId>,
    /// Those that its cubes fix.
    pub variables: Vec<u32>,
    /// That of its cubes. Release 0.1.0 neither measured it nor checked that they cover it.
    #[serde(skip_serializing_if = "is_default")]
    pub space: Option<Space>,
    pub columns: Columns,
    /// The bundles with the results of `inputs_from`.
    pub inputs: Arc<[Digest]>,
    /// The updates that stand for earlier jobs which its spec names.
    #[serde(skip_serializing_if = "is_default")]
    pub stand_ins: Vec<(JobId, JobId)>,
    #[serde(skip_serializing_if = "is_default")]
    pub origin: Option<Origin>,
}

/// Of a job that is an update of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub job: JobId,
    /// The update's own.
    pub version: u32,
    pub changeover: Changeover,
    /// The earliest version whose work it goes on with.
    #[serde(default)]
    pub first: Option<JobId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UnitListId(pub i64);

/// One unit of a unit list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ListedUnit {
    pub values: Cells,
    pub file: Option<StoredFile>,
}

impl ListedUnit {
    pub fn bytes(&self) -> usize {
        self.values.texts().map(|text| text.len() + 32).sum()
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

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The units of its split rule.
    pub total: i64,
    /// The rule is expanded this far: the units before this position have a row.
    pub expanded: i64,
    /// The later positions that have one, since they were drawn for a sample, cancelled or inherited.
    #[serde(skip_serializing_if = "is_default")]
    pub ahead: BTreeSet<i64>,
    pub running: i64,
    pub done: i64,
    pub failed: i64,
    /// Units that were cancelled singly.
    #[serde(skip_serializing_if = "is_default")]
    pub dropped: i64,
    /// Waiting units that have a checkpoint.
    pub resumable: i64,
    /// Waiting units that a volunteer has run already.
    pub unconfirmed: i64,
    /// Failed units among its very first.
    pub early_failures: i64,
    /// The sum of what unfinished units say of their progress.
    pub partial: i64,
    pub exit_codes: BTreeMap<i32, i64>,
    /// How long the latest units took over all their resumes, in milliseconds.
    pub times: VecDeque<u64>,
    /// The size of its checkpoints, output files and logs.
    pub bytes: i64,
    pub started_on: BTreeSet<Name>,
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "concord")]
    pub agreement: AgreementStats,
    #[serde(skip_serializing_if = "is_default")]
    pub troubles: Troubles,
    #[serde(skip_serializing_if = "is_default")]
    pub losses: JobLosses,
    #[serde(skip_serializing_if = "is_default")]
    pub search: Search,
    #[serde(skip_serializing_if = "is_default")]
    pub used: Use,
    /// While only its sample may run: the sample's size.
    #[serde(skip_serializing_if = "is_default")]
    pub sample: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub estimate: Option<CostEstimate>,
    /// Since when it has had no result or checkpoint. Absent while none is to be expected.
    #[serde(skip_serializing_if = "is_default")]
    pub quiet_since: Option<i64>,
    pub tiles: Tiles,
    pub pace: Pace,
    /// That of [`Job::kept_work`].
    #[serde(skip_serializing_if = "is_default")]
    pub kept_pace: Pace,
    pub open: bool,
    /// That of its spec.
    #[serde(skip_serializing_if = "is_default")]
    pub max_running: Option<u32>,
    /// Units of an earlier version may still be at work in its folder.
    #[serde(skip_serializing_if = "is_default")]
    pub awaits_earlier_attempts: bool,
    #[serde(rename = "gate")]
    pub dependency: Option<Dependency>,
    pub pause: Option<Pause>,
    pub cancelled: bool,
    pub stopped_by: Option<UnitIndex>,
    /// The update that has taken its place.
    #[serde(skip_serializing_if = "is_default")]
    pub successor: Option<JobId>,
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
    pub fn params(&self, unit: &UnitRecord, row: Option<ListedUnit>) -> Params {
        if let Some(part) = &unit.tally.part {
            return [(CUBE.to_owned(), part.cube.clone())].into();
        }
        let Some(ListedUnit { values, .. }) = row else {
            return self.spec.split.computed(&self.metadata.variables, unit.index);
        };
        values.named(&self.metadata.columns.params).collect()
    }

    /// Absent if its units are computed.
    pub fn listed_units(&self) -> Option<UnitListId> {
        self.metadata.unit_list.filter(|_| self.spec.split.is_listed())
    }

    pub fn first_version(&self) -> JobId {
        self.metadata.origin.and_then(|origin| origin.first).unwrap_or(self.id)
    }

    pub fn version(&self) -> u32 {
        self.metadata.origin.map_or(1, |origin| origin.version)
    }

    /// The job that it waits for, or has its inputs from, under this number.
    pub fn earlier_job(&self, named: JobId) -> JobId {
        self.metadata.stand_ins.iter().find(|it| it.0 == named).map_or(named, |it| it.1)
    }

    /// A webhook's address often holds a secret, and a person's is private.
    pub fn spec_for_clusters(&self) -> Arc<JobSpec> {
        match self.spec.webhook.is_some() || self.spec.notify.is_some() {
            true => Arc::new(JobSpec { webhook: None, notify: None, ..(*self.spec).clone() }),
            false => self.spec.clone(),
        }
    }

    /// What counts toward its project's quota.
    pub fn stored(&self) -> i64 {
        self.metadata.bytes.saturating_add(self.progress.bytes)
    }

    pub fn next_fresh(&self) -> Option<UnitIndex> {
        let Progress { expanded, total, sample, .. } = self.progress;
        self.spec.split.indices(expanded, total).next().filter(|_| sample.is_none())
    }

    /// Absent if it has no such unit.
    pub fn position(&self, index: UnitIndex) -> Option<i64> {
        self.spec.split.position(index, self.progress.places())
    }

    /// From 0 to 1.
    pub fn fraction(&self) -> f64 {
        let progress = &self.progress;
        match self.metadata.space {
            Some(_) if progress.done < progress.counts().total => {
                progress.search.share.clamp(0.0, 1.0)
            }
            _ if progress.state() == JobState::Done => 1.0,
            _ => progress.work() / progress.total.max(1) as f64,
        }
    }

    /// The time that it has kept, and the time that its running units would keep in a second, both in
    /// units of the mean cost in its sample.
    pub fn kept_work(&self) -> Option<(f64, f64)> {
        let Progress { estimate, losses, total, .. } = &self.progress;
        let core_seconds = estimate.as_ref()?.core_hours * 3600.0 / *total as f64;
        let each = Some(core_seconds / f64::from(self.spec.needs.cores)).filter(|it| *it > 0.0)?;
        Some((losses.kept_seconds() / each, self.progress.running_to_keep() / each))
    }

    /// After a sample this goes by time and not by units, which may differ widely in cost.
    pub fn seconds_left(&self, now: i64) -> Option<f64> {
        let progress = &self.progress;
        let rate = match self.kept_work() {
            Some((kept, expected)) => progress.kept_pace.rate(kept, now).unwrap_or(expected),
            None => pace::of_long_units(&progress.times, progress.running_to_keep())
                .or(progress.pace.rate(progress.work(), now))?,
        };
        let left = ((progress.total - progress.dropped) as f64 - progress.work()).max(0.0) / rate;
        (progress.state() == JobState::Running && left.is_finite()).then_some(left)
    }

    #[cfg(test)]
    pub fn for_a_test(file: &str, total: i64) -> Self {
        let job = gleaner_workunits::job::JobFile::parse(file).unwrap();
        let split = job.split.with_files(|key, _, _| Ok::<_, ()>(Digest::of(key))).unwrap();
        let spec = Arc::new(job.with_files(Vec::new(), Vec::new(), split));
        let progress = Progress::new(&spec, total);
        Self { id: JobId(1), spec, metadata: JobMetadata::default(), progress }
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
        let (open, max_running) = (spec.split == Split::Open, spec.max_running);
        Self { total, dependency, mpi, open, max_running, ..Self::default() }
    }

    /// How many units it has ever had, with those that were split.
    pub fn places(&self) -> i64 {
        self.total + self.search.parts
    }

    pub fn has_row(&self, position: i64) -> bool {
        !(self.expanded..self.total).contains(&position) || self.ahead.contains(&position)
    }

    pub fn add_row(&mut self, position: i64) {
        self.ahead.insert(position);
        while self.ahead.remove(&self.expanded) {
            self.expanded += 1;
        }
    }

    /// Units that have no row.
    pub fn unexpanded(&self) -> i64 {
        self.total - self.expanded - self.ahead.len() as i64
    }

    /// Whether any unit was ever leased.
    pub fn has_leased(&self) -> bool {
        self.running > 0 || self.ended > 0
    }

    /// Whether it has ended with no regard to the units that were left.
    pub fn is_cut_short(&self) -> bool {
        self.cancelled || self.stopped_by.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.open && !self.is_cut_short()
    }

    pub fn has_run_its_sample(&self) -> bool {
        self.sample.is_some() && self.estimate.is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some() || self.has_run_its_sample()
    }

    pub fn counts(&self) -> UnitCounts {
        let (Self { running, done, dropped, .. }, total) =
            (self, self.places() - self.search.split);
        let (running, done) = (*running, *done);
        // A cancelled MPI job's unit has failed only so that its files are a result.
        let failed = if self.cancelled && self.mpi.is_some() { 0 } else { self.failed };
        let rest = total - done - failed - dropped;
        let (waiting, running, cancelled) = match self.is_cut_short() {
            true => (0, 0, dropped + rest),
            false => (rest - running, running, *dropped),
        };
        UnitCounts { total, waiting, running, done, failed, cancelled }
    }

    /// As people see them: an MPI job in a cluster's queue is leased, but still waits.
    pub fn shown(&self) -> (JobState, UnitCounts) {
        let (state, units) = (self.state(), self.counts());
        match self.mpi.as_ref().is_some_and(|place| !place.started) && units.running > 0 {
            true => (JobState::Waiting, UnitCounts { waiting: 1, running: 0, ..units }),
            false => (state, units),
        }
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
            _ if self.is_paused() => JobState::Paused,
            UnitCounts { running: 1.., .. } => JobState::Running,
            _ => JobState::Waiting,
        }
    }

    /// How many more units `max_running` lets start.
    pub fn room(&self) -> i64 {
        self.max_running.map_or(i64::MAX, |most| (i64::from(most) - self.running).max(0))
    }

    /// Waiting units that are not held back by a sample or by `max_running`.
    pub fn on_offer(&self) -> i64 {
        self.room().min(if self.sample.is_some() { self.requeued() } else { self.counts().waiting })
    }

    fn is_ready(&self) -> bool {
        self.on_offer() > 0
            && self.pause.is_none()
            && self.dependency.is_none()
            && !self.awaits_earlier_attempts
    }

    pub fn wants_workers(&self) -> bool {
        self.is_ready() && self.mpi.is_none()
    }

    pub fn wants_a_cluster(&self) -> bool {
        self.is_ready() && self.mpi.is_some()
    }

    /// Waiting units that have a row.
    pub fn requeued(&self) -> i64 {
        self.counts().waiting - self.unexpanded()
    }

    /// In units of its split rule.
    pub fn work(&self) -> f64 {
        (self.done + self.failed) as f64 - self.search.excess
            + self.partial as f64 / f64::from(COMPLETE)
    }

    /// Running units, less the share whose work is usually lost.
    fn running_to_keep(&self) -> f64 {
        self.running as f64 * self.losses.kept_share()
    }

    /// The time in which this share of the latest units finished.
    pub fn time_within(&self, share: f64) -> Option<Span> {
        let mut times = Vec::from(self.times.clone());
        times.sort_unstable();
        times.get((times.len() as f64 * share) as usize).copied().map(Span::from_millis)
    }
}
