//! Lets a job start once its earlier jobs are done, with their results if it asks for them.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::time::Duration;

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{ResultOrder, UnitResult};
use gleaner_protocol::table::Table;
use gleaner_workunits::bundle::Packer;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::{Digest, JobId, digest, invalid};
use tempfile::NamedTempFile;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Service;
use super::events::{self, SERVER};
use super::results::ROWS_PER_PAGE;
use super::sweeping::UPLOAD_TIME;
use crate::blobs::Blobs;
use crate::error::Result;
use crate::model::{BlobPurpose, Dependency, Job, millis, now};
use crate::store::Db;

const LOOK_EVERY: Duration = Duration::from_secs(30);

pub const HANDOVERS_KEPT: usize = 256;

/// The bundles that were packed, by the earlier job's name in them, its id and its count of results.
pub type Handovers = quick_cache::sync::Cache<(JobId, JobId, i64), Digest>;

/// An earlier job's results on their way into a bundle. Every method blocks.
struct Handover {
    /// The number by which the later job knows it.
    named: JobId,
    columns: Table,
    blobs: Blobs,
    draft: NamedTempFile,
    packer: Packer<BufWriter<File>>,
    table: BufWriter<File>,
    /// The same rows with no change for spreadsheets.
    lines: BufWriter<File>,
}

impl Handover {
    fn begin(named: JobId, job: &Job, blobs: Blobs) -> Result<Self> {
        let (draft, mut table) = (blobs.draft()?, BufWriter::new(blobs.draft()?.into_file()));
        let lines = BufWriter::new(blobs.draft()?.into_file());
        let columns = Table::new(&job.metadata.columns);
        columns.write_header(&mut table)?;
        Ok(Self {
            packer: Packer::new(BufWriter::new(draft.reopen()?)),
            named,
            columns,
            blobs,
            draft,
            table,
            lines,
        })
    }

    fn add(mut self, rows: Vec<UnitResult>) -> Result<Self> {
        for row in &rows {
            self.columns.write_row(row, &mut self.table)?;
            serde_json::to_writer(&mut self.lines, row).map_err(std::io::Error::from)?;
            self.lines.write_all(b"\n")?;
            for output in &row.outputs {
                let path = format!("inputs/{}/{}/{}", self.named, row.index, output.path);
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
                &format!("inputs/{}/{name}", self.named).parse()?,
                false,
                written.into_parts().0,
            )?;
        }
        self.packer.finish()?;
        let (bundle, _) = digest::measure(self.draft.reopen()?)?;
        Handle::current().block_on(self.blobs.keep(self.draft, bundle, bundle)).map(|()| bundle)
    }
}

/// Has the job wait for the newest version of each of its earlier jobs.
pub async fn record(db: &mut Db, job: &mut Job) -> Result<()> {
    db.remove_dependencies(job.id).await?;
    let mut stand_ins = Vec::new();
    for named in job.spec.earlier_jobs() {
        let newest = db.newest_version(job.earlier_job(named)).await?;
        db.add_dependency(job.id, newest).await?;
        stand_ins.extend((newest != named).then_some((named, newest)));
    }
    job.metadata.stand_ins = stand_ins;
    Ok(())
}

/// How many results each earlier job has had. Absent for one that is not done, as after a retry.
async fn marks(db: &mut Db, job: &Job) -> Result<Vec<Option<(JobId, i64)>>> {
    let mut marks = Vec::new();
    for earlier in job.spec.earlier_jobs() {
        let Job { id, progress, .. } = db.job(job.earlier_job(earlier)).await?;
        marks.push((progress.state() == JobState::Done).then_some((id, progress.settled)));
    }
    Ok(marks)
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
                let packed_at = marks(&mut self.store.read().await?, &job).await?;
                let inputs = self.inputs_of(&job).await;
                self.release_job(id, inputs, packed_at).await?;
            }
        }
        Ok(())
    }

    async fn release_job(
        &self,
        id: JobId,
        inputs: Result<Vec<(Digest, u64)>>,
        packed_at: Vec<Option<(JobId, i64)>>,
    ) -> Result<()> {
        let opened = self.store.write(move |db| {
            Box::pin(async move {
                let mut job = db.job(id).await?;
                // Another replica may have been first, or an earlier job may have gone on.
                if !job.progress.dependency.as_ref().is_some_and(Dependency::may_yet_be_met)
                    || packed_at.contains(&None)
                    || marks(db, &job).await? != packed_at
                {
                    return Ok(false);
                }
                match inputs {
                    Ok(inputs) => {
                        let (inputs, sizes): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
                        job.metadata.bytes += sizes.iter().sum::<u64>().cast_signed();
                        (job.progress.dependency, job.metadata.inputs) =
                            (None, inputs.clone().into());
                        db.use_blobs(id, None, BlobPurpose::Files, inputs);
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
                events::save(db, &mut job, SERVER).await.map(|()| job.progress.dependency.is_none())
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
        for &named in &job.spec.inputs_from {
            let earlier = self.store.read().await?.job(job.earlier_job(named)).await?;
            let key = (named, earlier.id, earlier.progress.settled);
            if let Some(bundle) = self.handovers.get(&key)
                && let Ok(size) = self.hold(bundle).await
                && self.blobs.is_sound(bundle).await?
            {
                bundles.push((bundle, size));
                continue;
            }
            let bundle = self.pack(named, &earlier).await?;
            bundles.push((bundle, self.hold(bundle).await?));
            // A retry meanwhile may have taken rows away, and gives the job more results before it is done again.
            self.handovers.insert(key, bundle);
        }
        Ok(bundles)
    }

    async fn pack(&self, named: JobId, job: &Job) -> Result<Digest> {
        let (mut handover, mut after) = (Handover::begin(named, job, self.blobs.clone())?, -1);
        loop {
            let (rows, cursor) =
                self.rows(job.id, ResultOrder::Index, after, ROWS_PER_PAGE).await?;
            if rows.is_empty() {
                return spawn_blocking(move || handover.finish()).await?;
            }
            (handover, after) = (spawn_blocking(move || handover.add(rows)).await??, cursor);
        }
    }

    /// Keeps a bundle until a job names it, and gives its size.
    async fn hold(&self, bundle: Digest) -> Result<u64> {
        let free_at = now() + millis(UPLOAD_TIME);
        self.store.write(move |db| Box::pin(db.protect(bundle, free_at))).await?;
        self.blobs.confirm(bundle).await
    }
}
