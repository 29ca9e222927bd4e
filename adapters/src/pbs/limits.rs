//! Holds placeholders to the limits of their queue and of the server.

use std::collections::HashMap;

use gleaner_policy::snapshot::{Capacity, Measure, Node, NodeId, Partition};

use nix::unistd::{Group, User};

use super::jobs::Job;
use super::records::{self, Record};
use crate::Settings;
use crate::limits::{SiteLimit, Stake, fit_each_job, lower};

const RESOURCES: [&str; 4] = ["ncpus", "nodect", "mem", "ngpus"];

/// Whose jobs count toward a limit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Whose {
    User,
    Group,
    Project,
    All,
}

/// Each attribute, whether it counts waiting jobs too, and whose. With none, its value says whose.
const ATTRIBUTES: [(&str, bool, Option<Whose>); 13] = [
    ("max_run", false, None),
    ("max_run_res", false, None),
    ("max_queued", true, None),
    ("max_queued_res", true, None),
    ("queued_jobs_threshold", true, None),
    ("max_running", false, Some(Whose::All)),
    ("resources_available", false, Some(Whose::All)),
    ("max_queuable", true, Some(Whose::All)),
    ("max_group_run", false, Some(Whose::Group)),
    ("max_group_res", false, Some(Whose::Group)),
    ("max_user_run", false, Some(Whose::User)),
    ("max_user_res", false, Some(Whose::User)),
    ("max_user_queuable", true, Some(Whose::User)),
];

/// A queue or the server, with the jobs in it.
pub struct Holder<'a> {
    pub name: String,
    pub record: &'a Record,
    /// Those that are shown, but for the placeholders.
    pub jobs: Vec<Job<'a>>,
    pub placeholders: u64,
    pub submitter: &'a Submitter<'a>,
}

/// Whose the placeholders are.
pub struct Submitter<'a> {
    user: &'a str,
    project: &'a str,
    /// Absent unless the arguments name one; it is then the user's own.
    group: Option<&'a str>,
}

impl<'a> Submitter<'a> {
    pub fn new(Settings { user, args, .. }: &'a Settings) -> Self {
        let project = args.windows(2).rfind(|pair| pair[0] == "-P").map(|pair| pair[1].as_str());
        let group = args.iter().rev().find_map(|arg| Some(arg.split_once("group_list=")?.1));
        Self { user, project: project.unwrap_or("_pbs_project_default"), group }
    }

    fn group(&self) -> Option<String> {
        self.group.map(str::to_owned).or_else(|| group_of(self.user))
    }
}

