//! Reads a `#SBATCH` or `#PBS` script into the common description.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use super::{Mpi, SchedulerFamily, pbs, slurm};
use crate::{Invalid, Size, Span, invalid};

/// The variables of either system that a script gets on both.
pub const VARIABLES: [&str; 19] = [
    "PBS_O_WORKDIR",
    "PBS_JOBID",
    "PBS_JOBNAME",
    "PBS_NODEFILE",
    "PBS_NP",
    "PBS_NUM_NODES",
    "PBS_NUM_PPN",
    "PBS_WALLTIME",
    "PBS_O_HOME",
    "PBS_O_PATH",
    "SLURM_SUBMIT_DIR",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
];

const EXPORTS: [&str; 2] = ["#SBATCH --export=", "#PBS -v "];
/// Each cluster sets these for itself.
const OF_THE_LOGIN: [&str; 10] = [
    "HOME",
    "HOSTNAME",
    "LANG",
    "LD_LIBRARY_PATH",
    "LOGNAME",
    "PATH",
    "PWD",
    "SHELL",
    "TMPDIR",
    "USER",
];

/// What a script asks for. A rank count or time of 0 is not given.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Directives {
    pub mpi: Mpi,
    pub name: Option<String>,
    pub interpreter: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The variables that it asks for by name from its submitter, and whether it asks for all.
    pub inherited: Vec<String>,
    pub(super) inherits_all: bool,
    /// Absent for a script with no directives.
    pub family: Option<SchedulerFamily>,
    pub leftovers: Vec<Leftover>,
    /// About lines that its own system would ignore too.
    pub warnings: Vec<String>,
    pub(super) ranks_per_node: Option<u32>,
    pub(super) total_memory: Option<Size>,
    pub(super) core_memory: Option<Size>,
}

/// A directive that means something only to the system that the script was written for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Leftover {
    /// As a line of its own.
    pub text: String,
    /// Without it, the job would compute something else, or too early.
    pub is_vital: bool,
}

impl Directives {
    /// Fills in what `given` leaves out. There, ranks and a time of 0 are left out.
    pub fn complete(&self, given: Mpi) -> Result<Mpi, Invalid> {
        let asked = self.mpi.clone();
        let time = [given.time, asked.time].into_iter().find(|&time| time > Span::ZERO);
        let mpi = Mpi {
            ranks: if given.ranks > 0 { given.ranks } else { asked.ranks.max(1) },
            time: time.ok_or_else(
                || invalid!(Time: "time: the script gives no time limit, so give one"),
            )?,
            nodes: given.nodes.or(asked.nodes),
            threads: given.threads.or(asked.threads),
            memory: given.memory.or(asked.memory),
            rank_memory: asked.rank_memory.filter(|_| given.memory.is_none()),
            gpus: if given.gpus > 0 { given.gpus } else { asked.gpus },
            exclusive: given.exclusive || asked.exclusive,
            script: asked.script,
            ..given
        };
        mpi.check().map(|()| mpi)
    }

    /// Whether a directive that only its own system understands begins with one of these.
    pub fn leaves(&self, starts: &[&str]) -> bool {
        self.leftovers.iter().any(|it| starts.iter().any(|start| it.text.starts_with(start)))
    }

    /// Adds to `env` what the script asks for from `own`, the submitter's variables. Asking for all
    /// of them is refused where it matters: they would take secrets and this site's paths along.
    pub fn inherit(
        &self,
        env: &mut BTreeMap<String, String>,
        own: impl Fn(&str) -> Option<String>,
    ) -> Result<(), Invalid> {
        for (name, value) in self.inherited.iter().filter_map(|name| Some((name, own(name)?))) {
            env.entry(name.clone()).or_insert(value);
        }
        let script = self.mpi.script.as_deref().filter(|_| self.inherits_all).unwrap_or_default();
        let is_lost = |name: &&str| {
            !env.contains_key(*name)
                && !OF_THE_LOGIN.contains(name)
                && !VARIABLES.contains(name)
                && name.len() > 1
                && own(name).is_some()
        };
        words(script).find(is_lost).map_or(Ok(()), |name| {
            Err(invalid!(
                "the script exports all your variables and reads ${name}, but only named ones travel; \
                 give --env {name}=VALUE, or remove that directive"
            ))
        })
    }

