//! The page of volunteers and their credit.

use askama::Template;
use axum::response::Response;
use gleaner_protocol::accounts::Role;
use gleaner_protocol::jobs::PageQuery;
use gleaner_protocol::volunteers::{VolunteerChange, VolunteerState, VolunteerStatus};
use gleaner_workunits::Name;

use super::form::{Form, Posted};
use super::paging::{Listing, one_page};
use super::visit::{self, Visit};
use super::{show, tokens};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::rules::rights::Rank;

#[derive(Template)]
#[template(path = "volunteers.html")]
struct VolunteersPage {
    visit: Visit,
    volunteers: Listing<VolunteerStatus>,
    form: Form,
}

async fn render(app: App, visit: Visit, query: &PageQuery, form: Form) -> Result<Response> {
    let volunteers =
        one_page(query.clone(), async |it| app.volunteers(visit.user()?, &it).await).await?;
    visit::page(form.status(), &VolunteersPage { visit, volunteers, form })
}

pub async fn page(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    render(app, visit, &query, Form::default()).await
}

pub async fn add(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    visit.user()?.require(Rank::Admin)?;
    if let Some(name) = form.required("name") {
        let added = app.add_volunteer(visit.user()?.clone(), name).await;
        if let Some(added) = form.blame(added)? {
            return tokens::hand_over(visit, added, Role::Volunteer, "volunteers".into());
        }
    }
    render(app, visit, &PageQuery::default(), form).await
}

pub async fn change(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Posted(form): Posted,
) -> Result<Response> {
    let change = VolunteerChange { disabled: Some(form.has("disabled", "on")) };
    app.change_volunteer(visit.user()?.clone(), name, change).await?;
    Ok(visit.go("volunteers"))
}
