//! Replays of made-up workloads, and of the real logs in `$GLEANER_SAMPLES/traces`.
#![allow(clippy::unwrap_used, reason = "all of this is a test")]

use std::path::PathBuf;

use gleaner_simulator::figures::{Figures, WaitChange};
use gleaner_simulator::replay::{
    Conditions, Placement, Policy, QueueVisibility, Replay, jittered, replay,
};
use gleaner_simulator::scheduler::{Backfill, Priority, Scheduler};
use gleaner_simulator::workload::{Job, Workload};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// Each job is its submit time, width, run time and limit.
fn workload(processors: u32, jobs: &[(u64, u32, u64, u64)]) -> Workload {
    let job = |&(submit, width, run, limit)| Job { submit, run, limit, width, user: width % 3 };
    let jobs = jobs.iter().map(job).collect();
    Workload { processors, node_size: 1, jobs, complete_from: 0, dropped: Default::default() }
}

/// On 32 processors, which it keeps about two thirds busy.
fn random_workload(seed: u64, jobs: usize) -> Workload {
    let (mut random, mut submit) = (Xoshiro256PlusPlus::seed_from_u64(seed), 0);
    let job = |_| {
        submit += random.random_range(0..1000);
        let limit = 60 * random.random_range(2..70);
        (submit, 1 << random.random_range(0..=5), random.random_range(1..=limit), limit)
    };
    workload(32, &(0..jobs).map(job).collect::<Vec<_>>())
}

fn run(workload: &Workload, conditions: &Conditions) -> Replay {
    replay(workload, conditions, &|_| ()).unwrap()
}

fn with(policy: Policy) -> Conditions {
    Conditions { policy, ..Conditions::standard(1) }
}

fn every_cluster() -> Vec<Conditions> {
    let easy = Scheduler::default();
    let schedulers = [
        easy,
        Scheduler { cycle: 30, ..easy },
        Scheduler { priority: Priority::Size, ..easy },
        Scheduler { priority: Priority::FairShare, ..easy },
        Scheduler { backfill: Backfill::NoReservation, ..easy },
        Scheduler { backfill: Backfill::Fcfs, ..easy },
    ];
    let listed = schedulers.map(|scheduler| Conditions { scheduler, ..Conditions::standard(2) });
    let counted = Conditions { visibility: QueueVisibility::Counted, ..Conditions::standard(2) };
    let shared = Conditions { share_nodes: true, ..Conditions::standard(8) };
    let packed = Conditions { placement: Placement::Ideal, ..shared.clone() };
    let unsaved = Conditions { unit_time: Some(600), ..shared.clone() };
    listed.into_iter().chain([counted, shared, packed, unsaved]).collect()
}

#[test]
fn figures_follow_their_definitions() {
    // The second job comes 3 s before a poll, and the placeholder then needs 5 s to leave.
    let workload = workload(2, &[(0, 1, 5000, 5000), (97, 1, 5000, 5000), (1000, 1, 1, 1)]);
    let Replay { figures, tally } = run(&workload, &with(Policy::Gleaner));
    assert_eq!(tally.starts, [0, 105, 5000]);
    assert_eq!((figures.held_max_s, figures.total_wait_s), (8, 4008));
    assert_eq!((figures.harvest_pct, figures.submits_per_hour), (100.0 * 95.0 / 97.0, 3.6));
}

#[test]
fn each_baseline_gives_a_node_back_in_its_own_time() {
    let workload = workload(2, &[(0, 1, 5000, 5000), (97, 1, 10, 10)]);
    let start = |policy| run(&workload, &with(policy)).tally.starts[1];
    assert_eq!([Policy::None, Policy::Naive, Policy::Cluborun].map(start), [97, 1800, 345]);
}

