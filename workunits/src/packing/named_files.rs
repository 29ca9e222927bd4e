//! The files beside a job that its command names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::inputs::Inputs;
use crate::files::InnerPath;
use crate::job::{Invocation, JobFile};
use crate::mpi::{Array, Mpi};
use crate::params::Params;
use crate::pattern::{Found, Pattern};
use crate::split::cubes::CNF_FILE;
use crate::template::Filling;
use crate::{Invalid, expression, invalid, shell, toml_file};

expression!(WORD = r#"(?<written>>[>|]?\s*["']?)?(?<path>[^\s;|&<>()=,'"`]+)"#);
expression!(QUOTED = r#"(?<written>>[>|]?\s*)?["'](?<path>[^"'\n>]+)"#);

/// What may be a path in these texts, less what a shell writes to.
fn words<'a>(texts: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
    let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
    for text in texts {
        read.extend([text].into_iter().chain(text.split_once('=').map(|it| it.1)));
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        for found in
            code.flat_map(|line| WORD.captures_iter(line).chain(QUOTED.captures_iter(line)))
        {
            let set = if found.name("written").is_some() { &mut written } else { &mut read };
            set.extend(found.name("path").map(|it| it.as_str()));
        }
    }
    &read - &written
}

pub struct Neighbours<'a> {
    job: &'a JobFile,
    folder: &'a Path,
    /// A folder that is never among the job's files.
    skip: Option<&'a Path>,
    script: Option<String>,
}

impl<'a> Neighbours<'a> {
    pub fn new(&Inputs { job, folder, skip }: &Inputs<'a>) -> Self {
        let script =
            job.mpi.as_ref().and_then(Mpi::reading).or(job.array.as_ref().map(Array::reading));
        Self { job, folder, skip, script }
    }

    fn texts(&self) -> impl Iterator<Item = &str> {
        let JobFile { command, env, .. } = self.job;
        let own = self.job.array.as_ref().map_or(0, |array| array.place_in_command);
        command.iter().skip(own + 1).chain(env.values()).chain(&self.script).map(String::as_str)
    }

    /// Those of the words that are here and are not in `sent`. A folder counts only with a `/`, since
    /// any word may happen to name one. `own`: what the unit writes itself.
    fn unsent(&self, words: BTreeSet<&str>, sent: &[&Found], own: &[&Pattern]) -> Vec<InnerPath> {
        let is_given = |path: &InnerPath| {
            is_among(sent, path)
                || (self.job.split.formula().is_some() && path.as_str() == CNF_FILE)
                || (!self.job.inputs_from.is_empty() && path.as_ref().starts_with("inputs"))
                || own.iter().any(|it| it.as_str() != "." && path.as_ref().starts_with(it.as_str()))
        };
        let is_here = |word: &str, path: &InnerPath| {
            let Ok(real) = self.folder.join(path).canonicalize() else { return false };
            let holds_own = || own.iter().any(|it| Path::new(it.as_str()).starts_with(path));
            let is_filled = || real.read_dir().is_ok_and(|mut entries| entries.next().is_some());
            let is_a_folder =
                || word.contains('/') && !path.is_root() && !holds_own() && is_filled();
            (real.is_file() || is_a_folder())
                && self.skip.is_none_or(|skip| !real.starts_with(skip))
        };
        let paths = words.into_iter().filter_map(|word| Some((word, word.parse().ok()?)));
        paths.filter(|(word, path)| !is_given(path) && is_here(word, path)).map(|it| it.1).collect()
    }

    /// Those that every unit's command names, which are sent with the job.
    pub fn named(&self, sent: &[&Found]) -> Result<Found, Invalid> {
        let (job, mut found) = (self.job, Found::new());
        let done_when = job.done_when.iter().map(|it| &it.file);
        let own = Vec::from_iter(job.outputs.iter().chain(job.checkpoint_files()).chain(done_when));
        for path in self.unsent(words(self.texts()), sent, &own) {
            // If a trial left it, every unit would go on from there.
            if own.iter().any(|it| it.matches(&path)) || self.folder.join(&path).is_dir() {
                return Err(undecided(&path));
            }
            found.append(&mut Pattern::literal(path).find(self.folder, self.skip)?);
        }
        self.check_lists(&[sent, &[&found]].concat())?;
        self.wildcards_match(sent, &own).map_or(Ok(found), |path| Err(undecided(&path)))
    }

