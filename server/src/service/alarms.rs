//! Watches for the grid's own troubles, and tells of them in the log and by `--alert`.

use std::sync::Arc;

use gleaner_protocol::events::{Alert, EventKind};

use super::Service;
use super::events::{self, SERVER};
use crate::Recipient;
use crate::error::Result;
use crate::model::{millis, now};
use crate::rules::alarms::{self, Alarm, Standing};
use crate::store::Db;

/// By then every scavenger that is alive has called a server that was away.
const LEASES_TO_STEADY: u32 = 3;

/// The log and the alerts are in one commit.
pub async fn tell(db: &mut Db, recipients: &[Recipient], alarm: &Alarm) -> Result<()> {
    let Alarm { kind, job, detail, .. } = alarm;
    tracing::warn!("{}", detail.replace(char::is_control, " "));
    db.log(*job, SERVER, *kind, detail).await?;
    let alert = Alert { event: *kind, at: now() / 1000, text: detail.clone() };
    for recipient in recipients {
        db.add_message(None, &recipient.to_string(), &alert).await?;
    }
    if let Some(job) = job {
        let job = db.job(*job).await?;
        events::notify(db, &job, *kind, alert.text).await?;
    }
    Ok(())
}

impl Service {
    /// Never returns.
    pub async fn keep_watch(&self) {
        loop {
            if let Err(error) = self.look_for_troubles().await {
                tracing::error!("cannot look for the grid's troubles: {error}");
            }
            tokio::time::sleep(self.heartbeat().duration()).await;
        }
    }

    async fn look_for_troubles(&self) -> Result<()> {
        let mut db = self.store.read().await?;
        if db.awaits_confirmation().await? {
            // Nobody can call.
            self.steady_since.send_replace(tokio::time::Instant::now());
        }
        let is_steady =
            self.steady_since.borrow().elapsed() >= self.lease_time.duration() * LEASES_TO_STEADY;
        // First, so that an alarm which another replica raises meanwhile does not seem to have ended.
        let mut standing = db.alarms().await?;
        standing.retain(|it| it.kind != EventKind::DiskNearlyFull || it.subject == self.place);
        let (grid, jobs) =
            (self.grid(&mut db).await?, db.quiet_jobs(now() - millis(alarms::STALL)).await?);
        let is_busy = !jobs.is_empty() && db.is_any_unit_leased().await?;
        drop(db);
        let mut current = alarms::of_jobs(&jobs, &grid, is_busy, now());
        // One person's server lives for a minute at a time, and its cluster and disk are their own.
        if !self.is_personal {
            current.iter_mut().for_each(|alarm| alarm.is_due = is_steady);
            current.extend(grid.clusters.iter().flat_map(|it| alarms::of_cluster(it, is_steady)));
            current.extend(self.room.disk().and_then(|disk| alarms::of_disk(disk, &self.place)));
        }
        let (begun, ended) = alarms::changes(standing, current, now());
        self.change_alarms(begun, ended).await
    }

    pub(super) async fn change_alarms(
        &self,
        begun: Vec<Alarm>,
        ended: Vec<Standing>,
    ) -> Result<()> {
        if begun.is_empty() && ended.is_empty() {
            return Ok(());
        }
        let recipients = Arc::clone(&self.alerts);
        // Another replica may have been first with any of them.
        let changed = self.store.write(move |db| {
            Box::pin(async move {
                for standing in ended {
                    if let (true, Some(news)) =
                        (db.remove_alarm(&standing).await?, standing.all_clear())
                    {
                        tell(db, &recipients, &news).await?;
                    }
                }
                for alarm in begun {
                    if db.add_alarm(&alarm.standing_from(now())).await? {
                        tell(db, &recipients, &alarm).await?;
                    }
                }
                Ok(())
            })
        });
        changed.await
    }
}
