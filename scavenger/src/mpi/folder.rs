//! An MPI job's folder on the cluster. Every function here blocks.
//!
//! | in it | holds |
//! | --- | --- |
//! | `record.json` | the assignment, and how far it has come |
//! | `work/` | the job's files. It stays through restarts |
//! | `blobs/`, `laying/` | those files on their way there |
//! | `sent.json` | their sizes and times, to tell what the job has written |
//! | `mpi-…/` | one start's script, output and status |

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use gleaner_protocol::mpi::MpiAssignment;
use gleaner_worker::remove_tree;
use gleaner_workunits::files::{InnerPath, MAX_FILES, Manifest};
use gleaner_workunits::mpi::Request;
use gleaner_workunits::output::{Capture, STDERR_END, STDOUT_END, Streams};
use gleaner_workunits::pattern::{Kind, Pattern};
use gleaner_workunits::{Digest, StoredFile, bundle, digest, durable, invalid, is_default, script};
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::lifecycle::{Phase, Report, Seen, Traces};

const MAX_STATUS: u64 = 1 << 20;
/// How much is kept at each end of a log that has to be short.
const SHORT_END: usize = 8 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MpiJobRecord {
    #[serde(rename = "order")]
    pub assignment: MpiAssignment,
    pub phase: Phase,
    pub batch_id: Option<String>,
    /// For how long it has been looked for in vain, over all runs of the scavenger.
    pub missed_for: Duration,
    /// The server wants it no longer.
    pub is_dismissed: bool,
    /// The server has lost it, so nobody has asked for its files to go.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_unknown: bool,
    /// Those that have been measured, with a named one that is missing; and how many the server has.
    pub outputs: Option<(Manifest, Option<Pattern>)>,
    pub uploaded: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub seen: Seen,
    /// The usual ones did not get through to the server.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_short_logs: bool,
    /// How many runs in a row have ended during the same work on its files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cut_short: u32,
}

impl MpiJobRecord {
    pub fn new(assignment: MpiAssignment) -> Self {
        let (batch_id, missed_for, is_dismissed, outputs, uploaded) = Default::default();
        Self {
            assignment,
            phase: Phase::Preparing,
            batch_id,
            missed_for,
            is_dismissed,
            is_unknown: false,
            outputs,
            uploaded,
            seen: Seen::default(),
            has_short_logs: false,
            cut_short: 0,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_dismissed || self.assignment.is_cancelled
    }

    /// Unique, and within the 15 characters of old PBS.
    pub fn name(&self) -> String {
        format!("mpi-{}", &self.assignment.attempt.to_string()[21..])
    }
}

pub type Stamps = BTreeMap<InnerPath, (u64, i64, i64)>;

#[derive(Debug, Clone)]
pub struct Folder(pub PathBuf);

fn stamps(work: &Path) -> io::Result<Stamps> {
    let mut stamps = Stamps::new();
    for entry in WalkDir::new(work) {
        let entry = entry?;
        // A link to a file counts as that file.
        let about = entry.path().metadata().or_else(|_| entry.path().symlink_metadata())?;
        if let Some(inner) = entry.path().strip_prefix(work).ok().filter(|_| about.is_file()) {
            stamps.insert(
                InnerPath::from_path(inner)?,
                (about.len(), about.mtime(), about.mtime_nsec()),
            );
        }
    }
    Ok(stamps)
}

impl Folder {
    pub fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.0.join("blobs").join(digest.to_string())
    }

    pub fn records(&self, record: &MpiJobRecord) -> PathBuf {
        self.0.join(record.name())
    }

    pub fn load(&self) -> io::Result<MpiJobRecord> {
        Ok(serde_json::from_slice(&fs::read(self.0.join("record.json"))?)?)
    }

    pub fn save(&self, record: &MpiJobRecord) -> io::Result<()> {
        durable::private_folder(&self.0.join("blobs"))?;
        durable::write(&self.0.join("record.json"), serde_json::to_vec(record)?)
    }

