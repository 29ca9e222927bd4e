//! One real placeholder, which reports what a worker would find on its node.

use std::path::Path;
use std::time::Duration;

use gleaner_adapters::BatchSystem;
use gleaner_policy::snapshot::{Placeholder, PlaceholderState, Remark, Snapshot};
use gleaner_policy::{Hindrance, PolicyState, Settings};
use gleaner_protocol::cluster::{Demand, Payload};
use tokio::time::{Instant, sleep};

use super::check::Finding;
use crate::config::{Config, Link};
use crate::placeholder::{PlaceholderSpec, quote, text_of};
use crate::state::StateFolder;
use crate::{Error, batch_system, run};

const TOPIC: &str = "placeholder";
const TIME_LIMIT: Duration = Duration::from_secs(120);
/// For the placeholder to start and end; and for its log to become visible.
const PATIENCE: Duration = Duration::from_secs(90);
const LATENESS: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Starts each of the script's own lines.
const MARK: &str = "gleaner-check: ";

/// `has_server`: this node reaches the server, so it is worth trying from the other.
pub async fn run(config: &Config, binary: &Path, has_server: bool) -> Vec<Finding> {
    let folder = match StateFolder::create(&config.state_dir.join("check")) {
        Ok(folder) => folder,
        Err(error) => {
            return vec![Finding::failure(
                "state folder",
                error.to_string(),
                "set `state_dir` to a folder that you can write",
            )];
        }
    };
    let mut batch = batch_system(config, &folder);
    let tries_route = has_server && config.link == Link::Direct;
    let findings = match submit(&mut *batch, config, &folder, binary, tries_route).await {
        Ok(Ok(tag)) => follow(&mut *batch, &folder, &tag, config, binary).await,
        Ok(Err(hindrance)) => {
            let detail = format!("none was tried: {hindrance}");
            vec![Finding::warning(TOPIC, detail, "check again when a node is idle")]
        }
        Err(error) => {
            vec![Finding::failure(TOPIC, error.to_string(), submit_fix(&error.to_string()))]
        }
    };
    // Even a submission that failed may have left a job.
    let left = batch.poll().await.map(|snapshot| snapshot.placeholders).unwrap_or_default();
    let ids: Vec<String> = left.into_iter().map(|own| own.id).collect();
    if !ids.is_empty() {
        let _ = batch.cancel(&ids).await;
    }
    let _ = std::fs::remove_dir_all(folder.root());
    findings
}

fn submit_fix(error: &str) -> &'static str {
    let has = |word: &str| error.to_lowercase().contains(word);
    if has("account") || has("project") {
        "set `submit.account` to an account of yours that may use the partition"
    } else if has("qos") {
        "set `submit.qos` to one that you may use"
    } else if has("partition") || has("queue") {
        "set `submit.partitions` to one that you may use"
    } else {
        "give what the site requires of a job in `submit.account`, `submit.qos` or `submit.args`"
    }
}

/// Gives its tag, or why the policy takes no node now.
async fn submit(
    batch: &mut dyn BatchSystem,
    config: &Config,
    folder: &StateFolder,
    binary: &Path,
    tries_route: bool,
) -> Result<Result<String, Hindrance>, Error> {
    let snapshot: Snapshot = batch.poll().await?;
    let usual = config.policy(folder, batch.abilities());
    let max_nodes = usual.max_nodes.into_iter().chain([snapshot.narrowest() as u32]).min();
    let settings = Settings { placeholder_time: TIME_LIMIT, max_nodes, budget: None, ..usual };
    let (policy, now) = (folder.load().policy, run::now(PolicyState::default().clock()));
    let decision = gleaner_policy::decide(
        &snapshot,
        Some(&Demand::plenty(Payload::Units)),
        &settings,
        policy,
        now,
    );
    if let Some((spec, _)) = decision.actions.iter().find_map(PlaceholderSpec::of) {
        batch.submit(&spec.prepare(&script(config, binary, tries_route)?, config, folder)?).await?;
        return Ok(Ok(spec.tag.to_owned()));
    }
    Ok(Err(decision.hindrance.unwrap_or(Hindrance::NoIdleNode { boinc_holds_some: false })))
}

/// Each step prints its name, its exit status and its last words.
fn script(config: &Config, binary: &Path, tries_route: bool) -> Result<String, Error> {
    let binary = quote(text_of(binary)?)?;
    let scratch = config.scratch.as_deref().map(|path| quote(text_of(path)?)).transpose()?;
    let scratch = scratch.unwrap_or_else(|| "\"${TMPDIR:-/tmp}\"".to_owned());
    let mut steps = vec![
        ("binary".to_owned(), format!("{binary} --version")),
        (
            "scratch".to_owned(),
            format!("mkdir -p {scratch} && rmdir \"$(mktemp -d -p {scratch})\""),
        ),
    ];
    if tries_route {
        let [(_, server), (_, token_file)] = config.access_options()?;
        let (server, token_file) = (quote(&server)?, quote(&token_file)?);
        let plain = if config.plain_http { " --plain-http" } else { "" };
        let reach = format!("{binary} reach {server} --token-file {token_file}{plain}");
        steps.push(("route".into(), reach));
    }
    if let Some(boinc) = &config.boinc {
        steps.push(("boinc".into(), format!("{} --version", quote(text_of(&boinc.client)?)?)));
    }
    if config.confine {
        steps.push(("confine".into(), format!("{binary} try-confinement")));
    }
    for (name, provision) in config.provides.iter().filter(|(_, it)| !it.setup.trim().is_empty()) {
        steps.push((
            format!("provides.{name}"),
            format!("/bin/bash -l -c {}", quote(&provision.setup)?),
        ));
    }
    let line = |(name, command): (String, String)| {
        format!("words=$({{ {command}; }} 2>&1); echo \"{MARK}{name} $? ${{words##*$'\\n'}}\"\n")
    };
    Ok(format!("{}echo \"{MARK}end 0 $HOSTNAME\"", steps.into_iter().map(line).collect::<String>()))
}

