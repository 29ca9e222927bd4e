//! Cleo, through `cleo-client` and `tasks`.
//!
//! `cleo-submit` is not used: it sends the whole environment, which every user can then read.

mod assemble;
mod listing;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use gleaner_policy::snapshot::Snapshot;

use self::listing::CleoQueue;
use crate::command::Call;
use crate::settings::{split_script, unix_time};
use crate::{
    Abilities, BatchSystem, Error, Launch, MpiJob, OwnJob, Settings, Submission, async_trait,
};

/// 0 would give the default, which is the highest.
const LOWEST_PRIORITY: [&str; 2] = ["-P", "1"];

#[derive(Debug)]
pub struct Cleo(Settings);

impl Cleo {
    pub fn new(settings: Settings) -> Self {
        Self(settings)
    }

    async fn list(&self, flags: &str) -> Result<Vec<CleoQueue>, Error> {
        listing::parse(&self.0.commands.call("cleo-client -R -V").args([flags]).output().await?)
    }
}

/// Gives the job's id, as `queue:number`.
async fn add(call: Call, cores: u64, time: Duration, script: &Path) -> Result<String, Error> {
    let (folder, name) = split_script(script);
    // Cleo splits a command again, and alters some characters.
    let is_safe =
        |path: &&str| path.chars().all(|c| c.is_ascii_alphanumeric() || "_./-".contains(c));
    let program = script.to_str().filter(is_safe).map_or(format!("./{name}"), str::to_owned);
    let size = ["-n", &cores.to_string(), "-l", &time.as_secs().to_string(), "-c", &program];
    let reply = call.args(size).in_folder(folder).reply().await?;
    let text = String::from_utf8_lossy(&reply.stdout);
    let added = text.split_once("Successfully added to queue ").and_then(|(_, rest)| {
        let (queue, rest) = rest.split_once(" (ID=")?;
        Some(format!("{queue}:{}", rest.split_once(')')?.0))
    });
    added.filter(|_| reply.status == Some(0)).ok_or_else(|| reply.failure())
}

#[async_trait]
impl BatchSystem for Cleo {
    fn abilities(&self) -> Abilities {
        Abilities {
            chooses_nodes: false,
            lowers_priority: true,
            cancels_gently: false,
            launch: Launch::PerCore,
            node_variable: "HOSTNAME",
        }
    }

    async fn poll(&mut self) -> Result<Snapshot, Error> {
        let (queues, mut own) = (self.list(listing::EVERY_JOB).await?, None);
        if !queues.iter().all(CleoQueue::is_genuine) {
            let listed = self.list(listing::OWN_JOBS).await?;
            own = Some(
                listed
                    .iter()
                    .flat_map(|queue| queue.jobs.iter().map(|job| queue.id_of(job)))
                    .collect(),
            );
        }
        assemble::snapshot(&queues, own.as_ref(), &self.0, unix_time())
    }

    async fn submit(&mut self, submission: &Submission) -> Result<(), Error> {
        let Submission { nodes, each, partition, time, script, .. } = submission;
        let call = self.0.commands.call("cleo-client").args(&self.0.args).args(["-q", partition]);
        let cores = nodes.len() as u64 * u64::from(each.cores);
        add(call.args(LOWEST_PRIORITY), cores, *time, script).await.map(drop)
    }

    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        let mut by_queue = BTreeMap::<&str, Vec<&str>>::new();
        // `tasks -d all` would end every job of the account.
        let is_number = |(_, id): &(&str, &str)| id.parse::<u64>().is_ok();
        for (queue, id) in ids.iter().filter_map(|id| id.rsplit_once(':')).filter(is_number) {
            by_queue.entry(queue).or_default().push(id);
        }
        let mut outcome = Ok(());
        for (queue, ids) in by_queue {
            let reply = self
                .0
                .commands
                .call("tasks")
                .args(["-q", queue, "-d", &ids.join(",")])
                .reply()
                .await?;
            if reply.status != Some(0)
                && !String::from_utf8_lossy(&reply.stdout).contains("No such task")
            {
                outcome = Err(reply.failure());
            }
        }
        outcome
    }

    async fn own_jobs(&mut self) -> Result<Vec<OwnJob>, Error> {
        let mut own = Vec::new();
        for queue in self.list(listing::OWN_JOBS).await? {
            let jobs = queue
                .jobs
                .iter()
                .filter(|job| job.text("User") == self.0.user && job.text("Owner_id").is_empty());
            own.extend(
                jobs.map(|job| OwnJob { id: queue.id_of(job), name: job.text("Short_exe").into() }),
            );
        }
        Ok(own)
    }

    fn mpi_remark(&self, job: &MpiJob) -> String {
        let queue = job.partition.as_ref().map_or(String::new(), |queue| format!(" -q {queue}"));
        format!(
            "# cleo-client{queue} -n {} -l {} -c THIS_FILE\n",
            job.ranks,
            job.minutes.saturating_mul(60)
        )
    }

    async fn submit_mpi(&mut self, job: &MpiJob, script: &Path) -> Result<String, Error> {
        let queue = job.partition.iter().flat_map(|queue| ["-q", queue]);
        let call = self.0.commands.call("cleo-client").args(&job.args).args(queue);
        add(call, job.ranks.into(), Duration::from_secs(job.minutes.saturating_mul(60)), script)
            .await
    }
}
