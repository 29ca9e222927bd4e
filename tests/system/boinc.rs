//! With BOINC's own library and client.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;

use crate::support::{
    Grid, Home, Process, Run, Site, Testbed, files_in, free_ports, processes_in, wait_for,
    wait_until,
};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/programs");
const KEY: &str = "mock-account-key";
const STEPS: u64 = 40;

fn build(home: &Home, program: &str) {
    let mut compiler = Command::new("g++");
    compiler.arg(format!("{PROGRAMS}/boinc_sum.cpp")).args(["-lboinc_api", "-lboinc", "-o"]);
    compiler.arg(home.path(program)).text();
}

fn sums() -> String {
    (1..=STEPS).map(|step| format!("{}\n", 1000 + step * (step + 1) / 2)).collect()
}

fn submit_app(grid: &Grid, more: &str) -> u64 {
    build(grid, "app");
    let command = format!("command = ['./app', '{STEPS}', {:?}]", grid.path("gate"));
    grid.write("in", "1000");
    let job = "kind = 'boinc-app'\nsplit.range = '1'\noutputs = ['out', '*.txt', '*.xml']";
    grid.write("job.toml", format!("{command}\n{job}\n{more}"));
    grid.ask("submit job.toml")["id"].as_u64().unwrap()
}

#[test]
#[ignore = "needs BOINC's library: use tests/run"]
fn an_application_is_interrupted_and_continues_on_another_worker() {
    let mut grid = Grid::new();
    grid.shorten_leases();
    let gate = grid.write("gate", "");
    let job = submit_app(&grid, "files = ['in']\ncheckpoint.copy_every = '1s'");
    let has_saved =
        |number: usize| grid.attempts(job).get(number).is_some_and(|it| it["kept_seconds"] != 0.0);

    // Once asked to stop, and once killed.
    let mut first = grid.worker(1);
    wait_until("its progress", || grid.ask(&format!("status {job}"))["progress"] == 0.5);
    wait_until("a checkpoint", || has_saved(0));
    first.signal(Signal::SIGTERM);
    first.ended();
    let saved =
        grid.api("GET", &format!("jobs/{job}/units/1"), "").1["checkpoints"][0]["files"].clone();
    assert_eq!(
        Vec::from_iter(saved.as_array().unwrap().iter().map(|it| &it["path"])),
        ["out", "state"]
    );
    let second = grid.worker(1);
    wait_until("a second start", || grid.attempts(job).len() >= 2);
    drop(second);
    std::fs::remove_file(gate).unwrap();

    let _third = grid.worker(1);
    let row = &grid.finish(job)[0];
    assert!(row["state"] == "done" && row["resumes"] == 2, "{row}");
    grid.gleaner(&format!("results {job} --out results")).text();
    assert_eq!(grid.read("results/1/out"), sums());
    // The wildcards match only the API's own files, so what else it wrote comes back.
    let outputs = row["outputs"].as_array().unwrap();
    assert_eq!(Vec::from_iter(outputs.iter().map(|it| &it["path"])), ["out", "state"]);
    let logs = grid.gleaner(&format!("logs {job}")).ran();
    assert!(format!("{logs:?}").contains("starting at step 20"), "{logs:?}");
}

#[test]
#[ignore = "needs BOINC's library and Landlock: use tests/run"]
fn only_the_finish_file_says_that_an_application_is_done() {
    let grid = Grid::new();
    let _worker = grid.worker_command(2).arg("--confine").start();
    let (sound, with_no_input) =
        (submit_app(&grid, "files = ['in']"), submit_app(&grid, "retries = 0"));
    let [silent, wrapped] = ["date +%N >out", "echo 5 >boinc_finish_called"]
        .map(|script| grid.submit("1", script, "kind = 'boinc-app'\nretries = 0"));
    let reason = |job| grid.finish(job)[0]["reason"].as_str().unwrap_or("none").to_owned();
    assert_eq!([sound, with_no_input, wrapped].map(reason), ["none", "exit code 3", "exit code 5"]);
    assert!(reason(silent).contains("boinc_finish"));
}

/// A test bed and a project, in a network that has only loopback. That holds for all that this
/// thread starts from now on.
struct Project {
    _server: Process,
    bed: Testbed,
}

