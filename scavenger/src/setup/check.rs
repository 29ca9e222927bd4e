//! `scavenger check`: tries everything that the scavenger needs, and says how to mend what fails.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use gleaner_adapters::{Abilities, System};
use gleaner_policy::snapshot::{Queue, Snapshot};
use gleaner_protocol::PROTOCOL;
use gleaner_protocol::accounts::Role;
use gleaner_transport::client::Client;
use gleaner_workunits::counted;
use serde::Serialize;

use super::trial;
use crate::config::Config;
use crate::setup::crontab;
use crate::state::StateFolder;
use crate::{Error, batch_system};

const SLOW_POLL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    Warning,
    Failure,
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub verdict: Severity,
    pub detail: String,
    pub fix: Option<String>,
}

impl Finding {
    pub(super) fn ok(topic: &'static str, detail: impl Into<String>) -> Self {
        Self { topic, verdict: Severity::Ok, detail: detail.into(), fix: None }
    }

    pub(super) fn warning(
        topic: &'static str,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { verdict: Severity::Warning, fix: Some(fix.into()), ..Self::ok(topic, detail) }
    }

    pub(super) fn failure(
        topic: &'static str,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { verdict: Severity::Failure, ..Self::warning(topic, detail, fix) }
    }
}

/// `file` is the scavenger's. Each finding is told as it is made, since the trial takes a while.
pub async fn check(config: &Config, file: &Path, binary: &Path, tell: &mut dyn FnMut(Finding)) {
    let commands = commands(config, file);
    let has_commands = commands.verdict != Severity::Failure;
    tell(commands);
    let mut has_server = false;
    boinc_keys(config).into_iter().for_each(&mut *tell);
    if config.server.is_none() {
        let other = if config.boinc.is_some() { "BOINC" } else { "`gleaner run --scavenge`" };
        tell(Finding::ok(
            "server",
            format!("none is named, so nodes go to your own queue, or to {other}"),
        ));
    } else {
        config.token_file.iter().filter_map(|file| privacy("token", file)).for_each(&mut *tell);
        let server = server(config).await;
        has_server = server.verdict == Severity::Ok;
        tell(server);
    }
    if !has_commands {
        return;
    }

    let folder = StateFolder::at(&config.state_dir);
    if let Some(reason) = config.site.off() {
        return tell(Finding::failure("site", reason, "ask the cluster's administrator"));
    }
    if let Some(fault) = folder.load().fault {
        tell(Finding::failure("state folder", fault, "restore or delete that file"));
    }
    let mut batch = batch_system(config, &folder);
    match batch.poll().await {
        Ok(snapshot) => {
            tell(queue(&snapshot, config.scheduler));
            let settings = config.policy(&folder, batch.abilities());
            let never = gleaner_policy::never_takes(&snapshot, &settings);
            if let Some(reason) = never.filter(|_| !snapshot.partitions.is_empty()) {
                let fix = "choose another partition, account or QOS under `[submit]`, or change what this names";
                return tell(Finding::failure(
                    "harvest",
                    format!("no node can ever be taken: {reason}"),
                    fix,
                ));
            }
            let risks = batch.survey().await.map(|survey| survey.risks).unwrap_or_default();
            risks.into_iter().for_each(|it| tell(Finding::warning("owners", it.detail, it.fix)));
            limits(&snapshot).into_iter().chain(slow_poll(config)).for_each(&mut *tell);
            tell(cost(&snapshot, config, batch.abilities()));
            trial::run(config, binary, has_server).await.into_iter().for_each(tell);
        }
        Err(error) => tell(Finding::failure("queue", error.to_string(), poll_fix(&error))),
    }
}

fn commands(config: &Config, file: &Path) -> Finding {
    let (commands, cron_path) = (config.commands(), crontab::path(file));
    for &name in config.scheduler.commands() {
        let path = match commands.find(name) {
            Ok(path) => path,
            Err(error) => {
                let fix =
                    format!("load the batch system's module, or set `commands.{name}` to its path");
                return Finding::failure("commands", error.to_string(), fix);
            }
        };
        let search = cron_path.as_deref().unwrap_or(crontab::BARE_PATH);
        if !commands.has_path(name) && which::which_in(name, Some(search), "/").is_err() {
            let detail = format!("{} is not on cron's PATH", path.display());
            let fix = "`gleaner scavenger install` puts its folder into the crontab line; \
                       for a line of your own, give the paths under `[commands]`";
            let finding = if cron_path.is_some() { Finding::failure } else { Finding::warning };
            return finding("commands", detail, fix);
        }
    }
    Finding::ok("commands", config.scheduler.commands().join(", "))
}

pub fn boinc_keys(config: &Config) -> Vec<Finding> {
    match config.check_boinc_keys() {
        Err(error) => {
            let fix =
                "put the weak account key from the project's account page into its `key_file`";
            vec![Finding::failure("BOINC key", error.0, fix)]
        }
        Ok(()) => config.key_files().filter_map(|file| privacy("BOINC key", file)).collect(),
    }
}

