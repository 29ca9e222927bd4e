//! What one batch system is asked for a job. A script's own system gets its directives word for word.
//! Another gets a translation, if every allocation that this allows is one that the script allows.

use std::collections::BTreeMap;

use super::directive::{
    self, ACCOUNT, DEPENDENCY, Directive, FOLDER, Fate, QUEUE, STDERR, STDOUT, VARIABLES, quoted,
};
use super::script::{BatchScript, Header};
use super::{Mpi, Part, SchedulerFamily, body, pbs, slurm};
use crate::{Invalid, invalid};

const MOST_WARNINGS: usize = 30;

/// Where a job goes, and what it gets there beside what it asks for.
#[derive(Debug, Clone, Copy)]
pub struct Terms<'a> {
    pub family: SchedulerFamily,
    pub title: &'a str,
    /// Goes before the script's name, and the title.
    pub name: Option<&'a str>,
    /// The cluster's, for a job that names none.
    pub partition: Option<&'a str>,
    pub account: Option<&'a str>,
    /// The cluster's own options for the submit command, which go last.
    pub args: &'a [String],
    /// The system's ids of jobs that must have succeeded.
    pub after: &'a [String],
    /// Absent for a job that a person submits.
    pub follower: Option<Follower<'a>>,
}

/// The scavenger that takes a job through the batch system.
#[derive(Debug, Clone, Copy)]
pub struct Follower<'a> {
    pub log_folder: &'a str,
}

/// Those of one system, before it is known whether they go into a script.
#[derive(Default)]
pub(super) struct Options {
    /// Each with its value.
    pub groups: Vec<Vec<String>>,
    /// The script's directives that would clash with them.
    pub replaced: Vec<&'static str>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Request {
    /// For the submit command.
    pub options: Vec<String>,
    /// The directives.
    pub header: String,
    /// They are the script's own; and none of them is missing.
    pub is_own: bool,
    pub is_whole: bool,
    /// The variables that no directive sets here.
    pub env: BTreeMap<String, String>,
    /// The usual variables that the script names, and that this system may not set.
    pub usual_variables: Vec<&'static str>,
    /// Where its directives have it start, and write its output.
    pub folder: Option<String>,
    pub output_files: Vec<String>,
    /// The one that warns the script alone of its time limit.
    pub signal: Option<String>,
    pub warnings: Vec<String>,
}

impl<'a> Terms<'a> {
    pub fn new(family: SchedulerFamily, title: &'a str) -> Self {
        Self {
            family,
            title,
            name: None,
            partition: None,
            account: None,
            args: &[],
            after: &[],
            follower: None,
        }
    }

    /// As far as they are known before a cluster has picked the job up.
    pub fn foreseen(family: SchedulerFamily, title: &'a str) -> Self {
        let follower = Some(Follower { log_folder: "…" });
        Self { name: Some("mpi-ID"), follower, ..Self::new(family, title) }
    }
}

impl Request {
    pub fn new(mpi: &Mpi, terms: &Terms) -> Result<Self, Invalid> {
        let script = mpi.batch_script()?;
        if !terms.family.runs_once() {
            check_for_ranks_alone(mpi, terms.family)?;
            return Ok(Self { options: terms.args.to_vec(), ..Self::default() });
        }
        terms.follower.map_or_else(|| script.check(), |_| script.check_for_a_server())?;
        let own = script.header_for(terms.family);
        let mut request = match own {
            Some(own) => Self::passed_on(&own.asked.describe(mpi), &script, own, terms)?,
            None => Self::translated(mpi, &script, terms)?,
        };
        request.options.extend(terms.follower.iter().flat_map(|follower| match terms.family {
            SchedulerFamily::Slurm => slurm::log_options(own, terms.title, follower),
            _ => pbs::log_options(own, follower),
        }));
        request.options.extend_from_slice(terms.args);
        request.warnings.truncate(MOST_WARNINGS);
        Ok(request)
    }

