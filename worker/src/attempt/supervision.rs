//! Watches a running program: copies its checkpoints, passes on its output, holds it to its limits,
//! and stops it.

use std::io;
use std::time::Duration;

use gleaner_protocol::work::Event;
use gleaner_transport::blocking;
use gleaner_workunits::Size;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Streams;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::Attempt;
use super::saving::Occasion;
use super::stragglers::{self, Stragglers};
use crate::boinc::app::App;
use crate::fence::{self, Fence};
use crate::keeper::{Keeper, KeeperCommand, Launch, Notice, ProcessTree, Termination};
use crate::memory::{self, Limit};
use crate::when_idle::{self, ExtraGrace, RunMode};

/// A unit that ends sooner reports its start with its end.
const FIRST_PEEK: Duration = Duration::from_millis(200);
const PEEK_EVERY: Duration = Duration::from_secs(3);
/// How soon a copy that could not be taken is tried again.
const COPY_RETRY: Duration = Duration::from_secs(5);
/// How often the processes that a program has left behind are looked at, and for how long.
const STRAGGLER_LOOKS: Duration = Duration::from_secs(2);
const STRAGGLER_TIME: Duration = Duration::from_secs(30);

/// Why the worker asks a program to save and exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Shutdown,
    Recall,
    TimeLimit,
    /// It runs in place, and the server has not answered for too long.
    Fence,
    /// The owner of the machine needs it.
    Owner,
}

pub enum Watched {
    NotStarted { errno: Option<i32>, message: String },
    Ended(Ended),
    Killed(Termination, Ending),
}

pub struct Ended {
    pub termination: Termination,
    pub exited_at: Instant,
    pub asked: Option<Stop>,
    /// The name of a process that it left behind, and that was killed at its work.
    pub straggler: Option<String>,
}

pub struct Supervision<'a, 'b> {
    attempt: &'a mut Attempt<'b>,
    keeper: &'a mut Keeper,
    /// When the main process exited.
    exited_at: Option<Instant>,
    /// What it left behind, as last seen, and when to look again.
    stragglers: Option<Stragglers>,
    look_at: Option<Instant>,
    straggler: Option<String>,
    kill_at: Option<Instant>,
    extra_grace: Option<ExtraGrace>,
    asked: Option<Stop>,
    mode: RunMode,
    paused_at: Option<Instant>,
    /// Why it is killed with no chance to save.
    kill_reason: Option<Ending>,
    /// How much of the output has been passed on, and what progress.
    shown: Option<(u64, u64, Option<u16>)>,
    /// Of its processes together, as far as it was seen.
    peak_memory: Size,
    /// Only in place and in a placeholder.
    deadlines: Option<watch::Receiver<Duration>>,
    /// The one that its keeper has.
    deadline: Option<Duration>,
    /// What its keeper has seen of its output, until that is passed on.
    latest: Option<Streams>,
    outcome: Option<Watched>,
}

async fn next(deadlines: &mut Option<watch::Receiver<Duration>>) -> Duration {
    if let Some(deadlines) = deadlines
        && deadlines.changed().await.is_ok()
    {
        return *deadlines.borrow_and_update();
    }
    std::future::pending().await
}

async fn at(instant: Option<Instant>) {
    match instant {
        Some(instant) => sleep_until(instant).await,
        None => std::future::pending().await,
    }
}

impl<'a, 'b> Supervision<'a, 'b> {
    pub(super) fn new(attempt: &'a mut Attempt<'b>, keeper: &'a mut Keeper) -> Self {
        let fence = attempt.worker.fence.as_ref().filter(|_| attempt.spec.in_place);
        let mut deadlines = fence.map(Fence::deadlines);
        Self {
            deadline: deadlines.as_mut().map(|it| *it.borrow_and_update()),
            deadlines,
            latest: None,
            attempt,
            keeper,
            exited_at: None,
            stragglers: None,
            look_at: None,
            straggler: None,
            kill_at: None,
            extra_grace: None,
            asked: None,
            mode: RunMode::Work,
            paused_at: None,
            kill_reason: None,
            shown: None,
            peak_memory: Size(0),
            outcome: None,
        }
    }

