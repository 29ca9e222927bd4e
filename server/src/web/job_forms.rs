//! The job that each kind of form describes.

use std::collections::BTreeMap;

use gleaner_workunits::files::InnerPath;
use gleaner_workunits::job::{Checkpointing, JobFile, Needs};
use gleaner_workunits::mpi::{BatchScript, Mpi, MpiRequest, Part};
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::range::Range;
use gleaner_workunits::split::{Format, Grid, Split};
use gleaner_workunits::{Field, Invalid, invalid, toml_file};

use super::form::Form;
use super::show;
use super::upload::{EACH_FILE, Upload};
use crate::error::{Error, Result};

/// What only a shell would understand.
const SHELL_WORDS: [&str; 9] = ["|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"];
const USUAL_JOB_FILE: &str = "job.toml";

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

pub fn units(upload: &mut Upload) -> Option<JobFile> {
    let (files, split, form) = (files(upload), split(upload), &mut upload.form);
    let (usual, saved) =
        (JobFile::new(command(form), Range::single()), form.patterns("checkpoint"));
    let needs = Needs {
        cores: form.count("cores", 1).unwrap_or(usual.needs.cores),
        memory: form.optional("memory"),
        gpus: form.count("gpus", 0).unwrap_or_default(),
        expected_time: form.optional("expected_time"),
        time_limit: form.optional("time_limit"),
        ..Needs::default()
    };
    Some(JobFile {
        name: form.optional("name"),
        files,
        outputs: form.patterns("outputs"),
        env: env(form),
        retries: form.count("retries", 0).unwrap_or(usual.retries),
        needs,
        checkpoint: (!saved.is_empty())
            .then(|| Checkpointing { files: saved, ..Checkpointing::default() }),
        project: form.required("project")?,
        split: split?,
        ..usual
    })
}

/// The job file among those at the top of an uploaded folder: the one that was chosen, or else the
/// usual or the only one. Absent if the folder is only one of the chosen job's files.
fn own_job_file<'a>(
    folder: &[&'a InnerPath],
    chosen: Option<&InnerPath>,
) -> Result<Option<&'a InnerPath>, String> {
    let is_at_the_top = |path: &&InnerPath| path.as_str().matches('/').count() == 1;
    let mut top = Vec::from_iter(folder.iter().copied().filter(is_at_the_top));
    let name = chosen.map_or(USUAL_JOB_FILE, InnerPath::file_name);
    let named = top.iter().copied().find(|path| path.file_name() == name);
    top.retain(|path| path.as_str().ends_with(".toml"));
    match top[..] {
        _ if named.is_some() || chosen.is_some() => Ok(named),
        [only] => Ok(Some(only)),
        [] => Err("choose a job file, or a folder that has one at its top".into()),
        _ => Err(format!("choose one of the folder's job files: {}", show::list(top))),
    }
}

pub fn job_file(upload: &mut Upload) -> Option<JobFile> {
    let (chosen, staging) =
        (upload.files_in("job").next().cloned(), upload.staging.path().to_owned());
    let own = own_job_file(&Vec::from_iter(upload.files_in("folder")), chosen.as_ref())
        .map(|it| it.cloned());
    let own = upload.form.check("job", own)?;
    if let Some(own) = &own {
        upload.root = staging.join(own).with_file_name("").components().collect();
        if upload.files_in("files").next().is_some() {
            upload.form.refuse("files", "the job's whole folder is chosen, so put these into that");
        }
    }
    let job =
        JobFile::read(&staging.join(chosen.or(own)?)).map_err(|error| upload.without_folder(error));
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

pub fn mpi(upload: &mut Upload) -> Option<JobFile> {
    let script = upload.files_in("script").next().map(|file| batch_script(upload, file));
    let (files, form) = (files(upload), &mut upload.form);
    let (script, name, command) = match script {
        Some(script) => {
            let has_both = !form.raw("command").trim().is_empty();
            form.check(
                "command",
                if has_both { Err("give a command or a script, not both") } else { Ok(()) },
            );
            form.blame(script.map_err(|error| error.about(Field::Script).into()))
                .ok()?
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
        ranks: form.count("ranks", 1).unwrap_or_default(),
        time: form.optional("time").unwrap_or_default(),
        nodes: form.count("nodes", 1),
        threads: form.count("threads", 1),
        memory: form.optional("memory"),
        gpus: form.count("gpus", 0).unwrap_or_default(),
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
        restarts: form.count("restarts", 0).unwrap_or_default(),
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
