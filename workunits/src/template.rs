//! `{name}` in a job's command, variables and paths. Every name resolves, or the job is refused.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::path::Path;

use crate::params::Params;
use crate::{Invalid, expression, invalid};

/// Stands for a value in a text. No template holds it.
pub const HOLE: char = '\0';

expression!(BRACES = r"\{\{(?<escaped>[^{}]+)\}\}|\{(?<name>[^{}]+)\}");
expression!(PADDED = r"^(?<name>.+):0(?<width>[0-9]{1,2})d?$");
expression!(
    /// Words as they head a column, perhaps with a format as Python has it.
    NAME = r"^[\p{L}_]\w*(?:[ -]\w+| \([^()]*\))*(?::0[0-9]+|:[<>+]?[0-9]*(?:\.[0-9]+)?[dfegs])?$"
);
expression!(
    /// Where braces belong to a shell, Perl, Ruby, curl, TeX or a regular expression.
    SIGIL = r"(?:[$%@#]|->|[$\\]\w+(?:\{\w*\})*)$"
);
expression!(IN_AN_F_STRING = r#"[\s(=,+\[]f\\?(?:(?:"""|")[^"]*|(?:'''|')[^']*)$"#);
expression!(BEFORE_A_FORMAT = r#"^[^"']*["']+\.format\("#);
expression!(CALCULATION = r"^(?<name>\w+) ?[-+*/%:!] ?[\w.]+$");
/// How far from its braces a sign of their meaning is looked for.
const REACH: usize = 200;
/// What stands alone in the braces of awk and Perl.
const STATEMENTS: [&str; 11] = [
    "break", "continue", "delete", "exit", "getline", "last", "next", "nextfile", "print",
    "printf", "return",
];

pub fn is_word(text: &str) -> bool {
    text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

/// A template, with its parameters found.
pub struct Filling<'a> {
    /// With a [`HOLE`] for each value.
    pub text: String,
    /// Each with its parameter's name.
    pub values: Vec<(&'a str, Cow<'a, str>)>,
}

impl<'a> Filling<'a> {
    /// Braces that name no parameter stay as typed.
    pub fn new(template: &'a str, params: &'a Params) -> Result<Self, Invalid> {
        let (mut text, mut values, mut done) = (String::new(), Vec::new(), 0);
        let is_known = |name: &str| params.contains_key(name);
        for found in BRACES.captures_iter(template) {
            let braces = found.get_match();
            text += &template[std::mem::replace(&mut done, braces.end())..braces.start()];
            let name = found.name("name").map_or("", |it| it.as_str());
            let is_foreign = || text.ends_with('$') || is_for_python(template, braces.range());
            let padding = padded(name).filter(|(name, _)| is_known(name) && !is_foreign());
            let part = of_a_path(name).filter(|(name, _)| {
                is_known(name) && !is_foreign() && !SIGIL.is_match(before(template, braces.start()))
            });
            let escaped = found.name("escaped").map(|it| it.as_str());
            if let Some(value) = params.get(name) {
                values.push((name, value.into()));
            } else if let Some((whole, part)) = part {
                values.push((name, part(&params[whole]).into()));
            } else if let Some((name, width)) = padding {
                let number = params[name].parse::<i64>().map_err(|_| {
                    invalid!("{} needs a whole number, not {:?}", braces.as_str(), params[name])
                })?;
                values.push((name, format!("{number:0width$}").into()));
            } else {
                let trim = usize::from(escaped.is_some_and(|it| can_be_escaped(it, is_known)));
                text += &template[braces.start() + trim..braces.end() - trim];
                continue;
            }
            text.push(HOLE);
        }
        Ok(Self { text: text + &template[done..], values })
    }

    /// The text is taken out of `room`, and is absent if it needs more.
    pub fn join(&self, room: &mut usize) -> Option<String> {
        let length = self.values.iter().map(|(_, value)| value.len()).sum::<usize>();
        *room = room.checked_sub(length + self.text.len() - self.values.len())?;
        let values = self.values.iter().map(|(_, value)| &**value).chain([""]);
        Some(self.text.split(HOLE).zip(values).flat_map(<[&str; 2]>::from).collect())
    }
}

fn before(template: &str, at: usize) -> &str {
    &template[template.ceil_char_boundary(at.saturating_sub(REACH))..at]
}

/// Whether Python fills these braces itself.
fn is_for_python(template: &str, Range { start, end }: Range<usize>) -> bool {
    IN_AN_F_STRING.is_match(before(template, start))
        || BEFORE_A_FORMAT.is_match(&template[end..template.floor_char_boundary(end + REACH)])
}

/// The name and the width in `index:03d`.
fn padded(typed: &str) -> Option<(&str, usize)> {
    let found = PADDED.captures(typed)?;
    Some((found.name("name")?.as_str(), found["width"].parse().ok()?))
}

type PathPart = fn(&str) -> &str;

/// The name and the part in `reads.stem`.
fn of_a_path(typed: &str) -> Option<(&str, PathPart)> {
    fn text(part: Option<&OsStr>) -> &str {
        part.and_then(OsStr::to_str).unwrap_or_default()
    }
    let (name, word) = typed.rsplit_once('.')?;
    let part: PathPart = match word {
        "stem" => |path| text(Path::new(path).file_stem()),
        "name" => |path| text(Path::new(path).file_name()),
        // Never empty, or `{reads.dir}/out` would lie in the root.
        "dir" => |path| match text(Path::new(path).parent().map(Path::as_os_str)) {
            "" if path.starts_with('/') => "/",
            "" => ".",
            folder => folder,
        },
        _ => return None,
    };
    Some((name, part))
}

/// The parameter in `index:03d` or `reads.stem`.
pub fn base(typed: &str) -> Option<&str> {
    padded(typed).map(|it| it.0).or(of_a_path(typed).map(|it| it.0))
}

/// Such as `Sample name`, `rate:.2f`, `index+1` and `params.rate`.
fn looks_like_a_name(typed: &str, is_known: impl Fn(&str) -> bool) -> bool {
    let parts = || typed.split('.');
    NAME.is_match(typed)
        || CALCULATION.captures(typed).is_some_and(|it| is_known(&it["name"]))
        || (parts().all(|it| NAME.is_match(it)) && parts().any(is_known))
}

fn can_be_escaped(typed: &str, is_known: impl Fn(&str) -> bool) -> bool {
    is_word(typed) || is_known(typed) || looks_like_a_name(typed, is_known)
}

/// What stands in single braces, and where those are.
fn in_braces(template: &str) -> impl Iterator<Item = (&str, Range<usize>)> {
    let found = BRACES.captures_iter(template);
    found.filter_map(|found| Some((found.name("name")?.as_str(), found.get_match().range())))
}

/// All that it may mean as parameters.
pub fn names(template: &str) -> impl Iterator<Item = &str> {
    // A column may itself be called `file.name`.
    in_braces(template).flat_map(|(typed, _)| base(typed).into_iter().chain([typed]))
}

fn distance(typed: &str, name: &str) -> usize {
    let plain = |text: &str| {
        let start = &text[..text.floor_char_boundary(REACH)];
        start.trim().to_lowercase().replace([' ', '-'], "_")
    };
    strsim::damerau_levenshtein(&plain(typed), &plain(name))
}

pub fn nearest<'a>(typed: &str, known: &[&'a str]) -> Option<&'a str> {
    known.iter().copied().min_by_key(|name| distance(typed, name))
}

