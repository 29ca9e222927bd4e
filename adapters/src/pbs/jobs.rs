//! What a record of `qstat -f` says of its job.

use std::time::Duration;

use gleaner_policy::snapshot::{Capacity, Obstacle, Request};

use super::records::{self, Record};

/// Parts of the scheduler's comments that no yield can change.
const BEYOND_HELP: [&str; 5] = [
    "Can Never Run",
    "Queue not started",
    "Queue not an execution queue",
    "running subjobs limit",
    "dedicated time",
];

/// The resources of a job or a chunk that are modelled, or that do not bear on where it runs.
const UNDERSTOOD: [&str; 16] = [
    "ncpus",
    "ppn",
    "procs",
    "mpiprocs",
    "ompthreads",
    "mem",
    "ngpus",
    "gpus",
    "host",
    "select",
    "nodes",
    "neednodes",
    "nodect",
    "place",
    "walltime",
    "cput",
];
const PLACES: [&str; 6] = ["free", "pack", "scatter", "excl", "exclhost", "shared"];

#[derive(Clone, Copy)]
pub struct Job<'a>(pub &'a Record);

/// Some nodes or parts of nodes that a job asks for.
struct Chunk<'a> {
    count: u32,
    each: Capacity,
    host: Option<&'a str>,
}

