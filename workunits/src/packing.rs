//! From a job file to a spec and its blobs, with every check that needs no server.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::files::{InnerPath, MAX_BLOB};
use crate::job::{Invocation, JobFile};
use crate::named_files::Neighbours;
use crate::params::{Params, RowHasher};
use crate::pattern::{Found, Kind, Pattern};
use crate::platform::Arch;
use crate::split::{self, FILE, Holds, Listed, Source, Split, SplitSummary};
use crate::{Digest, Field, Invalid, JobSpec, UnitIndex, bundle, digest, invalid};

type Result<T> = std::result::Result<T, Invalid>;

const UNITS_SHOWN: usize = 10;

pub struct Packed {
    pub spec: JobSpec,
    pub summary: SplitSummary,
    /// What its first units would run.
    pub first: Vec<(UnitIndex, Invocation)>,
    /// The files that are sent only because its command names them.
    pub named: Vec<InnerPath>,
    /// Of the rows of its table or its file of cubes.
    pub rows: Digest,
    blobs: Blobs,
}

#[derive(Default)]
struct Blobs {
    sources: HashMap<Digest, (u64, PathBuf)>,
    bundles: Vec<NamedTempFile>,
}

impl Blobs {
    fn add(&mut self, path: &Path) -> Result<Digest> {
        let unreadable = |error| invalid!("cannot read {}: {error}", path.display());
        let about = path.metadata().map_err(unreadable)?;
        if !about.is_file() {
            return Err(invalid!("{} is not a file", path.display()));
        } else if about.len() > MAX_BLOB.0 {
            return Err(invalid!("{} is over {MAX_BLOB}", path.display()));
        }
        let (digest, size) = File::open(path).and_then(digest::measure).map_err(unreadable)?;
        self.sources.insert(digest, (size, path.to_owned()));
        Ok(digest)
    }

    fn pack(
        &mut self,
        folder: &Path,
        found: &Found,
        program: Option<&InnerPath>,
    ) -> Result<Digest> {
        let file = NamedTempFile::new()
            .map_err(|error| invalid!("cannot pack the job's files: {error}"))?;
        bundle::pack(folder, found, program, BufWriter::new(file.as_file()))
            .map_err(|error| invalid!("{error}"))?;
        let digest = self.add(file.path());
        self.bundles.push(file);
        digest
    }
}

impl Packed {
    /// `skip` is a folder that is never among the job's files.
    pub fn read(path: &Path, skip: Option<&Path>) -> Result<Self> {
        let folder = std::path::absolute(path).map_err(|error| invalid!("{path:?}: {error}"))?;
        Self::new(JobFile::read(path)?, &folder.with_file_name(""), skip)
            .map_err(|error| error.within(path.display()))
    }

    pub fn new(mut job: JobFile, folder: &Path, skip: Option<&Path>) -> Result<Self> {
        job.check()?;
        if matches!(&job.command[..], [line] if line.contains(' ') && !folder.join(line).exists()) {
            return Err(invalid!(Command:
                "command: each argument must be an item of its own, as in [\"echo\", \"{{index}}\"]"
            ));
        }
        let (mut found, program) = (find_files(&job, folder, skip)?, job.own_program()?);
        if let Some(program) = &program {
            let start = start_of(&folder.join(program))
                .map_err(|error| invalid!("cannot read {program}: {error}"))?;
            job.needs.arch = job.needs.arch.or(Arch::of_program(&start));
            if !is_runnable(&start) {
                return Err(
                    invalid!(Command: "command: {program} is neither a Linux program nor a script with a `#!` line"
                    ),
                );
            }
        }

        let (mut blobs, mut names) = (Blobs::default(), HashMap::new());
        let split = job.split.with_files(|key, holds, pattern| {
            names.insert(key, pattern.to_string());
            let blob = match holds {
                Holds::OneFile => blobs.add(&folder.join(pattern.as_str())),
                Holds::Bundle => {
                    each_file(pattern, folder, skip).and_then(|it| blobs.pack(folder, &it, None))
                }
            };
            let field = if holds == Holds::Bundle { Field::EachFile } else { Field::Table };
            blob.map_err(|error| error.within(key).about(field))
        })?;
        let sources = split.with_files(|key, _, blob| {
            Result::Ok(Source { name: names[key].clone(), path: blobs.sources[blob].1.clone() })
        })?;
        let neighbours = Neighbours::new(&job, folder, skip);
        let more = neighbours.named(&found)?;
        let named = more.keys().cloned().collect();
        found.extend(more);
        let (summary, first, rows) = summarise(&neighbours, &sources, &found)?;
        let files = (!found.is_empty()).then(|| blobs.pack(folder, &found, program.as_ref()));
        let spec = job.with_files(Vec::from_iter(files.transpose()?), split);
        Ok(Self { spec, summary, first, named, rows, blobs })
    }

