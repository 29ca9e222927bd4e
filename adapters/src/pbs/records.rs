//! The text that `qstat -f` and `pbsnodes` print, and the small formats within it.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use chrono::NaiveDateTime;

use crate::Error;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Record {
    pub name: String,
    /// The first of each key. Users' text comes after all that matters, and may imitate more.
    attributes: BTreeMap<String, String>,
}

impl Record {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.attributes.get(key).map(String::as_str)
    }

    /// The attributes whose keys begin so, without that beginning.
    pub fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let all = self.attributes.iter();
        all.filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
    }

    pub fn text(&self, key: &str) -> &str {
        self.get(key).unwrap_or_default()
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.get(key)?.trim().parse().ok()
    }

    pub fn is_true(&self, key: &str) -> bool {
        self.text(key).trim().eq_ignore_ascii_case("true")
    }

    /// One figure of a value such as `Transit:0 Queued:3`.
    pub fn count(&self, key: &str, state: &str) -> Option<u32> {
        let figure = |item: &str| item.strip_prefix(state)?.strip_prefix(':')?.parse::<i64>().ok();
        self.get(key)?.split_whitespace().find_map(figure)?.max(0).try_into().ok()
    }

    fn add(&mut self, line: &str) {
        // Long, and of no use here.
        let is_wanted = |key: &str| !key.starts_with("Variable_List") && !key.contains(' ');
        if let Some((key, value)) =
            line.trim_start().split_once(" = ").filter(|(key, _)| is_wanted(key))
        {
            let known = self.attributes.entry(key.to_owned());
            // A limit has a line for each of those whom it binds.
            let more = if value.starts_with('[') { value } else { "" };
            known.and_modify(|known| known.push_str(more)).or_insert_with(|| value.to_owned());
        }
    }
}

/// Long lines are broken anywhere, even within a character.
fn unfolded(output: &[u8]) -> String {
    let mut bytes = Vec::with_capacity(output.len());
    for piece in output.split_inclusive(|&byte| byte == b'\n') {
        match piece.strip_prefix(b"\t").filter(|_| !bytes.is_empty()) {
            Some(rest) => drop(bytes.splice(bytes.len() - 1.., rest.iter().copied())),
            None => bytes.extend(piece),
        }
    }
    match String::from_utf8_lossy(&bytes) {
        Cow::Owned(text) => text,
        Cow::Borrowed(text) => text.to_owned(),
    }
}

/// Records that each begin with `heading` and a name. `is_real` tells names from users' text.
pub fn parse(
    command: &'static str,
    output: &[u8],
    heading: &str,
    is_real: impl Fn(&str) -> bool,
) -> Result<Vec<Record>, Error> {
    if !output.is_empty() && !output.ends_with(b"\n\n") {
        return Err(Error::cut_off(command));
    }
    let mut records: Vec<Record> = Vec::new();
    for line in unfolded(output).lines().filter(|line| !line.is_empty()) {
        let name = line.strip_prefix(heading).filter(|name| !name.starts_with(' '));
        match (name.map(str::trim_end).filter(|name| is_real(name)), records.last_mut()) {
            (Some(name), _) => records.push(Record { name: name.into(), ..Record::default() }),
            (None, Some(record)) => record.add(line),
            (None, None) => return Err(Error::cut_off(command)),
        }
    }
    Ok(records)
}

/// The ids that `qselect` prints. No user's text is among them.
pub fn ids(output: &[u8]) -> Result<HashSet<String>, Error> {
    let text = String::from_utf8_lossy(output);
    let is_id = |line: &str| line.starts_with(|c: char| c.is_ascii_digit()) && !line.contains(' ');
    match text.lines().all(is_id) && (text.is_empty() || text.ends_with('\n')) {
        true => Ok(text.lines().map(|id| array_of(id).into_owned()).collect()),
        false => Err(Error::cut_off("qselect")),
    }
}

/// `18[3]` for `18[3].head`. Commands differ in how much of the server's name they print.
pub fn short_id(id: &str) -> &str {
    id.split('.').next().unwrap_or(id)
}

/// `18[]` for `18[3].head`, and `12` for `12.head`.
pub fn array_of(id: &str) -> Cow<'_, str> {
    match short_id(id).split_once('[') {
        Some((number, _)) => format!("{number}[]").into(),
        None => short_id(id).into(),
    }
}

/// Reads `[[[days:]hours:]minutes:]seconds`. What is negative is over.
pub fn duration(text: &str) -> Option<Duration> {
    let (text, mut seconds) = (text.trim(), 0);
    for (part, scale) in text.trim_start_matches('-').rsplit(':').zip([1, 60, 3600, 86_400]) {
        seconds += u64::from(part.parse::<u32>().ok()?) * scale;
    }
    Some(Duration::from_secs(if text.starts_with('-') { 0 } else { seconds }))
}

/// Reads `Fri Dec 25 08:10:02 2026` in UTC, as Unix time.
pub fn date(text: &str) -> Option<u64> {
    let (_weekday, rest) = text.trim().split_once(' ')?;
    let time = NaiveDateTime::parse_from_str(rest, "%b %e %H:%M:%S %Y").ok()?;
    time.and_utc().timestamp().try_into().ok()
}

/// Reads `1048576kb` or `8gb`.
pub fn mebibytes(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let power =
        ["b", "kb", "mb", "gb", "tb", "pb"].iter().position(|unit| *unit == &text[number.len()..]);
    Some(number.parse::<u64>().ok()?.checked_mul(1 << (10 * power.unwrap_or(0)))? >> 20)
}
