//! Slurm, through `sinfo`, `squeue`, `scontrol`, `sbatch` and `scancel`.

mod assemble;
mod jobs;
mod nodes;
mod reasons;
mod reservations;
#[cfg(test)]
mod tests;
mod text;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use self::assemble::{Observed, Site};
use self::jobs::{JobRow, JobState};
use self::reservations::Reservation;
use crate::{BatchSystem, Error, Launcher, NAME_PREFIX, Snapshot, Submission, command};

pub const COMMANDS: [&str; 5] = ["sinfo", "squeue", "scontrol", "sbatch", "scancel"];

/// Without it, `squeue` silently cuts an array's list of tasks short.
const FULL_LISTS: (&str, &str) = ("SLURM_BITSTR_LEN", "0");
const UNIX_TIMES: (&str, &str) = ("SLURM_TIME_FORMAT", "%s");
/// The most that Slurm accepts. Otherwise an old waiting placeholder would go before owners' jobs.
const LOWEST_PRIORITY: &str = "--nice=2147483645";
const SITE_REFRESH: Duration = Duration::from_secs(600);
const RESERVATIONS_REFRESH: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// Starts the tag of each of this scavenger's placeholders.
    pub tag_prefix: String,
    /// Where placeholders start and write their logs.
    pub folder: PathBuf,
    /// Empty means the cluster's default partition.
    pub partitions: Vec<String>,
    /// All that the site allows, if it says.
    pub allowed_partitions: Option<Vec<String>>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub args: Vec<String>,
}

#[derive(Debug)]
pub struct Slurm {
    settings: Settings,
    user: u32,
    site: Option<(Site, Instant)>,
    reservations: Vec<Reservation>,
    reservations_read: Option<Instant>,
    /// The nodes that each waiting job excludes, which only a second `squeue` can tell.
    exclusions: HashMap<String, String>,
}

async fn ask(program: &str, args: &[&str]) -> Result<Vec<u8>, Error> {
    let args: Vec<String> = args.iter().map(|&arg| arg.to_owned()).collect();
    command::run(program, &args, &[FULL_LISTS, UNIX_TIMES], "").await
}

impl Slurm {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            user: nix::unistd::getuid().as_raw(),
            site: None,
            reservations: Vec::new(),
            reservations_read: None,
            exclusions: HashMap::new(),
        }
    }

    async fn site(&mut self) -> Result<Site, Error> {
        if let Some((site, read)) = self.site
            && read.elapsed() < SITE_REFRESH
        {
            return Ok(site);
        }
        let site = Site::parse(&ask("scontrol", &["show", "config"]).await?)?;
        self.site = Some((site, Instant::now()));
        Ok(site)
    }

    async fn update_reservations(&mut self) -> Result<(), Error> {
        if self.reservations_read.is_none_or(|read| read.elapsed() > RESERVATIONS_REFRESH) {
            let output = ask("scontrol", &["--oneliner", "show", "reservation"]).await?;
            self.reservations = reservations::parse(&output)?;
            self.reservations_read = Some(Instant::now());
        }
        Ok(())
    }

    /// Asks only when a job has joined the queue.
    async fn update_exclusions(&mut self, jobs: &[JobRow]) -> Result<(), Error> {
        let mut others =
            jobs.iter().filter(|job| job.state == JobState::Waiting && !job.is_a_placeholder());
        if others.any(|job| !self.exclusions.contains_key(&job.id)) {
            let output =
                ask("squeue", &["--all", "--noheader", "--states=PENDING", "--format=%A|%x"])
                    .await?;
            let output = String::from_utf8_lossy(&output);
            let rows = output.lines().filter_map(|line| line.split_once('|'));
            self.exclusions = rows.map(|(id, nodes)| (id.to_owned(), nodes.to_owned())).collect();
        }
        Ok(())
    }

    fn sbatch_args(&self, submission: &Submission) -> Vec<String> {
        let Settings { folder, account, qos, args, .. } = &self.settings;
        let Submission { tag, nodes, partition, time, .. } = submission;
        let mut all = Vec::new();
        all.extend(account.iter().map(|account| format!("--account={account}")));
        all.extend(qos.iter().map(|qos| format!("--qos={qos}")));
        if !args.iter().any(|arg| arg.starts_with("--mem")) {
            all.push("--mem=0".into());
        }
        all.extend(args.iter().cloned());
        // Last, so that no argument of the user's can undo what the scavenger relies on.
        all.extend([
            format!("--job-name={NAME_PREFIX}{tag}"),
            format!("--chdir={}", folder.display()),
            format!("--output={tag}.log"),
            format!("--partition={partition}"),
            format!("--nodelist={}", nodes.join(",")),
            format!("--nodes={}", nodes.len()),
            format!("--time={}", time.as_secs() / 60),
        ]);
        all.extend(["--exclusive", "--no-requeue", LOWEST_PRIORITY].map(String::from));
        all
    }
}

impl BatchSystem for Slurm {
    fn launcher(&self, nodes: usize) -> Launcher {
        // One worker that leaves or fails must not take the others with it.
        let srun = format!(
            "srun --ntasks={nodes} --ntasks-per-node=1 --cpus-per-task=\"$SLURM_CPUS_ON_NODE\" \
             --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit=0 --wait=0 "
        );
        Launcher {
            prefix: if nodes > 1 { srun } else { String::new() },
            node_variable: "SLURMD_NODENAME",
        }
    }

    async fn poll(&mut self) -> Result<Snapshot, Error> {
        let site = self.site().await?;
        self.update_reservations().await?;
        // Nodes first: the jobs are the newer reading, and settle any disagreement.
        let nodes =
            nodes::parse(&ask("sinfo", &["--all", "--noheader", "--Node", nodes::FORMAT]).await?)?;
        let folder = self.settings.folder.to_string_lossy().into_owned();
        let output = ask("squeue", &["--all", "--noheader", &jobs::format(&folder)]).await?;
        let jobs = jobs::parse(&output, &folder)?;
        self.update_exclusions(&jobs).await?;
        let Self { settings, user, exclusions, reservations, .. } = self;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let closings = reservations::closings(reservations, now.as_secs());
        Observed { site, nodes, jobs, exclusions, closings }.snapshot(settings, *user)
    }

    async fn submit(&mut self, submission: &Submission) -> Result<(), Error> {
        command::run("sbatch", &self.sbatch_args(submission), &[], &submission.script)
            .await
            .map(drop)
    }

    /// A plain `scancel` is the fastest way found to pass a node on.
    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        command::run("scancel", ids, &[], "").await.map(drop)
    }
}
