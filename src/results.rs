//! `gleaner results`: the table, and the output files.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gleaner_link::client::{self, Client, PATIENCE};
use gleaner_link::durable;
use gleaner_link::jobs::{JobStatus, Order, ResultsQuery, UnitResult};
use gleaner_workunits::digest;
use gleaner_workunits::files::StoredFile;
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
            let Some(out) = &selection.out else { continue };
            for file in &row.outputs {
                let path = out.join(row.index.to_string()).join(&file.path);
                let downloaded = download(client, file, &path).await;
                downloaded.with_context(|| format!("cannot download {}", path.display()))?;
            }
        }
        Ok(write(&text)?)
    };
    each_page(client, *id, write_page).await?;
    Ok(write(if selection.format == Format::Json { array.end() } else { b"" })?)
}

/// In index order.
pub async fn each_page(
    client: &Client,
    job: JobId,
    mut visit: impl AsyncFnMut(Vec<UnitResult>) -> Result<()>,
) -> Result<()> {
    let mut query = ResultsQuery { order: Order::Index, ..ResultsQuery::default() };
    loop {
        let page = client::persist(PATIENCE, || client.results(job, &query)).await?;
        if page.items.is_empty() {
            return Ok(());
        }
        visit(page.items).await?;
        query.after = Some(page.cursor);
    }
}

/// The file appears whole or not at all. One that is there already is not fetched again.
async fn download(client: &Client, file: &StoredFile, path: &Path) -> Result<()> {
    if File::open(path).and_then(digest::measure).is_ok_and(|(found, _)| found == file.sha256) {
        return Ok(());
    }
    let partial = path.with_file_name(format!("{}{}", durable::UNPUBLISHED, file.sha256));
    fs::create_dir_all(path.with_file_name(""))?;
    client::persist(PATIENCE, || client.download(file.sha256, &partial)).await?;
    if file.executable {
        let mode = fs::metadata(&partial)?.permissions().mode();
        fs::set_permissions(&partial, PermissionsExt::from_mode(mode | (mode & 0o444) >> 2))?;
    }
    Ok(fs::rename(partial, path)?)
}
