//! Reads `squeue`.
//!
//! Slurm prints a job's name, folder and account raw, with any pipes and newlines. So the fields
//! that users control come first, at fixed widths in bytes, and are never searched for separators.

use std::time::Duration;

use gleaner_policy::snapshot::{Capacity, digest};

use super::config::Config;
use super::text;
use crate::{Error, NAME_PREFIX, Settings};

const NAME_WIDTH: usize = 32;
const TEXT_WIDTH: usize = 48;
/// The options that Gleaner does not model, each with what it shows for a job that has not set it.
const UNSET: [(&str, &str); 18] = [
    ("Sockets", "*"),
    ("Cores", "*"),
    ("Threads", "*"),
    ("NTPerCore", "N/A"),
    ("NTPerSocket", "N/A"),
    ("HetJobID", "N/A"),
    ("Contiguous", "0"),
    ("Licenses", "(null)"),
    ("MinTmpDisk", "0"),
    ("CoreSpec", "N/A"),
    ("ReqSwitch", "0"),
    ("Network", "(null)"),
    ("Reboot", "0"),
    ("tres-per-job", "N/A"),
    ("tres-per-socket", "N/A"),
    ("tres-per-task", "N/A"),
    ("cpus-per-tres", "N/A"),
    ("mem-per-tres", "N/A"),
];
const UNSET_WIDTH: usize = 8;
const PLAIN_FIELDS: [&str; 27] = [
    "JobID",
    "ArrayTaskID",
    "UserID",
    "State",
    "Partition",
    "QOS",
    "NumNodes",
    "MaxNodes",
    "NumCPUs",
    "MinCpus",
    "MinMemory",
    "OverSubscribe",
    "tres-alloc",
    "TimeUsed",
    "TimeLeft",
    "MinTime",
    "PriorityLong",
    "Nice",
    "NodeList",
    "ReqNodes",
    "Reservation",
    "EligibleTime",
    "LastSchedEval",
    "PreemptTime",
    "StartTime",
    "EndTime",
    "Reason",
];

/// How `squeue` is asked and read at one site.
#[derive(Clone, Copy)]
pub struct Layout<'a> {
    folder: &'a str,
    /// Since 26.05, `OverSubscribe` no longer says whether a job has whole nodes.
    has_exclusive: bool,
}

impl<'a> Layout<'a> {
    /// `folder` is the one for placeholders.
    pub fn new(folder: &'a str, config: &Config) -> Self {
        Self { folder, has_exclusive: config.is_at_least(&[26, 5]) }
    }

    /// One byte more than the folder has, to tell it from a longer path that starts alike.
    fn texts(self) -> [(&'static str, usize); 5] {
        [
            ("Name", NAME_WIDTH),
            ("WorkDir", self.folder.len() + 1),
            ("Account", TEXT_WIDTH),
            ("Feature", TEXT_WIDTH),
            ("tres-per-node", TEXT_WIDTH),
        ]
    }

    pub fn format(self) -> String {
        let fixed = self.texts().into_iter().chain(UNSET.map(|(field, _)| (field, UNSET_WIDTH)));
        let fixed = fixed.map(|(field, width)| format!("{field}:{width}|"));
        let plain = PLAIN_FIELDS.iter().map(|&field| match field {
            "OverSubscribe" if self.has_exclusive => "Exclusive:|".to_owned(),
            field => format!("{field}:|"),
        });
        format!("--Format={}", fixed.chain(plain).collect::<Vec<_>>().join(","))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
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
    pub qos: String,
    /// These two are absent if they are too long to show.
    pub features: Option<String>,
    pub gres: Option<String>,
    /// It sets none of the options that Gleaner does not model.
    pub is_usual: bool,
    /// The digest of those options.
    pub oddities: u64,
    pub reservation: Option<String>,
    pub is_preempted: bool,
    /// From when it may start, on the controller's clock. Absent while it is held or dependent.
    pub eligible: Option<u64>,
    /// When the scheduler last looked at it, on the same clock.
    pub evaluated: Option<u64>,
    /// As it was or is planned, on the same clock.
    pub starts: Option<u64>,
    pub ends: Option<u64>,
    pub elapsed: Duration,
    pub time_left: Option<Duration>,
    /// The shortest time limit that it accepts, if that is not its own.
    pub min_time: Option<Duration>,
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
    /// For each node or for each core; `squeue` does not say which.
    pub min_memory_mib: u64,
    pub gpus: u32,
    pub sharing: Sharing,
}

/// Whether a job shares its nodes with other jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Yes,
    Never,
    /// With some, such as its own user's.
    Unknown,
}

impl JobRow {
    pub fn is_own(&self, settings: &Settings, user: u32) -> bool {
        self.user == user
            && self.in_folder
            && settings.own_tag(&settings.user, &self.name).is_some()
    }

