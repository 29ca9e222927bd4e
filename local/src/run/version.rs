//! Which job a run works on: the folder's own, or the one that its files make now.

use anyhow::{Error, Result};
use gleaner_protocol::update::{Changeover, Updated};
use gleaner_transport::client::UpdateOptions;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::{Digest, JobId, JobSpec};

use super::Run;
use crate::queue::Queue;

/// What the job's files say.
pub enum Reading {
    /// They are as they were when they made this job.
    Unchanged(JobId),
    /// With their fingerprint from before they were read.
    Packed(Box<Packed>, Option<Digest>),
    /// They are unusable, or make another job. A run that may have placeholders goes on all the same.
    Faulty(Error),
}

impl Run<'_> {
    /// With the spec that is going to run.
    pub(super) fn read(&self) -> Result<(Reading, JobSpec)> {
        let (fingerprint, stored) = (self.folder.fingerprint(&self.job), self.folder.spec()?);
        let known = self
            .folder
            .notes()?
            .packed
            .filter(|it| Some(it.1) == fingerprint && self.update.is_none());
        if let Some(((job, _), spec)) = known.zip(stored.clone()) {
            return Ok((Reading::Unchanged(job), spec));
        }
        let packed = match self.update.and(stored.as_ref()) {
            Some(_) => self.folder.pack(&self.job),
            None => self.folder.read_job(&self.job),
        };
        match (packed, stored) {
            (Ok(packed), _) => {
                let spec = packed.spec.clone();
                Ok((Reading::Packed(packed.into(), fingerprint), spec))
            }
            (Err(error), Some(spec)) => Ok((Reading::Faulty(self.bear(error)?), spec)),
            (Err(error), None) => Err(error),
        }
    }

    pub(super) fn warn(&self, warnings: &[String]) {
        warnings.iter().for_each(|warning| self.console.say(&format!("warning: {warning}")));
    }

    /// Only a run from cron goes on after such an error, since nobody else watches over the owners.
    fn bear(&self, error: Error) -> Result<Error> {
        if self.duration.is_some() && self.update.is_none() { Ok(error) } else { Err(error) }
    }

    /// It needs no turn: a run that is at work follows the job to its update. Absent if the folder
    /// has this version already, or none.
    pub(super) async fn send_update(
        &self,
        reading: &Reading,
        how: UpdateOptions,
    ) -> Result<Option<Updated>> {
        let Reading::Packed(packed, _) = reading else { return Ok(None) };
        let stored = self.folder.spec()?;
        let all = || {
            format!("there is no run in {} to update, so all units run", self.folder.0.display())
        };
        self.warn(&Vec::from_iter(stored.is_none().then(all)));
        if stored.is_none_or(|stored| stored == packed.spec) {
            return Ok(None);
        }
        let (client, job) = self.folder.visit().await?;
        let updated = client.send_update(packed, job, how).await?;
        if !how.dry_run {
            self.folder.keep_spec(&packed.spec)?;
        }
        Ok(Some(updated))
    }

    /// What `--update` would do.
    pub async fn rehearse(&self, keep_done: bool) -> Result<Updated> {
        let (reading, _) = self.read()?;
        if let Some(updated) =
            self.send_update(&reading, UpdateOptions { keep_done, dry_run: true }).await?
        {
            return Ok(updated);
        }
        let (kept, to_run) = match &reading {
            Reading::Packed(packed, _) if !self.folder.has_a_run() => (0, packed.summary.units),
            _ => {
                let (client, job) = self.folder.visit().await?;
                let units = client.status(job, None).await?.units;
                (units.done, units.waiting + units.running)
            }
        };
        let changeover = Changeover { kept, to_run, ..Changeover::default() };
        Ok(Updated { id: None, changeover, warnings: Vec::new() })
    }

    /// In the run's turn. Submits the job if the folder is new. Also gives the fault that a run from
    /// cron is to end with.
    pub(super) async fn settle(
        &self,
        queue: &Queue,
        reading: Reading,
    ) -> Result<(JobId, Option<Error>)> {
        let (server, client) = (queue.server().await?, queue.client()?);
        let newest = client.newest_job().await?;
        let (packed, fingerprint) = match (reading, newest) {
            (Reading::Unchanged(job), Some(newest)) if job == newest => return Ok((job, None)),
            (Reading::Faulty(error), Some(newest)) => return Ok((newest, Some(error))),
            (Reading::Packed(packed, fingerprint), _) => (*packed, fingerprint),
            _ => (self.folder.pack(&self.job)?, None),
        };
        let job = match newest {
            Some(job) => job,
            None => {
                let submitted = client.send_job(&packed, self.sample, "run").await?;
                self.warn(&[submitted.warnings, packed.summary.warnings.clone()].concat());
                submitted.id
            }
        };
        let stored = server.spec(job).await?;
        self.folder.keep_spec(&stored)?;
        let has_other_rows = stored.split != packed.spec.split
            && stored.split.is_listed()
            && server.listed_units(job).await? != (packed.summary.names.clone(), packed.rows);
        if has_other_rows || self.folder.check(&packed, Some(&stored)).is_err() {
            return Ok((job, Some(self.bear(self.folder.has_changed(&packed))?)));
        }
        self.folder.note(|notes| notes.packed = fingerprint.map(|it| (job, it)))?;
        Ok((job, None))
    }
}
