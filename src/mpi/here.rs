//! `gleaner mpi submit --here`: under the person's own account, with no server.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gleaner_adapters::command::Commands;
use gleaner_adapters::{MpiJob, Settings, System};
use gleaner_scavenger::config::{Config, Site};
use gleaner_scavenger::mpi::{self, Script, Supervision};
use gleaner_workunits::ids::random_hex;
use gleaner_workunits::job::JobFile;
use gleaner_workunits::mpi::{Directives, Family};
use gleaner_workunits::range::Range;
use serde_json::json;

use super::Arguments;
use super::description::Description;
use crate::terminal::{Printer, say};

/// PBS, Cleo and SUPPZ pass no variables on, and a job would find neither its MPI nor its libraries.
const SEARCH_PATHS: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "On a login node")]
pub struct Options {
    /// Submit it on this cluster, under your own account, from this folder
    #[arg(long)]
    pub here: bool,
    /// slurm, pbs, torque, cleo or suppz [default: the one whose commands are here]
    #[arg(long, value_name = "NAME", requires = "here", value_parser = crate::scavenger::system)]
    scheduler: Option<System>,
    /// Take [mpi] and [commands] from this scavenger's file [default: yours, if you have one]
    #[arg(long, value_name = "FILE", requires = "here")]
    config: Option<PathBuf>,
}

impl Options {
    async fn cluster(&self) -> Result<(System, Commands, mpi::Settings)> {
        let file = self.config.clone().or(Config::default_path().ok().filter(|it| it.exists()));
        if let Some(config) = file.as_deref().map(Config::load_alone).transpose()? {
            return Ok((self.scheduler.unwrap_or(config.scheduler), config.commands(), config.mpi));
        }
        let commands = Commands::new(Site::load()?.commands);
        let system =
            if self.scheduler.is_some() { self.scheduler } else { System::detect(&commands).await };
        let system = system
            .context("found no batch system on the PATH; load its module, or give --scheduler")?;
        Ok((system, commands, mpi::Settings::default()))
    }
}

/// What every system takes for a name, and none for a placeholder's.
fn plain_name(title: &str) -> String {
    let name: String =
        title.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).take(15).collect();
    if name.starts_with(char::is_alphabetic) { name } else { format!("j{name:.14}") }
}

fn check(arguments: &Arguments, description: &Description, family: Family) -> Result<()> {
    description.mpi.check_for(family).context("this cluster cannot run it")?;
    let is_id = |id: &String| {
        !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric() || "._-[]".contains(c))
    };
    ensure!(arguments.after.iter().all(is_id), "--after takes the batch system's ids of jobs");
    ensure!(
        family.runs_once() || (arguments.after.is_empty() && arguments.restarts == 0),
        "on this system, --after and --restarts work only through the server"
    );
    if family == Family::Cleo && description.mpi.nodes.is_some() {
        say!("warning: Cleo counts only processors, so --nodes is left out");
    }
    Ok(())
}

/// The lines that Gleaner adds come last, and so would undo the script's own.
fn defer_to(script: &Directives, job: &mut MpiJob, arguments: &Arguments) -> Result<()> {
    let Arguments { shape, after, restarts, .. } = arguments;
    if shape.account.is_none() && script.leaves(&["#SBATCH -A", "#SBATCH --account", "#PBS -A"]) {
        job.account = None;
    }
    if shape.partition.is_none() && script.leaves(&["#SBATCH -p", "#SBATCH --partition", "#PBS -q"])
    {
        job.partition = None;
    }
    if shape.gpus.is_none() && script.leaves(&["#SBATCH --gres", "#SBATCH --gpus-per-node"]) {
        job.node_gpus = 0;
    }
    ensure!(
        after.is_empty()
            || !script.leaves(&["#SBATCH -d", "#SBATCH --dependency", "#PBS -W depend"]),
        "the script has a dependency of its own; give all there, or all with --after"
    );
    ensure!(
        (*restarts == 0 && shape.pulse.is_none()) || !script.leaves(&["#SBATCH --signal=B"]),
        "with --restarts or --pulse, the script would not get its `--signal`"
    );
    Ok(())
}

pub async fn submit(
    arguments: &Arguments,
    mut description: Description,
    printer: Printer,
) -> Result<()> {
    let (system, commands, settings) = arguments.here.cluster().await?;
    let (family, folder) = (mpi::family(system), std::env::current_dir()?);
    check(arguments, &description, family)?;
    let native = description.carry_over_to(Some(family))?;
    for name in SEARCH_PATHS.into_iter().filter(|_| family != Family::Slurm) {
        if let Ok(value) = std::env::var(name) {
            description.env.entry(name.to_owned()).or_insert(value);
        }
    }
    let Description { mpi, command, name, env, script } = description;
    let (name, mpi) = (arguments.name.clone().or(name), Some(mpi));
    let spec = JobFile { name, env, mpi, ..JobFile::new(command, Range::single()) };
    spec.check_env()?;
    let (mpi, program) = (spec.mpi.clone().unwrap_or_default(), spec.program());
    ensure!(
        !program.contains('/') || folder.join(program).is_file(),
        "there is no program {program:?}"
    );

    let (after, job) = (arguments.after.clone(), settings.job(plain_name(spec.title()), &mpi));
    let (mut job, is_at_home) =
        (MpiJob { after, is_personal: true, ..job }, script.family == Some(family));
    if is_at_home {
        defer_to(&script, &mut job, arguments)?;
    }
    let has_a_folder =
        is_at_home && script.leaves(&["#SBATCH -D", "#SBATCH --chdir", "#PBS -d", "#PBS -w"]);
    let supervision = match arguments.restarts {
        0 if is_at_home && mpi.pulse.is_none() => Supervision::None,
        restarts => Supervision::Itself { restarts },
    };
    let mut batch = system.open(Settings { commands, ..Settings::default() });
    let script = Script {
        system,
        // The later of two directives counts.
        header: native + &batch.mpi_header(&job),
        job: &job,
        mpi: &mpi,
        command: &spec.command,
        env: &spec.env,
        launcher: settings.launcher(&mpi, family)?,
        prologue: &settings.prologue,
        folder: &folder,
        enters_folder: !has_a_folder,
        title: spec.title(),
        supervision,
    };
    let text = script.text()?;
    if arguments.dry_run {
        return Ok(printer.result(&json!({ "script": text }), &text)?);
    }

    let path = folder.join(format!("{}-{}", job.name, random_hex(3)));
    let file = File::options().write(true).create_new(true).mode(0o700).open(&path);
    file.and_then(|mut it| it.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))?;
    let id = batch.submit_mpi(&job, &path).await;
    // Slurm and PBS have taken a copy. The others run this file, even after an error.
    if family.runs_once() {
        let _ = std::fs::remove_file(path);
    }
    let id = id?;
    Ok(printer.result(&json!({ "batch_id": id }), &id)?)
}
