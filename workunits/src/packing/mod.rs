//! From a job file to a spec and its blobs, with every check that needs no server.

mod collisions;
mod inputs;
mod named_files;
mod source;
mod unit_files;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;

use self::inputs::Inputs;
use self::named_files::Neighbours;
pub use self::source::{JobSource, Written, job_of};
use self::unit_files::UnitFiles;
use crate::files::{InnerPath, MAX_BLOB};
use crate::job::{Invocation, JobFile, Place};
use crate::params::{Params, RowHasher};
use crate::pattern::{Found, Kind};
use crate::platform::Arch;
use crate::split::{self, FILE, Holds, Source, Split, SplitSummary};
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
    /// Its job file and its table, unless the command names them. A wildcard may have sent them.
    pub not_inputs: Vec<InnerPath>,
    /// About lines of its script that have no effect.
    pub remarks: Vec<String>,
    blobs: Blobs,
}

#[derive(Default)]
struct Blobs {
    sources: HashMap<Digest, (u64, PathBuf)>,
    bundles: Vec<NamedTempFile>,
}

type Packing = std::result::Result<(), bundle::Error>;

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

    fn write(&mut self, pack: impl FnOnce(BufWriter<&File>) -> Packing) -> Result<Digest> {
        let file = NamedTempFile::new()
            .map_err(|error| invalid!("cannot pack the job's files: {error}"))?;
        pack(BufWriter::new(file.as_file())).map_err(|error| invalid!("{error}"))?;
        let digest = self.add(file.path());
        self.bundles.push(file);
        digest
    }

    /// Absent for no files.
    fn pack(&mut self, folder: &Path, found: &Found) -> Result<Option<Digest>> {
        (!found.is_empty())
            .then(|| self.write(|to| bundle::pack(folder, found, None, to)))
            .transpose()
    }

    /// Also gives the same rule with its files found.
    fn pack_split(&mut self, inputs: &Inputs) -> Result<(Split<Digest>, Split<Source>)> {
        let (Inputs { job, folder, .. }, mut names) = (inputs, HashMap::new());
        let split = job.split.with_files(|key, holds, pattern| {
            names.insert(key, pattern.to_string());
            let blob = match holds {
                Holds::OneFile => self.add(&folder.join(pattern.as_str())),
                Holds::Bundle => inputs.each_file(pattern).and_then(|found| {
                    self.write(|to| match job.in_place {
                        true => bundle::pack_notes(&found, |_| Ok(Vec::new()), to),
                        false => bundle::pack(folder, &found, None, to),
                    })
                }),
            };
            let field = if holds == Holds::Bundle { Field::EachFile } else { Field::Table };
            blob.map_err(|error| error.within(key).about(field))
        })?;
        let sources = split.with_files(|key, _, blob| {
            Result::Ok(Source { name: names[key].clone(), path: self.sources[blob].1.clone() })
        })?;
        Ok((split, sources))
    }
}

impl Packed {
    /// `skip` is a folder that is never among the job's files.
    pub fn read(source: &JobSource, skip: Option<&Path>) -> Result<Self> {
        let (Written { job, folder, remarks }, path) = (source.read()?, &source.path);
        let own = InnerPath::from_path(path.strip_prefix(&folder).unwrap_or(path)).ok();
        let own = match job.array {
            Some(_) => own,
            None => path
                .file_name()
                .and_then(|it| it.to_str()?.parse().ok())
                .filter(|it| !job.mentions(it)),
        };
        let mut packed =
            Self::new(job, &folder, skip).map_err(|error| error.within(path.display()))?;
        packed.not_inputs.extend(own);
        Ok(Self { remarks, ..packed })
    }

    pub fn new(mut job: JobFile, folder: &Path, skip: Option<&Path>) -> Result<Self> {
        unit_files::set_apart(&mut job, folder);
        job.check()?;
        if matches!(&job.command[..], [line] if line.contains(' ') && !folder.join(line).exists()) {
            return Err(invalid!(Command:
                "command: each argument must be an item of its own, as in [\"echo\", \"{{index}}\"]"
            ));
        }
        let (mut blobs, inputs) = (Blobs::default(), Inputs { job: &job, folder, skip });
        let (mut files, shared) = inputs.for_all_units()?;
        let arch =
            job.own_program()?.map(|program| arch_of(folder, &program)).transpose()?.flatten();
        let (split, sources) = blobs.pack_split(&inputs)?;
        let named = inputs.named(&files, &shared)?;
        files.extend(named.clone());

        let (summary, first, rows) = summarise(&job, &sources)?;
        let (mut own_files, mut of_any_unit) = (UnitFiles::new(&inputs), Found::new());
        let first = try_out(&inputs, &mut own_files, first, [&files, &shared])?;
        if job.in_place {
            collisions::check(&inputs, (&sources, &summary))?;
        } else if !job.unit_files.is_empty() {
            of_any_unit = own_files.of_all((&sources, &summary))?;
            of_any_unit.retain(|path, kind| *kind != Kind::Folder && !shared.contains_key(path));
        }

        let program = job.own_program()?;
        let pack = |to: BufWriter<&File>| match job.in_place {
            true => bundle::pack_notes(&files, |path| inputs.note_on(path), to),
            false => bundle::pack(folder, &files, program.as_ref(), to),
        };
        let files = (!files.is_empty()).then(|| blobs.write(pack)).transpose()?;
        let (shared, unit_bundle) =
            (blobs.pack(folder, &shared)?, blobs.pack(folder, &of_any_unit)?);
        let list = job.split.list().and_then(|file| file.as_str().parse().ok());
        let not_inputs = Vec::from_iter(list.filter(|file| !job.mentions(file)));

        job.needs.arch = job.needs.arch.or(arch);
        job.place = job.in_place.then(|| Place::of(folder)).transpose()?;
        let spec = JobSpec {
            unit_bundle,
            ..job.with_files(Vec::from_iter(files), Vec::from_iter(shared), split)
        };
        let (named, remarks) = (named.into_keys().collect(), Vec::new());
        Ok(Self { spec, summary, first, named, rows, not_inputs, remarks, blobs })
    }

