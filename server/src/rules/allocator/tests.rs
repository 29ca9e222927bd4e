use gleaner_protocol::work::TimeOffer;

use super::*;
use crate::rules::share::Share;

const HOUR: i64 = 3600;

fn cores(cores: u32) -> Resources {
    Resources { cores, ..Resources::default() }
}

fn claim(job: usize, width: u32, seconds: u64) -> Claim {
    Claim {
        job: JobId(job as i64),
        need: cores(width),
        deposit: Span::from_secs(seconds),
        may_queue: true,
        is_choosy: false,
    }
}

/// The job of each unit allocated, where all have plenty.
fn dealt(offer: &Offer, queues: Vec<ProjectQueue>) -> Vec<usize> {
    let (mut allocator, mut jobs) = (Allocator::new(offer, queues), Vec::new());
    while let Some(claim) = allocator.next_claim() {
        jobs.extend(allocator.allocate(claim, true).then_some(claim.job.0 as usize));
    }
    jobs
}

/// Grants to one project's jobs 0, 1, … of these widths, on a four-core worker.
fn grants(free: u32, loads: &[(i64, u32, u32)], widths: &[u32]) -> Vec<usize> {
    let loads = loads.iter().map(|&(job, units, ahead)| Load { job: JobId(job), units, ahead });
    let offer =
        Offer { capacity: cores(4), free: cores(free), loads: loads.collect(), ..Offer::default() };
    let claims = widths.iter().enumerate().map(|(job, &width)| claim(job, width, 1)).collect();
    let jobs = dealt(
        &offer,
        vec![ProjectQueue { core_seconds: 0.0, weight: 1.0, claims, has_more: false }],
    );
    (0..widths.len()).map(|job| jobs.iter().filter(|&&it| it == job).count()).collect()
}

#[test]
fn later_jobs_fill_what_earlier_ones_leave() {
    assert_eq!(grants(4, &[], &[3, 1]), [1, 1]);
    assert_eq!(grants(1, &[(0, 3, 0)], &[1, 1]), [1, 0]);
}

#[test]
fn idle_gpus_go_to_the_job_that_needs_them_though_another_of_its_project_is_first() {
    let room = Resources { gpus: 2, ..cores(4) };
    let offer = Offer { capacity: room, free: room, ..Offer::default() };
    let gpu = Claim { need: Resources { gpus: 1, ..cores(1) }, is_choosy: true, ..claim(2, 1, 1) };
    let queue = |core_seconds| ProjectQueue {
        core_seconds,
        weight: 1.0,
        claims: [].into(),
        has_more: true,
    };
    let mut allocator = Allocator::new(&offer, vec![queue(99.0), queue(0.0)]);
    allocator.fill_up(0, [claim(0, 1, 1)].into(), false);
    allocator.fill_up(1, [claim(1, 1, 1), gpu].into(), false);
    let turns = std::iter::from_fn(|| {
        allocator.next_claim().map(|it| (it.job.0, allocator.allocate(it, true)))
    });
    assert_eq!(Vec::from_iter(turns.filter(|it| it.1).map(|it| it.0)), [2, 2, 1, 1]);
}

#[test]
fn narrow_units_drain_to_let_a_wide_one_in() {
    assert_eq!(grants(2, &[(1, 2, 0)], &[3, 1]), [0, 0]);
    assert_eq!(grants(3, &[(1, 1, 0)], &[3, 1]), [1, 0]);
}

#[test]
fn short_units_are_leased_ahead_within_bounds_and_give_way_to_an_earlier_job() {
    assert_eq!(grants(0, &[(0, 10, 100)], &[1]), [94]);
    assert_eq!(grants(0, &[(0, 10, u32::MAX)], &[1]), [MAX_LEASES as usize]);
    assert_eq!(grants(0, &[(1, 4, 100)], &[1, 1]), [4, 0]);
}

#[test]
fn the_longest_placeholder_takes_units_of_any_length() {
    let on_offer = |left| {
        let time = TimeOffer {
            left: Span::from_secs(left),
            longest: Span::from_secs(100),
            usual: Span::from_secs(1800),
        };
        time_on_offer(&Offer { time: Some(time), ..Offer::default() })
    };
    assert_eq!((on_offer(50), on_offer(90)), (Span::from_secs(50), Span::MAX));
}

/// A 16-core worker and two projects with weights 3 and 1, in steps of a second.
struct Grid {
    shares: [Share; 2],
    /// Each project's units: their cores and seconds.
    shapes: [(u32, i64); 2],
    /// The project of each running unit, and its start.
    running: Vec<(usize, i64)>,
    now: i64,
}

impl Grid {
    fn new(shapes: [(u32, i64); 2]) -> Self {
        Self { shares: [Share::new(3.0), Share::new(1.0)], shapes, running: Vec::new(), now: 0 }
    }

    /// Gives each project's core-seconds in that time.
    fn run(&mut self, seconds: i64, with_work: &[usize]) -> [f64; 2] {
        let Self { shares, shapes, running, .. } = self;
        let mut used = [0.0; 2];
        // The deposit is a minute, however wrong that is.
        let charged_from = |start: i64| (start - 60) * 1000;
        for now in self.now..self.now + seconds {
            for (project, start) in
                running.extract_if(.., |(it, start)| now - *start == shapes[*it].1)
            {
                let (width, length) = shapes[project];
                shares[project].hold(-i64::from(width), charged_from(start));
                shares[project].charge(f64::from(width) * length as f64, now * 1000);
            }
            let units = |project| running.iter().filter(|it| it.0 == project).count() as u32;
            let offer = Offer {
                capacity: cores(16),
                free: cores(16 - units(0) * shapes[0].0 - units(1) * shapes[1].0),
                loads: [0, 1]
                    .map(|it| Load { job: JobId(it as i64), units: units(it), ahead: 0 })
                    .into(),
                ..Offer::default()
            };
            let queue = |&project: &usize| ProjectQueue {
                has_more: false,
                core_seconds: shares[project].core_seconds(now * 1000, now * 1000),
                weight: shares[project].weight,
                claims: [claim(project, shapes[project].0, 60)].into(),
            };
            for project in dealt(&offer, with_work.iter().map(queue).collect()) {
                shares[project].hold(shapes[project].0.into(), charged_from(now));
                running.push((project, now));
            }
            running.iter().for_each(|&(project, _)| used[project] += f64::from(shapes[project].0));
        }
        self.now += seconds;
        used
    }
}

#[test]
fn projects_get_core_time_by_weight_whatever_their_units_are_like() {
    for shapes in
        [[(1, 60), (1, 60)], [(1, 5), (1, 1800)], [(1, 1800), (4, 20)], [(8, 300), (1, 45)]]
    {
        let [first, second] = Grid::new(shapes).run(12 * HOUR, &[0, 1]);
        assert!((2.7..3.3).contains(&(first / second)), "{shapes:?}: {}", first / second);
    }
}

#[test]
fn an_idle_share_goes_to_the_others_and_the_debt_fades() {
    let mut grid = Grid::new([(1, 60), (1, 60)]);
    assert_eq!(grid.run(6 * HOUR, &[1]), [0.0, 16.0 * 6.0 * 3600.0]);
    assert_eq!(grid.run(HOUR, &[0, 1])[1], 0.0);
    let debt = |hours: i64| grid.shares[1].core_seconds((grid.now + hours * HOUR) * 1000, 0);
    assert!((debt(12) / debt(0) - 0.5).abs() < 1e-9);
}
