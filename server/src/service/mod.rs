//! What the server does. The API and the pages both call these services, which check the caller's
//! rights themselves.

mod blame;
mod blobs;
mod clusters;
mod control;
mod demand;
mod dependencies;
mod downloads;
mod events;
mod expiry;
mod grants;
mod health;
mod leases;
mod metrics;
mod mpi;
mod mpi_rounds;
mod projects;
mod reports;
mod results;
mod reviews;
mod sessions;
mod status;
mod submission;
mod sweeping;
mod tokens;
mod transaction;
mod unit_lists;
mod units;
mod upload_checks;
mod usage;
mod users;
mod volunteers;
mod wakeups;

use std::sync::{Arc, Mutex};

use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_workunits::{InstallationId, JobId, Name, Size, Span, invalid};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::downloads::Export;
pub use self::sessions::SESSION_TIME;
pub use self::submission::Author;
use self::upload_checks::Checks;
use self::wakeups::Wakeups;
use crate::blobs::Blobs;
use crate::error::{Error, Result};
use crate::model::{Account, Job};
use crate::room::Room;
use crate::rules::rights::{Rank, Right};
use crate::rules::share::Share;
use crate::rules::throttle::Throttle;
use crate::store::{Db, Store};
use crate::tls::OwnCertificate;
use crate::{BLOBS, Options};

/// Below the time after which proxies commonly cut a silent request.
const LONGEST_WAIT: Span = Span::from_secs(25);
/// How many large submissions have their files read through at one time, and how many small ones.
const LABOURERS: usize = 2;
const SMALL_SUBMISSION: Size = Size::mebibytes(1);
/// How many passwords are hashed at one time. Each takes 19 MiB.
const HASHERS: usize = 2;
const ITEMS_PER_PAGE: usize = 1000;

pub struct Service {
    store: Store,
    blobs: Blobs,
    installation: InstallationId,
    certificate: OwnCertificate,
    /// It serves one person's run, whose workers are all theirs.
    is_for_one_run: bool,
    lease_time: Span,
    webhook_hosts: Vec<String>,
    /// The start of the clock that paces logins.
    began: Instant,
    /// Since when the database has answered without a break.
    steady_since: watch::Sender<Instant>,
    wakeups: Wakeups,
    room: Room,
    upload_checks: Checks,
    /// For small submissions, and for large ones.
    labour: [Semaphore; 2],
    hashing: Arc<Semaphore>,
    throttle: Mutex<Throttle>,
    closing: CancellationToken,
}

impl Service {
    pub async fn open(store: Store, blobs: Blobs, options: &Options) -> Result<Self> {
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
        let installation = installation.await?;
        blobs.claim(installation).await?;
        Ok(Self {
            installation,
            certificate: store.write(|db| Box::pin(db.certificate())).await?,
            is_for_one_run: options.lodger.is_some(),
            store,
            blobs,
            lease_time: options.lease_time,
            webhook_hosts: options.webhook_hosts.clone(),
            began: Instant::now(),
            steady_since: watch::Sender::new(Instant::now()),
            wakeups: Wakeups::default(),
            // A run's folder counts toward its user's quota, and its user can remove it.
            room: Room::new(&options.data, &options.data.join(BLOBS), options.lodger.is_none()),
            upload_checks: Checks::default(),
            labour: [LABOURERS; 2].map(Semaphore::new),
            hashing: Arc::new(Semaphore::new(HASHERS)),
            throttle: Mutex::default(),
            closing: CancellationToken::new(),
        })
    }

    pub fn installation(&self) -> InstallationId {
        self.installation
    }

    pub fn certificate(&self) -> &OwnCertificate {
        &self.certificate
    }

    /// Waits for a turn to read this much.
    async fn turn(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        let labourers = &self.labour[usize::from(bytes > SMALL_SUBMISSION.0)];
        if bytes == 0 { None } else { labourers.acquire().await.ok() }
    }

    pub fn end_long_polls(&self) {
        self.closing.cancel();
    }

    pub async fn close(&self) {
        self.store.close().await;
    }
}

fn deadline(wait: Span) -> Instant {
    Instant::now() + wait.min(LONGEST_WAIT).duration()
}

fn parse_cursor(text: &str) -> Result<i64> {
    text.parse().map_err(|_| invalid!("{text:?} is not a cursor from an earlier page").into())
}

/// A page of a list that only administrators can make long. `key` orders it.
fn page_of<T>(mut items: Vec<T>, query: &PageQuery, key: impl Fn(&T) -> String) -> Page<T> {
    let after = query.cursor().unwrap_or_default();
    items.retain(|item| key(item).as_str() > after);
    items.sort_by_cached_key(&key);
    items.truncate(ITEMS_PER_PAGE);
    Page { cursor: items.last().map_or_else(|| after.to_owned(), key), items }
}

/// Gives the job, if the caller has this right in its project.
async fn job_for(db: &mut Db, caller: &Account, right: Right, id: JobId) -> Result<Job> {
    caller.require(Rank::User)?;
    let job = db.job(id).await?;
    caller.require_in(&job.spec.project, right).map_err(|error| {
        match caller.may(Right::See, &job.spec.project) {
            true => error,
            false => Error::Forbidden(format!("job {id} is in none of your projects").into()),
        }
    })?;
    Ok(job)
}
