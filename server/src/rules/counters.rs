//! Keeps an attempt, its unit and its job's counters in step.

use gleaner_protocol::work::{COMPLETE, End, Save};
use gleaner_workunits::files::Manifest;
use gleaner_workunits::lifecycle::{Checkpoint, Ending, Finding, Run, SaveOrder, UnitState};
use gleaner_workunits::output::{Output, Streams};
use gleaner_workunits::{JobSpec, Span, VolunteerId};

use super::losses::Loss;
use super::{columns, search};
use crate::model::{Attempt, CoreTime, FailedAt, Job, Outcome, Pause, UnitRecord, millis, span};

/// When this many of a job's first units have failed and none is done, the job pauses itself.
const FIRST_UNITS: usize = 10;
/// So it does at this many failures, if they far outnumber its running units: one of the first may hang.
const MANY_FAILURES: i64 = 50;
const PLACES_KEPT: usize = 12;
/// How much less than its limit a worker may have measured for a unit that it stopped there.
const TIMING_SLACK: Span = Span::from_secs(30);
const TIMES_KEPT: usize = 16;
/// A thousand core-years: far beyond a true report, and far below what could overflow a sum.
const MOST_CORE_TIME: i64 = 1 << 45;

/// Starts a unit's next attempt.
pub fn lease(job: &mut Job, unit: &mut UnitRecord, volunteer: Option<VolunteerId>) -> Run {
    let is_in_place = job.spec.in_place;
    change(job, unit, |unit| {
        unit.tally.is_held = is_in_place;
        unit.lifecycle.lease(volunteer)
    })
}

pub fn retry(job: &mut Job, unit: &mut UnitRecord) {
    change(job, unit, |unit| {
        let before = unit.lifecycle.state();
        unit.lifecycle.retry();
        if before == UnitState::Done {
            forget_work(unit);
        } else if unit.lifecycle.state() != before {
            unit.tally.spent = Span::ZERO;
        }
    });
}

pub fn start_over(job: &mut Job, unit: &mut UnitRecord) {
    change(job, unit, |unit| {
        unit.lifecycle.start_over();
        forget_work(unit);
    });
}

fn forget_work(UnitRecord { tally, .. }: &mut UnitRecord) {
    (tally.spent, tally.losses, tally.kept, tally.peak_memory, tally.version) = Default::default();
    tally.cost = tally.cost.map(|_| Span::ZERO);
}

pub fn cancel(job: &mut Job, unit: &mut UnitRecord) {
    change(job, unit, |unit| unit.lifecycle.cancel());
}

/// For a unit whose attempt goes on in another job.
pub fn leave(job: &mut Job, unit: &mut UnitRecord, attempt: &Attempt) {
    unit.tally.is_held = false;
    change(job, unit, |unit| unit.lifecycle.end(attempt.run(Span::ZERO), &Ending::Revoked, 0));
}

pub fn give_up(job: &mut Job, unit: &mut UnitRecord, reason: String) {
    change(job, unit, |unit| unit.lifecycle.give_up(reason));
}

/// Every change to a unit goes through here, so that the job's counters cannot drift.
pub(super) fn change<T>(
    job: &mut Job,
    unit: &mut UnitRecord,
    edit: impl FnOnce(&mut UnitRecord) -> T,
) -> T {
    let before = unit.lifecycle.state();
    match job.position(unit.index).filter(|&position| !job.progress.has_row(position)) {
        Some(position) => job.progress.add_row(position),
        None => count(job, unit, -1),
    }
    let value = edit(unit);
    if unit.tally.is_held {
        unit.lifecycle.hold();
    }
    let after = unit.lifecycle.state();
    if after != before {
        let is_settled = after.is_settled();
        job.progress.settled += i64::from(is_settled);
        unit.settled = is_settled.then_some(job.progress.settled);
        unit.tally.exit_code.take_if(|_| !is_settled);
        job.progress.quiet_since.take_if(|_| is_settled || after == UnitState::Split);
    }
    if after != UnitState::Running
        && (after != UnitState::Waiting || unit.lifecycle.checkpoints().is_empty())
    {
        unit.tally.progress = 0;
    }
    count(job, unit, 1);

    let progress = &mut job.progress;
    progress.losses.follow(unit);
    let have_all_failed = progress.early_failures == FIRST_UNITS as i64
        || progress.failed >= MANY_FAILURES.max(4 * progress.running);
    let is_doubtful = after == UnitState::Failed
        && !unit.lifecycle.was_cut_short()
        && have_all_failed
        && progress.done == 0;
    if is_doubtful && !std::mem::replace(&mut progress.was_doubted, true) {
        progress.pause.get_or_insert(Pause::FirstUnitsFailed);
    }
    value
}

