//! `gleaner scavenger …`.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Instant;

use anyhow::{Result, ensure};
use gleaner_link::cluster::NodeState;
use gleaner_scavenger::config::Config;
use gleaner_scavenger::control::{self, Plan, Status};
use gleaner_scavenger::meter::Reading;
use gleaner_scavenger::state::StateFolder;
use gleaner_scavenger::watch::Scavenger;
use gleaner_scavenger::{batch_system, crontab};
use gleaner_workunits::quantity::Span;
use gleaner_workunits::resources::counted;
use serde::Serialize;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::terminal::{self, Printer};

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
    /// Show what it sees and would do if there were work; changes nothing
    Plan,
    /// Watch the queue, take idle nodes and give them back
    Run {
        /// Exit after this long, and leave the placeholders to the next run [default: never]
        #[arg(long = "for", value_name = "DURATION")]
        duration: Option<Span>,
    },
    /// Add its line to your crontab
    Install {
        /// What starts it each minute
        #[arg(long, value_parser = ["cron"], default_value = "cron")]
        via: String,
    },
    /// Remove its line from your crontab, and give all nodes back
    Uninstall,
    /// Show what it holds and what it did last
    Status,
    /// Give all nodes back and stay off
    Stop,
    /// Go on again after a stop
    Start,
}

pub async fn run(Arguments { config, command }: Arguments, printer: Printer) -> Result<()> {
    let file = config.map_or_else(Config::default_path, Ok)?;
    let (config, file) = (Config::load(&file)?, file.canonicalize()?);
    let folder = StateFolder::at(&config.state_dir);
    match command {
        Command::Plan => {
            let plan = control::plan(&mut batch_system(&config, &folder), &config, &folder).await?;
            printer.result(&plan, plan_text(&plan))?;
        }
        Command::Run { duration } => watch(config, &file, duration).await?,
        Command::Install { .. } => install(&config, &file, printer).await?,
        Command::Uninstall => {
            let had_line = crontab::uninstall(&file)?;
            let folder = StateFolder::create(&config.state_dir)?;
            control::end_runs(&folder)?;
            let done =
                if had_line { "removed the crontab line" } else { "there was no crontab line" };
            give_all_back(&config, &folder, done, printer).await?;
        }
        Command::Status => {
            let (installed, status) =
                (crontab::is_installed(&file), control::status(&config, &folder)?);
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
            let text = match crontab::is_installed(&file) {
                true => "started",
                false => "started; it works while `gleaner scavenger run` runs, or once installed",
            };
            printer.result(&json!({ "stopped": false }), text)?;
        }
    }
    Ok(())
}

async fn watch(mut config: Config, file: &Path, duration: Option<Span>) -> Result<()> {
    // A missing token file is reported before any folder is made.
    config.client()?;
    let (binary, folder) = (std::env::current_exe()?, StateFolder::create(&config.state_dir)?);
    terminal::log_also_to(folder.clone());
    let (quit, end) =
        (terminal::interruption()?, duration.map(|time| Instant::now() + time.duration()));
    loop {
        let superseded = CancellationToken::new();
        let mut scavenger = Scavenger {
            batch: batch_system(&config, &folder),
            config: config.clone(),
            folder: folder.clone(),
            binary: binary.clone(),
            superseded: superseded.clone(),
        };
        let time_left = end.map(|end| end.saturating_duration_since(Instant::now()));
        let mut run = pin!(scavenger.run(time_left, quit.clone()));
        config = tokio::select! {
            ended = &mut run => return Ok(ended?),
            changed = config.changed(file) => changed,
        };
        tracing::info!("its settings have changed, and it goes on with the new ones");
        superseded.cancel();
        run.await?;
    }
}

/// Tries the server and the batch system first, since cron would fail where nobody looks.
async fn install(config: &Config, file: &Path, printer: Printer) -> Result<()> {
    control::check_server(config).await?;
    let folder = StateFolder::at(&config.state_dir);
    control::plan(&mut batch_system(config, &folder), config, &folder).await?;
    let (binary, folder) = (std::env::current_exe()?, StateFolder::create(&config.state_dir)?);
    ensure!(binary.exists(), "{} has been moved or replaced; run it again", binary.display());
    let line = crontab::install(&binary, file, &folder)?;
    let mut text = format!("cron now starts the scavenger each minute:\n{line}");
    if folder.is_stopped() {
        text += "\nit takes no nodes until `gleaner scavenger start`";
    }
    Ok(printer.result(&json!({ "line": line }), text)?)
}

