//! The names of the files that a task's standard output and error go to.

use regex::Captures;

use crate::expression;
use crate::mpi::SchedulerFamily;

expression!(SYMBOL = r"%(?<width>[0-9]*)(?<letter>[%AabJjNnstux])");
expression!(HOST = r"^[\w.-]+:");
const PBS_INDEX: &str = "^array_index^";
const NOWHERE: &str = "/dev/null";
/// Slurm pads no number further.
const WIDEST: usize = 10;

/// What such a name may hold.
#[derive(Debug, Clone, Copy, Default)]
pub struct Names<'a> {
    pub array_id: i64,
    pub task_id: i64,
    pub index: i64,
    pub job: &'a str,
    pub node: &'a str,
    pub user: &'a str,
}

/// As `sbatch` reads it, where any backslash turns all symbols off.
pub fn for_slurm(pattern: &str, names: Names) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let symbol = |found: &Captures| {
        let width = found["width"].parse().unwrap_or(0).min(WIDEST);
        let number = match &found["letter"] {
            "A" => names.array_id,
            "a" => names.index,
            "b" => names.index % 10,
            "J" | "j" => names.task_id,
            "n" | "t" => 0,
            "N" => return names.node.to_owned(),
            "s" => return "batch".to_owned(),
            "u" => return names.user.to_owned(),
            "x" => return names.job.to_owned(),
            _ => return "%".to_owned(),
        };
        format!("{number:0width$}")
    };
    SYMBOL.replace_all(pattern, symbol).into_owned()
}

/// `letter` is `o` or `e`. A `path` that ends in `/` is a folder for the usual name.
pub fn for_pbs(family: SchedulerFamily, path: &str, letter: char, names: Names) -> String {
    let (Names { array_id, index, job, .. }, path) = (names, HOST.replace(path, ""));
    let is_a_folder = path.is_empty() || path.ends_with('/');
    let path =
        if is_a_folder { format!("{path}{job}.{letter}{array_id}") } else { path.into_owned() };
    match family {
        _ if path == NOWHERE => path,
        SchedulerFamily::Torque => {
            crate::expression!(ID = r"\$PBS_JOBID|\$\{PBS_JOBID\}");
            crate::expression!(NAME = r"\$PBS_JOBNAME|\$\{PBS_JOBNAME\}");
            let path = ID.replace_all(&path, format!("{array_id}[{index}]"));
            format!("{}-{index}", NAME.replace_all(&path, regex::NoExpand(job)))
        }
        _ if is_a_folder => format!("{path}.{index}"),
        _ => path.replace(PBS_INDEX, &index.to_string()),
    }
}

/// Whether two tasks would get one file.
pub fn is_shared(family: SchedulerFamily, pattern: &str) -> bool {
    let is_a_folder = family != SchedulerFamily::Slurm && std::path::Path::new(pattern).is_dir();
    let [first, second] = [1, 11].map(|index| {
        let names = Names { index, task_id: index, ..Names::default() };
        if family == SchedulerFamily::Slurm {
            for_slurm(pattern, names)
        } else {
            for_pbs(family, pattern, 'o', names)
        }
    });
    first == second && first != NOWHERE && !is_a_folder
}
