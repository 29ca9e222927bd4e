//! The file that describes a job, and what the command line adds to it.

use std::path::{Path, PathBuf};

use super::Result;
use crate::job::JobFile;
use crate::mpi::{ArrayScript, BatchScript, Tasks};
use crate::pattern::Pattern;
use crate::{Name, invalid, toml_file};

#[derive(Debug, Clone, Default)]
pub struct JobSource {
    /// A job file, or an array script.
    pub path: PathBuf,
    pub requeue: bool,
    /// The rest is only for a script.
    pub in_place: Option<bool>,
    pub array: Option<Tasks>,
    pub arguments: Vec<String>,
    pub files: Vec<Pattern>,
    pub project: Option<Name>,
    /// Its nodes may not have this machine's disks, and do not get this shell's variables.
    pub is_for_a_server: bool,
}

pub struct Written {
    pub job: JobFile,
    /// Where its paths start.
    pub folder: PathBuf,
    pub remarks: Vec<String>,
}

fn is_a_script(path: &Path, text: &str) -> bool {
    path.extension().is_none_or(|end| end != "toml")
        && (text.starts_with("#!") || BatchScript::has_directives(text))
}

/// What a job file's text says. `requeue` is given beside it.
pub fn job_of(text: &str, requeue: bool) -> Result<JobFile> {
    let mut job = JobFile::parse(text)?.of_units()?;
    job.requeue |= requeue;
    // A failed attempt has half done its work too.
    if job.runs_once() && !text.parse().is_ok_and(|keys: toml::Table| keys.contains_key("retries"))
    {
        job.retries = 0;
    }
    Ok(job)
}

impl JobSource {
    pub fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn read(&self) -> Result<Written> {
        let text = toml_file::script_of(&self.path)?;
        let written = match is_a_script(&self.path, &text) {
            true => self.script(&text),
            false => self.job_file(&text.replace('\r', "\n")),
        };
        written.map_err(|error| error.within(self.path.display()))
    }

    fn job_file(&self, text: &str) -> Result<Written> {
        if self.array.is_some()
            || self.project.is_some()
            || !self.arguments.is_empty()
            || !self.files.is_empty()
            || self.in_place.is_some()
        {
            return Err(invalid!(
                "arguments, --array, --file, --project and --in-place cannot be used with a job file, which has keys for them"
            ));
        }
        let job = job_of(text, self.requeue)?;
        let path = std::path::absolute(&self.path).map_err(|error| invalid!("{error}"))?;
        Ok(Written { job, folder: path.with_file_name(""), remarks: Vec::new() })
    }

    /// As under `sbatch`, it works in the current folder, wherever its own file is.
    fn script(&self, text: &str) -> Result<Written> {
        let (script, name) = (ArrayScript::read(text)?, self.path.file_name().unwrap_or_default());
        let (mut job, mut remarks) =
            script.job(&name.to_string_lossy(), &self.arguments, self.array.clone())?;
        let outside =
            script.place_outside().filter(|_| self.is_for_a_server && self.in_place.is_none());
        job.in_place = self.in_place.unwrap_or(!self.is_for_a_server || outside.is_some());
        remarks.extend(outside.map(|place| {
            format!("the script names {place:?}, outside its folder, so it runs in place; if it only reads there, give --in-place=false")
        }));
        (job.requeue, job.files) = (job.requeue || self.requeue, self.files.clone());
        job.project = self.project.clone().unwrap_or(job.project);
        if job.in_place {
            script.check_logs(&job)?;
        } else {
            job.outputs = vec![".".parse()?];
        }
        if self.is_for_a_server {
            script.inherit(&mut job.env)?;
        }
        let folder = std::env::current_dir()
            .map_err(|error| invalid!("cannot find the current folder: {error}"))?;
        Ok(Written { job, folder, remarks })
    }
}
