//! Logging in and out, and one's own account.

use askama::Template;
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
    has_password: bool,
    is_saved: bool,
}

#[derive(Deserialize)]
pub struct Link {
    code: Option<Token>,
    /// The page to go on to.
    next: Option<String>,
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
            form.refuse("", &error);
            login_page(service, visit, form.refused(error.status())).await
        }
        Err(error) => Err(error),
    }
}

pub async fn login(
    app: App,
    visit: Visit,
    Query(Link { code, next }): Query<Link>,
) -> Result<Response> {
    let form = Form::with(next.map(|next| ("next", next)));
    match code {
        Some(code) => enter(&app, visit, form, app.redeem(code).await).await,
        None => login_page(&app, visit, form).await,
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

async fn account_page(app: &App, visit: Visit, form: Form) -> Result<Response> {
    let (user, is_saved) = (visit.user()?.clone(), !visit.is_get && form.is_sound());
    let has_password = app.has_password(&user).await?;
    page(form.status(), &AccountPage { visit, user, form, has_password, is_saved })
}

pub async fn account(app: App, visit: Visit) -> Result<Response> {
    account_page(&app, visit, Form::default()).await
}

pub async fn set_password(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    let (user, password) = (visit.user()?, form.raw("password").to_owned());
    if password != form.raw("again") {
        form.refuse("again", "the two passwords differ");
    } else if form
        .blame(app.confirm_password(user, form.raw("current"), visit.address).await)?
        .is_some()
    {
        form.blame(
            app.set_password(user, &user.name, NewPassword { password }, visit.session.clone())
                .await,
        )?;
    }
    account_page(&app, visit, form).await
}
