//! Follows a job, and fetches all that it has made, however many pages that takes.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gleaner_protocol::jobs::{
    AttemptLog, AttemptsQuery, JobStatus, ResultOrder, ResultsQuery, UnitResult,
};
use gleaner_workunits::{JobId, Span, StoredFile, digest, durable};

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

    /// Puts a unit's files into their places under `out`.
    pub async fn save_outputs(&self, unit: &UnitResult, out: &Path) -> Result<(), Error> {
        for (path, file) in &unit.files() {
            let path = out.join(path);
            self.save(file, &path).await.map_err(|error| Error::Download(path, error.into()))?;
        }
        Ok(())
    }

    /// The file appears whole or not at all. One that is there already is not fetched again.
    async fn save(&self, file: &StoredFile, path: &Path) -> Result<(), Error> {
        if File::open(path).and_then(digest::measure).is_ok_and(|(found, _)| found == file.sha256) {
            return Ok(());
        }
        let partial = path.with_file_name(format!("{}{}", durable::UNPUBLISHED, file.sha256));
        fs::create_dir_all(path.with_file_name(""))?;
        retry(PATIENCE, || self.download(file.sha256, &partial)).await?;
        if file.executable {
            let mode = fs::metadata(&partial)?.permissions().mode();
            fs::set_permissions(&partial, PermissionsExt::from_mode(mode | (mode & 0o444) >> 2))?;
        }
        Ok(fs::rename(partial, path)?)
    }
}
