//! A job: a command, its files, and a rule that splits it into units.

mod checks;
mod commands;
mod endings;
mod in_place;
mod likeness;
mod names;
#[cfg(test)]
mod tests;
mod tolerance;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};
use utoipa::ToSchema;

pub use self::checks::is_for_a_shell;
pub use self::commands::Invocation;
pub use self::endings::{DoneWhen, StopWhen};
pub use self::in_place::{NOT_FOR_IDLE_NODES, Place};
pub use self::tolerance::Tolerance;
use crate::answer::{SATISFIABLE, UNSATISFIABLE};
use crate::files::InnerPath;
use crate::mpi::{Array, Mpi};
use crate::pattern::Pattern;
use crate::platform::Arch;
use crate::range::Range;
use crate::split::{Grid, Keys, Split};
use crate::{
    Digest, Field, Invalid, JobId, MailAddress, Name, Resources, Size, Span, invalid, is_default,
    template, toml_file,
};

/// The exit code that means "saved, run me again".
pub const RUN_AGAIN: i32 = 75;

const SOLVED: [i32; 2] = [SATISFIABLE, UNSATISFIABLE];
const CUBES_KEYS: [&str; 3] = ["resplit_after", "resplit_depth", "partial"];
/// Gleaner sets these itself.
const INNER_KEYS: [&str; 5] = ["recorded_env", "place", "unit_files", "unit_bundle", "array"];
const NEEDS_KEYS: [&str; 5] = ["cores", "memory", "gpus", "expected_time", "time_limit"];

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
    #[serde(default)]
    pub kind: Kind,
    pub command: Vec<String>,
    #[serde(default = "Vec::new")]
    pub files: Vec<F>,
    /// Read-only, and once on a node.
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    pub shared: Vec<F>,
    /// Those of `files` that hold a parameter, and all that they name in any unit.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub unit_files: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub unit_bundle: Option<Digest>,
    #[serde(default)]
    pub outputs: Vec<Pattern>,
    /// Units run in the job's own folder. `files` then only record which program that had.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub in_place: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub place: Option<Place>,
    /// A unit in place may be stopped, and started again from the top.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub requeue: bool,
    /// The most units that run at one time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_running: Option<u32>,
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
    /// How many volunteers' results must agree.
    #[serde(default = "default_quorum")]
    pub quorum: u32,
    /// Without it, they must be the same byte for byte.
    pub tolerance: Option<Tolerance>,
    /// If not, a volunteer's standard output stays out of the results.
    #[serde(default = "yes")]
    pub compare_stdout: bool,
    #[schema(value_type = Keys<Digest>)]
    pub split: Split<F>,
    #[serde(default)]
    pub needs: Needs,
    pub checkpoint: Option<Checkpointing>,
    /// Called when the job ends.
    pub webhook: Option<String>,
    /// Gets a mail when the job ends, stalls or pauses itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notify: Option<MailAddress>,
    /// The variables of the shell that put it into the account's own queue.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub recorded_env: BTreeMap<String, String>,
    /// Set only from an [`MpiRequest`](crate::mpi::MpiRequest).
    #[schema(ignore)]
    pub mpi: Option<Mpi>,
    /// Set only from an array script.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub array: Option<Array>,
}

fn default_retries() -> u32 {
    2
}

fn default_quorum() -> u32 {
    2
}

