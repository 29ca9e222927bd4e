//! One job of the live cluster, and its processes.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gleaner_policy::snapshot::NodeId;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::node_name;

#[derive(Debug, Clone)]
pub struct JobRequest {
    pub user: String,
    pub name: String,
    pub width: usize,
    /// Empty if any nodes will do.
    pub named: Vec<NodeId>,
    pub limit: Duration,
    pub is_held: bool,
    pub is_low_priority: bool,
    pub payload: Payload,
}

#[derive(Debug, Clone)]
pub enum Payload {
    /// It only has its nodes for this long.
    Occupy(Duration),
    /// Arguments for bash, which is started so many times on each of so many nodes.
    Bash { args: Vec<String>, folder: PathBuf, nodes: usize, copies: u32 },
}

impl JobRequest {
    pub fn new(user: &str, width: usize, limit: Duration, payload: Payload) -> Self {
        let (user, name, named) = (user.to_owned(), "job".to_owned(), Vec::new());
        Self { user, name, width, named, limit, is_held: false, is_low_priority: false, payload }
    }
}

#[derive(Debug, Clone)]
pub struct Job {
    pub id: u32,
    pub request: JobRequest,
    /// Empty while it waits.
    pub nodes: Vec<NodeId>,
    pub elapsed: Duration,
    pub is_cancelled: bool,
}

impl Job {
    pub fn has_started(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn time_left(&self) -> Duration {
        self.request.limit.saturating_sub(self.elapsed)
    }

    /// It waits for its turn.
    pub fn is_in_line(&self) -> bool {
        !self.has_started() && !self.request.is_held && !self.request.is_low_priority
    }
}

/// Dropping it kills its processes.
#[derive(Debug)]
pub struct Live {
    pub job: Job,
    processes: Vec<Child>,
}

impl Live {
    pub fn new(id: u32, request: JobRequest) -> Self {
        let job =
            Job { id, request, nodes: Vec::new(), elapsed: Duration::ZERO, is_cancelled: false };
        Self { job, processes: Vec::new() }
    }

    /// Says whether it found its nodes among the free ones.
    pub fn start(&mut self, free: &mut Vec<NodeId>, cores: u32) -> io::Result<bool> {
        let Job { request, nodes, .. } = &mut self.job;
        let suits = |node: &NodeId| request.named.is_empty() || request.named.contains(node);
        let found: Vec<NodeId> = free.iter().copied().filter(suits).take(request.width).collect();
        if found.len() < request.width {
            return Ok(false);
        }
        free.retain(|node| !found.contains(node));
        *nodes = found;
        if let Payload::Bash { args, folder, nodes: count, copies } = &request.payload {
            for &node in nodes.iter().take(*count).flat_map(|node| (0..*copies).map(move |_| node))
            {
                let mut bash = Command::new("/bin/bash");
                bash.args(args).current_dir(folder).process_group(0);
                bash.env("HOSTNAME", node_name(node)).env("NCPUS", cores.to_string());
                bash.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
                self.processes.push(bash.spawn()?);
            }
        }
        Ok(true)
    }

    pub fn outlives(&mut self, passed: Duration) -> bool {
        if !self.job.has_started() {
            return !self.job.is_cancelled;
        }
        self.job.elapsed += passed;
        self.processes.retain_mut(|process| matches!(process.try_wait(), Ok(None)));
        let is_busy = match self.job.request.payload {
            Payload::Occupy(time) => self.job.elapsed < time && !self.job.is_cancelled,
            Payload::Bash { .. } => !self.processes.is_empty(),
        };
        is_busy && !self.job.time_left().is_zero()
    }

    pub fn cancel(&mut self, signal: Signal) {
        self.job.is_cancelled = true;
        for process in &self.processes {
            let _ = killpg(Pid::from_raw(process.id().cast_signed()), signal);
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.cancel(Signal::SIGKILL);
        self.processes.iter_mut().for_each(|process| drop(process.wait()));
    }
}
