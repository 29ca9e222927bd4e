//! `gleaner results`: the table, and the output files.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gleaner_protocol::jobs::{FAILED_FOLDER, JobStatus, UnitResult};
use gleaner_transport::client::Downloads;
use gleaner_workunits::JobId;

use crate::account;
use crate::terminal::{self, JsonArray, Printer, say};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    job: JobId,
    /// The table's format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Also download the output files, each unit's into DIR/INDEX
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Only the units in this state
    #[arg(long, value_parser = ["done", "failed"])]
    state: Option<String>,
    /// Only the units that ended with this code
    #[arg(long, value_name = "N")]
    exit_code: Option<i32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Csv,
    Jsonl,
    #[value(skip)]
    Json,
}

impl Arguments {
    fn admits(&self, row: &UnitResult) -> bool {
        self.state.as_ref().is_none_or(|state| state == row.state.as_str())
            && self.exit_code.is_none_or(|code| row.exit_code == Some(code))
    }
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<()> {
    let (job, client) = (arguments.job, account::client()?);
    let format = if printer.json { Format::Json } else { arguments.format };
    let JobStatus { state, columns, submitted_at, waiting_reasons, .. } =
        client.status(job, None).await?;
    if let Some(out) = &arguments.out {
        fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    }
    let ledger = format!("{FAILED_FOLDER}/.job-{job}-{submitted_at}");
    let mut downloads = arguments.out.as_ref().map(|out| Downloads::open(out, out.join(ledger)));
    if format == Format::Csv {
        let mut header = Vec::new();
        columns.write_header(&mut header)?;
        terminal::print(&header)?;
    }
    let mut array = JsonArray::default();
    let print_page = async |rows: Vec<UnitResult>| {
        let mut text = Vec::new();
        for row in rows.iter().filter(|row| arguments.admits(row)) {
            match format {
                Format::Csv => columns.write_row(row, &mut text)?,
                Format::Jsonl => text.extend((serde_json::to_string(row)? + "\n").bytes()),
                Format::Json => array.item(row, &mut text)?,
            }
            if let Some(downloads) = &mut downloads {
                downloads.save(&client, row).await?;
            }
        }
        anyhow::Ok(terminal::print(&text)?)
    };
    client.each_result(job, print_page).await?;
    terminal::print(if format == Format::Json { array.end() } else { b"" })?;
    if !state.is_over() {
        say!("job {job} is still {state}; these are its results so far");
    } else if let Some(reason) = waiting_reasons.first() {
        say!("job {job} may have more to come: {}", terminal::one_line(reason));
    }
    Ok(())
}
