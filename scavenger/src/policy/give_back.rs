//! Which placeholders to end.

use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_adapters::{Condition, Placeholder, PlaceholderState};
use gleaner_link::cluster::Demand;

use super::cluster::{Cluster, Cost};
use super::forecast::Forecast;
use super::memory::{ARRIVAL_TIME, Memory, Own, Phase, WAITING_TIME, work_of};
use super::{Action, Deed, Now, Settings};

/// The placeholders to end, by tag, each with its reason.
type Reasons<'a> = BTreeMap<&'a str, String>;

pub fn actions(
    cluster: &Cluster,
    forecast: &Forecast,
    limit: usize,
    demand: Option<&Demand>,
    settings: &Settings,
    memory: &mut Memory,
    now: Now,
) -> Vec<Action> {
    let staying = || {
        cluster.snapshot.placeholders.iter().filter(|own| own.state != PlaceholderState::Leaving)
    };
    let mut reasons = Reasons::new();
    for placeholder in staying() {
        let reason = (settings.off.clone())
            .or_else(|| in_the_way(placeholder, cluster, forecast))
            .or_else(|| useless(placeholder, demand, memory, now.clock));
        reasons.extend(reason.map(|reason| (placeholder.tag.as_str(), reason)));
    }
    keep_within_limits(cluster, forecast, limit, settings, memory, &mut reasons);

    let is_waiting = |placeholder: &&Placeholder| placeholder.state == PlaceholderState::Waiting;
    if forecast.awaits_our_nodes {
        for placeholder in staying().filter(is_waiting) {
            reasons
                .entry(&placeholder.tag)
                .or_insert_with(|| "it could take a node that is being given back".into());
        }
    }
    let ended = reasons
        .into_iter()
        .filter_map(|(tag, reason)| end(memory.placeholders.get_mut(tag)?, reason));
    withdrawals_first(ended.collect())
}

/// From memory alone. Those past their time limit are left out: their ids may be others' by now.
pub fn everything(memory: &mut Memory, reason: &str) -> Vec<Action> {
    let held = |own: &&mut Own| {
        matches!(own.phase, Phase::Waiting | Phase::Running) && !own.time_left.is_zero()
    };
    withdrawals_first(
        memory
            .placeholders
            .values_mut()
            .filter(held)
            .filter_map(|own| end(own, reason.into()))
            .collect(),
    )
}

fn end(own: &mut Own, reason: String) -> Option<Action> {
    let (job, nodes) = (own.job.clone()?, own.nodes.clone());
    own.given_back = true;
    let deed = if own.phase == Phase::Waiting {
        Deed::Withdraw { job, nodes }
    } else {
        Deed::Yield { job, nodes }
    };
    Some(Action { deed, reason })
}

fn withdrawals_first(mut actions: Vec<Action>) -> Vec<Action> {
    actions.sort_by_key(|action| !matches!(action.deed, Deed::Withdraw { .. }));
    actions
}

fn in_the_way(placeholder: &Placeholder, cluster: &Cluster, forecast: &Forecast) -> Option<String> {
    placeholder.nodes.iter().find_map(|&node| match forecast.claims[node] {
        Some(claim) => Some(claim.to_string()),
        None if cluster.snapshot.nodes[node].condition == Condition::Closed => {
            Some("the node is being drained or is reserved".into())
        }
        None => (placeholder.state == PlaceholderState::Waiting
            && cluster.cost[node] == Cost::Shared)
            .then(|| "an owner job has got the node".into()),
    })
}

fn useless(
    placeholder: &Placeholder,
    demand: Option<&Demand>,
    memory: &mut Memory,
    now: Duration,
) -> Option<String> {
    let own = memory.placeholders.get(&placeholder.tag)?.clone();
    let work = work_of(demand, &placeholder.tag);
    let nothing_waits = demand.is_some_and(|demand| demand.waiting.is_empty());
    Some(if own.given_back {
        "it was cancelled and is still there".into()
    } else if nothing_waits && work.is_some_and(|work| work.units == 0) {
        "there is no work for it".into()
    } else if own.phase == Phase::Waiting && now >= own.since + WAITING_TIME {
        memory.pause_nodes(&own.nodes, now);
        "the scheduler has not started it".into()
    } else if now >= own.since + ARRIVAL_TIME
        && work.is_some_and(|work| !work.arrived)
        && !own.worked
    {
        memory.came_to_nothing(&placeholder.tag, &own, "never reached the server", now);
        "its worker has not reached the server".into()
    } else {
        return None;
    })
}

/// Ends the placeholders with the least unsaved work until every limit holds.
fn keep_within_limits<'a>(
    cluster: &Cluster<'a>,
    forecast: &Forecast,
    limit: usize,
    settings: &Settings,
    memory: &Memory,
    reasons: &mut Reasons<'a>,
) {
    let stays = |own: &&Placeholder| {
        own.state != PlaceholderState::Leaving && !reasons.contains_key(own.tag.as_str())
    };
    let mut kept: Vec<&Placeholder> = cluster.snapshot.placeholders.iter().filter(stays).collect();
    kept.sort_by_key(|own| own.nodes.iter().map(|&node| cluster.cost[node]).max());

    let let_go = |node: usize| {
        cluster.holder[node].is_some_and(|holder| reasons.contains_key(holder.tag.as_str()))
    };
    let is_free = |&node: &usize| {
        forecast.claims[node].is_none()
            && (matches!(cluster.cost[node], Cost::Idle | Cost::Freed) || let_go(node))
    };
    let mut free = cluster.usable().into_iter().filter(is_free).count();
    let (mut jobs, mut nodes) = (kept.len(), kept.iter().map(|own| own.nodes.len()).sum::<usize>());
    for placeholder in kept {
        let reason = if memory.spending.core_seconds_left(settings.budget) <= 0.0 {
            "the budget is spent".to_owned()
        } else if nodes > limit {
            format!("the limit is now {limit} nodes")
        } else if jobs > settings.max_jobs as usize {
            format!("`max_jobs` is {}", settings.max_jobs)
        } else if free < settings.keep_free as usize {
            format!("`keep_free` is {}", settings.keep_free)
        } else {
            return;
        };
        reasons.insert(&placeholder.tag, reason);
        (jobs, nodes, free) =
            (jobs - 1, nodes - placeholder.nodes.len(), free + placeholder.nodes.len());
    }
}
