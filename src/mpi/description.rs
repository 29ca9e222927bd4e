//! From the command line and a batch script to one description of an MPI job.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gleaner_workunits::mpi::{Mpi, Part};
use gleaner_workunits::{Name, Size, Span, toml_file};

/// What a job asks for. Each option goes before the script's directive.
#[derive(Debug, clap::Args)]
pub struct Shape {
    /// A #SBATCH or #PBS script
    #[arg(value_name = "SCRIPT")]
    pub script: Option<PathBuf>,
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
            toml_file::text_of(path).with_context(|| {
                format!(
                    "cannot read {} as a batch script; a program goes after `--`",
                    path.display()
                )
            })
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
            overrides: Some(Part::ALL.into_iter().filter(|&part| shape.gives(part)).collect()),
            ..Mpi::default()
        };
        let file = shape.script.clone().unwrap_or_default();
        let mpi = given.complete().with_context(|| file.display().to_string())?;
        let command =
            if mpi.script.is_some() { mpi.batch_script()?.interpreter()? } else { command };
        mpi.check_launch(&command.join(" "))?;
        // A script in the program's place, as in `./job.sh` or `bash job.sh`.
        let is_a_shell = command
            .first()
            .is_some_and(|program| ["sh", "bash"].contains(&program.trim_start_matches("/bin/")));
        let text = command
            .get(usize::from(is_a_shell))
            .and_then(|it| toml_file::text_of(Path::new(it)).ok());
        mpi.check_launch(&text.unwrap_or_default())?;

        let pair = |variable: &String| {
            let pair = variable.split_once('=').map(|(name, value)| (name.into(), value.into()));
            pair.with_context(|| format!("--env {variable}: write NAME=VALUE"))
        };
        Ok(Self { mpi, command, env: variables.iter().map(pair).collect::<Result<_>>()? })
    }
}
