//! Who uploaded each blob, and what refers to it.

use gleaner_workunits::digest::Digest;
use gleaner_workunits::ids::{JobId, UnitIndex};
use sqlx::query;

use super::Db;
use super::columns::{Columns, word};
use crate::error::Result;
use crate::model::BlobPurpose;

fn unit_column(unit: Option<UnitIndex>) -> i64 {
    unit.map_or(-1, |unit| unit.0)
}

impl Db {
    pub async fn add_upload(
        &mut self,
        account: i64,
        blob: Digest,
        size: u64,
        now: i64,
    ) -> Result<()> {
        query(
            "INSERT INTO blob_uploads (sha256, account_id, size, uploaded_at) VALUES ($1, $2, $3, $4)
             ON CONFLICT (sha256, account_id) DO UPDATE SET uploaded_at = $4",
        )
        .bind(blob.to_string())
        .bind(account)
        .bind(size.cast_signed())
        .bind(now)
        .execute(&mut *self.connection)
        .await?;
        Ok(())
    }

    pub async fn uploaded_size(&mut self, account: i64, blob: Digest) -> Result<Option<u64>> {
        let row = query("SELECT size FROM blob_uploads WHERE sha256 = $1 AND account_id = $2")
            .bind(blob.to_string())
            .bind(account)
            .fetch_optional(&mut *self.connection)
            .await?;
        row.map(|row| Ok(row.integer("size")?.cast_unsigned())).transpose()
    }

    pub async fn use_blobs(
        &mut self,
        job: JobId,
        unit: Option<UnitIndex>,
        purpose: BlobPurpose,
        blobs: Vec<Digest>,
    ) -> Result<()> {
        for blob in blobs {
            query(
                "INSERT INTO blob_uses (job_id, unit_index, purpose, sha256) VALUES ($1, $2, $3, $4)
                 ON CONFLICT DO NOTHING",
            )
            .bind(job.0)
            .bind(unit_column(unit))
            .bind(word(&purpose)?)
            .bind(blob.to_string())
            .execute(&mut *self.connection)
            .await?;
        }
        Ok(())
    }

    pub async fn release_checkpoint_blobs(&mut self, job: JobId, unit: UnitIndex) -> Result<()> {
        query("DELETE FROM blob_uses WHERE job_id = $1 AND unit_index = $2 AND purpose = 'checkpoint'")
            .bind(job.0)
            .bind(unit.0)
            .execute(&mut *self.connection)
            .await?;
        Ok(())
    }

    /// Whether the blob is an input of a unit that one of the account's workers holds.
    pub async fn is_input_for(&mut self, account: i64, blob: Digest) -> Result<bool> {
        let row = query(
            "SELECT 1 FROM blob_uses b JOIN attempts a ON a.job_id = b.job_id AND a.ended IS NULL
             WHERE b.sha256 = $1 AND a.account_id = $2
               AND (b.purpose = 'files' OR (b.purpose = 'checkpoint' AND b.unit_index = a.unit_index))
             LIMIT 1",
        )
        .bind(blob.to_string())
        .bind(account)
        .fetch_optional(&mut *self.connection)
        .await?;
        Ok(row.is_some())
    }
}
