//! `gleaner mpi`.

mod description;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gleaner_adapters::System;
use gleaner_protocol::mpi::{Estimate, EstimateRequest, Feasibility};
use gleaner_scavenger::mpi::here::{LoginNode, Wish};
use gleaner_workunits::job::JobFile;
use gleaner_workunits::mpi::MpiRequest;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::platform::Arch;
use gleaner_workunits::range::Range;
use gleaner_workunits::{JobId, Name, random_hex};
use serde_json::json;

use self::description::{Description, Shape};
use crate::terminal::{self, Printer, say};
use crate::{Outcome, account, submit};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Submit an ordinary MPI job, on the cluster that can start it first or on this one
    Submit(Box<Arguments>),
    /// Show when a job would start on each cluster, and whose account pays
    Estimate {
        #[command(flatten)]
        shape: Box<Shape>,
        /// The processor architecture that it needs
        #[arg(long)]
        arch: Option<Arch>,
    },
}

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "gleaner mpi submit [OPTIONS] -n RANKS --time T -- PROGRAM [ARGUMENTS]...\n       \
                            gleaner mpi submit [OPTIONS] SCRIPT [ARGUMENTS]..."
)]
pub struct Arguments {
    #[command(flatten)]
    shape: Shape,
    /// The job's name
    #[arg(long)]
    name: Option<String>,
    /// A variable for the job
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Start only when these jobs are done; with --here, the batch system's ids
    #[arg(long, value_name = "JOB", value_delimiter = ',')]
    after: Vec<String>,
    /// Start again this often after a failure, in the same folder
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// Show what would be submitted, and where, and submit nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    through: Through,
    #[command(flatten)]
    here: Here,
    /// The program and its arguments
    #[arg(last = true, value_name = "PROGRAM", required_unless_present = "script")]
    command: Vec<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Through the server")]
struct Through {
    /// Send this file or folder with the job
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<Pattern>,
    /// Bring these files back [default: all that the job writes]
    #[arg(long = "output", value_name = "GLOB")]
    outputs: Vec<Pattern>,
    /// The project whose members may see it [default: default]
    #[arg(long, value_name = "NAME", conflicts_with = "here")]
    project: Option<Name>,
    /// Run it on this cluster
    #[arg(long, value_name = "NAME", conflicts_with = "here")]
    cluster: Option<Name>,
    /// The processor architecture that it needs [default: that of its program]
    #[arg(long, conflicts_with = "here")]
    arch: Option<Arch>,
    /// Like --after, and it gets those jobs' files in inputs/JOB/
    #[arg(long, value_name = "JOB", value_delimiter = ',', conflicts_with = "here")]
    inputs_from: Vec<JobId>,
    /// Let it go elsewhere when its cluster falls silent, although it may then run twice
    #[arg(long, conflicts_with = "here")]
    may_move: bool,
    /// Call this address when the job ends or hangs
    #[arg(long, value_name = "URL", conflicts_with = "here")]
    webhook: Option<String>,
    /// Wait for the job to end; exits 0 only if it is done
    #[arg(long, conflicts_with_all = ["here", "dry_run"])]
    wait: bool,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "On a login node")]
struct Here {
    /// Submit it on this cluster, under your own account, from this folder
    #[arg(long)]
    here: bool,
    /// slurm, pbs, torque, cleo or suppz [default: the one whose commands are here]
    #[arg(long, value_name = "NAME", requires = "here", value_parser = crate::scavenger::system)]
    scheduler: Option<System>,
    /// Take [mpi] and [commands] from this scavenger's file [default: yours, if you have one]
    #[arg(long, value_name = "FILE", requires = "here")]
    config: Option<PathBuf>,
}

pub async fn run(command: Command, printer: Printer) -> Result<Outcome> {
    match command {
        Command::Estimate { shape, arch } => {
            let Description { mpi, command, .. } = Description::read(&shape, Vec::new(), &[])?;
            let request = EstimateRequest { mpi, arch, command, name: None };
            let estimates = account::client()?.estimate(&request).await?;
            printer.result(&json!(estimates), table(&estimates)?)?;
            Ok(Outcome::Success)
        }
        Command::Submit(arguments) => {
            let description =
                Description::read(&arguments.shape, arguments.command.clone(), &arguments.env)?;
            match arguments.here.here {
                true => on_this_cluster(*arguments, description, printer).await,
                false => through_the_server(*arguments, description, printer).await,
            }
        }
    }
}

