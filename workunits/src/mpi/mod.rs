//! An ordinary parallel job, in one description for every batch system.

mod array;
mod asked;
mod body;
mod directive;
mod pbs;
mod request;
mod script;
mod slurm;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::array::{Array, ArrayScript, Task, TaskLaunch, Tasks};
pub use self::pbs::job_name;
pub use self::request::{Follower, Request, Terms};
pub use self::script::BatchScript;
use crate::job::{Job, Needs};
use crate::pattern::Pattern;
use crate::platform::Arch;
use crate::range::Range;
use crate::{Digest, Invalid, JobId, Name, Resources, Size, Span, counted, invalid, is_default};

const MAX_CORES: u64 = 10_000_000;
const MAX_SCRIPT: Size = Size::mebibytes(1);
/// The launchers that start one process, which every cluster has.
pub const PLAIN_LAUNCHERS: [&str; 2] = ["serial", "openmp"];
const USUAL_LAUNCHERS: [&str; 3] = ["openmpi", "mpich", "srun"];

/// What a job asks of a batch system.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mpi {
    pub ranks: u32,
    pub time: Span,
    /// Absent if the ranks may lie anywhere.
    pub nodes: Option<u32>,
    /// Cores for each rank.
    pub threads: Option<u32>,
    /// On each node.
    pub memory: Option<Size>,
    pub rank_memory: Option<Size>,
    /// On each node.
    #[serde(default)]
    pub gpus: u32,
    #[serde(default)]
    pub exclusive: bool,
    pub partition: Option<Name>,
    pub account: Option<Name>,
    pub launcher: Option<Name>,
    /// It is ended as hung when it has written nothing for this long.
    pub pulse: Option<Span>,
    /// It may go elsewhere although a silent cluster may have queued it.
    #[serde(default)]
    pub may_move: bool,
    /// A batch script, which launches its own ranks. The job's command is its interpreter.
    pub script: Option<String>,
    /// The script's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub arguments: Vec<String>,
    /// The parts that go before the script's directives; the others only describe it. By default, all
    /// that are given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrides: Option<BTreeSet<Part>>,
}

crate::states! {
    #[derive(PartialOrd, Ord)]
    Part {
        #[default]
        Ranks = "ranks",
        Time = "time",
        Nodes = "nodes",
        Threads = "threads",
        Memory = "memory",
        Gpus = "gpus",
        Exclusive = "exclusive",
    }
}

/// How a kind of batch system starts a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Family)]
pub enum SchedulerFamily {
    Slurm,
    Pbs,
    Torque,
    /// These two run their own MPI launcher, and so a job's script once for each rank.
    Cleo,
    Suppz,
}

impl SchedulerFamily {
    pub fn runs_once(self) -> bool {
        matches!(self, Self::Slurm | Self::Pbs | Self::Torque)
    }

    /// The one whose directives, commands and variables it shares.
    fn kin(self) -> Self {
        if self == Self::Torque { Self::Pbs } else { self }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Slurm => "Slurm",
            Self::Pbs => "PBS",
            Self::Torque => "Torque",
            Self::Cleo => "Cleo",
            Self::Suppz => "SUPPZ",
        }
    }
}

/// The body of `POST /mpi/jobs`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MpiRequest<F = Digest> {
    pub mpi: Mpi,
    #[serde(default)]
    pub command: Vec<String>,
    pub name: Option<String>,
    #[serde(default = "Name::default_project")]
    pub project: Name,
    #[serde(default = "Vec::new")]
    pub files: Vec<F>,
    #[serde(default)]
    pub outputs: Vec<Pattern>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub restarts: u32,
    #[serde(default)]
    pub after: Vec<JobId>,
    #[serde(default)]
    pub inputs_from: Vec<JobId>,
    pub cluster: Option<Name>,
    pub arch: Option<Arch>,
    pub webhook: Option<String>,
}

