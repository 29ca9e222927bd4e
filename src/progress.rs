//! A job's progress: `status` and `wait`.

use std::time::{Duration, Instant};

use anyhow::Result;
use gleaner_protocol::jobs::{Failure, JobStatus, NOBODY, UnitCounts};
use gleaner_protocol::mpi::MpiLocation;
use gleaner_protocol::search::{CoreHours, UnitCost};
use gleaner_transport::client::Client;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::{JobId, Span, counted};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::target::Target;
use crate::terminal::{self, BARS, Printer, one_line, say};
use crate::{Outcome, events, log};

/// A reason for waiting is shown once it has held for this many refreshes.
const STEADY: u32 = 3;
const BAR_STEPS: u64 = 10_000;

/// What a command that waits takes for success.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Job,
    /// It has asked for any sample itself.
    SampleOrJob,
}

impl Goal {
    pub fn outcome(self, status: &JobStatus) -> Outcome {
        let has_sampled = status.has_paused_after_its_sample() && status.units.failed == 0;
        match status.state == JobState::Done || (self == Self::SampleOrJob && has_sampled) {
            true => Outcome::Success,
            false => Outcome::WorkFailed,
        }
    }
}

pub struct Terminal;

impl gleaner_local::Console for Terminal {
    fn say(&self, message: &str) {
        say!("{message}");
    }

    fn progress_bar(&self) -> Box<dyn FnMut(&JobStatus)> {
        Box::new(bar())
    }

    fn log_warnings_only(&self) {
        log::warnings_only();
    }
}

fn summary(status: &JobStatus) -> String {
    let UnitCounts { total, waiting, running, done, failed, cancelled } = status.units;
    let others =
        [(failed, "failed"), (cancelled, "cancelled"), (running, "running"), (waiting, "waiting")];
    let others = others.iter().filter(|(count, _)| *count > 0);
    let others: String = others.map(|(count, state)| format!(", {count} {state}")).collect();
    let (JobStatus { id, state, .. }, name) = (status, one_line(&status.name));
    if let Some(MpiLocation { cluster, batch_id, .. }) = &status.mpi {
        let place = cluster
            .iter()
            .map(|it| format!(" on {it}"))
            .chain(batch_id.iter().map(|it| format!(", as batch job {it}")));
        return format!("job {id} ({name}) {state}{}", String::from_iter(place));
    }
    let remark = match status.stopped_by {
        _ if let Some(update) = status.replaced_by => format!("; job {update} has taken its place"),
        Some(unit) => format!("; unit {unit} met `stop_when`"),
        None if status.verdict.is_some() && done < total => {
            format!("; {:.1}% of the space", (1000.0 * status.progress + 1e-6).floor() / 10.0)
        }
        None if running > 0 => format!("; {:.0}% of the work", (100.0 * status.progress).floor()),
        None => String::new(),
    };
    format!("job {id} ({name}) {state}: {done} of {total} units done{others}{remark}")
}

/// Its verdict, what it will cost, and what yields have cost it.
fn findings(status: &JobStatus) -> Vec<String> {
    let verdict = status.verdict.zip(status.verdict_reason.as_ref());
    let mut lines = Vec::from_iter(verdict.map(|(it, why)| format!("verdict: {it} ({why})")));
    if status.cubes_split > 0 {
        lines.push(format!("split again: {}", counted(status.cubes_split, "cube")));
    }
    if let Some(estimate) = &status.estimate {
        let cost = |it: &UnitCost| format!("{} ({})", it.index, CoreHours(it.core_hours));
        let heaviest = Vec::from_iter(estimate.heaviest.iter().map(cost)).join(", ");
        lines.push(format!("estimate: {estimate}"));
        lines.push(format!("heaviest units (core-hours): {heaviest}"));
    }
    let left = status.seconds_left.map(|left| Span::from_secs(left as u64).roughly());
    lines.extend(left.map(|left| format!("time left: about {left}")));
    if status.lost_core_hours > 0.0 {
        lines.push(format!("lost to yields: {} core-hours", CoreHours(status.lost_core_hours)));
    }
    let losing =
        Vec::from_iter(status.losing_units.iter().map(|it| format!("{} ({it})", it.index)));
    if !losing.is_empty() {
        lines.push(format!("units that keep losing their work: {}", losing.join(", ")));
    }
    lines
}

/// The first failed units, less those that repeat the one before.
fn failures(status: &JobStatus) -> Vec<String> {
    let mut failures = status.failures.clone();
    failures.dedup_by(|a, b| (&a.reason, &a.stderr) == (&b.reason, &b.stderr));
    let describe = |Failure { index, reason, stderr }: &Failure| {
        let stderr: String =
            stderr.lines().map(|line| format!("\n    {}", one_line(line))).collect();
        let stderr = match &status.mpi {
            _ if !stderr.is_empty() => stderr,
            // Its script may have joined the two streams.
            Some(place) if place.started => {
                format!("; `gleaner logs {}` shows its output", status.id)
            }
            Some(_) => String::new(),
            None => "; it wrote nothing to standard error".to_owned(),
        };
        let which = if status.mpi.is_some() { "it".to_owned() } else { format!("unit {index}") };
        format!("{which} failed: {}{stderr}", one_line(reason))
    };
    failures.iter().map(describe).collect()
}

fn warnings(status: &JobStatus) -> impl Iterator<Item = String> {
    status.warnings.iter().map(|warning| format!("warning: {}", one_line(warning)))
}

