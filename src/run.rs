//! `gleaner run`.

use std::path::PathBuf;

use anyhow::Result;
use gleaner_local::run::{Ending, Run};
use gleaner_local::{ADVICE, RunFolder};
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::JobState;

use crate::progress::{self, Terminal};
use crate::terminal::{self, Printer, say};
use crate::{Outcome, log, worker};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The job file
    #[arg(value_name = "JOB.toml")]
    job: PathBuf,
    /// The folder for results.csv and the output files. Run again, the job continues from there
    #[arg(long, value_name = "DIR", default_value = "results")]
    out: PathBuf,
    /// Run its failed units again
    #[arg(long, conflicts_with = "duration")]
    retry: bool,
    /// Run it on this cluster's idle nodes, and not on this machine
    #[arg(long, conflicts_with_all = ["cores", "memory", "scratch", "grace"])]
    pub scavenge: bool,
    /// The scavenger's file [default: ~/.config/gleaner/scavenger.toml]
    #[arg(long, value_name = "FILE", requires = "scavenge")]
    config: Option<PathBuf>,
    /// Exit after this long, and leave the placeholders to the next run
    #[arg(long = "for", value_name = "DURATION", requires = "scavenge")]
    duration: Option<Span>,
    /// `scavenger install` added its line, which goes when the job is over.
    #[arg(long, hide = true, requires = "scavenge")]
    installed: bool,
    #[command(flatten)]
    machine: worker::Machine,
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<Outcome> {
    let Arguments { job, out, retry, duration, installed: is_installed, .. } = arguments;
    let run =
        Run { job, folder: RunFolder(out), retry, duration, is_installed, console: &Terminal };
    log::warnings_only();
    let ending = match arguments.scavenge {
        true => run.on_idle_nodes(arguments.config, terminal::interruption()?).await?,
        false => run.on_this_machine(&arguments.machine.limits()).await?,
    };
    let status = match ending {
        Ending::NoTurn => return Ok(Outcome::Success),
        Ending::InterruptedWhileWaiting => return Ok(Outcome::WorkFailed),
        Ending::TimeIsUp(status) => {
            progress::conclude(&status, printer)?;
            say!("its time is up; the same command continues it");
            return Ok(Outcome::Success);
        }
        Ending::Ended(status) => status,
    };
    let outcome = progress::conclude(&status, printer)?;
    match status.state {
        JobState::Paused => say!("to go on all the same, run it again; for a mended job, {ADVICE}"),
        state if state.is_over() => say!("the results are in {}", run.folder.table().display()),
        _ => say!("it was interrupted; the same command continues it"),
    }
    Ok(outcome)
}
