//! Which placeholders to end.

use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_protocol::cluster::Demand;

use crate::claims::Claims;
use crate::cluster::{Cluster, Usage};
use crate::headroom::Headroom;
use crate::placeholder::{Known, Phase, TrackedPlaceholder};
use crate::snapshot::{NodeId, Placeholder, PlaceholderState, Remark};
use crate::state::{ARRIVAL_TIME, PolicyState};
use crate::{Action, ActionKind, Settings};

/// The placeholders to end, by tag, each with its reason.
type Reasons<'a> = BTreeMap<&'a str, String>;

/// `known` goes with the snapshot's placeholders, and `limit` is the most nodes that may be held now.
pub fn actions(
    (cluster, claims): (&Cluster, &Claims),
    (known, limit): (&[Known], usize),
    demand: Option<&Demand>,
    settings: &Settings,
    state: &mut PolicyState,
) -> Vec<Action> {
    let placeholders = cluster.snapshot.placeholders.iter().zip(known);
    let mut reasons = Reasons::new();
    for (placeholder, own) in placeholders.filter(|(it, _)| it.state != PlaceholderState::Leaving) {
        let reason = (settings.off.clone())
            .or_else(|| useless(placeholder, own, demand, state))
            .or_else(|| in_the_way(placeholder, cluster, claims))
            .or_else(|| too_late(placeholder, cluster, state));
        reasons.extend(reason.map(|reason| (placeholder.tag.as_str(), reason)));
    }
    keep_within_limits((cluster, claims), limit, settings, state, &mut reasons);

    let now = state.clock();
    let ended = reasons.into_iter().filter_map(|(tag, reason)| {
        end(state.placeholders.get_mut(tag)?, tag, reason, settings, now)
    });
    withdrawals_first(ended.collect())
}

/// From the state alone.
pub fn everything(state: &mut PolicyState, reason: &str, settings: &Settings) -> Vec<Action> {
    let now = state.clock();
    let held = state.placeholders.iter_mut().filter(|(_, own)| own.should_be_there());
    withdrawals_first(
        held.filter_map(|(tag, own)| end(own, tag, reason.into(), settings, now)).collect(),
    )
}

pub fn end(
    own: &mut TrackedPlaceholder,
    tag: &str,
    reason: String,
    settings: &Settings,
    now: Duration,
) -> Option<Action> {
    let (job, nodes) = (own.job.clone()?, own.nodes.clone());
    let is_first = !std::mem::replace(&mut own.given_back, true);
    let kind = match settings.notice {
        _ if own.phase == Phase::Waiting => ActionKind::Withdraw { job, nodes },
        Some(notice) if is_first => {
            own.cancel_at = Some(now + notice);
            ActionKind::Yield { job, asked: Some(tag.to_owned()), nodes }
        }
        _ if own.cancel_at.is_some_and(|deadline| now < deadline) => return None,
        _ => ActionKind::Yield { job, asked: None, nodes },
    };
    Some(Action { kind, reason })
}

fn withdrawals_first(mut actions: Vec<Action>) -> Vec<Action> {
    actions.sort_by_key(|action| !matches!(action.kind, ActionKind::Withdraw { .. }));
    actions
}

fn in_the_way(placeholder: &Placeholder, cluster: &Cluster, claims: &Claims) -> Option<String> {
    if let Some(Remark::MustLeave(reason)) = &placeholder.remark {
        return Some(reason.clone());
    }
    placeholder.nodes.iter().find_map(|&node| match claims.now[node] {
        Some(claim) => Some(claim.to_string()),
        None if !cluster.is_open(node) => Some("the node is being drained or is reserved".into()),
        None if !cluster.stays_open(node, placeholder.time_left) => {
            Some("it would run into a reservation or maintenance".into())
        }
        None => None,
    })
}

