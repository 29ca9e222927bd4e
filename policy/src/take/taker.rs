//! Matches vacancies with the units that wait, and finds for how long each may be taken.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_protocol::cluster::{Demand, Payload, WaitingUnits};
use gleaner_workunits::{Resources, Span};

use super::allowance::Allowance;
use super::vacancies::{Vacancies, Vacancy};
use crate::claims::Claims;
use crate::cluster::Cluster;
use crate::headroom::Headroom;
use crate::profile::{longest_placeholder, resources};
use crate::shares::Shares;
use crate::snapshot::{Capacity, NodeId, Partition};
use crate::state::PolicyState;
use crate::{MINUTE, Settings, Unused, whole_minutes};

pub type Groups<'a> = BTreeMap<Shape<'a>, Vec<NodeId>>;

/// Nodes that are alike in all this can share a placeholder.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape<'a> {
    pub payload: Payload,
    pub partition: usize,
    pub each: Capacity,
    pub is_part: bool,
    pub time: Duration,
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

pub struct Taker<'a, 'c> {
    pub cluster: &'c Cluster<'a>,
    pub claims: Claims<'a>,
    settings: &'c Settings,
    /// Units that no placeholder, running or on its way, has room for.
    pub unserved: Vec<WaitingUnits>,
    core_seconds_left: f64,
    pub headroom: Headroom<'a>,
    /// With the time that placeholders have left.
    pub shares: Shares,
    units_weight: f64,
    boinc_probe: Option<&'c str>,
    pub groups: Groups<'a>,
    nodes_left: usize,
    /// The cores that were free for too short a time for any unit.
    pub too_brief: Unused,
}

impl Shape<'_> {
    pub fn reason(&self) -> String {
        let idle = if self.is_part { "that part is idle" } else { "it is idle" };
        match self.cut_by {
            None => format!("{idle} and no waiting job needs it"),
            Some(Cut::Hole(job)) => format!("{idle} until job {job} is due"),
            Some(Cut::Guard(job)) => {
                format!("{idle}, but any longer job {job} could lose its turn")
            }
            Some(Cut::Closing) => format!("{idle} until its reservation or maintenance"),
        }
    }
}

impl<'a, 'c> Taker<'a, 'c> {
    pub fn new(
        (cluster, claims): (&'c Cluster<'a>, Claims<'a>),
        vacancies: &Vacancies,
        demand: &Demand,
        settings: &'c Settings,
        state: &PolicyState,
    ) -> Self {
        let snapshot = cluster.snapshot;
        let mut taker = Self {
            cluster,
            claims,
            settings,
            unserved: demand.waiting.clone(),
            core_seconds_left: state.spending.core_seconds_left(settings.budget),
            headroom: Headroom::beside(&snapshot.limits, snapshot.placeholders.iter()),
            shares: state.shares,
            units_weight: demand.weight,
            boinc_probe: state.boinc_probe(vacancies.all().map(|it| cluster.name(it.node))),
            groups: Groups::new(),
            nodes_left: 0,
            too_brief: Unused::default(),
        };
        for tasks in taker.unserved.iter_mut().filter(|it| it.payload == Payload::Boinc) {
            tasks.count = state.boinc_tasks();
        }
        for own in state.placeholders.values().filter(|own| own.is_live()) {
            taker.promise(own.payload, own.time_left.as_secs_f64() * own.cores());
            for node in own.nodes.iter().filter(|_| !own.worked) {
                taker.serve(node, own.each, |units| units.payload == own.payload);
            }
        }
        put_the_choosiest_first(&mut taker.unserved, vacancies.cores());
        taker
    }

    /// Fills `groups`. Gives a partition for whose narrowest job there were too few nodes, if any.
    pub fn take_all(
        &mut self,
        vacancies: &Vacancies,
        allowed: &Allowance,
        state: &PolicyState,
    ) -> Option<&'a Partition> {
        let partitions = &self.cluster.snapshot.partitions;
        let mut too_wide = None;
        for (all, more) in [
            (&vacancies.whole, allowed.idle_nodes),
            (&vacancies.parts, allowed.nodes - allowed.idle_nodes),
        ] {
            self.nodes_left += more;
            let width = self.nodes_left;
            all.iter().for_each(|&vacancy| self.take(vacancy, width, state));
            // Nodes that are too few for one partition may do for another.
            let too_few = Vec::from_iter(self.groups.extract_if(.., |shape, nodes| {
                nodes.len() < partitions[shape.partition].narrowest()
            }));
            for (Shape { partition, is_part, .. }, nodes) in too_few {
                too_wide = too_wide.or(Some(&partitions[partition]));
                for node in nodes {
                    self.take(Vacancy { node, free: self.cluster.rest(node), is_part }, 1, state);
                }
            }
        }
        too_wide
    }

