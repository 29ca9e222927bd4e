//! The files beside a job that its command names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::files::InnerPath;
use crate::job::{Invocation, JobFile};
use crate::mpi::Mpi;
use crate::params::Params;
use crate::pattern::{Found, Pattern};
use crate::split::cubes::CNF_FILE;
use crate::template::Filling;
use crate::{Invalid, expression, invalid, shell};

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
    pub job: &'a JobFile,
    folder: &'a Path,
    /// A folder that is never among the job's files.
    skip: Option<&'a Path>,
    script: Option<String>,
}

impl<'a> Neighbours<'a> {
    pub fn new(job: &'a JobFile, folder: &'a Path, skip: Option<&'a Path>) -> Self {
        Self { job, folder, skip, script: job.mpi.as_ref().and_then(Mpi::reading) }
    }

    fn texts(&self) -> impl Iterator<Item = &str> {
        let JobFile { command, env, .. } = self.job;
        command.iter().skip(1).chain(env.values()).chain(&self.script).map(String::as_str)
    }

    /// Those of the words that are here and are not in `sent`. A folder counts only with a `/`, since
    /// any word may happen to name one. `own`: what the unit writes itself.
    fn unsent(&self, words: BTreeSet<&str>, sent: &Found, own: &[&Pattern]) -> Vec<InnerPath> {
        let is_given = |path: &InnerPath| {
            sent.contains_key(path)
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
    pub fn named(&self, sent: &Found) -> Result<Found, Invalid> {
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
        self.wildcards_match(sent, &own).map_or(Ok(found), |path| Err(undecided(&path)))
    }

    /// A file here that a wildcard in a shell line matches, where units get none that it does.
    fn wildcards_match(&self, sent: &Found, own: &[&Pattern]) -> Option<InnerPath> {
        let JobFile { command, split, .. } = self.job;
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
            paths.first().filter(|_| !paths.iter().any(|it| sent.contains_key(it))).cloned()
        })
    }

    /// Refuses a file that one unit's values name: sending all such files to all units is the
    /// author's choice. `own_file` is the one that `each_file` gives it.
    pub fn check(
        &self,
        values: &Params,
        unit: &Invocation,
        own_file: Option<&String>,
        sent: &Found,
    ) -> Result<(), Invalid> {
        let fill = |text| Filling::new(text, values).ok()?.join(&mut { usize::MAX });
        let texts = Vec::from_iter(self.texts().filter_map(fill));
        let varying = &words(texts.iter().map(String::as_str)) - &words(self.texts());
        let own = Vec::from_iter(
            unit.outputs.iter().chain(&unit.checkpoint_files).chain(&unit.done_when),
        );
        let is_an_input = |path: &InnerPath| {
            own_file.is_none_or(|file| file != path.as_str())
                && self.folder.join(path).is_file()
                && (values.values().any(|it| it == path.as_str())
                    || !unit.outputs.iter().any(|it| it.matches(path)))
        };
        self.unsent(varying, sent, &own)
            .into_iter()
            .find(is_an_input)
            .map_or(Ok(()), |it| Err(undecided(&it)))
    }
}

fn undecided(path: &InnerPath) -> Invalid {
    invalid!(Files:
        "the command names {:?}, which is here and is not sent. If units read it, list it in `files` \
         (or with --file); if an earlier run left it, move it away",
        path.as_str()
    )
}
