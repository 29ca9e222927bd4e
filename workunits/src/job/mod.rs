//! A job: a command, its files, and a rule that splits it into units.

mod commands;
mod endings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};
use utoipa::ToSchema;

pub use self::commands::Invocation;
pub use self::endings::{DoneWhen, StopWhen};
use crate::digest::Digest;
use crate::files::InnerPath;
use crate::ids::{JobId, Name};
use crate::mpi::Mpi;
use crate::pattern::Pattern;
use crate::platform::Arch;
use crate::quantity::{Size, Span};
use crate::range::Range;
use crate::resources::Resources;
use crate::split::{Grid, Keys, Split};
use crate::{Invalid, invalid, template, toml_file};

/// The exit code that means "saved, run me again".
pub const RUN_AGAIN: i32 = 75;

/// A SAT solver's "satisfiable" and "unsatisfiable". It exits with 0 when it has given up.
const SOLVED: [i32; 2] = [10, 20];
const NEEDS_KEYS: [&str; 5] = ["cores", "memory", "gpus", "expected_time", "time_limit"];
const MAX_EARLIER_JOBS: usize = 1000;

/// A job as its author writes it, with paths for its files.
pub type JobFile = Job<Pattern>;
/// A job as the server keeps it, with bundles for its files.
pub type JobSpec = Job<Digest>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, bound(serialize = "F: Clone + Serialize"))]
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
    pub success: Option<Vec<i32>>,
    pub done_when: Option<DoneWhen>,
    pub stop_when: Option<StopWhen>,
    #[serde(default = "default_retries")]
    pub retries: u32,
    #[serde(default)]
    pub priority: i32,
    #[serde(default)]
    pub after: Vec<JobId>,
    #[serde(default)]
    pub inputs_from: Vec<JobId>,
    #[schema(value_type = Keys<Digest>)]
    pub split: Split<F>,
    #[serde(default)]
    pub needs: Needs,
    pub checkpoint: Option<Checkpointing>,
    /// Called when the job ends.
    pub webhook: Option<String>,
    /// Set only from an [`MpiRequest`](crate::mpi::MpiRequest).
    #[schema(ignore)]
    pub mpi: Option<Mpi>,
}

