//! A job: a command, its files, and a rule that splits it into units.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::files::InnerPath;
use crate::ids::{Name, UnitIndex};
use crate::pattern::Pattern;
use crate::platform::Arch;
use crate::quantity::{Size, Span};
use crate::range::Range;
use crate::resources::Resources;
use crate::{Invalid, invalid, template};

/// The exit code that means "saved, run me again".
pub const RUN_AGAIN: i32 = 75;

const PARAMETERS: [&str; 3] = ["index", "cores", "gpus"];

/// A job as its author writes it, with paths for its files.
pub type JobFile = Job<Pattern>;
/// A job as the server keeps it, with bundles for its files.
pub type JobSpec = Job<Digest>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job<F> {
    pub name: Option<String>,
    #[serde(default = "Name::default_project")]
    pub project: Name,
    pub command: Vec<String>,
    #[serde(default = "Vec::new")]
    pub files: Vec<F>,
    #[serde(default)]
    pub outputs: Vec<Pattern>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default = "default_success")]
    pub success: Vec<i32>,
    #[serde(default = "default_retries")]
    pub retries: u32,
    #[serde(default)]
    pub priority: i32,
    pub split: Split,
    #[serde(default)]
    pub needs: Needs,
    pub checkpoint: Option<Checkpointing>,
}

fn default_success() -> Vec<i32> {
    vec![0]
}

