//! `gleaner logs`.

use std::collections::HashMap;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use gleaner_link::client::{self, Client};
use gleaner_link::jobs::{AttemptLog, AttemptsQuery, Selection, UnitResult};
use gleaner_workunits::ids::{JobId, UnitIndex};
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::quantity::Span;

use crate::progress::DOWNTIME;
use crate::terminal::{self, JsonArray, Printer};
use crate::{account, results};

const REFRESH: Span = Span::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Arguments {
    job: JobId,
    /// Only the unit with this index
    unit: Option<UnitIndex>,
    /// Go on printing until the job or unit ends
    #[arg(long, short)]
    follow: bool,
}

pub async fn run(&Arguments { job, unit, follow }: &Arguments, printer: Printer) -> Result<()> {
    ensure!(!(follow && printer.json), "--follow cannot print one JSON value; leave out --json");
    let client = account::client()?;
    let mut status = client.status(job, None).await?;
    let query = |select| AttemptsQuery { after: None, unit, select };
    if printer.json {
        return print_json(&client, job, query(Selection::All)).await;
    }
    let mut transcript = Transcript::default();
    let mut print = |attempt: &AttemptLog| terminal::print(&transcript.news(attempt)?);
    if !follow {
        return each_attempt(&client, job, &mut query(Selection::All), print).await;
    }

    let (mut ended, mut unit_is_over) = (query(Selection::Ended), false);
    loop {
        each_attempt(&client, job, &mut ended, &mut print).await?;
        if status.state.is_over() || unit_is_over {
            return Ok(());
        }
        each_attempt(&client, job, &mut query(Selection::Running), &mut print).await?;
        status = client::persist(DOWNTIME, || client.status(job, Some(REFRESH))).await?;
        if let Some(unit) = unit {
            unit_is_over = client::persist(DOWNTIME, || client.has_result(job, unit)).await?;
        }
    }
}

/// Leaves the query's cursor after the last attempt.
pub async fn each_attempt(
    client: &Client,
    job: JobId,
    query: &mut AttemptsQuery,
    mut visit: impl FnMut(&AttemptLog) -> io::Result<()>,
) -> Result<()> {
    loop {
        let page = client::persist(DOWNTIME, || client.attempts(job, query)).await?;
        if page.items.is_empty() {
            return Ok(());
        }
        page.items.iter().try_for_each(&mut visit)?;
        query.after = Some(page.cursor);
    }
}

/// Writes the attempts of the units that failed.
pub async fn write_failed(client: &Client, job: JobId, to: &mut impl Write) -> Result<()> {
    let mut transcript = Transcript::default();
    let write_page = async |rows: Vec<UnitResult>| {
        for row in rows.iter().filter(|row| row.state == UnitState::Failed) {
            let mut query = AttemptsQuery { unit: Some(row.index), ..AttemptsQuery::default() };
            let write = |attempt: &AttemptLog| to.write_all(&transcript.news(attempt)?);
            each_attempt(client, job, &mut query, write).await?;
        }
        Ok(())
    };
    results::each_page(client, job, write_page).await
}

async fn print_json(client: &Client, job: JobId, mut query: AttemptsQuery) -> Result<()> {
    let mut array = JsonArray::default();
    let print = |attempt: &AttemptLog| {
        let (mut item, mut text) = (serde_json::to_value(attempt)?, Vec::new());
        item["stdout"] = attempt.streams.stdout.text().into();
        item["stderr"] = attempt.streams.stderr.text().into();
        array.item(&item, &mut text)?;
        terminal::print(&text)
    };
    each_attempt(client, job, &mut query, print).await?;
    Ok(terminal::print(array.end())?)
}

/// Turns repeated looks at attempts into text that shows each byte once.
#[derive(Debug, Default)]
struct Transcript {
    /// How much of each running attempt's two streams has been shown.
    shown: HashMap<(UnitIndex, u32), [u64; 2]>,
    /// The heading under which the last text stands.
    heading: String,
    line_is_open: bool,
}

impl Transcript {
    fn news(&mut self, attempt: &AttemptLog) -> io::Result<Vec<u8>> {
        let AttemptLog { index, number, cluster, node, resumed, outcome, streams, .. } = attempt;
        let from = if *resumed { ", from a checkpoint" } else { "" };
        let name = format!("unit {index}, attempt {number} on {node} ({cluster}){from}");
        let (mut text, mut shown) =
            (Vec::new(), self.shown.remove(&(*index, *number)).unwrap_or_default());
        let streams = [("stdout", &streams.stdout), ("stderr", &streams.stderr)];
        for ((stream, output), shown) in streams.into_iter().zip(&mut shown) {
            if output.written() > *shown {
                self.head(format!("{name}: {stream}"), &mut text)?;
                text.extend(output.after(std::mem::replace(shown, output.written())));
                self.line_is_open = !text.ends_with(b"\n");
            }
        }
        match outcome {
            Some(outcome) => self.head(format!("{name}: {outcome}"), &mut text)?,
            None => drop(self.shown.insert((*index, *number), shown)),
        }
        Ok(text)
    }

    fn head(&mut self, heading: String, text: &mut Vec<u8>) -> io::Result<()> {
        if heading != self.heading {
            let line_end = if std::mem::take(&mut self.line_is_open) { "\n" } else { "" };
            writeln!(text, "{line_end}==> {heading} <==")?;
            self.heading = heading;
        }
        Ok(())
    }
}
