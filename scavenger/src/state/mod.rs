//! The state folder, which the login nodes and the compute nodes share.

pub mod lock;
pub mod log;

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use chrono::NaiveDateTime;
use gleaner_adapters::NAME_PREFIX;
use gleaner_policy::PolicyState;
use gleaner_policy::meter::Meter;
use gleaner_protocol::cluster::{Profile, Restraint};
use gleaner_protocol::outlook::PastDecision;
use gleaner_worker::placeholder::SharedFolder;
use gleaner_workunits::output::Capture;
use gleaner_workunits::platform::host;
use gleaner_workunits::{Digest, durable, random_hex};
use serde::{Deserialize, Serialize};

use crate::{Error, about};

const FORMAT: u32 = 1;
/// How many ended placeholders' logs are kept.
const OLD_LOGS: usize = 50;

#[derive(Debug, Clone)]
pub struct StateFolder {
    root: PathBuf,
}

/// What one run leaves for the next, and for `scavenger status`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedState {
    format: u32,
    #[serde(rename = "memory")]
    pub policy: PolicyState,
    pub profile: Profile,
    pub meter: Meter,
    /// The server's last word, which holds while it is away.
    #[serde(default)]
    pub restraint: Restraint,
    /// Its last word on whether units need notice of a cancel.
    #[serde(default)]
    pub has_helpers_to_spare: bool,
    /// The latest actions, oldest first.
    pub recent: Vec<Note>,
    /// The host that wrote this, and its time then. No other host can interpret that.
    pub host: String,
    written: Duration,
    /// Why the file could not be read. It is then left as it is, and no nodes are taken.
    #[serde(skip)]
    pub fault: Option<String>,
}

/// An action that was carried out.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Note {
    pub local: NaiveDateTime,
    pub clock: Duration,
    #[serde(rename = "deed")]
    pub action: String,
    pub reason: String,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}: {}", self.local.format("%F %T"), self.action, self.reason)
    }
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl SavedState {
    fn new() -> Self {
        let policy = PolicyState::new(u32::from_str_radix(&random_hex(3), 16).unwrap_or_default());
        let (profile, meter, restraint, recent) = Default::default();
        Self {
            format: FORMAT,
            policy,
            profile,
            meter,
            restraint,
            has_helpers_to_spare: false,
            recent,
            host: String::new(),
            written: Duration::ZERO,
            fault: None,
        }
    }

    /// How long ago it was written, if that was on this host.
    pub fn age(&self) -> Option<Duration> {
        (self.host == host()).then(|| unix_time().saturating_sub(self.written))
    }

    pub fn decisions(&self) -> Vec<PastDecision> {
        let aged = |Note { clock, action, reason, .. }: &Note| PastDecision {
            age: self.policy.clock().saturating_sub(*clock).into(),
            action: action.clone(),
            reason: reason.clone(),
        };
        self.recent.iter().map(aged).collect()
    }

    /// The scavenger's clock now. Between runs on different hosts it stands still.
    pub fn clock(&self) -> Duration {
        self.policy.clock() + self.age().unwrap_or_default()
    }
}

impl StateFolder {
    /// Changes nothing on disk.
    pub fn at(path: &Path) -> Self {
        Self { root: path.canonicalize().unwrap_or_else(|_| path.to_owned()) }
    }

    pub fn create(path: &Path) -> Result<Self, Error> {
        durable::private_folder(&Self::at(path).placeholders()).map_err(about(path))?;
        Ok(Self::at(path))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Derived from the folder's path, so that placeholders are still known if its files are lost.
    pub fn tag_prefix(&self) -> String {
        format!("{:.8}-", Digest::of(self.root.as_os_str().as_encoded_bytes()).to_string())
    }

    pub fn placeholders(&self) -> PathBuf {
        self.root.join("placeholders")
    }

    pub fn placeholder_log(&self, tag: &str) -> PathBuf {
        self.placeholders().join(format!("{tag}.log"))
    }

    pub fn shared(&self) -> SharedFolder<'_> {
        SharedFolder(&self.root)
    }

