//! `{name}` in a command's arguments and environment.

use std::sync::LazyLock;

use regex::Regex;

use crate::params::Params;
use crate::{Invalid, invalid};

#[expect(clippy::expect_used, reason = "the pattern is a literal")]
static BRACES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{\{(?<escaped>[^{}]+)\}\}|\{(?<name>[^{}]+)\}").expect("a valid pattern")
});

pub fn is_word(text: &str) -> bool {
    text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

/// Replaces each `{name}` once. Braces that name no parameter stay as typed. The text is taken out
/// of `room`, and is absent if it needs more.
pub fn fill(template: &str, values: &Params, room: &mut usize) -> Option<String> {
    let (mut text, mut done) = (String::new(), 0);
    let mut push = |part: &str| {
        *room = room.checked_sub(part.len())?;
        text.push_str(part);
        Some(())
    };
    for found in BRACES.captures_iter(template) {
        let braces = found.get_match();
        push(&template[std::mem::replace(&mut done, braces.end())..braces.start()])?;
        push(match found.name("escaped").map(|it| it.as_str()) {
            Some(name) if is_word(name) || values.contains_key(name) => {
                &template[braces.start() + 1..braces.end() - 1]
            }
            Some(_) => braces.as_str(),
            None => values.get(&found["name"]).map_or(braces.as_str(), String::as_str),
        })?;
    }
    push(&template[done..]).map(|()| text)
}

/// What stands in single braces, and whether a `$` stands before them.
pub fn names(template: &str) -> impl Iterator<Item = (&str, bool)> {
    let found = BRACES.captures_iter(template).filter_map(|found| found.name("name"));
    found.map(|name| (name.as_str(), template[..name.start()].ends_with("${")))
}

fn is_near(typed: &str, name: &str) -> bool {
    let plain = |text: &str| text.trim().to_lowercase().replace([' ', '-'], "_");
    // Any letter is one slip away from any other, and `{2}` or `{a,b}` mean something to programs.
    let slips = usize::from(name.chars().count() > 2 && is_word(&plain(typed)));
    strsim::damerau_levenshtein(&plain(typed), &plain(name)) <= slips
}

/// Refuses a name that is nearly a parameter's, since every unit would then run the same command.
pub fn check(template: &str, known: &[&str]) -> Result<(), Invalid> {
    for (typed, _) in names(template).filter(|(name, in_shell)| !in_shell && !known.contains(name))
    {
        if let Some(meant) = known.iter().find(|name| is_near(typed, name)) {
            let escape = match is_word(typed) {
                true => format!(" Write {{{{{typed}}}}} to pass it on as it is"),
                false => String::new(),
            };
            return Err(invalid!(
                "{{{typed}}} is not a parameter; did you mean {{{meant}}}?{escape}"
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
        let values = [("index", "{cores}"), ("cores", "4"), ("T (K)", "300")];
        let values = values.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let cases = [
            ("a{index}b{cores}", "a{cores}b4"),
            ("{{index}} {T (K)} {{T (K)}}", "{index} 300 {T (K)}"),
            ("${HOME} {print $1} {} {{a; b}}", "${HOME} {print $1} {} {{a; b}}"),
            ("{\"n\":{cores}}", "{\"n\":4}"),
        ];
        for (template, filled) in cases {
            assert_eq!(fill(template, &values, &mut filled.len()).as_deref(), Some(filled));
            assert_eq!(fill(template, &values, &mut (filled.len() - 1)), None);
        }
    }

    #[test]
    fn near_misses_are_refused() {
        let known = ["index", "x", "step size"];
        for typo in ["{indx}", "{INDEX}", "x{idnex}", "{ index }", "{X}", "{step_size}"] {
            assert!(check(typo, &known).unwrap_err().0.contains("did you mean"), "{typo}");
        }
        for fine in ["{index}", "${INDEX}", "{{indx}}", "{print}", "a{2}", "{index,}"] {
            assert_eq!(check(fine, &known), Ok(()));
        }
    }
}
