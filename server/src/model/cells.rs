//! The values of a listed unit, by the places of the job's columns. A unit of an open job may have
//! few of them, and then costs no more than those.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Cells {
    /// In the order of the columns.
    Row(Vec<Option<String>>),
    /// By each column's place, as text.
    Scattered(BTreeMap<String, String>),
}

impl Default for Cells {
    fn default() -> Self {
        Self::Row(Vec::new())
    }
}

impl FromIterator<String> for Cells {
    fn from_iter<I: IntoIterator<Item = String>>(values: I) -> Self {
        Self::Row(values.into_iter().map(Some).collect())
    }
}

impl Cells {
    pub fn at_places(values: BTreeMap<usize, String>) -> Self {
        match values.last_key_value().is_none_or(|(last, _)| last + 1 == values.len()) {
            true => values.into_values().collect(),
            false => {
                Self::Scattered(values.into_iter().map(|(at, it)| (at.to_string(), it)).collect())
            }
        }
    }

    pub fn texts(&self) -> Box<dyn Iterator<Item = &String> + '_> {
        match self {
            Self::Row(values) => Box::new(values.iter().flatten()),
            Self::Scattered(values) => Box::new(values.values()),
        }
    }

    pub fn named(self, names: &[String]) -> Box<dyn Iterator<Item = (String, String)> + '_> {
        let name = |(place, value): (Option<usize>, Option<String>)| {
            Some((names.get(place?)?.clone(), value?))
        };
        match self {
            Self::Row(values) => Box::new((0..).map(Some).zip(values).filter_map(name)),
            Self::Scattered(values) => Box::new(
                values.into_iter().map(|(at, it)| (at.parse().ok(), Some(it))).filter_map(name),
            ),
        }
    }
}
