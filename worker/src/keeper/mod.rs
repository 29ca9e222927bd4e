//! Keepers start programs and answer for their whole process trees.
//!
//! A keeper is a small, long-lived process, one per busy slot. As a subreaper it inherits every
//! orphan, so "no children left" proves that a tree is gone without a scan of `/proc`. When its
//! pipe from the worker closes, even by `kill -9`, it kills its tree and removes the worker's folder.

mod process;
mod protocol;
mod tree;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use gleaner_transport::blocking;
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::sync::watch;

pub use self::process::keep;
pub(crate) use self::protocol::{Exit, KeeperCommand, Launch, Notice, Termination};
pub(crate) use self::tree::ProcessTree;
use crate::{lock, scratch};

/// The hidden subcommand that calls [`keep`].
pub const SUBCOMMAND: &str = "keep-units";

#[derive(Debug)]
pub(crate) struct Keeper {
    pub pid: Pid,
    commands: ChildStdin,
    notices: Lines<BufReader<ChildStdout>>,
}

impl Keeper {
    pub async fn send(&mut self, command: &KeeperCommand) -> io::Result<()> {
        self.commands.write_all(&protocol::line(command)?).await
    }

    /// Safe to drop before it is ready.
    pub async fn notice(&mut self) -> io::Result<Notice> {
        let line = self.notices.next_line().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(serde_json::from_str(&line)?)
    }

    /// Waits until the tree has gone. Safe to drop before then.
    pub async fn termination(&mut self) -> io::Result<Termination> {
        loop {
            match self.notice().await? {
                Notice::Gone(termination) => return Ok(termination),
                Notice::NotStarted { message, .. } => return Err(io::Error::other(message)),
                _ => {}
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Keepers {
    root: PathBuf,
    environment: Vec<(OsString, OsString)>,
    idle: Mutex<Vec<Keeper>>,
    alive: Arc<watch::Sender<HashSet<Pid>>>,
}

impl Keepers {
    pub async fn start(root: &Path, environment: Vec<(OsString, OsString)>) -> io::Result<Self> {
        // So that the tree of a keeper that is killed falls to the worker.
        nix::sys::prctl::set_child_subreaper(true)?;
        let keepers = Self {
            root: root.to_owned(),
            environment,
            idle: Mutex::default(),
            alive: Arc::default(),
        };
        // One from the start, to remove the folder even if no unit ever runs.
        let first = keepers.take().await.inspect_err(|_| scratch::remove_tree(root))?;
        keepers.put_back(first);
        Ok(keepers)
    }

    pub async fn take(&self) -> io::Result<Keeper> {
        loop {
            let Some(mut keeper) = lock(&self.idle).pop() else { break };
            // An idle keeper says nothing, so anything to read means that it has died.
            let has_died = tokio::select! {
                biased;
                _ = keeper.notice() => true,
                () = std::future::ready(()) => false,
            };
            if !has_died {
                return Ok(keeper);
            }
        }
        let mut keeper = self.spawn()?;
        keeper.send(&KeeperCommand::Serve { root: self.root.clone().into() }).await?;
        Ok(keeper)
    }

    pub fn put_back(&self, keeper: Keeper) {
        lock(&self.idle).push(keeper);
    }

    fn spawn(&self) -> io::Result<Keeper> {
        // This path outlives an upgrade of the binary. The name keeps `pkill gleaner` from killing
        // the one process that cleans up after the others.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(process::NAME.to_string_lossy().as_ref()).arg(SUBCOMMAND).process_group(0);
        command.env_clear().envs(self.environment.iter().cloned());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());

        // Registered under the lock that a sweep holds, so that none takes it for an orphan.
        let mut spawned = Err(io::ErrorKind::Other.into());
        self.alive.send_modify(|alive| {
            spawned = command.spawn().map(|child| {
                let pid = Pid::from_raw(child.id().unwrap_or_default().cast_signed());
                alive.insert(pid);
                (child, pid)
            });
        });
        let (mut child, pid) = spawned?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (commands, notices) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;

        let alive = self.alive.clone();
        tokio::spawn(async move {
            let orderly = child.wait().await.is_ok_and(|status| status.success());
            tokio::task::spawn_blocking(move || {
                alive.send_modify(|alive| {
                    alive.remove(&pid);
                    if !orderly {
                        tree::kill_all_except(alive);
                    }
                });
            });
        });
        Ok(Keeper { pid, commands, notices: BufReader::new(notices).lines() })
    }

    /// Waits until every keeper has gone, and the worker's folder with them.
    pub async fn dismiss(&self) {
        lock(&self.idle).clear();
        let _ = self.alive.subscribe().wait_for(HashSet::is_empty).await;
        let root = self.root.clone();
        let _ = blocking(move || {
            scratch::remove_tree(&root);
            Ok(())
        })
        .await;
    }
}
