//! Gives every node back. It needs no lock, since giving back is always safe.

use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_adapters::BatchSystem;
use gleaner_policy::PolicyState;
use gleaner_policy::snapshot::{Placeholder, PlaceholderState};
use gleaner_protocol::cluster::{ClusterReport, PlaceholderPhase};
use gleaner_workunits::{Name, counted, invalid};
use tokio::time::{Instant, sleep, timeout};

use crate::config::Config;
use crate::run::server_sync;
use crate::run::spool_relay::SpoolRelay;
use crate::state::{StateFolder, log};
use crate::{Error, about, placeholder, run};

/// Beyond `grace`, how long placeholders get to leave the queue.
const LEAVING_TIME: Duration = Duration::from_secs(60);
const RELAY_TIME: Duration = Duration::from_secs(60);

/// Cancels every placeholder, waits until they have gone, and sends on what their workers left.
/// Gives how many there were.
pub async fn give_all_back(
    batch: &mut dyn BatchSystem,
    config: &Config,
    folder: &StateFolder,
) -> Result<usize, Error> {
    log::FILE.get_or_init(|| folder.log());
    let ended = end_placeholders(batch, config, folder).await?;
    let count = ended.len();
    if count > 0 {
        tracing::info!(
            "yield every node ({}): the scavenger is ending",
            counted(count, "placeholder")
        );
    }
    folder.tidy(&PolicyState::default());
    if config.server.is_none() && config.own_server.is_none() {
        return Ok(count);
    }
    let mut profile = folder.load().profile;
    profile.nodes.idle += std::mem::take(&mut profile.nodes.placeholder);
    profile.hindrance = Some("the scavenger is stopped".into());
    profile.platform = config.platform();
    profile.mpi = config.mpi.admission(config.scheduler, true);
    let mut report =
        ClusterReport { projects: config.projects.clone(), profile, placeholders: ended };
    let send = async {
        let client = config.client()?;
        let relay = SpoolRelay::new(client.clone(), folder.shared().spool());
        relay.empty().await?;
        server_sync::keep_leases(&mut report, relay.senders().await.map_err(about(folder.root()))?);
        Ok::<_, Error>(client.demand(&report).await?)
    };
    match timeout(RELAY_TIME, send).await {
        Ok(Ok(_)) => {}
        Ok(Err(error)) => {
            tracing::warn!("what the workers left stays in the spool for the next run: {error}")
        }
        Err(_) => {
            tracing::warn!("some of what the workers left stays in the spool for the next run")
        }
    }
    Ok(count)
}

/// A command that fails is tried again until the time is up.
async fn end_placeholders(
    batch: &mut dyn BatchSystem,
    config: &Config,
    folder: &StateFolder,
) -> Result<BTreeMap<Name, PlaceholderPhase>, Error> {
    use gleaner_adapters::Error::{Misconfigured, Missing};
    let give_up = Instant::now() + config.grace.duration() + LEAVING_TIME;
    let notice = config.notice(batch.abilities(), folder.load().has_helpers_to_spare);
    let cancel_at = Instant::now() + notice.unwrap_or_default();
    let (mut ended, mut remembered) = (BTreeMap::new(), remembered(batch, config, folder));
    loop {
        let (mut placeholders, failure) = match batch.poll().await {
            Ok(snapshot) if snapshot.placeholders.is_empty() => return Ok(ended),
            Ok(snapshot) => (snapshot.placeholders, None),
            Err(error) => (remembered.clone(), Some(error)),
        };
        let tags = placeholders.iter().filter_map(|own| own.tag.parse().ok());
        ended.extend(tags.map(|tag| (tag, PlaceholderPhase::Yielded)));
        let left = Vec::from_iter(placeholders.iter().map(|own| own.id.as_str())).join(", ");
        placeholders.retain(|own| own.state != PlaceholderState::Leaving);
        let has_notice = |own: &mut Placeholder| {
            own.state == PlaceholderState::Running && Instant::now() < cancel_at
        };
        let asked = placeholders.extract_if(.., has_notice).map(|own| (own.id, own.tag)).collect();
        placeholders.sort_by_key(|own| own.state != PlaceholderState::Waiting);
        let mut ids = Vec::from_iter(placeholders.into_iter().map(|own| own.id));
        ids.extend(placeholder::ask_to_leave(batch, folder, asked).await);
        let cancelled = if ids.is_empty() { Ok(()) } else { batch.cancel(&ids).await };
        remembered.retain(|own| cancelled.is_err() || !ids.contains(&own.id));

        let is_late = Instant::now() > give_up;
        match (failure, cancelled) {
            (_, Err(error)) if is_late => return Err(error.into()),
            (None, _) if is_late => {
                return Err(
                    invalid!("these jobs were cancelled but are still there: {left}").into()
                );
            }
            // Waiting would not mend these.
            (Some(error), _)
                if is_late
                    || (remembered.is_empty()
                        && matches!(error, Misconfigured(_) | Missing(_))) =>
            {
                tracing::warn!(
                    "it has cancelled the placeholders that it remembers, but cannot see the queue: {error}"
                );
                return Ok(ended);
            }
            _ => sleep(config.poll.duration().min(Duration::from_secs(1))).await,
        }
    }
}

/// The placeholders of the last poll that worked.
fn remembered(batch: &dyn BatchSystem, config: &Config, folder: &StateFolder) -> Vec<Placeholder> {
    let (saved, settings) = (folder.load(), config.policy(folder, batch.abilities()));
    let now = run::now(saved.clock());
    saved.policy.remembered(&settings, now)
}
