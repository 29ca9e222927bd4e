//! Carries a shell's variables to the compute nodes, so that a unit finds there what it found when
//! its user tried it in that shell.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gleaner_worker::environment::is_hidden;
use gleaner_workunits::job::is_for_a_shell;
use gleaner_workunits::{Digest, durable};

use crate::state::StateFolder;
use crate::{Error, about};

/// In a crontab line, it names the file that `install` recorded.
pub const VARIABLE: &str = "GLEANER_ENVIRONMENT";

/// These describe the login node, the session or the shell itself.
const OF_THE_LOGIN: [&str; 17] = [
    "_",
    "BASHOPTS",
    "DISPLAY",
    "ENVIRONMENT",
    "EUID",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "OLDPWD",
    "PPID",
    "PWD",
    "SECONDS",
    "SHELLOPTS",
    "SHLVL",
    "TMPDIR",
    "UID",
    "XAUTHORITY",
];
const PREFIXES_OF_THE_LOGIN: [&str; 4] = ["DBUS_", "SSH_", "XDG_RUNTIME_", "XDG_SESSION_"];

/// A private file for bash. It may hold its user's secrets, and goes with the work that it is for.
#[derive(Debug, Clone, Copy)]
pub enum Record<'a> {
    /// All of it, for the user's own run, which keeps its state in this folder.
    Run(&'a Path),
    /// The same for the runs that cron starts.
    InstalledRun,
    /// Only the `PATH`, since other people's units run there too.
    InstalledScavenger,
}

impl Record<'_> {
    fn path(self, folder: &StateFolder) -> PathBuf {
        folder.root().join(match self {
            Self::Run(run) => {
                format!("environment-{:.8}", Digest::of(run.as_os_str().as_bytes()).to_string())
            }
            Self::InstalledRun | Self::InstalledScavenger => "environment".into(),
        })
    }

    pub fn take(self, folder: &StateFolder) -> Result<PathBuf, Error> {
        let is_wanted = |(name, _): &(OsString, OsString)| {
            name == "PATH" || !matches!(self, Self::InstalledScavenger)
        };
        let path = self.path(folder);
        durable::write(&path, script(std::env::vars_os().filter(is_wanted)))
            .map_err(about(&path))?;
        Ok(path)
    }

    pub fn remove(self, folder: &StateFolder) -> Result<(), Error> {
        durable::remove(&self.path(folder)).map_err(about(self.path(folder)))
    }
}

fn travels(name: &str) -> bool {
    let is_of_the_login =
        OF_THE_LOGIN.contains(&name) || PREFIXES_OF_THE_LOGIN.iter().any(|it| name.starts_with(it));
    !is_of_the_login && !is_hidden(name.as_ref())
}

/// For one job to carry. Also gives the names of those that it cannot, since they are not UTF-8.
pub fn of_this_shell() -> (BTreeMap<String, String>, Vec<String>) {
    let (mut variables, mut left_out) = (BTreeMap::new(), Vec::new());
    for (name, value) in std::env::vars_os().filter(|(name, _)| travels(&name.to_string_lossy())) {
        match name.to_str().zip(value.to_str()) {
            Some((name, value)) => drop(variables.insert(name.to_owned(), value.to_owned())),
            None => left_out.push(name.display().to_string()),
        }
    }
    (variables, left_out)
}

fn script(variables: impl Iterator<Item = (OsString, OsString)>) -> Vec<u8> {
    let line = |(name, value): (OsString, OsString)| {
        let (name, value) = (name.to_str().filter(|name| travels(name))?, value.as_bytes());
        // Bash exports a function, such as `module`, under such a name.
        let function =
            name.strip_prefix("BASH_FUNC_").map(|it| it.trim_end_matches(['%', '(', ')']));
        if let Some(name) = function.filter(|name| is_for_a_shell(name)) {
            let definition = [name.as_bytes(), value].concat();
            let definition = shlex::bytes::try_quote(&definition).ok()?;
            return Some(
                [b"eval ", &*definition, format!(" && export -f {name}\n").as_bytes()].concat(),
            );
        }
        let value = shlex::bytes::try_quote(value).ok().filter(|_| is_for_a_shell(name))?;
        Some([format!("export {name}=").as_bytes(), &value, b"\n"].concat())
    };
    // A variable that the site has made read-only is no reason to give the node up.
    variables.filter_map(line).flatten().chain(*b"true\n").collect()
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::process::Command;

    use super::*;

    #[test]
    fn values_and_functions_arrive_exactly_and_the_login_nodes_own_do_not() {
        let odd = OsStr::from_bytes(b"a 'b' $(c)\n\xff\\");
        let variables = [
            ("ODD", odd),
            ("BASH_FUNC_module%%", "() { echo \"loaded $1\"\n}".as_ref()),
            ("HOSTNAME", "login1".as_ref()),
            ("SLURM_JOB_ID", "7".as_ref()),
            ("a.b", "1".as_ref()),
        ];
        let script = script(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        let show = b"bash -c 'module x; printenv ODD HOSTNAME SLURM_JOB_ID'";
        let mut bash = Command::new("/bin/bash");
        let shown =
            bash.env_clear().arg("-c").arg(OsStr::from_bytes(&[&script, &show[..]].concat()));
        assert_eq!(shown.output().unwrap().stdout, [b"loaded x\n", odd.as_bytes(), b"\n"].concat());
    }
}
