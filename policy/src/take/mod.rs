//! Which idle nodes and parts of nodes to take, and for how long.

mod allowance;
mod taker;
#[cfg(test)]
mod tests;
mod vacancies;

use std::cmp::Reverse;

use gleaner_protocol::cluster::{Demand, Payload, WaitingUnits};
use gleaner_workunits::Span;

use self::allowance::Allowance;
pub use self::taker::time_for;
use self::taker::{Groups, Shape, Taker, may_use};
use self::vacancies::Vacancies;
use crate::claims::Claims;
use crate::cluster::{Cluster, Usage};
use crate::placeholder::{Phase, TrackedPlaceholder};
use crate::profile::resources;
use crate::shares::Shares;
use crate::snapshot::{NodeId, Partition, Remark};
use crate::state::PolicyState;
use crate::{Action, ActionKind, Hindrance, MINUTE, Settings, Unused, give_back, widths};

#[derive(Default)]
pub struct Taken {
    pub actions: Vec<Action>,
    pub hindrance: Option<Hindrance>,
    pub unused: Unused,
}

/// `limit` is the most nodes that may be held now.
pub fn actions<'a>(
    (cluster, claims): (&Cluster<'a>, Claims<'a>),
    limit: usize,
    demand: Option<&Demand>,
    settings: &Settings,
    state: &mut PolicyState,
) -> Taken {
    let nothing = |hindrance| Taken { hindrance, ..Taken::default() };
    let last_failure = state
        .last_failure
        .as_ref()
        .map(|last_failure| Hindrance::BackingOff(last_failure.cause.clone()));
    let demand = match (&settings.off, demand) {
        (Some(off), _) => return nothing(Some(Hindrance::Off(off.clone()))),
        (None, None) => return nothing(Some(Hindrance::NoAnswer)),
        (None, Some(demand)) if demand.waiting.is_empty() => {
            let notice = demand.notice.clone().map(Hindrance::Notice);
            return nothing(notice.or(last_failure.filter(|_| state.is_boinc_backing_off())));
        }
        _ if state.clock() < state.backoff.until => return nothing(last_failure),
        (None, Some(demand)) => demand,
    };

    let mut vacancies = Vacancies::new(cluster, &claims, state);
    if demand.waiting.iter().any(|units| units.unbroken_time() > Span::ZERO) {
        vacancies.put_the_quietest_first(cluster, &claims);
    }
    vacancies.put_the_failed_last(cluster, state);
    let allowed = Allowance::new(state, &vacancies, limit, cluster.snapshot, settings);
    let mut taker = Taker::new((cluster, claims), &vacancies, demand, settings, state);
    let too_few = taker.take_all(&vacancies, &allowed, state);
    let groups = std::mem::take(&mut taker.groups);
    let mut actions = submissions(cluster, groups, allowed.jobs, settings, state);
    if actions.is_empty() {
        actions.extend(make_room(&taker.unserved, (taker.shares, demand.weight), settings, state));
    }

    let is_short_of_nodes = actions.is_empty() && taker.unserved.iter().any(|it| it.count > 0);
    let hindrance = is_short_of_nodes.then(|| match vacancies.count() {
        0 => why_none_is_idle((cluster, &taker.claims), demand, state),
        _ => why_none_is_taken(&taker, &vacancies, allowed, too_few),
    });
    let unused = vacancies.unused_after(&actions, taker.too_brief);
    Taken { actions, hindrance: last_failure.or(hindrance), unused }
}

/// The held placeholders that this poll has found no fault with.
pub fn releases(cluster: &Cluster, state: &PolicyState) -> Vec<Action> {
    let held = cluster.waiting().filter(|own| own.remark == Some(Remark::Held));
    let releases = held.filter_map(|own| {
        let nodes = state.placeholders.get(&own.tag).filter(|it| !it.given_back)?.nodes.clone();
        let kind = ActionKind::Release { job: own.id.clone(), nodes };
        Some(Action { kind, reason: "no preemptible job has come".into() })
    });
    releases.collect()
}

