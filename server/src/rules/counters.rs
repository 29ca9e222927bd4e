//! Keeps an attempt, its unit and its job's counters in step.

use gleaner_protocol::work::{COMPLETE, End, Save};
use gleaner_workunits::files::Manifest;
use gleaner_workunits::lifecycle::{Checkpoint, Ending, Finding, Run, SaveOrder, UnitState};
use gleaner_workunits::output::{Output, Streams};
use gleaner_workunits::{JobSpec, Span, VolunteerId};

use super::columns;
use crate::model::{Attempt, CoreTime, FailedAt, Job, Outcome, Pause, UnitRecord, millis, span};

/// When this many of a job's first units have failed and none is done, the job pauses itself.
const FIRST_UNITS: usize = 10;
/// So it does at this many failures, if they far outnumber its running units: one of the first may hang.
const MANY_FAILURES: i64 = 50;
const PLACES_KEPT: usize = 12;
const TIMES_KEPT: usize = 16;
/// A thousand core-years: far beyond a true report, and far below what could overflow a sum.
const MOST_CORE_TIME: i64 = 1 << 45;

/// Starts a unit's next attempt.
pub fn lease(job: &mut Job, unit: &mut UnitRecord, volunteer: Option<VolunteerId>) -> Run {
    change(job, unit, |unit| unit.lifecycle.lease(volunteer))
}

pub fn retry(job: &mut Job, unit: &mut UnitRecord) {
    change(job, unit, |unit| {
        unit.lifecycle.retry();
        unit.tally.spent = Span::ZERO;
    });
}

pub fn give_up(job: &mut Job, unit: &mut UnitRecord, reason: String) {
    change(job, unit, |unit| unit.lifecycle.give_up(reason));
}

/// Every change to a unit goes through here, so that the job's counters cannot drift.
fn change<T>(job: &mut Job, unit: &mut UnitRecord, edit: impl FnOnce(&mut UnitRecord) -> T) -> T {
    let before = unit.lifecycle.state();
    count(job, unit, -1);
    let value = edit(unit);
    let after = unit.lifecycle.state();
    if after != before {
        let is_settled = after.is_settled();
        job.progress.settled += i64::from(is_settled);
        unit.settled = is_settled.then_some(job.progress.settled);
        unit.tally.exit_code.take_if(|_| !is_settled);
    }
    if after != UnitState::Running
        && (unit.settled.is_some() || unit.lifecycle.checkpoints().is_empty())
    {
        unit.tally.progress = 0;
    }
    count(job, unit, 1);

    let progress = &mut job.progress;
    let have_all_failed = progress.early_failures == FIRST_UNITS as i64
        || progress.failed >= MANY_FAILURES.max(4 * progress.running);
    let is_doubtful = after == UnitState::Failed && have_all_failed && progress.done == 0;
    if is_doubtful && !std::mem::replace(&mut progress.was_doubted, true) {
        progress.pause.get_or_insert(Pause::FirstUnitsFailed);
    }
    value
}

fn count(Job { spec, progress, .. }: &mut Job, unit: &UnitRecord, sign: i64) {
    match unit.lifecycle.state() {
        UnitState::Waiting => {
            progress.resumable += sign * i64::from(!unit.lifecycle.checkpoints().is_empty());
            progress.unconfirmed += sign * i64::from(unit.lifecycle.has_votes());
        }
        UnitState::Running => progress.running += sign,
        UnitState::Done => progress.done += sign,
        UnitState::Failed => {
            progress.failed += sign;
            let mut first = spec.split.indices(0, progress.total).take(FIRST_UNITS);
            progress.early_failures += sign * i64::from(first.any(|index| index == unit.index));
        }
    }
    if let Some(position) = spec
        .split
        .position(unit.index, progress.total)
        .filter(|_| unit.lifecycle.latest_attempt() > 0)
    {
        progress.tiles.count(position, progress.total, unit.lifecycle.state(), sign);
    }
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
}

