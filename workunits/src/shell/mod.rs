//! Puts values into the script of `sh -c` so that they stay data.

mod places;
#[cfg(test)]
mod tests;

use indexmap::IndexSet;

use self::places::Place;
use crate::template::{Filling, HOLE};
use crate::{Invalid, invalid, params};

const POSIX: [&str; 8] = ["sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "rbash"];
const OTHERS: [&str; 3] = ["csh", "tcsh", "fish"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Posix,
    Other,
}

/// Follows a command's words to a shell's script, also behind `env`, `timeout` and the like.
#[derive(Debug, Clone, Copy, Default)]
struct Search {
    shell: Option<Dialect>,
    has_c: bool,
    /// As after `-o`.
    awaits_a_value: bool,
}

impl Search {
    fn awaited_script(self) -> Option<Dialect> {
        self.shell.filter(|_| self.has_c && !self.awaits_a_value)
    }

    /// Gives the dialect if this word is a script.
    fn take(&mut self, word: &str) -> Option<Dialect> {
        let script = self.awaited_script();
        if self.shell.is_some() && (self.awaits_a_value || word.starts_with(['-', '+'])) {
            let is_short = !self.awaits_a_value && !word.starts_with("--");
            self.has_c |= is_short && word.contains('c');
            self.awaits_a_value = (is_short && word.ends_with(['o', 'O']))
                || ["--rcfile", "--init-file"].contains(&word);
            return None;
        }
        let name = word.rsplit('/').next().unwrap_or(word);
        let shell = (POSIX.contains(&name).then_some(Dialect::Posix))
            .or(OTHERS.contains(&name).then_some(Dialect::Other));
        *self = Self { shell: shell.filter(|_| script.is_none()), ..Self::default() };
        script
    }
}

/// For each word of a command, the dialect of the shell that runs it as a script.
pub fn scripts(command: &[String]) -> impl Iterator<Item = Option<Dialect>> {
    command.iter().scan(Search::default(), |search, word| Some(search.take(word)))
}

/// No shell finds a meaning in it.
fn is_plain(value: &str) -> bool {
    !value.is_empty() && value.chars().all(|c| c.is_alphanumeric() || "_./:+-".contains(c))
}

/// Whether the text around it would give even a plain value a meaning, as in `echo 2>file`.
fn would_merge(before: &str, after: &str) -> bool {
    let start = before.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    after.starts_with(['<', '>'])
        || start.ends_with('~')
        || (start.ends_with('$') && start != before)
}

/// A plain value stands in the script as it is. Any other is assigned to a variable at the script's
/// start, where quoting is certain, so even a script that is misread here cannot run it.
/// `words` names a parameter whose value is a list of plain words, and is split as one.
pub fn protect<'a>(
    script: Filling<'a>,
    dialect: Dialect,
    words: Option<&str>,
) -> Result<Filling<'a>, Invalid> {
    if script.values.is_empty() || script.text.trim().chars().eq([HOLE]) {
        return Ok(script);
    }
    let places = match dialect {
        Dialect::Posix => places::find(&script.text),
        Dialect::Other => Vec::new(),
    };
    let parts = Vec::from_iter(script.text.split(HOLE));
    let (mut text, mut inline, mut assigned) = (parts[0].to_owned(), Vec::new(), IndexSet::new());
    for (at, (name, value)) in script.values.into_iter().enumerate() {
        let place = places.get(at).copied().unwrap_or(Place::Code);
        let stands = match place {
            _ if words == Some(name) => true,
            Place::Code => is_plain(&value),
            Place::Document { end, .. } if value.trim() == end => false,
            Place::Document { is_quoted: true, .. } => {
                !value.contains('\n') && !value.starts_with('\t')
            }
            _ => is_plain(&value) && !would_merge(parts[at], parts[at + 1]),
        };
        let quotes = match place {
            _ if stands => None,
            Place::Bare => Some(("\"", "\"")),
            Place::InSingleQuotes => Some(("'\"", "\"'")),
            Place::InDoubleQuotes | Place::Document { is_quoted: false, .. } => Some(("", "")),
            Place::Code | Place::Document { .. } => {
                return Err(invalid!(Command:
                    "command: where {{{name}}} stands, the shell would read {value:.60?} as code; \
                     have the last shell that reads it expand \"${}\" instead",
                    params::variable(crate::template::base(name).unwrap_or(name))
                ));
            }
        };
        match quotes {
            Some((open, close)) => {
                let number = assigned.insert_full((name, value)).0 + 1;
                text += &format!("{open}${{gleaner_{number}}}{close}");
            }
            None => {
                text.push(HOLE);
                inline.push((name, value));
            }
        }
        text += parts[at + 1];
    }
    let start =
        String::from_iter((1..=assigned.len()).map(|it| format!("gleaner_{it}='{HOLE}'; ")));
    let quoted = assigned.into_iter().map(|(name, it)| (name, it.replace('\'', r"'\''").into()));
    Ok(Filling { text: start + &text, values: quoted.chain(inline).collect() })
}
