//! The scavenger's line in the user's crontab.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use gleaner_adapters::command::INHERITED;
use gleaner_adapters::slurm;
use gleaner_workunits::digest::Digest;
use gleaner_workunits::{Invalid, invalid};

use crate::script::{quote, text_of};
use crate::state::StateFolder;

/// Debian's cron cuts longer commands short.
const MAX_LINE: usize = 990;

/// Ends the line of one scavenger's file, so that several can be installed side by side.
fn mark(config: &Path) -> String {
    format!(" # gleaner {:.8}", Digest::of(config.as_os_str().as_encoded_bytes()).to_string())
}

/// Adds the line, or replaces it. `config` is the file's canonical path. Gives the line.
pub fn install(binary: &Path, config: &Path, folder: &StateFolder) -> Result<String, Invalid> {
    let line = line(binary, config, &folder.cron_output(), &environment()?)?;
    write(&edited(&read()?, &mark(config), Some(&line)))?;
    Ok(line)
}

/// Says whether there was a line.
pub fn uninstall(config: &Path) -> Result<bool, Invalid> {
    let table = read()?;
    let installed = has_mark(&table, &mark(config));
    if installed {
        write(&edited(&table, &mark(config), None))?;
    }
    Ok(installed)
}

pub fn is_installed(config: &Path) -> bool {
    read().is_ok_and(|table| has_mark(&table, &mark(config)))
}

/// cron gives almost no environment, so the line carries what the scavenger needs of this one.
fn environment() -> Result<Vec<(String, String)>, Invalid> {
    let mut folders = BTreeSet::new();
    for command in slurm::COMMANDS {
        let path = which::which(command).map_err(|_| invalid!("`{command}` is not on the PATH"))?;
        folders.extend(path.parent().map(text_of).transpose()?.map(str::to_owned));
    }
    let usual = ["/usr/local/bin", "/usr/bin", "/bin"].map(String::from);
    folders.retain(|folder| !usual.contains(folder));
    let path = folders.into_iter().chain(usual).collect::<Vec<_>>().join(":");

    let set_by_cron = ["HOME", "USER", "LOGNAME", "PATH"];
    let names =
        INHERITED.into_iter().chain(["XDG_STATE_HOME"]).filter(|name| !set_by_cron.contains(name));
    let carried = names.filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    Ok([("PATH".to_owned(), path)].into_iter().chain(carried).collect())
}

fn line(
    binary: &Path,
    config: &Path,
    output: &Path,
    environment: &[(String, String)],
) -> Result<String, Invalid> {
    let mut command = String::new();
    for (name, value) in environment {
        command += &format!("{name}={} ", quote(value)?);
    }
    let [binary_text, config_text, output] =
        [binary, config, output].map(|path| quote(text_of(path)?));
    command += &format!(
        "{} scavenger run --for 1m --config {} >{} 2>&1",
        binary_text?, config_text?, output?
    );
    if command.contains(['\n', '\\']) || command.len() > MAX_LINE {
        return Err(invalid!(
            "cron cannot run this command, which is too long or holds a newline or backslash: {command}"
        ));
    }
    // To cron, a bare percent sign ends the command.
    Ok(format!("* * * * * {}{}", command.replace('%', "\\%"), mark(config)))
}

fn is_marked(line: &[u8], mark: &str) -> bool {
    line.trim_ascii_end().ends_with(mark.as_bytes())
}

fn has_mark(table: &[u8], mark: &str) -> bool {
    table.split(|&byte| byte == b'\n').any(|line| is_marked(line, mark))
}

/// The user's other lines stay byte for byte.
fn edited(table: &[u8], mark: &str, line: Option<&str>) -> Vec<u8> {
    let others = table.split_inclusive(|&byte| byte == b'\n').filter(|line| !is_marked(line, mark));
    let mut table: Vec<u8> = others.flatten().copied().collect();
    if table.last().is_some_and(|&byte| byte != b'\n') {
        table.push(b'\n');
    }
    table.extend(line.map(|line| format!("{line}\n")).unwrap_or_default().bytes());
    table
}

fn crontab(argument: &str, input: &[u8]) -> Result<Output, Invalid> {
    let run = || {
        let mut command = Command::new("crontab");
        command.arg(argument).env("LC_ALL", "C");
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // A crontab that refuses says why on standard error.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
        child.wait_with_output()
    };
    run().map_err(|error| invalid!("cannot run `crontab`: {error}"))
}

fn refusal(output: &Output) -> Invalid {
    invalid!("`crontab` refused: {}", String::from_utf8_lossy(&output.stderr).trim())
}

/// Only "no crontab" counts as empty. Any other failure taken for that would wipe the user's lines.
fn read() -> Result<Vec<u8>, Invalid> {
    match crontab("-l", b"")? {
        output if output.status.success() => Ok(output.stdout),
        output if String::from_utf8_lossy(&output.stderr).contains("no crontab for") => {
            Ok(Vec::new())
        }
        output => Err(refusal(&output)),
    }
}

fn write(table: &[u8]) -> Result<(), Invalid> {
    let output = crontab("-", table)?;
    if output.status.success() { Ok(()) } else { Err(refusal(&output)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_line_is_kept_beside_the_users_own() {
        let config = Path::new("/home/a b/100%.toml");
        let ours = line(Path::new("/bin/gleaner"), config, Path::new("/out"), &[]).unwrap();
        assert!(ours.contains(r"--config '/home/a b/100\%.toml' >/out"), "{ours}");

        let theirs = b"# caf\xe9\n0 3 * * * backup".as_slice();
        let once = edited(theirs, &mark(config), Some(&ours));
        assert_eq!(once, [theirs, b"\n", ours.as_bytes(), b"\n"].concat());
        assert_eq!(edited(&once, &mark(config), Some(&ours)), once);
        assert_eq!(edited(&once, &mark(Path::new("/other")), None), once);
        assert_eq!(edited(&once, &mark(config), None), [theirs, b"\n"].concat());
    }
}
