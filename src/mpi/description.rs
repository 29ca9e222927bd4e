//! From the command line and a batch script to one description of an MPI job.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use gleaner_workunits::mpi::{Mpi, Part};
use gleaner_workunits::{Name, Size, Span, toml_file};

/// What a job asks for. Each option goes before the script's directive.
#[derive(Debug, clap::Args)]
pub struct Shape {
    /// A #SBATCH or #PBS script
    #[arg(value_name = "SCRIPT")]
    pub script: Option<PathBuf>,
    /// Its arguments
    #[arg(value_name = "ARGUMENTS")]
    arguments: Vec<String>,
    /// How many ranks
    #[arg(short = 'n', long, value_name = "RANKS", required_unless_present = "script")]
    ranks: Option<NonZero<u32>>,
    /// Its time limit, such as 2h or 01:30:00
    #[arg(long, value_name = "T", required_unless_present = "script")]
    time: Option<Span>,
    /// On how many nodes [default: any]
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// Cores for each rank [default: 1]
    #[arg(long, value_name = "N")]
    threads: Option<u32>,
    /// Memory on each node
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Share its nodes with no other job
    #[arg(long)]
    exclusive: bool,
    /// The partition or queue
    #[arg(long, value_name = "P")]
    partition: Option<Name>,
    /// The account to charge
    #[arg(long, value_name = "A")]
    account: Option<Name>,
    /// What starts the ranks: openmpi, mpich, srun, serial, openmp, or one that the cluster names
    #[arg(long, value_name = "NAME", conflicts_with = "script")]
    launcher: Option<Name>,
    /// End it as hung when it has written nothing for this long
    #[arg(long, value_name = "T")]
    pulse: Option<Span>,
}

pub struct Description {
    pub mpi: Mpi,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
}

impl Shape {
    fn gives(&self, part: Part) -> bool {
        match part {
            Part::Ranks => self.ranks.is_some(),
            Part::Time => self.time.is_some(),
            Part::Nodes => self.nodes.is_some(),
            Part::Threads => self.threads.is_some(),
            Part::Memory => self.memory.is_some(),
            Part::Gpus => self.gpus.is_some(),
            Part::Exclusive => self.exclusive,
        }
    }
}

impl Description {
    pub fn read(shape: &Shape, command: Vec<String>, variables: &[String]) -> Result<Self> {
        ensure!(shape.time != Some(Span::ZERO), "--time must be above 0");
        let read = |path: &Path| {
            toml_file::script_of(path)
                .map_err(|error| anyhow!("{error}; a program goes after `--`"))
        };
        let given = Mpi {
            ranks: shape.ranks.map_or(0, NonZero::get),
            time: shape.time.unwrap_or_default(),
            nodes: shape.nodes,
            threads: shape.threads,
            memory: shape.memory,
            gpus: shape.gpus.unwrap_or_default(),
            exclusive: shape.exclusive,
            partition: shape.partition.clone(),
            account: shape.account.clone(),
            launcher: shape.launcher.clone(),
            pulse: shape.pulse,
            script: shape.script.as_deref().map(read).transpose()?,
            arguments: match shape.script {
                Some(_) => [&shape.arguments[..], &command].concat(),
                None => Vec::new(),
            },
            overrides: Some(Part::ALL.iter().copied().filter(|&part| shape.gives(part)).collect()),
            ..Mpi::default()
        };
        let file = shape.script.clone().unwrap_or_default();
        let mpi = given.complete().with_context(|| file.display().to_string())?;
        let command =
            if mpi.script.is_some() { mpi.batch_script()?.interpreter()? } else { command };
        mpi.check_launch(&command.join(" "))?;
        mpi.check_launch(&shell_script_in(&command).unwrap_or_default())?;

        let pair = |variable: &String| {
            let pair = variable.split_once('=').map(|(name, value)| (name.into(), value.into()));
            pair.with_context(|| format!("--env {variable}: write NAME=VALUE"))
        };
        Ok(Self { mpi, command, env: variables.iter().map(pair).collect::<Result<_>>()? })
    }
}

/// The text of one that stands in the program's place, as in `./job.sh` or `bash job.sh`.
fn shell_script_in(command: &[String]) -> Option<String> {
    let is_a_shell = |word: &str| {
        matches!(word.rsplit('/').next(), Some("sh" | "bash" | "zsh" | "csh" | "tcsh"))
    };
    let is_given_to_one = is_a_shell(command.first()?);
    let text = toml_file::text_of(Path::new(command.get(usize::from(is_given_to_one))?)).ok()?;
    let names_one = text.lines().next()?.split_whitespace().any(is_a_shell);
    (is_given_to_one || names_one).then_some(text)
}
