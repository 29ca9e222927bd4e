//! The scavenger's file, and the limits that the site's own file puts on it.

mod fallback;
mod site;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gleaner_adapters::command::Commands;
use gleaner_adapters::{Abilities, System};
use gleaner_policy::{Budget, Settings, Window};
use gleaner_transport::client::{Client, Credential, ServerUrl};
use gleaner_workunits::platform::{Platform, Provision};
use gleaner_workunits::{Invalid, Name, Span, invalid, toml_file};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error as _, MapAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

pub use self::site::Site;
use crate::placeholder::text_of;
use crate::state::StateFolder;
use crate::{Error, boinc, environment, mpi};

/// Beyond `grace`: 2 s for the worker to go, and some slack before the batch system's own limit.
const LEAVING_TIME: Duration = Duration::from_secs(5);
/// Beyond `grace`: 2 s for the worker to go, and the time that it takes to see its stop file.
const ASKING_TIME: Duration = Duration::from_millis(2500);

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Without these three, it works for the account's own queue or for one run.
    pub server: Option<ServerUrl>,
    pub token_file: Option<PathBuf>,
    #[serde(default)]
    pub projects: Vec<Name>,
    #[serde(default)]
    pub plain_http: bool,
    pub scheduler: System,
    #[serde(deserialize_with = "budget")]
    pub budget: Option<Budget>,
    #[serde(default)]
    pub state_dir: PathBuf,
    pub scratch: Option<PathBuf>,
    #[serde(default)]
    pub link: Link,
    #[serde(default)]
    pub confine: bool,
    /// What confined programs may read beside the system's software.
    #[serde(default)]
    pub readable: Vec<PathBuf>,
    #[serde(default = "seconds::<5>")]
    pub poll: Span,
    #[serde(default = "default_placeholder_time")]
    pub placeholder_time: Span,
    pub max_placeholder_time: Option<Span>,
    #[serde(default = "seconds::<5>")]
    pub grace: Span,
    #[serde(default = "default_patience")]
    pub patience: Span,
    #[serde(default = "seconds::<180>")]
    pub heartbeat_timeout: Span,
    #[serde(default = "default_caution")]
    pub caution: u8,
    pub max_nodes: Option<u32>,
    #[serde(default = "default_max_jobs")]
    pub max_jobs: u32,
    #[serde(default)]
    pub keep_free: u32,
    #[serde(default)]
    pub share_nodes: bool,
    #[serde(default)]
    pub risk_preemption: bool,
    #[serde(default)]
    pub keep_awake: bool,
    #[serde(default)]
    pub windows: Vec<Window>,
    #[serde(default)]
    pub submit: Submit,
    #[serde(default)]
    pub mpi: mpi::Settings,
    pub boinc: Option<boinc::Settings>,
    #[serde(default)]
    pub provides: BTreeMap<Name, Provision>,
    /// The paths of the batch system's commands that are not on the PATH.
    #[serde(default)]
    pub commands: BTreeMap<String, PathBuf>,
    #[serde(skip)]
    pub site: Site,
    #[serde(skip)]
    pub own_server: Option<OwnServer>,
    /// A file with the variables that placeholders start with.
    #[serde(skip)]
    pub environment: Option<PathBuf>,
    /// The file that these settings are from.
    #[serde(skip)]
    pub file: PathBuf,
    /// What is wrong with that file now, if these are the last settings that worked.
    #[serde(skip)]
    pub fault: Option<String>,
}

/// Leads to a server that is a folder of this account's.
#[derive(Debug, Clone)]
pub struct OwnServer(Client);