    /// What another system would not get: each is named in the error, or in a warning.
    pub fn losses(&self) -> Result<Vec<String>, Invalid> {
        if let Some(Leftover { text, .. }) = self.leftovers.iter().find(|it| it.is_vital) {
            return Err(invalid!(
                "`{text}` cannot be carried over; remove it, or use --here on its own system"
            ));
        }
        let advice = |text: &str| match text.split([' ', '=']).take(2).collect::<Vec<_>>()[..] {
            ["#PBS", "-q"] | ["#SBATCH", "-p" | "--partition"] => {
                "; --partition names one of the cluster's"
            }
            [_, "-A" | "--account"] => "; --account names one of the cluster's",
            _ => "",
        };
        let left = self
            .leftovers
            .iter()
            .filter(|it| !EXPORTS.iter().any(|start| it.text.starts_with(start)))
            .map(|it| format!("`{}` is left out{}", it.text, advice(&it.text)));
        let unset = self.foreign_variables().into_iter();
        Ok(left.chain(unset.map(|name| format!("${name} is set only by its own system"))).collect())
    }
}

/// What becomes of one option.
pub(super) enum Fate {
    Carried,
    Left,
    Vital,
}

/// Outside comments.
pub(super) fn words(script: &str) -> impl Iterator<Item = &str> {
    let code = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    code.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'))
}

pub(super) fn number<T: FromStr>(text: &str) -> Result<T, Invalid> {
    text.trim().parse().map_err(|_| invalid!("{text:?} is not a whole number"))
}

/// `text` is `A:B:C` or shorter, and `scales` gives each part's seconds.
pub(super) fn clock(text: &str, scales: &[u64]) -> Result<Span, Invalid> {
    let parts = text.split([':', '-']).map(number::<u32>).collect::<Result<Vec<_>, _>>();
    let parts = parts.ok().filter(|parts| parts.len() == scales.len());
    let parts = parts.ok_or_else(|| invalid!("{text:?} is not a time"))?;
    Ok(Span::from_secs(
        parts.iter().zip(scales).map(|(&part, scale)| u64::from(part) * scale).sum(),
    ))
}

/// To both systems every prefix is binary.
pub(super) fn size(text: &str, bare_unit: &str) -> Result<Size, Invalid> {
    let text = text.trim_end_matches(['b', 'B']);
    let unit = if text.ends_with(char::is_alphabetic) { "" } else { bare_unit };
    format!("{text}{unit}").parse()
}

