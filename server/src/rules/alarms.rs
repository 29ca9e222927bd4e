//! The grid's own troubles. Each is told once, and again only after it has passed.

use gleaner_protocol::events::EventKind;
use gleaner_workunits::{JobId, Size, Span};

use super::waiting::{self, Grid};
use crate::model::{Cluster, Job, millis, span};
use crate::room::Disk;

/// The least time with no result or checkpoint after which a job has stalled.
pub const STALL: Span = Span::from_secs(3 * 3600);
/// When the whole grid stands still, a few jobs a day say so well enough.
const MOST_STALLED: usize = 10;
const DAY: Span = Span::from_secs(24 * 3600);
/// A disk is nearly full with less than this free, and less than a tenth.
const AMPLE: Size = Size::gibibytes(10);
/// While its last placeholders run out, a cluster's budget seems spent only now and then.
const BUDGET_SETTLES: Span = Span::from_secs(12 * 3600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Alarm {
    pub kind: EventKind,
    /// Tells it from the others of its kind.
    pub subject: String,
    pub job: Option<JobId>,
    /// A sentence that stands alone.
    pub detail: String,
    /// If not, it only keeps an alarm that stands already from ending.
    pub is_due: bool,
    /// It stands for at least this long.
    pub kept_for: Span,
}

/// An alarm that has been told.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Standing {
    pub kind: EventKind,
    pub subject: String,
    pub kept_until: i64,
}

impl Alarm {
    pub fn new(kind: EventKind, subject: impl ToString, detail: String) -> Self {
        let subject = subject.to_string();
        Self { kind, subject, job: None, detail, is_due: true, kept_for: Span::ZERO }
    }

    pub fn standing_from(&self, now: i64) -> Standing {
        let kept_until = now + millis(self.kept_for);
        Standing { kind: self.kind, subject: self.subject.clone(), kept_until }
    }

    pub fn is(&self, standing: &Standing) -> bool {
        self.kind == standing.kind && self.subject == standing.subject
    }
}

impl Standing {
    /// What is told when it ends.
    pub fn all_clear(&self) -> Option<Alarm> {
        let (name, is_told) = (&self.subject, self.kind == EventKind::ClusterSilent);
        let detail = format!("the scavenger of cluster {name} is heard from again");
        is_told.then(|| Alarm::new(EventKind::ClusterReturned, name, detail))
    }
}

/// The alarms that begin, and those that end.
pub fn changes(
    mut standing: Vec<Standing>,
    current: Vec<Alarm>,
    now: i64,
) -> (Vec<Alarm>, Vec<Standing>) {
    let (old, mut new): (Vec<_>, Vec<_>) =
        current.into_iter().partition(|alarm| standing.iter().any(|it| alarm.is(it)));
    let is_a_recent_stall = |it: &&Standing| it.kind == EventKind::Stalled && it.kept_until > now;
    let mut stalls = standing.iter().filter(is_a_recent_stall).count()..MOST_STALLED;
    new.retain(|alarm| {
        alarm.is_due && (alarm.kind != EventKind::Stalled || stalls.next().is_some())
    });
    standing.retain(|it| it.kept_until <= now && !old.iter().any(|alarm| alarm.is(it)));
    (new, standing)
}

/// `is_steady`: the server has been within reach for long enough to have heard from everybody.
pub fn of_cluster(cluster: &Cluster, is_steady: bool) -> Vec<Alarm> {
    let (Cluster { name, profile, .. }, mut alarms) = (cluster, Vec::new());
    if let Some(silence) = cluster.silence.filter(|_| cluster.is_silent()) {
        let detail =
            format!("the scavenger of cluster {name} has been silent for {}", silence.roughly());
        alarms.push(Alarm {
            is_due: is_steady,
            ..Alarm::new(EventKind::ClusterSilent, name, detail)
        });
    }
    if profile.is_out_of_budget || profile.nodes.placeholder == 0 {
        let detail = format!("cluster {name} has spent its budget, and takes no more nodes");
        let alarm = Alarm::new(EventKind::BudgetSpent, name, detail);
        alarms.push(Alarm { is_due: profile.is_out_of_budget, kept_for: BUDGET_SETTLES, ..alarm });
    }
    alarms
}

/// `place` tells this server's disk from those of other replicas.
pub fn of_disk(Disk { size, free }: Disk, place: &str) -> Option<Alarm> {
    let (little, [left, all]) = (AMPLE.0.min(size / 10), [free, size].map(|it| Size(it).roughly()));
    let detail = format!(
        "the server's disk, at {place}, has {left} free, of {all}; delete old jobs, or give it more room"
    );
    let alarm =
        Alarm { is_due: free < little, ..Alarm::new(EventKind::DiskNearlyFull, place, detail) };
    (free < 2 * little).then_some(alarm)
}

