//! The calls about jobs.

use std::time::Duration;

use gleaner_protocol::IDEMPOTENCY_HEADER;
use gleaner_protocol::jobs::{
    Action, AttemptLog, AttemptsQuery, JobStatus, Page, ResultOrder, ResultsQuery, StatusQuery,
    Submitted, UnitResult,
};
use gleaner_workunits::packing::Packed;
use gleaner_workunits::{JobId, JobSpec, Span, UnitIndex};
use reqwest::{Method, RequestBuilder};

use super::{BlobSource, Client, Error, PATIENCE, retry};

/// For calls in which the server goes through all of a job's files or units before it answers.
const LABOUR_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

impl Client {
    fn labour(&self, method: Method, route: &str) -> RequestBuilder {
        self.request(method, route).timeout(LABOUR_TIMEOUT)
    }

    /// Repeating a call with the same `key` gives the same job.
    pub async fn submit(&self, spec: &JobSpec, key: &str) -> Result<Submitted, Error> {
        let call = match spec.mpi_request() {
            Some(request) => self.labour(Method::POST, "mpi/jobs").json(&request),
            None => self.labour(Method::POST, "jobs").json(spec),
        };
        self.json(call.header(IDEMPOTENCY_HEADER, key)).await
    }

    /// Uploads the job's blobs, and submits it.
    pub async fn send_job(&self, packed: &Packed, key: &str) -> Result<Submitted, Error> {
        // A wrong address or token is reported at once; only a transfer under way is patient.
        self.identity().await?;
        for (digest, size, path) in packed.blobs() {
            let source = BlobSource { digest, size, path: path.to_owned(), offset: 0 };
            retry(PATIENCE, || self.upload(&source)).await?;
        }
        retry(PATIENCE, || self.submit(&packed.spec, key)).await
    }

    pub async fn rerun(&self, job: JobId, key: &str) -> Result<Submitted, Error> {
        let call = self.long_call(Method::POST, &format!("jobs/{job}/rerun"));
        self.json(call.header(IDEMPOTENCY_HEADER, key)).await
    }

    pub async fn act(&self, job: JobId, action: Action) -> Result<JobStatus, Error> {
        let route = format!("jobs/{job}/{}", action.as_str());
        let call = if action == Action::Retry { Self::labour } else { Self::call };
        self.json(call(self, Method::POST, &route)).await
    }

    pub async fn delete(&self, job: JobId) -> Result<(), Error> {
        self.send(self.labour(Method::DELETE, &format!("jobs/{job}"))).await.map(drop)
    }

    /// Newest first.
    pub async fn jobs(&self) -> Result<Vec<JobStatus>, Error> {
        self.every("jobs", &()).await
    }

    pub async fn status(&self, job: JobId, wait: Option<Span>) -> Result<JobStatus, Error> {
        self.json(self.call(Method::GET, &format!("jobs/{job}")).query(&StatusQuery { wait })).await
    }

    pub async fn results(
        &self,
        job: JobId,
        query: &ResultsQuery,
    ) -> Result<Page<UnitResult>, Error> {
        self.json(self.long_call(Method::GET, &format!("jobs/{job}/results")).query(query)).await
    }

    /// Whether a unit is done or failed.
    pub async fn has_result(&self, job: JobId, unit: UnitIndex) -> Result<bool, Error> {
        let after = Some(unit.0.saturating_sub(1).to_string());
        let page = self
            .results(
                job,
                &ResultsQuery { after, order: ResultOrder::Index, ..ResultsQuery::default() },
            )
            .await?;
        Ok(page.items.first().is_some_and(|row| row.index == unit))
    }

    pub async fn attempts(
        &self,
        job: JobId,
        query: &AttemptsQuery,
    ) -> Result<Page<AttemptLog>, Error> {
        self.json(self.long_call(Method::GET, &format!("jobs/{job}/attempts")).query(query)).await
    }
}