    /// Each with its size, and a file that holds it for as long as `self` lives.
    pub fn blobs(&self) -> impl Iterator<Item = (Digest, u64, &Path)> {
        self.blobs.sources.iter().map(|(&digest, (size, path))| (digest, *size, path.as_path()))
    }
}

/// Changes whenever [`Packed::read`] could give another job, and reads no file but the job's own.
/// Absent if that cannot be told.
pub fn fingerprint(source: &JobSource, skip: Option<&Path>) -> Option<Digest> {
    let Written { mut job, folder, .. } = source.read().ok()?;
    unit_files::set_apart(&mut job, &folder);
    let mut hasher = RowHasher::default();
    hasher.add([&serde_json::to_string(&job).ok()?, &folder.display().to_string()]);
    for path in (Inputs { job: &job, folder: &folder, skip }).all_that_may_count().ok()? {
        hasher.add([&format!("{path:?} {:?}", stamp(&path)?)]);
    }
    Some(hasher.finish())
}

/// Absent for a file so new that another write could get the same time.
fn stamp(path: &Path) -> Option<[i64; 5]> {
    let about = path.metadata().ok()?;
    if about.is_dir() {
        return Some([0; 5]);
    }
    let tick = Duration::from_millis(if about.mtime_nsec() == 0 { 2000 } else { 20 });
    let [inode, size] = [about.ino(), about.size()].map(u64::cast_signed);
    let is_new = about.modified().ok()?.elapsed().unwrap_or_else(|ahead| ahead.duration()) < tick;
    (!is_new).then_some([inode, size, about.mtime(), about.ctime(), about.ctime_nsec()])
}

pub fn start_of(file: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(file)?.take(20).read_to_end(&mut start).map(|_| start)
}

/// A `#!` may follow a byte-order mark.
pub fn is_runnable(start: &[u8]) -> bool {
    start.starts_with(b"\x7fELF") || start.windows(2).take(4).any(|it| it == b"#!")
}

/// Absent for a script.
fn arch_of(folder: &Path, program: &InnerPath) -> Result<Option<Arch>> {
    match start_of(&folder.join(program)) {
        Ok(start) if is_runnable(&start) => Ok(Arch::of_program(&start)),
        Ok(_) => Err(
            invalid!(Command: "command: {program} is neither a Linux program nor a script with a `#!` line"),
        ),
        Err(error) => Err(invalid!("cannot read {program}: {error}")),
    }
}

type FirstUnits = Vec<(UnitIndex, Params)>;

fn summarise(job: &JobFile, split: &Split<Source>) -> Result<(SplitSummary, FirstUnits, Digest)> {
    let (mut rows, mut hasher) = (Vec::new(), RowHasher::default());
    let summary = split::summarise(job, split, |unit| {
        hasher.add(&unit.values);
        rows.extend((rows.len() < UNITS_SHOWN).then_some(unit.values));
        Ok(())
    })?;
    let mut rows = rows.into_iter();
    let with_params = |index: UnitIndex| {
        let listed =
            rows.next().map(|values| Params::from_iter(summary.names.iter().cloned().zip(values)));
        (index, listed.unwrap_or_else(|| split.computed(&summary.variables, index)))
    };
    let first = split.indices(0, summary.units).take(UNITS_SHOWN).map(with_params).collect();
    Ok((summary, first, hasher.finish()))
}

/// Refuses a unit that cannot be started, or that names a file which it would not get.
fn try_out(
    inputs: &Inputs,
    own_files: &mut UnitFiles,
    units: FirstUnits,
    common: [&Found; 2],
) -> Result<Vec<(UnitIndex, Invocation)>> {
    let (job, neighbours) = (inputs.job, Neighbours::new(inputs));
    let mut invocation = |index, params: &Params| {
        let unit = job.invocation(index, params)?;
        if !job.in_place {
            let mut own = own_files.of(index, params)?;
            let file = job.split.each_file().and_then(|_| params.get(FILE)?.parse().ok());
            own.extend(file.map(|path| (path, Kind::File)));
            neighbours.check(&job.values(index, params), &unit, &[common[0], common[1], &own])?;
        }
        Result::Ok((index, unit))
    };
    let each = |(index, params)| {
        invocation(index, &params).map_err(|error| error.within(format!("unit {index}")))
    };
    units.into_iter().map(each).collect()
}
