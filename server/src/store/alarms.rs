//! The troubles that have been told.

use super::columns::{Columns, word};
use super::{Db, Row, params};
use crate::error::Result;
use crate::rules::alarms::Standing;

impl Db {
    pub async fn alarms(&mut self) -> Result<Vec<Standing>> {
        let standing = |row: &Row| {
            let (kind, subject) = (row.word("kind")?, row.word("subject")?);
            Ok(Standing { kind, subject, kept_until: row.integer("kept_until")? })
        };
        self.fetch_all("SELECT * FROM alarms", params![]).await?.iter().map(standing).collect()
    }

    /// Says whether it is new.
    pub async fn add_alarm(&mut self, alarm: &Standing) -> Result<bool> {
        let insert = "INSERT INTO alarms (kind, subject, kept_until) VALUES ($1, $2, $3)
             ON CONFLICT (kind, subject) DO NOTHING";
        let values = params![word(&alarm.kind)?, &alarm.subject, alarm.kept_until];
        Ok(self.count_changes(insert, values).await? > 0)
    }

    /// Says whether it was still there.
    pub async fn remove_alarm(
        &mut self,
        Standing { kind, subject, .. }: &Standing,
    ) -> Result<bool> {
        let delete = "DELETE FROM alarms WHERE kind = $1 AND subject = $2";
        Ok(self.count_changes(delete, params![word(kind)?, subject]).await? > 0)
    }
}
