//! Watches a running program: copies its checkpoints, passes on its output, holds it to its limits,
//! and stops it.

use std::io;
use std::time::Duration;

use gleaner_protocol::work::Event;
use gleaner_transport::blocking;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Streams;
use gleaner_workunits::quantity::Size;
use tokio::time::{Instant, sleep_until};

use super::{Attempt, HOLD};
use crate::boinc::app::App;
use crate::courtesy::{self, Stance};
use crate::keeper::{Keeper, Launch, Notice, Order, Remains};
use crate::memory;

/// A unit that ends sooner reports its start with its end.
const FIRST_PEEK: Duration = Duration::from_millis(200);
const PEEK_EVERY: Duration = Duration::from_secs(3);
/// How soon a copy that could not be taken is tried again.
const COPY_RETRY: Duration = Duration::from_secs(5);

/// Why the worker asks a program to save and exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Departure,
    Recall,
    TimeLimit,
    /// The owner of the machine needs it.
    Owner,
}

pub enum Watched {
    NotStarted { errno: Option<i32>, message: String },
    Ended { remains: Remains, exited_at: Instant, asked: Option<Stop> },
    Killed(Remains, Ending),
}

pub struct Supervision<'a, 'b> {
    attempt: &'a mut Attempt<'b>,
    keeper: &'a mut Keeper,
    /// When the main process exited.
    exited_at: Option<Instant>,
    kill_at: Option<Instant>,
    asked: Option<Stop>,
    stance: Stance,
    paused_at: Option<Instant>,
    /// Why it is killed with no chance to save.
    doom: Option<Ending>,
    /// How much of the output has been passed on, and what progress.
    shown: Option<(u64, u64, Option<u16>)>,
    outcome: Option<Watched>,
}

async fn at(instant: Option<Instant>) {
    match instant {
        Some(instant) => sleep_until(instant).await,
        None => std::future::pending().await,
    }
}

impl<'a, 'b> Supervision<'a, 'b> {
    pub(super) fn new(attempt: &'a mut Attempt<'b>, keeper: &'a mut Keeper) -> Self {
        Self {
            attempt,
            keeper,
            exited_at: None,
            kill_at: None,
            asked: None,
            stance: Stance::Work,
            paused_at: None,
            doom: None,
            shown: None,
            outcome: None,
        }
    }

    /// Returns when the whole process tree is gone.
    pub async fn run(mut self, launch: Launch) -> io::Result<Watched> {
        self.keeper.send(&Order::Launch(launch)).await?;
        let Attempt { worker, spec, lease, .. } = *self.attempt;
        let calls = self.attempt.calls.clone();
        let weigh_next = || spec.needs.memory.map(|_| Instant::now() + memory::LOOK_EVERY);
        let mut weigh_at = weigh_next();
        let copy_every = spec.checkpointing().map(|it| it.copy_every.duration());
        let mut copy_at = copy_every.map(|period| Instant::now() + period);
        let mut peek_at = Instant::now() + FIRST_PEEK;
        loop {
            if let Some(outcome) = self.outcome.take() {
                self.end_pause();
                return Ok(outcome);
            }
            let goes_on = self.asked.is_none() && self.doom.is_none() && self.exited_at.is_none();
            let undisturbed = goes_on && self.paused_at.is_none();
            let time_up = lease.time_left.map(|left| self.attempt.began + left.duration());
            let listen_at = self.attempt.boinc.as_ref().map(App::next_listening);
            tokio::select! {
                biased;
                notice = self.keeper.notice() => drop(self.take(notice?)),
                () = at(self.kill_at) => {
                    self.kill_at = None;
                    self.keeper.send(&Order::Kill).await?;
                }
                leave = worker.departure.begun(), if self.asked.is_none() => {
                    self.stop(Stop::Departure, leave.at).await?;
                }
                // A program that has exited may have a result, which is worth keeping.
                () = calls.revoked.cancelled(), if self.doom.is_none() && self.exited_at.is_none() => {
                    self.kill(Ending::Revoked);
                }
                () = at(time_up), if undisturbed => self.stop(Stop::TimeLimit, Instant::now()).await?,
                () = calls.recalled.cancelled(), if goes_on && copy_every.is_some() => {
                    self.stop(Stop::Recall, Instant::now()).await?;
                }
                stance = courtesy::change(&worker.stance, self.stance), if goes_on => {
                    self.take_stance(stance).await?;
                }
                () = at(weigh_at), if undisturbed => {
                    self.weigh().await?;
                    weigh_at = weigh_next();
                }
                () = sleep_until(peek_at), if undisturbed => {
                    self.keeper.send(&Order::Peek).await?;
                    peek_at = Instant::now() + PEEK_EVERY;
                }
                () = at(listen_at.or(copy_at)), if undisturbed => {
                    let is_at_rest = self.attempt.boinc.as_mut().is_none_or(App::listen);
                    if is_at_rest && copy_at.is_some_and(|due| due <= Instant::now()) {
                        let copied = self.copy().await?;
                        let pause = |period: Duration| if copied { period } else { period.min(COPY_RETRY) };
                        copy_at = copy_every.map(|period| Instant::now() + pause(period));
                    }
                }
            }
        }
    }