    /// Unpacks the blobs. The work folder appears whole or not at all.
    pub fn lay_out(&self, assignment: &MpiAssignment) -> io::Result<()> {
        let laying = self.0.join("laying");
        let _ = fs::remove_dir_all(&laying);
        durable::private_folder(&laying)?;
        let unpack = |&blob: &Digest| {
            bundle::unpack(File::open(self.blob(blob))?, &laying).map_err(io::Error::other)
        };
        assignment.spec.files.iter().try_for_each(unpack)?;
        script::mend_all(&laying)?;
        assignment.inputs.iter().try_for_each(unpack)?;
        durable::write(&self.0.join("sent.json"), serde_json::to_vec(&stamps(&laying)?)?)?;
        for file in &assignment.checkpoint {
            let path = laying.join(&file.path);
            fs::create_dir_all(path.with_file_name(""))?;
            durable::remove(&path)?;
            fs::copy(self.blob(file.sha256), &path)?;
            fs::set_permissions(
                path,
                PermissionsExt::from_mode(if file.executable { 0o755 } else { 0o644 }),
            )?;
        }
        fs::rename(laying, self.work())?;
        fs::remove_dir_all(self.0.join("blobs"))
    }

    /// Makes the folders that a script's directives name. Without them Slurm would start it in `/tmp`,
    /// or not at all.
    pub fn make_room_for(&self, request: &Request) -> io::Result<()> {
        let start = Path::new(request.folder.as_deref().unwrap_or_default());
        let files = request.output_files.iter().filter(|path| !path.contains(':'));
        let folders = files.filter_map(|path| Some(start.join(path.rsplit_once('/')?.0)));
        let folders =
            folders.filter(|it| !it.to_string_lossy().contains('%') && it != Path::new("/dev"));
        for (folder, need) in
            folders.map(|it| (it, AccessFlags::W_OK)).chain([(start.into(), AccessFlags::X_OK)])
        {
            if folder.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
            {
                fs::create_dir_all(self.work().join(folder))?;
            } else if let Err(error) = access(&self.work().join(&folder), need) {
                return Err(
                    invalid!("the script's directives name {folder:?}: {}", error.desc()).into()
                );
            }
        }
        Ok(())
    }

    pub fn write_script(&self, record: &MpiJobRecord, text: &str) -> io::Result<PathBuf> {
        let path = self.records(record).join(record.name());
        durable::private_folder(&self.records(record))?;
        File::options()
            .create(true)
            .write(true)
            .truncate(true)
            .mode(0o700)
            .open(&path)?
            .write_all(text.as_bytes())?;
        Ok(path)
    }

    /// In the order of their names.
    fn files(&self, record: &MpiJobRecord, prefixes: &[&str]) -> io::Result<Vec<File>> {
        let entries = fs::read_dir(self.records(record)).into_iter().flatten().flatten();
        let is_meant = |entry: &fs::DirEntry| {
            prefixes.iter().any(|it| entry.file_name().to_string_lossy().starts_with(it))
        };
        let mut paths = Vec::from_iter(entries.filter(is_meant).map(|entry| entry.path()));
        paths.retain(|path| path.is_file());
        paths.sort();
        paths.into_iter().map(File::open).collect()
    }

    pub fn traces(&self, record: &MpiJobRecord) -> io::Result<Traces> {
        let mut bytes = Vec::new();
        for file in self.files(record, &["status."])? {
            file.take(MAX_STATUS).read_to_end(&mut bytes)?;
        }
        let report = |line: &str| {
            let (word, seconds) = line.split_once(' ')?;
            let report = match word {
                "stopped" => Report::Stopped,
                "hung" => Report::Hung,
                code => Report::Exit(code.parse().ok()?),
            };
            Some((report, seconds.parse().ok()?))
        };
        let started = self.records(record).join("started");
        let mut ids = fs::read_dir(&started).into_iter().flatten().flatten();
        let since = started.metadata().and_then(|it| it.modified()).ok();
        Ok(Traces {
            has_started: started.try_exists()?,
            age: since.and_then(|it| it.elapsed().ok()),
            batch_id: ids
                .next()
                .and_then(|it| it.file_name().into_string().ok())
                .filter(|id| id != "none"),
            reports: String::from_utf8_lossy(&bytes).lines().filter_map(report).collect(),
        })
    }

    /// The batch system's own words count as standard error.
    pub fn streams(&self, record: &MpiJobRecord) -> io::Result<Streams> {
        let read = |prefixes, end| {
            let mut capture = Capture::new(if record.has_short_logs { SHORT_END } else { end });
            self.files(record, prefixes)?
                .into_iter()
                .try_for_each(|file| capture.push_file(file))?;
            io::Result::Ok(capture.finish())
        };
        Ok(Streams {
            stdout: read(&["stdout."], STDOUT_END)?,
            stderr: read(&["stderr.", "slurm-", "pbs."], STDERR_END)?,
        })
    }

