//! What the server does. The API and the pages both call these services, which check the caller's
//! rights themselves.

mod alarms;
mod authentication;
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
mod in_place;
mod inheritance;
mod leases;
mod lines;
mod messages;
mod metrics;
mod mpi;
mod mpi_rounds;
mod peeks;
mod projects;
mod reports;
mod restores;
mod results;
mod reviews;
mod samples;
mod sessions;
mod single_units;
mod status;
mod submission;
mod sweeping;
mod table;
mod tokens;
mod transaction;
mod unit_lists;
mod units;
mod updates;
mod upload_checks;
mod usage;
mod users;
mod views;
mod volunteers;
mod wakeups;
mod workers;

use std::sync::{Arc, Mutex};

use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_workunits::{InstallationId, JobId, Name, Size, Span, invalid};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::downloads::Export;
pub use self::sessions::SESSION_TIME;
pub use self::status::Activity;
pub use self::submission::{Author, Preview};
use self::upload_checks::Checks;
pub use self::views::{Excerpt, View};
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
use crate::{BLOBS, Options, Recipient};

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
    /// It serves one person's run or queue, whose workers are all theirs.
    is_personal: bool,
    lease_time: Span,
    webhook_hosts: Vec<String>,
    alerts: Arc<[Recipient]>,
    /// Its machine and its data folder.
    place: String,
    /// The start of the clock that paces logins.
    began: Instant,
    /// Since when the database has answered without a break.
    steady_since: watch::Sender<Instant>,
    wakeups: Wakeups,
    room: Room,
    upload_checks: Checks,
    orders: table::Orders,
    surveys: views::Surveys,
    /// Held for a pass over a large job's results.
    scanning: tokio::sync::Mutex<()>,
    handovers: dependencies::Handovers,
    /// For small submissions, and for large ones.
    labour: [Semaphore; 2],
    hashing: Arc<Semaphore>,
    throttle: Mutex<Throttle>,
    closing: CancellationToken,
}

impl Service {
    pub async fn open(
        store: Store,
        blobs: Blobs,
        options: &Options,
        is_personal: bool,
    ) -> Result<Self> {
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
            is_personal,
            blobs: blobs.with_small_ones_from(store.readers()),
            store,
            lease_time: options.lease_time,
            webhook_hosts: options.webhook_hosts.clone(),
            alerts: options.alerts.clone().into(),
            place: format!(
                "{}:{}",
                nix::unistd::gethostname().unwrap_or_default().display(),
                std::path::absolute(&options.data)?.display()
            ),
            began: Instant::now(),
            steady_since: watch::Sender::new(Instant::now()),
            wakeups: Wakeups::default(),
            // A run's folder counts toward its user's quota, and its user can remove it.
            room: Room::new(&options.data, &options.data.join(BLOBS), !is_personal),
            upload_checks: Checks::default(),
            orders: table::Orders::new(table::ORDERS_KEPT),
            surveys: views::Surveys::new(views::SURVEYS_KEPT),
            scanning: tokio::sync::Mutex::default(),
            handovers: dependencies::Handovers::new(dependencies::HANDOVERS_KEPT),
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

    /// All that it does unasked. Returns once it is closing, and has sent what is due.
    pub async fn do_chores(&self) {
        let others = async {
            tokio::join!(
                self.expire_leases(),
                self.keep_releasing(),
                self.keep_reviewing(),
                self.keep_sweeping(),
                self.keep_watching_the_disk(),
                self.keep_watch(),
                self.keep_sharing_wakeups(),
            )
        };
        tokio::join!(self.closing.run_until_cancelled(others), self.keep_sending_messages());
    }

    /// Ends long polls and chores.
    pub fn begin_closing(&self) {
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
    if right == Right::Steer {
        projects::check_in_use(db, &job.spec.project).await?;
    }
    Ok(job)
}
