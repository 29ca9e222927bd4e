//! `gleaner worker`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gleaner_scavenger::placeholder::PROVIDES_VARIABLE;
use gleaner_scavenger::state::StateFolder;
use gleaner_transport::Link;
use gleaner_transport::client::{ServerUrl, read_token};
use gleaner_transport::spool::Mailbox;
use gleaner_worker::boinc::folder::Folder;
use gleaner_worker::confinement::Wishes;
use gleaner_worker::courtesy::{self, Manners};
use gleaner_worker::election::{self, Elected};
use gleaner_worker::grant::{self, Grant};
use gleaner_worker::{Departure, Placeholder, Settings, boinc};
use gleaner_workunits::ids::{InstallationId, Name};
use gleaner_workunits::platform::Provision;
use gleaner_workunits::quantity::{Size, Span};
use gleaner_workunits::times::Times;
use tokio::time::Instant;

use crate::account;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    machine: Machine,
    /// Run only the units of these projects [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    projects: Option<Vec<Name>>,
    /// The server's address [default: that of `gleaner login`]
    #[arg(long, value_name = "URL")]
    server: Option<ServerUrl>,
    /// Read the token from this file [default: that of `gleaner login`]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Also run the units that need these, which this machine has
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    provides: Vec<Name>,
    /// Let units write only their own folder, and read only the system's software, as a
    /// volunteer's always do; fails on a kernel with no Landlock
    #[arg(long)]
    confine: bool,
    /// Confined units may also read this; may be repeated
    #[arg(long, value_name = "PATH", value_parser = existing)]
    readable: Vec<PathBuf>,
    #[command(flatten)]
    owner: OwnerOptions,
    #[command(flatten)]
    placeholder: PlaceholderOptions,
}

fn existing(path: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(path)
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "On a machine that somebody uses")]
struct OwnerOptions {
    /// Run at the lowest priority, and make way when the processor or memory is needed
    #[arg(long)]
    when_idle: bool,
    /// Pause units while other programs use more than this much of the processors
    #[arg(long, value_name = "PERCENT", default_value = "25", requires = "when_idle",
          value_parser = clap::value_parser!(u8).range(1..=100))]
    busy_above: u8,
    /// Give units back while less than this much of the memory is free
    #[arg(long, value_name = "PERCENT", default_value = "10", requires = "when_idle",
          value_parser = clap::value_parser!(u8).range(0..=50))]
    free_below: u8,
    /// Go on when the machine has been idle for this long
    #[arg(long, value_name = "DURATION", default_value = "30s", requires = "when_idle")]
    resume_after: Span,
    /// Run only at these times, as in a crontab: "* 20-23,0-7 * * *"; may be repeated
    #[arg(long, value_name = "TIMES", requires = "when_idle")]
    window: Vec<Times>,
}

impl OwnerOptions {
    fn manners(self) -> Option<Manners> {
        let Self { when_idle, busy_above, free_below, resume_after, window: windows } = self;
        let resume_after = resume_after.duration();
        when_idle.then_some(Manners { busy_above, free_below, resume_after, windows })
    }
}

/// What a worker may use of this machine.
#[derive(Debug, clap::Args)]
pub struct Machine {
    /// How many cores to use [default: all that this process was granted]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    cores: Option<u32>,
    /// Offer at most this much memory
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Where units get their folders [default: TMPDIR, or /tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// How long a program has to save and exit when the worker is stopped
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    grace: Span,
}

/// How the scavenger starts a worker. These are internal.
#[derive(Debug, clap::Args)]
struct PlaceholderOptions {
    #[arg(long, hide = true, requires_all = ["state_dir", "work_for", "longest"])]
    placeholder: Option<Name>,
    #[arg(long, hide = true)]
    node: Option<String>,
    /// The installation of the server that the spool leads to.
    #[arg(long, hide = true, requires = "placeholder")]
    spool_to: Option<InstallationId>,
    #[arg(long, hide = true)]
    stop_file: Option<PathBuf>,
    #[arg(long, hide = true, requires_all = ["placeholder", "node", "cores"])]
    copies: Option<Copies>,
    #[arg(long, hide = true)]
    state_dir: Option<PathBuf>,
    #[arg(long, hide = true)]
    work_for: Option<Span>,
    #[arg(long, hide = true)]
    longest: Option<Span>,
    #[arg(long, hide = true, default_value = "3min")]
    heartbeat_timeout: Span,
    /// The folders of BOINC clients, one of which is run in place of units.
    #[arg(long, hide = true, value_delimiter = ',', requires = "placeholder")]
    boinc: Vec<u32>,
    /// A file that confined programs must not read.
    #[arg(long, hide = true)]
    secret: Vec<PathBuf>,
    /// How much of `work_for` the prologue took.
    #[arg(long, hide = true, default_value = "0s")]
    late: Span,
}

/// How many copies of the worker an MPI launcher starts on the node.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Copies {
    Any,
    PerCore,
}

