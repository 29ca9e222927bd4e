//! Gives a program that is built on BOINC's API what its client would.
//!
//! The two talk through a shared file of channels. A channel's first byte says that a message
//! waits in it; the writer sets that, and the reader clears it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gleaner_workunits::output::{Capture, Output, STDERR_END};
use gleaner_workunits::{JobSpec, durable};
use tokio::time::Instant;

use super::{elements, number};
use crate::scratch::open_inside;

const LISTEN_EVERY: Duration = Duration::from_millis(250);
/// An application tells of a checkpoint within a second. With this period, the next one is then
/// still a moment away.
const SHORTEST_PERIOD: Duration = Duration::from_secs(3);
/// No stop forces a checkpoint, so a yield loses up to this much.
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

const CHANNELS: &str = "boinc_mmap_file";
const CHANNEL_BYTES: usize = 1024;
const CONTROL: u64 = 0;
const STATUS: u64 = 5 * CHANNEL_BYTES as u64;
const INIT_DATA: &str = "init_data.xml";
const FINISH: &str = "boinc_finish_called";
const STDERR: &str = "stderr.txt";
const OF_THE_API: [&str; 6] =
    [CHANNELS, INIT_DATA, FINISH, STDERR, "boinc_lockfile", "boinc_temporary_exit"];

/// These differ from run to run, and are neither state nor output.
pub fn is_of_the_api(name: &str) -> bool {
    OF_THE_API.contains(&name)
}

#[derive(Debug)]
pub struct App {
    folder: PathBuf,
    channels: File,
    pub progress: Option<f64>,
    /// The processor time at its latest checkpoint.
    saved_at: f64,
    listened: Instant,
}

impl App {
    pub fn set_up(folder: &Path, spec: &JobSpec) -> io::Result<Self> {
        let copy_every = spec.checkpointing().unwrap_or_default().copy_every.duration();
        let own = elements(&[
            ("shm_key", &-1),
            // It exits if this process is gone. An isolated one sees no worker, and a keeper ends any.
            ("client_pid", &1),
            ("checkpoint_period", &copy_every.clamp(SHORTEST_PERIOD, LONGEST_PERIOD).as_secs()),
            ("ncpus", &spec.needs.cores),
            ("fraction_done_start", &0),
            ("fraction_done_end", &1),
        ]);
        // A job may bring its own, with a project's preferences. Later elements win.
        let brought = fs::read(folder.join(INIT_DATA)).unwrap_or_default();
        let brought = String::from_utf8_lossy(&brought);
        let brought = super::element(&brought, "app_init_data").unwrap_or_default();
        OF_THE_API.iter().try_for_each(|it| durable::remove(&folder.join(it)))?;
        let text = format!("<app_init_data>\n{brought}\n{own}</app_init_data>\n");
        fs::write(folder.join(INIT_DATA), text)?;
        let channels = File::create_new(folder.join(CHANNELS))?;
        channels.write_all_at(&[0; 8 * CHANNEL_BYTES], 0)?;
        let (folder, listened) = (folder.to_owned(), Instant::now());
        Ok(Self { folder, channels, progress: None, saved_at: 0.0, listened })
    }

    pub fn next_listening(&self) -> Instant {
        self.listened + LISTEN_EVERY
    }

    /// Reads its news, and says whether it has only just finished a checkpoint. That is the one
    /// moment at which it is known not to be writing one.
    pub fn listen(&mut self) -> bool {
        let gap = std::mem::replace(&mut self.listened, Instant::now()).elapsed();
        let mut channel = [0; CHANNEL_BYTES];
        if self.channels.read_exact_at(&mut channel, STATUS).is_err() || channel[0] == 0 {
            return false;
        }
        let _ = self.channels.write_all_at(&[0], STATUS);
        let status = channel[1..].split(|&byte| byte == 0).next().unwrap_or_default();
        let status = String::from_utf8_lossy(status);
        self.progress = number(&status, "fraction_done").or(self.progress);
        let saved_at = number(&status, "checkpoint_cpu_time").unwrap_or(self.saved_at);
        saved_at > std::mem::replace(&mut self.saved_at, saved_at) && gap < 3 * LISTEN_EVERY
    }

    pub fn has_saved(&self) -> bool {
        self.saved_at > 0.0
    }

    /// It exits once it is not in the middle of a checkpoint.
    pub fn ask_to_quit(&self) {
        // If this fails, it is killed after its grace.
        let written = self.channels.write_all_at(b"<quit/>\0", CONTROL + 1);
        let _ = written.and_then(|()| self.channels.write_all_at(&[1], CONTROL));
    }

    /// What it gave to `boinc_finish`, if it has called that.
    pub fn finish_status(&self) -> Option<i32> {
        let mut text = String::new();
        let _ = open_inside(&self.folder, FINISH).ok()?.take(64).read_to_string(&mut text);
        // Old versions of the API leave the file empty.
        Some(text.split_whitespace().next().and_then(|status| status.parse().ok()).unwrap_or(0))
    }

    /// The API sends standard error to a file. `before` is what came until then.
    pub fn stderr(&self, before: &Output) -> Output {
        let mut capture = Capture::new(STDERR_END);
        capture.push(&before.after(0));
        let _ = open_inside(&self.folder, STDERR).and_then(|file| capture.push_file(file));
        capture.finish()
    }
}
