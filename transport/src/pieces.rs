//! Hands a blob, as it arrives, to a reader on a thread that may block.

use std::io::{self, Read};

use bytes::{Buf, Bytes, BytesMut};
use gleaner_workunits::Digest;
use gleaner_workunits::digest::Hasher;
use tokio::fs::File;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;

const UNDER_WAY: usize = 8;
const OF_A_FILE: usize = 1 << 20;

pub(crate) struct Pieces {
    pub digest: Digest,
    /// How many bytes have been passed on.
    pub count: u64,
    hasher: Hasher,
    sender: mpsc::Sender<Bytes>,
}

/// It ends early if the transfer fails.
pub struct BlobReader {
    piece: Bytes,
    receiver: mpsc::Receiver<Bytes>,
}

impl Pieces {
    pub fn new(digest: Digest) -> (Self, BlobReader) {
        let (sender, receiver) = mpsc::channel(UNDER_WAY);
        let pieces = Self { digest, count: 0, hasher: Hasher::default(), sender };
        (pieces, BlobReader { piece: Bytes::new(), receiver })
    }

    /// A reader that has given up may have met damage, which only the rest can show.
    pub async fn add(&mut self, piece: Bytes) {
        self.hasher.update(&piece);
        self.count += piece.len() as u64;
        let _ = self.sender.send(piece).await;
    }

    pub async fn add_file(&mut self, mut file: File) -> io::Result<()> {
        loop {
            let mut piece = BytesMut::with_capacity(OF_A_FILE);
            match file.read_buf(&mut piece).await? {
                0 => return Ok(()),
                _ => self.add(piece.freeze()).await,
            }
        }
    }

    /// Only for when all have been added.
    pub fn are_sound(&mut self) -> bool {
        std::mem::take(&mut self.hasher).finish() == self.digest
    }
}

impl Read for BlobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let Some(next) = self.receiver.blocking_recv() else { return Ok(0) };
            self.piece = next;
        }
        (&mut self.piece).reader().read(buffer)
    }
}
