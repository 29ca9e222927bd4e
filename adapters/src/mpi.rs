//! An ordinary parallel job, as the adapters take it.

/// It goes into the queue at normal priority.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MpiJob {
    /// Letters, digits, `-` and `_`. Cleo and SUPPZ take the script's file name instead.
    pub name: String,
    pub ranks: u32,
    /// Absent if the ranks may lie anywhere.
    pub nodes: Option<u32>,
    /// Cores for each rank.
    pub threads: u32,
    pub minutes: u64,
    /// These three are 0 if nothing is asked.
    pub node_memory_mib: u64,
    pub rank_memory_mib: u64,
    pub node_gpus: u32,
    pub exclusive: bool,
    pub partition: Option<String>,
    pub account: Option<String>,
    /// The system's ids of jobs that must have succeeded.
    pub after: Vec<String>,
    /// Passed on to the submit command.
    pub args: Vec<String>,
    /// A person submits it, and expects it to have their variables.
    pub is_personal: bool,
}

impl MpiJob {
    pub(crate) fn ranks_per_node(&self) -> u32 {
        self.nodes.map_or(1, |nodes| self.ranks.div_ceil(nodes.max(1)))
    }
}

/// A job of the account that is in the queue or running.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnJob {
    pub id: String,
    pub name: String,
}

pub(crate) fn directives(prefix: &str, options: impl IntoIterator<Item = String>) -> String {
    options.into_iter().map(|option| format!("{prefix} {option}\n")).collect()
}