/// It is no setting, so it never counts as a change.
impl PartialEq for OwnServer {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

fn seconds<const COUNT: u64>() -> Span {
    Span::from_secs(COUNT)
}

fn default_caution() -> u8 {
    gleaner_policy::DEFAULT_CAUTION
}

fn default_max_jobs() -> u32 {
    Settings::default().max_jobs
}

fn default_patience() -> Span {
    Settings::default().patience.into()
}

fn default_placeholder_time() -> Span {
    Settings::default().placeholder_time.into()
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    #[default]
    Direct,
    Spool,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Submit {
    pub partitions: Vec<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub args: Vec<String>,
    pub prologue: String,
}

/// Written by hand so that a mistake inside the table keeps its own message.
fn budget<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Budget>, D::Error> {
    struct Either;
    impl<'de> Visitor<'de> for Either {
        type Value = Option<Budget>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("\"unlimited\" or { core_hours = 50000, per = \"month\" }")
        }

        fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Self::Value, E> {
            if text == "unlimited" {
                Ok(None)
            } else {
                Err(E::invalid_value(Unexpected::Str(text), &self))
            }
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
            let budget = Budget::deserialize(MapAccessDeserializer::new(table))?;
            if budget.core_hours >= 0.0 {
                Ok(Some(budget))
            } else {
                Err(A::Error::custom("`core_hours` must be a number from 0"))
            }
        }
    }
    deserializer.deserialize_any(Either)
}

/// `$XDG_…_HOME/gleaner`, or its default under the home folder.
pub fn xdg_folder(variable: &str, default: &str) -> Result<PathBuf, Invalid> {
    let given = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = given.or_else(|| Some(std::env::home_dir()?.join(default)));
    Ok(base.ok_or_else(|| invalid!("neither {variable} nor HOME is set"))?.join("gleaner"))
}

impl Config {
    pub fn default_path() -> Result<PathBuf, Invalid> {
        Ok(xdg_folder("XDG_CONFIG_HOME", ".config")?.join("scavenger.toml"))
    }

    /// For a scavenger that is to run. A token shows that a server was meant.
    pub fn load(path: &Path) -> Result<Self, Invalid> {
        let config = Self::load_alone(path)?;
        if config.server.is_some() || (config.token_file.is_some() && config.boinc.is_none()) {
            config.access().map_err(|error| error.within(path.display()))?;
        }
        Ok(config)
    }

    /// The keys that name a server may be absent.
    pub fn load_alone(path: &Path) -> Result<Self, Invalid> {
        if !path.exists() {
            return Err(invalid!(
                "there is no {}; `gleaner scavenger init` writes one",
                path.display()
            ));
        }
        Self::load_within(path, Site::load())
    }

    pub fn load_within(path: &Path, site: Site) -> Result<Self, Invalid> {
        let mut config = toml_file::read::<Self>(path)?
            .within(site)
            .checked()
            .map_err(|error| error.within(path.display()))?;

        let file = path.canonicalize().map_err(|error| invalid!("{}: {error}", path.display()))?;
        let resolve = |path: &Path| match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => file.with_file_name("").join(path),
        };
        config.token_file = config.token_file.as_deref().map(resolve);
        config.commands.values_mut().for_each(|path| *path = resolve(path));
        config.scratch = config.scratch.as_deref().map(resolve);
        config.readable.iter_mut().for_each(|path| *path = resolve(path));
        config.boinc.iter_mut().for_each(|boinc| boinc.resolve_paths(resolve));
        config.state_dir = match config.state_dir.as_os_str().is_empty() {
            true => xdg_folder("XDG_STATE_HOME", ".local/state")?.join("scavenger"),
            false => resolve(&config.state_dir),
        };
        Ok(Self {
            file,
            environment: std::env::var_os(environment::VARIABLE).map(Into::into),
            ..config
        })
    }

    /// Holds the settings to the site's.
    #[must_use]
    pub fn within(mut self, site: Site) -> Self {
        self.poll = self.poll.max(site.min_poll);
        self.max_nodes = self.max_nodes.into_iter().chain(site.max_nodes).min();
        self.heartbeat_timeout = self.heartbeat_timeout.max((site.min_poll.duration() * 3).into());
        self.share_nodes &= site.share_nodes != Some(false);
        self.site = site;
        self
    }

