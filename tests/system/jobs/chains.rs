//! `after` and `inputs_from`.

use gleaner_workunits::Digest;

use crate::support::{Grid, Run, files_in, wait_until};

#[test]
fn a_later_job_waits_through_a_failure_and_then_gets_the_results() {
    let mut grid = Grid::new();
    let script =
        "(($1 == 1)) || [[ -e $TEST/mended ]] || exit 1; echo part$1 >out; echo '{\"n\": 7}'";
    let first = grid.submit("1-2", script, "retries = 0\noutputs = ['out']");
    let sum = "cat inputs/1/*/out; cut -d, -f1,2 inputs/1/results.csv; grep -c 'n\":7}' inputs/1/results.jsonl";
    let second = grid.submit("1", sum, "inputs_from = [1]");
    let third = grid.submit("1", "ls", "after = [2]\npriority = 9");
    let _worker = grid.worker(2);
    grid.finish(first);
    assert!(grid.gleaner("status 2").text().contains("waiting: it needs job 1, which failed"));
    assert!(grid.leases(second).is_empty() && grid.leases(third).is_empty());
    grid.gleaner("delete 1").is_refused("job 2 waits for job 1");

    grid.kill_server();
    grid.start_server();
    grid.write("mended", "");
    grid.ask("retry 1");
    let expected = "part1\npart2\nindex,state\n1,done\n2,done\n2\n";
    assert_eq!(grid.finish(second)[0]["stdout"], expected);
    assert_eq!(grid.finish(third)[0]["stdout"], "program\n");

    grid.ask("delete 1");
    grid.gleaner("rerun 2 --wait").text();
    assert_eq!(grid.rows(4)[0]["stdout"], expected);
    for earlier in [1, 5, 99] {
        grid.job("1", "true", &format!("after = [{earlier}]"));
        grid.gleaner("submit job.toml").is_refused(&format!("no job {earlier} to wait for"));
    }
    grid.gleaner("run job.toml").is_refused("needs a queue or a server");
}

#[test]
fn a_damaged_result_is_never_passed_on() {
    let grid = Grid::local();
    let _worker = grid.worker(1);
    // Large enough to be a file of its own.
    let right = "right\n".repeat(1000);
    grid.finish(grid.submit("1", "yes right | head -n 1000 >out", "outputs = ['out']"));
    let name = Digest::of(&right).to_string();
    let blob = format!("data/blobs/{}/{name}", &name[..2]);
    grid.write(&blob, "wrong\n");
    let later = grid.submit("1", "cat inputs/1/1/out", "inputs_from = [1]");
    wait_until("the reason", || {
        grid.gleaner("status 2").text().contains("inputs/1/1/out is damaged")
    });
    std::fs::remove_file(grid.path(&blob)).unwrap();
    std::fs::create_dir(grid.path(&blob)).unwrap();
    grid.ask("resume 2");
    wait_until("the disk's fault", || grid.gleaner("status 2").text().contains("keeps trying"));
    std::fs::remove_dir(grid.path(&blob)).unwrap();
    grid.write(&blob, &right);
    grid.ask("resume 2");
    assert_eq!(grid.finish(later)[0]["stdout"], right);
}

#[test]
fn later_jobs_share_one_bundle_until_the_results_change() {
    let grid = Grid::local();
    let _worker = grid.worker(1);
    grid.finish(grid.submit("1", "echo $RANDOM$$ | tee out", "outputs = ['out']"));
    let seen = || {
        grid.finish(grid.submit("1", "cat inputs/1/1/out", "inputs_from = [1]"))[0]["stdout"]
            .clone()
    };
    let written = || {
        let blobs = files_in(&grid.path("data/blobs")).into_iter().filter(|it| {
            std::process::Command::new("tar")
                .arg("-tf")
                .arg(it)
                .ran()
                .stdout
                .contains("results.csv")
        });
        Vec::from_iter(blobs.map(|it| it.metadata().unwrap().modified().unwrap()))
    };
    let first = (seen(), written());
    assert!(first.1.len() == 1 && (seen(), written()) == first);

    grid.ask("retry 1 --unit 1");
    let again = grid.finish(1)[0]["stdout"].clone();
    assert!(again != first.0 && seen() == again);
}
