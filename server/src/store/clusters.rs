//! What scavengers report, and where jobs cannot start.

use gleaner_protocol::cluster::{ClusterReport, Restraint};
use gleaner_workunits::ids::JobId;

use super::columns::{Columns, json};
use super::{Db, Row, query};
use crate::error::Result;
use crate::model::{Account, Cluster, SetAside, span};

impl Db {
    pub async fn put_cluster_report(
        &mut self,
        cluster: &Account,
        report: &ClusterReport,
        now: i64,
    ) -> Result<()> {
        query(
            "INSERT INTO cluster_reports (account_id, projects, profile, seen_at)
             VALUES ($1, $2, $3, $4)
             ON CONFLICT (account_id) DO UPDATE SET projects = $2, profile = $3, seen_at = $4",
        )
        .bind(cluster.id)
        .bind(json(&report.projects)?)
        .bind(json(&report.profile)?)
        .bind(now)
        .execute(self)
        .await?;
        Ok(())
    }

    pub async fn clusters(&mut self, now: i64) -> Result<Vec<Cluster>> {
        let rows = query(
            "SELECT a.id, a.name, a.kept, a.restraint, r.projects, r.profile, r.seen_at
             FROM accounts a LEFT JOIN cluster_reports r ON r.account_id = a.id
             WHERE a.kind = 'cluster' ORDER BY a.name",
        )
        .fetch_all(self)
        .await?;
        let cluster = |row: &Row| {
            Ok(Cluster {
                id: row.integer("id")?,
                name: row.word("name")?,
                projects: row.json::<Option<_>>("projects")?.unwrap_or_default(),
                profile: row.json::<Option<_>>("profile")?.unwrap_or_default(),
                silence: row.optional_integer("seen_at")?.map(|seen| span(now - seen)),
                restraint: row.json::<Option<_>>("restraint")?.unwrap_or_default(),
                kept: row.integer("kept")?,
            })
        };
        rows.iter().map(cluster).collect()
    }

    pub async fn restraint(&mut self, cluster: i64) -> Result<Restraint> {
        let select = query("SELECT restraint FROM accounts WHERE id = $1").bind(cluster);
        Ok(select.fetch_one(self).await?.json::<Option<_>>("restraint")?.unwrap_or_default())
    }

    pub async fn restrain(&mut self, cluster: i64, restraint: Restraint) -> Result<()> {
        let update = query("UPDATE accounts SET restraint = $2 WHERE id = $1").bind(cluster);
        update.bind(json(&restraint)?).execute(self).await?;
        Ok(())
    }

    /// The core time of an account's workers that went into results and checkpoints.
    pub async fn kept(&mut self, account: i64) -> Result<i64> {
        let select = query("SELECT kept FROM accounts WHERE id = $1").bind(account);
        select.fetch_one(self).await?.integer("kept")
    }

    pub async fn add_kept(&mut self, account: i64, more: i64) -> Result<()> {
        let kept = self.kept(account).await?.saturating_add(more);
        let update = query("UPDATE accounts SET kept = $2 WHERE id = $1").bind(account).bind(kept);
        update.execute(self).await?;
        Ok(())
    }

    pub async fn set_aside(&mut self, job: JobId, aside: &SetAside, until: i64) -> Result<()> {
        query(
            "INSERT INTO set_asides (job_id, cluster, place, node, reason, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (job_id, cluster, place) DO UPDATE SET reason = $5, expires_at = $6",
        )
        .bind(job.0)
        .bind(aside.cluster.as_str())
        .bind(&aside.place)
        .bind(&aside.node)
        .bind(&aside.reason)
        .bind(until)
        .execute(self)
        .await?;
        Ok(())
    }

    pub async fn set_asides(&mut self, job: JobId, now: i64) -> Result<Vec<SetAside>> {
        let rows = query(
            "SELECT * FROM set_asides WHERE job_id = $1 AND expires_at > $2 ORDER BY cluster, node",
        )
        .bind(job.0)
        .bind(now)
        .fetch_all(self)
        .await?;
        let aside = |row: &Row| {
            Ok(SetAside {
                cluster: row.word("cluster")?,
                place: row.word("place")?,
                node: row.word("node")?,
                reason: row.word("reason")?,
            })
        };
        rows.iter().map(aside).collect()
    }

    pub async fn forget_set_asides(&mut self, expired_by: i64) -> Result<()> {
        let delete = query("DELETE FROM set_asides WHERE expires_at <= $1").bind(expired_by);
        delete.execute(self).await?;
        Ok(())
    }
}
