//! The account's own queue. It lies in the scavenger's state folder, and that scavenger works on it.

use anyhow::Result;
use gleaner_scavenger::config::Config;
use gleaner_scavenger::environment;
use gleaner_scavenger::setup::crontab;
use gleaner_scavenger::state::{StateFolder, lock};
use gleaner_server::PersonalServer;
use gleaner_transport::client::Client;
use gleaner_workunits::Invalid;
use gleaner_workunits::job::is_for_a_shell;
use gleaner_workunits::packing::Packed;

use crate::make_personal;
use crate::queue::{Queue, Stay};

pub struct AccountQueue {
    config: Config,
    folder: StateFolder,
}

impl AccountQueue {
    /// Absent if the scavenger works for a server.
    pub fn of(config: &Config) -> Option<Self> {
        let folder = StateFolder::at(&config.state_dir);
        config.server.is_none().then(|| Self { config: config.clone(), folder })
    }

    /// That of the scavenger's file at its default path.
    pub fn find() -> Result<Option<Self>, Invalid> {
        let file = Some(Config::default_path()?).filter(|file| file.exists());
        let config = file.map(|file| Config::or_last(&file, Config::load_alone)).transpose()?;
        Ok(config.as_ref().and_then(Self::of))
    }

    pub fn client(&self) -> Result<Client> {
        Queue::new(self.folder.queue(), Stay::Visit)?.client()
    }

    /// Adds this shell's variables, and takes out what only a server could do. Gives warnings.
    pub fn adopt(packed: &mut Packed) -> Vec<String> {
        let mut warnings = Vec::from_iter(make_personal(&mut packed.spec));
        let (variables, left_out) = environment::of_this_shell();
        let warning = |name| format!("the variable {name} is not UTF-8, so units do not get it");
        warnings.extend(left_out.into_iter().map(warning));
        if packed.spec.mpi.is_none() {
            packed.spec.recorded_env = variables;
        } else {
            // No worker starts it, but a shell script.
            for (name, value) in variables.into_iter().filter(|it| is_for_a_shell(&it.0)) {
                packed.spec.env.entry(name).or_insert(value);
            }
        }
        warnings
    }

    /// What its user must do before any job can start.
    pub fn hindrance(&self) -> Option<&'static str> {
        let is_running = lock::holder(&self.folder.lock()).is_some();
        if self.folder.is_stopped() {
            Some("the scavenger is stopped; `gleaner scavenger start` turns it on")
        } else if is_running || crontab::installed(&self.config.file).is_some() {
            None
        } else {
            Some("no scavenger works on your queue; `gleaner scavenger install` has cron run one")
        }
    }

    /// For a scavenger that runs. It keeps the queue open from its first call until this is dropped.
    pub fn hold(&self) -> Result<HeldQueue> {
        let queue = Queue::new(self.folder.queue(), Stay::Work)?;
        Ok(HeldQueue { client: queue.clusters_client()?, queue })
    }

    /// For a command that gives nodes back, and delivers what their workers leave.
    pub fn visited_by(self) -> Result<Config> {
        Ok(match self.folder.queue().exists() {
            true => working_for(
                self.config,
                Queue::new(self.folder.queue(), Stay::Visit)?.clusters_client()?,
            ),
            false => self.config,
        })
    }
}

pub struct HeldQueue {
    queue: Queue,
    client: Client,
}

impl HeldQueue {
    pub fn served_by(&self, config: Config) -> Config {
        working_for(config, self.client.clone())
    }
}

impl Drop for HeldQueue {
    fn drop(&mut self) {
        self.queue.close();
    }
}

/// The account's MPI jobs need nobody's leave.
fn working_for(mut config: Config, client: Client) -> Config {
    config.mpi.users = Vec::from_iter(PersonalServer::USER.parse());
    config.working_for(client)
}
