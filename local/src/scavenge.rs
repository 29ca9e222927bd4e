//! `gleaner run --scavenge`: the run's own server, with a scavenger in place of a worker.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use gleaner_protocol::jobs::JobStatus;
use gleaner_scavenger::config::Config;
use gleaner_scavenger::environment::Record;
use gleaner_scavenger::run;
use gleaner_scavenger::setup::crontab;
use gleaner_scavenger::state::StateFolder;
use gleaner_transport::client::Client;
use tokio_util::sync::CancellationToken;

pub struct Scavenging {
    file: PathBuf,
    /// The run's.
    state: PathBuf,
    /// When to leave the placeholders to the next run.
    end: Option<Instant>,
    quit: CancellationToken,
}

impl Scavenging {
    pub fn new(
        file: Option<PathBuf>,
        state: &Path,
        end: Option<Instant>,
        quit: CancellationToken,
    ) -> Result<Self> {
        let file = file.map_or_else(Config::default_path, Ok)?;
        // A run from cron may follow one that left placeholders.
        match end {
            Some(_) => Config::or_last(&file, Config::load_alone)?,
            None => Config::load_alone(&file)?,
        };
        Ok(Self { file: file.canonicalize()?, state: std::path::absolute(state)?, end, quit })
    }

    /// Whether cron runs the same scavenger for other jobs, which must then wait.
    pub fn has_other_work(&self) -> bool {
        self.end.is_none() && crontab::serves(&self.file)
    }

    /// Whether the time was up before the job was over or anybody stopped the run.
    pub fn goes_on(&self, status: &JobStatus) -> bool {
        !status.has_halted() && !self.quit.is_cancelled()
    }

    /// Gives the nodes back.
    pub fn give_up(&self) {
        self.quit.cancel();
    }

    /// Returns when `followed` has and the nodes are given back, or the run's time is up. `client`
    /// is the cluster's.
    pub async fn compute(
        &self,
        client: Client,
        followed: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (installed, folder) = self.environment()?;
        let own = Record::Run(&self.state);
        // A run from cron has the variables of the shell that installed it.
        let environment = installed.map_or_else(|| own.take(&folder), Ok)?;
        let load = || {
            let config =
                Config::or_last(&self.file, Config::load_alone)?.working_for(client.clone());
            Ok(Config { boinc: None, environment: Some(environment.clone()), ..config })
        };
        let over = self.quit.child_token();
        let watch = run::with_reloads(&load, self.end, over.clone());
        tokio::pin!(watch);
        tokio::select! {
            watched = &mut watch => watched?,
            followed = followed => {
                over.cancel();
                watch.await?;
                followed?;
            }
        }
        // Otherwise its placeholders stay for the next run, and some may be yet to start.
        if over.is_cancelled() {
            own.remove(&folder)?;
        }
        Ok(())
    }

    /// The file that a crontab line names, and the scavenger's folder.
    fn environment(&self) -> Result<(Option<PathBuf>, StateFolder)> {
        let config = Config::or_last(&self.file, Config::load_alone)?;
        Ok((config.environment, StateFolder::create(&config.state_dir)?))
    }

    /// Removes the line that `scavenger install --run` added for a job that is now over.
    pub fn uninstall(&self) -> Result<()> {
        crontab::uninstall(&self.file)?;
        Ok(Record::InstalledRun.remove(&self.environment()?.1)?)
    }
}
