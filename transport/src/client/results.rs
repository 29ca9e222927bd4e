//! Follows a job, and fetches all that it has made, however many pages that takes.

use std::time::Duration;

use gleaner_protocol::jobs::{
    AttemptLog, AttemptsQuery, JobStatus, Page, PageQuery, ResultOrder, ResultsQuery, UnitResult,
};
use gleaner_protocol::peek::{Peek, PeekRequest};
use gleaner_protocol::table::TableQuery;
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::output::Output;
use gleaner_workunits::{JobId, Span, UnitIndex};
use reqwest::Method;
use tokio::time::sleep;

use super::{Client, DOWNTIME, Error, PATIENCE, retry};

const LOOK_EVERY: Duration = Duration::from_secs(1);

impl Client {
    /// The job's status in a second, or as soon as it ends.
    pub async fn next_status(&self, job: JobId) -> Result<JobStatus, Error> {
        let wait = self.carrier().is_none_or(|it| it.may_wait()).then_some(Span::from(LOOK_EVERY));
        if wait.is_none() {
            sleep(LOOK_EVERY).await;
        }
        retry(DOWNTIME, || self.status(job, wait)).await
    }

    /// Shows each status to `watch` until the job has halted, or `enough` says so. The work of a job
    /// that is updated goes on under another number, and is followed there.
    pub async fn follow(
        &self,
        job: JobId,
        enough: impl Fn(&JobStatus) -> bool,
        mut watch: impl FnMut(&JobStatus),
    ) -> Result<JobStatus, Error> {
        let mut status = self.status(job, None).await?;
        loop {
            status = match status.replaced_by {
                Some(update) => match retry(DOWNTIME, || self.status(update, None)).await {
                    Err(Error::Refused { status: 404, .. }) => return Ok(status),
                    update => update?,
                },
                None if status.has_halted() || enough(&status) => return Ok(status),
                None => {
                    watch(&status);
                    self.next_status(status.id).await?
                }
            };
        }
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

    /// The same for the rows that a query picks, in its order.
    pub async fn each_row<E: From<Error>>(
        &self,
        job: JobId,
        query: &TableQuery,
        mut visit: impl AsyncFnMut(Vec<UnitResult>) -> Result<(), E>,
    ) -> Result<(), E> {
        if *query == TableQuery::default() {
            return self.each_result(job, visit).await;
        }
        let mut next = PageQuery::default();
        loop {
            let call =
                || self.labour(Method::GET, &format!("jobs/{job}/table")).query(&query.pairs());
            let page: Page<UnitResult> = retry(PATIENCE, || self.json(call().query(&next))).await?;
            if page.items.is_empty() {
                return Ok(());
            }
            visit(page.items).await?;
            next.after = Some(page.cursor);
        }
    }

    /// The end of a running unit's file, once its worker has answered.
    pub async fn peek(
        &self,
        job: JobId,
        unit: UnitIndex,
        file: InnerPath,
    ) -> Result<Output, Error> {
        let mut request = PeekRequest { file, ticket: None };
        loop {
            let call =
                || self.call(Method::POST, &format!("jobs/{job}/units/{unit}/peek")).json(&request);
            match retry(PATIENCE, || self.json(call())).await? {
                Peek { content: Some(content), .. } => return Ok(content),
                Peek { ticket, .. } => request.ticket = Some(ticket),
            }
            sleep(LOOK_EVERY / 2).await;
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
