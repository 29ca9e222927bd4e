//! `gleaner submit`: reads a job, packs its files and sends both.

use std::fs::File;
use std::io::{BufWriter, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gleaner_link::client::{self, BlobSource, Client};
use gleaner_link::jobs::Submitted;
use gleaner_workunits::ids::{JobId, random_hex};
use gleaner_workunits::job::{JobFile, JobSpec};
use gleaner_workunits::pattern::{Found, Kind, Pattern};
use gleaner_workunits::platform::Arch;
use gleaner_workunits::range::Range;
use gleaner_workunits::{bundle, digest, toml_file};
use tempfile::NamedTempFile;

use crate::terminal::{Printer, say};
use crate::{Outcome, account, progress};

/// How long a transfer that has begun waits for a server that has gone away.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
#[command(override_usage = "gleaner submit [OPTIONS] JOB.toml\n       \
                            gleaner submit [OPTIONS] --range RANGE -- PROGRAM [ARGUMENTS]...")]
pub struct Arguments {
    /// The job file
    #[arg(value_name = "JOB.toml", required_unless_present_any = ["range", "command"])]
    #[arg(conflicts_with_all = ["range", "command", "files", "outputs", "name"])]
    job: Option<PathBuf>,
    /// Wait for the job to end; exits 0 only if it is done
    #[arg(long)]
    wait: bool,
    /// With no job file: a unit for each value, such as 1-100, 0-99:5 or 1,4,9-12
    #[arg(long, requires = "command")]
    range: Option<Range>,
    /// With no job file: send this file or folder to every unit
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<Pattern>,
    /// With no job file: bring these files back
    #[arg(long = "output", value_name = "GLOB")]
    outputs: Vec<Pattern>,
    /// With no job file: the job's name
    #[arg(long)]
    name: Option<String>,
    /// With no job file: the command, in which {index} stands for the unit's value
    #[arg(last = true, value_name = "PROGRAM")]
    command: Vec<String>,
}

/// A job that has passed every check that needs no server.
pub struct Packed {
    pub spec: JobSpec,
    bundle: Option<(BlobSource, NamedTempFile)>,
}

impl Packed {
    /// `skip` is a folder that is never among the job's files.
    pub fn read(path: &Path, skip: Option<&Path>) -> Result<Self> {
        let folder = std::path::absolute(path)?.with_file_name("");
        Self::new(toml_file::read(path)?, &folder, skip).with_context(|| path.display().to_string())
    }

    pub fn new(mut job: JobFile, folder: &Path, skip: Option<&Path>) -> Result<Self> {
        job.check()?;
        let (found, program) = (find_files(&job, folder, skip)?, job.own_program()?);
        if let Some(program) = &program {
            let mut start = Vec::new();
            File::open(folder.join(program))?.take(20).read_to_end(&mut start)?;
            job.needs.arch = job.needs.arch.or(Arch::of_program(&start));
        }
        if found.is_empty() {
            return Ok(Self { spec: job.with_files(Vec::new()), bundle: None });
        }
        let file = NamedTempFile::new().context("cannot pack the job's files")?;
        bundle::pack(folder, &found, program.as_ref(), BufWriter::new(file.as_file()))?;
        let (digest, size) = digest::measure(file.reopen()?)?;
        let source = BlobSource { digest, size, path: file.path().to_owned(), offset: 0 };
        Ok(Self { spec: job.with_files(vec![digest]), bundle: Some((source, file)) })
    }

    /// Whether the job relies on an installed program that this machine lacks.
    pub fn program_is_absent(&self) -> bool {
        let (spec, path) = (&self.spec, std::env::var("PATH").ok());
        let installed = !spec.program_varies() && matches!(spec.own_program(), Ok(None));
        installed
            && spec.needs.provides.is_empty()
            && which::which_in(spec.program(), spec.env.get("PATH").or(path.as_ref()), "/").is_err()
    }

    /// Sending again with the same `key` gives the same job.
    pub async fn send(&self, client: &Client, key: &str) -> Result<JobId> {
        // A wrong address or token is reported at once; only a transfer under way is patient.
        client.identity().await?;
        if let Some((source, _)) = &self.bundle {
            client::persist(PATIENCE, || client.upload(source)).await?;
        }
        Ok(client::persist(PATIENCE, || client.submit(&self.spec, key)).await?)
    }
}

/// What `files` names, and the job's own program even if it is not named.
fn find_files(job: &JobFile, folder: &Path, skip: Option<&Path>) -> Result<Found> {
    let mut all = Found::new();
    for pattern in &job.files {
        let mut found = pattern.find(folder, skip).context("files")?;
        if found.is_empty() {
            bail!("files: there is no {:?} in {}", pattern.as_str(), folder.display());
        }
        all.append(&mut found);
    }
    if let Some(program) = job.own_program()? {
        let mut found = program.as_str().parse::<Pattern>()?.find(folder, skip)?;
        if found.get(&program) != Some(&Kind::File) {
            bail!("there is no program {:?} in {}", job.program(), folder.display());
        }
        all.append(&mut found);
    } else if all.keys().any(|file| file.as_str() == job.program())
        && which::which(job.program()).is_err()
    {
        bail!("command: write \"./{}\" to run the job's own file of that name", job.program());
    }
    Ok(all)
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<Outcome> {
    let Arguments { job, wait, range, files, outputs, name, command } = arguments;
    let packed = match (job, range) {
        (Some(path), _) => Packed::read(&path, None)?,
        (None, range) => {
            let job = JobFile::new(
                command,
                range.context("a command needs --range, such as --range 1-100")?,
            );
            Packed::new(JobFile { name, files, outputs, ..job }, &std::env::current_dir()?, None)?
        }
    };
    let client = account::client()?;
    let id = packed.send(&client, &random_hex(16)).await?;
    if packed.program_is_absent() {
        let program = packed.spec.program();
        say!("warning: {program:?} is not installed here; units run only where it is");
    }
    printer.result(&Submitted { id }, id)?;
    if !wait {
        return Ok(Outcome::Success);
    }
    progress::follow(&client, id, Printer { json: false }).await
}
