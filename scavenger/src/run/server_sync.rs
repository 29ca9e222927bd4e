//! The scavenger's dealings with the server and with BOINC's folders. They run beside the polls and never delay one.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use gleaner_policy::PolicyState;
use gleaner_protocol::cluster::{ClusterReport, Demand, PlaceholderPhase};
use gleaner_protocol::outlook::Outlook;
use gleaner_transport::blocking;
use gleaner_transport::client::{self, Client};
use gleaner_workunits::Name;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::boinc::{self, BoincFolders};
use crate::config::{Config, Link};
use crate::mpi::MpiRunner;
use crate::run::spool_relay::SpoolRelay;
use crate::state::StateFolder;
use crate::state::log::Complaint;

/// Bounds how often a slow poll's scavenger keeps leases alive and looks for work.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// An outlook is sent this often even if only time has passed.
const OUTLOOK_LIFE: Duration = Duration::from_secs(240);
/// How long after a placeholder's end its last parcels may become visible.
const LATENESS: Duration = Duration::from_secs(30);

/// The server's latest answer.
#[derive(Debug, Clone)]
pub enum Answer {
    NotYet,
    Failed(String),
    Given(Demand),
}

impl Answer {
    pub fn demand(&self) -> Option<&Demand> {
        if let Self::Given(demand) = self { Some(demand) } else { None }
    }
}

pub struct ServerSync {
    pub report: watch::Sender<ClusterReport>,
    pub answer: watch::Receiver<Answer>,
    /// Absent where BOINC cannot be run.
    pub boinc_folders: watch::Receiver<Option<BoincFolders>>,
    outlook: watch::Sender<Option<(Outlook, Instant)>>,
    _tasks: JoinSet<Infallible>,
}

impl ServerSync {
    pub fn start(
        client: Client,
        folder: &StateFolder,
        report: ClusterReport,
        config: &Config,
    ) -> Self {
        let (report, reports) = watch::channel(report);
        let (answers, answer) = watch::channel(Answer::NotYet);
        let ((outlook, outlooks), (readings, boinc_folders)) =
            (watch::channel(None), watch::channel(None));
        let (mut tasks, period) = (JoinSet::new(), config.poll.duration().min(LONGEST_SILENCE));
        if let Some(boinc) = config.boinc.clone() {
            tasks.spawn(keep_reading_folders(boinc, folder.shared().boinc(), readings, period));
        }
        let relay = SpoolRelay::new(client.clone(), folder.shared().spool());
        let between_runs =
            Duration::from_millis(if config.link == Link::Spool { 300 } else { 1000 });
        tasks.spawn(relay.clone().keep_running(reports.clone(), between_runs));
        tasks.spawn(keep_showing(client.clone(), outlooks));
        if let Some(runner) = MpiRunner::new(client.clone(), config, folder) {
            tasks.spawn(runner.run());
        }
        let has_boinc = config.boinc.is_some();
        let reporter =
            Reporter { client, relay, link: config.link, has_boinc, busy: BTreeMap::new() };
        tasks.spawn(reporter.run(reports, answers, period));
        Self { report, answer, boinc_folders, outlook, _tasks: tasks }
    }

    pub async fn first_news(&mut self) {
        let _ = tokio::join!(self.answer.changed(), self.boinc_folders.changed());
    }

    /// All the work that there is. BOINC goes on while the server is away, but does not get ahead
    /// of its first answer.
    pub fn demand(&self, answer: &Answer, policy: &PolicyState) -> Option<Demand> {
        let (mut demand, is_early) = (answer.demand().cloned(), matches!(answer, Answer::NotYet));
        if let Some(boinc_folders) = self.boinc_folders.borrow().as_ref().filter(|_| !is_early) {
            policy.add_boinc(demand.get_or_insert_default(), |tag| boinc_folders.work_of(tag));
        }
        demand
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

async fn keep_reading_folders(
    settings: boinc::Settings,
    root: PathBuf,
    readings: watch::Sender<Option<BoincFolders>>,
    period: Duration,
) -> Infallible {
    let mut complaint = Complaint::default();
    loop {
        let (settings, root, began) = (settings.clone(), root.clone(), Instant::now());
        let boinc_folders = blocking(move || {
            settings.client_config().map_err(Into::into).and_then(|_| BoincFolders::read(&root))
        });
        readings.send_replace(complaint.note("taking no nodes for BOINC", boinc_folders.await));
        // With many folders, the shared file system is left alone for most of the time.
        sleep(period.max(began.elapsed() * 10)).await;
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

/// Has the server keep the leases of placeholders whose news may still be on its way.
pub fn keep_leases(report: &mut ClusterReport, senders: BTreeSet<Name>) {
    for tag in senders {
        let phase = report.placeholders.entry(tag).or_insert(PlaceholderPhase::Ended);
        *phase = match phase {
            PlaceholderPhase::Live => PlaceholderPhase::Spooled,
            _ => PlaceholderPhase::HandingOver,
        };
    }
}

struct Reporter {
    client: Client,
    relay: SpoolRelay,
    link: Link,
    has_boinc: bool,
    /// The placeholders that hold units, and when each was last seen alive.
    busy: BTreeMap<Name, Instant>,
}

impl Reporter {
    async fn run(
        mut self,
        mut reports: watch::Receiver<ClusterReport>,
        answers: watch::Sender<Answer>,
        period: Duration,
    ) -> Infallible {
        loop {
            let report = reports.borrow_and_update().clone();
            let answer = self.send(report).await.map_err(|error| error.to_string());
            // With BOINC to run, no reason for taking no nodes would say so.
            let was_fine = !matches!(*answers.borrow(), Answer::Failed(_));
            if let Some(error) = answer.as_ref().err().filter(|_| was_fine && self.has_boinc) {
                tracing::warn!("only BOINC gets nodes: {error}");
            }
            answers.send_replace(answer.map_or_else(Answer::Failed, Answer::Given));
            if let Ok(Err(_)) = timeout(period, reports.changed()).await {
                return std::future::pending().await;
            }
        }
    }

    async fn send(&mut self, mut report: ClusterReport) -> Result<Demand, client::Error> {
        let is_live = |(_, phase): &(&Name, &PlaceholderPhase)| **phase == PlaceholderPhase::Live;
        let live = report.placeholders.iter().filter(is_live).map(|(tag, _)| tag.clone());
        let (live, mut senders): (BTreeSet<Name>, _) =
            (live.collect(), self.relay.senders().await.unwrap_or_default());
        self.busy.retain(|tag, seen| live.contains(tag) || seen.elapsed() < LATENESS);
        senders.extend(self.busy.keys().filter(|tag| !live.contains(*tag)).cloned());
        if self.link == Link::Spool {
            senders.extend(live.iter().cloned());
        }
        keep_leases(&mut report, senders);

        let demand = self.client.demand(&report).await?;
        for (tag, work) in &demand.placeholders {
            if work.units == 0 {
                self.busy.remove(tag);
            } else if live.contains(tag) && self.link == Link::Spool {
                self.busy.insert(tag.clone(), Instant::now());
            }
        }
        Ok(demand)
    }
}
