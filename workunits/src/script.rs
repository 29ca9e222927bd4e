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

/// Leaves any other file as it is.
pub fn mend_all(folder: &Path) -> io::Result<()> {
    let entries = WalkDir::new(folder).into_iter().flatten();
    entries.filter(|it| it.file_type().is_file()).try_for_each(|it| mend(it.path()))
}

fn mend(path: &Path) -> io::Result<()> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&mut file).take(16).read_to_end(&mut bytes)?;
    let is_for_a_shell = path.extension().is_some_and(|end| end == "sh" || end == "bash");
    if !is_for_a_shell && !names_an_interpreter(&bytes) {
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
