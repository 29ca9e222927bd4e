//! The life cycle of a unit, as a state machine with no I/O and no clock.

mod ending;
mod states;
#[cfg(test)]
mod tests;
mod volunteers;

use serde::{Deserialize, Serialize};

pub use self::ending::Ending;
pub use self::states::{ExitKind, JobState, UnitState};
pub use self::volunteers::Finding;
use self::volunteers::Volunteering;
use crate::checkpoint::Contents;
use crate::files::Manifest;
use crate::{Digest, Span, VolunteerId, is_default};

/// An attempt that fails within this time casts doubt on its checkpoint, or on its node.
pub const AT_ONCE: Span = Span::from_secs(30);
/// The newest checkpoint, and one to fall back on.
const CHECKPOINTS_KEPT: usize = 2;
const MAX_FALLBACKS: u32 = 4;
/// How many of a unit's failures can be put down to nodes.
const MAX_EXCUSES: u32 = 10;
const MAX_OVERRUNS: u32 = 3;
const MAX_IDLE_RERUNS: u32 = 10;
/// Losses in a row after which a unit shares no worker with another such unit, so that one unit
/// that takes workers down cannot drag the same neighbours to [`MAX_LOSSES`].
const SUSPECT_LOSSES: u32 = 3;
const MAX_LOSSES: u32 = 10;

/// Starts the reason of a unit that may not start again by itself.
const CUT_SHORT: &str = "it was stopped halfway";

/// Orders a unit's checkpoints: by attempt, then within the attempt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SaveOrder {
    pub attempt: u32,
    pub sequence: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub order: SaveOrder,
    #[serde(flatten)]
    pub contents: Contents,
    /// An attempt failed at once from it, so the one before is tried. It stays until that has
    /// worked, since the fault may lie elsewhere.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_doubted: bool,
    /// Who made it, and alone may continue from it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volunteer: Option<VolunteerId>,
}

/// What the life cycle needs to know of the attempt that ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Run {
    pub number: u32,
    pub resumed_from: Option<SaveOrder>,
    pub time: Span,
    pub volunteer: Option<VolunteerId>,
}

/// Setbacks since the unit last made progress.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Stalls {
    losses: u32,
    overruns: u32,
    idle_reruns: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unit {
    #[serde(skip_serializing_if = "is_default")]
    state: UnitState,
    /// Why it failed, or what has taken its place.
    #[serde(skip_serializing_if = "is_default")]
    reason: Option<String>,
    /// The number of its newest attempt.
    #[serde(skip_serializing_if = "is_default")]
    latest: u32,
    /// What the attempts up to this one have made is thrown away, and so is what they may yet send.
    #[serde(skip_serializing_if = "is_default")]
    void_up_to: u32,
    /// The attempt whose result or failure stands for the unit.
    #[serde(skip_serializing_if = "is_default")]
    decided_by: Option<u32>,
    /// Oldest first. The trusted ones, and then one each of the latest volunteers.
    #[serde(skip_serializing_if = "is_default")]
    checkpoints: Vec<Checkpoint>,
    #[serde(skip_serializing_if = "is_default")]
    last_save: SaveOrder,
    /// The least time worth giving it, learned from placeholders that were too short.
    #[serde(skip_serializing_if = "is_default")]
    min_time: Span,
    #[serde(skip_serializing_if = "is_default")]
    failures: u32,
    #[serde(skip_serializing_if = "is_default")]
    fallbacks: u32,
    #[serde(skip_serializing_if = "is_default")]
    excuses: u32,
    /// What its latest failed attempt left in its folder.
    #[serde(skip_serializing_if = "is_default")]
    failure_files: Manifest,
    #[serde(skip_serializing_if = "is_default")]
    stalls: Stalls,
    #[serde(skip_serializing_if = "is_default")]
    volunteering: Volunteering,
}

impl Unit {
    pub fn state(&self) -> UnitState {
        self.state
    }

    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    pub fn decided_by(&self) -> Option<u32> {
        self.decided_by
    }

