//! Copies a unit's checkpoint out of its folder. All of this blocks.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gleaner_workunits::checkpoint::{
    CHUNK, Chunks, Contents, SavedFile, SavedFolder, SavedLink, Target, check_count,
};
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::job::Invocation;
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::{Digest, Invalid, invalid};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::NamedTempFile;
use tokio_util::sync::CancellationToken;

use super::folder::{CopyError, Folder, check_size};
use super::given;
use super::place::UsersFolder;
use super::scan::{Entries, scan};
use crate::outbox::Staged;
use crate::stamp::{SECOND, Stamp};

/// A file that was changed more lately could change again within one tick of its clock, unseen.
const SETTLING: i64 = 2 * SECOND;

/// A checkpoint that the server has, or is being sent.
#[derive(Debug, Default)]
pub struct Saved {
    pub contents: Contents,
    /// Of the files whose stamps will show any change.
    stamps: HashMap<InnerPath, Stamp>,
}

impl From<Contents> for Saved {
    fn from(contents: Contents) -> Self {
        Self { contents, ..Self::default() }
    }
}

pub enum Occasion {
    /// The program runs on. Its files' stamps are believed, but for those that it has mapped into
    /// memory, where a write need leave no trace.
    Periodic { mapped: HashSet<PathBuf> },
    /// Every file is read.
    Last { said_saved: bool },
}

pub struct Copied {
    /// Absent if the program has saved nothing yet. Outputs alone are no place to continue from.
    pub saved: Option<Saved>,
    /// The chunks that the checkpoint before lacks.
    pub blobs: Vec<Staged>,
    /// A name in `checkpoint.files` that stands for nothing.
    pub unmatched: Option<Pattern>,
}

struct Copier<'a> {
    folder: &'a Folder,
    abandon: &'a CancellationToken,
    known: HashSet<Digest>,
    blobs: Vec<Staged>,
}

impl Folder {
    /// What the checkpoint's patterns stand for now.
    pub fn matches(&self, patterns: &[Pattern]) -> Result<Entries, Invalid> {
        let mut entries = Entries::new();
        for pattern in patterns {
            let found = scan(self.path(), pattern)?.into_iter();
            entries.extend(found.filter(|(path, _)| self.is_meant(path, Some(pattern))));
        }
        Ok(entries)
    }

    /// In place, only whether its files have changed is noted, with what it has printed.
    pub fn note_checkpoint(
        &self,
        place: &UsersFolder,
        Invocation { checkpoint_files, outputs, .. }: &Invocation,
        last: &Saved,
        abandon: &CancellationToken,
    ) -> Result<Copied, CopyError> {
        let in_place =
            place.stamp(if checkpoint_files.is_empty() { outputs } else { checkpoint_files })?;
        if in_place.is_none() {
            return Ok(Copied {
                saved: None,
                blobs: Vec::new(),
                unmatched: checkpoint_files.first().cloned(),
            });
        }
        let mut copier = Copier::new(self, last, abandon);
        let contents = Contents {
            stdout: copier.copy_stdout(last.contents.stdout.as_ref())?,
            in_place,
            ..Contents::default()
        };
        Ok(Copied { saved: Some(contents.into()), blobs: copier.blobs, unmatched: None })
    }

    pub fn copy_checkpoint(
        &self,
        Invocation { checkpoint_files, outputs, .. }: &Invocation,
        last: &Saved,
        occasion: &Occasion,
        abandon: &CancellationToken,
    ) -> Result<Copied, CopyError> {
        self.check_shared()?;
        // A program may make folders for its state long before it saves, or mark its steps by them.
        let do_folders_count = matches!(occasion, Occasion::Last { said_saved: true })
            || last.contents != Contents::default();
        let (mut entries, mut unmatched, mut has_state) =
            (Entries::new(), None, checkpoint_files.is_empty());
        for (pattern, given) in checkpoint_files.iter().zip(&self.given.state) {
            let mut found = self.matches(std::slice::from_ref(pattern))?;
            let is_state = found.values().any(|about| !about.is_dir() || do_folders_count)
                || given.iter().any(|path| !found.contains_key(path));
            if !is_state && pattern.as_str() != "." {
                unmatched.get_or_insert(pattern.clone());
            }
            has_state |= is_state;
            entries.append(&mut found);
        }
        entries.append(&mut self.matches(outputs)?);
        entries.retain(|path, about| !self.given.files.is_untouched(path.as_ref(), about));
        let removed = self.removed();
        if !has_state || (entries.is_empty() && removed.is_empty()) {
            return Ok(Copied { saved: None, blobs: Vec::new(), unmatched });
        }
        self.add_parents(&mut entries, &removed)?;

        let mut copier = Copier::new(self, last, abandon);
        let mut saved = copier.copy(entries, last, occasion)?;
        saved.contents.removed = removed;
        saved.contents.stdout = copier.copy_stdout(last.contents.stdout.as_ref())?;
        saved.contents.check()?;
        Ok(Copied { saved: Some(saved), blobs: copier.blobs, unmatched })
    }

    /// A folder that has gone stands for all that was in it.
    fn removed(&self) -> Vec<InnerPath> {
        let given = self.given.state.iter().flatten().chain(&self.given.outputs);
        let gone = given.filter(|path| self.path().join(path).symlink_metadata().is_err());
        let gone = BTreeSet::from_iter(gone);
        let paths = HashSet::<&Path>::from_iter(gone.iter().map(AsRef::as_ref));
        let is_first = |path: &&InnerPath| {
            Path::new(path.as_str()).parent().is_none_or(|parent| !paths.contains(parent))
        };
        gone.iter().copied().filter(is_first).cloned().collect()
    }

