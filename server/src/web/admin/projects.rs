//! Adding and changing projects.

use askama::Template;
use axum::response::Response;
use gleaner_protocol::jobs::PageQuery;
use gleaner_protocol::projects::{NewProject, ProjectChange, ProjectStatus};
use gleaner_workunits::Name;

use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::rules::rights::Rank;
use crate::web::form::{Form, Posted, tick};
use crate::web::paging::{Listing, one_page};
use crate::web::show;
use crate::web::visit::{Visit, page};

const FIELDS: [&str; 5] = ["weight", "quota", "public", "volunteers", "retired"];

#[derive(Template)]
#[template(path = "admin/projects.html")]
struct ProjectsPage {
    visit: Visit,
    projects: Listing<ProjectStatus>,
    retired: Vec<Name>,
    form: Form,
}

#[derive(Template)]
#[template(path = "admin/project.html")]
struct ProjectPage {
    visit: Visit,
    name: Name,
    form: Form,
}

fn weight(form: &mut Form, name: &'static str) -> Option<f64> {
    let weight = form.required::<String>(name)?.parse();
    form.check(name, weight.map_err(|_| "it must be a number with no comma, such as 1000 or 0.5"))
}

fn terms(form: &mut Form) -> ProjectChange {
    ProjectChange {
        weight: form.edited("weight", weight),
        quota: form.edited("quota", |form, name| Some(form.optional(name).unwrap_or_default())),
        public: form.edited("public", Form::ticked),
        volunteers: form.edited("volunteers", Form::ticked),
        retired: form.edited("retired", Form::ticked),
    }
}

async fn render(app: &App, visit: Visit, query: PageQuery, form: Form) -> Result<Response> {
    let user = visit.user()?;
    user.require(Rank::Admin)?;
    let mut projects = one_page(query, async |it| app.projects(user, &it).await).await?;
    let retired = projects.items.extract_if(.., |it| it.retired).map(|it| it.name).collect();
    page(form.status(), &ProjectsPage { visit, projects, retired, form })
}

pub async fn list(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    render(&app, visit, query, Form::with([("weight", 1)])).await
}

pub async fn add(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    let ProjectChange { weight, quota, public, volunteers, .. } = terms(&mut form);
    if let Some(name) = form.required("name").filter(|_| form.is_sound()) {
        let new = NewProject { name, weight, quota, public, volunteers };
        if form.blame(app.add_project(visit.user()?.clone(), new).await)?.is_some() {
            return Ok(visit.go("admin/projects"));
        }
    }
    render(&app, visit, PageQuery::default(), form).await
}

async fn current(app: &App, visit: &Visit, name: &Name) -> Result<Form> {
    visit.user()?.require(Rank::Admin)?;
    let ProjectStatus { weight, quota, public, volunteers, retired, .. } =
        app.project(visit.user()?, name).await?;
    let values =
        [&weight.to_string(), &quota.to_string(), tick(public), tick(volunteers), tick(retired)];
    Ok(Form::with(FIELDS.into_iter().zip(values)))
}

pub async fn one(app: App, visit: Visit, Path(name): Path<Name>) -> Result<Response> {
    let form = current(&app, &visit, &name).await?.editing();
    page(form.status(), &ProjectPage { visit, name, form })
}

pub async fn change(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Posted(mut form): Posted,
) -> Result<Response> {
    form.catch_up(&current(&app, &visit, &name).await?, &FIELDS);
    let change = terms(&mut form);
    if form.is_sound()
        && form
            .blame(app.change_project(visit.user()?.clone(), name.clone(), change).await)?
            .is_some()
    {
        return Ok(visit.go("admin/projects"));
    }
    page(form.status(), &ProjectPage { visit, name, form })
}