    /// Returns when the whole process tree is gone. In a series, only the first has `launches`.
    pub async fn run(mut self, mut launches: Vec<Launch>) -> io::Result<Watched> {
        if let Some(own) = launches.first_mut() {
            own.deadline = self.deadline;
            self.keeper.send(&KeeperCommand::Launch(launches)).await?;
        }
        let Attempt { worker, spec, lease, .. } = *self.attempt;
        let cancellation = self.attempt.cancellation.clone();
        let has_neighbours =
            worker.settings.placeholder.as_ref().is_some_and(|it| it.has_neighbours);
        let is_limited = spec.needs.memory.is_some() || has_neighbours;
        let next_memory_check = || is_limited.then(|| Instant::now() + memory::LOOK_EVERY);
        let mut memory_check_at = next_memory_check();
        let copy_every = spec.checkpointing().map(|it| it.copy_every.duration());
        let mut copy_at = copy_every.map(|period| Instant::now() + period);
        let mut peek_at = Instant::now() + FIRST_PEEK;
        loop {
            if let Some(outcome) = self.outcome.take() {
                self.end_pause();
                return Ok(outcome);
            }
            if let Some(streams) = self.latest.take() {
                self.show(self.attempt.with_logs(streams, false).await);
            }
            let left = self.deadline.map(|it| it.saturating_sub(fence::uptime()));
            let fence_at = left.and_then(|left| {
                Instant::now().checked_add(left.saturating_sub(worker.settings.grace))
            });
            let goes_on =
                self.asked.is_none() && self.kill_reason.is_none() && self.exited_at.is_none();
            let undisturbed = goes_on && self.paused_at.is_none();
            let time_up = lease.time_left.map(|left| self.attempt.began + left.duration());
            let split_at = lease.split_after.map(|left| self.attempt.began + left.duration());
            let listen_at = self.attempt.boinc.as_ref().map(App::next_listening);
            tokio::select! {
                biased;
                notice = self.keeper.notice() => drop(self.take(notice?)),
                () = at(self.kill_at) => self.end_grace().await?,
                leave = worker.shutdown.begun(), if self.asked.is_none() => {
                    self.stop(Stop::Shutdown, leave.at).await?;
                }
                deadline = next(&mut self.deadlines) => {
                    self.keeper.send(&KeeperCommand::Postpone(deadline)).await?;
                    // It may have come too late.
                    self.deadline = self.deadline.map(|old| if fence::uptime() < old { deadline } else { old });
                }
                () = at(fence_at), if goes_on => self.stop(Stop::Fence, Instant::now()).await?,
                () = at(self.look_at), if self.kill_at.is_none() => self.look_at_stragglers().await?,
                // A program that has exited may have a result, which is worth keeping.
                () = cancellation.revoked.cancelled(), if self.kill_reason.is_none() && self.exited_at.is_none() => {
                    self.kill(Ending::Revoked);
                }
                () = at(split_at), if undisturbed => self.kill(Ending::Split { branching: Default::default() }),
                () = at(time_up), if undisturbed => self.stop(Stop::TimeLimit, Instant::now()).await?,
                () = cancellation.recalled.cancelled(), if goes_on && copy_every.is_some() => {
                    self.stop(Stop::Recall, Instant::now()).await?;
                }
                mode = when_idle::change(&worker.mode, self.mode), if goes_on => {
                    self.enter_mode(mode).await?;
                }
                () = at(memory_check_at), if undisturbed => {
                    self.check_memory().await?;
                    memory_check_at = next_memory_check();
                }
                () = sleep_until(peek_at), if undisturbed => {
                    self.look().await?;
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

    async fn enter_mode(&mut self, mode: RunMode) -> io::Result<()> {
        self.mode = mode;
        let command = match mode {
            RunMode::Vacate(_) => return self.stop(Stop::Owner, Instant::now()).await,
            RunMode::Pause(_) => {
                self.paused_at.get_or_insert_with(Instant::now);
                KeeperCommand::Freeze
            }
            RunMode::Work => {
                self.end_pause();
                KeeperCommand::Thaw
            }
        };
        self.confirm(&command).await.map(drop)
    }

    fn end_pause(&mut self) {
        let pause = self.paused_at.take().map_or(Duration::ZERO, |since| since.elapsed());
        self.attempt.began += pause;
        self.attempt.paused += pause;
    }

    /// Acts on a notice, and passes on the answer to a freeze or thaw.
    fn take(&mut self, notice: Notice) -> Option<bool> {
        match notice {
            Notice::Still(still) => return Some(still),
            Notice::Latest(streams) => self.latest = Some(streams),
            Notice::Isolated(_) | Notice::Withdrawn => {}
            Notice::NotStarted { errno, message } => {
                self.outcome = Some(Watched::NotStarted { errno, message })
            }
            Notice::MainExited => {
                // A wrapper script dies of a stop at once, while the real program is still saving.
                (self.exited_at, self.look_at) = (Some(Instant::now()), Some(Instant::now()));
            }
            Notice::Gone(mut termination) => {
                termination.peak_memory = termination.peak_memory.max(self.peak_memory);
                let exited_at = self.exited_at.unwrap_or_else(Instant::now);
                // In a series, or if it was suspended, the worker may ask before it hears of an exit.
                let ended_by_itself = |why: Stop| match &self.attempt.boinc {
                    Some(app) => why == Stop::TimeLimit && app.finish_status().is_some(),
                    None => !termination.was_asked,
                };
                let asked = self.asked.filter(|&why| !ended_by_itself(why));
                let is_fenced =
                    termination.killed && self.deadline.is_some_and(|it| fence::uptime() >= it);
                let asked = asked.or(is_fenced.then_some(Stop::Fence));
                let straggler = self.straggler.take().filter(|_| termination.killed);
                // It may have ended by itself before the kill.
                self.outcome = Some(match self.kill_reason.take().filter(|_| termination.killed) {
                    Some(ending) => Watched::Killed(termination, ending),
                    None => Watched::Ended(Ended { termination, exited_at, asked, straggler }),
                });
            }
        }
        None
    }

    /// Asks for its latest output. The first look, which short units get too, costs no scan of `/proc`.
    async fn look(&mut self) -> io::Result<()> {
        if self.shown.is_some() {
            let (monitor, keeper, peak) =
                (self.attempt.worker.memory_monitor.clone(), self.keeper.pid, self.peak_memory);
            self.peak_memory =
                blocking(move || Ok(monitor.new_peak(keeper, peak))).await?.unwrap_or(peak);
        }
        self.keeper.send(&KeeperCommand::Peek).await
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
        (self.kill_reason, self.kill_at) = (Some(ending), Some(Instant::now()));
    }

    /// Kills them once they are idle, or have had their time.
    async fn look_at_stragglers(&mut self) -> io::Result<()> {
        let (keeper, patterns) = (self.keeper.pid, self.attempt.invocation.outputs.clone());
        let (folder, place) = (self.attempt.folder.clone(), self.attempt.place.clone());
        let has_files =
            !patterns.is_empty() || self.attempt.spec.checkpointing().is_some() || place.is_some();
        let has_files = has_files && self.attempt.task.is_none();
        let look = blocking(move || {
            let paths = |pattern| match &place {
                Some(place) => place.matches(pattern).unwrap_or_default(),
                None => folder
                    .outputs(pattern)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|it| folder.path().join(it))
                    .collect(),
            };
            let outputs = patterns.iter().flat_map(paths).flat_map(|path| path.canonicalize());
            Ok((stragglers::below(keeper), Vec::from_iter(outputs)))
        });
        let (now, outputs) = look.await?;
        self.look_at = Some(Instant::now() + STRAGGLER_LOOKS);
        if let Some(before) = self.stragglers.replace(now.clone()) {
            self.straggler = stragglers::at_work(&before, &now, has_files.then_some(&outputs))
                .map(str::to_owned);
            let is_late = self.exited_at.is_some_and(|exit| exit.elapsed() > STRAGGLER_TIME);
            if self.straggler.is_none() || is_late {
                self.kill_at = Some(Instant::now());
            }
        }
        Ok(())
    }

    async fn check_memory(&mut self) -> io::Result<()> {
        let Attempt { worker, spec, .. } = *self.attempt;
        let (monitor, keeper) = (worker.memory_monitor.clone(), self.keeper.pid);
        let limit = Limit::new(&spec.needs, &worker.settings.allocation);
        if let Some(used) = blocking(move || Ok(monitor.excess(keeper, limit))).await? {
            self.peak_memory = self.peak_memory.max(used);
            self.kill(limit.ending(used));
        }
        Ok(())
    }

    async fn stop(&mut self, why: Stop, since: Instant) -> io::Result<()> {
        self.asked = Some(why);
        let (settings, keeper) = (&self.attempt.worker.settings, self.keeper.pid);
        let grace = settings.grace;
        self.kill_at = Some(since + grace);
        if settings.idle_settings.is_some() && self.attempt.spec.checkpointing().is_some() {
            self.extra_grace = Some(blocking(move || Ok(ExtraGrace::begin(keeper, grace))).await?);
        }
        self.end_pause();
        if let Some(app) = &self.attempt.boinc {
            app.ask_to_quit();
            return self.keeper.send(&KeeperCommand::Thaw).await;
        }
        let how = self.attempt.spec.checkpoint.clone().unwrap_or_default();
        self.keeper.send(&KeeperCommand::Ask { signal: how.signal, target: how.signal_to }).await
    }

    async fn end_grace(&mut self) -> io::Result<()> {
        let may_save = self.kill_reason.is_none() && !self.attempt.worker.shutdown.has_begun();
        if let Some(extra) = self.extra_grace.filter(|_| may_save)
            && blocking(move || Ok(extra.lasts())).await?
        {
            self.kill_at = Some(Instant::now() + memory::LOOK_EVERY);
            return Ok(());
        }
        (self.kill_at, self.look_at) = (None, None);
        self.keeper.send(&KeeperCommand::Kill).await
    }

    /// Says whether the files were seen at rest.
    async fn copy(&mut self) -> io::Result<bool> {
        let (worker, attempt) = (self.attempt.worker, self.attempt.lease.attempt);
        // Replacing a checkpoint that is still on its way could keep any from ever arriving.
        if worker.outbox.has_unsent_save(attempt) {
            return Ok(false);
        }
        let mut copied = None;
        if self.confirm(&KeeperCommand::Freeze).await? {
            let keeper = self.keeper.pid;
            let mapped = blocking(move || Ok(ProcessTree::scan().mapped_files(keeper))).await?;
            copied = tokio::select! {
                copied = self.attempt.copy_checkpoint(Occasion::Periodic { mapped }) => Some(copied),
                _ = worker.shutdown.begun() => None,
            };
        }
        // Slurm thaws a job when it cancels it, which may have been during the copy.
        let at_rest = self.confirm(&KeeperCommand::Thaw).await? && !worker.shutdown.has_begun();
        let Some(copied) = copied.filter(|_| at_rest) else { return Ok(false) };
        let (mut event, time) = (Event::started(attempt), self.attempt.began.elapsed());
        let blobs = self.attempt.tell_of(copied, time, &mut event);
        if event.save.is_some() || !event.troubles.is_empty() {
            worker.outbox.post(event, blobs);
        }
        Ok(true)
    }

    /// Sends a freeze or thaw, and says whether the running program was still.
    async fn confirm(&mut self, command: &KeeperCommand) -> io::Result<bool> {
        self.keeper.send(command).await?;
        while self.outcome.is_none() {
            let notice = self.keeper.notice().await?;
            if let Some(still) = self.take(notice) {
                return Ok(still && self.exited_at.is_none());
            }
        }
        Ok(false)
    }
}
