//! Which idle nodes to take, and for how long.

use std::cmp::{Ordering, min_by_key};
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use gleaner_protocol::cluster::{Demand, Payload, WaitingUnits};
use gleaner_workunits::{Resources, Span};

use crate::claims::Claims;
use crate::cluster::{Cluster, Usage};
use crate::headroom::{Headroom, tightest};
use crate::placeholder::{Phase, TrackedPlaceholder};
use crate::profile::{longest_placeholder, resources};
use crate::shares::Shares;
use crate::snapshot::{Capacity, Condition, Limit, Measure, NodeId, Partition, Remark, Snapshot};
use crate::state::PolicyState;
use crate::{Action, ActionKind, Hindrance, MINUTE, Settings, give_back, whole_minutes, widths};

/// Bounds both the commands of one poll and the placeholders that wait in the queue.
pub const MAX_WAITING: usize = 32;
/// After a failure, this many placeholders find out whether the fault has cleared.
const PROBES: usize = 1;

#[derive(Default)]
pub struct Taken {
    pub actions: Vec<Action>,
    pub hindrance: Option<Hindrance>,
}

/// Nodes that are alike in all this can share a placeholder.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Shape<'a> {
    payload: Payload,
    partition: usize,
    capacity: Capacity,
    time: Duration,
    cut_by: Option<Cut<'a>>,
    /// A node on which placeholders have failed goes alone, so that it can spoil no others.
    suspect: Option<NodeId>,
}

