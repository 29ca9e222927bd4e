//! One bad node, unit, process or request harms nothing else.

use std::io::{Read, Write};
use std::net::TcpStream;

use flate2::Compression;
use flate2::write::GzEncoder;
use gleaner_workunits::Digest;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::hard_places::limited;
use crate::support::{Grid, Home, PATIENCE, Run, processes_in, wait_for, wait_until};

fn pid_in(home: &Home, file: &str) -> Pid {
    Pid::from_raw(wait_for("a process id", || home.read(file).strip_suffix('\n')?.parse().ok()))
}

#[test]
fn a_node_that_fails_every_program_uses_no_retry_and_is_named() {
    let grid = Grid::new();
    let script = "[[ $BROKEN ]] && { echo no space >&2; exit 1; }; until [[ -e $TEST/go ]]; do sleep 0.05; done";
    let (_sound, job) = (grid.worker(1), grid.submit("1-30", script, "retries = 0"));
    wait_until("the sound node", || grid.attempts(job).len() == 1);
    let _broken = grid.worker_command(2).args(["--node", "n7"]).env("BROKEN", "1").start();
    wait_until("its name", || grid.gleaner("status 1").text().contains("for its failure on n7"));
    grid.write("go", "");
    assert!(grid.finish(job).iter().all(|row| row["state"] == "done"));
    assert!(grid.gleaner("status 1").text().contains("exit code 1 (no space)"));
}

#[test]
fn a_job_that_fails_on_every_node_still_pauses_itself() {
    let grid = Grid::new();
    let _workers = [grid.worker(2), grid.worker(2), grid.worker(2)];
    grid.submit("1-1000", "sleep 0.1; exit 1", "retries = 1");
    wait_until("the pause", || grid.ask("status 1")["paused_itself"] == true);
}

#[test]
fn jobs_with_mistakes_fail_on_the_one_free_node_and_it_is_not_blamed() {
    let grid = Grid::new();
    let (_busy, long) = (grid.worker(1), grid.submit("1", "sleep 999", ""));
    wait_until("the long unit", || grid.attempts(long).len() == 1);
    let _free = grid.worker(1);
    for job in [(); 4].map(|()| grid.submit("1", "exit 1", "")) {
        assert_eq!(grid.finish(job)[0]["attempts"], 3);
    }
}

#[test]
fn a_unit_that_takes_the_run_down_lets_the_others_go_first() {
    let home = Home::new();
    let script = "(($1 == 1)) && { kill -KILL $(cut -d' ' -f4 /proc/$PPID/stat); sleep 999; }; touch $TEST/ran$1";
    home.job("1-3", script, "");
    for _ in 0..4 {
        assert_eq!(home.gleaner("run job.toml --cores 1").ran().code, None);
    }
    assert!(home.path("ran2").exists() && home.path("ran3").exists());
}

#[test]
fn a_unit_that_finished_in_time_is_done_though_its_worker_was_suspended() {
    let grid = Grid::new();
    let worker = grid.worker(8);
    let script = "touch $TEST/began$1; until [[ -e $TEST/go ]]; do sleep 0.05; done; echo 42";
    let job = grid.submit("1-8", script, "needs.time_limit = '8s'");
    wait_until("the units", || (1..=8).all(|unit| grid.path(&format!("began{unit}")).exists()));
    let began = std::time::Instant::now();
    worker.signal(Signal::SIGSTOP);
    grid.write("go", "");
    wait_until("their limit to pass", || began.elapsed().as_secs() > 8);
    worker.signal(Signal::SIGCONT);
    assert!(grid.finish(job).iter().all(|row| row["state"] == "done"));
}

#[test]
fn a_suspended_keeper_holds_no_slot() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let job =
        grid.submit("1-2", "kill -STOP $PPID; (($1 == 2)) || sleep 999", "needs.time_limit = '5s'");
    assert!(grid.finish(job).iter().map(|row| &row["state"]).eq(["failed", "done"].iter()));
}

