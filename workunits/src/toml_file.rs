//! Reads the TOML files that people write, with errors that give the line and the likely fix.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};

use crate::text::{self, Encoding, UNDECODED};
use crate::{Invalid, invalid};

const MAX_BYTES: u64 = 1 << 20;
const CURLY_QUOTES: [char; 5] = ['“', '”', '‘', '„', '«'];
const RUST_TYPES: [(&str, &str); 8] = [
    ("u8", "a whole number from 0 to 255"),
    ("u32", "a whole number from 0"),
    ("usize", "a whole number from 0"),
    ("i32", "a whole number"),
    ("i64", "a whole number"),
    ("f64", "a number"),
    ("a character", "one character, such as \";\" or \"\\t\""),
    ("a sequence", "a list in [brackets]"),
];
const UNKNOWN: &str = "unknown field ";

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Invalid> {
    parse(&text_of(path)?).map_err(|error| error.within(path.display()))
}

/// A CR left inside a multi-line string would reach the program.
pub fn text_of(path: &Path) -> Result<String, Invalid> {
    Ok(script_of(path)?.replace('\r', "\n"))
}

/// A script whose lines end otherwise may hold a CR on purpose, as for `tr -d`.
pub fn script_of(path: &Path) -> Result<String, Invalid> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(invalid!("{} is over 1 MiB: is it the right file?", path.display()));
    }
    decode(&bytes).map_err(|error| error.within(path.display()))
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Invalid> {
    parse_with(text, |_| ())
}

/// `edit` may change the values before they get their types.
pub fn parse_with<'a, T: DeserializeOwned>(
    text: &'a str,
    edit: impl FnOnce(&mut DeTable<'a>),
) -> Result<T, Invalid> {
    let typed = DeTable::parse(text).and_then(|mut table| {
        edit(table.get_mut());
        T::deserialize(Deserializer::from(table))
    });
    typed.map_err(|error| {
        let message = misplaced::<T>(error.message()).unwrap_or_else(|| reword(error.message()));
        match error.span().filter(|span| span.end > 0 && span.len() < text.trim_end().len()) {
            Some(span) if text.get(span.start..).is_some_and(|it| it.starts_with(CURLY_QUOTES)) => {
                invalid!("line {}: use straight quotes, as in \"this\"", line_at(text, span.start))
            }
            Some(span) if line_of(text, span.start).contains('\u{a0}') => {
                invalid!("line {}: {message}; it has a no-break space", line_at(text, span.start))
            }
            Some(span) => invalid!("line {}: {message}", line_at(text, span.start)),
            None => Invalid(message, None),
        }
    })
}

/// A line added at the end of a file falls into the file's last table.
fn misplaced<T: DeserializeOwned>(message: &str) -> Option<String> {
    let key = message.strip_prefix(UNKNOWN)?.split('`').nth(1)?;
    let alone = toml::Table::from_iter([(key.to_owned(), toml::Value::Boolean(true))]);
    let is_unknown = alone.try_into::<T>().is_err_and(|error| error.message().starts_with(UNKNOWN));
    (!is_unknown).then(|| format!("the key `{key}` belongs above the first [table] of the file"))
}

/// Accepts what Windows editors write: a byte-order mark, UTF-16 with one, and CRLF.
fn decode(bytes: &[u8]) -> Result<String, Invalid> {
    let text = std::io::read_to_string(Encoding::UTF8.decode(bytes)).map_err(text::unreadable)?;
    let text = text.replace(if text.contains('\n') { "\r\n" } else { "\r" }, "\n");
    match text.find(UNDECODED).map(|at| line_at(&text, at)) {
        Some(line) => Err(invalid!("line {line} is not UTF-8; save the file in that encoding")),
        None => Ok(text),
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

fn line_of(text: &str, offset: usize) -> &str {
    text.lines().nth(line_at(text, offset) - 1).unwrap_or_default()
}

/// Turns serde's words for keys into ours, and names the nearest known key.
pub fn reword(message: &str) -> String {
    if let Some(key) = message.strip_prefix("missing field ") {
        return format!("the key {key} is missing");
    }
    let Some(rest) = message.strip_prefix(UNKNOWN) else {
        return RUST_TYPES.iter().fold(message.to_owned(), |text, (rust, plain)| {
            text.replace(&format!("expected {rust}"), &format!("expected {plain}"))
        });
    };
    let mut quoted = rest.split('`').skip(1).step_by(2);
    let typed = quoted.next().unwrap_or_default();
    match quoted.min_by_key(|known| strsim::damerau_levenshtein(&typed.to_lowercase(), known)) {
        Some(nearest) => format!("unknown key `{typed}`; the nearest known key is `{nearest}`"),
        None => format!("unknown key `{typed}`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        name: String,
        retries: Option<u32>,
    }

    #[test]
    fn an_unknown_key_gets_its_line_and_the_nearest_key() {
        let error = parse::<Sample>("name = 'a'\n\nretrys = 1\n").unwrap_err();
        assert_eq!(error.0, "line 3: unknown key `retrys`; the nearest known key is `retries`");
    }

    #[test]
    fn a_missing_key_is_named() {
        assert_eq!(parse::<Sample>("retries = 1\n").unwrap_err().0, "the key `name` is missing");
    }

    #[test]
    fn windows_files_read_like_clean_ones() {
        let clean = "name = '''\né\nb'''\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(windows.as_bytes()).unwrap(), clean);
        assert_eq!(decode(&utf16).unwrap(), clean);
        assert!(decode(b"\nname = '\xe9'").unwrap_err().0.starts_with("line 2"));
        assert!(parse::<Sample>("\nname = “a”").unwrap_err().0.contains("straight quotes"));
    }
}
