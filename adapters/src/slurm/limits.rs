//! Holds placeholders to the limits of their partition, their accounts and their QOSes.
//!
//! Slurm lets some limits override others. Here all of them bind, since what a placeholder uses
//! counts toward each, and could hold up a job for which it is not overridden.

use std::time::Duration;

use gleaner_policy::snapshot::{
    Limit, Measure, NodeId, Partition, Parts, Placeholder, PlaceholderState,
};

use super::accounts::{Account, Association, Figures};
use super::machine::Machine;
use super::partitions::PartitionSettings;
use super::site::Site;
use crate::Settings;
use crate::limits::{SiteLimit, Stake, bar, fit_each_job, lower};

const ROOT: &str = "root";
/// By default, spent minutes are added up this often.
const USAGE_LAG: Duration = Duration::from_secs(300);

/// The account and the QOS that a placeholder gets in one partition.
pub struct Standing<'a> {
    site: &'a Site,
    pub partition: &'a str,
    pub association: Option<&'a Association>,
    pub qos: Option<&'a str>,
}

/// One of those whose limits bind a placeholder.
struct Holder<'a> {
    name: String,
    limits: &'a Figures,
    /// The first that has a figure counts.
    used: Vec<&'a Figures>,
    kind: HolderKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HolderKind {
    User,
    Account,
    Qos,
}

impl<'a> Standing<'a> {
    pub fn new(site: &'a Site, settings: &'a Settings, partition: &'a str) -> Self {
        let seen = site.assigned(settings, partition);
        let option = |name: &str| settings.args.iter().rev().find_map(|arg| arg.strip_prefix(name));
        let account = option("--account=").or(settings.account.as_deref());
        let account = seen.map(|it| it.account.as_str()).or(account);
        let association = site.accounts.association_for(account, partition);
        let qos = seen.map(|it| it.qos.as_str()).or(option("--qos=")).or(settings.qos.as_deref());
        Self {
            site,
            partition,
            association,
            qos: qos.or(association.map(Association::default_qos)),
        }
    }

    /// Its account and those above it.
    pub fn accounts(&self) -> Vec<&'a str> {
        let chain = self.association.iter().flat_map(|own| self.site.accounts.chain(&own.account));
        let own = self.association.map(|own| own.account.as_str());
        own.into_iter().chain(chain.map(|(name, _)| name).skip(1)).collect()
    }

    /// Whether a limit that it counts toward could also bind a job of this account.
    pub fn could_share_an_account_with(&self, account: &str) -> bool {
        let (ours, theirs) = (self.accounts(), Vec::from_iter(self.site.accounts.chain(account)));
        let is_shared = |(name, it): &(&str, &Account)| {
            ours.contains(name) && it.ledger.limits.keys().any(|key| key.starts_with("Grp"))
        };
        let are_known = ours.last() == Some(&ROOT) && theirs.last().is_some_and(|it| it.0 == ROOT);
        !are_known || ours.first() == Some(&account) || theirs.iter().any(is_shared)
    }

    /// Its own and its partition's.
    pub fn qoses(&self) -> Vec<&'a str> {
        let of_partition =
            self.site.partitions.get(self.partition).and_then(|it| it.qos.as_deref());
        self.qos.into_iter().chain(of_partition).collect()
    }

    fn holders(&self) -> Vec<Holder<'a>> {
        let (accounts, mut holders) = (&self.site.accounts, Vec::new());
        let Some(own) = self.association.filter(|_| self.site.config.enforces_limits) else {
            return holders;
        };
        let (name, limits, used) =
            ("your association".into(), &own.ledger.limits, &own.ledger.used);
        holders.push(Holder { name, limits, used: vec![used], kind: HolderKind::User });
        holders.extend(accounts.chain(&own.account).map(|(name, account)| Holder {
            name: format!("the account {name}"),
            limits: &account.ledger.limits,
            // Where its use is hidden, it is at least the user's own.
            used: vec![&account.ledger.used, used],
            kind: HolderKind::Account,
        }));
        let qoses = self.qoses().into_iter().filter_map(|name| accounts.qoses.get_key_value(name));
        holders.extend(qoses.map(|(name, qos)| {
            Holder {
                name: format!("the QOS {name}"),
                limits: &qos.ledger.limits,
                used: [&qos.ledger.used]
                    .into_iter()
                    .chain(qos.used_by_account.get(&own.account))
                    .collect(),
                kind: HolderKind::Qos,
            }
        }));
        holders
    }

    /// Fits the partition to the limits on each job, and adds the others to `limits`.
    pub fn apply(&self, partition: &mut Partition, machine: &Machine, limits: &mut Vec<SiteLimit>) {
        let (nodes, holders) = (&machine.pools[partition.pool], self.holders());
        let settings = self.site.partition(self.partition);
        self.apply_own_settings(partition, &settings, nodes);
        for key in ["MaxTRESPJ=mem", "MaxTRESPN=mem"] {
            let caps = holders.iter().filter_map(|holder| holder.limits.get(key).copied());
            lower(&mut partition.max_node_memory_mib, caps.min());
        }
        let is_free =
            self.qos.and_then(|it| self.site.accounts.qoses.get(it)).is_some_and(|it| it.is_free);
        for (holder, (key, &limit)) in
            holders.iter().flat_map(|it| it.limits.iter().map(move |limit| (it, limit)))
        {
            let (kind, resource) = key.split_once('=').unwrap_or((key, "node"));
            let name = format!("the limit {key}={limit} of {}", holder.name);
            // An account's limits on each job or user are only defaults, which the user's inherit.
            if holder.kind == HolderKind::Account && !kind.starts_with("Grp") {
                continue;
            }
            let by_node = machine.amounts(partition, &settings, resource);
            let Some((stake, measure)) = counted(kind, holder.kind, &by_node) else {
                fit(partition, (nodes, &by_node), (kind, resource, limit), &name);
                continue;
            };
            let used = holder.used.iter().find_map(|used| used.get(key)).copied().unwrap_or(0);
            if !(is_free && matches!(measure, Measure::Minutes(_))) {
                SiteLimit { name, stake, measure, limit, used }.apply(partition, nodes, limits);
            }
        }
    }

    fn apply_own_settings(
        &self,
        partition: &mut Partition,
        settings: &PartitionSettings,
        nodes: &[NodeId],
    ) {
        let name = self.partition;
        let has_own_cap = settings.memory != Default::default();
        let memory = if has_own_cap { settings.memory } else { self.site.config.memory };
        (partition.max_node_memory_mib, partition.max_core_memory_mib) = (memory.node, memory.core);
        (partition.min_nodes, partition.max_nodes) = (settings.min_nodes, settings.max_nodes);
        if !settings.admits(&self.accounts(), self.qos) {
            let reason = format!(
                "{name} does not admit this account or QOS; see `submit` in the scavenger's file"
            );
            bar(partition, nodes.iter().copied(), reason);
        }
    }
}

