//! The units that are stored one by one, in the tables `sheets` and `sheet_rows`. A list is filled
//! before its job exists, so that a long table neither holds up other writes nor shows as half a job.

use gleaner_protocol::jobs::Added;
use gleaner_workunits::files::Manifest;
use gleaner_workunits::split::Split;
use gleaner_workunits::{Digest, JobId, StoredFile, UnitIndex};

use super::columns::{Columns, json};
use super::sql::Listing;
use super::{Db, Row, params};
use crate::error::{Error, Result};
use crate::model::{Job, ListedUnit, UnitListId, UnitRecord};

const ADD_ROWS: Listing = Listing {
    before: "INSERT INTO sheet_rows (sheet_id, position, cells, file, sha256) VALUES",
    after: "",
};
const ADD_FILES: Listing = Listing {
    before: "INSERT INTO sheet_rows (sheet_id, position, cells, file, sha256, path) VALUES",
    after: "",
};
const ROWS_READ_AHEAD: i64 = 100;

/// `None` where a join found no row.
pub fn listed_unit(row: &Row) -> Result<Option<ListedUnit>> {
    let file = row.json("file")?;
    Ok(row.json::<Option<_>>("cells")?.map(|values| ListedUnit { values, file }))
}

impl Db {
    /// Unless a job takes it, it is removed at `expires_at`.
    pub async fn add_unit_list(&mut self, expires_at: i64) -> Result<UnitListId> {
        let insert = "INSERT INTO sheets (expires_at) VALUES ($1) RETURNING id";
        Ok(UnitListId(self.fetch_one(insert, params![expires_at]).await?.integer("id")?))
    }

    /// Has it removed soon, unless a job has it.
    pub async fn abandon_unit_list(&mut self, unit_list: UnitListId) -> Result<()> {
        let update = "UPDATE sheets SET expires_at = 0 WHERE id = $1";
        self.execute(update, params![unit_list]).await
    }

    pub async fn add_rows(
        &mut self,
        unit_list: UnitListId,
        first: i64,
        rows: &[ListedUnit],
    ) -> Result<()> {
        for file in rows.iter().filter_map(|row| row.file.as_ref()).collect::<Vec<_>>() {
            self.refuse_if_doomed(file.sha256).await?;
        }
        let values = |(position, ListedUnit { values, file }): (i64, &ListedUnit)| {
            let (blob, file) =
                (file.as_ref().map(|it| it.sha256.to_string()), file.as_ref().map(json));
            Ok([
                unit_list.0.into(),
                position.into(),
                json(values)?.into(),
                file.transpose()?.into(),
                blob.into(),
            ])
        };
        let values = Vec::from_iter((first..).zip(rows).map(values));
        ADD_ROWS.execute(values.into_iter(), &mut self.connection).await
    }

    /// `before` of them are in the list already.
    pub async fn add_unit_files(
        &mut self,
        list: UnitListId,
        before: i64,
        files: &[StoredFile],
    ) -> Result<()> {
        self.add_files(
            list,
            before,
            Vec::from_iter(files.iter().map(|file| (file.path.to_string(), file))),
        )
        .await
    }

    /// For a unit of an open job. It is listed under the unit's index.
    pub async fn add_own_file(
        &mut self,
        list: UnitListId,
        unit: UnitIndex,
        file: &StoredFile,
    ) -> Result<()> {
        let select = "SELECT position FROM sheet_rows WHERE sheet_id = $1 AND position < 0 ORDER BY position LIMIT 1";
        let last = self.fetch_optional(select, params![list]).await?;
        let before = last.map_or(Ok(0), |row| row.integer("position"))?;
        self.add_files(list, -before, vec![(format!("{unit}/{}", file.path), file)]).await
    }

    /// Each with the path under which it is looked up.
    async fn add_files(
        &mut self,
        list: UnitListId,
        before: i64,
        files: Vec<(String, &StoredFile)>,
    ) -> Result<()> {
        let mut values = Vec::new();
        for (number, (path, file)) in (before..).zip(files) {
            self.refuse_if_doomed(file.sha256).await?;
            values.push(Ok([
                list.0.into(),
                (-1 - number).into(),
                "[]".into(),
                json(file)?.into(),
                file.sha256.to_string().into(),
                path.into_bytes().into(),
            ]));
        }
        ADD_FILES.execute(values.into_iter(), &mut self.connection).await
    }

    pub async fn list_has(&mut self, list: UnitListId, blob: Digest) -> Result<bool> {
        let select = "SELECT 1 FROM sheet_rows WHERE sha256 = $2 AND sheet_id = $1 LIMIT 1";
        Ok(self.fetch_optional(select, params![list, blob]).await?.is_some())
    }

