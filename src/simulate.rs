//! `gleaner simulate`.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use gleaner_policy::{DEFAULT_CAUTION, MAX_CAUTION};
use gleaner_simulator::figures::{Figures, WaitChange};
use gleaner_simulator::replay::{Conditions, Placement, Policy, QueueVisibility, jittered, replay};
use gleaner_simulator::scheduler::{Backfill, Priority, Scheduler};
use gleaner_simulator::workload::{self, Workload};
use gleaner_simulator::{Seconds, chart};
use gleaner_workunits::{Span, counted};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::terminal::{self, BARS, Printer, say};

/// The steps of the progress bar for one replay.
const STEPS: u64 = 1000;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// In Standard Workload Format or from `sacct --parsable2`; plain or gzip
    log: PathBuf,
    /// Replay only the first N jobs
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Also write the report and a chart of the load as a web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also give the change in mean wait over N replays with jittered submit times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(2..=1000))]
    jitter: Option<u64>,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    scavenger: ScavengerOptions,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The cluster")]
struct ClusterOptions {
    /// Its size [default: from the log]
    #[arg(long, value_name = "N")]
    processors: Option<NonZeroU32>,
    /// Processors in a node [default: from the log, or else 1]
    #[arg(long, value_name = "N")]
    node_size: Option<u32>,
    /// Where jobs run
    #[arg(long, value_enum, default_value_t)]
    placement: Placement,
    /// Which jobs may pass one that does not fit
    #[arg(long, value_enum, default_value_t)]
    scheduler: Backfill,
    /// The order of the queue, which the scavenger is not told
    #[arg(long, value_enum, default_value_t)]
    priority: Priority,
    /// The time between the scheduler's passes; at 0s it reacts at once
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = seconds)]
    cycle: Seconds,
    /// What a poll shows of other users' jobs
    #[arg(long, value_enum, default_value_t = QueueVisibility::Listed)]
    queue: QueueVisibility,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The scavenger")]
struct ScavengerOptions {
    /// Its rules
    #[arg(long, value_enum, default_value_t = Policy::Gleaner)]
    policy: Policy,
    /// The time between its polls
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = seconds)]
    poll: Seconds,
    /// How long a placeholder takes to begin work
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = seconds)]
    startup: Seconds,
    /// How long a placeholder takes to save and go
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = seconds)]
    leave: Seconds,
    /// A placeholder's time limit, cut to whole minutes
    #[arg(long, value_name = "DURATION", default_value = "30min", value_parser = seconds)]
    placeholder_time: Seconds,
    /// Units take this long and cannot checkpoint [default: they checkpoint]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    unit_time: Option<Seconds>,
    /// Also take the free processors of partly used nodes
    #[arg(long)]
    share_nodes: bool,
    /// From 0, for the most harvest, to 10, for the least held time
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CAUTION,
          value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_CAUTION)))]
    caution: u8,
    /// The most placeholders at a time [default: no limit]
    #[arg(long, value_name = "N")]
    max_jobs: Option<u32>,
    /// The most nodes at a time [default: no limit]
    #[arg(long, value_name = "N")]
    max_nodes: Option<u32>,
    /// Idle nodes to leave alone
    #[arg(long, value_name = "N", default_value_t = 0)]
    keep_free: u32,
}

fn seconds(text: &str) -> Result<Seconds> {
    let time = text.parse::<Span>()?.duration();
    ensure!(time.subsec_nanos() == 0, "a replay counts in whole seconds");
    Ok(time.as_secs())
}

#[derive(Debug, Serialize)]
struct Report {
    processors: u32,
    node_size: u32,
    dropped: usize,
    dropped_by_cause: BTreeMap<&'static str, usize>,
    #[serde(flatten)]
    figures: Figures,
    wait_change: Option<WaitChange>,
}

impl Arguments {
    fn conditions(&self, workload: &Workload) -> Conditions {
        let Self { cluster, scavenger, .. } = self;
        let ClusterOptions { scheduler: backfill, priority, cycle, .. } = *cluster;
        Conditions {
            policy: scavenger.policy,
            scheduler: Scheduler { backfill, priority, cycle },
            placement: cluster.placement,
            visibility: cluster.queue,
            node_size: cluster.node_size.unwrap_or(workload.node_size),
            poll: scavenger.poll,
            start_up: scavenger.startup,
            leave: scavenger.leave,
            placeholder_time: scavenger.placeholder_time / 60 * 60,
            unit_time: scavenger.unit_time,
            share_nodes: scavenger.share_nodes,
            caution: scavenger.caution,
            max_jobs: scavenger.max_jobs,
            max_nodes: scavenger.max_nodes,
            keep_free: scavenger.keep_free,
            skips_polls: true,
        }
    }
}