impl<'a> Job<'a> {
    pub fn id(self) -> &'a str {
        &self.0.name
    }

    pub fn name(self) -> &'a str {
        self.0.text("Job_Name")
    }

    pub fn user(self) -> &'a str {
        self.0.text("Job_Owner").split('@').next().unwrap_or_default()
    }

    pub fn state(self) -> &'a str {
        self.0.text("job_state")
    }

    pub fn queue(self) -> &'a str {
        self.0.text("queue")
    }

    /// Of any Gleaner. A job that only copies the name keeps its priority, and is an owner's.
    pub fn is_a_placeholder(self) -> bool {
        self.name().starts_with(crate::NAME_PREFIX) && self.0.text("Priority").starts_with('-')
    }

    pub fn limit(self) -> Option<Duration> {
        let keys = ["Resource_List.walltime", "Resource_List.min_walltime"];
        keys.iter().find_map(|key| records::duration(self.0.get(key)?))
    }

    /// `resources_used.walltime` lags by up to two minutes, and differently for each job.
    pub fn elapsed(self, now: u64) -> Duration {
        let start = ["stime", "start_time"].iter().find_map(|key| records::date(self.0.get(key)?));
        Duration::from_secs(start.map_or(0, |start| now.saturating_sub(start)))
    }

    pub fn time_left(self, now: u64) -> Option<Duration> {
        let told = self.0.get("Walltime.Remaining").and_then(records::duration);
        told.or_else(|| Some(self.limit()?.saturating_sub(self.elapsed(now))))
    }

    /// How many copies of it wait and could start: those of an array are not listed.
    pub fn waiting_copies(self) -> u32 {
        let count = |state| self.0.count("array_state_count", state);
        let allowed = self.0.number("max_run_subjobs").unwrap_or(u32::MAX);
        match (self.state(), count("Queued")) {
            ("R" | "E" | "C" | "F" | "X" | "M", _) => 0,
            (_, Some(queued)) => queued.min(allowed.saturating_sub(count("Running").unwrap_or(0))),
            ("B", None) => 0,
            (_, None) => 1,
        }
    }

    pub fn obstacle(self, is_own_user: bool) -> Obstacle {
        let comment = self.0.text("comment");
        let has = |part: &str| comment.contains(part);
        if matches!(self.state(), "H" | "W") || BEYOND_HELP.into_iter().any(has) {
            Obstacle::Other
        } else if !has("Not Running") || !has("limit") {
            Obstacle::Nodes
        } else if (has("user") || has("User")) && !is_own_user {
            Obstacle::Other
        } else {
            Obstacle::SharedLimit
        }
    }

    /// The hosts or vnodes that it asks for by name, and perhaps some properties.
    pub fn named_hosts(self) -> Vec<&'a str> {
        self.chunks().into_iter().filter_map(|chunk| chunk.host).collect()
    }

    /// Whether it asks for nothing that [`Self::request`] leaves out.
    pub fn is_exact(self) -> bool {
        let is_understood = |name: &str| UNDERSTOOD.contains(&name);
        let chunk_is_plain = |chunk: &str| {
            let mut items = chunk.split(':').enumerate();
            items.all(|(place, item)| {
                item.split_once('=').map_or(place == 0, |it| is_understood(it.0))
            })
        };
        let place = self.0.get("Resource_List.place").unwrap_or("free");
        let chunks = self.chunks();
        self.0.under("Resource_List.").all(|(name, _)| is_understood(name))
            && self.specification().split('+').all(chunk_is_plain)
            && chunks.windows(2).all(|pair| pair[0].each == pair[1].each)
            && place.split(':').all(|word| PLACES.contains(&word))
    }

    /// What it certainly needs. Maui packs chunks, unless the site has told it not to.
    pub fn least(self, node_cores: u32) -> Request {
        let request = self.request(node_cores);
        match self.0.get("Resource_List.place") {
            Some(_) if self.is_exact() => request,
            _ => Request { min_nodes: 1, max_nodes: None, ..request },
        }
    }

    /// `node_cores`: those of the largest node.
    pub fn request(self, node_cores: u32) -> Request {
        let chunks = self.chunks();
        let least = |part: fn(&Capacity) -> u64| chunks.iter().map(|it| part(&it.each)).min();
        let Some(cores) = least(|each| each.cores.into()) else {
            let cores = ["Resource_List.procs", "Resource_List.ncpus"]
                .iter()
                .find_map(|key| self.0.number(key));
            return Request::cores(cores.unwrap_or(1).max(1));
        };
        let each = Capacity {
            cores: (cores as u32).max(1),
            memory_mib: least(|each| each.memory_mib).unwrap_or(0),
            gpus: least(|each| each.gpus.into()).unwrap_or(0) as u32,
        };
        let sum = |part: fn(&Chunk) -> u32| chunks.iter().map(part).fold(0, u32::saturating_add);
        let (count, cores) = (sum(|it| it.count), sum(|it| it.count.saturating_mul(it.each.cores)));
        // Torque has no such attribute, and means a node for each chunk.
        let place = self.0.get("Resource_List.place").unwrap_or("scatter");
        let (min_nodes, max_nodes) = if place.split(':').any(|word| word == "scatter") {
            (count, Some(count))
        } else if place.contains("pack") {
            (1, Some(1))
        } else {
            (count.div_ceil((node_cores / each.cores).max(1)), Some(count))
        };
        let exclusive = place.contains("excl") || self.0.is_true("node_exclusive");
        Request { min_nodes, max_nodes, cores, each, exclusive }
    }

    /// What a placeholder has of each node, if other jobs may share them.
    pub fn part(self) -> Option<Capacity> {
        let place = self.select().and(self.0.get("Resource_List.place"))?;
        self.chunks().first().map(|chunk| chunk.each).filter(|_| !place.contains("excl"))
    }

    /// Torque accepts a `select` too, and ignores it.
    fn select(self) -> Option<&'a str> {
        self.0.get("Resource_List.select").filter(|_| self.0.get("substate").is_some())
    }

    /// Its chunks, as they were written.
    pub fn specification(self) -> &'a str {
        self.select().or(self.0.get("Resource_List.nodes")).unwrap_or_default()
    }

    fn chunks(self) -> Vec<Chunk<'a>> {
        let (select, spec) = (self.select(), self.specification());
        let default_cores = match select {
            Some(_) => {
                self.0.number("Resource_List.ncpus").zip(self.0.number("Resource_List.nodect"))
            }
            None => None,
        };
        let default_cores = default_cores.and_then(|(cores, chunks)| cores.checked_div(chunks));
        let chunks = spec.split('#').next().unwrap_or_default().split('+');
        chunks.filter(|it| !it.is_empty()).map(|it| chunk(it, default_cores.unwrap_or(1))).collect()
    }
}

/// Reads `2:ncpus=4:mem=1gb`, `ncpus=4:host=n1`, `2:ppn=4:fast` or `n1:ppn=4`.
fn chunk(text: &str, default_cores: u32) -> Chunk<'_> {
    let value = |keys: [&str; 2]| {
        let mut pairs = text.split(':').filter_map(|item| item.split_once('='));
        pairs.find(|(key, _)| keys.contains(key)).map(|(_, value)| value)
    };
    let number = |keys| value(keys)?.parse().ok();
    let first = text.split(':').next().filter(|first| !first.contains('='));
    let count = first.and_then(|first| first.parse::<u32>().ok());
    let each = Capacity {
        cores: number(["ncpus", "ppn"]).unwrap_or(default_cores),
        memory_mib: value(["mem"; 2]).and_then(records::mebibytes).unwrap_or(0),
        gpus: number(["ngpus", "gpus"]).unwrap_or(0),
    };
    let host = value(["host", "vnode"]).or(first.filter(|_| count.is_none()));
    Chunk { count: count.unwrap_or(1).max(1), each, host }
}
