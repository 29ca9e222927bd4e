//! `gleaner peek`.

use anyhow::{Context, Result};
use gleaner_protocol::jobs::{AttemptLog, AttemptsQuery, Selection};
use gleaner_protocol::peek::PEEK_BYTES;
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::output::Output;
use gleaner_workunits::{Span, UnitIndex};
use serde_json::json;
use tokio::time::timeout;

use crate::target::Target;
use crate::terminal::{self, Printer, say};

/// Longer than a question and its answer take through a spool on NFS.
const PATIENCE: Span = Span::from_secs(180);

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Its number, or a run's folder
    job: Target,
    /// The unit's index; an MPI job's is 0 [default: the first that runs]
    unit: Option<UnitIndex>,
    /// A file in its folder [default: its standard output and error]
    file: Option<InnerPath>,
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&output.last_lines(PEEK_BYTES)).into_owned()
}

pub async fn run(Arguments { job, unit, file }: Arguments, printer: Printer) -> Result<()> {
    let (client, job) = job.open().await?;
    let unit = match unit {
        Some(unit) => unit,
        None => {
            let query = AttemptsQuery { select: Selection::Running, ..Default::default() };
            let running = client.attempts(job, &query).await?.items;
            running.first().context("no unit is running; name one, or use `gleaner logs`")?.index
        }
    };
    let (shown, value) = if let Some(file) = file {
        let content = timeout(PATIENCE.duration(), client.peek(job, unit, file)).await.ok();
        let content = content.with_context(|| {
            format!("the worker of unit {unit} has not answered in {PATIENCE}")
        })??;
        let value = json!({ "content": text(&content), "size": content.written() });
        (content, value)
    } else {
        let (mut query, mut latest) =
            (AttemptsQuery { unit: Some(unit), ..Default::default() }, None);
        let keep = |attempt: &AttemptLog| {
            latest = attempt.started.then(|| attempt.clone()).or(latest.take());
            anyhow::Ok(())
        };
        client.each_attempt(job, &mut query, keep).await?;
        let AttemptLog { streams, outcome, node, .. } =
            latest.with_context(|| format!("unit {unit} has not started"))?;
        let value = json!({ "stdout": text(&streams.stdout), "stderr": text(&streams.stderr), "node": node, "outcome": outcome });
        if !printer.json {
            outcome.iter().for_each(|outcome| {
                say!("unit {unit} is not running; its last attempt: {outcome}")
            });
            terminal::tell(&text(&streams.stderr));
        }
        (streams.stdout, value)
    };
    match printer.json {
        true => Ok(printer.result(&value, "")?),
        false => Ok(terminal::print(&shown.last_lines(PEEK_BYTES))?),
    }
}
