//! `{name}` in a command's arguments and environment.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::{Invalid, invalid};

#[expect(clippy::expect_used, reason = "the pattern is a literal")]
static BRACES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{\{(?<escaped>\w+)\}\}|\{(?<name>\w+)\}").expect("a valid pattern")
});

/// Replaces each `{name}` once. Braces that name no parameter stay as typed.
pub fn fill(template: &str, values: &[(&str, String)]) -> String {
    let replace = |found: &Captures| {
        if let Some(escaped) = found.name("escaped") {
            return format!("{{{}}}", escaped.as_str());
        }
        let value = values.iter().find(|(name, _)| *name == &found["name"]);
        value.map_or(&found[0], |(_, value)| value).to_owned()
    };
    BRACES.replace_all(template, replace).into_owned()
}

/// Refuses a name that is nearly a parameter's, since every unit would then run the same command.
pub fn check(template: &str, names: &[&str]) -> Result<(), Invalid> {
    for found in BRACES.captures_iter(template).filter_map(|found| found.name("name")) {
        let typed = found.as_str();
        let shell_variable = template[..found.start()].ends_with("${");
        if shell_variable || names.contains(&typed) {
            continue;
        }
        let near = |name: &&&str| strsim::damerau_levenshtein(&typed.to_lowercase(), name) <= 1;
        if let Some(meant) = names.iter().find(near) {
            return Err(invalid!(
                "{{{typed}}} is not a parameter; did you mean {{{meant}}}? \
                 Write {{{{{typed}}}}} to pass it on as it is"
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_parameters_are_replaced_and_only_once() {
        let values = [("index", "{cores}".to_owned()), ("cores", "4".to_owned())];
        let cases = [
            ("a{index}b{cores}", "a{cores}b4"),
            ("{{index}}", "{index}"),
            ("${HOME} {print $1} {}", "${HOME} {print $1} {}"),
            ("{\"n\":{cores}}", "{\"n\":4}"),
        ];
        for (template, filled) in cases {
            assert_eq!(fill(template, &values), filled);
        }
    }

    #[test]
    fn near_misses_are_refused() {
        for typo in ["{indx}", "{INDEX}", "x{idnex}"] {
            assert!(check(typo, &["index"]).unwrap_err().0.contains("did you mean {index}"));
        }
        for fine in ["{index}", "${INDEX}", "{{indx}}", "{print}"] {
            assert_eq!(check(fine, &["index"]), Ok(()));
        }
    }
}
