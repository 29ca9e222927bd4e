//! Keeps a program to its own folder and the system's software, with Landlock. On a volunteer's
//! machine it is isolated as well.

pub(crate) mod isolation;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope, path_beneath_rules,
};
use nix::unistd::{User, getuid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use serde::{Deserialize, Serialize};

use self::isolation::{Isolation, View};

const SOFTWARE: &str = "/bin /etc /gnu /lib /lib32 /lib64 /libx32 /nix/store /nix/var/nix/profiles /opt \
                        /proc /run/current-system /run/opengl-driver /sbin /snap /sys /usr";
/// It has a socket through which names are looked up.
const RESOLVER: &str = "/run/systemd/resolve";
/// The starts of names in `/dev`.
const DEVICES: [&str; 5] = ["null", "zero", "full", "random", "urandom"];
const GPUS: [&str; 3] = ["nvidia", "dri", "kfd"];
/// An older kernel enforces as much of it as it knows.
const NEWEST: ABI = ABI::V9;

/// What the machine's owner asks for.
#[derive(Debug, Clone, Default)]
pub struct ConfinementSettings {
    /// Also for a worker that is not a volunteer's.
    pub is_required: bool,
    /// For a volunteer's. Other workers' units always have it.
    pub allow_network: bool,
    /// Beside the system's software.
    pub readable: Vec<PathBuf>,
    /// What stays hidden even inside a folder that may be read, as the home folder does.
    pub secrets: Vec<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    readable: Vec<PathBuf>,
    devices: Vec<PathBuf>,
    own: Vec<PathBuf>,
    may_write_to_proc: bool,
    isolation: Option<Isolation>,
}

pub fn is_available() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::from_all(ABI::V1)).and_then(Ruleset::create).is_ok()
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn devices(starts: &[&str]) -> impl Iterator<Item = PathBuf> {
    let is_meant = |it: &fs::DirEntry| {
        starts.iter().any(|start| it.file_name().to_string_lossy().starts_with(start))
    };
    entries(Path::new("/dev")).filter(is_meant).map(|it| it.path())
}

/// Rules can only allow, so a folder with a secret in it is allowed piece by piece.
fn allow(path: PathBuf, secrets: &[PathBuf], allowed: &mut Vec<PathBuf>) {
    if !secrets.iter().any(|secret| secret.starts_with(&path)) {
        allowed.push(path);
    } else if !secrets.contains(&path) {
        entries(&path).for_each(|entry| allow(entry.path(), secrets, allowed));
    }
}

impl Confinement {
    /// The folders in `scratch` are secrets from each other.
    pub fn new(settings: &ConfinementSettings, scratch: &Path, is_isolated: bool) -> Self {
        let own = User::from_uid(getuid()).ok().flatten().map(|user| user.dir);
        let secrets = [own, std::env::home_dir(), Some(scratch.to_owned())].into_iter().flatten();
        let real = |path: PathBuf| path.canonicalize().ok();
        let secrets = Vec::from_iter(secrets.chain(settings.secrets.clone()).filter_map(real));
        let has_network = settings.allow_network || !is_isolated;
        let wanted = SOFTWARE.split(' ').chain(has_network.then_some(RESOLVER)).map(PathBuf::from);
        let (mut readable, mut ways) = (Vec::new(), Vec::new());
        for path in wanted.chain(settings.readable.clone()) {
            ways.extend(path.ancestors().map(PathBuf::from));
            real(path).into_iter().for_each(|path| allow(path, &secrets, &mut readable));
        }
        // Allowing a link would allow what it points to.
        ways.extend(readable.extract_if(.., |path| path.is_symlink()));
        let link = |path: PathBuf| {
            let place = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
            Some((place, path.canonicalize().ok()?))
        };
        let mut links =
            BTreeMap::from_iter(ways.into_iter().filter(|it| it.is_symlink()).filter_map(link));
        // These paths travel to the keepers as JSON.
        readable.retain(|path| path.to_str().is_some());
        links.retain(|link, target| link.to_str().and(target.to_str()).is_some());
        readable.sort();
        readable.dedup_by(|inner, outer| inner.starts_with(outer));
        let (devices, isolation) =
            (devices(&DEVICES).collect(), is_isolated.then_some(Isolation { has_network, links }));
        Self { readable, devices, own: Vec::new(), may_write_to_proc: false, isolation }
    }

    /// The last of the folders is for temporary files.
    pub fn with_folders(&self, own: &[&Path], has_gpus: bool) -> Self {
        let mut confinement = Self { own: own.iter().map(PathBuf::from).collect(), ..self.clone() };
        if has_gpus {
            confinement.devices.extend(devices(&GPUS));
            // NVIDIA's drivers from 570 on name their threads through `/proc`, or fail. Root could
            // change the kernel's settings there.
            confinement.may_write_to_proc = !getuid().is_root();
        }
        confinement
    }

    pub fn also_reading(mut self, folder: &Path) -> Self {
        self.readable.push(folder.to_owned());
        self
    }

    /// Confines this process, and all that it starts. It must have one thread.
    pub fn enter(&self) -> io::Result<()> {
        let Self { readable, devices, own, may_write_to_proc, isolation } = self;
        let view = View { readable, devices, own, may_write_to_proc: *may_write_to_proc };
        isolation.iter().try_for_each(|it| it.enter(&view))?;
        // Isolation is enough by itself, and Landlock is then a second wall.
        if self.restrict().map_err(io::Error::other)? == RulesetStatus::NotEnforced
            && isolation.is_none()
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // With these, it could undo its isolation, and root could read the worker's variables.
        rustix::thread::set_no_new_privs(true)?;
        let [effective, permitted, inheritable] = [CapabilitySet::empty(); 3];
        Ok(set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?)
    }

    fn restrict(&self) -> Result<RulesetStatus, landlock::RulesetError> {
        let everything = AccessFs::from_all(NEWEST);
        let private = self.isolation.iter().flat_map(|_| ["/tmp", "/dev/shm"].map(Path::new));
        let writable = self.own.iter().chain(&self.devices).map(PathBuf::as_path).chain(private);
        let proc = self.may_write_to_proc.then_some("/proc");
        let rules = Ruleset::default().handle_access(everything)?.scope(Scope::from_all(NEWEST))?;
        let rules = (rules.create()?)
            .add_rules(path_beneath_rules(&self.readable, AccessFs::from_read(NEWEST)))?
            .add_rules(path_beneath_rules(proc, AccessFs::WriteFile | AccessFs::Truncate))?
            .add_rules(path_beneath_rules(
                writable,
                everything & !(AccessFs::MakeBlock | AccessFs::MakeChar),
            ))?;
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
        let settings = ConfinementSettings {
            readable: vec![etc.clone()],
            secrets: vec![token],
            ..Default::default()
        };
        let mut allowed = Confinement::new(&settings, "/nowhere".as_ref(), true).readable;
        allowed.retain(|path| path.starts_with(&etc));
        assert_eq!(allowed, [etc.join("hosts"), etc.join("own/notes")]);
    }
}
