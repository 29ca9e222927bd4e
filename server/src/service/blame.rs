//! Keeps a node that fails every program from using up the units' retries.

use std::collections::HashMap;

use gleaner_protocol::trouble::Trouble;
use gleaner_protocol::work::{Event, Sender};
use gleaner_workunits::lifecycle::{AT_ONCE, Ending};
use gleaner_workunits::{JobId, Span};

use super::leases::place;
use super::transaction::LeaseTransaction;
use crate::error::Result;
use crate::model::{Attempt, FailedAt, SetAside, Worker, millis};
use crate::rules::blame::{IN_A_ROW, Peer};
use crate::rules::{allocator, causes};

/// How long a failed unit waits for another node, if there is one.
const ELSEWHERE: Span = Span::from_secs(30);

/// A failure that is about to be counted.
pub struct Failing {
    attempt: Attempt,
    reason: String,
    is_quick: bool,
}

impl Failing {
    pub fn of(attempt: &Attempt, event: &Event) -> Option<Self> {
        let end = event.end.as_ref().filter(|_| attempt.ended.is_none())?;
        let Ending::Failed { reason } = &end.ending else { return None };
        let stderr =
            event.streams.as_ref().map(|it| causes::excerpt(&it.stderr)).unwrap_or_default();
        let words = stderr.lines().last().map_or(String::new(), |line| format!(" ({line:.200})"));
        attempt.volunteer().is_none().then(|| Self {
            attempt: attempt.clone(),
            reason: format!(
                "at least {IN_A_ROW} units in a row failed there, the last with {reason}{words}"
            ),
            is_quick: end.time < AT_ONCE,
        })
    }
}

impl LeaseTransaction<'_> {
    /// For a failure that has just been counted. `peers` spares a report of many failures its queries.
    pub async fn blame(
        &mut self,
        worker: &mut Worker,
        sender: &Sender,
        Failing { attempt, reason, is_quick }: Failing,
        peers: &mut HashMap<JobId, Peer>,
    ) -> Result<()> {
        let peer = match peers.get(&attempt.job) {
            Some(&peer) => peer,
            None => *peers.entry(attempt.job).or_insert(self.peer(worker, attempt.job).await?),
        };
        // A job that fails slowly everywhere would otherwise have its nodes blamed in turn for ever.
        if is_quick || self.job(attempt.job).await?.progress.done > 0 {
            worker.streak.add(attempt.job, attempt.index, attempt.id);
        }
        let is_to_blame = worker.streak.is_to_blame(peer);
        let (cluster, place, node) = (attempt.cluster.clone(), place(sender), attempt.node.clone());
        let until = if peer == Peer::None { 0 } else { self.tick + millis(ELSEWHERE) };
        let here =
            FailedAt { cluster: cluster.clone(), place: place.clone(), node: node.clone(), until };

        let Some(ended) = self.db.attempt(attempt.id).await? else { return Ok(()) };
        let mut elsewhere = Vec::new();
        self.amend(ended, |entry| {
            elsewhere = entry.failed_at(here, peer != Peer::None);
            let troubles = &mut entry.job.progress.troubles;
            if is_to_blame {
                troubles.note(
                    attempt.index,
                    Trouble::BadNode { node: node.clone(), reason: reason.clone() },
                );
            } else {
                elsewhere.iter().for_each(|earlier| troubles.acquit(&earlier.node));
            }
        })
        .await?;
        if !is_to_blame {
            // The unit fails here too, so its earlier nodes were not at fault.
            for FailedAt { cluster, place, .. } in elsewhere {
                self.db.lift_set_aside(attempt.job, &cluster, &place).await?;
            }
            return Ok(());
        }
        self.set_aside(attempt.job, &SetAside { cluster, place, node, reason }).await?;
        for id in worker.streak.take_back() {
            let Some(earlier) = self.db.attempt(id).await? else { continue };
            // A job that was reported as over stays so.
            if !self.db.job(earlier.job).await?.progress.state().is_over() {
                self.amend(earlier, |entry| entry.excuse()).await?;
            }
        }
        Ok(())
    }

    async fn peer(&mut self, worker: &Worker, job: JobId) -> Result<Peer> {
        if self.db.is_a_peer_at_work(worker.id, job).await? {
            return Ok(Peer::AtWork);
        }
        let (spec, peers) =
            (self.job(job).await?.spec.clone(), self.db.peers(worker.id, job, false).await?);
        let is_able =
            peers.iter().any(|(cluster, machine)| allocator::can_run(&spec, machine, cluster));
        Ok(if is_able { Peer::Able } else { Peer::None })
    }
}
