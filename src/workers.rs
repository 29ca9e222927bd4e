//! `gleaner workers`.

use anyhow::Result;
use gleaner_protocol::workers::WorkerStatus;

use crate::account;
use crate::terminal::{self, Printer, local_time};

pub async fn run(printer: Printer) -> Result<()> {
    let mut workers = account::client()?.workers().await?;
    workers.sort_by(|a, b| (&a.cluster, &a.node).cmp(&(&b.cluster, &b.node)));
    let row = |it: &WorkerStatus| {
        let seen = local_time(it.last_seen) + if it.silent { " (silent)" } else { "" };
        let [cores, running] = [it.cores, it.running].map(|count| count.to_string());
        [it.node.clone(), it.cluster.to_string(), it.owner.to_string(), cores, running, seen]
    };
    let heading = ["NODE", "CLUSTER", "OWNER", "CORES", "RUNNING", "LAST SEEN"];
    Ok(printer.result(&workers, terminal::headed(heading, workers.iter().map(row)))?)
}
