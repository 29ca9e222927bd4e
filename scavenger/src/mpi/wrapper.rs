//! Writes the wrapper around an MPI job's program or script. It needs only bash, so it runs on nodes
//! of any architecture.

use std::collections::BTreeMap;
use std::path::Path;

use gleaner_workunits::mpi::{Mpi, Part, Request, SchedulerFamily, job_name};
use gleaner_workunits::params::Params;
use gleaner_workunits::template::Filling;
use gleaner_workunits::{Digest, Invalid};

use super::supervision::Supervision;
use crate::placeholder::{OWN_HOME, quote, text_of};

pub struct Wrapper<'a> {
    pub family: SchedulerFamily,
    pub request: &'a Request,
    /// Where no directives are read: a comment with the submit command.
    pub remark: String,
    pub mpi: &'a Mpi,
    pub command: &'a [String],
    pub env: &'a BTreeMap<String, String>,
    pub launcher: &'a str,
    pub prologue: &'a str,
    pub folder: &'a Path,
    /// The name that the script finds in its variables.
    pub title: &'a str,
    pub supervision: Supervision<'a>,
}

fn is_plain(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with('-')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "_./=,+-".contains(c))
}

fn quoted(words: &[String]) -> Result<String, Invalid> {
    Ok(words.iter().map(|word| quote(word)).collect::<Result<Vec<_>, _>>()?.join(" "))
}

