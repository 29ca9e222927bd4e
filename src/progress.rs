//! A job's progress: `status` and `wait`.

use std::time::Duration;

use anyhow::Result;
use gleaner_link::client::{self, Client};
use gleaner_link::jobs::{JobStatus, UnitCounts};
use gleaner_workunits::ids::JobId;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::quantity::Span;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Outcome;
use crate::terminal::{self, BARS, Printer, say};

/// How long a command that follows a job waits for a server that has gone away.
pub const DOWNTIME: Duration = Duration::from_secs(3600);
const REFRESH: Span = Span::from_secs(1);
/// A reason for waiting is shown once it has held for this many refreshes.
const STEADY: u32 = 3;

fn summary(status: &JobStatus) -> String {
    let UnitCounts { total, waiting, running, done, failed, cancelled } = status.units;
    let others =
        [(failed, "failed"), (cancelled, "cancelled"), (running, "running"), (waiting, "waiting")];
    let others = others.iter().filter(|(count, _)| *count > 0);
    let others: String = others.map(|(count, state)| format!(", {count} {state}")).collect();
    let JobStatus { id, name, state, .. } = status;
    format!("job {id} ({name}) {state}: {done} of {total} units done{others}")
}

pub fn print(status: &JobStatus, printer: Printer) -> Result<()> {
    let mut lines = vec![summary(status)];
    let codes = status.exit_codes.iter().map(|(code, count)| format!("{code} ({count})"));
    let codes = codes.collect::<Vec<_>>().join(", ");
    lines.extend((!codes.is_empty()).then(|| format!("exit codes: {codes}")));
    lines.extend(status.waiting_reasons.iter().map(|reason| format!("waiting: {reason}")));
    Ok(printer.result(status, lines.join("\n"))?)
}

pub async fn list(client: &Client, printer: Printer) -> Result<()> {
    let (mut jobs, mut page) = (Vec::new(), client.jobs(None).await?);
    while !page.items.is_empty() {
        jobs.append(&mut page.items);
        page = client.jobs(Some(page.cursor)).await?;
    }
    jobs.reverse();
    let heading =
        ["JOB", "STATE", "DONE", "FAILED", "RUNNING", "WAITING", "NAME"].map(String::from);
    let rows = jobs.iter().map(|JobStatus { id, name, state, units, .. }| {
        let [done, failed, running, waiting] =
            [units.done, units.failed, units.running, units.waiting].map(|n| n.to_string());
        [id.to_string(), state.to_string(), done, failed, running, waiting, name.replace('\n', " ")]
    });
    let rows: Vec<_> = [heading].into_iter().chain(rows).collect();
    Ok(printer.result(&jobs, terminal::table(&rows))?)
}

pub async fn wait(client: &Client, job: JobId) -> Result<JobStatus> {
    wait_until(client, job, |_| false).await
}

/// As a command: Ctrl-C ends the waiting, and not the job.
pub async fn follow(client: &Client, job: JobId, printer: Printer) -> Result<Outcome> {
    match terminal::interruption()?.run_until_cancelled(wait(client, job)).await {
        Some(status) => conclude(&status?, printer),
        None => {
            say!("job {job} goes on; use `gleaner wait {job}` or `gleaner cancel {job}`");
            Ok(Outcome::WorkFailed)
        }
    }
}

/// Follows a job until it is over, or `enough` says so.
pub async fn wait_until(
    client: &Client,
    job: JobId,
    enough: impl Fn(&JobStatus) -> bool,
) -> Result<JobStatus> {
    let mut status = client.status(job, None).await?;
    let settled = |units: UnitCounts| (units.done + units.failed).cast_unsigned();
    let style = |pace| {
        ProgressStyle::with_template(&format!(
            "{{wide_bar}} {{human_pos}}/{{human_len}} units{pace}{{msg}}"
        ))
    };
    let bar = BARS.add(ProgressBar::new(status.units.total.cast_unsigned()));
    let bar = bar.with_style(style("")?);
    let bar = bar.with_position(settled(status.units)).with_finish(ProgressFinish::AndClear);
    bar.reset_eta();

    let mut steady_for = 0;
    while !status.state.is_over() && !enough(&status) {
        let news = client::persist(DOWNTIME, || client.status(job, Some(REFRESH))).await?;
        steady_for = if gist(&news) == gist(&status) { steady_for + 1 } else { 1 };
        status = news;
        if steady_for == STEADY {
            status.waiting_reasons.iter().for_each(|reason| say!("waiting: {reason}"));
        }
        if settled(status.units) > bar.position() {
            bar.set_style(style(", {per_sec:1}, {eta} left")?);
            bar.set_position(settled(status.units));
        }
        bar.set_message(match status.units.failed {
            0 => String::new(),
            failed => format!(", {failed} failed"),
        });
    }
    Ok(status)
}

/// The reasons without their figures, so that a growing time is no news.
fn gist(status: &JobStatus) -> String {
    status.waiting_reasons.concat().replace(|c: char| c.is_ascii_digit(), "")
}

pub fn conclude(status: &JobStatus, printer: Printer) -> Result<Outcome> {
    printer.result(status, "")?;
    say!("{}", summary(status));
    Ok(if status.state == JobState::Done { Outcome::Success } else { Outcome::WorkFailed })
}
