//! The site's settings. They rarely change, so they are read rarely, and kept between runs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use gleaner_policy::snapshot::digest;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::accounts::{self, Accounts};
use super::config::Config;
use super::jobs::JobRow;
use super::partitions::{self, PartitionSettings};
use crate::settings::unix_time;
use crate::{Error, Settings};

const REFRESH_SECONDS: u64 = 600;
/// Owners must not wait for a database that is down.
const DATABASE_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Site {
    read_at: u64,
    pub config: Config,
    pub partitions: BTreeMap<String, PartitionSettings>,
    pub accounts: Accounts,
    /// Why `sacctmgr` did not answer.
    pub database_error: Option<String>,
    /// By partition.
    assigned: BTreeMap<String, Assigned>,
}

/// What a placeholder really got, once the site's filter had seen it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Assigned {
    /// The digest of what was asked for.
    asked: u64,
    pub account: String,
    pub qos: String,
}

fn asked(Settings { account, qos, args, .. }: &Settings) -> u64 {
    digest((account, qos, args))
}

impl Site {
    pub fn is_fresh(&self) -> bool {
        unix_time().checked_sub(self.read_at).is_some_and(|age| age < REFRESH_SECONDS)
    }

    pub fn load(file: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(file).ok()?).ok()
    }

    pub fn save(&self, file: &Path) {
        // Without it, the next run only asks again.
        let _ = serde_json::to_vec(self).map(|bytes| std::fs::write(file, bytes));
    }

    /// What the database said `earlier` holds while it is away.
    pub async fn read(settings: &Settings, uid: u32, earlier: &Self) -> Result<Self, Error> {
        let ask = |line: &str| settings.commands.call(line).output();
        let mut site = Self {
            read_at: unix_time(),
            config: Config::parse(&ask("scontrol show config").await?)?,
            partitions: partitions::parse(&ask("scontrol --all --oneliner show partition").await?),
            ..Self::default()
        };
        if site.config.has_accounts {
            let too_slow = Error::Failed { command: "sacctmgr".into(), cause: "no answer".into() };
            let read = timeout(DATABASE_TIME, read_database(settings, &site.config.cluster)).await;
            site.accounts = read.unwrap_or(Err(too_slow)).unwrap_or_else(|error| {
                site.database_error = Some(error.to_string());
                earlier.accounts.clone()
            });
            site.read_usage(settings, uid, None).await?;
        }
        Ok(site)
    }

    /// `only`: the accounts and the QOSes that matter. All of a large site's are megabytes.
    pub async fn read_usage(
        &mut self,
        settings: &Settings,
        uid: u32,
        only: Option<[String; 2]>,
    ) -> Result<(), Error> {
        let call = settings.commands.call("scontrol --oneliner show assoc_mgr flags=assoc,qos");
        let call = call.args([format!("users={}", settings.user)]).args(only.into_iter().flatten());
        self.accounts.add_usage(&String::from_utf8_lossy(&call.output().await?), uid);
        self.accounts.trim();
        Ok(())
    }

    /// Takes note of a placeholder, and says whether that was news.
    pub fn learn_from(&mut self, job: &JobRow, settings: &Settings) -> bool {
        let (account, qos) = (job.account.clone(), job.qos.clone());
        let assigned = Assigned { asked: asked(settings), account, qos };
        self.config.has_accounts
            && self.assigned.insert(job.partitions.join(","), assigned.clone()) != Some(assigned)
    }

    pub fn assigned(&self, settings: &Settings, partition: &str) -> Option<&Assigned> {
        self.assigned.get(partition).filter(|it| it.asked == asked(settings))
    }

    pub fn partition(&self, name: &str) -> PartitionSettings {
        self.partitions.get(name).cloned().unwrap_or_default()
    }
}

async fn read_database(settings: &Settings, cluster: &str) -> Result<Accounts, Error> {
    let show = async |query: String| {
        let call = settings.commands.call(&format!("sacctmgr --noheader --parsable2 show {query}"));
        Ok::<_, Error>(String::from_utf8_lossy(&call.output().await?).into_owned())
    };
    let [own, above, qoses] = accounts::queries(cluster, &settings.user).map(show);
    let (own, above, qoses) = tokio::try_join!(own, above, qoses)?;
    let mut accounts = Accounts::default();
    accounts.add_associations(&(own + &above));
    accounts.add_qoses(&qoses);
    Ok(accounts)
}
