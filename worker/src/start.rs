//! From what a worker is told to its settings, its link, and its run.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use gleaner_transport::Link;
use gleaner_transport::client::Client;
use gleaner_transport::spool::Mailbox;
use gleaner_workunits::platform::{Provision, host};
use gleaner_workunits::{Name, Size};

use crate::allocation::{self, Allocation};
use crate::boinc::folder::Folder;
use crate::confinement::ConfinementSettings;
use crate::election::{self, Elected};
use crate::placeholder::{Copies, Options, PROLOGUE_VARIABLE, PROVIDES_VARIABLE, SharedFolder};
use crate::when_idle::{self, IdleSettings};
use crate::{Error, Settings, Shutdown, boinc};

/// What a worker may use of its machine. What is absent is found out.
#[derive(Debug, Clone)]
pub struct Limits {
    pub cores: Option<u32>,
    pub memory: Option<Size>,
    pub scratch: Option<PathBuf>,
    pub grace: Duration,
}

pub struct Startup {
    pub limits: Limits,
    pub projects: Option<Vec<Name>>,
    pub provides: Vec<Name>,
    pub confinement: ConfinementSettings,
    pub idle_settings: Option<IdleSettings>,
    pub options: Options,
}

impl Limits {
    pub fn settings(&self) -> Settings {
        let mut allocation = Allocation::detect();
        allocation.cores = self.cores.unwrap_or(allocation.cores);
        allocation.memory =
            self.memory.map_or(allocation.memory, |most| most.min(allocation.memory));
        Settings {
            allocation,
            node: host(),
            scratch: self.scratch.clone().unwrap_or_else(std::env::temp_dir),
            grace: self.grace,
            projects: None,
            provides: BTreeMap::new(),
            prologue: String::new(),
            in_batch_job: allocation::in_batch_job(),
            placeholder: None,
            confinement: ConfinementSettings::default(),
            idle_settings: None,
        }
    }
}

/// `None` for a copy that had only to wait for another. Pinning is undone here, on the main thread,
/// before any other is started.
fn stand_for_election(options: &Options, cores: &mut Option<u32>) -> io::Result<Option<Elected>> {
    let tag = options.placeholder.as_ref().map_or("", Name::as_str);
    let key = format!("gleaner-{tag}-{}", options.node.as_deref().unwrap_or_default());
    let Some(mut elected) = election::elect(&key)? else { return Ok(None) };
    match (options.copies, cores) {
        (Some(Copies::PerCore), Some(cores)) => *cores = elected.gather(*cores)?,
        _ => elected.take_every_core()?,
    }
    Ok(Some(elected))
}

impl Startup {
    /// `connect` is called only by a worker that speaks to the server itself.
    pub async fn run<E: From<Error>>(
        self,
        connect: impl FnOnce() -> Result<Client, E>,
    ) -> Result<(), E> {
        let Self { mut limits, projects, provides, mut confinement, idle_settings, options } = self;
        let shutdown = Shutdown::on_signals().map_err(Error::Start)?;
        let placeholder = options.placeholder();
        let elected = options.copies.map(|_| stand_for_election(&options, &mut limits.cores));
        let elected = elected.transpose().map_err(Error::Start)?;
        if let Some(None) = elected {
            return Ok(());
        }
        if idle_settings.is_some() {
            when_idle::take_lowest_priority().map_err(Error::Priority)?;
        }

        let provides = match std::env::var(PROVIDES_VARIABLE).ok().filter(|_| placeholder.is_some())
        {
            Some(json) => serde_json::from_str(&json).map_err(|it| Error::Start(it.into()))?,
            None => provides.into_iter().map(|name| (name, Provision::default())).collect(),
        };
        confinement.secrets.extend(options.state_dir.iter().cloned().chain(options.secret));
        let own = limits.settings();
        let settings = Settings {
            node: options.node.filter(|name| !name.is_empty()).unwrap_or(own.node),
            in_batch_job: own.in_batch_job || placeholder.is_some(),
            projects,
            provides,
            prologue: std::env::var(PROLOGUE_VARIABLE).unwrap_or_default(),
            placeholder: placeholder.clone(),
            confinement,
            idle_settings,
            ..own
        };
        let link = match (placeholder, options.state_dir, options.spool_to) {
            (Some(placeholder), Some(state), _) if !options.boinc.is_empty() => {
                let root = SharedFolder(&state).boinc();
                let folders = options.boinc.iter().map(|&it| Folder::new(&root, it)).collect();
                return Ok(boinc::client::run(settings, placeholder, folders, shutdown).await?);
            }
            (Some(placeholder), _, Some(server)) => {
                Link::Spool(Mailbox::new(placeholder.spool, server))
            }
            _ => Link::Direct(connect()?),
        };
        Ok(crate::run(settings, link, shutdown).await.map(drop)?)
    }
}
