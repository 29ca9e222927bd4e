//! Notices a scheduler that starts jobs which the forecast leaves waiting.
//!
//! One that keeps no reservation, or ranks jobs in another order than it lists them, does. For a
//! while after that, no excuse outlives a change in the queue, and the guard allows for any order.
//! If it is always wider jobs that go first, the forecast follows suit.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::forecast::{Forecast, NEVER};
use crate::snapshot::{WaitingJob, digest};

const MEMORY: Duration = Duration::from_secs(3 * 24 * 3600);
/// Jobs overrun their limits a little, so a reservation that slips by less means nothing.
const SLIP: Duration = Duration::from_secs(120);
const WATCHED: usize = 32;
/// So many wider jobs in a row are no chance.
const PROOF: u8 = 3;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Distrust {
    pub until: Duration,
    /// From the last poll: some of the jobs that wait on, each with its cores and the reserved job
    /// that it is behind; and each reserved job with its time.
    behind: Vec<(String, u32, String)>,
    reserved: Vec<(String, Duration)>,
    /// How often in a row the job that went first was the wider one.
    wider: u8,
}

impl Distrust {
    /// The order in which the scheduler seems to go through the queue.
    pub fn order<'a>(&self, listed: &'a [WaitingJob]) -> Vec<&'a WaitingJob> {
        let mut queue = Vec::from_iter(listed);
        if self.wider >= PROOF {
            queue.sort_by_key(|job| Reverse(job.request.cores));
        }
        queue
    }

    /// While it lasts, gives a value that changes with the queue.
    pub fn observe(
        &mut self,
        cluster: &Cluster,
        forecast: &Forecast,
        now: Duration,
    ) -> Option<u64> {
        if let Some((overtaken, overtaker)) = self.overtaking(forecast, now) {
            self.until = now + MEMORY;
            self.wider = if overtaker > overtaken { self.wider.saturating_add(1) } else { 0 };
        }
        self.behind.clear();
        for due in &forecast.reservations {
            let is_rival =
                |job: &&WaitingJob| job.pools.iter().any(|&it| cluster.overlap(it, due.pool));
            let later =
                forecast.left.iter().map(|&(job, _)| job).skip_while(|job| job.id != due.job.id);
            let passed_over = forecast.passed_over.iter().copied().take(WATCHED);
            let rivals = later.skip(1).take(WATCHED).chain(passed_over).filter(is_rival);
            self.behind
                .extend(rivals.map(|job| (job.id.clone(), job.request.cores, due.job.id.clone())));
        }
        let reserved = forecast.reservations.iter().filter(|due| due.after != NEVER);
        self.reserved = reserved.map(|due| (due.job.id.clone(), now + due.after)).collect();
        let first = self.reserved.first().map(|(job, _)| job);
        (now < self.until).then(|| digest((forecast.running_jobs, first)))
    }

    /// The cores of a reserved job that is now due later, and of the widest that has left the queue
    /// from behind it.
    fn overtaking(&self, forecast: &Forecast, now: Duration) -> Option<(u32, u32)> {
        let slipped =
            forecast.reservations.iter().filter(|due| due.after != NEVER).find(|due| {
                self.reserved
                    .iter()
                    .any(|(job, was_due)| *job == due.job.id && now + due.after > *was_due + SLIP)
            })?;
        let has_left = |(id, ..): &&(String, u32, String)| {
            let mut waiting = forecast.starts.iter().map(|it| it.job).chain(forecast.unstarted());
            waiting.all(|job| job.id != *id)
        };
        let behind = self.behind.iter().filter(|(.., first)| *first == slipped.job.id);
        let widest = behind.filter(has_left).map(|&(_, cores, _)| cores).max()?;
        Some((slipped.job.request.cores, widest))
    }
}