/// For a limit on all jobs together: what is at stake, and what is counted.
fn counted(kind: &str, holder: HolderKind, by_node: &[u64]) -> Option<(Stake, Measure)> {
    let is_own = holder == HolderKind::User || kind.ends_with("PU");
    let wait = if is_own { Stake::OwnWait } else { Stake::Wait };
    Some(match kind.trim_end_matches("PU").trim_end_matches("PA") {
        "GrpTRES" | "MaxTRES" => (wait, Measure::Resources(by_node.to_vec())),
        "GrpTRESRunMins" | "MaxTRESRunMins" => (wait, Measure::Minutes(by_node.to_vec())),
        "GrpTRESMins" | "GrpWall" => (Stake::Allocation, Measure::Minutes(by_node.to_vec())),
        "GrpJobs" | "MaxJobs" => (wait, Measure::Jobs),
        "GrpSubmitJobs" | "MaxSubmitJobs" => (Stake::Refusal, Measure::Jobs),
        _ => return None,
    })
}

/// For a limit on each job.
fn fit(
    partition: &mut Partition,
    (nodes, by_node): (&[NodeId], &[u64]),
    (kind, resource, limit): (&str, &str, u64),
    name: &str,
) {
    let minutes = |count: u64| Duration::from_secs(count.saturating_mul(60));
    let barred = |is_barred: fn(&u64, &u64) -> bool| {
        nodes.iter().copied().filter(move |&node| is_barred(&by_node[node], &limit))
    };
    match kind {
        "MaxWallPJ" => lower(&mut partition.max_time, Some(minutes(limit))),
        "MaxTRESPJ" => fit_each_job(partition, (nodes, by_node), name, limit),
        "MaxTRESPN" => {
            bar(partition, barred(u64::gt), format!("a whole node is more than {name} allows"))
        }
        "MinTRESPJ" => {
            let count = limit.try_into().unwrap_or(u32::MAX);
            match (&mut partition.parts, resource) {
                (Some(Parts { least, .. }), "cpu") => least.cores = least.cores.max(count),
                (Some(Parts { least, .. }), "mem") => {
                    least.memory_mib = least.memory_mib.max(limit)
                }
                (Some(Parts { least, .. }), "gres/gpu") => least.gpus = least.gpus.max(count),
                (_, "node") => {}
                (parts, _) => *parts = None,
            }
            bar(partition, barred(u64::lt), format!("one node is less than {name} asks for"))
        }
        "MaxTRESMinsPJ" => {
            let largest = nodes.iter().map(|&node| by_node[node]).max().unwrap_or(0);
            let longest = limit.checked_div(largest).map(minutes);
            lower(&mut partition.max_time, longest);
            lower(&mut partition.max_nodes, longest.map(|_| 1));
        }
        _ => {}
    }
}

/// The placeholders' part of a limit whose use, as Slurm counts it, includes theirs.
pub fn share(limit: SiteLimit, placeholders: &[Placeholder]) -> Limit {
    let SiteLimit { stake, ref measure, used, .. } = limit;
    let is_counted = |own: &&Placeholder| match own.state {
        PlaceholderState::Running => true,
        PlaceholderState::Waiting => stake == Stake::Refusal,
        PlaceholderState::Leaving => false,
    };
    let own = placeholders.iter().filter(is_counted).map(|own| match stake {
        Stake::Allocation => measure.of(&own.nodes, USAGE_LAG),
        _ => measure.of(&own.nodes, own.time_left),
    });
    let own = own.fold(0, u64::saturating_add);
    let used = match stake {
        // What they have spent stays spent, and the latest of it may not be counted yet.
        Stake::Allocation => used.saturating_add(own),
        _ => used.saturating_sub(own),
    };
    SiteLimit { used, ..limit }.share()
}
