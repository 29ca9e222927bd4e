//! A worker's way to the server.

use std::io;
use std::path::Path;
use std::time::Duration;

use gleaner_protocol::accounts::Role;
use gleaner_protocol::work::{LeaseReply, LeaseRequest, Receipt, Report};
use gleaner_workunits::{Digest, InstallationId};

use crate::blocking;
use crate::client::{BlobSource, Client, Error};
use crate::pieces::{BlobReader, Pieces};
use crate::spool::Mailbox;

#[derive(Debug, Clone)]
pub enum Link {
    Direct(Client),
    Spool(Mailbox),
}

impl Link {
    pub fn direct(&self) -> Option<&Client> {
        match self {
            Self::Direct(client) => Some(client),
            Self::Spool(_) => None,
        }
    }

    /// The server's installation, and what it takes the worker for.
    pub async fn introduce(&self) -> Result<(InstallationId, Role), Error> {
        match self {
            Self::Direct(client) => client.identity().await.map(|it| (it.installation, it.role)),
            Self::Spool(mailbox) => Ok((mailbox.installation, Role::Cluster)),
        }
    }

    pub async fn lease(&self, request: &LeaseRequest) -> Result<LeaseReply, Error> {
        match self {
            Self::Direct(client) => client.lease(request).await,
            Self::Spool(mailbox) => mailbox.lease(request).await,
        }
    }

    /// `blobs`: those of the report's files that the server does not have yet.
    pub async fn report(&self, report: &Report, blobs: &[BlobSource]) -> Result<Receipt, Error> {
        match self {
            Self::Direct(client) => client.report_with(report, blobs).await,
            Self::Spool(mailbox) => mailbox.report(report, blobs.to_vec()).await,
        }
    }

    /// Has `read` take a blob as it comes, so that no copy of it is written. What it gives counts
    /// only if all of the blob turns out sound.
    pub async fn read<T: Send + 'static>(
        &self,
        digest: Digest,
        patience: Duration,
        read: impl FnOnce(BlobReader) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (mut pieces, reader) = Pieces::new(digest);
        let sending = async move {
            match self {
                Self::Direct(client) => client.pour(&mut pieces, patience).await,
                Self::Spool(mailbox) => mailbox.pour(&mut pieces).await,
            }
        };
        let (sent, value) = tokio::join!(sending, blocking(move || read(reader)));
        sent.and_then(|()| Ok(value?))
    }

    pub async fn download(&self, digest: Digest, path: &Path) -> Result<(), Error> {
        match self {
            Self::Direct(client) => client.download(digest, path).await,
            Self::Spool(mailbox) => mailbox.download(digest, path).await,
        }
    }
}
