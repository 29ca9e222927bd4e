//! Why and when a worker leaves.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gleaner_transport::heartbeat::HeartbeatWatch;
use signal_hook::consts::{SIGINT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2, SIGXCPU};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::placeholder::Placeholder;

/// What batch systems and people send to end a job or to warn of its end.
const STOP_SIGNALS: [i32; 5] = [SIGTERM, SIGINT, SIGUSR1, SIGUSR2, SIGXCPU];
const HEARTBEAT_READINGS: u32 = 12;
const STOP_FILE_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    Signal,
    Deadline,
    /// The scavenger's heartbeat has stopped, so nobody would notice a waiting owner.
    Orphaned,
    NoWork,
    TurnedAway(String),
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Signal => "it was asked to stop",
            Self::Deadline => "its time limit is near",
            Self::Orphaned => "the scavenger's heartbeat has stopped",
            Self::NoWork => "there is no work for it",
            Self::TurnedAway(reason) => reason,
        })
    }
}

#[derive(Debug, Clone)]
pub struct ShutdownStart {
    pub cause: Cause,
    pub at: Instant,
}

#[derive(Debug, Clone, Default)]
pub struct Shutdown {
    leave: watch::Sender<Option<ShutdownStart>>,
    /// When a signal came from outside, which the programs may have got too.
    signalled: watch::Sender<Option<Instant>>,
    /// Set within the signal handler, before any task can learn of the signal.
    raised: Arc<AtomicBool>,
}

async fn first<T: Clone>(sender: &watch::Sender<Option<T>>) -> T {
    let mut values = sender.subscribe();
    loop {
        if let Some(value) = values.borrow_and_update().clone() {
            return value;
        }
        // The sender is borrowed, so the channel stays open.
        let _ = values.changed().await;
    }
}

fn set_once<T>(sender: &watch::Sender<Option<T>>, value: T) -> bool {
    sender.send_if_modified(|slot| slot.is_none() && slot.replace(value).is_none())
}

impl Shutdown {
    /// A shutdown that the process's stop signals begin.
    pub fn on_signals() -> io::Result<Self> {
        let shutdown = Self::default();
        for number in STOP_SIGNALS {
            signal_hook::flag::register(number, shutdown.raised.clone())?;
            let (mut signals, shutdown) = (signal(SignalKind::from_raw(number))?, shutdown.clone());
            tokio::spawn(async move {
                signals.recv().await;
                shutdown.note_signal();
            });
        }
        Ok(shutdown)
    }

    fn note_signal(&self) {
        set_once(&self.signalled, Instant::now());
        self.begin(Cause::Signal);
    }

    /// The first cause stands.
    pub fn begin(&self, cause: Cause) {
        if set_once(&self.leave, ShutdownStart { cause: cause.clone(), at: Instant::now() }) {
            tracing::info!("leaving: {cause}");
        }
    }

    pub async fn begun(&self) -> ShutdownStart {
        first(&self.leave).await
    }

    pub(crate) async fn signalled(&self) -> Instant {
        if self.raised.load(Ordering::SeqCst) {
            self.note_signal();
        }
        first(&self.signalled).await
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.raised.load(Ordering::SeqCst) || self.leave.borrow().is_some()
    }

    /// Begins the shutdown at the placeholder's deadline, or when the scavenger asks for that or
    /// falls silent.
    pub(crate) async fn watch(self, placeholder: Placeholder) {
        let orphaned = async {
            let period = placeholder.heartbeat_timeout / HEARTBEAT_READINGS;
            let mut heartbeat = HeartbeatWatch::new(std::time::Instant::now());
            loop {
                // A shared file system that hangs must not keep the worker here.
                let reading = timeout(period, tokio::fs::read(&placeholder.heartbeat)).await;
                let reading = reading.ok().and_then(Result::ok);
                if heartbeat.silence(reading, std::time::Instant::now())
                    >= placeholder.heartbeat_timeout
                {
                    return;
                }
                sleep(period).await;
            }
        };
        // A signal that programs ignore, so that the scavenger can send it to all of them.
        let nudged = async {
            match signal(SignalKind::from_raw(SIGURG)) {
                Ok(mut signals) => drop(signals.recv().await),
                Err(_) => std::future::pending().await,
            }
        };
        let asked = async {
            let Some(file) = &placeholder.stop_file else { return std::future::pending().await };
            while !tokio::fs::read(file).await.is_ok_and(|text| text == b"stop") {
                sleep(STOP_FILE_EVERY).await;
            }
        };
        tokio::select! {
            () = nudged => self.begin(Cause::Signal),
            () = asked => self.begin(Cause::Signal),
            () = sleep_until(placeholder.deadline) => self.begin(Cause::Deadline),
            () = orphaned => self.begin(Cause::Orphaned),
            _ = self.begun() => {}
        }
    }
}