/// To the rest of Gleaner it is a job of one unit, with an attempt for each start.
impl<F> From<MpiRequest<F>> for Job<F> {
    fn from(request: MpiRequest<F>) -> Self {
        let MpiRequest { name, files, outputs, env, after, inputs_from, arch, webhook, .. } =
            request;
        Self {
            name,
            project: request.project,
            files,
            outputs,
            env,
            retries: request.restarts,
            after,
            inputs_from,
            needs: Needs { arch, clusters: Vec::from_iter(request.cluster), ..Needs::default() },
            webhook,
            mpi: Some(request.mpi),
            ..Self::new(request.command, Range::single())
        }
    }
}

impl<F: Clone> Job<F> {
    /// The request that this job came from, if it is an MPI job.
    pub fn mpi_request(&self) -> Option<MpiRequest<F>> {
        let Self { command, name, files, outputs, env, after, inputs_from, webhook, needs, .. } =
            self.clone();
        let (mpi, restarts, cluster, arch) =
            (self.mpi.clone()?, self.retries, needs.clusters.first().cloned(), needs.arch);
        Some(MpiRequest {
            mpi,
            command,
            name,
            project: self.project.clone(),
            files,
            outputs,
            env,
            restarts,
            after,
            inputs_from,
            cluster,
            arch,
            webhook,
        })
    }
}

impl Mpi {
    pub fn overrides(&self, part: Part) -> bool {
        let is_given = match part {
            Part::Ranks | Part::Time => true,
            Part::Nodes => self.nodes.is_some(),
            Part::Threads => self.threads.is_some(),
            Part::Memory => self.memory.or(self.rank_memory).is_some(),
            Part::Gpus => self.gpus > 0,
            Part::Exclusive => self.exclusive,
        };
        self.overrides.as_ref().map_or(is_given, |parts| parts.contains(&part))
    }

