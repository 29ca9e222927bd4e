//! `gleaner run`: a server and a worker in this process, with their state beside the results.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gleaner_link::client::Client;
use gleaner_link::jobs::JobStatus;
use gleaner_link::{Token, durable};
use gleaner_server::{DEFAULT_LEASE_TIME, Options, Server, admin_token_file};
use gleaner_worker::{Cause, Departure, Settings};
use gleaner_workunits::ids::{JobId, Name};
use gleaner_workunits::job::JobSpec;
use tokio_util::sync::CancellationToken;

use crate::results::{self, Selection};
use crate::submit::Packed;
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
    #[command(flatten)]
    machine: worker::Machine,
}

pub async fn run(Arguments { job, out, machine }: &Arguments, printer: Printer) -> Result<Outcome> {
    terminal::log_warnings_only();
    let (settings, state) = (machine.settings(), out.join(STATE_FOLDER));
    let packed = read(job, out, &settings)?;
    let is_new = !state.exists();
    check_folder(out, &state, &packed.spec)?;

    let departure = Departure::on_signals()?;
    fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    let listen = "127.0.0.1:0".to_owned();
    let options = Options { data: state.clone(), listen, lease_time: DEFAULT_LEASE_TIME };
    let server = Server::open(&options).await?;
    server.dismiss_workers().await?;
    let url = format!("http://{}", server.address()?).parse()?;
    let client = Client::new(url, Token::read(&admin_token_file(&state))?)?;
    let shutdown = CancellationToken::new();
    let serving = tokio::spawn(server.serve(shutdown.clone()));

    let work = async {
        let id = packed.send(&client, "run").await?;
        durable::write(&spec_file(&state), serde_json::to_vec(&packed.spec)?)?;
        if client.status(id, None).await?.state.is_over() {
            say!("the run in {} has ended already; to run the job anew, {ADVICE}", out.display());
        }
        let status = compute(&client, id, settings, departure).await?;
        if !is_stuck(&status) || status.units.done + status.units.failed > 0 {
            write_results(&client, &status, out).await?;
        }
        anyhow::Ok(status)
    };
    let status = work.await;
    shutdown.cancel();
    serving.await??;

    let status = status?;
    if let Some(fault) = status.set_aside.first() {
        if is_new && !out.join(TABLE).exists() {
            // Nothing is worth keeping, and the mended job would be refused as another one.
            let _ = fs::remove_dir_all(&state).and_then(|()| fs::remove_dir(out));
        }
        bail!("{}", fault.reason);
    }
    let outcome = progress::conclude(&status, printer)?;
    match status.state.is_over() {
        true => say!("the results are in {}", out.join(TABLE).display()),
        false => say!("it was interrupted; the same command continues it"),
    }
    Ok(outcome)
}

/// Reads the job, and refuses one that this machine could never run.
fn read(job: &Path, out: &Path, settings: &Settings) -> Result<Packed> {
    let out = out.canonicalize().ok();
    let mut packed = Packed::read(job, out.as_deref())?;
    // These say where on a grid the job belongs.
    (packed.spec.project, packed.spec.needs.clusters) = (Name::default_project(), Vec::new());
    let (need, here) = (packed.spec.needs.resources(), settings.grant.resources());
    ensure!(here.fits(need) > 0, "a unit needs {need}, but only {here} can be used here");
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
    let worker = gleaner_worker::run(settings, client.clone(), departure.clone());
    tokio::pin!(worker);
    tokio::select! {
        left = &mut worker => drop(left?),
        followed = progress::wait_until(client, job, is_stuck) => {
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
    results::export(client, status.id, &selection, |text| table.write_all(text)).await?;
    // A draft is private, but the table is as open as its folder.
    let mode = fs::metadata(out)?.permissions().mode() & 0o666;
    table.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
    durable::publish(table, &path)?;
    if status.units.failed > 0 {
        let path = out.join("failed.log");
        logs::write_failed(client, status.id, &mut fs::File::create(&path)?).await?;
        say!("the output of the failed units is in {}", path.display());
    }
    Ok(())
}
