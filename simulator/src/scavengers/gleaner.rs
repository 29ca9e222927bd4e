//! The scavenger's real policy, with a server that always has work.

use std::time::Duration;

use chrono::{DateTime, TimeDelta};
use gleaner_policy::{ActionKind, Now, PolicyState, Settings};
use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase, PlaceholderWork};
use gleaner_workunits::Span;

use super::Scavenger;
use super::view::View;
use crate::Seconds;
use crate::machine::{Machine, PlaceholderSpec};
use crate::replay::Conditions;
use crate::scheduler::Ask;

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
        let Conditions { caution, max_nodes, keep_free, poll, .. } = *conditions;
        let settings = Settings {
            placeholder_time: Duration::from_secs(conditions.placeholder_time),
            max_placeholder_time: Duration::from_secs(conditions.placeholder_time),
            start_up: Duration::from_secs(conditions.start_up),
            margin: Duration::from_secs(conditions.leave),
            caution,
            max_nodes,
            max_jobs: conditions.max_jobs.unwrap_or(u32::MAX),
            keep_free,
            ..Settings::default()
        };
        let (state, view) = (PolicyState::default(), View::new(processors, conditions));
        let demand = Demand::plenty(Payload::Units);
        Self { conditions, settings, state, view, demand, last_poll: 0, pace: poll }
    }

    /// Every placeholder that has started is at work, and the server has heard of each end.
    fn ask_server(&mut self, machine: &Machine) {
        let at_work = PlaceholderWork { arrived: true, worked: true, ..PlaceholderWork::default() };
        let running = self.view.placeholders(machine).filter_map(|(placeholder, model)| {
            let units = model.spec.ask.width;
            let unsaved = Span::from_secs((machine.now - model.run?.0) * u64::from(units));
            Some((placeholder.tag.as_str(), PlaceholderWork { units, unsaved, ..at_work }))
        });
        let ended =
            ended(&self.state).map(|tag| (tag, PlaceholderWork { settled: true, ..at_work }));
        let works = running.chain(ended).filter_map(|(tag, work)| Some((tag.parse().ok()?, work)));
        self.demand.placeholders = works.collect();
    }

    fn carry_out(&mut self, kind: ActionKind, machine: &mut Machine) {
        let Conditions { start_up, leave, .. } = *self.conditions;
        match kind {
            ActionKind::Withdraw { job, .. } | ActionKind::Yield { job, .. } => {
                job.parse().into_iter().for_each(|id| machine.stop(id, machine.now + leave));
            }
            ActionKind::Release { .. } => {}
            ActionKind::Submit { tag, nodes, time, .. } => {
                let (nodes, limit) = (self.view.nodes_named(&nodes), time.duration().as_secs());
                let cores = nodes.iter().map(|&node| self.view.snapshot.nodes[node].capacity.cores);
                let (ask, overhead) = (Ask { width: cores.sum(), limit }, (start_up, leave));
                let spec = PlaceholderSpec { ask, runs: limit, overhead, is_low_priority: true };
                let id = machine.submit(spec, nodes.clone());
                self.state.submitted(&tag);
                self.view.add(id, tag, nodes);
            }
        }
    }
}

fn ended(state: &PolicyState) -> impl Iterator<Item = &str> {
    state.phases().filter(|(_, phase)| *phase != PlaceholderPhase::Live).map(|(tag, _)| tag)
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
        self.state = decision.state;
        let expects_news = !decision.actions.is_empty() || ended(&self.state).next().is_some();
        decision.actions.into_iter().for_each(|action| self.carry_out(action.kind, machine));
        let alarm = decision.next.map(|next| next.as_secs().next_multiple_of(poll));
        let regular = expects_news || !self.conditions.skips_polls;
        alarm.into_iter().chain(regular.then_some(machine.now + self.pace)).min()
    }
}
