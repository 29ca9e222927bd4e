//! An array script as a job of units, with a unit for each task.

mod logs;
mod task;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::str::FromStr;

pub use self::task::{Array, Task, TaskLaunch};
use super::directive::{ACCOUNT, Directive, FOLDER, Fate, NAME, QUEUE, STDERR, STDOUT, VARIABLES};
use super::script::{BatchScript, Header};
use super::{Mpi, SchedulerFamily, asked, body, pbs};
use crate::job::{JobFile, Needs};
use crate::range::Range;
use crate::split::Split;
use crate::{Invalid, Size, Span, expression, invalid};

const ARRAY: &[&str] = &["--array", "-J", "-t"];
/// Like a partition, these change where a task runs and not what it computes.
const PLACEMENT: &[&str] = &["--qos", "--hint", "--threads-per-core", "--time-min"];
/// Gleaner takes these, beside those that it can carry to another system.
const HONOURED: [&[&str]; 5] =
    [ARRAY, PLACEMENT, &["--chdir", "-d"], &["--input"], &["--mem-per-gpu"]];
/// These say how many GPUs, unless they name a type too.
const GPUS: &[&str] = &["--gpus", "--gpus-per-task", "ngpus"];
const UNHONOURED: [(&[&str], &str); 7] = [
    (&["--dependency", "depend"], "remove it, and start this script when that job has ended"),
    (
        &["--constraint", "--nodelist", "--exclude"],
        "units run on any node that the scavenger may take; choose those in its file",
    ),
    (&["--exclusive", "place", "-n"], "units share a node; ask for all its cores instead"),
    (&["--signal"], "a job file's [checkpoint] says which signal makes a program save"),
    (&["--gres", "--gpus", "--gpus-per-node", "--gpus-per-task"], "give only a number of GPUs"),
    (&["--export"], "tasks get your shell's variables; list any others plainly, as in ALL,A=1"),
    (&["--nodes", "--ntasks", "nodes", "select"], "a task runs on one node of any kind"),
];

expression!(LEADING_ZEROS = r"\b0+(\d)");
expression!(SRUN = r"(?:^|[\s;&|(`])srun\s(?<options>[^;&|]*)");
expression!(ONE_TASK = r"(?:^|\s)(?:-n\s*|--ntasks[=\s]\s*)1\b");
expression!(
    /// A path that starts outside a job's folder.
    OUTSIDE = r#"(?x) (?: ^ | [\s=<>:(,] | :- | \s-\w ) ["']?
        (?<path> (?: ~\w* | \.\. | /[\w.-]+ | \$\{? (?:HOME|\w*SCRATCH\w*|WORK|PROJECT) \}? ) ) (?: [/\s"';)}] | $ )"#
);
/// Those that every machine has its own of.
const SYSTEM_FOLDERS: &str = "/bin /dev /etc /lib /lib64 /opt /proc /sbin /sys /usr";

/// What follows `--array`, such as `1-100:2%10`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tasks {
    range: Range,
    at_once: Option<u32>,
}

impl FromStr for Tasks {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.replace(['[', ']'], "");
        let (range, at_once) = text.split_once('%').map_or((&*text, None), |it| (it.0, Some(it.1)));
        let at_once = at_once.map(str::parse::<u32>).transpose();
        Ok(Self {
            range: LEADING_ZEROS.replace_all(range, "$1").parse()?,
            // To Slurm, 0 is no limit.
            at_once: at_once
                .map_err(|_| invalid!("a number of tasks must follow the %"))?
                .filter(|&it| it > 0),
        })
    }
}

pub struct ArrayScript<'a> {
    script: BatchScript<'a>,
    family: SchedulerFamily,
}

fn at(line: usize, directive: &Directive, cause: impl std::fmt::Display) -> Invalid {
    invalid!("line {line}: {directive} {cause}")
}

impl<'a> ArrayScript<'a> {
    /// Of directives for two systems, it follows those that make it an array.
    pub fn read(text: &'a str) -> Result<Self, Invalid> {
        let mut script = BatchScript::read(text)?;
        script
            .headers
            .sort_by_key(|it| (it.find(ARRAY).is_none(), it.family != SchedulerFamily::Slurm));
        script.headers.truncate(1);
        let family = script.headers.first().map_or(SchedulerFamily::Slurm, |header| {
            let dialect =
                header.find(ARRAY).into_iter().chain(header.directives()).find_map(pbs::dialect);
            dialect.unwrap_or(header.family)
        });
        Ok(Self { script, family })
    }

