//! Holds this version to what each release stored and showed. Each release has a folder here, whose
//! files never change. A later version may add fields and names, and may lose none.
#![allow(clippy::unwrap_used, clippy::panic, reason = "all of this is a test")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The file of this name from each release that has one.
pub fn files(name: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(ROOT).unwrap().map(|entry| entry.unwrap().path().join(name));
    let paths = Vec::from_iter(paths.filter(|path| path.exists()));
    assert!(!paths.is_empty(), "no release has {name}");
    paths
}

/// Reads a value as some type, and writes it again.
pub type RoundTrip = fn(&Value) -> Result<Value, String>;

pub fn round_trip<T: Serialize + DeserializeOwned>(stored: &Value) -> Result<Value, String> {
    let read: T = serde_json::from_str(&stored.to_string()).map_err(|error| error.to_string())?;
    Ok(serde_json::to_value(read).unwrap())
}

/// The file maps each stored form to examples of it, and `forms` gives each form its type.
#[track_caller]
pub fn assert_reads_back(file: &str, forms: &[(&str, RoundTrip)]) {
    let (forms, mut faults) = (BTreeMap::from_iter(forms.iter().copied()), Vec::new());
    for path in files(file) {
        let stored: BTreeMap<String, Vec<Value>> =
            serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        for (form, examples) in stored {
            let round_trip = forms.get(&*form).unwrap_or_else(|| panic!("nothing reads {form}"));
            let found = examples.iter().flat_map(|example| faults_of(example, *round_trip));
            faults.extend(found.map(|fault| format!("{}: {form}: {fault}", path.display())));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn faults_of(example: &Value, round_trip: RoundTrip) -> Vec<String> {
    let read = match round_trip(example) {
        Ok(read) => read,
        Err(error) => return vec![error],
    };
    let fault = |(place, value): (String, &Value)| match read.pointer(&place) {
        None => Some(format!("{place} is lost")),
        Some(found) if is_leaf(value) && found != value => {
            Some(format!("{place} was {value}, and is {found}"))
        }
        // Such a field would read back equal even if its name had changed.
        _ if without(example, &place).is_some_and(|it| round_trip(&it).as_ref() == Ok(&read)) => {
            Some(format!("{place} has its default value, and so proves nothing"))
        }
        _ => None,
    };
    parts(example, String::new()).into_iter().filter_map(fault).collect()
}

fn is_leaf(value: &Value) -> bool {
    !value.is_object() && !value.is_array()
}

/// A value and all that is in it, each with its JSON pointer.
fn parts(value: &Value, place: String) -> Vec<(String, &Value)> {
    let inside: Vec<(String, &Value)> = match value {
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.replace('/', "~1"), field)).collect()
        }
        Value::Array(items) => (0..).map(|index| format!("{index}")).zip(items).collect(),
        _ => Vec::new(),
    };
    let inside = inside.into_iter().flat_map(|(key, part)| parts(part, format!("{place}/{key}")));
    [(place.clone(), value)].into_iter().chain(inside).collect()
}

/// Absent unless `place` is an object's field.
fn without(value: &Value, place: &str) -> Option<Value> {
    let ((parent, key), mut value) = (place.rsplit_once('/')?, value.clone());
    value.pointer_mut(parent)?.as_object_mut()?.remove(&key.replace("~1", "/"))?;
    Some(value)
}

/// Each leaf with the keys that lead to it, as in `units.done`. A list's items share their keys.
pub fn leaves(value: &Value) -> impl Iterator<Item = (String, &Value)> {
    let leaves = parts(value, String::new()).into_iter().filter(|(_, part)| is_leaf(part));
    leaves.map(move |(place, leaf)| {
        let is_key = |&(at, _): &(usize, &str)| value.pointer(&place[..at]).unwrap().is_object();
        let key = |(at, _): (usize, &str)| place[at + 1..].split('/').next().unwrap();
        let keys = Vec::from_iter(place.match_indices('/').filter(is_key).map(key));
        (keys.join(".").replace("~1", "/"), leaf)
    })
}

/// The file has a name on each line, and `names` must have them all. With
/// `GLEANER_NEW_FIXTURE=VERSION`, it first writes that file for a new release.
#[track_caller]
pub fn assert_names_stay(file: &str, names: impl IntoIterator<Item = String>) {
    let names = BTreeSet::from_iter(names);
    if let Some(version) = std::env::var_os("GLEANER_NEW_FIXTURE") {
        let folder = Path::new(ROOT).join(version);
        let text: String = names.iter().map(|name| format!("{name}\n")).collect();
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(file), text)).unwrap();
    }
    for path in files(file) {
        let released = fs::read_to_string(&path).unwrap();
        let gone = Vec::from_iter(released.lines().filter(|name| !names.contains(*name)));
        assert!(
            gone.is_empty(),
            "{} has names that are gone:\n{}",
            path.display(),
            gone.join("\n")
        );
    }
}
