//! Stores the units that are listed: from a splitter's files, or as they are added to an open job.

use std::fs::File;
use std::io::Read;

use gleaner_protocol::jobs::{Added, NewUnits};
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::params::RowHasher;
use gleaner_workunits::split::{self, Listed, MAX_LISTED, OwnFile, Source, SplitSummary};
use gleaner_workunits::{
    Digest, JobId, JobSpec, Span, StoredFile, UnitIndex, bundle, digest, invalid,
};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::projects::check_room;
use super::submission::Author;
use super::{Service, events, job_for};
use crate::blobs::Blobs;
use crate::error::{Error, Result};
use crate::model::{ListedUnit, UnitListId, millis, now};
use crate::rules::columns;
use crate::rules::rights::Right;

/// Keeps each write short, so that workers' reports get their turn.
const ROWS_PER_WRITE: usize = 2000;
const BYTES_PER_WRITE: usize = 1 << 20;
const MAX_ADDED: usize = 10_000;
const FILLING_TIME: Span = Span::from_secs(24 * 3600);

/// What one write adds to a list.
#[derive(Default)]
struct Batch {
    rows: Vec<ListedUnit>,
    /// Those that `files` names with a parameter.
    files: Vec<StoredFile>,
    bytes: usize,
    /// What counts toward the quota.
    stored: i64,
}

/// Gathers rows on a thread that may block.
struct UnitListWriter {
    blobs: Blobs,
    batches: mpsc::Sender<Batch>,
    batch: Batch,
    latest_file: Option<StoredFile>,
}

impl UnitListWriter {
    fn keep(&mut self, Listed { values, file }: Listed) -> Result<()> {
        if let OwnFile::New { path, executable, content } = file {
            self.latest_file = Some(self.store(path, executable, content)?);
        }
        let row =
            ListedUnit { values: values.into_iter().collect(), file: self.latest_file.clone() };
        self.batch.bytes += row.bytes();
        self.batch.stored += row.bytes() as i64;
        self.batch.rows.push(row);
        self.flush_if_full()
    }

    fn keep_file(
        &mut self,
        path: InnerPath,
        executable: bool,
        content: &mut dyn Read,
    ) -> Result<()> {
        let file = self.store(path, executable, content)?;
        self.batch.files.push(file);
        self.flush_if_full()
    }

    fn store(
        &mut self,
        path: InnerPath,
        executable: bool,
        content: &mut dyn Read,
    ) -> Result<StoredFile> {
        let mut draft = self.blobs.draft()?;
        let (sha256, size) = digest::copy(content, &mut draft, || false)?;
        Handle::current().block_on(self.blobs.keep(draft, sha256, sha256))?;
        self.batch.stored += size.cast_signed();
        Ok(StoredFile { path, sha256, size, executable })
    }

    fn flush_if_full(&mut self) -> Result<()> {
        let Batch { rows, files, bytes, .. } = &self.batch;
        if rows.len() + files.len() < ROWS_PER_WRITE && *bytes < BYTES_PER_WRITE {
            Ok(())
        } else {
            self.flush()
        }
    }

    fn flush(&mut self) -> Result<()> {
        let sent = self.batches.blocking_send(std::mem::take(&mut self.batch));
        sent.map_err(|_| Error::Conflict("the submission was given up".into()))
    }

    fn summary(mut self, spec: &JobSpec) -> Result<SplitSummary> {
        let mut files = Vec::new();
        let split = spec.split.with_files(|key, _, &blob| {
            let local = Handle::current().block_on(self.blobs.local(blob))?;
            let source = Source { name: key.to_owned(), path: local.path().to_owned() };
            files.push(local);
            Result::<_>::Ok(source)
        })?;
        let local = spec
            .unit_bundle
            .map(|blob| Handle::current().block_on(self.blobs.local(blob)))
            .transpose()?;
        let (unit_files, mut failure) =
            (local.as_ref().map(|it| File::open(it.path())).transpose()?, None);
        let mut fail = |error| invalid!("{}", failure.insert(error));
        let summary = split::summarise(spec, &split, |unit| self.keep(unit).map_err(&mut fail));
        let summary = summary.and_then(|summary| {
            let keep = |path, executable, content: &mut dyn Read| {
                self.keep_file(path, executable, content).map_err(&mut fail)
            };
            unit_files.map_or(Ok(()), |file| bundle::each_file(file, keep)).map(|()| summary)
        });
        // Also after an error, so that the files stored so far go with the list.
        self.flush()?;
        failure.map_or(Ok(summary?), Err)
    }
}

impl Service {
    pub async fn listed_units(&self, job: JobId) -> Result<(Vec<String>, Digest)> {
        let (mut db, mut hasher) = (self.store.read().await?, RowHasher::default());
        let job = db.job(job).await?;
        if let Some(list) = job.listed_units() {
            for index in (0..job.progress.total).map(UnitIndex) {
                hasher.add(
                    db.listed_unit(list, index).await?.iter().flat_map(|it| it.values.texts()),
                );
            }
        }
        Ok((job.metadata.columns.params.clone(), hasher.finish()))
    }

