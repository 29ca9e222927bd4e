//! Reads `scontrol --oneliner show partition`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::config::{MemoryCaps, gives_way, is_a_time};
use super::text;

/// What `sinfo` does not say of a partition.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionSettings {
    pub tier: u32,
    /// To a higher tier, where preemption is by partition.
    pub gives_way: bool,
    pub qos: Option<String>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
    pub memory: MemoryCaps,
    /// Absent if it has no `SuspendTime` of its own.
    pub powers_down: Option<bool>,
    /// By resource, in lower case; for memory, of a mebibyte. With none, each core counts one.
    pub billing: BTreeMap<String, f64>,
    /// No node has jobs of two users.
    #[serde(default)]
    pub parts_users: bool,
    /// Only root, or a job with a reservation, may use it.
    is_special: bool,
    pub is_for_some_groups: bool,
    accounts: Access,
    qoses: Access,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Access {
    /// Empty means all.
    allowed: Vec<String>,
    denied: Vec<String>,
}

impl Access {
    fn new(allowed: &str, denied: &str) -> Self {
        let allowed = if allowed == "ALL" { Vec::new() } else { text::list(allowed) };
        Self { allowed, denied: text::list(denied) }
    }

    fn admits(&self, names: &[&str]) -> bool {
        let names_one = |list: &[String]| list.iter().any(|name| names.contains(&name.as_str()));
        match self.allowed.is_empty() {
            true => !names_one(&self.denied),
            false => names.is_empty() || names_one(&self.allowed),
        }
    }
}

impl PartitionSettings {
    pub fn is_free(&self) -> bool {
        !self.billing.is_empty() && self.billing.values().all(|&weight| weight == 0.0)
    }

    /// `accounts`: the job's and those above it. What is not known is not held against it.
    pub fn admits(&self, accounts: &[&str], qos: Option<&str>) -> bool {
        !self.is_special && self.accounts.admits(accounts) && self.qoses.admits(qos.as_slice())
    }
}

pub fn parse(output: &[u8]) -> BTreeMap<String, PartitionSettings> {
    String::from_utf8_lossy(output).lines().filter_map(row).collect()
}

fn row(line: &str) -> Option<(String, PartitionSettings)> {
    let value = |key: &str| text::value(line, key).unwrap_or_default();
    let weight = |item: &str| {
        let (name, weight) = item.split_once('=')?;
        let number = weight.trim_end_matches(char::is_alphabetic);
        let unit = text::mebibytes(&format!("1{}", &weight[number.len()..]))?.max(1);
        Some((name.to_ascii_lowercase(), number.parse::<f64>().ok()? / unit as f64))
    };
    let settings = PartitionSettings {
        tier: value("PriorityTier").parse().unwrap_or(0),
        gives_way: gives_way(value("PreemptMode")),
        qos: text::value(line, "QoS").filter(|&name| name != "N/A").map(str::to_owned),
        min_nodes: value("MinNodes").parse().unwrap_or(0),
        max_nodes: value("MaxNodes").parse().ok(),
        memory: MemoryCaps::read(value),
        powers_down: text::value(line, "SuspendTime").filter(|&it| it != "GLOBAL").map(is_a_time),
        billing: value("TRESBillingWeights").split(',').filter_map(weight).collect(),
        parts_users: value("ExclusiveUser") == "YES"
            || ["USER", "TOPO"].contains(&value("Exclusive")),
        is_special: value("RootOnly") == "YES" || value("ReqResv") == "YES",
        is_for_some_groups: !["", "ALL"].contains(&value("AllowGroups")),
        accounts: Access::new(value("AllowAccounts"), value("DenyAccounts")),
        qoses: Access::new(value("AllowQos"), value("DenyQos")),
    };
    Some((text::value(line, "PartitionName")?.to_owned(), settings))
}
