//! The forms that submit jobs. A job is first previewed, and what then starts is exactly that.

use askama::Template;
use axum::extract::Multipart;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::jobs::Submitted;
use gleaner_protocol::outlook::ClusterState;
use gleaner_workunits::{Digest, JobSpec, Name, random_hex};
use serde::Deserialize;

use super::form::Form;
use super::paging::all_pages;
use super::upload::Upload;
use super::visit::{self, Visit};
use super::{job_forms, show};
use crate::api::{App, Path};
use crate::error::{Error, Result};
use crate::rules::rights::{Rank, Right};
use crate::service::{Author, Preview};

/// The fields that nobody types.
const HIDDEN: [&str; 5] = ["csrf", "key", "do", "spec", "previewed"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Units,
    File,
    Mpi,
}

#[derive(Template)]
#[template(path = "submit.html")]
struct SubmitPage {
    visit: Visit,
    kind: Kind,
    form: Form,
    projects: Vec<Name>,
    clusters: Vec<Name>,
    preview: Option<Preview>,
}

#[derive(Template)]
#[template(path = "submitted.html")]
struct SubmittedPage {
    visit: Visit,
    job: Submitted,
}

/// Goes to the job's page, unless there are warnings to read first.
pub fn announce(visit: Visit, job: Submitted) -> Result<Response> {
    match job.warnings.is_empty() {
        true => Ok(visit.go(&format!("jobs/{}", job.id))),
        false => visit::page(StatusCode::CREATED, &SubmittedPage { visit, job }),
    }
}

/// Changes with anything that is typed or ticked.
fn typed(form: &Form) -> String {
    let pairs = form.pairs().iter().map(|(name, value)| (name.as_str(), value.trim()));
    let pairs = pairs.filter(|(name, value)| !HIDDEN.contains(name) && !value.is_empty());
    Digest::of(format!("{:?}", Vec::from_iter(pairs))).to_string()
}

fn script(spec: &JobSpec) -> Option<&str> {
    spec.mpi.as_ref()?.script.as_deref()
}

fn json(spec: &JobSpec) -> String {
    serde_json::to_string(spec).unwrap_or_default()
}

async fn render(
    app: App,
    visit: Visit,
    kind: Kind,
    form: Form,
    preview: Option<Preview>,
) -> Result<Response> {
    let user = visit.user()?;
    user.require(Rank::Contributor)?;
    let projects = all_pages(async |it| app.projects(user, &it).await).await?.into_iter();
    let projects = projects
        .filter(|it| !it.retired && user.may(Right::Work, &it.name))
        .map(|it| it.name)
        .collect();
    let clusters = all_pages(async |it| app.clusters(user, &it).await).await?.into_iter();
    let clusters =
        clusters.filter(|it| it.state != ClusterState::Retired).map(|it| it.name).collect();
    visit::page(form.status(), &SubmitPage { visit, kind, form, projects, clusters, preview })
}

pub async fn page(app: App, visit: Visit, Path(kind): Path<Kind>) -> Result<Response> {
    let form = Form::with([("split", "range"), ("project", Name::default_project().as_str())]);
    render(app, visit, kind, form, None).await
}

pub async fn submit(
    app: App,
    visit: Visit,
    Path(kind): Path<Kind>,
    parts: Multipart,
) -> Result<Response> {
    let mut upload = Upload::receive(&app, &visit, parts).await?;
    let author = Author { account: visit.user()?.clone(), key: upload.form.optional("key") };
    if !upload.form.has("do", "start") {
        let preview = preview(&app, author, kind, &mut upload).await?;
        return render(app, visit, kind, upload.form, preview).await;
    }
    let is_as_previewed = !upload.has_files() && upload.form.has("previewed", &typed(&upload.form));
    let mut form = upload.form;
    match serde_json::from_str(form.raw("spec")).ok().filter(|_| is_as_previewed) {
        None => form.refuse("", "the form has changed since its preview; preview it again"),
        Some(spec) => {
            if let Some(job) = form.blame(app.0.submit(author, spec, None).await)? {
                return Ok(visit.go(&format!("jobs/{}", job.id)));
            }
        }
    }
    render(app, visit, kind, form, None).await
}

async fn preview(
    app: &App,
    author: Author,
    kind: Kind,
    upload: &mut Upload,
) -> Result<Option<Preview>> {
    let job = match kind {
        Kind::Units => job_forms::units(upload),
        Kind::Mpi => job_forms::mpi(upload),
        Kind::File => job_forms::job_file(upload),
    };
    let Some(job) = job.filter(|_| upload.form.is_sound()) else { return Ok(None) };
    let preview =
        app.preview(author, job, upload.root.clone()).await.map_err(|error| match error {
            Error::Invalid(error) => upload.without_folder(error).into(),
            error => error,
        });
    upload.form.blame(preview)
}
