//! `gleaner results`: the table, and the output files.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use gleaner_protocol::jobs::{FAILED_FOLDER, JobStatus, UnitResult};
use gleaner_protocol::table::{Condition, Table, TableQuery};
use gleaner_server::ResultsFile;
use gleaner_transport::client::{Client, Downloads};
use gleaner_workunits::JobId;

use crate::target::Target;
use crate::terminal::{self, JsonArray, Printer, say};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Its number, or a run's folder
    job: Target,
    /// The table's format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Add the columns wall_seconds, peak_memory_bytes and node
    #[arg(long)]
    usage: bool,
    /// Also download the output files, each unit's into DIR/INDEX
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Put all output files into DIR itself; two with one name are an error
    #[arg(long, requires = "out")]
    flat: bool,
    /// Sort by this column, smallest first [default: index]
    #[arg(long, value_name = "COLUMN")]
    sort: Option<String>,
    /// Largest first
    #[arg(long)]
    reverse: bool,
    /// Only the rows that meet this, such as 'energy<-40'; may be repeated
    #[arg(long = "where", value_name = "EXPR")]
    conditions: Vec<Condition>,
    /// Only the first N rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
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
    /// One page with the table and its plots
    Html,
    #[value(skip)]
    Json,
}

impl Arguments {
    fn query(&self) -> Result<TableQuery> {
        let Self { sort, reverse, limit, state, exit_code, .. } = self;
        let state = state.iter().map(|state| format!("state={state}"));
        let mut conditions = self.conditions.clone();
        for condition in state.chain(exit_code.map(|code| format!("exit_code={code}"))) {
            conditions.push(condition.parse()?);
        }
        Ok(TableQuery { sort: sort.clone(), reverse: *reverse, conditions, limit: *limit })
    }
}

/// Before any file is written.
async fn check_flat(client: &Client, job: JobId, query: &TableQuery) -> Result<()> {
    let mut owners = HashMap::new();
    let check = async |rows: Vec<UnitResult>| {
        for (row, file) in
            rows.iter().flat_map(|row| row.outputs.iter().map(move |file| (row, file)))
        {
            let (name, place) = (file.path.file_name(), format!("{}/{}", row.index, file.path));
            if let Some(other) = owners.insert(name.to_owned(), place.clone()) {
                bail!(
                    "{other} and {place} would both be {name}; leave out --flat, or have units put \
                     {{index}} into their files' names"
                );
            }
        }
        Ok(())
    };
    client.each_row(job, query, check).await
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<()> {
    let ((client, job), query) = (arguments.job.open().await?, arguments.query()?);
    let format = if printer.json { Format::Json } else { arguments.format };
    let status = client.status(job, None).await?;
    let mut page = (format == Format::Html).then(|| ResultsFile::new(&status)).transpose()?;
    let JobStatus { state, columns, submitted_at, waiting_reasons, replaces, replaced_by, .. } =
        status;
    let (whole, named) = (Table::whole(&columns), query.conditions.iter().map(|it| &it.column));
    named.chain(&query.sort).try_for_each(|name| whole.column(name).map(drop))?;
    let columns =
        if arguments.usage { Table::new(&columns).with_usage() } else { Table::new(&columns) };
    if arguments.flat {
        check_flat(&client, job, &query).await?;
    }
    if let Some(out) = &arguments.out {
        if let Some(old) =
            replaces.filter(|_| out.read_dir().is_ok_and(|mut it| it.next().is_some()))
        {
            say!(
                "warning: if {} has the files of job {old}, those that no longer belong stay there",
                out.display()
            );
        }
        fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    }
    let ledger = format!("{FAILED_FOLDER}/.job-{job}-{submitted_at}");
    let mut downloads = arguments.out.as_ref().map(|out| Downloads::open(out, out.join(ledger)));
    downloads.iter_mut().for_each(|downloads| downloads.is_flat = arguments.flat);
    if format == Format::Csv {
        let mut header = Vec::new();
        columns.write_header(&mut header)?;
        terminal::print(&header)?;
    }
    let mut array = JsonArray::default();
    let print_page = async |rows: Vec<UnitResult>| {
        let mut text = Vec::new();
        if let Some(downloads) = &mut downloads {
            downloads.fetch_ahead(&client, &rows).await?;
        }
        for row in &rows {
            match format {
                Format::Csv => columns.write_row(row, &mut text)?,
                Format::Jsonl => text.extend((serde_json::to_string(row)? + "\n").bytes()),
                Format::Html => page.iter_mut().for_each(|page| page.offer(row)),
                Format::Json => array.item(row, &mut text)?,
            }
            if let Some(downloads) = &mut downloads {
                downloads.save(&client, row).await?;
            }
        }
        anyhow::Ok(terminal::print(&text)?)
    };
    client.each_row(job, &query, print_page).await?;
    terminal::print(if format == Format::Json { array.end() } else { b"" })?;
    page.into_iter().try_for_each(|page| terminal::print(page.to_string().as_bytes()))?;
    if let Some(update) = replaced_by {
        say!("these are the results of job {job}; job {update} has taken its place");
    } else if !state.is_over() {
        say!("job {job} is still {state}; these are its results so far");
    } else if let Some(reason) = waiting_reasons.first() {
        say!("job {job} may have more to come: {}", terminal::one_line(reason));
    }
    Ok(())
}
