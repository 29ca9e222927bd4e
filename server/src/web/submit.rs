//! The forms that submit jobs.

use std::collections::BTreeMap;

use askama::Template;
use axum::extract::Multipart;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::jobs::{PageQuery, Submitted};
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::job::{Checkpointing, JobFile, Needs};
use gleaner_workunits::mpi::{BatchScript, Mpi, MpiRequest, Part};
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::range::Range;
use gleaner_workunits::split::{Format, Grid, Split};
use gleaner_workunits::{Invalid, Name, invalid, random_hex, toml_file};
use serde::Deserialize;

use super::form::Form;
use super::show;
use super::upload::{EACH_FILE, Upload};
use super::visit::{self, Visit};
use crate::api::{App, Path};
use crate::error::{Error, Result};
use crate::rules::rights::{Rank, Right};
use crate::service::Author;

/// What only a shell would understand.
const SHELL_WORDS: [&str; 9] = ["|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"];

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

async fn render(app: App, visit: Visit, kind: Kind, form: Form) -> Result<Response> {
    let (user, first) = (visit.user()?, PageQuery::default());
    user.require(Rank::Contributor)?;
    let projects = app.projects(user, &first).await?.items.into_iter().map(|project| project.name);
    let projects = projects.filter(|project| user.may(Right::Work, project)).collect();
    let clusters =
        app.clusters(user, &first).await?.items.into_iter().map(|cluster| cluster.name).collect();
    visit::page(form.status(), &SubmitPage { visit, kind, form, projects, clusters })
}

pub async fn page(app: App, visit: Visit, Path(kind): Path<Kind>) -> Result<Response> {
    render(
        app,
        visit,
        kind,
        Form::with([("split", "range"), ("project", Name::default_project().as_str())]),
    )
    .await
}

pub async fn submit(
    app: App,
    visit: Visit,
    Path(kind): Path<Kind>,
    parts: Multipart,
) -> Result<Response> {
    let mut upload = Upload::receive(&app, &visit, parts).await?;
    let job = match kind {
        Kind::Units => units(&mut upload),
        Kind::Mpi => mpi(&mut upload),
        Kind::File => job_file(&mut upload),
    };
    if let Some(job) = job.filter(|_| upload.form.is_sound()) {
        let author = Author { account: visit.user()?.clone(), key: upload.form.optional("key") };
        let outcome =
            app.submit_from(author, job, upload.staging.path().to_owned()).await.map_err(|error| {
                match error {
                    Error::Invalid(error) => upload.without_folder(error).into(),
                    error => error,
                }
            });
        if let Some(job) = upload.form.blame(outcome)? {
            return announce(visit, job);
        }
    }
    render(app, visit, kind, upload.form).await
}

/// A name that exists is taken as it stands, even if it holds wildcards.
fn patterns<'a>(paths: impl Iterator<Item = &'a InnerPath>) -> Result<Vec<Pattern>, Invalid> {
    paths.map(|path| path.as_str().parse()).collect()
}

fn files(upload: &mut Upload) -> Vec<Pattern> {
    let files = patterns(upload.files_in("files").chain(upload.files_in("folder")));
    upload.form.check("files", files).unwrap_or_default()
}

fn command(form: &mut Form) -> Vec<String> {
    let words: Vec<String> = form.words("command");
    let fault = match words.iter().find(|word| SHELL_WORDS.contains(&word.as_str())) {
        Some(word) => {
            format!("no shell reads it, so `{word}` would be an argument; write sh -c '…'")
        }
        None if words.is_empty() => "this must be filled in".to_owned(),
        None => return words,
    };
    form.check("command", Err(fault)).unwrap_or_default()
}

fn env(form: &mut Form) -> BTreeMap<String, String> {
    let pair = |word: String| match word.split_once('=') {
        _ if word.ends_with([',', ';']) => Err("separate them with spaces alone".to_owned()),
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(format!("write {word}=VALUE")),
    };
    let pairs = form.words("env").into_iter().map(pair).collect();
    form.check("env", pairs).unwrap_or_default()
}