/// For one that waits for what another job has got meanwhile.
fn too_late(
    placeholder: &Placeholder,
    cluster: &Cluster,
    state: &mut PolicyState,
) -> Option<String> {
    let is_gone = |&&node: &&NodeId| match placeholder.part {
        Some(part) => !cluster.rest(node).covers(part),
        None => matches!(cluster.usage[node], Usage::Full | Usage::Owned | Usage::Held),
    };
    let is_waiting = placeholder.state == PlaceholderState::Waiting;
    let node = *is_waiting.then_some(&placeholder.nodes)?.iter().find(is_gone)?;
    if placeholder.part.is_some() {
        // The site may have enlarged the request, and would do so at every poll.
        state.back_off_from(&[cluster.name(node).to_owned()], false, state.clock());
    }
    Some("another job has got the node".into())
}

fn useless(
    placeholder @ Placeholder { tag, remark, .. }: &Placeholder,
    own: &Known,
    demand: Option<&Demand>,
    state: &mut PolicyState,
) -> Option<String> {
    let (is_waiting, now) = (placeholder.state == PlaceholderState::Waiting, state.clock());
    let nothing_waits = demand.is_some_and(|demand| !demand.has_work(own.payload));
    let never_arrived = own.work.is_some_and(|work| !work.arrived) && !own.worked;
    Some(if own.given_back {
        "it was given back and is still there".into()
    } else if nothing_waits && own.work.is_some_and(|work| work.units == 0) {
        "there is no work for it".into()
    } else if is_waiting && now >= own.since + state.waiting_time {
        state.back_off_from(&state.placeholders.get(tag)?.nodes.clone(), false, now);
        match remark {
            Some(Remark::Waits(reason)) => format!("the scheduler has not started it ({reason})"),
            _ => "the scheduler has not started it".into(),
        }
    } else if never_arrived && now >= own.since + ARRIVAL_TIME {
        state.came_to_nothing(
            tag,
            &state.placeholders.get(tag)?.clone(),
            "never reached the server",
            now,
        );
        "its worker has not reached the server".into()
    } else {
        return None;
    })
}

/// Ends waiting placeholders, and then those with the least unsaved work, until every limit holds.
fn keep_within_limits<'a>(
    (cluster, claims): (&Cluster<'a>, &Claims),
    limit: usize,
    settings: &Settings,
    state: &PolicyState,
    reasons: &mut Reasons<'a>,
) {
    let (going, kept): (Vec<&Placeholder>, Vec<_>) = cluster
        .waiting()
        .chain(cluster.held.iter().copied())
        .partition(|own| reasons.contains_key(own.tag.as_str()));

    let unheld = |&&node: &&NodeId| matches!(cluster.usage[node], Usage::Idle | Usage::Freed);
    let freed = going.iter().flat_map(|own| {
        let has_started = own.state == PlaceholderState::Running;
        own.nodes.iter().filter(move |&&node| has_started || cluster.usage[node] == Usage::Wanted)
    });
    let is_unowned = |&&node: &&NodeId| cluster.snapshot.nodes[node].used.cores == 0;
    let free = cluster.unheld_and_held().0.iter().filter(unheld).chain(freed).filter(is_unowned);
    let free = free.filter(|&&node| cluster.is_usable(node) && !claims.is_for_a_job(node));
    let mut free = free.take(settings.keep_free as usize).count();
    let (mut jobs, mut nodes) = (kept.len(), kept.iter().map(|own| own.nodes.len()).sum::<usize>());
    let mut headroom = Headroom::beside(&cluster.snapshot.limits, kept.iter().copied());
    for placeholder in kept {
        let frees = || placeholder.nodes.iter().filter(is_unowned).count();
        let reason = if state.spending.core_seconds_left(settings.budget) <= 0.0 {
            "the budget is spent".to_owned()
        } else if nodes > limit {
            format!("the limit is now {limit} nodes")
        } else if jobs > settings.max_jobs as usize {
            format!("`max_jobs` is {}", settings.max_jobs)
        } else if free < settings.keep_free as usize && frees() > 0 {
            format!("`keep_free` is {}", settings.keep_free)
        } else if let Some(limit) = headroom.exceeded_by(placeholder) {
            format!("others need room under {}", limit.name)
        } else {
            continue;
        };
        headroom.give_back(placeholder);
        reasons.insert(&placeholder.tag, reason);
        (jobs, nodes, free) = (jobs - 1, nodes - placeholder.nodes.len(), free + frees());
    }
}
