//! From a job's templates and a unit's parameters to what the unit runs.

use super::{Job, Kind};
use crate::params::{self, BUILT_IN, INDEX_VARIABLE, Params};
use crate::pattern::Pattern;
use crate::split::cubes::{CNF, CNF_FILE, CUBE};
use crate::{Field, Invalid, Size, UnitIndex, invalid, template};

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

impl<F> Job<F> {
    fn checkpoint_files(&self) -> &[Pattern] {
        self.checkpoint.as_ref().map_or(&[], |checkpoint| &checkpoint.files)
    }

    /// Each text in which parameters are replaced, with its key and its field.
    fn templates(&self) -> impl Iterator<Item = ((&'static str, Field), &str)> {
        (self.command.iter().map(|text| (("command", Field::Command), text.as_str())))
            .chain(self.env.values().map(|text| (("env", Field::Env), text.as_str())))
            .chain(self.outputs.iter().map(|path| (("outputs", Field::Outputs), path.as_str())))
            .chain(
                self.checkpoint_files()
                    .iter()
                    .map(|path| (("checkpoint.files", Field::Checkpoint), path.as_str())),
            )
            .chain(self.done_when.iter().map(|it| (("done_when", Field::Job), it.file.as_str())))
    }

    /// What the templates may mean as parameters of the splitter.
    pub fn names_in_use(&self) -> Vec<String> {
        let names = self.templates().flat_map(|(_, text)| template::names(text));
        let names = names.map(|(name, _)| name).filter(|name| !BUILT_IN.contains(name));
        names.map(str::to_owned).collect()
    }

    fn variables_in_use(&self) -> impl Iterator<Item = &str> {
        let words =
            self.command.iter().flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
        words.filter(|word| word.starts_with(params::VARIABLE_PREFIX))
    }

    /// The same, with those that the command reads as variables.
    pub fn names_wanted(&self) -> Vec<String> {
        let variables =
            self.variables_in_use().map(|it| it[params::VARIABLE_PREFIX.len()..].to_owned());
        self.names_in_use().into_iter().chain(variables).collect()
    }

    /// The variables that a unit's command does not show: the job's `env`, and the values that can
    /// reach the program in no other way.
    pub fn telling_variables(&self, index: UnitIndex, unit: &Invocation) -> Params {
        let named = Vec::from_iter(self.templates().flat_map(|it| template::names(it.1)));
        let is_named = |variable: &str| named.iter().any(|it| params::variable(it.0) == variable);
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

    pub fn invocation(&self, index: UnitIndex, params: &Params) -> Result<Invocation, Invalid> {
        let mut values = params.clone();
        values.extend(self.split.formula().map(|_| (CNF.to_owned(), CNF_FILE.to_owned())));
        let variables: Vec<_> =
            values.iter().map(|(name, value)| (params::variable(name), value.clone())).collect();
        let own = [index.to_string(), self.needs.cores.to_string(), self.needs.gpus.to_string()];
        values.extend(BUILT_IN.map(String::from).into_iter().zip(own));

        let mut room = MAX_INVOCATION.0 as usize;
        let mut fill = |text: &str| {
            template::fill(text, &values, &mut room).ok_or_else(|| {
                invalid!(Command: "its command and `env` come to over {MAX_INVOCATION}; put long values into a file")
            })
        };
        let command = self.command.iter().map(|it| fill(it)).collect::<Result<_, _>>()?;
        let env = self.env.iter().map(|(name, value)| Ok((name.clone(), fill(value)?)));
        let env = env.chain(variables.into_iter().map(Ok)).collect::<Result<_, Invalid>>()?;
        let mut path = |pattern: &Pattern| fill(pattern.as_str())?.parse::<Pattern>();
        let mut checkpoint_files: Vec<_> =
            self.checkpoint_files().iter().map(&mut path).collect::<Result<_, _>>()?;
        if self.kind == Kind::BoincApp && checkpoint_files.is_empty() {
            // Its API never names them.
            checkpoint_files.push(".".parse()?);
        }
        Ok(Invocation {
            command,
            env,
            outputs: self.outputs.iter().map(&mut path).collect::<Result<_, _>>()?,
            checkpoint_files,
            done_when: self.done_when.as_ref().map(|it| path(&it.file)).transpose()?,
        })
    }

    pub(super) fn check_templates(&self) -> Result<(), Invalid> {
        match self.templates().find(|(_, text)| text.contains('\0')) {
            Some(((key, field), text)) => {
                Err(invalid!("{key}: {text:?} holds a NUL, which no program can be given")
                    .about(field))
            }
            None => Ok(()),
        }
    }

    /// Checks the splitter's names against the templates, and gives warnings.
    pub fn check_names(&self, names: &[String]) -> Result<Vec<String>, Invalid> {
        params::check_names(names)?;
        let mut known: Vec<&str> = names.iter().map(String::as_str).collect();
        known.extend(self.split.formula().map(|_| CNF).into_iter().chain(BUILT_IN));
        let mut warnings = Vec::new();
        // An MPI job has no parameters, and its arguments stay exactly as they are.
        for ((key, field), text) in self.templates().filter(|_| self.mpi.is_none()) {
            template::check(text, &known).map_err(|error| error.within(key).about(field))?;
            let is_unknown = |&(name, in_shell): &(&str, bool)| {
                let is_name = template::is_word(name) && name.starts_with(char::is_alphabetic);
                is_name && !in_shell && !known.contains(&name)
            };
            warnings.extend(template::names(text).filter(is_unknown).map(|(name, _)| {
                let known = known.join(", ");
                format!("{key}: {{{name}}} stays as typed, since the parameters are {known}")
            }));
        }
        // A shell gives an empty value for any other, and knows no names beyond ASCII.
        let variables = Vec::from_iter(
            known.iter().filter(|it| !BUILT_IN.contains(it)).map(|it| params::variable(it)),
        );
        let is_unset = |name: &&str| !name.is_ascii() || !variables.iter().any(|it| it == name);
        warnings.extend(self.variables_in_use().filter(is_unset).map(|name| {
            format!("a shell will find no ${name}; the parameters are {}", known.join(", "))
        }));
        let names_a_cube =
            |(_, text): (_, &str)| [CNF, CUBE].iter().any(|it| text.contains(&format!("{{{it}}}")));
        if self.split.formula().is_some() && !self.templates().any(names_a_cube) {
            warnings.push(format!(
                "the job uses neither {{{CNF}}} nor {{{CUBE}}}, so its program must read {CNF_FILE}"
            ));
        }
        Ok(warnings)
    }
}