impl Directives {
    /// `text` has LF line ends.
    pub fn read(text: &str) -> Result<Self, Invalid> {
        let mut read = Self::default();
        let first = text.lines().next().and_then(|line| line.strip_prefix("#!"));
        read.interpreter =
            first.unwrap_or("/bin/bash").split_whitespace().map(String::from).collect();
        let mut has_begun = false;
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            has_begun |= !line.is_empty() && !line.starts_with('#');
            let (family, prefix, rest) = match line.split_once(char::is_whitespace) {
                Some((prefix @ "#SBATCH", rest)) => (SchedulerFamily::Slurm, prefix, rest),
                Some((prefix @ "#PBS", rest)) => (SchedulerFamily::Pbs, prefix, rest),
                _ => continue,
            };
            if has_begun || *read.family.get_or_insert(family) != family {
                let why = if has_begun {
                    "follows a command"
                } else {
                    "is for another system than the first"
                };
                read.warnings.push(format!("line {number}: `{line}` {why}, so it does not count"));
                continue;
            }
            let at = |error: Invalid| error.within(format!("line {number}: `{line}`"));
            read.take_line(family, prefix, rest).map_err(at)?;
        }
        read.settle();
        read.mpi.script = Some(text.to_owned());
        Ok(read)
    }

    fn take_line(
        &mut self,
        family: SchedulerFamily,
        prefix: &str,
        line: &str,
    ) -> Result<(), Invalid> {
        if line.ends_with('\\') {
            return Err(invalid!("write each directive on one line, with no `\\`"));
        }
        let words = shlex::split(line).ok_or_else(|| invalid!("a quote is never closed"))?;
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            let (option, attached) = match word.split_once('=') {
                Some((option, value)) if word.starts_with("--") => (option, value),
                _ if word.starts_with("--") || !word.starts_with('-') => (&*word, ""),
                _ => word.split_at_checked(2).unwrap_or((&word, "")),
            };
            let option = slurm::in_full(option);
            let is_value = |next: &String| {
                attached.is_empty() && (!next.starts_with('-') || number::<i32>(next).is_ok())
            };
            let value = words.next_if(is_value).unwrap_or_else(|| attached.to_owned());
            // A list of resources is carried over item by item.
            let is_list = family == SchedulerFamily::Pbs && option == "-l";
            for value in if is_list { value.split(',').collect() } else { vec![&*value] } {
                let fate = match family {
                    SchedulerFamily::Slurm => slurm::take(self, option, value)?,
                    _ => pbs::take(self, option, value)?,
                };
                let quoted = if value.contains(char::is_whitespace) {
                    format!("\"{value}\"")
                } else {
                    value.into()
                };
                let joint = if value.is_empty() {
                    ""
                } else if option.starts_with("--") {
                    "="
                } else {
                    " "
                };
                let (text, is_vital) =
                    (format!("{prefix} {option}{joint}{quoted}"), matches!(fate, Fate::Vital));
                self.leftovers.extend(
                    (!matches!(fate, Fate::Carried)).then_some(Leftover { text, is_vital }),
                );
            }
        }
        Ok(())
    }

    /// Takes `A=1,B=2`. A bare name stands for the submitter's own value.
    pub(super) fn take_variables(&mut self, list: &str) -> Fate {
        let mut fate = Fate::Carried;
        for item in list.split(',').map(str::trim) {
            match item.split_once('=') {
                Some((name, value)) => drop(self.env.insert(name.to_owned(), value.to_owned())),
                None if item == "ALL" => self.inherits_all = true,
                None => {
                    self.inherited
                        .extend((!["NONE", "NIL"].contains(&item)).then(|| item.to_owned()));
                    fate = Fate::Left;
                }
            }
        }
        fate
    }

    /// Works out what depends on several directives.
    fn settle(&mut self) {
        let mpi = &mut self.mpi;
        match (mpi.ranks, mpi.nodes, self.ranks_per_node) {
            (0, None, None) => {}
            (0, nodes, each) => {
                mpi.ranks = mpi.nodes.insert(nodes.unwrap_or(1)).saturating_mul(each.unwrap_or(1));
            }
            (ranks, None, Some(each)) => mpi.nodes = Some(ranks.div_ceil(each.max(1))),
            _ => {}
        }
        let of_cores = self.core_memory.map(|it| Size(it.0.saturating_mul(mpi.threads().into())));
        let of_total = self.total_memory.map(|it| Size(it.0.div_ceil(mpi.ranks.max(1).into())));
        mpi.rank_memory =
            mpi.rank_memory.max(of_cores).max(of_total).filter(|_| mpi.memory.is_none());
    }

    /// The batch system's variables that the script names, and that only its own system sets.
    pub fn foreign_variables(&self) -> BTreeSet<&str> {
        let is_foreign = |word: &&str| {
            (word.starts_with("PBS_") || word.starts_with("SLURM_")) && !VARIABLES.contains(word)
        };
        self.mpi.script.iter().flat_map(|script| words(script)).filter(is_foreign).collect()
    }
}