fn yes() -> bool {
    true
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[schema(as = JobKind)]
pub enum Kind {
    #[default]
    Program,
    /// A program that is built on BOINC's API.
    BoincApp,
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
        if let Some(key) = INNER_KEYS.iter().find(|&&key| keys.contains_key(key)) {
            return Err(invalid!("`{key}` is no key of a job file"));
        }
        let split = keys.get("split").and_then(toml::Value::as_table);
        let is_astray =
            |key: &&str| keys.contains_key(*key) || split.is_some_and(|it| it.contains_key(*key));
        if let Some(key) = CUBES_KEYS.into_iter().find(is_astray) {
            return Err(invalid!("the key `{key}` belongs inside `split.cubes`, beside `cnf`"));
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
            kind: Kind::default(),
            command,
            files: Vec::new(),
            shared: Vec::new(),
            unit_files: Vec::new(),
            unit_bundle: None,
            outputs: Vec::new(),
            in_place: false,
            place: None,
            requeue: false,
            max_running: None,
            env: BTreeMap::new(),
            success: None,
            done_when: None,
            stop_when: None,
            retries: default_retries(),
            priority: 0,
            after: Vec::new(),
            inputs_from: Vec::new(),
            quorum: default_quorum(),
            tolerance: None,
            compare_stdout: true,
            split: Split::Range(range),
            needs: Needs::default(),
            checkpoint: None,
            webhook: None,
            notify: None,
            recorded_env: BTreeMap::new(),
            mpi: None,
            array: None,
        }
    }

    pub fn with_files<G>(self, files: Vec<G>, shared: Vec<G>, split: Split<G>) -> Job<G> {
        Job {
            name: self.name,
            project: self.project,
            kind: self.kind,
            command: self.command,
            files,
            shared,
            unit_files: self.unit_files,
            unit_bundle: self.unit_bundle,
            outputs: self.outputs,
            in_place: self.in_place,
            place: self.place,
            requeue: self.requeue,
            max_running: self.max_running,
            env: self.env,
            success: self.success,
            done_when: self.done_when,
            stop_when: self.stop_when,
            retries: self.retries,
            priority: self.priority,
            after: self.after,
            inputs_from: self.inputs_from,
            quorum: self.quorum,
            tolerance: self.tolerance,
            compare_stdout: self.compare_stdout,
            split,
            needs: self.needs,
            checkpoint: self.checkpoint,
            webhook: self.webhook,
            notify: self.notify,
            recorded_env: self.recorded_env,
            mpi: self.mpi,
            array: self.array,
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
        self.has_parameters() && template::names(self.program()).next().is_some()
    }

    /// The command and `env` of an MPI job or an array script stay exactly as they are.
    fn has_parameters(&self) -> bool {
        self.mpi.is_none() && self.array.is_none()
    }

    /// The bundles and the formula that every unit gets.
    pub fn common_files(&self) -> impl Iterator<Item = &F> {
        self.files.iter().chain(&self.shared).chain(self.split.formula())
    }

    /// The program's path, if it is one of the job's own files.
    pub fn own_program(&self) -> Result<Option<InnerPath>, Invalid> {
        let program = self.program();
        let relative = program.contains('/') && !program.starts_with('/');
        let own = (relative && !self.program_varies()).then(|| program.parse::<InnerPath>());
        own.transpose().map_err(|error| error.within("command").about(Field::Command))
    }

    /// Whether it relies on an installed program that this machine lacks.
    pub fn program_is_absent(&self) -> bool {
        let path = std::env::var("PATH").ok();
        let installed = !self.program_varies() && matches!(self.own_program(), Ok(None));
        // Every worker has an `srun` of its own for units.
        installed
            && self.program() != "srun"
            && self.needs.provides.is_empty()
            && which::which_in(self.program(), self.env.get("PATH").or(path.as_ref()), "/").is_err()
    }

    /// A BOINC application saves its state without being told to.
    pub fn checkpointing(&self) -> Option<Checkpointing> {
        self.checkpoint.clone().or((self.kind == Kind::BoincApp).then(Checkpointing::default))
    }

    /// Whether a `TERM` to all of a unit's processes, as Slurm sends it, would spoil its save.
    /// With any other `signal`, the program starts with `TERM` ignored.
    pub fn needs_its_helpers_spared(&self) -> bool {
        let how = self.checkpoint.as_ref().map(|it| (it.signal, it.signal_to));
        how == Some((StopSignal::Term, SignalTarget::Main))
    }

    /// The time that a unit must have in one piece. Units that checkpoint can use any.
    pub fn unbroken_time(&self) -> Span {
        self.needs.expected_time.filter(|_| self.checkpointing().is_none()).unwrap_or_default()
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
}

impl JobSpec {
    /// The bundles whose files the server stores one by one.
    pub fn bundles_for_single_units(&self) -> impl Iterator<Item = &Digest> {
        self.split.each_file().into_iter().chain(&self.unit_bundle)
    }

    /// All that its author must have uploaded.
    pub fn blobs(&self) -> impl Iterator<Item = &Digest> {
        self.files.iter().chain(&self.shared).chain(&self.unit_bundle).chain(self.split.files())
    }
}
