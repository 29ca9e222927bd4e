//! What a script's commands need of the system that runs them.

use std::collections::HashSet;

use regex::{Captures, Regex};

use super::SchedulerFamily;
use crate::expression;

/// The variables of either system that a script gets on both.
const VARIABLES: [&str; 19] = [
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

expression!(
    OF_THE_LOGIN = r"^(HOME|HOSTNAME|LANG|LD_LIBRARY_PATH|LOGNAME|PATH|PWD|SHELL|TMPDIR|USER)$"
);
expression!(OF_SLURM = r"^(SLURMD?_\w+|srun|sbatch|sbcast|scontrol|squeue|scancel|sacct|sstat)$");
expression!(OF_PBS = r"^(PBS_\w+|NCPUS|pbsdsh|pbs_tmrsh|pbs_attach|qsub|qstat|qdel|qalter)$");
expression!(
    /// With the sign that gives it a value.
    NAME = r"([A-Za-z_][0-9A-Za-z_]*)(=)?"
);
expression!(
    /// As a shell, Perl or Python reads a variable.
    READ = r#"(?:\$(?:ENV)?\{?|(?:environ\[|environ\.get\(|getenv\()['"])([A-Za-z_][0-9A-Za-z_]*)"#
);
expression!(
    /// A test of whether a variable is set, or a default for it.
    DOUBT = r#"(?x) (?: -[nzv] | \[ ) \s+ "? \$? \{? (\w+) \}? "? \s* (?: \] | ; | && | !?==? \s* "" )
               | \$\{ (\w+) :? [-+=]"#
);
expression!(IN_THE_FOLDER = r#"\$\{?(PWD|SLURM_SUBMIT_DIR|PBS_O_WORKDIR)\}?("?)/"#);
expression!(
    /// A launcher or a submit command, where a shell would take it for a command.
    CALL = r#"(?x) (?: ^ | [;&|(`{] | (?: ^ | \s ) (?: if|then|do|else|exec|time|env|nice|-l?c ) \s )
              \s* (?: \w+=\S* \s+ )* (?: [^\s;&|]* / )?
              ( (?: mpirun|mpiexec ) (?: \.\w+ )? | srun|orterun|prterun|aprun|ibrun|jsrun | sbatch|qsub )
              "? (?: \s | $ )"#
);

pub fn code(script: &str) -> impl Iterator<Item = &str> {
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    lines.map(|line| line.split_once(" # ").map_or(line, |(code, _)| code))
}

fn captures<'a>(script: &'a str, form: &'a Regex) -> impl Iterator<Item = Captures<'a>> {
    code(script).flat_map(|line| form.captures_iter(line))
}

fn first_group<'a>(found: &Captures<'a>) -> &'a str {
    found.iter().skip(1).flatten().next().map_or("", |it| it.as_str())
}

/// Outside comments.
pub fn words(script: &str) -> impl Iterator<Item = &str> {
    captures(script, &NAME).map(|it| first_group(&it))
}

fn assigned(script: &str) -> HashSet<&str> {
    captures(script, &NAME).filter(|it| it.get(2).is_some()).map(|it| first_group(&it)).collect()
}

/// The variables that it reads, and does not set itself.
pub fn taken_from_outside(script: &str) -> impl Iterator<Item = &str> {
    // In `N=${N:-1}` it sets only a default.
    let own = &assigned(script) - &doubted(script);
    captures(script, &READ).map(|it| first_group(&it)).filter(move |name| !own.contains(name))
}

/// With its paths as from its folder, and a file that it appends to as one that it reads.
pub fn reading(script: &str) -> String {
    IN_THE_FOLDER.replace_all(script, "$2").replace(">>", " ")
}

pub fn is_set_by_any_cluster(name: &str) -> bool {
    OF_THE_LOGIN.is_match(name) || VARIABLES.contains(&name)
}

/// The usual variables that it names.
pub fn usual_variables(script: &str) -> impl Iterator<Item = &'static str> {
    let words = HashSet::<_>::from_iter(words(script));
    VARIABLES.into_iter().filter(move |name| words.contains(name))
}

/// The variables that it can do without: it tests for them, or has a default.
pub fn doubted(script: &str) -> HashSet<&str> {
    captures(script, &DOUBT).map(|it| first_group(&it)).collect()
}

/// A command or a variable that it uses, and that the system `own` has and `other` may not.
pub fn bound_to(script: &str, own: SchedulerFamily, other: SchedulerFamily) -> Option<String> {
    let (has_the_commands, assigned) = (own.kin() == other.kin(), assigned(script));
    let own = if own == SchedulerFamily::Slurm { &OF_SLURM } else { &OF_PBS };
    let name = words(script)
        .filter(|name| !has_the_commands || name.starts_with(char::is_uppercase))
        .find(|name| own.is_match(name) && !VARIABLES.contains(name) && !assigned.contains(name))?;
    Some(match name.starts_with(char::is_uppercase) {
        true => format!("reads ${name}"),
        false => format!("calls `{name}`"),
    })
}

fn call(script: &str, is_a_submit: bool) -> Option<&str> {
    let mut names = captures(script, &CALL).map(|it| first_group(&it));
    names.find(|name| ["sbatch", "qsub"].contains(name) == is_a_submit)
}

pub fn launcher_in(script: &str) -> Option<&str> {
    call(script, false)
}

pub fn submit_in(script: &str) -> Option<&str> {
    call(script, true)
}