pub fn print(mut status: JobStatus, target: &Target, printer: Printer) -> Result<()> {
    if let Some(reason) = target.standstill(&status) {
        status.waiting_reasons.retain(|it| it != NOBODY);
        status.waiting_reasons.insert(0, reason);
    }
    let status = &status;
    let mut lines = [vec![summary(status)], findings(status)].concat();
    let codes = status.exit_codes.iter().map(|(code, count)| format!("{code} ({count})"));
    let codes = codes.collect::<Vec<_>>().join(", ");
    lines.extend((!codes.is_empty()).then(|| format!("exit codes: {codes}")));
    lines.extend(
        status.waiting_reasons.iter().map(|reason| format!("waiting: {}", one_line(reason))),
    );
    lines.extend(warnings(status).chain(failures(status)));
    lines.extend(status.events.iter().map(events::line));
    let script = status.script.iter().filter(|_| status.state == JobState::Waiting);
    lines.extend(script.map(|script| format!("its script:\n{}", terminal::harmless(script))));
    Ok(printer.result(status, lines.join("\n"))?)
}

pub async fn list(client: &Client, printer: Printer) -> Result<()> {
    let mut jobs = client.jobs().await?;
    jobs.reverse();
    let heading = ["JOB", "STATE", "DONE", "FAILED", "RUNNING", "WAITING", "NAME"];
    let rows = jobs.iter().map(|JobStatus { id, name, state, units, .. }| {
        let [done, failed, running, waiting] =
            [units.done, units.failed, units.running, units.waiting].map(|n| n.to_string());
        [id.to_string(), state.to_string(), done, failed, running, waiting, name.clone()]
    });
    Ok(printer.result(&jobs, terminal::headed(heading, rows))?)
}

pub async fn status(target: &Target, printer: Printer) -> Result<()> {
    let (client, job) = target.open().await?;
    print(client.status(job, None).await?, target, printer)
}

pub async fn wait(target: &Target, printer: Printer) -> Result<Outcome> {
    let (client, job) = target.open().await?;
    if let Some(reason) = target.standstill(&client.status(job, None).await?) {
        say!("{reason}");
    }
    follow(&client, (target, job), Goal::Job, printer).await
}

/// As a command: Ctrl-C ends the waiting, and not the job.
pub async fn follow(
    client: &Client,
    (target, job): (&Target, JobId),
    goal: Goal,
    printer: Printer,
) -> Result<Outcome> {
    let followed = async {
        let status = client.follow(job, |_| false, bar()).await?;
        if let Target::Run(folder) = target {
            folder.rest().await;
        }
        anyhow::Ok(status)
    };
    let Some(status) = terminal::interruption()?.run_until_cancelled(followed).await.transpose()?
    else {
        say!("job {job} goes on; use `gleaner wait {target}` or `gleaner cancel {target}`");
        return Ok(Outcome::WorkFailed);
    };
    conclude(&status, printer)?;
    if status.has_paused_after_its_sample() {
        say!("`gleaner resume {target}` runs the rest, and with `--sample N` a larger sample");
    }
    Ok(goal.outcome(&status))
}

/// Shows each status of a job on a bar, which goes when this is dropped.
fn bar() -> impl FnMut(&JobStatus) {
    let style = ProgressStyle::with_template("{wide_bar} {msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = BARS.add(ProgressBar::new(BAR_STEPS).with_style(style));
    let (bar, began) = (bar.with_finish(ProgressFinish::AndClear), Instant::now());
    let (mut first, mut reasons, mut steady_for) = (None, String::new(), 0);
    move |status| {
        let is_steady = std::mem::replace(&mut reasons, gist(status)) == reasons;
        steady_for = if is_steady { steady_for + 1 } else { 0 };
        if steady_for == STEADY {
            status.waiting_reasons.iter().for_each(|reason| say!("waiting: {reason}"));
        }
        bar.set_position((status.progress * BAR_STEPS as f64) as u64);
        bar.set_message(pace(first.get_or_insert_with(|| status.clone()), status, began.elapsed()));
    }
}

/// The counts, and the rate and time left as the last `time` shows them.
fn pace(then: &JobStatus, now: &JobStatus, time: Duration) -> String {
    let UnitCounts { total, done, failed, .. } = now.units;
    let work = |status: &JobStatus| status.progress * status.units.total as f64;
    let rate = (work(now) - work(then)) / time.as_secs_f64();
    let mut text = format!("{}/{total} units", done + failed);
    if rate > 0.0 {
        let (count, unit) = if rate < 1.0 { (rate * 3600.0, "h") } else { (rate, "s") };
        let left = now.seconds_left.unwrap_or((total as f64 - work(now)) / rate);
        let left = Span::from_secs(left as u64);
        text += &format!(", {count:.1}/{unit}, {} left", HumanDuration(left.duration()));
    }
    text + &if failed > 0 { format!(", {failed} failed") } else { String::new() }
}

/// The reasons without their figures, so that a growing time is no news.
fn gist(status: &JobStatus) -> String {
    status.waiting_reasons.concat().replace(|c: char| c.is_ascii_digit(), "")
}

pub fn conclude(status: &JobStatus, printer: Printer) -> Result<()> {
    printer.result(status, "")?;
    say!("{}", summary(status));
    let reasons = status.waiting_reasons.iter().filter(|_| status.paused_itself).cloned();
    let lines = reasons.chain(findings(status)).chain(warnings(status)).chain(failures(status));
    lines.for_each(|line| say!("{line}"));
    Ok(())
}
