//! From the command line and a batch script to one description of an MPI job.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gleaner_workunits::mpi::{Directives, Mpi, SchedulerFamily};
use gleaner_workunits::{Name, Size, Span, toml_file};

use crate::terminal;

/// What a job asks for. Each option goes before the script's directive.
#[derive(Debug, clap::Args)]
pub struct Shape {
    /// A #SBATCH or #PBS script
    #[arg(value_name = "SCRIPT")]
    script: Option<PathBuf>,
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
    pub gpus: Option<u32>,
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
    pub script: Directives,
}

impl Description {
    pub fn read(shape: &Shape, command: Vec<String>, variables: &[String]) -> Result<Self> {
        ensure!(shape.time != Some(Span::ZERO), "--time must be above 0");
        let mut script = Directives::default();
        if let Some(path) = &shape.script {
            let text = toml_file::text_of(path).with_context(|| {
                format!(
                    "cannot read {} as a batch script; a program goes after `--`",
                    path.display()
                )
            })?;
            script = Directives::read(&text).with_context(|| path.display().to_string())?;
            script.name =
                script.name.or(path.file_name().map(|name| name.to_string_lossy().into()));
        }
        let mut mpi = script.complete(Mpi {
            ranks: shape.ranks.map_or(0, NonZero::get),
            time: shape.time.unwrap_or_default(),
            nodes: shape.nodes,
            threads: shape.threads,
            memory: shape.memory,
            exclusive: shape.exclusive,
            partition: shape.partition.clone(),
            account: shape.account.clone(),
            launcher: shape.launcher.clone(),
            pulse: shape.pulse,
            ..Mpi::default()
        })?;
        mpi.gpus = shape.gpus.unwrap_or(mpi.gpus);
        let mut env = script.env.clone();
        for variable in variables {
            let (name, value) = variable
                .split_once('=')
                .with_context(|| format!("--env {variable}: write NAME=VALUE"))?;
            env.insert(name.to_owned(), value.to_owned());
        }
        let command = if shape.script.is_some() { script.interpreter.clone() } else { command };
        Ok(Self { mpi, command, env, script })
    }

    /// Gives the directives that only the script's own system understands, if that is the `target`.
    /// Otherwise it names each in an error or a warning.
    pub fn carry_over_to(&mut self, target: Option<SchedulerFamily>) -> Result<String> {
        let Directives { family, leftovers, warnings, .. } = &self.script;
        terminal::warn(warnings);
        if target.is_some() && target == *family {
            return Ok(leftovers.iter().map(|it| format!("{}\n", it.text)).collect());
        }
        self.script.inherit(&mut self.env, |name| std::env::var(name).ok())?;
        terminal::warn(&self.script.losses()?);
        ensure!(!self.command.is_empty(), "the script's #! line names no interpreter");
        Ok(String::new())
    }
}