    pub fn affordable(&self, cores: u32) -> Duration {
        let seconds = self.core_seconds_left / f64::from(cores.max(1));
        Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
    }

    fn serve(
        &mut self,
        node: &str,
        mut room: Resources,
        may_serve: impl Fn(&WaitingUnits) -> bool,
    ) {
        // As the server does it.
        for needs_gpus in [true, false] {
            let all = self.unserved.iter_mut().filter(|it| (it.need.gpus > 0) == needs_gpus);
            for units in all.filter(|units| may_use(units, node) && may_serve(units)) {
                let count = room.fits(units.need).min(units.count.try_into().unwrap_or(u32::MAX));
                units.count -= u64::from(count);
                room = room.less(units.need, count);
            }
        }
    }

    fn promise(&mut self, payload: Payload, core_seconds: f64) {
        self.core_seconds_left -= core_seconds;
        self.shares.charge(payload, core_seconds);
    }

    /// Adds it to a group, in a partition whose placeholders need no more than `width` nodes.
    fn take(&mut self, vacancy: Vacancy, width: usize, state: &PolicyState) {
        if self.nodes_left == 0 {
            return;
        }
        let order = self.shares.order(self.units_weight, self.settings.boinc_weight);
        let is_for_boinc = self.boinc_probe.is_none_or(|it| it == self.cluster.name(vacancy.node));
        let mut shortened = None;
        for payload in order.into_iter().filter(|&it| it == Payload::Units || is_for_boinc) {
            match self.take_for(payload, vacancy, width, state) {
                Ok(()) => return,
                Err(cut) => shortened = shortened.or(cut),
            }
        }
        match shortened {
            Some(Cut::Guard(_)) => self.too_brief.guard += u64::from(vacancy.free.cores),
            Some(_) => self.too_brief.short_gaps += u64::from(vacancy.free.cores),
            None => {}
        }
    }

