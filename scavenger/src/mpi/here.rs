//! An MPI job that a person submits on a login node, under their own account and with no server.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gleaner_adapters::command::Commands;
use gleaner_adapters::{BatchSystem, MpiJob, System};
use gleaner_workunits::job::JobFile;
use gleaner_workunits::mpi::{Mpi, Request, SchedulerFamily, Terms, job_name};
use gleaner_workunits::{Invalid, Span, invalid, random_hex};

use super::{Settings, Supervision, Wrapper, family};
use crate::Error;
use crate::config::{Config, Site};

/// PBS, Cleo and SUPPZ pass no variables on, and a job would find neither its MPI nor its libraries.
const SEARCH_PATHS: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];

pub struct LoginNode {
    family: SchedulerFamily,
    batch: Box<dyn BatchSystem>,
    settings: Settings,
}

pub struct Wish<'a> {
    /// Its `retries` are its restarts, and it has a name only if that was given as an option.
    pub spec: JobFile,
    pub script: Option<&'a Path>,
    /// The batch system's ids.
    pub after: &'a [String],
    pub folder: &'a Path,
}

/// All that the batch system will be given.
pub struct Submission {
    job: MpiJob,
    text: String,
    source: Source,
    /// The submit command as a comment, where it has options that the text does not show.
    remark: Option<String>,
    pub warnings: Vec<String>,
}

enum Source {
    /// The person's own file.
    Script(PathBuf),
    /// The name for its file, which a job with no other gets.
    Wrapper(String),
}

impl Submission {
    pub fn shown(&self) -> String {
        let remark = self.remark.iter().map(|remark| format!("\n{remark}"));
        self.text.clone() + &String::from_iter(remark)
    }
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
        Ok(Self { family: family(system), batch, settings })
    }

    fn check(&self, Wish { spec, after, folder, .. }: &Wish, mpi: &Mpi) -> Result<(), Invalid> {
        // A script's own system has a time limit for those that give none.
        let needs_no_time = mpi.batch_script()?.is_for(self.family);
        let time = if needs_no_time { mpi.time.max(Span::from_secs(1)) } else { mpi.time };
        Mpi { time, ..mpi.clone() }.check()?;
        spec.check_env()?;
        let is_id = |id: &String| {
            !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric() || "._-[]".contains(c))
        };
        let program = spec.program();
        if !after.iter().all(is_id) {
            Err(invalid!("--after takes the batch system's ids of jobs"))
        } else if !self.family.runs_once() && (!after.is_empty() || spec.retries > 0) {
            Err(invalid!("on this system, --after and --restarts work only through the server"))
        } else if program.contains('/') && !folder.join(program).is_file() {
            Err(invalid!("there is no program {program:?}"))
        } else {
            Ok(())
        }
    }

    pub fn prepare(&self, wish: &Wish) -> Result<Submission, Invalid> {
        let (Self { family, settings, .. }, Wish { spec, after, folder, .. }) = (self, wish);
        let mpi = spec.mpi.clone().unwrap_or_default();
        self.check(wish, &mpi)?;
        let script = mpi.batch_script()?;
        let file_name = wish.script.and_then(Path::file_name).and_then(|name| name.to_str());
        let title = spec.name.as_deref().or(script.name()).or(file_name).unwrap_or(spec.title());
        let terms = Terms { name: spec.name.as_deref(), after, ..settings.terms(*family, title) };
        let request = Request::new(&mpi, &terms)?;

        let (mut env, own) = (spec.env.clone(), |name: &str| std::env::var(name).ok());
        if !request.is_own {
            // Slurm passes all variables on by itself.
            let named = HashSet::<_>::from_iter(script.inherited());
            let is_lost = |name: &str| *family != SchedulerFamily::Slurm || named.contains(name);
            script.inherit(&mut env, |name| own(name).filter(|_| is_lost(name)))?;
        }
        for name in SEARCH_PATHS.into_iter().filter(|_| *family != SchedulerFamily::Slurm) {
            let value = own(name).filter(|_| !env.contains_key(name) && !script.exports(name));
            env.extend(value.map(|value| (name.to_owned(), value)));
        }
        let job = MpiJob { is_personal: true, ..super::job(&mpi, &terms, &request, folder) };
        let wrapper = Wrapper {
            family: *family,
            request: &request,
            remark: self.batch.mpi_remark(&job),
            mpi: &mpi,
            command: &spec.command,
            env: &env,
            launcher: settings.launcher(&mpi, *family)?,
            prologue: &settings.prologue,
            folder,
            title,
            supervision: Supervision::Itself { restarts: spec.retries },
        };
        // `sbatch` would refuse one that had to be mended as it was read.
        let is_intact = |path: &PathBuf| {
            script.text.starts_with("#!")
                && path.is_file()
                && fs::read(path).is_ok_and(|bytes| bytes == script.text.as_bytes())
        };
        let path = wish.script.and_then(|path| std::path::absolute(path).ok());
        let (text, source) = match path.filter(|it| wrapper.is_needless() && is_intact(it)) {
            Some(path) => (script.text.to_owned(), Source::Script(path)),
            None => (wrapper.text()?, Source::Wrapper(file_name.unwrap_or(title).to_owned())),
        };
        let has_options = family.runs_once() && !request.options.is_empty();
        let remark = has_options.then(|| request.command_line(*family));
        let mut warnings = [script.warnings, request.warnings].concat();
        if *family == SchedulerFamily::Cleo && mpi.nodes.is_some() {
            warnings.push("Cleo counts only processors, so --nodes is left out".to_owned());
        }
        Ok(Submission { job, text, source, remark, warnings })
    }

    /// Gives the batch system's id.
    pub async fn submit(&mut self, submission: &Submission) -> Result<String, Error> {
        let Submission { job, text, source, .. } = submission;
        let name = match source {
            Source::Script(path) => return Ok(self.batch.submit_mpi(job, path).await?),
            Source::Wrapper(name) => name,
        };
        // Slurm and PBS take a copy. The others run this file, even after an error.
        let temporary = tempfile::tempdir().map_err(crate::about(std::env::temp_dir()))?;
        let path = match self.family {
            SchedulerFamily::Slurm => temporary.path().join(name.replace('/', "_")),
            family if family.runs_once() => temporary.path().join(job_name(name)),
            _ => job.folder.join(format!(
                "{:.15}-{}",
                job_name(name).replace('.', "_"),
                random_hex(3)
            )),
        };
        write_new(&path, text).map_err(crate::about(&path))?;
        Ok(self.batch.submit_mpi(job, &path).await?)
    }
}

fn write_new(path: &Path, text: &str) -> io::Result<()> {
    File::options().write(true).create_new(true).mode(0o700).open(path)?.write_all(text.as_bytes())
}
