//! Commands that change a job: `pause`, `resume`, `cancel`, `close`, `retry`, `rerun` and `delete`.

use anyhow::Result;
use gleaner_protocol::jobs::Action;
use gleaner_workunits::{JobId, random_hex};
use serde_json::json;

use crate::terminal::Printer;
use crate::{Outcome, account, progress, submit};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Start no more of a job's units; those that checkpoint save and stop, and the others finish
    Pause { job: JobId },
    /// Go on with a paused job
    Resume { job: JobId },
    /// End a job, and keep the results so far
    Cancel { job: JobId },
    /// Say that an open job gets no more units
    Close { job: JobId },
    /// Run a job's failed units again
    Retry { job: JobId },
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
    let client = account::client()?;
    let (job, action) = match command {
        Command::Pause { job } => (job, Action::Pause),
        Command::Resume { job } => (job, Action::Resume),
        Command::Cancel { job } => (job, Action::Cancel),
        Command::Close { job } => (job, Action::Close),
        Command::Retry { job } => (job, Action::Retry),
        Command::Rerun { job, wait } => {
            let new = client.rerun(job, &random_hex(16)).await?;
            return submit::announce(&client, new, wait, printer).await;
        }
        Command::Delete { job } => {
            client.delete(job).await?;
            printer.result(&json!({ "id": job }), format!("deleted job {job}"))?;
            return Ok(Outcome::Success);
        }
    };
    progress::print(&client.act(job, action).await?, printer)?;
    Ok(Outcome::Success)
}
