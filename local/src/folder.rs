//! A run's folder, and which job it belongs to. Its state is a queue with that job's versions.

use std::fs;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use gleaner_scavenger::state::lock::{self, Watch};
use gleaner_transport::client::Client;
use gleaner_workunits::job::JobFile;
use gleaner_workunits::packing::{self, JobSource, Packed};
use gleaner_workunits::split::Split;
use gleaner_workunits::{Digest, JobId, JobSpec, durable};
use serde::{Deserialize, Serialize};

use crate::make_personal;
use crate::queue::{Queue, Stay};

pub const ADVICE: &str = "choose another folder with --out";

#[derive(Debug, Clone)]
pub struct RunFolder(pub PathBuf);

/// What one run leaves for the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Notes {
    /// The job that its files were last seen to make, and their fingerprint then.
    pub packed: Option<(JobId, Digest)>,
    /// The job whose results the folder shows, if that is not its first.
    pub shown: Option<JobId>,
}

impl RunFolder {
    /// A job in place may use `results` itself, and a table of Gleaner's would pass for one of its own.
    pub fn usual(source: &JobSource) -> Self {
        let [usual, apart] = ["results", "gleaner-results"].map(|name| Self(name.into()));
        let needs_it = |job: JobFile| {
            let names_it =
                || serde_json::to_string(&job).is_ok_and(|text| text.contains("results"));
            job.in_place && (apart.has_a_run() || usual.0.exists() || names_it())
        };
        if !usual.has_a_run() && source.read().is_ok_and(|it| needs_it(it.job)) {
            apart
        } else {
            usual
        }
    }

    pub fn state(&self) -> PathBuf {
        self.0.join(".gleaner")
    }

    pub fn table(&self) -> PathBuf {
        self.0.join("results.csv")
    }

    /// One run at a time works on the job. The state's database has a lock of its own.
    pub(crate) fn turns(&self) -> PathBuf {
        self.state().join("turns")
    }

    /// A copy of the newest version, for a quick refusal.
    fn spec_file(&self) -> PathBuf {
        self.state().join("job.json")
    }

    pub fn has_a_run(&self) -> bool {
        self.spec_file().exists()
    }

    /// Whether its job's units may start again in place. Absent if it has none, or they run elsewhere.
    pub fn requeues(&self) -> Option<bool> {
        self.spec().ok()?.filter(|spec| spec.in_place).map(|spec| spec.requeue)
    }

    pub fn is_worked_on(&self) -> bool {
        lock::holder(&self.turns()).is_some()
    }

    /// Returns when a run that is ending has written its results.
    pub async fn rest(&self) {
        Watch::new(&self.turns()).until_unused().await;
    }

    /// Returns when somebody has removed the run's state.
    pub(crate) async fn removal(&self) {
        while tokio::fs::try_exists(self.spec_file()).await.unwrap_or(true) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// For a command. Also gives the newest version of its job.
    pub async fn visit(&self) -> Result<(Client, JobId)> {
        let no_run =
            || format!("{} is neither a job's number nor a run's folder", self.0.display());
        self.spec()?.with_context(no_run)?;
        let client = Queue::new(self.state(), Stay::Visit)?.client()?;
        let job = client.newest_job().await?.with_context(no_run)?;
        Ok((client, job))
    }

    pub(crate) fn notes(&self) -> Result<Notes> {
        Ok(self.read(&self.state().join("notes.json"))?.unwrap_or_default())
    }

    /// Only for the run whose turn it is.
    pub(crate) fn note(&self, change: impl FnOnce(&mut Notes)) -> Result<()> {
        let before = self.notes()?;
        let mut notes = before;
        change(&mut notes);
        if notes != before {
            durable::write(&self.state().join("notes.json"), serde_json::to_vec(&notes)?)?;
        }
        Ok(())
    }

    pub(crate) fn spec(&self) -> Result<Option<JobSpec>> {
        self.read(&self.spec_file())
    }

    pub(crate) fn keep_spec(&self, spec: &JobSpec) -> Result<()> {
        if self.spec()?.as_ref() != Some(spec) {
            durable::write(&self.spec_file(), serde_json::to_vec(spec)?)?;
        }
        Ok(())
    }

    fn read<T: serde::de::DeserializeOwned>(&self, file: &Path) -> Result<Option<T>> {
        match fs::read(file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Ok(value) => Ok(Some(value)),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
            Err(error) => bail!("cannot use {}: {}: {error}", self.0.display(), file.display()),
        }
    }

    pub(crate) fn fingerprint(&self, job: &JobSource) -> Option<Digest> {
        packing::fingerprint(job, self.0.canonicalize().ok().as_deref())
    }

    pub(crate) fn pack(&self, job: &JobSource) -> Result<Packed> {
        let mut packed = Packed::read(job, self.0.canonicalize().ok().as_deref())?;
        ensure!(
            packed.spec.split != Split::Open && packed.spec.earlier_jobs().is_empty(),
            "a job with `open`, `after` or `inputs_from` needs a queue or a server: use `gleaner submit`"
        );
        // The server repeats the others.
        packed.summary.warnings = std::mem::take(&mut packed.remarks);
        packed.summary.warnings.extend(make_personal(&mut packed.spec));
        Ok(packed)
    }

    /// Reads the job, and refuses a folder that belongs to another.
    pub fn read_job(&self, job: &JobSource) -> Result<Packed> {
        let packed = self.pack(job)?;
        self.check(&packed, self.spec()?.as_ref())?;
        Ok(packed)
    }

    /// Refuses a folder in which this job's results would mix with others, or replace them. Whether
    /// a table that was written differently has the same rows is the caller's to check.
    pub(crate) fn check(&self, packed: &Packed, earlier: Option<&JobSpec>) -> Result<()> {
        let (Packed { spec, summary, .. }, table) = (packed, self.table());
        match earlier {
            Some(earlier) if earlier == spec || spec.is_a_rewording_of(earlier, &summary.names) => {
                Ok(())
            }
            Some(_) => Err(self.has_changed(packed)),
            None if table.exists() => {
                bail!("{} is not from a run of this job; {ADVICE}", table.display())
            }
            None => Ok(()),
        }
    }

    pub(crate) fn has_changed(&self, packed: &Packed) -> Error {
        let named = Vec::from_iter(packed.named.iter().map(|it| it.as_str())).join(", ");
        let among = if named.is_empty() {
            named
        } else {
            format!(". Its files include {named}, which its command names")
        };
        anyhow!(
            "the job or its files have changed since the run in {}; add --update to keep the results \
             that still hold, or {ADVICE}{among}",
            self.0.display()
        )
    }
}

#[cfg(test)]
mod tests {
    use gleaner_golden::{assert_reads_back, round_trip};

    use super::*;

    #[test]
    fn released_run_folders_read_back_equal() {
        assert_reads_back(
            "run.json",
            &[("job.json", round_trip::<JobSpec>), ("notes.json", round_trip::<Notes>)],
        );
    }
}
