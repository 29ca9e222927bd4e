//! Projects: their weights, their quotas, and what the public sees of them.

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{JobFilter, Page, PageQuery};
use gleaner_protocol::projects::{NewProject, ProjectChange, ProjectStatus, Quota};
use gleaner_workunits::{JobId, Name, Size, invalid};

use super::status::JOBS_PER_PAGE;
use super::{Service, page_of, parse_cursor};
use crate::error::{Error, Result};
use crate::model::{Account, Progress, now};
use crate::rules::rights::{Rank, Right};
use crate::rules::share::Share;
use crate::store::{Db, Project};

pub const DEFAULT_WEIGHT: f64 = 1.0;
pub const MAKE_ROOM: &str = "delete jobs, or ask an administrator for more";

fn describe(project: Project, tick: i64) -> ProjectStatus {
    let Project { name, share, quota, stored, public, volunteers, retired } = project;
    let recent_core_hours = share.core_seconds(now(), tick) / 3600.0;
    ProjectStatus {
        name,
        weight: share.weight,
        recent_core_hours,
        quota,
        stored_bytes: stored.unsigned_abs(),
        public,
        volunteers,
        retired,
    }
}

pub async fn check_in_use(db: &mut Db, name: &Name) -> Result<()> {
    match db.project(name).await?.retired {
        true => Err(invalid!(Project: "the project {name} is retired, and runs no more").into()),
        false => Ok(()),
    }
}

/// Refuses to store so many more bytes if that would break the project's quota.
pub async fn check_room(db: &mut Db, name: &Name, bytes: i64) -> Result<()> {
    let Project { quota, stored, .. } = db.project(name).await?;
    let wanted = Size(stored.saturating_add(bytes).unsigned_abs());
    match quota.0.filter(|&quota| wanted > quota) {
        None => Ok(()),
        Some(quota) => Err(Error::OverQuota(format!(
            "the project {name} would store {}, over its quota of {quota}; {MAKE_ROOM}",
            wanted.roughly()
        ))),
    }
}

async fn put(
    db: &mut Db,
    mut project: Project,
    change: ProjectChange,
    (actor, event): (Name, EventKind),
) -> Result<ProjectStatus> {
    project.share.weight = change.weight.unwrap_or(project.share.weight);
    project.quota = change.quota.unwrap_or(project.quota);
    project.public = change.public.unwrap_or(project.public);
    project.volunteers = change.volunteers.unwrap_or(project.volunteers);
    project.retired = change.retired.unwrap_or(project.retired);
    let Project { name, share: Share { weight, .. }, quota, public, volunteers, retired, .. } =
        &project;
    let under_way = JobFilter { project: Some(name.clone()), ended: Some(false) };
    if *retired && let Some(job) = db.jobs_before(i64::MAX, &under_way, None, 1).await?.pop() {
        let advice = "let its jobs end, or cancel them";
        return Err(Error::Conflict(format!("job {} of {name} has not ended; {advice}", job.id)));
    }
    if !(1e-6..=1e6).contains(weight) {
        return Err(invalid!(Weight: "weight: it must be from 0.000001 to 1000000").into());
    }
    let detail = format!(
        "project {name}: weight {weight}, quota {quota}{}{}{}",
        if *public { ", public" } else { "" },
        if *volunteers { ", open to volunteers" } else { "" },
        if *retired { ", retired" } else { "" }
    );
    db.log(None, actor.as_str(), event, &detail).await?;
    db.put_project(&project).await?;
    Ok(describe(project, db.clock().await?.0))
}

impl Service {
    pub async fn add_project(&self, caller: Account, new: NewProject) -> Result<ProjectStatus> {
        caller.require(Rank::Admin)?;
        let NewProject { name, weight, quota, public, volunteers } = new;
        let added = self.store.write(move |db| {
            Box::pin(async move {
                let mut names = db.projects().await?.into_iter().map(|project| project.name);
                if let Some(taken) =
                    names.find(|it| it.as_str().eq_ignore_ascii_case(name.as_str()))
                {
                    return Err(Error::Exists("project", taken));
                }
                let share = Share::new(DEFAULT_WEIGHT);
                let project = Project {
                    name,
                    share,
                    quota: Quota(None),
                    stored: 0,
                    public: false,
                    volunteers: false,
                    retired: false,
                };
                put(
                    db,
                    project,
                    ProjectChange { weight, quota, public, volunteers, retired: None },
                    (caller.name, EventKind::Added),
                )
                .await
            })
        });
        added.await
    }

    pub async fn change_project(
        &self,
        caller: Account,
        name: Name,
        change: ProjectChange,
    ) -> Result<ProjectStatus> {
        caller.require(Rank::Admin)?;
        let changed = self.store.write(move |db| {
            Box::pin(async move {
                let project = db.project(&name).await?;
                put(db, project, change, (caller.name, EventKind::Changed)).await
            })
        });
        changed.await.inspect(|_| self.wakeups.wake_all())
    }

    pub async fn projects(
        &self,
        caller: &Account,
        query: &PageQuery,
    ) -> Result<Page<ProjectStatus>> {
        caller.require(Rank::User)?;
        let mut db = self.store.read().await?;
        let (projects, (tick, _)) = (db.projects().await?, db.clock().await?);
        let projects = projects.into_iter().map(|project| describe(project, tick)).collect();
        Ok(page_of(projects, query, |project| project.name.to_string()))
    }

    pub async fn project(&self, caller: &Account, name: &Name) -> Result<ProjectStatus> {
        caller.require(Rank::User)?;
        let mut db = self.store.read().await?;
        Ok(describe(db.project(name).await?, db.clock().await?.0))
    }

    pub async fn public_projects(&self) -> Result<Vec<Name>> {
        self.store.read().await?.public_projects().await
    }

    /// The counters of a project's jobs and the share of each that is done, newest first.
    /// Anybody may see a public project's.
    pub async fn progress_of(
        &self,
        caller: Option<&Account>,
        name: Name,
        query: &PageQuery,
    ) -> Result<Page<(JobId, Progress, f64)>> {
        let before = query.cursor().map_or(Ok(i64::MAX), parse_cursor)?;
        let mut db = self.store.read().await?;
        if !db.public_projects().await?.contains(&name) {
            caller
                .ok_or(Error::Unauthorized("there is no session"))?
                .require_in(&name, Right::See)?;
            db.share(&name).await?;
        }
        let filter = JobFilter { project: Some(name), ended: None };
        let jobs = db.jobs_before(before, &filter, None, JOBS_PER_PAGE).await?;
        Ok(Page {
            cursor: jobs.last().map_or(before, |job| job.id.0).to_string(),
            items: jobs.iter().map(|job| (job.id, job.progress.clone(), job.fraction())).collect(),
        })
    }
}
