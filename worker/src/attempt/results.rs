//! Copies what a program that has ended leaves behind: its result, or the traces of its failure.
//! All of this blocks.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gleaner_protocol::work::WholeStdout;
use gleaner_workunits::checkpoint::check_count;
use gleaner_workunits::files::{InnerPath, MAX_FILES, Manifest, SmallFile};
use gleaner_workunits::job::StopWhen;
use gleaner_workunits::pattern::{Kind, Pattern};
use gleaner_workunits::{Digest, Invalid, Size, StoredFile, digest, invalid};
use tempfile::{NamedTempFile, TempPath};
use tokio_util::sync::CancellationToken;
use walkdir::WalkDir;

use super::folder::{CopyError, Folder, check_size};
use crate::outbox::Staged;

const STDOUT_FILE: &str = "stdout";
/// For files that no checkpoint held, so that nobody takes a part of one for the whole.
const LAST_ATTEMPT: &str = "last-attempt";
/// How much is brought back beside the outputs. A core dump could otherwise fill the server.
const OTHER_BYTES: Size = Size::mebibytes(64);
const OTHER_FILES: usize = 1000;
/// How much of a result may travel inside its report.
const SMALL_BYTES: u64 = 64 << 10;

type Paths = BTreeSet<InnerPath>;

#[derive(Default)]
pub struct Left {
    pub files: Manifest,
    pub blobs: Vec<Staged>,
    pub small: Vec<SmallFile>,
    /// The bytes that `small` may still take. Absent for what is no result.
    room_for_small: Option<u64>,
    pub whole_stdout: Option<WholeStdout>,
    /// One of `outputs` that found nothing, for which other files were brought.
    pub unmatched: Option<Pattern>,
}

impl Folder {
    /// The files that the pattern matches and the unit has written. Absent if it matches neither
    /// one of those nor, by its very name, a folder.
    pub fn outputs(&self, pattern: &Pattern) -> Result<Option<Paths>, Invalid> {
        let found = pattern.find(self.path(), None)?;
        let is_a_folder = !pattern.has_wildcard() && self.path().join(pattern.as_str()).is_dir();
        let files = found.into_iter().filter(|(_, kind)| *kind == Kind::File).map(|(path, _)| path);
        let files = Paths::from_iter(files.filter(|path| self.is_written(path, Some(pattern))));
        Ok(Some(files).filter(|files| is_a_folder || !files.is_empty()))
    }

    fn is_written(&self, path: &InnerPath, by: Option<&Pattern>) -> bool {
        self.is_meant(path, by) && !self.given.files.is_unwritten(self.path(), path.as_ref())
    }

    /// Each with its size.
    fn all_written(&self) -> impl Iterator<Item = Result<(u64, InnerPath), Invalid>> {
        let describe = |entry: Result<walkdir::DirEntry, walkdir::Error>| {
            let entry = entry.map_err(|error| invalid!("{error}"))?;
            let Some(about) = entry.metadata().ok().filter(|about| about.is_file()) else {
                return Ok(None);
            };
            let path = InnerPath::from_path(
                entry.path().strip_prefix(self.path()).unwrap_or(entry.path()),
            )?;
            Ok(self.is_written(&path, None).then_some((about.len(), path)))
        };
        WalkDir::new(self.path()).into_iter().map(describe).filter_map(Result::transpose)
    }

    /// The folder is about to go, so outputs that find nothing bring back what else was written.
    /// `carried`: for a resumed unit, what came back from its earlier attempts beside its outputs.
    pub fn copy_result(
        &self,
        outputs: &[Pattern],
        carried: Option<&[Pattern]>,
        abandon: &CancellationToken,
    ) -> Result<Left, CopyError> {
        let (mut paths, mut unmatched) = (Paths::new(), None);
        for pattern in outputs {
            match self.outputs(pattern)? {
                Some(mut files) => paths.append(&mut files),
                None if pattern.has_wildcard() => unmatched = Some(pattern),
                None => {
                    return Err(
                        invalid!("the output {:?} was not written", pattern.as_str()).into()
                    );
                }
            }
        }
        let unmatched = unmatched.or(outputs.first().filter(|_| paths.is_empty()));
        let others = match unmatched {
            None => Paths::new(),
            Some(pattern) if paths.is_empty() => self.everything().map_err(|error| {
                error.within(format!(
                    "{:?} matches nothing, so all is brought back",
                    pattern.as_str()
                ))
            })?,
            // The wildcard may well be for a file that only some units write.
            Some(_) => self.smallest_beside(&paths),
        };
        check_count(paths.len())?;
        let unmatched = unmatched.filter(|_| !others.is_empty()).cloned();
        let mut left = Left { unmatched, room_for_small: Some(SMALL_BYTES), ..Left::default() };
        let whole =
            carried.filter(|_| !others.is_empty()).map(|it| self.matches(it)).transpose()?;
        for path in paths.iter().chain(&others) {
            let is_whole =
                paths.contains(path) || whole.as_ref().is_none_or(|it| it.contains_key(path));
            let name =
                if is_whole { path.clone() } else { format!("{LAST_ATTEMPT}/{path}").parse()? };
            self.stage(path, name, &mut left, abandon)?;
        }
        left.files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(left)
    }

