//! Whether the server can do its work, and how it gets room back when it cannot.

use std::time::Duration;

use super::Service;
use crate::error::{Error, Result};

const LOOK_EVERY: Duration = Duration::from_secs(2);

impl Service {
    pub async fn check_health(&self) -> Result<()> {
        self.room.check_health()?;
        // Anybody may ask, so it writes only to see whether a failure has passed.
        if self.store.is_failing() {
            self.store.write(|db| Box::pin(db.try_a_write())).await?;
        }
        self.store.read().await?.clock().await.map(drop)
    }

    /// Never returns.
    pub async fn keep_watching_the_disk(&self) {
        loop {
            if self.room.check(0).is_ok() && !self.store.is_failing() {
                // Some file systems cannot set room aside.
                let _ = self.room.take_reserve();
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// For the changes that make room, which must work on a full disk too.
    pub(super) async fn with_the_reserve<T, F>(&self, change: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        match change().await {
            Err(Error::Database(_)) => self.room.give_up_reserve()?,
            outcome => return outcome,
        }
        change().await
    }
}
