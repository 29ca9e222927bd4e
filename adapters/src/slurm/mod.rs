//! Slurm, through `sinfo`, `squeue`, `scontrol`, `sacctmgr`, `sbatch` and `scancel`.

mod accounting;
mod accounts;
mod assemble;
mod backlog;
mod config;
mod jobs;
mod limits;
mod machine;
mod nodes;
mod partitions;
mod preemption;
mod reasons;
mod requests;
mod reservations;
mod site;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod watch;

use std::path::Path;

use gleaner_policy::snapshot::Snapshot;

use self::assemble::Observed;
use self::jobs::JobState;
use self::watch::Watch;
use crate::command::Call;
use crate::command::quote;
use crate::settings::{minutes, unix_time};
use crate::{
    Abilities, Allocation, BatchSystem, Error, Launch, MpiJob, OwnJob, Settings, Submission,
    Survey, async_trait,
};

/// Without the first, `squeue` silently cuts an array's list of tasks short.
const PLAIN_OUTPUT: &[(&str, &str)] = &[("SLURM_BITSTR_LEN", "0"), ("SLURM_TIME_FORMAT", "%s")];
/// The most that Slurm accepts. Otherwise an old waiting placeholder would go before owners' jobs.
const LOWEST_PRIORITY: &str = "--nice=2147483645";

#[derive(Debug)]
pub struct Slurm {
    settings: Settings,
    user: u32,
    observed: Observed,
    watch: Watch,
    /// The site gives memory with the cores, and refuses a job that asks for some.
    forbids_memory: bool,
}

impl Slurm {
    pub fn new(settings: Settings) -> Self {
        let (user, observed, watch) =
            (nix::unistd::getuid().as_raw(), Observed::default(), Watch::default());
        Self { settings, user, observed, watch, forbids_memory: false }
    }

    fn scancel(&self) -> Call {
        // One request for all, where a site's rate limit would let only two a second through.
        let at_once = self.observed.site.config.is_at_least(&[23, 11, 6]).then_some("--ctld");
        self.settings.commands.call("scancel").args(at_once)
    }

    fn call(&self, line: &str) -> Call {
        self.settings.commands.call(line).env(PLAIN_OUTPUT)
    }

    async fn ask(&self, line: &str) -> Result<Vec<u8>, Error> {
        self.call(line).output().await
    }

    fn sbatch_args(&self, submission: &Submission, asks_for_memory: bool) -> Vec<String> {
        let Settings { folder, account, qos, args, .. } = &self.settings;
        let Submission { tag, nodes, each, is_part, partition, time, .. } = submission;
        let mut all = Vec::new();
        all.extend(account.iter().map(|account| format!("--account={account}")));
        all.extend(qos.iter().map(|qos| format!("--qos={qos}")));
        // A part must be just what was found free.
        let args = if *is_part { without_sizes(args) } else { args.clone() };
        let is_given = |option: &str| args.iter().any(|arg| arg.starts_with(option));
        if asks_for_memory && !is_given("--mem") {
            // Zero means all, which no partition with a cap on memory allows.
            let mut rows = self.observed.nodes.iter().filter(|row| nodes.contains(&row.name));
            let is_capped = rows.any(|row| row.capacity.memory_mib > each.memory_mib);
            all.push(format!("--mem={}", if is_capped { each.memory_mib } else { 0 }));
        }
        if each.gpus > 0 && !is_given("--gres") && !is_given("--gpus") {
            // A step does not get the GPUs that only `--exclusive` gave to its job.
            all.push(format!("--gres=gpu:{}", each.gpus));
        }
        let view = self.observed.view(&self.settings, self.user);
        if view.could_outrank(view.class(partition)) {
            // A preemptible job may have come since the poll, so the next one looks first.
            all.push("--hold".into());
        }
        all.extend(args);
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
        match is_part {
            true => all
                .extend(["--ntasks-per-node=1".into(), format!("--cpus-per-task={}", each.cores)]),
            false => all.push("--exclusive".into()),
        }
        all.extend(["--no-requeue", "--open-mode=append", LOWEST_PRIORITY].map(String::from));
        all
    }
}

