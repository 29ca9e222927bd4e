//! The demo: the real server, scavenger and workers, on a model cluster whose owners come and go.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use gleaner_protocol::jobs::{AttemptLog, AttemptsQuery};
use gleaner_scavenger::config::Config;
use gleaner_scavenger::run::Scavenger;
use gleaner_scavenger::state::StateFolder;
use gleaner_server::admin_token_file;
use gleaner_simulator::live::{LiveCluster, OwnerJob, Tally};
use gleaner_transport::client::{Client, read_token};
use gleaner_workunits::job::Checkpointing;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::range::Range;
use gleaner_workunits::split::{Grid, Split};
use gleaner_workunits::{JobId, JobSpec, Span, durable};
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::Console;

/// The hidden command that the demo's units run, so that it needs no second binary.
pub const PROGRAM: &str = "count-latin-squares";
pub const PUBLISHED_COUNT: u64 = 171_200;
/// Slows the units down to about two seconds each.
const STEPS_PER_SECOND: &str = "280000";
const NODES: usize = 6;
const CORES: u32 = 2;
const OWNERS: [OwnerJob; 5] =
    [owner(3, 2, 6), owner(6, 3, 4), owner(13, 6, 3), owner(19, 3, 6), owner(21, 4, 3)];
const TIME_LIMIT: Duration = Duration::from_secs(180);

const fn owner(arrives: u64, nodes: usize, runs: u64) -> OwnerJob {
    OwnerJob { arrives: Duration::from_secs(arrives), nodes, runs: Duration::from_secs(runs) }
}

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub answer: u64,
    pub units: u64,
    pub yields: u32,
    pub resumes: i64,
    pub harvest_pct: f64,
    pub held_max_s: f64,
}

/// `None` if the user interrupted it. All stays up until `conclude` returns, which is given the
/// summary and a link to the job's page.
pub async fn run(
    is_headless: bool,
    console: &dyn Console,
    conclude: impl AsyncFnOnce(&Summary, &str) -> Result<()>,
    quit: CancellationToken,
) -> Result<Option<Summary>> {
    let folder = tempfile::Builder::new().prefix("gleaner-demo-").tempdir();
    let folder = folder.context("cannot make a temporary folder")?;
    let binary = std::env::current_exe()?;
    let (mut server, client) = start_server(&binary, &folder.path().join("server")).await?;
    if is_headless {
        console.log_warnings_only();
    } else {
        console.say(&format!(
            "Counting the diagonal Latin squares of order 7 on {NODES} model nodes."
        ));
        console.say(&format!("Watch it at {}\n", client.login_link().await?));
    }
    let summary = play(&client, &binary, folder.path(), console, conclude, quit).await;
    // Waiting closes its input, at which it ends.
    server.wait().await?;

    summary
}

async fn start_server(binary: &Path, data: &Path) -> Result<(Child, Client)> {
    let mut command = Command::new(binary);
    command.args(["server", "--json", "--tied", "--listen", "127.0.0.1:0", "--data"]).arg(data);
    // In a group of its own it outlives Ctrl-C, and can take in the last checkpoints.
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true);
    let mut server = command.spawn().context("cannot start the server")?;
    let mut lines = BufReader::new(server.stdout.take().context("no pipe")?).lines();
    let line = timeout(TIME_LIMIT, lines.next_line()).await??;
    let ready: Value = serde_json::from_str(&line.context("the server did not start")?)?;
    let url = ready["url"].as_str().unwrap_or_default();
    Ok((server, Client::new(url.parse()?, read_token(&admin_token_file(data))?)?))
}