/// A file that cannot be read is reported where it is used.
fn privacy(topic: &'static str, file: &Path) -> Option<Finding> {
    let is_private = file.metadata().ok()?.permissions().mode() & 0o077 == 0;
    Some(match is_private {
        true => Finding::ok(topic, format!("only this account can read {}", file.display())),
        false => {
            let detail = format!("other users can read {}", file.display());
            Finding::failure(topic, detail, format!("chmod 600 {}", file.display()))
        }
    })
}

/// Tries the token against the server.
pub async fn server(config: &Config) -> Finding {
    let failure = |detail: String, fix: &str| Finding::failure("server", detail, fix);
    let new_token = "put the output of `gleaner cluster add NAME` into the `token_file`";
    let identity = async |client: Client| Ok::<_, Error>((client.identity().await?, client));
    let (identity, client) = match async { identity(config.client()?).await }.await {
        Ok(found) => found,
        Err(Error::Server(error)) if error.is_transient() => {
            return failure(
                error.to_string(),
                "check `server`, and whether this node needs `https_proxy`",
            );
        }
        Err(error) => return failure(error.to_string(), new_token),
    };
    if identity.protocol != PROTOCOL {
        let (theirs, version) = (identity.protocol, &identity.version);
        let older = if theirs < PROTOCOL { "the server" } else { "this binary" };
        let detail = format!(
            "it speaks protocol {theirs} (Gleaner {version}), and this binary speaks {PROTOCOL}"
        );
        failure(detail, &format!("upgrade {older}"))
    } else if identity.role != Role::Cluster {
        failure("the `token_file` holds a user's token".into(), new_token)
    } else {
        Finding::ok("server", format!("{} knows this cluster as {}", client.url(), identity.name))
    }
}

fn poll_fix(error: &gleaner_adapters::Error) -> &'static str {
    match error {
        gleaner_adapters::Error::Misconfigured(_) => "edit the scavenger's file",
        gleaner_adapters::Error::Unreadable { .. } => {
            "report it, with the file that `gleaner scavenger capture` makes"
        }
        _ => "try the command by hand; it runs with only a few of your variables",
    }
}

fn queue(snapshot: &Snapshot, system: System) -> Finding {
    if snapshot.partitions.is_empty() {
        let fix = "name one that is up, and that the site allows, in `submit.partitions`";
        return Finding::failure("queue", "no partition can take placeholders now", fix);
    }
    let Queue::Listed { running, waiting } = &snapshot.queue else {
        let detail =
            "other users' jobs are hidden, so nodes are taken only while no job at all waits";
        let fix = match system {
            System::Slurm => "for more, ask the site to leave `jobs` out of `PrivateData`",
            System::Pbs => "for more, ask the site to set `query_other_jobs`",
            System::Torque => {
                "for more, put Maui's `showq` on the PATH, or ask the site to set `query_other_jobs`"
            }
            System::Cleo | System::Suppz => {
                "none is needed; `gleaner scavenger capture` helps to improve this"
            }
        };
        return Finding::warning("queue", detail, fix);
    };
    let nodes = counted(snapshot.nodes.len(), "node");
    Finding::ok(
        "queue",
        format!("{nodes}, {} running, {} waiting", counted(running.len(), "job"), waiting.len()),
    )
}

fn limits(snapshot: &Snapshot) -> Option<Finding> {
    let shares = snapshot.limits.iter().map(|limit| format!("{} of {}", limit.most, limit.name));
    let shares = Vec::from_iter(shares).join(", and ");
    (!shares.is_empty())
        .then(|| Finding::ok("limits", format!("placeholders may now use {shares}")))
}

fn slow_poll(config: &Config) -> Option<Finding> {
    let Config { poll, .. } = config;
    let detail = format!(
        "owners wait up to {poll} for a yield, and twice that where the first yield is not enough"
    );
    let fix = "use a preemptible partition or QOS, where the scheduler makes way by itself";
    (poll.duration() > SLOW_POLL).then(|| Finding::warning("owners", detail, fix))
}

/// What the settings allow if every node stood idle all day.
fn cost(snapshot: &Snapshot, config: &Config, abilities: Abilities) -> Finding {
    let usable = snapshot.partitions.iter().flat_map(|partition| &snapshot.pools[partition.pool]);
    let cores =
        BTreeSet::from_iter(usable).into_iter().map(|&node| snapshot.nodes[node].capacity.cores);
    let mut cores: Vec<u64> = cores.map(u64::from).collect();
    cores.sort_unstable_by(|a, b| b.cmp(a));
    cores.truncate(cores.len().saturating_sub(config.keep_free as usize));
    cores.truncate(config.max_nodes.map_or(usize::MAX, |most| most as usize));
    let daily = (24 * cores.iter().sum::<u64>()) as f64;
    let mut detail = format!("up to {daily} core-hours a day, on {}", counted(cores.len(), "node"));
    if !abilities.lowers_priority {
        detail += "; placeholders may have normal priority here";
    }
    match config.budget {
        Some(budget) => {
            let (hours, days) = (budget.core_hours, budget.core_hours / daily.max(1.0));
            Finding::ok(
                "cost",
                format!("{detail}; at that rate the budget of {hours} lasts {days:.1} days"),
            )
        }
        None => Finding::warning(
            "cost",
            detail + ", with no limit",
            "set `budget`, unless these jobs are free",
        ),
    }
}
