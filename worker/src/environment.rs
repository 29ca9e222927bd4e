//! What a program finds in its environment.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gleaner_protocol::Token;

pub const PROGRESS_VARIABLE: &str = "GLEANER_PROGRESS";

pub type Variables = Vec<(String, String)>;

/// A program that saw these would take itself for the placeholder: MPI would try to spread over it.
const HIDDEN_PREFIXES: [&str; 18] = [
    "GLEANER_",
    "SLURM_",
    "SLURMD_",
    "SBATCH_",
    "SRUN_",
    "SALLOC_",
    "PBS_",
    "NCPUS",
    "CLEO_",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "PMI_",
    "PMIX_",
    "HYDRA_BOOTSTRAP",
    "I_MPI_HYDRA_BOOTSTRAP",
    "OMPI_MCA_plm_slurm",
    "PRTE_MCA_plm_slurm",
];
/// These would size a unit by the whole node. Without them, the libraries follow `OMP_NUM_THREADS`,
/// which a job or its script can then set for all, and the GPUs are those that the unit is given.
const OF_THE_NODE: [&str; 10] = [
    "OMP_THREAD_LIMIT",
    "OPENBLAS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
];
const THREAD_POOLS: [&str; 8] = [
    "OMP_NUM_THREADS",
    "JULIA_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "GOMAXPROCS",
    "PYTHON_CPU_COUNT",
    "LOKY_MAX_CPU_COUNT",
];
/// Makes the real `srun` refuse before it asks for nodes, should a script find it after all.
const NO_REAL_SRUN: (&str, &str) = (
    "SRUN_CPUS_PER_TASK",
    "in a Gleaner unit, call srun with no path and leave PATH's start alone",
);
/// How a word in a secret's name ends.
const SECRETS: [&str; 13] = [
    "AUTH",
    "COOKIE",
    "CREDENTIAL",
    "CREDENTIALS",
    "JWT",
    "KEY",
    "PASS",
    "PASSPHRASE",
    "PASSWD",
    "PASSWORD",
    "SECRET",
    "SECRETS",
    "TOKEN",
];
const HARMLESS: [&str; 7] = ["HOME", "LANG", "LANGUAGE", "LOGNAME", "PATH", "TZ", "USER"];
/// Where a program is looked for if there is no `PATH`.
const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Whether a variable describes the batch job, the node or Gleaner, and so is never passed on.
pub fn is_hidden(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    HIDDEN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || OF_THE_NODE.contains(&&*name)
}

/// The worker's environment, less its token under any name and what is hidden.
pub fn for_units(
    own: impl Iterator<Item = (OsString, OsString)>,
    token: Option<&Token>,
) -> Vec<(OsString, OsString)> {
    own.filter(|(name, value)| {
        !is_hidden(name)
            && token.is_none_or(|token| !value.to_string_lossy().contains(token.expose()))
    })
    .collect()
}

/// By its name, or as an address with a password.
pub fn is_a_secret(name: &str, value: &str) -> bool {
    let login = value.split_once("://").and_then(|(_, rest)| rest.split_once('@'));
    name.to_uppercase().split('_').any(|word| SECRETS.iter().any(|it| word.ends_with(it)))
        || login.is_some_and(|(login, _)| login.contains(':'))
}

/// The names of the variables that other people's units do not get. A person's worker keeps back all
/// but those that say where software is. A cluster's variables are set up for units, by its prologue,
/// so it keeps back only what looks like a secret.
pub fn private(own: &[(OsString, OsString)], is_a_clusters: bool) -> Vec<String> {
    let is_private = |(name, value): &(String, String)| {
        let is_a_place = value.split(':').any(|it| it.starts_with('/') && Path::new(it).exists());
        is_a_secret(name, value)
            || !(is_a_clusters
                || is_a_place
                || HARMLESS.contains(&&**name)
                || name.starts_with("LC_"))
    };
    let text = |it: &OsString| it.to_string_lossy().into_owned();
    own.iter()
        .map(|(name, value)| (text(name), text(value)))
        .filter(is_private)
        .map(|it| it.0)
        .collect()
}

