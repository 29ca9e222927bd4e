//! Runs a batch system's commands: with a time-out, a cleaned environment, no terminal for input,
//! bounded output and a checked exit status.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::time::timeout;

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_STDOUT: u64 = 256 << 20;
const MAX_STDERR: u64 = 1 << 20;

/// All that the commands, and so the placeholders, inherit. Variables such as `SQUEUE_USERS`,
/// `SCANCEL_STATE` and `CLEO_TASKS_OPTS` would silently hide jobs or spare them, and tokens must
/// not reach a job.
pub const INHERITED: [&str; 20] = [
    "HOME",
    "USER",
    "LOGNAME",
    "PATH",
    "LD_LIBRARY_PATH",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "PBS_CONF_FILE",
    "PBS_DEFAULT",
    "PBS_SERVER",
    "CLEO_PORT",
    "QS_PORT",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];

/// Where the commands are.
#[derive(Debug, Clone, Default)]
pub struct Commands {
    /// For those that are not to be looked for on the PATH.
    paths: BTreeMap<String, PathBuf>,
    transcript: Option<Arc<Mutex<Vec<Reply>>>>,
}

impl PartialEq for Commands {
    fn eq(&self, other: &Self) -> bool {
        self.paths == other.paths
    }
}

impl Eq for Commands {}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reply {
    pub program: String,
    pub args: Vec<String>,
    /// Absent if a signal ended it.
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

#[must_use]
pub struct Call {
    commands: Commands,
    program: String,
    args: Vec<String>,
    env: &'static [(&'static str, &'static str)],
    input: String,
    folder: Option<PathBuf>,
    is_personal: bool,
}

impl Commands {
    pub fn new(paths: BTreeMap<String, PathBuf>) -> Self {
        Self { paths, transcript: None }
    }

    /// The same, keeping every reply for [`Self::replies`].
    #[must_use]
    pub fn recorded(self) -> Self {
        Self { transcript: Some(Arc::default()), ..self }
    }

    pub fn replies(&self) -> Vec<Reply> {
        let kept =
            |all: &Arc<Mutex<Vec<_>>>| all.lock().unwrap_or_else(PoisonError::into_inner).clone();
        self.transcript.as_ref().map(kept).unwrap_or_default()
    }

    pub fn has_path(&self, program: &str) -> bool {
        self.paths.contains_key(program)
    }

    pub fn find(&self, program: &str) -> Result<PathBuf, Error> {
        match self.paths.get(program) {
            None => which::which(program).map_err(|_| Error::Missing(program.to_owned())),
            Some(path) => which::which(path).map_err(|_| {
                let path = path.display();
                Error::Misconfigured(format!("`commands.{program}`: {path} cannot be run"))
            }),
        }
    }

    /// Takes `program` from the folder of `sibling`, unless it has a path of its own.
    pub(crate) fn beside(mut self, sibling: &str, program: &str) -> Self {
        if let Ok(path) = self.find(sibling) {
            self.paths.entry(program.to_owned()).or_insert(path.with_file_name(program));
        }
        self
    }

    /// `line` is split at spaces.
    pub fn call(&self, line: &str) -> Call {
        let mut words = line.split(' ').map(str::to_owned);
        let (program, commands) = (words.next().unwrap_or_default(), self.clone());
        Call {
            commands,
            program,
            args: words.collect(),
            env: &[],
            input: String::new(),
            folder: None,
            is_personal: false,
        }
    }
}

impl Call {
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    pub fn env(self, env: &'static [(&'static str, &'static str)]) -> Self {
        Self { env, ..self }
    }

    pub fn input(self, input: String) -> Self {
        Self { input, ..self }
    }

    pub fn in_folder(self, folder: &Path) -> Self {
        Self { folder: Some(folder.to_owned()), ..self }
    }

    /// A person's own job gets all their variables, as it would from their shell, but no token.
    pub fn personal(self, is_personal: bool) -> Self {
        Self { is_personal, ..self }
    }

    /// Gives its standard output.
    pub async fn output(self) -> Result<Vec<u8>, Error> {
        self.reply().await?.accepting(&[0])
    }

    /// Leaves the exit status to the caller.
    pub async fn reply(self) -> Result<Reply, Error> {
        self.reply_in_parts(|_| {}).await
    }

