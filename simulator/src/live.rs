//! A small cluster in wall-clock time. Owner jobs only occupy nodes, first come first served;
//! placeholders are real processes on this machine.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gleaner_adapters::{
    BatchSystem, Capacity, Error, Launcher, Node, NodeId, Obstacle, Partition, Placeholder,
    PlaceholderState, Queue, Request, RunningJob, Snapshot, Submission, WaitingJob,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

const NODE_VARIABLE: &str = "MODEL_NODE";
const CYCLE: Duration = Duration::from_millis(50);
/// Like people, the model's owners ask for more time than they use.
const OVERESTIMATE: u32 = 2;

#[derive(Debug, Clone, Copy)]
pub struct OwnerJob {
    /// Counted from the cluster's start.
    pub arrives: Duration,
    pub nodes: u32,
    pub runs: Duration,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// Core time that no owner job used.
    pub idle: Duration,
    /// Placeholders that were cancelled while an owner job waited.
    pub yields: u32,
    /// The longest that an owner job waited although no other owner job was in its way.
    pub longest_hold: Duration,
}

#[derive(Debug, Clone)]
pub struct LiveCluster(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    nodes: usize,
    cores: u32,
    /// Where placeholders start and write their logs.
    folder: PathBuf,
    began: Instant,
    /// The time of the latest cycle.
    now: Duration,
    serial: u32,
    to_come: VecDeque<OwnerJob>,
    waiting: VecDeque<(u32, OwnerJob)>,
    /// For how long only placeholders have been in the way of the first waiting job.
    hold: Duration,
    running: Vec<Started>,
    pilots: Vec<Pilot>,
    tally: Tally,
}

#[derive(Debug)]
struct Started {
    nodes: Vec<NodeId>,
    began: Duration,
    ends: Duration,
    limit: Duration,
}

/// A placeholder. Dropping it kills its process.
#[derive(Debug)]
struct Pilot {
    id: u32,
    node: NodeId,
    submission: Submission,
    process: Option<Child>,
    time_left: Duration,
    cancelled: bool,
}

fn node_name(node: NodeId) -> String {
    format!("n{}", node + 1)
}

