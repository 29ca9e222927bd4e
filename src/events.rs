//! `gleaner events`.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use chrono::{DateTime, Local, NaiveDate, NaiveDateTime};
use gleaner_protocol::events::JobEvent;
use gleaner_protocol::jobs::PageQuery;
use gleaner_transport::client::{self, DOWNTIME};
use gleaner_workunits::Span;

use crate::account;
use crate::terminal::{self, JsonArray, Printer, one_line};

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Only from this time on, such as 2027-03-01 or "2027-03-01 14:00", or for the last 2h
    #[arg(long, value_name = "TIME", value_parser = |text: &str| unix_time(text, Local::now()))]
    since: Option<i64>,
    /// Go on printing events as they come
    #[arg(long, short)]
    follow: bool,
}

/// A time with no zone is local, as the events' own are printed.
fn unix_time(text: &str, now: DateTime<Local>) -> Result<i64> {
    let text = text.trim();
    let with_time = |format| NaiveDateTime::parse_from_str(&text.replace('T', " "), format).ok();
    let midnight = || Some(text.parse::<NaiveDate>().ok()?.into());
    let local = ["%F %T", "%F %R"].into_iter().find_map(with_time).or_else(midnight);
    // "14:00:00" is a duration elsewhere, but anybody would mean a time of day here.
    let ago = text.trim_end_matches(" ago").parse::<Span>().ok().filter(|_| !text.contains(':'));
    (local.and_then(|time| time.and_local_timezone(Local).earliest()).map(|it| it.timestamp()))
        .or_else(|| Some(DateTime::parse_from_rfc3339(text).ok()?.timestamp()))
        .or_else(|| Some((now - ago?.duration()).timestamp()))
        .ok_or_else(|| anyhow!("write a time such as \"2027-03-01 14:00\", or a length such as 2h"))
}

pub fn line(JobEvent { at, actor, job, job_name, kind, detail }: &JobEvent) -> String {
    let job = job.zip(job_name.as_ref()).map(|(id, name)| format!("job {id} ({name}) "));
    let words = kind.to_string().replace('_', " ");
    let what = match kind.is_a_trouble() {
        true => format!("{words}: {detail}"),
        false => format!("{}{words} {detail}", job.unwrap_or_default()),
    };
    format!("{}  {actor}: {}", terminal::local_time(*at), one_line(what.trim_end()))
}

pub async fn run(Arguments { since, follow }: Arguments, printer: Printer) -> Result<()> {
    ensure!(!(follow && printer.json), "--follow cannot print one JSON value; leave out --json");
    let (client, since) = (account::client()?, since.unwrap_or_default());
    let (mut query, mut array) = (PageQuery::default(), JsonArray::default());
    loop {
        // A wrong address is reported at once.
        let patience = if follow && query.after.is_some() { DOWNTIME } else { Duration::ZERO };
        let page = client::retry(patience, || client.events(since, &query)).await?;
        let mut text = Vec::new();
        for event in &page.items {
            match printer.json {
                true => array.item(event, &mut text)?,
                false => text.extend((line(event) + "\n").bytes()),
            }
        }
        terminal::print(&text)?;
        query.after = Some(page.cursor);
        match (page.items.is_empty(), follow) {
            (false, _) => {}
            (true, true) => tokio::time::sleep(LOOK_EVERY).await,
            (true, false) => {
                return Ok(terminal::print(if printer.json { array.end() } else { b"" })?);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeZone;

    use super::*;

    #[test]
    fn a_time_is_a_date_or_a_length() {
        let now = Local.with_ymd_and_hms(2027, 1, 15, 14, 0, 0).unwrap();
        let hours_ago = |text| unix_time(text, now).ok().map(|it| (now.timestamp() - it) / 3600);
        let with_zone = now.to_utc().to_rfc3339();
        let good = ["2h", "1d ago", "2027-01-15", "2027-01-15 11:00", "2027-01-15T13:00:00"];
        assert_eq!(good.map(hours_ago), [2, 24, 14, 3, 1].map(Some));
        assert_eq!(hours_ago(&with_zone), Some(0));
        assert_eq!(["", "2", "14:00:00", "2027-13-01", "soon"].map(hours_ago), [None; 5]);
    }
}
