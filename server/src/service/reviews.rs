//! Compares volunteers' results, settles their units and gives credit. Comparing may read large
//! files, so it is done apart from the workers' reports and outside any write.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufReader;
use std::time::Duration;

use gleaner_protocol::events::EventKind;
use gleaner_protocol::volunteers::VolunteerState;
use gleaner_protocol::work::End;
use gleaner_workunits::job::Tolerance;
use gleaner_workunits::lifecycle::{Ending, Finding, Unit, UnitState};
use gleaner_workunits::output::Output;
use gleaner_workunits::{Digest, JobId, JobSpec, UnitIndex};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Service;
use super::events::SERVER;
use super::transaction::LeaseTransaction;
use crate::error::Result;
use crate::model::{Attempt, millis, now};
use crate::rules::quorum::{self, AgreementStats, Agreements, Vote};

const UNITS_PER_WRITE: i64 = 200;
const LOOK_EVERY: Duration = Duration::from_secs(30);

/// What has been compared of one unit.
struct Comparison {
    /// The attempts that took part.
    numbers: BTreeSet<u32>,
    agreements: Agreements,
    has_differences: bool,
}

fn accepted(unit: &Unit) -> Option<u32> {
    unit.decided_by().filter(|_| unit.state() == UnitState::Done)
}

/// The attempts whose results a review needs.
fn concerned(unit: &Unit, votes: &[Vote]) -> BTreeSet<u32> {
    let open = votes.iter().filter(|it| it.is_a_result() && !it.is_judged);
    open.map(|it| it.number).chain(accepted(unit)).collect()
}

impl Service {
    /// Never returns.
    pub async fn keep_reviewing(&self) {
        let mut news = self.wakeups.new_votes.subscribe();
        loop {
            let reviewed = self.review_some().await;
            if let Err(error) = &reviewed {
                tracing::error!("cannot review volunteers' results: {error}");
            }
            if !matches!(reviewed, Ok(1..)) {
                let _ = timeout(LOOK_EVERY, news.changed()).await;
            }
        }
    }

    async fn review_some(&self) -> Result<usize> {
        let due = self.store.read().await?.due_reviews(now(), UNITS_PER_WRITE).await?;
        let mut compared = Vec::new();
        for (job, unit) in BTreeSet::from_iter(due) {
            let comparison = self.compare(job, unit).await.inspect_err(|error| {
                tracing::error!("cannot compare the results of unit {unit} of job {job}: {error}")
            });
            compared.push((job, unit, comparison.ok()));
        }
        match compared.len() {
            0 => Ok(0),
            count => self
                .transaction(|transaction| Box::pin(transaction.review(compared)))
                .await
                .map(|()| count),
        }
    }

    async fn compare(&self, job: JobId, index: UnitIndex) -> Result<Comparison> {
        let mut db = self.store.read().await?;
        let (spec, unit) = (db.job(job).await?.spec, db.unit(job, index).await?.lifecycle);
        let (numbers, mut results) = (concerned(&unit, &db.votes(job, index).await?), Vec::new());
        for &number in &numbers {
            results.push(db.attempt_with_stdout(job, index, number).await?);
        }
        drop(db);
        let (mut agreements, mut has_differences) = (Agreements::default(), false);
        for (place, one) in results.iter().enumerate() {
            for other in &results[..place] {
                if self.agree(&spec, one, other).await? {
                    agreements.add(one.0.number, other.0.number);
                } else {
                    has_differences = true;
                }
            }
        }
        Ok(Comparison { numbers, agreements, has_differences })
    }

