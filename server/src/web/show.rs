//! Figures as people read them.

use std::borrow::Borrow;
use std::fmt::Display;

use chrono::DateTime;
use gleaner_protocol::jobs::UnitCounts;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::{Size, Span};

/// With a comma between thousands.
pub fn count(number: impl Display) -> String {
    let text = number.to_string();
    let (whole, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
    let groups = whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",") + fraction
}

/// With three digits that count, or all those before the point.
pub fn figure(value: impl Borrow<f64>) -> String {
    let decimals = match value.borrow().abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    count(format!("{:.decimals$}", value.borrow().abs()))
}

/// Rounded down, so that only what is complete says 100%.
pub fn percent(share: impl Borrow<f64>) -> String {
    format!("{}%", (100.0 * share.borrow() + 1e-9).floor())
}

/// Empty where a share would mislead: failed units count as ended, and an MPI job is all or nothing.
pub fn progress(share: impl Borrow<f64>, state: impl Borrow<JobState>, is_mpi: bool) -> String {
    if is_mpi || *state.borrow() == JobState::Failed { String::new() } else { percent(share) }
}

pub fn seconds(seconds: impl Borrow<f64>) -> String {
    match *seconds.borrow() {
        short @ ..10.0 => format!("{short:.1} s"),
        long => Span::from_secs(long as u64).roughly(),
    }
}

pub fn bytes(bytes: impl Borrow<u64>) -> String {
    Size(*bytes.borrow()).roughly()
}

pub fn rate(per_second: impl Borrow<f64>) -> String {
    let per_second = *per_second.borrow();
    let scales =
        [(1.0, "s"), (60.0, "min")].into_iter().find(|(scale, _)| per_second * scale >= 1.0);
    let (scale, unit) = scales.unwrap_or((3600.0, "h"));
    format!("{}/{unit}", figure(per_second * scale))
}

/// The script shows it in the reader's own zone.
pub fn time(unix: &i64) -> String {
    DateTime::from_timestamp(*unix, 0).unwrap_or_default().format("%FT%TZ").to_string()
}

pub fn words(name: impl Display) -> String {
    name.to_string().replace('_', " ")
}

pub fn counted(number: impl Display, noun: &str) -> String {
    gleaner_workunits::counted(count(number), noun)
}

/// Messages are written to follow a colon.
pub fn sentence(message: &str) -> String {
    let mut letters = message.chars();
    if message.split([' ', ',']).next().is_some_and(|word| word.contains(['.', '_', '/'])) {
        return message.to_owned();
    }
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// A log without the codes that colour it in a terminal.
pub fn plain(log: &str) -> String {
    let mut parts = log.split("\u{1b}[");
    let first = parts.next().unwrap_or_default();
    let after_code = |part: &str| {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        rest.strip_prefix(['m', 'K']).map_or_else(|| format!("\u{fffd}[{part}"), str::to_owned)
    };
    first.to_owned() + &parts.map(after_code).collect::<String>()
}

/// As a shell would read it.
pub fn command(words: &[impl AsRef<str>]) -> String {
    cut(&shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default(), 2000)
}

pub fn or_dash(value: Option<&impl Display>) -> String {
    value.map_or("–".to_owned(), ToString::to_string)
}

pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

pub fn cut(text: &str, most: usize) -> String {
    match text.trim_end().char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.trim_end().to_owned(),
    }
}

/// One stretch of a bar, in percent.
pub struct Part {
    pub kind: &'static str,
    pub start: f64,
    pub width: f64,
}

pub fn parts(amounts: &[(&'static str, f64)]) -> Vec<Part> {
    let (total, mut end) = (amounts.iter().map(|it| it.1).sum::<f64>(), 0.0);
    let part = |&(kind, amount): &(&'static str, f64)| {
        let (start, width) = (end, (1e4 * amount / total).round() / 100.0);
        end += width;
        Part { kind, start, width }
    };
    amounts.iter().filter(|it| it.1 > 0.0).map(part).collect()
}

pub fn by_state(units: &UnitCounts) -> [(&'static str, i64); 5] {
    let UnitCounts { done, failed, running, cancelled, waiting, .. } = *units;
    [
        ("done", done),
        ("failed", failed),
        ("running", running),
        ("cancelled", cancelled),
        ("waiting", waiting),
    ]
}

pub fn unit_parts(units: &UnitCounts) -> Vec<Part> {
    parts(&by_state(units).map(|(state, count)| (state, count as f64)))
}

pub fn share_parts(kind: &'static str, share: impl Borrow<f64>) -> Vec<Part> {
    parts(&[(kind, *share.borrow()), ("waiting", 1.0 - share.borrow())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_never_flatter() {
        assert_eq!(
            [count(100_000_000), figure(1234.56), figure(0.25), figure(-0.0)],
            ["100,000,000", "1,235", "0.250", "0"]
        );
        assert_eq!(
            [percent(0.9999), percent(0.29), rate(0.5), seconds(7260.0)],
            ["99%", "29%", "30.0/min", "2 h 1 min"]
        );
        assert_eq!(plain("\u{1b}[1;31mred\u{1b}[0m\u{1b}[2J"), "red\u{fffd}[2J");
        assert_eq!(cut("žluťoučký\n", 4), "žluť…");
    }
}
