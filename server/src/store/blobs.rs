//! Who uploaded each blob, and what refers to it. What a report does for each of its units goes
//! straight to the connection, so that their backlog is still written together.

use std::collections::HashSet;

use gleaner_workunits::files::SmallFile;
use gleaner_workunits::{Digest, JobId, UnitIndex};

use super::columns::Columns;
use super::units::unit;
use super::{Db, Row, params};
use crate::error::{Error, Result};
use crate::model::{BlobPurpose, UnitRecord};

fn digests(rows: &[Row]) -> Result<Vec<Digest>> {
    rows.iter().map(|row| row.word("sha256")).collect()
}

impl Db {
    pub async fn refuse_if_doomed(&mut self, blob: Digest) -> Result<()> {
        match self.finds("SELECT 1 FROM doomed_blobs WHERE sha256 = $1", blob).await? {
            true => Err(Error::removed(blob)),
            false => Ok(()),
        }
    }

    /// Keeps a blob that has just been stored, with or without a use.
    pub async fn protect(&mut self, blob: Digest, free_at: i64) -> Result<()> {
        self.refuse_if_doomed(blob).await?;
        let insert = "INSERT INTO loose_blobs (sha256, free_at) VALUES ($1, $2)
             ON CONFLICT (sha256) DO UPDATE SET job_id = NULL, free_at = $2";
        self.execute(insert, params![blob, free_at]).await
    }

    pub async fn add_upload(
        &mut self,
        account: i64,
        blob: Digest,
        size: u64,
        now: i64,
        free_at: i64,
    ) -> Result<()> {
        self.protect(blob, free_at).await?;
        let insert = "INSERT INTO blob_uploads (sha256, account_id, size, uploaded_at) VALUES ($1, $2, $3, $4)
             ON CONFLICT (sha256, account_id) DO UPDATE SET uploaded_at = $4";
        self.execute(insert, params![blob, account, size.cast_signed(), now]).await
    }

    pub async fn uploaded_size(&mut self, account: i64, blob: Digest) -> Result<Option<u64>> {
        let select = "SELECT size FROM blob_uploads WHERE sha256 = $1 AND account_id = $2";
        let row = self.connection.fetch_all(select, params![blob, account]).await?.pop();
        row.map(|row| Ok(row.integer("size")?.cast_unsigned())).transpose()
    }

    pub async fn small_blob(&mut self, blob: Digest) -> Result<Option<SmallFile>> {
        let select = "SELECT content FROM small_blobs WHERE sha256 = $1";
        let row = self.fetch_optional(select, params![blob]).await?;
        row.map(|row| row.bytes("content").map(SmallFile)).transpose()
    }

    pub async fn release_checkpoint_blobs(
        &mut self,
        job: JobId,
        unit: UnitIndex,
        blobs: Vec<Digest>,
        free_at: i64,
    ) -> Result<()> {
        for &blob in &blobs {
            self.backlog.blob_uses.remove(&(job, Some(unit), BlobPurpose::Checkpoint, blob));
            let delete = "DELETE FROM blob_uses
                 WHERE job_id = $1 AND unit_index = $2 AND purpose = 'checkpoint' AND sha256 = $3";
            self.connection.execute(delete, params![job, unit, blob]).await?;
        }
        self.loosen(blobs, Some(job), free_at).await
    }

    /// One that is loose already keeps its time, which may protect an upload.
    pub async fn loosen(
        &mut self,
        blobs: Vec<Digest>,
        job: Option<JobId>,
        free_at: i64,
    ) -> Result<()> {
        for blob in blobs {
            let insert = "INSERT INTO loose_blobs (sha256, job_id, free_at) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
            self.connection.execute(insert, params![blob, job.map(|job| job.0), free_at]).await?;
        }
        Ok(())
    }

    pub async fn fasten(&mut self, blob: Digest) -> Result<()> {
        let delete = "DELETE FROM loose_blobs WHERE sha256 = $1";
        self.connection.execute(delete, params![blob]).await.map(drop)
    }

    /// They are then loose no longer.
    pub async fn take_due_blobs(&mut self, now: i64, limit: i64) -> Result<Vec<Digest>> {
        let delete = "DELETE FROM loose_blobs
             WHERE sha256 IN (SELECT sha256 FROM loose_blobs WHERE free_at <= $1 LIMIT $2) RETURNING sha256";
        digests(&self.fetch_all(delete, params![now, limit]).await?)
    }

    /// Forgets who uploaded it too, so that nobody can refer to it any more.
    pub async fn doom(&mut self, blob: Digest) -> Result<()> {
        self.execute("DELETE FROM blob_uploads WHERE sha256 = $1", params![blob]).await?;
        self.execute("DELETE FROM small_blobs WHERE sha256 = $1", params![blob]).await?;
        let insert =
            "INSERT INTO doomed_blobs (sha256, retry_at) VALUES ($1, 0) ON CONFLICT DO NOTHING";
        self.execute(insert, params![blob]).await
    }

