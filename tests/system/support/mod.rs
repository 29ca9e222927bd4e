//! What the system tests and the benchmarks share.

mod account;
mod disk;
mod fake;
mod grid;
mod site;
mod testbed;
pub mod walk;
mod webhook;

use std::cell::RefCell;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tokio::net::TcpSocket;

pub use self::account::Account;
pub use self::disk::Disk;
pub use self::fake::FakeWorker;
pub use self::grid::{Grid, Home};
pub use self::site::Site;
pub use self::testbed::Testbed;
pub use self::webhook::hooks;

/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(150);

thread_local! {
    /// What the probe that is under way has seen.
    static SEEN: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Keeps an observation for a wait to show if it gives up. Outside a wait it costs nothing.
pub fn note(observation: impl FnOnce() -> String) {
    SEEN.with_borrow_mut(|seen| {
        if let Some(seen) = seen {
            seen.push(observation());
        }
    });
}

/// The latest observations, and of a long one its two ends.
fn summary(seen: &[String]) -> String {
    const MOST: usize = 8;
    const END: usize = 1500;
    let line = |text: &String| match Vec::from_iter(text.trim_end().chars()) {
        all if all.len() <= 2 * END => format!("\n> {}", String::from_iter(all)),
        all => {
            let [head, tail] = [&all[..END], &all[all.len() - END..]].map(String::from_iter);
            format!("\n> {head} [...] {tail}")
        }
    };
    match seen {
        [] => String::new(),
        _ => format!(
            "; it last saw:{}",
            String::from_iter(seen[seen.len().saturating_sub(MOST)..].iter().map(line))
        ),
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        // A probe may itself wait.
        let outer = SEEN.replace(Some(Vec::new()));
        let (value, seen) = (probe(), SEEN.replace(outer).unwrap_or_default());
        if let Some(value) = value {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}{}", summary(&seen));
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// The first of `count` free ports, which no other test gets while this process lives. They lie
/// below the range of outgoing connections, so that a server can come back on its own.
pub fn free_ports(count: u16) -> u16 {
    // An abstract name holds against other processes too, and goes with this one.
    let claim = |port: u16| {
        let name = SocketAddr::from_abstract_name(format!("gleaner-test-port-{port}")).unwrap();
        let claim = UnixDatagram::bind_addr(&name).ok()?;
        // Another test's fork may keep this socket open, so it must not be one that listens.
        let trial = TcpSocket::new_v4().unwrap();
        trial.set_reuseaddr(true).unwrap();
        trial.bind(([127, 0, 0, 1], port).into()).ok().map(|()| claim)
    };
    let claim_from =
        |first| Some((first, (first..first + count).map(claim).collect::<Option<Vec<_>>>()?));
    let (first, claims) = (17000..32000).find_map(claim_from).unwrap();
    std::mem::forget(claims);
    first
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn ran(&mut self) -> Ran;
    fn start(&mut self) -> Process;

    #[track_caller]
    fn text(&mut self) -> String {
        let ran = self.ran();
        assert_eq!(ran.code, Some(0), "{ran:?}");
        ran.stdout
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// Bad input gets status 2 and one error that names the cause.
    #[track_caller]
    fn is_refused(&mut self, cause: &str) {
        let ran = self.ran();
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(2), ""), "{ran:?}");
        assert!(ran.stderr.starts_with("error: ") && ran.stderr.contains(cause), "{ran:?}");
        assert_eq!(ran.stderr.matches("error: ").count(), 1, "{ran:?}");
    }
}

impl Run for Command {
    fn ran(&mut self) -> Ran {
        let output = self.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        note(|| {
            let words = std::iter::once(self.get_program()).chain(self.get_args());
            let line = Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" ");
            format!("{line} ({}):\n{stdout}{stderr}", output.status)
        });
        Ran { code: output.status.code(), stdout, stderr }
    }

    fn start(&mut self) -> Process {
        Process(self.stdin(Stdio::null()).spawn().unwrap())
    }
}

/// Dropping it is `kill -9`.
pub struct Process(Child);

impl Process {
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn peak_mebibytes(&self) -> f64 {
        self.peak_so_far().unwrap()
    }

    /// In MiB. Absent once it has ended.
    pub fn peak_so_far(&self) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(peak.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0)
    }

    /// Its own, and those of the commands that it ran.
    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn processor_seconds(&self) -> [f64; 2] {
        const TICKS_A_SECOND: f64 = 100.0;
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        let fields = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(4);
        let ticks: Vec<f64> = fields.map(|field| field.parse().unwrap()).collect();
        [ticks[0] + ticks[1], ticks[2] + ticks[3]].map(|ticks| ticks / TICKS_A_SECOND)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    #[track_caller]
    pub fn ended(&mut self) -> ExitStatus {
        wait_for("a process to end", || {
            let line = std::fs::read_to_string(format!("/proc/{}/cmdline", self.id()));
            note(|| format!("{}: {}", self.id(), line.unwrap_or_default().replace('\0', " ")));
            self.0.try_wait().unwrap()
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The live processes whose command line or working folder lies under a test's own folder.
pub fn processes_in(folder: &Path) -> Vec<(Pid, String)> {
    let describe = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let line = std::fs::read_to_string(entry.path().join("cmdline")).ok()?.replace('\0', " ");
        let works_there = entry.path().join("cwd").read_link().ok()?.starts_with(folder);
        (works_there || line.contains(folder.to_str()?)).then_some((pid, line))
    };
    let found = std::fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect();
    note(|| format!("the processes in {}: {found:?}", folder.display()));
    found
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    let files = entries.filter(|it| it.file_type().is_file());
    let files = files.map(walkdir::DirEntry::into_path).collect();
    note(|| format!("the files in {}: {files:?}", folder.display()));
    files
}

pub fn is_empty(folder: &Path) -> bool {
    let entries = folder.read_dir().into_iter().flatten();
    let names = Vec::from_iter(entries.map(|entry| entry.map(|it| it.file_name())));
    note(|| format!("in {}: {names:?}", folder.display()));
    names.is_empty()
}
