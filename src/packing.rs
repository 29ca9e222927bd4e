//! From a job file to a spec and its blobs, with every check that needs no server.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufWriter, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gleaner_link::client::{self, BlobSource, Client};
use gleaner_link::jobs::Submitted;
use gleaner_workunits::digest::{self, Digest};
use gleaner_workunits::files::{InnerPath, MAX_BLOB};
use gleaner_workunits::ids::UnitIndex;
use gleaner_workunits::job::{Invocation, JobFile, JobSpec};
use gleaner_workunits::params::Params;
use gleaner_workunits::pattern::{Found, Kind, Pattern};
use gleaner_workunits::platform::Arch;
use gleaner_workunits::split::{self, Holds, Listed, Source, Survey};
use gleaner_workunits::{Invalid, bundle};
use tempfile::NamedTempFile;

/// How long a transfer that has begun waits for a server that has gone away.
pub const PATIENCE: Duration = Duration::from_secs(60);
const UNITS_SHOWN: usize = 10;

pub struct Packed {
    pub spec: JobSpec,
    pub survey: Survey,
    /// What its first units would run.
    pub first: Vec<Invocation>,
    /// About what is here and is not sent, which the server cannot know.
    pub oversights: Vec<String>,
    blobs: Blobs,
}

#[derive(Default)]
struct Blobs {
    sources: HashMap<Digest, BlobSource>,
    bundles: Vec<NamedTempFile>,
}

impl Blobs {
    fn add(&mut self, path: &Path) -> Result<Digest> {
        let unreadable = || format!("cannot read {}", path.display());
        let about = path.metadata().with_context(unreadable)?;
        ensure!(about.is_file(), "{} is not a file", path.display());
        ensure!(about.len() <= MAX_BLOB.0, "{} is over {MAX_BLOB}", path.display());
        let (digest, size) = File::open(path).and_then(digest::measure).with_context(unreadable)?;
        self.sources.insert(digest, BlobSource { digest, size, path: path.to_owned(), offset: 0 });
        Ok(digest)
    }

    fn pack(
        &mut self,
        folder: &Path,
        found: &Found,
        program: Option<&InnerPath>,
    ) -> Result<Digest> {
        let file = NamedTempFile::new().context("cannot pack the job's files")?;
        bundle::pack(folder, found, program, BufWriter::new(file.as_file()))?;
        let digest = self.add(file.path());
        self.bundles.push(file);
        digest
    }
}

impl Packed {
    /// `skip` is a folder that is never among the job's files.
    pub fn read(path: &Path, skip: Option<&Path>) -> Result<Self> {
        let folder = std::path::absolute(path)?.with_file_name("");
        Self::new(JobFile::read(path)?, &folder, skip).with_context(|| path.display().to_string())
    }

