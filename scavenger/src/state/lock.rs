//! Keeps the scavenger single, across login nodes and with no `flock`.
//!
//! The lock is a series of numbered folders, and the highest number holds it. Taking it is making
//! the next folder, which only one process can do, even on NFS. The holder keeps a counter moving
//! in its folder; a lock whose counter has stopped is stale.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use gleaner_transport::heartbeat::HeartbeatWatch;
use gleaner_workunits::durable;
use gleaner_workunits::platform::host;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

pub const TICK: Duration = Duration::from_secs(2);
/// Shorter than a run from cron, so that each such run can take a stale lock over.
const STALE: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub host: String,
    pub pid: u32,
    /// Identifies the running kernel and the namespace within which `pid` means something.
    process_table: String,
    counter: u64,
    pub state: State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Held,
    Released,
    /// The scavenger has been uninstalled: runs that were waiting are not to start.
    Closed,
}

fn process_table() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host());
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "process {} on {}", self.pid, self.host)
    }
}

impl Holder {
    /// Certain only for a process of this host.
    pub fn is_dead(&self) -> bool {
        let stat = || fs::read_to_string(format!("/proc/{}/stat", self.pid));
        self.process_table == process_table() && !stat().is_ok_and(|stat| !stat.contains(") Z "))
    }
}

fn generations(root: &Path) -> io::Result<Vec<u64>> {
    let names = fs::read_dir(root)?
        .map(|entry| Ok(entry?.file_name().to_str().and_then(|name| name.parse().ok())));
    names.filter_map(Result::transpose).collect()
}

/// The highest number, or 0, and its holder if that can be read.
fn current(root: &Path) -> io::Result<(u64, Option<Holder>)> {
    let number = generations(root)?.into_iter().max().unwrap_or(0);
    let bytes = fs::read(root.join(number.to_string()).join("holder")).unwrap_or_default();
    Ok((number, serde_json::from_slice(&bytes).ok()))
}

/// The run that holds the lock.
pub fn holder(root: &Path) -> Option<Holder> {
    current(root).ok()?.1.filter(|holder| holder.state == State::Held && !holder.is_dead())
}

/// One holder's time with the lock.
#[derive(Debug, Clone)]
pub struct Turn {
    root: PathBuf,
    pub number: u64,
    /// The holder before only fell silent, and may wake.
    pub is_a_takeover: bool,
}

impl Turn {
    /// A lock that cannot be read goes stale, and is then seen to be lost.
    pub fn lasts(&self) -> bool {
        match generations(&self.root) {
            Ok(numbers) => numbers.into_iter().max() == Some(self.number),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }
}

/// Does `work` as the only holder, and drops it if the lock is lost. `None` if no turn came by `end`.
pub async fn holding<T>(
    root: &Path,
    end: Option<Instant>,
    work: impl AsyncFnOnce(Turn) -> T,
) -> io::Result<Option<T>> {
    let patience = end.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
    let acquired = tokio::time::timeout(patience, Lock::acquire(root)).await.unwrap_or(Ok(None));
    let Some(mut lock) = acquired? else { return Ok(None) };
    let turn =
        Turn { root: root.to_owned(), number: lock.number, is_a_takeover: lock.is_a_takeover };
    let lost = async {
        // A lock that cannot be read or written goes stale, and is then seen to be lost.
        while lock.is_held().unwrap_or(true) {
            let _ = lock.tick();
            sleep(TICK).await;
        }
    };
    let done = tokio::select! {
        biased;
        () = lost => return Err(io::Error::other("another run has taken it over")),
        done = work(turn) => done,
    };
    lock.release();
    Ok(Some(done))
}

#[derive(Debug)]
pub struct Lock {
    root: PathBuf,
    number: u64,
    holder: Holder,
    is_a_takeover: bool,
}

impl Lock {
    /// Waits until the holder hands over or falls silent. `None` if the scavenger is uninstalled meanwhile.
    pub async fn acquire(root: &Path) -> io::Result<Option<Self>> {
        durable::private_folder(root)?;
        let (first, _) = current(root)?;
        let mut heartbeat = HeartbeatWatch::new(Instant::now());
        loop {
            let (number, holder) = current(root)?;
            let free = match &holder {
                Some(Holder { state: State::Closed, .. }) if number > first => return Ok(None),
                Some(holder) => holder.state != State::Held || holder.is_dead(),
                None => number == 0,
            };
            let reading = (number, holder.map(|holder| holder.counter));
            if (free || heartbeat.silence(Some(reading), Instant::now()) >= STALE)
                && let Some(lock) = Self::take(root, number + 1, State::Held)?
            {
                return Ok(Some(Self { is_a_takeover: !free, ..lock }));
            }
            // The folder may just have been removed, and the next look will tell.
            let _ = fs::create_dir(root.join(number.to_string()).join("wanted"));
            sleep(LOOK_EVERY).await;
        }
    }

