//! Takes leases back from workers that have fallen silent.

use std::collections::HashSet;

use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{AttemptId, Span};
use tokio::time::Instant;

use super::Service;
use super::transaction::{Departure, LeaseTransaction};
use crate::error::Result;
use crate::model::{Attempt, WorkerState, millis};

/// Keeps one transaction short when a whole cluster falls silent.
const EXPIRED_PER_TICK: i64 = 500;
/// How long a worker that is gone is remembered.
const MEMORY: Span = Span::from_secs(24 * 3600);

impl Service {
    /// Never returns.
    pub async fn expire_leases(&self) {
        let period = self.heartbeat();
        loop {
            tokio::time::sleep(period.duration()).await;
            if let Err(error) = self.tick(period).await {
                self.steady_since.send_replace(Instant::now());
                tracing::error!("cannot expire leases: {error}");
            }
            if let Err(error) = self.fail_hopeless_mpi_jobs().await {
                tracing::error!("cannot review the MPI jobs that wait: {error}");
            }
        }
    }

    async fn tick(&self, period: Span) -> Result<()> {
        let mut db = self.store.read().await?;
        // An idle server leaves its disk alone, and workers that must wait keep their leases.
        if db.workers_expiring(i64::MAX, 1).await?.is_empty() || db.awaits_confirmation().await? {
            return Ok(());
        }
        drop(db);
        self.transaction(move |transaction| Box::pin(transaction.advance_clock(period))).await
    }

    /// They left without a word, and one of their units may be the cause.
    pub async fn dismiss_workers(&self, host: String, living: HashSet<AttemptId>) -> Result<()> {
        self.transaction(|transaction| {
            Box::pin(async move {
                for worker in transaction.db.workers_at_work().await? {
                    let is_here = worker.node == host && worker.placeholder.is_none();
                    let has_stopped = |attempt: &Attempt| is_here && !living.contains(&attempt.id);
                    transaction
                        .dismiss(worker, Departure::Found(&has_stopped), &Ending::Lost)
                        .await?;
                }
                transaction.db.forget_set_asides(i64::MAX).await
            })
        })
        .await
    }
}

impl LeaseTransaction<'_> {
    async fn advance_clock(&mut self, period: Span) -> Result<()> {
        let ((_, ticked_at), now) = (self.db.clock().await?, self.db.now().await?);
        // Time in which no server ticked, or by which the wall clock jumped, does not count.
        self.tick += (now - ticked_at).clamp(0, millis(period));
        self.db.set_clock(self.tick, now).await?;
        for worker in self.db.workers_expiring(self.tick, EXPIRED_PER_TICK).await? {
            let is_fenced = worker.state == WorkerState::Fenced;
            if !is_fenced {
                tracing::warn!("the worker on {:?} fell silent", worker.node);
            }
            let departure = if is_fenced { Departure::Certain } else { Departure::Silence };
            self.dismiss(worker, departure, &Ending::Lost).await?;
        }
        self.db.forget_workers(self.tick - millis(MEMORY)).await?;
        self.db.forget_set_asides(now).await
    }
}