    fn passed_on(
        mpi: &Mpi,
        script: &BatchScript,
        own: &Header,
        terms: &Terms,
    ) -> Result<Self, Invalid> {
        if let Some(theirs) = own.find(DEPENDENCY).filter(|_| !terms.after.is_empty()) {
            return Err(invalid!("the script has {theirs}; give all there, or all with --after"));
        }
        let is_followed = terms.follower.is_some();
        let unless =
            |names, ours| Option::filter(ours, |_| is_followed || own.find(names).is_none());
        let (partition, account) = (unless(QUEUE, terms.partition), unless(ACCOUNT, terms.account));
        let Options { groups, mut replaced } =
            options(mpi, Some(own), &Terms { partition, account, ..*terms })?;
        let (mut env, mut warnings) = (BTreeMap::new(), Vec::new());
        if is_followed {
            let of_the_site = own.directives().filter(|it| it.is(QUEUE) || it.is(ACCOUNT));
            warnings.extend(of_the_site.map(|it| left_out(it, "")));
            replaced.extend([QUEUE, ACCOUNT].concat());
            // `qsub` refuses a variable that it does not have, so the wrapper sets them.
            if own.family == SchedulerFamily::Pbs
                && own.variables().any(|(_, value)| value.is_none())
                && own.directives().all(|it| !it.is(VARIABLES) || it.fate == Fate::Carried)
            {
                replaced.extend(VARIABLES);
                env = exported(own);
            }
        }
        let (doubted, calls_srun) =
            (body::doubted(script.text), body::words(script.text).any(|it| it == "srun"));
        let is_lacking = |name: &&str| match *name {
            "SLURM_JOB_NAME" | "PBS_JOBNAME" if is_followed => true,
            "PBS_NODEFILE" if terms.family == SchedulerFamily::Torque => {
                mpi.overrides(Part::Threads)
            }
            // It would take them for its options.
            name if name.starts_with("SLURM_") && calls_srun => false,
            name => !is_surely_set(name, own, mpi) && !doubted.contains(name),
        };
        let path = |names| own.find(names).map(|it| it.value.clone());
        Ok(Self {
            options: groups.concat(),
            header: own.text_without(&replaced),
            is_own: true,
            is_whole: own.find(&replaced).is_none(),
            env,
            usual_variables: body::usual_variables(script.text).filter(is_lacking).collect(),
            folder: path(FOLDER),
            output_files: [STDOUT, STDERR].into_iter().filter_map(path).collect(),
            signal: slurm::warning_signal(own).map(String::from),
            warnings,
        })
    }

    fn translated(mpi: &Mpi, script: &BatchScript, terms: &Terms) -> Result<Self, Invalid> {
        let (family, source) = (terms.family, script.headers.first());
        // Lines for this system that ask for only a part of the job cannot be joined with the rest.
        let stray = script.headers.iter().skip(1).filter(|it| it.family == family.kin());
        let stray = || stray.clone().flat_map(Header::directives);
        let directives = || source.into_iter().flat_map(Header::directives);
        let lost = directives().find(|it| it.fate == Fate::Untranslatable);
        if let Some(it) = lost.or(stray().find(|it| it.fate != Fate::Harmless)) {
            return Err(invalid!("{it} cannot be carried over to {}", family.name()));
        }
        for own in [SchedulerFamily::Slurm, SchedulerFamily::Pbs] {
            if source.map_or(own != family.kin(), |it| it.family == own)
                && let Some(need) = body::bound_to(script.text, own, family)
            {
                return Err(invalid!("the script {need}, which {} lacks", family.name()));
            }
        }
        if family == SchedulerFamily::Torque && source.is_some() && mpi.threads() > 1 {
            return Err(invalid!(
                "the script's ranks have several cores, and Torque would start one on each"
            ));
        }
        let name = terms.name.or(Some(terms.title));
        let line = |group: &Vec<String>| {
            let words = Vec::from_iter(group.iter().map(|word| quoted(word)));
            format!("{} {}\n", directive::prefix(family), words.join(" "))
        };
        let mut env = source.map(exported).unwrap_or_default();
        let threads = source.and_then(pbs::threads).filter(|_| !mpi.overrides(Part::Threads));
        env.extend(threads.map(|it| ("OMP_NUM_THREADS".to_owned(), it.to_owned())));
        let harmless = directives().chain(stray()).filter(|it| it.fate == Fate::Harmless);
        Ok(Self {
            header: options(mpi, None, &Terms { name, ..*terms })?
                .groups
                .iter()
                .map(line)
                .collect(),
            env,
            usual_variables: body::usual_variables(script.text).collect(),
            warnings: harmless.map(|it| left_out(it, &format!(" on {}", family.name()))).collect(),
            ..Self::default()
        })
    }