    /// Puts a stream that is too long for the server's log among the job's files.
    fn save_long_streams(&self, record: &MpiJobRecord) -> io::Result<Vec<InnerPath>> {
        let (Streams { stdout, stderr }, mut paths) = (self.streams(record)?, Vec::new());
        for (stream, _) in
            [("stdout", stdout), ("stderr", stderr)].iter().filter(|it| it.1.skipped > 0)
        {
            let path: InnerPath = format!("{}.{stream}", record.name()).parse()?;
            let (draft, whole) = (self.0.join("stream"), self.work().join(&path));
            if !whole.exists() {
                let mut file = File::create(&draft)?;
                for mut part in self.files(record, &[&format!("{stream}.")])? {
                    io::copy(&mut part, &mut file)?;
                }
                file.sync_all().and_then(|()| fs::rename(draft, whole))?;
            }
            paths.push(path);
        }
        Ok(paths)
    }

    /// What the job's `outputs` match. If it has failed, or one of them matches nothing, then all that
    /// it has written, since the folder is about to go. Leaves out what is in the record already,
    /// and also gives a named one that is missing.
    pub fn new_outputs(
        &self,
        record: &MpiJobRecord,
        is_done: bool,
    ) -> io::Result<(Vec<InnerPath>, Option<Pattern>)> {
        let (work, patterns) = (self.work(), &record.assignment.spec.outputs);
        let (mut paths, mut unmatched) = (self.save_long_streams(record)?, Vec::new());
        for pattern in patterns {
            let found = pattern.find(&work, None)?;
            unmatched.extend(found.is_empty().then_some(pattern));
            paths.extend(found.into_iter().filter(|(_, kind)| *kind == Kind::File).map(|it| it.0));
        }
        if patterns.is_empty() || !is_done || !unmatched.is_empty() {
            // Without that list, what came with the job goes back too.
            let sent = fs::read(self.0.join("sent.json")).unwrap_or_default();
            let sent: Stamps = serde_json::from_slice(&sent).unwrap_or_default();
            paths.extend(
                stamps(&work)?
                    .into_iter()
                    .filter(|(path, now)| sent.get(path) != Some(now))
                    .map(|it| it.0),
            );
        }
        let missing = unmatched.into_iter().find(|pattern| !pattern.has_wildcard()).cloned();
        paths.sort();
        paths.dedup();
        if paths.len() > MAX_FILES {
            return Err(invalid!("there are over {MAX_FILES}").into());
        }
        let known = record.outputs.iter().flat_map(|(files, _)| files).map(|file| &file.path);
        let known = BTreeSet::from_iter(known);
        paths.retain(|path| !known.contains(path));
        Ok((paths, missing))
    }

    pub fn measure(&self, path: InnerPath) -> io::Result<StoredFile> {
        let file = File::open(self.work().join(&path))?;
        let (executable, (sha256, size)) =
            (file.metadata()?.mode() & 0o100 != 0, digest::measure(&file)?);
        Ok(StoredFile { path, sha256, size, executable })
    }

    fn kept(&self, record: &MpiJobRecord) -> PathBuf {
        self.0.with_file_name(format!("kept-{}-{}", record.assignment.job, record.name()))
    }

    /// Moves the work folder out of the way of any clean-up.
    pub fn keep_work(&self, record: &MpiJobRecord) -> io::Result<PathBuf> {
        let kept = self.kept(record);
        if !kept.exists() {
            fs::rename(self.work(), &kept)?;
        }
        Ok(kept)
    }

    /// The record goes last, so that a removal that was cut short is taken up again.
    pub fn remove(&self, record: &MpiJobRecord) -> io::Result<()> {
        if record.is_unknown && self.work().exists() && self.traces(record)?.has_started {
            let kept = self.keep_work(record)?;
            let job = record.assignment.job;
            tracing::warn!(
                "the server no longer knows MPI job {job}; its files are kept in {}",
                kept.display()
            );
        }
        if self.kept(record).exists() && self.records(record).exists() {
            fs::rename(self.records(record), self.kept(record).join(record.name()))?;
        }
        // A later start must not find half of it.
        if self.work().exists() {
            fs::rename(self.work(), self.0.join(format!("gone-{}", record.name())))?;
        }
        for entry in fs::read_dir(&self.0)?.flatten().filter(|it| it.path().is_dir()) {
            remove_tree(&entry.path());
        }
        fs::remove_dir_all(&self.0)
    }
}
