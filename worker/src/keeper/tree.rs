//! The processes below this one, as `/proc` shows them.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gleaner_workunits::AttemptId;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getpid};
use procfs::process::{MMPermissions, MMapPath, Process, all_processes};

use crate::environment::PROGRESS_VARIABLE;

const ROUND: Duration = Duration::from_millis(2);
const FREEZE_TIME: Duration = Duration::from_secs(1);
const KILL_TIME: Duration = Duration::from_secs(1);

/// Each process's children, at one moment.
#[derive(Debug)]
pub struct ProcessTree(HashMap<Pid, Vec<Pid>>);

impl ProcessTree {
    pub fn scan() -> Self {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for stat in all_processes().into_iter().flatten().flatten().flat_map(|it| it.stat()) {
            children.entry(Pid::from_raw(stat.ppid)).or_default().push(Pid::from_raw(stat.pid));
        }
        Self(children)
    }

    /// Parents come before their children.
    pub fn below(&self, root: Pid) -> Vec<Pid> {
        let (mut tree, mut next) = (vec![root], 0);
        while let Some(pid) = tree.get(next) {
            // A scan takes time, and with ids used again it could show a loop.
            tree.extend(self.0.get(pid).into_iter().flatten().filter(|&&child| child != root));
            next += 1;
        }
        tree.split_off(1)
    }

    /// The processor time of `root` and all below it, with that of the children they have reaped.
    pub fn clock_ticks(&self, root: Pid) -> u64 {
        let tree = self.below(root).into_iter().chain([root]);
        let stats = tree.flat_map(|pid| Process::new(pid.as_raw())?.stat());
        stats.map(|it| it.utime + it.stime + (it.cutime + it.cstime).unsigned_abs()).sum()
    }

    /// Whether `root` or one below it uses a processor or a disk, or waits for its turn at one.
    pub fn is_busy(&self, root: Pid) -> bool {
        self.below(root).into_iter().chain([root]).flat_map(states).any(|it| "RD".contains(it))
    }

    /// The files that those below `root` share with their memory.
    pub fn mapped_files(&self, root: Pid) -> HashSet<PathBuf> {
        let maps = self.below(root).into_iter().flat_map(|pid| Process::new(pid.as_raw())?.maps());
        let shared = maps.flatten().filter(|map| map.perms.contains(MMPermissions::SHARED));
        let files = shared.filter_map(|map| match map.pathname {
            MMapPath::Path(path) => Some(path),
            _ => None,
        });
        files.collect()
    }

    /// How many there are, less those that only wait to be reaped.
    pub fn living_below(&self, root: Pid) -> usize {
        let lives = |pid: &Pid| states(*pid).any(|state| !"ZX".contains(state));
        self.below(root).into_iter().filter(lives).count()
    }
}

/// The trees of `spared` are left out.
fn descendants(spared: &HashSet<Pid>) -> Vec<Pid> {
    let mut tree = ProcessTree::scan();
    tree.0.values_mut().for_each(|children| children.retain(|pid| !spared.contains(pid)));
    tree.below(getpid())
}

fn everyone() -> Vec<Pid> {
    descendants(&HashSet::new())
}

fn send(pids: &[Pid], signal: Signal) {
    for &pid in pids {
        // It may have exited since the scan.
        let _ = kill(pid, signal);
    }
}

pub fn signal(signal: Signal) {
    send(&everyone(), signal);
}

/// The state letter of each of its threads.
fn states(pid: Pid) -> impl Iterator<Item = char> {
    let threads = Process::new(pid.as_raw()).and_then(|process| process.tasks());
    threads.into_iter().flatten().flatten().flat_map(|thread| thread.stat()).map(|stat| stat.state)
}

fn is_still(pid: Pid) -> bool {
    states(pid).all(|state| "TtZX".contains(state))
}

pub fn all_still() -> bool {
    everyone().into_iter().all(is_still)
}

/// Stops every process, and says whether all had stopped in time. `last_word` comes just before.
pub fn freeze(last_word: impl FnOnce()) -> bool {
    let mut stopped = everyone();
    last_word();
    send(&stopped, Signal::SIGSTOP);
    let give_up = Instant::now() + FREEZE_TIME;
    while Instant::now() < give_up {
        // Only a scan made after all had stopped can show that none has forked.
        let were_still = stopped.iter().copied().all(is_still);
        let found = everyone();
        if were_still && found == stopped {
            return true;
        }
        send(&found, Signal::SIGSTOP);
        stopped = found;
        sleep(ROUND);
    }
    false
}

/// The attempts that have a process on this host, whose variables name their files.
pub fn living_attempts() -> HashSet<AttemptId> {
    let attempt = |process: Process| {
        let file = process.environ().ok()?.remove(OsStr::new(PROGRESS_VARIABLE))?;
        Path::new(&file).file_stem()?.to_str()?.parse().ok()
    };
    all_processes().into_iter().flatten().flatten().filter_map(attempt).collect()
}

/// Kills the programs of a worker that died together with its keepers. Their variables name its
/// folder, or they work in it with no terminal.
pub fn kill_those_of(scratch: &Path) {
    let folder = scratch.join("");
    let belongs = |process: &Process| {
        let names_it = |value: &std::ffi::OsString| {
            value.as_bytes().starts_with(folder.as_os_str().as_bytes())
        };
        let progress =
            process.environ().ok().and_then(|mut all| all.remove(OsStr::new(PROGRESS_VARIABLE)));
        progress.as_ref().is_some_and(names_it)
            || (process.cwd().is_ok_and(|it| it.starts_with(scratch))
                && process.stat().is_ok_and(|it| it.tty_nr == 0))
    };
    let give_up = Instant::now() + KILL_TIME;
    while Instant::now() < give_up {
        let found = all_processes().into_iter().flatten().flatten().filter(belongs);
        let found = found.map(|process| Pid::from_raw(process.pid)).filter(|&pid| pid != getpid());
        match Vec::from_iter(found) {
            found if found.is_empty() => return,
            found => send(&found, Signal::SIGKILL),
        }
        sleep(ROUND);
    }
}

/// Kills and reaps what is below this process, except the trees of `spared`.
pub fn kill_all_except(spared: &HashSet<Pid>) {
    let give_up = Instant::now() + KILL_TIME;
    loop {
        let orphans = descendants(spared);
        if orphans.is_empty() || Instant::now() > give_up {
            return;
        }
        send(&orphans, Signal::SIGKILL);
        sleep(ROUND);
        for pid in orphans {
            let _ = waitpid(pid, Some(WaitPidFlag::WNOHANG));
        }
    }
}
