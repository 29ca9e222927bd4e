//! A unit's parameters.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde_json::value::RawValue;

use crate::digest::Hasher;
use crate::{Digest, Invalid, Size, expression, invalid};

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

/// For each name. Absent where several would share one, as `T` and `t` would.
pub fn variables(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Option<String>> {
    let all = Vec::from_iter(names.into_iter().map(|name| variable(name.as_ref())));
    let mut counts = HashMap::new();
    all.iter().for_each(|variable| *counts.entry(variable).or_insert(0) += 1);
    all.iter().map(|variable| (counts[variable] == 1).then(|| variable.clone())).collect()
}

expression!(STRING_OR_NO_NUMBER = r#""(?:[^"\\]|\\.)*"|-?(?:NaN|nan|Infinity|Inf|inf)\b"#);

/// JSON has no `NaN` or `Infinity`, but Python and C print them. They become strings.
pub fn object(text: &str) -> serde_json::Result<Object> {
    let quoted = |found: &regex::Captures| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        word => format!("\"{word}\""),
    };
    serde_json::from_str(text).or_else(|error| {
        serde_json::from_str(&STRING_OR_NO_NUMBER.replace_all(text, quoted)).map_err(|_| error)
    })
}

/// A string's text, nothing for null, and any other value as it was written.
pub fn as_text(value: &RawValue) -> String {
    match serde_json::from_str::<Option<String>>(value.get()) {
        Ok(text) => text.unwrap_or_default(),
        Err(_) => value.get().to_owned(),
    }
}

pub fn check_count(names: usize) -> Result<(), Invalid> {
    if names > MAX_NAMES { Err(invalid!("there are over {MAX_NAMES} parameters")) } else { Ok(()) }
}

/// `in_braces`: the names that the job writes as `{name}`.
pub fn check_names(names: &[String], in_braces: &HashSet<&str>) -> Result<(), Invalid> {
    check_count(names.len())?;
    let mut seen = HashMap::new();
    for name in names {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(['{', '}', '\0']) {
            return Err(invalid!(
                "the name {:?} is empty, is over {MAX_NAME_BYTES} bytes, or holds braces",
                name.chars().take(50).collect::<String>()
            ));
        }
        let is_named = |name: &str| in_braces.contains(name);
        if BUILT_IN.contains(&name.as_str()) && is_named(name) {
            return Err(invalid!(
                "the name {name:?} collides with Gleaner's {{{name}}}; rename it, or read ${}",
                variable(name)
            ));
        }
        // Braces tell two names apart that their variable cannot.
        let other = seen.insert(variable(name), name);
        if let Some(other) = other.filter(|&it| it == name || !(is_named(it) || is_named(name))) {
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

/// Tells whether two lists of units have the same values.
#[derive(Default)]
pub struct RowHasher(Hasher);

impl RowHasher {
    pub fn add<'a>(&mut self, values: impl IntoIterator<Item = &'a String>) {
        values.into_iter().flat_map(|it| [it, "\0"]).for_each(|it| self.0.update(it.as_bytes()));
    }

    pub fn finish(self) -> Digest {
        self.0.finish()
    }
}
