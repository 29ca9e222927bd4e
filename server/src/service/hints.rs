//! Hints wake long polls, here and on the other replicas. The database alone says what is true, so
//! one that is lost costs only time.

use std::time::Duration;

use futures_util::future::join_all;
use gleaner_workunits::ids::random_hex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::Service;

/// The least time between two broadcasts of a kind.
const PACE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Hint {
    here: watch::Sender<()>,
    elsewhere: Notify,
}

impl Hint {
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.here.subscribe()
    }

    pub fn give(&self) {
        self.here.send_replace(());
        self.elsewhere.notify_one();
    }
}

#[derive(Default)]
pub struct Hints {
    pub new_work: Hint,
    pub new_results: Hint,
    pub job_ended: Hint,
    pub new_ballots: Hint,
}

impl Hints {
    fn named(&self) -> [(&'static str, &Hint); 4] {
        [
            ("work", &self.new_work),
            ("results", &self.new_results),
            ("ended", &self.job_ended),
            ("ballots", &self.new_ballots),
        ]
    }

    pub fn wake_all(&self) {
        self.named().iter().for_each(|(_, hint)| hint.give());
    }
}

impl Service {
    /// Waits for a hint, and says whether one came in time.
    pub(super) async fn hinted(&self, hints: &mut watch::Receiver<()>, deadline: Instant) -> bool {
        let hint = self.closing.run_until_cancelled(timeout_at(deadline, hints.changed()));
        Instant::now() < deadline && matches!(hint.await, Some(Ok(Ok(()))))
    }

    /// Never returns.
    pub async fn keep_sharing_hints(&self) {
        let replica = &random_hex(8);
        let telling =
            self.hints.named().map(|(name, hint)| self.pass_on(format!("{name} {replica}"), hint));
        let hear = |message: Option<&str>| {
            let is_meant = |name: &str| {
                message.is_none_or(|it| it.starts_with(name) && !it.ends_with(replica))
            };
            self.hints
                .named()
                .iter()
                .filter(|(name, _)| is_meant(name))
                .for_each(|(_, hint)| hint.here.send_replace(()));
        };
        tokio::join!(join_all(telling), self.store.listen(hear));
    }

    async fn pass_on(&self, message: String, hint: &Hint) {
        while self.store.is_shared() {
            hint.elsewhere.notified().await;
            // A failure shows in the requests too.
            let _ = self.store.broadcast(message.clone()).await;
            sleep(PACE).await;
        }
    }
}
