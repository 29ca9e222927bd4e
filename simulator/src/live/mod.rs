//! A small cluster in wall-clock time, whose jobs can be real processes on this machine. It is the
//! cluster of the demo, and stands behind the stand-in commands of the tests.

mod adapter;
mod job;

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gleaner_policy::snapshot::NodeId;
pub use nix::sys::signal::Signal;

use self::job::Live;
pub use self::job::{Job, JobRequest, Payload};

const CYCLE: Duration = Duration::from_millis(50);
/// Like people, the model's owners ask for more time than they use.
const OVERESTIMATE: u32 = 2;

#[derive(Debug, Clone, Copy)]
pub struct OwnerJob {
    /// Counted from the cluster's start.
    pub arrives: Duration,
    pub nodes: usize,
    pub runs: Duration,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// Core time that no owner job used.
    pub idle: Duration,
    /// Running jobs that were cancelled while an owner job waited.
    pub yields: u32,
    /// The longest that an owner job waited although no other owner job was in its way.
    pub longest_hold: Duration,
}

#[derive(Debug, Clone)]
pub struct LiveCluster {
    pub nodes: usize,
    pub cores: u32,
    state: Arc<Mutex<State>>,
}

#[derive(Debug)]
struct State {
    began: Instant,
    /// The time of the latest cycle.
    now: Duration,
    serial: u32,
    to_come: VecDeque<OwnerJob>,
    /// In order of arrival.
    jobs: Vec<Live>,
    /// For how long only placeholders have been in the way of the first waiting job.
    hold: Duration,
    tally: Tally,
}

pub fn node_name(node: NodeId) -> String {
    format!("node{:02}", node + 1)
}

impl LiveCluster {
    /// `owners` come in order of arrival.
    pub fn new(nodes: usize, cores: u32, owners: &[OwnerJob]) -> Self {
        let (now, serial, jobs, hold, tally) = Default::default();
        let to_come = owners.iter().copied().collect();
        let state = State { began: Instant::now(), now, serial, to_come, jobs, hold, tally };
        Self { nodes, cores, state: Arc::new(Mutex::new(state)) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tally(&self) -> Tally {
        self.state().tally
    }

    pub fn jobs(&self) -> Vec<Job> {
        self.state().jobs.iter().map(|live| live.job.clone()).collect()
    }

    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        (0..self.nodes).find(|&node| node_name(node) == name)
    }

    pub fn submit(&self, request: JobRequest) -> u32 {
        self.state().add(request)
    }

    /// Its processes get the signal, and it leaves when they have ended. Says whether it was there.
    pub fn cancel(&self, id: u32, signal: Signal) -> bool {
        let State { jobs, tally, .. } = &mut *self.state();
        let somebody_waits = jobs.iter().any(|live| live.job.is_in_line());
        let Some(live) = jobs.iter_mut().find(|live| live.job.id == id) else { return false };
        tally.yields +=
            u32::from(somebody_waits && live.job.has_started() && !live.job.is_cancelled);
        live.cancel(signal);
        jobs.retain_mut(|live| live.outlives(Duration::ZERO));
        true
    }

    /// Schedules until a job's script cannot be started.
    pub async fn run(&self) -> io::Error {
        loop {
            if let Err(error) = self.cycle() {
                return error;
            }
            tokio::time::sleep(CYCLE).await;
        }
    }

    /// First come first served, but a low-priority job takes whatever is free.
    pub fn cycle(&self) -> io::Result<()> {
        let state = &mut *self.state();
        let now = state.began.elapsed();
        let passed = now - std::mem::replace(&mut state.now, now);
        state.count(passed, self.nodes, self.cores);
        state.jobs.retain_mut(|live| live.outlives(passed));
        while let Some(OwnerJob { nodes, runs, .. }) =
            state.to_come.pop_front_if(|it| it.arrives <= now)
        {
            let id = state.add(JobRequest::new(
                "owner",
                nodes,
                runs * OVERESTIMATE,
                Payload::Occupy(runs),
            ));
            tracing::info!("an owner submits job {id} for {nodes} of the nodes");
        }

        let mut free: Vec<NodeId> = (0..self.nodes).collect();
        free.retain(|node| state.jobs.iter().all(|live| !live.job.nodes.contains(node)));
        for live in state.jobs.iter_mut().filter(|live| live.job.is_in_line()) {
            if !live.start(&mut free, self.cores)? {
                break;
            }
            let names: Vec<String> = live.job.nodes.iter().copied().map(node_name).collect();
            let held = std::mem::take(&mut state.hold).as_secs_f64();
            tracing::info!(
                "job {} starts on {}, held for {held:.1} s",
                live.job.id,
                names.join(",")
            );
        }
        let mut low = state
            .jobs
            .iter_mut()
            .filter(|live| live.job.request.is_low_priority && !live.job.has_started());
        low.try_for_each(|live| live.start(&mut free, self.cores).map(drop))
    }
}

impl State {
    fn add(&mut self, request: JobRequest) -> u32 {
        self.serial += 1;
        self.jobs.push(Live::new(self.serial, request));
        self.serial
    }

    fn count(&mut self, passed: Duration, nodes: usize, cores: u32) {
        let owners =
            self.jobs.iter().map(|live| &live.job).filter(|job| !job.request.is_low_priority);
        let unowned = nodes - owners.clone().map(|job| job.nodes.len()).sum::<usize>();
        self.tally.idle += passed * unowned as u32 * cores;
        if owners
            .clone()
            .find(|job| job.is_in_line())
            .is_some_and(|job| job.request.width <= unowned)
        {
            self.hold += passed;
            self.tally.longest_hold = self.tally.longest_hold.max(self.hold);
        }
    }
}
