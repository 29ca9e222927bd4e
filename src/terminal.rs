//! Results go to standard output; messages, logs and progress bars go to standard error.

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::sync::LazyLock;

use indicatif::MultiProgress;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Draws only on a terminal.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Like `eprintln!`, but above any progress bar, and with no panic when nobody listens.
macro_rules! say {
    ($($format:tt)*) => { $crate::terminal::tell(&format!("{}\n", format_args!($($format)*))) };
}
pub(crate) use say;

pub fn tell(text: &str) {
    let _ = BARS.suspend(|| io::stderr().write_all(harmless(text).as_bytes()));
}

pub fn warn<'a>(warnings: impl IntoIterator<Item = &'a String>) {
    warnings.into_iter().for_each(|warning| tell(&format!("warning: {warning}\n")));
}

/// Other people's text without the control characters that a terminal would obey.
pub fn harmless(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !"\n\r\t".contains(c), "\u{fffd}")
}

/// Also without line breaks, with which a name could pass for further lines of output.
pub fn one_line(text: &str) -> String {
    harmless(text).replace(['\n', '\r', '\t', '\u{2028}', '\u{2029}'], " ")
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// A line of standard input. A terminal asks for it, and does not show it.
pub fn read_secret(prompt: &str) -> io::Result<String> {
    if is_interactive() {
        tell(&format!("{prompt}: "));
        return console::Term::stderr().read_secure_line();
    }
    let mut line = String::new();
    io::stdin().lock().take(8192).read_line(&mut line)?;
    Ok(line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}

/// Only for a terminal. Anything but a yes is a no.
pub fn agrees(question: &str) -> io::Result<bool> {
    tell(&format!("{question} [y/N] "));
    let mut answer = String::new();
    io::stdin().lock().take(8192).read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

pub fn local_time(unix: i64) -> String {
    let time = chrono::DateTime::from_timestamp(unix, 0).unwrap_or_default();
    time.with_timezone(&chrono::Local).format("%F %T").to_string()
}

/// Standard output: exact bytes for a file or pipe, and harmless text for a terminal.
pub fn print(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.is_terminal() {
        true => stdout.write_all(harmless(&String::from_utf8_lossy(bytes)).as_bytes())?,
        false => stdout.write_all(bytes)?,
    }
    stdout.flush()
}

#[derive(Debug, Clone, Copy)]
pub struct Printer {
    pub json: bool,
}

impl Printer {
    /// Prints a command's result in the form that was asked for.
    pub fn result(self, value: &impl Serialize, text: impl Display) -> io::Result<()> {
        let line =
            if self.json { serde_json::to_string(value)? } else { harmless(&text.to_string()) };
        if line.is_empty() { Ok(()) } else { print(format!("{}\n", line.trim_end()).as_bytes()) }
    }
}

/// Writes one JSON array, an item at a time.
#[derive(Debug, Default)]
pub struct JsonArray {
    begun: bool,
}

impl JsonArray {
    pub fn item(&mut self, item: &impl Serialize, to: &mut Vec<u8>) -> io::Result<()> {
        to.extend(if std::mem::replace(&mut self.begun, true) { b",\n" } else { b"[\n" });
        Ok(serde_json::to_writer(to, item)?)
    }

    pub fn end(&self) -> &'static [u8] {
        if self.begun { b"\n]\n" } else { b"[]\n" }
    }
}

/// Lines up rows in columns.
pub fn table(rows: &[impl AsRef<[String]>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(row.as_ref().get(column)?.chars().count())).max()
    };
    let widths = Vec::from_iter((0..).map_while(width));
    let line = |row: &[String]| {
        let cells =
            row.iter().zip(&widths).map(|(cell, width)| format!("{:width$}  ", one_line(cell)));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(|row| line(row.as_ref())).collect()
}

pub fn headed<const COLUMNS: usize>(
    heading: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    table(&Vec::from_iter([heading.map(String::from)].into_iter().chain(rows)))
}

/// A token that Ctrl-C or SIGTERM cancels.
pub fn interruption() -> io::Result<CancellationToken> {
    let token = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signals, token) = (signal(kind)?, token.clone());
        tokio::spawn(async move {
            signals.recv().await;
            token.cancel();
        });
    }
    Ok(token)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_disarmed() {
        assert_eq!(harmless("a\u{1b}[2J\u{9b}b\tč\n"), "a\u{fffd}[2J\u{fffd}b\tč\n");
    }
}
