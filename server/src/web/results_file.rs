//! A job's results and plots as one page that needs no server.

use std::collections::HashSet;

use askama::Template;
use gleaner_protocol::jobs::{JobStatus, UnitResult};
use gleaner_protocol::table::Column;
use gleaner_workunits::{Invalid, UnitIndex};

use super::{STYLE, results, show};
use crate::plots::{self, Choice, Sample, Target};

/// More would make a browser slow.
const MOST_ROWS: usize = 10_000;
const MOST_CELLS: usize = 300_000;
const LONGEST_CELL: usize = 200;

/// It is offered each row, and its text is then the page.
#[derive(Template)]
#[template(path = "results-file.html")]
pub struct ResultsFile {
    job: JobStatus,
    columns: Vec<(String, Column)>,
    rows: Vec<(UnitIndex, Vec<String>)>,
    listed: HashSet<UnitIndex>,
    offered: usize,
    sample: Sample,
}

impl ResultsFile {
    pub fn new(job: &JobStatus) -> Result<Self, Invalid> {
        Ok(Self {
            columns: results::columns(&job.columns),
            sample: Sample::new(&job.columns, Choice::default())?,
            job: job.clone(),
            rows: Vec::new(),
            listed: HashSet::new(),
            offered: 0,
        })
    }

    pub fn offer(&mut self, row: &UnitResult) {
        self.offered += 1;
        self.sample.offer(row);
        if self.rows.len() < MOST_ROWS.min(MOST_CELLS / self.columns.len()) {
            let cells =
                self.columns.iter().map(|(_, column)| show::cut(&column.of(row), LONGEST_CELL));
            self.rows.push((row.index, cells.collect()));
            self.listed.insert(row.index);
        }
    }

    fn link_to(&self, target: &Target) -> Option<String> {
        match target {
            Target::Unit(index) if self.listed.contains(index) => Some(format!("#unit-{index}")),
            _ => None,
        }
    }
}
