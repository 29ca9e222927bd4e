//! Keeps a scavenger, a run or a database's user single, across login nodes and with no `flock`.
//!
//! The lock is a series of numbered folders, and the highest number holds it. Taking it is making
//! the next folder, which only one process can do, even on NFS. The holder keeps a counter moving
//! in its folder; a lock whose counter has stopped is stale.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io};

use gleaner_transport::heartbeat::HeartbeatWatch;
use gleaner_workunits::platform::host;
use gleaner_workunits::{durable, is_default};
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
    /// One before it fell silent, and may still wake and go on.
    #[serde(default, skip_serializing_if = "is_default")]
    is_taking_over: bool,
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
    pub fn is_here(&self) -> bool {
        self.process_table == process_table()
    }

    /// Its state's letter, or `X` if it has gone. Known only for a process of this host.
    fn process_state(&self) -> Option<char> {
        let stat =
            self.is_here().then(|| fs::read_to_string(format!("/proc/{}/stat", self.pid)))?;
        stat.map_or(Some('X'), |stat| stat.rsplit(") ").next()?.chars().next())
    }

    fn is_dead(&self) -> bool {
        matches!(self.process_state(), Some('Z' | 'X'))
    }

    pub fn is_suspended(&self) -> bool {
        self.process_state() == Some('T')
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

/// Follows a lock from outside.
#[derive(Debug)]
pub struct Watch {
    root: PathBuf,
    heartbeat: HeartbeatWatch<(u64, Option<u64>)>,
}

/// A lock, as it was at one look.
#[derive(Debug)]
pub struct Sight {
    pub turn: Turn,
    pub holder: Option<Holder>,
    pub is_free: bool,
    /// How long its holder has been seen to stand still.
    pub silence: Duration,
}

impl Watch {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), heartbeat: HeartbeatWatch::new(Instant::now()) }
    }

    pub fn look(&mut self) -> io::Result<Sight> {
        let (number, holder) = current(&self.root)?;
        let is_free =
            holder.as_ref().map_or(number == 0, |it| it.state != State::Held || it.is_dead());
        let reading = (number, holder.as_ref().map(|holder| holder.counter));
        let silence = self.heartbeat.silence(Some(reading), Instant::now());
        Ok(Sight { turn: Turn::new(&self.root, number), holder, is_free, silence })
    }

    /// Returns when nobody is at work under the lock.
    pub async fn until_unused(mut self) {
        while self.look().is_ok_and(|sight| !sight.is_free && sight.silence < STALE) {
            sleep(LOOK_EVERY).await;
        }
    }
}

impl Sight {
    /// Takes the next turn, whether or not this one has ended. `None` if another was quicker.
    pub fn take_next(&self) -> io::Result<Option<Lock>> {
        let is_taking_over =
            !self.is_free || self.holder.as_ref().is_some_and(|it| it.is_taking_over);
        Lock::take(&self.turn.root, self.turn.number + 1, State::Held, is_taking_over)
    }

    pub fn ask_for_it(&self) {
        // The folder may just have been removed, and the next look will tell.
        let _ = fs::create_dir(self.turn.folder().join("wanted"));
    }
}

/// One holder's time with the lock.
#[derive(Debug, Clone)]
pub struct Turn {
    root: PathBuf,
    pub number: u64,
    has_ended: Arc<AtomicBool>,
}

impl Turn {
    fn new(root: &Path, number: u64) -> Self {
        Self { root: root.to_owned(), number, has_ended: Arc::default() }
    }

    /// It goes, with all that is in it, when the next turn begins.
    pub fn folder(&self) -> PathBuf {
        self.root.join(self.number.to_string())
    }

    /// Once that could not be seen, it has ended for good: another may have taken over meanwhile.
    pub fn lasts(&self) -> bool {
        let is_seen =
            generations(&self.root).is_ok_and(|all| all.into_iter().max() == Some(self.number));
        !self.has_ended.fetch_or(!is_seen, Ordering::SeqCst) && is_seen
    }
}

