//! `gleaner results`: the table, and the output files.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};
use gleaner_protocol::jobs::{JobStatus, UnitResult};
use gleaner_transport::client::Client;
use gleaner_workunits::ids::JobId;

use crate::account;
use crate::terminal::{self, JsonArray, Printer, say};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    job: JobId,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Debug, Default, clap::Args)]
pub struct Selection {
    /// The table's format
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    /// Also download the output files, each unit's into DIR/INDEX
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Only the units in this state
    #[arg(long, value_parser = ["done", "failed"])]
    pub state: Option<String>,
    /// Only the units that ended with this code
    #[arg(long, value_name = "N")]
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Csv,
    Jsonl,
    #[value(skip)]
    Json,
}

impl Selection {
    fn admits(&self, row: &UnitResult) -> bool {
        self.state.as_ref().is_none_or(|state| state == row.state.as_str())
            && self.exit_code.is_none_or(|code| row.exit_code == Some(code))
    }
}

pub async fn run(Arguments { job, mut selection }: Arguments, printer: Printer) -> Result<()> {
    if printer.json {
        selection.format = Format::Json;
    }
    let client = account::client()?;
    let status = client.status(job, None).await?;
    export(&client, &status, &selection, terminal::print).await?;
    if !status.state.is_over() {
        say!("job {job} is still {}; these are its results so far", status.state);
    }
    Ok(())
}

/// Passes the table to `write` a page at a time, in index order.
pub async fn export(
    client: &Client,
    JobStatus { id, columns, .. }: &JobStatus,
    selection: &Selection,
    mut write: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<()> {
    if let Some(out) = &selection.out {
        fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    }
    if selection.format == Format::Csv {
        let mut header = Vec::new();
        columns.write_header(&mut header)?;
        write(&header)?;
    }
    let mut array = JsonArray::default();
    let write_page = async |rows: Vec<UnitResult>| {
        let mut text = Vec::new();
        for row in rows.iter().filter(|row| selection.admits(row)) {
            match selection.format {
                Format::Csv => columns.write_row(row, &mut text)?,
                Format::Jsonl => text.extend((serde_json::to_string(row)? + "\n").bytes()),
                Format::Json => array.item(row, &mut text)?,
            }
            if let Some(out) = &selection.out {
                client.save_outputs(row, out).await?;
            }
        }
        anyhow::Ok(write(&text)?)
    };
    client.each_result(*id, write_page).await?;
    Ok(write(if selection.format == Format::Json { array.end() } else { b"" })?)
}
