//! From a job's templates and a unit's parameters to what the unit runs.

use super::{Job, Kind};
use crate::params::{self, BUILT_IN, INDEX_VARIABLE, Params};
use crate::pattern::Pattern;
use crate::split::FILE;
use crate::split::cubes::{CNF, CNF_FILE, CUBE};
use crate::template::{self, Filling, HOLE};
use crate::{Field, Invalid, Size, UnitIndex, invalid, shell};

/// Twice what Linux lets a program be started with, under the usual limit on its stack.
const MAX_INVOCATION: Size = Size::mebibytes(4);

/// What one unit runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invocation {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub outputs: Vec<Pattern>,
    pub checkpoint_files: Vec<Pattern>,
    pub done_when: Option<Pattern>,
}

/// Fills one unit's templates.
struct Filler {
    values: Params,
    /// `{file}` is a path.
    has_files: bool,
    has_cubes: bool,
    room: usize,
}

fn joined(filling: &Filling, room: &mut usize) -> Result<String, Invalid> {
    filling.join(room).ok_or_else(|| {
        invalid!(Command: "its command and `env` come to over {MAX_INVOCATION}; put long values into a file")
    })
}

impl Filler {
    fn text(&mut self, template: &str, dialect: Option<shell::Dialect>) -> Result<String, Invalid> {
        let mut filling = Filling::new(template, &self.values)?;
        let is_in_a_name =
            |before: &str| before.ends_with(|c: char| c.is_alphanumeric() || "-_./".contains(c));
        for (before, (name, value)) in filling.text.split(HOLE).zip(&mut filling.values) {
            let is_a_path = self.has_files && template::base(name).unwrap_or(name) == FILE;
            if is_a_path && value.starts_with('-') && !is_in_a_name(before) {
                *value = format!("./{value}").into();
            }
        }
        if let Some(dialect) = dialect {
            filling = shell::protect(filling, dialect, self.has_cubes.then_some(CUBE))?;
        }
        joined(&filling, &mut self.room)
    }

    fn paths(&mut self, templates: &[Pattern]) -> Result<Vec<Pattern>, Invalid> {
        templates.iter().map(|it| self.path(it)).collect()
    }

    /// Only the template's own wildcards count.
    fn path(&mut self, template: &Pattern) -> Result<Pattern, Invalid> {
        let mut filling = Filling::new(template.as_str(), &self.values)?;
        let path = joined(&filling, &mut self.room)?.parse()?;
        if !Pattern::is_wild(&filling.text) {
            return Ok(Pattern::literal(path));
        }
        filling.values.iter_mut().for_each(|(_, value)| *value = Pattern::escape(value).into());
        Pattern::with_glob(path, &joined(&filling, &mut self.room)?)
    }
}

impl<F> Job<F> {
    pub fn checkpoint_files(&self) -> &[Pattern] {
        self.checkpoint.as_ref().map_or(&[], |checkpoint| &checkpoint.files)
    }

