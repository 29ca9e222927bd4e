//! A job's results as its page shows them: some rows, and plots of them all. That takes a pass over
//! every row, so the outcome is kept, and is made anew only when there is news.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::jobs::{ResultOrder, UnitResult};
use gleaner_protocol::table::TableQuery;
use gleaner_workunits::{JobId, UnitIndex};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{LONGEST_WAIT, Service, job_for};
use crate::error::Result;
use crate::model::{Account, Job};
use crate::plots::{Choice, Plot, Sample};
use crate::rules::rights::Right;
use crate::rules::selection::Selection;

pub const SURVEYS_KEPT: usize = 16;
/// How far one can page through a sorted or filtered view.
const MOST_ROWS: u64 = 10_000;
/// A pass is followed by a rest of so many times its length.
const REST: u32 = 4;
/// How long into a pass a page waits for it, if it has rows to show without it.
const PATIENCE: Duration = Duration::from_secs(1);
/// An open page asks more often than this.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct View {
    pub query: TableQuery,
    pub choice: Choice,
}

pub struct Survey {
    stamp: Stamp,
    order: Vec<UnitIndex>,
    /// How many rows the job had, how many met the conditions, and how many are in the plots.
    pub read: usize,
    pub picked: usize,
    pub plotted: usize,
    pub choice: Choice,
    /// The chosen column cannot be drawn.
    pub is_blank: bool,
    pub plots: Vec<Plot>,
}

/// The last place among a job's results, and how many there are. It changes whenever they do.
#[derive(Clone, Copy, PartialEq)]
struct Stamp(i64, i64);

impl Stamp {
    fn of(Job { progress, .. }: &Job) -> Self {
        Self(progress.settled, progress.done + progress.failed)
    }
}

#[derive(Default)]
pub struct Slot {
    survey: Option<Arc<Survey>>,
    reads_since: Option<Instant>,
    rests_until: Option<Instant>,
    asked_at: Option<Instant>,
}

pub type Surveys = quick_cache::sync::Cache<(JobId, View), watch::Sender<Slot>>;

#[derive(Default)]
pub struct Excerpt {
    pub rows: Vec<UnitResult>,
    /// Where the next page begins.
    pub next: Option<i64>,
    /// Absent while the first pass goes on.
    pub survey: Option<Arc<Survey>>,
}

impl Service {
    /// `from` is a unit's index or, in a sorted or filtered view, a row's place.
    pub async fn excerpt(
        self: &Arc<Self>,
        caller: &Account,
        id: JobId,
        view: View,
        (from, count): (i64, NonZero<usize>),
    ) -> Result<Excerpt> {
        let job = job_for(&mut self.store.read().await?, caller, Right::See, id).await?;
        if view.query == TableQuery::default() {
            let survey = self.survey(&job, view, false).await?;
            let (rows, last) =
                self.rows(id, ResultOrder::Index, from - 1, count.get() as i64).await?;
            let (later, _) = self.rows(id, ResultOrder::Index, last, 1).await?;
            return Ok(Excerpt { rows, next: later.first().map(|row| row.index.0), survey });
        }
        let Some(survey) = self.survey(&job, view, true).await? else {
            return Ok(Excerpt::default());
        };
        let rest = survey.order.get(from as usize..).unwrap_or_default();
        let (rows, used) =
            self.rows_of(&job, &rest[..rest.len().min(count.get())], survey.stamp.0).await?;
        Ok(Excerpt {
            rows,
            next: (used < rest.len()).then(|| from + used as i64),
            survey: Some(survey),
        })
    }

    /// Waits long only if the page `needs_one` for its rows, and there is none yet.
    async fn survey(
        self: &Arc<Self>,
        job: &Job,
        view: View,
        needs_one: bool,
    ) -> Result<Option<Arc<Survey>>> {
        let limit = Some(view.query.limit.map_or(MOST_ROWS, |limit| limit.min(MOST_ROWS)));
        let selection =
            Selection::new(&TableQuery { limit, ..view.query.clone() }, &job.metadata.columns)?;
        let sample = Sample::new(&job.metadata.columns, view.choice.clone())?;
        let slot = self
            .surveys
            .get_or_insert_with(&(job.id, view), || Result::<_>::Ok(Default::default()))?;
        let began = Instant::now();
        let is_due = |slot: &mut Slot| {
            let is_stale = slot.survey.as_ref().is_none_or(|it| it.stamp != Stamp::of(job));
            let may_begin = job.progress.state().is_over() || slot.rests_until <= Some(began);
            slot.asked_at = Some(began);
            let is_due = is_stale && may_begin && slot.reads_since.is_none();
            slot.reads_since = slot.reads_since.or(is_due.then_some(began));
            is_due
        };
        if slot.send_if_modified(is_due) {
            tokio::spawn(self.clone().pass(job.clone(), selection, sample, slot.clone()));
        }
        let is_worth_waiting = |slot: &Slot| {
            let has_nothing =
                needs_one && slot.survey.is_none() && began.elapsed() < LONGEST_WAIT.duration();
            slot.reads_since.is_some_and(|since| has_nothing || since.elapsed() < PATIENCE)
        };
        let mut news = slot.subscribe();
        while is_worth_waiting(&slot.borrow()) {
            let _ = timeout(PATIENCE, news.wait_for(|slot| slot.reads_since.is_none())).await;
            slot.send_modify(|slot| slot.asked_at = Some(Instant::now()));
        }
        Ok(slot.borrow().survey.clone())
    }

    async fn pass(
        self: Arc<Self>,
        job: Job,
        mut selection: Selection,
        mut sample: Sample,
        slot: watch::Sender<Slot>,
    ) {
        let (began, stamp, mut read, mut picked) = (Instant::now(), Stamp::of(&job), 0, 0);
        let offer = |row: &UnitResult| {
            read += 1;
            if selection.offer(row) {
                picked += 1;
                sample.offer(row);
            }
        };
        let is_wanted = || slot.borrow().asked_at.is_some_and(|at| at.elapsed() < FORGOTTEN_AFTER);
        let scanned =
            self.closing.run_until_cancelled(self.scan(&job, stamp.0, offer, is_wanted)).await;
        let finish = move || {
            let (order, plotted) = (selection.finish(), sample.rows());
            Survey {
                stamp,
                order,
                read,
                picked,
                plotted,
                choice: sample.choice(),
                is_blank: sample.is_blank(),
                plots: sample.chosen_plots(),
            }
        };
        let survey = match scanned {
            Some(Ok(true)) => tokio::task::spawn_blocking(finish).await.ok(),
            Some(Err(error)) => {
                tracing::error!("cannot read the results of job {}: {error}", job.id);
                None
            }
            _ => None,
        };
        slot.send_modify(|slot| {
            slot.reads_since = None;
            if let Some(survey) = survey {
                slot.survey = Some(Arc::new(survey));
                slot.rests_until = Some(Instant::now() + REST * began.elapsed());
            }
        });
    }
}
