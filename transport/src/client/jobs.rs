//! The calls about jobs.

use std::time::Duration;

use gleaner_protocol::IDEMPOTENCY_HEADER;
use gleaner_protocol::jobs::{
    Action, AttemptLog, AttemptsQuery, JobStatus, Page, ResultsQuery, StatusQuery, Submitted,
    UnitResult, UnitsToCancel, UnitsToRetry,
};
use gleaner_protocol::search::{SampleQuery, SampleSize};
use gleaner_protocol::units::UnitStatus;
use gleaner_protocol::update::{UpdateRequest, Updated};
use gleaner_workunits::packing::Packed;
use gleaner_workunits::{JobId, JobSpec, Span, UnitIndex, random_hex};
use reqwest::{Method, RequestBuilder};
use serde_json::value::RawValue;

use super::{BlobSource, Client, Error, PATIENCE, retry};

/// For calls in which the server goes through all of a job's files or units before it answers.
const LABOUR_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

#[derive(Debug, Clone, Copy)]
pub struct UpdateOptions {
    pub keep_done: bool,
    pub dry_run: bool,
}

impl Client {
    pub(super) fn labour(&self, method: Method, route: &str) -> RequestBuilder {
        self.request(method, route).timeout(LABOUR_TIMEOUT)
    }

    /// Repeating a call with the same `key` gives the same job.
    pub async fn submit(
        &self,
        spec: &JobSpec,
        sample: Option<u32>,
        key: &str,
    ) -> Result<Submitted, Error> {
        let call = match spec.mpi_request() {
            Some(request) => self.labour(Method::POST, "mpi/jobs").json(&request),
            None => self.labour(Method::POST, "jobs").query(&SampleQuery { sample }).json(spec),
        };
        self.json(call.header(IDEMPOTENCY_HEADER, key)).await
    }

    /// Uploads the job's blobs, and submits it.
    pub async fn send_job(
        &self,
        packed: &Packed,
        sample: Option<u32>,
        key: &str,
    ) -> Result<Submitted, Error> {
        self.send_files(packed).await?;
        retry(PATIENCE, || self.submit(&packed.spec, sample, key)).await
    }

    /// Uploads the changed job's blobs, and has it take the place of `job`.
    pub async fn send_update(
        &self,
        packed: &Packed,
        job: JobId,
        how: UpdateOptions,
    ) -> Result<Updated, Error> {
        // A wrong number is reported before any upload.
        self.status(job, None).await?;
        self.send_files(packed).await?;
        let (UpdateOptions { keep_done, dry_run }, key) = (how, random_hex(16));
        let (spec, not_inputs) = (packed.spec.clone(), packed.not_inputs.clone());
        let request = UpdateRequest { job: spec, keep_done, dry_run, not_inputs };
        let call = || self.labour(Method::POST, &format!("jobs/{job}/update")).json(&request);
        retry(PATIENCE, || self.json(call().header(IDEMPOTENCY_HEADER, &key))).await
    }

    async fn send_files(&self, packed: &Packed) -> Result<(), Error> {
        // A wrong address or token is reported at once; only a transfer under way is patient.
        self.identity().await?;
        for (digest, size, path) in packed.blobs() {
            let source = BlobSource { digest, size, path: path.to_owned(), offset: 0 };
            retry(PATIENCE, || self.upload(&source)).await?;
        }
        Ok(())
    }

    /// Any route of the API.
    pub async fn get(&self, route: &str) -> Result<Box<RawValue>, Error> {
        self.json(self.long_call(Method::GET, route)).await
    }

    /// The same. Repeating a call with the same `key` adds nothing twice.
    pub async fn post(
        &self,
        route: &str,
        body: &RawValue,
        key: &str,
    ) -> Result<Box<RawValue>, Error> {
        self.json(self.long_call(Method::POST, route).json(body).header(IDEMPOTENCY_HEADER, key))
            .await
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

    pub async fn enlarge_sample(&self, job: JobId, units: u32) -> Result<JobStatus, Error> {
        let call = self.long_call(Method::POST, &format!("jobs/{job}/sample"));
        self.json(call.json(&SampleSize { units })).await
    }

    pub async fn cancel_units(
        &self,
        job: JobId,
        which: &UnitsToCancel,
    ) -> Result<JobStatus, Error> {
        self.json(self.labour(Method::POST, &format!("jobs/{job}/units/cancel")).json(which)).await
    }

    pub async fn retry_units(&self, job: JobId, which: &UnitsToRetry) -> Result<JobStatus, Error> {
        self.json(self.labour(Method::POST, &format!("jobs/{job}/units/retry")).json(which)).await
    }

    pub async fn delete(&self, job: JobId) -> Result<(), Error> {
        self.send(self.labour(Method::DELETE, &format!("jobs/{job}"))).await.map(drop)
    }

    /// Newest first.
    pub async fn jobs(&self) -> Result<Vec<JobStatus>, Error> {
        self.every("jobs", &()).await
    }

    pub async fn newest_job(&self) -> Result<Option<JobId>, Error> {
        let page: Page<JobStatus> = self.json(self.call(Method::GET, "jobs")).await?;
        Ok(page.items.first().map(|job| job.id))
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

    pub async fn unit(&self, job: JobId, unit: UnitIndex) -> Result<UnitStatus, Error> {
        self.json(self.long_call(Method::GET, &format!("jobs/{job}/units/{unit}"))).await
    }

    pub async fn attempts(
        &self,
        job: JobId,
        query: &AttemptsQuery,
    ) -> Result<Page<AttemptLog>, Error> {
        self.json(self.long_call(Method::GET, &format!("jobs/{job}/attempts")).query(query)).await
    }
}
