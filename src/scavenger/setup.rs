//! Getting a scavenger going: `init`, `check`, `install` and `capture`.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gleaner_adapters::{Survey, System};
use gleaner_scavenger::config::Config;
use gleaner_scavenger::setup::check::{self, Finding, Severity};
use gleaner_scavenger::setup::crontab::{Entry, Table, Task};
use gleaner_scavenger::setup::{capture, init};
use gleaner_scavenger::state::StateFolder;
use gleaner_scavenger::{batch_system, setup};
use gleaner_transport::client::ServerUrl;
use gleaner_workunits::packing::JobSource;
use gleaner_workunits::{Span, counted, durable};
use serde_json::json;

use crate::Outcome;
use crate::terminal::{self, Printer, say};

const SITE_FILE_GUIDE: &str = "\
# To limit every Gleaner here to some partitions, or to turn it off, write /etc/gleaner/site.toml:
#   partitions = [\"scavenge\"]
#   enabled = false";

#[derive(Debug, clap::Args)]
pub struct InitArguments {
    /// slurm, pbs, torque, cleo or suppz [default: the one whose commands are here]
    #[arg(long, value_name = "NAME", value_parser = system)]
    scheduler: Option<System>,
    /// The server to work for [default: none, for your own queue or `gleaner run --scavenge`]
    #[arg(long, value_name = "URL")]
    server: Option<ServerUrl>,
    /// Allow an http:// address beyond this machine, to which the token travels unencrypted
    #[arg(long, requires = "server")]
    plain_http: bool,
    /// The time between looks at the queue, if the site sets one [default: 5s; a terminal asks]
    #[arg(long, value_name = "DURATION")]
    poll: Option<Span>,
}

#[derive(Debug, clap::Args)]
pub struct InstallArguments {
    /// What starts it
    #[arg(long, value_parser = table, value_name = "cron|scrontab", default_value = "cron")]
    via: Table,
    /// Run this job with `gleaner run --scavenge` until it is over, instead of working for a server or your queue
    #[arg(long, value_name = "JOB.toml")]
    pub run: Option<PathBuf>,
    /// The folder for that job's results
    #[arg(long, value_name = "DIR", default_value = "results", requires = "run")]
    out: PathBuf,
    /// An option for the job that scrontab starts, such as --partition=service
    #[arg(long = "scron", value_name = "OPTION", allow_hyphen_values = true)]
    scron_options: Vec<String>,
}

pub fn system(name: &str) -> serde_json::Result<System> {
    serde_json::from_value(name.into())
}

fn table(name: &str) -> Result<Table> {
    Table::ALL.into_iter().find(|table| table.name() == name).context("use cron or scrontab")
}

fn create_new(path: &Path) -> Result<File> {
    ensure!(!path.exists(), "{} exists already; remove it, or name another file", path.display());
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write {}", path.display()))
}

pub async fn init(
    InitArguments { scheduler, server, plain_http, poll }: InitArguments,
    file: &Path,
    printer: Printer,
) -> Result<()> {
    server.iter().try_for_each(|url| url.check_secrecy(plain_http))?;
    let (found, file) = (init::detect(scheduler).await?, std::path::absolute(file)?);
    let poll = if poll.is_none() && !file.exists() { ask_for_poll()? } else { poll };
    let folder = file.with_file_name("");
    durable::private_folder(&folder)
        .with_context(|| format!("cannot make {}", folder.display()))?;
    create_new(&file)?.write_all(found.file(server.as_ref(), plain_http, poll).as_bytes())?;

    let mut lines = vec![format!("found {}, and wrote {}", found.scheduler.name(), file.display())];
    let Survey { partitions, qos, risks, .. } = found.survey.unwrap_or_default();
    let places = partitions.iter().cloned().chain(qos.iter().map(|qos| format!("the QOS {qos}")));
    let places = Vec::from_iter(places).join(", ");
    lines.extend((!places.is_empty()).then(|| format!("it uses {places}: preemptible or free")));
    lines.extend(risks.iter().map(|risk| format!("risk: {}; {}", risk.detail, risk.fix)));
    if found.scheduler == System::Suppz {
        lines.push("support for SUPPZ is experimental; watch the first runs".to_owned());
    }
    let token = folder.join("cluster.token");
    lines.extend(server.map(|_| format!("put the cluster's token into {}", token.display())));
    lines.push("look at its `budget`, and then run `gleaner scavenger check`".to_owned());
    let value = json!({ "file": file, "scheduler": found.scheduler, "partitions": partitions, "qos": qos, "risks": risks });
    Ok(printer.result(&value, lines.join("\n"))?)
}

