//! `gleaner worker`.

use std::path::PathBuf;

use anyhow::Result;
use gleaner_transport::client::ServerUrl;
use gleaner_worker::confinement::ConfinementSettings;
use gleaner_worker::when_idle::IdleSettings;
use gleaner_worker::{Limits, Startup, placeholder};
use gleaner_workunits::times::Times;
use gleaner_workunits::{Name, Size, Span};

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
    /// Read the token from this file, also when it is replaced [default: that of `gleaner login`]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Allow an http:// address beyond this machine, to which the token travels unencrypted
    #[arg(long)]
    plain_http: bool,
    /// Also run the units that need these, which this machine has
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    provides: Vec<Name>,
    /// Let units write only their own folder, and read only the system's software; fails on a
    /// kernel with no Landlock. A volunteer's units are always isolated
    #[arg(long)]
    confine: bool,
    /// Confined units may also read this; may be repeated
    #[arg(long, value_name = "PATH", value_parser = existing)]
    readable: Vec<PathBuf>,
    /// A volunteer's units may use the network, and so reach this machine's own services
    #[arg(long)]
    allow_network: bool,
    #[command(flatten)]
    owner: OwnerOptions,
    #[command(flatten)]
    placeholder: placeholder::Options,
}

fn existing(path: &str) -> std::io::Result<PathBuf> {
    std::fs::metadata(path).and(std::path::absolute(path))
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
    fn idle_settings(self) -> Option<IdleSettings> {
        let Self { when_idle, busy_above, free_below, resume_after, window: windows } = self;
        let resume_after = resume_after.duration();
        when_idle.then_some(IdleSettings { busy_above, free_below, resume_after, windows })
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

impl Machine {
    pub fn limits(self) -> Limits {
        let Self { cores, memory, scratch, grace } = self;
        Limits { cores, memory, scratch, grace: grace.duration() }
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { machine, projects, server, token_file, provides, readable, .. } = arguments;
    let secrets = [token_file.clone(), account::login_file().ok()].into_iter().flatten().collect();
    let Arguments { confine: is_required, allow_network, plain_http, .. } = arguments;
    let confinement = ConfinementSettings { is_required, allow_network, readable, secrets };
    let (limits, idle_settings, options) =
        (machine.limits(), arguments.owner.idle_settings(), arguments.placeholder);
    let connect = || account::client_with(server, token_file.as_deref(), plain_http);
    Startup { limits, projects, provides, confinement, idle_settings, options }.run(connect).await
}
