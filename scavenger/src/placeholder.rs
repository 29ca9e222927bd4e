//! A placeholder's files: the script that it runs on each node, and the file that tells it to stop.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gleaner_adapters::{Abilities, BatchSystem, Launch, NAME_PREFIX, Submission};
use gleaner_policy::snapshot::Capacity;
use gleaner_policy::{Action, ActionKind};
use gleaner_protocol::cluster::Payload;
use gleaner_worker::placeholder::{LOG_VARIABLE, PROLOGUE_VARIABLE, PROVIDES_VARIABLE};
use gleaner_workunits::{InstallationId, Invalid, Size, Span, invalid};

use crate::config::{Config, Link};
use crate::state::StateFolder;
use crate::{Error, about};

const PROLOGUE_OUTPUT: usize = 64 << 10;
/// Cleo passes on the `HOME` of its own daemon.
pub const OWN_HOME: &str = "[[ -O $HOME ]] || export HOME=$(unset HOME; echo ~)\n";

pub fn quote(text: &str) -> Result<String, Invalid> {
    shlex::try_quote(text).map(String::from).map_err(|_| invalid!("{text:?} holds a NUL"))
}

pub fn text_of(path: &Path) -> Result<&str, Invalid> {
    path.to_str().ok_or_else(|| invalid!("the path {path:?} is not UTF-8"))
}

/// What the placeholders of one scavenger have in common.
pub struct Template<'a> {
    pub config: &'a Config,
    pub folder: &'a StateFolder,
    pub binary: &'a Path,
    pub abilities: Abilities,
    /// The working time of the longest placeholder.
    pub longest: Span,
    pub installation: Option<InstallationId>,
}

pub struct PlaceholderSpec<'a> {
    pub tag: &'a str,
    pub nodes: &'a [String],
    pub each: Capacity,
    pub is_part: bool,
    pub partition: &'a str,
    pub time: Duration,
}

impl<'a> PlaceholderSpec<'a> {
    /// With what it is to run. Absent unless the action submits a placeholder.
    pub fn of(action: &'a Action) -> Option<(Self, Payload)> {
        let ActionKind::Submit { tag, nodes, each, is_part, partition, time, payload } =
            &action.kind
        else {
            return None;
        };
        let (each, is_part, time) = (*each, *is_part, time.duration());
        Some((Self { tag, nodes, each, is_part, partition, time }, *payload))
    }

    /// Writes its files. The script runs `command` after the user's prologue.
    pub fn prepare(
        &self,
        command: &str,
        config: &Config,
        folder: &StateFolder,
    ) -> Result<Submission, Error> {
        let Self { tag, nodes, each, is_part, partition, time } = *self;
        let log = quote(text_of(&folder.placeholder_log(tag))?)?;
        // A login shell has `module`. The prologue's output is cut short, and its failure is fatal.
        let environment = match &config.environment {
            Some(file) => format!(". {} || exit\n", quote(text_of(file)?)?),
            None => String::new(),
        };
        let prologue = match config.submit.prologue.trim() {
            "" => environment,
            prologue => format!(
                "shopt -q login_shell || exec /bin/bash -l \"$0\"\n{environment}\
                 {{\n{prologue}\n}} > >(head -c {PROLOGUE_OUTPUT}; cat > /dev/null) 2>&1 ||\n    \
                 {{ status=$?; sleep 1; echo \"the prologue failed with status $status\"; exit 1; }}\n"
            ),
        };
        let (script, stop) =
            (folder.placeholders().join(format!("{NAME_PREFIX}{tag}")), stop_file(folder, tag));
        let text = format!(
            "#!/bin/bash\nexec >>{log} 2>&1\ntrap exit URG\n{OWN_HOME}{prologue}{command}\n"
        );
        let file =
            File::options().create(true).write(true).truncate(true).mode(0o700).open(&script);
        file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(about(&script))?;
        // Overwriting it later needs no room on the disk, and NFS shows that sooner than a new file.
        fs::write(&stop, "work").map_err(about(stop))?;
        let (tag, nodes, partition) = (tag.to_owned(), nodes.to_vec(), partition.to_owned());
        Ok(Submission { tag, nodes, each, is_part, partition, time, script })
    }
}

pub fn stop_file(folder: &StateFolder, tag: &str) -> PathBuf {
    folder.placeholders().join(format!("{tag}.stop"))
}

