//! The processes below this one, as `/proc` shows them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getpid};

const ROUND: Duration = Duration::from_millis(2);
const FREEZE_TIME: Duration = Duration::from_secs(1);
const KILL_TIME: Duration = Duration::from_secs(1);

/// The state letter and the parent in a `stat` file. The name before them may hold anything.
fn parse_stat(stat: &[u8]) -> Option<(u8, Pid)> {
    let after_name = &stat[stat.iter().rposition(|&byte| byte == b')')? + 1..];
    let mut fields = str::from_utf8(after_name).ok()?.split_whitespace();
    Some((fields.next()?.bytes().next()?, Pid::from_raw(fields.next()?.parse().ok()?)))
}

/// Each process or thread in a folder of `/proc`, with its state and parent.
fn listed(folder: &Path) -> impl Iterator<Item = (Pid, u8, Pid)> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let (state, parent) = parse_stat(&fs::read(entry.path().join("stat")).ok()?)?;
        Some((pid, state, parent))
    })
}

/// Each process's children, at one moment.
#[derive(Debug)]
pub struct Family(HashMap<Pid, Vec<Pid>>);

impl Family {
    pub fn scan() -> Self {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for (pid, _, parent) in listed(Path::new("/proc")) {
            children.entry(parent).or_default().push(pid);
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

    /// How many there are, less those that only wait to be reaped.
    pub fn living_below(&self, root: Pid) -> usize {
        let lives = |pid: &Pid| threads(*pid).any(|(_, state, _)| !b"ZX".contains(&state));
        self.below(root).into_iter().filter(lives).count()
    }
}

/// The trees of `spared` are left out.
fn descendants(spared: &HashSet<Pid>) -> Vec<Pid> {
    let mut family = Family::scan();
    family.0.values_mut().for_each(|children| children.retain(|pid| !spared.contains(pid)));
    family.below(getpid())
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

fn threads(pid: Pid) -> impl Iterator<Item = (Pid, u8, Pid)> {
    listed(Path::new(&format!("/proc/{pid}/task")))
}

fn is_still(pid: Pid) -> bool {
    threads(pid).all(|(_, state, _)| b"TtZX".contains(&state))
}

pub fn all_still() -> bool {
    everyone().into_iter().all(is_still)
}

/// Stops every process, and says whether all had stopped in time.
pub fn freeze() -> bool {
    let (give_up, mut stopped) = (Instant::now() + FREEZE_TIME, Vec::new());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_parent() {
        assert_eq!(parse_stat(b"7 (a) R 1 (\xff) S 42 7 7"), Some((b'S', Pid::from_raw(42))));
        assert_eq!(parse_stat(b"7 (cut"), None);
    }
}