    fn checked(self) -> Result<Self, Invalid> {
        self.check_for_variables()?;
        self.mpi.check()?;
        self.boinc.iter().try_for_each(boinc::Settings::check)?;

        let Self { poll, placeholder_time, grace, heartbeat_timeout, .. } = self;
        let start_up = Settings::default().start_up;
        let known = [self.scheduler.commands(), self.scheduler.optional_commands()].concat();
        if let Some(name) = self.commands.keys().find(|name| !known.contains(&name.as_str())) {
            Err(invalid!("commands: `{name}` is not one of: {}", known.join(", ")))
        } else if self.caution > gleaner_policy::MAX_CAUTION {
            Err(invalid!("`caution` goes from 0 to {}", gleaner_policy::MAX_CAUTION))
        } else if self.share_nodes && ![System::Slurm, System::Pbs].contains(&self.scheduler) {
            Err(invalid!("`share_nodes` works only with the schedulers \"slurm\" and \"pbs\""))
        } else if poll < Span::from_millis(200) {
            Err(invalid!("`poll` must be at least 200ms"))
        } else if heartbeat_timeout.duration() < poll.duration() * 3 {
            Err(invalid!(
                "`heartbeat_timeout` ({heartbeat_timeout}) must be at least three times `poll` ({poll})"
            ))
        } else if gleaner_policy::whole_minutes(placeholder_time.duration())
            < self.margin() + start_up
        {
            Err(invalid!(
                "`placeholder_time` ({placeholder_time}) leaves no time to work: it is cut to whole \
                 minutes, and must cover `grace` ({grace}) and {} more",
                Span::from(LEAVING_TIME + start_up)
            ))
        } else if self.max_placeholder_time() < placeholder_time {
            Err(invalid!("`max_placeholder_time` is shorter than `placeholder_time`"))
        } else {
            Ok(self)
        }
    }

    /// None is expanded: cron and the nodes would each give it another value, or none.
    fn check_for_variables(&self) -> Result<(), Invalid> {
        let paths = [&self.state_dir].into_iter().chain(&self.token_file).chain(&self.scratch);
        let paths =
            paths.chain(&self.readable).chain(self.commands.values()).chain(self.key_files());
        let mut paths = paths.chain(self.boinc.iter().map(|boinc| &boinc.client));
        if let Some(path) = paths.find(|path| path.to_string_lossy().contains('$')) {
            return Err(invalid!(
                "no variable is expanded in {path:?}; write the path in full, or ~/ for your home"
            ));
        }
        let is_for_a_shell = |value: &str| {
            value.split(':').any(|it| it.starts_with(['$', '~']) || it.contains("/$"))
        };
        match self.provides.values().flat_map(|it| &it.env).find(|(_, value)| is_for_a_shell(value))
        {
            Some((name, value)) => Err(invalid!(
                "provides: no shell reads {value:?} in `env`; write it in full, or put `export {name}=…` into `setup`"
            )),
            None => Ok(()),
        }
    }

    fn max_placeholder_time(&self) -> Span {
        let default = self.placeholder_time.max(Settings::default().max_placeholder_time.into());
        self.max_placeholder_time.unwrap_or(default)
    }

    /// How long before its time limit a worker begins to leave.
    pub fn margin(&self) -> Duration {
        self.grace.duration() + LEAVING_TIME
    }

    /// The server, and the file with the token for it.
    pub fn access(&self) -> Result<(&ServerUrl, &Path), Invalid> {
        let missing = |key| invalid!("the key `{key}` is missing");
        let server = self.server.as_ref().ok_or_else(|| missing("server"))?;
        let token_file = self.token_file.as_deref().ok_or_else(|| missing("token_file"))?;
        if self.projects.is_empty() {
            return Err(invalid!("`projects` must name at least one project, such as \"default\""));
        }
        Ok((server, token_file))
    }

    /// The same, as the names and values of a command's options.
    pub fn access_options(&self) -> Result<[(&'static str, String); 2], Invalid> {
        let (server, token_file) = self.access()?;
        Ok([("server", server.to_string()), ("token-file", text_of(token_file)?.to_owned())])
    }

    /// In place of any server that the file names. Compute nodes reach it through the spool.
    #[must_use]
    pub fn working_for(self, own: Client) -> Self {
        let (own_server, projects) = (Some(OwnServer(own)), vec![Name::default_project()]);
        Self { own_server, projects, server: None, link: Link::Spool, ..self }
    }

    pub fn client(&self) -> Result<Client, Error> {
        if let Some(OwnServer(client)) = &self.own_server {
            return Ok(client.clone());
        }
        let (server, token_file) = self.access()?;
        Ok(Client::allowing(server.clone(), Credential::from_file(token_file)?, self.plain_http)?)
    }

    pub fn check_boinc_keys(&self) -> Result<(), Invalid> {
        self.boinc.iter().try_for_each(|boinc| boinc.client_config().map(drop))
    }

    pub fn key_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.boinc.iter().flat_map(|boinc| &boinc.projects).map(|project| &project.key_file)
    }

