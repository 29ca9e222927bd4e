//! `gleaner run`: a server in this process, with its state beside the results, and a worker or a
//! scavenger.

use std::cell::Cell;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use gleaner_protocol::jobs::{Action, JobStatus};
use gleaner_scavenger::lock;
use gleaner_server::{Options, Server, admin_token_file};
use gleaner_transport::Link;
use gleaner_transport::client::{Client, read_token};
use gleaner_worker::{Cause, Departure, Settings};
use gleaner_workunits::durable;
use gleaner_workunits::ids::{JobId, Name};
use gleaner_workunits::job::JobSpec;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::platform::{Platform, Provision};
use gleaner_workunits::quantity::Span;
use gleaner_workunits::split::Split;
use tokio_util::sync::CancellationToken;

use crate::results::{self, Selection};
use crate::scavenge::Scavenging;
use crate::terminal::{self, Printer, say};
use crate::{Outcome, logs, progress, worker};

const STATE_FOLDER: &str = ".gleaner";
const TABLE: &str = "results.csv";
const ADVICE: &str = "choose another folder with --out, or remove that one";

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The job file
    #[arg(value_name = "JOB.toml")]
    job: PathBuf,
    /// The folder for results.csv and the output files. Run again, the job continues from there
    #[arg(long, value_name = "DIR", default_value = "results")]
    out: PathBuf,
    /// Run its failed units again
    #[arg(long, conflicts_with = "duration")]
    retry: bool,
    /// Run it on this cluster's idle nodes, and not on this machine
    #[arg(long, conflicts_with_all = ["cores", "memory", "scratch", "grace"])]
    pub scavenge: bool,
    /// The scavenger's file [default: ~/.config/gleaner/scavenger.toml]
    #[arg(long, value_name = "FILE", requires = "scavenge")]
    config: Option<PathBuf>,
    /// Exit after this long, and leave the placeholders to the next run
    #[arg(long = "for", value_name = "DURATION", requires = "scavenge")]
    duration: Option<Span>,
    /// `scavenger install` added its line, which goes when the job is over.
    #[arg(long, hide = true, requires = "scavenge")]
    installed: bool,
    #[command(flatten)]
    machine: worker::Machine,
}

/// Where the units run.
enum Engine {
    Here(Box<Settings>, Departure),
    Cluster(Scavenging),
}

pub async fn run(arguments: &Arguments, printer: Printer) -> Result<Outcome> {
    let (Arguments { job, out, .. }, state) = (arguments, arguments.out.join(STATE_FOLDER));
    terminal::log_warnings_only();
    if !arguments.scavenge {
        let mut settings = arguments.machine.settings();
        let packed = read_for_this_machine(job, out, &settings)?;
        // Whoever runs it here has set up what it needs.
        settings.provides.extend(
            packed.spec.needs.provides.iter().map(|name| (name.clone(), Provision::default())),
        );
        let engine = Engine::Here(Box::new(settings), Departure::on_signals()?);
        return run_with(&engine, &packed, arguments, printer).await;
    }

    let (end, quit) = (
        arguments.duration.map(|time| Instant::now() + time.duration()),
        terminal::interruption()?,
    );
    let engine =
        Engine::Cluster(Scavenging::new(arguments.config.clone(), &state, end, quit.clone())?);
    let (packed, lock) = (read_for_a_cluster(job, out)?, state.join("lock"));
    if let Some(holder) = lock::holder(&lock).filter(|_| end.is_none()) {
        say!("{holder} runs this job already; this one waits, and takes over from it");
    }
    let has_begun = Cell::new(false);
    let work = async {
        has_begun.set(true);
        run_with(&engine, &packed, arguments, printer).await
    };
    let mut held = pin!(lock::holding(&lock, end, work));
    let held = match quit.run_until_cancelled(&mut held).await {
        Some(held) => held,
        None if has_begun.get() => held.await,
        None => return Ok(Outcome::WorkFailed),
    };
    held.with_context(|| format!("cannot hold {}", lock.display()))?.unwrap_or(Ok(Outcome::Success))
}

async fn run_with(
    engine: &Engine,
    packed: &Packed,
    arguments: &Arguments,
    printer: Printer,
) -> Result<Outcome> {
    let (out, state) = (&arguments.out, arguments.out.join(STATE_FOLDER));
    let is_new = !state.exists();
    terminal::warn(packed.survey.warnings.iter().chain(&packed.oversights));
    fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    let options = Options { on_shared_disk: arguments.scavenge, ..Options::local(state.clone()) };
    let server = Server::open(&options).await?;
    match engine {
        Engine::Here(..) => server.dismiss_workers().await?,
        Engine::Cluster(scavenging) => scavenging.introduce(&server).await?,
    }
    let url = server.url()?.parse()?;
    let client = Client::new(url, read_token(&admin_token_file(&state))?)?;
    let shutdown = CancellationToken::new();
    let serving = tokio::spawn(server.serve(shutdown.clone()));

    let goes_on = |status: &JobStatus| matches!(engine, Engine::Cluster(it) if it.goes_on(status));
    let work = async {
        let id = client.send_job(packed, "run").await?.id;
        durable::write(&spec_file(&state), serde_json::to_vec(&packed.spec)?)?;
        take_up(&client, id, arguments).await?;
        let status = match engine {
            Engine::Here(settings, departure) => {
                compute(&client, id, (**settings).clone(), departure.clone()).await?
            }
            Engine::Cluster(scavenging) => scavenging.compute(&client, id).await?,
        };
        if !goes_on(&status) && (!is_stuck(&status) || status.units.done + status.units.failed > 0)
        {
            write_results(&client, &status, out).await?;
        }
        anyhow::Ok(status)
    };
    let status = work.await;
    shutdown.cancel();
    serving.await??;

    let status = status?;
    if let Some(fault) = status.set_aside.first().filter(|_| !arguments.scavenge) {
        if is_new && !out.join(TABLE).exists() {
            // Nothing is worth keeping, and the mended job would be refused as another one.
            let _ = fs::remove_dir_all(&state).and_then(|()| fs::remove_dir(out));
        }
        bail!("{}", fault.reason);
    }
    let outcome = progress::conclude(&status, printer)?;
    if goes_on(&status) {
        say!("its time is up; the same command continues it");
        return Ok(Outcome::Success);
    }
    match status.state {
        JobState::Paused => say!("to go on all the same, run it again; for a mended job, {ADVICE}"),
        state if state.is_over() => say!("the results are in {}", out.join(TABLE).display()),
        _ => say!("it was interrupted; the same command continues it"),
    }
    match engine {
        Engine::Cluster(it) if arguments.installed && status.has_halted() => it.uninstall()?,
        _ => {}
    }
    Ok(outcome)
}

