//! Wakes long polls, here and on the other replicas. The database alone says what is true, so
//! a wake-up that is lost costs only time.

use std::time::Duration;

use futures_util::future::join_all;
use gleaner_workunits::random_hex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::Service;

/// The least time between two broadcasts of a kind.
const PACE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Wakeup {
    here: watch::Sender<()>,
    elsewhere: Notify,
}

impl Wakeup {
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.here.subscribe()
    }

    pub fn give(&self) {
        self.here.send_replace(());
        self.elsewhere.notify_one();
    }
}

#[derive(Default)]
pub struct Wakeups {
    pub new_work: Wakeup,
    pub new_results: Wakeup,
    pub job_ended: Wakeup,
    pub new_votes: Wakeup,
}

impl Wakeups {
    fn named(&self) -> [(&'static str, &Wakeup); 4] {
        [
            ("work", &self.new_work),
            ("results", &self.new_results),
            ("ended", &self.job_ended),
            ("votes", &self.new_votes),
        ]
    }

    pub fn wake_all(&self) {
        self.named().iter().for_each(|(_, wakeup)| wakeup.give());
    }
}

impl Service {
    /// Waits for a wake-up, and says whether one came in time.
    pub(super) async fn woken(&self, wakeups: &mut watch::Receiver<()>, deadline: Instant) -> bool {
        let wakeup = self.closing.run_until_cancelled(timeout_at(deadline, wakeups.changed()));
        Instant::now() < deadline && matches!(wakeup.await, Some(Ok(Ok(()))))
    }

    /// Never returns.
    pub async fn keep_sharing_wakeups(&self) {
        let replica = &random_hex(8);
        let telling = self
            .wakeups
            .named()
            .map(|(name, wakeup)| self.pass_on(format!("{name} {replica}"), wakeup));
        let hear = |message: Option<&str>| {
            let is_meant = |name: &str| {
                message.is_none_or(|it| it.starts_with(name) && !it.ends_with(replica))
            };
            self.wakeups
                .named()
                .iter()
                .filter(|(name, _)| is_meant(name))
                .for_each(|(_, wakeup)| wakeup.here.send_replace(()));
        };
        tokio::join!(join_all(telling), self.store.listen(hear));
    }

    async fn pass_on(&self, message: String, wakeup: &Wakeup) {
        while self.store.is_shared() {
            wakeup.elsewhere.notified().await;
            // A failure shows in the requests too.
            let _ = self.store.broadcast(message.clone()).await;
            sleep(PACE).await;
        }
    }
}
