//! The server of one person's run or queue. It has no port and no tokens: whoever can write to its
//! folder is that person. The folder may be on NFS or Lustre, so its caller keeps other servers out.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::{Router, http};
use gleaner_protocol::accounts::Role;
use gleaner_protocol::{IDEMPOTENCY_HEADER, PROTOCOL, PROTOCOL_HEADER};
use gleaner_transport::client::{Answer, Call};
use gleaner_workunits::{AttemptId, Digest, JobId, JobSpec, invalid, platform};
use tokio::sync::OnceCell;
use tower_service::Service as _;

use crate::blobs::{self, Blobs};
use crate::error::{Error, Result};
use crate::model::Account;
use crate::service::Service;
use crate::store::Store;
use crate::{ADMIN, BLOBS, Options, api, lock_folder};

/// Asked around each commit. A server that has lost its folder's lock acknowledges nothing more.
pub type LockCheck = Arc<dyn Fn() -> bool + Send + Sync>;

pub struct PersonalServer {
    service: Arc<Service>,
    routes: Router,
    user: Account,
    /// It is made at a scavenger's first call.
    cluster: OnceCell<Account>,
    _folder_lock: File,
}

impl PersonalServer {
    /// What results name as their cluster.
    const CLUSTER: &str = "here";
    pub const USER: &str = ADMIN;

    pub async fn open(data: &Path, database: &Path, has_the_lock: LockCheck) -> Result<Self> {
        let folder_lock = lock_folder(data, true).map_err(|error| invalid!("{error}"))?;
        let (store, blobs) =
            (Store::lodging(database, has_the_lock).await?, Blobs::at(&data.join(BLOBS), None)?);
        let service =
            Arc::new(Service::open(store, blobs, &Options::local(data.into()), true).await?);
        Ok(Self {
            user: service.owners_account(Self::USER.parse()?, Role::Admin).await?,
            routes: Router::new()
                .nest(api::ROOT, api::for_known_callers())
                .with_state(service.clone()),
            cluster: OnceCell::new(),
            service,
            _folder_lock: folder_lock,
        })
    }

    /// Where a blob lies. It never changes, so reading it takes no lock.
    pub fn blob(data: &Path, blob: Digest) -> PathBuf {
        data.join(BLOBS).join(blobs::key(blob))
    }

    pub async fn answer(&self, call: Call) -> Result<Answer> {
        let Call { is_the_clusters, method, route, key, body } = call;
        let cluster =
            async || self.service.owners_account(Self::CLUSTER.parse()?, Role::Cluster).await;
        let caller =
            if is_the_clusters { self.cluster.get_or_try_init(cluster).await? } else { &self.user };
        let mut request =
            Request::builder().method(&*method).uri(route).header(PROTOCOL_HEADER, PROTOCOL);
        if let Some(key) = key {
            request = request.header(IDEMPOTENCY_HEADER, key);
        }
        let request = request.extension(caller.clone()).body(Body::from(body));
        let request =
            request.map_err(|error: http::Error| invalid!("the request is damaged: {error}"))?;
        let Ok(response) = self.routes.clone().call(request).await;
        let status = response.status();
        let body = to_bytes(response.into_body(), usize::MAX).await;
        let body = body.map_err(|error| Error::Http(status, error.to_string()))?;
        Ok(Answer { status: status.as_u16(), body })
    }

    /// Returns some time after [`Self::begin_closing`].
    pub async fn do_chores(&self) {
        Box::pin(self.service.do_chores()).await;
    }

    /// Ends long polls and chores.
    pub fn begin_closing(&self) {
        self.service.begin_closing();
    }

    pub async fn close(&self) {
        self.service.close().await;
    }

    pub async fn spec(&self, job: JobId) -> Result<Arc<JobSpec>> {
        self.service.whole_spec(job).await
    }

    /// The names of a job's parameters, and the digest of its listed units.
    pub async fn listed_units(&self, job: JobId) -> Result<(Vec<String>, Digest)> {
        self.service.listed_units(job).await
    }

    /// Takes back every lease, for a caller who knows that no earlier worker will report. In place,
    /// only those of this host that have no `living` process.
    pub async fn dismiss_workers(&self, living: HashSet<AttemptId>) -> Result<()> {
        self.service.dismiss_workers(platform::host(), living).await
    }
}