impl LiveCluster {
    /// `owners` come in order of arrival.
    pub fn new(nodes: usize, cores: u32, owners: &[OwnerJob], folder: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(State {
            nodes,
            cores,
            folder,
            began: Instant::now(),
            now: Duration::ZERO,
            serial: 0,
            to_come: owners.iter().copied().collect(),
            waiting: VecDeque::new(),
            hold: Duration::ZERO,
            running: Vec::new(),
            pilots: Vec::new(),
            tally: Tally::default(),
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tally(&self) -> Tally {
        self.state().tally
    }

    /// Schedules until a placeholder cannot be started.
    pub async fn run(&self) -> io::Error {
        loop {
            if let Err(error) = self.state().cycle() {
                return error;
            }
            tokio::time::sleep(CYCLE).await;
        }
    }
}

impl State {
    fn cycle(&mut self) -> io::Result<()> {
        let now = self.began.elapsed();
        let passed = now - std::mem::replace(&mut self.now, now);
        let unowned = (0..self.nodes).filter(|&node| !self.is_owned(node)).count() as u32;
        self.tally.idle += passed * unowned * self.cores;
        if self.waiting.front().is_some_and(|(_, job)| job.nodes <= unowned) {
            self.hold += passed;
            self.tally.longest_hold = self.tally.longest_hold.max(self.hold);
        }

        self.running.retain(|job| job.ends > now);
        self.pilots.retain_mut(|pilot| pilot.outlives(passed));
        while let Some(job) = self.to_come.pop_front_if(|job| job.arrives <= now) {
            self.serial += 1;
            tracing::info!("an owner submits job {} for {} of the nodes", self.serial, job.nodes);
            self.waiting.push_back((self.serial, job));
        }
        self.start_owners();
        for at in 0..self.pilots.len() {
            if self.is_free(self.pilots[at].node) {
                self.pilots[at].start(&self.folder, self.cores)?;
            }
        }
        Ok(())
    }

    fn start_owners(&mut self) {
        let mut free: Vec<NodeId> = (0..self.nodes).filter(|&node| self.is_free(node)).collect();
        while let Some((id, job)) =
            self.waiting.pop_front_if(|(_, job)| job.nodes as usize <= free.len())
        {
            let nodes: Vec<NodeId> = free.drain(..job.nodes as usize).collect();
            let names: Vec<String> = nodes.iter().copied().map(node_name).collect();
            let held = std::mem::take(&mut self.hold).as_secs_f64();
            tracing::info!("job {id} starts on {}, held for {held:.1} s", names.join(","));
            let (ends, limit) = (self.now + job.runs, self.now + job.runs * OVERESTIMATE);
            self.running.push(Started { nodes, began: self.now, ends, limit });
        }
    }

    fn is_owned(&self, node: NodeId) -> bool {
        self.running.iter().any(|job| job.nodes.contains(&node))
    }

    fn is_free(&self, node: NodeId) -> bool {
        let runs_there = |pilot: &Pilot| pilot.node == node && pilot.process.is_some();
        !self.is_owned(node) && !self.pilots.iter().any(runs_there)
    }

    fn snapshot(&self) -> Snapshot {
        let capacity = Capacity::cores(self.cores);
        let node = |node| Node {
            used: if self.is_owned(node) { capacity } else { Capacity::default() },
            ..Node::idle(node_name(node), capacity)
        };
        let running = self.running.iter().map(|job| RunningJob {
            shares: job.nodes.iter().map(|&node| (node, self.cores)).collect(),
            elapsed: self.now - job.began,
            time_left: Some(job.limit.saturating_sub(self.now)),
        });
        let waiting = self.waiting.iter().map(|(id, job)| WaitingJob {
            id: id.to_string(),
            copies: 1,
            pools: vec![0],
            required: Vec::new(),
            request: Request::whole_nodes(job.nodes),
            time_limit: Some(job.runs * OVERESTIMATE),
            obstacle: Obstacle::Nodes,
        });
        Snapshot {
            nodes: (0..self.nodes).map(node).collect(),
            pools: vec![(0..self.nodes).collect()],
            partitions: vec![Partition { name: "model".into(), pool: 0, max_time: None }],
            placeholders: self.pilots.iter().map(Pilot::as_seen).collect(),
            queue: Queue::Listed { running: running.collect(), waiting: waiting.collect() },
            hole_margin: Duration::ZERO,
        }
    }
}

impl Pilot {
    fn start(&mut self, folder: &Path, cores: u32) -> io::Result<()> {
        let file = |extension: &str| folder.join(format!("{}.{extension}", self.submission.tag));
        fs::write(file("sh"), &self.submission.script)?;
        let log = File::create(file("log"))?;
        let mut command = Command::new("/bin/bash");
        command.arg(file("sh")).current_dir(folder).env("NCPUS", cores.to_string());
        command.env(NODE_VARIABLE, node_name(self.node));
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        self.process = Some(command.process_group(0).kill_on_drop(true).spawn()?);
        Ok(())
    }

    fn outlives(&mut self, passed: Duration) -> bool {
        let Some(process) = &mut self.process else { return true };
        self.time_left = self.time_left.saturating_sub(passed);
        !self.time_left.is_zero() && matches!(process.try_wait(), Ok(None))
    }

    /// Says whether it has a process, which is given time to leave.
    fn cancel(&mut self) -> bool {
        self.cancelled = true;
        let pid = self.process.as_ref().and_then(|process| process.id()?.try_into().ok());
        pid.is_some_and(|pid| kill(Pid::from_raw(pid), Signal::SIGTERM).is_ok())
    }

    fn as_seen(&self) -> Placeholder {
        Placeholder {
            id: self.id.to_string(),
            tag: self.submission.tag.clone(),
            state: match self.process {
                None => PlaceholderState::Waiting,
                Some(_) if self.cancelled => PlaceholderState::Leaving,
                Some(_) => PlaceholderState::Running,
            },
            nodes: vec![self.node],
            time_left: self.time_left,
        }
    }
}

impl BatchSystem for LiveCluster {
    fn launcher(&self, _nodes: usize) -> Launcher {
        Launcher { prefix: String::new(), node_variable: NODE_VARIABLE }
    }

    async fn poll(&mut self) -> Result<Snapshot, Error> {
        Ok(self.state().snapshot())
    }

    async fn submit(&mut self, submission: &Submission) -> Result<(), Error> {
        let state = &mut *self.state();
        let node = (0..state.nodes).find(|&node| [node_name(node)] == submission.nodes[..]);
        let unknown = || Error::Misconfigured("a placeholder here takes one node".into());
        state.serial += 1;
        state.pilots.push(Pilot {
            id: state.serial,
            node: node.ok_or_else(unknown)?,
            submission: submission.clone(),
            process: None,
            time_left: submission.time,
            cancelled: false,
        });
        Ok(())
    }

    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        let State { pilots, tally, waiting, .. } = &mut *self.state();
        pilots.retain_mut(|pilot| {
            if pilot.cancelled || !ids.contains(&pilot.id.to_string()) {
                return true;
            }
            let ran = pilot.cancel();
            tally.yields += u32::from(ran && !waiting.is_empty());
            ran
        });
        Ok(())
    }
}