    pub fn commands(&self) -> Commands {
        Commands::new(self.commands.clone().into_iter().chain(self.site.commands.clone()).collect())
    }

    pub fn platform(&self) -> Platform {
        Platform::here(self.provides.keys().cloned())
    }

    /// How long before a cancel a placeholder is asked to leave, where that is needed.
    pub fn notice(&self, abilities: Abilities, has_helpers_to_spare: bool) -> Option<Duration> {
        (!abilities.cancels_gently || has_helpers_to_spare)
            .then(|| self.grace.duration() + ASKING_TIME)
    }

    /// Why it takes no nodes and no new MPI jobs, if that is so.
    pub fn off(&self, folder: &StateFolder) -> Option<String> {
        let fault = self.fault.as_ref().map(|fault| format!("its file has a mistake: {fault}"));
        let stopped = || folder.is_stopped().then(|| "the scavenger is stopped".to_owned());
        self.site.off().or(fault).or_else(stopped)
    }

    pub fn policy(&self, folder: &StateFolder, abilities: Abilities) -> Settings {
        Settings {
            tag_prefix: folder.tag_prefix(),
            notice: self.notice(abilities, false),
            off: self.off(folder),
            poll: self.poll.duration(),
            placeholder_time: self.placeholder_time.duration(),
            max_placeholder_time: self.max_placeholder_time().duration(),
            margin: self.margin(),
            caution: self.caution,
            patience: self.patience.duration(),
            max_nodes: self.max_nodes,
            max_jobs: self.max_jobs,
            keep_free: self.keep_free,
            windows: self.windows.clone(),
            budget: self.budget,
            boinc_weight: self.boinc.as_ref().map_or(0.0, |boinc| boinc.weight),
            ..Settings::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(rest: &str, site: &str) -> Result<Config, Invalid> {
        let required =
            "server = 'http://a'\ntoken_file = 't'\nprojects = ['default']\nscheduler = 'slurm'";
        toml_file::parse::<Config>(&format!("{required}\n{rest}"))?
            .within(toml_file::parse(site)?)
            .checked()
    }

    #[test]
    fn mistakes_are_named() {
        let cases = [
            ("", "`budget` is missing"),
            ("budget = 'lots'", "\"unlimited\""),
            ("budget = { core_hour = 5, per = 'day' }", "nearest known key is `core_hours`"),
            ("budget = 'unlimited'\npol = '1s'", "line 6: unknown key `pol`"),
            (
                "budget = 'unlimited'\n[submit]\nmax_jobs = 3",
                "line 7: the key `max_jobs` belongs above",
            ),
            ("budget = 'unlimited'\n[boinc]", "[boinc] needs `projects"),
            (
                "budget = 'unlimited'\nboinc.projects = [{ url = 'a.org', key_file = 'k' }]",
                "https://",
            ),
            ("budget = 'unlimited'\nstate_dir = '$HOME/state'", "~/ for your home"),
            ("budget = 'unlimited'\nprovides.a.env.PATH = '/a:$PATH'", "`export PATH=…`"),
            ("budget = 'unlimited'\ngrace = 5", "\"90s\""),
            ("budget = 'unlimited'\ngrace = '2min'\nplaceholder_time = '2min'", "no time to work"),
        ];
        for (rest, cause) in cases {
            let error = config(rest, "").unwrap_err().0;
            assert!(error.contains(cause), "{rest}: {error}");
        }
    }

    #[test]
    fn the_site_has_the_last_word() {
        let site = "enabled = false\nmin_poll = '30s'\nmax_nodes = 4\nshare_nodes = false";
        let config = config(
            "budget = { core_hours = 5, per = 'month' }\nmax_nodes = 64\nshare_nodes = true",
            site,
        )
        .unwrap();
        assert!(!config.share_nodes);
        assert_eq!((config.poll, config.max_nodes), (Span::from_secs(30), Some(4)));
        let folder = StateFolder::at(Path::new("/nowhere"));
        let abilities = crate::batch_system(&config, &folder).abilities();
        assert!(config.policy(&folder, abilities).off.is_some());
    }
}
