//! Starts one task as its batch system would: with its variables, its files and its folder.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ArrayScript;
use super::logs::{self, Names};
use crate::mpi::directive::{STDERR, STDOUT};
use crate::mpi::{SchedulerFamily, body, pbs};
use crate::range::Range;
use crate::split::Split;
use crate::{Digest, InstallationId, Invalid, JobId, JobSpec, UnitIndex, expression, invalid};

/// Above Slurm's greatest, so that `scancel $SLURM_JOB_ID` can hit no real job.
const FIRST_ID: i64 = 100_000_000;
const IDS: i64 = 1_900_000_000;

expression!(INDEX = r"\$\{?(?:SLURM_ARRAY_TASK_ID|PBS_ARRAY_INDEX|PBS_ARRAYID)\b\}?");
expression!(VARIABLE = r"\$(?:\w+|\{\w+\})");
expression!(OF_THE_RANGE = r"SLURM_ARRAY_TASK_(?:COUNT|MAX|MIN|STEP)");
expression!(CHANGES_FOLDER = r"(?:^|[\s;&|(])(?:cd|pushd)\s");

/// What a job keeps of its script. As under `sbatch`, later changes to the file do not count.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    pub script: String,
    /// Of the script's name, after its interpreter.
    pub place_in_command: usize,
}

pub struct Task<'a> {
    pub installation: InstallationId,
    /// The first version whose work its job goes on with.
    pub job: JobId,
    pub index: UnitIndex,
    /// How often it has been started before.
    pub restarts: u32,
    pub host: &'a str,
    pub user: &'a str,
    /// Where the job was submitted, or else the unit's private folder.
    pub folder: &'a Path,
    /// Absent for a private folder.
    pub home: Option<&'a Path>,
    /// For the files that its batch system would provide.
    pub spool: &'a Path,
}

#[derive(Debug, Clone)]
pub struct TaskLaunch {
    /// To be written first.
    pub files: Vec<(PathBuf, String)>,
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// For each of its processes.
    pub threads: u32,
    pub folder: PathBuf,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
}

impl Array {
    fn family(&self) -> SchedulerFamily {
        ArrayScript::read(&self.script).map_or(SchedulerFamily::Slurm, |script| script.family)
    }

