//! What a checkpoint holds: how a unit's folder differs from a fresh one, and what it has printed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::files::{InnerPath, MAX_BLOB, MAX_FILES, Manifest};
use crate::{Digest, Invalid, Size, StoredFile, invalid, is_default};

/// Large files are cut at fixed places, so that only the chunks that change are stored again.
pub const CHUNK: u64 = 4 << 20;
/// The most that all names in a checkpoint may take, so that it fits a message.
const MAX_NAMES: Size = Size::mebibytes(12);
const SECOND: i64 = 1_000_000_000;
/// No restored file is older than this, so that a node's cleaner spares them all.
const OLDEST: i64 = 24 * 3600 * SECOND;

/// A time, as nanoseconds after that of the job's own files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub i64);

impl Moment {
    pub const GIVEN: Self = Self(0);
}

/// A file with no time was made from the job's files, and so is newer than those.
impl Default for Moment {
    fn default() -> Self {
        Self(SECOND)
    }
}

/// Bytes as one blob of any size, or as several of [`CHUNK`] bytes and a shorter last one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunks {
    #[serde(rename = "sha256")]
    pub first: Digest,
    #[serde(default, skip_serializing_if = "is_default")]
    pub more: Vec<Digest>,
    pub size: u64,
}

impl Chunks {
    /// Each with its size.
    pub fn blobs(&self) -> impl Iterator<Item = (Digest, u64)> {
        let longest = if self.more.is_empty() { self.size } else { CHUNK };
        let sized = move |(before, &blob): (u64, &Digest)| {
            (blob, longest.min(self.size.saturating_sub(before * CHUNK)))
        };
        (0..).zip([&self.first].into_iter().chain(&self.more)).map(sized)
    }

