//! A run's folder: its results, and its server's state beside them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail, ensure};
use gleaner_protocol::jobs::{AttemptLog, AttemptsQuery, FAILED_FOLDER, JobStatus, UnitResult};
use gleaner_protocol::transcript::Transcript;
use gleaner_transport::client::{Client, Downloads};
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::split::Split;
use gleaner_workunits::{JobSpec, Name, digest, durable};
use tempfile::NamedTempFile;

use crate::Console;

pub const ADVICE: &str = "choose another folder with --out";

#[derive(Debug, Clone)]
pub struct RunFolder(pub PathBuf);

impl RunFolder {
    pub fn state(&self) -> PathBuf {
        self.0.join(".gleaner")
    }

    pub fn table(&self) -> PathBuf {
        self.0.join("results.csv")
    }

    pub fn failed_log(&self) -> PathBuf {
        self.0.join("failed.log")
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.state().join("lock")
    }

    /// Returns when somebody has removed the run's state.
    pub(crate) async fn removal(&self) {
        while tokio::fs::try_exists(self.spec_file()).await.unwrap_or(true) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub(crate) fn spec_file(&self) -> PathBuf {
        self.state().join("job.json")
    }

    /// Reads the job, and refuses a folder that belongs to another.
    pub fn read_job(&self, job: &Path) -> Result<Packed> {
        let mut packed = Packed::read(job, self.0.canonicalize().ok().as_deref())?;
        ensure!(
            packed.spec.split != Split::Open && packed.spec.earlier_jobs().is_empty(),
            "a job with `open`, `after` or `inputs_from` needs a server: use `gleaner submit`"
        );
        let webhook = packed.spec.webhook.take();
        packed.summary.warnings.extend(webhook.map(|_| "only a server calls `webhook`".to_owned()));
        // These say where on a grid the job belongs.
        (packed.spec.project, packed.spec.needs.clusters) = (Name::default_project(), Vec::new());
        self.earlier_wording(&packed)?;
        Ok(packed)
    }

    pub(crate) fn has_changed(&self, packed: &Packed) -> Error {
        let named = Vec::from_iter(packed.named.iter().map(|it| it.as_str())).join(", ");
        let among = if named.is_empty() {
            named
        } else {
            format!(". Its files include {named}, which its command names")
        };
        anyhow!(
            "the job or its files have changed since the run in {}; {ADVICE}{among}",
            self.0.display()
        )
    }

    /// The job as the folder's run has it, if that was written differently. Refuses a folder in which
    /// this job's results would mix with others, or replace them.
    pub(crate) fn earlier_wording(&self, packed: &Packed) -> Result<Option<JobSpec>> {
        let Packed { spec, summary, .. } = packed;
        match fs::read(self.spec_file()).map(|it| serde_json::from_slice::<JobSpec>(&it)) {
            Ok(Ok(earlier)) if earlier == *spec => Ok(None),
            Ok(Ok(earlier)) if spec.is_a_rewording_of(&earlier, &summary.names) => {
                Ok(Some(earlier))
            }
            Ok(_) => Err(self.has_changed(packed)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let table = self.table();
                ensure!(
                    !table.exists(),
                    "{} is not from a run of this job; {ADVICE}",
                    table.display()
                );
                Ok(None)
            }
            Err(error) => bail!("cannot use {}: {error}", self.0.display()),
        }
    }

    /// Writes the table, the output files, and the attempts of the units that failed.
    pub(crate) async fn write_results(
        &self,
        client: &Client,
        status: &JobStatus,
        console: &dyn Console,
    ) -> Result<()> {
        let mut downloads = Downloads::open(&self.0, self.state().join("written"));
        let (mut table, mut failed) = (durable::draft(&self.table())?, Vec::new());
        status.columns.write_header(&mut table)?;
        let write_page = async |rows: Vec<UnitResult>| {
            let mut text = Vec::new();
            for row in rows {
                status.columns.write_row(&row, &mut text)?;
                downloads.save(client, &row).await?;
                failed.extend((row.state == UnitState::Failed).then_some(row.index));
            }
            anyhow::Ok(table.write_all(&text)?)
        };
        client.each_result(status.id, write_page).await?;
        self.publish(table, &self.table(), &mut downloads, console)?;

        if failed.is_empty() {
            let _ = fs::remove_dir(self.0.join(FAILED_FOLDER));
            if downloads.is_replaceable(&self.failed_log()) {
                fs::remove_file(self.failed_log())?;
            }
            return Ok(());
        }
        let (mut log, mut text) = (durable::draft(&self.failed_log())?, Transcript::default());
        let mut write = |it: &AttemptLog| anyhow::Ok(log.write_all(&text.news(it)?)?);
        for unit in failed {
            let mut query = AttemptsQuery { unit: Some(unit), ..AttemptsQuery::default() };
            client.each_attempt(status.id, &mut query, &mut write).await?;
        }
        self.publish(log, &self.failed_log(), &mut downloads, console)
    }

    /// A run from cron must be able to end, so a version that is not the run's own is kept beside it.
    fn publish(
        &self,
        draft: NamedTempFile,
        path: &Path,
        downloads: &mut Downloads,
        console: &dyn Console,
    ) -> Result<()> {
        downloads.note(path, digest::measure(File::open(&draft)?)?.0)?;
        if path.exists() && !downloads.is_replaceable(path) {
            let end = path.extension().unwrap_or_default().display();
            let mut names =
                (1..).map(|number| path.with_extension(format!("earlier-{number}.{end}")));
            let kept = names.find(|it| !it.exists()).unwrap_or_default();
            fs::rename(path, &kept)?;
            console.say(&format!(
                "{} may hold changes of yours, and is kept as {}",
                path.display(),
                kept.display()
            ));
        }
        // A draft is private, but the file is as open as its folder.
        let mode = fs::metadata(&self.0)?.permissions().mode();
        draft.as_file().set_permissions(PermissionsExt::from_mode(mode & 0o666))?;
        Ok(durable::publish(draft, path)?)
    }
}
