//! Reads the user's associations and the QOSes, with their limits and their use.
//!
//! Neither source is enough alone. `sacctmgr` has no use, and some sites turn it off.
//! `scontrol show assoc_mgr` has no QOS's rank or price, and may hide the accounts above the user's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::text;

/// The columns of `sacctmgr`, each with its name in `assoc_mgr`.
type Columns = [(&'static str, &'static str)];
const COMMON: &Columns = &[
    ("GrpTRES", "GrpTRES"),
    ("GrpTRESMins", "GrpTRESMins"),
    ("GrpTRESRunMins", "GrpTRESRunMins"),
    ("GrpJobs", "GrpJobs"),
    ("GrpSubmitJobs", "GrpSubmitJobs"),
    ("GrpWall", "GrpWall"),
    ("MaxTRES", "MaxTRESPJ"),
    ("MaxTRESPerNode", "MaxTRESPN"),
    ("MaxTRESMins", "MaxTRESMinsPJ"),
    ("MaxWall", "MaxWallPJ"),
];
const OF_ASSOCIATIONS: &Columns = &[("MaxJobs", "MaxJobs"), ("MaxSubmit", "MaxSubmitJobs")];
const OF_QOSES: &Columns = &[
    ("MinTRES", "MinTRESPJ"),
    ("MaxTRESPU", "MaxTRESPU"),
    ("MaxJobsPU", "MaxJobsPU"),
    ("MaxSubmitPU", "MaxSubmitJobsPU"),
    ("MaxTRESPA", "MaxTRESPA"),
    ("MaxJobsPA", "MaxJobsPA"),
    ("MaxSubmitPA", "MaxSubmitJobsPA"),
    ("MaxTRESRunMinsPU", "MaxTRESRunMinsPU"),
    ("MaxTRESRunMinsPA", "MaxTRESRunMinsPA"),
];
/// A chain of accounts that is longer than this is a loop.
const DEEPEST: usize = 32;

/// By keys such as `GrpJobs` and `GrpTRES=cpu`. Times are minutes, and memory is mebibytes.
pub type Figures = BTreeMap<String, u64>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub limits: Figures,
    pub used: Figures,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    parent: String,
    pub ledger: Ledger,
}

