//! Draws a job's sample, and estimates the whole once that has run.

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::JobStatus;
use gleaner_workunits::{JobId, Span, counted};

use super::{Service, events, job_for};
use crate::error::Result;
use crate::model::{Account, Job};
use crate::rules::estimate::Costs;
use crate::rules::rights::Right;
use crate::rules::sample;
use crate::store::Db;

pub fn draw(db: &mut Db, job: &mut Job, size: u32) -> Result<()> {
    sample::draw(job, size, &mut rand::rng())?.into_iter().for_each(|unit| db.put_unit(unit));
    Ok(())
}

/// A job has an estimate only from a whole sample, since the units that end first are the short ones.
pub async fn follow(db: &mut Db, job: &mut Job) -> Result<()> {
    let progress = &mut job.progress;
    if progress.sample.is_none() || progress.is_cut_short() {
        return Ok(());
    } else if progress.requeued() + progress.running > 0 {
        progress.estimate = None;
    } else if progress.estimate.is_none() {
        let mut costs = Costs::default();
        db.each_unit(job.id, |unit| costs.add(&unit)).await?;
        progress.estimate = Some(costs.estimate(progress.total, job.spec.needs.cores));
    }
    Ok(())
}

impl Service {
    pub async fn enlarge_sample(
        &self,
        caller: &Account,
        id: JobId,
        size: u32,
    ) -> Result<JobStatus> {
        job_for(&mut self.store.read().await?, caller, Right::Steer, id).await?;
        let actor = caller.name.to_string();
        let drawn = self.store.write(move |db| {
            Box::pin(async move {
                let mut job = db.job(id).await?;
                let before = job.progress.sample;
                draw(db, &mut job, size)?;
                if job.progress.pause.take().is_some() || job.progress.sample != before {
                    let units = counted(job.progress.sample.unwrap_or_default(), "unit");
                    db.log(id, &actor, EventKind::Resumed, &format!("for a sample of {units}"))
                        .await?;
                }
                events::save(db, &mut job, &actor).await
            })
        });
        drawn.await?;
        self.wakeups.wake_all();
        self.status(caller, id, Span::ZERO).await
    }
}
