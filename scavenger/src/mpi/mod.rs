//! Ordinary MPI jobs: their scripts, and the care of those that come from the server.

mod folder;
pub mod here;
mod lifecycle;
mod runner;
mod start;
mod steps;
mod supervision;
mod transfers;
mod wrapper;

use std::path::Path;
use std::time::Duration;

use gleaner_adapters::{MpiJob, System};
use gleaner_protocol::mpi::MpiAdmission;
use gleaner_workunits::mpi::{Mpi, PLAIN_LAUNCHERS, Request, SchedulerFamily, Terms};
use gleaner_workunits::{Invalid, Name, invalid, template};
use indexmap::IndexMap;
use serde::Deserialize;

pub use self::folder::{MpiJobRecord, Stamps};
pub(crate) use self::runner::MpiRunner;
use self::supervision::Supervision;
use self::wrapper::Wrapper;

const PLACEHOLDERS: [&str; 5] = ["ranks", "nodes", "ranks_per_node", "threads", "nodefile"];
/// How often the runner looks, at the least.
const RAREST_ROUND: Duration = Duration::from_secs(10);

/// The `[mpi]` table of the scavenger's file.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Who may send MPI jobs here.
    pub users: Vec<Name>,
    pub account: Option<Name>,
    pub partitions: Vec<String>,
    pub args: Vec<String>,
    pub prologue: String,
    /// The first is the default.
    pub launchers: IndexMap<Name, String>,
}

pub fn family(system: System) -> SchedulerFamily {
    match system {
        System::Slurm => SchedulerFamily::Slurm,
        System::Pbs => SchedulerFamily::Pbs,
        System::Torque => SchedulerFamily::Torque,
        System::Cleo => SchedulerFamily::Cleo,
        System::Suppz => SchedulerFamily::Suppz,
    }
}

/// Without a host file, an Open MPI that was built without PBS runs every rank on the first node.
fn usual_launchers(family: SchedulerFamily) -> &'static [(&'static str, &'static str)] {
    match family {
        SchedulerFamily::Slurm => {
            &[("openmpi", "mpirun -np {ranks}"), ("mpich", "mpiexec -n {ranks}"), ("srun", "srun")]
        }
        SchedulerFamily::Pbs | SchedulerFamily::Torque => &[
            ("openmpi", "mpirun -np {ranks} --hostfile {nodefile}"),
            ("mpich", "mpiexec -n {ranks} -f {nodefile}"),
        ],
        SchedulerFamily::Cleo | SchedulerFamily::Suppz => &[("site", "")],
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), Invalid> {
        let check = |(name, line): (&Name, &String)| {
            template::check(line, &PLACEHOLDERS, false)
                .map_err(|error| error.within(format!("mpi.launchers.{name}")))
        };
        self.launchers.iter().try_for_each(check)
    }

    fn launchers(&self, family: SchedulerFamily) -> IndexMap<&str, &str> {
        let mut all: IndexMap<&str, &str> = match self.launchers.is_empty() {
            true => usual_launchers(family).iter().copied().collect(),
            false => {
                self.launchers.iter().map(|(name, line)| (name.as_str(), line.as_str())).collect()
            }
        };
        for name in PLAIN_LAUNCHERS {
            all.entry(name).or_default();
        }
        all
    }

    /// The template that starts the job's ranks. Empty where the script or the system does that.
    pub fn launcher(&self, mpi: &Mpi, family: SchedulerFamily) -> Result<&str, Invalid> {
        let all = self.launchers(family);
        let line = match &mpi.launcher {
            Some(name) => all.get(name.as_str()).ok_or_else(|| {
                invalid!(
                    "there is no launcher {name}, but only {}",
                    Vec::from_iter(all.keys().copied()).join(", ")
                )
            })?,
            None if mpi.ranks == 1 && self.launchers.is_empty() => "",
            None => all.first().map_or("", |(_, line)| line),
        };
        Ok(if family.runs_once() && mpi.script.is_none() { line } else { "" })
    }

    pub(crate) fn admission(&self, system: System, is_off: bool) -> Option<MpiAdmission> {
        let (family, account) = (family(system), self.account.as_ref().map(Name::to_string));
        let launchers =
            self.launchers(family).keys().filter_map(|name| name.parse().ok()).collect();
        let (users, login) = (self.users.clone(), crate::user());
        (!users.is_empty()).then_some(MpiAdmission {
            users,
            family,
            launchers,
            login,
            account,
            args: self.args.clone(),
            is_off,
        })
    }

    fn terms<'a>(&'a self, family: SchedulerFamily, title: &'a str) -> Terms<'a> {
        let partition = self.partitions.first().map(String::as_str);
        Terms {
            partition,
            account: self.account.as_ref().map(Name::as_str),
            args: &self.args,
            ..Terms::new(family, title)
        }
    }
}

/// The job as an adapter takes it.
fn job(mpi: &Mpi, terms: &Terms, request: &Request, folder: &Path) -> MpiJob {
    MpiJob {
        ranks: mpi.ranks,
        nodes: mpi.node_count(),
        threads: mpi.threads(),
        minutes: mpi.minutes(),
        partition: mpi.partition.as_ref().map(Name::as_str).or(terms.partition).map(String::from),
        args: request.options.clone(),
        folder: folder.to_owned(),
        is_personal: false,
    }
}