/// Refuses what looks like a parameter and is none, since every unit would then run the same
/// command. `expects_numbered`: `{1}` and `{}` would be meant as a table's columns.
pub fn check(template: &str, known: &[&str], expects_numbered: bool) -> Result<(), Invalid> {
    let is_known = |name: &str| known.contains(&name);
    let is_numbered = |typed: &str| typed.bytes().all(|byte| byte.is_ascii_digit());
    for (typed, braces) in in_braces(template) {
        let before = before(template, braces.start);
        if is_known(typed) && before.ends_with('$') {
            return Err(invalid!(
                "${{{typed}}} would put a $ before the value; write {{{typed}}} for the parameter, \
                 or ${{{{{typed}}}}} for a shell's own variable"
            ));
        }
        if is_known(typed) || base(typed).is_some_and(is_known) {
            continue;
        }
        // Spaces inside the braces are a program's way, as in awk's `{ count }`.
        let is_suspect = looks_like_a_name(typed, is_known)
            || known.iter().any(|name| name.eq_ignore_ascii_case(typed.trim()))
            || (expects_numbered && is_numbered(typed));
        let is_foreign = || {
            SIGIL.is_match(before)
                || is_for_python(template, braces)
                || typed.contains(" for ")
                || typed.split(' ').next().is_some_and(|first| STATEMENTS.contains(&first))
        };
        if is_suspect && !is_foreign() {
            return Err(unknown(typed, known));
        }
    }
    match expects_numbered && template == "{}" {
        true => Err(invalid!("{{}} is not a parameter; they are {}", listed(known))),
        false => Ok(()),
    }
}