    async fn agree(
        &self,
        spec: &JobSpec,
        (one, stdout): &(Attempt, Output),
        (other, other_stdout): &(Attempt, Output),
    ) -> Result<bool> {
        let (Some(mut end), Some(mut other_end)) = (result(one), result(other)) else {
            return Ok(false);
        };
        let ends_alike = (end.exit_code, end.witness) == (other_end.exit_code, other_end.witness)
            && end.meets_stop_when(spec, stdout) == other_end.meets_stop_when(spec, other_stdout);
        let (text, other_text) = (stdout.after(0), other_stdout.after(0));
        let is_tolerated = |it: Tolerance| it.covers(&text[..], &other_text[..]).unwrap_or(false);
        let mut stdout_agrees = !spec.compare_stdout
            || stdout == other_stdout
            || (stdout.skipped == 0
                && other_stdout.skipped == 0
                && spec.tolerance.is_some_and(is_tolerated));
        // Where only one was resumed, the other's output is complete and is the one that counts. All
        // that the first printed confirms it as well as its last attempt does.
        let is_lopsided = end.whole_stdout.is_some() != other_end.whole_stdout.is_some();
        if is_lopsided || !spec.compare_stdout {
            stdout_agrees |=
                end.take_stdout().is_some_and(|it| it.sha256 == Digest::of(&other_text));
            stdout_agrees |=
                other_end.take_stdout().is_some_and(|it| it.sha256 == Digest::of(&text));
        }
        let (Ending::Finished { outputs: files }, Ending::Finished { outputs: other_files }) =
            (&end.ending, &other_end.ending)
        else {
            return Ok(false);
        };
        if !ends_alike || files.len() != other_files.len() || !stdout_agrees {
            return Ok(false);
        }
        for (file, other) in files.iter().zip(other_files).filter(|(a, b)| a != b) {
            let is_its_match = (&file.path, file.executable) == (&other.path, other.executable);
            // Padding must not turn a result into a file that takes hours to read.
            let is_about_as_long =
                file.size.max(other.size) <= 16 * file.size.min(other.size) + 1024;
            let tolerance = spec.tolerance.filter(|_| is_its_match && is_about_as_long);
            let Some(tolerance) = tolerance else { return Ok(false) };
            let (a, b) =
                (self.blobs.local(file.sha256).await?, self.blobs.local(other.sha256).await?);
            let covered = spawn_blocking(move || {
                let [a, b] = [&a, &b].map(|it| File::open(it.path()).map(BufReader::new));
                tolerance.covers(a?, b?)
            });
            if !covered.await?? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn result(attempt: &Attempt) -> Option<End> {
    attempt.outcome.as_ref().map(|outcome| outcome.end.clone())
}

impl LeaseTransaction<'_> {
    async fn review(&mut self, units: Vec<(JobId, UnitIndex, Option<Comparison>)>) -> Result<()> {
        for (job, unit, comparison) in units {
            match comparison {
                Some(comparison) => self.review_unit(job, unit, comparison).await?,
                None => {
                    self.db.set_review(job, unit, Some(now() + millis(LOOK_EVERY.into()))).await?
                }
            }
        }
        Ok(())
    }

    async fn review_unit(&mut self, job: JobId, index: UnitIndex, seen: Comparison) -> Result<()> {
        let (unit, votes) =
            (self.db.unit(job, index).await?.lifecycle, self.db.votes(job, index).await?);
        // A result that came meanwhile leaves the review due.
        let Some(last) = votes.last().filter(|_| concerned(&unit, &votes) == seen.numbers) else {
            return Ok(());
        };
        let finding = match accepted(&unit) {
            Some(number) => Finding::Accepted(number),
            None => quorum::count(&self.db.job(job).await?.spec, &votes, &seen.agreements),
        };
        let number = match finding {
            Finding::Accepted(number) | Finding::Failed(number, _) => number,
            Finding::Open => last.number,
        };
        let agrees = |vote: &Vote| seen.agreements.has(number, vote.number);
        let is_accepted = matches!(finding, Finding::Accepted(_));
        let to_judge = Vec::from_iter(votes.iter().filter(|it| is_accepted && !it.is_judged));
        let (attempt, stdout) = self.db.attempt_with_stdout(job, index, number).await?;
        let (mut was_disputed, mut agreement) = (false, AgreementStats::default());
        self.amend(attempt, |entry| {
            entry.review(finding, &stdout);
            let own = &mut entry.job.progress.agreement;
            to_judge.iter().for_each(|vote| own.note(vote.volunteer.id, agrees(vote)));
            was_disputed = own.is_disputed;
            own.is_disputed |= seen.has_differences;
            agreement = *own;
        })
        .await?;
        if agreement.is_disputed && !was_disputed {
            let detail = format!(
                "unit {index}; if no volunteer is wrong, see `tolerance` and `compare_stdout`"
            );
            self.db.log(job, SERVER, EventKind::Disputed, &detail).await?;
        }
        for vote in to_judge {
            self.judge(job, vote, agrees(vote), &agreement).await?;
        }
        if is_accepted {
            self.db.mark_judged(job, index).await?;
        }
        self.db.set_review(job, index, None).await
    }

    async fn judge(
        &mut self,
        job: JobId,
        vote: &Vote,
        agrees: bool,
        agreement: &AgreementStats,
    ) -> Result<()> {
        let mut volunteer = vote.volunteer.clone();
        volunteer.judge(vote, agrees, agreement);
        if volunteer.state() == VolunteerState::Barred
            && vote.volunteer.state() != volunteer.state()
        {
            let detail = format!("volunteer {}: barred, at a result of job {job}", volunteer.name);
            self.db.log(None, SERVER, EventKind::Changed, &detail).await?;
        }
        self.db.put_volunteer(&volunteer).await
    }
}