    /// What a placeholder has of each node, if other jobs may share them.
    pub fn part(&self) -> Option<Capacity> {
        let JobSize { nodes, cores, memory_mib, gpus, sharing, .. } = self.size;
        let asked = self.gres.as_deref().and_then(text::gpus_asked).map_or(0, |(_, count)| count);
        let each = Capacity {
            cores: cores / nodes,
            memory_mib: memory_mib / u64::from(nodes),
            gpus: asked.max(gpus / nodes),
        };
        (sharing != Sharing::Never).then_some(each)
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

/// Adds the whole rows at the start of `output`, and gives how many bytes they had.
pub fn add_whole_rows(rows: &mut Vec<JobRow>, output: &[u8], layout: Layout) -> usize {
    let mut rest = output;
    while let Some((row, after)) = row(rest, layout) {
        rows.push(row);
        rest = after;
    }
    output.len() - rest.len()
}

/// `rows`: those that came before this output.
pub fn parse(mut rows: Vec<JobRow>, output: &[u8], layout: Layout) -> Result<Vec<JobRow>, Error> {
    if add_whole_rows(&mut rows, output, layout) == output.len() {
        return Ok(rows);
    }
    let cause = format!("row {} is cut off or has an unknown form", rows.len() + 1);
    Err(Error::Unreadable { command: "squeue", cause })
}

fn row<'a>(mut rest: &'a [u8], layout: Layout) -> Option<(JobRow, &'a [u8])> {
    let mut fixed = |width| {
        let (field, after) = rest.split_at_checked(width)?;
        rest = after.strip_prefix(b"|")?;
        Some(String::from_utf8_lossy(field).trim_end_matches(' ').to_owned())
    };
    let [name, work_dir, account, features, gres] = layout.texts().map(|(_, width)| fixed(width));
    let options = UNSET.iter().map(|_| fixed(UNSET_WIDTH)).collect::<Option<Vec<_>>>()?;
    let (line, rest) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')?);
    let line = String::from_utf8_lossy(line.strip_suffix(b"|")?);
    let fields: Vec<&str> = line.splitn(PLAIN_FIELDS.len(), '|').collect();
    let [
        id,
        tasks,
        user,
        state,
        partitions,
        qos,
        size @ ..,
        elapsed,
        time_left,
        min_time,
        priority,
        nice,
        nodes,
        required,
        reservation,
        eligible,
        evaluated,
        preempted,
        starts,
        ends,
        reason,
    ] = <[&str; PLAIN_FIELDS.len()]>::try_from(fields).ok()?;
    let whole = |text: String| (text.len() < TEXT_WIDTH).then(|| text.replace("(null)", ""));
    let row = JobRow {
        id: id.parse::<u32>().ok()?.to_string(),
        name: name?,
        in_folder: work_dir? == layout.folder,
        user: user.parse().ok()?,
        account: account?,
        state: job_state(state, nodes),
        reason: reason.to_owned(),
        priority: priority.parse().ok()?,
        nice: nice.parse().ok()?,
        tasks: text::array(tasks),
        partitions: partitions.split(',').map(str::to_owned).collect(),
        qos: qos.replace("(null)", ""),
        features: whole(features?),
        gres: whole(gres?),
        is_usual: options.iter().zip(UNSET).all(is_unset),
        oddities: digest((&options, reservation)),
        reservation: (!["", "(null)"].contains(&reservation)).then(|| reservation.to_owned()),
        is_preempted: preempted.parse::<u64>().is_ok_and(|time| time > 0),
        starts: starts.parse().ok(),
        ends: ends.parse().ok(),
        min_time: text::time(min_time).filter(|time| !time.is_zero()),
        eligible: (eligible != "N/A").then(|| eligible.parse().unwrap_or(0)),
        evaluated: evaluated.parse().ok(),
        elapsed: text::time(elapsed).unwrap_or_default(),
        time_left: text::time(time_left),
        nodes: nodes.to_owned(),
        required: required.to_owned(),
        size: job_size(size, layout)?,
    };
    Some((row, &rest[1..]))
}

/// Since 23.11, `--cpus-per-task` also shows as `cpu=4`. It is counted among the job's cores.
fn is_unset((value, (field, unset)): (&String, (&str, &str))) -> bool {
    let is_cores = |count: &str| field == "tres-per-task" && count.parse::<u16>().is_ok();
    value == unset || value.strip_prefix("cpu").and_then(|rest| rest.get(1..)).is_some_and(is_cores)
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

fn job_size(
    [nodes, max_nodes, cores, min_cores, min_memory, sharing, tres]: [&str; 7],
    layout: Layout,
) -> Option<JobSize> {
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
        nodes: nodes.max(count(max_nodes).unwrap_or(0)),
        min_nodes: asked("node").and_then(count).unwrap_or(nodes).clamp(1, nodes),
        cores: count(cores)?,
        min_cores_per_node: count(min_cores).unwrap_or(1).max(1),
        memory_mib: asked("mem")
            .filter(|_| min_memory != "0")
            .and_then(text::mebibytes)
            .unwrap_or(0),
        gpus: asked("gres/gpu").and_then(count).unwrap_or(0),
        min_memory_mib: text::mebibytes(min_memory).unwrap_or(0),
        sharing: match (layout.has_exclusive, sharing) {
            (true, "NO") | (false, "OK" | "YES") => Sharing::Yes,
            (true, "NODE") | (false, "NO") => Sharing::Never,
            _ => Sharing::Unknown,
        },
    })
}
