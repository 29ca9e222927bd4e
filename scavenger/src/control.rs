//! What a person asks of the scavenger, beside its loop: a plan, its status, and an end to its runs.

use gleaner_adapters::BatchSystem;
use gleaner_policy::Action;
use gleaner_protocol::cluster::{ByState, Demand, NodeState, Payload};
use gleaner_protocol::outlook::Reading;
use serde::Serialize;

use crate::boinc::BoincFolders;
use crate::config::Config;
use crate::state::lock::{self, Lock};
use crate::state::{Note, StateFolder, log};
use crate::{Error, about, run};

#[derive(Debug, Serialize)]
pub struct Plan {
    pub nodes: Vec<PlannedNode>,
    pub actions: Vec<Action>,
    /// Why no more nodes would be taken.
    pub hindrance: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct PlannedNode {
    pub name: String,
    pub state: NodeState,
}

/// What the scavenger would do now if there were work. Changes nothing.
pub async fn plan(
    batch: &mut dyn BatchSystem,
    config: &Config,
    folder: &StateFolder,
) -> Result<Plan, Error> {
    config.check_boinc_keys()?;
    let (snapshot, saved) = (batch.poll().await?, folder.load());
    let (mut settings, now) = (config.policy(folder, batch.abilities()), run::now(saved.clock()));
    settings.off = settings.off.or(saved.fault);
    let is_for_boinc = config.server.is_none() && config.boinc.is_some();
    let payload = if is_for_boinc { Payload::Boinc } else { Payload::Units };
    let demand = Demand::plenty(payload);
    let decision = gleaner_policy::decide(&snapshot, Some(&demand), &settings, saved.policy, now);
    let nodes = snapshot.nodes.iter().zip(gleaner_policy::node_states(&snapshot));
    let nodes = nodes.map(|(node, state)| PlannedNode { name: node.name.clone(), state }).collect();
    Ok(Plan {
        nodes,
        actions: decision.actions,
        hindrance: decision.hindrance.map(|it| it.to_string()),
    })
}

#[derive(Debug, Serialize)]
pub struct Status {
    pub stopped: bool,
    /// The run that holds the lock, as `process 123 on login1`.
    pub running: Option<String>,
    /// Absent if the last poll was on another host, or there has been none.
    pub seconds_since_poll: Option<u64>,
    pub nodes: ByState,
    pub hindrance: Option<String>,
    pub period: String,
    pub core_hours_spent: f64,
    pub core_hours_budget: Option<f64>,
    /// Harvest and held time over all the months.
    pub measured: Option<Reading>,
    pub measured_by_month: Vec<Reading>,
    /// What leaving workers wrote that the server does not have yet.
    pub unsent_parcels: usize,
    /// Those that their projects have not had back. Absent with no `[boinc]`.
    pub boinc_tasks: Option<u64>,
    pub cron_error: Option<String>,
    pub recent_actions: Vec<String>,
}

pub fn status(config: &Config, folder: &StateFolder) -> Result<Status, Error> {
    let saved = folder.load();
    let boinc_folders =
        config.boinc.as_ref().map(|_| BoincFolders::read(&folder.shared().boinc())).transpose();
    Ok(Status {
        stopped: folder.is_stopped(),
        running: lock::holder(&folder.lock()).map(|holder| holder.to_string()),
        seconds_since_poll: saved.age().map(|age| age.as_secs()),
        nodes: saved.profile.nodes,
        hindrance: saved.fault.clone().or(config.site.off()).or(saved.profile.hindrance),
        period: saved.policy.spending.period,
        core_hours_spent: saved.policy.spending.core_seconds / 3600.0,
        core_hours_budget: config.budget.map(|budget| budget.core_hours),
        measured: saved.meter.total(),
        measured_by_month: saved.meter.by_month(),
        unsent_parcels: folder.shared().spool().list().map_err(about(folder.root()))?.len(),
        boinc_tasks: boinc_folders
            .map_err(about(folder.shared().boinc()))?
            .as_ref()
            .map(BoincFolders::unfinished_tasks),
        cron_error: log::last_line(&folder.cron_output())
            .filter(|line| line.starts_with(log::ERROR)),
        recent_actions: saved.recent.iter().map(Note::to_string).collect(),
    })
}

/// Ends the run that holds the lock, and those that wait for it.
pub fn end_runs(folder: &StateFolder) -> Result<(), Error> {
    Lock::close(&folder.lock()).map_err(about(folder.lock()))
}
