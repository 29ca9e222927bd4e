//! Keepers start programs and answer for their whole process trees.
//!
//! A keeper is a small, long-lived process, one per busy slot. As a subreaper it inherits every
//! orphan, so "no children left" proves that a tree is gone without a scan of `/proc`. When its
//! socket from the worker closes, even by `kill -9`, it kills its tree and removes the worker's folder.

mod process;
mod protocol;
mod series;
mod stream;
mod tree;

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gleaner_transport::blocking;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::timeout;

pub use self::process::keep;
use self::protocol::Turn;
pub(crate) use self::protocol::{Exit, KeeperCommand, Launch, Notice, Recording, Termination};
use self::series::Follower;
pub(crate) use self::series::{Handed, Seat};
pub use self::tree::living_attempts;
pub(crate) use self::tree::{ProcessTree, kill_those_of};
use crate::{lock, scratch};

/// The hidden subcommand that calls [`keep`].
pub const SUBCOMMAND: &str = "keep-units";

/// How long a keeper may be silent before it is taken to be suspended.
const SILENCE: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Keeper {
    pub pid: Pid,
    socket: Lines<BufReader<UnixStream>>,
    turn: Turn,
    /// The attempts whose launches come after the present one.
    followers: VecDeque<Follower>,
}

impl Keeper {
    /// Something may have suspended it and never come back, and its slot would then hang.
    fn wake(&self) {
        let _ = kill(self.pid, Signal::SIGCONT);
    }

    pub async fn send(&mut self, command: &KeeperCommand) -> io::Result<()> {
        self.wake();
        self.socket.get_mut().write_all(&protocol::line(&(self.turn, command))?).await
    }

    /// Safe to drop before it is ready.
    pub async fn notice(&mut self) -> io::Result<Notice> {
        loop {
            let Ok(line) = timeout(SILENCE, self.socket.next_line()).await else {
                self.wake();
                continue;
            };
            match serde_json::from_str(&line?.ok_or(io::ErrorKind::UnexpectedEof)?)? {
                Notice::Withdrawn => self.followers.clear(),
                notice => {
                    self.turn += Turn::from(notice.ends_a_launch());
                    return Ok(notice);
                }
            }
        }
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
    are_isolated: bool,
    /// The soft limit that the worker was started with.
    open_files: u64,
    idle: Mutex<Vec<Keeper>>,
    alive: Arc<watch::Sender<HashSet<Pid>>>,
}

impl Keepers {
    pub async fn start(
        root: &Path,
        environment: Vec<(OsString, OsString)>,
        are_isolated: bool,
    ) -> io::Result<Self> {
        // So that the tree of a keeper that is killed falls to the worker.
        nix::sys::prctl::set_child_subreaper(true)?;
        // Each slot takes two files, and more while it copies.
        let (open_files, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        let keepers = Self {
            root: root.to_owned(),
            environment,
            are_isolated,
            open_files,
            idle: Mutex::default(),
            alive: Arc::default(),
        };
        // One from the start, to remove the folder even if no unit ever runs.
        let first = keepers.take().await?;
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
        if self.are_isolated {
            keeper.pid = match keeper.notice().await? {
                Notice::Isolated(pid) => Pid::from_raw(pid),
                Notice::NotStarted { message, .. } => return Err(io::Error::other(message)),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
        }
        let (root, open_files) = (self.root.clone().into(), self.open_files);
        keeper.send(&KeeperCommand::Serve { root, open_files }).await?;
        Ok(keeper)
    }

    /// Runs a program to its end, to see whether that can be done.
    pub async fn try_out(&self, launch: Launch) -> io::Result<()> {
        let mut keeper = self.take().await?;
        keeper.send(&KeeperCommand::Launch(vec![launch])).await?;
        keeper.termination().await?;
        self.put_back(keeper);
        Ok(())
    }

    /// For one that no longer answers. Returns when its tree has gone too.
    pub async fn see_off(&self, Keeper { pid, socket, followers, .. }: Keeper) {
        drop(socket);
        let _ = self.alive.subscribe().wait_for(|alive| !alive.contains(&pid)).await;
        for follower in followers {
            let _ = follower.send(Err(io::ErrorKind::UnexpectedEof.into()));
        }
    }

    pub fn put_back(&self, mut keeper: Keeper) {
        match keeper.followers.pop_front() {
            Some(follower) => drop(follower.send(Ok(keeper))),
            None => lock(&self.idle).push(keeper),
        }
    }

    fn spawn(&self) -> io::Result<Keeper> {
        // This path outlives an upgrade of the binary. The name keeps `pkill gleaner` from killing
        // the one process that cleans up after the others.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(process::NAME.to_string_lossy().as_ref()).arg(SUBCOMMAND).process_group(0);
        command.args(self.are_isolated.then_some("--isolated"));
        command.env_clear().envs(self.environment.iter().cloned());
        let (own, theirs) = std::os::unix::net::UnixStream::pair()?;
        own.set_nonblocking(true)?;
        let socket = BufReader::new(UnixStream::from_std(own)?).lines();
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));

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
        Ok(Keeper { pid, socket, turn: 0, followers: VecDeque::new() })
    }

    /// Waits until every keeper has gone, and the worker's folder with them.
    pub async fn dismiss(&self) {
        lock(&self.idle).drain(..).for_each(|keeper| keeper.wake());
        let _ = self.alive.subscribe().wait_for(HashSet::is_empty).await;
        let root = self.root.clone();
        let _ = blocking(move || {
            scratch::remove_tree(&root);
            Ok(())
        })
        .await;
    }
}