async fn follow(
    batch: &mut dyn BatchSystem,
    folder: &StateFolder,
    tag: &str,
    config: &Config,
    binary: &Path,
) -> Vec<Finding> {
    let (mut give_up, mut state) = (Instant::now() + PATIENCE, Some(PlaceholderState::Waiting));
    let (mut log, mut refusal) = (String::new(), None);
    while Instant::now() < give_up && !log.contains(&format!("{MARK}end ")) {
        sleep(LOOK_EVERY).await;
        if let Ok(snapshot) = batch.poll().await {
            let own = snapshot.placeholders.iter().find(|own| own.tag == tag);
            (state, refusal) = (own.map(|own| own.state), None);
            match own.map(|own| (own, &own.remark)) {
                None => give_up = give_up.min(Instant::now() + LATENESS),
                // It waits no longer than a real one would, and never in anybody's way.
                Some((own, _)) if is_in_the_way(own, &snapshot) => give_up = Instant::now(),
                Some((own, Some(Remark::Held))) => {
                    drop(batch.release(std::slice::from_ref(&own.id)).await)
                }
                Some((_, Some(Remark::Waits(reason)))) if !snapshot.queue.has_waiting() => {
                    refusal = Some(reason.clone());
                }
                Some(_) => {}
            }
        }
        log = String::from_utf8_lossy(
            &std::fs::read(folder.placeholder_log(tag)).unwrap_or_default(),
        )
        .into();
    }
    if let Some(reason) = refusal {
        let detail =
            format!("it does not start, though its node is idle and nobody waits: {reason}");
        return vec![Finding::failure(TOPIC, detail, submit_fix(&reason))];
    }
    if state == Some(PlaceholderState::Waiting) && log.is_empty() {
        let fix = "look at why it waits while `check` runs; the account may be at a limit";
        return vec![Finding::warning(TOPIC, "it was accepted, but did not start", fix)];
    }
    findings(&log, config, binary)
}

fn is_in_the_way(own: &Placeholder, snapshot: &Snapshot) -> bool {
    let has_lost_its_node = own.nodes.iter().any(|&node| snapshot.nodes[node].used.cores > 0);
    let must_leave = matches!(own.remark, Some(Remark::MustLeave(_)));
    own.state == PlaceholderState::Waiting && (has_lost_its_node || must_leave)
}

fn findings(log: &str, config: &Config, binary: &Path) -> Vec<Finding> {
    let steps = log.lines().filter_map(|line| {
        let (name, rest) = line.strip_prefix(MARK)?.split_once(' ')?;
        Some((name, rest.split_once(' ')?))
    });
    // Where a launcher starts several copies, each reports.
    let steps: std::collections::BTreeMap<&str, (&str, &str)> = steps.collect();
    if log.trim().is_empty() {
        let detail = format!(
            "the job ended and left nothing in {}; the nodes may not see it",
            config.state_dir.display()
        );
        return vec![Finding::failure(
            "state folder",
            detail,
            "set `state_dir` to a folder that the compute nodes share",
        )];
    }
    let Some((_, node)) = steps.get("end") else {
        let words =
            log.lines().rev().take(3).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>();
        return vec![Finding::failure(
            TOPIC,
            words.join("; "),
            "mend `submit.prologue`, or what else these last words name",
        )];
    };
    let has_binary = steps.get("binary").is_some_and(|(status, _)| *status == "0");
    let failed = steps.iter().filter(|(name, (status, _))| {
        *status != "0" && (has_binary || !["route", "confine"].contains(name))
    });
    let finding = |(&name, (_, words)): (&&str, &(&str, &str))| match name {
        "binary" => {
            let detail = format!("{node} cannot run {}: {words}", binary.display());
            Finding::failure(
                "binary",
                detail,
                "move it to a folder that the compute nodes share, and install again",
            )
        }
        "scratch" => Finding::failure(
            "scratch",
            format!("on {node}: {words}"),
            "set `scratch` to a folder that the nodes can write",
        ),
        "route" => {
            let fix = "set `link = \"spool\"`, with which workers need no route and no token";
            Finding::failure(
                "route",
                format!("from {node}: {}", words.trim_start_matches(crate::state::log::ERROR)),
                fix,
            )
        }
        "boinc" => {
            let fix = "set `boinc.client` to its path, or load it in `submit.prologue`";
            Finding::failure("BOINC", format!("on {node}: {words}"), fix)
        }
        "confine" => {
            let detail = format!("the kernel of {node} has no Landlock");
            Finding::failure("confine", detail, "leave `confine` out")
        }
        _ => Finding::failure(
            "provides",
            format!("on {node}: {words}"),
            format!("mend `{name}.setup`"),
        ),
    };
    let worked = Finding::ok(TOPIC, format!("it ran on {node}, and sees the state folder"));
    [worked].into_iter().chain(failed.map(finding)).collect()
}
