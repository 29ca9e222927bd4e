//! Reads a POSIX script just far enough to know how each of its values is quoted.

use std::collections::VecDeque;
use std::mem;

use super::Search;
use crate::template::HOLE;

/// These have a shell read their arguments once more.
const REREADERS: [&str; 5] = ["eval", "trap", "ssh", "parallel", "watch"];
/// A command's name is still to come after these, as after an option, a number or an assignment.
const PRELUDES: [&str; 17] = [
    "!", "{", "command", "do", "elif", "else", "env", "exec", "if", "nice", "nohup", "sudo",
    "then", "time", "timeout", "while", "xargs",
];
const WORD_ENDS: [char; 10] = [' ', '\t', '\n', ';', '&', '|', '<', '>', '(', ')'];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place<'a> {
    Bare,
    InSingleQuotes,
    InDoubleQuotes,
    /// In a here-document, which the line `end` ends.
    Document {
        end: &'a str,
        is_quoted: bool,
    },
    /// No quoting keeps a value data there: in arithmetic, after `\`, or in another shell's script.
    Code,
}

/// What the reader is inside of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Frame<'a> {
    /// With the character that closes them.
    Commands(Option<char>),
    SingleQuotes,
    DoubleQuotes,
    /// Bash's `$'…'`.
    Escapes,
    /// `${…}`
    Expansion {
        is_quoted: bool,
    },
    /// One for each open bracket.
    Arithmetic,
    Document {
        end: &'a str,
        is_quoted: bool,
        is_code: bool,
    },
}

/// The simple command under way in one [`Frame::Commands`].
#[derive(Default)]
struct Command {
    word: String,
    search: Search,
    has_a_name: bool,
    rereads: bool,
    /// Inside a `case`, `)` closes nothing.
    cases: usize,
}

impl Command {
    fn end_word(&mut self) {
        let word = mem::take(&mut self.word);
        let Some(first) = word.chars().next() else { return };
        self.search.take(&word);
        match &*word {
            _ if self.has_a_name => {}
            word if PRELUDES.contains(&word)
                || word.contains('=')
                || first == '-'
                || first.is_numeric() => {}
            "case" => (self.has_a_name, self.cases) = (true, self.cases + 1),
            "esac" => self.cases = self.cases.saturating_sub(1),
            word => (self.has_a_name, self.rereads) = (true, REREADERS.contains(&word)),
        }
    }
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a str,
    /// Those around the innermost, which are `frame` and `command`.
    outer: Vec<(Frame<'a>, Option<Command>)>,
    frame: Frame<'a>,
    command: Command,
    /// They begin after this line.
    documents: VecDeque<Frame<'a>>,
    places: Vec<Place<'a>>,
}

impl Default for Frame<'_> {
    fn default() -> Self {
        Self::Commands(None)
    }
}

/// One for each [`HOLE`].
pub fn find(script: &str) -> Vec<Place<'_>> {
    let mut reader = Reader { rest: script, ..Reader::default() };
    while let Some(c) = reader.rest.chars().next() {
        reader.rest = &reader.rest[c.len_utf8()..];
        reader.read(c);
    }
    reader.places
}

impl<'a> Reader<'a> {
    fn enter(&mut self, frame: Frame<'a>) {
        let command = matches!(frame, Frame::Commands(_)).then(|| mem::take(&mut self.command));
        self.outer.push((mem::replace(&mut self.frame, frame), command));
    }

    fn leave(&mut self) {
        let (frame, command) = self.outer.pop().unwrap_or_default();
        self.frame = frame;
        command.into_iter().for_each(|command| self.command = command);
    }

