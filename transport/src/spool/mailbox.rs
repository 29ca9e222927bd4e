//! A worker's end of the spool. To the worker, each call is like one over HTTP, only slower.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use gleaner_protocol::work::{LeaseReply, LeaseRequest, Receipt, Report};
use gleaner_workunits::{Digest, InstallationId, digest, durable, random_hex};
use tokio::time::{Instant, sleep};

use super::{Message, Parcel, REQUEST, Reply, Spool, frame, refresh};
use crate::blocking;
use crate::client::{BlobSource, Error};
use crate::pieces::Pieces;

const FIRST_LOOK: Duration = Duration::from_millis(150);
const RAREST_LOOKS: Duration = Duration::from_secs(2);
/// How much later than its request's removal a reply may become visible.
const LATENESS: Duration = Duration::from_secs(120);

#[derive(Debug, Clone)]
pub struct Mailbox {
    spool: Spool,
    pub installation: InstallationId,
    /// Blobs that will not come.
    missing: Arc<Mutex<HashSet<Digest>>>,
}

impl Mailbox {
    pub fn new(spool: Spool, installation: InstallationId) -> Self {
        Self { spool, installation, missing: Arc::default() }
    }

    fn missing(&self) -> std::sync::MutexGuard<'_, HashSet<Digest>> {
        self.missing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn lease(&self, request: &LeaseRequest) -> Result<LeaseReply, Error> {
        match self.exchange(Message::Lease(request.clone()), Vec::new()).await? {
            Reply::Leases { leases, missing } => {
                *self.missing() = HashSet::from_iter(missing);
                Ok(leases)
            }
            other => Err(refusal(other)),
        }
    }

    /// Returns once the server has committed it.
    pub async fn report(&self, report: &Report, blobs: Vec<BlobSource>) -> Result<Receipt, Error> {
        match self.exchange(Message::Report(report.clone()), blobs).await? {
            Reply::Receipt(receipt) => Ok(receipt),
            other => Err(refusal(other)),
        }
    }

    fn expect(&self, digest: Digest) -> Result<(), Error> {
        match self.missing().contains(&digest) {
            true => Err(Error::Damaged(format!("the server cannot give the blob {digest}"))),
            false => Ok(()),
        }
    }

    pub(crate) async fn pour(&self, pieces: &mut Pieces) -> Result<(), Error> {
        self.expect(pieces.digest)?;
        let source = self.spool.blob(pieces.digest);
        let open = blocking(move || {
            refresh(&source);
            Ok(File::open(source).ok())
        });
        if let Some(file) = open.await? {
            pieces.add_file(file.into()).await?;
        }
        if pieces.are_sound() { Ok(()) } else { Err(late(pieces.digest)) }
    }

    pub async fn download(&self, digest: Digest, path: &Path) -> Result<(), Error> {
        self.expect(digest)?;
        let (source, target) = (self.spool.blob(digest), File::create(path)?);
        let copy = blocking(move || {
            refresh(&source);
            File::open(source).ok().map(|file| digest::copy(file, target, || false)).transpose()
        });
        match copy.await? {
            Some((copied, _)) if copied == digest => Ok(()),
            _ => Err(late(digest)),
        }
    }

    async fn exchange(&self, message: Message, blobs: Vec<BlobSource>) -> Result<Reply, Error> {
        let request =
            self.spool.folder.join(format!("{}+{}.{REQUEST}", message.tag(), random_hex(8)));
        let (path, reply) = (request.clone(), self.spool.reply_to(&request));
        let written = blocking(move || Parcel::write(&path, message, &blobs, || false)).await;
        written.map_err(|error| Error::Spool(format!("cannot write to it: {error}")))?;

        let (mut pause, mut last_seen) = (FIRST_LOOK, Instant::now());
        while last_seen.elapsed() < LATENESS {
            sleep(pause).await;
            pause = RAREST_LOOKS.min(pause * 5 / 4);
            let (request, reply): (PathBuf, PathBuf) = (request.clone(), reply.clone());
            let look = blocking(move || {
                refresh(&reply);
                let answer =
                    frame::read::<Reply>(&reply).ok().inspect(|_| drop(durable::remove(&reply)));
                Ok((answer, request.exists()))
            });
            match look.await? {
                (Some((answer, _)), _) => return Ok(answer),
                (None, true) => last_seen = Instant::now(),
                (None, false) => {}
            }
        }
        Err(Error::Spool("no reply has come".into()))
    }
}

fn late(blob: Digest) -> Error {
    Error::Spool(format!("the blob {blob} has not arrived"))
}

fn refusal(reply: Reply) -> Error {
    match reply {
        Reply::Refused { status, detail } => Error::Refused { status, detail },
        _ => Error::Spool("the reply is to another kind of request".into()),
    }
}
