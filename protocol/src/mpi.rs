//! Messages about MPI jobs.

use std::sync::Arc;

use gleaner_workunits::files::Manifest;
use gleaner_workunits::mpi::{Mpi, Request, SchedulerFamily, Terms};
use gleaner_workunits::platform::Arch;
use gleaner_workunits::{
    AttemptId, Digest, InstallationId, Invalid, JobId, JobSpec, Name, Span, invalid, is_default,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::peek::{PeekAnswer, PeekQuestion};
use crate::work::Event;

/// The terms on which a cluster takes MPI jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Terms)]
pub struct MpiAdmission {
    pub users: Vec<Name>,
    pub family: SchedulerFamily,
    pub launchers: Vec<Name>,
    /// The scavenger's login name, and the account that its jobs are charged to.
    pub login: String,
    pub account: Option<String>,
    /// What it adds to the submit command.
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// It picks up no new jobs for now.
    pub is_off: bool,
}

impl MpiAdmission {
    /// The server asks this to choose a cluster, and the scavenger again before it submits.
    pub fn admit(&self, user: &Name, mpi: &Mpi) -> Result<(), Invalid> {
        if !self.users.contains(user) {
            return Err(invalid!("its file does not list {user} in `[mpi] users`"));
        }
        match mpi.launcher.as_ref().filter(|name| !self.launchers.contains(name)) {
            Some(name) => Err(invalid!("it has no launcher {name}")),
            None => self.request(mpi, "", None).map(drop),
        }
    }

    /// What its batch system will be asked.
    pub fn request(
        &self,
        mpi: &Mpi,
        title: &str,
        partition: Option<&str>,
    ) -> Result<Request, Invalid> {
        let (account, args) = (self.account.as_deref(), &self.args);
        let foreseen = Terms::foreseen(self.family, title);
        Request::new(mpi, &Terms { partition, account, args, ..foreseen })
    }
}

/// A scavenger's news of the jobs that it has picked up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Round {
    pub installation: InstallationId,
    pub news: Vec<News>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub peeks: Vec<PeekAnswer>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RoundReply {
    pub assignments: Vec<MpiAssignment>,
    /// The starts in the news that the server has never heard of, as after a restore. Those of deleted
    /// jobs are not among them.
    pub unknown: Vec<AttemptId>,
    /// Those whose ends it has not taken, since it does not have all their files.
    pub lacking_files: Vec<AttemptId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub peeks: Vec<PeekQuestion>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct News {
    pub job: JobId,
    pub batch_id: Option<String>,
    pub event: Event,
    /// Why the scavenger gets no further with it.
    pub trouble: Option<String>,
}

/// One start of a job. Each answer lists all that the cluster should have; the others are to go.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MpiAssignment {
    pub job: JobId,
    pub attempt: AttemptId,
    pub user: Name,
    pub spec: Arc<JobSpec>,
    /// The one that can start it first.
    pub partition: Option<String>,
    pub inputs: Arc<[Digest]>,
    /// What an earlier start wrote, for a cluster that does not have that folder.
    pub checkpoint: Manifest,
    /// The scavenger has said that it is in the queue.
    pub is_queued: bool,
    /// It is to be stopped, and what it has written is to come back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_cancelled: bool,
}

/// The body of `POST /mpi/estimates`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Question)]
pub struct EstimateRequest {
    pub mpi: Mpi,
    pub arch: Option<Arch>,
    /// These two only go into the script that is shown.
    #[serde(default)]
    pub command: Vec<String>,
    pub name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Estimate {
    pub cluster: Name,
    pub verdict: Feasibility,
    /// Absent unless it can be foreseen.
    pub starts_in: Option<Span>,
    pub partition: Option<String>,
    pub login: Option<String>,
    pub account: Option<String>,
    /// Why there is no time.
    pub reason: Option<String>,
    /// What its batch system would be asked, and what would run.
    pub script: Option<String>,
}

/// The best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Verdict)]
pub enum Feasibility {
    Fits,
    /// Its scavenger is silent or stopped.
    Away,
    Never,
}

/// Where an MPI job is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = Whereabouts)]
pub struct MpiLocation {
    pub cluster: Option<Name>,
    pub batch_id: Option<String>,
    pub started: bool,
}