fn default_retries() -> u32 {
    2
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Needs {
    pub cores: u32,
    pub memory: Option<Size>,
    pub gpus: u32,
    pub expected_time: Option<Span>,
    /// Running time over all attempts, less what interruptions lost.
    pub time_limit: Option<Span>,
    pub arch: Option<Arch>,
    /// Software and data that must be there already.
    pub provides: Vec<Name>,
    /// Empty means any.
    pub clusters: Vec<Name>,
}

impl Default for Needs {
    fn default() -> Self {
        let (memory, expected_time, time_limit, arch, provides, clusters) = Default::default();
        Self { cores: 1, memory, gpus: 0, expected_time, time_limit, arch, provides, clusters }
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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SignalTarget {
    #[default]
    All,
    Main,
}

impl JobFile {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        Self::parse(&toml_file::text_of(path)?)
            .and_then(Self::of_units)
            .map_err(|error| error.within(path.display()))
    }

    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let keys = text.parse::<toml::Table>().unwrap_or_default();
        if let Some(key) = NEEDS_KEYS.iter().find(|&&key| keys.contains_key(key)) {
            return Err(invalid!("the key `{key}` belongs in [needs]"));
        }
        toml_file::parse_with(text, |job| {
            inner(job, "split")
                .and_then(|it| inner(it, "grid"))
                .into_iter()
                .for_each(|grid| Grid::keep_as_typed(grid, text));
        })
    }
}

fn inner<'a, 'b>(table: &'a mut DeTable<'b>, key: &str) -> Option<&'a mut DeTable<'b>> {
    if let DeValue::Table(inner) = table.get_mut(key)?.get_mut() { Some(inner) } else { None }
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
            success: None,
            done_when: None,
            stop_when: None,
            retries: default_retries(),
            priority: 0,
            after: Vec::new(),
            inputs_from: Vec::new(),
            split: Split::Range(range),
            needs: Needs::default(),
            checkpoint: None,
            webhook: None,
            mpi: None,
        }
    }

    pub fn with_files<G>(self, files: Vec<G>, split: Split<G>) -> Job<G> {
        Job {
            name: self.name,
            project: self.project,
            command: self.command,
            files,
            outputs: self.outputs,
            env: self.env,
            success: self.success,
            done_when: self.done_when,
            stop_when: self.stop_when,
            retries: self.retries,
            priority: self.priority,
            after: self.after,
            inputs_from: self.inputs_from,
            split,
            needs: self.needs,
            checkpoint: self.checkpoint,
            webhook: self.webhook,
            mpi: self.mpi,
        }
    }

    pub fn of_units(self) -> Result<Self, Invalid> {
        match self.mpi {
            None => Ok(self),
            Some(_) => Err(invalid!("`mpi` is no key of a job of units; see `gleaner mpi submit`")),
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
        self.mpi.is_none() && template::names(self.program()).next().is_some()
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

    /// The code that stops the job is an answer too.
    pub fn is_success(&self, code: i32) -> bool {
        let usual: &[i32] = if self.split.formula().is_some() { &SOLVED } else { &[0] };
        let stop = self.stop_when.as_ref().and_then(|stop| stop.exit_code);
        self.success.as_deref().unwrap_or(usual).contains(&code)
            || stop.map(i32::from) == Some(code)
    }

    /// The jobs that must be done before this one starts.
    pub fn earlier_jobs(&self) -> BTreeSet<JobId> {
        self.after.iter().chain(&self.inputs_from).copied().collect()
    }

    /// An MPI job's variables are set by a shell, which takes fewer names.
    pub fn check_env(&self) -> Result<(), Invalid> {
        let is_for_a_shell = |name: &str| {
            name.is_ascii() && template::is_word(name) && !name.starts_with(char::is_numeric)
        };
        let is_wrong = |name: &&String| {
            name.is_empty()
                || name.contains(['=', '\0'])
                || (self.mpi.is_some() && !is_for_a_shell(name))
        };
        let wrong = self.env.keys().find(is_wrong);
        wrong.map_or(Ok(()), |name| Err(invalid!("env: {name:?} cannot be the name of a variable")))
    }

    /// Checks what the types cannot.
    pub fn check(&self) -> Result<(), Invalid> {
        if self.program().is_empty() {
            return Err(invalid!(
                "`command` must name a program, as in [\"./model\", \"{{index}}\"]"
            ));
        }
        self.mpi.iter().try_for_each(Mpi::check)?;
        self.own_program()?;
        self.check_templates()?;
        self.check_env()?;
        if self.name.as_ref().is_some_and(|name| name.len() > 200 || name.contains('\0')) {
            return Err(invalid!("`name` may have at most 200 bytes, and no NUL"));
        }
        let are_codes = |codes: &Vec<i32>| codes.iter().all(|code| (0..=255).contains(code));
        if self.success.as_ref().is_some_and(|codes| codes.is_empty() || !are_codes(codes)) {
            return Err(invalid!("`success` must list exit codes from 0 to 255"));
        }
        if self.stop_when == Some(StopWhen::default()) {
            return Err(invalid!("`stop_when` needs `exit_code` or `stdout`"));
        }
        if self.after.len() + self.inputs_from.len() > MAX_EARLIER_JOBS {
            return Err(invalid!("a job may wait for at most {MAX_EARLIER_JOBS} others"));
        }
        if self.needs.time_limit == Some(Span::ZERO) || self.needs.memory == Some(Size(0)) {
            return Err(invalid!("a limit of 0 would fail every unit; leave it out for none"));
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::UnitIndex;
    use crate::params::Params;

    fn job(text: &str) -> Result<JobFile, Invalid> {
        let job = JobFile::parse(&format!("{text}\n[split]\nrange = '1-3'"))?;
        job.check().and_then(|()| job.check_names(&[])).map(|_| job)
    }

    #[test]
    fn a_command_and_a_splitter_are_enough() {
        let parsed = job("command = ['./a']").unwrap();
        assert_eq!(parsed, Job::new(vec!["./a".into()], "1-3".parse().unwrap()));
        assert_eq!(parsed.own_program(), Ok(Some("a".parse().unwrap())));
    }

    #[test]
    fn parameters_reach_arguments_environment_and_paths() {
        let text = "command = ['a', '-s{index}{a b}']\noutputs = ['o{index}']\n\
                    env = { T = '{cores}' }\n[needs]\ncores = 4";
        let params = Params::from([("a b".into(), "{cores}".into())]);
        let invocation = job(text).unwrap().invocation(UnitIndex(2), &params).unwrap();
        assert_eq!(invocation.command, ["a", "-s2{cores}"]);
        assert_eq!(
            invocation.env,
            [("T".into(), "4".into()), ("GLEANER_PARAM_A_B".into(), "{cores}".into())]
        );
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
            ("command = ['a']\nstop_when = {}", "`stop_when` needs"),
            ("command = ['a']\nstop_when.stdout = '('", "line 2: \"(\" is not a regular"),
            ("command = ['a']\n[checkpoint]", "nothing to save"),
            ("command = ['a']\n[checkpoint]\nsignal = 'KILL'", "USR1"),
        ];
        for (text, cause) in cases {
            let error = job(text).unwrap_err().0;
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_name_that_would_reach_no_program_gets_a_warning() {
        let warnings = |command| {
            job(&format!("command = ['a', '{command}']"))
                .unwrap()
                .check_names(&["size".into(), "имя".into()])
                .unwrap()
        };
        assert_eq!(warnings("{size} $GLEANER_PARAM_SIZE {имя} ${other}"), [""; 0]);
        for command in ["{other}", "$GLEANER_PARAM_size", "$GLEANER_PARAM_ИМЯ"] {
            assert_eq!(warnings(command).len(), 1, "{command}");
        }
    }

    #[test]
    fn a_spec_survives_json() {
        let file = job("command = ['a']\n[checkpoint]\nfiles = ['s']\nsignal = 'SIGUSR1'").unwrap();
        let spec: JobSpec = file.with_files(vec![Digest::of("x")], Split::Open);
        let json = serde_json::to_string(&spec).unwrap();
        assert_eq!(serde_json::from_str::<JobSpec>(&json).unwrap(), spec);
    }
}
