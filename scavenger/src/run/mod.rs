//! A run of the scavenger: it takes the lock, polls until its time is up, and takes up new settings.

mod poll_loop;
pub(crate) mod server_sync;
pub(crate) mod spool_relay;

use std::convert::Infallible;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use gleaner_adapters::{BatchSystem, Settings};
use gleaner_policy::Now;
use gleaner_workunits::{Invalid, invalid};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use self::poll_loop::PollLoop;
use crate::config::{Config, Site};
use crate::state::lock::{self, Lock};
use crate::state::{StateFolder, log};
use crate::{Error, about, adapter_settings, stop};

pub struct Scavenger {
    pub config: Config,
    pub folder: StateFolder,
    pub batch: Box<dyn BatchSystem>,
    /// The program that placeholders run.
    pub binary: PathBuf,
    /// Ends a run and leaves its placeholders, for one with new settings to follow.
    pub superseded: CancellationToken,
}

/// Runs until `end` or `quit`, with whatever settings `load` gives at the time.
pub async fn with_reloads(
    load: &dyn Fn() -> Result<Config, Invalid>,
    end: Option<std::time::Instant>,
    quit: CancellationToken,
) -> Result<(), Error> {
    let mut config = load()?;
    // A missing token or key is reported before any folder is made.
    config.client()?;
    if config.server.is_none() {
        config.check_boinc_keys()?;
    }
    let binary = std::env::current_exe().map_err(about("this program's path"))?;
    let folder = StateFolder::create(&config.state_dir)?;
    log::FILE.get_or_init(|| folder.log());
    loop {
        config.remember();
        let superseded = CancellationToken::new();
        let settings =
            Settings { cache: Some(folder.site_cache()), ..adapter_settings(&config, &folder) };
        let mut scavenger = Scavenger {
            batch: config.scheduler.open(settings),
            config: config.clone(),
            folder: folder.clone(),
            binary: binary.clone(),
            superseded: superseded.clone(),
        };
        let time_left = end.map(|end| end.saturating_duration_since(std::time::Instant::now()));
        let mut run = pin!(scavenger.run(time_left, quit.clone()));
        config = tokio::select! {
            ended = &mut run => return ended,
            changed = changed(&config, load) => changed,
        };
        tracing::info!("its settings have changed, and it goes on with the new ones");
        superseded.cancel();
        run.await?;
    }
}

/// Waits until `load` gives other settings that can be used, or the site's have changed.
async fn changed(config: &Config, load: impl Fn() -> Result<Config, Invalid>) -> Config {
    let mut complaint = log::Complaint::default();
    loop {
        sleep(config.poll.duration()).await;
        let usable = load().map_err(Error::from).and_then(|new| match new {
            _ if new == *config => Ok(new),
            Config { fault: Some(fault), .. } if config.fault.is_none() => {
                Err(invalid!("{fault}").into())
            }
            _ if new.state_dir != config.state_dir => {
                Err(invalid!("`state_dir` needs a new run").into())
            }
            _ => new.client().map(|_| new),
        });
        let new = complaint.note("it keeps its earlier settings", usable);
        let mut new = new.unwrap_or_else(|| config.clone().within(Site::load()));
        if new.site.fault.is_some() {
            // Nodes may have to go back through the commands that the site had named.
            new.site.commands.clone_from(&config.site.commands);
        }
        if new != *config {
            return new;
        }
    }
}

impl Scavenger {
    /// Watches for `duration`, or else until `quit`. At `quit` it gives everything back, since
    /// nobody may come after it.
    pub async fn run(
        &mut self,
        duration: Option<Duration>,
        quit: CancellationToken,
    ) -> Result<(), Error> {
        let client = self.config.client()?;
        let (end, lock_folder) =
            (duration.map(|duration| Instant::now() + duration), self.folder.lock());
        if let Some(holder) = lock::holder(&lock_folder).filter(|_| duration.is_none()) {
            tracing::warn!("{holder} is running already; this one waits, and takes over from it");
        }
        let acquired = tokio::select! {
            biased;
            lock = Lock::acquire(&lock_folder) => lock.map_err(about(&lock_folder))?,
            () = quit.cancelled() => return Ok(()),
            () = until(end) => None,
        };
        let Some(lock) = acquired.map(Mutex::new) else {
            tracing::info!("another run had the lock, so this one did nothing");
            return Ok(());
        };

        let mut poll_loop = PollLoop::start(self, &lock, client);
        // cron is never quite on time, so the run stays a little for the one that follows it.
        let overtime = duration
            .map_or(Duration::ZERO, |duration| (duration / 12).min(Duration::from_secs(10)));
        let watching = async {
            poll_loop.run(end.map(|end| (end, end + overtime)), &quit).await;
            drop(poll_loop);
        };
        tokio::select! {
            () = watching => {}
            never = keep_ticking(&lock) => match never {},
        }
        with(&lock, Lock::release);
        // The next of scrontab's runs is a job too, which may have to wait for long.
        let is_a_job =
            std::env::var_os("SLURM_JOB_ID").is_some() && !self.superseded.is_cancelled();
        if quit.is_cancelled() || is_a_job {
            stop::give_all_back(&mut *self.batch, &self.config, &self.folder).await?;
        }
        Ok(())
    }
}

pub(crate) fn now(clock: Duration) -> Now {
    Now { clock, local: chrono::Local::now().naive_local() }
}

fn with<T>(lock: &Mutex<Lock>, action: impl FnOnce(&mut Lock) -> T) -> T {
    action(&mut lock.lock().unwrap_or_else(PoisonError::into_inner))
}

async fn until(instant: Option<Instant>) {
    match instant {
        Some(instant) => sleep_until(instant).await,
        None => std::future::pending().await,
    }
}

async fn keep_ticking(lock: &Mutex<Lock>) -> Infallible {
    loop {
        sleep(lock::TICK).await;
        // If this keeps failing, another run takes over.
        let _ = with(lock, Lock::tick);
    }
}
