//! Getting a scavenger going on a cluster, and finding out why it does not go.

pub mod capture;
pub mod check;
pub mod crontab;
pub mod init;
mod trial;

use gleaner_workunits::invalid;

use self::check::Severity;
use self::crontab::{Entry, Task};
use crate::config::Config;
use crate::state::StateFolder;
use crate::{Error, batch_system, control};

/// Gives the crontab line. The server and the batch system are tried first, since cron would fail
/// where nobody looks.
pub async fn install(entry: &Entry, config: &Config) -> Result<String, Error> {
    if let Task::Serve = entry.task {
        let mut findings = check::boinc_keys(config);
        if config.server.is_some() {
            findings.push(check::server(config).await);
        }
        if let Some(it) = findings.into_iter().find(|it| it.verdict == Severity::Failure) {
            return Err(invalid!("{}; {}", it.detail, it.fix.unwrap_or_default()).into());
        }
    }
    let folder = StateFolder::at(&config.state_dir);
    control::plan(&mut *batch_system(config, &folder), config, &folder).await?;
    if !entry.binary.exists() {
        let binary = entry.binary.display();
        return Err(invalid!("{binary} has been moved or replaced; run it again").into());
    }
    config.remember();
    crontab::install(entry, config, &StateFolder::create(&config.state_dir)?)
}
