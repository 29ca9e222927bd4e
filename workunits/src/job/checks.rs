//! What a job's types cannot say about it.

use super::{Job, Kind, StopWhen};
use crate::mpi::Mpi;
use crate::split::Split;
use crate::{Invalid, Size, Span, invalid, is_default, template};

const MAX_EARLIER_JOBS: usize = 1000;
const MAX_QUORUM: u32 = 10;

/// Whether a shell can set a variable of this name.
pub fn is_for_a_shell(name: &str) -> bool {
    name.is_ascii() && template::is_word(name) && !name.starts_with(char::is_numeric)
}

impl<F> Job<F> {
    /// An MPI job's variables are set by a shell, which takes fewer names.
    pub fn check_env(&self) -> Result<(), Invalid> {
        let is_wrong = |name: &&String| {
            name.is_empty()
                || name.contains(['=', '\0'])
                || (self.mpi.is_some() && !is_for_a_shell(name))
        };
        let wrong = self.env.keys().find(is_wrong);
        wrong.map_or(Ok(()), |name| {
            Err(invalid!(Env: "env: {name:?} cannot be the name of a variable"))
        })
    }

    pub fn check(&self) -> Result<(), Invalid> {
        if self.program().is_empty() {
            return Err(
                invalid!(Command: "`command` must name a program, as in [\"./model\", \"{{index}}\"]"
                ),
            );
        }
        self.mpi.iter().try_for_each(Mpi::check)?;
        self.own_program()?;
        self.check_templates()?;
        self.check_env()?;
        if self.name.as_ref().is_some_and(|name| name.len() > 200 || name.contains('\0')) {
            return Err(invalid!(Name: "`name` may have at most 200 bytes, and no NUL"));
        }
        let are_codes = |codes: &Vec<i32>| codes.iter().all(|code| (0..=255).contains(code));
        if self.success.as_ref().is_some_and(|codes| codes.is_empty() || !are_codes(codes)) {
            return Err(invalid!("`success` must list exit codes from 0 to 255"));
        }
        if self.stop_when == Some(StopWhen::default()) {
            return Err(invalid!("`stop_when` needs `exit_code` or `stdout`"));
        }
        if self.after.len() + self.inputs_from.len() > MAX_EARLIER_JOBS {
            return Err(invalid!("a job may wait for at most {MAX_EARLIER_JOBS} others"));
        }
        if self.needs.time_limit == Some(Span::ZERO) || self.needs.memory == Some(Size(0)) {
            return Err(invalid!("a limit of 0 would fail every unit; leave it out for none"));
        }
        let resplit_after = self.split.cubes().and_then(|cubes| cubes.resplit_after);
        if self.needs.time_limit.is_some_and(|limit| Some(limit) < resplit_after) {
            return Err(invalid!(
                "a cube would fail at `time_limit` before it is split; lower `resplit_after`"
            ));
        }
        if self.retries > 1000 {
            return Err(match self.mpi {
                Some(_) => invalid!(Restarts: "restarts: there may be at most 1000"),
                None => invalid!(Retries: "retries: there may be at most 1000"),
            });
        }
        if self.needs.cores == 0 {
            return Err(invalid!(Cores: "`needs.cores` must be at least 1"));
        }
        if self.max_running == Some(0) {
            return Err(invalid!("`max_running` must be at least 1; leave it out for no limit"));
        }
        if !self.unit_files.is_empty()
            && (matches!(self.split, Split::Open) || self.split.formula().is_some())
        {
            return Err(
                invalid!(Files: "files: with `open` or `cubes`, a path cannot hold a parameter"),
            );
        }
        self.check_in_place()?;
        self.check_quorum()?;
        self.check_checkpoint()
    }

    fn check_templates(&self) -> Result<(), Invalid> {
        match self.templates().find(|(_, text)| text.contains('\0')) {
            Some(((key, field), text)) => {
                Err(invalid!("{key}: {text:?} holds a NUL, which no program can be given")
                    .about(field))
            }
            None => Ok(()),
        }
    }

    fn check_quorum(&self) -> Result<(), Invalid> {
        if !(1..=MAX_QUORUM).contains(&self.quorum) {
            Err(invalid!("`quorum` must be from 1 to {MAX_QUORUM}"))
        } else if self.tolerance.is_some_and(|it| !it.is_sound()) {
            Err(invalid!("tolerance: `relative` must be from 0 to below 1, and `absolute` from 0"))
        } else if !self.compare_stdout && self.stop_when.iter().any(|it| it.stdout.is_some()) {
            Err(invalid!("`stop_when.stdout` needs `compare_stdout`, or a lie could end the job"))
        } else {
            Ok(())
        }
    }

    fn check_checkpoint(&self) -> Result<(), Invalid> {
        let is_for_boinc = self.kind == Kind::BoincApp;
        match &self.checkpoint {
            Some(it) if is_for_boinc && !(is_default(&it.signal) && is_default(&it.signal_to)) => {
                Err(
                    invalid!(Checkpoint: "[checkpoint]: a BOINC application is told to quit, with no `signal`"),
                )
            }
            Some(it) if it.files.is_empty() && self.outputs.is_empty() && !is_for_boinc => {
                Err(invalid!(Checkpoint: "[checkpoint] has nothing to save: list its `files`"))
            }
            Some(checkpoint) if checkpoint.copy_every < Span::from_millis(100) => {
                Err(invalid!(Checkpoint: "`checkpoint.copy_every` must be at least 100ms"))
            }
            _ => Ok(()),
        }
    }
}
