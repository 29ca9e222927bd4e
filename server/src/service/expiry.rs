//! Takes leases back from workers that have fallen silent.

use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;
use tokio::time::Instant;

use super::Service;
use super::transaction::LeaseTransaction;
use crate::error::Result;
use crate::model::{WorkerState, millis};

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
        // An idle server leaves its disk alone.
        if self.store.read().await?.workers_expiring(i64::MAX, 1).await?.is_empty() {
            return Ok(());
        }
        self.transaction(move |transaction| Box::pin(transaction.advance_clock(period))).await
    }

    /// They left without a word, and one of their units may be the cause.
    pub async fn dismiss_workers(&self) -> Result<()> {
        self.transaction(|transaction| {
            Box::pin(async move {
                for worker in transaction.db.workers_expiring(i64::MAX, i64::MAX).await? {
                    transaction.dismiss(worker, WorkerState::Left, &Ending::Lost).await?;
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
            tracing::warn!("worker {} fell silent; its units go to others", worker.id);
            self.dismiss(worker, WorkerState::Lost, &Ending::Lost).await?;
        }
        self.db.forget_workers(self.tick - millis(MEMORY)).await?;
        self.db.forget_set_asides(now).await
    }
}