/// Goes on from where an earlier run left the job.
async fn take_up(client: &Client, job: JobId, arguments: &Arguments) -> Result<()> {
    let mut status = client.status(job, None).await?;
    if arguments.retry && status.stopped_by.is_none() {
        status = client.act(job, Action::Retry).await?;
    }
    // A run from cron is no word from the user.
    if status.paused_itself && arguments.duration.is_none() {
        client.act(job, Action::Resume).await?;
    }
    if status.state.is_over() {
        say!(
            "the run in {} has ended already; to run the job anew, {ADVICE}",
            arguments.out.display()
        );
    }
    Ok(())
}

/// Reads the job, and refuses a folder that belongs to another.
pub fn read_for_a_cluster(job: &Path, out: &Path) -> Result<Packed> {
    let mut packed = Packed::read(job, out.canonicalize().ok().as_deref())?;
    ensure!(
        packed.spec.split != Split::Open && packed.spec.earlier_jobs().is_empty(),
        "a job with `open`, `after` or `inputs_from` needs a server: use `gleaner submit`"
    );
    packed
        .oversights
        .extend(packed.spec.webhook.take().map(|_| "only a server calls `webhook`".to_owned()));
    // These say where on a grid the job belongs.
    (packed.spec.project, packed.spec.needs.clusters) = (Name::default_project(), Vec::new());
    check_folder(out, &out.join(STATE_FOLDER), &packed.spec)?;
    Ok(packed)
}

/// The same, and refuses a job that this machine could never run.
fn read_for_this_machine(job: &Path, out: &Path, settings: &Settings) -> Result<Packed> {
    let packed = read_for_a_cluster(job, out)?;
    let (need, here) = (packed.spec.needs.resources(), settings.grant.resources());
    ensure!(here.fits(need) > 0, "a unit needs {need}, but only {here} can be used here");
    if let Some(lack) = Platform::here(packed.spec.needs.provides.clone()).lack(&packed.spec.needs)
    {
        bail!("this machine cannot run the job: {lack}");
    }
    let program = packed.spec.program();
    ensure!(!packed.program_is_absent(), "the program {program:?} is not installed here");
    Ok(packed)
}

fn spec_file(state: &Path) -> PathBuf {
    state.join("job.json")
}

/// Refuses a folder in which this job's results would mix with others, or replace them.
fn check_folder(out: &Path, state: &Path, spec: &JobSpec) -> Result<()> {
    match fs::read(spec_file(state)) {
        Ok(earlier) => ensure!(
            serde_json::from_slice::<JobSpec>(&earlier).is_ok_and(|earlier| earlier == *spec),
            "the job or its files have changed since the run in {}; {ADVICE}",
            out.display()
        ),
        Err(error) if error.kind() == io::ErrorKind::NotFound => ensure!(
            !out.join(TABLE).exists(),
            "{} is not from a run of this job; {ADVICE}",
            out.join(TABLE).display()
        ),
        Err(error) => bail!("cannot use {}: {error}", out.display()),
    }
    Ok(())
}

/// The only machine has been set aside.
fn is_stuck(status: &JobStatus) -> bool {
    !status.set_aside.is_empty() && status.units.running == 0
}

/// Returns when the job is over or stuck, or the worker has been stopped.
async fn compute(
    client: &Client,
    job: JobId,
    settings: Settings,
    departure: Departure,
) -> Result<JobStatus> {
    let worker = gleaner_worker::run(settings, Link::Direct(client.clone()), departure.clone());
    tokio::pin!(worker);
    tokio::select! {
        left = &mut worker => drop(left?),
        followed = client.follow(job, is_stuck, progress::bar()) => {
            departure.begin(Cause::NoWork);
            worker.await?;
            followed?;
        }
    }
    Ok(client.status(job, None).await?)
}

async fn write_results(client: &Client, status: &JobStatus, out: &Path) -> Result<()> {
    let (path, selection) =
        (out.join(TABLE), Selection { out: Some(out.to_owned()), ..Selection::default() });
    let mut table = durable::draft(&path)?;
    results::export(client, status, &selection, |text| table.write_all(text)).await?;
    // A draft is private, but the table is as open as its folder.
    let mode = fs::metadata(out)?.permissions().mode() & 0o666;
    table.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
    durable::publish(table, &path)?;
    let path = out.join("failed.log");
    durable::remove(&path)?;
    if status.units.failed > 0 {
        logs::write_failed(client, status.id, &mut fs::File::create(&path)?).await?;
        say!("the output of the failed units is in {}", path.display());
    }
    Ok(())
}
