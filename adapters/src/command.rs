//! Runs a batch system's commands: with a time-out, a cleaned environment, bounded output and a
//! checked exit status.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::time::timeout;

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_STDOUT: u64 = 256 << 20;
const MAX_STDERR: u64 = 1 << 20;

/// All that the commands, and so the placeholders, inherit. Variables such as `SQUEUE_USERS` and
/// `SCANCEL_STATE` would silently hide jobs or spare them, and tokens must not reach a job.
pub const INHERITED: [&str; 15] = [
    "HOME",
    "USER",
    "LOGNAME",
    "PATH",
    "LD_LIBRARY_PATH",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];

/// Gives the command's standard output.
pub async fn run(
    program: &str,
    args: &[String],
    env: &[(&str, &str)],
    input: &str,
) -> Result<Vec<u8>, Error> {
    let failed = |cause: String| Error::Failed { command: program.to_owned(), cause };
    let inherited = INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(inherited).envs(env.iter().copied()).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::Missing(program.to_owned()),
        _ => failed(error.to_string()),
    })?;

    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A command that exits without reading explains itself by its status.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        Ok(())
    };
    let finish = async {
        tokio::try_join!(feed, read(stdout, MAX_STDOUT), read(stderr, MAX_STDERR), child.wait())
    };
    let ((), stdout, stderr, status) = timeout(TIMEOUT, finish)
        .await
        .map_err(|_| failed(format!("no answer in {}s", TIMEOUT.as_secs())))?
        .map_err(|error| failed(error.to_string()))?;
    if status.success() {
        return Ok(stdout);
    }
    let words = String::from_utf8_lossy(&stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    Err(failed(if words.is_empty() {
        status.to_string()
    } else {
        words.chars().take(500).collect()
    }))
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe
        && pipe.take(limit).read_to_end(&mut bytes).await? as u64 == limit
    {
        return Err(io::Error::other("it wrote too much"));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str) -> Result<Vec<u8>, Error> {
        run("sh", &["-c".into(), script.into()], &[("GIVEN", "1")], "input").await
    }

    #[tokio::test]
    async fn only_listed_variables_are_passed_on() {
        assert!(std::env::var_os("CARGO").is_some());
        assert_eq!(shell("echo \"$CARGO,$GIVEN,$(cat)\"").await.unwrap(), b",1,input\n");
    }

    #[tokio::test]
    async fn a_failure_is_never_empty_output() {
        let error = shell("echo partial; echo no controller >&2; exit 1").await.unwrap_err();
        assert_eq!(error.to_string(), "`sh` failed: no controller");
        assert!(shell("yes >&2").await.unwrap_err().to_string().contains("too much"));
        assert_eq!(run("no-such", &[], &[], "").await, Err(Error::Missing("no-such".into())));
    }
}
