//! Where placeholders do the least harm at this site, and what harm remains.

use gleaner_policy::snapshot::Partition;

use super::accounts::Association;
use super::assemble::View;
use super::config::Preemption;
use super::preemption::Class;
use crate::{Risk, Survey};

const BY_PARTITION: &str = "\
# In slurm.conf. Every other partition needs a higher PriorityTier, and PreemptMode=OFF
# unless its own jobs should be preemptible too.
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=scavenge Nodes=ALL PriorityTier=0 PreemptMode=CANCEL GraceTime=10 TRESBillingWeights=CPU=0
# The user then sets `submit.partitions = [\"scavenge\"]`.
";

impl View<'_> {
    pub fn survey(&self) -> Survey {
        let (qos, mut survey) = (self.safest_qos(), Survey::default());
        survey.qos = qos.map(str::to_owned);
        survey.partitions = self.safest_partitions(qos);
        // A partition that does not exist is `check`'s to report.
        let (partitions, limits) = self.usable(&[]).unwrap_or_default();
        survey.risks = partitions.iter().flat_map(|it| self.risks_in(it, &survey)).collect();
        survey.risks.dedup();
        survey.risks.extend(self.risks_of_the_site(!limits.is_empty()));
        survey.guide = self.guide(&survey);
        survey
    }

    /// Lower is safer: placeholders outrank nobody, give way to ordinary jobs, and cost nothing.
    fn harm(&self, class: Class) -> (bool, bool, bool) {
        let site = &self.observed.site;
        let is_free = site.partition(class.partition).is_free()
            || site.accounts.qoses.get(class.qos).is_some_and(|qos| qos.is_free);
        let first = self.machine.partitions.first().map(|it| it.name.as_str());
        let partition = self.machine.default_partition().or(first).unwrap_or_default();
        let own = self.standing(partition).association.map(Association::default_qos);
        let mut ordinary = own.into_iter().chain(["normal"]).map(|qos| Class { partition, qos });
        (self.could_outrank(class), !ordinary.any(|it| class.gives_way_to(it, site)), !is_free)
    }

    fn admits(&self, Class { partition, qos }: Class) -> bool {
        let settings = self.observed.site.partition(partition);
        let accounts = self.standing(partition).accounts();
        settings.admits(&accounts, Some(qos).filter(|qos| !qos.is_empty()))
            && !settings.is_for_some_groups
            && settings.min_nodes <= 1
            && self
                .settings
                .allowed_partitions
                .as_ref()
                .is_none_or(|all| all.iter().any(|it| it == partition))
    }

    fn partition_names(&self) -> impl Iterator<Item = &str> {
        self.machine.partitions.iter().filter(|it| it.is_up).map(|it| it.name.as_str())
    }

    /// Absent if the user's default is as safe as any.
    fn safest_qos(&self) -> Option<&str> {
        let own = self.partition_names().find_map(|name| self.standing(name).association)?;
        let harm = |qos: &str| {
            let classes = self.partition_names().map(|partition| Class { partition, qos });
            classes.filter(|&class| self.admits(class)).map(|class| self.harm(class)).min()
        };
        let qoses = own.qoses.iter().map(String::as_str).filter(|qos| harm(qos).is_some());
        let safest = qoses.min_by_key(|qos| (harm(qos), *qos != own.default_qos()))?;
        (safest != own.default_qos()).then_some(safest)
    }

    /// Empty if the default partition is as safe as any.
    fn safest_partitions(&self, qos: Option<&str>) -> Vec<String> {
        let class = |partition| Class { partition, qos: qos.unwrap_or(self.class(partition).qos) };
        let open = self.partition_names().map(class).filter(|&class| self.admits(class));
        let open = Vec::from_iter(open.map(|class| (self.harm(class), class.partition)));
        let least = open.iter().map(|(harm, _)| *harm).min();
        let safest = open.iter().filter(|(harm, _)| Some(*harm) == least).map(|(_, name)| *name);
        let is_default = |name: &str| self.machine.default_partition() == Some(name);
        let is_special = least.is_some_and(|(_, stays, costs)| !stays || !costs);
        match is_special && !safest.clone().any(is_default) {
            true => safest.map(str::to_owned).collect(),
            false => Vec::new(),
        }
    }

    fn risks_in(&self, Partition { name, pool, .. }: &Partition, safest: &Survey) -> Vec<Risk> {
        let (site, (outranks, stays, _)) = (&self.observed.site, self.harm(self.class(name)));
        let safer = match (&safest.qos, &safest.partitions[..]) {
            (Some(qos), _) if self.settings.qos.as_ref() != Some(qos) => {
                format!("set `submit.qos = {qos:?}`")
            }
            (_, all @ [_, ..]) if !all.contains(name) => {
                format!("set `submit.partitions = {all:?}`")
            }
            _ => "give the site the output of `gleaner scavenger site-guide`".to_owned(),
        };
        let overlaps = |other: usize| {
            self.machine.pools[other].iter().any(|it| self.machine.pools[*pool].contains(it))
        };
        let others = self.machine.partitions.iter().enumerate();
        let mut lower =
            others.filter(|(_, it)| site.partition(&it.name).tier < site.partition(name).tier);
        let lower = lower.find(|(other, _)| overlaps(*other)).map(|(_, it)| &it.name);
        let details = [
            outranks.then(|| match self.settings.risk_preemption {
                true => format!("placeholders in {name} can get other people's jobs preempted"),
                false => format!("placeholders in {name} outrank preemptible jobs, so it takes no nodes while such jobs are near"),
            }),
            lower.filter(|_| !outranks).map(|lower| format!("{name} has a higher tier than {lower}, so a placeholder can start before a job that waits there")),
            stays.then(|| format!("placeholders in {name} do not give way to ordinary jobs, so owners wait for a poll and a yield")),
        ];
        details.into_iter().flatten().map(|detail| Risk { detail, fix: safer.clone() }).collect()
    }

    fn risks_of_the_site(&self, shares_limits: bool) -> Vec<Risk> {
        let site = &self.observed.site;
        let risk = |detail: &str, fix: &str| Risk { detail: detail.into(), fix: fix.into() };
        let risks = [
            site.database_error.as_ref().map(|error| {
                let detail = format!("some limits and the ranks of QOSes may be unknown: {error}");
                risk(&detail, "set `commands.sacctmgr`, or a `max_nodes` well under the account's limits")
            }),
            (shares_limits && site.config.hides_usage).then(|| {
                let detail = "the site hides what others have used of the account's limits";
                risk(detail, "set a `budget` and a `max_jobs` that your group can spare")
            }),
            site.config.has_epilog.then(|| {
                let detail = "the site runs an epilog after each job, and an owner waits for it at each yield";
                risk(detail, "ask the site how long it takes; `keep_free` leaves some nodes ready")
            }),
        ];
        risks.into_iter().flatten().collect()
    }

    fn guide(&self, safest: &Survey) -> String {
        let site = &self.observed.site;
        let first = safest.partitions.first().map(String::as_str);
        let partition = first.or(self.machine.default_partition()).unwrap_or_default();
        let qos = safest.qos.as_deref().unwrap_or(self.class(partition).qos);
        if let (false, false, _) = self.harm(Class { partition, qos }) {
            let qos =
                safest.qos.as_ref().map_or(String::new(), |qos| format!(" with the QOS {qos}"));
            return format!(
                "# Slurm needs no change: jobs in {partition}{qos} are preemptible, and Gleaner can use that.\n"
            );
        }
        if site.config.preemption != Preemption::ByQos {
            return BY_PARTITION.to_owned();
        }
        let others = site.accounts.qoses.keys().filter(|&name| name != "scavenge");
        let (others, user) =
            (Vec::from_iter(others.map(String::as_str)).join(","), &self.settings.user);
        format!(
            "# A free QOS that every other one preempts.\n\
             sacctmgr add qos scavenge Priority=0 UsageFactor=0 PreemptMode=CANCEL GraceTime=10\n\
             sacctmgr modify qos {others} set Preempt+=scavenge\n\
             sacctmgr modify user {user} set QOS+=scavenge\n\
             # The user then sets `submit.qos = \"scavenge\"`.\n"
        )
    }
}