impl Project {
    /// `above` goes into the scavenger's file above `[boinc]`, and `inside` into that section.
    fn new(nodes: u16, above: &str, inside: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        Command::new("ip").args(["link", "set", "lo", "up"]).text();
        // With 127.0.0.1 alone, the resolver takes IPv4 to be off.
        Command::new("ip").args(["address", "add", "127.0.0.2/8", "dev", "lo"]).text();
        let port = free_ports(1);
        let project = format!("{{ url = 'http://127.0.0.1:{port}', key_file = 'boinc.key' }}");
        let inside = inside.replace("PORT", &port.to_string());
        let section = format!("[boinc]\nprojects = [{project}]\ncheckpoint_every = '1s'\n{inside}");
        let bed = Testbed::new(nodes, &format!("{above}\n{section}"));
        let key = bed.write("boinc.key", format!("{KEY}\r\n"));
        Command::new("chown").arg("grid").arg(&key).text();
        std::fs::set_permissions(key, PermissionsExt::from_mode(0o600)).unwrap();

        bed.write("project/download/in.txt", "1000");
        build(&bed, "project/download/app");
        let mut python = Command::new("python3");
        python
            .arg(format!("{PROGRAMS}/boinc_project.py"))
            .arg(bed.path("project"))
            .arg(port.to_string());
        let _server = python.stdout(bed.log("project")).stderr(bed.log("project")).start();
        wait_until("the project", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { _server, bed }
    }

    fn add_task(&self) {
        let args = format!("{STEPS} {}", self.bed.path("gate").display());
        let task = serde_json::json!({ "exe": "app", "input": "in.txt", "args": args });
        self.bed.write("project/queue/task.json", task.to_string());
    }

    fn wait_for_success(&self) {
        wait_until("the report", || self.bed.read("project.log").contains("reported task_0"));
        assert!(self.bed.read("project.log").contains("reported task_0 state 5 exit 0"));
        assert_eq!(self.bed.read("project/upload/task_0_out"), sums());
    }

    fn requests(&self, ending: &str) -> Vec<String> {
        let files = files_in(&self.bed.path("project/log"));
        let chosen = files.iter().filter(|it| it.to_string_lossy().ends_with(ending));
        chosen.map(|it| std::fs::read_to_string(it).unwrap()).collect()
    }
}

#[test]
#[ignore = "needs BOINC, Slurm and root: use tests/run"]
fn a_task_is_yielded_to_an_owner_and_continues_on_another_node_with_no_server() {
    let mut project = Project::new(2, "max_nodes = 1", "");
    project.bed.kill_server();
    let (bed, gate) = (&project.bed, project.bed.write("gate", ""));
    let file = bed.read("scavenger.toml");
    bed.write("scavenger.toml", Vec::from_iter(file.lines().skip(3)).join("\n"));
    project.add_task();
    assert_eq!(bed.scavenger("check --json").json()["ok"], true);

    let _scavenger = bed.start_scavenger();
    let state = bed.folder().join("state");
    let saved = || bed.read("slurm/home/grid/state/boinc/1/data/slots/0/state");
    wait_until("a checkpoint", || saved().starts_with("20 ") && saved().ends_with('\n'));
    wait_until("the status", || bed.scavenger("status --json").json()["boinc_tasks"] == 1);
    let first = bed.slurm("squeue --noheader --user=grid --states=R --format=%N");

    let processes = processes_in(bed.root());
    assert!(processes.iter().any(|it| it.1.starts_with("boinc ")), "{processes:?}");
    assert!(processes.iter().all(|it| !it.1.contains(KEY)), "{processes:?}");
    let search = bed.command("owner", "grep").args(["-rsl", KEY]).arg(bed.folder()).ran();
    assert_eq!(search.stdout, "");

    bed.wait_to_run(&bed.sbatch("owner", &format!("--nodelist={first}")));
    let second = wait_for("another node", || {
        Some(bed.slurm("squeue --noheader --user=grid --states=R --format=%N"))
            .filter(|it| !it.is_empty())
    });
    assert_ne!(first, second);
    std::fs::remove_file(gate).unwrap();
    project.wait_for_success();
    assert!(project.requests("scheduler.request").concat().contains("starting at step 20"));
    assert!(!state.join("boinc/2").exists());

    bed.scavenger("stop").text();
    assert_eq!(processes_in(&state.join("boinc")), []);
}

#[test]
#[ignore = "needs BOINC, Landlock, Slurm and root: use tests/run"]
fn a_confined_client_shares_the_nodes_with_units_uses_a_proxy_and_leaves_when_it_has_no_task() {
    let inside = "proxy = 'http://localhost:PORT'\nidle_time = '40s'";
    let project = Project::new(2, "confine = true", inside);
    let bed = &project.bed;
    project.add_task();
    let job = bed.submit("1-100", "sleep 9999", "");
    let _scavenger = bed.start_scavenger();
    project.wait_for_success();
    wait_until("units on the other node", || bed.units(job, "running") >= 2);
    assert_eq!(bed.units(job, "running"), 2);
    assert!(project.requests(".head").iter().all(|it| it.contains(" http://127.0.0.1:")));

    // Once a client has found no task, the node goes to units.
    bed.write("scavenger.toml", bed.read("scavenger.toml").replace("'40s'", "'1s'"));
    wait_until("units on both nodes", || bed.units(job, "running") == 4);
}

#[test]
#[ignore = "needs BOINC, Slurm and root: use tests/run"]
fn a_pause_holds_while_the_server_is_away() {
    let Project { mut bed, _server } = Project::new(1, "", "");
    bed.ask("cluster pause alpha");
    let _scavenger = bed.start_scavenger();
    wait_until("the pause", || bed.read("scavenger.log").contains("an operator has paused it"));
    bed.kill_server();
    wait_until("the outage", || bed.read("scavenger.log").contains("only BOINC gets nodes"));
    bed.wait_for_polls(2);
    assert!(bed.placeholders("all").is_empty());
}

#[test]
#[ignore = "needs BOINC's library and user namespaces: use tests/run"]
fn an_isolated_application_finds_its_client_alive() {
    let grid = Grid::new();
    grid.ask("project set default --volunteers");
    grid.write("ann.token", grid.ask("volunteer add ann")["token"].as_str().unwrap());
    let _worker = grid.worker_command(1).args(["--token-file", "ann.token"]).start();
    // The library asks that every 10 s, and exits if it is not so.
    let script =
        "[[ -e /proc/$(grep -Po '(?<=<client_pid>)[0-9]+' init_data.xml) ]] && exec ./app 4 none";
    build(&grid, "app");
    grid.write("in", "1000");
    let job = grid.submit(
        "1",
        script,
        "kind = 'boinc-app'\nquorum = 1\nretries = 0\nfiles = ['app', 'in']",
    );
    assert_eq!(grid.finish(job)[0]["state"], "done");
}