/// Counts a unit in, or with a `sign` of -1 out.
pub(super) fn count(job: &mut Job, unit: &UnitRecord, sign: i64) {
    let (position, Job { spec, metadata, progress, .. }) = (job.position(unit.index), job);
    match unit.lifecycle.state() {
        UnitState::Waiting => {
            progress.resumable += sign * i64::from(!unit.lifecycle.checkpoints().is_empty());
            progress.unconfirmed += sign * i64::from(unit.lifecycle.has_votes());
        }
        UnitState::Running => progress.running += sign,
        UnitState::Done => progress.done += sign,
        UnitState::Cancelled => progress.dropped += sign,
        UnitState::Split => {}
        UnitState::Failed => {
            progress.failed += sign;
            let mut first = spec.split.indices(0, progress.total).take(FIRST_UNITS);
            progress.early_failures += sign * i64::from(first.any(|index| index == unit.index));
        }
    }
    if let Some(position) = position {
        progress.tiles.count(position, progress.places(), unit.lifecycle.state(), sign);
    }
    progress.search.count(metadata.space, unit, sign);
    progress.bytes +=
        sign * unit.lifecycle.trusted_blobs().map(|(_, size)| size.cast_signed()).sum::<i64>();
    progress.partial += sign * i64::from(unit.tally.progress);
    if let Some(code) = unit.tally.exit_code {
        *progress.exit_codes.entry(code).or_default() += sign;
        progress.exit_codes.retain(|_, count| *count > 0);
    }
}

/// What an attempt has used since `before`. An open one counts as far as its latest checkpoint, and an
/// MPI job by what its cluster has allocated.
pub fn core_time(spec: &JobSpec, before: &Attempt, after: &Attempt) -> CoreTime {
    let more = |cores: u32, time: fn(&Attempt) -> Span| {
        let time = millis(time(after)) - millis(time(before));
        time.saturating_mul(cores.into()).clamp(0, MOST_CORE_TIME)
    };
    if spec.mpi.is_some() {
        let mpi = more(1, |it| it.outcome.as_ref().map_or(Span::ZERO, |it| it.end.cpu));
        return CoreTime { mpi, ..CoreTime::default() };
    }
    let cores = spec.needs.cores;
    CoreTime {
        used: more(cores, |it| it.time().max(it.kept)),
        kept: more(cores, |it| it.kept),
        mpi: 0,
    }
}

fn bytes_of(ending: &Ending) -> i64 {
    let Ending::Finished { outputs } = ending else { return 0 };
    outputs.iter().map(|file| file.size.cast_signed()).sum()
}

pub struct Entry<'a> {
    pub job: &'a mut Job,
    pub unit: &'a mut UnitRecord,
    pub attempt: &'a mut Attempt,
    /// The lease clock.
    pub tick: i64,
}