    /// The account's own.
    pub fn queue(&self) -> PathBuf {
        self.root.join("queue")
    }

    pub fn lock(&self) -> PathBuf {
        self.root.join("lock")
    }

    pub fn log(&self) -> PathBuf {
        self.root.join("scavenger.log")
    }

    /// What the run that cron started last wrote to standard error.
    pub fn cron_output(&self) -> PathBuf {
        self.root.join("cron.out")
    }

    /// What the batch system last said of its settings.
    pub(crate) fn site_cache(&self) -> PathBuf {
        self.root.join("site.json")
    }

    fn stop_file(&self) -> PathBuf {
        self.root.join("stopped")
    }

    fn state_file(&self) -> PathBuf {
        self.root.join("state.json")
    }

    pub fn is_stopped(&self) -> bool {
        self.stop_file().exists()
    }

    pub fn set_stopped(&self, stopped: bool) -> Result<(), Error> {
        let file = self.stop_file();
        if stopped { durable::write(&file, "") } else { durable::remove(&file) }
            .map_err(about(file))
    }

    /// Written in place: NFS shows a changed file sooner than a replaced one, and a torn reading
    /// only looks like one more change.
    pub(crate) fn beat(&self, counter: Duration) -> io::Result<()> {
        let mut file = File::options()
            .create(true)
            .write(true)
            .truncate(false)
            .open(self.shared().heartbeat())?;
        file.write_all(format!("{:020}\n", counter.as_millis()).as_bytes())
    }

    /// Never fails: owners must be watched over regardless.
    pub fn load(&self) -> SavedState {
        let file = self.state_file();
        let cause =
            match fs::read(&file).and_then(|it| Ok(serde_json::from_slice::<SavedState>(&it)?)) {
                Ok(saved) if saved.format <= FORMAT => return saved,
                Err(error) if error.kind() == io::ErrorKind::NotFound => return SavedState::new(),
                Ok(_) => "a later release wrote it".to_owned(),
                Err(error) => error.to_string(),
            };
        let fault = format!(
            "cannot read {} ({cause}), so what is left of the budget is unknown; restore the file, \
             or delete it to count from zero",
            file.display()
        );
        SavedState { fault: Some(fault), ..SavedState::new() }
    }

    pub(crate) fn save(&self, saved: &mut SavedState) -> io::Result<()> {
        (saved.format, saved.host, saved.written) = (FORMAT, host(), unix_time());
        durable::write(&self.state_file(), serde_json::to_vec(saved)?)
    }

    /// The last words of a placeholder.
    pub(crate) fn last_words(&self, tag: &str) -> Option<String> {
        log::last_line(&self.placeholder_log(tag))
    }

    /// The end of a placeholder's output.
    pub(crate) fn ending(&self, tag: &str) -> String {
        let mut end = Capture::new(4096);
        let _ = File::open(self.placeholder_log(tag)).and_then(|log| end.push_file(log));
        end.finish().text()
    }

    /// Removes ended placeholders' files but for the latest logs, and drafts that a killed run left.
    pub(crate) fn tidy(&self, policy: &PolicyState) {
        let names = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect::<Vec<_>>()
        };
        // Cleo and SUPPZ add files and folders of their own, named after the script.
        let (prefix, known) =
            (self.tag_prefix(), HashSet::<&str>::from_iter(policy.phases().map(|it| it.0)));
        let has_ended = |name: &String| {
            let tag = name.trim_start_matches(NAME_PREFIX).split('.').next().unwrap_or_default();
            tag.starts_with(&prefix) && !known.contains(tag)
        };
        let ended = names(&self.placeholders()).into_iter().filter(has_ended);
        let (mut logs, others): (Vec<_>, Vec<_>) = ended.partition(|name| name.ends_with(".log"));
        logs.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
        let logs =
            logs.iter().skip(OLD_LOGS).chain(&others).map(|name| self.placeholders().join(name));
        let drafts =
            names(&self.root).into_iter().filter(|name| name.starts_with(durable::UNPUBLISHED));
        for path in logs.chain(drafts.map(|name| self.root.join(name))) {
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
    }
}
