//! Adding and changing users.

use askama::Template;
use axum::response::Response;
use gleaner_protocol::accounts::{NewPassword, NewToken, NewUser, Role, User, UserChange};
use gleaner_protocol::jobs::PageQuery;
use gleaner_protocol::projects::ProjectStatus;
use gleaner_workunits::Name;

use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::web::form::{Form, Posted, tick};
use crate::web::paging::{Listing, all_pages, one_page};
use crate::web::visit::{Visit, page};
use crate::web::{show, tokens};

#[derive(Template)]
#[template(path = "admin/users.html")]
struct UsersPage {
    visit: Visit,
    users: Listing<User>,
    retired: Vec<Name>,
    projects: Vec<ProjectStatus>,
    form: Form,
}

#[derive(Template)]
#[template(path = "admin/user.html")]
struct UserPage {
    visit: Visit,
    name: Name,
    is_own: bool,
    projects: Vec<ProjectStatus>,
    form: Form,
}

/// A retired project stays among them while the user is in it, so that they can read its jobs.
async fn choices(app: &App, visit: &Visit, form: &Form) -> Result<Vec<ProjectStatus>> {
    let mut projects = all_pages(async |it| app.projects(visit.user()?, &it).await).await?;
    projects.retain(|it| !it.retired || form.has("projects", it.name.as_str()));
    Ok(projects)
}

fn projects(form: &mut Form, name: &'static str) -> Option<Vec<Name>> {
    let projects = form.all(name).map(str::parse).collect::<Result<_, _>>();
    form.check(name, projects)
}

async fn render(app: &App, visit: Visit, query: PageQuery, form: Form) -> Result<Response> {
    let mut users = one_page(query, async |it| app.users(visit.user()?, &it).await).await?;
    let retired = users.items.extract_if(.., |it| it.retired).map(|it| it.name).collect();
    let projects = choices(app, &visit, &form).await?;
    page(form.status(), &UsersPage { visit, users, retired, projects, form })
}

pub async fn list(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let form = Form::with([
        ("role", Role::Member.as_str()),
        ("projects", Name::default_project().as_str()),
    ]);
    render(&app, visit, query, form).await
}

pub async fn add(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    let (role, projects) = (form.required("role"), projects(&mut form, "projects"));
    if let Some((name, role)) = form.required("name").zip(role).filter(|_| form.is_sound()) {
        let added = app.add_user(visit.user()?.clone(), NewUser { name, role, projects }).await;
        if let Some(added) = form.blame(added)? {
            let back = format!("admin/users/{}", added.name);
            return tokens::hand_over(visit, added, role, back);
        }
    }
    render(&app, visit, PageQuery::default(), form).await
}

async fn current(app: &App, visit: &Visit, name: &Name) -> Result<Form> {
    let User { role, projects, disabled, retired, .. } = app.user(visit.user()?, name).await?;
    let mut form = Form::with([
        ("role", role.as_str()),
        ("disabled", tick(disabled)),
        ("retired", tick(retired)),
    ]);
    projects.iter().for_each(|project| form.put("projects", project));
    Ok(form)
}

async fn render_one(app: &App, visit: Visit, name: Name, form: Form) -> Result<Response> {
    let (projects, is_own) = (choices(app, &visit, &form).await?, visit.user()?.name == name);
    page(form.status(), &UserPage { visit, name, is_own, projects, form })
}

pub async fn one(app: App, visit: Visit, Path(name): Path<Name>) -> Result<Response> {
    let form = current(&app, &visit, &name).await?.editing();
    render_one(&app, visit, name, form).await
}

pub async fn change(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Posted(mut form): Posted,
) -> Result<Response> {
    let admin = visit.user()?.clone();
    form.catch_up(
        &current(&app, &visit, &name).await?,
        &["role", "projects", "disabled", "retired"],
    );
    let change = UserChange {
        role: form.edited("role", Form::required),
        projects: form.edited("projects", projects),
        disabled: form.edited("disabled", Form::ticked),
        retired: form.edited("retired", Form::ticked),
    };
    let password = Some(form.raw("password").to_owned()).filter(|it| !it.is_empty());
    if password.is_some() && admin.name == name {
        form.refuse("", "your own password is changed on your account's page");
    }
    if form.has("do", "token") && (form.has("disabled", "on") || form.has("retired", "on")) {
        form.refuse("", "a token would not work while its user is disabled or retired");
    }
    let password = password.map(|password| NewPassword { password });
    if form.is_sound()
        && form
            .blame(app.change_user(admin.clone(), name.clone(), change, password).await)?
            .is_some()
    {
        if !form.has("do", "token") {
            return Ok(visit.go("admin/users"));
        }
        let token = app
            .add_token(admin, NewToken { user: Some(name.clone()), ..NewToken::default() })
            .await?;
        return tokens::hand_over(visit, token, Role::Member, format!("admin/users/{name}"));
    }
    render_one(&app, visit, name, form).await
}
