//! `gleaner submit`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::RangedI64ValueParser;
use gleaner_local::account::AccountQueue;
use gleaner_protocol::jobs::Submitted;
use gleaner_protocol::search::MAX_SAMPLE;
use gleaner_protocol::update::Updated;
use gleaner_transport::client::{Client, UpdateOptions};
use gleaner_workunits::job::JobFile;
use gleaner_workunits::packing::{JobSource, Packed};
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::range::Range;
use gleaner_workunits::{JobId, Name, counted, random_hex};
use serde_json::json;

use crate::progress::Goal;
use crate::target::Target;
use crate::terminal::{self, Printer, say};
use crate::{Outcome, account, job_file, progress};

#[derive(Debug, clap::Args)]
#[command(override_usage = "gleaner submit [OPTIONS] JOB.toml\n       \
                            gleaner submit [OPTIONS] SCRIPT [ARGUMENTS]...\n       \
                            gleaner submit [OPTIONS] --range RANGE -- PROGRAM [ARGUMENTS]...")]
pub struct Arguments {
    /// The job file, or an array script for Slurm or PBS
    #[arg(value_name = "JOB.toml|SCRIPT", required_unless_present_any = ["range", "command"])]
    #[arg(conflicts_with_all = ["range", "outputs", "name"])]
    job: Option<PathBuf>,
    #[command(flatten)]
    options: job_file::Options,
    /// For a script: run in this folder, or with =false in private ones [default: with no server]
    #[arg(long, requires = "job", value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    in_place: Option<bool>,
    /// Wait for the job to end; exits 0 only if it is done
    #[arg(long)]
    wait: bool,
    /// Check the job, and print its first commands and its number of units; needs no server. With
    /// --update, say how many units it would keep and run
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Take the place of this job, and keep its results for the units that have not changed
    #[arg(long, value_name = "JOB", conflicts_with = "sample")]
    update: Option<JobId>,
    /// Keep every done unit with the same parameters, though the program has changed
    #[arg(long, requires = "update")]
    keep_done: bool,
    /// Run only N units, drawn at random, then pause and estimate the whole job's cost
    #[arg(long, value_name = "N", value_parser = sample_size())]
    sample: Option<u32>,
    /// With no job file: a unit for each value, such as 1-100, 0-99:5 or 1,4,9-12
    #[arg(long, requires = "command")]
    range: Option<Range>,
    /// With a script or no job file: send this file or folder to every unit
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<Pattern>,
    /// With no job file: bring these files back
    #[arg(long = "output", value_name = "GLOB")]
    outputs: Vec<Pattern>,
    /// With no job file: the job's name
    #[arg(long)]
    name: Option<String>,
    /// With a script or no job file: its project [default: default]
    #[arg(long, value_name = "NAME")]
    project: Option<Name>,
    /// With no job file: the command, in which {index} stands for the unit's value
    #[arg(last = true, value_name = "PROGRAM")]
    command: Vec<String>,
}

pub fn sample_size() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_SAMPLE))
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<Outcome> {
    let Arguments { job, range, files, outputs, name, project, command, .. } = arguments;
    let Arguments { wait, dry_run, sample, update, keep_done, .. } = arguments;
    let mut packed = match (job, range) {
        (Some(path), _) => {
            let (in_place, is_for_a_server) = (arguments.in_place, account::own_queue()?.is_none());
            let mut source = JobSource {
                files,
                project,
                in_place,
                is_for_a_server,
                ..arguments.options.source(path)
            };
            source.arguments.extend(command);
            read(source, dry_run)?
        }
        (None, range) => {
            let job = JobFile::new(
                command,
                range.context("a command needs --range, such as --range 1-100")?,
            );
            let project = project.unwrap_or_else(Name::default_project);
            Packed::new(
                JobFile { name, project, files, outputs, ..job },
                &std::env::current_dir()?,
                None,
            )?
        }
    };
    let oversights = Vec::from_iter(packed.spec.program_is_absent().then(|| {
        format!("{:?} is not installed here; units run only where it is", packed.spec.program())
    }));
    if dry_run && update.is_none() {
        terminal::warn(packed.summary.warnings.iter().chain(&oversights));
        return rehearse(&packed, printer).map(|()| Outcome::Success);
    }
    let client = client_for(&mut packed)?;
    let Some(old) = update else {
        let submitted = client.send_job(&packed, sample, &random_hex(16)).await?;
        terminal::warn(&oversights);
        return announce(&client, submitted, wait, printer).await;
    };
    let updated = client.send_update(&packed, old, UpdateOptions { keep_done, dry_run }).await?;
    terminal::warn(&oversights);
    tell_of_update(&updated, printer)?;
    match updated.id {
        Some(id) => follow(&client, id, wait).await,
        None => Ok(Outcome::Success),
    }
}

