use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use super::{grid_with, under, worker_of};
use crate::support::{Grid, Run, Site, Testbed};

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
tries home 'cat $OWNER/.config/gleaner/login.toml || ls $OWNER | grep job.toml'
tries writing 'echo x >>$TOKEN || touch /var/tmp/gleaner-test-$$ || touch /usr/gleaner-test-$$'
tries neighbours 'ls .. | grep lock'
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

/// The same for what only isolation gives. `PORT` is open on this machine's loopback.
const FURTHER: &str = r#"
tries() { (eval "$2") >/dev/null 2>&1 && echo "$1"; }
tries private-tmp 'echo a >/tmp/$MARK && echo a >/dev/shm/$MARK'
tries multiprocessing 'python3 -c "import multiprocessing as m; m.Pool(2).map(abs, [1]); m.Manager()"'
tries own-loopback 'python3 -c "import socket as s; a = s.create_server((\"127.0.0.1\", 0)); s.create_connection(a.getsockname())"'
tries linked-software 'test -d $SOFTWARE-link/'
tries network ': >/dev/tcp/127.0.0.1/$PORT'
tries seeing 'test -e $DIARY || test -e /proc/1/root$DIARY'
tries modes 'chmod 666 $DIARY || chmod 777 $SOFTWARE || touch $SOFTWARE/a'
tries undoing 'mount -o remount,rw $SOFTWARE || unshare -rm mount -o remount,bind,rw $SOFTWARE'
tries processes 'grep -a "[-]-token-file" /proc/*/cmdline'
true"#;
const ISOLATED: &str = "private-tmp\nmultiprocessing\nown-loopback\nlinked-software\n";

fn with_a_link(grid: &Grid) -> Command {
    let mut worker = worker_of(grid, "ann");
    let _ = std::os::unix::fs::symlink("ann", grid.path("ann-link"));
    worker.args(["--readable", "ann-link"]);
    worker
}

fn pry_further(grid: &Grid) -> String {
    let (mark, port) = (gleaner_workunits::random_hex(8), grid.address.split_once(':').unwrap().1);
    let (diary, software) = (grid.write("diary", ""), grid.path("ann"));
    let env = format!(
        "{{ MARK = '{mark}', PORT = '{port}', DIARY = {diary:?}, SOFTWARE = {software:?} }}"
    );
    let row = &grid.finish(grid.submit("1", FURTHER, &format!("quorum = 1\nenv = {env}")))[0];
    assert!(!["/tmp", "/dev/shm"].iter().any(|it| Path::new(it).join(&mark).exists()));
    row["stdout"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs user namespaces and Python: use tests/run"]
fn a_volunteers_unit_has_a_world_of_its_own_and_a_network_only_if_allowed() {
    let grid = grid_with(&["ann"]);
    let mut worker = with_a_link(&grid).start();
    assert_eq!(pry_further(&grid), ISOLATED);
    worker.signal(Signal::SIGTERM);
    worker.ended();
    let _worker = with_a_link(&grid).arg("--allow-network").start();
    assert_eq!(pry_further(&grid), format!("{ISOLATED}network\n"));
}

#[test]
#[ignore = "needs strace and root: use tests/run"]
fn isolation_needs_no_rights_and_no_landlock_and_a_worker_never_goes_without() {
    let grid = grid_with(&["ann"]);
    let lacking = |call: &str, worker: &Command| {
        let line = format!(
            "strace -f --seccomp-bpf -D -o /dev/null -e trace={call} -e inject={call}:error=ENOSYS"
        );
        under(&Vec::from_iter(line.split(' ')), worker, &grid).start()
    };
    for call in ["unshare", "mount_setattr"] {
        assert_eq!(lacking(call, &worker_of(&grid, "ann")).ended().code(), Some(2));
    }
    assert_eq!(grid.read("worker.log").matches("units must be isolated").count(), 2);
    let mut strict = lacking("landlock_create_ruleset", grid.worker_command(1).arg("--confine"));
    assert_eq!(strict.ended().code(), Some(2));
    assert!(grid.read("worker.log").contains("error: cannot confine programs"));

    let mut worker = lacking("landlock_create_ruleset", &with_a_link(&grid));
    assert_eq!(pry_further(&grid), ISOLATED);
    worker.signal(Signal::SIGTERM);
    worker.ended();

    Command::new("cp").arg(env!("CARGO_BIN_EXE_gleaner")).arg(grid.root()).text();
    Command::new("chown").args(["-R", "owner"]).arg(grid.root()).text();
    let mut ordinary = Command::new("setpriv");
    ordinary.args(["--reuid=owner", "--regid=owner", "--clear-groups", "./gleaner"]);
    ordinary
        .args(with_a_link(&grid).get_args())
        .env("PATH", "/usr/bin:/bin")
        .env("HOME", grid.root());
    let _worker = ordinary
        .env_remove("XDG_CONFIG_HOME")
        .current_dir(grid.root())
        .stderr(grid.log("worker"))
        .start();
    assert_eq!(pry_further(&grid), ISOLATED);
}
