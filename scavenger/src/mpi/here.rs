//! An MPI job that a person submits on a login node, under their own account and with no server.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gleaner_adapters::command::Commands;
use gleaner_adapters::{BatchSystem, MpiJob, System};
use gleaner_workunits::job::JobFile;
use gleaner_workunits::mpi::{Directives, Mpi, SchedulerFamily};
use gleaner_workunits::{Invalid, invalid, random_hex};

use super::{Script, Settings, Supervision, family};
use crate::Error;
use crate::config::{Config, Site};

/// PBS, Cleo and SUPPZ pass no variables on, and a job would find neither its MPI nor its libraries.
const SEARCH_PATHS: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];

pub struct LoginNode {
    system: System,
    batch: Box<dyn BatchSystem>,
    settings: Settings,
}

pub struct Request<'a> {
    /// Its `retries` are its restarts.
    pub spec: JobFile,
    pub script: Directives,
    /// The script's directives that only this system understands.
    pub native: String,
    /// The batch system's ids.
    pub after: Vec<String>,
    /// The GPUs were given as an option, which goes before the script's directive.
    pub overrides_gpus: bool,
    pub folder: &'a Path,
}

impl LoginNode {
    /// `file` is a scavenger's, from which `[mpi]` and `[commands]` are taken.
    pub async fn find(system: Option<System>, file: Option<PathBuf>) -> Result<Self, Invalid> {
        let file = file.or(Config::default_path().ok().filter(|it| it.exists()));
        let (system, commands, settings) =
            match file.as_deref().map(Config::load_alone).transpose()? {
                Some(config) => (system.or(Some(config.scheduler)), config.commands(), config.mpi),
                None => (system, Commands::new(Site::load().commands), Settings::default()),
            };
        let system = if system.is_some() { system } else { System::detect(&commands).await };
        let system = system.ok_or_else(|| {
            invalid!("found no batch system on the PATH; load its module, or give --scheduler")
        })?;
        let batch = system.open(gleaner_adapters::Settings { commands, ..Default::default() });
        Ok(Self { system, batch, settings })
    }

    /// Refuses what this kind of system cannot do, and gives the kind.
    pub fn admit(
        &self,
        mpi: &Mpi,
        after: &[String],
        restarts: u32,
    ) -> Result<SchedulerFamily, Invalid> {
        let family = family(self.system);
        mpi.check_for(family).map_err(|error| error.within("this cluster cannot run it"))?;
        let is_id = |id: &String| {
            !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric() || "._-[]".contains(c))
        };
        if !after.iter().all(is_id) {
            Err(invalid!("--after takes the batch system's ids of jobs"))
        } else if !family.runs_once() && (!after.is_empty() || restarts > 0) {
            Err(invalid!("on this system, --after and --restarts work only through the server"))
        } else {
            Ok(family)
        }
    }

    /// Gives the job as an adapter takes it, and its batch script.
    pub fn prepare(&self, mut request: Request) -> Result<(MpiJob, String), Invalid> {
        let (family, settings) = (family(self.system), &self.settings);
        for name in SEARCH_PATHS.into_iter().filter(|_| family != SchedulerFamily::Slurm) {
            if let Ok(value) = std::env::var(name) {
                request.spec.env.entry(name.to_owned()).or_insert(value);
            }
        }
        let Request { spec, script, native, after, folder, .. } = &request;
        spec.check_env()?;
        let (mpi, program) = (spec.mpi.clone().unwrap_or_default(), spec.program());
        if program.contains('/') && !folder.join(program).is_file() {
            return Err(invalid!("there is no program {program:?}"));
        }

        let job = settings.job(plain_name(spec.title()), &mpi);
        let mut job = MpiJob { after: after.clone(), is_personal: true, ..job };
        let is_at_home = script.family == Some(family);
        if is_at_home {
            defer_to_the_script(&request, &mpi, &mut job)?;
        }
        let has_a_folder =
            is_at_home && script.leaves(&["#SBATCH -D", "#SBATCH --chdir", "#PBS -d", "#PBS -w"]);
        let script = Script {
            system: self.system,
            // The later of two directives counts.
            header: native.clone() + &self.batch.mpi_header(&job),
            job: &job,
            mpi: &mpi,
            command: &spec.command,
            env: &spec.env,
            launcher: settings.launcher(&mpi, family)?,
            prologue: &settings.prologue,
            folder,
            enters_folder: !has_a_folder,
            title: spec.title(),
            supervision: match spec.retries {
                0 if is_at_home && mpi.pulse.is_none() => Supervision::None,
                restarts => Supervision::Itself { restarts },
            },
        };
        script.text().map(|text| (job.clone(), text))
    }

    /// Gives the batch system's id.
    pub async fn submit(
        &mut self,
        job: &MpiJob,
        text: &str,
        folder: &Path,
    ) -> Result<String, Error> {
        let path = folder.join(format!("{}-{}", job.name, random_hex(3)));
        let file = File::options().write(true).create_new(true).mode(0o700).open(&path);
        file.and_then(|mut it| it.write_all(text.as_bytes()))
            .map_err(|error| invalid!("cannot write {}: {error}", path.display()))?;
        let id = self.batch.submit_mpi(job, &path).await;
        // Slurm and PBS have taken a copy. The others run this file, even after an error.
        if family(self.system).runs_once() {
            let _ = std::fs::remove_file(path);
        }
        Ok(id?)
    }
}

/// What every system takes for a name, and none for a placeholder's.
fn plain_name(title: &str) -> String {
    let name: String =
        title.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).take(15).collect();
    if name.starts_with(char::is_alphabetic) { name } else { format!("j{name:.14}") }
}

/// The lines that Gleaner adds come last, and so would undo the script's own.
fn defer_to_the_script(request: &Request, mpi: &Mpi, job: &mut MpiJob) -> Result<(), Invalid> {
    let has = |starts: &[&str]| request.script.leaves(starts);
    if mpi.account.is_none() && has(&["#SBATCH -A", "#SBATCH --account", "#PBS -A"]) {
        job.account = None;
    }
    if mpi.partition.is_none() && has(&["#SBATCH -p", "#SBATCH --partition", "#PBS -q"]) {
        job.partition = None;
    }
    if !request.overrides_gpus && has(&["#SBATCH --gres", "#SBATCH --gpus-per-node"]) {
        job.node_gpus = 0;
    }
    if !job.after.is_empty() && has(&["#SBATCH -d", "#SBATCH --dependency", "#PBS -W depend"]) {
        Err(invalid!("the script has a dependency of its own; give all there, or all with --after"))
    } else if (request.spec.retries > 0 || mpi.pulse.is_some()) && has(&["#SBATCH --signal=B"]) {
        Err(invalid!("with --restarts or --pulse, the script would not get its `--signal`"))
    } else {
        Ok(())
    }
}