    /// `take` may use up the start of a long output as it comes. The reply has the rest.
    pub async fn reply_in_parts(self, mut take: impl FnMut(&mut Vec<u8>)) -> Result<Reply, Error> {
        let failed = |cause: String| Error::Failed { command: self.program.clone(), cause };
        let inherited = std::env::vars_os().filter(|(name, _)| match self.is_personal {
            true => name != "GLEANER_TOKEN",
            false => INHERITED.iter().any(|it| it == name),
        });
        let mut command = Command::new(self.commands.find(&self.program)?);
        command.args(&self.args).env_clear().envs(inherited).envs(self.env.iter().copied());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C is for the scavenger, which then needs these commands to give its nodes back.
        command.process_group(0).kill_on_drop(true);
        // The folder in which Gleaner was started may have gone since.
        let folder = self.folder.as_deref().unwrap_or(Path::new("/"));
        command.current_dir(folder).env("PWD", folder);
        tracing::debug!(args = ?self.args, "running {}", self.program);
        let mut child = command.spawn().map_err(|error| failed(error.to_string()))?;

        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A command that exits without reading explains itself by its status.
                let _ = stdin.write_all(self.input.as_bytes()).await;
            }
            Ok(())
        };
        let keeps_all = self.commands.transcript.is_some();
        let stdout = read(stdout, MAX_STDOUT, |part| {
            if !keeps_all {
                take(part)
            }
        });
        let finish = async {
            tokio::try_join!(feed, stdout, read(stderr, MAX_STDERR, |_| {}), child.wait())
        };
        let ((), stdout, stderr, status) = timeout(TIMEOUT, finish)
            .await
            .map_err(|_| failed(format!("no answer in {}s", TIMEOUT.as_secs())))?
            .map_err(|error| failed(error.to_string()))?;
        let Self { commands, program, args, .. } = self;
        tracing::debug!("{program} ended with {status}, and printed {} bytes", stdout.len());
        tracing::trace!("{}", String::from_utf8_lossy(&stdout));
        let reply = Reply { program, args, status: status.code(), stdout, stderr };
        if let Some(transcript) = commands.transcript {
            transcript.lock().unwrap_or_else(PoisonError::into_inner).push(reply.clone());
        }
        Ok(reply)
    }
}

impl Reply {
    /// Gives its standard output, if it ended with one of these statuses.
    pub fn accepting(self, statuses: &[i32]) -> Result<Vec<u8>, Error> {
        match self.status.is_some_and(|status| statuses.contains(&status)) {
            true => Ok(self.stdout),
            false => Err(self.failure()),
        }
    }

    pub fn failure(&self) -> Error {
        // Cleo prints its errors to standard output.
        let words = if self.stderr.trim_ascii().is_empty() { &self.stdout } else { &self.stderr };
        let words = String::from_utf8_lossy(&words[..words.len().min(500)]).into_owned();
        let cause = match (words.split_whitespace().collect::<Vec<_>>().join(" "), self.status) {
            (words, _) if !words.is_empty() => words,
            (_, Some(status)) => format!("exit status {status}"),
            (_, None) => "it was killed".to_owned(),
        };
        Error::Failed { command: self.program.clone(), cause }
    }
}

async fn read(
    pipe: Option<impl AsyncRead + Unpin>,
    limit: u64,
    mut take: impl FnMut(&mut Vec<u8>),
) -> io::Result<Vec<u8>> {
    const PART: u64 = 1 << 20;
    let (Some(pipe), mut bytes) = (pipe, Vec::new()) else { return Ok(Vec::new()) };
    let mut pipe = pipe.take(limit);
    while (&mut pipe).take(PART).read_to_end(&mut bytes).await? as u64 == PART {
        take(&mut bytes);
    }
    if pipe.limit() == 0 {
        return Err(io::Error::other("it wrote too much"));
    }
    Ok(bytes)
}

/// A word for bash.
pub(crate) fn quote(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str) -> Result<Vec<u8>, Error> {
        let commands = Commands::new([("shell".into(), "/bin/sh".into())].into());
        commands
            .call("shell -c")
            .args([script])
            .env(&[("GIVEN", "1")])
            .input("input".into())
            .output()
            .await
    }

    #[tokio::test]
    async fn only_listed_variables_are_passed_on() {
        assert!(std::env::var_os("CARGO").is_some());
        assert_eq!(shell("echo \"$CARGO,$GIVEN,$(cat)\"").await.unwrap(), b",1,input\n");
    }

    #[tokio::test]
    async fn a_failure_is_never_empty_output() {
        let error = shell("echo partial; echo no controller >&2; exit 1").await.unwrap_err();
        assert_eq!(error.to_string(), "`shell` failed: no controller");
        assert!(shell("yes >&2").await.unwrap_err().to_string().contains("too much"));
        let missing = Commands::default().call("no-such").output().await;
        assert_eq!(missing, Err(Error::Missing("no-such".into())));
    }

    #[tokio::test]
    async fn a_long_output_is_taken_in_parts() {
        let (call, mut taken) = (Commands::default().call("seq 1000000"), Vec::new());
        let rest = call.reply_in_parts(|part| taken.append(part)).await.unwrap().stdout;
        assert!(!taken.is_empty() && [taken, rest].concat() == shell("seq 1000000").await.unwrap());
    }

    #[tokio::test(start_paused = true)]
    async fn a_command_that_hangs_is_given_up() {
        assert!(
            shell("exec sleep 999").await.unwrap_err().to_string().contains("no answer in 30s")
        );
    }
}
