//! Follows a job, and fetches all that it has made, however many pages that takes.

use gleaner_protocol::jobs::{
    AttemptLog, AttemptsQuery, JobStatus, ResultOrder, ResultsQuery, UnitResult,
};
use gleaner_workunits::{JobId, Span};

use super::{Client, DOWNTIME, Error, PATIENCE, retry};

impl Client {
    /// The job's status in a second, or as soon as it ends.
    pub async fn next_status(&self, job: JobId) -> Result<JobStatus, Error> {
        retry(DOWNTIME, || self.status(job, Some(Span::from_secs(1)))).await
    }

    /// Shows each status to `watch` until the job has halted, or `enough` says so.
    pub async fn follow(
        &self,
        job: JobId,
        enough: impl Fn(&JobStatus) -> bool,
        mut watch: impl FnMut(&JobStatus),
    ) -> Result<JobStatus, Error> {
        let mut status = self.status(job, None).await?;
        while !status.has_halted() && !enough(&status) {
            watch(&status);
            status = self.next_status(job).await?;
        }
        Ok(status)
    }

    /// A page at a time, in index order.
    pub async fn each_result<E: From<Error>>(
        &self,
        job: JobId,
        mut visit: impl AsyncFnMut(Vec<UnitResult>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut query = ResultsQuery { order: ResultOrder::Index, ..ResultsQuery::default() };
        loop {
            let page = retry(PATIENCE, || self.results(job, &query)).await?;
            if page.items.is_empty() {
                return Ok(());
            }
            visit(page.items).await?;
            query.after = Some(page.cursor);
        }
    }

    /// Leaves the query's cursor after the last attempt.
    pub async fn each_attempt<E: From<Error>>(
        &self,
        job: JobId,
        query: &mut AttemptsQuery,
        mut visit: impl FnMut(&AttemptLog) -> Result<(), E>,
    ) -> Result<(), E> {
        loop {
            let page = retry(DOWNTIME, || self.attempts(job, query)).await?;
            if page.items.is_empty() {
                return Ok(());
            }
            page.items.iter().try_for_each(&mut visit)?;
            query.after = Some(page.cursor);
        }
    }
}
