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
/// People's own text, which may hold the separator.
const FREE_TEXT: &str = "jobname workdir comment admincomment systemcomment constraints submitline \
                         stdin stdout stderr extra container licenses wckey";
/// In all of one row's text.
const MOST_BARS: usize = 256;

pub struct Sacct {
    /// In lower case.
    columns: Vec<String>,
    /// When jobs really started and ended, each with the change in busy processors.
    changes: Vec<(i64, i64)>,
    node_size: Option<u32>,
    /// When the first job ended.
    first_end: Option<i64>,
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
            None => Ok(Self { columns, changes: Vec::new(), node_size: None, first_end: None }),
        }
    }

    fn row<'a>(&self, line: &'a str) -> Option<Row<'a, '_>> {
        let (columns, pieces) = (&self.columns[..], Vec::from_iter(line.split('|')));
        match pieces.len().checked_sub(columns.len())? {
            0 => Some(Row { columns, fields: pieces }),
            1..=MOST_BARS => Some(Row { columns, fields: aligned(columns, &pieces)? }),
            _ => None,
        }
    }

    fn learn_size(&mut self, ran: Option<(i64, i64)>, width: i64, nodes: Option<i64>) {
        if let Some((start, end)) = ran.filter(|_| self.changes.len() < 2 * MAX_RECORDS) {
            self.changes.extend([(start, width), (end, -width)]);
        }
        let per_node = nodes.and_then(|nodes| width.checked_div(nodes)?.try_into().ok());
        self.node_size = self.node_size.max(per_node);
    }
}

/// A field for each column, where there are more pieces than columns. Free text takes those that are
/// over, so that the times and numbers fall into their own columns.
fn aligned<'a>(columns: &[String], pieces: &[&'a str]) -> Option<Vec<&'a str>> {
    let over = pieces.len() - columns.len();
    // For each column, and each number of pieces taken so far: how many were taken before it.
    let mut ways = vec![Vec::from_iter((0..=over).map(|taken| (taken == 0).then_some(0)))];
    for (place, column) in columns.iter().enumerate() {
        let (before, is_free) = (ways.last()?, FREE_TEXT.split(' ').any(|it| it == column));
        let least = before.iter().position(Option::is_some)?;
        let way = |taken: usize| match is_free {
            true => (least <= taken).then_some(least),
            false => {
                before[taken].filter(|_| may_hold(column, pieces[place + taken])).map(|_| taken)
            }
        };
        ways.push((0..=over).map(way).collect());
    }
    let (mut fields, mut taken) = (vec![""; columns.len()], over);
    for place in (0..columns.len()).rev() {
        taken = ways[place + 1][taken]?;
        fields[place] = pieces[place + taken];
    }
    Some(fields)
}

fn may_hold(column: &str, text: &str) -> bool {
    let is_a_word =
        ["Unknown", "None", "UNLIMITED", "Partition_Limit", "INVALID", ""].contains(&text);
    match column {
        "submit" | "eligible" | "start" | "end" => is_a_word || instant(text).is_some(),
        "elapsed" | "elapsedraw" | "timelimit" | "timelimitraw" => {
            is_a_word || length(text).is_some()
        }
        _ if CPUS.contains(&column) || NODES.contains(&column) => count(text).is_some(),
        _ if ID.contains(&column) => text.starts_with(|it: char| it.is_ascii_digit()),
        _ => true,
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
        let ran = row.ran();
        let (nodes, record) = (row.get(NODES).and_then(count), row.record(ran));
        let end = ran.map(|(_, end)| end).filter(|_| !row.is_unfinished());
        self.first_end = self.first_end.into_iter().chain(end).min();
        if let Ok(record) = &record {
            self.learn_size(ran, record.width, nodes);
        }
        Some(record)
    }

    fn first_end(&self) -> Option<i64> {
        self.first_end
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

    fn is_unfinished(&self) -> bool {
        self.get(&["state"]).is_some_and(|state| UNFINISHED.contains(&state))
            || self.get(&["end"]) == Some("Unknown")
    }

    fn limit(&self) -> Option<i64> {
        let minutes = self.get(&["timelimitraw"]).and_then(|raw| raw.parse::<u32>().ok());
        minutes.map(|minutes| i64::from(minutes) * 60).or_else(|| length(self.get(&["timelimit"])?))
    }

    /// From when to when. One that still runs is taken to run to its limit.
    fn ran(&self) -> Option<(i64, i64)> {
        let start = instant(self.get(&["start"])?)?;
        let after = |time: Option<i64>| start.checked_add(time?);
        let end = match self.is_unfinished() {
            true => after(self.limit().filter(|_| self.get(&["state"]) != Some("PENDING"))),
            false => self.get(&["end"]).and_then(instant),
        };
        Some((start, end.or_else(|| after(length(self.get(ELAPSED)?)))?))
    }

    fn record(&self, ran: Option<(i64, i64)>) -> Result<Record<'a>, Flaw> {
        let from_the_times = ran.map(|(start, end)| end.saturating_sub(start));
        let run = match self.get(ELAPSED) {
            _ if self.is_unfinished() => {
                from_the_times.filter(|&run| run > 0).ok_or(Flaw::Unfinished)?
            }
            Some(elapsed) => length(elapsed).ok_or(Flaw::Unreadable)?,
            None => from_the_times.unwrap_or(0),
        };
        // A held or dependent job asks for nothing until it is eligible.
        let eligible = self.get(&["eligible"]).and_then(instant);
        Ok(Record {
            submit: eligible.or_else(|| instant(self.get(ARRIVAL)?)).ok_or(Flaw::SubmitTime)?,
            run,
            start: ran.map(|(start, _)| start),
            limit: self.limit().unwrap_or(0),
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