    fn eat(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    /// Passes over some bytes, in which any value is at `place`.
    fn skip(&mut self, length: usize, place: Place<'a>) -> &'a str {
        let (skipped, rest) = self.rest.split_at(self.rest.ceil_char_boundary(length));
        self.places.extend(skipped.matches(HOLE).map(|_| place));
        self.rest = rest;
        skipped
    }

    fn place(&self) -> Place<'a> {
        match self.frame {
            Frame::Document { end, is_quoted, is_code: false } => {
                Place::Document { end, is_quoted }
            }
            _ if self.command.rereads || self.command.search.awaited_script().is_some() => {
                Place::Code
            }
            Frame::Commands(_) | Frame::Expansion { .. } => Place::Bare,
            Frame::SingleQuotes => Place::InSingleQuotes,
            Frame::DoubleQuotes => Place::InDoubleQuotes,
            Frame::Escapes | Frame::Arithmetic | Frame::Document { .. } => Place::Code,
        }
    }

    fn read(&mut self, c: char) {
        use Frame::*;
        match (self.frame, c) {
            (_, HOLE) => {
                self.places.push(self.place());
                self.command.word.push(c);
            }
            (SingleQuotes | Escapes, '\'') | (DoubleQuotes, '"') | (Expansion { .. }, '}') => {
                self.leave()
            }
            (Document { .. }, '\n') => {
                if self.takes_its_end() {
                    self.begin_documents();
                }
            }
            (SingleQuotes | Document { is_quoted: true, .. }, _) => self.note(c),
            (_, '\\') => {
                let escaped = self.skip(1, Place::Code);
                escaped.chars().filter(|&it| it != '\n').for_each(|it| self.note(it));
            }
            (Escapes, _) => self.note(c),
            (_, '$') => self.dollar(),
            (Commands(Some('`')), '`') | (Arithmetic, ')' | ']') => self.leave(),
            (_, '`') => self.enter(Commands(Some('`'))),
            (Commands(_) | Expansion { .. }, '"') => self.enter(DoubleQuotes),
            (Commands(_) | Expansion { is_quoted: false }, '\'') => self.enter(SingleQuotes),
            (Arithmetic, '(' | '[') => self.enter(Arithmetic),
            (Commands(_), '#') if self.command.word.is_empty() => {
                self.skip(self.rest.find('\n').unwrap_or(self.rest.len()), Place::InDoubleQuotes);
            }
            (Commands(_), _) if WORD_ENDS.contains(&c) => self.operator(c),
            _ => self.note(c),
        }
    }

    fn note(&mut self, c: char) {
        if !matches!(self.frame, Frame::Document { .. }) {
            self.command.word.push(c);
        }
    }

    fn dollar(&mut self) {
        let is_quoted =
            !matches!(self.frame, Frame::Commands(_) | Frame::Expansion { is_quoted: false });
        self.note('$');
        if self.eat("(") {
            self.open_bracket();
        } else if self.eat("[") {
            self.enter(Frame::Arithmetic);
        } else if self.eat("{") {
            self.enter(Frame::Expansion { is_quoted });
        } else if !is_quoted && self.eat("'") {
            self.enter(Frame::Escapes);
        } else {
            self.eat("$");
        }
    }

    fn open_bracket(&mut self) {
        match self.eat("(") {
            true => (0..2).for_each(|_| self.enter(Frame::Arithmetic)),
            false => self.enter(Frame::Commands(Some(')'))),
        }
    }

    fn operator(&mut self, c: char) {
        self.command.end_word();
        // As in `cat <<END | sh`.
        if let Some(Frame::Document { is_code, .. }) = self.documents.back_mut() {
            *is_code |= self.command.search.shell.is_some();
        }
        match c {
            '(' => self.open_bracket(),
            ')' if self.command.cases == 0 && self.frame == Frame::Commands(Some(')')) => {
                self.leave()
            }
            '<' if self.eat("<") && !self.eat("<") => self.announce_document(),
            ' ' | '\t' | '<' | '>' => {}
            _ => self.command = Command { cases: self.command.cases, ..Command::default() },
        }
        if c == '\n' {
            self.begin_documents();
        }
    }

    fn announce_document(&mut self) {
        self.eat("-");
        self.rest = self.rest.trim_start_matches([' ', '\t']);
        let word = self.skip(self.rest.find(WORD_ENDS).unwrap_or(self.rest.len()), Place::Code);
        let end = word.trim_matches(['\'', '"', '\\']);
        let is_code = self.command.rereads || self.command.search.shell.is_some();
        self.documents.push_back(Frame::Document { end, is_quoted: end != word, is_code });
    }

    fn begin_documents(&mut self) {
        while let Some(document) = self.documents.pop_front() {
            self.enter(document);
            if !self.takes_its_end() {
                return;
            }
        }
    }

    /// At the start of a document's line.
    fn takes_its_end(&mut self) -> bool {
        let (line, rest) = self.rest.split_once('\n').unwrap_or((self.rest, ""));
        let is_the_end = matches!(self.frame, Frame::Document { end, .. } if end == line.trim_start_matches('\t'));
        if is_the_end {
            self.skip(self.rest.len() - rest.len(), Place::Code);
            self.leave();
        }
        is_the_end
    }
}