/// Tells the workers of these placeholders, each an id and a tag, to save and leave. Gives the ids
/// of those that are to be cancelled at once instead.
pub async fn ask_to_leave(
    batch: &mut dyn BatchSystem,
    folder: &StateFolder,
    placeholders: Vec<(String, String)>,
) -> Vec<String> {
    if !batch.abilities().cancels_gently {
        let write =
            |tag| File::options().write(true).open(stop_file(folder, tag))?.write_all(b"stop");
        return placeholders
            .iter()
            .filter(|(_, tag)| write(tag).is_err())
            .map(|it| it.0.clone())
            .collect();
    }
    let ids = Vec::from_iter(placeholders.into_iter().map(|(id, _)| id));
    // It also fails if one of them has just ended, so the others keep their time until the cancel.
    if !ids.is_empty()
        && let Err(error) = batch.ask_to_leave(&ids).await
    {
        tracing::warn!("{error}");
    }
    Vec::new()
}

impl Template<'_> {
    /// It names the token's file and never holds the token: some systems show scripts to every user.
    /// With `boinc_folders` it runs BOINC in place of units.
    pub fn worker_command(
        &self,
        spec: &PlaceholderSpec,
        boinc_folders: &[u32],
    ) -> Result<String, Invalid> {
        let Self { config, folder, abilities, longest, .. } = *self;
        let mut options = vec![
            ("placeholder", spec.tag.to_owned()),
            ("state-dir", text_of(folder.root())?.to_owned()),
            ("grace", config.grace.to_string()),
            ("work-for", Span::from(spec.time.saturating_sub(config.margin())).to_string()),
            ("longest", longest.to_string()),
            (
                "usual",
                Span::from(config.placeholder_time.duration().saturating_sub(config.margin()))
                    .to_string(),
            ),
            ("heartbeat-timeout", config.heartbeat_timeout.to_string()),
        ];
        options.extend(boinc_folders.iter().map(|number| ("boinc", number.to_string())));
        if boinc_folders.is_empty() {
            options.extend(config.projects.iter().map(|project| ("projects", project.to_string())));
            match self.installation.filter(|_| config.link == Link::Spool) {
                Some(installation) => options.push(("spool-to", installation.to_string())),
                None => options.extend(config.access_options()?),
            }
        }
        let secrets = config.token_file.iter().chain(config.key_files()).map(|it| ("secret", it));
        let paths = config.readable.iter().map(|path| ("readable", path)).chain(secrets);
        for (name, path) in paths.filter(|_| config.confine) {
            options.push((name, text_of(path)?.to_owned()));
        }
        if spec.each.memory_mib > 0 {
            options.push(("memory", Size::mebibytes(spec.each.memory_mib).to_string()));
        }
        if let Some(scratch) = &config.scratch {
            options.push(("scratch", text_of(scratch)?.to_owned()));
        }
        if !abilities.cancels_gently {
            options.push(("stop-file", text_of(&stop_file(folder, spec.tag))?.to_owned()));
        }
        let cores = spec.each.cores.to_string();
        match abilities.launch {
            Launch::Once if abilities.cancels_gently => {}
            Launch::Once => options.push(("cores", cores)),
            Launch::AtLeastOnce => options.extend([("cores", cores), ("copies", "any".into())]),
            Launch::PerCore => options.extend([("cores", cores), ("copies", "per-core".into())]),
        }

        let provides =
            serde_json::to_string(&config.provides).map_err(|error| invalid!("{error}"))?;
        // With `exec` the batch system waits for the worker itself, and not for a shell that dies first.
        let mut command = format!(
            "{PROVIDES_VARIABLE}={} exec {} worker",
            quote(&provides)?,
            quote(text_of(self.binary)?)?
        );
        if let Ok(filter) = std::env::var(LOG_VARIABLE) {
            command.insert_str(0, &format!("{LOG_VARIABLE}={} ", quote(&filter)?));
        }
        if config.own_server.is_some() && !config.submit.prologue.is_empty() {
            command.insert_str(
                0,
                &format!("{PROLOGUE_VARIABLE}={} ", quote(&config.submit.prologue)?),
            );
        }
        command += if spec.is_part { " --has-neighbours" } else { "" };
        command += if config.confine { " --confine" } else { "" };
        command += if config.plain_http { " --plain-http" } else { "" };
        for (name, value) in options {
            command += &format!(" --{name} {}", quote(&value)?);
        }
        Ok(format!("{command} --node \"${}\" --late \"${{SECONDS}}s\"", abilities.node_variable))
    }
}
