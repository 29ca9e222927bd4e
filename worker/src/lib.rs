//! Runs units on one node: slots, process supervision, checkpoints and a cache.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod allocation;
mod attempt;
pub mod boinc;
mod cache;
pub mod confinement;
mod dispatch;
mod election;
pub mod environment;
mod fence;
pub mod keeper;
mod memory;
mod outbox;
pub mod peek;
pub mod placeholder;
mod prefetch;
mod provisions;
mod reporter;
mod scratch;
mod shutdown;
mod slots;
mod spares;
mod stamp;
mod start;
pub mod when_idle;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gleaner_protocol::accounts::Role;
use gleaner_protocol::work::Sender;
use gleaner_transport::Link;
use gleaner_transport::client::{self, Client};
use gleaner_workunits::platform::Provision;
use gleaner_workunits::{AttemptId, Name, WorkerId};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::allocation::Allocation;
use crate::cache::Cache;
use crate::confinement::{Confinement, ConfinementSettings};
use crate::environment::StandIns;
use crate::fence::Fence;
pub use crate::keeper::living_attempts;
use crate::keeper::{Keepers, Launch};
use crate::memory::MemoryMonitor;
use crate::outbox::Outbox;
use crate::placeholder::Placeholder;
use crate::provisions::Provisions;
use crate::scratch::Scratch;
pub use crate::scratch::remove_tree;
pub use crate::shutdown::{Cause, Shutdown, ShutdownStart};
use crate::spares::Spares;
pub use crate::start::{Limits, Startup};
use crate::when_idle::{IdleSettings, RunMode};

/// How long after `grace` the worker may take to be gone.
const CLEAN_UP: Duration = Duration::from_millis(1900);

#[derive(Debug, Clone)]
pub struct Settings {
    pub allocation: Allocation,
    pub node: String,
    pub scratch: PathBuf,
    /// How long a program has to save and exit.
    pub grace: Duration,
    /// The projects whose units may run; absent means all.
    pub projects: Option<Vec<Name>>,
    pub provides: BTreeMap<Name, Provision>,
    /// The scavenger's, which goes over a job's recorded variables as it went over the worker's.
    pub prologue: String,
    /// A batch system signals all of a job's processes at once, so an exit proves nothing yet.
    pub in_batch_job: bool,
    pub placeholder: Option<Placeholder>,
    pub confinement: ConfinementSettings,
    /// For a machine whose owner goes first.
    pub idle_settings: Option<IdleSettings>,
}

impl Settings {
    /// Makes what any program needs to run here.
    async fn set_up(
        &self,
        is_a_volunteers: bool,
        mut environment: Vec<(OsString, OsString)>,
    ) -> Result<(Scratch, Option<Confinement>, Keepers), Error> {
        let scratch = Scratch::create(&self.scratch);
        let scratch = scratch.map_err(|error| Error::Scratch(self.scratch.clone(), error))?;
        // The keepers have it, since a program with a `PATH` of its own is slower to start.
        let path = environment.extract_if(.., |(name, _)| name == "PATH").last().map(|it| it.1);
        let path = StandIns::within(scratch.root()).ahead_of(path.as_deref());
        environment.push(("PATH".into(), path));
        let started = match is_a_volunteers {
            true => self.isolate(scratch.root(), environment).await.map_err(Error::NoIsolation),
            false => self.confine(scratch.root(), environment).await,
        };
        let (confinement, keepers) = started.inspect_err(|_| remove_tree(scratch.root()))?;
        Ok((scratch, confinement, keepers))
    }

    async fn confine(
        &self,
        root: &Path,
        environment: Vec<(OsString, OsString)>,
    ) -> Result<(Option<Confinement>, Keepers), Error> {
        let mut confinement = None;
        if self.confinement.is_required {
            if !confinement::is_available() {
                return Err(Error::NoLandlock);
            }
            tracing::info!("programs are confined: each can write only its own folder");
            confinement = Some(Confinement::new(&self.confinement, &self.scratch, false));
        }
        Ok((confinement, Keepers::start(root, environment, false).await.map_err(Error::Keeper)?))
    }