    /// In the first partition where some waiting units could use it. Otherwise it gives what left
    /// them too little time, if anything did.
    fn take_for(
        &mut self,
        payload: Payload,
        vacancy @ Vacancy { node, is_part, .. }: Vacancy,
        width: usize,
        state: &PolicyState,
    ) -> Result<(), Option<Cut<'a>>> {
        let (cluster, settings, mut shortened) = (self.cluster, self.settings, None);
        let partitions = cluster.snapshot.partitions.iter().enumerate();
        let partitions = partitions.filter(|(_, about)| about.narrowest() <= width);
        for (partition, about) in partitions.filter(|(_, about)| cluster.admits(about, node)) {
            let Some(each) = self.request(payload, vacancy, about) else { continue };
            let longest = longest_placeholder(about, settings);
            let (time, cut_by) = match self.book(payload, (vacancy, each), longest) {
                Ok(booking) => booking,
                Err(cut) => {
                    shortened = shortened.or(cut);
                    continue;
                }
            };
            self.promise(payload, time.as_secs_f64() * f64::from(each.cores));
            self.headroom.take(node, time);
            let has_failed =
                state.node_backoffs.get(cluster.name(node)).is_some_and(|it| it.is_fault);
            let suspect = (has_failed && about.narrowest() == 1).then_some(node);
            let shape = Shape { payload, partition, each, is_part, time, cut_by, suspect };
            for node in self.join(shape, node, about.narrowest()) {
                self.serve(cluster.name(node), resources(each), |units| {
                    units.payload == payload && time_for(units, longest, settings) <= time
                });
            }
            return Ok(());
        }
        Err(shortened)
    }

    /// Gives the nodes that have become of use, which they are only once there are enough for a
    /// placeholder.
    fn join(&mut self, shape: Shape<'a>, node: NodeId, narrowest: usize) -> Vec<NodeId> {
        let group = self.groups.entry(shape).or_default();
        group.push(node);
        let useful = match group.len().cmp(&narrowest) {
            Ordering::Less => Vec::new(),
            Ordering::Equal if group.len() > self.nodes_left => {
                group.pop();
                Vec::new()
            }
            Ordering::Equal => group.clone(),
            Ordering::Greater => vec![node],
        };
        self.nodes_left -= useful.len();
        useful
    }

    /// The waiting units that could run in a placeholder that has `each`.
    fn fitting(
        &self,
        payload: Payload,
        node: NodeId,
        each: Capacity,
    ) -> impl Iterator<Item = &WaitingUnits> {
        self.unserved.iter().filter(move |units| {
            units.payload == payload
                && units.count > 0
                && resources(each).fits(units.need) > 0
                && may_use(units, self.cluster.name(node))
        })
    }

    /// What a placeholder would ask of the node, if that is of use to any units. GPUs are dear, so a
    /// part has them only for units that need them.
    fn request(
        &self,
        payload: Payload,
        vacancy: Vacancy,
        partition: &Partition,
    ) -> Option<Capacity> {
        let Vacancy { node, free, is_part } = vacancy;
        let mut each = partition.grant(free);
        if is_part {
            let parts = partition.parts?;
            each = parts.grant(each, self.cluster.capacity(node))?;
            if !self.fitting(payload, node, each).any(|units| units.need.gpus > 0) {
                each.gpus = parts.least.gpus;
            }
        }
        self.fitting(payload, node, each).next().map(|_| each)
    }

    /// Books the longest time that is of use to some units and in no owner's way.
    fn book(
        &mut self,
        payload: Payload,
        (Vacancy { node, is_part, .. }, each): (Vacancy, Capacity),
        longest: Duration,
    ) -> Result<(Duration, Option<Cut<'a>>), Option<Cut<'a>>> {
        let (cluster, settings) = (self.cluster, self.settings);
        let margin = cluster.snapshot.hole_margin;
        let in_time_for = |due: Duration| whole_minutes(due.saturating_sub(margin));
        let closing =
            cluster.snapshot.nodes[node].closes_in.map(|due| (in_time_for(due), Cut::Closing));
        let guards =
            self.claims.shortenings.iter().filter(|limit| cluster.members(limit.pool)[node]);
        let cut = guards.map(|limit| (limit.longest, Cut::Guard(limit.job))).chain(closing).min();
        let allowed =
            self.affordable(each.cores).min(self.headroom.longest_on(node).or(Err(None))?);
        let (mut most, mut cut_by) = (whole_minutes(longest.min(allowed)), None);
        if let Some((time, cut)) = cut.filter(|(time, _)| *time < most) {
            (most, cut_by) = (time, Some(cut));
        }
        loop {
            let times = self.fitting(payload, node, each).map(|it| time_for(it, longest, settings));
            let needed = times.into_iter().find(|&time| time <= most).ok_or(cut_by)?;
            let usual = whole_minutes(settings.placeholder_time).max(needed);
            let (time, part) = (usual.min(most), is_part.then_some(each));
            let Err((job, due)) = self.claims.book(cluster, (&[node], part), time + margin) else {
                return Ok((time, cut_by.filter(|_| time < usual)));
            };
            (most, cut_by) = (in_time_for(due), Some(Cut::Hole(job)));
        }
    }
}

/// The order of the jobs decides whose units get the `cores` that are free. Of those, the ones that
/// need the most time in one piece choose first, and leave the short gaps to the others.
fn put_the_choosiest_first(units: &mut Vec<WaitingUnits>, mut cores: u64) {
    let mut served = Vec::new();
    for units in units.iter_mut() {
        let each = u64::from(units.need.cores.max(1));
        let count = units.count.min(cores.div_ceil(each));
        (units.count, cores) = (units.count - count, cores.saturating_sub(count * each));
        served.extend((count > 0).then(|| WaitingUnits { count, ..units.clone() }));
    }
    served.sort_by_key(|it| Reverse(it.unbroken_time()));
    units.splice(..0, served);
}

pub fn may_use(units: &WaitingUnits, node: &str) -> bool {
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
