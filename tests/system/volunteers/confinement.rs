use super::{grid_with, under, worker_of};
use crate::support::{Grid, Run, Site, Testbed, wait_until};

/// Prints the name of each thing that it gets away with. `TOKEN` is the worker's.
const PRYING: &str = r#"
tries() { (eval "$2") >/dev/null 2>&1 && echo "$1"; }
read -r _ _ _ worker _ </proc/$PPID/stat
tries own-folder 'echo a >a && mkdir b && mv a b/ && cat b/a'
tries temporary 'mktemp && echo 0.5 >$GLEANER_PROGRESS && touch ~/.cache'
tries software 'cat /etc/passwd && ls /usr/bin'
tries token 'cat $TOKEN'
tries token-by-link 'ln -s $TOKEN soft && cat soft || ln $TOKEN hard'
tries variables 'cat /proc/$worker/environ'
tries home 'cat $OWNER/.config/gleaner/login.toml || ls $OWNER'
tries writing 'echo x >>$TOKEN || touch $OWNER/new || touch /var/tmp/gleaner-test-$$'
tries neighbours 'ls ..'
true"#;
const ALLOWED: &str = "own-folder\ntemporary\nsoftware\n";

fn pry(grid: &Grid, token: &str, more: &str) -> String {
    let env = format!("env = {{ TOKEN = {:?}, OWNER = {:?} }}", grid.path(token), grid.root());
    let job = grid.submit("1", PRYING, &format!("quorum = 1\n{env}\n{more}"));
    grid.finish(job)[0]["stdout"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs Landlock: use tests/run"]
fn a_confined_unit_cannot_read_the_workers_token() {
    let grid = grid_with(&["ann"]);
    // Even in a folder that units may read.
    std::fs::create_dir(grid.path("ann")).unwrap();
    std::fs::rename(grid.path("ann.token"), grid.path("ann/token")).unwrap();
    std::os::unix::fs::symlink("ann/token", grid.path("ann.token")).unwrap();
    let worker = worker_of(&grid, "ann").env("PRIVATE_KEY", "hush").start();
    assert_eq!(pry(&grid, "ann/token", ""), ALLOWED);

    let script = format!("env; ln -s {:?} out", grid.path("ann/token"));
    let job = grid.submit("1", &script, "quorum = 1\nretries = 0\noutputs = ['out']");
    assert!(grid.finish(job)[0]["reason"].as_str().unwrap().contains("points outside"));
    let log = grid.gleaner(&format!("logs {job}")).text();
    assert!(log.contains("GLEANER_INDEX") && !log.contains("hush"), "{log}");

    drop(worker);
    grid.write("spare", "");
    let _trusted = grid.worker(1);
    assert!(pry(&grid, "spare", "needs.clusters = ['local']").contains("token\ntoken-by-link\n"));
}

#[test]
#[ignore = "needs Landlock, Slurm and root: use tests/run"]
fn a_cluster_can_confine_its_units() {
    let bed = Testbed::new(1, "confine = true");
    let _scavenger = bed.start_scavenger();
    assert_eq!(pry(&bed, "cluster.token", ""), ALLOWED);
}

#[test]
#[ignore = "needs strace: use tests/run"]
fn a_worker_says_so_where_the_kernel_cannot_confine() {
    let grid = grid_with(&["ann"]);
    let old_kernel = "strace -D -o /dev/null -e inject=landlock_create_ruleset:error=ENOSYS";
    let old_kernel = Vec::from_iter(old_kernel.split(' '));
    let _worker = under(&old_kernel, &worker_of(&grid, "ann"), &grid).start();
    wait_until("the warning", || grid.read("worker.log").contains("units are NOT confined"));
    assert_eq!(grid.finish(grid.submit("1", "true", "quorum = 1"))[0]["state"], "done");

    let mut strict = under(&old_kernel, grid.worker_command(1).arg("--confine"), &grid).start();
    assert_eq!(strict.ended().code(), Some(2));
    assert!(grid.read("worker.log").contains("error: cannot confine programs"));
}