/// Why a placeholder is shorter than usual.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cut<'a> {
    Hole(&'a str),
    Guard(&'a str),
    Closing,
}

struct Taker<'a, 'c> {
    cluster: &'c Cluster<'a>,
    claims: Claims<'a>,
    settings: &'c Settings,
    /// Units that no placeholder, running or on its way, has room for.
    unserved: Vec<WaitingUnits>,
    core_seconds_left: f64,
    headroom: Headroom<'a>,
    /// With the time that placeholders have left.
    shares: Shares,
    units_weight: f64,
    boinc_probe: Option<&'c str>,
    groups: BTreeMap<Shape<'a>, Vec<NodeId>>,
    nodes_left: usize,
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

    let live = || state.placeholders.values().filter(|own| own.is_live());
    let mut taker = Taker {
        cluster,
        claims,
        settings,
        unserved: demand.waiting.clone(),
        core_seconds_left: state.spending.core_seconds_left(settings.budget),
        headroom: Headroom::beside(&cluster.snapshot.limits, cluster.snapshot.placeholders.iter()),
        shares: state.shares,
        units_weight: demand.weight,
        boinc_probe: None,
        groups: BTreeMap::new(),
        nodes_left: 0,
    };
    for tasks in taker.unserved.iter_mut().filter(|it| it.payload == Payload::Boinc) {
        tasks.count = state.boinc_tasks();
    }
    for own in live() {
        taker.promise(own.payload, own.time_left.as_secs_f64() * own.cores());
        for node in own.nodes.iter().filter(|_| !own.worked) {
            taker.serve(node, own.each, |units| units.payload == own.payload);
        }
    }

    let (idle, paused) = taker.idle_nodes(state);
    taker.boinc_probe = state.boinc_probe(idle.iter().map(|&node| cluster.name(node)));
    let (allowed, limit_reached) =
        allowance(state, idle.len() + paused, limit, cluster.snapshot, settings);
    taker.nodes_left = allowed.nodes;
    idle.iter().for_each(|&node| taker.take(node, allowed.nodes, state));
    // Nodes that are too few for one partition may do for another.
    let partition_of = |shape: &Shape| &cluster.snapshot.partitions[shape.partition];
    let is_too_few =
        |shape: &Shape, nodes: &mut Vec<NodeId>| nodes.len() < partition_of(shape).narrowest();
    let too_few = Vec::from_iter(taker.groups.extract_if(.., is_too_few));
    too_few.iter().flat_map(|(_, nodes)| nodes).for_each(|&node| taker.take(node, 1, state));
    let groups = std::mem::take(&mut taker.groups);
    let mut actions = submissions(cluster, groups, allowed.jobs, settings, state);
    if actions.is_empty() {
        actions.extend(make_room(&taker.unserved, (taker.shares, demand.weight), settings, state));
    }

    let hindrance = if taker.unserved.iter().all(|units| units.count == 0) || !actions.is_empty() {
        None
    } else if idle.len() + paused == 0 {
        Some(taker.why_none_is_idle(state))
    } else if allowed.nodes == 0 {
        Some(limit_reached)
    } else if let Some(Partition { name, min_nodes, .. }) =
        cluster.snapshot.partitions.iter().find(|it| {
            it.narrowest() > allowed.nodes
                || too_few.iter().any(|(shape, _)| partition_of(shape) == *it)
        })
    {
        Some(Hindrance::LeftFree(format!("{name} takes no job of fewer than {min_nodes} nodes")))
    } else if let Some(limit) = idle.iter().find_map(|&it| taker.headroom.longest_on(it).err()) {
        Some(Hindrance::SiteLimit(limit.name.clone()))
    } else if paused > 0 {
        Some(Hindrance::NodesFailed(paused))
    } else if idle.iter().all(|&node| taker.affordable(node) < MINUTE) {
        Some(Hindrance::BudgetIsSpent)
    } else {
        Some(Hindrance::NoUnitFits)
    };
    Taken { actions, hindrance: last_failure.or(hindrance) }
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

struct Allowance {
    nodes: usize,
    jobs: usize,
}

/// What may be added now, and the limit that allows the fewest nodes.
fn allowance(
    state: &PolicyState,
    idle: usize,
    limit: usize,
    snapshot: &Snapshot,
    settings: &Settings,
) -> (Allowance, Hindrance) {
    let limits = &snapshot.limits;
    let all = || state.placeholders.values().filter(|own| own.phase != Phase::Gone);
    let held: usize = all().map(|own| own.nodes.len()).sum();
    let waiting =
        all().filter(|own| matches!(own.phase, Phase::Submitted | Phase::Waiting)).count();
    // One that has ended counts until the server has said whether it worked.
    let unproven = || state.placeholders.values().filter(|own| own.is_unproven());
    let on_trial = state.backoff.failures > 0 || state.has_suspects();
    let probes = PROBES.saturating_sub(unproven().count()) * snapshot.narrowest();
    let probes = if on_trial { probes } else { usize::MAX };

    let Settings { max_jobs, keep_free, .. } = *settings;
    let most = |limit: &Limit| usize::try_from(limit.most).unwrap_or(usize::MAX);
    let (max_jobs, job_limit) = match tightest(limits, &Measure::Jobs) {
        Some(it) if it.most < max_jobs.into() => (most(it), Hindrance::SiteLimit(it.name.clone())),
        _ => (max_jobs as usize, Hindrance::JobLimit(max_jobs)),
    };
    let jobs_left = max_jobs.saturating_sub(all().count());
    let max_waiting = tightest(limits, &Measure::WaitingJobs).map_or(MAX_WAITING, most);
    let queue_room = max_waiting.min(MAX_WAITING).saturating_sub(waiting);
    let unless_spent = |jobs: usize| if jobs == 0 { 0 } else { usize::MAX };
    let [first, others @ ..] = [
        (limit.saturating_sub(held), Hindrance::NodeLimit(limit)),
        (idle.saturating_sub(keep_free as usize), Hindrance::KeepFree(keep_free)),
        (unless_spent(jobs_left), job_limit),
        (unless_spent(queue_room), Hindrance::QueueIsFull),
        (probes, Hindrance::Probing),
    ];
    let (nodes, reason) = others.into_iter().fold(first, |a, b| min_by_key(a, b, |it| it.0));
    // Where jobs are scarce, half are saved for the nodes that come free next.
    let jobs = if jobs_left >= nodes { jobs_left } else { jobs_left.div_ceil(2) };
    (Allowance { nodes, jobs: jobs.min(queue_room) }, reason)
}

/// Shares the jobs out among the groups, the largest first.
fn submissions(
    cluster: &Cluster,
    groups: BTreeMap<Shape, Vec<NodeId>>,
    mut jobs: usize,
    settings: &Settings,
    state: &mut PolicyState,
) -> Vec<Action> {
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
    groups.truncate(jobs);
    let mut nodes_left: usize = groups.iter().map(|(_, nodes)| nodes.len()).sum();
    let mut actions = Vec::new();
    for (later_groups, (shape, nodes)) in (0..groups.len()).rev().zip(groups) {
        let share = (jobs * nodes.len()).div_ceil(nodes_left).min(jobs - later_groups);
        let mut names = nodes.iter().map(|&node| cluster.name(node).to_owned());
        let partition = &cluster.snapshot.partitions[shape.partition];
        let widest = partition.max_nodes.map_or(usize::MAX, |most| most.max(1) as usize);
        for width in widths::mix_within(nodes.len(), share, partition.narrowest(), widest) {
            let nodes: Vec<String> = names.by_ref().take(width).collect();
            let Shape { payload, capacity, time, .. } = shape;
            let mut own =
                TrackedPlaceholder::new(nodes.clone(), resources(capacity), time, state.clock());
            own.payload = payload;
            let tag = state.add(own, &settings.tag_prefix);
            let (each, partition, time) = (capacity, partition.name.clone(), time.into());
            let kind = ActionKind::Submit { tag, nodes, each, partition, time, payload };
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

impl Shape<'_> {
    fn reason(&self) -> String {
        match self.cut_by {
            None => "it is idle and no waiting job needs it".to_owned(),
            Some(Cut::Hole(job)) => format!("it is idle until job {job} is due"),
            Some(Cut::Guard(job)) => {
                format!("it is idle, but any longer job {job} could lose its turn")
            }
            Some(Cut::Closing) => "it is idle until its reservation or maintenance".to_owned(),
        }
    }
}

impl<'a> Taker<'a, '_> {
    /// Those that may be taken, the ones that have not failed first; and how many more are paused.
    fn idle_nodes(&self, state: &PolicyState) -> (Vec<NodeId>, usize) {
        let cluster = self.cluster;
        let unseen = state.placeholders.values().filter(|own| own.phase == Phase::Submitted);
        let asked_for: HashSet<&str> =
            unseen.flat_map(|own| &own.nodes).map(String::as_str).collect();
        let mut idle = cluster.spare.clone();
        idle.retain(|&node| {
            cluster.usage[node] == Usage::Idle
                && self.claims.now[node].is_none()
                && cluster.snapshot.nodes[node].condition == Condition::Up
                && cluster.is_usable(node)
                && !asked_for.contains(cluster.name(node))
        });
        let (count, backoff) =
            (idle.len(), |node: NodeId| state.node_backoffs.get(cluster.name(node)));
        idle.retain(|&node| backoff(node).is_none_or(|backoff| state.clock() >= backoff.until));
        idle.sort_by_key(|&node| backoff(node).map(|backoff| backoff.failures));
        let paused = count - idle.len();
        (idle, paused)
    }

    fn why_none_is_idle(&self, state: &PolicyState) -> Hindrance {
        let cluster = self.cluster;
        let idle = cluster.spare.iter().filter(|&&node| cluster.usage[node] == Usage::Idle);
        let why = |&node: &NodeId| {
            let mut bars = cluster.snapshot.partitions.iter().flat_map(|it| it.bars_on(node));
            let claim = self.claims.now[node].filter(|_| cluster.is_usable(node));
            claim.map(|claim| claim.to_string()).or_else(|| Some(bars.next()?.reason.clone()))
        };
        if let Some(reason) = idle.filter(|&&node| !self.claims.is_for_a_job(node)).find_map(why) {
            return Hindrance::LeftFree(reason);
        }
        let has_boinc = state.phases_of(Payload::Boinc).next().is_some();
        Hindrance::NoIdleNode { boinc_holds_some: has_boinc && self.units_weight > 0.0 }
    }

    fn affordable(&self, node: NodeId) -> Duration {
        let seconds = self.core_seconds_left / f64::from(self.cluster.capacity(node).cores.max(1));
        Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
    }

    fn serve(
        &mut self,
        node: &str,
        mut room: Resources,
        may_serve: impl Fn(&WaitingUnits) -> bool,
    ) {
        for units in
            self.unserved.iter_mut().filter(|units| may_use(units, node) && may_serve(units))
        {
            let count = room.fits(units.need).min(units.count.try_into().unwrap_or(u32::MAX));
            units.count -= u64::from(count);
            room = room.less(units.need, count);
        }
    }

    fn promise(&mut self, payload: Payload, core_seconds: f64) {
        self.core_seconds_left -= core_seconds;
        self.shares.charge(payload, core_seconds);
    }

    /// Adds the node to a group, in a partition whose placeholders need no more than `width` nodes.
    fn take(&mut self, node: NodeId, width: usize, state: &PolicyState) {
        if self.nodes_left == 0 {
            return;
        }
        let order = self.shares.order(self.units_weight, self.settings.boinc_weight);
        let is_for_boinc = self.boinc_probe.is_none_or(|probe| probe == self.cluster.name(node));
        for payload in order.into_iter().filter(|&it| it == Payload::Units || is_for_boinc) {
            if self.take_for(payload, node, width, state) {
                return;
            }
        }
    }

    /// In the first partition where some waiting units could use the node.
    fn take_for(
        &mut self,
        payload: Payload,
        node: NodeId,
        width: usize,
        state: &PolicyState,
    ) -> bool {
        if !self.unserved.iter().any(|units| units.payload == payload && units.count > 0) {
            return false;
        }
        let (cluster, settings) = (self.cluster, self.settings);
        let name = cluster.name(node);
        let partitions = cluster.snapshot.partitions.iter().enumerate();
        let partitions = partitions.filter(|(_, about)| about.narrowest() <= width);
        for (partition, about) in partitions.filter(|(_, about)| cluster.admits(about, node)) {
            let longest = longest_placeholder(about, settings);
            let capacity = about.grant(cluster.capacity(node));
            let Some((time, cut_by)) = self.book(payload, (node, capacity), longest) else {
                continue;
            };
            self.promise(payload, time.as_secs_f64() * f64::from(capacity.cores));
            self.headroom.take(node, time);
            let has_failed = state.node_backoffs.get(name).is_some_and(|backoff| backoff.is_fault);
            let suspect = (has_failed && about.narrowest() == 1).then_some(node);
            let shape = Shape { payload, partition, capacity, time, cut_by, suspect };
            let group = self.groups.entry(shape).or_default();
            group.push(node);
            // Nodes are of use only once there are enough for a placeholder.
            let useful = match group.len().cmp(&about.narrowest()) {
                Ordering::Less => Vec::new(),
                Ordering::Equal if group.len() > self.nodes_left => {
                    group.pop();
                    Vec::new()
                }
                Ordering::Equal => group.clone(),
                Ordering::Greater => vec![node],
            };
            self.nodes_left -= useful.len();
            for node in useful {
                self.serve(cluster.name(node), resources(capacity), |units| {
                    units.payload == payload && time_for(units, longest, settings) <= time
                });
            }
            return true;
        }
        false
    }

    /// Books the longest time that is of use to some units and in no owner's way.
    fn book(
        &mut self,
        payload: Payload,
        (node, capacity): (NodeId, Capacity),
        longest: Duration,
    ) -> Option<(Duration, Option<Cut<'a>>)> {
        let (cluster, settings) = (self.cluster, self.settings);
        let in_time_for =
            |due: Duration| whole_minutes(due.saturating_sub(cluster.snapshot.hole_margin));
        let closing =
            cluster.snapshot.nodes[node].closes_in.map(|due| (in_time_for(due), Cut::Closing));
        let guards =
            self.claims.shortenings.iter().filter(|limit| cluster.members(limit.pool)[node]);
        let cut = guards.map(|limit| (limit.longest, Cut::Guard(limit.job))).chain(closing).min();
        let allowed = self.affordable(node).min(self.headroom.longest_on(node).ok()?);
        let (mut most, mut cut_by) = (whole_minutes(longest.min(allowed)), None);
        if let Some((time, cut)) = cut.filter(|(time, _)| *time < most) {
            (most, cut_by) = (time, Some(cut));
        }
        loop {
            let fitting = self.unserved.iter().filter(|units| {
                let fits = resources(capacity).fits(units.need) > 0;
                units.payload == payload
                    && units.count > 0
                    && fits
                    && may_use(units, cluster.name(node))
            });
            let needed =
                fitting.map(|units| time_for(units, longest, settings)).find(|&t| t <= most)?;
            let usual = whole_minutes(settings.placeholder_time).max(needed);
            let time = usual.min(most);
            let Err((job, due)) =
                self.claims.book(cluster, &[node], time + cluster.snapshot.hole_margin)
            else {
                return Some((time, cut_by.filter(|_| time < usual)));
            };
            (most, cut_by) = (in_time_for(due), Some(Cut::Hole(job)));
        }
    }
}

fn may_use(units: &WaitingUnits, node: &str) -> bool {
    // A host may know itself by a longer name than the batch system does.
    !units.avoid.iter().any(|avoided| avoided.split('.').next() == node.split('.').next())
}

/// The shortest placeholder that is of use to these units.
pub fn time_for(units: &WaitingUnits, longest: Duration, settings: &Settings) -> Duration {
    let with_overhead = |work: Span| {
        whole_minutes(work.duration() + settings.overhead() + MINUTE - Duration::from_millis(1))
    };
    with_overhead(units.expected_time).max(with_overhead(units.wanted_time).min(longest))
}