    pub fn checkpoints(&self) -> &[Checkpoint] {
        &self.checkpoints
    }

    pub fn failure_files(&self) -> &Manifest {
        &self.failure_files
    }

    /// What it holds on to while it is not done, with sizes. Some may be the same.
    pub fn blobs(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.blobs_of(|_| true)
    }

    /// The same, less what volunteers have saved.
    pub fn trusted_blobs(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.blobs_of(|checkpoint| checkpoint.volunteer.is_none())
    }

    fn blobs_of(&self, which: fn(&&Checkpoint) -> bool) -> impl Iterator<Item = (Digest, u64)> {
        let saved = self.checkpoints.iter().filter(which).flat_map(|it| it.contents.blobs());
        saved.chain(self.failure_files.iter().map(|file| (file.sha256, file.size)))
    }

    pub fn latest_attempt(&self) -> u32 {
        self.latest
    }

    /// Whether a result or a checkpoint of this attempt would still count.
    pub fn heeds(&self, number: u32) -> bool {
        number > self.void_up_to && !self.state.is_closed()
    }

    pub fn was_saved_by(&self, number: u32) -> bool {
        self.last_save.attempt == number
    }

    pub fn is_void(&self, number: u32) -> bool {
        number <= self.void_up_to
    }

    pub fn has_started_over(&self) -> bool {
        self.void_up_to > 0
    }

    pub fn min_time(&self) -> Span {
        self.min_time
    }

    pub fn is_suspect(&self) -> bool {
        self.stalls.losses >= SUSPECT_LOSSES
    }

    /// Starts the next attempt, from the newest checkpoint that its worker may have.
    pub fn lease(&mut self, volunteer: Option<VolunteerId>) -> Run {
        self.state = UnitState::Running;
        self.latest += 1;
        let resumed_from = self.checkpoints_for(volunteer).last().map(|it| it.order);
        Run { number: self.latest, resumed_from, time: Span::ZERO, volunteer }
    }

    /// Keeps a checkpoint, even a late one, unless a newer one was saved. Says whether it is progress.
    pub fn save(&mut self, checkpoint: Checkpoint) -> bool {
        if checkpoint.order <= self.last_save || !self.heeds(checkpoint.order.attempt) {
            return false;
        }
        let newest = self.checkpoints_for(checkpoint.volunteer).last();
        let same = newest.filter(|it| it.contents.is_as_far_as(&checkpoint.contents));
        if let Some(order) = same.map(|it| it.order) {
            let is_own =
                |it: &&mut Checkpoint| it.order == order && it.volunteer == checkpoint.volunteer;
            if let Some(own) = self.checkpoints.iter_mut().find(is_own) {
                own.contents = checkpoint.contents;
            }
            return false;
        }
        self.last_save = checkpoint.order;
        if checkpoint.volunteer.is_some() {
            self.save_for_a_volunteer(checkpoint);
            return true;
        }
        self.stalls = Stalls::default();
        self.checkpoints.retain(|it| it.volunteer.is_none() && !it.is_doubted);
        self.checkpoints.push(checkpoint);
        self.checkpoints.drain(..self.checkpoints.len().saturating_sub(CHECKPOINTS_KEPT));
        true
    }

    /// The worker of a lost attempt is heard from again. Says whether it gets its lease back.
    pub fn found(&mut self, number: u32) -> bool {
        self.stalls.losses = self.stalls.losses.saturating_sub(1);
        let unclaimed = self.waits_after(number);
        if unclaimed {
            self.state = UnitState::Running;
        }
        unclaimed
    }

    /// Whether it waits, and this attempt was its last.
    pub fn waits_after(&self, number: u32) -> bool {
        self.state == UnitState::Waiting && self.latest == number && self.heeds(number)
    }

