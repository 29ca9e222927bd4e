//! A job's files as one tar.gz.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use regex::bytes::Regex;
use tar::{Archive, Entry, EntryType, Header};

use crate::files::InnerPath;
use crate::pattern::{Found, Kind, unreadable};
use crate::{Digest, Invalid, Size, digest, invalid};

pub const MAX_UNPACKED: Size = Size::gibibytes(256);
pub const MAX_ENTRIES: usize = 1_000_000;
const MAX_NAMES: Size = Size::mebibytes(128);
/// All that may stand between one file's content and the next, such as its name and attributes.
const MAX_HEADERS: Size = Size::mebibytes(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Invalid),
    #[error("cannot write the job's files: {0}")]
    Io(#[from] io::Error),
}

/// Writes a bundle. Times and owners are left out, so the same files always give the same digest.
pub struct Packer<W: Write> {
    archive: tar::Builder<GzEncoder<W>>,
    entries: usize,
    bytes: u64,
}

fn within_limits(entries: usize, bytes: u64) -> Result<(), Invalid> {
    if entries > MAX_ENTRIES || bytes > MAX_UNPACKED.0 {
        return Err(invalid!("it unpacks to over {MAX_UNPACKED} or {MAX_ENTRIES} files"));
    }
    Ok(())
}

impl<W: Write> Packer<W> {
    pub fn new(to: W) -> Self {
        let archive = tar::Builder::new(GzEncoder::new(to, Compression::fast()));
        Self { archive, entries: 0, bytes: 0 }
    }

    pub fn add(&mut self, path: &InnerPath, executable: bool, file: File) -> Result<(), Error> {
        let (mut header, size) = (Header::new_gnu(), file.metadata()?.len());
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(size));
        within_limits(self.entries, self.bytes)?;
        header.set_mode(if executable { 0o755 } else { 0o644 });
        header.set_size(size);
        let mut content = file.take(size);
        self.archive.append_data(&mut header, path, &mut content)?;
        if content.limit() > 0 || content.get_ref().metadata()?.len() != size {
            return Err(invalid!("{:?} changed while it was being read", path.as_str()).into());
        }
        Ok(())
    }

    fn add_bytes(&mut self, path: &InnerPath, bytes: &[u8]) -> Result<(), Error> {
        self.entries += 1;
        within_limits(self.entries, self.bytes)?;
        let mut header = Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(bytes.len() as u64);
        Ok(self.archive.append_data(&mut header, path, bytes)?)
    }

    fn add_folder(&mut self, path: &InnerPath) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(0);
        header.set_entry_type(EntryType::Directory);
        self.archive.append_data(&mut header, path, io::empty())
    }

    pub fn finish(self) -> io::Result<()> {
        self.archive.into_inner()?.finish()?.flush()
    }
}

/// `program` is made executable, since archives and Windows drop the bit.
pub fn pack(
    root: &Path,
    found: &Found,
    program: Option<&InnerPath>,
    to: impl Write,
) -> Result<(), Error> {
    // Beforehand, so that a refusal is quick.
    let size = |path| root.join(path).metadata().map_or(0, |about| about.len());
    within_limits(found.len(), found.keys().map(size).fold(0, u64::saturating_add))
        .map_err(|error| error.within("the bundle is refused"))?;
    let mut packer = Packer::new(to);
    for (path, kind) in found {
        if *kind == Kind::Folder {
            packer.add_folder(path)?;
            continue;
        }
        let file = File::open(root.join(path)).map_err(|e| unreadable(path.as_ref(), &e))?;
        let executable =
            file.metadata()?.permissions().mode() & 0o100 != 0 || Some(path) == program;
        packer.add(path, executable, file)?;
    }
    Ok(packer.finish()?)
}

/// For files that stay where they are. Each entry holds what `note` says of its file.
pub fn pack_notes(
    found: &Found,
    note: impl Fn(&InnerPath) -> Result<Vec<u8>, Invalid>,
    to: impl Write,
) -> Result<(), Error> {
    let mut packer = Packer::new(to);
    found.keys().try_for_each(|path| packer.add_bytes(path, &note(path)?))?;
    Ok(packer.finish()?)
}

/// Lists a bundle's paths, and refuses one that could write or point outside its folder.
pub fn inspect(bundle: impl Read) -> Result<HashSet<InnerPath>, Error> {
    walk(bundle, |_| Ok(()))
}

/// Unpacks into an empty folder, with the checks of [`inspect`].
pub fn unpack(bundle: impl Read, into: &Path) -> Result<(), Error> {
    let extract = |entry: &mut Entry<'_, _>| {
        if entry.header().entry_type().is_dir() {
            // The archive's own mode could make the folder impossible to fill or remove.
            return std::fs::create_dir_all(into.join(entry.path()?));
        }
        entry.unpack_in(into).map(drop)
    };
    walk(bundle, extract).map(drop)
}