    /// Each text in which parameters are replaced, with its key and its field.
    pub(super) fn templates(&self) -> impl Iterator<Item = ((&'static str, Field), &str)> {
        (self.command.iter().map(|text| (("command", Field::Command), text.as_str())))
            .chain(self.env.values().map(|text| (("env", Field::Env), text.as_str())))
            .filter(|_| self.array.is_none())
            .chain(self.unit_files.iter().map(|path| (("files", Field::Files), path.as_str())))
            .chain(self.outputs.iter().map(|path| (("outputs", Field::Outputs), path.as_str())))
            .chain(
                self.checkpoint_files()
                    .iter()
                    .map(|path| (("checkpoint.files", Field::Checkpoint), path.as_str())),
            )
            .chain(self.done_when.iter().map(|it| (("done_when", Field::Job), it.file.as_str())))
    }

    /// The variables that a unit's command does not show: the job's `env`, and the values that can
    /// reach the program in no other way.
    pub fn telling_variables(&self, index: UnitIndex, unit: &Invocation) -> Params {
        if let Some(array) = &self.array {
            let index = (array.index_variable().to_owned(), index.to_string());
            return unit.env.iter().cloned().chain([index]).collect();
        }
        let named = Vec::from_iter(self.templates().flat_map(|it| template::names(it.1)));
        let is_named = |variable: &str| named.iter().any(|it| params::variable(it) == variable);
        let is_read = |variable: &str| self.command.iter().any(|it| it.contains(variable));
        let tells = |name: &str| self.env.contains_key(name) || is_read(name) || !is_named(name);
        let mut shown = Params::from_iter(unit.env.iter().filter(|it| tells(&it.0)).cloned());
        let has_only_its_index = unit.env.len() == self.env.len();
        if is_read(INDEX_VARIABLE) || (has_only_its_index && !is_named(&params::variable("index")))
        {
            shown.insert(INDEX_VARIABLE.to_owned(), index.to_string());
        }
        shown
    }

    /// What each `{name}` stands for in one unit.
    pub fn values(&self, index: UnitIndex, params: &Params) -> Params {
        let own = [index.to_string(), self.needs.cores.to_string(), self.needs.gpus.to_string()];
        let mut values = params.clone();
        values.extend(self.split.formula().map(|_| (CNF.to_owned(), CNF_FILE.to_owned())));
        // Only an earlier job's results may have a column with one of these names that is in use.
        for (name, value) in BUILT_IN.into_iter().zip(own) {
            values.entry(name.to_owned()).or_insert(value);
        }
        values
    }

    fn filler(&self, values: Params) -> Filler {
        let (has_files, has_cubes) =
            (self.split.each_file().is_some(), self.split.formula().is_some());
        Filler { values, has_files, has_cubes, room: MAX_INVOCATION.0 as usize }
    }

    /// What some of the job's paths are in one unit.
    pub fn paths(
        &self,
        templates: &[Pattern],
        index: UnitIndex,
        params: &Params,
    ) -> Result<Vec<Pattern>, Invalid> {
        self.filler(self.values(index, params)).paths(templates)
    }

    pub fn invocation(&self, index: UnitIndex, params: &Params) -> Result<Invocation, Invalid> {
        self.invocation_with(params, self.values(index, params))
    }

    pub(super) fn invocation_with(
        &self,
        params: &Params,
        values: Params,
    ) -> Result<Invocation, Invalid> {
        let (mut fill, mut given) = (self.filler(values), params.clone());
        given.extend(self.split.formula().map(|_| (CNF.to_owned(), CNF_FILE.to_owned())));
        if let Some(path) = given.get_mut(FILE).filter(|it| fill.has_files && it.starts_with('-')) {
            path.insert_str(0, "./");
        }
        let variables = params::variables(given.keys()).into_iter().zip(given.into_values());
        let variables = variables.filter_map(|(variable, value)| Some(Ok((variable?, value))));

        let mut text = |text: &String, dialect| match self.array {
            Some(_) => Ok(text.clone()),
            None => fill.text(text, dialect),
        };
        let words = self.command.iter().zip(shell::scripts(&self.command));
        let command = words.map(|(word, dialect)| text(word, dialect)).collect::<Result<_, _>>()?;
        let env = self.env.iter().map(|(name, value)| Ok((name.clone(), text(value, None)?)));
        let env = env.chain(variables).collect::<Result<_, Invalid>>()?;
        let mut checkpoint_files = fill.paths(self.checkpoint_files())?;
        if self.kind == Kind::BoincApp && checkpoint_files.is_empty() {
            // Its API never names them.
            checkpoint_files.push(".".parse()?);
        }
        Ok(Invocation {
            command,
            env,
            outputs: fill.paths(&self.outputs)?,
            checkpoint_files,
            done_when: self.done_when.as_ref().map(|it| fill.path(&it.file)).transpose()?,
        })
    }
}