impl Entry<'_> {
    pub fn start(&mut self) {
        if std::mem::replace(&mut self.attempt.started, true) {
            return;
        }
        let tally = &mut self.unit.tally;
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

    pub fn save(&mut self, save: Save, tick: i64) {
        let order = SaveOrder { attempt: self.attempt.number, sequence: save.sequence };
        let volunteer = self.attempt.volunteer();
        let checkpoint =
            Checkpoint { order, contents: save.contents, is_doubted: false, volunteer };
        self.job.progress.troubles.note_save(self.unit.index);
        if change(self.job, self.unit, |unit| unit.lifecycle.save(checkpoint)) {
            self.spend_up_to(save.time);
            self.attempt.kept = save.time;
            self.attempt.safe_tick = tick;
        }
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
        change(self.job, self.unit, |unit| unit.lifecycle.excuse(self.attempt.number));
    }

    /// Counts the attempt's time toward the unit's limit. What is kept has been counted.
    fn spend_up_to(&mut self, time: Span) {
        // Each volunteer does the whole work again.
        if self.attempt.volunteer().is_some() {
            return;
        }
        let more = (millis(time) - millis(self.attempt.kept)).max(0);
        self.unit.tally.spent = span(millis(self.unit.tally.spent) + more);
    }

    /// Takes back an end that was only presumed, since the worker has spoken after all.
    pub fn reopen(&mut self) {
        if self.attempt.outcome.take_if(|outcome| outcome.presumed).is_some() {
            self.attempt.ended = None;
            change(self.job, self.unit, |unit| unit.lifecycle.found(self.attempt.number));
        }
    }

    /// Ends the attempt for a worker that is not there to do so.
    pub fn presume(&mut self, ending: Ending) {
        self.close(Outcome { end: End::new(ending, self.attempt.kept), presumed: true });
    }

    pub fn end(&mut self, end: End, streams: &Streams) {
        // Or one volunteer could fill the project's quota.
        if self.attempt.volunteer().is_none() {
            self.job.progress.bytes += streams.kept() as i64 + bytes_of(&end.ending);
        }
        let (was_done, time) = (self.unit.lifecycle.state() == UnitState::Done, end.time);
        self.reopen();
        self.close(Outcome { end, presumed: false });
        if !was_done && self.unit.lifecycle.state() == UnitState::Done {
            self.attempt.kept = time;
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
            }
            is_news && is_done
        });
        if is_accepted {
            self.attempt.kept = self.attempt.time();
            self.job.progress.bytes +=
                stdout.kept() as i64 + self.attempt.ending().map_or(0, bytes_of);
            let unchecked = Output::default();
            self.learn_from_result(if self.job.spec.compare_stdout { stdout } else { &unchecked });
        }
    }

    fn learn_from_result(&mut self, stdout: &Output) {
        let Job { spec, metadata, progress, .. } = self.job;
        columns::note_fields(&mut metadata.columns, stdout);
        progress.times.push_front(self.attempt.kept.millis());
        progress.times.truncate(TIMES_KEPT);
        let outcome = self.attempt.outcome.as_ref();
        if outcome.is_some_and(|it| it.end.meets_stop_when(spec, stdout)) && !progress.cancelled {
            progress.stopped_by.get_or_insert(self.unit.index);
            progress.open = false;
        }
    }

    fn close(&mut self, outcome: Outcome) {
        let End { ending, exit_code, time, cpu, .. } = &outcome.end;
        // Work that an interruption lost is no fault of the unit's.
        let is_trusted = self.attempt.volunteer().is_none();
        let was_its_own = is_trusted
            && matches!(ending, Ending::Failed { .. } | Ending::RunAgain | Ending::Overtime);
        if was_its_own {
            self.spend_up_to(*time);
        }
        let (run, spec) = (self.attempt.run(*time), self.job.spec.clone());
        change(self.job, self.unit, |unit| {
            let before = unit.lifecycle.state();
            unit.lifecycle.end(run, ending, spec.retries);
            let is_used_up =
                |&limit: &Span| unit.tally.spent >= limit || *ending == Ending::Overtime;
            if let Some(limit) = spec.needs.time_limit.filter(is_used_up).filter(|_| was_its_own) {
                unit.lifecycle.expire(run, limit);
            }
            if unit.lifecycle.state() != before {
                unit.tally.exit_code = *exit_code;
            }
            unit.tally.cpu = (unit.tally.cpu.duration() + cpu.duration()).into();
        });
        self.job.progress.is_hung |= is_trusted && matches!(ending, Ending::Hung { .. });
        self.job.progress.ended += 1;
        self.attempt.ended = Some(self.job.progress.ended);
        self.attempt.outcome = Some(outcome);
    }
}
