//! How jobs are doing.

use std::cmp::Reverse;
use std::sync::Arc;

use gleaner_protocol::jobs::{Failure, JobFilter, JobStatus, Page, PageQuery, SetAsideNode};
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::{JobId, JobSpec, Name, Span, UnitIndex};

use super::mpi::{self, Watch};
use super::projects::MAKE_ROOM;
use super::{Service, deadline, in_place, job_for, parse_cursor};
use crate::error::Result;
use crate::model::{Account, Job, Pause, SetAside, hours, now};
use crate::room;
use crate::rules::rights::{Rank, Right};
use crate::rules::waiting::{self, Grid};
use crate::rules::{causes, search, whereabouts};
use crate::store::Db;

pub const JOBS_PER_PAGE: i64 = 100;
const UNDER_WAY_SHOWN: usize = 30;
const ENDED_SHOWN: i64 = 8;
const SET_ASIDE_SHOWN: usize = 100;
const FAILURES_SHOWN: i64 = 3;
const EVENTS_SHOWN: i64 = 20;

/// What goes on in the projects that somebody sees.
#[derive(Default)]
pub struct Activity {
    /// These count over all the jobs that have not ended.
    pub jobs: usize,
    pub units_running: i64,
    pub units_waiting: i64,
    /// Some of those jobs, the running ones first, and then the latest that have ended.
    pub shown: Vec<JobStatus>,
}

impl Service {
    pub async fn activity(&self, caller: &Account) -> Result<Activity> {
        caller.require(Rank::User)?;
        let (mut db, mut activity) = (self.store.read().await?, Activity::default());
        let mut ranks = Vec::new();
        db.each_job_under_way(caller.scope(), |id, progress| {
            let (_, units) = progress.shown();
            activity.units_running += units.running;
            activity.units_waiting += units.waiting;
            ranks.push(Reverse((units.running > 0, id)));
        })
        .await?;
        ranks.sort_unstable();
        let mut jobs = Vec::new();
        for Reverse((_, id)) in ranks.iter().take(UNDER_WAY_SHOWN) {
            jobs.extend(db.job_if_there(*id).await?.filter(|it| !it.progress.state().is_over()));
        }
        let ended = JobFilter { project: None, ended: Some(true) };
        jobs.extend(db.jobs_before(i64::MAX, &ended, caller.scope(), ENDED_SHOWN).await?);
        let grid = self.grid(&mut db).await?;
        for job in jobs {
            activity.shown.push(describe(&mut db, job, &grid, self.watch()).await?);
        }
        Ok(Activity { jobs: ranks.len(), ..activity })
    }

    /// Answers when the job ends, or after `wait`.
    pub async fn status(&self, caller: &Account, id: JobId, wait: Span) -> Result<JobStatus> {
        job_for(&mut self.store.read().await?, caller, Right::See, id).await?;
        let (mut endings, deadline) = (self.wakeups.job_ended.subscribe(), deadline(wait));
        while !self.store.read().await?.job(id).await?.progress.state().is_over()
            && self.woken(&mut endings, deadline).await
        {}
        let mut db = self.store.read().await?;
        let (job, grid) = (db.job(id).await?, self.grid(&mut db).await?);
        let events = db.latest_events(id, EVENTS_SHOWN).await?;
        let mut script = None;
        if job.spec.mpi.is_some() {
            let sites = self.watch().sites(&mut db).await?;
            script = whereabouts::script(&job, &mpi::estimates(&job, &sites), &sites);
        }
        Ok(JobStatus { events, script, ..describe(&mut db, job, &grid, self.watch()).await? })
    }

    pub async fn jobs(
        &self,
        caller: &Account,
        filter: &JobFilter,
        query: &PageQuery,
    ) -> Result<Page<JobStatus>> {
        caller.require(Rank::User)?;
        let before = query.cursor().map_or(Ok(i64::MAX), parse_cursor)?;
        let mut db = self.store.read().await?;
        let (grid, mut items) = (self.grid(&mut db).await?, Vec::new());
        for job in db.jobs_before(before, filter, caller.scope(), JOBS_PER_PAGE).await? {
            items.push(describe(&mut db, job, &grid, self.watch()).await?);
        }
        Ok(Page { cursor: items.last().map_or(before, |job| job.id.0).to_string(), items })
    }

    pub async fn spec(&self, caller: &Account, id: JobId) -> Result<Arc<JobSpec>> {
        Ok(job_for(&mut self.store.read().await?, caller, Right::See, id)
            .await?
            .spec_for_clusters())
    }

    /// For whoever owns the data folder.
    pub async fn whole_spec(&self, id: JobId) -> Result<Arc<JobSpec>> {
        Ok(self.store.read().await?.job(id).await?.spec)
    }

