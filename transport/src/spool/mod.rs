//! The spool: a folder on the cluster's shared file system, through which workers reach the server.
//! The scavenger relays it.
//!
//! NFS and Lustre show files late, in part and out of order, and may have no locks. So each message
//! is one checksummed file, published by rename, with one writer and one reader.
//!
//! | file | from | holds |
//! | --- | --- | --- |
//! | `TAG+N-ID.parcel` | a leaving worker | what it had not sent; it waits for no reply |
//! | `TAG+ID.request` | a worker with no route out | a report with its files, or a request for units |
//! | `replies/TAG+ID.reply` | the scavenger | the server's answer to that request |
//! | `blobs/SHA256` | the scavenger | a file that leased units need |
//! | `blobs/TAG+WORKER` | the scavenger | a line for each blob that a worker's leases need |

mod calls;
mod frame;
mod mailbox;
mod parcel;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use gleaner_protocol::work::{LeaseReply, LeaseRequest, Report};
use gleaner_workunits::durable::{self, UNPUBLISHED};
use gleaner_workunits::{Digest, Name, random_hex};

pub use self::calls::CallBox;
pub use self::mailbox::Mailbox;
pub use self::parcel::{Message, Parcel, Reply};
use crate::client::BlobSource;

const PARCEL: &str = "parcel";
const REQUEST: &str = "request";

#[derive(Debug, Clone)]
pub struct Spool {
    folder: PathBuf,
}

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    fn replies(&self) -> PathBuf {
        self.folder.join("replies")
    }

    fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.blobs().join(digest.to_string())
    }

    /// Where a blob is put together, so that a download that broke off can go on.
    pub fn partial_blob(&self, digest: Digest) -> PathBuf {
        self.blob(digest).with_extension("partial")
    }

    fn reply_to(&self, request: &Path) -> PathBuf {
        self.replies().join(request.file_name().unwrap_or_default()).with_extension("reply")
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
        let message = Message::Report(report);
        let name = format!("{}+{sequence:06}-{}.{PARCEL}", message.tag(), random_hex(8));
        Parcel::write(&self.folder.join(name), message, blobs, abandon)
    }

    /// The parcels and requests that can be seen now, each worker's parcels in their order.
    pub fn list(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = files_in(&self.folder)?;
        paths.retain(|path| is_request(path) || path.extension().is_some_and(|end| end == PARCEL));
        paths.sort();
        Ok(paths)
    }

    pub fn answer(&self, request: &Path, reply: &Reply) -> io::Result<()> {
        frame::write(&self.reply_to(request), reply, |_| Ok(()))
    }

    /// Keeps the blobs of these leases, and lets go of those that the worker has finished with.
    pub fn keep_blobs(&self, request: &LeaseRequest, reply: &LeaseReply) -> io::Result<()> {
        let LeaseRequest { sender, sequence, holding, .. } = request;
        let tag = sender.placeholder.as_ref().map_or("none", Name::as_str);
        let list = self.blobs().join(format!("{tag}+{}", sender.worker));
        let known = match fs::read_to_string(&list) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            known => known?,
        };
        let holding: HashSet<String> = holding.iter().map(ToString::to_string).collect();
        // A request that comes late does not know of the leases that followed it.
        let is_needed = |line: &&str| match Vec::from_iter(line.split(' '))[..] {
            [_, attempt, asked] => {
                holding.contains(attempt) || asked.parse().is_ok_and(|it: u32| it >= *sequence)
            }
            _ => false,
        };
        let mut lines = BTreeSet::from_iter(known.lines().filter(is_needed).map(str::to_owned));
        for batch in &reply.batches {
            for lease in &batch.leases {
                let line = |blob| format!("{blob} {} {sequence}", lease.attempt);
                lines.extend(batch.blobs_of(lease).map(line));
            }
        }
        let text = Vec::from_iter(lines).join("\n");
        if text != known {
            durable::private_folder(&self.blobs())?;
            durable::write(&list, text)?;
        }
        Ok(())
    }

    /// Removes the replies, blobs and drafts that no living placeholder needs. Parcels and
    /// requests stay until the server has them.
    pub fn sweep(&self, is_alive: impl Fn(&Name) -> bool) -> io::Result<()> {
        let is_dead = |path: &PathBuf| placeholder_of(path).is_some_and(|tag| !is_alive(&tag));
        let (lists, blobs): (Vec<_>, Vec<_>) =
            files_in(&self.blobs())?.into_iter().partition(|path| placeholder_of(path).is_some());
        let needed = lists.iter().filter(|list| !is_dead(list)).map(fs::read_to_string);
        let needed = needed.collect::<io::Result<Vec<String>>>()?;
        let needed: HashSet<&str> = needed.iter().flat_map(|it| it.split_whitespace()).collect();
        let is_unneeded = |path: &PathBuf| {
            !needed.contains(&*path.file_stem().unwrap_or_default().to_string_lossy())
        };

        let mut drafts = files_in(&self.folder)?;
        drafts.retain(|path| name_of(path).starts_with(UNPUBLISHED));
        let dead =
            [drafts, files_in(&self.replies())?, lists].into_iter().flatten().filter(is_dead);
        dead.chain(blobs.into_iter().filter(is_unneeded))
            .try_for_each(|path| durable::remove(&path))
    }
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Opening a folder makes NFS forget that a file was not in it.
fn refresh(path: &Path) {
    let _ = fs::File::open(path.with_file_name(""));
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Whether a worker waits for the answer.
pub fn is_request(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == REQUEST)
}

/// The tag of the placeholder that a file belongs to.
pub fn placeholder_of(path: &Path) -> Option<Name> {
    name_of(path).trim_start_matches(UNPUBLISHED).split_once('+')?.0.parse().ok()
}

#[cfg(test)]
mod tests;
