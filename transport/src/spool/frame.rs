//! The form of every message: a line `gleaner-parcel VERSION SHA256 LENGTH`, a JSON header of that
//! length and digest, and then any blobs. A reader that sees only a part of it notices.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use gleaner_workunits::{Digest, durable};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: &str = "gleaner-parcel";
const VERSION: &str = "1";
const MAX_HEADER: u64 = 256 << 20;

pub fn incomplete() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is incomplete or damaged")
}

pub fn write(
    path: &Path,
    header: &impl Serialize,
    body: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    durable::private_folder(&path.with_file_name(""))?;
    let (header, mut draft) = (serde_json::to_vec(header)?, BufWriter::new(durable::draft(path)?));
    writeln!(draft, "{MAGIC} {VERSION} {} {}", Digest::of(&header), header.len())?;
    draft.write_all(&header)?;
    body(&mut draft)?;
    durable::publish(draft.into_inner()?, path)
}

/// Gives the header, and where the body lies.
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<(T, std::ops::Range<u64>)> {
    let mut file = BufReader::new(File::open(path)?);
    let mut line = String::new();
    file.by_ref().take(200).read_line(&mut line)?;
    let (checksum, length) = match line.split_whitespace().collect::<Vec<_>>()[..] {
        [MAGIC, VERSION, checksum, length] => (checksum, length),
        [MAGIC, version, ..] if version != VERSION => {
            let message = format!("it has format {version}; this Gleaner reads {VERSION}");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        _ => return Err(incomplete()),
    };
    let length: u64 = length.parse().ok().filter(|&n| n <= MAX_HEADER).ok_or_else(incomplete)?;
    let mut header = Vec::new();
    file.by_ref().take(length).read_to_end(&mut header)?;
    if checksum.parse() != Ok(Digest::of(&header)) {
        return Err(incomplete());
    }
    let body = line.len() as u64 + length..file.get_ref().metadata()?.len();
    Ok((serde_json::from_slice(&header)?, body))
}
