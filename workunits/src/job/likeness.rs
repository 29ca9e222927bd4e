//! Whether two versions of a job, or two of their units, mean the same.

use super::{Job, JobFile};
use crate::files::InnerPath;
use crate::params::{INDEX_VARIABLE, Params};
use crate::results::INDEX;
use crate::split::{Cubes, Split};
use crate::template::{self, Filling};
use crate::{UnitIndex, expression};

expression!(SHELL_VARIABLE = r"\$(?:(\w+)|\{(\w+)(?::-)?\})");

impl JobFile {
    /// Whether its command, `env` or `files` has a file's very name.
    pub fn mentions(&self, file: &InnerPath) -> bool {
        self.command.iter().chain(self.env.values()).any(|text| text.contains(file.as_str()))
            || self.files.iter().any(|it| it.as_str() == file.as_str())
    }
}

impl<F: Clone + PartialEq> Job<F> {
    /// Whether the two differ only in how they write the same commands, and in the file that lists
    /// their units or how it is read. The units themselves are the caller's to compare.
    pub fn is_a_rewording_of(&self, other: &Self, names: &[String]) -> bool {
        let marks = Params::from_iter(names.iter().map(|name| (name.clone(), "0".to_owned())));
        let marks = self.values(UnitIndex(0), &marks);
        let meaning = |job: &Self| {
            let of = |(key, text)| {
                let Filling { text, values } = Filling::new(text, &marks).ok()?;
                Some((
                    key,
                    SHELL_VARIABLE.replace_all(&text, "$${$1$2}").into_owned(),
                    Vec::from_iter(values.iter().map(|(name, it)| format!("{name}={it}"))),
                ))
            };
            Vec::from_iter(job.templates().map(of))
        };
        let rest = |job: &Self| {
            let mut job =
                Self { command: Vec::new(), outputs: Vec::new(), done_when: None, ..job.clone() };
            job.env.values_mut().for_each(String::clear);
            job.checkpoint.iter_mut().for_each(|it| it.files.clear());
            job
        };
        let split = match (&self.split, &other.split) {
            (Split::Table(..), Split::Table(..)) | (Split::Lines(..), Split::Lines(..)) => {
                &other.split
            }
            (Split::Cubes(own), Split::Cubes(its))
                if *its
                    == Cubes { file: its.file.clone(), partial: its.partial, ..own.clone() } =>
            {
                &other.split
            }
            _ => &self.split,
        };
        let is_verbatim = self.array.is_some();
        (!is_verbatim || (&self.command, &self.env) == (&other.command, &other.env))
            && meaning(self) == meaning(other)
            && Self { split: split.clone(), ..rest(self) } == rest(other)
    }

    /// Whether its own texts give a unit its index. `names` are those of its parameters.
    pub fn shows_the_index(&self, names: &[String]) -> bool {
        let is_a_parameter = names.iter().any(|name| name == INDEX);
        self.templates().any(|(_, text)| {
            text.contains(INDEX_VARIABLE)
                || (!is_a_parameter && template::names(text).any(|name| name == INDEX))
        })
    }

    /// What a unit runs, whatever it `needs`. Absent for one that cannot be started.
    pub fn meaning(&self, index: UnitIndex, params: &Params) -> Option<Vec<String>> {
        let mut values = self.values(index, params);
        // Numbers, since they may have a format, and ones that no job has for real.
        for (name, mark) in [("cores", i64::MAX), ("gpus", i64::MAX - 1)] {
            values
                .extend((!params.contains_key(name)).then(|| (name.to_owned(), mark.to_string())));
        }
        let unit = self.invocation_with(params, values).ok()?;
        let env = unit.env.into_iter().take(self.env.len());
        let env = env.map(|(name, value)| format!("\0{name}={value}"));
        Some(unit.command.into_iter().chain(env).collect())
    }

    /// All of its array script that bears on what a task computes.
    pub fn script_meaning(&self) -> Option<Vec<String>> {
        let Split::Range(range) = &self.split else { return None };
        Some(self.array.as_ref()?.meaning(range))
    }

    /// Whether both keep the same files of a unit, so that a checkpoint of one serves the other.
    pub fn saves_like(&self, other: &Self) -> bool {
        (self.checkpoint_files(), &self.outputs) == (other.checkpoint_files(), &other.outputs)
            && self.checkpointing().is_some() == other.checkpointing().is_some()
            && self.place == other.place
    }

    /// Whether a worker that runs a unit for one would tell the other the same of its end.
    pub fn ends_like(&self, other: &Self) -> bool {
        (&self.success, &self.done_when, &self.stop_when)
            == (&other.success, &other.done_when, &other.stop_when)
    }
}
