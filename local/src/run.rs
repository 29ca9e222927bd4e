//! Runs one job with a server in this process, on this machine or on its cluster's idle nodes.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use gleaner_protocol::jobs::{Action, AttemptLog, AttemptsQuery, FAILED_FOLDER, JobStatus};
use gleaner_scavenger::state::lock::{self, Turn};
use gleaner_server::{Lodger, Options, Server, admin_token_file};
use gleaner_transport::Link;
use gleaner_transport::client::{Client, read_token};
use gleaner_worker::{Cause, Limits, Settings, Shutdown};
use gleaner_workunits::packing::Packed;
use gleaner_workunits::platform::{Platform, Provision};
use gleaner_workunits::{JobId, Span, durable};
use tokio_util::sync::CancellationToken;

use crate::scavenge::Scavenging;
use crate::{ADVICE, Console, RunFolder, database};

/// A run's server has no other.
const ONLY_JOB: JobId = JobId(1);

pub struct Run<'a> {
    pub job: PathBuf,
    pub folder: RunFolder,
    /// Its failed units run again.
    pub retry: bool,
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
        let (packed, mut settings) = (self.folder.read_job(&self.job)?, limits.settings());
        let (needs, program) = (&packed.spec.needs, packed.spec.program());
        let (need, here) = (needs.resources(), settings.allocation.resources());
        ensure!(here.fits(need) > 0, "a unit needs {need}, but only {here} can be used here");
        if let Some(lack) = Platform::here(needs.provides.clone()).lack(needs) {
            bail!("this machine cannot run the job: {lack}");
        }
        ensure!(!packed.program_is_absent(), "the program {program:?} is not installed here");
        // Whoever runs it here has set up what it needs.
        settings
            .provides
            .extend(needs.provides.iter().map(|it| (it.clone(), Provision::default())));
        let (out, is_open) =
            (self.folder.0.display(), gleaner_server::is_open(&self.folder.state()));
        ensure!(!is_open, "cannot use {out}: another Gleaner has it open");
        let shutdown = Shutdown::on_signals()?;
        let engine = Engine::Here(Box::new(settings), shutdown.clone());
        self.in_turn(&engine, &packed, None, async { drop(shutdown.begun().await) }).await
    }

    /// `config` is the scavenger's file.
    pub async fn on_idle_nodes(
        &self,
        config: Option<PathBuf>,
        quit: CancellationToken,
    ) -> Result<Ending> {
        let (end, state) =
            (self.duration.map(|time| Instant::now() + time.duration()), self.folder.state());
        let engine = Engine::Cluster(Scavenging::new(config, &state, end, quit.clone())?);
        self.in_turn(&engine, &self.folder.read_job(&self.job)?, end, quit.cancelled()).await
    }

    /// Waits for the folder's lock until `end` or `quit`.
    async fn in_turn(
        &self,
        engine: &Engine,
        packed: &Packed,
        end: Option<Instant>,
        quit: impl Future<Output = ()>,
    ) -> Result<Ending> {
        let (out, lock, is_new) =
            (&self.folder.0, self.folder.lock(), !self.folder.state().exists());
        // Before the lock, whose folders are private.
        fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
        if let Some(holder) = lock::holder(&lock).filter(|_| end.is_none()) {
            let news = "runs this job already; this one waits, and takes over from it";
            self.console.say(&format!("{holder} {news}"));
        }
        let has_begun = Cell::new(false);
        let work = async |turn| {
            has_begun.set(true);
            self.with(engine, packed, turn).await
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

    async fn with(&self, engine: &Engine, packed: &Packed, turn: Turn) -> Result<Ending> {
        let state = self.folder.state();
        for warning in &packed.summary.warnings {
            self.console.say(&format!("warning: {warning}"));
        }
        let database =
            database::take(&state, &turn).context("cannot take the run's database over")?;
        let lodger = Some(Lodger { database, has_the_lock: Arc::new(move || turn.lasts()) });
        let server = Server::open(&Options { lodger, ..Options::local(state.clone()) }).await?;
        match engine {
            Engine::Here(..) => server.dismiss_workers().await?,
            Engine::Cluster(scavenging) => scavenging.introduce(&server).await?,
        }
        let earlier = self.folder.earlier_wording(packed)?;
        if earlier.as_ref().is_some_and(|it| it.split != packed.spec.split && it.split.is_listed())
            && server.listed_units(ONLY_JOB).await? != (packed.summary.names.clone(), packed.rows)
        {
            return Err(self.folder.has_changed(packed));
        }
        let client = Client::new(server.url()?.parse()?, read_token(&admin_token_file(&state))?)?;
        let shutdown = CancellationToken::new();
        let serving = tokio::spawn(server.serve(shutdown.clone()));
        let ending = self.work(engine, earlier.is_none().then_some(packed), &client).await;
        shutdown.cancel();
        serving.await??;
        ending
    }

    /// `packed` is absent if the server has the job in an earlier wording.
    async fn work(
        &self,
        engine: &Engine,
        packed: Option<&Packed>,
        client: &Client,
    ) -> Result<Ending> {
        let job = ONLY_JOB;
        if let Some(packed) = packed {
            client.send_job(packed, "run").await?;
            durable::write(&self.folder.spec_file(), serde_json::to_vec(&packed.spec)?)?;
        }
        self.take_up(client, job).await?;
        let compute = async {
            match engine {
                Engine::Here(settings, shutdown) => {
                    self.compute(client, job, settings, shutdown).await
                }
                Engine::Cluster(scavenging) => scavenging.compute(client, job, self.console).await,
            }
        };
        let mut compute = pin!(compute);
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
        let status = client.status(job, None).await?;
        if matches!(engine, Engine::Cluster(it) if it.goes_on(&status)) {
            return Ok(Ending::TimeIsUp(status));
        }
        if !is_stuck(&status) || has_work_to_keep(client, &status).await? {
            self.folder.write_results(client, &status, self.console).await?;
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
        if status.paused_itself && self.duration.is_none() {
            client.act(job, Action::Resume).await?;
        }
        if status.state.is_over() {
            let out = self.folder.0.display();
            self.console
                .say(&format!("the run in {out} has ended already; to run the job anew, {ADVICE}"));
        }
        Ok(())
    }

    /// Returns when the job is over or stuck, or the worker has been stopped.
    async fn compute(
        &self,
        client: &Client,
        job: JobId,
        settings: &Settings,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let link = Link::Direct(client.clone());
        let mut worker = pin!(gleaner_worker::run(settings.clone(), link, shutdown.clone()));
        tokio::select! {
            left = &mut worker => drop(left?),
            followed = client.follow(job, is_stuck, self.console.progress_bar()) => {
                shutdown.begin(Cause::NoWork);
                worker.await?;
                followed?;
            }
        }
        Ok(())
    }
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