    fn is_sound(&self) -> bool {
        self.more.is_empty() || self.size.div_ceil(CHUNK) == self.more.len() as u64 + 1
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedFile {
    pub path: InnerPath,
    #[serde(flatten)]
    pub chunks: Chunks,
    pub executable: bool,
    /// Only if it is not the usual one.
    #[serde(default, skip_serializing_if = "is_default")]
    mode: Option<u32>,
    #[serde(default)]
    pub modified: Moment,
}

impl SavedFile {
    pub fn new(path: InnerPath, chunks: Chunks, mode: u32, modified: Moment) -> Self {
        let usual = Self { path, chunks, executable: mode & 0o100 != 0, mode: None, modified };
        Self { mode: Some(mode & 0o777).filter(|&mode| mode != usual.mode()), ..usual }
    }

    pub fn mode(&self) -> u32 {
        self.mode.unwrap_or(if self.executable { 0o755 } else { 0o644 })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedFolder {
    pub path: InnerPath,
    pub mode: u32,
    pub modified: Moment,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedLink {
    pub path: InnerPath,
    pub target: Target,
    pub modified: Moment,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A symbolic link, as it was written.
    Text(String),
    /// One with an absolute path into the unit's folder, which has another name in each attempt.
    Inside(InnerPath),
    /// A hard link: another name of one of the checkpoint's files.
    Hard(InnerPath),
}

/// Each list is in path order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    pub files: Vec<SavedFile>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub folders: Vec<SavedFolder>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub links: Vec<SavedLink>,
    /// Of the job's own files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub removed: Vec<InnerPath>,
    /// Over all the attempts that led here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stdout: Option<Chunks>,
    /// Files in place stay there. This changes whenever they do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_place: Option<Digest>,
}

impl From<Manifest> for Contents {
    fn from(files: Manifest) -> Self {
        let saved = |StoredFile { path, sha256, size, executable }| {
            let chunks = Chunks { first: sha256, more: Vec::new(), size };
            SavedFile { path, chunks, executable, mode: None, modified: Moment::default() }
        };
        Self { files: files.into_iter().map(saved).collect(), ..Self::default() }
    }
}

impl Contents {
    /// The files that are one blob each, as all of an MPI job's are.
    pub fn whole_files(&self) -> Manifest {
        let stored = |SavedFile { path, chunks, executable, .. }: &SavedFile| StoredFile {
            path: path.clone(),
            sha256: chunks.first,
            size: chunks.size,
            executable: *executable,
        };
        self.files.iter().filter(|file| file.chunks.more.is_empty()).map(stored).collect()
    }

    fn chunks(&self) -> impl Iterator<Item = &Chunks> {
        self.files.iter().map(|file| &file.chunks).chain(&self.stdout)
    }

    /// Each with its size. Some may be the same.
    pub fn blobs(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.chunks().flat_map(Chunks::blobs)
    }

    /// Its files, folders and links.
    pub fn entries(&self) -> impl Iterator<Item = (&InnerPath, Moment)> {
        (self.files.iter().map(|it| (&it.path, it.modified)))
            .chain(self.folders.iter().map(|it| (&it.path, it.modified)))
            .chain(self.links.iter().map(|it| (&it.path, it.modified)))
    }

    fn name_bytes(&self) -> usize {
        let targets = self.links.iter().map(|link| match &link.target {
            Target::Text(text) => text.len(),
            Target::Inside(path) | Target::Hard(path) => path.as_str().len(),
        });
        let paths = self.entries().map(|(path, _)| path).chain(&self.removed);
        paths.map(|path| path.as_str().len()).chain(targets).sum()
    }

    /// Roughly its size in a message.
    pub fn weight(&self) -> usize {
        self.name_bytes() + 80 * (self.entries().count() + self.blobs().count())
    }

    /// Whether a program would find the same in both. Times and output are no progress.
    pub fn is_as_far_as(&self, other: &Self) -> bool {
        let bare = |contents: &Self| {
            let mut bare = Self { stdout: None, ..contents.clone() };
            bare.files.iter_mut().for_each(|it| it.modified = Moment::GIVEN);
            bare.folders.iter_mut().for_each(|it| it.modified = Moment::GIVEN);
            bare.links.iter_mut().for_each(|it| it.modified = Moment::GIVEN);
            bare
        };
        bare(self) == bare(other)
    }

    /// Refuses what is past a limit, or could lead its restorer out of the unit's folder.
    pub fn check(&self) -> Result<(), Invalid> {
        let counts = [self.files.len(), self.folders.len(), self.links.len(), self.removed.len()];
        counts.into_iter().try_for_each(check_count)?;
        if self.name_bytes() as u64 > MAX_NAMES.0 {
            return Err(invalid!("the names of its files take over {MAX_NAMES}"));
        } else if !self.chunks().all(|it| it.is_sound() && it.size <= MAX_BLOB.0) {
            return Err(invalid!("the chunks of a file do not add up"));
        }
        let files = BTreeSet::from_iter(self.files.iter().map(|it| &it.path));
        let mut is_folder = HashMap::<&Path, bool>::new();
        let leaves = files.iter().copied().chain(self.links.iter().map(|it| &it.path));
        is_folder.extend(leaves.map(|path| (path.as_ref(), false)));
        is_folder.extend(self.folders.iter().map(|it| (it.path.as_ref(), true)));
        let is_misplaced = |path: &InnerPath| {
            let mut above = Path::new(path.as_str()).ancestors().skip(1);
            path.is_root() || above.any(|it| is_folder.get(it) == Some(&false))
        };
        let is_loose =
            |link: &SavedLink| matches!(&link.target, Target::Hard(to) if !files.contains(to));
        let is_a_tree = is_folder.len() == self.entries().count()
            && !self.entries().any(|(path, _)| is_misplaced(path))
            && !self.removed.iter().any(InnerPath::is_root)
            && !self.links.iter().any(is_loose);
        if is_a_tree { Ok(()) } else { Err(invalid!("its entries are not those of one folder")) }
    }

    /// The Unix time, in nanoseconds, that each moment gets when this is restored at `now`. All move
    /// by one offset into the recent past, and only long gaps between them shrink.
    pub fn timeline(&self, now: i64) -> BTreeMap<Moment, i64> {
        let moments = self.entries().map(|(_, moment)| moment).chain([Moment::GIVEN]);
        let moments = BTreeSet::from_iter(moments);
        let (longest_gap, mut timeline) = (OLDEST / moments.len() as i64, BTreeMap::new());
        let mut latest = None;
        for moment in moments {
            let after = |(Moment(earlier), time): (Moment, i64)| {
                time + moment.0.saturating_sub(earlier).min(longest_gap)
            };
            let time = latest.map_or(0, after);
            timeline.insert(moment, time);
            latest = Some((moment, time));
        }
        // However coarse the file system's clock, the next write is later than all of these, and
        // the job's own files have a time that it can hold.
        let given = timeline[&Moment::GIVEN];
        let span = latest.map_or(0, |(_, time)| time - given);
        let offset = ((now - span) / SECOND - 1) * SECOND - given;
        timeline.values_mut().for_each(|time| *time += offset);
        timeline
    }
}

/// For the files of a checkpoint or a result, and for each other kind of entry.
pub fn check_count(count: usize) -> Result<(), Invalid> {
    match count > MAX_FILES {
        true => Err(invalid!("it has over {MAX_FILES} files to bring back; pack them into one")),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(path: &str, modified: i64) -> SavedFile {
        let chunks = Chunks { first: Digest::of(path), more: Vec::new(), size: 1 };
        SavedFile::new(path.parse().unwrap(), chunks, 0o644, Moment(modified))
    }

    fn link(path: &str, target: Target) -> SavedLink {
        SavedLink { path: path.parse().unwrap(), target, modified: Moment::GIVEN }
    }

    fn of(files: Vec<SavedFile>, links: Vec<SavedLink>) -> Contents {
        Contents { files, links, ..Contents::default() }
    }

    #[test]
    fn a_file_is_one_blob_of_any_size_or_several_chunks() {
        let sizes = |more, size| {
            let chunks = Chunks { first: Digest::of(""), more: vec![Digest::of(""); more], size };
            chunks.is_sound().then(|| Vec::from_iter(chunks.blobs().map(|(_, size)| size)))
        };
        assert_eq!(sizes(0, 9 * CHUNK), Some(vec![9 * CHUNK]));
        assert_eq!(sizes(2, 2 * CHUNK + 1), Some(vec![CHUNK, CHUNK, 1]));
        assert_eq!(sizes(2, 2 * CHUNK), None);
    }

    #[test]
    fn times_keep_their_order_and_all_become_recent() {
        let (now, year) = (1_800_000_000 * SECOND + 17, 365 * OLDEST);
        let moments = [i64::MIN, -year, 5, 7, 90 * SECOND, year, i64::MAX];
        let contents = of(moments.iter().map(|&it| file("a", it)).collect(), Vec::new());
        let timeline = contents.timeline(now);
        assert!(timeline.values().is_sorted_by(|a, b| a < b));
        assert!(timeline.values().all(|time| (now - OLDEST..=now - SECOND).contains(time)));
        assert_eq!(timeline[&Moment(90 * SECOND)] - timeline[&Moment::GIVEN], 90 * SECOND);
        assert_eq!(timeline[&Moment::GIVEN] % SECOND, 0);
    }

    #[test]
    fn a_changed_time_is_no_progress() {
        let at = |modified| of(vec![file("a", modified)], Vec::new());
        assert!(at(1).is_as_far_as(&at(2)));
        assert!(!at(1).is_as_far_as(&Contents { removed: vec!["b".parse().unwrap()], ..at(1) }));
    }

    #[test]
    fn nothing_lies_behind_a_link() {
        let away = |path| link(path, Target::Text("/etc".into()));
        let hard = |to: &str| link("b", Target::Hard(to.parse().unwrap()));
        assert_eq!(of(vec![file("a/x", 0)], vec![away("c"), hard("a/x")]).check(), Ok(()));
        for links in [vec![away("a")], vec![away("a/x")], vec![away(".")], vec![hard("c")]] {
            assert!(of(vec![file("a/x", 0)], links.clone()).check().is_err(), "{links:?}");
        }
    }
}
