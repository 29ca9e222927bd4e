//! `scavenger init`: a first file for this cluster.

use gleaner_adapters::command::Commands;
use gleaner_adapters::{Settings, Survey, System};
use gleaner_transport::client::ServerUrl;
use gleaner_workunits::{Span, invalid};

use crate::Error;
use crate::config::Site;

const FIRST_BUDGET: &str = "{ core_hours = 1000, per = \"month\" }";

/// What was found out about the cluster.
#[derive(Debug)]
pub struct DetectedCluster {
    pub scheduler: System,
    /// Its risks are those of the partitions and the QOS that it names.
    pub survey: Result<Survey, gleaner_adapters::Error>,
}

pub async fn detect(named: Option<System>) -> Result<DetectedCluster, Error> {
    let site = Site::load();
    let commands = Commands::new(site.commands);
    let scheduler = if named.is_some() { named } else { System::detect(&commands).await };
    let scheduler = scheduler.ok_or_else(|| {
        invalid!("found no Slurm, PBS, Torque, Cleo or SUPPZ on the PATH; load its module, or give --scheduler")
    })?;
    let (user, allowed_partitions) = (crate::user(), site.partitions);
    let settings = Settings { commands, user, allowed_partitions, ..Settings::default() };
    let survey = async {
        let Survey { partitions, qos, .. } = scheduler.open(settings.clone()).survey().await?;
        scheduler.open(Settings { partitions, qos, ..settings }).survey().await
    };
    Ok(DetectedCluster { scheduler, survey: survey.await })
}

impl DetectedCluster {
    pub fn file(&self, server: Option<&ServerUrl>, plain_http: bool, poll: Option<Span>) -> String {
        // `check` tells what is wrong with a batch system that does not answer.
        let survey = self.survey.clone().unwrap_or_default();
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        let (off, server) =
            server.map_or(("# ", "https://grid.example.org".into()), |url| ("", url.to_string()));
        let partitions = match &survey.partitions[..] {
            [] => "# partitions = [\"batch\"]     # queues, on other systems; the default one if absent".to_owned(),
            cheap => {
                let names: Vec<String> = cheap.iter().map(|name| quoted(name)).collect();
                format!("partitions = [{}]   # preemptible or free", names.join(", "))
            }
        };
        let qos = survey.qos.map_or(String::new(), |qos| {
            format!("qos = {}   # preemptible or free\n", quoted(&qos))
        });
        let poll = poll.map_or("# poll = \"60s\"".into(), |poll| format!("poll = \"{poll}\""));
        let plain =
            if plain_http { "plain_http = true   # the token travels unencrypted\n" } else { "" };
        let (scheduler, server) = (self.scheduler.name(), quoted(&server));
        format!(
            r#"# Gleaner's scavenger. `gleaner scavenger check` tries these settings.
scheduler = "{scheduler}"

# Placeholders spend the account's allocation and fair share. "unlimited" lifts the limit.
budget = {FIRST_BUDGET}

# To work for a server. Without these three, `gleaner submit` uses a queue of your own. The token is from
# `gleaner cluster add`. The projects' members and the server's administrator get this account's rights.
{off}server = {server}
{off}token_file = "cluster.token"
{off}projects = ["default"]
{plain}
# Some sites allow one look at the queue a minute. Owners then wait up to that long for a yield,
# unless placeholders are preemptible.
{poll}

# link = "spool"                      # if compute nodes have no route to the server
# state_dir = "/scratch/me/gleaner"   # a folder that the compute nodes share
# confine = true                      # units can write only their own folder
# share_nodes = true                  # also take the free cores and GPUs of partly used nodes
# max_nodes = 64
# keep_free = 2
# windows = [{{ when = "* 8-20 * * 1-5", max_nodes = 8 }}]

[submit]
{partitions}
{qos}# account = "abc123"
# prologue = "module load gcc"

# Software or data that jobs can ask for by name.
# [provides.gromacs]
# setup = "module load gromacs"

# Ordinary MPI jobs from the server. They run under this account, at normal priority.
# [mpi]
# users = ["admin"]
# prologue = "module load openmpi"

# BOINC's own client on idle nodes, with or without a server.
# [boinc]
# projects = [{{ url = "https://boinc.example.org/", key_file = "boinc.key" }}]
"#
        )
    }
}
