//! `gleaner report`.

use anyhow::Result;
use chrono::NaiveDate;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use gleaner_protocol::usage::{self, Grouping, Usage, UsageQuery};
use gleaner_workunits::Name;

use crate::account;
use crate::terminal::{self, Printer};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The first day, such as 2027-01-01, in UTC [default: the beginning]
    #[arg(long, value_name = "DAY", value_parser = day)]
    from: Option<NaiveDate>,
    /// The last day [default: today]
    #[arg(long, value_name = "DAY", value_parser = day)]
    to: Option<NaiveDate>,
    /// What gets a row of its own
    #[arg(long, default_value_t, value_parser = grouping())]
    by: Grouping,
    /// The table's format
    #[arg(long, default_value = "text", value_parser = ["text", "csv"])]
    format: String,
}

fn day(text: &str) -> Result<NaiveDate, &'static str> {
    text.parse().ok().filter(|_| text.find('-') == Some(4)).ok_or("write a day as 2027-01-31")
}

fn grouping() -> impl TypedValueParser<Value = Grouping> {
    PossibleValuesParser::new(Grouping::ALL.iter().map(|by| by.as_str()))
        .try_map(|by| by.parse::<Grouping>())
}

pub async fn run(
    &Arguments { from, to, by, ref format }: &Arguments,
    printer: Printer,
) -> Result<()> {
    let rows = account::client()?.usage(&UsageQuery { from, to, by }).await?;
    if format == "csv" && !printer.json {
        let mut text = Vec::new();
        usage::write_csv(&rows, by, &mut text)?;
        return Ok(terminal::print(&text)?);
    }
    let heading =
        by.headings().into_iter().chain(["core-hours", "kept", "MPI"]).map(str::to_uppercase);
    let cells = |row: &Usage| {
        row.names().map(Name::to_string).chain(row.hours().map(|it| format!("{it:.3}"))).collect()
    };
    let table: Vec<Vec<String>> =
        [heading.collect()].into_iter().chain(rows.iter().map(cells)).collect();
    Ok(printer.result(&rows, terminal::table(&table))?)
}
