//! Lets a job start once its earlier jobs are done, with their results if it asks for them.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::time::Duration;

use gleaner_protocol::jobs::{EventKind, ResultOrder, UnitResult};
use gleaner_workunits::bundle::Packer;
use gleaner_workunits::{Digest, JobId, digest, invalid};
use tempfile::NamedTempFile;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Service;
use super::events::SERVER;
use super::results::ROWS_PER_PAGE;
use super::sweeping::UPLOAD_TIME;
use crate::blobs::Blobs;
use crate::error::Result;
use crate::model::{BlobPurpose, Dependency, Job, millis, now};

const LOOK_EVERY: Duration = Duration::from_secs(30);

/// An earlier job's results on their way into a bundle. Every method blocks.
struct Handover {
    job: Job,
    blobs: Blobs,
    draft: NamedTempFile,
    packer: Packer<BufWriter<File>>,
    table: BufWriter<File>,
    /// The same rows with no change for spreadsheets.
    lines: BufWriter<File>,
}

impl Handover {
    fn begin(job: Job, blobs: Blobs) -> Result<Self> {
        let (draft, mut table) = (blobs.draft()?, BufWriter::new(blobs.draft()?.into_file()));
        let lines = BufWriter::new(blobs.draft()?.into_file());
        job.metadata.columns.write_header(&mut table)?;
        Ok(Self {
            packer: Packer::new(BufWriter::new(draft.reopen()?)),
            job,
            blobs,
            draft,
            table,
            lines,
        })
    }

    fn add(mut self, rows: Vec<UnitResult>) -> Result<Self> {
        for row in &rows {
            self.job.metadata.columns.write_row(row, &mut self.table)?;
            serde_json::to_writer(&mut self.lines, row).map_err(std::io::Error::from)?;
            self.lines.write_all(b"\n")?;
            for output in &row.outputs {
                let path = format!("inputs/{}/{}/{}", self.job.id, row.index, output.path);
                let local = Handle::current().block_on(self.blobs.local(output.sha256))?;
                let mut file = File::open(local.path())?;
                // In the bundle it would get a new digest, and the damage could never be seen.
                if digest::measure(&file)?.0 != output.sha256 {
                    return Err(invalid!("the server's copy of {path} is damaged").into());
                }
                file.rewind()?;
                self.packer.add(&path.parse()?, output.executable, file)?;
            }
        }
        Ok(self)
    }

    fn finish(mut self) -> Result<Digest> {
        for (mut written, name) in [(self.table, "results.csv"), (self.lines, "results.jsonl")] {
            written.rewind()?;
            self.packer.add(
                &format!("inputs/{}/{name}", self.job.id).parse()?,
                false,
                written.into_parts().0,
            )?;
        }
        self.packer.finish()?;
        let (bundle, _) = digest::measure(self.draft.reopen()?)?;
        Handle::current().block_on(self.blobs.keep(self.draft, bundle, bundle)).map(|()| bundle)
    }
}

impl Service {
    /// Never returns.
    pub async fn keep_releasing(&self) {
        let mut endings = self.wakeups.job_ended.subscribe();
        loop {
            if let Err(error) = self.release_jobs().await {
                tracing::error!("cannot start the jobs that waited for others: {error}");
            }
            let _ = timeout(LOOK_EVERY, endings.changed()).await;
        }
    }

    async fn release_jobs(&self) -> Result<()> {
        let ready = self.store.read().await?.jobs_with_dependencies_met().await?;
        for id in ready {
            let job = self.store.read().await?.job(id).await?;
            if job.progress.dependency.as_ref().is_some_and(Dependency::may_yet_be_met) {
                let inputs = self.inputs_of(&job).await;
                self.release_job(id, inputs).await?;
            }
        }
        Ok(())
    }

    async fn release_job(&self, id: JobId, inputs: Result<Vec<(Digest, u64)>>) -> Result<()> {
        let opened = self.store.write(move |db| {
            Box::pin(async move {
                let mut job = db.job(id).await?;
                match inputs {
                    // Another replica was first.
                    _ if !job
                        .progress
                        .dependency
                        .as_ref()
                        .is_some_and(Dependency::may_yet_be_met) =>
                    {
                        return Ok(false);
                    }
                    Ok(inputs) => {
                        let (inputs, sizes): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
                        job.metadata.bytes += sizes.iter().sum::<u64>().cast_signed();
                        (job.progress.dependency, job.metadata.inputs) =
                            (None, inputs.clone().into());
                        db.use_blobs(id, None, BlobPurpose::Files, inputs).await?;
                        db.remove_dependencies(id).await?;
                        db.log(id, SERVER, EventKind::Released, "its earlier jobs are done")
                            .await?;
                    }
                    Err(error) if error.status().is_server_error() => {
                        tracing::error!("cannot pack the inputs of job {id}: {error}");
                        job.progress.dependency = Some(Dependency::Retrying(error.to_string()));
                    }
                    Err(error) => {
                        job.progress.dependency = Some(Dependency::Failed(error.to_string()))
                    }
                }
                db.put_job(&job).await.map(|()| job.progress.dependency.is_none())
            })
        });
        if opened.await? {
            self.wakeups.new_work.give();
        }
        Ok(())
    }

    /// Each bundle with its size.
    async fn inputs_of(&self, job: &Job) -> Result<Vec<(Digest, u64)>> {
        let mut bundles = Vec::new();
        for &id in &job.spec.inputs_from {
            let earlier = self.store.read().await?.job(id).await?;
            let (mut handover, mut after) = (Handover::begin(earlier, self.blobs.clone())?, -1);
            loop {
                let (rows, cursor) =
                    self.rows(id, ResultOrder::Index, after, ROWS_PER_PAGE).await?;
                if rows.is_empty() {
                    break;
                }
                (handover, after) = (spawn_blocking(move || handover.add(rows)).await??, cursor);
            }
            let (bundle, free_at) =
                (spawn_blocking(move || handover.finish()).await??, now() + millis(UPLOAD_TIME));
            self.store.write(move |db| Box::pin(db.protect(bundle, free_at))).await?;
            bundles.push((bundle, self.blobs.confirm(bundle).await?));
        }
        Ok(bundles)
    }
}
