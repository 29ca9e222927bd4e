//! The calls about jobs.

use std::time::Duration;

use gleaner_workunits::ids::{JobId, UnitIndex};
use gleaner_workunits::job::JobSpec;
use gleaner_workunits::mpi::MpiRequest;
use gleaner_workunits::quantity::Span;
use reqwest::{Method, RequestBuilder};

use super::{Client, Error};
use crate::IDEMPOTENCY_HEADER;
use crate::jobs::{
    Action, AttemptLog, AttemptsQuery, JobStatus, Order, Page, PageQuery, ResultsQuery,
    StatusQuery, Submitted, UnitResult,
};

/// For calls in which the server goes through all of a job's files or units before it answers.
const LABOUR_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

impl Client {
    fn labour(&self, method: Method, route: &str) -> RequestBuilder {
        self.request(method, route).timeout(LABOUR_TIMEOUT)
    }

    /// Repeating a call with the same `key` gives the same job.
    pub async fn submit(&self, spec: &JobSpec, key: &str) -> Result<Submitted, Error> {
        self.json(self.labour(Method::POST, "jobs").header(IDEMPOTENCY_HEADER, key).json(spec))
            .await
    }

    pub async fn submit_mpi(&self, request: &MpiRequest, key: &str) -> Result<Submitted, Error> {
        let call = self.labour(Method::POST, "mpi/jobs").header(IDEMPOTENCY_HEADER, key);
        self.json(call.json(request)).await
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
    pub async fn jobs(&self, after: Option<String>) -> Result<Page<JobStatus>, Error> {
        self.json(self.call(Method::GET, "jobs").query(&PageQuery { after })).await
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
        let page =
            self.results(job, &ResultsQuery { after, order: Order::Index, wait: None }).await?;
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