async fn on_this_cluster(
    Arguments { shape, name, after, restarts, dry_run, here, through, .. }: Arguments,
    Description { mpi, command, env }: Description,
    printer: Printer,
) -> Result<Outcome> {
    let mut node = LoginNode::find(here.scheduler, here.config).await?;
    let (mpi, folder) = (Some(mpi), &std::env::current_dir()?);
    let spec =
        JobFile { name, env, mpi, retries: restarts, ..JobFile::new(command, Range::single()) };
    let submission =
        node.prepare(&Wish { spec, script: shape.script.as_deref(), after: &after, folder })?;
    terminal::warn(&submission.warnings);
    if !through.files.is_empty() || !through.outputs.is_empty() {
        say!(
            "warning: with --here all files stay in this folder, so --file and --output do nothing"
        );
    }
    if dry_run {
        let script = submission.shown();
        printer.result(&json!({ "script": script }), &script)?;
    } else {
        let id = node.submit(&submission).await?;
        printer.result(&json!({ "batch_id": id }), &id)?;
    }
    Ok(Outcome::Success)
}

async fn through_the_server(
    arguments: Arguments,
    Description { mut mpi, command, mut env }: Description,
    printer: Printer,
) -> Result<Outcome> {
    let Through { files, outputs, project, cluster, arch, inputs_from, may_move, webhook, wait } =
        arguments.through;
    mpi.may_move = may_move;
    mpi.check_for_a_server(&command)?;
    let script = mpi.batch_script()?;
    script.inherit(&mut env, |name| std::env::var(name).ok())?;
    let after = arguments.after.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
    let file_name =
        arguments.shape.script.and_then(|it| Some(it.file_name()?.to_string_lossy().into()));
    let name = arguments.name.or(script.name().map(String::from)).or(file_name);
    let (restarts, warnings) = (arguments.restarts, script.warnings);
    let request = MpiRequest {
        mpi,
        command,
        name,
        project: project.unwrap_or_else(Name::default_project),
        files,
        outputs,
        env,
        restarts,
        after,
        inputs_from,
        cluster,
        arch,
        webhook,
    };
    let mut packed = Packed::new(JobFile::from(request), &std::env::current_dir()?, None)?;
    let client = submit::client_for(&mut packed)?;
    if let Some(mpi) = packed.spec.mpi.clone().filter(|_| arguments.dry_run) {
        let (spec, name) = (&packed.spec, Some(packed.spec.title().to_owned()));
        let request =
            EstimateRequest { mpi, arch: spec.needs.arch, command: spec.command.clone(), name };
        let mut estimates = client.estimate(&request).await?;
        estimates.retain(|it| spec.needs.allows(&it.cluster));
        let best = estimates.first().and_then(|it| Some((&it.cluster, it.script.as_ref()?)));
        let script = best
            .map(|(cluster, script)| format!("\n\nOn {cluster}:\n{}", terminal::harmless(script)));
        terminal::warn(&warnings);
        packed.named.iter().for_each(|path| say!("{path} is sent too, since the job names it"));
        printer.result(&json!(estimates), table(&estimates)? + &script.unwrap_or_default())?;
        return Ok(Outcome::Success);
    }
    submit::announce(&client, client.send_job(&packed, None, &random_hex(16)).await?, wait, printer)
        .await
}

fn table(estimates: &[Estimate]) -> Result<String> {
    ensure!(
        !estimates.is_empty(),
        "there is no such cluster; on a server `gleaner cluster add` makes one, and your own queue needs its scavenger to run"
    );
    let row = |it: &Estimate| {
        let starts = match (it.verdict, it.starts_in.map(|time| time.whole_seconds())) {
            (Feasibility::Never, _) => "never".to_owned(),
            (_, None) => "unknown".to_owned(),
            (_, Some(time)) if time.millis() == 0 => "now".to_owned(),
            (_, Some(time)) => format!("in {time}"),
        };
        let payer =
            it.login.iter().cloned().chain(it.account.iter().map(|it| format!("(account {it})")));
        let [partition, reason] =
            [&it.partition, &it.reason].map(|text| text.clone().unwrap_or_default());
        [it.cluster.to_string(), starts, partition, Vec::from_iter(payer).join(" "), reason]
    };
    let heading = ["CLUSTER", "STARTS", "PARTITION", "PAID BY", "NOTE"];
    Ok(terminal::headed(heading, estimates.iter().map(row)))
}