fn unknown(typed: &str, known: &[&str]) -> Invalid {
    let is_known = |name: &str| known.contains(&name);
    let advice = match typed.split_once(':').filter(|(name, _)| is_known(name)) {
        Some((name, _)) => format!("the only format is that of {{{name}:03d}}."),
        None if let Some((name, _)) = typed.split_once('.').filter(|(name, _)| is_known(name)) => {
            format!("the parts of a path are {{{name}.stem}}, {{{name}.name}} and {{{name}.dir}}.")
        }
        None => {
            let stem = typed.split('.').find(|it| is_known(it)).unwrap_or(typed);
            let meant = nearest(stem, known).unwrap_or_default();
            format!("did you mean {{{meant}}}? The parameters are {}.", listed(known))
        }
    };
    let escape = match can_be_escaped(typed, is_known) {
        true => format!(" Write {{{{{typed}}}}} to pass it on as it is"),
        false => String::new(),
    };
    invalid!("{{{typed}}} is not a parameter; {advice}{escape}")
}

pub fn listed(names: &[&str]) -> String {
    const MOST: usize = 20;
    let shown = Vec::from_iter(names.iter().take(MOST).map(|name| format!("{{{name}}}")));
    shown.join(", ") + if names.len() > MOST { " and more" } else { "" }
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
            ("{{index}} {T (K)} {{T (K)}} {{a b}}", "{index} 300 {T (K)} {a b}"),
            ("${HOME} {print $1} {} {{a; b}} {{ a }}", "${HOME} {print $1} {} {{a; b}} {{ a }}"),
            ("{\"n\":{cores}}", "{\"n\":4}"),
            ("{cores:03d} {cores:02} {{cores:03d}} ${cores:01}", "004 04 {cores:03d} ${cores:01}"),
            ("print(f'{cores:03d}') {cores:02}", "print(f'{cores:03d}') 04"),
        ];
        for (template, filled) in cases {
            let filling = Filling::new(template, &values).unwrap();
            assert_eq!(filling.join(&mut filled.len()).as_deref(), Some(filled));
            assert_eq!(filling.join(&mut (filled.len() - 1)), None);
        }
        assert!(Filling::new("{index:03d}", &values).is_err());
    }

    #[test]
    fn a_path_gives_its_parts() {
        let parts = |path: &str, template: &str| {
            let values = [("f".to_owned(), path.to_owned())].into();
            Filling::new(template, &values).unwrap().join(&mut 99).unwrap()
        };
        let cases = [
            ("in/a.fq.gz", "a.fq|a.fq.gz|in"),
            ("a", "a|a|."),
            (".hidden", ".hidden|.hidden|."),
            ("/data/run.1/", "run|run.1|/data"),
            ("/a b.c", "a b|a b.c|/"),
        ];
        for (path, expected) in cases {
            assert_eq!(parts(path, "{f.stem}|{f.name}|{f.dir}"), expected);
        }
        let foreign = "#{f.name} ${f.stem} print(f'{f.name}')";
        assert_eq!([parts("a", foreign), parts("a", "{{f.stem}}")], [foreign, "{f.stem}"]);
    }

    const KNOWN: [&str; 3] = ["index", "x", "step size"];

    #[test]
    fn what_looks_like_a_parameter_is_refused_with_the_nearest() {
        let cases = [
            ("{indx}", "{index}?"),
            ("{INDEX}", "{index}?"),
            ("a{ index }", "{index}?"),
            ("--t={Step name}", "{step size}?"),
            ("sort '{temperature}' | head", "Write {{temperature}}"),
            ("{params.x}", "{x}?"),
            ("{x:.2f}", "{x:03d}"),
            ("{x.basename}", "{x.stem}"),
            ("{indx:03d}", "{index}?"),
            ("{index+1}", "{{index+1}}"),
            ("echo {indx} | python -c 'print(f\"{a}\")'", "{index}?"),
            ("echo ${x}", "${{x}}"),
        ];
        for (template, advice) in cases {
            let error = check(template, &KNOWN, false).unwrap_err().0;
            assert!(error.contains(advice), "{error}");
        }
        assert!(check("{1}", &KNOWN, true).is_err() && check("{}", &KNOWN, true).is_err());
    }

    #[test]
    fn a_programs_own_braces_pass() {
        let own = "{index} {index:04d} ${INDEX} ${x:-3} ${{x}} {{indx}} {print} {print x} {n++} \
                   { next } a{2} {a,b} {1..5} {} {a: .b} $h{key} \\frac{a}{b} %{http_code} {a for a in b}";
        for template in [own, "print(f'{a} {x:.2f}')", "'{name}'.format(name=1)"] {
            assert_eq!(check(template, &KNOWN, false), Ok(()));
        }
    }
}
