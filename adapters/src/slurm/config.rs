//! Reads `scontrol show config`.

use std::collections::HashMap;
use std::time::Duration;

use gleaner_policy::snapshot::Passes;
use serde::{Deserialize, Serialize};

use super::text;
use crate::Error;

/// Beyond its interval, the time that a pass of backfill may take.
const BACKFILL_TIME: u64 = 10;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub version: Vec<u32>,
    pub cluster: String,
    pub hides_jobs: bool,
    pub hides_usage: bool,
    pub whole_nodes: bool,
    pub counts_memory: bool,
    pub has_accounts: bool,
    pub enforces_limits: bool,
    pub has_epilog: bool,
    pub preemption: Preemption,
    /// `PreemptMode`, for a QOS that has none of its own.
    pub preempts_by_default: bool,
    pub memory: MemoryCaps,
    /// Absent where no node is ever powered down.
    pub power_saving: Option<PowerSaving>,
    /// In seconds, as in [`Passes`].
    passes: (u64, u64),
}

/// What makes one job preempt another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Preemption {
    #[default]
    Off,
    ByPartition,
    ByQos,
    Unknown,
}

/// In mebibytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryCaps {
    pub node: Option<u64>,
    pub core: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PowerSaving {
    /// In a partition that has no `SuspendTime` of its own.
    pub is_default: bool,
    pub spared_nodes: Vec<String>,
    pub spared_partitions: Vec<String>,
}

impl MemoryCaps {
    pub fn read<'a>(value: impl Fn(&str) -> &'a str) -> Self {
        let cap = |key| value(key).parse().ok().filter(|&most| most > 0);
        Self { node: cap("MaxMemPerNode"), core: cap("MaxMemPerCPU") }
    }
}

/// Whether a job gives way under this `PreemptMode`.
pub fn gives_way(mode: &str) -> bool {
    ["cancel", "requeue", "suspend"].iter().any(|way| mode.to_ascii_lowercase().contains(way))
}

/// Whether a `SuspendTime` is a time, and not a word such as `INFINITE`.
pub fn is_a_time(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

impl Config {
    pub fn parse(output: &[u8]) -> Result<Self, Error> {
        let output = String::from_utf8_lossy(output);
        let pairs = output.lines().filter_map(|line| line.split_once('='));
        let values: HashMap<&str, &str> = pairs.map(|(key, it)| (key.trim(), it.trim())).collect();
        if !values.contains_key("PrivateData") {
            return Err(Error::unreadable("scontrol", "it does not say whether jobs are hidden"));
        }
        let value = |key: &str| values.get(key).copied().filter(|&it| it != "(null)").unwrap_or("");
        let has = |key: &str, word: &str| value(key).to_ascii_lowercase().contains(word);
        let power_saving = PowerSaving {
            is_default: is_a_time(value("SuspendTime")),
            // With a count, only some of the nodes are spared.
            spared_nodes: Some(value("SuspendExcNodes"))
                .filter(|list| !list.contains(':'))
                .and_then(text::hosts)
                .unwrap_or_default(),
            spared_partitions: text::list(value("SuspendExcParts")),
        };
        Ok(Self {
            version: value("SLURM_VERSION")
                .split(['.', '-'])
                .map_while(|it| it.parse().ok())
                .collect(),
            cluster: value("ClusterName").to_owned(),
            hides_jobs: has("PrivateData", "jobs"),
            hides_usage: has("PrivateData", "usage"),
            whole_nodes: has("SelectType", "linear"),
            counts_memory: has("SelectTypeParameters", "memory"),
            has_accounts: has("AccountingStorageType", "slurmdbd"),
            enforces_limits: has("AccountingStorageEnforce", "limits"),
            has_epilog: !value("Epilog").is_empty() || !value("Epilog[0]").is_empty(),
            preemption: match value("PreemptType") {
                "" | "preempt/none" => Preemption::Off,
                "preempt/partition_prio" => Preemption::ByPartition,
                "preempt/qos" => Preemption::ByQos,
                _ => Preemption::Unknown,
            },
            preempts_by_default: gives_way(value("PreemptMode")),
            memory: MemoryCaps::read(value),
            power_saving: (!value("SuspendProgram").is_empty()).then_some(power_saving),
            passes: passes(value("SchedulerParameters"), !has("SchedulerType", "builtin")),
        })
    }

    pub fn is_at_least(&self, version: &[u32]) -> bool {
        self.version[..] >= *version
    }

    pub fn passes(&self) -> Passes {
        let (quick, full) = self.passes;
        Passes { quick: Duration::from_secs(quick), full: Duration::from_secs(full) }
    }
}

fn passes(parameters: &str, has_backfill: bool) -> (u64, u64) {
    let items = || parameters.split(',').map(str::trim);
    let seconds = |key: &str, default: u64| {
        let value = items().find_map(|item| item.strip_prefix(key)?.strip_prefix('='));
        // A negative interval turns that scheduler off.
        value.map_or(Some(default), |value| value.parse::<u16>().ok().map(u64::from))
    };
    let main = seconds("sched_interval", 60);
    let backfill = seconds("bf_interval", 30).filter(|_| has_backfill);
    let full = backfill.or(main).unwrap_or(60) + BACKFILL_TIME;
    let is_prompt = main.is_some() && !items().any(|item| item == "defer");
    let quick = seconds("batch_sched_delay", 3).filter(|_| is_prompt).map_or(full, |it| it + 2);
    (quick, full.max(quick))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schedulers_pace_follows_its_parameters() {
        let cases =
            ["", "bf_continue,bf_interval=300", "defer", "batch_sched_delay=20,bf_interval=-1"];
        assert_eq!(cases.map(|it| passes(it, true)), [(5, 40), (5, 310), (40, 40), (22, 70)]);
    }
}
