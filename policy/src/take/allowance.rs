//! How many nodes and placeholders may be added at one poll.

use std::cmp::min_by_key;

use super::vacancies::Vacancies;
use crate::headroom::tightest;
use crate::placeholder::Phase;
use crate::snapshot::{Limit, Measure, Snapshot};
use crate::state::PolicyState;
use crate::{Hindrance, Settings};

/// Bounds both the commands of one poll and the placeholders that wait in the queue.
const MAX_WAITING: usize = 32;
/// After a failure, this many placeholders find out whether the fault has cleared.
const PROBES: usize = 1;

pub struct Allowance {
    /// A part counts as a node.
    pub nodes: usize,
    /// How many of those may be idle nodes.
    pub idle_nodes: usize,
    pub jobs: usize,
    /// The limit that allows the fewest nodes.
    pub tightest: Hindrance,
}

impl Allowance {
    /// `limit` is the most nodes that may be held now.
    pub fn new(
        state: &PolicyState,
        vacancies: &Vacancies,
        limit: usize,
        snapshot: &Snapshot,
        settings: &Settings,
    ) -> Self {
        let (mut all, mut held, mut waiting, mut unproven) = (0, 0, 0, 0);
        for own in state.placeholders.values() {
            // One that has ended counts until the server has said whether it worked.
            unproven += usize::from(own.is_unproven());
            if own.phase != Phase::Gone {
                (all, held) = (all + 1, held + own.nodes.len());
                waiting += usize::from(own.is_unstarted());
            }
        }
        let on_trial = state.backoff.failures > 0 || state.has_suspects();
        let probes = PROBES.saturating_sub(unproven) * snapshot.narrowest();
        let probes = if on_trial { probes } else { usize::MAX };

        let (Settings { max_jobs, keep_free, .. }, limits) = (settings, &snapshot.limits);
        let most = |limit: &Limit| usize::try_from(limit.most).unwrap_or(usize::MAX);
        let (max_jobs, job_limit) = match tightest(limits, &Measure::Jobs) {
            Some(it) if it.most < u64::from(*max_jobs) => {
                (most(it), Hindrance::SiteLimit(it.name.clone()))
            }
            _ => (*max_jobs as usize, Hindrance::JobLimit(*max_jobs)),
        };
        let jobs_left = max_jobs.saturating_sub(all);
        let max_waiting = tightest(limits, &Measure::WaitingJobs).map_or(MAX_WAITING, most);
        let queue_room = max_waiting.min(MAX_WAITING).saturating_sub(waiting);
        let unless_spent = |jobs: usize| if jobs == 0 { 0 } else { usize::MAX };
        let kept_free = vacancies.idle_nodes.min(*keep_free as usize);
        let [first, others @ ..] = [
            (limit.saturating_sub(held), Hindrance::NodeLimit(limit)),
            (vacancies.count() - kept_free, Hindrance::KeepFree(*keep_free)),
            (unless_spent(jobs_left), job_limit),
            (unless_spent(queue_room), Hindrance::QueueIsFull),
            (probes, Hindrance::Probing),
        ];
        let (nodes, tightest) = others.into_iter().fold(first, |a, b| min_by_key(a, b, |it| it.0));
        // Where jobs are scarce, half are saved for the nodes that come free next.
        let jobs = if jobs_left >= nodes { jobs_left } else { jobs_left.div_ceil(2) };
        let idle_nodes = nodes.min(vacancies.idle_nodes - kept_free);
        Self { nodes, idle_nodes, jobs: jobs.min(queue_room), tightest }
    }
}