    fn numbered(&self) -> impl DoubleEndedIterator<Item = (usize, &Directive)> {
        self.script.headers.iter().flat_map(Header::numbered)
    }

    fn find(&self, names: &[&str]) -> Option<(usize, &Directive)> {
        self.numbered().rfind(|(_, it)| it.is(names))
    }

    fn value(&self, names: &[&str]) -> Option<&str> {
        self.find(names).map(|(_, it)| it.value.as_str())
    }

    /// `file` is the script's name, and `given` goes before its own directive. Gives remarks too.
    pub fn job(
        &self,
        file: &str,
        arguments: &[String],
        given: Option<Tasks>,
    ) -> Result<(JobFile, Vec<String>), Invalid> {
        let Tasks { range, at_once } = given.map_or_else(|| self.tasks(), Ok)?;
        let faults = self.numbered().filter_map(|(line, directive)| check(line, directive).err());
        if let Some(all) =
            faults.take(10).map(|it| it.0).reduce(|all, next| format!("{all}\n{next}"))
        {
            return Err(Invalid(all, None));
        }
        let mut remarks = self.script.warnings.clone();
        for (line, it) in
            self.numbered().filter(|(_, it)| it.is(QUEUE) || it.is(ACCOUNT) || it.is(PLACEMENT))
        {
            remarks
                .push(at(line, it, "has no effect: the scavenger's file says where units run").0);
        }
        let notify = self.mail_address().and_then(|(line, it)| {
            it.value
                .parse()
                .inspect_err(|error| {
                    remarks.push(at(line, it, format!("has no effect: {error}")).0)
                })
                .ok()
        });
        let variables = self.script.headers.iter().flat_map(Header::variables);
        let interpreter = self.script.interpreter()?;
        let array =
            Array { script: self.script.text.to_owned(), place_in_command: interpreter.len() };
        let job = JobFile {
            name: Some(self.value(NAME).unwrap_or(file).to_owned()),
            env: variables
                .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
                .collect(),
            retries: 0,
            requeue: self
                .find(&["--requeue", "--no-requeue", "-r"])
                .is_some_and(|(_, it)| it.is(&["--requeue"]) || it.value == "y"),
            max_running: at_once,
            needs: self.needs()?,
            notify,
            array: Some(array),
            ..JobFile::new([&interpreter[..], &[file.to_owned()], arguments].concat(), range)
        };
        Ok((job, remarks))
    }

    fn tasks(&self) -> Result<Tasks, Invalid> {
        let (line, directive) = self.find(ARRAY).ok_or_else(|| {
            invalid!(
                "it has no `#SBATCH --array`, `#PBS -J` or `#PBS -t` above its first command; add one, \
                 or give --array. For one parallel job, use `gleaner mpi submit`"
            )
        })?;
        directive
            .value
            .parse()
            .map_err(|error| at(line, directive, format!("is unusable: {error}")))
    }

    /// Absent unless the script asks for mail.
    fn mail_address(&self) -> Option<(usize, &Directive)> {
        let is_wanted = match self.value(&["--mail-type", "-m"]) {
            Some(occasions) => !["none", "n"].contains(&&*occasions.to_lowercase()),
            None => self.family != SchedulerFamily::Slurm,
        };
        self.find(&["--mail-user", "-M"]).filter(|_| is_wanted)
    }

    /// What one task asks for.
    fn shape(&self) -> Mpi {
        let nothing = Mpi { overrides: Some([].into()), ..Mpi::default() };
        self.script
            .headers
            .first()
            .map(|it| it.asked.clone())
            .unwrap_or_default()
            .describe(&nothing)
    }