    /// Nobody else gets them before `retry_at`.
    pub async fn claim_doomed(
        &mut self,
        now: i64,
        retry_at: i64,
        limit: i64,
    ) -> Result<Vec<Digest>> {
        let update = "UPDATE doomed_blobs SET retry_at = $2
             WHERE sha256 IN (SELECT sha256 FROM doomed_blobs WHERE retry_at <= $1 LIMIT $3) RETURNING sha256";
        digests(&self.fetch_all(update, params![now, retry_at, limit]).await?)
    }

    pub async fn forget_doomed(&mut self, blobs: Vec<Digest>) -> Result<()> {
        for blob in blobs {
            self.execute("DELETE FROM doomed_blobs WHERE sha256 = $1", params![blob]).await?;
        }
        Ok(())
    }

    async fn finds(&mut self, sql: &'static str, blob: Digest) -> Result<bool> {
        Ok(self.fetch_optional(sql, params![blob]).await?.is_some())
    }

    pub async fn is_used(&mut self, blob: Digest) -> Result<bool> {
        let sql = "SELECT 1 FROM blob_uses WHERE sha256 = $1
                   UNION ALL SELECT 1 FROM sheet_rows WHERE sha256 = $1 LIMIT 1";
        self.finds(sql, blob).await
    }

    /// Those that the blob store must have.
    pub async fn used_blobs(&mut self) -> Result<HashSet<Digest>> {
        let select = "SELECT sha256 FROM (SELECT sha256 FROM blob_uses
                                 UNION ALL SELECT sha256 FROM sheet_rows WHERE sha256 IS NOT NULL) u
             WHERE NOT EXISTS (SELECT 1 FROM small_blobs WHERE sha256 = u.sha256)";
        let mut used = HashSet::new();
        self.fetch_while(select, params![], |row| {
            row.word("sha256").map(|blob| used.insert(blob)).and(Ok(true))
        })
        .await?;
        Ok(used)
    }

    /// Whether the account uploaded the blob, or a job in one of its projects uses it.
    pub async fn is_known_to(&mut self, account: i64, blob: Digest) -> Result<bool> {
        let select = "SELECT 1 FROM blob_uploads WHERE sha256 = $1 AND account_id = $2
             UNION ALL
             SELECT 1 FROM blob_uses b JOIN jobs j ON j.id = b.job_id
               JOIN memberships m ON m.project_id = j.project_id
             WHERE b.sha256 = $1 AND m.account_id = $2
             UNION ALL
             SELECT 1 FROM sheet_rows s JOIN jobs j ON j.sheet_id = s.sheet_id
               JOIN memberships m ON m.project_id = j.project_id
             WHERE s.sha256 = $1 AND m.account_id = $2
             LIMIT 1";
        Ok(self.fetch_optional(select, params![blob, account]).await?.is_some())
    }

    /// Some of the units that the account's workers hold, and that have the blob in a checkpoint.
    pub async fn held_with_checkpoint(
        &mut self,
        account: i64,
        blob: Digest,
    ) -> Result<Vec<UnitRecord>> {
        let select = "SELECT u.* FROM blob_uses b
             JOIN attempts a ON a.job_id = b.job_id AND a.unit_index = b.unit_index
             JOIN units u ON u.job_id = b.job_id AND u.unit_index = b.unit_index
             WHERE b.sha256 = $1 AND b.purpose = 'checkpoint' AND a.account_id = $2
               AND a.ended IS NULL AND a.resumed_from IS NOT NULL
             LIMIT 100";
        self.fetch_all(select, params![blob, account]).await?.iter().map(unit).collect()
    }

    /// Whether the blob is among the files of a unit that one of the account's workers holds.
    pub async fn is_input_for(&mut self, account: i64, blob: Digest) -> Result<bool> {
        let select =
            "SELECT 1 FROM blob_uses b JOIN attempts a ON a.job_id = b.job_id AND a.ended IS NULL
             WHERE b.sha256 = $1 AND a.account_id = $2 AND b.purpose = 'files'
             UNION ALL
             SELECT 1 FROM sheet_rows s JOIN jobs j ON j.sheet_id = s.sheet_id
               JOIN attempts a ON a.job_id = j.id AND a.unit_index = s.position AND a.ended IS NULL
             WHERE s.sha256 = $1 AND a.account_id = $2
             UNION ALL
             SELECT 1 FROM sheet_rows s JOIN jobs j ON j.sheet_id = s.sheet_id
               JOIN attempts a ON a.job_id = j.id AND a.ended IS NULL
             WHERE s.sha256 = $1 AND s.position < 0 AND a.account_id = $2
             LIMIT 1";
        let row = self.fetch_optional(select, params![blob, account]).await?;
        Ok(row.is_some())
    }
}
