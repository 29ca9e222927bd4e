//! Reads `scontrol --oneliner show reservation`. `sinfo` shows a node as idle until the very
//! moment that its reservation or maintenance begins.

use std::collections::HashMap;
use std::time::Duration;

use super::text;
use crate::Error;

/// Times are Unix times.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reservation {
    name: String,
    /// Its jobs may also use other nodes.
    is_flexible: bool,
    starts: u64,
    ends: u64,
    nodes: Vec<String>,
}

impl Reservation {
    /// Whether a job that names this reservation can use only reserved nodes.
    pub fn confines(&self, name: &str) -> bool {
        self.name == name && !self.is_flexible && !self.nodes.is_empty()
    }
}

pub fn parse(output: &[u8]) -> Result<Vec<Reservation>, Error> {
    let output = String::from_utf8_lossy(output);
    let unreadable =
        |line: &str| Error::Unreadable { command: "scontrol", cause: format!("the line {line:?}") };
    let lines = output.lines().filter(|line| !line.is_empty() && !line.starts_with("No reserv"));
    lines.map(|line| row(line).ok_or_else(|| unreadable(line))).collect()
}

fn row(line: &str) -> Option<Reservation> {
    // The name comes first and may hold anything, so the search starts after it.
    let (name, fields) = line.split_at(line.rfind(" StartTime=")?);
    let value = |key: &str| fields.split(' ').find_map(|field| field.strip_prefix(key));
    value("State=")?;
    let mut flags = value("Flags=").unwrap_or_default().split(',');
    Some(Reservation {
        name: name.strip_prefix("ReservationName=")?.to_owned(),
        is_flexible: flags.any(|flag| ["FLEX", "ANY_NODES"].contains(&flag)),
        starts: value("StartTime=")?.parse().ok()?,
        ends: value("EndTime=")?.parse().unwrap_or(u64::MAX),
        nodes: text::hosts(value("Nodes=")?)?,
    })
}

/// By node: how long until its next reservation. As `squeue` does for the time that a job has
/// left, this relies on the synchronised clocks that Slurm requires.
pub fn closings(reservations: &[Reservation], now: u64) -> HashMap<&str, Duration> {
    let mut closings = HashMap::new();
    for reservation in reservations.iter().filter(|reservation| reservation.ends > now) {
        let wait = Duration::from_secs(reservation.starts.saturating_sub(now));
        for node in &reservation.nodes {
            let soonest = closings.entry(node.as_str()).or_insert(wait);
            *soonest = wait.min(*soonest);
        }
    }
    closings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_closes_at_its_first_reservation_that_is_not_over() {
        let output = "ReservationName=a StartTime=1 StartTime=900 EndTime=999 Nodes=n[1-2] State=INACTIVE\n\
                      ReservationName=b StartTime=50 EndTime=200 Nodes=n2 NodeCnt=1 State=ACTIVE\n\
                      ReservationName=c StartTime=10 EndTime=20 Nodes=n3 State=ACTIVE\n\
                      ReservationName=licence StartTime=10 EndTime=999 Nodes=(null) State=ACTIVE\n";
        let reservations = parse(output.as_bytes()).unwrap();
        let expected = HashMap::from([("n1", Duration::from_secs(800)), ("n2", Duration::ZERO)]);
        assert_eq!(closings(&reservations, 100), expected);
        assert_eq!(parse(b"No reservations in the system\n"), Ok(Vec::new()));
        assert!(parse(&output.as_bytes()[..62]).is_err());
    }
}
