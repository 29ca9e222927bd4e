//! Reads `squeue`.
//!
//! Slurm prints a job's name, folder and account raw, with any pipes and newlines. So the fields
//! that users control come first, at fixed widths in bytes, and are never searched for separators.

use std::time::Duration;

use super::text;
use crate::{Error, NAME_PREFIX, Settings};

const NAME_WIDTH: usize = 32;
const ACCOUNT_WIDTH: usize = 24;
const FEATURES_WIDTH: usize = 48;
const PLAIN_FIELDS: [&str; 21] = [
    "JobID",
    "ArrayTaskID",
    "UserID",
    "State",
    "Partition",
    "NumNodes",
    "NumCPUs",
    "MinCpus",
    "MinMemory",
    "OverSubscribe",
    "tres-alloc",
    "TimeUsed",
    "TimeLeft",
    "PriorityLong",
    "Nice",
    "NodeList",
    "ReqNodes",
    "Reservation",
    "EligibleTime",
    "LastSchedEval",
    "Reason",
];

/// One byte more than the folder has, to tell it from a longer path that starts alike.
fn widths(folder: &str) -> [usize; 4] {
    [NAME_WIDTH, folder.len() + 1, ACCOUNT_WIDTH, FEATURES_WIDTH]
}

pub fn format(folder: &str) -> String {
    let fixed = ["Name", "WorkDir", "Account", "Feature"].into_iter().zip(widths(folder));
    let fixed = fixed.map(|(field, width)| format!("{field}:{width}|"));
    let plain = PLAIN_FIELDS.iter().map(|field| format!("{field}:|"));
    format!("--Format={}", fixed.chain(plain).collect::<Vec<_>>().join(","))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobState {
    Waiting,
    Running,
    /// It has given way to another job on its nodes.
    Suspended,
    Ending,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JobRow {
    pub id: String,
    pub name: String,
    /// It was started in the scavenger's folder for placeholders.
    pub in_folder: bool,
    pub user: u32,
    pub account: String,
    pub state: JobState,
    pub reason: String,
    pub priority: u64,
    pub nice: i64,
    /// How many tasks of an array wait, and how many of them may run at once.
    pub tasks: Option<(u32, u32)>,
    pub partitions: Vec<String>,
    /// Absent if it has none, or too many to show.
    pub features: Option<String>,
    pub has_reservation: bool,
    /// From when it may start, on the controller's clock. Absent while it is held or dependent.
    pub eligible: Option<u64>,
    /// When the scheduler last looked at it, on the same clock.
    pub evaluated: Option<u64>,
    pub elapsed: Duration,
    pub time_left: Option<Duration>,
    /// Host lists, not yet expanded.
    pub nodes: String,
    pub required: String,
    pub size: JobSize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JobSize {
    /// Slurm's own estimate, which for `-N2-4` is 4.
    pub nodes: u32,
    pub min_nodes: u32,
    pub cores: u32,
    pub min_cores_per_node: u32,
    /// Over all its nodes; 0 unless the job asked for memory.
    pub memory_mib: u64,
    pub gpus: u32,
    pub exclusive: bool,
}

impl JobRow {
    pub fn is_own(&self, settings: &Settings, user: u32) -> bool {
        self.user == user
            && self.in_folder
            && settings.own_tag(&settings.user, &self.name).is_some()
    }

    /// Of any Gleaner. A job that only copies the name keeps its priority, and is an owner's.
    pub fn is_a_placeholder(&self) -> bool {
        self.name.starts_with(NAME_PREFIX) && self.nice > 0
    }

    /// Until the scheduler's next pass, a new job's reason says nothing of a dependency or a
    /// `--begin`. `last_pass` is the latest `evaluated` of all jobs.
    pub fn is_eligible(&self, last_pass: Option<u64>) -> bool {
        const SLACK_SECONDS: u64 = 5;
        let has_come =
            |time| last_pass.is_none_or(|pass| time <= pass.saturating_add(SLACK_SECONDS));
        self.eligible.is_some_and(has_come)
    }
}

pub fn parse(mut output: &[u8], folder: &str) -> Result<Vec<JobRow>, Error> {
    let mut rows = Vec::new();
    while !output.is_empty() {
        let cause = || format!("row {} is cut off or has an unknown form", rows.len() + 1);
        let parsed = row(output, folder);
        let (row, rest) =
            parsed.ok_or_else(|| Error::Unreadable { command: "squeue", cause: cause() })?;
        rows.push(row);
        output = rest;
    }
    Ok(rows)
}

fn row<'a>(mut rest: &'a [u8], folder: &str) -> Option<(JobRow, &'a [u8])> {
    let [name, work_dir, account, features] = widths(folder).map(|width| {
        let (field, after) = rest.split_at_checked(width)?;
        rest = after.strip_prefix(b"|")?;
        Some(String::from_utf8_lossy(field).trim_end_matches(' ').to_owned())
    });
    let (line, rest) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')?);
    let line = String::from_utf8_lossy(line.strip_suffix(b"|")?);
    let fields: Vec<&str> = line.splitn(PLAIN_FIELDS.len(), '|').collect();
    let [
        id,
        tasks,
        user,
        state,
        partitions,
        size @ ..,
        elapsed,
        time_left,
        priority,
        nice,
        nodes,
        required,
        reservation,
        eligible,
        evaluated,
        reason,
    ] = <[&str; PLAIN_FIELDS.len()]>::try_from(fields).ok()?;
    let row = JobRow {
        id: id.parse::<u32>().ok()?.to_string(),
        name: name?,
        in_folder: work_dir? == folder,
        user: user.parse().ok()?,
        account: account?,
        state: job_state(state, nodes),
        reason: reason.to_owned(),
        priority: priority.parse().ok()?,
        nice: nice.parse().ok()?,
        tasks: text::array(tasks),
        partitions: partitions.split(',').map(str::to_owned).collect(),
        features: Some(features?).filter(|text| text != "(null)" && text.len() < FEATURES_WIDTH),
        has_reservation: !["", "(null)"].contains(&reservation),
        eligible: (eligible != "N/A").then(|| eligible.parse().unwrap_or(0)),
        evaluated: evaluated.parse().ok(),
        elapsed: text::time(elapsed).unwrap_or_default(),
        time_left: text::time(time_left),
        nodes: nodes.to_owned(),
        required: required.to_owned(),
        size: job_size(size)?,
    };
    Some((row, &rest[1..]))
}

/// A state that is not known here counts as running or waiting, never as gone.
fn job_state(state: &str, nodes: &str) -> JobState {
    match state {
        "PENDING" => JobState::Waiting,
        "SUSPENDED" => JobState::Suspended,
        "COMPLETING" | "CANCELLED" | "COMPLETED" | "FAILED" | "TIMEOUT" | "PREEMPTED"
        | "NODE_FAIL" => JobState::Ending,
        _ if nodes.is_empty() => JobState::Waiting,
        _ => JobState::Running,
    }
}

fn job_size([nodes, cores, min_cores, min_memory, sharing, tres]: [&str; 6]) -> Option<JobSize> {
    // Some versions print a range, and large counts with a K.
    let count = |text: &str| {
        let least = text.split('-').next()?;
        match least.strip_suffix('K') {
            Some(thousands) => Some((thousands.parse::<f64>().ok()? * 1024.0) as u32),
            None => least.parse::<u32>().ok(),
        }
    };
    let asked =
        |name: &str| tres.split(',').find_map(|item| item.strip_prefix(name)?.strip_prefix('='));
    let nodes = count(nodes)?.max(1);
    Some(JobSize {
        nodes,
        min_nodes: asked("node").and_then(count).unwrap_or(nodes).clamp(1, nodes),
        cores: count(cores)?,
        min_cores_per_node: count(min_cores).unwrap_or(1).max(1),
        memory_mib: asked("mem")
            .filter(|_| min_memory != "0")
            .and_then(text::mebibytes)
            .unwrap_or(0),
        gpus: asked("gres/gpu").and_then(count).unwrap_or(0),
        exclusive: sharing == "NO",
    })
}