impl Holder<'_> {
    pub fn apply(
        &self,
        partition: &mut Partition,
        (pool, nodes): (&[NodeId], &[Node]),
        limits: &mut Vec<SiteLimit>,
    ) {
        let memory = self.record.get("resources_max.mem").and_then(records::mebibytes);
        lower(&mut partition.max_node_memory_mib, memory);
        let by_node = |partition: &Partition, resource: &str| {
            let mut amounts = vec![0; nodes.len()];
            pool.iter().for_each(|&it| {
                amounts[it] = amount(partition.grant(nodes[it].capacity), resource)
            });
            amounts
        };
        for (resource, value) in self.record.under("resources_max.") {
            if let Some(limit) = number(resource, value).filter(|_| RESOURCES.contains(&resource)) {
                let name = format!("the limit resources_max.{resource}={value} of {}", self.name);
                fit_each_job(partition, (pool, &by_node(partition, resource)), &name, limit);
            }
        }
        for (attribute, counts_waiting, whose) in ATTRIBUTES {
            let resources = RESOURCES.map(|it| (format!("{attribute}.{it}"), Some(it)));
            for (key, resource) in [(attribute.to_owned(), None)].into_iter().chain(resources) {
                let value = self.record.text(&key);
                let entries =
                    whose.map_or_else(|| self.entries(value), |whose| vec![(whose, value)]);
                for (whose, value) in entries {
                    let Some(limit) = number(resource.unwrap_or_default(), value) else { continue };
                    let stake = match whose {
                        _ if counts_waiting => Stake::Refusal,
                        Whose::User => Stake::OwnWait,
                        Whose::Group | Whose::Project | Whose::All => Stake::Wait,
                    };
                    let measure = resource
                        .map_or(Measure::Jobs, |it| Measure::Resources(by_node(partition, it)));
                    let name = format!("the limit {key}={value} of {}", self.name);
                    let used = self.used(whose, counts_waiting, resource);
                    SiteLimit { name, stake, measure, limit, used }.apply(partition, pool, limits);
                }
            }
        }
    }

    /// Of `[o:PBS_ALL=10][u:PBS_GENERIC=2],[u:bob=4]`, the parts that may bind this user.
    fn entries<'v>(&self, value: &'v str) -> Vec<(Whose, &'v str)> {
        let all = value.split(['[', ']']).filter_map(|entry| entry.split_once('='));
        let own = format!("u:{}", self.submitter.user);
        let has_own = all.clone().any(|(whom, _)| whom == own);
        let whose = |whom: &str| match whom.split_once(':')? {
            ("o", _) => Some(Whose::All),
            ("u", name) => {
                (whom == own || (name == "PBS_GENERIC" && !has_own)).then_some(Whose::User)
            }
            ("p", name) => {
                ["PBS_GENERIC", self.submitter.project].contains(&name).then_some(Whose::Project)
            }
            (_, name) => (name == "PBS_GENERIC" || self.submitter.group().as_deref() == Some(name))
                .then_some(Whose::Group),
        };
        all.filter_map(|(whom, limit)| Some((whose(whom)?, limit))).collect()
    }

    fn used(&self, whose: Whose, counts_waiting: bool, resource: Option<&str>) -> u64 {
        let (own_group, mut groups) =
            ((whose == Whose::Group).then(|| self.submitter.group()), HashMap::new());
        let counts = |&&job: &&Job| {
            let is_theirs = match whose {
                Whose::User => job.user() == self.submitter.user,
                Whose::Project => job.0.text("project") == self.submitter.project,
                Whose::Group => {
                    let named = job.0.get("egroup").or(job.0.get("group_list")).map(str::to_owned);
                    let group = named.or_else(|| {
                        groups
                            .entry(job.user().to_owned())
                            .or_insert_with(|| group_of(job.user()))
                            .clone()
                    });
                    group.is_none() || Some(group) == own_group
                }
                Whose::All => true,
            };
            is_theirs && (counts_waiting || job.state() == "R")
        };
        let each = self.jobs.iter().filter(counts).map(|job| match resource {
            Some(it) => number(it, job.0.text(&format!("Resource_List.{it}"))).unwrap_or(0),
            None => 1,
        });
        // The total includes the jobs that are hidden.
        let is_total = whose == Whose::All && counts_waiting && resource.is_none();
        let states = ["Transit", "Queued", "Held", "Waiting", "Running", "Exiting", "Begun"];
        let total = states
            .iter()
            .filter(|_| is_total)
            .filter_map(|it| self.record.count("state_count", it));
        let total: u64 = total.map(u64::from).sum();
        each.fold(0, u64::saturating_add).max(total.saturating_sub(self.placeholders))
    }
}

fn group_of(user: &str) -> Option<String> {
    Some(Group::from_gid(User::from_name(user).ok()??.gid).ok()??.name)
}

fn number(resource: &str, value: &str) -> Option<u64> {
    if resource == "mem" { records::mebibytes(value) } else { value.trim().parse().ok() }
}

fn amount(node: Capacity, resource: &str) -> u64 {
    match resource {
        "ncpus" => node.cores.into(),
        "mem" => node.memory_mib,
        "ngpus" => node.gpus.into(),
        _ => 1,
    }
}