    /// A trial shows at once whether this machine allows it.
    async fn isolate(
        &self,
        root: &Path,
        environment: Vec<(OsString, OsString)>,
    ) -> std::io::Result<(Option<Confinement>, Keepers)> {
        let keepers = Keepers::start(root, environment, true).await?;
        let (confinement, folder) =
            (Confinement::new(&self.confinement, &self.scratch, true), tempfile::tempdir_in(root)?);
        let trial = Launch {
            command: ["/bin/sh", "-c", ":"].map(String::from).into(),
            folder: folder.path().to_string_lossy().into_owned(),
            confinement: Some(confinement.with_folders(&[folder.path()], false)),
            ..Launch::default()
        };
        keepers.try_out(trial).await?;
        tracing::info!(
            "programs are isolated: each sees only its own folder and the system's software"
        );
        Ok((Some(confinement), keepers))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Server(#[from] client::Error),
    #[error(transparent)]
    Start(std::io::Error),
    #[error("cannot lower the worker's priority: {0}")]
    Priority(std::io::Error),
    #[error("{0}")]
    TurnedAway(String),
    #[error("cannot use the scratch folder {0}: {1}")]
    Scratch(PathBuf, std::io::Error),
    #[error("cannot start a process to run units: {0}")]
    Keeper(std::io::Error),
    #[error("cannot confine programs: this kernel has no Landlock")]
    NoLandlock,
    #[error(
        "a volunteer's units must be isolated, and this system does not allow that: {0}. It takes \
         Linux 5.12 or later, and user namespaces for ordinary users. On Ubuntu, give Gleaner an \
         AppArmor profile with `userns`; elsewhere, set the sysctl user.max_user_namespaces above 0. \
         The manual's page on volunteers has the steps"
    )]
    NoIsolation(std::io::Error),
    #[error("BOINC: {0}")]
    Boinc(std::io::Error),
}

/// What the parts of one worker share.
struct Worker {
    settings: Settings,
    link: Link,
    provisions: Provisions,
    sender: Sender,
    is_a_volunteers: bool,
    /// The variables that other people's units do not get.
    private_variables: Vec<String>,
    shutdown: Shutdown,
    scratch: Scratch,
    keepers: Keepers,
    cache: Cache,
    outbox: Outbox,
    memory_monitor: Arc<MemoryMonitor>,
    confinement: Option<Confinement>,
    mode: watch::Sender<RunMode>,
    /// Only in a placeholder.
    fence: Option<Fence>,
    /// Where each attempt's program works.
    places: Mutex<HashMap<AttemptId, PathBuf>>,
}

/// Runs units until something makes the worker leave, and says what did.
pub async fn run(settings: Settings, link: Link, shutdown: Shutdown) -> Result<Cause, Error> {
    if let Some(placeholder) = settings.placeholder.clone() {
        tokio::spawn(shutdown.clone().watch(placeholder));
    }
    // A person would rather hear at once that the address is wrong.
    let patience = Duration::from_secs(if settings.placeholder.is_some() { 30 } else { 0 });
    let (installation, role) = tokio::select! {
        found = client::retry(patience, || link.introduce()) => found?,
        leave = shutdown.begun() => return Ok(leave.cause),
    };
    let sender = Sender {
        installation,
        worker: WorkerId::random(),
        node: settings.node.clone(),
        placeholder: settings.placeholder.as_ref().map(|placeholder| placeholder.tag.clone()),
    };
    let mut environment =
        environment::for_units(std::env::vars_os(), link.direct().and_then(Client::token).as_ref());
    // A person's other variables would make volunteers' results differ.
    environment.retain(|(name, _)| role != Role::Volunteer || name == "PATH");
    let private_variables = environment::private(&environment, role == Role::Cluster);
    let provisions =
        Provisions::new(settings.provides.clone(), settings.prologue.clone(), environment.clone());
    let (scratch, confinement, keepers) =
        settings.set_up(role == Role::Volunteer, environment).await?;
    // A confined program is not trusted to have let go of its files.
    let spares = if confinement.is_some() { 0 } else { settings.allocation.cores as usize + 1 };
    let cache = Cache::new(scratch.root(), Spares::new(scratch.root(), spares));
    tracing::info!("working on {} with {}", settings.node, settings.allocation.resources());

    let mode = watch::Sender::new(RunMode::Work);
    if let Some(idle_settings) = settings.idle_settings.clone() {
        mode.send_replace(RunMode::Pause("it has not yet looked"));
        tokio::spawn(when_idle::watch(idle_settings, mode.clone()));
    }
    let fence =
        settings.placeholder.as_ref().map(|it| Fence::new(it.heartbeat_timeout, settings.grace));
    let worker = Arc::new(Worker {
        fence,
        places: Mutex::default(),
        settings,
        link,
        provisions,
        sender,
        is_a_volunteers: role == Role::Volunteer,
        private_variables,
        shutdown,
        scratch,
        keepers,
        cache,
        outbox: Outbox::default(),
        memory_monitor: Arc::default(),
        confinement,
        mode,
    });
    let dispatching = tokio::spawn(dispatch::run(worker.clone()));
    let leave = reporter::run(&worker).await;
    dispatching.abort();
    let _ = dispatching.await;

    let gone_by = (leave.at + worker.settings.grace + CLEAN_UP).max(Instant::now() + CLEAN_UP / 8);
    // Past that time the keepers finish by themselves.
    let _ = timeout_at(gone_by, worker.keepers.dismiss()).await;
    match leave.cause {
        Cause::TurnedAway(reason) => Err(Error::TurnedAway(reason)),
        cause => Ok(cause),
    }
}

/// For locks that guard plain data, which a panic elsewhere leaves usable.
fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
