//! Turns typed values into the integers, text and bytes of columns, and back.

use gleaner_workunits::output::Output;
use serde::Serialize;
use serde::de::{DeserializeOwned, IntoDeserializer};
use sqlx::Row as _;

use super::Row;
use super::sql::either;
use crate::error::{Error, Result};

pub const STDOUT: [&str; 3] = ["stdout_head", "stdout_skipped", "stdout_tail"];
pub const STDERR: [&str; 3] = ["stderr_head", "stderr_skipped", "stderr_tail"];

pub fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::Database(error.to_string()))
}

/// The bare word of a value that serialises as one, such as a state.
pub fn word(value: &impl Serialize) -> Result<String> {
    Ok(json(value)?.trim_matches('"').to_owned())
}

fn damaged(column: &str, error: impl std::fmt::Display) -> Error {
    Error::Database(format!("the column `{column}` is damaged: {error}"))
}

pub trait Columns {
    fn integer(&self, column: &str) -> Result<i64>;
    fn optional_integer(&self, column: &str) -> Result<Option<i64>>;
    fn optional_text(&self, column: &str) -> Result<Option<&str>>;
    fn bytes(&self, column: &str) -> Result<Vec<u8>>;

    fn flag(&self, column: &str) -> Result<bool> {
        Ok(self.integer(column)? != 0)
    }

    fn count(&self, column: &str) -> Result<u32> {
        u32::try_from(self.integer(column)?).map_err(|error| damaged(column, error))
    }

    fn optional_word<T: DeserializeOwned>(&self, column: &str) -> Result<Option<T>> {
        let read = |text: &str| T::deserialize(text.into_deserializer());
        let value = self.optional_text(column)?.map(read).transpose();
        value.map_err(|error: serde::de::value::Error| damaged(column, error))
    }

    /// Text that stands for a typed value: a name, an id or a state.
    fn word<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        self.optional_word(column)?.ok_or_else(|| damaged(column, "it is null"))
    }

    /// With spaces between them.
    fn words<T: DeserializeOwned>(&self, column: &str) -> Result<Vec<T>> {
        let words = self.optional_text(column)?.unwrap_or_default().split_whitespace();
        let values = words.map(|word| T::deserialize(word.into_deserializer()));
        values
            .collect::<Result<_, serde::de::value::Error>>()
            .map_err(|error| damaged(column, error))
    }

    fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        let text = self.optional_text(column)?.unwrap_or("null");
        serde_json::from_str(text).map_err(|error| damaged(column, error))
    }

    fn output(&self, [head, skipped, tail]: [&str; 3]) -> Result<Output> {
        let skipped = self.optional_integer(skipped)?;
        Ok(Output {
            head: self.bytes(head)?,
            skipped: skipped.unwrap_or(0).cast_unsigned(),
            tail: self.bytes(tail)?,
        })
    }
}

impl Columns for Row {
    fn integer(&self, column: &str) -> Result<i64> {
        Ok(either!(self, Row(row) => row.try_get(column))?)
    }

    fn optional_integer(&self, column: &str) -> Result<Option<i64>> {
        Ok(either!(self, Row(row) => row.try_get(column))?)
    }

    fn optional_text(&self, column: &str) -> Result<Option<&str>> {
        Ok(either!(self, Row(row) => row.try_get(column))?)
    }

    fn bytes(&self, column: &str) -> Result<Vec<u8>> {
        Ok(either!(self, Row(row) => row.try_get::<Option<_>, _>(column))?.unwrap_or_default())
    }
}
