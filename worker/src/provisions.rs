//! The variables with which units find their software: those that their job has recorded, and those
//! of what the machine provides.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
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

type Recorded = BTreeMap<String, String>;

#[derive(Debug)]
pub struct Provisions {
    offered: BTreeMap<Name, Provision>,
    prologue: String,
    /// What units inherit.
    environment: HashMap<OsString, OsString>,
    /// A setup runs once, since `module load` can take longer than a unit.
    prepared: Mutex<HashMap<(Vec<Name>, Recorded), Variables>>,
}

fn step(script: &str, what: &str) -> String {
    match script.trim() {
        "" => String::new(),
        _ => format!("{{\n{script}\n}} >&2 || {{ echo \"{what} failed\" >&2; exit 1; }}\n"),
    }
}

impl Provisions {
    pub fn new(
        offered: BTreeMap<Name, Provision>,
        prologue: String,
        environment: Vec<(OsString, OsString)>,
    ) -> Self {
        let environment = environment.into_iter().collect();
        Self { offered, prologue, environment, prepared: Mutex::default() }
    }

    /// Later ones win. The error is in words for the job's author.
    pub async fn variables(
        &self,
        names: &[Name],
        recorded: &Recorded,
    ) -> Result<Variables, String> {
        if names.is_empty() && recorded.is_empty() {
            return Ok(Vec::new());
        }
        let (mut prepared, key) = (self.prepared.lock().await, (names.to_vec(), recorded.clone()));
        if let Some(variables) = prepared.get(&key) {
            return Ok(variables.clone());
        }
        let prologue = if recorded.is_empty() { "" } else { &self.prologue };
        let (mut script, mut given) = (step(prologue, "the prologue"), Variables::new());
        for name in names {
            let provision = self.offered.get(name).ok_or(format!("{name} is not provided here"))?;
            script += &step(&provision.setup, &format!("the setup of {name}"));
            given.extend(provision.env.clone());
        }
        let mut variables = Variables::from_iter(recorded.clone());
        if !script.is_empty() {
            variables.extend(self.run(&script, recorded, &given).await?);
        }
        variables.extend(given);
        Ok(prepared.entry(key).or_insert(variables).clone())
    }

    /// Gives the variables that the script has set.
    async fn run(
        &self,
        script: &str,
        recorded: &Recorded,
        given: &Variables,
    ) -> Result<Variables, String> {
        let print = format!("printf '{}'; /usr/bin/env -0", MARK.replace('\0', "\\0"));
        let script = format!("{print}\n{script}{print}");
        let mut before = self.environment.clone();
        before.extend(recorded.iter().map(|(name, value)| (name.into(), value.into())));
        let mut bash = Command::new("/bin/bash");
        // A login shell has `module`. So had the recorded one, and a login would undo its `PATH`.
        bash.args(recorded.is_empty().then_some("-l")).args(["-c", &script]);
        bash.env_clear().envs(&before).envs(given.iter().cloned());
        let output =
            timeout(SETUP_TIME, bash.stdin(Stdio::null()).kill_on_drop(true).output()).await;
        let output = output.map_err(|_| "its setup does not end")?;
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
                && before.get(OsStr::new(name)).is_none_or(|earlier| earlier != value)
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
            String::new(),
            vec![("HOME".into(), home.path().into())],
        );
        let mut variables = provisions.variables(&[name], &Recorded::new()).await.unwrap();
        variables.retain(|(name, _)| name.ends_with("_KEY"));
        assert_eq!(variables, [("LICENCE_KEY".into(), "b".into())]);
    }

    #[tokio::test]
    async fn the_prologue_and_a_setup_build_on_the_recorded_variables() {
        let name = Name::default_project();
        let provision = Provision { setup: "PATH=/setup:$PATH".into(), ..Provision::default() };
        let provisions = Provisions::new(
            [(name.clone(), provision)].into(),
            "export MODE=node PATH=/prologue:$PATH".into(),
            vec![("MODE".into(), "node".into()), ("PATH".into(), "/bin".into())],
        );
        let recorded = [("MODE", "login"), ("MY_KEY", "a"), ("PATH", "/mine")];
        let recorded = recorded.map(|(name, value)| (name.into(), value.into())).into();
        let all = Recorded::from_iter(provisions.variables(&[name], &recorded).await.unwrap());
        assert_eq!(
            [&all["MODE"], &all["MY_KEY"], &all["PATH"]],
            ["node", "a", "/setup:/prologue:/mine"]
        );
    }
}