/// Less the options that say how much of a node a job has.
fn without_sizes(args: &[String]) -> Vec<String> {
    let is_a_size = |option: &[String]| {
        let starts = |all: &[&str]| all.iter().any(|start| option[0].starts_with(start));
        (starts(&["--mem", "--gpus", "-G", "--exclusive"]) && !starts(&["--mem-bind"]))
            || (starts(&["--gres"]) && option.concat().contains("gpu"))
    };
    let options = args.chunk_by(|_, next| !next.starts_with('-'));
    options.filter(|option| !is_a_size(option)).flatten().cloned().collect()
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
        self.update().await?;
        self.observed.view(&self.settings, self.user).snapshot(unix_time())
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
        let sbatch = |asks_for_memory| {
            let args = self.sbatch_args(submission, asks_for_memory);
            self.settings.commands.call("sbatch").args(args).input(script.clone()).output()
        };
        match sbatch(!self.forbids_memory).await {
            Err(error) if !self.forbids_memory && text::refuses_memory(&error.to_string()) => {
                sbatch(false).await.map_err(|_| error)?;
                self.forbids_memory = true;
            }
            outcome => drop(outcome?),
        }
        self.count_submission();
        Ok(())
    }

    async fn release(&mut self, ids: &[String]) -> Result<(), Error> {
        self.ask(&format!("scontrol release {}", ids.join(","))).await.map(drop)
    }

    /// A plain `scancel` is the fastest way found to pass a node on.
    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        self.scancel().args(ids).output().await?;
        if let Some((backlog, ..)) = &mut self.watch.hidden {
            let waited =
                |job: &mut jobs::JobRow| job.state == JobState::Waiting && ids.contains(&job.id);
            backlog.withdrawn(self.observed.jobs.extract_if(.., waited).count());
        }
        Ok(())
    }

    /// A plain `scancel` sends `TERM` to every process. `URG` does too, but only workers heed it.
    async fn ask_to_leave(&mut self, ids: &[String]) -> Result<(), Error> {
        // `--full` promises both of these, and in Slurm 22.05 reaches no step.
        let script = self.scancel().args(["--signal=URG", "--batch"]).args(ids).output().await;
        let steps = self.scancel().args(["--signal=URG"]).args(ids).output().await;
        script.and(steps).map(drop)
    }

    fn tells_of_preemption(&self, output: &str) -> bool {
        output.contains(" DUE TO PREEMPTION ")
    }

    async fn submit_mpi(&mut self, job: &MpiJob, script: &Path) -> Result<String, Error> {
        let sbatch = self.settings.commands.call("sbatch --parsable").args(&job.args);
        let sbatch = sbatch.args([script.to_string_lossy()]).personal(job.is_personal);
        let output = sbatch.in_folder(&job.folder).output().await?;
        let id = text::submitted_id(&String::from_utf8_lossy(&output));
        Ok(id.ok_or(Error::unreadable("sbatch", "it gives no id"))?.to_string())
    }

    async fn own_jobs(&mut self) -> Result<Vec<OwnJob>, Error> {
        let line = format!("squeue --all --noheader --format=%A|%j --user={}", self.user);
        let text = String::from_utf8_lossy(&self.ask(&line).await?).into_owned();
        let rows = text.lines().filter_map(|line| line.split_once('|'));
        Ok(rows.map(|(id, name)| OwnJob { id: id.into(), name: name.into() }).collect())
    }

    async fn allocations(&mut self, job: &OwnJob) -> Result<Vec<Allocation>, Error> {
        self.allocated(job).await
    }

    async fn survey(&mut self) -> Result<Survey, Error> {
        self.update_site().await?;
        self.read_nodes().await?;
        Ok(self.observed.view(&self.settings, self.user).survey())
    }
}
