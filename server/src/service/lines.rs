//! A project's waiting jobs in the order of their turns. They are read a page at a time, so that a
//! lease costs the same however many wait behind those that it takes.

use std::cmp::Reverse;

use crate::error::Result;
use crate::model::Job;
use crate::store::{Db, JobClass, JobRank};

const GROWTH: u32 = 4;
const LARGEST_PAGE: u32 = 4096;

pub struct Line {
    /// Those that may have more jobs.
    pub classes: Vec<JobClass>,
    read_up_to: JobRank,
    page: u32,
    /// Jobs that let others of their priority go first, which are still to be read.
    standing_back: Vec<Job>,
}

impl Line {
    pub fn new(classes: Vec<JobClass>, first_page: u32) -> Self {
        let (read_up_to, page) = (JobRank::BEFORE_ALL, first_page.min(LARGEST_PAGE));
        Self { classes, read_up_to, page, standing_back: Vec::new() }
    }

    /// Also says whether more may follow.
    pub async fn next_page(&mut self, db: &mut Db, tick: i64) -> Result<(Vec<Job>, bool)> {
        let mut jobs = Vec::new();
        for class in &self.classes {
            jobs.extend(db.jobs_that_want_workers(class, self.read_up_to, self.page).await?);
            jobs.sort_by_key(JobRank::of);
            jobs.truncate(self.page as usize);
        }
        let last = jobs.last().filter(|_| jobs.len() == self.page as usize);
        let unfinished_priority = last.map(|job| job.spec.priority);
        self.read_up_to = last.map_or(self.read_up_to, JobRank::of);
        self.page = LARGEST_PAGE.min(self.page * GROWTH);

        jobs.splice(..0, std::mem::take(&mut self.standing_back));
        let waits =
            |job: &mut Job| job.stands_back(tick) && Some(job.spec.priority) == unfinished_priority;
        self.standing_back = jobs.extract_if(.., waits).collect();
        jobs.sort_by_key(|job| {
            Reverse((job.spec.priority, job.progress.resumable > 0, !job.stands_back(tick)))
        });
        Ok((jobs, unfinished_priority.is_some()))
    }
}
