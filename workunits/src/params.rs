//! A unit's parameters.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde_json::value::RawValue;

use crate::{Invalid, Size, invalid};

/// What every unit has.
pub const BUILT_IN: [&str; 3] = ["index", "cores", "gpus"];
pub const VARIABLE_PREFIX: &str = "GLEANER_PARAM_";
pub const INDEX_VARIABLE: &str = "GLEANER_INDEX";
/// Linux lets one argument have 128 KiB.
pub const MAX_ROW: Size = Size(120 << 10);
const MAX_NAMES: usize = 1000;
const MAX_NAME_BYTES: usize = 200;

/// Names and values, in the order written.
pub type Params = IndexMap<String, String>;
/// A JSON object whose numbers stay as they were written.
pub type Object = IndexMap<String, Box<RawValue>>;

/// The variable in which a program finds the parameter.
pub fn variable(name: &str) -> String {
    let name = name.to_uppercase().replace(|c: char| !c.is_alphanumeric(), "_");
    format!("{VARIABLE_PREFIX}{name}")
}

/// A string's text, nothing for null, and any other value as it was written.
pub fn as_text(value: &RawValue) -> String {
    match serde_json::from_str::<Option<String>>(value.get()) {
        Ok(text) => text.unwrap_or_default(),
        Err(_) => value.get().to_owned(),
    }
}

pub fn check_names(names: &[String]) -> Result<(), Invalid> {
    if names.len() > MAX_NAMES {
        return Err(invalid!("there are over {MAX_NAMES} parameters"));
    }
    let mut seen = HashMap::new();
    for name in names {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(['{', '}', '\0']) {
            return Err(invalid!(
                "the name {:?} is empty, is over {MAX_NAME_BYTES} bytes, or holds braces",
                name.chars().take(50).collect::<String>()
            ));
        }
        if BUILT_IN.contains(&name.as_str()) {
            return Err(invalid!(
                "the name {name:?} collides with Gleaner's {{{name}}}; rename it"
            ));
        }
        if let Some(other) = seen.insert(variable(name), name) {
            return Err(invalid!(
                "the names {other:?} and {name:?} collide, as {}; rename one",
                variable(name)
            ));
        }
    }
    Ok(())
}

pub fn check_values<'a>(values: impl IntoIterator<Item = &'a String>) -> Result<(), Invalid> {
    let mut bytes = 0;
    for value in values {
        bytes += value.len() as u64;
        if value.contains('\0') {
            return Err(invalid!("a value holds a NUL, which no program can be given"));
        }
    }
    if bytes > MAX_ROW.0 {
        return Err(invalid!("the values are longer than {MAX_ROW}; put them into a file"));
    }
    Ok(())
}
