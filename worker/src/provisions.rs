//! The variables with which units find the software and data that a machine provides.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use gleaner_workunits::Name;
use gleaner_workunits::platform::Provision;
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::environment::{Variables, is_a_secret};

const SETUP_TIME: Duration = Duration::from_secs(120);
/// Parts what a login shell's files print from the variables.
const MARK: &str = "\0gleaner-environment\0";
/// These describe the shell that ran the setup.
const OF_THE_SHELL: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];

#[derive(Debug)]
pub struct Provisions {
    offered: BTreeMap<Name, Provision>,
    /// What units inherit.
    environment: Vec<(OsString, OsString)>,
    /// A setup runs once, since `module load` can take longer than a unit.
    prepared: Mutex<HashMap<Vec<Name>, Variables>>,
}

impl Provisions {
    pub fn new(offered: BTreeMap<Name, Provision>, environment: Vec<(OsString, OsString)>) -> Self {
        Self { offered, environment, prepared: Mutex::default() }
    }

    /// The error is in words for the job's author.
    pub async fn variables(&self, names: &[Name]) -> Result<Variables, String> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let mut prepared = self.prepared.lock().await;
        if let Some(variables) = prepared.get(names) {
            return Ok(variables.clone());
        }
        let (mut script, mut given) = (String::new(), Variables::new());
        for name in names {
            let provision = self.offered.get(name).ok_or(format!("{name} is not provided here"))?;
            if !provision.setup.trim().is_empty() {
                let failed = format!("echo \"the setup of {name} failed\" >&2; exit 1");
                script += &format!("{{\n{}\n}} >&2 || {{ {failed}; }}\n", provision.setup);
            }
            given.extend(provision.env.clone());
        }
        let mut variables =
            if script.is_empty() { Vec::new() } else { self.run(&script, &given).await? };
        variables.extend(given);
        Ok(prepared.entry(names.to_vec()).or_insert(variables).clone())
    }

    /// A login shell has `module`.
    async fn run(&self, script: &str, given: &Variables) -> Result<Variables, String> {
        let print = format!("printf '{}'; /usr/bin/env -0", MARK.replace('\0', "\\0"));
        let script = format!("{print}\n{script}{print}");
        let mut bash = Command::new("/bin/bash");
        bash.args(["-l", "-c", &script]).env_clear().envs(self.environment.iter().cloned());
        bash.envs(given.iter().cloned()).stdin(Stdio::null()).kill_on_drop(true);
        let output =
            timeout(SETUP_TIME, bash.output()).await.map_err(|_| "its setup does not end")?;
        let output = output.map_err(|error| format!("cannot run its setup: {error}"))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let [_, of_the_login, variables] = Vec::from_iter(text.split(MARK))[..] else {
            let tail = &output.stderr[output.stderr.len().saturating_sub(500)..];
            return Err(String::from_utf8_lossy(tail).trim().replace('\n', "; "));
        };
        let of_the_login = HashSet::<&str>::from_iter(of_the_login.split('\0'));
        let pairs = variables.split('\0').filter_map(|variable| variable.split_once('='));
        let is_new = |(name, value): &(&str, &str)| {
            // The account's profile may hold secrets, which the setup did not mean to give.
            let is_kept_back =
                is_a_secret(name, value) && of_the_login.contains(&*format!("{name}={value}"));
            !OF_THE_SHELL.contains(name)
                && !is_kept_back
                && !self.environment.iter().any(|(n, v)| n == name && v == value)
        };
        Ok(pairs.filter(is_new).map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_setup_gives_its_own_keys_and_not_those_of_the_profile() {
        let (home, name) = (tempfile::tempdir().unwrap(), Name::default_project());
        std::fs::write(home.path().join(".bash_profile"), "export CLOUD_KEY=a").unwrap();
        let provision = Provision { setup: "export LICENCE_KEY=b".into(), ..Provision::default() };
        let provisions = Provisions::new(
            [(name.clone(), provision)].into(),
            vec![("HOME".into(), home.path().into())],
        );
        let mut variables = provisions.variables(&[name]).await.unwrap();
        variables.retain(|(name, _)| name.ends_with("_KEY"));
        assert_eq!(variables, [("LICENCE_KEY".into(), "b".into())]);
    }
}