/// Gives each file's path, whether it is executable, and its content.
pub fn each_file(
    bundle: impl Read,
    mut visit: impl FnMut(InnerPath, bool, &mut dyn Read) -> Result<(), Invalid>,
) -> Result<(), Invalid> {
    let each = |entry: &mut Entry<'_, _>| {
        let (path, header) = (InnerPath::from_path(&entry.path()?)?, entry.header());
        match header.entry_type() {
            EntryType::Directory => Ok(()),
            EntryType::Link | EntryType::Symlink => Err(invalid!("{path} is a link").into()),
            _ => Ok(visit(path, header.mode()? & 0o100 != 0, entry)?),
        }
    };
    match walk(bundle, each) {
        Ok(_) => Ok(()),
        Err(Error::Refused(invalid)) => Err(invalid),
        Err(Error::Io(error)) => Err(error.downcast().unwrap_or_else(damaged)),
    }
}

#[derive(Debug, Default)]
pub struct Inventory {
    /// The digest of each file's content, or of where each link leads.
    pub files: BTreeMap<InnerPath, Digest>,
    /// Those that hold the word that was looked for.
    pub with_the_word: Vec<InnerPath>,
}

/// Looks for a word in what is written to it.
struct Search<'a> {
    word: &'a Regex,
    latest: Vec<u8>,
    has_found: bool,
}

impl Write for Search<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.latest.drain(..self.latest.len().saturating_sub(self.word.as_str().len()));
        self.latest.extend_from_slice(bytes);
        self.has_found |= self.word.is_match(&self.latest);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Inventory {
    pub fn add(&mut self, bundle: impl Read, word: &str) -> Result<(), Error> {
        let word = Regex::new(&regex::escape(word)).map_err(io::Error::other)?;
        let each = |entry: &mut Entry<'_, _>| {
            if entry.header().entry_type().is_dir() {
                return Ok(());
            }
            let path = InnerPath::from_path(&entry.path()?)?;
            let target = entry.link_name_bytes().unwrap_or_default().into_owned();
            let mut search = Search { word: &word, latest: Vec::new(), has_found: false };
            let (content, _) = digest::copy(target.chain(entry), &mut search, || false)?;
            self.with_the_word.extend(search.has_found.then(|| path.clone()));
            self.files.insert(path, content);
            Ok(())
        };
        walk(bundle, each).map(drop)
    }
}

/// Stops where it is told to, since `tar` reads a header of any length into memory.
struct Rationed<R> {
    bytes: MultiGzDecoder<R>,
    left: Rc<Cell<u64>>,
}

impl<R: Read> Read for Rationed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        let left = self.left.get().checked_sub(count as u64);
        self.left.set(left.ok_or_else(|| invalid!("a file's header is over {MAX_HEADERS}"))?);
        Ok(count)
    }
}

fn walk<R: Read>(
    bundle: R,
    mut visit: impl FnMut(&mut Entry<'_, Rationed<R>>) -> io::Result<()>,
) -> Result<HashSet<InnerPath>, Error> {
    let (left, mut seen) = (Rc::new(Cell::new(MAX_HEADERS.0)), Seen::default());
    let mut archive =
        Archive::new(Rationed { bytes: MultiGzDecoder::new(bundle), left: left.clone() });
    // A bundle's files are dated 1970, and a node's cleaner would take them at once.
    archive.set_preserve_mtime(false);
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let kind = entry.header().entry_type();
        let stored = match kind.is_gnu_sparse() {
            true => entry.header().entry_size().map_err(damaged)?,
            false => entry.size(),
        };
        left.set(stored.saturating_add(MAX_HEADERS.0));
        seen.count(&entry).map_err(|error| error.within("the bundle is refused"))?;
        if kind != EntryType::XGlobalHeader {
            seen.admit(&entry).map_err(|error| error.within("the bundle is refused"))?;
            visit(&mut entry)?;
        }
    }
    // The gzip checksum comes after the archive's last entry.
    io::copy(&mut archive.into_inner().bytes.take(1 << 20), &mut io::sink()).map_err(damaged)?;
    Ok(seen.paths)
}

fn damaged(error: io::Error) -> Invalid {
    invalid!("the bundle is not a whole tar.gz file: {error}")
}

#[derive(Default)]
struct Seen {
    paths: HashSet<InnerPath>,
    links: HashSet<PathBuf>,
    entries: usize,
    bytes: u64,
    name_bytes: u64,
}

