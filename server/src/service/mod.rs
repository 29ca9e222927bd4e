//! What the server does. The API and the pages both call these services, which check the caller's
//! rights themselves.

mod accounts;
mod blobs;
mod clusters;
mod control;
mod demand;
mod events;
mod expiry;
mod gates;
mod grants;
mod leases;
mod mpi;
mod projects;
mod reports;
mod results;
mod sheets;
mod shift;
mod status;
mod submission;
mod sweeping;

use gleaner_link::Role;
use gleaner_workunits::ids::{InstallationId, Name};
use gleaner_workunits::quantity::Span;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

pub use self::accounts::SESSION_TIME;
pub use self::submission::Author;
use crate::Options;
use crate::blobs::BlobFolder;
use crate::error::{Error, Result};
use crate::model::Account;
use crate::rules::share::Share;
use crate::store::Store;

/// Below the time after which proxies commonly cut a silent request.
const LONGEST_WAIT: Span = Span::from_secs(25);
/// How many submissions have their files read through at one time.
const LABOURERS: usize = 2;

/// These wake long polls. The database alone says what is true.
#[derive(Default)]
struct Hints {
    new_work: watch::Sender<()>,
    new_results: watch::Sender<()>,
    job_ended: watch::Sender<()>,
}

impl Hints {
    fn wake_all(&self) {
        for hint in [&self.new_work, &self.new_results, &self.job_ended] {
            hint.send_replace(());
        }
    }
}

pub struct Service {
    store: Store,
    blobs: BlobFolder,
    installation: InstallationId,
    lease_time: Span,
    webhook_hosts: Vec<String>,
    began: Instant,
    hints: Hints,
    labour: Semaphore,
    closing: CancellationToken,
}

impl Service {
    pub async fn open(store: Store, blobs: BlobFolder, options: &Options) -> Result<Self> {
        let installation = store.write(|db| {
            Box::pin(async move {
                if let Some(installation) = db.installation().await? {
                    return Ok(installation);
                }
                let installation = InstallationId::random();
                db.install(installation).await?;
                db.put_share(&Name::default_project(), &Share::new(projects::DEFAULT_WEIGHT))
                    .await?;
                Ok(installation)
            })
        });
        Ok(Self {
            installation: installation.await?,
            store,
            blobs,
            lease_time: options.lease_time,
            webhook_hosts: options.webhook_hosts.clone(),
            began: Instant::now(),
            hints: Hints::default(),
            labour: Semaphore::new(LABOURERS),
            closing: CancellationToken::new(),
        })
    }

    pub fn end_long_polls(&self) {
        self.closing.cancel();
    }

    pub async fn close(&self) {
        self.store.close().await;
    }

    /// Waits for a hint, and says whether one came in time.
    async fn hinted(&self, hints: &mut watch::Receiver<()>, deadline: Instant) -> bool {
        let hint = self.closing.run_until_cancelled(timeout_at(deadline, hints.changed()));
        Instant::now() < deadline && matches!(hint.await, Some(Ok(Ok(()))))
    }
}

fn deadline(wait: Span) -> Instant {
    Instant::now() + wait.min(LONGEST_WAIT).duration()
}

fn require_cluster(caller: &Account) -> Result<()> {
    match caller.role {
        Role::Cluster => Ok(()),
        Role::Admin => {
            Err(Error::Forbidden("a scavenger needs the token that `gleaner cluster add` gives"))
        }
    }
}

fn require_user(caller: &Account) -> Result<()> {
    match caller.role {
        Role::Admin => Ok(()),
        Role::Cluster => Err(Error::Forbidden(
            "a cluster's token can only run units; log in with a user's token",
        )),
    }
}
