//! Reads `pbsnodes`.

use std::collections::{BTreeMap, HashMap};

use gleaner_policy::snapshot::{Capacity, Condition};

use super::records::{self, Record, short_id};
use crate::Error;

const ORDINARY: [&str; 4] = ["free", "job-busy", "job-exclusive", "job-sharing"];
/// States in which an owner's job may soon get it all the same.
const PASSING: [&str; 4] = ["busy", "sleep", "provisioning", "wait-provisioning"];

/// One machine, with all its vnodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub vnodes: Vec<String>,
    pub capacity: Capacity,
    pub assigned_memory_mib: u64,
    pub assigned_gpus: u32,
    /// The cores of each job on it, by short id.
    pub jobs: BTreeMap<String, u32>,
    pub condition: Condition,
    /// The queue that it is tied to.
    pub queue: Option<String>,
    /// Torque's, and each `name=word` of the resources of PBS.
    pub properties: Vec<String>,
    pub reservations: Vec<String>,
}

pub fn parse(output: &[u8]) -> Result<Vec<Host>, Error> {
    let vnodes = records::parse("pbsnodes", output, "", |name| !name.contains(' '))?;
    if vnodes.is_empty() || vnodes.iter().any(|vnode| vnode.get("state").is_none()) {
        return Err(Error::cut_off("pbsnodes"));
    }
    let (mut hosts, mut places) = (Vec::<Host>::new(), HashMap::new());
    for vnode in &vnodes {
        let name = vnode.get("resources_available.host").unwrap_or(&vnode.name);
        let place = *places.entry(name).or_insert_with(|| {
            hosts.push(Host::new(name));
            hosts.len() - 1
        });
        hosts[place].add(vnode);
    }
    Ok(hosts)
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

impl Host {
    fn new(name: &str) -> Self {
        let (vnodes, capacity, jobs, queue, properties, reservations) = Default::default();
        let (name, condition, assigned_memory_mib, assigned_gpus) =
            (name.into(), Condition::Up, 0, 0);
        Self {
            name,
            vnodes,
            capacity,
            assigned_memory_mib,
            assigned_gpus,
            jobs,
            condition,
            queue,
            properties,
            reservations,
        }
    }

    fn add(&mut self, vnode: &Record) {
        let number = |keys: [&str; 2]| keys.iter().find_map(|key| vnode.number(key)).unwrap_or(0);
        let cores = number(["resources_available.ncpus", "np"]);
        let physical = || list(vnode.text("status")).find_map(|item| item.strip_prefix("physmem="));
        let memory = vnode.get("resources_available.mem").or_else(physical);
        let add_memory = |sum: u64, text: Option<&str>| {
            sum.saturating_add(text.and_then(records::mebibytes).unwrap_or(0))
        };
        self.capacity = Capacity {
            cores: self.capacity.cores.saturating_add(cores),
            memory_mib: add_memory(self.capacity.memory_mib, memory),
            gpus: self.capacity.gpus.saturating_add(number(["resources_available.ngpus", "gpus"])),
        };
        self.assigned_memory_mib =
            add_memory(self.assigned_memory_mib, vnode.get("resources_assigned.mem"));
        self.assigned_gpus = self
            .assigned_gpus
            .saturating_add(vnode.number("resources_assigned.ngpus").unwrap_or(0));

        let mut jobs = slots(vnode.text("jobs"));
        let is_exclusive = list(vnode.text("state")).any(|state| state == "job-exclusive");
        // A job can have a whole vnode to itself with one core assigned, or with none.
        if let ([(_, slots)], true) = (&mut jobs[..], is_exclusive) {
            *slots = cores;
        }
        let is_unexplained = is_exclusive || vnode.number("resources_assigned.ncpus") > Some(0);
        let condition = match condition(vnode) {
            Condition::Up if jobs.is_empty() && is_unexplained => Condition::OwnersOnly,
            Condition::Up
                if jobs.is_empty()
                    && vnode.get("jobs").is_some_and(|text| !text.trim().is_empty()) =>
            {
                Condition::OwnersOnly
            }
            condition => condition,
        };
        if self.condition != Condition::Closed && condition != Condition::Up {
            self.condition = condition;
        }
        for (job, slots) in jobs {
            let sum = self.jobs.entry(job.to_owned()).or_default();
            *sum = sum.saturating_add(slots);
        }
        self.queue = self.queue.take().or(vnode.get("queue").map(str::to_owned));
        self.properties.extend(list(vnode.text("properties")).map(str::to_owned));
        let resources = vnode.under("resources_available.");
        let words =
            resources.flat_map(|(name, words)| list(words).map(move |it| format!("{name}={it}")));
        self.properties.extend(words);
        self.reservations.extend(list(vnode.text("resv")).map(|id| short_id(id).to_owned()));
        self.vnodes.push(vnode.name.clone());
    }
}

fn condition(vnode: &Record) -> Condition {
    let mut unusual =
        list(vnode.text("state")).filter(|state| !ORDINARY.contains(state)).peekable();
    let is_on = vnode.get("power_state").is_none_or(|power| power == "Running");
    if unusual.peek().is_none() && is_on && vnode.text("ntype") != "time-shared" {
        Condition::Up
    } else if unusual.all(|state| PASSING.contains(&state)) {
        Condition::OwnersOnly
    } else {
        Condition::Closed
    }
}

/// Each job's number of slots, from `12.head/0, 12.head/1` or from Torque's `0-2,5/12.head,3/13.head`.
fn slots(text: &str) -> Vec<(&str, u32)> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?.checked_add(1)
    };
    let (mut jobs, mut earlier) = (BTreeMap::<&str, u32>::new(), 0u32);
    for item in text.split([',', '+']).map(str::trim) {
        let Some((left, right)) = item.split_once('/') else {
            earlier = earlier.saturating_add(count(item).unwrap_or(0));
            continue;
        };
        let (job, slots) = count(left).map_or((left, 1), |slots| (right, slots));
        let sum = jobs.entry(short_id(job)).or_default();
        *sum = sum.saturating_add(slots).saturating_add(std::mem::take(&mut earlier));
    }
    jobs.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_node_s_jobs_is_read() {
        let forms = [
            "12.head/0, 12.head/1, 12.head/2, 13.head/3",
            "0/12.head, 1/12.head,2/12.head, 3/13.head",
            "0-1,3/12.head,2/13.head",
            "0-2/12+3/13",
        ];
        for form in forms {
            assert_eq!(slots(form), [("12", 3), ("13", 1)], "{form}");
        }
    }
}