async fn give_all_back(
    config: &Config,
    folder: &StateFolder,
    done: &str,
    printer: Printer,
) -> Result<()> {
    terminal::log_also_to(folder.clone());
    let ended = control::give_all_back(&mut batch_system(config, folder), config, folder).await?;
    let text = format!("{done}; ended {}", counted(ended, "placeholder"));
    Ok(printer.result(&json!({ "placeholders_ended": ended }), text)?)
}

fn plan_text(Plan { nodes, actions, hindrance }: &Plan) -> String {
    const NAMES_SHOWN: usize = 12;
    let states = [
        (NodeState::Idle, "idle"),
        (NodeState::Owner, "owner"),
        (NodeState::Placeholder, "placeholder"),
        (NodeState::Unavailable, "unavailable"),
    ];
    let rows = states.map(|(state, label)| {
        let in_state = nodes.iter().filter(|node| node.state == state);
        let mut names: Vec<&str> = in_state.map(|node| node.name.as_str()).collect();
        let count = names.len();
        if count > NAMES_SHOWN {
            names.splice(NAMES_SHOWN.., ["..."]);
        }
        [label.to_owned(), count.to_string(), names.join(" ")]
    });
    let mut lines = vec![terminal::table(&rows)];
    lines.extend(actions.iter().map(|action| format!("would {action}")));
    lines.extend(hindrance.iter().map(|reason| format!("would take no nodes: {reason}")));
    if lines.len() == 1 {
        lines.push("would do nothing".into());
    }
    lines.join("\n")
}

#[derive(Debug, Serialize)]
struct Report {
    installed: bool,
    log: PathBuf,
    #[serde(flatten)]
    status: Status,
}

impl Report {
    fn text(&self) -> String {
        let Self { installed, log, status } = self;
        let Status { nodes, core_hours_spent, period, .. } = status;
        let state = match (&status.running, status.stopped) {
            (_, true) => "stopped; `gleaner scavenger start` turns it on".to_owned(),
            (Some(process), false) => format!("running as {process}"),
            (None, false) => "not running".to_owned(),
        };
        let cron = if *installed { "installed" } else { "not installed on this host" };
        let budget = status.core_hours_budget.map_or(String::new(), |most| format!(" of {most}"));
        let nodes = format!(
            "{} with placeholders, {} with owners, {} idle, {} unavailable",
            nodes.placeholder, nodes.owner, nodes.idle, nodes.unavailable
        );
        let polled = !period.is_empty();
        let rows = [
            ("scavenger", Some(state)),
            ("crontab", Some(cron.to_owned())),
            ("last cron run", status.cron_error.clone()),
            (
                "last poll",
                status.seconds_since_poll.map(|age| format!("{} ago", Span::from_secs(age))),
            ),
            ("nodes", polled.then_some(nodes)),
            ("taking none", status.hindrance.clone()),
            (
                "spent",
                polled.then(|| format!("{core_hours_spent:.1}{budget} core-hours in {period}")),
            ),
            ("harvest", status.measured.as_ref().and_then(harvest_text)),
            ("held time", status.measured.as_ref().map(held_text)),
            (
                "unsent",
                (status.unsent_parcels > 0).then(|| counted(status.unsent_parcels, "parcel")),
            ),
            ("log", Some(log.display().to_string())),
        ];
        let rows = rows.into_iter().filter_map(|(label, value)| Some([label.to_owned(), value?]));
        format!(
            "{}\n{}",
            terminal::table(&rows.collect::<Vec<_>>()),
            status.recent_actions.join("\n")
        )
    }
}

fn harvest_text(Reading { harvest_pct, idle_core_hours, since, .. }: &Reading) -> Option<String> {
    let idle = format!("{idle_core_hours:.1} core-hours that were idle while there was work");
    Some(format!("{:.1}% of the {idle}, since {since}", (*harvest_pct)?))
}

fn held_text(reading: &Reading) -> String {
    let Reading { owner_jobs, held_jobs, held_mean_s, held_p99_s, held_max_s, .. } = reading;
    match (owner_jobs, held_jobs) {
        (0, _) => "no owner job has been seen to start".to_owned(),
        (_, 0) => format!("none, in {}", counted(*owner_jobs, "owner job")),
        _ => format!(
            "{held_mean_s:.1} s on average over {}, {held_p99_s} s at the 99th percentile, \
             {held_max_s} s at most",
            counted(*owner_jobs, "owner job")
        ),
    }
}
