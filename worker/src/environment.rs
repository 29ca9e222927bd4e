//! What a program finds in its environment.

use std::ffi::{OsStr, OsString};

use gleaner_protocol::Token;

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

/// The worker's environment, less its token under any name and the batch system's variables.
pub fn for_units(
    own: impl Iterator<Item = (OsString, OsString)>,
    token: Option<&Token>,
) -> Vec<(OsString, OsString)> {
    own.filter(|(name, value)| {
        let name = name.to_string_lossy();
        !HIDDEN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            && token.is_none_or(|token| !value.to_string_lossy().contains(token.expose()))
    })
    .collect()
}

/// A person's other variables may hold their own secrets, and would make results differ.
pub fn is_for_strangers(name: &OsStr) -> bool {
    name == "PATH"
}

#[cfg(test)]
mod tests {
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
}
