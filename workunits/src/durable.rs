//! Files that appear whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

/// Starts the names of files that are not yet published.
pub const UNPUBLISHED: &str = ".part-";

/// Makes a folder, and any above it, for this user alone.
pub fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Closes a file or folder to other accounts, if it exists and is this user's.
pub fn make_private(path: &Path) -> io::Result<()> {
    let is_open = |it: &fs::Metadata| {
        (it.is_file() || it.is_dir())
            && it.mode() & 0o077 != 0
            && it.uid() == nix::unistd::geteuid().as_raw()
    };
    let Some(about) = path.metadata().ok().filter(is_open) else { return Ok(()) };
    fs::set_permissions(path, PermissionsExt::from_mode(about.mode() & 0o700))
}

/// For a file that a library would otherwise make with the umask.
pub fn private_file(path: &Path) -> io::Result<()> {
    // Closing a file that exists would drop the locks that this process has on it.
    if !path.try_exists()? {
        File::options().write(true).create_new(true).mode(0o600).open(path)?;
    }
    make_private(path)
}

/// A private file beside `path`, which is removed unless it is published.
pub fn draft(path: &Path) -> io::Result<NamedTempFile> {
    // The name says whose it is, should its writer be killed.
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let owner =
        name.split_inclusive('+').next().filter(|start| start.len() < 80).unwrap_or_default();
    tempfile::Builder::new()
        .prefix(&format!("{UNPUBLISHED}{owner}"))
        .suffix(".draft")
        .tempfile_in(folder_of(path))
}

/// Puts a draft in place so that it survives a power cut.
pub fn publish(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    sync_folder(folder_of(path))
}

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let mut file = draft(path)?;
    file.write_all(bytes.as_ref())?;
    publish(file, path)
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        outcome => outcome,
    }
}

/// Removes a file that may already be gone.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
