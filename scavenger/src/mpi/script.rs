//! Writes an MPI job's batch script. It needs only bash, so it runs on nodes of any architecture.

use std::collections::BTreeMap;
use std::path::Path;

use gleaner_adapters::{MpiJob, System};
use gleaner_workunits::mpi::{Mpi, VARIABLES};
use gleaner_workunits::params::Params;
use gleaner_workunits::template::Filling;
use gleaner_workunits::{Digest, Invalid};

use super::family;
use crate::placeholder::{OWN_HOME, quote, text_of};

/// How long a hung program has between TERM and the end of the job.
const LAST_WORDS: u32 = 10;

pub struct Script<'a> {
    pub system: System,
    /// The lines that the batch system reads.
    pub header: String,
    pub job: &'a MpiJob,
    pub mpi: &'a Mpi,
    pub command: &'a [String],
    pub env: &'a BTreeMap<String, String>,
    pub launcher: &'a str,
    pub prologue: &'a str,
    pub folder: &'a Path,
    /// Not if the script's own directives name a folder.
    pub enters_folder: bool,
    /// The name that the script finds in its variables.
    pub title: &'a str,
    pub supervision: Supervision<'a>,
}

#[derive(Debug, Clone, Copy)]
pub enum Supervision<'a> {
    /// A script on its own system gets its signals just as if it had been submitted itself.
    None,
    /// Nobody watches it, so it restarts its program itself.
    Itself { restarts: u32 },
    /// It leaves its output and how it ended in this folder, for the scavenger.
    Scavenger(&'a Path),
}

fn is_plain(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with('-')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "_./=,+-".contains(c))
}

