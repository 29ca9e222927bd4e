//! `gleaner run --scavenge`: the run's own server, with a scavenger in place of a worker.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use gleaner_protocol::jobs::JobStatus;
use gleaner_scavenger::config::{Config, Link};
use gleaner_scavenger::environment::Record;
use gleaner_scavenger::run;
use gleaner_scavenger::setup::crontab;
use gleaner_scavenger::state::StateFolder;
use gleaner_server::Server;
use gleaner_transport::client::Client;
use gleaner_workunits::{JobId, Name};
use tokio_util::sync::CancellationToken;

use crate::Console;

/// What the results name as their cluster.
const CLUSTER: &str = "here";

pub struct Scavenging {
    file: PathBuf,
    token_file: PathBuf,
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
        let token_file = std::path::absolute(state.join("cluster.token"))?;
        Ok(Self { file: file.canonicalize()?, token_file, end, quit })
    }

    pub async fn introduce(&self, server: &Server) -> Result<()> {
        Ok(server.keep_cluster_token(CLUSTER.parse()?, &self.token_file).await?)
    }

    /// Whether the time was up before the job was over or anybody stopped the run.
    pub fn goes_on(&self, status: &JobStatus) -> bool {
        !status.has_halted() && !self.quit.is_cancelled()
    }

    /// Gives the nodes back.
    pub fn give_up(&self) {
        self.quit.cancel();
    }

    /// Returns when the job is over and the nodes are given back, or the run's time is up.
    pub async fn compute(&self, client: &Client, job: JobId, console: &dyn Console) -> Result<()> {
        let (installed, folder) = self.environment()?;
        let own = Record::Run(self.token_file.parent().unwrap_or(&self.token_file));
        // A run from cron has the variables of the shell that installed it.
        let environment = installed.map_or_else(|| own.take(&folder), Ok)?;
        let load = || {
            let (server, token_file) = (Some(client.url().clone()), Some(self.token_file.clone()));
            let projects = vec![Name::default_project()];
            Ok(Config {
                server,
                token_file,
                projects,
                link: Link::Spool,
                boinc: None,
                environment: Some(environment.clone()),
                ..Config::or_last(&self.file, Config::load_alone)?
            })
        };
        let over = self.quit.child_token();
        let watch = run::with_reloads(&load, self.end, over.clone());
        tokio::pin!(watch);
        tokio::select! {
            watched = &mut watch => watched?,
            followed = client.follow(job, |_| false, console.progress_bar()) => {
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
