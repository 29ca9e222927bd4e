//! `gleaner submit`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use gleaner_protocol::jobs::Submitted;
use gleaner_transport::client::Client;
use gleaner_workunits::job::JobFile;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::range::Range;
use gleaner_workunits::{Name, counted, random_hex};
use serde_json::json;

use crate::terminal::{self, Printer};
use crate::{Outcome, account, progress};

#[derive(Debug, clap::Args)]
#[command(override_usage = "gleaner submit [OPTIONS] JOB.toml\n       \
                            gleaner submit [OPTIONS] --range RANGE -- PROGRAM [ARGUMENTS]...")]
pub struct Arguments {
    /// The job file
    #[arg(value_name = "JOB.toml", required_unless_present_any = ["range", "command"])]
    #[arg(conflicts_with_all = ["range", "command", "files", "outputs", "name", "project"])]
    job: Option<PathBuf>,
    /// Wait for the job to end; exits 0 only if it is done
    #[arg(long)]
    wait: bool,
    /// Check the job, and print its first commands and its number of units; needs no server
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// With no job file: a unit for each value, such as 1-100, 0-99:5 or 1,4,9-12
    #[arg(long, requires = "command")]
    range: Option<Range>,
    /// With no job file: send this file or folder to every unit
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<Pattern>,
    /// With no job file: bring these files back
    #[arg(long = "output", value_name = "GLOB")]
    outputs: Vec<Pattern>,
    /// With no job file: the job's name
    #[arg(long)]
    name: Option<String>,
    /// With no job file: its project [default: default]
    #[arg(long, value_name = "NAME")]
    project: Option<Name>,
    /// With no job file: the command, in which {index} stands for the unit's value
    #[arg(last = true, value_name = "PROGRAM")]
    command: Vec<String>,
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<Outcome> {
    let Arguments { job, wait, dry_run, range, files, outputs, name, project, command } = arguments;
    let packed = match (job, range) {
        (Some(path), _) => Packed::read(&path, None)?,
        (None, range) => {
            let job = JobFile::new(
                command,
                range.context("a command needs --range, such as --range 1-100")?,
            );
            let project = project.unwrap_or_else(Name::default_project);
            Packed::new(
                JobFile { name, project, files, outputs, ..job },
                &std::env::current_dir()?,
                None,
            )?
        }
    };
    let oversights = Vec::from_iter(packed.program_is_absent().then(|| {
        format!("{:?} is not installed here; units run only where it is", packed.spec.program())
    }));
    if dry_run {
        terminal::warn(packed.summary.warnings.iter().chain(&oversights));
        return rehearse(&packed, printer).map(|()| Outcome::Success);
    }
    let client = account::client()?;
    let submitted = client.send_job(&packed, &random_hex(16)).await?;
    terminal::warn(&oversights);
    announce(&client, submitted, wait, printer).await
}

/// Each unit's line can be tried in a shell.
fn rehearse(Packed { spec, first, summary, named, .. }: &Packed, printer: Printer) -> Result<()> {
    let (mut commands, mut env, mut lines) = (Vec::new(), Vec::new(), Vec::new());
    for (index, unit) in first {
        let (variables, mut line) = (spec.telling_variables(*index, unit), String::new());
        for (name, value) in &variables {
            line += &format!("{name}={} ", shlex::try_quote(value)?);
        }
        lines.push(line + &shlex::try_join(unit.command.iter().map(String::as_str))?);
        commands.push(&unit.command);
        env.push(variables);
    }
    lines.extend((summary.units > lines.len() as i64).then(|| "…".to_owned()));
    lines
        .extend(named.iter().map(|path| format!("{path} is sent too, since the command names it")));
    if !summary.variables.is_empty() {
        lines.push(format!("the cubes fix the variables {:?}", summary.variables));
    }
    lines.push(counted(summary.units, "unit"));
    let value = json!({ "units": summary.units, "params": summary.names, "commands": commands, "env": env });
    Ok(printer.result(&value, lines.join("\n"))?)
}

pub async fn announce(
    client: &Client,
    job: Submitted,
    wait: bool,
    printer: Printer,
) -> Result<Outcome> {
    terminal::warn(&job.warnings);
    printer.result(&json!({ "id": job.id }), job.id)?;
    if !wait {
        return Ok(Outcome::Success);
    }
    progress::follow(client, job.id, Printer { json: false }).await
}
