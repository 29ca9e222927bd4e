//! `gleaner cluster`.

use anyhow::Result;
use gleaner_protocol::accounts::ClusterChange;
use gleaner_protocol::cluster::{ByState, Restraint};
use gleaner_protocol::outlook::ClusterStatus;
use gleaner_transport::client::Client;
use gleaner_workunits::Name;

use super::{Retirement, hand_over};
use crate::terminal::{self, Printer};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Add a cluster, and print the token for its scavenger
    Add { name: Name },
    /// List the clusters, with their state and their nodes
    List,
    /// Have a cluster give all nodes back, and pick up no MPI jobs
    Pause { name: Name },
    /// Go on with a paused cluster
    Resume { name: Name },
    /// Have a cluster hold fewer nodes than its own file allows
    Limit {
        name: Name,
        /// Without it, the limit is lifted
        nodes: Option<u32>,
    },
    /// Take a cluster out of use; its history is kept
    Retire(Retirement),
}

fn table(clusters: &[ClusterStatus]) -> String {
    let row = |ClusterStatus { name, state, restraint, profile, .. }: &ClusterStatus| {
        let ByState { owner, placeholder, idle, .. } = profile.nodes;
        let [owner, placeholder, idle] = [owner, placeholder, idle].map(|nodes| nodes.to_string());
        let limit = restraint.max_nodes.map_or("none".into(), |most| most.to_string());
        let limit = if restraint.paused { "paused".into() } else { limit };
        [
            name.to_string(),
            state.to_string(),
            owner,
            placeholder,
            idle,
            limit,
            profile.hindrance.clone().unwrap_or_default(),
        ]
    };
    let heading = ["CLUSTER", "STATE", "OWNERS", "GLEANER", "IDLE", "LIMIT", "NOTE"];
    terminal::headed(heading, clusters.iter().map(row))
}

pub async fn run(command: Command, client: &Client, printer: Printer) -> Result<()> {
    let (name, paused, max_nodes) = match command {
        Command::Add { name } => {
            let advice = format!("added {name}; its scavenger's `token_file` must hold this token");
            return hand_over(&client.add_cluster(name).await?, &advice, printer);
        }
        Command::List => {
            let clusters = client.clusters().await?;
            return Ok(printer.result(&clusters, table(&clusters))?);
        }
        Command::Retire(Retirement { name, undo }) => {
            return show(
                client.change_cluster(&name, ClusterChange { retired: !undo }).await?,
                printer,
            );
        }
        Command::Pause { name } => (name, Some(true), None),
        Command::Resume { name } => (name, Some(false), None),
        Command::Limit { name, nodes } => (name, None, Some(nodes)),
    };
    let old = client.cluster(&name).await?.restraint;
    let new = Restraint {
        paused: paused.unwrap_or(old.paused),
        max_nodes: max_nodes.unwrap_or(old.max_nodes),
    };
    show(client.restrain(&name, new).await?, printer)
}

fn show(cluster: ClusterStatus, printer: Printer) -> Result<()> {
    let cluster = ClusterStatus { outlook: None, ..cluster };
    Ok(printer.result(&cluster, table(std::slice::from_ref(&cluster)))?)
}
