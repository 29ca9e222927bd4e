//! Logging in and out, and one's own account.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::Token;
use gleaner_protocol::accounts::NewPassword;
use gleaner_workunits::{Name, Span};
use serde::Deserialize;

use super::form::{Form, Posted};
use super::show;
use super::visit::{Visit, page};
use crate::api::{App, Query};
use crate::error::{Error, Result};
use crate::model::Account;
use crate::service::{SESSION_TIME, Service};

#[derive(Template)]
#[template(path = "login.html")]
struct LoginPage {
    visit: Visit,
    form: Form,
    public: Vec<Name>,
}

#[derive(Template)]
#[template(path = "account.html")]
struct AccountPage {
    visit: Visit,
    user: Account,
    form: Form,
    is_saved: bool,
}

#[derive(Deserialize)]
pub struct Link {
    code: Option<Token>,
}

pub async fn login_page(service: &Service, visit: Visit, form: Form) -> Result<Response> {
    page(form.status(), &LoginPage { visit, form, public: service.public_projects().await? })
}

async fn enter(
    service: &Service,
    visit: Visit,
    mut form: Form,
    session: Result<Token>,
) -> Result<Response> {
    match session {
        Ok(session) => Ok(visit.go_with_cookie(form.raw("next"), session.expose(), SESSION_TIME)),
        Err(error @ (Error::Unauthorized(_) | Error::Http(..))) => {
            form.check::<()>("", Err(&error));
            login_page(service, visit, form.refused(error.status())).await
        }
        Err(error) => Err(error),
    }
}

pub async fn login(app: App, visit: Visit, Query(Link { code }): Query<Link>) -> Result<Response> {
    match code {
        Some(code) => enter(&app, visit, Form::default(), app.redeem(code).await).await,
        None => login_page(&app, visit, Form::default()).await,
    }
}

pub async fn log_in(app: App, visit: Visit, form: Form) -> Result<Response> {
    let session =
        app.log_in(form.raw("name"), form.raw("password").to_owned(), visit.address).await;
    enter(&app, visit, form, session).await
}

pub async fn log_out(app: App, visit: Visit, _: Posted) -> Result<Response> {
    if let Some(session) = visit.session.clone() {
        app.log_out(session).await?;
    }
    Ok(visit.go_with_cookie("login", "", Span::ZERO))
}

pub async fn account(visit: Visit) -> Result<Response> {
    page(
        StatusCode::OK,
        &AccountPage { user: visit.user()?.clone(), visit, form: Form::default(), is_saved: false },
    )
}

pub async fn set_password(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    let user = visit.user()?.clone();
    if form.raw("password") == form.raw("again") {
        change_password(&app, &visit, &user.name, &mut form).await?;
    } else {
        form.check::<()>("again", Err("the two passwords differ"));
    }
    page(form.status(), &AccountPage { visit, user, is_saved: form.is_sound(), form })
}

pub async fn change_password(
    service: &Service,
    visit: &Visit,
    name: &Name,
    form: &mut Form,
) -> Result<()> {
    let new = NewPassword { password: form.raw("password").to_owned() };
    let outcome = service.set_password(visit.user()?, name, new, visit.session.clone()).await;
    form.blame(outcome).map(drop)
}