#[test]
fn a_program_whose_worker_and_keeper_were_killed_together_ends_when_a_worker_starts() {
    let grid = Grid::new();
    let worker = grid.worker(1);
    grid.submit(
        "1",
        "[[ -e $TEST/keeper ]] && exit; echo $PPID >$TEST/keeper; exec env -i sleep 999",
        "",
    );
    let keeper = pid_in(&grid, "keeper");
    worker.signal(Signal::SIGSTOP);
    kill(keeper, Signal::SIGKILL).unwrap();
    drop(worker);
    let sleeps = || processes_in(&grid.path("scratch")).iter().any(|it| it.1.starts_with("sleep"));
    wait_until("the orphan", sleeps);
    let _heir = grid.worker(1);
    wait_until("its end", || !sleeps());
}

#[test]
fn a_run_ends_when_its_folder_is_removed() {
    let home = Home::new();
    home.job("1", "touch $TEST/began; sleep 999", "");
    let mut run = home.gleaner("run job.toml").stderr(home.log("run")).start();
    wait_until("the unit", || home.path("began").exists());
    wait_until("no folder", || std::fs::remove_dir_all(home.path("results")).is_ok());
    assert!(run.ended().code() == Some(2) && home.read("run.log").contains("has been removed"));
}

#[test]
fn a_run_that_wakes_after_a_takeover_changes_nothing() {
    let home = Home::new();
    let script = "touch $TEST/began; until [[ -e $TEST/go ]]; do sleep 0.05; done; echo $WHO";
    home.job("1-3", script, "");
    let mut first = home
        .gleaner("run job.toml --cores 1")
        .env("WHO", "first")
        .stderr(home.log("first"))
        .start();
    wait_until("a unit", || home.path("began").exists());
    home.gleaner("run job.toml").is_refused("another Gleaner has it open");
    first.signal(Signal::SIGSTOP);
    // As from another login node, where the system's own locks do not reach.
    for holder in ["turns", "lock"].map(|lock| format!("results/.gleaner/{lock}/1/holder")) {
        let text = home.read(&holder);
        home.write(&holder, text.replace("\"process_table\":\"", "\"process_table\":\"far "));
    }
    home.write("go", "");
    home.gleaner("run job.toml").env("WHO", "second").text();
    assert!(!home.path("results/.gleaner/gleaner.db").exists());

    first.signal(Signal::SIGCONT);
    assert_eq!(first.ended().code(), Some(2));
    home.gleaner("run job.toml").text();
    assert_eq!(home.read("results/results.csv").matches(",done,,0,second,").count(), 3);
}

#[test]
fn a_wide_node_works_under_the_usual_limit_on_files_which_its_programs_keep() {
    let home = Home::new();
    let script = "ulimit -Sn >out; touch $TEST/all/$1; until [[ -e $TEST/go ]]; do sleep 2; done";
    home.job("1-384", script, "outputs = ['out']");
    std::fs::create_dir(home.path("all")).unwrap();
    let mut run = limited("-Sn 1024", &home.gleaner("run job.toml --cores 384"));
    let mut run = run.stderr(home.log("run")).start();
    wait_until("all at once", || home.path("all").read_dir().unwrap().count() == 384);
    home.write("go", "");
    assert!(run.ended().success() && home.read("results/384/out") == "1024\n");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::best());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