///  Does `work` as the only holder, and drops it if the lock is lost. `None` if no turn came by `end`.
pub async fn holding<T>(
    root: &Path,
    end: Option<Instant>,
    work: impl Future<Output = T>,
) -> io::Result<Option<T>> {
    let patience = end.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
    let acquired = tokio::time::timeout(patience, Lock::acquire(root)).await.unwrap_or(Ok(None));
    let Some(mut lock) = acquired? else { return Ok(None) };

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
        done = work => done,
    };
    lock.release();
    Ok(Some(done))
}

#[derive(Debug)]
pub struct Lock {
    pub turn: Turn,
    holder: Holder,
}

impl Lock {
    /// Waits until the holder hands over or falls silent. `None` if the scavenger is uninstalled meanwhile.
    pub async fn acquire(root: &Path) -> io::Result<Option<Self>> {
        durable::private_folder(root)?;
        let ((first, _), mut watch) = (current(root)?, Watch::new(root));
        loop {
            let sight = watch.look()?;
            if sight.turn.number > first
                && sight.holder.as_ref().is_some_and(|it| it.state == State::Closed)
            {
                return Ok(None);
            } else if (sight.is_free || sight.silence >= STALE)
                && let Some(lock) = sight.take_next()?
            {
                return Ok(Some(lock));
            }
            sight.ask_for_it();
            sleep(LOOK_EVERY).await;
        }
    }

    /// Takes the lock from whoever has it, and turns away the runs that wait for it.
    pub fn close(root: &Path) -> io::Result<()> {
        durable::private_folder(root)?;
        for _ in 0..10 {
            if Self::take(root, current(root)?.0 + 1, State::Closed, false)?.is_some() {
                return Ok(());
            }
        }
        Err(io::Error::other("other processes keep taking the lock"))
    }

    fn take(
        root: &Path,
        number: u64,
        state: State,
        is_taking_over: bool,
    ) -> io::Result<Option<Self>> {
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
            is_taking_over,
        };
        let mut lock = Self { turn: Turn::new(root, number), holder };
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

    /// Whether an earlier holder may still be at work. The next holder is told so too, until one
    /// has made itself safe from that.
    pub fn is_taking_over(&self) -> bool {
        self.holder.is_taking_over
    }

    pub fn end_takeover(&mut self) -> io::Result<()> {
        self.holder.is_taking_over = false;
        self.tick()
    }

    pub fn tick(&mut self) -> io::Result<()> {
        self.holder.counter += 1;
        // In place and padded, so that it needs no new block on a full disk.
        let text = format!("{:<400}", serde_json::to_string(&self.holder)?);
        let file = fs::File::options()
            .create(true)
            .write(true)
            .truncate(false)
            .open(self.turn.folder().join("holder"));
        io::Write::write_all(&mut file?, text.as_bytes())
    }

    pub fn is_held(&self) -> io::Result<bool> {
        Ok(generations(&self.turn.root)?.into_iter().max() == Some(self.turn.number))
    }

    /// Whether another run waits to take over.
    pub fn is_wanted(&self) -> bool {
        self.turn.folder().join("wanted").exists()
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
        assert_eq!(Lock::acquire(root.path()).await.unwrap().unwrap().turn.number, 2);
    }

    #[test]
    fn a_takeover_that_was_cut_short_falls_to_the_next_holder() {
        let root = tempfile::tempdir().unwrap();
        let next = || Watch::new(root.path()).look().unwrap().take_next().unwrap().unwrap();
        let _silent = next();
        next().release();
        let mut third = next();
        assert!(third.is_taking_over());
        third.end_takeover().unwrap();
        third.release();
        assert!(!next().is_taking_over());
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
        let take = |number| Lock::take(root.path(), number, State::Held, false).unwrap().is_some();
        assert_eq!([take(1), take(1), take(2), take(1)], [true, false, true, false]);
    }
}
