//! Lays a checkpoint over a fresh folder. Nothing here writes through a link.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use gleaner_transport::{Link, blocking, client};
use gleaner_workunits::checkpoint::{Chunks, Contents, Moment, Target};
use gleaner_workunits::files::InnerPath;
use tempfile::NamedTempFile;

use super::folder::Folder;
use super::given::set_time;
use crate::{cache, scratch};

pub async fn restore(
    folder: &Folder,
    link: &Link,
    contents: &Contents,
    timeline: BTreeMap<Moment, i64>,
) -> Result<(), client::Error> {
    contents.check().map_err(|error| client::Error::Damaged(error.0))?;
    let (root, all) = (folder.path().to_owned(), contents.clone());
    let (root, all) = blocking(move || clear_the_way(&root, &all).map(|()| (root, all))).await?;
    for file in &contents.files {
        fetch(folder, link, &file.chunks, &root.join(&file.path)).await?;
    }
    if let Some(stdout) = &contents.stdout {
        fetch(folder, link, stdout, &folder.stdout_file()).await?;
    }
    Ok(blocking(move || finish(&root, &all, &timeline)).await?)
}

async fn fetch(
    folder: &Folder,
    link: &Link,
    chunks: &Chunks,
    path: &Path,
) -> Result<(), client::Error> {
    cache::fetch(link, chunks.first, path).await?;
    for &blob in &chunks.more {
        let (chunk, path) = (NamedTempFile::new_in(folder.staging())?, path.to_owned());
        cache::fetch(link, blob, chunk.path()).await?;
        let append = move || {
            io::copy(&mut File::open(chunk.path())?, &mut File::options().append(true).open(path)?)
        };
        blocking(append).await?;
    }
    Ok(())
}

/// Removes what the unit has removed or replaced, and makes its folders.
fn clear_the_way(root: &Path, contents: &Contents) -> io::Result<()> {
    for path in &contents.removed {
        if parents(root, path).all(|parent| is_a_folder(&parent)) {
            remove(&root.join(path))?;
        }
    }
    for folder in &contents.folders {
        parents(root, &folder.path).chain([root.join(&folder.path)]).try_for_each(make_folder)?;
    }
    let links = contents.links.iter().map(|link| &link.path);
    contents.files.iter().map(|file| &file.path).chain(links).try_for_each(|it| vacate(root, it))
}

/// Leaves nothing at the path, and real folders above it.
pub fn vacate(root: &Path, path: &InnerPath) -> io::Result<()> {
    parents(root, path).try_for_each(make_folder)?;
    remove(&root.join(path))
}

/// Links come after all that is written. Modes and times come last, since a folder may be closed
/// to writing, and what is made in it changes its time.
fn finish(root: &Path, contents: &Contents, timeline: &BTreeMap<Moment, i64>) -> io::Result<()> {
    for link in &contents.links {
        match &link.target {
            Target::Text(text) => symlink(text, root.join(&link.path))?,
            Target::Inside(path) if path.is_root() => symlink(root, root.join(&link.path))?,
            Target::Inside(path) => symlink(root.join(path), root.join(&link.path))?,
            Target::Hard(file) => fs::hard_link(root.join(file), root.join(&link.path))?,
        }
    }
    for (path, moment) in contents.entries() {
        set_time(&root.join(path), timeline[&moment])?;
    }
    let files = contents.files.iter().map(|file| (&file.path, file.mode()));
    let folders = contents.folders.iter().rev().map(|folder| (&folder.path, folder.mode));
    files.chain(folders).try_for_each(|(path, mode)| {
        fs::set_permissions(root.join(path), Permissions::from_mode(mode & 0o777))
    })
}

/// From the top down.
fn parents(root: &Path, path: &InnerPath) -> impl Iterator<Item = PathBuf> {
    path.as_str().match_indices('/').map(|(end, _)| root.join(&path.as_str()[..end]))
}

fn is_a_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|about| about.is_dir())
}

fn make_folder(path: PathBuf) -> io::Result<()> {
    if is_a_folder(&path) { Ok(()) } else { remove(&path).and_then(|()| fs::create_dir(path)) }
}

fn remove(path: &Path) -> io::Result<()> {
    if is_a_folder(path) {
        scratch::remove_tree(path);
    }
    gleaner_workunits::durable::remove(path)
}