/// As under `sbatch`, a script gets the fewer threads that its user's shell asks for.
pub fn threads_within(most: u32, recorded: &Variables) -> u32 {
    let asked = recorded.iter().rfind(|(name, _)| name == THREAD_POOLS[0]).map(|it| it.1.clone());
    let asked = asked.or(std::env::var(THREAD_POOLS[0]).ok()).and_then(|it| it.parse().ok());
    asked.filter(|count| (1..most).contains(count)).unwrap_or(most)
}

/// What a job's own `env` may override.
pub fn defaults(cores: u32) -> Variables {
    let pools = THREAD_POOLS.map(|name| (name.to_owned(), cores.to_string()));
    pools.into_iter().chain([(NO_REAL_SRUN.0.to_owned(), NO_REAL_SRUN.1.to_owned())]).collect()
}

/// The folder with the commands that stand in for the batch system's, first on each unit's `PATH`.
#[derive(Debug)]
pub struct StandIns(PathBuf);

impl StandIns {
    pub fn within(scratch: &Path) -> Self {
        Self(scratch.join("bin"))
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// Before each unit, since the node's cleaner may have taken them.
    pub fn provide(&self) -> io::Result<()> {
        let srun = self.0.join("srun");
        if srun.exists() {
            return Ok(());
        }
        fs::create_dir_all(&self.0)?;
        let draft = self.0.join(gleaner_workunits::random_hex(4));
        let file = File::options().write(true).create_new(true).mode(0o700).open(&draft);
        file?.write_all(include_bytes!("srun.sh"))?;
        fs::rename(draft, srun)
    }

    pub fn ahead_of(&self, path: Option<&OsStr>) -> OsString {
        OsString::from_iter([self.0.as_os_str(), ":".as_ref(), path.unwrap_or(USUAL_PATH.as_ref())])
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn secrets_and_the_batch_job_are_hidden() {
        let own =
            [("PATH", "/bin"), ("SLURM_JOB_ID", "7"), ("GLEANER_TOKEN", "x"), ("MINE", "=secret")];
        let own = own.into_iter().map(|(name, value)| (name.into(), value.into()));
        assert_eq!(
            for_units(own, Some(&Token::new("secret").unwrap())),
            [("PATH".into(), "/bin".into())]
        );
    }

    #[test]
    fn other_peoples_units_get_no_secrets() {
        let own =
            "AWS_SECRET_ACCESS_KEY=/ PGPASSWORD=a DB=pg://me:a@host NOTE=a LANG=C LIBS=/none:/usr";
        let own = own
            .split(' ')
            .flat_map(|it| it.split_once('='))
            .map(|(name, it)| (name.into(), it.into()));
        let own = Vec::from_iter(own);
        assert_eq!(private(&own, true), ["AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "DB"]);
        assert_eq!(private(&own, false), ["AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "DB", "NOTE"]);
    }

    #[test]
    fn srun_runs_one_task_and_refuses_what_would_change_the_work() {
        let srun = |line: &str| {
            let mut shell = Command::new("/bin/sh");
            let output = shell.args(["-c", include_str!("srun.sh"), "srun"]).args(line.split(' '));
            let output = output.output().unwrap();
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
        };
        for options in
            ["--", "-n1 -N 1 -c4", "--ntasks=1 --exclusive --mpi pmix --cpu-bind=cores -u"]
        {
            assert_eq!(srun(&format!("{options} echo ran -n 2")), "ran -n 2\n");
        }
        for (line, cause) in
            [("-n 4 a", "-n 4 asks"), ("--nodes=2 a", "--nodes 2"), ("-o x a", "-o is")]
        {
            assert!(srun(line).starts_with(&format!("srun: {cause}")), "{line}");
        }
    }
}