pub fn run(arguments: &Arguments, printer: Printer) -> Result<()> {
    let processors = arguments.cluster.processors.map(NonZeroU32::get);
    let mut workload = Workload::open(&arguments.log, processors)?;
    workload.jobs.truncate(arguments.jobs.map_or(usize::MAX, NonZeroUsize::get));
    let (conditions, dropped) = (arguments.conditions(&workload), workload.dropped.values().sum());
    if dropped > 0 {
        say!("dropped {}: {}", counted(dropped, "record"), workload::causes(&workload.dropped));
    }

    let page_file =
        arguments.html.as_deref().map(|file| PageFile::new(file, &arguments.log)).transpose()?;
    let more_replays = arguments.jitter.unwrap_or(0);
    let bar = ProgressBar::new((1 + more_replays) * STEPS).with_finish(ProgressFinish::AndClear);
    let bar = BARS.add(bar.with_style(ProgressStyle::with_template("{wide_bar} {eta} left")?));
    let replay_number = |number: u64, workload: &Workload| {
        let position = |part: f64| number * STEPS + (part.min(1.0) * STEPS as f64) as u64;
        replay(workload, &conditions, &|part| bar.set_position(position(part)))
    };
    let plain = replay_number(0, &workload)?;
    let mut pairs = Vec::new();
    for seed in 1..=more_replays {
        let figures = replay_number(seed, &jittered(&workload, seed))?.figures;
        pairs.push((figures.base_mean_wait_s, figures.mean_wait_s));
    }
    drop(bar);

    let report = Report {
        processors: workload.processors,
        node_size: conditions.node_size,
        dropped,
        dropped_by_cause: workload.dropped.iter().map(|(flaw, &n)| (flaw.words(), n)).collect(),
        figures: plain.figures,
        wait_change: (!pairs.is_empty()).then(|| WaitChange::new(&pairs)),
    };
    let rows = report.rows(&conditions);
    printer.result(&report, terminal::table(&rows))?;
    if let Some(file) = page_file {
        let title = arguments.log.file_name().unwrap_or_default().to_string_lossy();
        let page = chart::page(&title, &rows, workload.processors, &plain.tally);
        file.write(&page)?;
    }
    Ok(())
}

/// Tried before the replay, which may take minutes.
struct PageFile<'a>(&'a Path);

impl<'a> PageFile<'a> {
    fn new(path: &'a Path, log: &Path) -> Result<Self> {
        let is_log =
            path.canonicalize().is_ok_and(|path| log.canonicalize().is_ok_and(|log| log == path));
        ensure!(!is_log, "{} is the log itself", path.display());
        let folder = std::path::absolute(path)?.with_file_name("");
        ensure!(folder.is_dir(), "cannot write {}: its folder does not exist", path.display());
        Ok(Self(path))
    }

    fn write(self, page: &str) -> Result<()> {
        std::fs::write(self.0, page).with_context(|| format!("cannot write {}", self.0.display()))
    }
}

fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Report {
    fn rows(&self, conditions: &Conditions) -> Vec<[String; 2]> {
        let Self { processors, node_size, figures, .. } = self;
        let Figures { days, mean_wait_s, base_mean_wait_s, harvest_pct, held_mean_s, .. } = figures;
        let Scheduler { backfill, priority, cycle } = conditions.scheduler;
        let cycle = if cycle > 0 { format!(", a pass every {cycle} s") } else { String::new() };
        let (backfill, priority, visibility) =
            (name(backfill), name(priority), name(conditions.visibility));
        let mut rows = vec![
            ("log", format!("{} over {days:.1} days", counted(figures.jobs, "job"))),
            ("machine", format!("{processors} processors, {node_size} in a node")),
            ("placement", name(conditions.placement)),
            ("scheduler", format!("{backfill}, priority by {priority}{cycle}, queue {visibility}")),
            ("policy", name(conditions.policy)),
        ];
        let idle = format!("{:.0} core-hours", figures.idle_core_hours);
        if conditions.policy == Policy::None {
            rows.extend([("idle", idle), ("mean wait", format!("{mean_wait_s:.0} s"))]);
        } else {
            let Figures { held_p99_s, held_max_s, held_over_60s_pct, .. } = figures;
            let held = format!("{held_p99_s} s at the 99th percentile, {held_max_s} s at most");
            let base = format!("{base_mean_wait_s:.0} s with no scavenger");
            let nodes =
                if conditions.share_nodes { "whole nodes and parts" } else { "whole nodes" };
            let units = match conditions.unit_time.map(Span::from_secs) {
                Some(time) => format!("units of {time} that cannot checkpoint"),
                None => "units that checkpoint".to_owned(),
            };
            rows.extend([
                ("work", format!("{units}, on {nodes}")),
                ("harvest", format!("{harvest_pct:.1}% of the {idle} that were idle")),
            ]);
            let mut causes = figures.rest_pct.causes();
            causes.sort_by(|a, b| b.1.total_cmp(&a.1));
            let causes = causes.iter().filter(|(_, percent)| *percent >= 0.05);
            let labels = ["the rest"].into_iter().chain(std::iter::repeat(""));
            rows.extend(
                labels.zip(causes.map(|(words, percent)| format!("{percent:.1}%: {words}"))),
            );
            rows.extend([
                ("held time", format!("{held_mean_s:.1} s on average, {held}")),
                ("held over 60 s", format!("{held_over_60s_pct:.3}% of jobs")),
                ("placeholders", format!("{:.0} submitted an hour", figures.submits_per_hour)),
                ("mean wait", format!("{mean_wait_s:.0} s, against {base}")),
            ]);
        }
        rows.push(("change in wait", match self.wait_change {
            Some(WaitChange { replays, mean_s, mean_pct, standard_error_pct: error }) => format!(
                "{mean_s:+.1} s, or {mean_pct:+.2}% ± {error:.2}, over {replays} jittered replays"
            ),
            None if conditions.policy == Policy::None => "none".to_owned(),
            None => "mostly chance in one replay; `--jitter 20` measures it".to_owned(),
        }));
        rows.into_iter().map(|(label, text)| [label.to_owned(), text]).collect()
    }
}
