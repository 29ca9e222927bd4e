//! A `#SBATCH` or `#PBS` script, as a person wrote it.

use std::collections::BTreeMap;

use super::asked::Asked;
use super::directive::{self, DEPENDENCY, Directive, NAME, VARIABLES};
use super::{SchedulerFamily, body, pbs, slurm};
use crate::{Invalid, invalid};

/// With these, the submit command queues nothing, or does not return.
const NO_BATCH_JOB: &[&str] =
    &["--wait", "--test-only", "--wrap", "-I", "-z", "block=true", "interactive=true"];
/// What a scavenger could not follow.
const UNFOLLOWED: [(&[&str], &str); 5] = [
    (&["--array", "-J", "-t"], "give it to `gleaner submit`"),
    (DEPENDENCY, "give --after"),
    (&["--hold", "-h"], "remove it"),
    (&["--clusters"], "give --cluster"),
    (&[pbs::ANY_ATTRIBUTE], "remove it"),
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BatchScript<'a> {
    pub text: &'a str,
    /// One for each system that it has directives for. The first is the one that is translated.
    pub(super) headers: Vec<Header>,
    /// About lines that its own system ignores.
    pub warnings: Vec<String>,
}

/// A script's directives for one system.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Header {
    /// PBS stands for Torque too.
    pub family: SchedulerFamily,
    lines: Vec<Line>,
    pub asked: Asked,
    /// It lacks a shape or a time that the script gives for another system.
    is_partial: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Line {
    number: usize,
    text: String,
    directives: Vec<Directive>,
}

impl Header {
    pub fn directives(&self) -> impl DoubleEndedIterator<Item = &Directive> {
        self.lines.iter().flat_map(|line| &line.directives)
    }

    /// Each with the number of its line.
    pub fn numbered(&self) -> impl DoubleEndedIterator<Item = (usize, &Directive)> {
        self.lines.iter().flat_map(|line| line.directives.iter().map(|it| (line.number, it)))
    }

    /// The one that counts.
    pub fn find(&self, names: &[&str]) -> Option<&Directive> {
        self.directives().rfind(|it| it.is(names))
    }

    pub fn is_for(&self, family: SchedulerFamily) -> bool {
        let is_known = |it: &Directive| pbs::dialect(it).is_none_or(|only| only == family);
        self.family == family.kin() && !self.is_partial && self.directives().all(is_known)
    }

    /// Word for word, but for the directives of these names.
    pub fn text_without(&self, names: &[&str]) -> String {
        let line = |line: &Line| {
            let kept = line.directives.iter().filter(|it| !it.is(names));
            match Vec::from_iter(kept.map(|it| it.text.as_str())) {
                kept if kept.len() == line.directives.len() => format!("{}\n", line.text),
                kept if kept.is_empty() => String::new(),
                kept => format!("{} {}\n", directive::prefix(self.family), kept.join(" ")),
            }
        };
        self.lines.iter().map(line).collect()
    }

    /// Those that it exports: each with its value, or with none for the submitter's own.
    pub fn variables(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let items =
            self.find(VARIABLES).into_iter().flat_map(|it| it.value.split(',')).map(str::trim);
        let items =
            items.filter(|item| !["", "ALL", "NONE", "NIL"].contains(&&*item.to_uppercase()));
        items.map(|item| item.split_once('=').map_or((item, None), |it| (it.0, Some(it.1))))
    }

    /// Slurm does unless it is told otherwise.
    fn exports_all(&self) -> bool {
        let is_all = |it: &Directive| it.value.split(',').any(|it| it.eq_ignore_ascii_case("ALL"));
        match self.family {
            SchedulerFamily::Slurm => self.find(VARIABLES).is_none_or(is_all),
            _ => self.find(&["-V"]).is_some(),
        }
    }
}

/// The system that a line is for, and what follows its prefix.
fn addressed(line: &str) -> Option<(SchedulerFamily, &str)> {
    let older = || line.strip_prefix("#SLURM").filter(|rest| rest.trim_start().starts_with('-'));
    let for_slurm = line.strip_prefix("#SBATCH").or_else(older);
    let for_pbs = || Some((SchedulerFamily::Pbs, line.strip_prefix("#PBS")?));
    let found = for_slurm.map(|rest| (SchedulerFamily::Slurm, rest)).or_else(for_pbs);
    found.filter(|(_, rest)| rest.starts_with([' ', '\t', '-']))
}

impl<'a> BatchScript<'a> {
    pub fn has_directives(text: &str) -> bool {
        text.lines().any(|line| addressed(line.trim_start()).is_some())
    }

