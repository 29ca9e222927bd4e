//! What every adapter is told, and the small things that they all do alike.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gleaner_policy::snapshot::{Condition, Node, NodeId, Partition, Placeholder, PlaceholderState};

use crate::command::Commands;
use crate::{Error, NAME_PREFIX};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// Starts the tag of each of this scavenger's placeholders.
    pub tag_prefix: String,
    /// Where placeholders start and write their logs.
    pub folder: PathBuf,
    /// The login name of the scavenger's account.
    pub user: String,
    /// Empty means the cluster's default partition.
    pub partitions: Vec<String>,
    /// All that the site allows, if it says.
    pub allowed_partitions: Option<Vec<String>>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub args: Vec<String>,
    pub commands: Commands,
    /// Nodes are taken although other people's preemptible jobs may pay for it.
    pub risk_preemption: bool,
    /// Nodes are taken although they would otherwise power down.
    pub keep_awake: bool,
    /// The rest of partly used nodes is taken too, where the site lets jobs share them.
    pub share_nodes: bool,
    /// A file in which what rarely changes is kept from one run to the next.
    pub cache: Option<PathBuf>,
}

/// One of the cluster's partitions.
pub struct Offered {
    pub partition: Partition,
    pub is_default: bool,
    /// It takes jobs and starts them.
    pub is_up: bool,
}

pub fn all_partitions(offered: Vec<Offered>) -> Vec<(Partition, bool)> {
    let with_state =
        |it: Offered| (Partition { is_down: !it.is_up, ..it.partition }, it.is_default);
    offered.into_iter().map(with_state).collect()
}

impl Settings {
    /// The tag of a job, if it is one of this scavenger's placeholders.
    pub(crate) fn own_tag<'a>(&self, user: &str, name: &'a str) -> Option<&'a str> {
        let tag = name.strip_prefix(NAME_PREFIX)?;
        (user == self.user && tag.starts_with(&self.tag_prefix)).then_some(tag)
    }

    /// Where placeholders may go now, the preferred first.
    pub(crate) fn usable(&self, offered: &[Offered]) -> Result<Vec<Partition>, Error> {
        let find = |name: &str| offered.iter().find(|offer| offer.partition.name == name);
        let misconfigured = |problem: String| {
            let known: Vec<&str> = offered.iter().map(|it| it.partition.name.as_str()).collect();
            let advice = format!("set `submit.partitions` to some of: {}", known.join(", "));
            Error::Misconfigured(format!("{problem}; {advice}"))
        };
        let chosen: Vec<&Offered> = match (&self.partitions[..], &self.allowed_partitions) {
            ([], None) => match offered.iter().find(|offer| offer.is_default) {
                Some(default) => vec![default],
                None => return Err(misconfigured("the cluster has no default partition".into())),
            },
            ([], Some(allowed)) => allowed.iter().filter_map(|name| find(name)).collect(),
            (named, allowed) => {
                let is_allowed =
                    |name: &&String| allowed.as_ref().is_none_or(|all| all.contains(name));
                let unknown = |name| misconfigured(format!("there is no partition {name:?}"));
                let named = named.iter().filter(is_allowed);
                named
                    .map(|name| find(name).ok_or_else(|| unknown(name)))
                    .collect::<Result<_, _>>()?
            }
        };
        Ok(chosen.into_iter().filter(|offer| offer.is_up).map(|it| it.partition.clone()).collect())
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub fn minutes(time: Duration) -> u64 {
    time.as_secs() / 60
}

/// A script's folder and its name.
pub fn split_script(script: &Path) -> (&Path, &str) {
    let name = script.file_name().and_then(OsStr::to_str).unwrap_or("job");
    (script.parent().unwrap_or(Path::new(".")), name)
}

/// For a system that does not let a job choose: gives each waiting placeholder `widths` of the
/// nodes that it is likely to get. One that cannot start is thus seen to want an owner's node.
pub fn guess_nodes(placeholders: &mut [Placeholder], widths: &[usize], nodes: &[Node]) {
    let started: Vec<NodeId> = placeholders.iter().flat_map(|own| own.nodes.clone()).collect();
    let mut others: Vec<NodeId> = (0..nodes.len()).filter(|node| !started.contains(node)).collect();
    others
        .sort_by_key(|&node| nodes[node].used.cores > 0 || nodes[node].condition != Condition::Up);
    let mut others = others.into_iter();
    for (own, &width) in placeholders.iter_mut().zip(widths) {
        if own.state == PlaceholderState::Waiting {
            own.nodes = others.by_ref().take(width).collect();
        }
    }
}