fn default_retries() -> u32 {
    2
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Split {
    pub range: Range,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Needs {
    pub cores: u32,
    pub memory: Option<Size>,
    pub gpus: u32,
    pub expected_time: Option<Span>,
    pub arch: Option<Arch>,
    /// Software and data that must be there already.
    pub provides: Vec<Name>,
    /// Empty means any.
    pub clusters: Vec<Name>,
}

impl Default for Needs {
    fn default() -> Self {
        let (memory, expected_time, arch, provides, clusters) = Default::default();
        Self { cores: 1, memory, gpus: 0, expected_time, arch, provides, clusters }
    }
}

impl Needs {
    pub fn resources(&self) -> Resources {
        Resources { cores: self.cores, memory: self.memory.unwrap_or_default(), gpus: self.gpus }
    }

    pub fn allows(&self, cluster: &Name) -> bool {
        self.clusters.is_empty() || self.clusters.contains(cluster)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpointing {
    pub files: Vec<Pattern>,
    pub copy_every: Span,
    pub signal: StopSignal,
    pub signal_to: SignalTarget,
}

impl Default for Checkpointing {
    fn default() -> Self {
        Self {
            files: Vec::new(),
            copy_every: Span::from_secs(300),
            signal: StopSignal::default(),
            signal_to: SignalTarget::default(),
        }
    }
}

/// The signals that a program can catch in order to save.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum StopSignal {
    #[default]
    #[serde(alias = "SIGTERM")]
    Term,
    #[serde(alias = "SIGINT")]
    Int,
    #[serde(alias = "SIGHUP")]
    Hup,
    #[serde(alias = "SIGQUIT")]
    Quit,
    #[serde(alias = "SIGUSR1")]
    Usr1,
    #[serde(alias = "SIGUSR2")]
    Usr2,
    #[serde(alias = "SIGXCPU")]
    Xcpu,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SignalTarget {
    #[default]
    All,
    Main,
}

/// What one unit runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invocation {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub outputs: Vec<Pattern>,
    pub checkpoint_files: Vec<Pattern>,
}

impl<F> Job<F> {
    /// A job with every default.
    pub fn new(command: Vec<String>, range: Range) -> Self {
        Self {
            name: None,
            project: Name::default_project(),
            command,
            files: Vec::new(),
            outputs: Vec::new(),
            env: BTreeMap::new(),
            success: default_success(),
            retries: default_retries(),
            priority: 0,
            split: Split { range },
            needs: Needs::default(),
            checkpoint: None,
        }
    }

    pub fn with_files<G>(self, files: Vec<G>) -> Job<G> {
        Job {
            name: self.name,
            project: self.project,
            command: self.command,
            files,
            outputs: self.outputs,
            env: self.env,
            success: self.success,
            retries: self.retries,
            priority: self.priority,
            split: self.split,
            needs: self.needs,
            checkpoint: self.checkpoint,
        }
    }

    pub fn program(&self) -> &str {
        self.command.first().map_or("", String::as_str)
    }

    /// The job's name, or else its program's.
    pub fn title(&self) -> &str {
        let program = || self.program().rsplit('/').next().unwrap_or_default();
        self.name.as_deref().unwrap_or_else(program)
    }

    /// Whether units run different programs, so that one that is missing says nothing of the node.
    pub fn program_varies(&self) -> bool {
        self.program().contains("{index}")
    }

    /// The program's path, if it is one of the job's own files.
    pub fn own_program(&self) -> Result<Option<InnerPath>, Invalid> {
        let program = self.program();
        let relative = program.contains('/') && !program.starts_with('/');
        let own = (relative && !self.program_varies()).then(|| program.parse::<InnerPath>());
        own.transpose().map_err(|error| error.within("command"))
    }

    /// The time that a unit must have in one piece. Units that checkpoint can use any.
    pub fn unbroken_time(&self) -> Span {
        self.needs.expected_time.filter(|_| self.checkpoint.is_none()).unwrap_or_default()
    }

    fn checkpoint_files(&self) -> &[Pattern] {
        self.checkpoint.as_ref().map_or(&[], |checkpoint| &checkpoint.files)
    }

    pub fn invocation(&self, index: UnitIndex) -> Result<Invocation, Invalid> {
        let values = [index.to_string(), self.needs.cores.to_string(), self.needs.gpus.to_string()];
        let values: Vec<_> = PARAMETERS.into_iter().zip(values).collect();
        let fill = |text: &str| template::fill(text, &values);
        let patterns = |patterns: &[Pattern]| -> Result<Vec<Pattern>, Invalid> {
            patterns.iter().map(|pattern| fill(pattern.as_str()).parse()).collect()
        };
        Ok(Invocation {
            command: self.command.iter().map(|argument| fill(argument)).collect(),
            env: self.env.iter().map(|(name, value)| (name.clone(), fill(value))).collect(),
            outputs: patterns(&self.outputs)?,
            checkpoint_files: patterns(self.checkpoint_files())?,
        })
    }

    /// Checks what the types cannot.
    pub fn check(&self) -> Result<(), Invalid> {
        if self.program().is_empty() {
            return Err(invalid!(
                "`command` must name a program, as in [\"./model\", \"{{index}}\"]"
            ));
        }
        self.own_program()?;
        self.check_texts()?;
        if let Some(name) =
            self.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0']))
        {
            return Err(invalid!("env: {name:?} cannot be the name of a variable"));
        }
        if self.name.as_ref().is_some_and(|name| name.len() > 200 || name.contains('\0')) {
            return Err(invalid!("`name` may have at most 200 bytes, and no NUL"));
        }
        if self.success.is_empty() || self.success.iter().any(|code| !(0..=255).contains(code)) {
            return Err(invalid!("`success` must list exit codes from 0 to 255"));
        }
        if self.retries > 1000 {
            return Err(invalid!("`retries` may be at most 1000"));
        }
        if self.needs.cores == 0 {
            return Err(invalid!("`needs.cores` must be at least 1"));
        }
        match &self.checkpoint {
            Some(checkpoint) if checkpoint.files.is_empty() && self.outputs.is_empty() => {
                Err(invalid!("[checkpoint] has nothing to save: list its `files`"))
            }
            Some(checkpoint) if checkpoint.copy_every < Span::from_millis(100) => {
                Err(invalid!("`checkpoint.copy_every` must be at least 100ms"))
            }
            _ => Ok(()),
        }
    }

    fn check_texts(&self) -> Result<(), Invalid> {
        let texts = (self.command.iter().map(|text| ("command", text.as_str())))
            .chain(self.env.values().map(|text| ("env", text.as_str())))
            .chain(self.outputs.iter().map(|path| ("outputs", path.as_str())))
            .chain(self.checkpoint_files().iter().map(|path| ("checkpoint.files", path.as_str())));
        for (key, text) in texts {
            if text.contains('\0') {
                return Err(invalid!("{key}: {text:?} holds a NUL, which no program can be given"));
            }
            template::check(text, &PARAMETERS).map_err(|error| error.within(key))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::toml_file;

    fn job(text: &str) -> Result<JobFile, Invalid> {
        let job: JobFile = toml_file::parse(&format!("{text}\n[split]\nrange = '1-3'"))?;
        job.check().map(|()| job)
    }

    #[test]
    fn a_command_and_a_splitter_are_enough() {
        let parsed = job("command = ['./a']").unwrap();
        assert_eq!(parsed, Job::new(vec!["./a".into()], "1-3".parse().unwrap()));
        assert_eq!(parsed.own_program(), Ok(Some("a".parse().unwrap())));
    }

    #[test]
    fn parameters_reach_arguments_environment_and_paths() {
        let text = "command = ['a', '-s{index}']\noutputs = ['o{index}']\n\
                    env = { T = '{cores}' }\n[needs]\ncores = 4";
        let invocation = job(text).unwrap().invocation(UnitIndex(2)).unwrap();
        assert_eq!(invocation.command, ["a", "-s2"]);
        assert_eq!(invocation.env, [("T".into(), "4".into())]);
        assert_eq!(invocation.outputs[0].as_str(), "o2");
    }

    #[test]
    fn mistakes_name_their_key() {
        let cases = [
            ("command = []", "`command`"),
            ("command = ['../a']", "command: the path"),
            ("command = ['a', '{idex}']", "command: {idex}"),
            ("command = ['a']\noutputs = ['../x']", "line 2"),
            ("command = ['a']\n[needs]\ncores = 0", "needs.cores"),
            ("command = ['a']\n[needs]\ncore = 2", "`cores`"),
            ("command = ['a']\n[checkpoint]", "nothing to save"),
            ("command = ['a']\n[checkpoint]\nsignal = 'KILL'", "USR1"),
        ];
        for (text, cause) in cases {
            let error = job(text).unwrap_err().0;
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_spec_survives_json() {
        let file = job("command = ['a']\n[checkpoint]\nfiles = ['s']\nsignal = 'SIGUSR1'").unwrap();
        let spec: JobSpec = file.with_files(vec![Digest::of("x")]);
        let json = serde_json::to_string(&spec).unwrap();
        assert_eq!(serde_json::from_str::<JobSpec>(&json).unwrap(), spec);
    }
}
