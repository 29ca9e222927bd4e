//! Runs one job with a server in this process, on this machine or on its cluster's idle nodes.

mod version;

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use gleaner_protocol::jobs::{Action, AttemptLog, AttemptsQuery, FAILED_FOLDER, JobStatus};
use gleaner_scavenger::state::lock;
use gleaner_transport::Link;
use gleaner_transport::client::{Client, UpdateOptions};
use gleaner_worker::{Cause, Limits, Settings, Shutdown};
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::packing::JobSource;
use gleaner_workunits::platform::Provision;
use gleaner_workunits::{JobId, Span};
use tokio_util::sync::CancellationToken;

use self::version::Reading;
use crate::folder::ADVICE;
use crate::machine::check_fit;
use crate::queue::{Queue, Stay};
use crate::scavenge::Scavenging;
use crate::{Console, RunFolder};

pub struct Run<'a> {
    pub job: JobSource,
    pub folder: RunFolder,
    /// Its failed units run again.
    pub retry: bool,
    /// Its results are also written as a page.
    pub with_page: bool,
    /// A changed job takes the place of the folder's. Says whether all done units are kept.
    pub update: Option<bool>,
    /// Only so many units run, drawn at random.
    pub sample: Option<u32>,
    /// Only for a run from cron, which leaves its placeholders to the next.
    pub duration: Option<Span>,
    /// `scavenger install` added its line, which goes when the job is over.
    pub is_installed: bool,
    pub console: &'a dyn Console,
}

pub enum Ending {
    /// Another run had the job until this one's time was up.
    NoTurn,
    InterruptedWhileWaiting,
    TimeIsUp(JobStatus),
    /// The job has halted, or the run was interrupted.
    Ended(JobStatus),
}

/// Where the units run.
enum Engine {
    Here(Box<Settings>, Shutdown),
    Cluster(Scavenging),
}

