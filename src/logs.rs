//! `gleaner logs`.

use anyhow::{Result, ensure};
use gleaner_protocol::jobs::{AttemptLog, AttemptsQuery, Selection};
use gleaner_protocol::transcript::Transcript;
use gleaner_transport::client::{self, Client, DOWNTIME};
use gleaner_workunits::{JobId, UnitIndex};

use crate::target::Target;
use crate::terminal::{self, JsonArray, Printer};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Its number, or a run's folder
    job: Target,
    /// Only the unit with this index
    unit: Option<UnitIndex>,
    /// Go on printing until the job or unit ends
    #[arg(long, short)]
    follow: bool,
}

pub async fn run(Arguments { job, unit, follow }: Arguments, printer: Printer) -> Result<()> {
    ensure!(!(follow && printer.json), "--follow cannot print one JSON value; leave out --json");
    let (client, job) = job.open().await?;
    let mut status = client.status(job, None).await?;
    let query = |select| AttemptsQuery { after: None, unit, select };
    if printer.json {
        return print_json(&client, job, query(Selection::All)).await;
    }
    let mut transcript = Transcript::default();
    let mut print = |attempt: &AttemptLog| anyhow::Ok(terminal::print(&transcript.news(attempt)?)?);
    if !follow {
        return client.each_attempt(job, &mut query(Selection::All), print).await;
    }

    let (mut ended, mut unit_is_over) = (query(Selection::Ended), false);
    loop {
        client.each_attempt(job, &mut ended, &mut print).await?;
        if status.state.is_over() || unit_is_over {
            return Ok(());
        }
        client.each_attempt(job, &mut query(Selection::Running), &mut print).await?;
        status = client.next_status(job).await?;
        if let Some(unit) = unit {
            let state = client::retry(DOWNTIME, || client.unit(job, unit)).await?.state;
            unit_is_over = state.is_settled() || state.is_closed();
        }
    }
}

async fn print_json(client: &Client, job: JobId, mut query: AttemptsQuery) -> Result<()> {
    let mut array = JsonArray::default();
    let print = |attempt: &AttemptLog| {
        let (mut item, mut text) = (serde_json::to_value(attempt)?, Vec::new());
        item["stdout"] = attempt.streams.stdout.text().into();
        item["stderr"] = attempt.streams.stderr.text().into();
        array.item(&item, &mut text)?;
        anyhow::Ok(terminal::print(&text)?)
    };
    client.each_attempt(job, &mut query, print).await?;
    Ok(terminal::print(array.end())?)
}
