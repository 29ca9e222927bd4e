//! The page of tokens.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::accounts::{Credentials, NewToken, Role, TokenStatus};
use gleaner_protocol::jobs::PageQuery;

use super::form::{Form, Posted};
use super::paging::{Listing, one_page};
use super::show;
use super::visit::{self, Visit};
use crate::api::{App, Path, Query};
use crate::error::Result;

#[derive(Template)]
#[template(path = "tokens.html")]
struct TokensPage {
    visit: Visit,
    tokens: Listing<TokenStatus>,
    form: Form,
}

#[derive(Template)]
#[template(path = "new-token.html")]
struct NewTokenPage {
    visit: Visit,
    credentials: Credentials,
    role: Role,
    back: String,
}

/// Shows a token, this once. `back` is the page to go on to.
pub fn hand_over(
    visit: Visit,
    credentials: Credentials,
    role: Role,
    back: String,
) -> Result<Response> {
    visit::page(StatusCode::CREATED, &NewTokenPage { visit, credentials, role, back })
}

async fn render(app: App, visit: Visit, query: &PageQuery, form: Form) -> Result<Response> {
    let tokens = one_page(query.clone(), async |it| app.tokens(visit.user()?, &it).await).await?;
    visit::page(form.status(), &TokensPage { visit, tokens, form })
}

pub async fn page(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    render(app, visit, &query, Form::default()).await
}

pub async fn add(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    let new = NewToken {
        user: None,
        cluster: form.optional("cluster"),
        volunteer: form.optional("volunteer"),
        label: form.optional("label").unwrap_or_default(),
        expires_in: form.optional("expires_in"),
        worker: form.has("worker", "on"),
    };
    let (role, back) = match (&new.cluster, &new.volunteer) {
        (Some(_), _) => (Role::Cluster, "admin/clusters"),
        (_, Some(_)) => (Role::Volunteer, "volunteers"),
        _ => (Role::Member, "tokens"),
    };
    if form.is_sound()
        && let Some(added) = form.blame(app.add_token(visit.user()?.clone(), new).await)?
    {
        return hand_over(visit, added, role, back.into());
    }
    render(app, visit, &PageQuery::default(), form).await
}

pub async fn revoke(app: App, visit: Visit, Path(id): Path<i64>, _: Posted) -> Result<Response> {
    app.revoke_token(visit.user()?.clone(), id, visit.session.clone()).await?;
    Ok(visit.go("tokens"))
}
