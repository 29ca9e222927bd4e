//! The keys that say when a unit, or the whole job, is done.

use std::fmt;
use std::str::FromStr;

use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::output::Output;
use crate::pattern::Pattern;
use crate::{Invalid, invalid, serde_as_text};

/// Without this file, success means "run me again".
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DoneWhen {
    pub file: Pattern,
}

/// The first unit that is done and meets all of this ends the job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StopWhen {
    pub exit_code: Option<u8>,
    pub stdout: Option<Expression>,
}

impl StopWhen {
    /// `whole_matches`: what the worker found, where `stdout` is not all that the unit printed.
    pub fn is_met_by(
        &self,
        exit_code: Option<i32>,
        stdout: &Output,
        whole_matches: Option<bool>,
    ) -> bool {
        let matches = |expression: &Expression| {
            let kept = || match stdout.skipped {
                0 => expression.matches(&stdout.after(0)),
                _ => expression.matches(&stdout.head) || expression.matches(&stdout.tail),
            };
            whole_matches.unwrap_or_else(kept)
        };
        self.exit_code.is_none_or(|code| exit_code == Some(code.into()))
            && self.stdout.as_ref().is_none_or(matches)
    }
}

/// A regular expression in which `^` and `$` match at each line.
#[derive(Debug, Clone, ToSchema)]
#[schema(value_type = String)]
pub struct Expression(Regex);

impl Expression {
    pub fn matches(&self, bytes: &[u8]) -> bool {
        self.0.is_match(bytes)
    }
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Eq for Expression {}

impl FromStr for Expression {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let regex = RegexBuilder::new(text).multi_line(true).crlf(true).size_limit(1 << 20).build();
        regex.map(Self).map_err(|error| {
            let words = error.to_string();
            let cause = words.rsplit("error: ").next().unwrap_or_default();
            invalid!("{text:?} is not a regular expression: {cause}")
        })
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0.as_str())
    }
}

serde_as_text!(Expression, "a regular expression");
