//! Ends the units in place of a placeholder's worker that the server no longer hears, so that the
//! server can tell when their successors may start. Keepers hold them to it, even if the worker hangs.

use std::time::Duration;

use gleaner_workunits::Span;
use procfs::{Current, Uptime};
use tokio::sync::watch;

/// For the pause between two reports, and their way through the spool.
const SLACK: Duration = Duration::from_secs(20);

/// A clock that all of the node's processes share, and that goes on while it sleeps.
pub fn uptime() -> Duration {
    Uptime::current().map_or(Duration::MAX, |it| it.uptime_duration())
}

#[derive(Debug)]
pub struct Fence {
    length: Duration,
    /// The uptime at which they are killed.
    deadline: watch::Sender<Duration>,
}

impl Fence {
    /// The server's silence is borne a little longer than the scavenger's.
    pub fn new(heartbeat_timeout: Duration, grace: Duration) -> Self {
        let length = heartbeat_timeout + SLACK + grace;
        Self { length, deadline: watch::Sender::new(uptime().saturating_add(length)) }
    }

    pub fn length(&self) -> Span {
        self.length.into()
    }

    /// The server has answered a report that was sent at this uptime.
    pub fn move_on(&self, sent: Duration) {
        self.deadline.send_replace(sent.saturating_add(self.length));
    }

    pub fn deadlines(&self) -> watch::Receiver<Duration> {
        self.deadline.subscribe()
    }
}
