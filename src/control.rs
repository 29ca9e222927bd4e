//! Commands that change a job: `pause`, `resume`, `cancel`, `close`, `retry`, `rerun` and `delete`.

use anyhow::Result;
use gleaner_protocol::jobs::{Action, UnitsToCancel, UnitsToRetry};
use gleaner_workunits::{JobId, UnitIndex, random_hex};
use serde_json::json;

use crate::target::Target;
use crate::terminal::Printer;
use crate::{Outcome, progress, submit};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Start no more of a job's units; those that checkpoint save and stop, and the others finish
    Pause { job: Target },
    /// Go on with a job that is paused, has run its sample, or was ended by `stop_when`
    Resume {
        job: Target,
        /// Go on only with its sample, until that has N units
        #[arg(long, value_name = "N", value_parser = submit::sample_size())]
        sample: Option<u32>,
    },
    /// End a job, and keep the results so far
    Cancel {
        job: Target,
        /// Drop only this unit, and let the job go on; may be repeated
        #[arg(long = "unit", value_name = "INDEX", value_delimiter = ',')]
        units: Vec<UnitIndex>,
    },
    /// Say that an open job gets no more units
    Close { job: JobId },
    /// Run a job's failed units again, or else those that are named
    Retry {
        job: Target,
        /// This unit, even if it is done; may be repeated
        #[arg(long = "unit", value_name = "INDEX", value_delimiter = ',')]
        units: Vec<UnitIndex>,
        /// Every unit with any of this node's work in it, from its beginning
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
        /// Say that nothing runs on this silent node any more, so that its units in place can start again
        #[arg(long, value_name = "NODE", conflicts_with_all = ["units", "node"])]
        stopped: Option<String>,
    },
    /// Run all of a job's units again, as a new job
    Rerun {
        job: JobId,
        /// Wait for the new job to end; exits 0 only if it is done
        #[arg(long)]
        wait: bool,
    },
    /// Remove a job, with its results and files, for good
    Delete { job: JobId },
}

pub async fn run(command: Command, printer: Printer) -> Result<Outcome> {
    let target = match &command {
        Command::Pause { job } | Command::Resume { job, .. } => job.clone(),
        Command::Cancel { job, .. } | Command::Retry { job, .. } => job.clone(),
        Command::Close { job } | Command::Rerun { job, .. } | Command::Delete { job } => {
            Target::Job(*job)
        }
    };
    let (client, job) = target.open().await?;
    let status = match command {
        Command::Pause { .. } => client.act(job, Action::Pause).await?,
        Command::Resume { sample: None, .. } => client.act(job, Action::Resume).await?,
        Command::Resume { sample: Some(size), .. } => client.enlarge_sample(job, size).await?,
        Command::Cancel { units, .. } if units.is_empty() => {
            client.act(job, Action::Cancel).await?
        }
        Command::Cancel { units, .. } => client.cancel_units(job, &UnitsToCancel { units }).await?,
        Command::Close { .. } => client.act(job, Action::Close).await?,
        Command::Retry { units, node: None, stopped: None, .. } if units.is_empty() => {
            client.act(job, Action::Retry).await?
        }
        Command::Retry { units, node, stopped, .. } => {
            client.retry_units(job, &UnitsToRetry { units, node, stopped }).await?
        }
        Command::Rerun { wait, .. } => {
            let new = client.rerun(job, &random_hex(16)).await?;
            return submit::announce(&client, new, wait, printer).await;
        }
        Command::Delete { .. } => {
            client.delete(job).await?;
            printer.result(&json!({ "id": job }), format!("deleted job {job}"))?;
            return Ok(Outcome::Success);
        }
    };
    progress::print(status, &target, printer)?;
    Ok(Outcome::Success)
}