impl Script<'_> {
    pub fn text(&self) -> Result<String, Invalid> {
        // A login shell has `module`.
        let is_login = !self.prologue.trim().is_empty() || !self.job.is_personal;
        let parts = [
            format!("#!/bin/bash{}\n{}", if is_login { " -l" } else { "" }, self.header),
            self.beginning()?,
            self.variables()?,
            self.prologue(),
            self.launch()?,
            self.ending(),
        ];
        Ok(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n"))
    }

    fn beginning(&self) -> Result<String, Invalid> {
        let mut text = match self.supervision {
            Supervision::None | Supervision::Itself { .. } => "report() { :; }\n".to_owned(),
            Supervision::Scavenger(records) => {
                // Appends from several nodes to one file can overwrite each other on NFS.
                let once = if family(self.system).runs_once() { "" } else { "-p " };
                format!(
                    "records={}\n\
                     mkdir {once}\"$records/started\" || exit 1\n\
                     exec >>\"$records/stdout.$HOSTNAME\" 2>>\"$records/stderr.$HOSTNAME\"\n\
                     report() {{ echo \"$1 $SECONDS\" >>\"$records/status.$HOSTNAME\"; }}\n",
                    quote(text_of(records)?)?
                )
            }
        };
        text.extend((self.system == System::Cleo).then_some(OWN_HOME));
        if self.enters_folder {
            text += &format!("cd {} || {{ report 1; exit 1; }}\n", quote(text_of(self.folder)?)?);
        }
        Ok(text)
    }

    fn variables(&self) -> Result<String, Invalid> {
        let (Mpi { threads, script, .. }, mut text) = (self.mpi, String::new());
        let uses = |name: &str| script.as_ref().is_some_and(|script| script.contains(name));
        if self.launcher.contains("{nodefile}") || uses("PBS_NODEFILE") {
            text += &self.node_file();
        }
        for name in VARIABLES.into_iter().filter(|name| uses(name)) {
            text += &format!("export {name}={}\n", self.value_of(name)?);
        }
        if threads.is_some() || script.is_none() {
            text += &format!("export OMP_NUM_THREADS={}\n", self.mpi.threads());
        }
        if let Some(threads) = threads.filter(|&threads| threads > 1) {
            text += &format!(
                "export SRUN_CPUS_PER_TASK={threads} OMPI_MCA_hwloc_base_binding_policy=none\n"
            );
        }
        for (name, value) in self.env {
            text += &format!("export {name}={}\n", quote(value)?);
        }
        Ok(text)
    }

    /// A line for each rank.
    fn node_file(&self) -> String {
        let hosts = match (self.system, self.mpi.threads()) {
            (System::Slurm, _) => "srun --mpi=none printenv SLURMD_NODENAME | sort".to_owned(),
            (System::Torque, threads @ 2..) => {
                format!("awk 'NR % {threads} == 1' \"$PBS_NODEFILE\"")
            }
            _ => return "nodefile=$PBS_NODEFILE\n".to_owned(),
        };
        format!("nodefile=$(mktemp)\ntrap 'rm -f \"$nodefile\"' EXIT\n{hosts} >\"$nodefile\"\n")
    }

    fn nodes(&self) -> String {
        match (self.mpi.node_count(), self.system) {
            (Some(nodes), _) => nodes.to_string(),
            (None, System::Slurm) => "$SLURM_JOB_NUM_NODES".to_owned(),
            (None, _) => "$(sort -u \"$PBS_NODEFILE\" | wc -l)".to_owned(),
        }
    }

    fn ranks_per_node(&self) -> String {
        match self.mpi.node_count() {
            Some(_) => self.mpi.ranks_per_node().to_string(),
            None => format!("$((({} - 1) / {} + 1))", self.mpi.ranks, self.nodes()),
        }
    }

    /// As a word for bash.
    fn value_of(&self, variable: &str) -> Result<String, Invalid> {
        Ok(match variable {
            "PBS_O_WORKDIR" | "SLURM_SUBMIT_DIR" => quote(text_of(self.folder)?)?,
            "PBS_JOBID" | "SLURM_JOB_ID" => "${SLURM_JOB_ID:-$PBS_JOBID}".to_owned(),
            "PBS_JOBNAME" | "SLURM_JOB_NAME" => quote(self.title)?,
            "PBS_NODEFILE" => "$nodefile".to_owned(),
            "PBS_O_HOME" => "$HOME".to_owned(),
            "PBS_O_PATH" => "$PATH".to_owned(),
            "PBS_WALLTIME" => (60 * self.mpi.minutes()).to_string(),
            "PBS_NUM_NODES" | "SLURM_JOB_NUM_NODES" | "SLURM_NNODES" => self.nodes(),
            "PBS_NUM_PPN" | "SLURM_NTASKS_PER_NODE" => self.ranks_per_node(),
            "SLURM_CPUS_PER_TASK" => self.mpi.threads().to_string(),
            _ => self.mpi.ranks.to_string(),
        })
    }

    fn prologue(&self) -> String {
        match self.prologue.trim() {
            "" => String::new(),
            lines => format!(
                "{{\n{lines}\n}} >&2 || {{ echo 'the prologue failed' >&2; report 1; exit 1; }}\n"
            ),
        }
    }

    fn launch(&self) -> Result<String, Invalid> {
        let words = self.command.iter().map(|word| quote(word)).collect::<Result<Vec<_>, _>>()?;
        let mut command = words.join(" ");
        if let Some(script) = &self.mpi.script {
            let end = format!("END_{:.12}", Digest::of(script).to_string());
            return Ok(format!(
                "launch() {{\nexec {command} /dev/fd/3 3<<'{end}'\n{}\n{end}\n}}\n",
                script.trim_end()
            ));
        }
        // Launchers read `:` and some options even after the program, and pass few variables on.
        let is_safe = self.command.iter().all(|word| is_plain(word))
            && self.env.is_empty()
            && self.mpi.threads() == 1;
        if !self.launcher.is_empty() && !is_safe {
            command = format!(
                "/bin/bash -c {}",
                quote(&format!("{}exec {command}", self.rank_variables()?))?
            );
        }
        let values = [
            self.mpi.ranks.to_string(),
            self.nodes(),
            self.ranks_per_node(),
            self.mpi.threads().to_string(),
            "\"$nodefile\"".to_owned(),
        ];
        let values: Params =
            super::PLACEHOLDERS.map(String::from).into_iter().zip(values).collect();
        // The launcher is the site's own line, and its values are a few numbers.
        let launcher =
            Filling::new(self.launcher, &values).ok().and_then(|it| it.join(&mut { usize::MAX }));
        let line = format!("{} {command}", launcher.unwrap_or_default());
        // `env` lets a launcher start with variables of its own.
        let starter = if self.launcher.split(' ').next().is_some_and(|it| it.contains('=')) {
            "exec env"
        } else {
            "exec"
        };
        Ok(format!("launch() {{\n{starter} {}\n}}\n", line.trim_start()))
    }

    fn rank_variables(&self) -> Result<String, Invalid> {
        let mut text = format!("OMP_NUM_THREADS={} ", self.mpi.threads());
        for (name, value) in self.env {
            text += &format!("{name}={} ", quote(value)?);
        }
        Ok(text)
    }

    /// Looks at the files' sizes and times only for a change, so no clocks are compared.
    fn pulse(&self) -> String {
        let Some(pulse) = self.mpi.pulse else { return String::new() };
        let (seconds, every) =
            (pulse.duration().as_secs(), (pulse.duration().as_secs() / 4).clamp(1, 60));
        let records =
            if let Supervision::Scavenger(_) = self.supervision { " \"$records\"" } else { "" };
        format!(
            r#"    since=$SECONDS looked=$SECONDS
    while sleep 1 && kill -0 "$program" 2>/dev/null; do
        ((SECONDS - looked >= {every})) || continue
        now=$({{ stat -Lc %s /proc/$$/fd/[12]; find .{records} -maxdepth 4 -printf '%s %T@\n'; }} 2>/dev/null | cksum)
        looked=$SECONDS
        [[ $now == "$seen" ]] || seen=$now since=$SECONDS
        if ((SECONDS - since >= {seconds})); then
            echo 'gleaner: it has written nothing for {pulse}, and is ended as hung' >&2
            report hung
            kill "$program"
            for ((n = 0; n < {LAST_WORDS}; n++)); do kill -0 "$program" 2>/dev/null && sleep 1; done
            kill -KILL "$program" 2>/dev/null
            exit 124
        fi
    done
"#
        )
    }

    fn ending(&self) -> String {
        let restarts = match self.supervision {
            Supervision::None => return "launch\n".to_owned(),
            Supervision::Itself { restarts } => restarts,
            Supervision::Scavenger(_) => 0,
        };
        format!(
            r#"# A program that is stopped has not finished, whatever its exit code.
trap 'stopped=yes; report stopped' TERM INT HUP XCPU
stopped=
for ((restarts = {restarts}; ; restarts--)); do
    launch <&0 &
    program=$!
{}    wait "$program"
    status=$?
    sleep 2
    [[ $stopped ]] && wait && exit 143
    ((status != 0 && restarts > 0)) || break
    echo "gleaner: exit code $status, so it starts again" >&2
done
report "$status"
exit "$status"
"#,
            self.pulse()
        )
    }
}