    fn everything(&self) -> Result<Paths, Invalid> {
        let written = self.all_written().take(MAX_FILES + 1).map(|written| Ok(written?.1));
        let paths = written.collect::<Result<Paths, Invalid>>()?;
        check_count(paths.len()).map(|()| paths)
    }

    fn smallest_beside(&self, outputs: &Paths) -> Paths {
        let others = self.all_written().flatten().filter(|(_, path)| !outputs.contains(path));
        let mut room = Some(OTHER_BYTES.0);
        let fits = |(size, _): &(u64, InnerPath)| {
            room = room.and_then(|room| room.checked_sub(*size));
            room.is_some()
        };
        let most = OTHER_FILES.min(MAX_FILES.saturating_sub(outputs.len()));
        BTreeSet::from_iter(others).into_iter().take(most).take_while(fits).map(|it| it.1).collect()
    }

    /// As much as can be had: its outputs, and the smallest of its other files.
    pub fn copy_failure(&self, outputs: &[Pattern], abandon: &CancellationToken) -> Left {
        let outputs = outputs.iter().filter_map(|pattern| self.outputs(pattern).ok().flatten());
        let (paths, mut left) =
            (Paths::from_iter(outputs.flatten().take(MAX_FILES)), Left::default());
        for path in paths.union(&self.smallest_beside(&paths)) {
            let _ = self.stage(path, path.clone(), &mut left, abandon);
        }
        left
    }

    fn stage(
        &self,
        path: &InnerPath,
        name: InnerPath,
        left: &mut Left,
        abandon: &CancellationToken,
    ) -> Result<(), CopyError> {
        let original = self.open(path)?;
        let about = original.metadata()?;
        check_size(path.as_str(), about.len())?;
        let room = left.room_for_small.and_then(|room| room.checked_sub(about.len()));
        let (sha256, size) = if room.is_some() && about.len() <= SmallFile::LARGEST {
            let mut content = Vec::new();
            let size = original.take(about.len()).read_to_end(&mut content)? as u64;
            let sha256 = Digest::of(&content);
            left.small.push(SmallFile(content));
            left.room_for_small = room;
            (sha256, size)
        } else {
            let mut copy = NamedTempFile::new_in(self.staging())?;
            let (sha256, size) = digest::copy(original, &mut copy, || abandon.is_cancelled())?;
            left.blobs.push(Staged::new(copy.into_temp_path(), sha256, size));
            (sha256, size)
        };
        let executable = about.permissions().mode() & 0o100 != 0;
        left.files.push(StoredFile { path: name, sha256, size, executable });
        Ok(())
    }

    /// Adds all that the unit has printed as a file, under a name that none of its own has.
    pub fn add_stdout(
        &self,
        left: &mut Left,
        stop_when: Option<&StopWhen>,
    ) -> Result<(), CopyError> {
        let is_free = |name: &String| {
            !left.files.iter().any(|it| Path::new(it.path.as_str()).starts_with(name))
        };
        let names = [STDOUT_FILE.to_owned()]
            .into_iter()
            .chain((1..).map(|it| format!("{STDOUT_FILE}.{it}")));
        let path: InnerPath = names.into_iter().find(is_free).unwrap_or_default().parse()?;
        // Under a name of its own, it outlasts the folder.
        let kept = NamedTempFile::new_in(self.staging())?.into_temp_path();
        std::fs::rename(self.stdout_file(), &kept)?;
        let (sha256, size) = digest::measure(File::open(&kept)?)?;
        let matches = match stop_when.and_then(|stop| stop.stdout.as_ref()) {
            Some(expression) => expression.matches(&mapped(&kept)?),
            None => false,
        };
        left.files.push(StoredFile { path: path.clone(), sha256, size, executable: false });
        left.files.sort_by(|a, b| a.path.cmp(&b.path));
        left.blobs.push(Staged::new(kept, sha256, size));
        left.whole_stdout = Some(WholeStdout { path, matches });
        Ok(())
    }
}

/// A match may span any part of it, and it may be larger than the node's memory.
#[expect(unsafe_code, reason = "there is no safe way to map a file")]
fn mapped(file: &TempPath) -> io::Result<memmap2::Mmap> {
    // SAFETY: the file is this worker's own, and its writer has closed it.
    unsafe { memmap2::Mmap::map(&File::open(file)?) }
}
