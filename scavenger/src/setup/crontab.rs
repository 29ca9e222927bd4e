//! The scavenger's line in the user's crontab, or in Slurm's `scrontab`.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use gleaner_adapters::command::INHERITED;
use gleaner_worker::placeholder::LOG_VARIABLE;
use gleaner_workunits::{Digest, Invalid, invalid};

use crate::Error;
use crate::config::Config;
use crate::environment::{self, Record};
use crate::placeholder::{quote, text_of};
use crate::state::StateFolder;

/// What cron gives a line that sets none.
pub const BARE_PATH: &str = "/usr/bin:/bin";
const CRONS_UMASK: &str = "0022";
/// Debian's cron cuts longer commands short.
const MAX_LINE: usize = 990;
const MAX_TABLE: u64 = 4 << 20;
const SERVE: &str = " scavenger run ";
/// Starts the options of the line below it.
const SCRON: &str = "#SCRON --job-name=gleaner ";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Cron,
    Scrontab,
}

pub enum Task {
    /// Works for the server of the scavenger's file, or for the account's own queue.
    Serve,
    Run {
        job: PathBuf,
        out: PathBuf,
    },
}

pub struct Entry {
    pub table: Table,
    pub task: Task,
    pub binary: PathBuf,
    /// The canonical path of the scavenger's file.
    pub file: PathBuf,
    pub scron_options: Vec<String>,
}

/// Ends the line of one scavenger's file, so that several can be installed side by side.
fn mark(file: &Path) -> String {
    format!(" # gleaner {:.8}", Digest::of(file.as_os_str().as_encoded_bytes()).to_string())
}

/// Adds the line, or replaces it. Gives the line.
pub fn install(entry: &Entry, config: &Config, folder: &StateFolder) -> Result<String, Error> {
    if let Some((table, line)) = installed(&entry.file)
        && (table != entry.table || line.contains(SERVE) != matches!(entry.task, Task::Serve))
    {
        return Err(invalid!(
            "it is installed in another way; `gleaner scavenger uninstall` removes: {line}"
        )
        .into());
    }
    let record = match entry.task {
        Task::Serve => Record::InstalledScavenger,
        Task::Run { .. } => Record::InstalledRun,
    };
    let mut variables = environment(config, entry.table)?;
    variables.push((environment::VARIABLE.into(), text_of(&record.take(folder)?)?.into()));
    let line = entry.line(&folder.cron_output(), &variables)?;
    entry.table.write(&edited(&entry.table.read()?, &mark(&entry.file), Some(&line)))?;
    Ok(line)
}

/// Says whether there was a line.
pub fn uninstall(file: &Path) -> Result<bool, Invalid> {
    let Some((table, _)) = installed(file) else { return Ok(false) };
    table.write(&edited(&table.read()?, &mark(file), None))?;
    Ok(true)
}

/// Where the file's line is, and the line. A table that the user may not read has none.
pub fn installed(file: &Path) -> Option<(Table, String)> {
    Table::ALL.into_iter().find_map(|table| {
        let lines = table.read().ok()?;
        let line = lines.split(|&byte| byte == b'\n').find(|line| is_marked(line, &mark(file)))?;
        Some((table, String::from_utf8_lossy(line).into_owned()))
    })
}

/// Whether the file's line works for a server or the account's queue, and not for one run.
pub fn serves(file: &Path) -> bool {
    installed(file).is_some_and(|(_, line)| line.contains(SERVE))
}

/// The PATH of the installed line.
pub fn path(file: &Path) -> Option<String> {
    shlex::split(&installed(file)?.1)?
        .iter()
        .find_map(|word| Some(word.strip_prefix("PATH=")?.into()))
}

/// cron gives almost no environment, so the line carries what the scavenger needs of this one.
fn environment(config: &Config, table: Table) -> Result<Vec<(String, String)>, Invalid> {
    let (system, commands) = (config.scheduler, config.commands());
    let mut paths = Vec::new();
    for name in system.commands() {
        paths.push(commands.find(name).map_err(|error| invalid!("{error}"))?);
    }
    paths.extend(system.optional_commands().iter().filter_map(|name| commands.find(name).ok()));
    paths.extend(which::which(table.program()));
    let folders =
        paths.iter().filter_map(|path| path.parent()).map(|it| text_of(it).map(str::to_owned));
    let mut folders: Vec<String> = folders.collect::<Result<_, _>>()?;
    folders.extend(["/usr/local/bin", "/usr/bin", "/bin"].map(String::from));
    // In this order, each command is found where it was found now.
    let mut seen = BTreeSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    let path = folders.join(":");

    // `HOME` goes along, since a profile may change it, and the state folder may lie in it.
    let set_by_cron = ["USER", "LOGNAME", "PATH"];
    let names = INHERITED
        .into_iter()
        .chain(["XDG_STATE_HOME", LOG_VARIABLE])
        .filter(|name| !set_by_cron.contains(name));
    let carried = names.filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    Ok([("PATH".to_owned(), path)].into_iter().chain(carried).collect())
}