    /// The submit command, as a comment for a script.
    pub fn command_line(&self, family: SchedulerFamily) -> String {
        let command = if family == SchedulerFamily::Slurm { "sbatch" } else { "qsub" };
        let options = String::from_iter(self.options.iter().map(|it| format!(" {}", quoted(it))));
        format!("# {command}{options} THIS_FILE\n")
    }

    /// For a person to read: all that the batch system is asked, and then what runs.
    pub fn shown(&self, family: SchedulerFamily, mpi: &Mpi, command: &[String]) -> String {
        let mut text = if family.runs_once() { self.command_line(family) } else { String::new() };
        text.extend(self.warnings.iter().map(|warning| format!("# {warning}\n")));
        text.extend((!self.is_own).then_some(self.header.as_str()));
        let command = || shlex::try_join(command.iter().map(String::as_str)).unwrap_or_default();
        match &mpi.script {
            Some(script) if self.is_own => text + script,
            Some(script) => {
                text + "# It runs this script, whose own directives do not count:\n" + script
            }
            None => text + &command() + "\n",
        }
    }
}

/// What the user has named goes before the cluster's.
fn options(mpi: &Mpi, own: Option<&Header>, terms: &Terms) -> Result<Options, Invalid> {
    let partition = mpi.partition.as_ref().map(|it| it.as_str()).or(terms.partition);
    let account = mpi.account.as_ref().map(|it| it.as_str()).or(terms.account);
    let terms = Terms { partition, account, ..*terms };
    match terms.family {
        SchedulerFamily::Slurm => Ok(slurm::options(mpi, own, &terms)),
        _ => pbs::options(mpi, own, &terms),
    }
}

/// For the systems that start a program on each core.
fn check_for_ranks_alone(mpi: &Mpi, family: SchedulerFamily) -> Result<(), Invalid> {
    let has_no_nodes = family == SchedulerFamily::Cleo || mpi.node_count().is_none();
    if mpi.script.is_some() {
        Err(invalid!("its system runs programs, and no scripts"))
    } else if mpi.memory.is_some() || mpi.gpus > 0 || mpi.rank_memory.is_some() {
        Err(invalid!("its system cannot be asked for memory or GPUs"))
    } else if mpi.threads() > 1 && has_no_nodes {
        Err(invalid!("its system starts a rank on every core, so a rank has one thread"))
    } else {
        Ok(())
    }
}

/// Where that is so, a script for Slurm needs no wrapper.
fn is_surely_set(variable: &str, own: &Header, mpi: &Mpi) -> bool {
    let has = |name| own.find(&[name]).is_some();
    match variable {
        _ if own.family == SchedulerFamily::Pbs => false,
        "SLURM_NTASKS" | "SLURM_NPROCS" => {
            has("--ntasks") || has("--ntasks-per-node") || mpi.overrides(Part::Ranks)
        }
        "SLURM_NTASKS_PER_NODE" => has("--ntasks-per-node"),
        "SLURM_CPUS_PER_TASK" => mpi.threads.is_some(),
        _ => variable.starts_with("SLURM_"),
    }
}

fn exported(header: &Header) -> BTreeMap<String, String> {
    header.variables().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect()
}

fn left_out(directive: &Directive, place: &str) -> String {
    let unless_given = |option: &str| {
        format!("{directive} is left out: the cluster chooses, unless you give {option}")
    };
    if directive.is(QUEUE) {
        unless_given("--partition")
    } else if directive.is(ACCOUNT) {
        unless_given("--account")
    } else {
        format!("{directive} is left out{place}")
    }
}
