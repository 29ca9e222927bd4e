//! Scripts as they come from Windows or out of an archive: with CRLF, a byte-order mark or no run bit.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use walkdir::WalkDir;

const MARK: &[u8] = b"\xef\xbb\xbf";
const MAX_BYTES: u64 = 16 << 20;

/// Some data formats also start with `#!`, but name no path.
fn names_an_interpreter(start: &[u8]) -> bool {
    let rest = start.strip_prefix(MARK).unwrap_or(start).strip_prefix(b"#!");
    rest.is_some_and(|rest| rest.trim_ascii_start().starts_with(b"/"))
}

/// `None` if it needs no change. A script with LF at first may hold CR on purpose.
fn mended(script: &[u8]) -> Option<Vec<u8>> {
    let text = script.strip_prefix(MARK).unwrap_or(script);
    let lines = || text.split_inclusive(|&byte| byte == b'\n');
    if !lines().next()?.ends_with(b"\r\n") || text.contains(&0) {
        return (text.len() < script.len()).then(|| text.to_vec());
    }
    let parts =
        lines().flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |it| [it, b"\n"]));
    Some(parts.flatten().copied().collect())
}

/// The start of a script. Absent for any other file.
fn head(path: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path).ok()?.take(256).read_to_end(&mut start).ok()?;
    (is_for_a_shell(path) || names_an_interpreter(&start)).then_some(start)
}

fn is_for_a_shell(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == "sh" || end == "bash")
}

/// Whether only a mended copy of it could run.
pub fn is_from_windows(path: &Path) -> bool {
    head(path).is_some_and(|start| mended(&start).is_some())
}

/// What the kernel would put before the name of a script that lacks its run bit. Empty for any other file.
pub fn interpreter_if_needed(path: &Path) -> Vec<String> {
    let lacks_it = path.metadata().is_ok_and(|about| about.permissions().mode() & 0o111 == 0);
    let start = lacks_it.then(|| head(path)).flatten().unwrap_or_default();
    let start = String::from_utf8_lossy(&start);
    let line = start.lines().next().and_then(|line| line.strip_prefix("#!"));
    line.iter()
        .flat_map(|it| it.trim().splitn(2, [' ', '\t']))
        .map(|it| it.trim().to_owned())
        .collect()
}

/// Leaves any other file as it is.
pub fn mend_all(folder: &Path) -> io::Result<()> {
    let entries = WalkDir::new(folder).into_iter().flatten();
    entries.filter(|it| it.file_type().is_file()).try_for_each(|it| mend(it.path()))
}

fn mend(path: &Path) -> io::Result<()> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&mut file).take(16).read_to_end(&mut bytes)?;
    if !is_for_a_shell(path) && !names_an_interpreter(&bytes) {
        return Ok(());
    }
    file.set_permissions(Permissions::from_mode(0o755))?;
    if file.metadata()?.len() > MAX_BYTES {
        return Ok(());
    }
    file.read_to_end(&mut bytes)?;
    mended(&bytes).map_or(Ok(()), |text| fs::write(path, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_windows_added_is_taken_out() {
        assert_eq!(mended(b"\xef\xbb\xbf#!/bin/sh\r\na\rb\r\nc").unwrap(), b"#!/bin/sh\na\rb\nc");
        assert_eq!(mended(b"#!/bin/sh\nprintf 'a\r\n'"), None);
        assert!(names_an_interpreter(b"#! /bin/sh") && !names_an_interpreter(b"#! FIELDS time"));
    }
}
