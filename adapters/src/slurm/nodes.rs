//! Reads `sinfo`.

use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_policy::snapshot::{Capacity, Condition};

use super::text;
use crate::Error;

pub const FORMAT: &str = "--Format=NodeList:|,Partition:|,Available:|,StateComplete:|,CPUsState:|,\
                          Memory:|,AllocMem:|,Time:|,OverSubscribe:|,Gres:|,GresUsed:|,Features:";

/// One node in one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeRow {
    pub name: String,
    pub capacity: Capacity,
    pub allocated: Capacity,
    pub condition: Condition,
    /// Backfill keeps it for a waiting job.
    pub is_planned: bool,
    pub is_cloud: bool,
    pub features: Vec<String>,
    pub gres: BTreeMap<String, u64>,
    pub partition: PartitionRow,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartitionRow {
    pub name: String,
    pub is_default: bool,
    pub is_up: bool,
    /// Every job in it gets whole nodes.
    pub exclusive: bool,
    /// Jobs in it are put on cores that others have, without being asked.
    pub shares_cores: bool,
    pub max_time: Option<Duration>,
}

pub fn parse(output: &[u8]) -> Result<Vec<NodeRow>, Error> {
    let unreadable = |cause| Error::Unreadable { command: "sinfo", cause };
    if !output.ends_with(b"\n") {
        return Err(unreadable("it is empty or cut off".into()));
    }
    let output = String::from_utf8_lossy(output);
    output
        .lines()
        .map(|line| row(line).ok_or_else(|| unreadable(format!("the line {line:?}"))))
        .collect()
}

fn row(line: &str) -> Option<NodeRow> {
    let fields: Vec<&str> = line.splitn(12, '|').map(str::trim).collect();
    let [
        name,
        partition,
        available,
        state,
        cores,
        memory,
        used_memory,
        time,
        sharing,
        gres,
        used_gres,
        features,
    ] = fields[..]
    else {
        return None;
    };
    let [used_cores, _, _, cores] = cores.split('/').collect::<Vec<_>>()[..] else { return None };
    let capacity = |cores: &str, memory: &str, gres| {
        Some(Capacity {
            cores: cores.parse().ok()?,
            memory_mib: text::mebibytes(memory)?,
            gpus: text::gres(gres).get("gpu").map_or(Some(0), |&it| it.try_into().ok())?,
        })
    };
    let has_flag = |flag: &str| state.split('+').any(|word| word.eq_ignore_ascii_case(flag));
    Some(NodeRow {
        name: name.to_owned(),
        capacity: capacity(cores, memory, gres)?,
        allocated: capacity(used_cores, used_memory, used_gres)?,
        condition: condition(state),
        is_planned: has_flag("planned"),
        is_cloud: has_flag("cloud"),
        gres: text::gres(gres),
        features: features.split(',').map(str::to_owned).collect(),
        partition: PartitionRow {
            name: partition.trim_end_matches('*').to_owned(),
            is_default: partition.ends_with('*'),
            is_up: available == "up",
            exclusive: sharing == "EXCLUSIVE",
            shares_cores: sharing.starts_with("FORCE") && sharing != "FORCE:1",
            max_time: text::time(time),
        },
    })
}

/// `state` is a base state and its flags, as in `idle+drain`.
fn condition(state: &str) -> Condition {
    const CLOSED: [&str; 11] = [
        "down",
        "drain",
        "fail",
        "error",
        "future",
        "maintenance",
        "reserved",
        "not_responding",
        "invalid_reg",
        "reboot_requested",
        "reboot_issued",
    ];
    const ORDINARY: [&str; 7] =
        ["idle", "mixed", "allocated", "planned", "completing", "cloud", "dynamic_norm"];
    let state = state.to_ascii_lowercase();
    let words: Vec<&str> = state.split('+').collect();
    if words.iter().any(|word| CLOSED.contains(word)) {
        Condition::Closed
    } else if !words.iter().all(|word| ORDINARY.contains(word)) {
        Condition::OwnersOnly
    } else if words.contains(&"completing") {
        Condition::Clearing
    } else {
        Condition::Up
    }
}
