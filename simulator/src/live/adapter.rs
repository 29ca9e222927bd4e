//! The live cluster as a batch system, with no commands in between.

use std::path::Path;
use std::time::Duration;

use gleaner_adapters::{
    Abilities, BatchSystem, Error, Launch, MpiJob, OwnJob, Submission, async_trait,
};
use gleaner_policy::snapshot::{
    Capacity, Node, Partition, Placeholder, PlaceholderState, Queue, Request, RunningJob, Snapshot,
    WaitingJob,
};

use super::{Job, JobRequest, LiveCluster, Payload, Signal, node_name};

fn script(script: &Path, nodes: usize) -> Payload {
    let args = vec![script.to_string_lossy().into_owned()];
    Payload::Bash { args, folder: script.with_file_name(""), nodes, copies: 1 }
}

fn placeholder(job: &Job) -> Placeholder {
    let (state, nodes) = match job.has_started() {
        false => (PlaceholderState::Waiting, &job.request.named),
        true if job.is_cancelled => (PlaceholderState::Leaving, &job.nodes),
        true => (PlaceholderState::Running, &job.nodes),
    };
    let (id, tag) = (job.id.to_string(), job.request.name.clone());
    Placeholder {
        id,
        tag,
        state,
        nodes: nodes.clone(),
        part: None,
        time_left: job.time_left(),
        remark: None,
    }
}

#[async_trait]
impl BatchSystem for LiveCluster {
    fn abilities(&self) -> Abilities {
        Abilities {
            chooses_nodes: true,
            lowers_priority: true,
            cancels_gently: true,
            launch: Launch::Once,
            node_variable: "HOSTNAME",
        }
    }

    async fn poll(&mut self) -> Result<Snapshot, Error> {
        let (own, owners): (Vec<Job>, Vec<Job>) =
            self.jobs().into_iter().partition(|job| job.request.is_low_priority);
        let capacity = Capacity::cores(self.cores);
        let node = |node| Node {
            used: if owners.iter().any(|job| job.nodes.contains(&node)) {
                capacity
            } else {
                Capacity::default()
            },
            ..Node::idle(node_name(node), capacity)
        };
        let running = owners.iter().filter(|job| job.has_started()).map(|job| RunningJob {
            shares: job.nodes.iter().map(|&node| (node, self.cores)).collect(),
            elapsed: job.elapsed,
            time_left: Some(job.time_left()),
        });
        let waiting = owners.iter().filter(|job| job.is_in_line()).map(|job| {
            let request = Request::whole_nodes(job.request.width as u32);
            WaitingJob::new(job.id.to_string(), 0, request, Some(job.request.limit))
        });
        Ok(Snapshot {
            nodes: (0..self.nodes).map(node).collect(),
            pools: vec![(0..self.nodes).collect()],
            partitions: vec![Partition::new("model", 0)],
            placeholders: own.iter().map(placeholder).collect(),
            ..Snapshot::of(Queue::Listed { running: running.collect(), waiting: waiting.collect() })
        })
    }

    async fn submit(&mut self, submission: &Submission) -> Result<(), Error> {
        let Submission { tag, nodes, time, .. } = submission;
        let named = nodes.iter().filter_map(|name| self.node_named(name)).collect();
        let request =
            JobRequest::new("grid", nodes.len(), *time, script(&submission.script, nodes.len()));
        Self::submit(
            self,
            JobRequest { name: tag.clone(), named, is_low_priority: true, ..request },
        );
        Ok(())
    }

    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        for id in ids.iter().filter_map(|id| id.parse().ok()) {
            Self::cancel(self, id, Signal::SIGTERM);
        }
        Ok(())
    }

    async fn submit_mpi(&mut self, job: &MpiJob, file: &Path) -> Result<String, Error> {
        let nodes = job.nodes.unwrap_or(job.ranks.saturating_mul(job.threads).div_ceil(self.cores));
        let request = JobRequest::new(
            "grid",
            nodes as usize,
            Duration::from_secs(60 * job.minutes),
            script(file, 1),
        );
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self::submit(self, JobRequest { name, ..request }).to_string())
    }

    async fn own_jobs(&mut self) -> Result<Vec<OwnJob>, Error> {
        let own = self.jobs().into_iter().filter(|job| job.request.user == "grid");
        Ok(own.map(|job| OwnJob { id: job.id.to_string(), name: job.request.name }).collect())
    }
}
