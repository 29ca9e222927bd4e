//! Carries what is in the spool to the server, and the answers back.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::cluster::{ClusterReport, PlaceholderPhase};
use gleaner_protocol::work::{LeaseReply, LeaseRequest};
use gleaner_transport::blocking;
use gleaner_transport::client::{Client, Error};
use gleaner_transport::spool::{self, Message, Parcel, Reply, Spool};
use gleaner_workunits::{Digest, InstallationId, Name, Span, durable};
use tokio::sync::{Mutex, OnceCell, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::state::log::Complaint;

const AT_ONCE: usize = 16;
/// A file that is still incomplete or refused after this long is reported. It is never removed.
const STUCK: Duration = Duration::from_secs(30);
const SOONEST_RETRY: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const DOWNLOAD_LANES: usize = 8;
/// A larger blob of the account's own queue is linked, since its copy might outlast each run of cron.
const COPIED_BYTES: u64 = 8 << 20;

/// Why a file is still in the spool.
#[derive(Debug, Clone, Copy)]
struct Retry {
    since: Instant,
    retry: Instant,
    /// Trying again is unlikely to help.
    is_stuck: bool,
}

#[derive(Clone)]
pub struct SpoolRelay {
    client: Client,
    spool: Spool,
    installation: Arc<OnceCell<InstallationId>>,
    /// So that no two requests download one blob together.
    downloads: Arc<[Mutex<()>; DOWNLOAD_LANES]>,
    /// So that no sweep takes a blob between its listing and its use.
    listing: Arc<Mutex<()>>,
    retries: Arc<watch::Sender<HashMap<PathBuf, Retry>>>,
}

/// A placeholder's parcels go one by one and in order. Requests wait for nothing.
fn lane(path: &Path) -> PathBuf {
    match spool::placeholder_of(path).filter(|_| !spool::is_request(path)) {
        Some(tag) => tag.as_str().into(),
        None => path.to_owned(),
    }
}

impl SpoolRelay {
    pub fn new(client: Client, spool: Spool) -> Self {
        let (installation, downloads, listing, retries) = Default::default();
        Self { client, spool, installation, downloads, listing, retries }
    }

    async fn list(&self) -> io::Result<Vec<PathBuf>> {
        let spool = self.spool.clone();
        blocking(move || spool.list()).await
    }

    /// The placeholders that have files on their way to the server.
    pub async fn senders(&self) -> io::Result<BTreeSet<Name>> {
        let mut files = self.list().await?;
        files.retain(|path| self.retries.borrow().get(path).is_none_or(|it| !it.is_stuck));
        Ok(files.iter().filter_map(|path| spool::placeholder_of(path)).collect())
    }

    /// For when every placeholder has gone.
    pub async fn empty(&self) -> Result<(), Error> {
        for path in self.list().await? {
            match self.carry(&path, false).await {
                Err(error) if error.is_transient() => return Err(error),
                outcome => self.note(path, outcome),
            }
        }
        Ok(self.spool.sweep(|_| false)?)
    }

    pub async fn keep_running(
        self,
        report: watch::Receiver<ClusterReport>,
        pause: Duration,
    ) -> Infallible {
        let (mut deliveries, mut busy) = (JoinSet::new(), HashSet::new());
        let (mut swept, mut complaint) = (Instant::now(), Complaint::default());
        loop {
            let listed = complaint.note("cannot read the spool", self.list().await);
            for path in self.due(listed.unwrap_or_default()) {
                if busy.len() < AT_ONCE && busy.insert(lane(&path)) {
                    let phase = |tag| report.borrow().placeholders.get(&tag).copied();
                    let is_live = spool::placeholder_of(&path).and_then(phase)
                        == Some(PlaceholderPhase::Live);
                    let relay = self.clone();
                    deliveries.spawn(async move { (relay.carry(&path, is_live).await, path) });
                }
            }
            if swept.elapsed() > SWEEP_EVERY {
                let _listing = self.listing.lock().await;
                let (spool, known) = (self.spool.clone(), report.borrow().placeholders.clone());
                let _ = blocking(move || spool.sweep(|tag| known.contains_key(tag))).await;
                swept = Instant::now();
            }
            // With more to carry than fits, the next run starts as soon as there is room.
            let mut delivered = match busy.len() {
                AT_ONCE => deliveries.join_next().await,
                _ => (sleep(pause).await, deliveries.try_join_next()).1,
            };
            while let Some(Ok((outcome, path))) = delivered {
                busy.remove(&lane(&path));
                self.note(path, outcome);
                delivered = deliveries.try_join_next();
            }
        }
    }

    /// Leaves out what has just failed, and the parcels behind it unless it is stuck.
    fn due(&self, mut files: Vec<PathBuf>) -> Vec<PathBuf> {
        self.retries.send_modify(|all| all.retain(|path, _| files.binary_search(path).is_ok()));
        let (retries, mut blocked) = (self.retries.borrow(), HashSet::new());
        files.retain(|path| match retries.get(path).filter(|it| Instant::now() < it.retry) {
            Some(retry) => {
                blocked.extend((!retry.is_stuck).then(|| lane(path)));
                false
            }
            None => !blocked.contains(&lane(path)),
        });
        files
    }

    fn note(&self, path: PathBuf, outcome: Result<(), Error>) {
        // Another process of this scavenger may have carried it.
        let Some(error) = outcome.err().filter(|_| path.exists()) else { return };
        self.retries.send_modify(|all| {
            let now = Instant::now();
            let retry = all.entry(path.clone()).or_insert(Retry {
                since: now,
                retry: now,
                is_stuck: false,
            });
            let is_stuck = !error.is_transient() && retry.since.elapsed() >= STUCK;
            if is_stuck && !retry.is_stuck {
                tracing::warn!("cannot deliver {}, which is kept: {error}", path.display());
            }
            (retry.is_stuck, retry.retry) =
                (is_stuck, now + if is_stuck { STUCK } else { SOONEST_RETRY });
        });
    }

    /// Removes the file only once the server has committed what it holds.
    async fn carry(&self, path: &Path, is_live: bool) -> Result<(), Error> {
        let file = path.to_owned();
        let Parcel { message, blobs } = blocking(move || Parcel::open(&file)).await?;
        let identify = async || self.client.identity().await.map(|it| it.installation);
        let reply = if message.sender().installation
            != *self.installation.get_or_try_init(identify).await?
        {
            Err(Error::Refused {
                status: 409,
                detail: "it belongs to a server with other data".into(),
            })
        } else {
            match &message {
                Message::Report(report) => {
                    self.client.report_with(report, &blobs).await.map(Reply::Receipt)
                }
                Message::Lease(request) if is_live => self.lease(request).await,
                // Units for a placeholder that has gone would be lost to other clusters.
                Message::Lease(_) => {
                    Ok(Reply::Leases { leases: LeaseReply::default(), missing: Vec::new() })
                }
            }
        };
        let (spool, path) = (self.spool.clone(), path.to_owned());
        let is_awaited = spool::is_request(&path);
        let has_news = matches!(&message, Message::Report(report) if !report.events.is_empty());
        let (reply, refusal) = match reply {
            Err(error @ Error::Refused { status, .. }) if is_awaited && !error.is_transient() => (
                Reply::Refused { status, detail: error.to_string() },
                Some(error).filter(|_| has_news),
            ),
            reply => (reply?, None),
        };
        let stays = refusal.is_some();
        let finish = blocking(move || {
            is_awaited.then(|| spool.answer(&path, &reply)).transpose()?;
            if stays { Ok(()) } else { durable::remove(&path) }
        });
        finish.await.map_err(|error| Error::Spool(format!("cannot write to it: {error}")))?;
        refusal.map_or(Ok(()), Err)
    }

    /// The reply comes only when all that its units need is in the spool.
    async fn lease(&self, request: &LeaseRequest) -> Result<Reply, Error> {
        let leases =
            self.client.lease(&LeaseRequest { wait: Span::ZERO, ..request.clone() }).await?;
        let mut needed = HashSet::new();
        for batch in &leases.batches {
            needed.extend(batch.leases.iter().flat_map(|lease| batch.blobs_of(lease)));
        }
        let (spool, request, reply) = (self.spool.clone(), request.clone(), leases.clone());
        let listing = self.listing.lock().await;
        blocking(move || spool.keep_blobs(&request, &reply)).await?;
        drop(listing);
        let mut missing = Vec::new();
        for digest in needed {
            match self.fetch(digest).await {
                Err(error) if error.is_transient() || matches!(error, Error::Local(_)) => {
                    return Err(error);
                }
                Err(_) => missing.push(digest),
                Ok(()) => {}
            }
        }
        Ok(Reply::Leases { leases, missing })
    }

    async fn fetch(&self, digest: Digest) -> Result<(), Error> {
        let (whole, partial) = (self.spool.blob(digest), self.spool.partial_blob(digest));
        let lane = digest.to_string().bytes().map(usize::from).sum::<usize>() % DOWNLOAD_LANES;
        let _alone = self.downloads[lane].lock().await;
        let link = async |blob: PathBuf| {
            let is_large = tokio::fs::metadata(&blob).await.is_ok_and(|it| it.len() > COPIED_BYTES);
            is_large && tokio::fs::hard_link(blob, &whole).await.is_ok()
        };
        if let Some(blob) = self.client.blob_here(digest)
            && link(blob).await
        {
            return Ok(());
        }
        if !tokio::fs::try_exists(&whole).await? {
            self.client.download(digest, &partial).await?;
            tokio::fs::rename(partial, whole).await?;
        }
        Ok(())
    }
}