impl Wrapper<'_> {
    /// Whether a script would run just the same without it. PBS would start it in another folder.
    pub fn is_needless(&self) -> bool {
        let Self { request, mpi, .. } = self;
        (self.family, self.supervision)
            == (SchedulerFamily::Slurm, Supervision::Itself { restarts: 0 })
            && request.is_whole
            && request.usual_variables.is_empty()
            && self.env.is_empty()
            && self.prologue.trim().is_empty()
            && mpi.pulse.is_none()
            && mpi.arguments.is_empty()
            && !self.sets_threads()
    }

    pub fn text(&self) -> Result<String, Invalid> {
        // A login shell has `module`.
        let is_login = !self.prologue.trim().is_empty()
            || matches!(self.supervision, Supervision::Scavenger(_));
        let options = if is_login { " -l" } else { "" };
        let variables = self.variables()?;
        let parts = [
            format!("#!/bin/bash{options}\n{}{}", self.remark, self.request.header),
            self.supervision.beginning(self.family, self.request)?,
            self.surroundings(variables.contains("$gleaner_scratch"))?,
            variables,
            self.prologue(),
            self.launch()?,
            self.supervision.ending(self.request, self.mpi.pulse),
        ];
        Ok(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n"))
    }

    /// Its folder, and a file for its script, as a batch system makes one on the node.
    fn surroundings(&self, needs_scratch: bool) -> Result<String, Invalid> {
        let mut text =
            String::from_iter((self.family == SchedulerFamily::Cleo).then_some(OWN_HOME));
        if self.request.folder.is_none() {
            text += &format!("cd {} || fail\n", quote(text_of(self.folder)?)?);
        }
        if needs_scratch || self.mpi.script.is_some() {
            // Hidden, since scripts copy `$TMPDIR/*`.
            text += "gleaner_scratch=$(mktemp -d -t .gleaner.XXXXXX) || fail\n";
        }
        if let Some(script) = &self.mpi.script {
            let end = format!("END_{:.12}", Digest::of(script).to_string());
            let (name, lines) = (job_name(self.title), script.strip_suffix('\n').unwrap_or(script));
            text += &format!(
                "gleaner_script=$gleaner_scratch/{name}\n\
                 cat >\"$gleaner_script\" <<'{end}' && chmod u+x \"$gleaner_script\" || fail\n{lines}\n{end}\n"
            );
        }
        Ok(text)
    }

    /// A script on its own system finds its threads as that system sets them.
    fn sets_threads(&self) -> bool {
        match self.request.is_own {
            true => self.mpi.overrides(Part::Threads),
            false => self.mpi.threads.is_some() || self.mpi.script.is_none(),
        }
    }

    fn variables(&self) -> Result<String, Invalid> {
        let (threads, mut text) = (self.mpi.threads(), String::new());
        for name in &self.request.usual_variables {
            text += &format!("export {name}={}\n", self.value_of(name)?);
        }
        if self.launcher.contains("{nodefile}") || text.contains("$gleaner_nodefile") {
            text.insert_str(0, &self.node_file());
        }
        if self.sets_threads() {
            text += &format!("export OMP_NUM_THREADS={threads}\n");
        }
        if self.sets_threads() && threads > 1 {
            text += &format!(
                "export SRUN_CPUS_PER_TASK={threads} OMPI_MCA_hwloc_base_binding_policy=none\n"
            );
        }
        for (name, value) in self.request.env.iter().chain(self.env) {
            text += &format!("export {name}={}\n", quote(value)?);
        }
        Ok(text)
    }

    /// A line for each rank.
    fn node_file(&self) -> String {
        let hosts = match (self.family, self.mpi.threads()) {
            (SchedulerFamily::Slurm, _) => {
                "srun --mpi=none --export=ALL printenv SLURMD_NODENAME </dev/null | sort".to_owned()
            }
            (SchedulerFamily::Torque, threads @ 2..) => {
                format!("awk 'NR % {threads} == 1' \"$PBS_NODEFILE\"")
            }
            _ => return "gleaner_nodefile=$PBS_NODEFILE\n".to_owned(),
        };
        format!("gleaner_nodefile=$gleaner_scratch/.nodes\n{hosts} >\"$gleaner_nodefile\"\n")
    }

    /// What a script's own directives come to is known only on the nodes.
    fn ranks(&self) -> String {
        match self.request.is_own {
            true => "$(wc -l <\"$gleaner_nodefile\")".to_owned(),
            false => self.mpi.ranks.to_string(),
        }
    }

    fn node_count(&self) -> Option<u32> {
        self.mpi.node_count().filter(|_| !self.request.is_own)
    }

    fn nodes(&self) -> String {
        match (self.node_count(), self.family) {
            (Some(nodes), _) => nodes.to_string(),
            (None, SchedulerFamily::Slurm) => "$SLURM_JOB_NUM_NODES".to_owned(),
            (None, _) => "$(sort -u \"$PBS_NODEFILE\" | wc -l)".to_owned(),
        }
    }

    fn ranks_per_node(&self) -> String {
        match self.node_count() {
            Some(_) => self.mpi.ranks_per_node().to_string(),
            None => format!("$((({} - 1) / {} + 1))", self.ranks(), self.nodes()),
        }
    }

    /// As a word for bash.
    fn value_of(&self, variable: &str) -> Result<String, Invalid> {
        let value = match variable {
            "PBS_O_WORKDIR" | "SLURM_SUBMIT_DIR" => quote(text_of(self.folder)?)?,
            "PBS_JOBNAME" | "SLURM_JOB_NAME" => return quote(self.title),
            "PBS_NODEFILE" => return Ok("$gleaner_nodefile".to_owned()),
            "PBS_JOBID" | "SLURM_JOB_ID" => return Ok(self.job_id().to_owned()),
            "PBS_O_HOME" => "$HOME".to_owned(),
            "PBS_O_PATH" => "$PATH".to_owned(),
            "PBS_WALLTIME" => (60 * self.mpi.minutes()).to_string(),
            "PBS_NUM_NODES" | "SLURM_JOB_NUM_NODES" | "SLURM_NNODES" => self.nodes(),
            "PBS_NUM_PPN" | "SLURM_NTASKS_PER_NODE" => self.ranks_per_node(),
            "SLURM_CPUS_PER_TASK" => self.mpi.threads().to_string(),
            _ => self.ranks(),
        };
        let is_the_systems =
            variable.starts_with("SLURM") == (self.family == SchedulerFamily::Slurm);
        Ok(if self.request.is_own && is_the_systems && !self.sets_threads() {
            format!("${{{variable}:-{value}}}")
        } else {
            value
        })
    }

    fn job_id(&self) -> &'static str {
        if self.family == SchedulerFamily::Slurm { "$SLURM_JOB_ID" } else { "$PBS_JOBID" }
    }

    fn prologue(&self) -> String {
        match self.prologue.trim() {
            "" => String::new(),
            lines => {
                format!("{{\n{lines}\n}} >&2 || {{ echo 'the prologue failed' >&2; fail; }}\n")
            }
        }
    }

    fn launch(&self) -> Result<String, Invalid> {
        let command = quoted(self.command)?;
        let line = match self.mpi.script {
            // Torque's `-F` gives the wrapper arguments.
            Some(_) => format!(
                "exec {command} \"$gleaner_script\" \"$@\" {}",
                quoted(&self.mpi.arguments)?
            ),
            None => self.with_launcher(command)?,
        };
        // A shell has what it starts in the background ignore these two.
        Ok(format!("launch() {{\ntrap - INT QUIT\n{line}\n}}\n"))
    }

    fn with_launcher(&self, mut command: String) -> Result<String, Invalid> {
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
            self.ranks(),
            self.nodes(),
            self.ranks_per_node(),
            self.mpi.threads().to_string(),
            "\"$gleaner_nodefile\"".to_owned(),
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
        Ok(format!("{starter} {}", line.trim_start()))
    }

    fn rank_variables(&self) -> Result<String, Invalid> {
        let mut text = format!("OMP_NUM_THREADS={} ", self.mpi.threads());
        for (name, value) in self.env {
            text += &format!("{name}={} ", quote(value)?);
        }
        Ok(text)
    }
}
