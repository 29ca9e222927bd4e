//! The scavenger's dealings with the server. They run beside the polls and never delay one.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gleaner_link::client::{self, Client};
use gleaner_link::cluster::{ClusterReport, Demand, PlaceholderPhase};
use gleaner_link::outlook::Outlook;
use gleaner_link::spool::{self, Parcel, Spool};
use gleaner_workunits::ids::InstallationId;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout};

use crate::policy;

/// How long a parcel that could not be delivered is left alone. It is never removed.
const PARCEL_PAUSE: Duration = Duration::from_secs(30);
const FERRY_EVERY: Duration = Duration::from_secs(1);
/// Bounds how often a slow poll's scavenger keeps leases alive and looks for work.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// An outlook is sent this often even if only time has passed.
const OUTLOOK_LIFE: Duration = Duration::from_secs(240);

/// The server's latest answer, or why there is none.
pub type Answer = Result<Demand, String>;

/// Parcels that failed, and when.
type Stuck = Arc<watch::Sender<HashMap<PathBuf, Instant>>>;

pub struct Liaison {
    pub report: watch::Sender<ClusterReport>,
    pub answer: watch::Receiver<Answer>,
    outlook: watch::Sender<Option<(Outlook, Instant)>>,
    _tasks: JoinSet<Infallible>,
}

impl Liaison {
    pub fn start(client: Client, spool: Spool, report: ClusterReport, period: Duration) -> Self {
        let (report, reports) = watch::channel(report);
        let (answers, answer) = watch::channel(Err(policy::NO_ANSWER.to_owned()));
        let (stuck, mut tasks) = (Stuck::default(), JoinSet::new());
        let (outlook, outlooks) = watch::channel(None);
        tasks.spawn(keep_showing(client.clone(), outlooks));
        let ferry = Ferry { client, spool, stuck };
        tasks.spawn(ferry.clone().keep_reporting(reports, answers, period.min(LONGEST_SILENCE)));
        tasks.spawn(async move {
            loop {
                // The reports say so when the server is away.
                let _ = ferry.deliver_all().await;
                sleep(FERRY_EVERY).await;
            }
        });
        Self { report, answer, outlook, _tasks: tasks }
    }

    /// Has the outlook of a poll sent, if it is news.
    pub fn show(&self, outlook: Outlook, polled: Instant) {
        let is_known = self.outlook.borrow().as_ref().is_some_and(|(earlier, then)| {
            polled < *then + OUTLOOK_LIFE && !outlook.differs_from(earlier)
        });
        if !is_known {
            self.outlook.send_replace(Some((outlook, polled)));
        }
    }
}

async fn keep_showing(
    client: Client,
    mut outlooks: watch::Receiver<Option<(Outlook, Instant)>>,
) -> Infallible {
    while outlooks.changed().await.is_ok() {
        let Some((outlook, polled)) = outlooks.borrow_and_update().clone() else { continue };
        let outlook = Outlook { age: polled.elapsed().into(), ..outlook };
        // The reports say so when the server is away.
        if client.send_outlook(&outlook).await.is_err() {
            sleep(LONGEST_SILENCE).await;
            outlooks.mark_changed();
        }
    }
    std::future::pending().await
}

#[derive(Clone)]
pub struct Ferry {
    client: Client,
    spool: Spool,
    stuck: Stuck,
}

impl Ferry {
    pub fn new(client: Client, spool: Spool) -> Self {
        Self { client, spool, stuck: Stuck::default() }
    }

    async fn parcels(&self) -> std::io::Result<Vec<PathBuf>> {
        let spool = self.spool.clone();
        spawn_blocking(move || spool.list()).await?
    }

    pub async fn deliver_all(&self) -> Result<(), client::Error> {
        let mut parcels = self.parcels().await?;
        self.stuck.send_modify(|stuck| stuck.retain(|path, _| parcels.binary_search(path).is_ok()));
        parcels.retain(|path| {
            self.stuck.borrow().get(path).is_none_or(|failed| failed.elapsed() > PARCEL_PAUSE)
        });
        if parcels.is_empty() {
            return Ok(());
        }
        let installation = self.client.identity().await?.installation;
        for path in parcels {
            match self.deliver(&path, installation).await {
                Ok(()) => {}
                // Another process of this scavenger has delivered it.
                Err(_) if matches!(path.try_exists(), Ok(false)) => {}
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => self.stuck.send_modify(|stuck| {
                    if stuck.insert(path.clone(), Instant::now()).is_none() {
                        tracing::warn!("cannot deliver {}, which is kept: {error}", path.display());
                    }
                }),
            }
        }
        Ok(())
    }

    async fn deliver(
        &self,
        path: &Path,
        installation: InstallationId,
    ) -> Result<(), client::Error> {
        let file = path.to_owned();
        let parcel =
            spawn_blocking(move || Parcel::open(&file)).await.map_err(std::io::Error::from)??;
        if parcel.report.sender.installation != installation {
            return Err(client::Error::Damaged("it belongs to a server with other data".into()));
        }
        parcel.deliver(&self.client).await
    }

    /// Reports, and keeps the leases of placeholders whose parcels are still on their way.
    pub async fn report(&self, mut report: ClusterReport) -> Result<Demand, client::Error> {
        let mut parcels = self.parcels().await?;
        parcels.retain(|path| !self.stuck.borrow().contains_key(path));
        for tag in parcels.iter().filter_map(|path| spool::placeholder_of(path)) {
            report.placeholders.insert(tag, PlaceholderPhase::HandingOver);
        }
        self.client.demand(&report).await
    }

    async fn keep_reporting(
        self,
        mut reports: watch::Receiver<ClusterReport>,
        answers: watch::Sender<Answer>,
        period: Duration,
    ) -> Infallible {
        loop {
            let report = reports.borrow_and_update().clone();
            let answer = self.report(report).await.map_err(|error| error.to_string());
            answers.send_modify(|earlier| *earlier = answer);
            if let Ok(Err(_)) = timeout(period, reports.changed()).await {
                return std::future::pending().await;
            }
        }
    }
}
