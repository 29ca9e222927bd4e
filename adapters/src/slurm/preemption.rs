//! Whose jobs could be preempted because a placeholder outranks them.
//!
//! Slurm decides that before any poll can see it. A placeholder may preempt such a job itself, or
//! hold the idle node without which an owner's job must do so.

use std::collections::{BTreeMap, BTreeSet};

use gleaner_policy::snapshot::{Bar, NodeId};

use super::config::{Preemption, gives_way};
use super::machine::Machine;
use super::site::Site;

/// All that decides whether a job is preempted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class<'a> {
    pub partition: &'a str,
    pub qos: &'a str,
}

impl<'a> Class<'a> {
    /// The partitions or the QOSes whose jobs preempt it. `None` if that is not known.
    fn preemptors(self, site: &'a Site) -> Option<BTreeSet<&'a str>> {
        match site.config.preemption {
            Preemption::Off => Some(BTreeSet::new()),
            Preemption::ByPartition => {
                let own = site.partitions.get(self.partition)?;
                let higher =
                    site.partitions.iter().filter(|(_, it)| own.gives_way && it.tier > own.tier);
                Some(higher.map(|(name, _)| name.as_str()).collect())
            }
            Preemption::ByQos => {
                let mode = &site.accounts.qoses.get(self.qos)?.preempt_mode;
                let gives_way = gives_way(mode) || site.config.preempts_by_default;
                let mut preemptors = BTreeSet::new();
                for (name, qos) in &site.accounts.qoses {
                    let preempts = qos.preempts.as_ref()?.iter().any(|it| it == self.qos);
                    preemptors.extend((gives_way && preempts).then_some(name.as_str()));
                }
                Some(preemptors)
            }
            Preemption::Unknown => None,
        }
    }

    pub fn gives_way_to(self, other: Self, site: &Site) -> bool {
        let name =
            if site.config.preemption == Preemption::ByQos { other.qos } else { other.partition };
        self.preemptors(site).is_some_and(|all| all.contains(name))
    }

    /// The partitions in which a job could preempt one of `other` on these nodes, and not one of
    /// this class.
    fn threats(
        self,
        other: Self,
        nodes: &BTreeSet<NodeId>,
        machine: &Machine,
        site: &Site,
    ) -> Vec<usize> {
        let by_partition = site.config.preemption == Preemption::ByPartition;
        let preemptors = other.preemptors(site).zip(self.preemptors(site));
        let threatens = |partition: &str| match &preemptors {
            Some((theirs, ours)) if by_partition => {
                theirs.contains(partition) && !ours.contains(partition)
            }
            Some((theirs, ours)) => !theirs.is_subset(ours),
            None => {
                self.qos != other.qos
                    || (site.config.preemption != Preemption::ByQos && self != other)
            }
        };
        let overlaps = |pool: usize| machine.pools[pool].iter().any(|node| nodes.contains(node));
        let pools = machine.partitions.iter().enumerate();
        pools.filter(|(pool, it)| threatens(&it.name) && overlaps(*pool)).map(|it| it.0).collect()
    }

    /// The nodes that placeholders of this class must leave free for the sake of other jobs.
    pub fn bars(self, others: &Strangers, machine: &Machine, site: &Site) -> Vec<Bar> {
        let bar = |(&other, nodes): (&Class, &BTreeSet<NodeId>)| {
            let pools = self.threats(other, nodes, machine, site);
            let nodes = BTreeSet::from_iter(pools.iter().flat_map(|&pool| &machine.pools[pool]));
            let (whose, key) = match site.config.preemption {
                Preemption::ByQos => (format!("with the QOS {}", other.qos), "qos"),
                _ => (format!("in {}", other.partition), "partitions"),
            };
            let reason = format!(
                "other people's jobs {whose} could be preempted for want of an idle node; \
                 use the same in `submit.{key}`, or set `risk_preemption`"
            );
            let nodes = Vec::from_iter(nodes.into_iter().copied());
            (!nodes.is_empty()).then_some(Bar { nodes, reason, is_lasting: false })
        };
        others.iter().filter_map(bar).collect()
    }
}

/// Other people's jobs, by the nodes that they have or wait for.
pub type Strangers<'a> = BTreeMap<Class<'a>, BTreeSet<NodeId>>;

/// Every class of job that could be on these nodes.
pub fn imaginable<'a>(
    is_there: impl Fn(NodeId) -> bool,
    machine: &Machine<'a>,
    site: &'a Site,
) -> Strangers<'a> {
    let qoses = match site.config.preemption {
        Preemption::Off => Vec::new(),
        Preemption::ByQos => site.accounts.qoses.keys().map(String::as_str).collect(),
        Preemption::ByPartition | Preemption::Unknown => vec![""],
    };
    let classes = machine.partitions.iter().zip(&machine.pools).flat_map(|(partition, nodes)| {
        let nodes = BTreeSet::from_iter(nodes.iter().copied().filter(|&node| is_there(node)));
        qoses.iter().map(move |qos| (Class { partition: &partition.name, qos }, nodes.clone()))
    });
    classes.collect()
}
