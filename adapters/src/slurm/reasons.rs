//! Whether giving nodes back could help a job, going by the reason that Slurm shows.

use gleaner_policy::snapshot::Obstacle;

/// Beginnings of the reasons that no yield can change.
const BEYOND_HELP: [&str; 12] = [
    "Dependency",
    "BeginTime",
    "JobHeld",
    "JobHoldMaxRequeue",
    "job requeued in held state",
    "launch failed requeued held",
    "JobArrayTaskLimit",
    "Licenses",
    "BadConstraints",
    "InvalidAccount",
    "InvalidQOS",
    "BurstBuffer",
];
/// The same, but they may be true of only one of a job's partitions.
const OF_A_PARTITION: [&str; 8] = [
    "PartitionConfig",
    "PartitionTimeLimit",
    "PartitionNodeLimit",
    "PartitionDown",
    "PartitionInactive",
    "AccountNotAllowed",
    "QOSNotAllowed",
    "QOSMin",
];
/// Those that mean only that it lacks nodes, or its turn.
const ORDINARY: [&str; 4] = ["None", "Priority", "Resources", "Nodes required for job are DOWN"];

/// What a job has in common with the placeholders.
#[derive(Debug, Clone, Copy)]
pub struct Shared {
    pub user: bool,
    pub account: bool,
    pub qos: bool,
}

fn is_among(reason: &str, beginnings: &[&str]) -> bool {
    beginnings.iter().any(|beginning| reason.starts_with(beginning))
}

pub fn is_ordinary(reason: &str) -> bool {
    is_among(reason, &ORDINARY)
}

pub fn is_beyond_help(reason: &str) -> bool {
    is_among(reason, &BEYOND_HELP)
}

/// `partitions`: how many the job may run in.
pub fn obstacle(reason: &str, partitions: usize, shared: Shared) -> Obstacle {
    let has = |part: &str| reason.contains(part);
    let is_shared = if is_beyond_help(reason) {
        return Obstacle::Other;
    } else if is_among(reason, &OF_A_PARTITION) || has("PerJob") || has("PerNode") {
        false
    } else if !is_among(reason, &["Assoc", "QOS"]) && !has("PerAccount") {
        return Obstacle::Nodes;
    } else if has("PerUser") || reason.starts_with("AssocMax") {
        shared.user
    } else if reason.starts_with("Assoc") {
        shared.user || shared.account
    } else if has("PerAccount") {
        shared.qos && shared.account
    } else {
        shared.qos
    };
    match is_shared {
        true => Obstacle::SharedLimit,
        false if partitions > 1 => Obstacle::Nodes,
        false => Obstacle::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_demand_only_if_placeholders_count_toward_it() {
        use Obstacle::{Nodes, Other, SharedLimit};
        let cases = [
            ("Resources", [Nodes, Nodes, Nodes]),
            ("MaxPoweredUpNodes", [Nodes, Nodes, Nodes]),
            ("SomethingNew", [Nodes, Nodes, Nodes]),
            ("DependencyNeverSatisfied", [Other, Other, Other]),
            ("QOSMaxWallDurationPerJobLimit", [Other, Other, Other]),
            ("QOSMaxJobsPerUserLimit", [Other, Other, SharedLimit]),
            ("AssocGrpCpuLimit", [Other, SharedLimit, SharedLimit]),
            ("MaxCpuPerAccount", [Other, SharedLimit, SharedLimit]),
            ("ReqNodeNotAvail, Reserved for maintenance", [Nodes, Nodes, Nodes]),
            ("QOSGrpNodeLimit", [Other, SharedLimit, SharedLimit]),
        ];
        let strangers_colleagues_ourselves = [(false, false), (false, true), (true, true)];
        for (reason, expected) in cases {
            let found = strangers_colleagues_ourselves
                .map(|(user, account)| obstacle(reason, 1, Shared { user, account, qos: account }));
            assert_eq!(found, expected, "{reason}");
        }
    }

    #[test]
    fn what_holds_a_job_in_one_partition_may_not_hold_it_in_another() {
        let stranger = Shared { user: false, account: false, qos: false };
        for reason in ["PartitionTimeLimit", "QOSMaxJobsPerUserLimit"] {
            let found = [1, 2].map(|partitions| obstacle(reason, partitions, stranger));
            assert_eq!(found, [Obstacle::Other, Obstacle::Nodes]);
        }
    }
}