    /// Those that are listed under a path from `start` and before `end`.
    async fn files_between(
        &mut self,
        list: UnitListId,
        start: Vec<u8>,
        end: Vec<u8>,
    ) -> Result<Manifest> {
        let select = "SELECT file FROM sheet_rows WHERE sheet_id = $1 AND path >= $2 AND path < $3 ORDER BY path";
        let rows = self.connection.fetch_all(select, params![list, start, end]).await?;
        rows.iter().map(|row| row.json("file")).collect()
    }

    /// Those that it alone gets.
    pub async fn files_of(
        &mut self,
        job: &Job,
        unit: &UnitRecord,
        row: Option<&ListedUnit>,
    ) -> Result<Manifest> {
        if let (Split::Open, Some(list)) = (&job.spec.split, job.metadata.unit_list) {
            let [start, end] = ['/', '0'].map(|last| format!("{}{last}", unit.index).into_bytes());
            return self.files_between(list, start, end).await;
        }
        let mut files = Manifest::from_iter(row.and_then(|row| row.file.clone()));
        let Some(list) = job.metadata.unit_list.filter(|_| job.spec.unit_bundle.is_some()) else {
            return Ok(files);
        };
        // A unit whose paths are unusable fails at its worker, which says why.
        let patterns =
            job.spec.paths(&job.spec.unit_files, unit.index, &job.params(unit, row.cloned()));
        for pattern in patterns.unwrap_or_default() {
            let (start, selects) = (pattern.fixed_start(), pattern.selector());
            // No text holds the byte 0xff, and `0` follows `/`.
            let end = [
                start.as_bytes(),
                if pattern.has_wildcard() || start.is_empty() { b"\xff" } else { b"0" },
            ]
            .concat();
            let found = self.files_between(list, start.as_bytes().into(), end).await?;
            files.extend(found.into_iter().filter(|it| selects(&it.path)));
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup();
        Ok(files)
    }

    /// Reads on when it is asked for one row after another.
    pub async fn listed_unit(
        &mut self,
        unit_list: UnitListId,
        unit: UnitIndex,
    ) -> Result<Option<ListedUnit>> {
        let known = &self.backlog.listed_units;
        if !known.contains_key(&(unit_list, unit)) {
            let is_next = known.contains_key(&(unit_list, UnitIndex(unit.0 - 1)));
            let select =
                "SELECT * FROM sheet_rows WHERE sheet_id = $1 AND position BETWEEN $2 AND $3";
            let last = unit.0 + if is_next { ROWS_READ_AHEAD } else { 0 };
            let rows = self.connection.fetch_all(select, params![unit_list, unit, last]).await?;
            self.backlog.listed_units.clear();
            for row in rows {
                let key = (unit_list, UnitIndex(row.integer("position")?));
                self.backlog.listed_units.extend(listed_unit(&row)?.map(|listed| (key, listed)));
            }
        }
        let listed = self.backlog.listed_units.get(&(unit_list, unit)).cloned();
        listed
            .map(Some)
            .ok_or_else(|| Error::Database(format!("the row of unit {unit} is missing")))
    }

    /// One that has expired and that no job has.
    pub async fn stray_unit_list(&mut self, now: i64) -> Result<Option<UnitListId>> {
        let select = "SELECT id FROM sheets s
             WHERE expires_at <= $1 AND NOT EXISTS (SELECT 1 FROM jobs WHERE sheet_id = s.id) LIMIT 1";
        let row = self.fetch_optional(select, params![now]).await?;
        row.map(|row| row.integer("id").map(UnitListId)).transpose()
    }

    /// Removes some rows, or the list once it has none. Gives the blobs that they used.
    pub async fn shrink_unit_list(
        &mut self,
        unit_list: UnitListId,
        limit: i64,
    ) -> Result<Vec<Digest>> {
        let delete = "DELETE FROM sheet_rows WHERE sheet_id = $1
               AND position IN (SELECT position FROM sheet_rows WHERE sheet_id = $1 LIMIT $2)
             RETURNING sha256";
        let rows = self.fetch_all(delete, params![unit_list, limit]).await?;
        if rows.is_empty() {
            self.execute("DELETE FROM sheets WHERE id = $1", params![unit_list]).await?;
        }
        rows.iter().filter_map(|row| row.optional_word("sha256").transpose()).collect()
    }

    /// What an earlier request with this key added, and that request's digest.
    pub async fn addition(&mut self, job: JobId, key: &str) -> Result<Option<(Added, Digest)>> {
        let select = "SELECT * FROM additions WHERE job_id = $1 AND idempotency_key = $2";
        let row = self.fetch_optional(select, params![job, key]).await?;
        row.map(|row| Ok((row.json("added")?, row.word("request_sha256")?))).transpose()
    }

    pub async fn add_addition(
        &mut self,
        job: JobId,
        key: &str,
        added: &Added,
        request: Digest,
    ) -> Result<()> {
        let insert = "INSERT INTO additions (job_id, idempotency_key, request_sha256, added) VALUES ($1, $2, $3, $4)";
        self.execute(insert, params![job, key, request, json(added)?]).await
    }
}
