//! Who asks for a page, and from where.

use std::net::IpAddr;
use std::sync::Arc;

use askama::Template;
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use gleaner_protocol::{Problem, Token};
use gleaner_workunits::{Digest, Span};

use super::form::Form;
use super::session;
use crate::api::{address_of, bearer_token};
use crate::error::{Error, Result};
use crate::model::Account;
use crate::rules::rights::Rank;
use crate::service::Service;
use crate::tls::IsEncrypted;

/// These answer programs, which get their errors as the API gives them.
const NOT_PAGES: [&str; 2] = ["metrics", "healthz"];

#[derive(Debug, Clone)]
pub struct Visit {
    /// Leads from this page to the top. Links are relative, so that a proxy may add a path.
    pub root: String,
    /// From the top, with its query.
    pub here: String,
    pub account: Option<Account>,
    pub session: Option<Token>,
    pub address: IpAddr,
    /// Only a page that was fetched can be fetched again to keep it fresh.
    pub is_get: bool,
    is_encrypted: bool,
    cookie_name: String,
}

fn text_of<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get_all(name).iter().next_back()?.to_str().ok()
}

fn cookie(headers: &HeaderMap, name: &str) -> Option<Token> {
    let lines =
        headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    let value =
        |cookie: &str| Token::new(cookie.trim().strip_prefix(name)?.strip_prefix('=')?).ok();
    lines.into_iter().find_map(|line| line.split(';').find_map(value))
}

/// Runs before every page, and shows its errors as pages.
pub async fn receive(service: Arc<Service>, mut request: Request, next: Next) -> Result<Response> {
    let (headers, uri) = (request.headers(), request.uri());
    // Browsers share cookies between the servers on one host.
    let cookie_name = format!("gleaner_{:.8}", service.installation().to_string());
    let (bearer, session) = (bearer_token(headers), cookie(headers, &cookie_name));
    let address = address_of(&request);
    let account = match (&bearer, &session) {
        (Some(token), _) => Some(service.authenticate(token, address).await),
        (_, Some(token)) => Some(service.owner_of_session(token).await),
        _ => None,
    };
    let account = account.filter(|it| !matches!(it, Err(Error::Unauthorized(_)))).transpose()?;
    let has_tls = matches!(request.extensions().get(), Some(IsEncrypted(true)));
    let visit = Visit {
        root: format!("./{}", "../".repeat(uri.path().matches('/').count().saturating_sub(1))),
        here: uri.path_and_query().map_or("", |it| it.as_str()).trim_start_matches('/').to_owned(),
        session: session.filter(|_| bearer.is_none()),
        account,
        address,
        is_get: request.method() != Method::POST,
        is_encrypted: has_tls || text_of(headers, "x-forwarded-proto") == Some("https"),
        cookie_name,
    };
    let is_foreign =
        text_of(headers, "sec-fetch-site").is_some_and(|it| !["same-origin", "none"].contains(&it));
    request.extensions_mut().insert(visit.clone());
    let response = match is_foreign && !visit.is_get {
        true => Error::Forbidden("the form was sent from another site".into()).into_response(),
        false => next.run(request).await,
    };
    match response
        .extensions()
        .get::<Problem>()
        .filter(|_| !NOT_PAGES.contains(&visit.here.as_str()))
    {
        None => Ok(response),
        Some(Problem { status: 401, .. }) => {
            let mut form = Form::with(visit.is_get.then_some(("next", &visit.here)));
            if !visit.is_get {
                form.refuse(
                    "",
                    "your login has ended, so nothing was done; log in, and go back to the form",
                );
            }
            session::login_page(&service, visit, form.refused(StatusCode::UNAUTHORIZED)).await
        }
        Some(problem) => page(response.status(), &ProblemPage { visit, problem }),
    }
}

#[derive(Template)]
#[template(path = "problem.html")]
struct ProblemPage<'a> {
    visit: Visit,
    problem: &'a Problem,
}

pub fn page(status: StatusCode, template: &impl Template) -> Result<Response> {
    Ok((status, Html(template.render()?)).into_response())
}

impl<S: Send + Sync> FromRequestParts<S> for Visit {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or(Error::Unauthorized("there is no session"))
    }
}

impl Visit {
    pub fn user(&self) -> Result<&Account> {
        let account =
            self.account.as_ref().ok_or(Error::Unauthorized("send a token, or log in"))?;
        account.require(Rank::User).map(|()| account)
    }

    pub fn is(&self, rank: Rank) -> bool {
        self.user().is_ok_and(|user| user.is(rank))
    }

    pub fn menu(&self) -> Vec<(&'static str, &'static str)> {
        let all = [
            ("", "Overview", true),
            ("jobs", "Jobs", true),
            ("submit/units", "Submit", self.is(Rank::Contributor)),
            ("workers", "Workers", true),
            ("report", "Report", true),
            ("volunteers", "Volunteers", true),
            ("admin/users", "Admin", self.is(Rank::Admin)),
            ("admin/events", "Events", self.is(Rank::Operator) && !self.is(Rank::Admin)),
        ];
        all.into_iter().filter(|it| it.2).map(|(path, label, _)| (path, label)).collect()
    }

    pub fn query(&self) -> Form {
        Form::decode(self.here.split_once('?').map_or("", |(_, query)| query))
    }

    /// Whether this user is in no project, and so sees no job.
    pub fn is_shut_out(&self) -> bool {
        self.user().is_ok_and(|user| user.scope().is_some() && user.projects.is_empty())
    }

    pub fn is_at(&self, path: &str) -> bool {
        self.here.starts_with(path)
    }

    /// Whether this page is in the same part of the site as another.
    pub fn is_in(&self, path: &str) -> bool {
        self.here.split(['/', '?']).next() == path.split('/').next()
    }

    /// Every form carries this. Another site cannot know it, and so cannot use the cookie.
    pub fn csrf(&self) -> String {
        let of = |session: &Token| Digest::of(format!("csrf {}", session.expose())).to_string();
        self.session.as_ref().map(of).unwrap_or_default()
    }

    pub fn check_csrf(&self, sent: &str) -> Result<()> {
        self.user()?;
        // Digests are compared, so that the time says nothing of the right value.
        match self.session.is_none() || Digest::of(sent) == Digest::of(self.csrf()) {
            true => Ok(()),
            false => Err(Error::Forbidden(
                "the form is from an earlier login; load its page again".into(),
            )),
        }
    }

    /// `path` is from the top.
    pub fn go(&self, path: &str) -> Response {
        let path = if path.bytes().all(|byte| byte.is_ascii_graphic()) { path } else { "" };
        Redirect::to(&format!("{}{path}", self.root)).into_response()
    }

    /// Only for pages at the top, whose folder is then the cookie's path.
    pub fn go_with_cookie(&self, path: &str, value: &str, lifecycle: Span) -> Response {
        let (seconds, secure) =
            (lifecycle.duration().as_secs(), if self.is_encrypted { "; Secure" } else { "" });
        let cookie = format!(
            "{}={value}; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}",
            self.cookie_name
        );
        ([(header::SET_COOKIE, cookie)], self.go(path)).into_response()
    }
}