impl Seen {
    fn count(&mut self, entry: &Entry<'_, impl Read>) -> Result<(), Invalid> {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(entry.size()));
        let target = entry.link_name_bytes().unwrap_or_default();
        self.name_bytes += (entry.path_bytes().len() + target.len()) as u64;
        match self.name_bytes > MAX_NAMES.0 {
            true => Err(invalid!("the names of its files take over {MAX_NAMES}")),
            false => within_limits(self.entries, self.bytes),
        }
    }

    fn admit(&mut self, entry: &Entry<'_, impl Read>) -> Result<(), Invalid> {
        let inner = InnerPath::from_path(&entry.path().map_err(damaged)?)?;
        let path: &Path = inner.as_ref();
        if let Some(link) = path.ancestors().find(|folder| self.links.contains(*folder)) {
            return Err(invalid!("{path:?} would be written through the link {link:?}"));
        }
        let target = entry.link_name().map_err(damaged)?.unwrap_or_default();
        let inside = match entry.header().entry_type() {
            EntryType::Regular | EntryType::Directory | EntryType::GNUSparse => true,
            EntryType::Symlink => {
                self.links.insert(path.to_owned());
                link_stays_inside(path, &target)
            }
            EntryType::Link => InnerPath::from_path(&target)
                .is_ok_and(|to| self.paths.contains(&to) && !self.links.contains(to.as_ref())),
            _ => return Err(invalid!("{path:?} is not a file, folder or link")),
        };
        if !inside {
            let target = format!("{target:?}");
            return Err(invalid!("{path:?} is a link that points outside it, to {target:.1024}"));
        }
        self.paths.insert(inner);
        Ok(())
    }
}

/// `..` is allowed only at the front, where it climbs real folders. After a name it could climb
/// out of another link.
fn link_stays_inside(link: &Path, target: &Path) -> bool {
    let steps = || target.components().filter(|step| *step != Component::CurDir);
    let climbs = steps().take_while(|step| *step == Component::ParentDir).count();
    climbs < link.components().count()
        && steps().skip(climbs).all(|step| matches!(step, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::pattern::Pattern;

    fn handmade(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for (name, kind, target) in entries {
            let mut header = Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    fn packed(root: &Path) -> Vec<u8> {
        let found = ".".parse::<Pattern>().unwrap().find(root, None).unwrap();
        let mut bytes = Vec::new();
        pack(root, &found, Some(&"run".parse().unwrap()), &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn files_come_back_and_pack_to_the_same_bytes() {
        let (source, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::create_dir(source.path().join("empty")).unwrap();
        fs::write(source.path().join("run"), "#!/bin/sh").unwrap();
        let bytes = packed(source.path());
        unpack(&bytes[..], copy.path()).unwrap();
        assert_eq!(fs::read(copy.path().join("run")).unwrap(), b"#!/bin/sh");
        assert_ne!(copy.path().join("run").metadata().unwrap().permissions().mode() & 0o100, 0);
        assert_eq!(packed(copy.path()), bytes);
        assert!(inspect(&bytes[..bytes.len() - 4]).is_err());
    }

    #[test]
    fn a_word_is_found_wherever_the_reads_cut_it() {
        let word = Regex::new("WORD").unwrap();
        for size in 1..9 {
            let mut search = Search { word: &word, latest: Vec::new(), has_found: false };
            b"a WOR D ".chunks(size).for_each(|piece| search.write_all(piece).unwrap());
            assert!(!search.has_found);
            b"the WORD is".chunks(size).for_each(|piece| search.write_all(piece).unwrap());
            assert!(search.has_found);
        }
    }

    #[test]
    fn nothing_may_reach_outside() {
        use EntryType::{Fifo, Link, Regular, Symlink};
        let cases: [(&[_], _); 8] = [
            (&[("../x", Regular, "")], "`..`"),
            (&[("/x", Regular, "")], "absolute"),
            (&[("x", Symlink, "/etc")], "outside"),
            (&[("a/x", Symlink, "../../y")], "outside"),
            (&[("a", Symlink, "."), ("x", Symlink, "a/..")], "outside"),
            (&[("a", Symlink, "."), ("a/x", Symlink, "..")], "through the link"),
            (&[("a/l", Symlink, ".."), ("x", Link, "a/l")], "outside"),
            (&[("x", Fifo, "")], "not a file"),
        ];
        for (entries, cause) in cases {
            let error = inspect(&handmade(entries)[..]).unwrap_err().to_string();
            assert!(error.contains(cause), "{entries:?}: {error}");
        }
        assert!(inspect(&handmade(&[("a/x", Symlink, "../y")])[..]).is_ok());
    }
}
