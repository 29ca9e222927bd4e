//! What the server does. The API and the pages both call these services, which check the caller's
//! rights themselves.

mod accounts;
mod blobs;
mod clusters;
mod demand;
mod expiry;
mod jobs;
mod leases;
mod reports;
mod results;
mod shift;

use gleaner_link::Role;
use gleaner_workunits::ids::{InstallationId, Name};
use gleaner_workunits::quantity::Span;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

pub use self::accounts::SESSION_TIME;
use crate::blobs::BlobFolder;
use crate::error::{Error, Result};
use crate::model::Account;
use crate::store::Store;

/// Below the time after which proxies commonly cut a silent request.
const LONGEST_WAIT: Span = Span::from_secs(25);

pub struct Service {
    store: Store,
    blobs: BlobFolder,
    installation: InstallationId,
    lease_time: Span,
    /// Hints for long polls. The database alone says what is true.
    new_work: watch::Sender<()>,
    job_ended: watch::Sender<()>,
    closing: CancellationToken,
}

impl Service {
    pub async fn open(store: Store, blobs: BlobFolder, lease_time: Span) -> Result<Self> {
        let installation = store.write(|db| {
            Box::pin(async move {
                if let Some(installation) = db.installation().await? {
                    return Ok(installation);
                }
                let installation = InstallationId::random();
                db.install(installation).await?;
                db.add_project(&Name::default_project()).await?;
                Ok(installation)
            })
        });
        Ok(Self {
            installation: installation.await?,
            store,
            blobs,
            lease_time,
            new_work: watch::Sender::default(),
            job_ended: watch::Sender::default(),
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