impl Entry {
    fn line(&self, output: &Path, environment: &[(String, String)]) -> Result<String, Invalid> {
        let word = |path: &Path| quote(text_of(path)?);
        // The results get the modes that they would get in this shell.
        let mut command = match (&self.task, umask()) {
            (Task::Run { .. }, Some(mask)) if mask != CRONS_UMASK => format!("umask {mask}; "),
            _ => String::new(),
        };
        for (name, value) in environment {
            command += &format!("{name}={} ", quote(value)?);
        }
        command += &word(&self.binary)?;
        command += &match &self.task {
            Task::Serve => SERVE.to_owned(),
            Task::Run { job, out } => {
                format!(" run {} --scavenge --installed --out {} ", word(job)?, word(out)?)
            }
        };
        // Each of scrontab's runs is a job that may have to wait, so they are few and long.
        let length = if self.table == Table::Cron { "1m" } else { "50m" };
        command +=
            &format!("--for {length} --config {} >{} 2>&1", word(&self.file)?, word(output)?);
        let options = self.scron_options.join(" ");
        if command.contains(['\n', '\\']) || command.len() > MAX_LINE || options.contains('\n') {
            return Err(invalid!(
                "cron cannot run this command, which is too long or holds a newline or backslash: {command}"
            ));
        }
        let mark = mark(&self.file);
        Ok(match self.table {
            // To cron, a bare percent sign ends the command.
            Table::Cron => format!("* * * * * {}{mark}", command.replace('%', "\\%")),
            Table::Scrontab => {
                format!("{SCRON}--time=55 --output=/dev/null {options}\n* * * * * {command}{mark}")
            }
        })
    }
}

fn umask() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim().to_owned())
}

fn is_marked(line: &[u8], mark: &str) -> bool {
    line.trim_ascii_end().ends_with(mark.as_bytes())
}

/// The user's other lines stay byte for byte.
fn edited(table: &[u8], mark: &str, line: Option<&str>) -> Vec<u8> {
    let mut others = Vec::new();
    for line in table.split_inclusive(|&byte| byte == b'\n') {
        if is_marked(line, mark) {
            others.pop_if(|above: &mut &[u8]| above.starts_with(SCRON.as_bytes()));
        } else {
            others.push(line);
        }
    }
    let mut table = others.concat();
    if table.last().is_some_and(|&byte| byte != b'\n') {
        table.push(b'\n');
    }
    table.extend(line.map(|line| format!("{line}\n")).unwrap_or_default().bytes());
    table
}

impl Table {
    pub const ALL: [Self; 2] = [Self::Cron, Self::Scrontab];

    pub fn name(self) -> &'static str {
        if self == Self::Cron { "cron" } else { "scrontab" }
    }

    fn program(self) -> &'static str {
        if self == Self::Cron { "crontab" } else { "scrontab" }
    }

    fn call(self, argument: &str, input: &[u8]) -> Result<Output, Invalid> {
        let run = || {
            let mut command = Command::new(self.program());
            // The first versions of `scrontab` take a table only from an editor.
            command.arg(argument).env("LC_ALL", "C").env("VISUAL", "tee");
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()?;
            // One that refuses says why on standard error.
            let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
            let mut stdout = Vec::new();
            // When it refuses a line, `scrontab` asks what to do for ever.
            child
                .stdout
                .take()
                .map(|pipe| pipe.take(MAX_TABLE).read_to_end(&mut stdout))
                .transpose()?;
            if stdout.len() as u64 == MAX_TABLE {
                child.kill()?;
                stdout.truncate(500);
            }
            Ok::<_, std::io::Error>(Output { stdout, ..child.wait_with_output()? })
        };
        run()
            .map_err(|error| invalid!("cannot run `{}`: {error}{}", self.program(), self.way_out()))
    }

    fn way_out(self) -> &'static str {
        if self == Self::Cron { "; on Slurm, try `--via scrontab`" } else { "" }
    }

    fn refusal(self, output: &Output) -> Invalid {
        invalid!("`{}` refused: {}{}", self.program(), words(output).trim(), self.way_out())
    }

    /// Only "no crontab" counts as empty. Any other failure taken for that would wipe the user's lines.
    fn read(self) -> Result<Vec<u8>, Invalid> {
        match self.call("-l", b"")? {
            output if output.status.success() => Ok(output.stdout),
            output if words(&output).contains("no crontab for") => Ok(Vec::new()),
            output => Err(self.refusal(&output)),
        }
    }

    fn write(self, table: &[u8]) -> Result<(), Invalid> {
        let output =
            self.call(if table.is_empty() && self == Self::Scrontab { "-r" } else { "-" }, table)?;
        if output.status.success() { Ok(()) } else { Err(self.refusal(&output)) }
    }
}

fn words(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stderr[..], &output.stdout].concat()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_line_is_kept_beside_the_users_own() {
        let config = Path::new("/home/a b/100%.toml");
        let line = |table| {
            let (binary, file, scron_options) = ("/bin/gleaner".into(), config.into(), Vec::new());
            Entry { table, task: Task::Serve, binary, file, scron_options }
                .line(Path::new("/out"), &[])
                .unwrap()
        };
        let ours = line(Table::Cron);
        assert!(ours.contains(r"--config '/home/a b/100\%.toml' >/out"), "{ours}");

        let theirs = b"# caf\xe9\n0 3 * * * backup".as_slice();
        let once = edited(theirs, &mark(config), Some(&ours));
        assert_eq!(once, [theirs, b"\n", ours.as_bytes(), b"\n"].concat());
        assert_eq!(edited(&once, &mark(config), Some(&ours)), once);
        assert_eq!(edited(&once, &mark(Path::new("/other")), None), once);
        assert_eq!(edited(&once, &mark(config), None), [theirs, b"\n"].concat());
        let with_options = edited(theirs, &mark(config), Some(&line(Table::Scrontab)));
        assert_eq!(edited(&with_options, &mark(config), None), [theirs, b"\n"].concat());
    }
}
