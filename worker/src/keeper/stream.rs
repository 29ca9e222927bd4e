//! A program's standard output or error, as its keeper reads it.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use gleaner_workunits::files::MAX_BLOB;
use gleaner_workunits::output::{Capture, Output};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};

use super::protocol::Recording;

/// A pipe holds at most a mebibyte, so this many reads empty it.
const READS_PER_ROUND: usize = 17;
const LULL_MS: u16 = 20;
const LULL_WAIT: Duration = Duration::from_secs(1);

pub struct Stream {
    pipe: Option<PipeReader>,
    pub capture: Capture,
    recording: Option<Recording>,
    /// Opened only once it is needed, since a file costs a short unit much.
    file: Option<(File, u64)>,
    /// Why it could not all be kept.
    pub failure: Option<io::Error>,
}

impl Stream {
    /// Its capture keeps `end` bytes at each end.
    pub fn new(end: usize, recording: Option<Recording>) -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let (pipe, capture) = (Some(reader), Capture::new(end));
        Ok((Self { pipe, capture, recording, file: None, failure: None }, writer))
    }

    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    pub fn drain(&mut self, buffer: &mut [u8]) {
        for _ in 0..READS_PER_ROUND {
            match self.pipe.as_mut().map(|pipe| pipe.read(buffer)) {
                Some(Ok(0)) => self.pipe = None,
                Some(Ok(count)) => {
                    let is_always = self.recording.as_ref().is_some_and(|it| it.always);
                    if is_always || !self.capture.has_room_for(count) {
                        self.record(&buffer[..count]);
                    }
                    self.capture.push(&buffer[..count]);
                }
                Some(Err(_)) | None => return,
            }
        }
    }

    /// A stop cuts short a write that waits for room in the pipe, and some programs, such as
    /// `python -u`, then drop the rest. One that never pauses is still read just before the stop.
    pub fn wait_for_a_lull(&mut self, buffer: &mut [u8]) {
        let give_up = Instant::now() + LULL_WAIT;
        while Instant::now() < give_up {
            let Some(pipe) = self.pipe() else { return };
            if poll(&mut [PollFd::new(pipe, PollFlags::POLLIN)], LULL_MS) == Ok(0) {
                return;
            }
            self.drain(buffer);
        }
    }

    /// For bytes that are not yet in the capture.
    fn record(&mut self, bytes: &[u8]) {
        let Some(Recording { path, .. }) = &self.recording else { return };
        let mut write = || {
            let (file, size) = match &mut self.file {
                Some(open) => open,
                None => {
                    let mut file = File::options().create(true).append(true).open(path)?;
                    file.write_all(&self.capture.clone().finish().after(0))?;
                    let size = file.metadata()?.len();
                    self.file.insert((file, size))
                }
            };
            *size += bytes.len() as u64;
            match *size > MAX_BLOB.0 {
                true => Err(io::Error::other(format!("it is over {MAX_BLOB}"))),
                false => file.write_all(bytes),
            }
        };
        if let Err(error) = write() {
            // The node's other units may need the room.
            let _ = std::fs::remove_file(path);
            (self.recording, self.file, self.failure) = (None, None, Some(error));
        }
    }

    /// What the capture does not hold exactly is then in the recording.
    pub fn finish(mut self) -> (Output, Option<io::Error>) {
        let output = self.capture.clone().finish();
        if !output.is_exact() {
            self.record(&[]);
        }
        (output, self.failure)
    }
}
