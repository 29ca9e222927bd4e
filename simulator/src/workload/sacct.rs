//! The output of Slurm's `sacct --parsable2`, with whichever columns the user chose.

use chrono::NaiveDateTime;
use gleaner_workunits::{Invalid, Span, invalid};

use super::{Flaw, Format, MAX_RECORDS, MachineSize, Record};

pub const COMMAND: &str = "sacct --allusers --allocations --parsable2 --starttime=now-90days \
                           --format=JobID,User,Submit,Start,End,Timelimit,NCPUS,NNodes";

// For each fact, the columns that can give it, the best first.
const ID: &[&str] = &["jobid", "jobidraw"];
const ARRIVAL: &[&str] = &["submit", "eligible"];
const ELAPSED: &[&str] = &["elapsedraw", "elapsed"];
const CPUS: &[&str] = &["alloccpus", "ncpus", "reqcpus"];
const NODES: &[&str] = &["allocnodes", "nnodes"];
const USER: &[&str] = &["user", "uid", "account"];
const UNFINISHED: &[&str] = &["RUNNING", "PENDING", "SUSPENDED"];

pub struct Sacct {
    /// In lower case.
    columns: Vec<String>,
    /// When jobs really started and ended, each with the change in busy processors.
    changes: Vec<(i64, i64)>,
    node_size: Option<u32>,
}

struct Row<'a, 'c> {
    columns: &'c [String],
    fields: Vec<&'a str>,
}

pub fn is_header(line: &str) -> bool {
    let is_known = |name: &str| {
        let mut known = [ID, ARRIVAL, ELAPSED, CPUS].into_iter().flatten();
        known.any(|known| known.eq_ignore_ascii_case(name))
    };
    !line.starts_with(';') && line.contains('|') && line.split('|').any(is_known)
}

impl Sacct {
    pub fn new(header: &str) -> Result<Self, Invalid> {
        let columns: Vec<String> = header.split('|').map(str::to_lowercase).collect();
        let has = |names: &[&str]| columns.iter().any(|column| names.contains(&column.as_str()));
        let needs = [
            ("Submit", has(ARRIVAL)),
            ("NCPUS", has(CPUS)),
            ("Elapsed, or Start and End", has(ELAPSED) || (has(&["start"]) && has(&["end"]))),
        ];
        match needs.iter().find(|(_, is_there)| !is_there) {
            Some((name, _)) => Err(invalid!("the column {name} is missing; use `{COMMAND}`")),
            None => Ok(Self { columns, changes: Vec::new(), node_size: None }),
        }
    }

    fn row<'a>(&self, line: &'a str) -> Option<Row<'a, '_>> {
        let (columns, mut fields) = (&self.columns[..], Vec::from_iter(line.split('|')));
        // A job's name may hold the separator.
        if let Some(name) = columns.iter().position(|column| column == "jobname") {
            fields.drain(name..name + fields.len().checked_sub(columns.len())?);
        }
        (fields.len() == columns.len()).then_some(Row { columns, fields })
    }

    fn learn_size(&mut self, ran: Option<(i64, i64)>, width: i64, nodes: Option<i64>) {
        if let Some((start, end)) = ran.filter(|_| self.changes.len() < 2 * MAX_RECORDS) {
            self.changes.extend([(start, width), (end, -width)]);
        }
        let per_node = nodes.and_then(|nodes| width.checked_div(nodes)?.try_into().ok());
        self.node_size = self.node_size.max(per_node);
    }
}

impl Format for Sacct {
    fn record<'a>(&mut self, line: &'a str) -> Option<Result<Record<'a>, Flaw>> {
        let Some(row) = self.row(line) else { return Some(Err(Flaw::Fields)) };
        let is_step = row.get(ID).is_some_and(|id| id.contains('.'));
        // Outputs that were joined repeat the header.
        if is_step || is_header(line) && row.fields[0].eq_ignore_ascii_case(&self.columns[0]) {
            return None;
        }
        let (ran, nodes, record) = (row.ran(), row.get(NODES).and_then(count), row.record());
        if let Ok(record) = &record {
            self.learn_size(ran, record.width, nodes);
        }
        Some(record)
    }

    /// `sacct` does not tell the machine's size, so the most that was ever in use stands for it.
    fn size(&mut self) -> MachineSize {
        self.changes.sort_unstable();
        let busy = self.changes.iter().scan(0, |busy, (_, change)| {
            *busy += change;
            Some(*busy)
        });
        let processors = busy.max().and_then(|most| most.try_into().ok()).filter(|&most| most > 0);
        MachineSize { processors, node_size: self.node_size }
    }
}

impl<'a> Row<'a, '_> {
    fn get(&self, names: &[&str]) -> Option<&'a str> {
        let place = |name: &&str| self.columns.iter().position(|column| column == name);
        Some(self.fields[names.iter().find_map(place)?].trim())
    }

    /// From when to when.
    fn ran(&self) -> Option<(i64, i64)> {
        let start = instant(self.get(&["start"])?)?;
        let end = self.get(&["end"]).and_then(instant);
        Some((start, end.or_else(|| start.checked_add(length(self.get(ELAPSED)?)?))?))
    }

    fn record(&self) -> Result<Record<'a>, Flaw> {
        let is_unfinished = self.get(&["state"]).is_some_and(|state| UNFINISHED.contains(&state));
        if is_unfinished || self.get(&["end"]) == Some("Unknown") {
            return Err(Flaw::Unfinished);
        }
        let run = match self.get(ELAPSED) {
            Some(elapsed) => length(elapsed).ok_or(Flaw::Unreadable)?,
            None => self.ran().map_or(0, |(start, end)| end.saturating_sub(start)),
        };
        let minutes = self.get(&["timelimitraw"]).and_then(|raw| raw.parse::<u32>().ok());
        let limit = minutes.map(|minutes| i64::from(minutes) * 60);
        // A held or dependent job asks for nothing until it is eligible.
        let eligible = self.get(&["eligible"]).and_then(instant);
        Ok(Record {
            submit: eligible.or_else(|| instant(self.get(ARRIVAL)?)).ok_or(Flaw::SubmitTime)?,
            run,
            limit: limit.or_else(|| length(self.get(&["timelimit"])?)).unwrap_or(0),
            width: self.get(CPUS).and_then(count).ok_or(Flaw::Unreadable)?,
            user: self.get(USER).unwrap_or_default(),
        })
    }
}

/// Local time, or Unix time under `SLURM_TIME_FORMAT=%s`.
fn instant(text: &str) -> Option<i64> {
    let local = || Some(text.parse::<NaiveDateTime>().ok()?.and_utc().timestamp());
    text.parse().ok().or_else(local)
}

/// Seconds, or `[[days-]hours:]minutes:seconds`.
fn length(text: &str) -> Option<i64> {
    let span: Span = match text.matches(':').count() {
        0 => return text.parse().ok(),
        1 => format!("00:{text}").parse().ok()?,
        _ => text.parse().ok()?,
    };
    span.duration().as_secs().try_into().ok()
}

/// `sacct` writes 2048 as `2K` and 1536 as `1.50K`.
fn count(text: &str) -> Option<i64> {
    let (number, unit) = text.strip_suffix('K').map_or((text, 1.0), |number| (number, 1024.0));
    let count = (number.parse::<f64>().ok()? * unit).round();
    (0.0..=f64::from(u32::MAX)).contains(&count).then_some(count as i64)
}
