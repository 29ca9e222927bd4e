//! What scavengers report, and where jobs cannot start.

use gleaner_protocol::cluster::{ClusterReport, Restraint};
use gleaner_workunits::{JobId, Name};

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::{Account, Cluster, SetAside, span};

impl Db {
    pub async fn put_cluster_report(
        &mut self,
        cluster: &Account,
        report: &ClusterReport,
        now: i64,
    ) -> Result<()> {
        let insert = "INSERT INTO cluster_reports (account_id, projects, profile, seen_at)
             VALUES ($1, $2, $3, $4)
             ON CONFLICT (account_id) DO UPDATE SET projects = $2, profile = $3, seen_at = $4";
        self.execute(
            insert,
            params![cluster.id, json(&report.projects)?, json(&report.profile)?, now],
        )
        .await
    }

    /// Those that are in use.
    pub async fn clusters(&mut self, now: i64) -> Result<Vec<Cluster>> {
        Ok(self.all_clusters(now).await?.into_iter().filter(|it| !it.retired).collect())
    }

    pub async fn all_clusters(&mut self, now: i64) -> Result<Vec<Cluster>> {
        let select =
            "SELECT a.id, a.name, a.kept, a.restraint, a.retired, r.projects, r.profile, r.seen_at
             FROM accounts a LEFT JOIN cluster_reports r ON r.account_id = a.id
             WHERE a.kind = 'cluster' ORDER BY a.name";
        let rows = self.fetch_all(select, params![]).await?;
        let cluster = |row: &Row| {
            Ok(Cluster {
                id: row.integer("id")?,
                name: row.word("name")?,
                projects: row.json::<Option<_>>("projects")?.unwrap_or_default(),
                profile: row.json::<Option<_>>("profile")?.unwrap_or_default(),
                silence: row.optional_integer("seen_at")?.map(|seen| span(now - seen)),
                restraint: row.json::<Option<_>>("restraint")?.unwrap_or_default(),
                kept: row.integer("kept")?,
                retired: row.flag("retired")?,
            })
        };
        rows.iter().map(cluster).collect()
    }

    pub async fn restraint(&mut self, cluster: i64) -> Result<Restraint> {
        let select = "SELECT restraint FROM accounts WHERE id = $1";
        Ok(self
            .fetch_one(select, params![cluster])
            .await?
            .json::<Option<_>>("restraint")?
            .unwrap_or_default())
    }

    pub async fn restrain(&mut self, cluster: i64, restraint: Restraint) -> Result<()> {
        let update = "UPDATE accounts SET restraint = $2 WHERE id = $1";
        self.execute(update, params![cluster, json(&restraint)?]).await
    }

    /// The core time of an account's workers that went into results and checkpoints.
    pub async fn kept(&mut self, account: i64) -> Result<i64> {
        let select = "SELECT kept FROM accounts WHERE id = $1";
        self.fetch_one(select, params![account]).await?.integer("kept")
    }

    pub async fn add_kept(&mut self, account: i64, more: i64) -> Result<()> {
        let kept = self.kept(account).await?.saturating_add(more);
        let update = "UPDATE accounts SET kept = $2 WHERE id = $1";
        self.execute(update, params![account, kept]).await
    }

    pub async fn set_aside(&mut self, job: JobId, aside: &SetAside, until: i64) -> Result<()> {
        let insert = "INSERT INTO set_asides (job_id, cluster, place, node, reason, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (job_id, cluster, place) DO UPDATE SET reason = $5, expires_at = $6";
        self.execute(
            insert,
            params![job, aside.cluster.as_str(), &aside.place, &aside.node, &aside.reason, until],
        )
        .await
    }

    pub async fn set_asides(&mut self, job: JobId, now: i64) -> Result<Vec<SetAside>> {
        let select =
            "SELECT * FROM set_asides WHERE job_id = $1 AND expires_at > $2 ORDER BY cluster, node";
        let rows = self.fetch_all(select, params![job, now]).await?;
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

    pub async fn lift_set_aside(&mut self, job: JobId, cluster: &Name, place: &str) -> Result<()> {
        let delete = "DELETE FROM set_asides WHERE job_id = $1 AND cluster = $2 AND place = $3";
        self.execute(delete, params![job, cluster.as_str(), place]).await
    }

    pub async fn lift_set_asides(&mut self, job: JobId) -> Result<()> {
        self.execute("DELETE FROM set_asides WHERE job_id = $1", params![job]).await
    }

    pub async fn forget_set_asides(&mut self, expired_by: i64) -> Result<()> {
        let delete = "DELETE FROM set_asides WHERE expires_at <= $1";
        self.execute(delete, params![expired_by]).await
    }
}
