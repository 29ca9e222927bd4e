//! Splits a `#SBATCH` or `#PBS` line into its options, as `sbatch` and `qsub` do.

use std::fmt;

use super::{SchedulerFamily, pbs, slurm};
use crate::{Invalid, invalid};

/// Directives that mean the same to both systems, under the names that [`Directive::name`] gives.
pub const NAME: &[&str] = &["--job-name", "-N"];
pub const QUEUE: &[&str] = &["--partition", "-q"];
pub const ACCOUNT: &[&str] = &["--account", "-A", "-P", "Account_Name", "project", "group_list"];
pub const FOLDER: &[&str] = &["--chdir", "-d", "sandbox"];
pub const DEPENDENCY: &[&str] = &["--dependency", "depend"];
pub const VARIABLES: &[&str] = &["--export", "-v"];
pub const STDOUT: &[&str] = &["--output", "-o"];
pub const STDERR: &[&str] = &["--error", "-e"];

/// What becomes of a directive on another system.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// It is asked for in that system's words.
    Carried,
    /// The job computes the same without it.
    Harmless,
    /// The script cannot go there.
    Untranslatable,
}

/// One option. Each resource in a list of PBS's is one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Directive {
    prefix: &'static str,
    /// Slurm's long option in full; or PBS's short one, resource or attribute.
    pub name: String,
    pub value: String,
    /// As it was written.
    pub text: String,
    pub fate: Fate,
}

impl Directive {
    pub fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name.as_str())
    }
}

impl fmt::Display for Directive {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{} {:.200}`", self.prefix, self.text)
    }
}

/// Of variables, as in `A=1,B`. The systems differ in how quotes keep a comma in a value.
pub fn is_a_plain_list(text: &str) -> bool {
    crate::expression!(ITEM = r#"^\s*[A-Za-z_][0-9A-Za-z_]*(=[^'"]*)?$"#);
    text.split(',').all(|item| ITEM.is_match(item))
}

pub fn prefix(family: SchedulerFamily) -> &'static str {
    if family == SchedulerFamily::Slurm { "#SBATCH" } else { "#PBS" }
}

/// Each as it was written, and without its quotes. To Slurm a comment may start inside a word.
fn words(line: &str, is_slurm: bool) -> Result<Vec<(&str, String)>, Invalid> {
    let (mut words, mut rest) = (Vec::new(), line.trim_start());
    while !rest.is_empty() && !rest.starts_with('#') {
        let (mut word, mut quote, mut end) = (String::new(), None, rest.len());
        let mut signs = rest.char_indices();
        while let Some((at, sign)) = signs.next() {
            match quote {
                _ if sign == '\\' => word.extend(signs.next().map(|(_, sign)| sign)),
                Some(open) if sign == open => quote = None,
                None if matches!(sign, '"' | '\'') => quote = Some(sign),
                None if sign.is_whitespace() || (is_slurm && sign == '#') => {
                    end = at;
                    break;
                }
                _ => word.push(sign),
            }
        }
        if quote.is_some() {
            return Err(invalid!("a quote is never closed"));
        }
        words.push((&rest[..end], word));
        rest = rest[end..].trim_start();
    }
    Ok(words)
}

/// `line` follows the prefix. All are untranslatable, until their system's reader knows better.
pub fn split(family: SchedulerFamily, line: &str) -> Result<Vec<Directive>, Invalid> {
    let (is_slurm, prefix) = (family == SchedulerFamily::Slurm, prefix(family));
    let (mut words, mut all) = (words(line, is_slurm)?.into_iter().peekable(), Vec::new());
    let mut add = |option: &str, value: &str, text: String| {
        let directive = |(name, value, text)| Directive {
            prefix,
            name,
            value,
            text,
            fate: Fate::Untranslatable,
        };
        match is_slurm {
            true => all.push(directive((slurm::in_full(option), value.to_owned(), text))),
            false => all.extend(pbs::items(option, value, text).into_iter().map(directive)),
        }
    };
    let flags = if is_slurm { slurm::FLAGS } else { pbs::FLAGS };
    while let Some((written, word)) = words.next() {
        let (option, attached, mut text) = match word.strip_prefix('-') {
            Some(letters) if !letters.starts_with('-') => {
                // Several short options may share a dash, if only the last takes a value.
                let rest = letters.trim_start_matches(|it| flags.contains(it));
                let shared = &letters[..letters.len() - rest.len()];
                shared.chars().for_each(|flag| add(&format!("-{flag}"), "", format!("-{flag}")));
                let Some(letter) = rest.chars().next() else { continue };
                let attached = Some(&rest[letter.len_utf8()..]).filter(|it| !it.is_empty());
                (format!("-{letter}"), attached, written.replacen(shared, "", 1))
            }
            Some(_) => match word.split_once('=') {
                Some((option, value)) => (option.to_owned(), Some(value), written.to_owned()),
                None => (word.clone(), None, written.to_owned()),
            },
            None => (word.to_lowercase(), Some(""), written.to_owned()),
        };
        let next = words.next_if(|(_, next)| {
            attached.is_none() && (!next.starts_with('-') || next.parse::<i64>().is_ok())
        });
        text.extend(next.iter().map(|(written, _)| format!(" {written}")));
        add(&option, attached.or(next.as_ref().map(|it| &*it.1)).unwrap_or_default(), text);
    }
    Ok(all)
}

/// One word of a directive, on one line.
pub fn quoted(word: &str) -> String {
    match word.contains(|it: char| it.is_whitespace() || "\"'\\#".contains(it)) {
        true => {
            let escaped = word.replace('\\', r"\\").replace('"', "\\\"");
            format!("\"{}\"", escaped.replace(char::is_control, " "))
        }
        false => word.to_owned(),
    }
}