fn ask_for_poll() -> Result<Option<Span>> {
    if !terminal::is_interactive() {
        return Ok(None);
    }
    say!(
        "Gleaner looks at the queue every 5 s. Some sites allow that only once a minute, and owners"
    );
    terminal::tell(
        "then wait longer for their nodes. Type your site's time, such as 60s, or just Enter: ",
    );
    let answer = console::Term::stderr().read_line()?;
    Ok(Some(answer.trim()).filter(|it| !it.is_empty()).map(str::parse).transpose()?)
}

/// It needs no file, but one may say where the batch system is.
pub async fn site_guide(file: &Path, printer: Printer) -> Result<()> {
    let survey = match file.exists().then(|| Config::load_alone(file)).transpose()? {
        Some(config) => batch_system(&config, &StateFolder::at(&config.state_dir)).survey().await,
        None => init::detect(None).await?.survey,
    };
    let guide = survey?.guide + "\n" + SITE_FILE_GUIDE;
    Ok(printer.result(&json!({ "guide": guide }), &guide)?)
}

pub async fn check(config: &Config, file: &Path, printer: Printer) -> Result<Outcome> {
    let mut findings = Vec::new();
    let mut tell = |finding: Finding| {
        let verdict = match finding.verdict {
            Severity::Ok => "ok",
            Severity::Warning => "warning",
            Severity::Failure => "FAILED",
        };
        let fix = finding.fix.as_ref().map_or(String::new(), |fix| format!("\n{:9}fix: {fix}", ""));
        if !printer.json {
            let _ = printer
                .result(&(), format!("{verdict:9}{}: {}{fix}", finding.topic, finding.detail));
        }
        findings.push(finding);
    };
    check::check(config, file, &std::env::current_exe()?, &mut tell).await;
    let is_ok = findings.iter().all(|finding| finding.verdict != Severity::Failure);
    printer.result(&json!({ "ok": is_ok, "findings": findings }), "")?;
    Ok(if is_ok { Outcome::Success } else { Outcome::WorkFailed })
}

pub async fn install(
    arguments: InstallArguments,
    config: &Config,
    file: &Path,
    printer: Printer,
) -> Result<()> {
    let InstallArguments { via, run, out, scron_options } = arguments;
    let task = match run {
        Some(job) => {
            let folder = gleaner_local::RunFolder(out.clone());
            let source = JobSource {
                requeue: folder.requeues() == Some(true),
                ..JobSource::new(job.clone())
            };
            let spec = folder.read_job(&source)?.spec;
            anyhow::ensure!(
                spec.array.is_none(),
                "--run takes a job file; leave it out, and use `gleaner submit` for a script"
            );
            spec.check_requeue()?;
            Task::Run { job: job.canonicalize()?, out: std::path::absolute(out)? }
        }
        None => Task::Serve,
    };
    let (binary, file) = (std::env::current_exe()?, file.to_owned());
    let line =
        setup::install(&Entry { table: via, task, binary, file, scron_options }, config).await?;
    let mut text = format!("{} now keeps the scavenger running:\n{line}", via.name());
    if StateFolder::at(&config.state_dir).is_stopped() {
        text += "\nit takes no nodes until `gleaner scavenger start`";
    }
    Ok(printer.result(&json!({ "line": line }), text)?)
}

pub async fn capture(config: &Config, out: &Path, printer: Printer) -> Result<()> {
    let commands = capture::capture(config, create_new(out)?).await?;
    say!(
        "it shows other users' names and jobs, and on PBS their variables; read it before you send it"
    );
    let text = format!("saved the output of {} in {}", counted(commands, "command"), out.display());
    Ok(printer.result(&json!({ "file": out, "commands": commands }), text)?)
}
