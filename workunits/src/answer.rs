//! What a SAT solver has printed, held against its exit code and the formula.

use std::collections::HashSet;
use std::io::{self, BufRead};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::cnf::{self, Item, Literal};
use crate::{Invalid, invalid};

/// A solver's exit codes. It exits with 0 when it has given up.
pub const SATISFIABLE: i32 = 10;
pub const UNSATISFIABLE: i32 = 20;

/// Why a cube counts as satisfiable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Witness {
    /// It satisfies every clause.
    Model,
    /// The solver printed no model.
    Word,
}

/// The `s` and `v` lines of the SAT competitions' format.
#[derive(Debug, Default)]
pub struct Answer {
    /// The last status line, with the exit code that goes with it.
    status: Option<(&'static str, i32)>,
    said_satisfiable: bool,
    /// The last one, for a program that prints several.
    model: HashSet<Literal>,
    has_model: bool,
    is_model_ended: bool,
    is_garbled: bool,
}

impl Answer {
    pub fn read(stdout: impl BufRead) -> io::Result<Self> {
        let mut answer = Self::default();
        for line in stdout.split(b'\n') {
            answer.take(&String::from_utf8_lossy(&line?));
        }
        Ok(answer)
    }

    fn take(&mut self, line: &str) {
        let statuses =
            [("SATISFIABLE", SATISFIABLE), ("UNSATISFIABLE", UNSATISFIABLE), ("UNKNOWN", 0)];
        let mut words = line.split_whitespace().peekable();
        match (words.next(), words.peek()) {
            (Some("s"), Some(word)) => {
                self.status = statuses.into_iter().find(|it| it.0 == *word).or(self.status);
                self.said_satisfiable |= self.status.is_some_and(|it| it.1 == SATISFIABLE);
            }
            (Some("v"), Some(word)) if word.parse::<i64>().is_ok() => {
                self.has_model = true;
                words.for_each(|word| self.take_literal(word));
            }
            _ => {}
        }
    }

    fn take_literal(&mut self, word: &str) {
        if std::mem::take(&mut self.is_model_ended) {
            (self.model, self.is_garbled) = Default::default();
        }
        match word.parse::<Literal>() {
            Ok(0) => self.is_model_ended = true,
            Ok(Literal::MIN) | Err(_) => self.is_garbled = true,
            Ok(literal) => drop(self.model.insert(literal)),
        }
    }

    pub fn has_a_model(&self) -> bool {
        self.has_model
    }

    /// `flaw` is that of its model, if it has one. The error says why the answer is false.
    pub fn judge(&self, exit_code: i32, flaw: Option<String>) -> Result<Option<Witness>, Invalid> {
        let is_claimed = self.said_satisfiable || exit_code == SATISFIABLE;
        match (flaw, self.status, exit_code) {
            (None, ..) if self.has_model => Ok(Some(Witness::Model)),
            (Some(flaw), ..) if is_claimed => Err(invalid!("its model is false: {flaw}")),
            (_, Some((word, code)), SATISFIABLE | UNSATISFIABLE) if code != exit_code => {
                Err(invalid!("it printed `s {word}`, but exited with {exit_code}"))
            }
            _ => Ok((exit_code == SATISFIABLE).then_some(Witness::Word)),
        }
    }

    /// What is wrong with its model, if anything.
    pub fn flaw(&self, formula: &Path) -> Result<Option<String>, Invalid> {
        if self.is_garbled {
            return Ok(Some("a `v` line holds a word that is no literal".into()));
        } else if let Some(both) = self.model.iter().filter(|&&it| self.model.contains(&-it)).max()
        {
            return Ok(Some(format!("it has both {both} and -{both}")));
        }
        let (mut number, mut flaw) = (0u64, None);
        cnf::read(formula, |item| {
            if let Item::Clause(clause) = item {
                number += 1;
                if flaw.is_none() && !clause.iter().any(|literal| self.model.contains(literal)) {
                    let text = cnf::as_text(clause);
                    flaw = Some(format!("it does not satisfy clause {number}, `{text:.100}`"));
                }
            }
            Ok::<_, Invalid>(())
        })?;
        Ok(flaw)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(stdout: &str, exit_code: i32) -> Result<Option<Witness>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "p cnf 4 3\n1 2 0\n-1 3 0\n-2 -3 0\n").unwrap();
        let answer = Answer::read(stdout.as_bytes()).unwrap();
        let flaw = answer.flaw(file.path()).unwrap().filter(|_| answer.has_a_model());
        answer.judge(exit_code, flaw).map_err(|error| error.0)
    }

    #[test]
    fn a_true_model_counts_in_any_form() {
        let printed = [
            ("s SATISFIABLE\nv 1 -2 3 4 0\n", 10),
            ("c a comment\r\ns SATISFIABLE\r\nv 1 -2\r\nc between\r\nv 3\r\nv 0\r\n", 10),
            ("v 1 -2 3", 10),
            ("v 1 -2 3 0", 20),
            ("v 1 2 0\ns SATISFIABLE\nv -1 2 -3 0\n", 0),
            // A solver that lists all models ends when there is no other.
            ("s SATISFIABLE\nv 1 -2 3 0\ns UNSATISFIABLE\n", 20),
        ];
        for (stdout, code) in printed {
            assert_eq!(check(stdout, code), Ok(Some(Witness::Model)), "{stdout}");
        }
        assert_eq!(check("s SATISFIABLE\nv is for verbose\n", 10), Ok(Some(Witness::Word)));
        assert_eq!(check("v 2 of the solver\ns UNSATISFIABLE\n", 20), Ok(None));
    }

    #[test]
    fn a_false_answer_says_what_is_wrong() {
        let printed = [
            ("v 1 2 3 0", 10, "clause 3, `-2 -3`"),
            ("v 1 -2 0", 10, "clause 2"),
            ("v 0", 10, "clause 1"),
            ("s SATISFIABLE\nv -1 -2 0", 0, "clause 1"),
            ("v 1 -1 -2 3 0", 10, "both 1 and -1"),
            ("v 1 -2 3 -2147483648 0", 10, "no literal"),
            ("s SATISFIABLE", 20, "exited with 20"),
            ("s UNKNOWN", 20, "`s UNKNOWN`"),
            ("s UNSATISFIABLE", 10, "exited with 10"),
        ];
        for (stdout, code, cause) in printed {
            assert!(check(stdout, code).unwrap_err().contains(cause), "{stdout}");
        }
    }
}
