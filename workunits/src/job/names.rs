//! Holds the names that a job uses against those that its splitter gives.

use std::collections::HashSet;

use super::Job;
use crate::params::{self, BUILT_IN, VARIABLE_PREFIX};
use crate::results::INDEX;
use crate::split::Split;
use crate::split::cubes::{CNF, CNF_FILE, CUBE};
use crate::{Invalid, expression, invalid, shell, template};

expression!(
    /// With the sign that it is given a value, or has a default.
    VARIABLE = r"(?<dollar>\$\{?)?\b(?<name>GLEANER_PARAM_\w+)(?<optional>=|:[-+=]|[-+][^\s]*\})?"
);
expression!(SHELL_VARIABLE = r"\$(?<name>\w+)");
expression!(
    /// The names that a script gives values, also in a line of Perl.
    ASSIGNMENT = r"(?:^|[;&|({\n]|\b(?:do|then|export|local))\s*(\w+)=|\b(?:for|read)\s([-\w ]+)|\$(\w+) ?=[^=]"
);

impl<F> Job<F> {
    fn in_braces(&self) -> impl Iterator<Item = &str> {
        self.templates().flat_map(|(_, text)| template::names(text))
    }

    /// What the templates may mean as parameters of the splitter.
    pub fn names_in_use(&self) -> Vec<String> {
        self.in_braces().filter(|name| !BUILT_IN.contains(name)).map(str::to_owned).collect()
    }

    /// The variables of those, and the ones that the command reads itself.
    pub fn variables_wanted(&self) -> HashSet<String> {
        let read = self.command.iter().flat_map(|word| VARIABLE.captures_iter(word));
        let named = self.names_in_use().into_iter().map(|name| params::variable(&name));
        named.chain(read.map(|it| it["name"].to_owned())).collect()
    }

    /// Gives warnings too.
    pub fn check_names(&self, names: &[String]) -> Result<Vec<String>, Invalid> {
        self.check_columns(names, false)
    }

    /// In an earlier job's results, the column `index` is plainly what `{index}` means.
    pub fn check_columns(
        &self,
        names: &[String],
        are_results: bool,
    ) -> Result<Vec<String>, Invalid> {
        // An MPI job has no parameters, and its arguments stay exactly as they are.
        if self.mpi.is_some() {
            return Ok(Vec::new());
        }
        let in_braces = self.in_braces().filter(|name| !(are_results && *name == INDEX));
        params::check_names(names, &in_braces.collect())?;
        let mut known = Vec::from_iter(names.iter().map(String::as_str));
        known.extend(self.split.formula().map(|_| CNF));
        let wanted = self.variables_wanted();
        let unused = Vec::from_iter(
            known.iter().copied().filter(|it| !wanted.contains(&params::variable(it))),
        );
        self.has_parameters().then(|| self.check_variables(&known, &unused)).transpose()?;

        let is_a_table = matches!(self.split.rule(), Split::Table(..));
        let has_no_header = is_a_table && !are_results && unused.len() == known.len();
        known.extend(BUILT_IN.into_iter().filter(|it| !names.iter().any(|name| name == it)));
        for ((key, field), text) in self.templates() {
            template::check(text, &known, has_no_header).map_err(|error| {
                let hint = ". A table's parameters are the names in its header; if those are not \
                            them, add a header, or set `split.separator` or `split.header_line`";
                let cause = error.0.trim_end_matches('.');
                invalid!("{key}: {cause}{}", if has_no_header { hint } else { "" }).about(field)
            })?;
        }
        Ok(Vec::from_iter((unused == [CUBE, CNF] && self.split.formula().is_some()).then(|| {
            format!(
                "the job uses neither {{{CNF}}} nor {{{CUBE}}}, so its program must read {CNF_FILE}"
            )
        })))
    }

    /// A shell gives an empty value for a variable that is not set, and knows no names beyond ASCII.
    fn check_variables(&self, known: &[&str], unused: &[&str]) -> Result<(), Invalid> {
        let set = Vec::from_iter(params::variables(known).into_iter().flatten());
        let has_a_shell = shell::scripts(&self.command).any(|it| it.is_some());
        for (word, dialect) in self.command.iter().zip(shell::scripts(&self.command)) {
            if !has_a_shell && word.contains("$GLEANER_") && !word.contains(char::is_whitespace) {
                return Err(invalid!(Command:
                    "command: no shell reads {word:?}; write the parameter in braces, as in {{index}}"
                ));
            }
            for found in VARIABLE.captures_iter(word).filter(|it| it.name("optional").is_none()) {
                let name = &found["name"];
                let is_set = set.iter().any(|it| it == name) || self.env.contains_key(name);
                if !is_set || (found.name("dollar").is_some() && !name.is_ascii()) {
                    let all = Vec::from_iter(known.iter().copied().chain(BUILT_IN));
                    let meant = template::nearest(&name[VARIABLE_PREFIX.len()..], &all);
                    return Err(invalid!(Command:
                        "command: ${name} would be empty; did you mean {{{}}}? If it may be, write ${{{name}:-}}",
                        meant.unwrap_or_default()
                    ));
                }
            }
            let assignments = ASSIGNMENT.captures_iter(word).map(|it| it.extract::<1>().1[0]);
            let assigned = HashSet::<&str>::from_iter(assignments.flat_map(str::split_whitespace));
            let is_a_mistake = |name: &&str| {
                (unused.contains(name) || *name == "index")
                    && !assigned.contains(name)
                    && !self.env.contains_key(*name)
            };
            let mut read = SHELL_VARIABLE.captures_iter(word).map(|it| it.extract::<1>().1[0]);
            if let Some(name) = read.find(is_a_mistake).filter(|_| dialect.is_some()) {
                return Err(invalid!(Command:
                    "command: ${name} is not the parameter; write {{{name}}} for that, or ${{{{{name}}}}} \
                     for the shell's own variable"
                ));
            }
        }
        Ok(())
    }
}