/// The user within one account, and perhaps for one partition only.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Association {
    pub account: String,
    partition: String,
    is_default: bool,
    pub qoses: Vec<String>,
    default_qos: String,
    pub ledger: Ledger,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Qos {
    /// Absent where `sacctmgr` has not told.
    pub preempts: Option<Vec<String>>,
    /// Empty if it is the cluster's.
    pub preempt_mode: String,
    pub is_free: bool,
    pub ledger: Ledger,
    /// For the limits on each account.
    pub used_by_account: BTreeMap<String, Figures>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accounts {
    pub associations: Vec<Association>,
    pub accounts: BTreeMap<String, Account>,
    pub qoses: BTreeMap<String, Qos>,
}

/// The arguments of `sacctmgr` for [`Accounts::add_associations`] and [`Accounts::add_qoses`].
pub fn queries(cluster: &str, user: &str) -> [String; 3] {
    let format = |first: &str, own: &Columns| {
        let names = COMMON.iter().chain(own).map(|(column, _)| *column);
        format!("format={first},{}", Vec::from_iter(names).join(","))
    };
    let columns = format("Account,User,Partition,ParentName,QOS,DefaultQOS", OF_ASSOCIATIONS);
    [
        format!("assoc where cluster={cluster} user={user} {columns}"),
        format!("assoc where cluster={cluster} user= {columns}"),
        format!("qos {}", format("Name,Preempt,PreemptMode,UsageFactor", OF_QOSES)),
    ]
}

impl Accounts {
    pub fn add_associations(&mut self, table: &str) {
        for line in table.lines() {
            let cells = Vec::from_iter(line.split('|'));
            let [account, user, partition, parent, qoses, qos, ref limits @ ..] = cells[..] else {
                continue;
            };
            if user.is_empty() {
                self.account(account, parent).add_row(OF_ASSOCIATIONS, limits);
            } else {
                let own = self.association(account, partition);
                (own.qoses, own.default_qos) = (text::list(qoses), qos.to_owned());
                own.ledger.add_row(OF_ASSOCIATIONS, limits);
            }
        }
    }

    pub fn add_qoses(&mut self, table: &str) {
        for line in table.lines() {
            let cells = Vec::from_iter(line.split('|'));
            let [name, preempts, mode, factor, ref limits @ ..] = cells[..] else { continue };
            let qos = self.qoses.entry(name.to_owned()).or_default();
            qos.preempts = Some(text::list(preempts));
            qos.preempt_mode = mode.replace("cluster", "");
            qos.is_free = factor.parse() == Ok(0.0);
            qos.ledger.add_row(OF_QOSES, limits);
        }
    }

    /// From `scontrol --oneliner show assoc_mgr`.
    pub fn add_usage(&mut self, output: &str, uid: u32) {
        let is_user =
            |name: &str| name.rsplit('(').next().map(without_id) == Some(&uid.to_string());
        for line in output.lines() {
            let value = |key| text::value(line, key).unwrap_or_default();
            if line.starts_with("QOS=") {
                let qos = self.qoses.entry(without_id(value("QOS")).to_owned()).or_default();
                let (own, rest) = line.split_once(" Account Limits=").unwrap_or((line, ""));
                let (accounts, users) = rest.split_once(" User Limits=").unwrap_or((rest, ""));
                qos.ledger.add_fields(own);
                for (account, fields) in blocks(accounts) {
                    let mut ledger = Ledger::default();
                    ledger.add_fields(fields);
                    qos.ledger.limits.extend(ledger.limits);
                    qos.used_by_account.insert(account.to_owned(), ledger.used);
                }
                let own = blocks(users).filter(|(user, _)| is_user(user));
                own.for_each(|(_, fields)| qos.ledger.add_fields(fields));
            } else if line.starts_with("ClusterName=") && value("UserName").is_empty() {
                self.account(value("Account"), without_id(value("ParentAccount"))).add_fields(line);
            } else if line.starts_with("ClusterName=") && is_user(value("UserName")) {
                let own = self.association(value("Account"), value("Partition"));
                own.is_default |= value("DefAssoc") == "Yes";
                own.ledger.add_fields(line);
            }
        }
    }

    /// Of the accounts that the user has no part in, keeps only their parents.
    pub fn trim(&mut self) {
        let chains = self.associations.iter().flat_map(|own| self.chain(&own.account));
        let kept = Vec::from_iter(chains.map(|(name, _)| name.to_owned()));
        let others = self.accounts.iter_mut().filter(|(name, _)| !kept.contains(name));
        others.for_each(|(_, account)| account.ledger = Ledger::default());
        for qos in self.qoses.values_mut() {
            qos.used_by_account.retain(|name, _| kept.contains(name));
        }
    }

    /// The one that a job gets. `account` is the one that it names.
    pub fn association_for(&self, account: Option<&str>, partition: &str) -> Option<&Association> {
        let default = || self.associations.iter().max_by_key(|own| own.is_default);
        let account = account.or_else(|| Some(&default()?.account))?;
        let fits = |own: &&Association| {
            own.account.eq_ignore_ascii_case(account) && ["", partition].contains(&&*own.partition)
        };
        self.associations.iter().filter(fits).max_by_key(|own| own.partition.len())
    }

    /// An account and those above it, up to the root.
    pub fn chain(&self, account: &str) -> impl Iterator<Item = (&str, &Account)> + use<'_> {
        let first = self.accounts.get_key_value(account);
        let chain = std::iter::successors(first, |(_, it)| self.accounts.get_key_value(&it.parent));
        chain.take(DEEPEST).map(|(name, account)| (name.as_str(), account))
    }

    fn account(&mut self, name: &str, parent: &str) -> &mut Ledger {
        let account = self.accounts.entry(name.to_owned()).or_default();
        parent.clone_into(&mut account.parent);
        &mut account.ledger
    }

    fn association(&mut self, account: &str, partition: &str) -> &mut Association {
        let all = &mut self.associations;
        let known = all.iter().position(|own| own.account == account && own.partition == partition);
        let place = known.unwrap_or_else(|| {
            let (account, partition) = (account.to_owned(), partition.to_owned());
            all.push(Association { account, partition, ..Association::default() });
            all.len() - 1
        });
        &mut all[place]
    }
}

impl Association {
    /// That of a job which names none.
    pub fn default_qos(&self) -> &str {
        match (&*self.default_qos, &self.qoses[..]) {
            ("", [only]) => only,
            ("", _) => "normal",
            (named, _) => named,
        }
    }
}

impl Ledger {
    fn add_row(&mut self, own: &Columns, cells: &[&str]) {
        COMMON.iter().chain(own).zip(cells).for_each(|((_, key), cell)| self.add(key, cell));
    }

    fn add_fields(&mut self, fields: &str) {
        let is_a_limit = |key: &str| ["Grp", "Max", "MinTRES"].iter().any(|it| key.starts_with(it));
        let pairs = fields.split(' ').filter_map(|field| field.split_once('='));
        pairs.filter(|(key, _)| is_a_limit(key)).for_each(|(key, value)| self.add(key, value));
    }

    /// Reads `20`, `N(3)`, `1-00:00:00` or `cpu=64(8),mem=100G`.
    fn add(&mut self, key: &str, value: &str) {
        for item in value.split(',') {
            let (key, figures) = match item.split_once('=') {
                Some((resource, figures)) => (format!("{key}={resource}"), figures),
                None => (key.to_owned(), item),
            };
            let (limit, used) = figures.split_once('(').unwrap_or((figures, ""));
            let number = |text: &str| match text.contains(':') {
                true => text::time(text).map(|time| time.as_secs() / 60),
                false => text::mebibytes(text),
            };
            self.limits.extend(number(limit).map(|limit| (key.clone(), limit)));
            self.used.extend(number(without_id(used)).map(|used| (key, used)));
        }
    }
}

/// `physics` for `physics(4)`, and `4` for `4)`.
fn without_id(text: &str) -> &str {
    text.split(['(', ')']).next().unwrap_or(text)
}

/// The names and insides of ` physics={…} chemistry={…}`.
fn blocks(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split('}').filter_map(|block| block.trim_start().split_once("={"))
}