/// Shares the jobs out among the groups, the largest first.
fn submissions(
    cluster: &Cluster,
    groups: Groups,
    mut jobs: usize,
    settings: &Settings,
    state: &mut PolicyState,
) -> Vec<Action> {
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(shape, nodes)| Reverse(nodes.len() * shape.each.cores as usize));
    groups.truncate(jobs);
    let mut nodes_left: usize = groups.iter().map(|(_, nodes)| nodes.len()).sum();
    let (mut actions, held) = (Vec::new(), cluster.unheld_and_held().1.len() + nodes_left);
    for (later_groups, (shape, nodes)) in (0..groups.len()).rev().zip(groups) {
        let share = (jobs * nodes.len()).div_ceil(nodes_left).min(jobs - later_groups);
        let share = share.min(widths::enough_jobs(nodes.len(), held));
        let mut names = nodes.iter().map(|&node| cluster.name(node).to_owned());
        let partition = &cluster.snapshot.partitions[shape.partition];
        let widest = partition.max_nodes.map_or(usize::MAX, |most| most.max(1) as usize);
        for width in widths::mix_within(nodes.len(), share, partition.narrowest(), widest) {
            let nodes: Vec<String> = names.by_ref().take(width).collect();
            let Shape { payload, each, is_part, time, .. } = shape;
            let mut own =
                TrackedPlaceholder::new(nodes.clone(), resources(each), time, state.clock());
            own.payload = payload;
            let tag = state.add(own, &settings.tag_prefix);
            let (partition, time) = (partition.name.clone(), time.into());
            let kind = ActionKind::Submit { tag, nodes, each, is_part, partition, time, payload };
            actions.push(Action { kind, reason: shape.reason() });
            jobs -= 1;
        }
        nodes_left -= nodes.len();
    }
    actions
}

/// Ends a BOINC placeholder whose node, if it were idle, would go to waiting units. `shares`
/// count the time that placeholders have left.
fn make_room(
    unserved: &[WaitingUnits],
    (shares, units_weight): (Shares, f64),
    settings: &Settings,
    state: &mut PolicyState,
) -> Option<Action> {
    let now = state.clock();
    let is_beyond_its_share = |own: &TrackedPlaceholder| {
        let mut shares = shares;
        shares.charge(Payload::Boinc, -own.time_left.as_secs_f64() * own.cores());
        shares.order(units_weight, settings.boinc_weight)[0] == Payload::Units
    };
    let could_use = |own: &TrackedPlaceholder, units: &WaitingUnits| {
        let is_in_time = time_for(units, settings.max_placeholder_time, settings) <= own.time_left;
        let fits = own.each.fits(units.need) > 0 && own.nodes.iter().all(|it| may_use(units, it));
        units.payload == Payload::Units && units.count > 0 && is_in_time && fits
    };
    let may_end = now >= state.room_backoff.until && state.backoff.failures == 0;
    let (tag, own) = state.placeholders.iter_mut().find(|(_, own)| {
        (own.payload, own.phase, own.given_back) == (Payload::Boinc, Phase::Running, false)
            && may_end
            && is_beyond_its_share(own)
            && unserved.iter().any(|units| could_use(own, units))
    })?;
    state.room_backoff.grow(MINUTE, now);
    give_back::end(own, tag, "units wait, and BOINC has had its share".into(), settings, now)
}

fn why_none_is_idle(
    (cluster, claims): (&Cluster, &Claims),
    demand: &Demand,
    state: &PolicyState,
) -> Hindrance {
    let mut idle =
        cluster.unheld_and_held().0.iter().filter(|&&node| cluster.usage[node] == Usage::Idle);
    let why = |&node: &NodeId| {
        let mut bars = cluster.snapshot.partitions.iter().flat_map(|it| it.bars_on(node));
        let claim = claims.now[node].filter(|_| cluster.is_usable(node));
        claim.map(|claim| claim.to_string()).or_else(|| Some(bars.next()?.reason.clone()))
    };
    if let Some(reason) = idle.clone().filter(|&&node| !claims.is_for_a_job(node)).find_map(why) {
        return Hindrance::LeftFree(reason);
    }
    let boinc_holds_some = state.phases_of(Payload::Boinc).next().is_some() && demand.weight > 0.0;
    match !boinc_holds_some && (idle.next().is_some() || cluster.waiting().next().is_some()) {
        true => Hindrance::NoneLeft,
        false => Hindrance::NoIdleNode { boinc_holds_some },
    }
}

/// `too_few`: a partition for whose narrowest job there were not enough nodes.
fn why_none_is_taken(
    taker: &Taker,
    vacancies: &Vacancies,
    allowed: Allowance,
    too_few: Option<&Partition>,
) -> Hindrance {
    let mut partitions = taker.cluster.snapshot.partitions.iter();
    let too_wide = partitions.find(|it| it.narrowest() > allowed.nodes).or(too_few);
    if allowed.nodes == 0 {
        allowed.tightest
    } else if let Some(Partition { name, min_nodes, .. }) = too_wide {
        Hindrance::LeftFree(format!("{name} takes no job of fewer than {min_nodes} nodes"))
    } else if let Some(limit) =
        vacancies.all().find_map(|it| taker.headroom.longest_on(it.node).err())
    {
        Hindrance::SiteLimit(limit.name.clone())
    } else if vacancies.paused > 0 {
        Hindrance::NodesFailed(vacancies.paused)
    } else if vacancies.all().all(|it| taker.affordable(it.free.cores) < MINUTE) {
        Hindrance::BudgetIsSpent
    } else {
        Hindrance::NoUnitFits
    }
}
