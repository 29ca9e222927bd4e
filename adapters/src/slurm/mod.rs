//! Slurm, through `sinfo`, `squeue`, `scontrol`, `sbatch` and `scancel`.

mod assemble;
mod backlog;
mod jobs;
mod mpi;
mod nodes;
mod partitions;
mod reasons;
mod reservations;
#[cfg(test)]
mod tests;
mod text;

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use gleaner_policy::snapshot::Snapshot;

use self::assemble::{Observed, Site};
use self::backlog::{Backlog, Sdiag};
use self::jobs::{JobRow, JobState};
use self::reservations::Reservation;
use crate::command::quote;
use crate::settings::{minutes, split_script, unix_time};
use crate::{
    Abilities, BatchSystem, Error, Launch, MpiJob, OwnJob, Settings, Submission, async_trait,
};

/// Without the first, `squeue` silently cuts an array's list of tasks short.
const PLAIN_OUTPUT: &[(&str, &str)] = &[("SLURM_BITSTR_LEN", "0"), ("SLURM_TIME_FORMAT", "%s")];
/// The most that Slurm accepts. Otherwise an old waiting placeholder would go before owners' jobs.
const LOWEST_PRIORITY: &str = "--nice=2147483645";
const SITE_REFRESH: Duration = Duration::from_secs(600);
const RESERVATIONS_REFRESH: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Slurm {
    settings: Settings,
    user: u32,
    site: Option<(Site, Instant)>,
    reservations: Vec<Reservation>,
    reservations_read: Option<Instant>,
    /// The nodes that each waiting job excludes, which only a second `squeue` can tell.
    exclusions: HashMap<String, String>,
    /// Where jobs are hidden: their count, and the placeholders that waited at the last poll.
    hidden: Option<(Backlog, Vec<String>)>,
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
            hidden: None,
        }
    }

    async fn ask(&self, line: &str) -> Result<Vec<u8>, Error> {
        self.settings.commands.call(line).env(PLAIN_OUTPUT).output().await
    }

    async fn site(&mut self) -> Result<Site, Error> {
        if let Some((site, read)) = self.site
            && read.elapsed() < SITE_REFRESH
        {
            return Ok(site);
        }
        let site = Site::parse(&self.ask("scontrol show config").await?)?;
        self.site = Some((site, Instant::now()));
        Ok(site)
    }

    async fn update_reservations(&mut self) -> Result<(), Error> {
        if self.reservations_read.is_none_or(|read| read.elapsed() > RESERVATIONS_REFRESH) {
            let output = self.ask("scontrol --oneliner show reservation").await?;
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
                self.ask("squeue --all --noheader --states=PENDING --format=%A|%x").await?;
            let output = String::from_utf8_lossy(&output);
            let rows = output.lines().filter_map(|line| line.split_once('|'));
            self.exclusions = rows.map(|(id, nodes)| (id.to_owned(), nodes.to_owned())).collect();
        }
        Ok(())
    }

    async fn count_hidden(&mut self, jobs: &[JobRow]) -> Result<u32, Error> {
        let (sdiag, file) =
            (Sdiag::parse(&self.ask("sdiag").await?)?, self.settings.folder.join("backlog"));
        let own: Vec<&JobRow> =
            jobs.iter().filter(|job| job.is_own(&self.settings, self.user)).collect();
        let (backlog, waiting) =
            self.hidden.get_or_insert_with(|| (Backlog::load(&file), Vec::new()));
        let (before, count) = (*backlog, backlog.update(sdiag, &own));
        if *backlog != before {
            backlog.save(&file);
        }
        *waiting = own
            .iter()
            .filter(|job| job.state == JobState::Waiting)
            .map(|job| job.id.clone())
            .collect();
        Ok(count)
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
            format!("--job-name={}", submission.name()),
            format!("--chdir={}", folder.display()),
            format!("--output={tag}.log"),
            format!("--partition={partition}"),
            format!("--nodelist={}", nodes.join(",")),
            format!("--nodes={}", nodes.len()),
            format!("--time={}", minutes(*time)),
        ]);
        all.extend(
            ["--exclusive", "--no-requeue", "--open-mode=append", LOWEST_PRIORITY]
                .map(String::from),
        );
        all
    }
}

