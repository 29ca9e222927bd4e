//! Reads workload logs.

mod sacct;
mod swf;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use gleaner_workunits::text::{Encoding, Lines};
use gleaner_workunits::{Invalid, Size, invalid};

use crate::Seconds;

const LONGEST_LINE: Size = Size(16 << 20);
const MAX_RECORDS: usize = 20_000_000;
const YEAR: i64 = 365 * 24 * 3600;
/// Covers Unix times as well as times from the log's start.
const LATEST_SUBMIT: i64 = 130 * YEAR;
const LONGEST_RUN: i64 = 10 * YEAR;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Job {
    pub submit: Seconds,
    /// No more than `limit`.
    pub run: Seconds,
    pub limit: Seconds,
    /// In processors.
    pub width: u32,
    pub user: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Workload {
    pub processors: u32,
    /// Processors to a node, as far as the log tells.
    pub node_size: u32,
    /// In order of arrival. There is at least one.
    pub jobs: Vec<Job>,
    /// How many records were left out, by cause.
    pub dropped: BTreeMap<Flaw, usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    Fields,
    Unreadable,
    SubmitTime,
    RunTime,
    Unfinished,
    NoWidth,
    TooWide,
}

impl Flaw {
    pub fn words(self) -> &'static str {
        match self {
            Self::Fields => "a wrong number of fields",
            Self::Unreadable => "a field that cannot be read",
            Self::SubmitTime => "no usable submit time",
            Self::RunTime => "no usable run time",
            Self::Unfinished => "a job that had not ended",
            Self::NoWidth => "no processors",
            Self::TooWide => "more processors than the machine has",
        }
    }
}

/// A job as the log gives it. What is unknown is not positive.
struct Record<'a> {
    submit: i64,
    run: i64,
    limit: i64,
    width: i64,
    user: &'a str,
}

/// What a log says of its machine.
#[derive(Debug, Clone, Copy, Default)]
struct MachineSize {
    processors: Option<u32>,
    node_size: Option<u32>,
}

trait Format {
    /// `None` for a line that is not meant to be a job.
    fn record<'a>(&mut self, line: &'a str) -> Option<Result<Record<'a>, Flaw>>;
    fn size(&mut self) -> MachineSize;
}

impl Record<'_> {
    fn job(&self, user: u32) -> Result<Job, Flaw> {
        if !(0..=LATEST_SUBMIT).contains(&self.submit) {
            return Err(Flaw::SubmitTime);
        }
        let limit = if self.limit > 0 { self.limit.min(LATEST_SUBMIT) } else { self.run };
        let run = self.run.min(limit);
        if !(1..=LONGEST_RUN).contains(&run) {
            return Err(Flaw::RunTime);
        }
        let width = match self.width {
            ..=0 => return Err(Flaw::NoWidth),
            width => width.try_into().map_err(|_| Flaw::TooWide)?,
        };
        let [submit, run, limit] = [self.submit, run, limit].map(i64::unsigned_abs);
        Ok(Job { submit, run, limit, width, user })
    }
}

impl Workload {
    /// `processors` overrides the size that the log gives.
    pub fn open(path: &Path, processors: Option<u32>) -> Result<Self, Invalid> {
        let lines = Lines::open(path, Encoding::UTF8, LONGEST_LINE);
        lines.and_then(|lines| Self::read(lines, processors)).map_err(|e| e.within(path.display()))
    }

    fn read(mut lines: Lines, processors: Option<u32>) -> Result<Self, Invalid> {
        let (mut format, mut users) = (None::<Box<dyn Format>>, HashMap::<String, u32>::new());
        let (mut jobs, mut dropped) = (Vec::new(), BTreeMap::new());
        while let Some(line) = lines.read()? {
            let line = line.trim_ascii();
            let format = match &mut format {
                _ if line.is_empty() => continue,
                Some(format) => format,
                None if sacct::is_header(line) => {
                    format = Some(Box::new(sacct::Sacct::new(line)?));
                    continue;
                }
                None => format.insert(Box::new(swf::Swf::default())),
            };
            let Some(record) = format.record(line) else { continue };
            let job = record.and_then(|record| {
                let new_user = users.len() as u32;
                record.job(*users.entry(record.user.to_owned()).or_insert(new_user))
            });
            match job {
                Ok(_) if jobs.len() == MAX_RECORDS => {
                    return Err(invalid!("it has over {MAX_RECORDS} jobs; replay a part of it"));
                }
                Ok(job) => jobs.push(job),
                Err(flaw) => *dropped.entry(flaw).or_default() += 1,
            }
        }
        let size = format.ok_or_else(|| invalid!("the file is empty"))?.size();
        Self::fitted(
            jobs,
            dropped,
            MachineSize { processors: processors.or(size.processors), ..size },
        )
    }

    fn fitted(
        mut jobs: Vec<Job>,
        mut dropped: BTreeMap<Flaw, usize>,
        size: MachineSize,
    ) -> Result<Self, Invalid> {
        let (read, most) = (jobs.len(), size.processors.unwrap_or(u32::MAX));
        jobs.retain(|job| job.width <= most);
        if jobs.len() < read {
            *dropped.entry(Flaw::TooWide).or_default() += read - jobs.len();
        }
        if jobs.is_empty() {
            return Err(no_jobs(&dropped));
        }
        let processors = size.processors.ok_or_else(|| {
            invalid!("it does not say how large the machine is; give `--processors`")
        })?;
        jobs.sort_by_key(|job| job.submit);
        let node_size = size.node_size.unwrap_or(1).clamp(1, processors);
        Ok(Self { processors, node_size, jobs, dropped })
    }

    /// From the first submit to the last: the time that figures cover.
    pub fn window(&self) -> std::ops::Range<Seconds> {
        let submit = |job: Option<&Job>| job.map_or(0, |job| job.submit);
        submit(self.jobs.first())..submit(self.jobs.last())
    }
}

/// As in `8 with no usable run time, 1 with no processors`.
pub fn causes(dropped: &BTreeMap<Flaw, usize>) -> String {
    let causes = dropped.iter().map(|(flaw, count)| format!("{count} with {}", flaw.words()));
    causes.collect::<Vec<_>>().join(", ")
}

fn no_jobs(dropped: &BTreeMap<Flaw, usize>) -> Invalid {
    match dropped.keys().max() {
        None => invalid!("it holds no jobs"),
        Some(Flaw::Fields | Flaw::Unreadable) => invalid!(
            "it is not a workload log: Standard Workload Format or the output of `{}` is needed",
            sacct::COMMAND
        ),
        Some(_) => invalid!("none of its records can be used: {}", causes(dropped)),
    }
}

#[cfg(test)]
mod tests;
