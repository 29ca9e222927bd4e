//! What a script's commands need of the system that runs them.

use std::collections::HashSet;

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
    /// With the sign after it, which may give it a value or a default.
    NAME = r"([A-Za-z_][0-9A-Za-z_]*)(=|:?[-+]|:=)?"
);
expression!(
    /// A launcher or a submit command, where a shell would take it for a command.
    CALL = r#"(?x) (?: ^ | [;&|(`{] | (?: ^ | \s ) (?: if|then|do|else|exec|time|env|nice|-l?c ) \s )
              \s* (?: \w+=\S* \s+ )* (?: [^\s;&|]* / )?
              ( (?: mpirun|mpiexec ) (?: \.\w+ )? | srun|orterun|prterun|aprun|ibrun|jsrun | sbatch|qsub )
              "? (?: \s | $ )"#
);

fn code(script: &str) -> impl Iterator<Item = &str> {
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    lines.map(|line| line.split_once(" # ").map_or(line, |(code, _)| code))
}

/// Outside comments, each with the sign after it.
fn names(script: &str) -> impl Iterator<Item = (&str, &str)> {
    let found = code(script).flat_map(|line| NAME.captures_iter(line));
    found.filter_map(|it| Some((it.get(1)?.as_str(), it.get(2).map_or("", |it| it.as_str()))))
}

pub fn words(script: &str) -> impl Iterator<Item = &str> {
    names(script).map(|(name, _)| name)
}

pub fn is_set_by_any_cluster(name: &str) -> bool {
    OF_THE_LOGIN.is_match(name) || VARIABLES.contains(&name)
}

/// The usual variables that it names.
pub fn usual_variables(script: &str) -> impl Iterator<Item = &'static str> {
    let words = HashSet::<_>::from_iter(words(script));
    VARIABLES.into_iter().filter(move |name| words.contains(name))
}

/// Whether it does not read the variable without a default of its own, as in `${NAME:-1}`.
pub fn can_do_without(script: &str, variable: &str) -> bool {
    names(script).all(|(name, sign)| name != variable || sign.starts_with([':', '=']))
}

/// A command or a variable that it uses, and that only this kind of system has.
pub fn bound_to(script: &str, family: SchedulerFamily) -> Option<String> {
    let own = if family == SchedulerFamily::Slurm { &OF_SLURM } else { &OF_PBS };
    let assigned = names(script).filter(|(_, sign)| *sign == "=").map(|(name, _)| name);
    let assigned = HashSet::<_>::from_iter(assigned);
    let name = words(script)
        .find(|name| own.is_match(name) && !VARIABLES.contains(name) && !assigned.contains(name))?;
    Some(match name.starts_with(char::is_uppercase) {
        true => format!("reads ${name}"),
        false => format!("calls `{name}`"),
    })
}

fn call(script: &str, is_a_submit: bool) -> Option<&str> {
    let calls = code(script).flat_map(|line| CALL.captures_iter(line));
    let mut names = calls.filter_map(|it| Some(it.get(1)?.as_str()));
    names.find(|name| ["sbatch", "qsub"].contains(name) == is_a_submit)
}

pub fn launcher_in(script: &str) -> Option<&str> {
    call(script, false)
}

pub fn submit_in(script: &str) -> Option<&str> {
    call(script, true)
}