    /// Empty for a job with none.
    pub fn batch_script(&self) -> Result<BatchScript<'_>, Invalid> {
        BatchScript::read(self.script.as_deref().unwrap_or_default())
    }

    /// Its script as a shell line that names, from its folder, each file that it may read.
    pub(crate) fn reading(&self) -> Option<String> {
        let script = self.batch_script().ok().filter(|_| self.script.is_some())?;
        let words = script.input_files().chain(self.arguments.iter().map(String::as_str));
        Some(body::reading(script.text) + &String::from_iter(words.map(|it| format!("\n'{it}'"))))
    }

    /// Fills in what its script asks for.
    pub fn complete(self) -> Result<Self, Invalid> {
        if self.script.is_none() {
            return Ok(Self { overrides: None, ..self });
        }
        let asked = self.batch_script()?.headers.into_iter().next().map(|header| header.asked);
        Ok(asked.unwrap_or_default().describe(&self))
    }

    /// The least that it needs of this kind of system.
    pub fn least_on(&self, family: SchedulerFamily) -> Self {
        let script = self.batch_script().unwrap_or_default();
        let Some(own) = script.header_for(family) else { return self.clone() };
        let least = Self { time: self.time, ..own.asked.describe(self) };
        match own.asked.may_be_packed && !self.overrides(Part::Nodes) {
            true => Self { nodes: None, ..least },
            false => least,
        }
    }

    pub fn threads(&self) -> u32 {
        self.threads.unwrap_or(1)
    }

    pub fn cores(&self) -> u64 {
        u64::from(self.ranks) * u64::from(self.threads())
    }

    /// Batch systems count in whole minutes.
    pub fn minutes(&self) -> u64 {
        self.time.millis().div_ceil(60_000)
    }

    /// One rank can only be on one node.
    pub fn node_count(&self) -> Option<u32> {
        self.nodes.or((self.ranks == 1).then_some(1))
    }

    /// On the fullest node; 1 if the ranks may lie anywhere.
    pub fn ranks_per_node(&self) -> u32 {
        self.nodes.map_or(1, |nodes| self.ranks.div_ceil(nodes.max(1)))
    }

    /// Whether it can be placed on so many nodes of these sizes. A memory of 0 is unknown.
    pub fn fits(&self, nodes: impl IntoIterator<Item = (Resources, u32)>) -> bool {
        self.fits_on_at_most(u32::MAX, nodes)
    }

    pub fn fits_on_at_most(
        &self,
        most: u32,
        nodes: impl IntoIterator<Item = (Resources, u32)>,
    ) -> bool {
        let mut kinds = Vec::new();
        for (node, count) in nodes {
            let memory = if node.memory.0 == 0 { Size(u64::MAX) } else { node.memory };
            let rank = Resources {
                cores: self.threads(),
                memory: self.rank_memory.unwrap_or_default(),
                gpus: 0,
            };
            let room = Resources { memory, ..node }.fits(rank);
            if room >= self.ranks_per_node()
                && node.gpus >= self.gpus
                && Some(memory) >= self.memory
            {
                kinds.push((room, count));
            }
        }
        kinds.sort_unstable();
        let (mut usable, mut ranks) = (0, 0u64);
        for (room, count) in kinds.into_iter().rev() {
            let count = count.min(most - usable);
            (usable, ranks) = (usable + count, ranks + u64::from(count) * u64::from(room));
        }
        usable >= self.nodes.unwrap_or(1) && ranks >= self.ranks.into()
    }

    /// Such as `8 cores on 2 nodes, with 1 GPU each`.
    pub fn size(&self) -> String {
        let mut text = counted(self.cores(), "core");
        text.extend(self.node_count().map(|nodes| format!(" on {}", counted(nodes, "node"))));
        text.extend(self.memory.map(|memory| format!(", {memory} a node")));
        text.extend(self.rank_memory.map(|memory| format!(", {memory} a rank")));
        text.extend((self.gpus > 0).then(|| format!(", {} a node", counted(self.gpus, "GPU"))));
        text
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let is_plain =
            self.launcher.as_ref().is_some_and(|it| PLAIN_LAUNCHERS.contains(&it.as_str()));
        let fault = if self.script.is_some() && self.cores() == 0 {
            invalid!(Ranks: "it asks for no ranks or no cores")
        } else if self.script.is_some() && self.time == Span::ZERO {
            invalid!(Time: "time: the script gives no time limit; give one, as with --time")
        } else if !(1..=MAX_CORES).contains(&self.cores()) {
            invalid!(Ranks: "ranks times threads must be from 1 to {MAX_CORES}")
        } else if self.nodes.is_some_and(|nodes| !(1..=self.ranks).contains(&nodes)) {
            invalid!(Nodes: "the nodes must be from 1 to the number of ranks, {}", self.ranks)
        } else if self.time == Span::ZERO || self.pulse.is_some_and(|it| it < Span::from_secs(1)) {
            invalid!("its time must be above 0, and its pulse at least 1s")
        } else if self.memory.is_some() && self.rank_memory.is_some() {
            invalid!("give memory for each node or for each rank, not both")
        } else if is_plain && self.ranks > 1 {
            invalid!("that launcher starts one process; ask for 1 rank with several threads")
        } else if let Some(size) = self.script.as_ref().map(|it| Size(it.len() as u64))
            && size > MAX_SCRIPT
        {
            invalid!(
                "the script has {}, and may have {MAX_SCRIPT}; move its data to a file",
                size.roughly()
            )
        } else if self.script.as_ref().is_some_and(|it| it.contains('\0')) {
            invalid!("the script is not text")
        } else if self.script.is_some() && self.launcher.is_some() {
            invalid!("a script launches its own ranks, so it takes no launcher")
        } else if self.script.is_none() && !self.arguments.is_empty() {
            invalid!("`arguments` are a script's; a program's go into its command")
        } else {
            return Ok(());
        };
        Err(fault)
    }

    /// Refuses a program, given as its `lines`, that starts ranks itself: each rank would start them all.
    pub fn check_launch(&self, lines: &str) -> Result<(), Invalid> {
        let is_launched = match &self.launcher {
            Some(name) => USUAL_LAUNCHERS.contains(&name.as_str()),
            None => self.ranks > 1 && self.script.is_none(),
        };
        body::launcher_in(lines).filter(|_| is_launched).map_or(Ok(()), |inner| {
            Err(invalid!(Command:
                "each rank would run `{inner}`, since Gleaner starts the ranks; give the program \
                 alone, or a batch script with no `--` before it"
            ))
        })
    }

    /// Refuses what no cluster could be sent through a server.
    pub fn check_for_a_server(&self, command: &[String]) -> Result<(), Invalid> {
        self.check()?;
        self.check_launch(&command.join(" "))?;
        self.batch_script()?.check_for_a_server()
    }
}