impl Machine {
    pub fn settings(&self) -> Settings {
        let mut grant = Grant::detect();
        grant.cores = self.cores.unwrap_or(grant.cores);
        grant.memory = self.memory.map_or(grant.memory, |most| most.min(grant.memory));
        Settings {
            grant,
            node: gleaner_scavenger::host(),
            scratch: self.scratch.clone().unwrap_or_else(std::env::temp_dir),
            grace: self.grace.duration(),
            projects: None,
            provides: BTreeMap::new(),
            in_batch_job: grant::in_batch_job(),
            placeholder: None,
            confinement: Wishes::default(),
            manners: None,
        }
    }
}

impl PlaceholderOptions {
    fn placeholder(&self) -> Option<Placeholder> {
        let folder = StateFolder::at(self.state_dir.as_ref()?);
        Some(Placeholder {
            tag: self.placeholder.clone()?,
            deadline: Instant::now()
                + self.work_for?.duration().saturating_sub(self.late.duration()),
            longest: self.longest?.duration(),
            spool: folder.spool(),
            heartbeat: folder.heartbeat(),
            heartbeat_timeout: self.heartbeat_timeout.duration(),
            stop_file: self.stop_file.clone(),
        })
    }
}

/// `None` for a copy that had only to wait for another. Pinning is undone here, on the main thread,
/// before any other is started.
fn stand_for_election(
    options: &PlaceholderOptions,
    cores: &mut Option<u32>,
) -> Result<Option<Elected>> {
    let tag = options.placeholder.as_ref().map_or("", Name::as_str);
    let key = format!("gleaner-{tag}-{}", options.node.as_deref().unwrap_or_default());
    let Some(mut elected) = election::elect(&key)? else { return Ok(None) };
    match (options.copies, cores) {
        (Some(Copies::PerCore), Some(cores)) => *cores = elected.gather(*cores)?,
        _ => elected.take_every_core()?,
    }
    Ok(Some(elected))
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let departure = Departure::on_signals()?;
    let Arguments { mut machine, server, token_file, placeholder: options, .. } = arguments;
    let placeholder = options.placeholder();
    let elected =
        options.copies.map(|_| stand_for_election(&options, &mut machine.cores)).transpose()?;
    if let Some(None) = elected {
        return Ok(());
    }
    let manners = arguments.owner.manners();
    if manners.is_some() {
        courtesy::take_lowest_priority().context("cannot lower the worker's priority")?;
    }

    let provides = match std::env::var(PROVIDES_VARIABLE).ok().filter(|_| placeholder.is_some()) {
        Some(json) => serde_json::from_str(&json)?,
        None => arguments.provides.into_iter().map(|name| (name, Provision::default())).collect(),
    };
    let secrets = [token_file.clone(), options.state_dir.clone(), account::login_file().ok()];
    let secrets = secrets.into_iter().flatten().chain(options.secret).collect();
    let own = machine.settings();
    let settings = Settings {
        node: options.node.filter(|name| !name.is_empty()).unwrap_or(own.node),
        in_batch_job: own.in_batch_job || placeholder.is_some(),
        projects: arguments.projects,
        provides,
        placeholder: placeholder.clone(),
        confinement: Wishes {
            is_required: arguments.confine,
            readable: arguments.readable,
            secrets,
        },
        manners,
        ..own
    };

    let link = match (placeholder, options.state_dir, options.spool_to) {
        (Some(placeholder), Some(state), _) if !options.boinc.is_empty() => {
            let root = StateFolder::at(&state).boinc();
            let folders = options.boinc.iter().map(|&number| Folder::new(&root, number)).collect();
            return Ok(boinc::client::run(settings, placeholder, folders, departure).await?);
        }
        (Some(placeholder), _, Some(server)) => {
            Link::Spool(Mailbox::new(placeholder.spool, server))
        }
        _ => Link::Direct(account::client_with(
            server,
            token_file.as_deref().map(read_token).transpose()?,
        )?),
    };
    gleaner_worker::run(settings, link, departure).await?;
    Ok(())
}
