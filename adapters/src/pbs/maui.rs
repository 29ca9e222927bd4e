//! Reads Maui's `showq`, which shows every user's jobs even where `qstat` hides them.

use std::time::Duration;

use chrono::{DateTime, Datelike};

use super::records;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Showq {
    pub active: Vec<Row>,
    /// In order of priority.
    pub idle: Vec<Row>,
    pub blocked: Vec<Row>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// With no server's name.
    pub id: String,
    pub user: String,
    pub state: String,
    pub cores: u32,
    /// What is left of an active job, or the limit of a waiting one. Absent if there is none.
    pub time: Option<Duration>,
    /// Since it started or was queued.
    pub age: Duration,
}

/// `None` for any other layout, such as Moab's.
pub fn parse(output: &[u8], now: u64) -> Option<Showq> {
    let text = String::from_utf8_lossy(output);
    let (_, rest) = text.split_once("ACTIVE JOBS-")?;
    let (active, rest) = rest.split_once("\nIDLE JOBS-")?;
    let (idle, rest) = rest.split_once("\nBLOCKED JOBS-")?;
    let (blocked, totals) = rest.split_once("\nTotal Jobs:")?;
    let rows =
        |section: &str| -> Vec<Row> { section.lines().filter_map(|line| row(line, now)).collect() };
    let showq = Showq { active: rows(active), idle: rows(idle), blocked: rows(blocked) };
    let totals =
        totals.strip_suffix('\n')?.split_whitespace().filter_map(|word| word.parse::<usize>().ok());
    let counted = [showq.active.len(), showq.idle.len(), showq.blocked.len()];
    totals.skip(1).eq(counted).then_some(showq)
}

fn row(line: &str, now: u64) -> Option<Row> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let [id, user, state, cores, time, ref date @ ..] = words[..] else { return None };
    if !line.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    // Its dates have no year.
    let year = DateTime::from_timestamp(now.try_into().ok()?, 0)?.year();
    let in_year = |year: i32| records::date(&format!("{} {year}", date.join(" ")));
    let then = [year, year - 1].into_iter().filter_map(in_year).find(|&then| then <= now + 86_400);
    Some(Row {
        // A star or another mark may follow it.
        id: records::short_id(id)
            .trim_end_matches(|c: char| !c.is_ascii_digit() && c != ']')
            .into(),
        user: user.into(),
        state: state.into(),
        cores: cores.parse().ok()?,
        time: records::duration(time),
        age: Duration::from_secs(then.map_or(0, |then| now.saturating_sub(then))),
    })
}
