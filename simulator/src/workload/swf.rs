//! The Standard Workload Format of the Parallel Workloads Archive.

use super::{Flaw, Format, MachineSize, Record};

// Places of fields, which the format itself numbers from 1.
const NUMBER: usize = 0;
const SUBMIT: usize = 1;
const RUN: usize = 3;
const ALLOCATED: usize = 4;
const REQUESTED: usize = 7;
const LIMIT: usize = 8;
const USER: usize = 11;

#[derive(Default)]
pub struct Swf {
    processors: Option<u32>,
    nodes: Option<u32>,
}

impl Swf {
    fn header(&mut self, comment: &str) -> Option<()> {
        let (key, value) = comment.split_once(':')?;
        let value = value.split_whitespace().next()?.parse().ok().filter(|&count| count > 0)?;
        match key.trim() {
            "MaxProcs" => self.processors.get_or_insert(value),
            "MaxNodes" => self.nodes.get_or_insert(value),
            _ => return None,
        };
        Some(())
    }
}

impl Format for Swf {
    fn record<'a>(&mut self, line: &'a str) -> Option<Result<Record<'a>, Flaw>> {
        match line.strip_prefix(';') {
            Some(comment) => self.header(comment).and(None),
            None => Some(record(line)),
        }
    }

    fn size(&mut self) -> MachineSize {
        let node_size = self.processors.zip(self.nodes).map(|(cores, nodes)| cores / nodes);
        MachineSize { processors: self.processors, node_size }
    }
}

fn record(line: &str) -> Result<Record<'_>, Flaw> {
    let fields: Vec<&str> = line.split_whitespace().take(USER + 1).collect();
    if fields.len() <= LIMIT {
        return Err(Flaw::Fields);
    }
    let number = |place: usize| match fields[place].parse::<f64>() {
        Ok(value) if value.is_finite() => Ok(value as i64),
        _ => Err(Flaw::Unreadable),
    };
    number(NUMBER)?;
    let (allocated, requested) = (number(ALLOCATED)?, number(REQUESTED)?);
    Ok(Record {
        start: None,
        submit: number(SUBMIT)?,
        run: number(RUN)?,
        limit: number(LIMIT)?,
        width: if requested > 0 { requested } else { allocated },
        user: fields.get(USER).unwrap_or(&""),
    })
}