    fn needs(&self) -> Result<Needs, Invalid> {
        let shape = self.shape();
        let spread =
            self.find(&["--nodes", "nodes", "select"]).or(self.find(&["--ntasks-per-node"]));
        if let Some((line, it)) = spread.filter(|_| shape.nodes > Some(1)) {
            return Err(at(
                line,
                it,
                "cannot be honoured: a task runs on one node; use `gleaner mpi submit --here`",
            ));
        }
        let starts_several =
            |line: &str| SRUN.captures_iter(line).any(|it| !ONE_TASK.is_match(&it["options"]));
        if let Some((line, it)) = self.find(&["--ntasks", "--ntasks-per-node"])
            && shape.ranks > 1
            && body::code(self.script.text).any(starts_several)
        {
            return Err(at(
                line,
                it,
                "cannot be honoured: `srun` starts one task within a unit; use `mpirun`, or `srun -n1`",
            ));
        }
        let number = |name| self.value(&[name]).and_then(|it| it.parse::<u32>().ok());
        let for_the_ranks = number("--gpus-per-task").map(|each| each.saturating_mul(shape.ranks));
        let gpus = number("--gpus").or(number("ngpus")).or(for_the_ranks).unwrap_or(shape.gpus);
        let times = |size: Size, count: u32| Size(size.0.saturating_mul(count.into()));
        let for_the_gpus = self
            .value(&["--mem-per-gpu"])
            .and_then(|it| asked::size(it, "M"))
            .map(|it| times(it, gpus));
        Ok(Needs {
            cores: shape.cores().try_into().unwrap_or(u32::MAX),
            memory: shape
                .memory
                .or(shape.rank_memory.map(|it| times(it, shape.ranks)))
                .or(for_the_gpus),
            gpus,
            time_limit: Some(shape.time).filter(|&time| time > Span::ZERO),
            ..Needs::default()
        })
    }

    /// A place that it names, and that a copy of its folder would not have.
    pub fn place_outside(&self) -> Option<&str> {
        let logs = [STDOUT, STDERR, &["--input"]].into_iter().filter_map(|names| self.value(names));
        let found =
            body::code(self.script.text).chain(logs).flat_map(|line| OUTSIDE.captures_iter(line));
        let mut paths = found.filter_map(|it| Some(it.name("path")?.as_str()));
        self.value(FOLDER)
            .or_else(|| paths.find(|path| !SYSTEM_FOLDERS.split(' ').any(|own| own == *path)))
    }

    /// Refuses a file that every task would replace.
    pub fn check_logs(&self, job: &JobFile) -> Result<(), Invalid> {
        let has_several = matches!(&job.split, Split::Range(range) if range.count() > 1);
        let is_shared = |(_, it): &(usize, &Directive)| {
            has_several && !self.appends() && logs::is_shared(self.family, &it.value)
        };
        let named = [
            Some(STDOUT).filter(|_| self.joined() != Some(STDERR)),
            Some(STDERR).filter(|_| self.joined() != Some(STDOUT)),
        ];
        let mark = if self.family == SchedulerFamily::Slurm { "%a" } else { "^array_index^" };
        match named.into_iter().flatten().filter_map(|names| self.find(names)).find(is_shared) {
            Some((line, it)) => Err(at(
                line,
                it,
                format!("names one file, which every task would replace; put {mark} into the name"),
            )),
            None => Ok(()),
        }
    }

    fn appends(&self) -> bool {
        self.value(&["--open-mode"]).is_some_and(|mode| mode.starts_with(['a', 'A']))
    }

    /// The directive whose file gets both streams.
    fn joined(&self) -> Option<&'static [&'static str]> {
        match self.value(&["-j"]) {
            Some("oe") => Some(STDOUT),
            Some("eo") => Some(STDERR),
            _ => (self.family == SchedulerFamily::Slurm && self.find(STDERR).is_none())
                .then_some(STDOUT),
        }
    }

    /// For a server, which gets only the variables of this shell that the script names.
    pub fn inherit(&self, env: &mut BTreeMap<String, String>) -> Result<(), Invalid> {
        let own = |name: &str| {
            std::env::var(name)
                .ok()
                .filter(|_| !name.starts_with("SLURM") && !name.starts_with("PBS_"))
        };
        let how = if self.family == SchedulerFamily::Slurm {
            "the script #SBATCH --export=ALL,"
        } else {
            "the script #PBS -v "
        };
        self.script.inherit_or_advise(env, own, how)
    }
}

fn check(line: usize, directive: &Directive) -> Result<(), Invalid> {
    let value = directive.value.to_lowercase();
    let is_honoured = match directive.name.as_str() {
        "--exclusive" | "-n" => false,
        "place" if value.contains("excl") => false,
        "--time" if ["infinite", "unlimited"].contains(&&*value) => true,
        _ if directive.is(VARIABLES) && value.split(',').any(|it| it == "none" || it == "nil") => {
            false
        }
        _ if directive.is(GPUS) => value.parse::<u32>().is_ok(),
        _ => {
            directive.fate != Fate::Untranslatable
                || HONOURED.iter().any(|names| directive.is(names))
        }
    };
    let advice = UNHONOURED
        .iter()
        .find(|(names, _)| directive.is(names))
        .map_or("correct or remove it", |it| it.1);
    if is_honoured {
        Ok(())
    } else {
        Err(at(line, directive, format!("cannot be honoured: {advice}")))
    }
}
