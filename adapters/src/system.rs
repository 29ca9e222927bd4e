//! The batch systems that there are adapters for.

use serde::{Deserialize, Serialize};

use crate::command::Commands;
use crate::pbs::{self, Dialect, Pbs};
use crate::{BatchSystem, Settings, cleo, slurm, suppz};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum System {
    Slurm,
    Pbs,
    Torque,
    Cleo,
    Suppz,
}

impl System {
    pub fn open(self, settings: Settings) -> Box<dyn BatchSystem> {
        match self {
            Self::Slurm => Box::new(slurm::Slurm::new(settings)),
            Self::Pbs => Box::new(Pbs::new(Dialect::Pro, settings)),
            Self::Torque => Box::new(Pbs::new(Dialect::Torque, settings)),
            Self::Cleo => Box::new(cleo::Cleo::new(settings)),
            Self::Suppz => Box::new(suppz::Suppz::new(settings)),
        }
    }

    /// As the scavenger's file has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
            Self::Torque => "torque",
            Self::Cleo => "cleo",
            Self::Suppz => "suppz",
        }
    }

    /// Those that it cannot do without.
    pub fn commands(self) -> &'static [&'static str] {
        match self {
            Self::Slurm => &["sinfo", "squeue", "scontrol", "sbatch", "scancel"],
            Self::Pbs | Self::Torque => &["qstat", "qselect", "pbsnodes", "qsub", "qdel", "pbsdsh"],
            Self::Cleo => &["cleo-client", "tasks"],
            Self::Suppz => &["pult", "mps", "mpirun", "mcancel"],
        }
    }

    /// Those that only some sites have or need.
    pub fn optional_commands(self) -> &'static [&'static str] {
        match self {
            Self::Slurm => &["srun", "sdiag", "sacct", "sacctmgr"],
            Self::Pbs => &["pbs_rstat"],
            Self::Torque => &["showq"],
            Self::Cleo => &[],
            Self::Suppz => &["mqinfo"],
        }
    }

    /// Command lines that change nothing, and show what a poll does not.
    pub fn diagnostics(self) -> &'static [&'static str] {
        match self {
            Self::Slurm => &["sinfo --version", "sdiag"],
            Self::Pbs => &["qstat --version", "qstat -Qf", "pbs_rstat -f"],
            Self::Torque => &["qstat --version", "qstat -Qf", "showq", "showres", "showbf -S"],
            Self::Cleo => &["cleo-client -m version", "tasks -r -l -b -t -e"],
            Self::Suppz => &["mqinfo", "pult q", "pult s", "mfree", "mproc", "mninfo"],
        }
    }

    /// Of those whose commands are all here, the one that comes first on the PATH. Slurm and Cleo
    /// have commands that look like those of PBS, but not all of them.
    pub async fn detect(commands: &Commands) -> Option<Self> {
        let folders =
            Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
        let place = |system: Self| {
            let paths = system.commands().iter().map(|name| commands.find(name).ok());
            let first = paths.collect::<Option<Vec<_>>>()?.into_iter().next()?;
            Some((folders.iter().position(|folder| Some(&**folder) == first.parent()), system))
        };
        let present =
            [Self::Slurm, Self::Cleo, Self::Suppz, Self::Pbs].into_iter().filter_map(place);
        match present.min_by_key(|(place, _)| *place)?.1 {
            Self::Pbs => pbs::dialect(commands).await.ok().map(Dialect::system),
            other => Some(other),
        }
    }
}
