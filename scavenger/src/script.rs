//! The script that a placeholder runs.

use std::path::Path;
use std::time::Duration;

use gleaner_adapters::Launcher;
use gleaner_workunits::quantity::{Size, Span};
use gleaner_workunits::{Invalid, invalid};

use crate::config::Config;
use crate::state::StateFolder;

const PROLOGUE_OUTPUT: usize = 64 << 10;

pub struct Placeholder<'a> {
    pub tag: &'a str,
    pub launcher: Launcher,
    pub memory: Size,
    pub time: Duration,
    /// The working time of the longest placeholder.
    pub longest: Span,
}

pub fn quote(text: &str) -> Result<String, Invalid> {
    shlex::try_quote(text).map(String::from).map_err(|_| invalid!("{text:?} holds a NUL"))
}

pub fn text_of(path: &Path) -> Result<&str, Invalid> {
    path.to_str().ok_or_else(|| invalid!("the path {path:?} is not UTF-8"))
}

/// It names the token's file and never holds the token: some systems show scripts to every user.
pub fn script(
    placeholder: &Placeholder,
    binary: &Path,
    config: &Config,
    folder: &StateFolder,
) -> Result<String, Invalid> {
    let Placeholder { tag, ref launcher, memory, time, longest } = *placeholder;
    let projects: Vec<&str> = config.projects.iter().map(|project| project.as_str()).collect();
    let mut options = vec![
        ("placeholder", tag.to_owned()),
        ("node-variable", launcher.node_variable.to_owned()),
        ("server", config.server.to_string()),
        ("token-file", text_of(&config.token_file)?.to_owned()),
        ("state-dir", text_of(folder.root())?.to_owned()),
        ("projects", projects.join(",")),
        ("grace", config.grace.to_string()),
        ("work-for", Span::from(time.saturating_sub(config.margin())).to_string()),
        ("longest", longest.to_string()),
        ("heartbeat-timeout", config.heartbeat_timeout.to_string()),
    ];
    if memory > Size(0) {
        options.push(("memory", memory.to_string()));
    }
    if let Some(scratch) = &config.scratch {
        options.push(("scratch", text_of(scratch)?.to_owned()));
    }
    let mut command = format!("{}{} worker", launcher.prefix, quote(text_of(binary)?)?);
    for (name, value) in options {
        command += &format!(" --{name} {}", quote(&value)?);
    }

    // A login shell has `module`. The prologue's output is cut short, and its failure is fatal.
    let (shell, prologue) = match config.submit.prologue.trim() {
        "" => ("/bin/bash", String::new()),
        prologue => (
            "/bin/bash -l",
            format!(
                "{{\n{prologue}\n}} > >(head -c {PROLOGUE_OUTPUT}; cat > /dev/null) 2>&1 ||\n    \
                 {{ status=$?; sleep 1; echo \"the prologue failed with status $status\"; exit 1; }}\n"
            ),
        ),
    };
    // With `exec` the batch system waits for the worker itself, and not for a shell that dies first.
    Ok(format!("#!{shell}\n{prologue}exec {command} --late \"${{SECONDS}}s\"\n"))
}
