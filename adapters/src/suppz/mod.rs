//! SUPPZ, through `pult`, `mps`, `mqinfo`, `mpirun` and `mcancel`.
//!
//! Experimental: it is written from manuals and screenshots, and has never met a real system.

mod assemble;
mod text;

use std::path::{Path, PathBuf};
use std::time::Duration;

use gleaner_policy::snapshot::Snapshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::assemble::{DEFAULT_SYSTEM, Observed};
use crate::settings::{minutes, split_script};
use crate::{
    Abilities, BatchSystem, Error, Launch, MpiJob, OwnJob, Settings, Submission, async_trait,
};

/// `mcancel` returns only when its job has gone, and no poll may wait for that.
const CANCEL_TIME: Duration = Duration::from_secs(2);
const MOST_CANCELS: usize = 64;

#[derive(Debug)]
pub struct Suppz {
    settings: Settings,
    cancels: JoinSet<Result<Vec<u8>, Error>>,
}

impl Suppz {
    pub fn new(mut settings: Settings) -> Self {
        // An MPI library's `mpirun` would start the program here, on the login node.
        settings.commands = settings.commands.beside("mps", "mpirun");
        Self { settings, cancels: JoinSet::new() }
    }

    /// Holds a placeholder's nodes and minutes, which nothing shows while it waits.
    fn size_file(&self, tag: &str) -> PathBuf {
        self.settings.folder.join(format!("{tag}.size"))
    }

    fn asked_for(&self, tag: &str) -> (usize, Duration) {
        let text = std::fs::read_to_string(self.size_file(tag)).unwrap_or_default();
        let mut numbers = text.split(' ').map(|word| word.parse::<u32>().unwrap_or(1));
        let mut next = || numbers.next().unwrap_or(1);
        (next() as usize, Duration::from_secs(60) * next())
    }

    async fn mpirun(&self, options: Vec<String>, script: &Path) -> Result<String, Error> {
        let call =
            self.settings.commands.call("mpirun").args(options).args([script.to_string_lossy()]);
        let reply = call.in_folder(split_script(script).0).reply().await?;
        let text = String::from_utf8_lossy(&reply.stdout);
        let id = text.lines().find_map(|line| {
            line.trim().strip_prefix("Task \"")?.strip_suffix("\" queued successfully")
        });
        id.filter(|_| reply.status == Some(0)).map(str::to_owned).ok_or_else(|| reply.failure())
    }
}

fn options(
    args: &[String],
    system: Option<&str>,
    ranks: u64,
    each: Option<u32>,
    minutes: u64,
) -> Vec<String> {
    let system = system.filter(|name| *name != DEFAULT_SYSTEM).map(|name| ("-s", name.to_owned()));
    let numbers =
        [("-np", Some(ranks)), ("-ppn", each.map(u64::from)), ("-maxtime", Some(minutes))];
    let numbers =
        numbers.into_iter().filter_map(|(name, number)| Some((name, number?.to_string())));
    let options = system.into_iter().chain(numbers);
    args.iter().cloned().chain(options.flat_map(|(name, value)| [name.to_owned(), value])).collect()
}

fn mpi_options(job: &MpiJob, args: &[String]) -> Vec<String> {
    let each = job.nodes.map(|nodes| job.ranks.div_ceil(nodes.max(1)));
    options(args, job.partition.as_deref(), job.ranks.into(), each, job.minutes)
}

#[async_trait]
impl BatchSystem for Suppz {
    fn abilities(&self) -> Abilities {
        Abilities {
            chooses_nodes: false,
            lowers_priority: false,
            cancels_gently: false,
            launch: Launch::AtLeastOnce,
            node_variable: "HOSTNAME",
        }
    }

    async fn poll(&mut self) -> Result<Snapshot, Error> {
        let commands = &self.settings.commands;
        let own_jobs = text::mps(&commands.call("mps").output().await?)?;
        let pult = text::pult(&commands.call("pult t").output().await?)?;
        let mut observed = Observed { settings: &self.settings, pult, own_jobs, mqinfo: None };
        if observed.others_waiting() > 0 {
            let output = commands.call("mqinfo").output().await;
            observed.mqinfo = output.ok().as_deref().and_then(text::mqinfo);
        }
        Ok(observed.snapshot(|tag| self.asked_for(tag)))
    }

    async fn submit(&mut self, submission: &Submission) -> Result<(), Error> {
        let Submission { tag, nodes, partition, time, script, .. } = submission;
        // Without the file it is taken for one node, until it starts.
        let _ = std::fs::write(self.size_file(tag), format!("{} {}", nodes.len(), minutes(*time)));
        let options = options(
            &self.settings.args,
            Some(partition),
            nodes.len() as u64,
            Some(1),
            minutes(*time),
        );
        self.mpirun(options, script).await.map(drop)
    }

    /// What `mcancel` answers is not known, so only the next poll tells whether it worked.
    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        while self.cancels.try_join_next().is_some() {}
        // SUPPZ takes these for masks.
        let exact = ids.iter().filter(|id| !id.is_empty() && !id.contains(['*', '?', '[']));
        for id in exact.take(MOST_CANCELS.saturating_sub(self.cancels.len())) {
            self.cancels.spawn(self.settings.commands.call("mcancel").args([id]).output());
        }
        let _ =
            timeout(CANCEL_TIME, async { while self.cancels.join_next().await.is_some() {} }).await;
        self.settings.commands.find("mcancel").map(drop)
    }

    async fn own_jobs(&mut self) -> Result<Vec<OwnJob>, Error> {
        let jobs = text::mps(&self.settings.commands.call("mps").output().await?)?.into_iter();
        Ok(jobs
            .map(|(id, _)| OwnJob { name: id.split('.').next().unwrap_or_default().into(), id })
            .collect())
    }

    fn mpi_remark(&self, job: &MpiJob) -> String {
        format!("# mpirun {} THIS_FILE\n", mpi_options(job, &[]).join(" "))
    }

    async fn submit_mpi(&mut self, job: &MpiJob, script: &Path) -> Result<String, Error> {
        self.mpirun(mpi_options(job, &job.args), script).await
    }
}