    pub fn end(&mut self, run: Run, ending: &Ending, retries: u32) {
        let current = self.state == UnitState::Running && self.latest == run.number;
        let progressed = self.was_saved_by(run.number);
        match ending {
            _ if self.is_void(run.number) && current => self.state = UnitState::Waiting,
            _ if self.is_void(run.number) => {}
            _ if run.volunteer.is_some() => self.end_for_a_volunteer(run, ending),
            Ending::Finished { .. } if !self.state.is_closed() => self.finish(run),
            _ if !current => {}
            Ending::Failed { reason } => self.retry_or_fail(run, reason, retries),
            Ending::Abandoned { reason } => self.wait_or_fail(run, true, || reason.clone()),
            Ending::Hung { .. } => self.wait_or_fail(run, true, || ending.to_string()),
            Ending::Lost => {
                self.stalls.losses += 1;
                self.wait_or_fail(run, self.stalls.losses >= MAX_LOSSES, || {
                    format!("its worker vanished {MAX_LOSSES} times in a row while it ran")
                });
            }
            Ending::OutOfTime { longest } if !progressed => {
                self.min_time = self.min_time.max((run.time.duration() * 2).into());
                self.stalls.overruns += u32::from(*longest);
                self.wait_or_fail(run, self.stalls.overruns >= MAX_OVERRUNS, || {
                    format!(
                        "it outlasted the longest placeholder {MAX_OVERRUNS} times with no new \
                         checkpoint; make it checkpoint, or raise `max_placeholder_time`"
                    )
                });
            }
            Ending::RunAgain if !progressed => {
                self.stalls.idle_reruns += 1;
                self.wait_or_fail(run, self.stalls.idle_reruns >= MAX_IDLE_RERUNS, || {
                    format!(
                        "it ended {MAX_IDLE_RERUNS} times with no new checkpoint, and with exit \
                         code 75 or without the file of `done_when` or of `boinc_finish`"
                    )
                });
            }
            _ => self.state = UnitState::Waiting,
        }
    }

    /// Fails a unit that waits after this attempt, but has no time left for another.
    pub fn expire(&mut self, run: Run, limit: Span) {
        if self.waits_after(run.number) {
            self.wait_or_fail(run, true, || format!("it reached its `time_limit` of {limit}"));
        }
    }

    /// Fails a unit that waits after this attempt, but whose files nobody has said it can bear.
    pub fn cut_short(&mut self, run: Run, ending: &Ending) {
        let how =
            if *ending == Ending::Yielded { "interrupted".into() } else { ending.to_string() };
        if self.waits_after(run.number) {
            self.wait_or_fail(run, true, || {
                format!("{CUT_SHORT} ({how}), in place; look at its files, and then `retry` it")
            });
        }
    }

    pub fn was_cut_short(&self) -> bool {
        self.reason().is_some_and(|reason| reason.starts_with(CUT_SHORT))
    }

    /// Keeps a unit from another attempt while its last may still be at work in place.
    pub fn hold(&mut self) {
        if self.state == UnitState::Waiting {
            self.state = UnitState::Running;
        }
    }

    /// Fails a waiting unit that has nowhere to run.
    pub fn give_up(&mut self, reason: String) {
        if self.state == UnitState::Waiting {
            self.wait_or_fail(Run { number: self.latest, ..Run::default() }, true, || reason);
        }
    }

    /// Gives a failed or cancelled unit a fresh start, from its newest checkpoint. One that is done
    /// starts from the beginning.
    pub fn retry(&mut self) {
        match self.state {
            UnitState::Done => self.start_over(),
            UnitState::Failed | UnitState::Cancelled => {
                let Self { latest, void_up_to, checkpoints, last_save, failure_files, .. } =
                    std::mem::take(self);
                let fresh = Self::default();
                *self = Self { latest, void_up_to, checkpoints, last_save, failure_files, ..fresh };
                self.trust_checkpoints();
            }
            UnitState::Waiting | UnitState::Running | UnitState::Split => {}
        }
    }