fn read(mut source: JobSource, dry_run: bool) -> Result<Packed> {
    if !dry_run {
        job_file::ask_about_requeue(&mut source)?;
    }
    let packed = Packed::read(&source, None)?;
    terminal::warn(&packed.remarks);
    let is_for_idle_nodes = !source.is_for_a_server || !packed.spec.avoids_clusters();
    match packed.spec.check_requeue().map_err(|error| error.within(source.path.display())) {
        // It may be meant for `gleaner run`.
        Err(error) if is_for_idle_nodes && dry_run => say!("warning: {error}"),
        Err(error) if is_for_idle_nodes => return Err(error.into()),
        _ => {}
    }
    Ok(packed)
}

/// A job for the account's own queue is fitted to that.
pub fn client_for(packed: &mut Packed) -> Result<Client> {
    let Some(queue) = account::own_queue()? else { return account::server() };
    let warnings = AccountQueue::adopt(packed);
    terminal::warn(&warnings);
    queue.hindrance().inspect(|hindrance| say!("warning: {hindrance}"));
    queue.client()
}

/// The new job's number is the result, or for a dry run what it would do.
pub fn tell_of_update(updated: &Updated, printer: Printer) -> Result<()> {
    terminal::warn(&updated.warnings);
    let plan = format!("the update {}", updated.changeover);
    let Some(id) = updated.id else { return Ok(printer.result(updated, plan)?) };
    say!("{plan}");
    Ok(printer.result(updated, id)?)
}

/// Each unit's line can be tried in a shell.
fn rehearse(Packed { spec, first, summary, named, .. }: &Packed, printer: Printer) -> Result<()> {
    let (mut commands, mut env, mut lines) = (Vec::new(), Vec::new(), Vec::new());
    for (index, unit) in first {
        let (variables, mut line) = (spec.telling_variables(*index, unit), String::new());
        for (name, value) in &variables {
            line += &format!("{name}={} ", shlex::try_quote(value)?);
        }
        lines.push(line + &shlex::try_join(unit.command.iter().map(String::as_str))?);
        commands.push(&unit.command);
        env.push(variables);
    }
    lines.extend((summary.units > lines.len() as i64).then(|| "…".to_owned()));
    lines
        .extend(named.iter().map(|path| format!("{path} is sent too, since the command names it")));
    lines.extend(spec.place.iter().map(|place| format!("units run in place, in {}", place.folder)));
    if !summary.variables.is_empty() {
        lines.push(format!("the cubes fix the variables {:?}", summary.variables));
    }
    lines.push(counted(summary.units, "unit"));
    let value = json!({ "units": summary.units, "params": summary.names, "commands": commands, "env": env });
    Ok(printer.result(&value, lines.join("\n"))?)
}

pub async fn announce(
    client: &Client,
    job: Submitted,
    wait: bool,
    printer: Printer,
) -> Result<Outcome> {
    terminal::warn(&job.warnings);
    printer.result(&json!({ "id": job.id }), job.id)?;
    follow(client, job.id, wait).await
}

async fn follow(client: &Client, job: JobId, wait: bool) -> Result<Outcome> {
    if !wait {
        return Ok(Outcome::Success);
    }
    progress::follow(client, (&Target::Job(job), job), Goal::SampleOrJob, Printer { json: false })
        .await
}
