//! The pages of users, projects, clusters and the event log.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::accounts::{NewUser, Role, User, UserChange};
use gleaner_protocol::events::{EventsQuery, JobEvent};
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::outlook::ClusterStatus;
use gleaner_protocol::projects::{NewProject, ProjectChange, ProjectStatus};
use gleaner_workunits::Name;

use super::form::{Form, Posted};
use super::visit::{Visit, page};
use super::{session, show, tokens};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::rules::rights::Rank;

#[derive(Template)]
#[template(path = "admin/users.html")]
struct UsersPage {
    visit: Visit,
    users: Page<User>,
    projects: Vec<ProjectStatus>,
    form: Form,
}

#[derive(Template)]
#[template(path = "admin/user.html")]
struct UserPage {
    visit: Visit,
    name: Name,
    projects: Vec<ProjectStatus>,
    form: Form,
}

#[derive(Template)]
#[template(path = "admin/projects.html")]
struct ProjectsPage {
    visit: Visit,
    projects: Page<ProjectStatus>,
    form: Form,
}

#[derive(Template)]
#[template(path = "admin/project.html")]
struct ProjectPage {
    visit: Visit,
    name: Name,
    form: Form,
}

#[derive(Template)]
#[template(path = "admin/clusters.html")]
struct ClustersPage {
    visit: Visit,
    clusters: Page<ClusterStatus>,
    form: Form,
}

#[derive(Template)]
#[template(path = "admin/events.html")]
struct EventsPage {
    visit: Visit,
    events: Page<JobEvent>,
}

/// For the choices in a form, which only an administrator gets to see.
async fn all_projects(app: &App, visit: &Visit) -> Result<Vec<ProjectStatus>> {
    visit.user()?.require(Rank::Admin)?;
    Ok(app.projects(visit.user()?, &PageQuery::default()).await?.items)
}

fn standing(form: &mut Form) -> UserChange {
    let projects = form.all("projects").map(str::parse).collect::<Result<_, _>>();
    let (role, disabled) = (form.required("role"), Some(form.has("disabled", "on")));
    UserChange { role, projects: form.check("projects", projects), disabled }
}

async fn users_page(app: App, visit: Visit, query: PageQuery, form: Form) -> Result<Response> {
    let (users, projects) =
        (app.users(visit.user()?, &query).await?, all_projects(&app, &visit).await?);
    page(form.status(), &UsersPage { visit, users, projects, form })
}

pub async fn users(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let form = Form::with([
        ("role", Role::Member.as_str()),
        ("projects", Name::default_project().as_str()),
    ]);
    users_page(app, visit, query, form).await
}

pub async fn add_user(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    let UserChange { role, projects, .. } = standing(&mut form);
    if let Some((name, role)) = form.required("name").zip(role).filter(|_| form.is_sound()) {
        let added = app.add_user(visit.user()?.clone(), NewUser { name, role, projects }).await;
        if let Some(added) = form.blame(added)? {
            let back = format!("admin/users/{}", added.name);
            return tokens::hand_over(visit, added, role, back);
        }
    }
    users_page(app, visit, PageQuery::default(), form).await
}

async fn user_page(app: App, visit: Visit, name: Name, form: Form) -> Result<Response> {
    let projects = all_projects(&app, &visit).await?;
    page(form.status(), &UserPage { visit, name, projects, form })
}

pub async fn user(app: App, visit: Visit, Path(name): Path<Name>) -> Result<Response> {
    let User { role, projects, disabled, .. } = app.user(visit.user()?, &name).await?;
    let mut form =
        Form::with([("role", role.as_str()), ("disabled", if disabled { "on" } else { "" })]);
    projects.iter().for_each(|project| form.put("projects", project));
    user_page(app, visit, name, form).await
}

pub async fn change_user(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Posted(mut form): Posted,
) -> Result<Response> {
    visit.user()?.require(Rank::Admin)?;
    let change = standing(&mut form);
    if form.is_sound() && !form.raw("password").is_empty() {
        session::change_password(&app, &visit, &name, &mut form).await?;
    }
    if form.is_sound() {
        form.blame(app.change_user(visit.user()?.clone(), name.clone(), change).await)?;
    }
    if form.is_sound() {
        Ok(visit.go("admin/users"))
    } else {
        user_page(app, visit, name, form).await
    }
}

fn terms(form: &mut Form) -> ProjectChange {
    let weight = form.required::<String>("weight").map(|text| text.replace(',', ".").parse());
    ProjectChange {
        weight: weight
            .and_then(|weight| form.check("weight", weight.map_err(|_| "it must be a number"))),
        quota: Some(form.optional("quota").unwrap_or_default()),
        public: Some(form.has("public", "on")),
        volunteers: Some(form.has("volunteers", "on")),
    }
}

async fn projects_page(app: App, visit: Visit, query: PageQuery, form: Form) -> Result<Response> {
    visit.user()?.require(Rank::Admin)?;
    let projects = app.projects(visit.user()?, &query).await?;
    page(form.status(), &ProjectsPage { visit, projects, form })
}

pub async fn projects(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    projects_page(app, visit, query, Form::with([("weight", 1)])).await
}

pub async fn add_project(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    let ProjectChange { weight, quota, public, volunteers } = terms(&mut form);
    if let Some(name) = form.required("name").filter(|_| form.is_sound()) {
        form.blame(
            app.add_project(
                visit.user()?.clone(),
                NewProject { name, weight, quota, public, volunteers },
            )
            .await,
        )?;
    }
    if form.is_sound() {
        Ok(visit.go("admin/projects"))
    } else {
        projects_page(app, visit, PageQuery::default(), form).await
    }
}

pub async fn project(app: App, visit: Visit, Path(name): Path<Name>) -> Result<Response> {
    visit.user()?.require(Rank::Admin)?;
    let ProjectStatus { weight, quota, public, volunteers, .. } =
        app.project(visit.user()?, &name).await?;
    let tick = |is_on| if is_on { "on" } else { "" }.to_owned();
    let form = Form::with([
        ("weight", weight.to_string()),
        ("quota", quota.to_string()),
        ("public", tick(public)),
        ("volunteers", tick(volunteers)),
    ]);
    page(StatusCode::OK, &ProjectPage { visit, name, form })
}

pub async fn change_project(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Posted(mut form): Posted,
) -> Result<Response> {
    visit.user()?.require(Rank::Admin)?;
    let change = terms(&mut form);
    if form.is_sound() {
        form.blame(app.change_project(visit.user()?.clone(), name.clone(), change).await)?;
    }
    if form.is_sound() {
        Ok(visit.go("admin/projects"))
    } else {
        page(form.status(), &ProjectPage { visit, name, form })
    }
}

async fn clusters_page(app: App, visit: Visit, query: PageQuery, form: Form) -> Result<Response> {
    visit.user()?.require(Rank::Admin)?;
    let clusters = app.clusters(visit.user()?, &query).await?;
    page(form.status(), &ClustersPage { visit, clusters, form })
}

pub async fn clusters(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    clusters_page(app, visit, query, Form::default()).await
}

pub async fn add_cluster(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    if let Some(name) = form.required("name")
        && let Some(added) = form.blame(app.add_cluster(visit.user()?.clone(), name).await)?
    {
        return tokens::hand_over(visit, added, Role::Cluster, "admin/clusters".into());
    }
    clusters_page(app, visit, PageQuery::default(), form).await
}

pub async fn events(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let events = app.all_events(visit.user()?, EventsQuery::default(), &query).await?;
    page(StatusCode::OK, &EventsPage { visit, events })
}