    pub(super) async fn grid(&self, db: &mut Db) -> Result<Grid> {
        let workers = db.standalone_workers().await?.into_iter();
        let standalone =
            workers.map(|(at, size)| (at.unwrap_or_else(Name::no_cluster), size)).collect();
        Ok(Grid {
            clusters: db.clusters(now()).await?,
            standalone,
            full_projects: db.full_projects().await?,
            is_out_of_room: self.room.is_wanted(),
        })
    }
}

/// The first failed units after one.
pub async fn failures(
    db: &mut Db,
    job: JobId,
    after: Option<UnitIndex>,
    limit: i64,
) -> Result<Vec<Failure>> {
    let mut failures = Vec::new();
    for unit in db.failed_units(job, after, limit).await? {
        let stderr =
            db.stderr(job, unit.index, unit.lifecycle.decided_by().unwrap_or_default()).await?;
        let reason = unit.lifecycle.reason().unwrap_or_default().to_owned();
        failures.push(Failure { index: unit.index, reason, stderr: causes::excerpt(&stderr) });
    }
    Ok(failures)
}

async fn describe(db: &mut Db, job: Job, grid: &Grid, watch: Watch) -> Result<JobStatus> {
    let (state, units) = job.progress.shown();
    let (mut asides, mut waiting_reasons, mut starts_in): (Vec<_>, Vec<_>, _) = Default::default();
    let Job { id, spec, metadata, progress } = job.clone();
    if (progress.wants_workers() || progress.wants_a_cluster())
        && grid.full_projects.contains(&spec.project)
    {
        waiting_reasons
            .push(format!("the project {} is over its storage quota; {MAKE_ROOM}", spec.project));
    } else if grid.is_out_of_room && !state.is_over() {
        waiting_reasons.push(room::FULL.to_owned());
    } else if progress.mpi.is_some() && (progress.wants_a_cluster() || progress.running > 0) {
        let mut sites = watch.sites(db).await?;
        sites.iter_mut().for_each(|site| site.unseen.retain(|it| it.job != id));
        let wait = whereabouts::wait(&progress, &mpi::estimates(&job, &sites), &sites);
        (waiting_reasons, starts_in) = (wait.reasons, wait.starts_in);
    } else if progress.wants_workers() {
        asides = db.set_asides(id, now()).await?;
        waiting_reasons = waiting::reasons(&spec, &progress, grid, &asides);
    } else if !state.is_over() {
        waiting_reasons = waiting::own_reasons(id, &progress, &db.awaited_jobs(id).await?);
    }
    let rate = progress.pace.rate(progress.work(), now()).filter(|_| state == JobState::Running);
    let shown = |SetAside { cluster, node, reason, .. }| SetAsideNode { cluster, node, reason };
    let (verdict, verdict_reason) = search::verdict(&job).unzip();
    let mut warnings = progress.troubles.in_words();
    let cut_off = in_place::cut_off(db, &job).await?;
    let held = cut_off.iter().filter(|it| !it.fenced).map(|it| it.units).sum::<i64>();
    let held_up = held > 0 && held >= progress.running && !progress.wants_workers();
    warnings.extend(in_place::warnings(db, &job, &cut_off).await?);
    warnings.extend(progress.used.advice(&spec, units.total));
    let estimate = progress.estimate.iter().filter(|_| !state.is_over());
    warnings.extend(estimate.flat_map(|estimate| estimate.doubts.clone()));
    Ok(JobStatus {
        id,
        name: spec.title().to_owned(),
        project: spec.project.clone(),
        user: metadata.author,
        submitted_at: metadata.submitted_at / 1000,
        version: job.version(),
        replaces: metadata.origin.map(|origin| origin.job),
        replaced_by: progress.successor,
        units_per_second: rate,
        seconds_left: job.seconds_left(now()),
        stored_bytes: job.stored().unsigned_abs(),
        state,
        units,
        progress: job.fraction(),
        verdict,
        verdict_reason,
        cubes_split: progress.search.split,
        sample: progress.sample.filter(|_| !state.is_over()),
        lost_core_hours: hours(progress.losses.lost.max(0)) * f64::from(spec.needs.cores),
        losing_units: if state.is_over() { Vec::new() } else { progress.losses.losing_units() },
        open: progress.is_open(),
        paused_itself: state == JobState::Paused && progress.pause == Some(Pause::FirstUnitsFailed),
        columns: metadata.columns,
        failures: if units.failed > 0 {
            failures(db, id, None, FAILURES_SHOWN).await?
        } else {
            Vec::new()
        },
        exit_codes: progress.exit_codes,
        stopped_by: progress.stopped_by,
        waiting_reasons,
        warnings,
        estimate: progress.estimate,
        mpi: progress.mpi,
        starts_in,
        cut_off,
        held_up,
        script: None,
        events: Vec::new(),
        set_aside: asides.into_iter().take(SET_ASIDE_SHOWN).map(shown).collect(),
    })
}
