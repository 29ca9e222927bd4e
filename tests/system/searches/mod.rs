//! Long searches: hard units, cubes that split, verdicts, samples, and single units.

mod control;
mod cover;
mod cubes;
mod samples;
mod yields;

use gleaner_protocol::work::Lease;
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;

use crate::support::FakeWorker;

/// Every clause over the first three variables, with one more in which the others are.
const UNSATISFIABLE: &str = "p cnf 10 10\n1 2 3 0\n1 2 -3 0\n1 -2 3 0\n1 -2 -3 0\n-1 2 3 0\n\
                             -1 2 -3 0\n-1 -2 3 0\n-1 -2 -3 0\n4 5 6 7 8 9 10 0\n-4 -5 -6 -7 0\n";

/// Leases one unit, and ends it so. Gives its job and its lease.
async fn run_one(worker: &mut FakeWorker, ending: Ending, seconds: u64) -> (i64, Lease) {
    let (job, lease) = worker.next_leases(1, None).await.pop().unwrap();
    let event = FakeWorker::ended(&lease, ending, Span::from_secs(seconds));
    worker.report(vec![event]).await.unwrap();
    (job.0, lease)
}

fn finished() -> Ending {
    Ending::Finished { outputs: Vec::new() }
}
