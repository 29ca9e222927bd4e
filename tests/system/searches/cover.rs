//! Whatever workers say and whenever the server dies, each assignment lies in exactly one leaf.

use std::time::Duration;

use gleaner_protocol::work::{End, Event, Lease};
use gleaner_workunits::lifecycle::{Ending, UnitState};
use gleaner_workunits::split::Branching;
use gleaner_workunits::{JobId, Span, UnitIndex, cnf};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{UNSATISFIABLE, finished};
use crate::jobs::submit;
use crate::support::{FakeWorker, Grid};

const VARIABLES: u32 = 10;
const CRASHES: usize = 8;

fn random_end(lease: &Lease, random: &mut StdRng) -> Event {
    // Some of these variables are fixed already, repeated, or not in the formula.
    let branching = Branching(std::array::from_fn(|_| random.random_range(0..VARIABLES + 3)));
    let (ending, time) = match (random.random_range(0..10), lease.split_after) {
        (0..5, Some(time)) => (Ending::Split { branching }, time),
        (5, _) => (Ending::Yielded, Span::from_secs(40)),
        _ => (finished(), Span::ZERO),
    };
    let end = End { exit_code: Some(20), ..End::new(ending, time) };
    Event { end: Some(end), ..Event::started(lease.attempt) }
}

/// Says whether the search has ended.
async fn check(worker: &FakeWorker, job: JobId) -> bool {
    let status = worker.client.status(job, None).await.unwrap();
    let (mut covers, mut done) = ([0; 1 << VARIABLES], 0);
    for index in (0..status.units.total + status.cubes_split).map(UnitIndex) {
        let unit = worker.client.unit(job, index).await.unwrap();
        let cube = cnf::literals(&unit.params["cube"]);
        let holds =
            |bits: &usize| cube.iter().all(|it| (bits >> (it.abs() - 1) & 1 == 1) == (*it > 0));
        for bits in (0..covers.len()).filter(holds).filter(|_| unit.state != UnitState::Split) {
            covers[bits] += 1;
            done += usize::from(unit.state == UnitState::Done);
        }
    }
    assert!(covers.iter().all(|&count| count == 1), "{covers:?}");
    assert!((status.progress - done as f64 / covers.len() as f64).abs() < 1e-9, "{status:?}");
    let is_refuted = status.verdict.unwrap().as_str() == "unsatisfiable";
    assert_eq!(is_refuted, done == covers.len());
    is_refuted
}

#[tokio::test(flavor = "multi_thread")]
async fn the_leaves_cover_the_space_exactly_through_crashes() {
    let (mut grid, mut random) = (Grid::new(), StdRng::seed_from_u64(19));
    let mut worker = FakeWorker::at(&grid.url(), &grid.token()).await;
    grid.write("f.cnf", UNSATISFIABLE);
    grid.write("f.cubes", "1\n-1 2\n-1 -2 3\n-1 -2 -3\n");
    for cubes in ["variables = 2", "file = 'f.cubes'"] {
        let keys = format!("cnf = 'f.cnf', {cubes}, resplit_after = '1min', resplit_depth = 3");
        let job = submit(&grid, &format!("command = ['a', '{{cnf}}']\nsplit.cubes = {{ {keys} }}"));
        let (job, mut late) = (JobId(job as i64), Vec::new());
        for round in 0.. {
            let leases = worker.next_leases(4 + 4 * round as u32, None).await;
            let mut events = Vec::from_iter(leases.iter().map(|it| random_end(&it.1, &mut random)));
            // These come after their units have gone to others.
            let held_back = Vec::from_iter(events.extract_if(.., |_| random.random_ratio(1, 5)));
            events.append(&mut std::mem::replace(&mut late, held_back));
            if round < CRASHES {
                let delay = Duration::from_micros(random.random_range(0..20_000));
                let crash = async {
                    tokio::time::sleep(delay).await;
                    grid.kill_server();
                };
                let _ = tokio::join!(worker.report(events.clone()), crash);
                grid.start_server();
                check(&worker, job).await;
            }
            worker.report(events).await.unwrap();
            if check(&worker, job).await {
                break;
            }
        }
        assert!(worker.client.status(job, None).await.unwrap().cubes_split > 3);
    }
}
