//! Runs the stock client on a placeholder's node, in a data folder that the scavenger has lent.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use gleaner_transport::blocking;
use gleaner_workunits::job::{SignalTarget, StopSignal};
use gleaner_workunits::output::Streams;
use gleaner_workunits::{Name, durable};
use tokio::time::{Instant, sleep, timeout_at};

use super::{element, settings};
use crate::boinc::folder::{ClientConfig, ClientStatus, Folder};
use crate::keeper::{Keeper, KeeperCommand, Launch, Notice, ProcessTree, Termination};
use crate::placeholder::Placeholder;
use crate::{CLEAN_UP, Cause, Error, Settings, Shutdown, environment};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const STOP_ROUND: Duration = Duration::from_millis(100);
/// A client that dies sooner has done no work, whatever tasks its folder has.
const START_UP: Duration = Duration::from_secs(10);
/// How many times `idle_time` it is kept for tasks that only wait for the network.
const TRANSFER_PATIENCE: u32 = 5;

/// Each node of the placeholder claims one of `folders`.
pub async fn run(
    mut settings: Settings,
    placeholder: Placeholder,
    folders: Vec<Folder>,
    shutdown: Shutdown,
) -> Result<(), Error> {
    let (tag, cores) = (placeholder.tag.clone(), settings.allocation.cores);
    tokio::spawn(shutdown.clone().watch(placeholder));
    let (folder, client_config, status) = tokio::select! {
        claimed = blocking(move || claim(folders, tag, cores)) => claimed.map_err(Error::Boinc)?,
        _ = shutdown.begun() => return Ok(()),
    };
    settings
        .confinement
        .readable
        .extend(client_config.client.is_absolute().then(|| client_config.client.clone()));
    let environment = environment::for_units(std::env::vars_os(), None);
    let withheld = environment::private(&environment, true);
    let (_scratch, confinement, keepers) = settings.set_up(false, environment).await?;
    let confinement = confinement.map(|it| it.with_folders(&[&folder.data()], true));
    let keeper = keepers.take().await.map_err(Error::Keeper)?;
    tracing::info!("running BOINC on {} in {}", settings.node, folder.data().display());

    let program = client_config.client.to_string_lossy().into_owned();
    let launch = Launch {
        command: [program].into_iter().chain(settings::OPTIONS.map(String::from)).collect(),
        env: Vec::new(),
        withheld,
        folder: folder.data().to_string_lossy().into_owned(),
        // Its tasks inherit this, so that no batch system ends one in the middle of a checkpoint.
        ignore_term: true,
        confinement,
        stdout: None,
        deadline: None,
    };
    let began = Instant::now();
    let mut client = Client { keeper, folder, client_config, status, began, busy_at: began };
    let outcome = client.run(launch, &shutdown, settings.grace).await;
    drop(client);
    // Past that time the keeper finishes by itself.
    let _ = timeout_at(Instant::now() + CLEAN_UP / 2, keepers.dismiss()).await;
    outcome.map_err(Error::Boinc)
}

fn claim(
    folders: Vec<Folder>,
    tag: Name,
    cores: u32,
) -> io::Result<(Folder, ClientConfig, ClientStatus)> {
    for folder in folders {
        if let Some(client_config) = folder.claim(&tag)? {
            write_settings(&folder.data(), &client_config, cores)?;
            let status = ClientStatus { tag: Some(tag), worked: false, ..folder.status() };
            return Ok((folder, client_config, status));
        }
    }
    Err(io::Error::other("none of the folders that it was lent is free"))
}

fn write_settings(data: &Path, client_config: &ClientConfig, cores: u32) -> io::Result<()> {
    durable::private_folder(data)?;
    durable::write(&data.join("cc_config.xml"), settings::configuration(client_config, cores))?;
    durable::write(&data.join("global_prefs_override.xml"), settings::preferences(client_config))?;
    let accounts = Vec::from_iter(client_config.projects.iter().map(settings::account));
    for (name, text) in &accounts {
        // The client adds the project's preferences to it.
        let old = fs::read_to_string(data.join(name)).unwrap_or_default();
        if ["master_url", "authenticator"].iter().any(|it| element(&old, it) != element(text, it)) {
            durable::write(&data.join(name), text)?;
        }
    }
    for name in fs::read_dir(data)?.flatten().filter_map(|it| it.file_name().into_string().ok()) {
        if name.starts_with(settings::ACCOUNT_PREFIX) && accounts.iter().all(|it| it.0 != name) {
            durable::remove(&data.join(name))?;
        }
    }
    Ok(())
}

