//! `gleaner scavenger …`.

mod report;
mod setup;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use gleaner_local::account::AccountQueue;
use gleaner_scavenger::config::Config;
use gleaner_scavenger::environment::Record;
use gleaner_scavenger::setup::crontab;
use gleaner_scavenger::state::StateFolder;
use gleaner_scavenger::{batch_system, control, run, stop};
use gleaner_workunits::{Span, counted, invalid};
use serde_json::json;

use self::report::{Report, plan_text};
pub use self::setup::system;
use crate::Outcome;
use crate::terminal::{self, Printer, say};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The scavenger's file [default: ~/.config/gleaner/scavenger.toml]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Find the batch system, and write a first file
    Init(setup::InitArguments),
    /// Try everything that it needs, with one real placeholder, and say how to mend what fails
    Check,
    /// Show what it sees and would do if there were work; changes nothing
    Plan,
    /// Watch the queue, take idle nodes and give them back
    Run {
        /// Exit after this long, and leave the placeholders to the next run [default: never]
        #[arg(long = "for", value_name = "DURATION")]
        duration: Option<Span>,
    },
    /// Add its line to your crontab
    Install(setup::InstallArguments),
    /// Remove its line from your crontab, and give all nodes back
    Uninstall,
    /// Show what it holds and what it did last
    Status,
    /// Give all nodes back and stay off
    Stop,
    /// Go on again after a stop
    Start,
    /// Print the settings by which this site's administrator could make Gleaner harmless
    SiteGuide,
    /// Save the batch system's raw output, for a bug report
    Capture {
        /// The file to write
        #[arg(long, value_name = "FILE", default_value = "gleaner-capture.tar.gz")]
        out: PathBuf,
    },
}

pub async fn run(Arguments { config, command }: Arguments, printer: Printer) -> Result<Outcome> {
    let file = config.map_or_else(Config::default_path, Ok)?;
    let config = match command {
        Command::Init(arguments) => {
            return setup::init(arguments, &file, printer).await.map(|()| Outcome::Success);
        }
        Command::SiteGuide => {
            return setup::site_guide(&file, printer).await.map(|()| Outcome::Success);
        }
        // It may follow a run that left placeholders.
        Command::Run { duration: Some(_) } => Config::or_last(&file, Config::load)?,
        Command::Run { .. } | Command::Install(setup::InstallArguments { run: None, .. }) => {
            Config::load(&file)?
        }
        Command::Stop | Command::Uninstall => Config::or_last(&file, Config::load_alone)?,
        _ => Config::load_alone(&file)?,
    };
    config.fault.iter().for_each(|fault| say!("using the last settings that worked: {fault}"));
    let file = file.canonicalize().or_else(|_| std::path::absolute(&file))?;
    let folder = StateFolder::at(&config.state_dir);
    match command {
        Command::Init(_) | Command::SiteGuide => {}
        Command::Check => return setup::check(&config, &file, printer).await,
        Command::Capture { out } => setup::capture(&config, &out, printer).await?,
        Command::Plan => {
            let plan =
                control::plan(&mut *batch_system(&config, &folder), &config, &folder).await?;
            printer.result(&plan, plan_text(&plan))?;
        }
        Command::Run { duration } => {
            let end = duration.map(|time| Instant::now() + time.duration());
            let queue = AccountQueue::of(&config).map(|queue| queue.hold()).transpose()?;
            let load = || match (Config::or_last(&file, Config::load)?, &queue) {
                (config, _) if config.server.is_some() => Ok(config),
                (config, Some(queue)) => Ok(queue.served_by(config)),
                (_, None) => Err(invalid!("working with no `server` needs a new run")),
            };
            run::with_reloads(&load, end, terminal::interruption()?).await?;
            if config.fault.is_some() {
                Config::load(&file)?;
            }
        }
        Command::Install(arguments) => setup::install(arguments, &config, &file, printer).await?,
        Command::Uninstall => {
            let had_line = crontab::uninstall(&file)?;
            let folder = StateFolder::create(&config.state_dir)?;
            control::end_runs(&folder)?;
            let done =
                if had_line { "removed the crontab line" } else { "there was no crontab line" };
            give_all_back(&config, &folder, done, printer).await?;
            Record::InstalledRun.remove(&folder)?;
        }
        Command::Status => {
            let (installed, status) =
                (crontab::installed(&file).is_some(), control::status(&config, &folder)?);
            let report = Report { installed, log: folder.log(), status };
            printer.result(&report, report.text())?;
        }
        Command::Stop => {
            let folder = StateFolder::create(&config.state_dir)?;
            // Even with a full disk, the nodes go back.
            let stays_off = folder.set_stopped(true);
            give_all_back(&config, &folder, "stopped", printer).await?;
            stays_off?;
        }
        Command::Start => {
            folder.set_stopped(false)?;
            let text = match crontab::installed(&file).is_some() {
                true => "started",
                false => "started; it works while `gleaner scavenger run` runs, or once installed",
            };
            printer.result(&json!({ "stopped": false }), text)?;
        }
    }
    Ok(Outcome::Success)
}

async fn give_all_back(
    config: &Config,
    folder: &StateFolder,
    done: &str,
    printer: Printer,
) -> Result<()> {
    let config = &AccountQueue::of(config).map_or(Ok(config.clone()), AccountQueue::visited_by)?;
    let ended = stop::give_all_back(&mut *batch_system(config, folder), config, folder).await?;
    let text = format!("{done}; ended {}", counted(ended, "placeholder"));
    Ok(printer.result(&json!({ "placeholders_ended": ended }), text)?)
}
