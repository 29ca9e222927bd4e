//! Runs the policy on random clusters with random faults, and checks its rules at every step.
//!
//! `GLEANER_SEEDS=5000..9000` chooses other clusters. A failure names its seed.
#![allow(clippy::unwrap_used, reason = "all of this is a test")]

mod checks;
mod world;

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{NaiveDate, Timelike};
use gleaner_policy::snapshot::{Queue, Snapshot};
use gleaner_policy::{Action, ActionKind, Budget, Now, Period, PolicyState, Settings};
use gleaner_workunits::toml_file;
use rand::RngExt;

use crate::checks::{Step, node_ids};
use crate::world::World;

const WINDOW: &str = "when = '10-19 * * * *'\nmax_nodes = 1";

/// The scavenger's loop, with a fault possible between any two of its steps.
struct Run {
    seed: u64,
    world: World,
    settings: Settings,
    /// How likely each kind of fault is, at each chance.
    faults: f64,
    /// As it is on disk.
    state: PolicyState,
    amnesia_at: Duration,
    failed_polls: u32,
    known: BTreeSet<String>,
    is_blind: bool,
    /// Of the latest decision.
    actions: Vec<Action>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut world = World::new(seed);
        let random = &mut world.random;
        let mut sometimes = |most| random.random_bool(0.25).then(|| random.random_range(1..=most));
        let settings = Settings {
            tag_prefix: "t-".into(),
            placeholder_time: Duration::from_secs(60 * u64::from(sometimes(5).unwrap_or(30))),
            caution: sometimes(11).map_or(5, |level| level as u8 - 1),
            max_nodes: sometimes(8),
            max_jobs: sometimes(6).unwrap_or(200),
            keep_free: sometimes(3).unwrap_or(0),
            windows: Vec::from_iter(sometimes(1).map(|_| toml_file::parse(WINDOW).unwrap())),
            budget: sometimes(9)
                .map(|hours| Budget { core_hours: hours.into(), per: Period::Year }),
            ..Settings::default()
        };
        let faults = [0.0, 0.01, 0.1][seed as usize % 3];
        let (state, amnesia_at, failed_polls, known, is_blind, actions) = Default::default();
        Self {
            seed,
            world,
            settings,
            faults,
            state,
            amnesia_at,
            failed_polls,
            known,
            is_blind,
            actions,
        }
    }

    fn fault(&mut self) -> bool {
        self.world.chance(self.faults)
    }

    fn poll(&mut self) {
        self.world.step();
        self.is_blind = if self.is_blind { self.world.chance(0.6) } else { self.fault() };
        if self.fault() && self.world.chance(0.05) {
            self.state = PolicyState::new(self.world.random.random());
            (self.amnesia_at, self.failed_polls, self.known) =
                (self.world.clock, 0, BTreeSet::new());
        }
        let snapshot = if self.is_blind {
            Snapshot::unknown("no answer".into())
        } else {
            self.world.snapshot()
        };
        let demand = (!self.fault()).then(|| self.world.demand(&self.state));
        let midnight = NaiveDate::from_ymd_opt(2026, 1, 1).unwrap().and_hms_opt(0, 0, 0).unwrap();
        let now = Now { clock: self.world.clock, local: midnight + self.world.clock };
        let decision = gleaner_policy::decide(
            &snapshot,
            demand.as_ref(),
            &self.settings,
            self.state.clone(),
            now,
        );

        self.actions.clone_from(&decision.actions);
        let is_blind = matches!(snapshot.queue, Queue::Unknown(_));
        let failed_polls = if is_blind { self.failed_polls + 1 } else { 0 };
        let in_window = !self.settings.windows.is_empty() && (10..20).contains(&now.local.minute());
        let step = Step {
            world: &self.world,
            snapshot: &snapshot,
            demand: demand.as_ref(),
            settings: &self.settings,
            actions: &decision.actions,
            failed_polls,
            known: &self.known,
            remembers_for: now.clock - self.amnesia_at,
            window: in_window.then_some(1),
        };
        step.check();

        if self.give_back(&decision.actions) {
            self.save(&decision.state);
            self.failed_polls = failed_polls;
            self.known.extend(snapshot.placeholders.into_iter().map(|own| own.id));
            self.take(&decision.actions);
        }
    }

    /// Says whether the run is still alive.
    fn give_back(&mut self, actions: &[Action]) -> bool {
        for action in actions {
            if let ActionKind::Withdraw { job, .. } | ActionKind::Yield { job, .. } = &action.kind
                && !self.fault()
            {
                self.world.cancel(job);
            }
        }
        !self.fault()
    }

    fn save(&mut self, state: &PolicyState) {
        self.state = match self.world.chance(0.1) {
            true => serde_json::from_slice(&serde_json::to_vec(state).unwrap()).unwrap(),
            false => state.clone(),
        };
    }

    fn take(&mut self, actions: &[Action]) {
        let mut going = true;
        for action in actions {
            let ActionKind::Submit { tag, nodes, time, .. } = &action.kind else { continue };
            if !going {
                self.state.not_submitted(tag);
                continue;
            }
            let (is_killed, times_out) = (self.fault(), self.fault());
            if !(is_killed || times_out) || self.world.chance(0.5) {
                let delay = Duration::from_secs(if is_killed || times_out { 30 } else { 0 });
                self.world.submit(tag, node_ids(nodes), time.duration(), delay);
            }
            if is_killed {
                return;
            } else if times_out {
                self.state.submit_failed(tag, "it timed out".into());
                going = false;
            } else {
                self.state.submitted(tag);
            }
        }
    }

    fn nodes_held(&self) -> usize {
        self.world.placeholders.iter().map(|(own, _)| own.nodes.len()).sum()
    }

    /// Polls until the condition holds, for at most an hour.
    fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        assert!((0..720).any(|_| (self.poll(), condition(self)).1), "it never {what}");
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (seed, clock, snapshot) = (self.seed, self.world.clock, self.world.snapshot());
            eprintln!("seed {seed} at {clock:?}\n{:?}\n{:?}", self.settings, self.state);
            eprintln!("{snapshot:?}\n{:?}", self.actions);
        }
    }
}

#[test]
fn the_rules_hold_at_every_step_and_it_recovers_from_every_fault() {
    let seeds = std::env::var("GLEANER_SEEDS").unwrap_or("0..900".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut run = Run::new(seed);
        for _ in 0..400 {
            run.world.stir();
            if run.world.chance(if run.settings.off.is_some() { 0.1 } else { 0.002 }) {
                run.settings.off = run.settings.off.take().xor(Some("stopped".into()));
            }
            run.poll();
        }

        run.world.calm_down();
        (run.faults, run.settings.off, run.settings.budget) = (0.0, None, None);
        let Settings { max_nodes, keep_free, .. } = run.settings;
        let allowed = run.world.nodes.len().saturating_sub(keep_free as usize);
        let allowed = allowed.min(max_nodes.unwrap_or(u32::MAX) as usize);
        run.until("takes all that it may", |run| run.nodes_held() == allowed);
        run.world.has_work = false;
        run.until("leaves when there is no work", |run| run.nodes_held() == 0);
    }
}
