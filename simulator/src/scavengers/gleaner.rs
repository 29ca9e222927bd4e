//! The scavenger's real policy, with a server that always has work.

use std::time::Duration;

use chrono::{DateTime, TimeDelta};
use gleaner_policy::{ActionKind, Now, PolicyState, Settings};
use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase, PlaceholderWork};
use gleaner_workunits::Span;

use super::Scavenger;
use super::view::View;
use crate::Seconds;
use crate::machine::{Machine, ModelPlaceholder, PlaceholderSpec};
use crate::replay::Conditions;
use crate::scheduler::Ask;

/// A worker that gets no unit leaves after this long.
const IDLE_TIME: Seconds = 15;
/// From here on all tags are equally long, so every list of placeholders has the same order.
const FIRST_TAG: u32 = 0x1000_0000;

pub struct Gleaner<'a> {
    conditions: &'a Conditions,
    settings: Settings,
    state: PolicyState,
    view: View,
    demand: Demand,
    last_poll: Seconds,
    /// The time between polls since then.
    pace: Seconds,
}

impl<'a> Gleaner<'a> {
    pub fn new(processors: u32, conditions: &'a Conditions) -> Self {
        let Conditions { caution, max_nodes, keep_free, poll, unit_time, .. } = *conditions;
        let settings = Settings {
            poll: Duration::from_secs(poll),
            placeholder_time: Duration::from_secs(conditions.placeholder_time),
            max_placeholder_time: Duration::MAX,
            start_up: Duration::from_secs(conditions.start_up),
            margin: Duration::from_secs(conditions.leave),
            caution,
            max_nodes,
            max_jobs: conditions.max_jobs.unwrap_or(u32::MAX),
            keep_free,
            ..Settings::default()
        };
        let (state, view) = (PolicyState::new(FIRST_TAG), View::new(processors, conditions));
        let mut demand = Demand::plenty(Payload::Units);
        demand.waiting[0].expected_time = Span::from_secs(unit_time.unwrap_or(0));
        Self { conditions, settings, state, view, demand, last_poll: 0, pace: poll }
    }

    /// Every placeholder that has started is at work, and the server has heard of each end.
    fn ask_server(&mut self, machine: &Machine) {
        let (mut phases, mut shown) =
            (self.state.phases(), self.view.placeholders(machine).peekable());
        self.demand.placeholders.retain(|tag, work| {
            if let Some((_, model)) = shown.next_if(|(it, _)| it.tag == tag.as_str()) {
                *work = work_of(model, machine.now);
            }
            let is_known = !work.settled;
            work.settled =
                is_known && phases.next().is_some_and(|(_, it)| it != PlaceholderPhase::Live);
            is_known
        });
    }

    fn carry_out(&mut self, kind: ActionKind, machine: &mut Machine) {
        let Conditions { start_up, leave, unit_time: unit, .. } = *self.conditions;
        match kind {
            ActionKind::Withdraw { job, .. } | ActionKind::Yield { job, .. } => {
                job.parse().into_iter().for_each(|id| machine.stop(id, machine.now + leave));
            }
            ActionKind::Release { .. } => {}
            ActionKind::Submit { tag, nodes, each, is_part, time, .. } => {
                let (nodes, limit) = (View::nodes_named(&nodes), time.duration().as_secs());
                let ask = Ask { width: each.cores * nodes.len() as u32, limit };
                let unusable = unit.map_or(0, |unit| (limit - start_up - leave) % unit);
                let (runs, overhead) =
                    (limit - unusable.saturating_sub(IDLE_TIME), (start_up, leave));
                let spec = PlaceholderSpec { ask, runs, overhead, unit, is_low_priority: true };
                let id = machine.submit(spec, nodes.iter().map(|&it| (it, each.cores)).collect());
                self.state.submitted(&tag);
                self.demand
                    .placeholders
                    .extend(tag.parse().map(|tag| (tag, PlaceholderWork::default())));
                self.view.add(id, tag, (nodes, is_part.then_some(each)));
            }
        }
    }
}

fn work_of(model: &ModelPlaceholder, now: Seconds) -> PlaceholderWork {
    let PlaceholderSpec { ask: Ask { width: units, .. }, overhead: (start_up, _), unit, .. } =
        model.spec;
    let Some((began, _)) = model.run else { return PlaceholderWork::default() };
    let worked = (now - began).saturating_sub(start_up);
    let unsaved = Span::from_secs(unit.map_or(worked, |unit| worked % unit) * u64::from(units));
    PlaceholderWork { arrived: true, worked: true, units, unsaved, ..PlaceholderWork::default() }
}

impl Scavenger for Gleaner<'_> {
    fn first_poll_from(&self, change: Seconds) -> Seconds {
        self.last_poll + (change - self.last_poll).next_multiple_of(self.pace)
    }

    fn poll(&mut self, machine: &mut Machine) -> Option<Seconds> {
        self.view.refresh(machine);
        self.ask_server(machine);
        let (clock, poll) = (Duration::from_secs(machine.now), self.conditions.poll);
        let local = DateTime::UNIX_EPOCH.naive_utc() + TimeDelta::from_std(clock).ok()?;
        let (snapshot, state) = (&self.view.snapshot, std::mem::take(&mut self.state));
        let (demand, now) = (Some(&self.demand), Now { clock, local });
        let decision = gleaner_policy::decide(snapshot, demand, &self.settings, state, now);

        (self.last_poll, self.pace) =
            (machine.now, decision.pace(Duration::from_secs(poll)).as_secs());
        (self.state, machine.unused) = (decision.state, decision.unused);
        let expects_news = !decision.actions.is_empty()
            || self.state.phases().any(|(_, phase)| phase != PlaceholderPhase::Live);
        decision.actions.into_iter().for_each(|action| self.carry_out(action.kind, machine));
        let alarm = decision.next.map(|next| next.as_secs().next_multiple_of(poll));
        let regular = expects_news || !self.conditions.skips_polls;
        alarm.into_iter().chain(regular.then_some(machine.now + self.pace)).min()
    }
}