    /// An array script mostly takes each task's input from a line of some list.
    fn check_lists(&self, sent: &[&Found]) -> Result<(), Invalid> {
        let is_sent_singly = !self.job.unit_files.is_empty();
        let named =
            words(self.texts()).into_iter().filter(|_| self.job.array.is_some() && !is_sent_singly);
        for list in named.flat_map(str::parse::<InnerPath>).filter(|it| is_among(sent, it)) {
            let text = toml_file::text_of(&self.folder.join(&list)).unwrap_or_default();
            if let Some(path) = self.unsent(words([text.as_str()].into_iter()), sent, &[]).first() {
                let top = path.as_str().split('/').next().unwrap_or_default();
                return Err(invalid!(Files:
                    "{list} names {:?}, which is here and is not sent; give --file {top}, or --in-place",
                    path.as_str()
                ));
            }
        }
        Ok(())
    }

    /// A file here that a wildcard in a shell line matches, where units get none that it does.
    fn wildcards_match(&self, sent: &[&Found], own: &[&Pattern]) -> Option<InnerPath> {
        // Each unit's own files may be what it matches.
        let JobFile { command, split, .. } =
            Some(self.job).filter(|job| job.unit_files.is_empty())?;
        let scripts = command.iter().zip(shell::scripts(command)).filter(|it| it.1.is_some());
        let is_wild = |word: &&str| word.contains('*') && word.contains(char::is_alphabetic);
        let scripts = scripts.map(|it| it.0).chain(&self.script);
        words(scripts.map(String::as_str)).into_iter().filter(is_wild).find_map(|word| {
            let paths = word.parse::<Pattern>().ok()?.matching_paths(self.folder).ok()?;
            let inner =
                |path: &PathBuf| InnerPath::from_path(path.strip_prefix(self.folder).ok()?).ok();
            let mut paths =
                Vec::from_iter(paths.iter().filter(|it| it.is_file()).filter_map(inner));
            paths.retain(|path| {
                !own.iter().copied().chain(split.files()).any(|it| it.matches(path))
            });
            paths.first().filter(|_| !paths.iter().any(|it| is_among(sent, it))).cloned()
        })
    }

    /// Refuses a file that one unit's values name, and that is not `sent` to it.
    pub fn check(
        &self,
        values: &Params,
        unit: &Invocation,

        sent: &[&Found],
    ) -> Result<(), Invalid> {
        let fill = |text| Filling::new(text, values).ok()?.join(&mut { usize::MAX });
        let texts = Vec::from_iter(self.texts().filter_map(fill));
        let varying = &words(texts.iter().map(String::as_str)) - &words(self.texts());
        let own = Vec::from_iter(
            unit.outputs.iter().chain(&unit.checkpoint_files).chain(&unit.done_when),
        );
        let is_an_input = |path: &InnerPath| {
            self.folder.join(path).is_file()
                && (values.values().any(|it| it == path.as_str())
                    || !unit.outputs.iter().any(|it| it.matches(path)))
        };
        self.unsent(varying, sent, &own).into_iter().find(is_an_input).map_or(Ok(()), |path| {
            let Invalid(words, field) = undecided(&path);
            let as_typed = self::words(self.texts())
                .into_iter()
                .find(|word| fill(word).is_some_and(|it| it.parse().as_ref() == Ok(&path)));
            let hint =
                as_typed.map(|it| format!(". Listed as {it:?}, each unit gets only its own"));
            Err(Invalid(words + &hint.unwrap_or_default(), field))
        })
    }
}

fn is_among(sent: &[&Found], path: &InnerPath) -> bool {
    sent.iter().any(|found| found.contains_key(path))
}

fn undecided(path: &InnerPath) -> Invalid {
    invalid!(Files:
        "the command names {:?}, which is here and is not sent. If units read it, list it in `files` \
         (or with --file); if an earlier run left it, move it away",
        path.as_str()
    )
}