    pub fn index_variable(&self) -> &'static str {
        match self.family() {
            SchedulerFamily::Slurm => "SLURM_ARRAY_TASK_ID",
            SchedulerFamily::Torque => "PBS_ARRAYID",
            _ => "PBS_ARRAY_INDEX",
        }
    }

    pub fn requeue_directive(&self) -> &'static str {
        if self.family() == SchedulerFamily::Slurm { "#SBATCH --requeue" } else { "#PBS -r y" }
    }

    /// The script as a shell line that names, from its folder, each file that a task may read.
    pub(crate) fn reading(&self) -> String {
        let script = ArrayScript::read(&self.script).ok();
        let input = script
            .as_ref()
            .and_then(|it| it.value(&["--input"]))
            .map(|it| it.replace("%a", "{index}"));
        let code = body::reading(&INDEX.replace_all(&self.script, "{index}"));
        format!("{}\n'{}'", VARIABLE.replace_all(&code, "*"), input.unwrap_or_default())
    }

    /// All but its directives for resources, and its range unless it reads that.
    pub fn meaning(&self, range: &Range) -> Vec<String> {
        let is_a_directive = |line: &&str| crate::mpi::BatchScript::has_directives(line);
        let mut lines =
            Vec::from_iter(self.script.lines().filter(|it| !is_a_directive(it)).map(String::from));
        let script = ArrayScript::read(&self.script).ok();
        lines.extend(
            script
                .iter()
                .flat_map(|it| [it.value(&["--chdir", "-d"]), it.value(&["--input"])])
                .flatten()
                .map(String::from),
        );
        lines.extend(OF_THE_RANGE.is_match(&self.script).then(|| range.to_string()));
        lines
    }

    pub fn launch(&self, spec: &JobSpec, task: &Task) -> Result<TaskLaunch, Invalid> {
        let (Split::Range(range), true) = (&spec.split, self.place_in_command < spec.command.len())
        else {
            return Err(invalid!("the array script's job is damaged"));
        };
        let script = ArrayScript::read(&self.script)?;
        let [a, b, c, d, ..] = Digest::of(format!("{} {}", task.installation, task.job)).half();
        let array_id = FIRST_ID + i64::from(u32::from_le_bytes([a, b, c, d])) % IDS;
        let names = Names {
            array_id,
            task_id: task.index.0.saturating_add(array_id + 1),
            index: task.index.0,
            job: spec.title(),
            node: task.host.split('.').next().unwrap_or_default(),
            user: task.user,
        };
        let (file, nodes) = (task.spool.join(".batch-script"), task.spool.join(".batch-nodes"));
        let env = match script.family {
            SchedulerFamily::Slurm => script.slurm_variables(spec, range, task, names),
            _ => script.pbs_variables(spec, task, names, &nodes),
        };
        let (folder, [stdin, stdout, stderr]) = (script.folder(task), script.streams(task, names));
        let mut command = spec.command.clone();
        command[self.place_in_command] = text(&file);
        let (to, both) = (if script.appends() { ">>" } else { ">" }, stdout == stderr);
        // Bash passes on exported functions, such as `module`. Ours outlasts any change to `PATH`.
        let start = format!(
            "mkdir -p -- \"${{2%/*}}\" \"${{3%/*}}\" && exec <\"$1\" {to}\"$2\" {} || exit\n\
             export GLEANER_SRUN=$(type -P srun); srun() {{ \"$GLEANER_SRUN\" \"$@\"; }}; export -f srun\n\
             shift 3; exec \"$@\"",
            if both { "2>&1".to_owned() } else { format!("2{to}\"$3\"") }
        );
        let shell = [
            "/bin/bash".into(),
            "-c".into(),
            start,
            "gleaner".into(),
            text(&stdin),
            text(&stdout),
            text(&stderr),
        ];
        let hosts =
            format!("{}\n", task.host).repeat(script.shape().ranks.min(spec.needs.cores) as usize);
        Ok(TaskLaunch {
            files: vec![(file, self.script.clone()), (nodes, hosts)],
            command: shell.into_iter().chain(command).collect(),
            env: env
                .into_iter()
                .filter_map(|(name, value)| Some((name.to_owned(), value?)))
                .collect(),
            threads: match body::launcher_in(&self.script) {
                Some("srun") | None => spec.needs.cores,
                Some(_) => script.shape().threads(),
            },
            folder,
            stdout,
            stderr,
        })
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// An absent value is not set.
type Variables = Vec<(&'static str, Option<String>)>;

fn set(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

impl ArrayScript<'_> {
    /// PBS starts a script at home, which matters to one that goes on from there.
    fn folder(&self, task: &Task) -> PathBuf {
        let starts_at_home = self.family != SchedulerFamily::Slurm
            && body::code(self.script.text).any(|it| CHANGES_FOLDER.is_match(it));
        match self.value(&["--chdir", "-d"]) {
            Some(folder) => task.folder.join(folder),
            None => task.home.filter(|_| starts_at_home).unwrap_or(task.folder).to_owned(),
        }
    }

    /// Its standard input, output and error.
    fn streams(&self, task: &Task, names: Names) -> [PathBuf; 3] {
        let file = |directive: &[&str], usual: &str| match (self.family, self.value(directive)) {
            (SchedulerFamily::Slurm, pattern) => {
                self.folder(task).join(logs::for_slurm(pattern.unwrap_or(usual), names))
            }
            (family, path) => {
                let path = path.unwrap_or_default();
                let end =
                    if !path.is_empty() && task.folder.join(path).is_dir() { "/" } else { "" };
                let letter = if directive == STDOUT { 'o' } else { 'e' };
                task.folder.join(logs::for_pbs(family, &format!("{path}{end}"), letter, names))
            }
        };
        let log = |own| file(self.joined().unwrap_or(own), "slurm-%A_%a.out");
        let stdin = self.find(&["--input"]).map_or("/dev/null".into(), |_| file(&["--input"], ""));
        [stdin, log(STDOUT), log(STDERR)]
    }

    fn slurm_variables(
        &self,
        spec: &JobSpec,
        range: &Range,
        task: &Task,
        names: Names,
    ) -> Variables {
        let (needs, ranks, [least, greatest, step]) =
            (&spec.needs, self.shape().ranks, range.extent());
        let given = |name: &str| self.value(&[name]).map(String::from);
        let megabytes = |name| {
            given(name)
                .and_then(|it| crate::mpi::asked::size(&it, "M"))
                .and_then(|it| set(it.0 >> 20))
        };
        let tasks = given("--ntasks").or(given("--ntasks-per-node")).and(set(ranks));
        vec![
            ("SLURM_ARRAY_JOB_ID", set(names.array_id)),
            ("SLURM_ARRAY_TASK_ID", set(names.index)),
            ("SLURM_ARRAY_TASK_COUNT", set(range.count())),
            ("SLURM_ARRAY_TASK_MIN", set(least)),
            ("SLURM_ARRAY_TASK_MAX", set(greatest)),
            ("SLURM_ARRAY_TASK_STEP", set(step)),
            ("SLURM_JOB_ID", set(names.task_id)),
            ("SLURM_JOBID", set(names.task_id)),
            ("SLURM_JOB_NAME", set(names.job)),
            ("SLURM_JOB_USER", set(names.user)),
            ("SLURM_JOB_PARTITION", given("--partition")),
            ("SLURM_JOB_ACCOUNT", given("--account")),
            ("SLURM_SUBMIT_DIR", set(task.folder.display())),
            ("SLURM_RESTART_COUNT", set(task.restarts).filter(|_| task.restarts > 0)),
            ("SLURMD_NODENAME", set(names.node)),
            ("SLURM_JOB_NODELIST", set(names.node)),
            ("SLURM_NODELIST", set(names.node)),
            ("SLURM_JOB_NUM_NODES", set(1)),
            ("SLURM_NNODES", set(1)),
            ("SLURM_NODEID", set(0)),
            ("SLURM_PROCID", set(0)),
            ("SLURM_LOCALID", set(0)),
            ("SLURM_NTASKS", tasks.clone()),
            ("SLURM_NPROCS", tasks),
            ("SLURM_NTASKS_PER_NODE", given("--ntasks-per-node")),
            ("SLURM_TASKS_PER_NODE", set(ranks)),
            ("SLURM_CPUS_PER_TASK", given("--cpus-per-task")),
            ("SLURM_CPUS_ON_NODE", set(needs.cores)),
            ("SLURM_JOB_CPUS_PER_NODE", set(needs.cores)),
            ("SLURM_MEM_PER_NODE", megabytes("--mem")),
            ("SLURM_MEM_PER_CPU", megabytes("--mem-per-cpu")),
            ("SLURM_GPUS", given("--gpus")),
            ("SLURM_GPUS_ON_NODE", set(needs.gpus).filter(|_| needs.gpus > 0)),
            // Or MPICH and Intel MPI would ask Slurm to start their ranks.
            ("HYDRA_LAUNCHER", set("fork")),
            ("I_MPI_HYDRA_BOOTSTRAP", set("fork")),
        ]
    }

    fn pbs_variables(&self, spec: &JobSpec, task: &Task, names: Names, nodes: &Path) -> Variables {
        let (Names { array_id, index, job, .. }, needs) = (names, &spec.needs);
        let is_torque = self.family == SchedulerFamily::Torque;
        vec![
            ("PBS_ARRAY_INDEX", set(index)),
            ("PBS_ARRAYID", set(index)),
            ("PBS_ARRAY_ID", set(format!("{array_id}[].gleaner"))),
            ("PBS_JOBID", set(format!("{array_id}[{index}].gleaner"))),
            ("PBS_JOBNAME", if is_torque { set(format!("{job}-{index}")) } else { set(job) }),
            ("PBS_O_WORKDIR", set(task.folder.display())),
            ("PBS_O_HOME", task.home.map(text)),
            ("PBS_O_LOGNAME", set(names.user)),
            ("PBS_QUEUE", self.value(&["-q"]).map(String::from)),
            ("PBS_ENVIRONMENT", set("PBS_BATCH")),
            ("PBS_NODEFILE", set(nodes.display())),
            ("PBS_NUM_NODES", set(1)),
            ("PBS_NUM_PPN", set(needs.cores)),
            ("PBS_NP", set(needs.cores)),
            ("NCPUS", set(needs.cores)),
            ("PBS_WALLTIME", needs.time_limit.and_then(|limit| set(limit.duration().as_secs()))),
            (
                "OMP_NUM_THREADS",
                self.script.headers.first().and_then(pbs::threads).map(String::from),
            ),
            ("HYDRA_LAUNCHER", set("fork")),
            ("I_MPI_HYDRA_BOOTSTRAP", set("fork")),
        ]
    }
}
