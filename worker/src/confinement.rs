//! Keeps a program to its own folder and the system's software, with Landlock.

use std::path::{Path, PathBuf};
use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope, path_beneath_rules,
};
use nix::unistd::{User, getuid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use serde::{Deserialize, Serialize};

const SOFTWARE: &str = "/bin /etc /gnu /lib /lib32 /lib64 /libx32 /nix /opt /proc \
                        /run/systemd/resolve /sbin /snap /sys /usr";
/// The starts of names in `/dev`.
const DEVICES: [&str; 8] = ["null", "zero", "full", "random", "urandom", "nvidia", "dri", "kfd"];
/// An older kernel enforces as much of it as it knows.
const NEWEST: ABI = ABI::V9;

/// What the machine's owner asks for.
#[derive(Debug, Clone, Default)]
pub struct ConfinementSettings {
    /// Also for a worker that is not a volunteer's.
    pub is_required: bool,
    /// Beside the system's software.
    pub readable: Vec<PathBuf>,
    /// What stays hidden even inside a folder that may be read, as the home folder does.
    pub secrets: Vec<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
    /// Where files may be changed, but not made or removed.
    changeable: Vec<PathBuf>,
}

pub fn is_available() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::from_all(ABI::V1)).and_then(Ruleset::create).is_ok()
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Landlock can only allow, so a folder with a secret in it is allowed piece by piece.
fn allow(path: PathBuf, secrets: &[PathBuf], allowed: &mut Vec<PathBuf>) {
    if !secrets.iter().any(|secret| secret.starts_with(&path)) {
        allowed.push(path);
    } else if !secrets.contains(&path) {
        // Allowing a link would allow what it points to.
        let inside = entries(&path).filter(|it| it.file_type().is_ok_and(|it| !it.is_symlink()));
        inside.for_each(|entry| allow(entry.path(), secrets, allowed));
    }
}

impl Confinement {
    /// The folders in `scratch` are secrets from each other.
    pub fn new(settings: &ConfinementSettings, scratch: &Path) -> Self {
        let own = User::from_uid(getuid()).ok().flatten().map(|user| user.dir);
        let secrets = [own, std::env::home_dir(), Some(scratch.to_owned())].into_iter().flatten();
        let real = |path: PathBuf| path.canonicalize().ok();
        let secrets = Vec::from_iter(secrets.chain(settings.secrets.clone()).filter_map(real));
        let (wanted, mut readable) = (SOFTWARE.split(' ').map(PathBuf::from), Vec::new());
        for path in wanted.chain(settings.readable.clone()).filter_map(real) {
            allow(path, &secrets, &mut readable);
        }
        let is_for_anyone = |it: &fs::DirEntry| {
            DEVICES.iter().any(|start| it.file_name().to_string_lossy().starts_with(start))
        };
        let devices = entries(Path::new("/dev")).filter(is_for_anyone).map(|it| it.path());
        // These paths travel to the keepers as JSON.
        readable.retain(|path| path.to_str().is_some());
        Self { readable, writable: devices.collect(), changeable: Vec::new() }
    }

    pub fn with_folders(&self, own: &[&Path]) -> Self {
        let writable = self.writable.iter().cloned().chain(own.iter().map(PathBuf::from));
        Self { writable: writable.collect(), ..self.clone() }
    }

    /// For a unit, which also runs the stand-in commands.
    pub fn for_a_unit(mut self, stand_ins: &Path, has_gpus: bool) -> Self {
        self.readable.push(stand_ins.to_owned());
        // NVIDIA's drivers from 570 on name their threads through `/proc`, or fail. Root could
        // change the kernel's settings there.
        self.changeable.extend((has_gpus && !getuid().is_root()).then(|| "/proc".into()));
        self
    }

    /// Does `work` on a thread that is confined, as are the processes that it starts.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let confined = || match self.enter().map_err(io::Error::other)? {
            RulesetStatus::NotEnforced => Err(io::Error::other("the kernel did not confine it")),
            _ => {
                // With these, root could still read the worker's variables in `/proc`.
                let [effective, permitted, inheritable] = [CapabilitySet::empty(); 3];
                set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?;
                work()
            }
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, confined)?;
            thread.join().map_err(|_| io::Error::other("it could not be confined"))?
        })
    }

    fn enter(&self) -> Result<RulesetStatus, landlock::RulesetError> {
        let everything = AccessFs::from_all(NEWEST);
        let devices = AccessFs::MakeBlock | AccessFs::MakeChar;
        let rules = Ruleset::default().handle_access(everything)?.scope(Scope::from_all(NEWEST))?;
        let rules = (rules.create()?)
            .add_rules(path_beneath_rules(&self.readable, AccessFs::from_read(NEWEST)))?
            .add_rules(path_beneath_rules(
                &self.changeable,
                AccessFs::WriteFile | AccessFs::Truncate,
            ))?
            .add_rules(path_beneath_rules(&self.writable, everything & !devices))?;
        Ok(rules.restrict_self()?.ruleset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_but_a_secret_is_allowed() {
        let root = tempfile::tempdir().unwrap();
        let [etc, token] = ["etc", "etc/own/token"].map(|name| root.path().join(name));
        fs::create_dir_all(etc.join("own")).unwrap();
        for file in [&token, &etc.join("hosts"), &etc.join("own/notes")] {
            fs::write(file, "").unwrap();
        }
        std::os::unix::fs::symlink(&token, etc.join("link")).unwrap();
        let mut allowed = Vec::new();
        allow(etc.clone(), &[token], &mut allowed);
        allowed.sort();
        assert_eq!(allowed, [etc.join("hosts"), etc.join("own/notes")]);
    }
}