    /// `text` has LF line ends.
    pub fn read(text: &'a str) -> Result<Self, Invalid> {
        let (mut script, mut has_begun) = (Self { text, ..Self::default() }, false);
        let mut lines = (1..).zip(text.lines());
        while let Some((number, line)) = lines.next() {
            let start = line.trim_start();
            // `qsub` passes over a first line that starts with a colon.
            let is_a_remark = start.starts_with('#') || (number == 1 && start.starts_with(':'));
            has_begun |= !start.is_empty() && !is_a_remark;
            let Some((family, rest)) = addressed(start) else { continue };
            if has_begun || (family == SchedulerFamily::Slurm && start != line) {
                let why = if has_begun { "follows a command" } else { "is indented" };
                let warning =
                    || format!("line {number}: `{start:.200}` {why}, so it does not count");
                script.warnings.extend((script.warnings.len() < 10).then(warning));
                continue;
            }
            let (mut text, mut rest) = (line.to_owned(), rest.to_owned());
            while family == SchedulerFamily::Pbs
                && rest.ends_with('\\')
                && let Some((_, next)) = lines.next()
            {
                rest.pop();
                rest.push_str(next);
                text.extend(["\n", next]);
            }
            let directives = directive::split(family, &rest)
                .map_err(|error| error.within(format!("line {number}: `{start:.200}`")))?;
            script.add(family, Line { number, text, directives });
        }
        for Header { family, lines, asked, .. } in &mut script.headers {
            let directives = lines.iter_mut().flat_map(|line| &mut line.directives).collect();
            *asked = match family {
                SchedulerFamily::Slurm => slurm::read(directives),
                _ => pbs::read(directives),
            };
        }
        if let [first, second] = &mut script.headers[..] {
            first.is_partial = first.asked.lacks_part_of(&second.asked);
            second.is_partial = second.asked.lacks_part_of(&first.asked);
        }
        script.headers.sort_by_key(|header| header.is_partial);
        Ok(script)
    }

    fn add(&mut self, family: SchedulerFamily, line: Line) {
        match self.headers.iter_mut().find(|header| header.family == family) {
            Some(header) => header.lines.push(line),
            None if line.directives.is_empty() => {}
            None => self.headers.push(Header {
                family,
                lines: vec![line],
                asked: Asked::default(),
                is_partial: false,
            }),
        }
    }

    /// The directives that such a system takes as they are.
    pub(super) fn header_for(&self, family: SchedulerFamily) -> Option<&Header> {
        self.headers.iter().find(|header| header.is_for(family))
    }

    pub fn is_for(&self, family: SchedulerFamily) -> bool {
        self.header_for(family).is_some()
    }

    fn find(&self, names: &[&str]) -> Option<&Directive> {
        self.headers.iter().find_map(|header| header.find(names))
    }

    fn value_of(&self, names: &[&str]) -> Option<&str> {
        self.find(names).map(|it| it.value.as_str())
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        self.find(NO_BATCH_JOB).map_or(Ok(()), |it| {
            Err(invalid!("with {it} Gleaner would get no job's id; remove it"))
        })
    }

    pub fn check_for_a_server(&self) -> Result<(), Invalid> {
        self.check()?;
        for (names, step) in UNFOLLOWED {
            if let Some(it) = self.find(names) {
                return Err(invalid!(
                    "{it} cannot be carried over through a server; {step}, or use --here"
                ));
            }
        }
        body::submit_in(self.text).map_or(Ok(()), |command| {
            Err(invalid!(
                "the script calls `{command}`, and those jobs would outlive its folder; use --after, \
                 --restarts or --here"
            ))
        })
    }

    pub fn name(&self) -> Option<&str> {
        self.value_of(NAME)
    }

    pub fn interpreter(&self) -> Result<Vec<String>, Invalid> {
        let first = self.text.lines().next().and_then(|line| line.strip_prefix("#!"));
        let line = first.or(self.value_of(&["-S"])).unwrap_or("/bin/bash");
        Some(Vec::from_iter(line.split_whitespace().map(String::from)))
            .filter(|words| !words.is_empty())
            .ok_or_else(|| invalid!("the script's #! line names no interpreter"))
    }

    /// Those that its directives name.
    pub(super) fn input_files(&self) -> impl Iterator<Item = &str> {
        ["--input", "--export-file", "--nodefile"].into_iter().filter_map(|it| self.value_of(&[it]))
    }

    pub fn exports(&self, variable: &str) -> bool {
        self.headers.iter().flat_map(Header::variables).any(|(name, _)| name == variable)
    }

    /// The variables that it asks for by name from its submitter.
    pub fn inherited(&self) -> impl Iterator<Item = &str> {
        let variables = self.headers.iter().flat_map(Header::variables);
        variables.filter(|(_, value)| value.is_none()).map(|(name, _)| name)
    }

    /// Adds to `env` what the script asks for from `own`, the submitter's variables. Asking for all
    /// of them is refused where it matters: they would take secrets and this site's paths along.
    pub fn inherit(
        &self,
        env: &mut BTreeMap<String, String>,
        own: impl Fn(&str) -> Option<String>,
    ) -> Result<(), Invalid> {
        self.inherit_or_advise(env, own, "--env ")
    }

    /// `how` goes before `NAME=VALUE` to set one.
    pub(super) fn inherit_or_advise(
        &self,
        env: &mut BTreeMap<String, String>,
        own: impl Fn(&str) -> Option<String>,
        how: &str,
    ) -> Result<(), Invalid> {
        for (name, value) in self.inherited().filter_map(|name| Some((name, own(name)?))) {
            env.entry(name.to_owned()).or_insert(value);
        }
        let set = BTreeMap::<_, _>::from_iter(self.headers.iter().flat_map(Header::variables));
        let is_lost = |name: &&str| {
            !env.contains_key(*name)
                && !set.contains_key(name)
                && !body::is_set_by_any_cluster(name)
                && *name != "_"
                && own(name).is_some()
        };
        let exports_all = self.headers.iter().any(Header::exports_all);
        body::taken_from_outside(self.text).filter(|_| exports_all).find(is_lost).map_or(Ok(()), |name| {
            Err(invalid!(
                "the script reads ${name} from your shell, but only named variables travel; give \
                 {how}{name}=VALUE, or unset it here if the cluster sets its own"
            ))
        })
    }
}
