//! `gleaner run`.

use std::path::PathBuf;

use anyhow::Result;
use gleaner_local::RunFolder;
use gleaner_local::run::{Ending, Run};
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::JobState;

use crate::progress::{self, Goal, Terminal};
use crate::terminal::{self, Printer, say};
use crate::{Outcome, job_file, log, submit, worker};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The job file, or an array script for Slurm or PBS
    #[arg(value_name = "JOB.toml|SCRIPT")]
    job: PathBuf,
    #[command(flatten)]
    options: job_file::Options,
    /// The folder for results.csv and the output files. Run again, the job continues from there
    /// [default: results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Also write the table and its plots as one page, results.html
    #[arg(long)]
    html: bool,
    /// Run its failed units again
    #[arg(long, conflicts_with = "duration")]
    retry: bool,
    /// Go on though the job has changed, and keep the results of the units that have not
    #[arg(long, conflicts_with = "sample")]
    update: bool,
    /// Keep every done unit with the same parameters, though the program has changed
    #[arg(long, requires = "update")]
    keep_done: bool,
    /// Only say how many units the update would keep and run
    #[arg(long, requires = "update")]
    dry_run: bool,
    /// Run only N units, drawn at random, and estimate the whole job's cost
    #[arg(long, value_name = "N", value_parser = submit::sample_size())]
    sample: Option<u32>,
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
    let Arguments { job, out, retry, sample, duration, installed: is_installed, .. } = arguments;
    let mut job = arguments.options.source(job);
    let folder = out.map_or_else(|| RunFolder::usual(&job), RunFolder);
    match folder.requeues().filter(|_| !arguments.update) {
        // The word that was given for this run stands.
        Some(requeues) => job.requeue |= requeues,
        None if arguments.scavenge => job_file::ask_about_requeue(&mut job)?,
        None => {}
    }
    let run = Run {
        job,
        folder,
        retry,
        with_page: arguments.html,
        update: arguments.update.then_some(arguments.keep_done),
        sample,
        duration,
        is_installed,
        console: &Terminal,
    };
    log::warnings_only();
    if arguments.dry_run {
        submit::tell_of_update(&run.rehearse(arguments.keep_done).await?, printer)?;
        return Ok(Outcome::Success);
    }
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
    progress::conclude(&status, printer)?;
    match status.state {
        _ if status.has_paused_after_its_sample() => say!(
            "the sample's results are in {}; without --sample, the same command runs the rest",
            run.folder.table().display()
        ),
        JobState::Paused => {
            say!("to go on all the same, run it again; for a mended job, add --update")
        }
        state if state.is_over() => say!("the results are in {}", run.folder.table().display()),
        _ if status.held_up => {
            say!("the same command continues it, once those units are known to have ended")
        }
        _ if status.units.failed > 0 && run.folder.requeues() == Some(false) => {
            say!(
                "it was interrupted; the same command goes on, and with --retry runs the failed units too"
            )
        }
        _ => say!("it was interrupted; the same command continues it"),
    }
    Ok(Goal::SampleOrJob.outcome(&status))
}
