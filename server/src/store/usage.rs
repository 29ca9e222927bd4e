//! Core time by day, project, user and cluster.

use gleaner_protocol::usage::{Grouping, Usage};

use super::columns::Columns;
use super::{Db, Row, query};
use crate::error::Result;
use crate::model::{CoreTime, Payer, hours};

const DAY: i64 = 24 * 3600 * 1000;

impl Db {
    pub async fn add_usage(&mut self, payer: &Payer, time: CoreTime, now: i64) -> Result<()> {
        query(
            "INSERT INTO usages (day_at, project, author, cluster, used, kept, mpi)
             VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (day_at, project, author, cluster) DO UPDATE
             SET used = usages.used + $5, kept = usages.kept + $6, mpi = usages.mpi + $7",
        )
        .bind(now / DAY * DAY)
        .bind(payer.project.as_str())
        .bind(payer.author.as_str())
        .bind(payer.cluster.as_str())
        .bind(time.used)
        .bind(time.kept)
        .bind(time.mpi)
        .execute(self)
        .await?;
        Ok(())
    }

    /// Of the days that begin within `days`. With a `member`, only in that account's projects.
    pub async fn usages(
        &mut self,
        days: [i64; 2],
        by: Grouping,
        member: Option<i64>,
    ) -> Result<Vec<Usage>> {
        let select = query(
            "SELECT CASE WHEN $3 IN ('all', 'project') THEN project END AS project,
                    CASE WHEN $3 IN ('all', 'user') THEN author END AS author,
                    CASE WHEN $3 IN ('all', 'cluster') THEN cluster END AS cluster,
                    CAST(SUM(used) AS BIGINT) AS used, CAST(SUM(kept) AS BIGINT) AS kept,
                    CAST(SUM(mpi) AS BIGINT) AS mpi
             FROM usages WHERE day_at BETWEEN $1 AND $2 AND ($4 IS NULL OR usages.project IN
               (SELECT name FROM projects p JOIN memberships m ON m.project_id = p.id WHERE account_id = $4))
             GROUP BY 1, 2, 3",
        );
        let usage = |row: &Row| {
            Ok(Usage {
                project: row.optional_word("project")?,
                user: row.optional_word("author")?,
                cluster: row.optional_word("cluster")?,
                core_hours: hours(row.integer("used")?),
                kept_core_hours: hours(row.integer("kept")?),
                mpi_core_hours: hours(row.integer("mpi")?),
            })
        };
        let select = select.bind(days[0]).bind(days[1]).bind(by.as_str()).bind(member);
        select.fetch_all(self).await?.iter().map(usage).collect()
    }
}