    pub(super) async fn begin_unit_list(&self, spec: &JobSpec) -> Result<Option<UnitListId>> {
        if !spec.split.is_listed() && spec.unit_bundle.is_none() {
            return Ok(None);
        }
        self.store
            .write(|db| Box::pin(db.add_unit_list(now() + millis(FILLING_TIME))))
            .await
            .map(Some)
    }

    /// Fills the list, and adds its size to the job's `bytes`.
    pub(super) async fn summarise(
        &self,
        spec: &JobSpec,
        unit_list: Option<UnitListId>,
        mut bytes: i64,
    ) -> Result<(SplitSummary, i64)> {
        let project = spec.project.clone();
        let (spec, (batches, mut gathered)) = (spec.clone(), mpsc::channel(1));
        let (batch, latest_file) = Default::default();
        let gatherer = UnitListWriter { blobs: self.blobs.clone(), batches, batch, latest_file };
        let (reading, mut counts) = (spawn_blocking(move || gatherer.summary(&spec)), (0, 0));
        while let Some(Batch { rows, files, stored, .. }) = gathered.recv().await {
            let (Some(unit_list), before) = (unit_list, counts) else { continue };
            (bytes, counts) =
                (bytes + stored, (before.0 + rows.len() as i64, before.1 + files.len() as i64));
            let all = rows.iter().filter_map(|row| row.file.as_ref()).chain(&files);
            let mut blobs = Vec::from_iter(all.map(|file| file.sha256));
            blobs.dedup();
            let added = self.store.write(move |db| {
                Box::pin(async move {
                    db.add_rows(unit_list, before.0, &rows).await?;
                    db.add_unit_files(unit_list, before.1, &files).await
                })
            });
            added.await?;
            for blob in blobs {
                self.blobs.confirm(blob).await?;
            }
            self.room.check(0)?;
            check_room(&mut self.store.read().await?, &project, bytes).await?;
        }
        Ok((reading.await??, bytes))
    }

    pub async fn add_units(&self, author: Author, id: JobId, new: NewUnits) -> Result<Added> {
        job_for(&mut self.store.read().await?, &author.account, Right::Work, id).await?;
        let files: usize = new.units.iter().map(|unit| unit.files.len()).sum();
        if new.units.len().max(files) > MAX_ADDED {
            return Err(invalid!(
                "one request may add at most {MAX_ADDED} units, and as many files"
            )
            .into());
        }
        let request = Digest::of(serde_json::to_vec(&new).unwrap_or_default());
        let added = self.store.write(move |db| {
            Box::pin(async move {
                let mut job = db.job(id).await?;
                if let Some(key) = &author.key
                    && let Some((added, earlier)) = db.addition(id, key).await?
                {
                    let conflict =
                        Error::Conflict("the idempotency key was used for other units".into());
                    return if earlier == request { Ok(added) } else { Err(conflict) };
                }
                let Some(unit_list) = job.metadata.unit_list.filter(|_| job.progress.is_open())
                else {
                    return Err(Error::Conflict(format!("job {id} is not open")));
                };
                let first = job.progress.total;
                let (rows, warnings) =
                    columns::rows(&job.spec, &mut job.metadata.columns, &new.units)?;
                let added = Added { first: UnitIndex(first), count: rows.len() as i64, warnings };
                job.progress.total += added.count;
                if job.progress.total > MAX_LISTED {
                    return Err(invalid!("an open job may have at most {MAX_LISTED} units").into());
                }
                let mut bytes = rows.iter().map(|row| row.bytes() as i64).sum();
                for (index, unit) in (first..).map(UnitIndex).zip(&new.units) {
                    for file in &unit.files {
                        let StoredFile { sha256: blob, size, .. } = *file;
                        if db.uploaded_size(author.account.id, blob).await? != Some(size) {
                            return Err(invalid!(
                                "the blob {blob} of {size} bytes has not been uploaded"
                            )
                            .into());
                        }
                        bytes += if db.list_has(unit_list, blob).await? {
                            0
                        } else {
                            size.cast_signed()
                        };
                        db.add_own_file(unit_list, index, file).await?;
                    }
                }
                job.metadata.bytes += bytes;
                check_room(db, &job.spec.project, bytes).await?;
                db.add_rows(unit_list, first, &rows).await?;
                events::save(db, &mut job, author.account.name.as_str()).await?;
                if let Some(key) = &author.key {
                    db.add_addition(id, key, &added, request).await?;
                }
                Ok(added)
            })
        });
        added.await.inspect(|_| self.wakeups.new_work.give())
    }
}