async fn play(
    client: &Client,
    binary: &Path,
    root: &Path,
    console: &dyn Console,
    conclude: impl AsyncFnOnce(&Summary, &str) -> Result<()>,
    quit: CancellationToken,
) -> Result<Option<Summary>> {
    let config = scavenger_file(client, root).await?;
    let job = client.submit(&job(binary)?, None, "demo").await?.id;
    let folder = StateFolder::create(&config.state_dir)?;
    let cluster = LiveCluster::new(NODES, CORES, &OWNERS);
    let mut scavenger = Scavenger {
        config,
        folder,
        batch: Box::new(cluster.clone()),
        binary: binary.to_owned(),
        superseded: Default::default(),
    };

    let follow = async {
        let _then_quit = quit.drop_guard_ref();
        let waited = quit
            .run_until_cancelled(timeout(
                TIME_LIMIT,
                client.follow(job, |_| false, console.progress_bar()),
            ))
            .await;
        console.log_warnings_only();
        let (Some(waited), tally) = (waited, cluster.tally()) else { return Ok(None) };
        let status =
            waited.map_err(|_| anyhow!("the job took over {}", Span::from(TIME_LIMIT)))??;
        ensure!(status.state == JobState::Done, "{} units failed", status.units.failed);
        let summary = summarise(client, job, tally).await?;
        let link =
            format!("{}&next=jobs/{job}%3Fsort=squares%26reverse=true", client.login_link().await?);
        quit.run_until_cancelled(conclude(&summary, &link)).await.transpose()?;
        Ok(Some(summary))
    };
    let (scavenged, summary) = tokio::select! {
        both = async { tokio::join!(scavenger.run(None, quit.clone()), follow) } => both,
        error = cluster.run() => bail!("cannot start a placeholder with /bin/bash: {error}"),
    };
    scavenged?;
    summary
}

async fn scavenger_file(client: &Client, root: &Path) -> Result<Config> {
    let credentials = client.add_cluster("model".parse()?).await?;
    durable::write(&root.join("cluster.token"), credentials.token.expose())?;
    let text = format!(
        "server = '{}'\ntoken_file = 'cluster.token'\nprojects = ['default']\nscheduler = 'slurm'\n\
         budget = 'unlimited'\nstate_dir = 'scavenger'\nscratch = 'scratch'\n\
         poll = '500ms'\nheartbeat_timeout = '15s'\n",
        client.url()
    );
    let file = root.join("scavenger.toml");
    durable::write(&file, text)?;
    // What a real cluster's administrator allows has no bearing on the model.
    Ok(Config::load_within(&file, Default::default())?)
}

fn job(binary: &Path) -> Result<JobSpec> {
    let binary = binary.to_str().context("the path of this program is not UTF-8")?;
    let part = ["--order", "7", "--start", "{a},{b},{c}", "--field", "--rate", STEPS_PER_SECOND];
    let command = [binary, PROGRAM].into_iter().chain(part).map(String::from).collect();
    let checkpoint = Checkpointing { files: vec!["state".parse()?], ..Checkpointing::default() };
    Ok(JobSpec {
        name: Some("latin-squares-7".into()),
        checkpoint: Some(checkpoint),
        split: Split::Grid(Grid::parse("a = '0-6'\nb = '0-6'\nc = '0-6'")?),
        ..JobSpec::new(command, Range::single())
    })
}

async fn summarise(client: &Client, job: JobId, tally: Tally) -> Result<Summary> {
    let mut kept = 0.0;
    let add = |attempt: &AttemptLog| {
        kept += attempt.kept_seconds;
        anyhow::Ok(())
    };
    client.each_attempt(job, &mut AttemptsQuery::default(), add).await?;
    let tenths = |value: f64| (value * 10.0).round() / 10.0;
    let mut summary = Summary {
        yields: tally.yields,
        harvest_pct: tenths(100.0 * kept / tally.idle.as_secs_f64()),
        held_max_s: tenths(tally.longest_hold.as_secs_f64()),
        ..Summary::default()
    };
    client
        .each_result(job, async |rows| {
            for row in rows {
                summary.answer += row
                    .fields
                    .get("squares")
                    .context("a unit has no count")?
                    .get()
                    .parse::<u64>()?;
                summary.units += 1;
                summary.resumes += row.resumes;
            }
            anyhow::Ok(())
        })
        .await?;
    Ok(summary)
}
