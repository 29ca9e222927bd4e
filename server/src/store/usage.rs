//! Core time by day, project, user and cluster.

use gleaner_protocol::usage::{Grouping, Usage};

use super::columns::Columns;
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::{CoreTime, Payer, hours};

const DAY: i64 = 24 * 3600 * 1000;

impl Db {
    pub async fn add_usage(&mut self, payer: &Payer, time: CoreTime, now: i64) -> Result<()> {
        let insert = "INSERT INTO usages (day_at, project, author, cluster, used, kept, mpi)
             VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (day_at, project, author, cluster) DO UPDATE
             SET used = usages.used + $5, kept = usages.kept + $6, mpi = usages.mpi + $7";
        self.execute(
            insert,
            params![
                now / DAY * DAY,
                payer.project.as_str(),
                payer.author.as_str(),
                payer.cluster.as_str(),
                time.used,
                time.kept,
                time.mpi
            ],
        )
        .await
    }

    /// Of the days that begin within `days`. With a `member`, only in that account's projects.
    pub async fn usages(
        &mut self,
        days: [i64; 2],
        by: Grouping,
        member: Option<i64>,
    ) -> Result<Vec<Usage>> {
        let select = "SELECT CASE WHEN $3 LIKE '%project%' THEN project END AS project,
                    CASE WHEN $3 LIKE '%user%' THEN author END AS author,
                    CASE WHEN $3 LIKE '%cluster%' THEN cluster END AS cluster,
                    CAST(SUM(used) AS BIGINT) AS used, CAST(SUM(kept) AS BIGINT) AS kept,
                    CAST(SUM(mpi) AS BIGINT) AS mpi
             FROM usages WHERE day_at BETWEEN $1 AND $2 AND ($4 IS NULL OR usages.project IN
               (SELECT name FROM projects p JOIN memberships m ON m.project_id = p.id WHERE account_id = $4))
             GROUP BY 1, 2, 3";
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
        let rows = self
            .fetch_all(select, params![days[0], days[1], by.headings().concat(), member])
            .await?;
        rows.iter().map(usage).collect()
    }
}
