//! The plan and the status in words.

use std::path::PathBuf;

use gleaner_protocol::cluster::NodeState;
use gleaner_protocol::outlook::Reading;
use gleaner_scavenger::control::{Plan, Status};
use gleaner_workunits::{Span, counted};
use serde::Serialize;

use crate::terminal;

pub fn plan_text(Plan { nodes, actions, hindrance }: &Plan) -> String {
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
pub struct Report {
    pub installed: bool,
    pub log: PathBuf,
    #[serde(flatten)]
    pub status: Status,
}

impl Report {
    pub fn text(&self) -> String {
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
            ("in doubt", status.measured.as_ref().and_then(doubt_text)),
            (
                "unsent",
                (status.unsent_parcels > 0).then(|| counted(status.unsent_parcels, "parcel")),
            ),
            ("BOINC", status.boinc_tasks.map(|tasks| counted(tasks, "unfinished task"))),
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

fn doubt_text(&Reading { doubtful_jobs, doubtful_max_s, .. }: &Reading) -> Option<String> {
    let jobs = counted(doubtful_jobs, "owner job");
    (doubtful_jobs > 0).then(|| {
        format!("{jobs} did not start on the nodes that were yielded, and waited {doubtful_max_s} s at most")
    })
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