#[async_trait]
impl BatchSystem for Slurm {
    fn abilities(&self) -> Abilities {
        Abilities {
            chooses_nodes: true,
            lowers_priority: true,
            cancels_gently: true,
            launch: Launch::Once,
            node_variable: "SLURMD_NODENAME",
        }
    }

    async fn poll(&mut self) -> Result<Snapshot, Error> {
        let site = self.site().await?;
        self.update_reservations().await?;
        // Nodes first: the jobs are the newer reading, and settle any disagreement.
        let nodes = nodes::parse(
            &self.ask(&format!("sinfo --all --noheader --Node {}", nodes::FORMAT)).await?,
        )?;
        let folder = self.settings.folder.to_string_lossy().into_owned();
        let output =
            self.ask(&format!("squeue --all --noheader {}", jobs::format(&folder))).await?;
        let jobs = jobs::parse(&output, &folder)?;
        self.update_exclusions(&jobs).await?;
        let hidden = if site.hides_jobs { Some(self.count_hidden(&jobs).await?) } else { None };
        let Self { settings, user, exclusions, reservations, .. } = self;
        let closings = reservations::closings(reservations, unix_time());
        Observed { site, nodes, jobs, hidden, exclusions, closings }.snapshot(settings, *user)
    }

    async fn submit(&mut self, submission: &Submission) -> Result<(), Error> {
        // One worker that leaves or fails must not take the others with it.
        let launcher = match submission.nodes.len() {
            1 => String::new(),
            nodes => format!(
                "{} --ntasks={nodes} --ntasks-per-node=1 --cpus-per-task=\"$SLURM_CPUS_ON_NODE\" \
                 --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit=0 --wait=0 ",
                quote(&self.settings.commands.find("srun")?)
            ),
        };
        let script =
            format!("#!/bin/bash\nexec {launcher}/bin/bash {}\n", quote(&submission.script));
        let sbatch = self.settings.commands.call("sbatch").args(self.sbatch_args(submission));
        sbatch.input(script).output().await.map(drop)
    }

    /// A plain `scancel` is the fastest way found to pass a node on.
    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        self.settings.commands.call("scancel").args(ids).output().await?;
        if let Some((backlog, waiting)) = &mut self.hidden {
            backlog.withdrawn(waiting.extract_if(.., |id| ids.contains(id)).count());
        }
        Ok(())
    }

    fn mpi_header(&self, job: &MpiJob) -> String {
        mpi::header(job)
    }

    async fn submit_mpi(&mut self, job: &MpiJob, script: &Path) -> Result<String, Error> {
        // Slurm obeys `#PBS` lines anywhere in a script, and those of a user's are carried over already.
        let sbatch = self.settings.commands.call("sbatch --parsable --ignore-pbs").args(&job.args);
        let sbatch = sbatch.args([script.to_string_lossy()]).personal(job.is_personal);
        let output = sbatch.in_folder(split_script(script).0).output().await?;
        let id = String::from_utf8_lossy(&output)
            .trim()
            .split(';')
            .next()
            .and_then(|id| id.parse::<u32>().ok());
        Ok(id.ok_or(Error::unreadable("sbatch", "it gives no id"))?.to_string())
    }

    async fn own_jobs(&mut self) -> Result<Vec<OwnJob>, Error> {
        let line = format!("squeue --all --noheader --format=%A|%j --user={}", self.user);
        let text = String::from_utf8_lossy(&self.ask(&line).await?).into_owned();
        let rows = text.lines().filter_map(|line| line.split_once('|'));
        Ok(rows.map(|(id, name)| OwnJob { id: id.into(), name: name.into() }).collect())
    }

    async fn cheap_partitions(&mut self) -> Result<Vec<String>, Error> {
        Ok(partitions::cheap(&self.ask("scontrol --oneliner show partition").await?))
    }
}
