//! Downloads that are made as they are sent. One that goes wrong breaks off, so that it cannot be
//! taken for whole.

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::{TryStreamExt, stream};
use gleaner_protocol::jobs::{Page, PageQuery, ResultOrder, ResultsQuery, UnitResult};
use gleaner_protocol::table::{Table, TableQuery};
use gleaner_workunits::digest::Hasher;
use gleaner_workunits::lifecycle::SaveOrder;
use gleaner_workunits::{Digest, JobId, StoredFile, UnitIndex};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Service, job_for};
use crate::LONGEST_PAUSE;
use crate::blobs::Chunks;
use crate::error::{Error, Result};
use crate::model::{Account, now};
use crate::rules::rights::Right;

const TAR_BLOCK: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Export {
    Csv,
    /// With a byte-order mark, without which Excel takes the text for its region's code page.
    CsvForExcel,
    JsonLines,
    /// The output files, each unit's in a folder of its own.
    Tar,
}

struct Sink(mpsc::Sender<Vec<u8>>);

fn streamed<F>(write: impl FnOnce(Sink) -> F) -> Body
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, chunks) = mpsc::channel(1);
    let writing = tokio::spawn(write(Sink(sender)));
    Body::from_stream(stream::try_unfold((chunks, writing), async |(mut chunks, writing)| {
        match chunks.recv().await {
            Some(chunk) => Ok(Some((chunk, (chunks, writing)))),
            None => writing
                .await?
                .map(|()| None)
                .inspect_err(|error| tracing::error!("a download broke off: {error}")),
        }
    }))
}

impl Sink {
    async fn send(&self, bytes: Vec<u8>) -> Result<()> {
        match timeout(LONGEST_PAUSE, self.0.send(bytes)).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(Error::Http(StatusCode::REQUEST_TIMEOUT, "its reader has gone".into())),
        }
    }

    /// The last bytes go only once the digest is known to be right.
    async fn send_blob(&self, mut chunks: Chunks, blob: Digest) -> Result<()> {
        let (mut hasher, mut held) = (Hasher::default(), Vec::new());
        while let Some(chunk) = chunks.try_next().await? {
            hasher.update(&chunk);
            self.send(std::mem::replace(&mut held, chunk.into())).await?;
        }
        match hasher.finish() == blob {
            true => self.send(held).await,
            false => Err(std::io::Error::other(format!("the blob {blob} is damaged")).into()),
        }
    }
}

fn tar_header(path: &str, file: &StoredFile) -> Result<Vec<u8>> {
    let (mut header, mut builder) = (tar::Header::new_gnu(), tar::Builder::new(Vec::new()));
    header.set_size(file.size);
    header.set_mode(if file.executable { 0o755 } else { 0o644 });
    header.set_mtime(now().unsigned_abs() / 1000);
    builder.append_data(&mut header, path, std::io::empty())?;
    Ok(std::mem::take(builder.get_mut()))
}

impl Service {
    pub async fn checked_blob(&self, caller: &Account, blob: Digest) -> Result<Body> {
        let (_, chunks) = self.download(caller, blob, 0).await?;
        Ok(streamed(async move |sink| sink.send_blob(chunks, blob).await))
    }

    /// At least so many of its first bytes, or all.
    pub async fn start_of_blob(
        &self,
        caller: &Account,
        blob: Digest,
        bytes: usize,
    ) -> Result<Vec<u8>> {
        let ((_, mut chunks), mut start) = (self.download(caller, blob, 0).await?, Vec::new());
        while start.len() < bytes
            && let Some(chunk) = chunks.try_next().await?
        {
            start.extend(chunk);
        }
        Ok(start)
    }

    /// A large file of one of a unit's checkpoints, with its chunks joined.
    pub async fn saved_file(
        self: Arc<Self>,
        caller: &Account,
        (id, index): (JobId, UnitIndex),
        order: SaveOrder,
        path: &str,
    ) -> Result<Body> {
        let checkpoints = self.unit(caller, id, index).await?.checkpoints.into_iter();
        let meant =
            checkpoints.filter(|it| (it.attempt, it.sequence) == (order.attempt, order.sequence));
        let file = meant.flat_map(|it| it.large_files).find(|file| file.path.as_str() == path);
        let file =
            file.ok_or_else(|| Error::NotFound("such file in its checkpoints now".into()))?;
        Ok(streamed(async move |sink| {
            for blob in file.chunks {
                sink.send_blob(self.blobs.read(blob, 0).await?, blob).await?;
            }
            Ok(())
        }))
    }

    pub async fn export(
        self: Arc<Self>,
        caller: &Account,
        id: JobId,
        query: TableQuery,
        export: Export,
    ) -> Result<Body> {
        let job = job_for(&mut self.store.read().await?, caller, Right::See, id).await?;
        let (columns, caller) = (Table::new(&job.metadata.columns), caller.clone());
        // A wrong query is refused before the download begins.
        let mut page = self.picked_rows(&caller, id, &query, None).await?;
        Ok(streamed(async move |sink| {
            let mut text = Vec::from(if export == Export::CsvForExcel { "\u{feff}" } else { "" });
            if matches!(export, Export::Csv | Export::CsvForExcel) {
                columns.write_header(&mut text)?;
            }
            while !page.items.is_empty() {
                match export {
                    Export::Tar => self.send_outputs(&sink, id, page.items).await?,
                    _ => write_rows(&columns, &page.items, export, &mut text)?,
                }
                sink.send(std::mem::take(&mut text)).await?;
                page = self.picked_rows(&caller, id, &query, Some(page.cursor)).await?;
            }
            text.extend(vec![0; if export == Export::Tar { 2 * TAR_BLOCK as usize } else { 0 }]);
            sink.send(text).await
        }))
    }

    async fn picked_rows(
        &self,
        caller: &Account,
        id: JobId,
        query: &TableQuery,
        after: Option<String>,
    ) -> Result<Page<UnitResult>> {
        if *query == TableQuery::default() {
            let query =
                ResultsQuery { after, order: ResultOrder::Index, ..ResultsQuery::default() };
            return self.results(caller, id, &query).await;
        }
        self.table(caller, id, query.clone(), &PageQuery { after }).await
    }

    async fn send_outputs(&self, sink: &Sink, id: JobId, rows: Vec<UnitResult>) -> Result<()> {
        for row in rows {
            for (path, file) in row.files() {
                sink.send(tar_header(&format!("job-{id}/{path}"), &file)?).await?;
                sink.send_blob(self.blobs.read(file.sha256, 0).await?, file.sha256).await?;
                sink.send(vec![0; (file.size.next_multiple_of(TAR_BLOCK) - file.size) as usize])
                    .await?;
            }
        }
        Ok(())
    }
}

fn write_rows(
    columns: &Table,
    rows: &[UnitResult],
    export: Export,
    to: &mut Vec<u8>,
) -> std::io::Result<()> {
    rows.iter().try_for_each(|row| match export {
        Export::Csv | Export::CsvForExcel => columns.write_row(row, &mut *to),
        _ => Ok(serde_json::to_writer(&mut *to, row).map(|()| to.push(b'\n'))?),
    })
}