fn split(upload: &mut Upload) -> Option<Split<Pattern>> {
    let form = &mut upload.form;
    match form.raw("split") {
        "table" => {
            let table = patterns(upload.files_in("table")).ok().and_then(|mut files| files.pop());
            let format = toml_file::parse(&upload.form.raw("reading").replace("split.", ""));
            let mut format: Format = upload.form.check("reading", format)?;
            format.decimal_comma =
                upload.form.has("decimal_comma", "on").then_some(true).or(format.decimal_comma);
            Some(Split::Table(upload.form.check("table", table.ok_or("choose a file"))?, format))
        }
        "each_file" => {
            // A folder of their own keeps them apart from the files that every unit gets.
            let names = Vec::from_iter(upload.files_in(EACH_FILE).map(InnerPath::as_str));
            let chosen = match names.iter().find(|name| name.contains("/.")) {
                Some(hidden) => {
                    Err(format!("{hidden} is hidden, and would get no unit; rename it"))
                }
                None if names.is_empty() => Err("choose some files".to_owned()),
                None => Ok(()),
            };
            upload.form.check(EACH_FILE, chosen)?;
            upload.form.check(EACH_FILE, format!("{EACH_FILE}/*").parse()).map(Split::EachFile)
        }
        "grid" => {
            let axes: String = form.required("grid")?;
            form.check("grid", Grid::parse(&axes)).map(Split::Grid)
        }
        _ => form.required("range").map(Split::Range),
    }
}

fn units(upload: &mut Upload) -> Option<JobFile> {
    let (files, split, form) = (files(upload), split(upload), &mut upload.form);
    let (usual, saved) =
        (JobFile::new(command(form), Range::single()), form.patterns("checkpoint"));
    let needs = Needs {
        cores: form.count("cores").unwrap_or(usual.needs.cores),
        memory: form.optional("memory"),
        gpus: form.count("gpus").unwrap_or_default(),
        expected_time: form.optional("expected_time"),
        time_limit: form.optional("time_limit"),
        ..Needs::default()
    };
    Some(JobFile {
        name: form.optional("name"),
        files,
        outputs: form.patterns("outputs"),
        env: env(form),
        retries: form.count("retries").unwrap_or(usual.retries),
        needs,
        checkpoint: (!saved.is_empty())
            .then(|| Checkpointing { files: saved, ..Checkpointing::default() }),
        project: form.required("project")?,
        split: split?,
        ..usual
    })
}

fn job_file(upload: &mut Upload) -> Option<JobFile> {
    let chosen = upload.files_in("job").next().map(|name| upload.staging.path().join(name));
    let path = upload.form.check("job", chosen.ok_or("choose a file"))?;
    let job = JobFile::read(&path).map_err(|error| upload.without_folder(error));
    upload.form.check("job", job)
}

/// Its text, its job's name and its interpreter.
fn batch_script(
    upload: &Upload,
    file: &InnerPath,
) -> Result<(String, String, Vec<String>), Invalid> {
    let text = toml_file::text_of(&upload.staging.path().join(file));
    let text = text.map_err(|error| upload.without_folder(error))?;
    let script = BatchScript::read(&text)?;
    script.check_for_a_server()?;
    if let Some(name) = script.inherited().next() {
        return Err(invalid!(
            "the script exports ${name}, which a form does not have; write {name}=VALUE"
        ));
    }
    let (name, interpreter) =
        (script.name().unwrap_or(file.as_str()).to_owned(), script.interpreter()?);
    Ok((text, name, interpreter))
}

fn mpi(upload: &mut Upload) -> Option<JobFile> {
    let script = upload.files_in("script").next().map(|file| batch_script(upload, file));
    let (files, form) = (files(upload), &mut upload.form);
    let (script, name, command) = match script {
        Some(script) => {
            let has_both = !form.raw("command").trim().is_empty();
            form.check(
                "command",
                if has_both { Err("give a command or a script, not both") } else { Ok(()) },
            );
            form.check("script", script)
                .map(|(text, name, command)| (Some(text), Some(name), command))?
        }
        None => {
            ["ranks", "time"].into_iter().for_each(|name| drop(form.required::<String>(name)));
            (None, None, command(form))
        }
    };
    let is_given = |part: &Part| !form.raw(part.as_str()).trim().is_empty();
    let overrides = Some(Part::ALL.iter().copied().filter(is_given).collect());
    let mpi = Mpi {
        ranks: form.count("ranks").unwrap_or_default(),
        time: form.optional("time").unwrap_or_default(),
        nodes: form.count("nodes"),
        threads: form.count("threads"),
        memory: form.optional("memory"),
        gpus: form.count("gpus").unwrap_or_default(),
        partition: form.optional("partition"),
        account: form.optional("account"),
        launcher: form.optional("launcher"),
        script,
        overrides,
        ..Mpi::default()
    };
    let request = MpiRequest {
        command,
        name: form.optional("name").or(name),
        files,
        outputs: form.patterns("outputs"),
        env: env(form),
        restarts: form.count("restarts").unwrap_or_default(),
        after: Vec::new(),
        inputs_from: Vec::new(),
        cluster: form.optional("cluster"),
        arch: None,
        webhook: None,
        project: form.required("project").filter(|_| form.is_sound())?,
        mpi: form.blame(mpi.complete().map_err(Error::from)).ok()??,
    };
    Some(request.into())
}
