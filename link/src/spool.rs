//! The spool: a folder on the cluster's shared file system, where a leaving worker puts what it
//! has not sent, for the scavenger to upload.
//!
//! A parcel is one file: a line `gleaner-parcel VERSION SHA256 LENGTH`, a JSON header of that
//! length and digest, and then the blobs that the header lists. It needs no lock, and a reader
//! that sees it late or in part notices.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use gleaner_workunits::digest::{self, Digest};
use gleaner_workunits::ids::{Name, random_hex};
use serde::{Deserialize, Serialize};

use crate::client::{self, BlobSource, Client};
use crate::durable;
use crate::work::Report;

const MAGIC: &str = "gleaner-parcel";
const VERSION: &str = "1";
const EXTENSION: &str = "parcel";
const MAX_HEADER: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    report: Report,
    blobs: Vec<(Digest, u64)>,
}

#[derive(Debug, Clone)]
pub struct Spool {
    folder: PathBuf,
}

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// Publishes a parcel, unless `abandon` says that time has run out. `sequence` orders the
    /// parcels of one worker.
    pub fn put(
        &self,
        sequence: u32,
        report: Report,
        blobs: &[BlobSource],
        abandon: impl Fn() -> bool,
    ) -> io::Result<()> {
        durable::private_folder(&self.folder)?;
        let tag = report.sender.placeholder.as_ref().map_or("none", Name::as_str);
        let path = self.folder.join(format!("{tag}+{sequence:06}-{}.{EXTENSION}", random_hex(8)));
        let sizes = blobs.iter().map(|blob| (blob.digest, blob.size)).collect();
        let header = serde_json::to_vec(&Header { report, blobs: sizes })?;

        let mut draft = BufWriter::new(durable::draft(&path)?);
        writeln!(draft, "{MAGIC} {VERSION} {} {}", Digest::of(&header), header.len())?;
        draft.write_all(&header)?;
        for blob in blobs {
            let copied = digest::copy(File::open(&blob.path)?, &mut draft, &abandon)?;
            if copied != (blob.digest, blob.size) {
                return Err(io::Error::other(format!("{} is damaged", blob.path.display())));
            }
        }
        durable::publish(draft.into_inner()?, &path)
    }

    /// The parcels that can be seen now, each worker's in the order it wrote them.
    pub fn list(&self) -> io::Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        paths.sort();
        Ok(paths)
    }
}

/// The tag of the placeholder that left a parcel.
pub fn placeholder_of(parcel: &Path) -> Option<Name> {
    parcel.file_name()?.to_str()?.split_once('+')?.0.parse().ok()
}

#[derive(Debug)]
pub struct Parcel {
    path: PathBuf,
    pub report: Report,
    pub blobs: Vec<BlobSource>,
}

impl Parcel {
    pub fn open(path: &Path) -> io::Result<Self> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "it is incomplete or damaged");
        let mut file = BufReader::new(File::open(path)?);
        let mut line = String::new();
        file.by_ref().take(200).read_line(&mut line)?;
        let (checksum, length) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [MAGIC, VERSION, checksum, length] => (checksum, length),
            [MAGIC, version, ..] if version != VERSION => {
                let message = format!("it has format {version}; this Gleaner reads {VERSION}");
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            _ => return Err(damaged()),
        };
        let length: u64 = length.parse().ok().filter(|&n| n <= MAX_HEADER).ok_or_else(damaged)?;
        let mut header = Vec::new();
        file.by_ref().take(length).read_to_end(&mut header)?;
        if checksum.parse() != Ok(Digest::of(&header)) {
            return Err(damaged());
        }

        let Header { report, blobs: listed } = serde_json::from_slice(&header)?;
        let (mut offset, mut blobs) = (line.len() as u64 + length, Vec::new());
        for (digest, size) in listed {
            blobs.push(BlobSource { digest, size, path: path.to_owned(), offset });
            offset = offset.saturating_add(size);
        }
        if offset != file.get_ref().metadata()?.len() {
            return Err(damaged());
        }
        Ok(Self { path: path.to_owned(), report, blobs })
    }

    /// Uploads the parcel, and removes it only once the server has committed it.
    pub async fn deliver(self, client: &Client) -> Result<(), client::Error> {
        for blob in &self.blobs {
            client.upload(blob).await?;
        }
        client.report(&self.report).await?;
        Ok(durable::remove(&self.path)?)
    }
}

#[cfg(test)]
mod tests {
    use gleaner_workunits::ids::{InstallationId, WorkerId};

    use super::*;
    use crate::work::Sender;

    fn spool_with_a_parcel(folder: &Path, abandon: bool) -> (Spool, Report, io::Result<()>) {
        let sender = Sender {
            installation: InstallationId::random(),
            worker: WorkerId::random(),
            node: "n1".into(),
            placeholder: Some("tag-1".parse().unwrap()),
        };
        let report = Report { sender, events: Vec::new(), holding: Vec::new(), farewell: true };
        let path = folder.join("blob");
        fs::write(&path, "state").unwrap();
        let blob = BlobSource { digest: Digest::of("state"), size: 5, path, offset: 0 };
        let spool = Spool::new(folder.join("spool"));
        let outcome = spool.put(1, report.clone(), &[blob], || abandon);
        (spool, report, outcome)
    }

    #[test]
    fn a_parcel_is_read_whole_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let (spool, report, outcome) = spool_with_a_parcel(folder.path(), false);
        outcome.unwrap();
        let path = &spool.list().unwrap()[0];
        let (parcel, bytes) = (Parcel::open(path).unwrap(), fs::read(path).unwrap());
        assert_eq!(parcel.report, report);
        assert_eq!(placeholder_of(path), report.sender.placeholder);
        let blob_at = parcel.blobs[0].offset as usize;
        assert_eq!(&bytes[blob_at..], b"state");

        for at in 0..bytes.len() {
            fs::write(path, &bytes[..at]).unwrap();
            assert!(Parcel::open(path).is_err(), "cut at {at}");
        }
        for at in 0..blob_at {
            let mut flipped = bytes.clone();
            flipped[at] ^= 0x10;
            fs::write(path, flipped).unwrap();
            assert!(Parcel::open(path).is_err(), "flipped at {at}");
        }
    }

    #[test]
    fn an_abandoned_parcel_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        assert!(spool_with_a_parcel(folder.path(), true).2.is_err());
        assert_eq!(fs::read_dir(folder.path().join("spool")).unwrap().count(), 0);
    }
}
