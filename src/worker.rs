//! `gleaner worker`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use gleaner_link::client::ServerUrl;
use gleaner_link::spool::Mailbox;
use gleaner_link::{Link, Token};
use gleaner_scavenger::placeholder::PROVIDES_VARIABLE;
use gleaner_scavenger::state::StateFolder;
use gleaner_worker::election::{self, Elected};
use gleaner_worker::grant::{self, Grant};
use gleaner_worker::{Departure, Placeholder, Settings};
use gleaner_workunits::ids::{InstallationId, Name};
use gleaner_workunits::platform::Provision;
use gleaner_workunits::quantity::{Size, Span};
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
    #[command(flatten)]
    placeholder: PlaceholderOptions,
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
    let Arguments { mut machine, projects, server, token_file, provides, placeholder: options } =
        arguments;
    let placeholder = options.placeholder();
    let elected =
        options.copies.map(|_| stand_for_election(&options, &mut machine.cores)).transpose()?;
    if let Some(None) = elected {
        return Ok(());
    }

    let link = match options.spool_to.zip(placeholder.as_ref()) {
        Some((server, placeholder)) => Link::Spool(Mailbox::new(placeholder.spool.clone(), server)),
        None => Link::Direct(account::client_with(
            server,
            token_file.as_deref().map(Token::read).transpose()?,
        )?),
    };
    let provides = match std::env::var(PROVIDES_VARIABLE).ok().filter(|_| placeholder.is_some()) {
        Some(json) => serde_json::from_str(&json)?,
        None => provides.into_iter().map(|name| (name, Provision::default())).collect(),
    };
    let own = machine.settings();
    let settings = Settings {
        node: options.node.filter(|name| !name.is_empty()).unwrap_or(own.node),
        in_batch_job: own.in_batch_job || placeholder.is_some(),
        projects,
        provides,
        placeholder,
        ..own
    };
    gleaner_worker::run(settings, link, departure).await?;
    Ok(())
}