impl Run<'_> {
    pub async fn on_this_machine(&self, limits: &Limits) -> Result<Ending> {
        let ((reading, spec), mut settings) = (self.read()?, limits.settings());
        check_fit(&spec, &settings)?;
        // Whoever runs it here has set up what it needs.
        settings
            .provides
            .extend(spec.needs.provides.iter().map(|it| (it.clone(), Provision::default())));
        let is_open = lock::holder(&self.folder.turns()).is_some_and(|holder| holder.is_here());
        let out = self.folder.0.display();
        ensure!(!is_open || self.update.is_some(), "cannot use {out}: another Gleaner has it open");
        let shutdown = Shutdown::on_signals()?;
        let engine = Engine::Here(Box::new(settings), shutdown.clone());
        self.in_turn(&engine, reading, None, async { drop(shutdown.begun().await) }).await
    }

    /// `config` is the scavenger's file.
    pub async fn on_idle_nodes(
        &self,
        config: Option<PathBuf>,
        quit: CancellationToken,
    ) -> Result<Ending> {
        let (end, state) =
            (self.duration.map(|time| Instant::now() + time.duration()), self.folder.state());
        let (reading, spec) = self.read()?;
        spec.check_requeue().map_err(|error| error.within(self.job.path.display()))?;
        let scavenging = Scavenging::new(config, &state, end, quit.clone())?;
        if scavenging.has_other_work() {
            self.warn(&["the scavenger's other jobs wait until this run ends; with `gleaner submit`, they share it".into()]);
        }
        self.in_turn(&Engine::Cluster(scavenging), reading, end, quit.cancelled()).await
    }

    /// Waits for the folder's lock until `end` or `quit`.
    async fn in_turn(
        &self,
        engine: &Engine,
        reading: Reading,
        end: Option<Instant>,
        quit: impl Future<Output = ()>,
    ) -> Result<Ending> {
        let (out, lock, is_new) =
            (&self.folder.0, self.folder.turns(), !self.folder.state().exists());
        // Before the lock, whose folders are private.
        fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
        if let Some(keep_done) = self.update
            && let Some(updated) =
                self.send_update(&reading, UpdateOptions { keep_done, dry_run: false }).await?
        {
            self.warn(&updated.warnings);
            self.console.say(&format!("the update {}", updated.changeover));
        }
        if let Some(holder) = lock::holder(&lock).filter(|_| end.is_none()) {
            let news = "runs this job already; this one waits, and takes over from it";
            self.console.say(&format!("{holder} {news}"));
        }
        let (has_begun, queue) = (Cell::new(false), Queue::new(self.folder.state(), Stay::Work)?);
        let work = async {
            has_begun.set(true);
            let ending = self.work(engine, &queue, reading).await;
            queue.close();
            ending
        };
        let mut held = pin!(lock::holding(&lock, end, work));
        let held = tokio::select! {
            held = &mut held => held,
            () = quit => match has_begun.get() {
                true => held.await,
                false => return Ok(Ending::InterruptedWhileWaiting),
            },
        };
        let ending = held.with_context(|| format!("cannot hold {}", lock.display()))?;
        let ending = ending.unwrap_or(Ok(Ending::NoTurn))?;
        match (engine, &ending) {
            (Engine::Here(..), Ending::Ended(status)) if is_stuck(status) => {
                if is_new && !self.folder.table().exists() {
                    // Nothing is worth keeping, and the mended job would be refused as another one.
                    let _ =
                        fs::remove_dir_all(self.folder.state()).and_then(|()| fs::remove_dir(out));
                }
                bail!("{}", status.set_aside[0].reason);
            }
            (Engine::Cluster(it), Ending::Ended(status))
                if self.is_installed && status.has_halted() =>
            {
                it.uninstall()?
            }
            _ => {}
        }
        Ok(ending)
    }

    async fn work(&self, engine: &Engine, queue: &Queue, reading: Reading) -> Result<Ending> {
        let ((job, fault), client) = (self.settle(queue, reading).await?, &queue.client()?);
        if let Engine::Here(..) = engine {
            queue.server().await?.dismiss_workers(gleaner_worker::living_attempts()).await?;
        }
        self.take_up(client, job).await?;
        let is_here = matches!(engine, Engine::Here(..));
        let followed = async {
            let enough = |status: &JobStatus| is_here && (is_stuck(status) || status.held_up);
            Ok(client.follow(job, enough, self.console.progress_bar()).await.map(drop)?)
        };
        let mut compute = pin!(async {
            match engine {
                Engine::Here(settings, shutdown) => {
                    compute(client, settings, shutdown, followed).await
                }
                Engine::Cluster(scavenging) => {
                    scavenging.compute(queue.clusters_client()?, followed).await
                }
            }
        });
        tokio::select! {
            computed = &mut compute => computed?,
            () = self.folder.removal() => {
                let news = format!("{} has been removed, so the run ends", self.folder.state().display());
                match engine {
                    Engine::Here(_, shutdown) => shutdown.begin(Cause::TurnedAway(news.clone())),
                    Engine::Cluster(scavenging) => scavenging.give_up(),
                }
                let _ = compute.await;
                bail!(news);
            }
        }
        let status = client.status(client.newest_job().await?.unwrap_or(job), None).await?;
        if matches!(engine, Engine::Cluster(it) if it.goes_on(&status)) {
            let fault = fault.map(|it| it.context("it has gone on with the job as that was"));
            return fault.map_or(Ok(Ending::TimeIsUp(status)), Err);
        }
        self.warn(&Vec::from_iter(fault.map(|fault| format!("{fault:#}"))));
        if !is_stuck(&status) || has_work_to_keep(client, &status).await? {
            self.folder.write_results(client, &status, self.with_page, self.console).await?;
        }
        if status.units.failed > 0 {
            let (log, files) = (self.folder.failed_log(), self.folder.0.join(FAILED_FOLDER));
            let files =
                files.exists().then(|| format!(", and their files are in {}", files.display()));
            let files = files.unwrap_or_default();
            self.console
                .say(&format!("the output of the failed units is in {}{files}", log.display()));
        }
        Ok(Ending::Ended(status))
    }

    /// Goes on from where an earlier run left the job.
    async fn take_up(&self, client: &Client, job: JobId) -> Result<()> {
        let mut status = client.status(job, None).await?;
        if self.retry && status.stopped_by.is_none() {
            status = client.act(job, Action::Retry).await?;
        }
        // A run from cron is no word from the user.
        let is_held = status.state == JobState::Paused && !status.has_paused_after_its_sample();
        let may_go_on = !is_held || self.duration.is_none();
        match self.sample {
            _ if status.state.is_over() || !may_go_on => {}
            Some(size) => drop(client.enlarge_sample(job, size).await?),
            // One resume ends a pause in the middle of a sample, and the next ends the sample.
            None => {
                while status.state == JobState::Paused || status.sample.is_some() {
                    status = client.act(job, Action::Resume).await?;
                }
            }
        }
        if status.state.is_over() && self.update.is_none() {
            let out = self.folder.0.display();
            self.console
                .say(&format!("the run in {out} has ended already; to run the job anew, {ADVICE}"));
        }
        Ok(())
    }
}

/// Returns when `followed` has, or the worker has been stopped.
async fn compute(
    client: &Client,
    settings: &Settings,
    shutdown: &Shutdown,
    followed: impl Future<Output = Result<()>>,
) -> Result<()> {
    let link = Link::Direct(client.clone());
    let mut worker = pin!(gleaner_worker::run(settings.clone(), link, shutdown.clone()));
    tokio::select! {
        left = &mut worker => drop(left?),
        followed = followed => {
            shutdown.begin(Cause::NoWork);
            worker.await?;
            followed?;
        }
    }
    Ok(())
}

/// The only machine has been set aside.
fn is_stuck(status: &JobStatus) -> bool {
    !status.set_aside.is_empty() && status.units.running == 0
}

/// Whether a unit has ended, or saved a checkpoint.
async fn has_work_to_keep(client: &Client, status: &JobStatus) -> Result<bool> {
    let mut has_saved = false;
    let look = |attempt: &AttemptLog| {
        has_saved |= attempt.resumed || attempt.kept_seconds > 0.0;
        anyhow::Ok(())
    };
    client.each_attempt(status.id, &mut AttemptsQuery::default(), look).await?;
    Ok(has_saved || status.units.done + status.units.failed > 0)
}
