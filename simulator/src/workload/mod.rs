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
    /// Before this, the log lacks some of the machine's jobs.
    pub complete_from: Seconds,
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
    /// When it really started.
    start: Option<i64>,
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

    /// Of a log that has only the jobs that ended after some time.
    fn first_end(&self) -> Option<i64> {
        None
    }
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
                let job = record.job(*users.entry(record.user.to_owned()).or_insert(new_user))?;
                Ok((job, record.start.and_then(|start| start.try_into().ok())))
            });
            match job {
                Ok(_) if jobs.len() == MAX_RECORDS => {
                    return Err(invalid!("it has over {MAX_RECORDS} jobs; replay a part of it"));
                }
                Ok(job) => jobs.push(job),
                Err(flaw) => *dropped.entry(flaw).or_default() += 1,
            }
        }
        let mut format = format.ok_or_else(|| invalid!("the file is empty"))?;
        let size = format.size();
        let first_end = format.first_end().and_then(|it| Seconds::try_from(it).ok());
        let complete_from = first_end.filter(|&end| is_cut_before(end, &jobs)).unwrap_or(0);
        // Until then the machine only seems empty, so no job may start earlier than it really did.
        let arrived = |(job, start): (Job, Option<Seconds>)| Job {
            submit: job.submit.max(start.unwrap_or(0).min(complete_from)),
            ..job
        };
        let size = MachineSize { processors: processors.or(size.processors), ..size };
        let fitted = Self::fitted(jobs.into_iter().map(arrived).collect(), dropped, size)?;
        Ok(Self { complete_from, ..fitted })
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
        Ok(Self { processors, node_size, jobs, complete_from: 0, dropped })
    }

    /// From the first submit, or from when the log is complete, to the last submit: the time that figures cover.
    pub fn window(&self) -> std::ops::Range<Seconds> {
        let submit = |job: Option<&Job>| job.map_or(0, |job| job.submit);
        let (first, last) = (submit(self.jobs.first()), submit(self.jobs.last()));
        (if self.complete_from < last { self.complete_from.max(first) } else { first })..last
    }
}

/// A log that begins with an empty machine has its first end within a usual job's time.
fn is_cut_before(first_end: Seconds, jobs: &[(Job, Option<Seconds>)]) -> bool {
    let first_submit = jobs.iter().map(|(job, _)| job.submit).min().unwrap_or(0);
    let shorter = jobs.iter().filter(|(job, _)| first_submit + job.run < first_end);
    2 * shorter.count() > jobs.len() && jobs.iter().any(|(job, _)| job.submit > first_end)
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
