//! Messages between a worker and the server. Each can be sent twice without harm.

use std::sync::Arc;

use gleaner_workunits::answer::Witness;
use gleaner_workunits::checkpoint::Contents;
use gleaner_workunits::files::{InnerPath, Manifest, SmallFile};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::{Output, Streams};
use gleaner_workunits::params::Params;
use gleaner_workunits::platform::Platform;
use gleaner_workunits::{
    AttemptId, Digest, InstallationId, JobId, JobSpec, Name, Resources, Size, Span, StoredFile,
    UnitIndex, WorkerId, is_default,
};
use serde::{Deserialize, Serialize};

use crate::peek::{PeekAnswer, PeekQuestion};
use crate::trouble::Trouble;

/// The most units that one request is given.
pub const MAX_LEASES: u32 = 1024;
/// The progress of a unit that is done.
pub const COMPLETE: u16 = 1000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sender {
    pub installation: InstallationId,
    pub worker: WorkerId,
    pub node: String,
    /// The tag of the placeholder that the worker runs in.
    pub placeholder: Option<Name>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LeaseRequest {
    pub sender: Sender,
    /// Grows with each new request. A repeated request gets the leases of the first.
    pub sequence: u32,
    /// Every lease the worker knows of. The server takes back those that it never heard of.
    pub holding: Vec<AttemptId>,
    pub offer: Offer,
    /// How long the server may wait for work to appear.
    pub wait: Span,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub capacity: Resources,
    pub free: Resources,
    pub loads: Vec<Load>,
    /// The projects that the worker accepts; absent means all.
    pub projects: Option<Vec<Name>>,
    pub platform: Platform,
    /// Absent for a worker with no time limit.
    pub time: Option<TimeOffer>,
    /// A placeholder's units in place are dead this long after its last report that got a receipt.
    pub fence: Option<Span>,
}

/// How much of one job a worker has in hand.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub job: JobId,
    /// Running or queued.
    pub units: u32,
    /// How many more it would queue, because they are so short that slots would wait for them.
    pub ahead: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeOffer {
    pub left: Span,
    /// The working time of the longest placeholder on this cluster.
    pub longest: Span,
    /// That of a usual one. A longer one was made for units that need it.
    #[serde(default)]
    pub usual: Span,
}

impl TimeOffer {
    /// Whether no placeholder on this cluster would give much more than `time`.
    pub fn is_about_longest(self, time: Span) -> bool {
        time.duration() * 4 >= self.longest.duration() * 3
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LeaseReply {
    pub batches: Vec<Batch>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Batch {
    pub job: JobId,
    /// The earliest version whose work the job goes on with, from which an array has its id.
    pub first_version: JobId,
    pub spec: Arc<JobSpec>,
    /// The bundles with the results of `inputs_from`.
    pub inputs: Arc<[Digest]>,
    /// The job is that of the worker's own user, who may see its secrets.
    pub is_own: bool,
    pub leases: Vec<Lease>,
}

impl Batch {
    /// All that one of its units needs.
    pub fn blobs_of<'a>(&'a self, lease: &'a Lease) -> impl Iterator<Item = Digest> {
        let common = self.spec.common_files().filter(|_| !self.spec.in_place).chain(&*self.inputs);
        let saved = lease.checkpoint.iter().flat_map(Contents::blobs).map(|(blob, _)| blob);
        common.chain(lease.files.iter().map(|file| &file.sha256)).copied().chain(saved)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub attempt: AttemptId,
    pub index: UnitIndex,
    #[serde(default, skip_serializing_if = "Params::is_empty")]
    pub params: Params,
    /// The unit's own: that of `each_file`, and those that `files` names with a parameter.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Manifest,
    /// How many of its attempts have been started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub starts: u32,
    pub checkpoint: Option<Contents>,
    /// What is left of the job's `time_limit`.
    pub time_left: Option<Span>,
    /// What is left of its cube's `resplit_after`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub split_after: Option<Span>,
}

impl Lease {
    /// Roughly its size in a message.
    pub fn weight(&self) -> usize {
        let params = self.params.iter().map(|(name, value)| name.len() + value.len());
        let files = self.files.iter().map(|file| file.path.as_str().len() + 128);
        params.chain(files).chain(self.checkpoint.iter().map(Contents::weight)).sum()
    }
}

/// News from a worker. Even an empty report extends all its leases.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub sender: Sender,
    pub events: Vec<Event>,
    /// The leases it still works on.
    pub holding: Vec<AttemptId>,
    /// The worker is leaving: whatever it has not ended goes back, through no fault of the unit.
    pub farewell: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub peeks: Vec<PeekAnswer>,
}

/// All that is new about one attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub attempt: AttemptId,
    /// The program has been started.
    pub started: bool,
    pub streams: Option<Streams>,
    /// What the program says of itself, in thousandths.
    pub progress: Option<u16>,
    pub save: Option<Save>,
    pub end: Option<End>,
    /// The contents of some of a result's files, which are then not uploaded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub small_outputs: Vec<SmallFile>,
    /// What a failed attempt left in its folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failure_files: Manifest,
    #[serde(default, skip_serializing_if = "is_default")]
    pub troubles: Vec<Trouble>,
}

impl Event {
    pub fn new(attempt: AttemptId) -> Self {
        let (started, streams, progress, save, end) = Default::default();
        let (small_outputs, failure_files, troubles) = Default::default();
        Self {
            attempt,
            started,
            streams,
            progress,
            save,
            end,
            small_outputs,
            failure_files,
            troubles,
        }
    }

    pub fn started(attempt: AttemptId) -> Self {
        Self { started: true, ..Self::new(attempt) }
    }

    /// The end of an attempt whose program never ran.
    pub fn unstarted(attempt: AttemptId, ending: Ending) -> Self {
        Self { end: Some(End::new(ending, Span::ZERO)), ..Self::new(attempt) }
    }

    /// The files of the result, if this is one.
    pub fn outputs(&self) -> Option<&Manifest> {
        match &self.end.as_ref()?.ending {
            Ending::Finished { outputs } => Some(outputs),
            _ => None,
        }
    }

    /// All that it names.
    pub fn blobs(&self) -> impl Iterator<Item = Digest> {
        let saved = self.save.iter().flat_map(|save| save.contents.blobs()).map(|(blob, _)| blob);
        let files = self.outputs().into_iter().flatten().chain(&self.failure_files);
        saved.chain(files.map(|file| file.sha256))
    }

    /// Takes out what needs a blob that cannot be sent. A result then ends as `instead`.
    pub fn give_up_files(
        &mut self,
        is_lost: impl Fn(Digest) -> bool,
        reason: &str,
        instead: fn(String) -> Ending,
    ) {
        self.failure_files.retain(|file| !is_lost(file.sha256));
        let lost = self.save.take_if(|save| save.contents.blobs().any(|(blob, _)| is_lost(blob)));
        self.troubles.extend(lost.map(|_| Trouble::copy_failed(reason)));
        if let Some(end @ End { ending: Ending::Finished { .. }, .. }) = &mut self.end {
            (end.ending, end.whole_stdout) = (instead(reason.to_owned()), None);
            self.small_outputs.clear();
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    /// From 1, within the attempt.
    pub sequence: u32,
    /// How long the program had run.
    pub time: Span,
    #[serde(flatten)]
    pub contents: Contents,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub ending: Ending,
    pub exit_code: Option<i32>,
    pub time: Span,
    pub cpu: Span,
    #[serde(default, skip_serializing_if = "is_default")]
    pub peak_memory: Option<Size>,
    /// Only of a result whose streams are not all that the unit printed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub whole_stdout: Option<WholeStdout>,
    /// Only of a cube that has turned out satisfiable.
    #[serde(default, skip_serializing_if = "is_default")]
    pub witness: Option<Witness>,
}

impl End {
    pub fn new(ending: Ending, time: Span) -> Self {
        let (exit_code, cpu, peak_memory, whole_stdout, witness) = Default::default();
        Self { ending, exit_code, time, cpu, peak_memory, whole_stdout, witness }
    }

    /// Whether it ends the job, if it is a unit's result.
    pub fn meets_stop_when(&self, spec: &JobSpec, stdout: &Output) -> bool {
        let whole_matches = self.whole_stdout.as_ref().map(|whole| whole.matches);
        spec.stop_when.iter().any(|stop| stop.is_met_by(self.exit_code, stdout, whole_matches))
    }

    /// Takes the whole standard output out of the result.
    pub fn take_stdout(&mut self) -> Option<StoredFile> {
        let Ending::Finished { outputs } = &mut self.ending else { return None };
        let whole = self.whole_stdout.take()?;
        outputs.extract_if(.., |file| file.path == whole.path).last()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WholeStdout {
    /// Among the result's files.
    pub path: InnerPath,
    /// With the job's `stop_when.stdout`.
    pub matches: bool,
}

/// Sent only once the report is committed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Attempts to call off, since their units are settled or cancelled.
    pub revoked: Vec<AttemptId>,
    /// Attempts to give back where no work is lost by that, since their jobs are paused.
    pub recalled: Vec<AttemptId>,
    /// Attempts whose checkpoint was not kept, so that the next one cannot build on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unsaved: Vec<AttemptId>,
    /// They are asked until they are answered.
    #[serde(default, skip_serializing_if = "is_default")]
    pub peeks: Vec<PeekQuestion>,
    /// How soon to report again, even with no news.
    pub heartbeat: Span,
    /// The server takes the worker for gone, so this does not move its fence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_dismissed: bool,
}