    async fn take_stance(&mut self, stance: Stance) -> io::Result<()> {
        self.stance = stance;
        let order = match stance {
            Stance::Vacate(_) => return self.stop(Stop::Owner, Instant::now()).await,
            Stance::Pause(_) => {
                self.paused_at.get_or_insert_with(Instant::now);
                Order::Freeze
            }
            Stance::Work => {
                self.end_pause();
                Order::Thaw
            }
        };
        self.confirm(&order).await.map(drop)
    }

    fn end_pause(&mut self) {
        self.attempt.began += self.paused_at.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    /// Acts on a notice, and passes on the answer to a freeze or thaw.
    fn take(&mut self, notice: Notice) -> Option<bool> {
        match notice {
            Notice::Still(still) => return Some(still),
            Notice::Latest(streams) => self.show(streams),
            Notice::NotStarted { errno, message } => {
                self.outcome = Some(Watched::NotStarted { errno, message })
            }
            Notice::MainExited => {
                // A wrapper script dies of a stop at once, while the real program is still saving.
                self.exited_at = Some(Instant::now());
                self.kill_at.get_or_insert(Instant::now() + HOLD);
            }
            Notice::Gone(remains) => {
                let exited_at = self.exited_at.unwrap_or_else(Instant::now);
                // It may have ended by itself before the kill.
                self.outcome = Some(match self.doom.take().filter(|_| remains.killed) {
                    Some(ending) => Watched::Killed(remains, ending),
                    None => Watched::Ended { remains, exited_at, asked: self.asked },
                });
            }
        }
        None
    }

    fn show(&mut self, streams: Streams) {
        let progress = self.attempt.progress();
        let news = Some((streams.stdout.written(), streams.stderr.written(), progress));
        if std::mem::replace(&mut self.shown, news) != news {
            let started = Event::started(self.attempt.lease.attempt);
            let event = Event { streams: Some(streams), progress, ..started };
            self.attempt.worker.outbox.post(event, Vec::new());
        }
    }

    fn kill(&mut self, ending: Ending) {
        (self.doom, self.kill_at) = (Some(ending), Some(Instant::now()));
    }

    async fn weigh(&mut self) -> io::Result<()> {
        let (census, keeper) = (self.attempt.worker.census.clone(), self.keeper.pid);
        let limit = self.attempt.spec.needs.memory.unwrap_or_default();
        if let Some(used) = blocking(move || Ok(census.excess(keeper, limit))).await? {
            let used = Size::mebibytes(used.0.div_ceil(1 << 20));
            let reason = format!("it used {used} of memory, over its `needs.memory` of {limit}");
            self.kill(Ending::Failed { reason });
        }
        Ok(())
    }

    async fn stop(&mut self, why: Stop, since: Instant) -> io::Result<()> {
        self.asked = Some(why);
        self.kill_at = Some(since + self.attempt.worker.settings.grace);
        self.end_pause();
        if let Some(app) = &self.attempt.boinc {
            app.ask_to_quit();
            return self.keeper.send(&Order::Thaw).await;
        }
        let how = self.attempt.spec.checkpoint.clone().unwrap_or_default();
        self.keeper.send(&Order::Ask { signal: how.signal, target: how.signal_to }).await
    }

    /// Says whether the files were seen at rest.
    async fn copy(&mut self) -> io::Result<bool> {
        let (worker, attempt) = (self.attempt.worker, self.attempt.lease.attempt);
        // Replacing a checkpoint that is still on its way could keep any from ever arriving.
        if worker.outbox.has_unsent_save(attempt) {
            return Ok(false);
        }
        let mut copied = None;
        if self.confirm(&Order::Freeze).await? {
            copied = tokio::select! {
                copied = self.attempt.copy_checkpoint() => Some(copied),
                _ = worker.departure.begun() => None,
            };
        }
        // Slurm thaws a job when it cancels it, which may have been during the copy.
        let at_rest = self.confirm(&Order::Thaw).await? && !worker.departure.has_begun();
        match copied.filter(|_| at_rest) {
            None => return Ok(false),
            Some(Err(error)) => {
                tracing::warn!("unit {}: no checkpoint: {error}", self.attempt.lease.index)
            }
            Some(Ok(copied)) => {
                let time = self.attempt.began.elapsed();
                if let Some((save, blobs)) =
                    copied.and_then(|copied| self.attempt.changes(copied, time))
                {
                    worker
                        .outbox
                        .post(Event { save: Some(save), ..Event::started(attempt) }, blobs);
                }
            }
        }
        Ok(true)
    }

    /// Sends a freeze or thaw, and says whether the running program was still.
    async fn confirm(&mut self, order: &Order) -> io::Result<bool> {
        self.keeper.send(order).await?;
        while self.outcome.is_none() {
            let notice = self.keeper.notice().await?;
            if let Some(still) = self.take(notice) {
                return Ok(still && self.exited_at.is_none());
            }
        }
        Ok(false)
    }
}