impl Entry<'_> {
    pub fn start(&mut self) {
        if std::mem::replace(&mut self.attempt.started, true) {
            return;
        }
        let (tally, life) = (&mut self.unit.tally, &self.unit.lifecycle);
        if self.attempt.resumed_from.is_none() && life.heeds(self.attempt.number) {
            (tally.kept, tally.peak_memory) = Default::default();
        }
        tally.starts += 1;
        tally.resumes += i64::from(self.attempt.resumed_from.is_some());
        if !tally.clusters.contains(&self.attempt.cluster) {
            tally.clusters.push(self.attempt.cluster.clone());
            self.job.progress.started_on.insert(self.attempt.cluster.clone());
        }
    }

    pub fn advance(&mut self, progress: u16) {
        change(self.job, self.unit, |unit| unit.tally.progress = progress.min(COMPLETE));
    }

    pub fn save(&mut self, save: Save) {
        let order = SaveOrder { attempt: self.attempt.number, sequence: save.sequence };
        let volunteer = self.attempt.volunteer();
        let checkpoint =
            Checkpoint { order, contents: save.contents, is_doubted: false, volunteer };
        self.job.progress.troubles.note_save(self.unit.index);
        if change(self.job, self.unit, |unit| unit.lifecycle.save(checkpoint)) {
            self.spend_up_to(save.time);
            self.keep_up_to(save.time);
            self.attempt.safe_tick = self.tick;
            self.job.progress.quiet_since = None;
            change(self.job, self.unit, |unit| unit.tally.losses.note_progress());
        }
    }

    fn keep_up_to(&mut self, time: Span) {
        self.cost_up_to(time);
        self.unit.tally.kept += time - self.attempt.kept;
        self.attempt.kept = time;
    }

    fn cost_up_to(&mut self, time: Span) {
        let cost = &mut self.unit.tally.cost;
        *cost = cost.map(|cost| cost + (time - self.attempt.kept));
    }

    pub fn keep_failure_files(&mut self, files: Manifest) {
        let run = self.attempt.run(Span::ZERO);
        change(self.job, self.unit, |unit| unit.lifecycle.keep_failure_files(run, files));
    }

    /// Gives the other places where it has failed. After a first failure, a peer tries the same
    /// checkpoint, since the node may be at fault.
    pub fn failed_at(&mut self, here: FailedAt, has_a_peer: bool) -> Vec<FailedAt> {
        let places = &mut self.unit.tally.failed_at;
        if places.is_empty() && has_a_peer {
            self.unit.lifecycle.trust_checkpoints();
        }
        places.retain(|earlier| !earlier.is(&here.cluster, &here.place));
        places.drain(..places.len().saturating_sub(PLACES_KEPT));
        let others = places.clone();
        places.push(here);
        others
    }

    /// Takes back the attempt's failure, which was its node's.
    pub fn excuse(&mut self) {
        if !self.job.spec.runs_once() {
            change(self.job, self.unit, |unit| unit.lifecycle.excuse(self.attempt.number));
        }
    }

    /// Counts the attempt's time toward the unit's limit. What is kept has been counted.
    fn spend_up_to(&mut self, time: Span) {
        // Each volunteer does the whole work again.
        if self.attempt.volunteer().is_some() {
            return;
        }
        self.unit.tally.spent += time - self.attempt.kept;
    }

    /// Takes back an end that was only presumed, since the worker has spoken after all.
    pub fn reopen(&mut self) {
        if let Some(Outcome { end, loss, .. }) = self.attempt.outcome.take_if(|it| it.presumed) {
            self.attempt.ended = None;
            self.count_time(&end, loss, -1);
            change(self.job, self.unit, |unit| {
                unit.tally.losses.take_back(loss);
                unit.lifecycle.found(self.attempt.number)
            });
        }
    }

    /// Ends the attempt for a worker that is not there to do so.
    pub fn presume(&mut self, ending: Ending) {
        self.presume_since(ending, self.attempt.safe_tick);
    }

    /// Ends the attempt for good, so that nothing which its worker still sends is taken.
    pub fn disown(&mut self) {
        if self.attempt.outcome.is_none() {
            self.presume(Ending::Revoked);
        }
        self.attempt.outcome.iter_mut().for_each(|outcome| outcome.presumed = false);
    }

    /// Like [`Self::presume`], for a worker that was at work until the tick `last_heard`.
    pub fn presume_since(&mut self, ending: Ending, last_heard: i64) {
        let loss = self.loss(&ending, span(last_heard - self.attempt.safe_tick));
        // In place, a late result would call off a successor that has begun to replace its files.
        let presumed = !self.job.spec.in_place;
        self.close(Outcome { end: End::new(ending, self.attempt.kept), presumed, loss });
    }

    /// `unsaved` is the time since the attempt began or last saved.
    fn loss(&self, ending: &Ending, unsaved: Span) -> Loss {
        let Attempt { started, number, .. } = *self.attempt;
        let was_wanted = self.unit.lifecycle.heeds(number)
            && self.job.spec.mpi.is_none()
            && !self.job.progress.is_cut_short();
        match ending.is_an_interruption() && started && was_wanted {
            true => Loss { time: unsaved, is_whole: !self.unit.lifecycle.was_saved_by(number) },
            false => Loss::default(),
        }
    }

    fn count_time(&mut self, end: &End, loss: Loss, sign: i64) {
        let losses = &mut self.job.progress.losses;
        let ran = end.time.max(self.attempt.kept + loss.time);
        losses.ran = losses.ran.saturating_add(sign * millis(ran));
        losses.lost = losses.lost.saturating_add(sign * millis(loss.time));
    }

    pub fn end(&mut self, end: End, streams: &Streams) {
        // Or one volunteer could fill the project's quota.
        if self.attempt.volunteer().is_none() {
            self.job.progress.bytes += streams.kept() as i64 + bytes_of(&end.ending);
        }
        let (was_done, time) = (self.unit.lifecycle.state() == UnitState::Done, end.time);
        self.reopen();
        let loss = self.loss(&end.ending, time - self.attempt.kept);
        self.close(Outcome { end, presumed: false, loss });
        if !was_done && self.unit.lifecycle.state() == UnitState::Done {
            self.keep_up_to(time);
            self.learn_from_result(&streams.stdout);
        }
    }

    /// For the attempt that the finding names, or else for any with a vote.
    pub fn review(&mut self, finding: Finding, stdout: &Output) {
        let end = self.attempt.outcome.as_ref().map(|outcome| &outcome.end);
        let is_result = matches!(self.attempt.ending(), Some(Ending::Finished { .. }));
        let is_accepted = change(self.job, self.unit, |unit| {
            let before = unit.lifecycle.state();
            unit.lifecycle.review(finding);
            let (is_news, is_done) =
                (unit.lifecycle.state() != before, unit.lifecycle.state() == UnitState::Done);
            if is_news && is_done == is_result {
                unit.tally.exit_code = end.and_then(|end| end.exit_code);
                unit.tally.witness = end.and_then(|end| end.witness);
            }
            is_news && is_done
        });
        if is_accepted {
            self.keep_up_to(self.attempt.time());
            self.job.progress.bytes +=
                stdout.kept() as i64 + self.attempt.ending().map_or(0, bytes_of);
            let unchecked = Output::default();
            self.learn_from_result(if self.job.spec.compare_stdout { stdout } else { &unchecked });
        }
    }

    fn learn_from_result(&mut self, stdout: &Output) {
        self.note_result(stdout);
        let (Job { spec, progress, .. }, outcome) = (&mut *self.job, self.attempt.outcome.as_ref());
        if outcome.is_some_and(|it| it.end.meets_stop_when(spec, stdout)) && !progress.cancelled {
            progress.stopped_by.get_or_insert(self.unit.index);
        }
    }

    fn note_result(&mut self, stdout: &Output) {
        let Job { metadata, progress, .. } = self.job;
        columns::note_fields(&mut metadata.columns, stdout);
        progress.times.push_front(self.unit.tally.kept.millis());
        progress.times.truncate(TIMES_KEPT);
        if let Some(outcome) = &self.attempt.outcome {
            progress.used.note(&outcome.end, self.unit.tally.peak_memory);
        }
    }

    /// Counts in an attempt that an earlier version of the job made for the unit.
    pub fn inherit(&mut self, streams: &Streams) {
        let (attempt, life) = (&mut *self.attempt, &self.unit.lifecycle);
        (attempt.job, attempt.index) = (self.job.id, self.unit.index);
        self.job.progress.started_on.extend(attempt.started.then(|| attempt.cluster.clone()));
        let (number, is_trusted) = (attempt.number, attempt.volunteer().is_none());
        let Some(Outcome { end, loss, .. }) = attempt.outcome.clone() else {
            self.unit.tally.is_held = self.job.spec.in_place;
            change(self.job, self.unit, |unit| unit.lifecycle.found(number));
            return;
        };
        self.job.progress.ended += 1;
        attempt.ended = Some(self.job.progress.ended);
        let is_its_result = life.decided_by() == Some(number) && life.state() == UnitState::Done;
        self.count_time(&end, loss, 1);
        self.job.progress.bytes += streams.kept() as i64;
        if is_its_result {
            self.job.progress.bytes += bytes_of(&end.ending);
            let (is_checked, unchecked) =
                (is_trusted || self.job.spec.compare_stdout, Output::default());
            self.note_result(if is_checked { &streams.stdout } else { &unchecked });
        }
    }

    fn close(&mut self, outcome: Outcome) {
        let End { ending, exit_code, time, cpu, peak_memory, witness, .. } = &outcome.end;
        // Work that an interruption lost is no fault of the unit's.
        let is_trusted = self.attempt.volunteer().is_none();
        let was_its_own = is_trusted
            && matches!(ending, Ending::Failed { .. } | Ending::RunAgain | Ending::Overtime);
        if was_its_own {
            self.spend_up_to(*time);
        }
        let (run, spec) = (self.attempt.run(*time), self.job.spec.clone());
        // Any time at all brings a cube nearer to its split, so no place is too short for it.
        let will_split = search::time_until_split(self.job, self.unit).is_some();
        let (loss, before) = (outcome.loss, self.unit.lifecycle.state());
        let may_have_written = (self.attempt.started || *ending == Ending::Lost)
            && !matches!(ending, Ending::Failed { .. });
        change(self.job, self.unit, |unit| {
            let is_wanted = unit.lifecycle.heeds(run.number);
            unit.tally.is_held = false;
            unit.tally.peak_memory = unit.tally.peak_memory.max(peak_memory.filter(|_| is_wanted));
            let is_excused = will_split && matches!(ending, Ending::OutOfTime { .. });
            unit.lifecycle.end(
                run,
                if is_excused { &Ending::Yielded } else { ending },
                spec.retries,
            );
            unit.tally.losses.note(loss);
            if loss.is_whole && is_trusted && !outcome.presumed && !will_split {
                unit.tally.losses.needs_more_than(loss.time);
            }
            // An update may have raised the limit at which its worker stopped it.
            let slack = if *ending == Ending::Overtime { TIMING_SLACK } else { Span::ZERO };
            let is_used_up = |&limit: &Span| unit.tally.spent + slack >= limit;
            if let Some(limit) = spec.needs.time_limit.filter(is_used_up).filter(|_| was_its_own) {
                unit.lifecycle.expire(run, limit);
            }
            if spec.runs_once() && may_have_written {
                unit.lifecycle.cut_short(run, ending);
            }
            if unit.lifecycle.state() != before && !unit.lifecycle.was_cut_short() {
                (unit.tally.exit_code, unit.tally.witness) = (*exit_code, *witness);
            }
            unit.tally.cpu += *cpu;
        });
        self.count_time(&outcome.end, loss, 1);
        match self.unit.lifecycle.state() {
            UnitState::Failed if before != UnitState::Failed => self.cost_up_to(*time),
            UnitState::Waiting if loss.is_whole && self.unit.has_lost_its_work() => {
                self.job.progress.losses.stand_back(self.unit, self.tick);
            }
            _ => {}
        }
        self.job.progress.is_hung |= is_trusted && matches!(ending, Ending::Hung { .. });
        self.job.progress.ended += 1;
        self.attempt.ended = Some(self.job.progress.ended);
        self.attempt.outcome = Some(outcome);
    }
}
