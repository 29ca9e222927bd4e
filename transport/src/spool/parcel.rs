//! What workers put into the spool, and what they get back.

use std::fs::File;
use std::io;
use std::path::Path;

use gleaner_protocol::work::{LeaseReply, LeaseRequest, Receipt, Report, Sender};
use gleaner_workunits::{Digest, Name, digest};
use serde::{Deserialize, Serialize};

use super::frame;
use crate::client::BlobSource;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Report(Report),
    Lease(LeaseRequest),
}

impl Message {
    pub fn sender(&self) -> &Sender {
        match self {
            Self::Report(Report { sender, .. }) | Self::Lease(LeaseRequest { sender, .. }) => {
                sender
            }
        }
    }

    pub fn tag(&self) -> &str {
        self.sender().placeholder.as_ref().map_or("none", Name::as_str)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Receipt(Receipt),
    /// Their blobs are in the spool, but for the `missing`, which the server could not give.
    Leases {
        leases: LeaseReply,
        missing: Vec<Digest>,
    },
    Refused {
        status: u16,
        detail: String,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    message: Message,
    blobs: Vec<(Digest, u64)>,
}

#[derive(Debug)]
pub struct Parcel {
    pub message: Message,
    pub blobs: Vec<BlobSource>,
}

impl Parcel {
    pub(super) fn write(
        path: &Path,
        message: Message,
        blobs: &[BlobSource],
        abandon: impl Fn() -> bool,
    ) -> io::Result<()> {
        let header =
            Header { message, blobs: blobs.iter().map(|it| (it.digest, it.size)).collect() };
        frame::write(path, &header, |body| {
            for blob in blobs {
                let copied = digest::copy(File::open(&blob.path)?, &mut *body, &abandon)?;
                if copied != (blob.digest, blob.size) {
                    return Err(io::Error::other(format!("{} is damaged", blob.path.display())));
                }
            }
            Ok(())
        })
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let (Header { message, blobs: listed }, body) = frame::read(path)?;
        let (mut offset, mut blobs) = (body.start, Vec::new());
        for (digest, size) in listed {
            blobs.push(BlobSource { digest, size, path: path.to_owned(), offset });
            offset = offset.saturating_add(size);
        }
        if offset == body.end { Ok(Self { message, blobs }) } else { Err(frame::incomplete()) }
    }
}