    /// Takes the lock from whoever has it, and turns away the runs that wait for it.
    pub fn close(root: &Path) -> io::Result<()> {
        durable::private_folder(root)?;
        for _ in 0..10 {
            if Self::take(root, current(root)?.0 + 1, State::Closed)?.is_some() {
                return Ok(());
            }
        }
        Err(io::Error::other("other processes keep taking the lock"))
    }

    fn take(root: &Path, number: u64, state: State) -> io::Result<Option<Self>> {
        match fs::create_dir(root.join(number.to_string())) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            made => made?,
        }
        let holder = Holder {
            host: host(),
            pid: std::process::id(),
            process_table: process_table(),
            counter: 0,
            state,
        };
        let mut lock = Self { root: root.to_owned(), number, holder, is_a_takeover: false };
        // A slow process can make a folder again that a later holder has cleared away.
        if !lock.is_held()? {
            return Ok(None);
        }
        lock.tick()?;
        for old in generations(root)?.into_iter().filter(|&old| old < number) {
            let _ = fs::remove_dir_all(root.join(old.to_string()));
        }
        Ok(Some(lock))
    }

    fn folder(&self) -> PathBuf {
        self.root.join(self.number.to_string())
    }

    pub fn tick(&mut self) -> io::Result<()> {
        self.holder.counter += 1;
        // In place and padded, so that it needs no new block on a full disk.
        let text = format!("{:<400}", serde_json::to_string(&self.holder)?);
        let file = fs::File::options()
            .create(true)
            .write(true)
            .truncate(false)
            .open(self.folder().join("holder"));
        io::Write::write_all(&mut file?, text.as_bytes())
    }

    pub fn is_held(&self) -> io::Result<bool> {
        Ok(generations(&self.root)?.into_iter().max() == Some(self.number))
    }

    /// Whether another run waits to take over.
    pub fn is_wanted(&self) -> bool {
        self.folder().join("wanted").exists()
    }

    pub fn release(&mut self) {
        self.holder.state = State::Released;
        // If this fails, the lock goes stale by itself.
        let _ = self.tick();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn until_wanted(lock: &Lock) {
        while !lock.is_wanted() {
            tokio::task::yield_now().await;
        }
    }

    #[tokio::test]
    async fn a_waiting_run_gets_the_lock_only_when_it_is_handed_over() {
        let root = tempfile::tempdir().unwrap();
        let mut first = Lock::acquire(root.path()).await.unwrap().unwrap();
        let hand_over = async {
            until_wanted(&first).await;
            assert!(first.is_held().unwrap());
            first.release();
        };
        let (second, ()) = tokio::join!(Lock::acquire(root.path()), hand_over);
        assert!(second.unwrap().unwrap().is_held().unwrap() && !first.is_held().unwrap());
    }

    #[tokio::test]
    async fn a_dead_holder_is_known_only_on_its_own_host() {
        let root = tempfile::tempdir().unwrap();
        let mut lock = Lock::acquire(root.path()).await.unwrap().unwrap();
        lock.holder.pid = u32::MAX;
        assert!(!Holder { process_table: "elsewhere".into(), ..lock.holder.clone() }.is_dead());
        lock.tick().unwrap();
        assert_eq!(Lock::acquire(root.path()).await.unwrap().unwrap().number, 2);
    }

    #[tokio::test]
    async fn closing_ends_the_holder_and_those_who_wait() {
        let root = tempfile::tempdir().unwrap();
        let first = Lock::acquire(root.path()).await.unwrap().unwrap();
        let close = async {
            until_wanted(&first).await;
            Lock::close(root.path()).unwrap();
        };
        let (second, ()) = tokio::join!(Lock::acquire(root.path()), close);
        assert!(second.unwrap().is_none() && !first.is_held().unwrap());
        assert!(Lock::acquire(root.path()).await.unwrap().is_some());
    }

    #[test]
    fn a_number_that_was_cleared_away_cannot_be_taken_again() {
        let root = tempfile::tempdir().unwrap();
        let take = |number| Lock::take(root.path(), number, State::Held).unwrap().is_some();
        assert_eq!([take(1), take(1), take(2), take(1)], [true, false, true, false]);
    }
}
