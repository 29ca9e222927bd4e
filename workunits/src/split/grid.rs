//! The `grid` splitter: every combination of some values, expanded lazily.

use std::collections::HashMap;
use std::fmt;

use indexmap::IndexMap;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use toml::de::{DeTable, DeValue};

use crate::params::{self, Params};
use crate::range::{MAX_UNITS, Range};
use crate::{Invalid, invalid, toml_file};

/// The last key varies fastest.
#[derive(Debug, Clone, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Grid(IndexMap<String, Axis>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(untagged)]
enum Axis {
    Range(Range),
    List(Vec<Literal>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(transparent)]
struct Literal(String);

/// The order of the keys numbers the units, so it counts.
impl PartialEq for Grid {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_slice() == other.0.as_slice()
    }
}

impl Grid {
    /// Reads the keys of a `[split.grid]` table.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let grid: Self = toml_file::parse_with(text, |axes| Self::keep_as_typed(axes, text))?;
        grid.check().map(|()| grid)
    }

    /// Turns the numbers into their text in the file: as a float, `1.50` would become `1.5`.
    pub fn keep_as_typed(axes: &mut DeTable, text: &str) {
        for (_, axis) in axes {
            if !axis.get_ref().is_array() && !axis.get_ref().is_str() {
                *axis.get_mut() = DeValue::Array([axis.clone()].into_iter().collect());
            }
            let DeValue::Array(values) = axis.get_mut() else { continue };
            for value in values.iter_mut() {
                if let DeValue::Integer(_) | DeValue::Float(_) | DeValue::Datetime(_) =
                    value.get_ref()
                {
                    *value.get_mut() = DeValue::String(text[value.span()].replace('_', "").into());
                }
            }
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    pub fn count(&self) -> i64 {
        self.0.values().map(Axis::count).fold(1, i64::saturating_mul)
    }

    pub fn at(&self, mut position: i64) -> Params {
        let mut params = Params::new();
        for (name, axis) in self.0.iter().rev() {
            let count = axis.count().max(1);
            params.insert(name.clone(), axis.at(position % count).unwrap_or_default());
            position /= count;
        }
        params.reverse();
        params
    }

    /// Finds the first position of some parameters.
    pub fn finder(&self) -> impl Fn(&Params) -> Option<i64> {
        fn places(axis: &Axis) -> HashMap<&String, usize> {
            let values = if let Axis::List(values) = axis { &values[..] } else { &[] };
            values.iter().enumerate().rev().map(|(at, it)| (&it.0, at)).collect()
        }
        let axes = Vec::from_iter(self.0.iter().map(|(name, axis)| (name, axis, places(axis))));
        move |params| {
            axes.iter().try_fold(0, |position, (name, axis, places)| {
                let value = params.get(*name)?;
                let place = match axis {
                    Axis::Range(range) => range.position(value.parse().ok()?)?,
                    Axis::List(_) => *places.get(value)? as i64,
                };
                Some(position * axis.count() + place)
            })
        }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        if self.0.is_empty() {
            return Err(invalid!("it has no parameters"));
        }
        for (name, axis) in &self.0 {
            let Axis::List(values) = axis else { continue };
            if values.is_empty() {
                return Err(invalid!("`{name}` has no values"));
            }
            values.iter().try_for_each(|Literal(value)| params::check_values([value]))?;
        }
        if self.count() > MAX_UNITS {
            return Err(invalid!("it has more than {MAX_UNITS} combinations"));
        }
        Ok(())
    }
}

impl Axis {
    fn count(&self) -> i64 {
        match self {
            Self::Range(range) => range.count(),
            Self::List(values) => values.len() as i64,
        }
    }

    fn at(&self, position: i64) -> Option<String> {
        match self {
            Self::Range(range) => range.starting_at(position).next().map(|it| it.to_string()),
            Self::List(values) => values.get(position as usize).map(|it| it.0.clone()),
        }
    }
}

/// Makes a visitor take each kind of scalar through `Self::scalar`.
macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<Self::Value, E> {
            Self::scalar(value)
        }
    )*};
}

struct AxisVisitor;

impl AxisVisitor {
    fn scalar<'de, E: de::Error>(value: impl IntoDeserializer<'de, E>) -> Result<Axis, E> {
        Ok(Axis::List(vec![Literal::deserialize(value.into_deserializer())?]))
    }
}

impl<'de> Visitor<'de> for AxisVisitor {
    type Value = Axis;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list such as [0.1, 0.2], or a range such as \"1-10\"")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Axis, E> {
        let advice = |error| E::custom(format!("{error}; other values go in a list: [{text:?}]"));
        text.parse().map(Axis::Range).map_err(advice)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<Axis, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(values)).map(Axis::List)
    }
}

struct LiteralVisitor;

impl LiteralVisitor {
    fn scalar<E>(value: impl ToString) -> Result<Literal, E> {
        Ok(Literal(value.to_string()))
    }
}

impl Visitor<'_> for LiteralVisitor {
    type Value = Literal;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a number or a string")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    /// Only JSON comes here. It gives a long integer as a float, with its last digits lost.
    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Literal, E> {
        if value.abs() >= i64::MAX as f64 {
            return Err(E::custom("so large a number must be in quotes"));
        }
        Ok(Literal(format!("{value:?}")))
    }
}

impl<'de> Deserialize<'de> for Axis {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AxisVisitor)
    }
}

impl<'de> Deserialize<'de> for Literal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LiteralVisitor)
    }
}