/// `is_busy`: some job has units running.
pub fn of_jobs(jobs: &[Job], grid: &Grid, is_busy: bool, now: i64) -> Vec<Alarm> {
    let stalled = |job: &Job| {
        let Job { id, spec, progress, .. } = job;
        let quiet = span(now - progress.quiet_since?);
        // Units that cannot checkpoint show nothing until they end.
        let usual = spec.unbroken_time().max(job.measured_time());
        let waits_its_turn =
            !progress.has_begun && is_busy && waiting::nothing_fits(spec, grid).is_none();
        if quiet < STALL.max(usual + usual) || waits_its_turn {
            return None;
        }
        let (name, time) = (spec.title(), quiet.roughly());
        let reason = waiting::reasons(spec, progress, grid, &[]).into_iter().next();
        let reason = reason.map(|it| format!(": {it}")).unwrap_or_default();
        let detail =
            format!("job {id} ({name}) has had no result or checkpoint for {time}{reason}");
        Some(Alarm { job: Some(*id), kept_for: DAY, ..Alarm::new(EventKind::Stalled, id, detail) })
    };
    jobs.iter().filter_map(stalled).collect()
}

#[cfg(test)]
mod tests {
    use gleaner_protocol::cluster::Profile;

    use super::*;

    const HOUR: i64 = 3_600_000;

    /// The kinds that are told, as the looks follow each other an hour apart.
    fn told(looks: impl IntoIterator<Item = Vec<Alarm>>) -> Vec<(i64, EventKind)> {
        let (mut standing, mut told) = (Vec::new(), Vec::new());
        for (hour, current) in (0..).zip(looks) {
            let (begun, ended) = changes(standing.clone(), current, hour * HOUR);
            standing.retain(|it| !ended.contains(it));
            told.extend(ended.iter().filter_map(Standing::all_clear).map(|it| (hour, it.kind)));
            for alarm in begun {
                standing.push(alarm.standing_from(hour * HOUR));
                told.push((hour, alarm.kind));
            }
        }
        told
    }

    fn cluster(silence: u64, is_out_of_budget: bool, placeholders: u32) -> Cluster {
        let mut profile = Profile { is_out_of_budget, ..Profile::default() };
        profile.nodes.placeholder = placeholders;
        let (name, silence) = ("alpha".parse().unwrap(), Some(Span::from_secs(silence)));
        let (projects, restraint) = Default::default();
        Cluster { id: 1, name, projects, profile, silence, restraint, kept: 0, retired: false }
    }

    #[test]
    fn a_servers_own_absence_neither_begins_nor_ends_a_silence() {
        let looks = [(900, false), (900, true), (900, true), (900, false), (1, false), (1, true)];
        let looks = looks.map(|(silence, steady)| of_cluster(&cluster(silence, false, 1), steady));
        assert_eq!(told(looks), [(1, EventKind::ClusterSilent), (4, EventKind::ClusterReturned)]);
    }

    #[test]
    fn a_budget_is_spent_once_until_nodes_are_taken_again() {
        let running_out = [(false, 0), (true, 1), (false, 1), (true, 0)];
        let looks = [&running_out[..], &[(false, 0); 20], &[(true, 0), (false, 1), (true, 0)]];
        let looks =
            looks.concat().into_iter().map(|(out, n)| of_cluster(&cluster(1, out, n), true));
        assert_eq!(told(looks), [1, 26].map(|hour| (hour, EventKind::BudgetSpent)));
    }

    #[test]
    fn a_disk_that_hovers_at_the_limit_is_told_once() {
        let look =
            |free: u64| Vec::from_iter(of_disk(Disk { size: 1 << 40, free: free << 30 }, ""));
        let told = told([50, 11, 9, 11, 9, 30, 9].map(look));
        assert_eq!(told, [2, 6].map(|hour| (hour, EventKind::DiskNearlyFull)));
    }

    #[test]
    fn stalled_jobs_are_told_ten_a_day_and_each_once() {
        let stalled =
            |id| Alarm { kept_for: DAY, ..Alarm::new(EventKind::Stalled, id, String::new()) };
        let hours =
            told((0..80).map(|_| (0..25).map(stalled).collect())).into_iter().map(|it| it.0);
        assert_eq!(Vec::from_iter(hours), [&[0; 10][..], &[24; 10], &[48; 5]].concat());
    }

    #[test]
    fn a_job_stalls_after_hours_or_twice_its_units_time() {
        let (clusters, standalone, full_projects) = Default::default();
        let grid = Grid { clusters, standalone, full_projects, is_out_of_room: false };
        let first_hour = |keys: &str| {
            let mut job =
                Job::for_a_test(&format!("command = ['a']\nsplit.range = '1'\n{keys}"), 1);
            job.progress.quiet_since = Some(0);
            let jobs = [job];
            (0..99).find(|hour| !of_jobs(&jobs, &grid, true, hour * HOUR).is_empty())
        };
        assert_eq!([first_hour(""), first_hour("needs.expected_time = '5h'")], [Some(3), Some(10)]);
    }
}