#[test]
fn giant_requests_are_refused_by_a_server_with_little_memory() {
    let mut grid = Grid::local();
    grid.kill_server();
    let server = grid.gleaner(&format!("server --data data --listen {}", grid.address));
    let _server = limited("-v 1048576", &server).start();
    wait_until("the server", || TcpStream::connect(&grid.address).is_ok());
    let upload = |start: &[u8], filler: u8| {
        let lines = [vec![filler; 0xffff], vec![b'\n']].concat().repeat(16);
        let bytes = [gzip(start), gzip(&lines).repeat(900)].concat();
        assert_eq!(grid.api("PUT", &format!("blobs/{}", Digest::of(&bytes)), &bytes).0, 201);
        Digest::of(bytes)
    };
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNULongName);
    header.set_size(900 << 20);
    header.set_cksum();
    let jobs = [
        (
            json!({ "files": [upload(header.as_bytes(), b'a')], "split": { "range": "1" } }),
            "header is over",
        ),
        (
            json!({ "split": { "table": upload(b"a,b\n1,2\n", b' '), "separator": "," } }),
            "expands over 200 times",
        ),
        (json!({ "split": { "grid": { "a": vec![1; 600_000] } } }), "over 500000 values"),
    ];
    for (mut job, cause) in jobs {
        job["command"] = json!(["true"]);
        let (status, problem) = grid.api("POST", "jobs", job.to_string());
        assert!(status == 400 && problem["detail"].as_str().unwrap().contains(cause), "{problem}");
    }
}

#[test]
fn a_command_that_grows_past_all_bounds_fails_only_its_own_unit() {
    let home = Home::new();
    let rows = |first: usize| format!("x\n{}{}\n", "a\n".repeat(first), "a".repeat(100_000));
    home.write(
        "job.toml",
        format!("command = ['true', '{}']\nsplit.table = 't.csv'", "{x}".repeat(20_000)),
    );
    home.write("t.csv", rows(0));
    limited("-v 1048576", &home.gleaner("submit job.toml --dry-run"))
        .is_refused("come to over 4MiB");
    home.write("t.csv", rows(12));
    let said = limited("-v 1048576", &home.gleaner("run job.toml")).ran().stderr;
    assert!(said.contains("12 of 13 units done, 1 failed") && said.contains("over 4MiB"), "{said}");
}

#[test]
fn a_table_that_is_refused_leaves_no_rows() {
    let grid = Grid::local();
    grid.gleaner("project add small --quota 1MiB").text();
    let rows = String::from_iter((0..30_000).map(|row| format!("{row},x{:0100}\n", 0)));
    grid.write("t.csv.gz", gzip(format!("a,b\n{rows}").as_bytes()));
    grid.write("job.toml", "command = ['true']\nproject = 'small'\nsplit.table = 't.csv.gz'");
    grid.gleaner("submit job.toml").is_refused("over its quota");
    let count = async {
        let url = format!("sqlite://{}?mode=ro", grid.path("data/gleaner.db").display());
        let pool = sqlx::SqlitePool::connect(&url).await.unwrap();
        sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM sheet_rows")
            .fetch_one(&pool)
            .await
            .unwrap()
    };
    assert_eq!(tokio::runtime::Runtime::new().unwrap().block_on(count), 0);
}

#[test]
fn a_connection_that_stalls_is_closed() {
    let grid = Grid::local();
    let stalled = ["", "GET /healthz HTTP/1.1\r\nHost: local"].map(|start| {
        let mut connection = TcpStream::connect(&grid.address).unwrap();
        connection.write_all(start.as_bytes()).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection
    });
    for mut connection in stalled {
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn what_a_proxy_refuses_as_too_large_fails_its_unit_and_no_other() {
    let grid = Grid::new();
    let meddler = super::meddler::Meddler::start(vec![grid.address.clone()], 0);
    meddler.refuse_over(100_000);
    let mut worker = grid.worker_command(1);
    let _worker = worker
        .env("GLEANER_URL", format!("http://{}", meddler.address))
        .env("GLEANER_TOKEN", grid.token())
        .start();
    let script = "touch out; case $1 in 1) seq 100000 >out ;; 2) seq 100000 ;; esac";
    let rows = grid.finish(grid.submit("1-3", script, "outputs = ['out']"));
    let is_refused =
        |row: &serde_json::Value| row["reason"].as_str().unwrap().contains("too large");
    assert!(rows[..2].iter().all(is_refused) && rows[2]["state"] == "done", "{rows:?}");
}