    /// Restoring an entry would otherwise change the time of the folder that it is in.
    fn add_parents(&self, entries: &mut Entries, removed: &[InnerPath]) -> Result<(), Invalid> {
        let paths = entries.keys().chain(removed).map(|path| Path::new(path.as_str()));
        let parents = BTreeSet::from_iter(paths.flat_map(|it| it.ancestors().skip(1)));
        let mut real = HashSet::from([Path::new("")]);
        let mut found = Entries::new();
        for parent in parents.into_iter().filter(|it| !it.as_os_str().is_empty()) {
            let about = self.path().join(parent).symlink_metadata().ok().filter(Metadata::is_dir);
            if let Some(about) =
                about.filter(|_| parent.parent().is_some_and(|it| real.contains(it)))
            {
                real.insert(parent);
                found.insert(InnerPath::from_path(parent)?, about);
            }
        }
        entries.append(&mut found);
        Ok(())
    }
}

impl<'a> Copier<'a> {
    fn new(folder: &'a Folder, last: &Saved, abandon: &'a CancellationToken) -> Self {
        let known = last.contents.blobs().map(|(blob, _)| blob).collect();
        Self { folder, abandon, known, blobs: Vec::new() }
    }

    fn copy(
        &mut self,
        entries: Entries,
        last: &Saved,
        occasion: &Occasion,
    ) -> Result<Saved, CopyError> {
        check_count(entries.values().filter(|about| about.is_file()).count())?;
        let earlier =
            HashMap::<_, _>::from_iter(last.contents.files.iter().map(|it| (&it.path, it)));
        let (Saved { mut contents, mut stamps }, mut names) = (Saved::default(), HashMap::new());
        // There, a file can be mapped, changed and unmapped with no change to its stamp.
        let is_in_memory =
            statfs(self.folder.path()).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC);
        let settled = given::now() - SETTLING;
        for (path, about) in entries {
            let (modified, mode) = (self.folder.given.files.moment(&about), about.mode() & 0o777);
            let place = self.folder.path().join(&path);
            if about.is_dir() {
                contents.folders.push(SavedFolder { path, mode, modified });
            } else if about.is_symlink() {
                contents.links.push(SavedLink { target: self.target(&place)?, path, modified });
            } else if let Some(first) = names.get(&(about.dev(), about.ino())).cloned() {
                contents.links.push(SavedLink { path, target: Target::Hard(first), modified });
            } else {
                names.extend(
                    (about.nlink() > 1).then(|| ((about.dev(), about.ino()), path.clone())),
                );
                let stamp = Stamp::of(&about);
                let is_telling = !is_in_memory
                    && matches!(occasion, Occasion::Periodic { mapped } if !mapped.contains(&place));
                let is_the_same = is_telling && last.stamps.get(&path) == Some(&stamp);
                let chunks = match earlier.get(&path).filter(|_| is_the_same) {
                    Some(file) => file.chunks.clone(),
                    None => self.cut(self.folder.open(&path)?, path.as_str())?,
                };
                stamps
                    .extend((is_telling && stamp.changed < settled).then(|| (path.clone(), stamp)));
                contents.files.push(SavedFile::new(path, chunks, mode, modified));
            }
        }
        Ok(Saved { contents, stamps })
    }

    fn target(&self, link: &Path) -> Result<Target, CopyError> {
        let target = fs::read_link(link)?;
        let inside = target.strip_prefix(self.folder.path()).map(|it| Path::new(".").join(it));
        if let Some(inside) = inside.ok().and_then(|it| InnerPath::from_path(&it).ok()) {
            return Ok(Target::Inside(inside));
        }
        let text = target.to_str().ok_or_else(|| invalid!("the link {link:?} is not UTF-8"))?;
        Ok(Target::Text(text.to_owned()))
    }

    /// Only the keeper writes it, and only at its end.
    fn copy_stdout(&mut self, last: Option<&Chunks>) -> Result<Option<Chunks>, CopyError> {
        let path = self.folder.stdout_file();
        match path.metadata().map_or(0, |about| about.len()) {
            size if size == last.map_or(0, |last| last.size) => Ok(last.cloned()),
            _ => self.cut(File::open(path)?, "its standard output").map(Some),
        }
    }

    /// Stages the chunks that are new.
    fn cut(&mut self, file: File, name: &str) -> Result<Chunks, CopyError> {
        check_size(name, file.metadata()?.len())?;
        let (mut chunks, mut bytes) = (None::<Chunks>, Vec::new());
        loop {
            if self.abandon.is_cancelled() {
                return Err(std::io::Error::other("the copy was abandoned").into());
            }
            bytes.clear();
            let size = (&file).take(CHUNK).read_to_end(&mut bytes)? as u64;
            let first = Digest::of(&bytes);
            if (size > 0 || chunks.is_none()) && self.known.insert(first) {
                let mut copy = NamedTempFile::new_in(self.folder.staging())?;
                copy.write_all(&bytes)?;
                self.blobs.push(Staged::new(copy.into_temp_path(), first, size));
            }
            let mut so_far = match chunks.take() {
                Some(mut earlier) => {
                    earlier.more.extend((size > 0).then_some(first));
                    earlier
                }
                None => Chunks { first, more: Vec::new(), size: 0 },
            };
            so_far.size += size;
            if size < CHUNK {
                return Ok(so_far);
            }
            chunks = Some(so_far);
        }
    }
}
