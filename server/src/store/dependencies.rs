//! Which jobs wait for which, in the table `gates`.

use gleaner_workunits::JobId;
use gleaner_workunits::lifecycle::JobState;

use super::columns::Columns;
use super::{Db, params};
use crate::error::Result;

impl Db {
    pub async fn add_dependency(&mut self, job: JobId, earlier: JobId) -> Result<()> {
        let insert =
            "INSERT INTO gates (job_id, earlier_id) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.execute(insert, params![job, earlier]).await
    }

    pub async fn remove_dependencies(&mut self, job: JobId) -> Result<()> {
        self.execute("DELETE FROM gates WHERE job_id = $1", params![job]).await
    }

    /// The first few that are not done.
    pub async fn awaited_jobs(&mut self, job: JobId) -> Result<Vec<(JobId, JobState)>> {
        let select = "SELECT e.id, e.state FROM gates g JOIN jobs e ON e.id = g.earlier_id
             WHERE g.job_id = $1 AND e.state NOT IN ('done', 'deleted')
             ORDER BY e.state NOT IN ('failed', 'cancelled'), e.id LIMIT 5";
        let rows = self.fetch_all(select, params![job]).await?;
        rows.iter().map(|row| Ok((JobId(row.integer("id")?), row.word("state")?))).collect()
    }

    /// Those that wait for this job.
    pub async fn later_jobs(&mut self, earlier: JobId) -> Result<Vec<JobId>> {
        let select = "SELECT job_id FROM gates WHERE earlier_id = $1 ORDER BY job_id";
        let rows = self.fetch_all(select, params![earlier]).await?;
        rows.iter().map(|row| row.integer("job_id").map(JobId)).collect()
    }

    /// Those that still wait, although their earlier jobs are all done.
    pub async fn jobs_with_dependencies_met(&mut self) -> Result<Vec<JobId>> {
        let select = "SELECT g.job_id FROM gates g JOIN jobs e ON e.id = g.earlier_id
             GROUP BY g.job_id HAVING COUNT(CASE WHEN e.state <> 'done' THEN 1 END) = 0";
        let rows = self.fetch_all(select, params![]).await?;
        rows.iter().map(|row| row.integer("job_id").map(JobId)).collect()
    }
}