#[test]
fn what_an_ended_job_leaves_of_a_node_is_lost_unless_jobs_move_or_nodes_are_shared() {
    // From 100 s on, each of the two nodes has one job on one of its two processors.
    let jobs = [(0, 1, 9000, 9000), (0, 1, 100, 100), (0, 1, 9000, 9000), (8000, 4, 1, 1)];
    let figures = |placement, share_nodes| {
        let conditions = Conditions { placement, share_nodes, ..Conditions::standard(2) };
        run(&workload(4, &jobs), &conditions).figures
    };
    let Figures { harvest_pct, rest_pct, .. } = figures(Placement::Fixed, false);
    assert_eq!((harvest_pct, rest_pct.partly_used_nodes), (0.0, 100.0));
    assert!(figures(Placement::Ideal, false).harvest_pct > 98.0);
    assert!(figures(Placement::Fixed, true).harvest_pct > 98.0);
}

#[test]
fn a_unit_that_cannot_checkpoint_is_kept_whole_or_not_at_all() {
    // Two units end at 1,205 s, and the third has had 295 s when the second job needs its node.
    let workload = workload(2, &[(0, 1, 5000, 5000), (1500, 1, 5000, 5000)]);
    let conditions =
        Conditions { unit_time: Some(600), placeholder_time: 3600, ..with(Policy::Gleaner) };
    let Figures { harvest_pct, rest_pct, .. } = run(&workload, &conditions).figures;
    let seconds = [harvest_pct, rest_pct.lost_work, rest_pct.start_up_and_leaving];
    assert_eq!(seconds.map(|percent| (percent * 15.0).round()), [1200.0, 295.0, 5.0]);
}

#[test]
fn the_harvest_and_the_rest_make_up_what_owners_leave() {
    let workload = random_workload(3, 500);
    let limited = Conditions { max_nodes: Some(2), ..Conditions::standard(2) };
    assert!(run(&workload, &limited).figures.rest_pct.limits > 20.0);
    for conditions in every_cluster().into_iter().chain([limited, with(Policy::Cluborun)]) {
        let Replay { figures, tally } = run(&workload, &conditions);
        let owned: u64 = tally.load.iter().map(|level| level.owned).sum();
        let left = (32 * (tally.window.end - tally.window.start) - owned) as f64 / 3600.0;
        let rest: f64 = figures.rest_pct.causes().iter().map(|(_, percent)| percent).sum();
        let explained = (figures.harvest_pct + rest) / 100.0 * figures.idle_core_hours;
        assert!((explained - left).abs() < 1e-6, "{explained} of {left}: {conditions:?}");
    }
}

#[test]
fn a_scheduler_that_puts_wide_jobs_first_is_found_out() {
    let scheduler = Scheduler { priority: Priority::Size, ..Scheduler::default() };
    let workload = random_workload(4, 4000);
    let by_arrival = run(&workload, &with(Policy::Gleaner)).figures;
    let by_size = run(&workload, &Conditions { scheduler, ..with(Policy::Gleaner) }).figures;
    assert!(by_size.rest_pct.offers_to_owners < 0.2, "{by_size:?}");
    assert!(by_size.harvest_pct > by_arrival.harvest_pct - 1.0, "{by_size:?} {by_arrival:?}");
}

#[test]
fn skipping_polls_changes_nothing() {
    for (seed, conditions) in (0..30).zip(every_cluster().into_iter().cycle()) {
        let workload = random_workload(seed, 200);
        let every_poll = Conditions { skips_polls: false, ..conditions.clone() };
        let [skipping, full] = [&conditions, &every_poll].map(|way| run(&workload, way).figures);
        assert_eq!(skipping, full, "{conditions:?}");
    }
}

#[test]
fn no_job_starves_behind_placeholders_under_any_scheduler() {
    // The last job needs every node, and the one before it fits beside the first but is passed over.
    let jobs = [(0, 8, 40_000, 40_000), (1, 32, 60, 60), (2, 8, 600, 90_000), (50_001, 32, 9, 9)];
    let awkward = workload(32, &jobs);
    for conditions in every_cluster() {
        let held = run(&awkward, &conditions).figures.held_max_s;
        assert!(held <= 700, "held for {held} s under {conditions:?}");
        let Figures { held_p99_s, held_mean_s, .. } =
            run(&random_workload(9, 2000), &conditions).figures;
        // Where the policy is shown another order than the real one, a single job can decide the mean.
        let is_typical = held_mean_s < 15.0 || conditions.scheduler.priority != Priority::Arrival;
        assert!(held_p99_s <= 60 && is_typical, "{held_p99_s} {held_mean_s} {conditions:?}");
    }
}

