//! A run's folder: its results, and its server's state beside them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use gleaner_protocol::jobs::{AttemptLog, AttemptsQuery, FAILED_FOLDER, JobStatus, UnitResult};
use gleaner_protocol::transcript::Transcript;
use gleaner_transport::client::Client;
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::split::Split;
use gleaner_workunits::{JobSpec, Name, durable};

pub const ADVICE: &str = "choose another folder with --out, or remove that one";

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
        packed
            .oversights
            .extend(packed.spec.webhook.take().map(|_| "only a server calls `webhook`".to_owned()));
        // These say where on a grid the job belongs.
        (packed.spec.project, packed.spec.needs.clusters) = (Name::default_project(), Vec::new());
        self.check(&packed.spec)?;
        Ok(packed)
    }

    /// Refuses a folder in which this job's results would mix with others, or replace them.
    fn check(&self, spec: &JobSpec) -> Result<()> {
        match fs::read(self.spec_file()) {
            Ok(earlier) => ensure!(
                serde_json::from_slice::<JobSpec>(&earlier).is_ok_and(|earlier| earlier == *spec),
                "the job or its files have changed since the run in {}; {ADVICE}",
                self.0.display()
            ),
            Err(error) if error.kind() == io::ErrorKind::NotFound => ensure!(
                !self.table().exists(),
                "{} is not from a run of this job; {ADVICE}",
                self.table().display()
            ),
            Err(error) => bail!("cannot use {}: {error}", self.0.display()),
        }
        Ok(())
    }

    /// Writes the table, the output files, and the attempts of the units that failed.
    pub(crate) async fn write_results(&self, client: &Client, status: &JobStatus) -> Result<()> {
        let mut table = durable::draft(&self.table())?;
        status.columns.write_header(&mut table)?;
        // A run that left no log left no files of failed units, so that folder would be the user's.
        let earlier = Some(self.0.join(FAILED_FOLDER)).filter(|_| self.failed_log().exists());
        let mut failed = Vec::new();
        let write_page = async |rows: Vec<UnitResult>| {
            let mut text = Vec::new();
            for row in rows {
                status.columns.write_row(&row, &mut text)?;
                if let Some(earlier) = &earlier {
                    let _ = fs::remove_dir_all(earlier.join(row.index.to_string()));
                }
                client.save_outputs(&row, &self.0).await?;
                failed.extend((row.state == UnitState::Failed).then_some(row.index));
            }
            anyhow::Ok(table.write_all(&text)?)
        };
        client.each_result(status.id, write_page).await?;
        let _ = earlier.map(fs::remove_dir);
        // A draft is private, but the table is as open as its folder.
        let mode = fs::metadata(&self.0)?.permissions().mode();
        table.as_file().set_permissions(PermissionsExt::from_mode(mode & 0o666))?;
        durable::publish(table, &self.table())?;

        durable::remove(&self.failed_log())?;
        if !failed.is_empty() {
            let (mut log, mut text) = (File::create(self.failed_log())?, Transcript::default());
            let mut write = |it: &AttemptLog| anyhow::Ok(log.write_all(&text.news(it)?)?);
            for unit in failed {
                let mut query = AttemptsQuery { unit: Some(unit), ..AttemptsQuery::default() };
                client.each_attempt(status.id, &mut query, &mut write).await?;
            }
        }
        Ok(())
    }
}