    pub fn new(mut job: JobFile, folder: &Path, skip: Option<&Path>) -> Result<Self> {
        job.check()?;
        let (found, program) = (find_files(&job, folder, skip)?, job.own_program()?);
        if let Some(program) = &program {
            let mut start = Vec::new();
            File::open(folder.join(program))?.take(20).read_to_end(&mut start)?;
            job.needs.arch = job.needs.arch.or(Arch::of_program(&start));
            let is_runnable =
                start.starts_with(b"\x7fELF") || start.windows(2).take(4).any(|it| it == b"#!");
            ensure!(
                is_runnable,
                "{program} is neither a Linux program nor a script with a `#!` line"
            );
        }
        ensure!(
            job.command.len() > 1 || !job.program().contains(' ') || job.program().contains('/'),
            "command: each argument must be an item of its own, as in [\"echo\", \"{{index}}\"]"
        );

        let (mut blobs, mut names) = (Blobs::default(), HashMap::new());
        let split = job.split.with_files(|key, holds, pattern| {
            names.insert(key, pattern.to_string());
            let blob = match holds {
                Holds::OneFile => blobs.add(&folder.join(pattern.as_str())),
                Holds::Bundle => {
                    each_file(pattern, folder, skip).and_then(|it| blobs.pack(folder, &it, None))
                }
            };
            blob.context(key)
        })?;
        let sources = split.with_files(|key, _, blob| {
            anyhow::Ok(Source { name: names[key].clone(), path: blobs.sources[blob].path.clone() })
        })?;
        let (survey, first) = survey(&job, &sources)?;
        let files = (!found.is_empty()).then(|| blobs.pack(folder, &found, program.as_ref()));
        let oversights = unsent_arguments(&job, folder, &found);
        let spec = job.with_files(Vec::from_iter(files.transpose()?), split);
        Ok(Self { spec, survey, first, oversights, blobs })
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
    pub async fn send(&self, client: &Client, key: &str) -> Result<Submitted> {
        // A wrong address or token is reported at once; only a transfer under way is patient.
        client.identity().await?;
        for source in self.blobs.sources.values() {
            client::persist(PATIENCE, || client.upload(source)).await?;
        }
        Ok(match self.spec.mpi_request() {
            Some(request) => client::persist(PATIENCE, || client.submit_mpi(&request, key)).await?,
            None => client::persist(PATIENCE, || client.submit(&self.spec, key)).await?,
        })
    }
}

fn survey(
    job: &JobFile,
    split: &split::Split<Source>,
) -> Result<(Survey, Vec<Invocation>), Invalid> {
    let mut rows = Vec::new();
    let survey = split::survey(job, split, |unit| {
        rows.extend((rows.len() < UNITS_SHOWN).then(|| match unit {
            Listed::Row(values) => values,
            Listed::File { path, .. } => vec![path.to_string()],
        }));
        Ok(())
    })?;
    let mut rows = rows.into_iter();
    let invocation = |index: UnitIndex| {
        let listed =
            rows.next().map(|values| Params::from_iter(survey.names.iter().cloned().zip(values)));
        let params = listed.unwrap_or_else(|| split.computed(&survey.variables, index));
        job.invocation(index, &params).map_err(|error| error.within(format!("unit {index}")))
    };
    let first = split.indices(0, survey.units).take(UNITS_SHOWN).map(invocation);
    let first = first.collect::<Result<_, _>>()?;
    Ok((survey, first))
}

fn find(pattern: &Pattern, folder: &Path, skip: Option<&Path>) -> Result<Found> {
    let found = pattern.find(folder, skip)?;
    ensure!(!found.is_empty(), "there is no {:?} in {}", pattern.as_str(), folder.display());
    Ok(found)
}

/// As in a shell, hidden files such as `.DS_Store` match only a pattern that names some.
fn each_file(pattern: &Pattern, folder: &Path, skip: Option<&Path>) -> Result<Found> {
    let dots =
        |path: &str| path.split('/').filter(|part| part.len() > 1 && part.starts_with('.')).count();
    let mut found = find(pattern, folder, skip)?;
    found.retain(|path, kind| *kind == Kind::File && dots(path.as_str()) <= dots(pattern.as_str()));
    Ok(found)
}

/// What `files` names, and the job's own program even if it is not named.
fn find_files(job: &JobFile, folder: &Path, skip: Option<&Path>) -> Result<Found> {
    let mut all = Found::new();
    for pattern in &job.files {
        all.append(&mut find(pattern, folder, skip).context("files")?);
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

fn unsent_arguments(job: &JobFile, folder: &Path, sent: &Found) -> Vec<String> {
    let is_output = |path: &InnerPath| job.outputs.iter().any(|it| it.as_str() == path.as_str());
    let script =
        job.mpi.iter().flat_map(|mpi| &mpi.script).flat_map(|text| text.split_whitespace());
    let words = job.command.iter().skip(1).map(String::as_str).chain(script);
    let paths = BTreeSet::from_iter(words.filter_map(|word| word.parse::<InnerPath>().ok()));
    let how = if job.mpi.is_some() { "--file" } else { "`files`" };
    (paths
        .iter()
        .filter(|path| !sent.contains_key(path) && !is_output(path) && folder.join(path).is_file()))
    .map(|path| format!("it names {path}, which is sent only if {how} lists it"))
    .collect()
}