    /// Forgets all that its attempts have made. A cancelled unit stays so.
    pub fn start_over(&mut self) {
        let state = match self.state {
            UnitState::Split => return,
            UnitState::Cancelled => UnitState::Cancelled,
            _ => UnitState::Waiting,
        };
        *self = Self { state, latest: self.latest, void_up_to: self.latest, ..Self::default() };
    }

    /// What a new version of its job takes over: its result or its split, or else its checkpoints.
    /// `waits_for_a_word`: only a retry may start it again.
    #[must_use]
    pub fn inherited(&self, waits_for_a_word: bool) -> Self {
        let Self { state, latest, void_up_to, decided_by, last_save, .. } = *self;
        let mut heir = Self { latest, void_up_to, last_save, ..Self::default() };
        match state {
            UnitState::Done => (heir.state, heir.decided_by) = (state, decided_by),
            UnitState::Failed | UnitState::Cancelled if waits_for_a_word => {
                (heir.state, heir.decided_by, heir.reason) =
                    (state, decided_by, self.reason.clone());
            }
            UnitState::Split => heir.split("it was split into smaller cubes".into()),
            _ => {
                let trusted = self.checkpoints.iter().filter(|it| it.volunteer.is_none());
                heir.checkpoints = trusted.cloned().collect();
                heir.trust_checkpoints();
            }
        }
        heir
    }

    /// It keeps its checkpoints, for a retry.
    pub fn cancel(&mut self) {
        if !self.state.is_closed() {
            (self.state, self.decided_by, self.reason) = (UnitState::Cancelled, None, None);
        }
    }

    pub fn split(&mut self, reason: String) {
        let (state, reason) = (UnitState::Split, Some(reason));
        *self = Self { state, reason, latest: self.latest, ..Self::default() };
    }

    /// Takes back the failure of an attempt, since its node was at fault.
    pub fn excuse(&mut self, number: u32) {
        if !self.heeds(number) || self.excuses >= MAX_EXCUSES {
            return;
        }
        (self.excuses, self.failures) = (self.excuses + 1, self.failures.saturating_sub(1));
        self.trust_checkpoints();
        if self.state == UnitState::Failed && self.decided_by == Some(number) {
            (self.state, self.decided_by, self.reason) = (UnitState::Waiting, None, None);
        }
    }

    pub fn trust_checkpoints(&mut self) {
        self.checkpoints.iter_mut().for_each(|checkpoint| checkpoint.is_doubted = false);
    }

    pub fn keep_failure_files(&mut self, run: Run, files: Manifest) {
        if self.latest == run.number && self.heeds(run.number) && run.volunteer.is_none() {
            self.failure_files = files;
        }
    }

    fn finish(&mut self, run: Run) {
        self.state = UnitState::Done;
        self.decided_by = Some(run.number);
        self.reason = None;
        self.checkpoints.clear();
        self.failure_files.clear();
    }

    fn retry_or_fail(&mut self, run: Run, reason: &str, retries: u32) {
        let at_once = run.time < AT_ONCE && !self.was_saved_by(run.number);
        let doubted = run.resumed_from.filter(|_| at_once);
        for checkpoint in &mut self.checkpoints {
            checkpoint.is_doubted |= Some(checkpoint.order) == doubted;
        }
        if run.resumed_from.is_none() {
            // It fails from the beginning too, so no checkpoint was at fault.
            self.trust_checkpoints();
        }
        // Bounded, or a program that can save but never resume would go round for ever.
        if doubted.is_some() && self.fallbacks < MAX_FALLBACKS {
            self.fallbacks += 1;
        } else {
            self.failures += 1;
        }
        self.wait_or_fail(run, self.failures > retries, || reason.to_owned());
    }

    fn wait_or_fail(&mut self, run: Run, fail: bool, reason: impl FnOnce() -> String) {
        if fail {
            self.state = UnitState::Failed;
            self.decided_by = Some(run.number);
            self.reason = Some(reason());
        } else {
            self.state = UnitState::Waiting;
        }
    }
}
