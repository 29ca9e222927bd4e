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
    pub fn is_met_by(&self, exit_code: Option<i32>, stdout: &Output) -> bool {
        let matches = |Expression(regex): &Expression| match stdout.skipped {
            0 => regex.is_match(&stdout.after(0)),
            _ => regex.is_match(&stdout.head) || regex.is_match(&stdout.tail),
        };
        self.exit_code.is_none_or(|code| exit_code == Some(code.into()))
            && self.stdout.as_ref().is_none_or(matches)
    }
}

/// A regular expression in which `^` and `$` match at each line.
#[derive(Debug, Clone, ToSchema)]
#[schema(value_type = String)]
pub struct Expression(Regex);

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
