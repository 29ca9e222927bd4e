//! What a person asks of the scavenger, beside its loop: a plan, its status, and to stop.

use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_adapters::BatchSystem;
use gleaner_policy::snapshot::PlaceholderState;
use gleaner_policy::{Action, PolicyState};
use gleaner_protocol::cluster::{
    ByState, ClusterReport, Demand, NodeState, Payload, PlaceholderPhase,
};
use gleaner_protocol::outlook::Reading;
use gleaner_workunits::{counted, invalid};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use crate::boinc::BoincFolders;
use crate::config::Config;
use crate::run::server_sync;
use crate::run::spool_relay::SpoolRelay;
use crate::state::lock::{self, Lock};
use crate::state::{Note, StateFolder, log};
use crate::{Error, about, placeholder, run};

/// Beyond `grace`, how long placeholders get to leave the queue.
const LEAVING_TIME: Duration = Duration::from_secs(60);
const RELAY_TIME: Duration = Duration::from_secs(60);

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
    let (settings, now) = (config.policy(folder, batch.abilities()), run::now(saved.clock()));
    let payload = if config.is_for_boinc_alone() { Payload::Boinc } else { Payload::Units };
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
        running: lock::holder(&folder.lock()),
        seconds_since_poll: saved.age().map(|age| age.as_secs()),
        nodes: saved.profile.nodes,
        hindrance: saved.profile.hindrance,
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

/// Cancels every placeholder, waits until they have gone, and sends on what their workers left.
/// It needs no lock, since giving back is always safe. Gives how many there were.
pub async fn give_all_back(
    batch: &mut dyn BatchSystem,
    config: &Config,
    folder: &StateFolder,
) -> Result<usize, Error> {
    log::FILE.get_or_init(|| folder.log());
    let give_up = Instant::now() + config.grace.duration() + LEAVING_TIME;
    let cancel_at = Instant::now() + config.notice(batch.abilities()).unwrap_or_default();
    let mut ended = BTreeMap::new();
    loop {
        let mut placeholders = batch.poll().await?.placeholders;
        if placeholders.is_empty() {
            break;
        }
        if Instant::now() > give_up {
            let ids: Vec<_> = placeholders.into_iter().map(|placeholder| placeholder.id).collect();
            return Err(invalid!(
                "these jobs were cancelled but are still there: {}",
                ids.join(", ")
            )
            .into());
        }
        ended.extend(
            placeholders
                .iter()
                .filter_map(|own| Some((own.tag.parse().ok()?, PlaceholderPhase::Yielded))),
        );
        placeholders.retain(|own| match own.state {
            PlaceholderState::Running if Instant::now() < cancel_at => {
                placeholder::ask_to_stop(folder, &own.tag).is_err()
            }
            state => state != PlaceholderState::Leaving,
        });
        placeholders.sort_by_key(|placeholder| placeholder.state != PlaceholderState::Waiting);
        let ids: Vec<_> = placeholders.into_iter().map(|placeholder| placeholder.id).collect();
        if !ids.is_empty() {
            batch.cancel(&ids).await?;
        }
        sleep(config.poll.duration().min(Duration::from_secs(1))).await;
    }

    let count = ended.len();
    if count > 0 {
        tracing::info!(
            "yield every node ({}): the scavenger is ending",
            counted(count, "placeholder")
        );
    }
    folder.tidy(&PolicyState::default());
    if config.server.is_none() {
        return Ok(count);
    }
    let mut profile = folder.load().profile;
    profile.nodes.idle += std::mem::take(&mut profile.nodes.placeholder);
    profile.hindrance = Some("the scavenger is stopped".into());
    profile.platform = config.platform();
    let mut report =
        ClusterReport { projects: config.projects.clone(), profile, placeholders: ended };
    let send = async {
        let client = config.client()?;
        let relay = SpoolRelay::new(client.clone(), folder.shared().spool());
        relay.empty().await?;
        server_sync::keep_leases(&mut report, relay.senders().await.map_err(about(folder.root()))?);
        Ok::<_, Error>(client.demand(&report).await?)
    };
    match timeout(RELAY_TIME, send).await {
        Ok(Ok(_)) => {}
        Ok(Err(error)) => {
            tracing::warn!("what the workers left stays in the spool for the next run: {error}")
        }
        Err(_) => {
            tracing::warn!("some of what the workers left stays in the spool for the next run")
        }
    }
    Ok(count)
}
