//! The nodes and the partitions, to which the jobs refer.

use std::collections::{HashMap, HashSet};

use gleaner_policy::snapshot::{NodeId, Partition, PoolId};

use super::nodes::{NodeRow, PartitionRow};
use super::partitions::PartitionSettings;
use super::site::Site;
use super::text;
use crate::Error;
use crate::settings::Offered;

/// Narrowing a pool costs a look at each node, and so many looks are spent on one snapshot.
const MOST_LOOKS: usize = 1 << 20;

#[derive(Default)]
pub struct Machine<'a> {
    pub rows: Vec<&'a NodeRow>,
    ids: HashMap<&'a str, NodeId>,
    pub partitions: Vec<&'a PartitionRow>,
    /// The partitions' nodes in the same order, and then the narrowed pools.
    pub pools: Vec<Vec<NodeId>>,
    narrowed: HashMap<(Option<PoolId>, Wishes<'a>), PoolId>,
}

/// What keeps a job to some of a partition's nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Wishes<'a> {
    pub constraint: &'a str,
    /// Host lists.
    pub excluded: &'a str,
    pub among: &'a str,
    pub gpu_type: &'a str,
}

impl<'a> Machine<'a> {
    pub fn new(rows: &'a [NodeRow]) -> Self {
        let mut machine = Self::default();
        for row in rows {
            let node = *machine.ids.entry(&row.name).or_insert_with(|| {
                machine.rows.push(row);
                machine.rows.len() - 1
            });
            let pool = machine.partition(&row.partition.name).unwrap_or_else(|| {
                machine.partitions.push(&row.partition);
                machine.pools.push(Vec::new());
                machine.pools.len() - 1
            });
            machine.pools[pool].push(node);
        }
        machine
    }

    pub fn partition(&self, name: &str) -> Option<PoolId> {
        self.partitions.iter().position(|partition| partition.name == name)
    }

    pub fn default_partition(&self) -> Option<&'a str> {
        self.partitions.iter().find(|row| row.is_default).map(|row| row.name.as_str())
    }

    /// Nodes that `sinfo` did not show are left out: nothing is taken there.
    pub fn find(&self, list: &str) -> Result<Vec<NodeId>, Error> {
        let unreadable = || Error::unreadable("squeue", format!("the node list {list:?}"));
        let names = text::hosts(list).ok_or_else(unreadable)?;
        Ok(names.iter().filter_map(|name| self.ids.get(name.as_str()).copied()).collect())
    }

    pub fn offered(&self) -> Vec<Offered> {
        let offer = |(pool, row): (PoolId, &&PartitionRow)| {
            let partition = Partition { max_time: row.max_time, ..Partition::new(&row.name, pool) };
            Offered { partition, is_default: row.is_default, is_up: row.is_up }
        };
        self.partitions.iter().enumerate().map(offer).collect()
    }

    /// The first in the queue get pools of their own. Any later job is taken to wish for nothing.
    pub fn can_heed(&self, partition: Option<PoolId>, wishes: Wishes<'a>) -> bool {
        wishes == Wishes::default()
            || self.narrowed.len() * self.rows.len() < MOST_LOOKS
            || self.narrowed.contains_key(&(partition, wishes))
    }

    /// The nodes of a partition that suit a job. A partition that is not known could have any.
    pub fn narrow(&mut self, partition: Option<PoolId>, wishes: Wishes<'a>) -> PoolId {
        let whole = partition.filter(|_| wishes == Wishes::default());
        if let Some(pool) = whole.or_else(|| self.narrowed.get(&(partition, wishes)).copied()) {
            return pool;
        }
        let [excluded, among] = [wishes.excluded, wishes.among]
            .map(|list| HashSet::<NodeId>::from_iter(self.find(list).unwrap_or_default()));
        let gpus = format!("gpu:{}", wishes.gpu_type);
        let suits = |node: &NodeId| {
            let row = self.rows[*node];
            !excluded.contains(node)
                && (among.is_empty() || among.contains(node))
                && (wishes.gpu_type.is_empty() || row.gres.contains_key(&gpus))
                && satisfies(&row.features, wishes.constraint)
        };
        let nodes =
            partition.map_or_else(|| (0..self.rows.len()).collect(), |it| self.pools[it].clone());
        self.pools.push(nodes.into_iter().filter(suits).collect());
        self.narrowed.insert((partition, wishes), self.pools.len() - 1);
        self.pools.len() - 1
    }

    /// By node: how much of one of Slurm's resources a placeholder in the partition has there.
    pub fn amounts(
        &self,
        partition: &Partition,
        settings: &PartitionSettings,
        resource: &str,
    ) -> Vec<u64> {
        let amount = |row: &NodeRow, resource: &str| match resource {
            "node" => 1,
            "cpu" | "billing" => row.capacity.cores.into(),
            "mem" => partition.grant(row.capacity).memory_mib,
            _ => {
                resource.strip_prefix("gres/").and_then(|it| row.gres.get(it)).copied().unwrap_or(0)
            }
        };
        let mut amounts = vec![0; self.rows.len()];
        for &node in &self.pools[partition.pool] {
            let row = self.rows[node];
            let billed =
                settings.billing.iter().map(|(it, weight)| amount(row, it) as f64 * weight);
            amounts[node] = match resource == "billing" && !settings.billing.is_empty() {
                true => billed.sum::<f64>().ceil() as u64,
                false => amount(row, resource),
            };
        }
        amounts
    }

    /// The nodes that would power down if they stood idle, or that cost money while they are up.
    pub fn sleepers(&self, site: &Site) -> Vec<NodeId> {
        let mut sleeps = Vec::from_iter(self.rows.iter().map(|row| row.is_cloud));
        if let Some(saving) = &site.config.power_saving {
            let mut spared = HashSet::<NodeId>::new();
            spared
                .extend(saving.spared_nodes.iter().filter_map(|name| self.ids.get(name.as_str())));
            // The longest time of any of a node's partitions holds.
            let mut own_time = vec![None; self.rows.len()];
            for (row, nodes) in self.partitions.iter().zip(&self.pools) {
                let powers_down = site.partition(&row.name).powers_down;
                spared
                    .extend(nodes.iter().filter(|_| saving.spared_partitions.contains(&row.name)));
                nodes
                    .iter()
                    .for_each(|&node| crate::limits::lower(&mut own_time[node], powers_down));
            }
            for (node, sleeps) in sleeps.iter_mut().enumerate() {
                *sleeps |= own_time[node].unwrap_or(saving.is_default) && !spared.contains(&node);
            }
        }
        (0..sleeps.len()).filter(|&node| sleeps[node]).collect()
    }
}

/// `a&b` and `a|b` are understood, and nothing more involved.
pub fn is_understood(constraint: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || "_-.:=&,|".contains(c);
    constraint.chars().all(is_plain)
        && !(constraint.contains('|') && constraint.contains(['&', ',']))
}

/// Any node could satisfy a constraint that is not understood.
fn satisfies(features: &[String], constraint: &str) -> bool {
    let has = |name: &str| name.is_empty() || features.iter().any(|feature| feature == name);
    !is_understood(constraint) || constraint.split('|').any(|all| all.split(['&', ',']).all(has))
}
