//! Tells a restored database from the original, and holds its tokens until they are confirmed.

use super::columns::Columns;
use super::{Db, params};
use crate::error::Result;

/// More jobs and events than are likely to come between two backups.
const NUMBERS_SKIPPED: i64 = 100_000;

impl Db {
    /// For a copy that will stand alone with the blobs that are in use.
    pub async fn make_independent(&mut self) -> Result<()> {
        self.execute("DELETE FROM loose_blobs", params![]).await?;
        self.execute("DELETE FROM doomed_blobs", params![]).await?;
        self.execute("UPDATE installation SET origin = 0", params![]).await
    }

    /// Says whether the data has come from elsewhere since this was last asked. A dump is loaded into
    /// another PostgreSQL, or into tables with new numbers. A standby keeps both.
    pub async fn take_origin(&mut self) -> Result<bool> {
        let select = match self.connection.is_sqlite() {
            true => "SELECT origin, 1 AS here FROM installation",
            false => {
                "SELECT origin, CAST(i.tableoid AS BIGINT) # system_identifier AS here
                 FROM installation i, pg_control_system()"
            }
        };
        let row = self.fetch_one(select, params![]).await?;
        let (origin, here) = (row.optional_integer("origin")?, row.integer("here")?);
        if origin != Some(here) {
            self.execute("UPDATE installation SET origin = $1", params![here]).await?;
        }
        Ok(origin.is_some_and(|origin| origin != here))
    }

    /// Whatever came after the backup is lost: uploads, jobs, and the word that a token is revoked.
    pub async fn begin_restore(&mut self) -> Result<()> {
        // The number of a lost job must never mean another, and who follows the log must miss nothing.
        let skip = match self.connection.is_sqlite() {
            true => {
                "UPDATE sqlite_sequence SET seq = (seq / $1 + 2) * $1 WHERE name IN ('jobs', 'events')"
            }
            false => {
                "SELECT setval('jobs_id_seq', (nextval('jobs_id_seq') / $1 + 2) * $1),
                        setval('events_id_seq', (nextval('events_id_seq') / $1 + 2) * $1)"
            }
        };
        self.execute(skip, params![NUMBERS_SKIPPED]).await?;
        self.execute("DELETE FROM blob_uploads", params![]).await?;
        self.execute("DELETE FROM tokens WHERE purpose <> 'api'", params![]).await?;
        let hold = "UPDATE installation
             SET confirmed_from = (SELECT COALESCE(MAX(id), 0) + 1 FROM tokens)";
        self.execute(hold, params![]).await
    }

    pub async fn awaits_confirmation(&mut self) -> Result<bool> {
        self.fetch_one("SELECT * FROM installation", params![]).await?.flag("confirmed_from")
    }

    /// Says whether there was anything to confirm.
    pub async fn confirm_restore(&mut self) -> Result<bool> {
        let update = "UPDATE installation SET confirmed_from = 0 WHERE confirmed_from > 0";
        Ok(self.count_changes(update, params![]).await? > 0)
    }
}