struct Client {
    keeper: Keeper,
    folder: Folder,
    client_config: ClientConfig,
    status: ClientStatus,
    began: Instant,
    /// When it last had a task to run.
    busy_at: Instant,
}

impl Client {
    async fn run(
        &mut self,
        launch: Launch,
        shutdown: &Shutdown,
        grace: Duration,
    ) -> io::Result<()> {
        self.keeper.send(&KeeperCommand::Launch(vec![launch])).await?;
        // A shared file system that hangs must not hold up a yield.
        let ended = tokio::select! {
            biased;
            _ = shutdown.begun() => None,
            ended = self.follow(shutdown) => Some(ended?),
        };
        let termination = match ended {
            Some(termination) => termination,
            None => self.stop(shutdown.begun().await.at + grace).await?,
        };
        self.status.cpu = (self.status.cpu.duration() + termination.cpu.duration()).into();
        let text = termination.streams.stdout.text() + &termination.streams.stderr.text();
        let _ = timeout_at(Instant::now() + CLEAN_UP / 2, self.publish(termination.streams)).await;
        if shutdown.has_begun() {
            return Ok(());
        }
        let words = text.lines().last().unwrap_or_default();
        Err(io::Error::other(format!("the client ended by itself: {words}")))
    }

    /// Returns only if the client ends.
    async fn follow(&mut self, shutdown: &Shutdown) -> io::Result<Termination> {
        loop {
            self.keeper.send(&KeeperCommand::Peek).await?;
            match self.keeper.notice().await? {
                Notice::Gone(termination) => return Ok(termination),
                Notice::MainExited => return self.stop(Instant::now()).await,
                Notice::NotStarted { message, .. } => {
                    let client = self.client_config.client.display();
                    return Err(io::Error::other(format!(
                        "cannot start {client}: {message}; see `boinc.client`"
                    )));
                }
                Notice::Still(_) | Notice::Isolated(_) | Notice::Withdrawn => {}
                Notice::Latest(streams) => {
                    let published = self.publish(streams).await;
                    if let Some(cause) = self.why_leave(published) {
                        shutdown.begin(cause);
                    }
                }
            }
            sleep(LOOK_EVERY).await;
        }
    }

    fn why_leave(&mut self, published: io::Result<()>) -> Option<Cause> {
        let tasks = self.status.tasks;
        if tasks.ready > 0 {
            self.busy_at = Instant::now();
        }
        let patience = if tasks.held > 0 { TRANSFER_PATIENCE } else { 1 };
        match published {
            Err(error) => Some(Cause::TurnedAway(format!("cannot use its folder: {error}"))),
            Ok(()) => (self.busy_at.elapsed() > self.client_config.idle_time.duration() * patience)
                .then(|| {
                    Cause::TurnedAway(format!(
                        "it has no task; {} says why",
                        self.folder.log().display()
                    ))
                }),
        }
    }

    /// Tells the scavenger of the tasks, and keeps the end of the client's log.
    async fn publish(&mut self, Streams { stdout, stderr }: Streams) -> io::Result<()> {
        let (folder, mut status) = (self.folder.clone(), self.status.clone());
        let is_up = self.began.elapsed() > START_UP;
        let published = blocking(move || {
            // For a moment the client has no file under this name.
            if let Ok(state) = fs::read(folder.data().join("client_state.xml")) {
                status.tasks = settings::tasks(&String::from_utf8_lossy(&state));
            }
            status.worked |= is_up && status.tasks.ready > 0;
            folder.publish(&status, &[stdout.after(0), stderr.after(0)].concat())?;
            Ok(status)
        });
        published.await.map(|status| self.status = status)
    }

    /// The client tells its tasks to quit, which they do between checkpoints. It would then take
    /// seconds to notice that they have, so it is killed.
    async fn stop(&mut self, kill_at: Instant) -> io::Result<Termination> {
        self.keeper
            .send(&KeeperCommand::Ask { signal: StopSignal::Int, target: SignalTarget::Main })
            .await?;
        while Instant::now() < kill_at && ProcessTree::scan().living_below(self.keeper.pid) > 1 {
            sleep(STOP_ROUND).await;
        }
        self.keeper.send(&KeeperCommand::Kill).await?;
        self.keeper.termination().await
    }
}
