//! Replays a workload with a scavenger on the cluster.

use gleaner_workunits::{Invalid, invalid};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::Seconds;
use crate::figures::{Figures, Tally};
use crate::machine::Machine;
use crate::nodes::Nodes;
use crate::scavengers::{Cluborun, Gleaner, Naive, Scavenger};
use crate::scheduler::Scheduler;
use crate::workload::Workload;

const MAX_NODES: u32 = 200_000;
/// A scavenger that starves a job is removed this long after the log would have ended.
const OVERTIME: Seconds = 30 * 24 * 3600;
const MAX_UNIT_TIME: Seconds = 7 * 24 * 3600;
const JITTER: Seconds = 60;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// No scavenger
    None,
    /// Takes every idle node and never gives one back early
    Naive,
    /// CluBORun's rules for PBS, with its own poll and stop times
    Cluborun,
    /// The scavenger's real policy
    Gleaner,
}

/// What a poll shows of other users' jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum QueueVisibility {
    /// Every job's width and time limit, in order of arrival
    Listed,
    /// Only how many wait
    Counted,
}

/// Where the owners' jobs run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Placement {
    /// A job stays on the nodes where it began, so some nodes are partly used
    #[default]
    Fixed,
    /// Jobs are packed perfectly at every instant, as published simulators assume
    Ideal,
}

#[derive(Debug, Clone)]
pub struct Conditions {
    pub policy: Policy,
    pub scheduler: Scheduler,
    pub placement: Placement,
    pub visibility: QueueVisibility,
    pub node_size: u32,
    pub poll: Seconds,
    pub start_up: Seconds,
    pub leave: Seconds,
    /// Whole minutes.
    pub placeholder_time: Seconds,
    /// The length of each unit, if units cannot checkpoint.
    pub unit_time: Option<Seconds>,
    pub share_nodes: bool,
    pub caution: u8,
    pub max_jobs: Option<u32>,
    pub max_nodes: Option<u32>,
    pub keep_free: u32,
    /// Leaves out the polls at which nothing can change. The figures are the same.
    pub skips_polls: bool,
}

impl Conditions {
    /// Those of the published figures.
    pub fn standard(node_size: u32) -> Self {
        Self {
            policy: Policy::Gleaner,
            scheduler: Scheduler::default(),
            placement: Placement::default(),
            visibility: QueueVisibility::Listed,
            node_size,
            poll: 5,
            start_up: 5,
            leave: 5,
            placeholder_time: 1800,
            unit_time: None,
            share_nodes: false,
            caution: gleaner_policy::DEFAULT_CAUTION,
            max_jobs: None,
            max_nodes: None,
            keep_free: 0,
            skips_polls: true,
        }
    }

    fn check(&self, processors: u32) -> Result<(), Invalid> {
        if !(1..=processors).contains(&self.node_size) {
            Err(invalid!("the node size must be from 1 to the machine's {processors} processors"))
        } else if processors / self.node_size > MAX_NODES && self.policy != Policy::None {
            Err(invalid!("the machine would have over {MAX_NODES} nodes; give a larger node size"))
        } else if self.poll == 0 {
            Err(invalid!("the time between polls must be at least 1s"))
        } else if self.placeholder_time <= self.start_up + self.leave {
            Err(invalid!("a placeholder of whole minutes must outlast its start-up and leaving"))
        } else if self.share_nodes && self.policy != Policy::Gleaner {
            Err(invalid!("only the policy gleaner can share nodes"))
        } else if self.unit_time.is_some_and(|time| !(1..=MAX_UNIT_TIME).contains(&time)) {
            Err(invalid!("a unit must take from 1s to 7 days"))
        } else {
            Ok(())
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Replay {
    pub figures: Figures,
    pub tally: Tally,
}

/// `progress` hears what part of the log is done, from 0 to 1.
pub fn replay(
    workload: &Workload,
    conditions: &Conditions,
    progress: &dyn Fn(f64),
) -> Result<Replay, Invalid> {
    conditions.check(workload.processors)?;
    let machine = |nodes| Machine::new(workload, conditions.scheduler, nodes);
    // Owner jobs start on any free processors, so their places matter only to a scavenger.
    let base = run(machine(None), None, 0, &|_| ());
    let nodes = || {
        let is_fixed = conditions.placement == Placement::Fixed;
        is_fixed.then(|| Nodes::new(workload.processors, conditions.node_size))
    };
    let scavenger: Option<Box<dyn Scavenger>> = match conditions.policy {
        Policy::None => None,
        Policy::Naive => Some(Box::new(Naive(conditions))),
        Policy::Cluborun => Some(Box::new(Cluborun(conditions))),
        Policy::Gleaner => Some(Box::new(Gleaner::new(workload.processors, conditions))),
    };
    let removal = base.starts.iter().max().unwrap_or(&0) + OVERTIME;
    let tally = match scavenger {
        Some(_) => run(machine(nodes()), scavenger, removal, progress),
        None => base.clone(),
    };
    Ok(Replay { figures: Figures::new(workload, &base, &tally), tally })
}

fn run(
    mut machine: Machine,
    mut scavenger: Option<Box<dyn Scavenger + '_>>,
    removal: Seconds,
    progress: &dyn Fn(f64),
) -> Tally {
    let (window, mut next_poll) = (machine.tally.window.clone(), Seconds::MAX);
    while let Some(event) = machine.next_event() {
        let now = event.min(next_poll);
        let changed = machine.advance(now);
        let Some(scavenger) = scavenger.as_mut().filter(|_| now < removal) else {
            next_poll = Seconds::MAX;
            continue;
        };
        if changed {
            next_poll = next_poll.min(scavenger.first_poll_from(now));
        }
        if now == next_poll {
            next_poll = scavenger.poll(&mut machine).unwrap_or(Seconds::MAX);
            machine.schedule();
            progress(
                now.saturating_sub(window.start) as f64 / (window.end - window.start + 1) as f64,
            );
        }
    }
    machine.into_tally()
}

/// The same jobs in the same order, each up to a minute later. Backfill is chaotic, so only a mean
/// over many such replays tells what a scavenger does to waiting times.
pub fn jittered(workload: &Workload, seed: u64) -> Workload {
    let (mut random, mut workload) = (Xoshiro256PlusPlus::seed_from_u64(seed), workload.clone());
    let submits = workload.jobs.iter().map(|job| job.submit + random.random_range(0..=JITTER));
    let mut submits: Vec<Seconds> = submits.collect();
    submits.sort_unstable();
    workload.jobs.iter_mut().zip(submits).for_each(|(job, submit)| job.submit = submit);
    workload
}