    /// Whether the job relies on an installed program that this machine lacks.
    pub fn program_is_absent(&self) -> bool {
        let (spec, path) = (&self.spec, std::env::var("PATH").ok());
        let installed = !spec.program_varies() && matches!(spec.own_program(), Ok(None));
        // Every worker has an `srun` of its own for units.
        installed
            && spec.program() != "srun"
            && spec.needs.provides.is_empty()
            && which::which_in(spec.program(), spec.env.get("PATH").or(path.as_ref()), "/").is_err()
    }

    /// Each with its size, and a file that holds it for as long as `self` lives.
    pub fn blobs(&self) -> impl Iterator<Item = (Digest, u64, &Path)> {
        self.blobs.sources.iter().map(|(&digest, (size, path))| (digest, *size, path.as_path()))
    }
}

pub fn start_of(file: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(file)?.take(20).read_to_end(&mut start).map(|_| start)
}

/// A `#!` may follow a byte-order mark.
pub fn is_runnable(start: &[u8]) -> bool {
    start.starts_with(b"\x7fELF") || start.windows(2).take(4).any(|it| it == b"#!")
}

type FirstUnits = Vec<(UnitIndex, Invocation)>;

fn summarise(
    neighbours: &Neighbours,
    split: &Split<Source>,
    sent: &Found,
) -> Result<(SplitSummary, FirstUnits, Digest)> {
    let (job, mut rows, mut hasher) = (neighbours.job, Vec::new(), RowHasher::default());
    let summary = split::summarise(job, split, |unit| {
        let values = match unit {
            Listed::Row(values) => values,
            Listed::File { path, .. } => vec![path.to_string()],
        };
        hasher.add(&values);
        rows.extend((rows.len() < UNITS_SHOWN).then_some(values));
        Ok(())
    })?;
    let mut rows = rows.into_iter();
    let invocation = |index: UnitIndex| {
        let listed =
            rows.next().map(|values| Params::from_iter(summary.names.iter().cloned().zip(values)));
        let params = listed.unwrap_or_else(|| split.computed(&summary.variables, index));
        let own_file = params.get(FILE).filter(|_| matches!(split, Split::EachFile(_)));
        let unit = job.invocation(index, &params).and_then(|unit| {
            neighbours.check(&job.values(index, &params), &unit, own_file, sent).map(|()| unit)
        });
        Ok((index, unit.map_err(|error| error.within(format!("unit {index}")))?))
    };
    let first = split.indices(0, summary.units).take(UNITS_SHOWN).map(invocation);
    let first = first.collect::<Result<_>>()?;
    Ok((summary, first, hasher.finish()))
}

fn find(pattern: &Pattern, folder: &Path, skip: Option<&Path>) -> Result<Found> {
    let found = pattern.find(folder, skip)?;
    match found.is_empty() {
        true => Err(invalid!("there is no {:?} in {}", pattern.as_str(), folder.display())),
        false => Ok(found),
    }
}

/// As in a shell, hidden files such as `.DS_Store` match only a pattern that names some.
fn each_file(pattern: &Pattern, folder: &Path, skip: Option<&Path>) -> Result<Found> {
    let dots =
        |path: &str| path.split('/').filter(|part| part.len() > 1 && part.starts_with('.')).count();
    let mut found = find(pattern, folder, skip)?;
    found.retain(|path, kind| {
        *kind != Kind::Folder && dots(path.as_str()) <= dots(pattern.as_str())
    });
    Ok(found)
}

/// What `files` names, and the job's own program even if it is not named.
fn find_files(job: &JobFile, folder: &Path, skip: Option<&Path>) -> Result<Found> {
    let mut all = Found::new();
    for pattern in &job.files {
        all.append(
            &mut find(pattern, folder, skip)
                .map_err(|error| error.within("files").about(Field::Files))?,
        );
    }
    if let Some(program) = job.own_program()? {
        let mut found = program.as_str().parse::<Pattern>()?.find(folder, skip)?;
        if found.get(&program) != Some(&Kind::File) {
            return Err(invalid!(Command: "command: there is no program {:?} in {}",
                job.program(),
                folder.display()
            ));
        }
        all.append(&mut found);
    } else if all.keys().any(|file| file.as_str() == job.program())
        && which::which(job.program()).is_err()
    {
        return Err(
            invalid!(Command: "command: write \"./{}\" to run the job's own file of that name",
                job.program()
            ),
        );
    }
    Ok(all)
}
