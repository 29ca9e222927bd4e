//! A command's calls to the process that has a folder's server open, which may be on another host.
//! `ID.call` is answered by `ID.answer`, and the caller removes both.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use gleaner_workunits::{Digest, durable, random_hex};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::{files_in, frame, refresh};
use crate::client::{Answer, Call};

const CALL: &str = "call";
const FIRST_LOOK: Duration = Duration::from_millis(5);
const RAREST_LOOKS: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CallBox(pub PathBuf);

/// Dropping it takes the call back.
struct Posted(PathBuf);

impl Drop for Posted {
    fn drop(&mut self) {
        let _ = durable::remove(&self.0).and(durable::remove(&answer_to(&self.0)));
    }
}

fn answer_to(call: &Path) -> PathBuf {
    call.with_extension("answer")
}

fn write(path: &Path, head: impl Serialize, body: &[u8]) -> io::Result<()> {
    frame::write(path, &(head, Digest::of(body)), |to| to.write_all(body))
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<(T, Bytes)> {
    let ((head, digest), place) = frame::read::<(T, Digest)>(path)?;
    let mut body =
        vec![0; place.end.saturating_sub(place.start).try_into().map_err(io::Error::other)?];
    File::open(path)?.read_exact_at(&mut body, place.start)?;
    if Digest::of(&body) == digest { Ok((head, body.into())) } else { Err(frame::incomplete()) }
}

impl CallBox {
    /// Waits for ever, so its caller must watch whether anybody is still there to answer.
    pub async fn ask(&self, call: &Call) -> io::Result<Answer> {
        let posted = Posted(self.0.join(format!("{}.{CALL}", random_hex(12))));
        // The folder may just be going, with its server's turn.
        while let Err(error) = write(&posted.0, call, &call.body) {
            if error.kind() != io::ErrorKind::NotFound {
                return Err(error);
            }
            sleep(RAREST_LOOKS).await;
        }
        let (answer, mut pause) = (answer_to(&posted.0), FIRST_LOOK);
        loop {
            sleep(pause).await;
            pause = RAREST_LOOKS.min(pause * 5 / 4);
            refresh(&answer);
            if let Ok((status, body)) = read(&answer) {
                return Ok(Answer { status, body });
            }
        }
    }

    /// The calls that can be seen now, answered or not.
    pub fn list(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = files_in(&self.0)?;
        paths.retain(|path| path.extension().is_some_and(|end| end == CALL));
        Ok(paths)
    }

    pub fn open(call: &Path) -> io::Result<Call> {
        read(call).map(|(call, body)| Call { body, ..call })
    }

    pub fn answer(call: &Path, answer: &Answer) -> io::Result<()> {
        write(&answer_to(call), answer.status, &answer.body)
    }
}
