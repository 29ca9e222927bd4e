//! Refuses two units that would write the same file in place.

use std::collections::{HashMap, HashSet};

use super::Result;
use super::inputs::Inputs;
use crate::files::InnerPath;
use crate::params::Params;
use crate::pattern::Pattern;
use crate::split::{self, FILE, Source, Split, SplitSummary};
use crate::template::{Filling, HOLE};
use crate::{Digest, UnitIndex, expression, invalid, shell};

/// Of a range or a grid. A name that lacks a parameter repeats long before.
const UNITS_CHECKED: usize = 1_000_000;

expression!(
    /// A `>` with its file, or else something in which a `>` is no such thing.
    REDIRECTION = r#"(?x) "(?:[^"\\]|\\.)*" | '[^']*' | \\. | \[\[.*?\]\] | \(\(.*?\)\) | (?:^|\s)\#.* | >> | >&
        | >\|? \s* "? (?<path> [\w./+\x00-]+ ) "? (?: [\s;&|)] | $ )"#
);
expression!(ELSEWHERE = r"\b(?:cd|pushd)\s|<<");

/// The files that a shell line plainly replaces.
fn redirections(script: &str, values: &Params) -> Result<Vec<String>> {
    let mut filling = Filling::new(script, values)?;
    if let (true, Some((_, line))) =
        (filling.text.trim().chars().eq([HOLE]), filling.values.first())
    {
        filling = Filling { text: line.to_string(), values: Vec::new() };
    }
    let found = REDIRECTION.captures_iter(&filling.text).filter_map(|it| it.name("path"));
    let filled = found.filter(|_| !ELSEWHERE.is_match(&filling.text)).filter_map(|path| {
        let holes = |text: &str| text.matches(HOLE).count();
        let values = filling.values.iter().skip(holes(&filling.text[..path.start()]));
        let values = values.take(holes(path.as_str())).cloned().collect();
        Filling { text: path.as_str().to_owned(), values }.join(&mut { usize::MAX })
    });
    Ok(filled.collect())
}

/// Wildcards and folders may well stand for other files in each unit.
fn written(inputs: &Inputs, index: UnitIndex, params: &Params) -> Result<HashSet<InnerPath>> {
    let job = inputs.job;
    let done_when = Vec::from_iter(job.done_when.iter().map(|it| it.file.clone()));
    let declared =
        job.paths(&[&job.outputs, job.checkpoint_files(), &done_when].concat(), index, params)?;
    let mut paths =
        Vec::from_iter(declared.iter().filter(|it| !it.has_wildcard()).map(Pattern::to_string));
    for (script, _) in
        job.command.iter().zip(shell::scripts(&job.command)).filter(|it| it.1.is_some())
    {
        let replaced = redirections(script, &job.values(index, params))?;
        let input = job.split.each_file().and_then(|_| params.get(FILE)?.parse::<InnerPath>().ok());
        if let Some(input) =
            input.filter(|it| replaced.iter().any(|path| path.parse().as_ref() == Ok(it)))
        {
            return Err(
                invalid!(Command: "the shell would empty its own input, {input}; write to another name"),
            );
        }
        paths.extend(replaced);
    }
    Ok(paths.iter().flat_map(|path| path.parse()).collect())
}

pub fn check(inputs: &Inputs, (split, summary): (&Split<Source>, &SplitSummary)) -> Result<()> {
    let job = inputs.job;
    if job.array.is_some() {
        return Ok(());
    }
    let (mut writers, telling) =
        (HashMap::new(), if matches!(split, Split::Repeated(..)) { "repeat" } else { "index" });
    split::each_unit(job, (split, summary), UNITS_CHECKED, |index, params| {
        for path in
            written(inputs, index, &params).map_err(|it| it.within(format!("unit {index}")))?
        {
            let other = writers.insert(Digest::of(path.as_str()).half(), index);
            if let Some(other) = other.filter(|_| !inputs.folder.join(&path).is_dir()) {
                return Err(invalid!(Outputs:
                    "units {other} and {index} would both write {:?} in place; put a parameter that \
                     tells them apart into its name, such as {{{telling}}}",
                    path.as_str()
                ));
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_redirection_names_a_file() {
        let values = [("f", "in/a b.fq"), ("line", "x >y")]
            .map(|(name, it)| (name.into(), it.into()))
            .into();
        let cases = [
            ("wc {f} >{f.stem}.n 2> \"log\"; a >|b", "a b.n|log|b"),
            ("{line}", "y"),
            ("grep '>' {f} >>all 2>&1; awk \"$1 > 5\"; [[ a > b ]]; ((a > 1)) # > c", ""),
            ("a >$out; a >x$y; echo {line} \\> z", ""),
            ("cd {f.stem} && a >log", ""),
        ];
        for (script, files) in cases {
            assert_eq!(redirections(script, &values).unwrap().join("|"), files, "{script}");
        }
    }
}
