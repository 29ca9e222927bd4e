//! A unit that is a task of an array script. All of this blocks.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use gleaner_workunits::mpi::{Array, Task, TaskLaunch};
use gleaner_workunits::output::{Capture, Output, STDERR_END, Streams};
use gleaner_workunits::platform::host;
use gleaner_workunits::{InstallationId, JobId, JobSpec, UnitIndex};
use nix::unistd::{User, getuid};

use super::folder::{CopyError, Folder};
use super::place::UsersFolder;

/// Which task it is.
#[derive(Debug, Clone, Copy)]
pub struct Identity {
    pub installation: InstallationId,
    pub job: JobId,
    pub index: UnitIndex,
    pub restarts: u32,
}

pub fn set_up(
    array: &Array,
    spec: &JobSpec,
    Identity { installation, job, index, restarts }: Identity,
    (own, place): (&Folder, Option<&UsersFolder>),
) -> Result<TaskLaunch, CopyError> {
    let (account, home) = (User::from_uid(getuid()).ok().flatten(), std::env::home_dir());
    let task = Task {
        installation,
        job,
        index,
        restarts,
        host: &host(),
        user: &account.map_or_else(|| getuid().to_string(), |it| it.name),
        folder: place.map_or(own.path(), UsersFolder::path),
        home: home.as_deref().filter(|_| place.is_some()),
        spool: if place.is_some() { own.path() } else { own.temporary() },
    };
    let launch = array.launch(spec, &task)?;
    launch.files.iter().try_for_each(|(path, text)| fs::write(path, text))?;
    Ok(launch)
}

/// The files that its two streams go to, which may be one.
#[derive(Debug, Clone)]
pub struct Logs(pub PathBuf, pub PathBuf);

fn ends_of(path: &Path) -> io::Result<Output> {
    let mut capture = Capture::new(STDERR_END);
    // Opening a pipe would block.
    if path.is_file() {
        capture.push_file(File::open(path)?)?;
    }
    Ok(capture.finish())
}

impl Logs {
    /// Their two ends, in place of `own`, which has only what kept the script from starting. A failure
    /// shows a joined file as its errors too.
    pub fn read(&self, own: Streams, has_failed: bool) -> Streams {
        let stdout = ends_of(&self.0).unwrap_or_default();
        let stderr = match own.stderr.written() {
            0 if self.1 != self.0 || has_failed => ends_of(&self.1).unwrap_or_default(),
            _ => own.stderr,
        };
        Streams { stdout, stderr }
    }
}