#[test]
fn caution_trades_harvest_for_held_time() {
    let mut workload = random_workload(1, 4000);
    workload.jobs.iter_mut().for_each(|job| job.width -= job.width.min(job.run as u32 % 12) / 2);
    let [bold, careful] = [0, 10]
        .map(|caution| run(&workload, &Conditions { caution, ..with(Policy::Gleaner) }).figures);
    assert!(careful.harvest_pct < bold.harvest_pct);
    assert!(
        careful.held_over_60s_pct * 4.0 < bold.held_over_60s_pct,
        "{} {}",
        careful.held_over_60s_pct,
        bold.held_over_60s_pct
    );
}

#[test]
fn jitter_keeps_the_jobs_and_their_order() {
    let plain = random_workload(1, 100);
    let moved = jittered(&plain, 1);
    assert!(
        moved != plain
            && moved == jittered(&plain, 1)
            && moved.jobs.is_sorted_by_key(|job| job.submit)
    );
    for (plain, moved) in plain.jobs.iter().zip(&moved.jobs) {
        assert!(
            moved.submit - plain.submit <= 60 && Job { submit: plain.submit, ..*moved } == *plain
        );
    }
    let change = WaitChange::new(&[(100.0, 101.0), (100.0, 103.0)]);
    assert_eq!((change.mean_pct, change.standard_error_pct), (2.0, 1.0));
}

fn traces() -> PathBuf {
    PathBuf::from(std::env::var_os("GLEANER_SAMPLES").unwrap()).join("traces")
}

#[test]
#[ignore = "needs GLEANER_SAMPLES"]
fn with_no_scavenger_real_logs_give_the_reference_schedules() {
    let traces = traces();
    let table = std::fs::read_to_string(traces.join("baseline.csv")).unwrap();
    assert_eq!(table.lines().count(), 9);
    for row in table.lines().skip(1).map(|line| line.split(',').collect::<Vec<_>>()) {
        let workload = Workload::open(&traces.join(format!("{}.swf.gz", row[0])), None).unwrap();
        let backfill = if row[1] == "easy" { Backfill::Easy } else { Backfill::Fcfs };
        let scheduler = Scheduler { backfill, ..Scheduler::default() };
        let figures = run(&workload, &Conditions { scheduler, ..with(Policy::None) }).figures;
        let dropped: usize = workload.dropped.values().sum();
        let (idle, wait) = (figures.idle_core_hours, figures.total_wait_s);
        assert_eq!(format!("{dropped} {idle:.1} {wait}"), [row[4], row[10], row[12]].join(" "));
    }
}

/// Theta takes longest, and is left to the benchmark.
#[test]
#[ignore = "needs GLEANER_SAMPLES"]
fn on_real_logs_it_takes_nearly_all_idle_nodes_and_owners_barely_wait() {
    let traces = traces();
    let shared = |node_size| Conditions { share_nodes: true, ..Conditions::standard(node_size) };
    for (log, conditions, least) in [
        ("KTH-SP2-1996-2", Conditions::standard(1), 97.0),
        ("KTH-SP2-1996-2", Conditions { unit_time: Some(3600), ..Conditions::standard(1) }, 82.0),
        ("COARE-Saliksik-2020-cln", Conditions::standard(72), 81.5),
        ("COARE-Saliksik-2020-cln", shared(72), 98.0),
        ("RICC-2010-2", Conditions::standard(8), 95.5),
        ("RICC-2010-2", shared(8), 97.5),
    ] {
        let mut workload = Workload::open(&traces.join(format!("{log}.swf.gz")), None).unwrap();
        workload.jobs.truncate(40_000);
        let figures = run(&workload, &conditions).figures;
        let is_polite = figures.held_p99_s <= 10
            && figures.held_mean_s <= 8.0
            && figures.held_over_60s_pct <= 0.1;
        assert!(figures.harvest_pct >= least && is_polite, "{log}: {figures:?}");
    }
}
