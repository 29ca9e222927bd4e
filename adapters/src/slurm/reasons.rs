//! Whether giving nodes back could help a job, going by the reason that Slurm shows.

use gleaner_policy::snapshot::Obstacle;

/// Beginnings of the reasons that no yield can change.
const BEYOND_HELP: [&str; 21] = [
    "Dependency",
    "BeginTime",
    "JobHeld",
    "JobHoldMaxRequeue",
    "job requeued in held state",
    "launch failed requeued held",
    "JobArrayTaskLimit",
    "Licenses",
    "PartitionConfig",
    "PartitionTimeLimit",
    "PartitionNodeLimit",
    "PartitionDown",
    "PartitionInactive",
    "BadConstraints",
    "InvalidAccount",
    "InvalidQOS",
    "AccountNotAllowed",
    "QOSNotAllowed",
    "QOSMin",
    "BurstBuffer",
    "ReqNodeNotAvail, Reserved for maintenance",
];

/// What a job has in common with the placeholders.
#[derive(Debug, Clone, Copy)]
pub struct Shared {
    pub user: bool,
    pub account: bool,
}

pub fn obstacle(reason: &str, shared: Shared) -> Obstacle {
    let has = |part: &str| reason.contains(part);
    let is_limit =
        reason.starts_with("Assoc") || reason.starts_with("QOS") || reason.starts_with("Max");
    let limit_if = |applies| if applies { Obstacle::SharedLimit } else { Obstacle::Other };
    if BEYOND_HELP.iter().any(|start| reason.starts_with(start)) {
        Obstacle::Other
    } else if !is_limit {
        Obstacle::Nodes
    } else if has("PerJob") || has("PerNode") {
        Obstacle::Other
    } else if has("PerUser") || reason.starts_with("AssocMax") {
        limit_if(shared.user)
    } else if has("PerAccount") || reason.starts_with("Assoc") {
        limit_if(shared.user || shared.account)
    } else {
        // A limit on a whole QOS, which may be the placeholders' too.
        Obstacle::SharedLimit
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
            ("SomethingNew", [Nodes, Nodes, Nodes]),
            ("DependencyNeverSatisfied", [Other, Other, Other]),
            ("QOSMaxWallDurationPerJobLimit", [Other, Other, Other]),
            ("QOSMaxJobsPerUserLimit", [Other, Other, SharedLimit]),
            ("AssocGrpCpuLimit", [Other, SharedLimit, SharedLimit]),
            ("MaxCpuPerAccount", [Other, SharedLimit, SharedLimit]),
            ("QOSGrpNodeLimit", [SharedLimit, SharedLimit, SharedLimit]),
        ];
        let strangers_colleagues_ourselves = [(false, false), (false, true), (true, true)];
        for (reason, expected) in cases {
            let found = strangers_colleagues_ourselves
                .map(|(user, account)| obstacle(reason, Shared { user, account }));
            assert_eq!(found, expected, "{reason}");
        }
    }
}
