//! MPI jobs through the server, on stand-ins for the batch systems.

use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::operations::meddler::Meddler;
use crate::standin::Standin;
use crate::support::{Grid, Home, Run, Site, files_in, hooks, is_empty, wait_until};
use crate::web::Visitor;

pub const LISTED: &str = "[mpi]\nusers = ['admin']\nlaunchers.own = 'env RANKS={ranks}'";
pub const PRINT_ARGUMENTS: [&str; 2] = ["printf", "<%s>"];
pub const AWKWARD: [&str; 9] = [
    "two words",
    "it's \"so\"",
    "$(id) `id` $HOME",
    "a\nb\n",
    "",
    ":",
    "-mca",
    "a|b;*\\",
    "{index}",
];

pub fn submit(grid: &Grid, options: &str, command: &[&str]) -> u64 {
    grid.gleaner(&format!("mpi submit --json {options} --")).args(command).json()["id"]
        .as_u64()
        .unwrap()
}

/// Each as its actor and its kind.
pub fn events(grid: &Grid, job: u64) -> Vec<String> {
    let (_, page) = grid.api("GET", &format!("jobs/{job}/events"), "");
    let line =
        |it: &Value| format!("{} {}", it["actor"].as_str().unwrap(), it["kind"].as_str().unwrap());
    page["items"].as_array().unwrap().iter().map(line).collect()
}

fn wait_for_event(grid: &Grid, job: u64, event: &str) {
    wait_until(event, || events(grid, job).iter().any(|it| it == event));
}

fn wait_for_estimates(grid: &Grid, verdicts: &[&str]) {
    let table = || grid.ask("mpi estimate -n 1 --time 1min");
    wait_until("the estimates", || {
        table().as_array().unwrap().iter().map(|it| &it["verdict"]).eq(verdicts)
    });
}

#[test]
fn a_failing_step_restarts_in_its_folder_and_the_next_step_then_runs() {
    let site = Standin::pbs(2, LISTED);
    let _scavenger = site.start_scavenger();
    site.write("input", "given");
    site.write(
        "step",
        "#!/bin/sh\r\necho try >>tries; echo $RANKS; [ $(wc -l <tries) = 2 ] && cp input copy\r\n",
    );
    let first = submit(&site, "-n 3 --nodes 2 --time 1min --restarts 2 --file input", &["./step"]);
    let second =
        submit(&site, "-n 1 --time 1min --after 1 --inputs-from 1", &["cat", "inputs/1/0/copy"]);
    assert_eq!(site.finish(second)[0]["stdout"], "given");

    let row = &site.rows(first)[0];
    let outputs: Value =
        row["outputs"].as_array().unwrap().iter().map(|it| it["path"].clone()).collect();
    assert_eq!(
        (&row["stdout"], &row["attempts"], outputs),
        (&json!("3\n"), &json!(2), json!(["copy", "tries"]))
    );
    let log = "admin submitted,alpha picked_up,alpha queued,alpha started,alpha restarted,alpha queued,alpha started,alpha done";
    assert_eq!(events(&site, first).join(","), log);
    assert!(
        site.gleaner("status 1").text().contains("alpha: restarted after it failed: exit code 1")
    );
    wait_until("the folders to go", || is_empty(&site.path("state/mpi")));

    site.gleaner("rerun 2 --wait").text();
    let failing = submit(&site, "-n 1 --time 1min --output a --output b", &["touch", "a"]);
    let row = &site.finish(failing)[0];
    assert!(
        row["reason"] == "the output \"b\" was not written" && row["outputs"][0]["path"] == "a",
        "{row}"
    );
}

#[test]
fn what_no_cluster_could_run_is_refused_with_the_reason() {
    let site = Standin::pbs(2, &LISTED.replace("admin", "ann"));
    let _scavenger = site.start_scavenger();
    let try_with =
        |options: &str| site.gleaner(&format!("mpi submit --time 1min {options} -- true"));
    wait_for_estimates(&site, &["never"]);
    try_with("-n 1").is_refused("cluster alpha: its file does not list admin in `[mpi] users`");

    site.write("scavenger.toml", site.read("scavenger.toml").replace("'ann'", "'admin'"));
    wait_for_estimates(&site, &["fits"]);
    let cases = [
        ("-n 5", "no partition has 5 cores"),
        ("-n 1 --gpus 1", "1 GPU a node"),
        ("-n 1 --arch riscv64", "no riscv64"),
        ("-n 2 --launcher srun", "no launcher srun"),
        ("-n 2 --nodes 3", "nodes must be"),
        ("-n 1 --cluster beta", "no cluster beta"),
        ("-n 1 --webhook http://127.0.0.1:1/", "--webhook-host"),
    ];
    for (options, cause) in cases {
        try_with(options).is_refused(cause);
    }
    site.write("array.pbs", "#PBS -l walltime=60 -t 1-9\ntrue");
    site.gleaner("mpi submit array.pbs").is_refused("`#PBS -t 1-9` cannot be carried over");
    site.write("srun.sh", "#SBATCH -t 1 -C fast\ntrue");
    site.gleaner("mpi submit srun.sh")
        .is_refused("alpha: `#SBATCH -C fast` cannot be carried over");
    site.write("none.sh", "#SBATCH -t 1 -n 0\ntrue");
    site.gleaner("mpi submit none.sh").is_refused("no ranks");
    site.write("inner.sh", "#!/bin/sh\nmpirun ./a");
    for program in ["mpirun ./a", "./inner.sh", "bash inner.sh"] {
        site.gleaner(&format!("mpi submit -n 2 --time 1min -- {program}")).is_refused("`mpirun`");
    }
    assert_eq!(site.ask("status"), json!([]));
}

/// Two clusters of the first one's server.
fn two_clusters(second: &str) -> (Standin, Standin) {
    let (alpha, beta) = (Standin::pbs(1, LISTED), Standin::pbs(1, second));
    beta.write("cluster.token", alpha.gleaner("cluster add beta").text());
    beta.write(
        "scavenger.toml",
        beta.read("scavenger.toml").replace(&beta.address, &alpha.address),
    );
    (alpha, beta)
}

#[test]
fn a_job_fails_with_each_cluster_s_reason_once_all_have_answered() {
    let (alpha, beta) = two_clusters(&format!("{LISTED}\naccount = 'paid'"));
    alpha.write("scavenger.toml", alpha.read("scavenger.toml") + "\naccount = 'unpaid'");
    let _first = alpha.start_scavenger();
    let [moves, unpaid, wide] = ["-n 1", "-n 1 --account unpaid --restarts 5", "-n 9"]
        .map(|options| submit(&alpha, &format!("{options} --time 1min"), &["true"]));
    wait_for_event(&alpha, moves, "alpha refused");
    wait_for_event(&alpha, unpaid, "alpha refused");
    assert!(alpha.ask("status").as_array().unwrap().iter().all(|it| it["state"] == "waiting"));

    let _second = beta.start_scavenger();
    assert_eq!(alpha.finish(moves)[0]["clusters"], json!(["beta"]));
    for (job, cause) in [(unpaid, "no such account"), (wide, "no partition has 9 cores")] {
        let reason = alpha.finish(job)[0]["reason"].as_str().unwrap().to_owned();
        assert!(reason.contains("cluster beta") && reason.matches(cause).count() == 2, "{reason}");
    }
    alpha.ask(&format!("retry {unpaid}"));
    wait_until("both to be asked again", || {
        events(&alpha, unpaid).iter().filter(|it| it.ends_with("refused")).count() == 4
    });
}

#[test]
fn a_giant_output_holds_up_no_other_job_and_fails_in_the_end() {
    let site = Standin::pbs(1, LISTED);
    let scavenger = site.start_scavenger();
    let giant = submit(&site, "-n 1 --time 1min", &["truncate", "-s", "200G", "giant"]);
    let record = || {
        let path =
            files_in(&site.path("state/mpi")).into_iter().find(|it| it.ends_with("record.json"))?;
        Some((std::fs::read_to_string(&path).ok()?, path))
    };
    wait_until("its return", || record().is_some_and(|(text, _)| text.contains("cut_short")));
    assert_eq!(site.finish(submit(&site, "-n 1 --time 1min", &["true"]))[0]["state"], "done");
    wait_until("the other to go", || site.path("state/mpi").read_dir().unwrap().count() == 1);

    // As after so many runs from cron.
    drop(scavenger);
    let (text, path) = record().unwrap();
    std::fs::write(path, text.replace("\"cut_short\":1", "\"cut_short\":10")).unwrap();
    let _scavenger = site.start_scavenger();
    let reason = site.finish(giant)[0]["reason"].as_str().unwrap().to_owned();
    assert!(std::path::Path::new(reason.split("kept in ").nth(1).unwrap()).join("giant").exists());
}

#[test]
fn a_stopped_cluster_is_only_away_and_a_deleted_job_leaves_nothing_on_it() {
    let site = Standin::pbs(1, LISTED);
    let scavenger = site.start_scavenger();
    let job = submit(&site, "-n 1 --time 9min", &["sh", "-c", "touch big; exec sleep 999"]);
    wait_for_event(&site, job, "alpha started");
    drop(scavenger);
    site.scavenger("stop").text();
    wait_for_estimates(&site, &["away"]);
    for action in ["cancel", "delete"] {
        site.gleaner(&format!("{action} {job}")).text();
    }
    let _scavenger = site.start_scavenger();
    wait_until("it to go", || site.own_jobs().is_empty() && is_empty(&site.path("state/mpi")));
}

#[test]
fn a_script_gets_its_arguments_and_the_files_that_it_names() {
    let site = Standin::pbs(1, LISTED);
    let _scavenger = site.start_scavenger();
    let body = "echo more >>log; cat log \"$PBS_O_WORKDIR\"/conf \"$1\"; ls \"$(dirname \"$0\")\"";
    site.write("a.pbs", format!("#PBS -l select=1\n#PBS -l walltime=00:01:00\n{body}"));
    ["log", "conf", "in put", "b.txt"]
        .into_iter()
        .for_each(|name| drop(site.write(name, format!("{name}\n"))));
    site.gleaner("mpi submit a.pbs").arg("in put").text();
    assert_eq!(site.finish(1)[0]["stdout"], "log\nmore\nconf\nin put\na.pbs\n");
    site.write("b.pbs", "#PBS -l walltime=60\ncat *.txt");
    site.gleaner("mpi submit b.pbs").is_refused("b.txt");
}

#[test]
fn a_queued_job_shows_its_expected_start_and_its_script() {
    let site = Standin::pbs(1, LISTED);
    site.wait_to_run(&site.owner_submits(1, false));
    let _scavenger = site.start_scavenger();
    wait_for_estimates(&site, &["fits"]);
    site.write(
        "a.pbs",
        "#PBS -l select=1:ncpus=1:fast=true -q far\n#PBS -l walltime=00:01:00\necho <b>",
    );
    let shows_it = |text: &str| text.contains("-q workq -r n") && text.contains(":fast=true");
    assert!(shows_it(&site.gleaner("mpi submit --dry-run a.pbs").text()));
    site.gleaner("mpi submit a.pbs").text();
    wait_until("its expected start", || {
        let status = site.gleaner("status 1").text();
        status.contains("as job 2.head; it is expected to start in") && shows_it(&status)
    });
    assert!(site.ask("status 1")["starts_in"].as_str().unwrap().contains("min"));
    let page = Visitor::admin(&site).read("/jobs/1");
    assert!(shows_it(&page) && page.contains("expected to start in") && !page.contains("<b>"));
}

#[test]
fn an_unreadable_record_and_a_request_that_is_too_large_hold_nothing_up() {
    let site = Standin::pbs(3, LISTED);
    let proxy = Meddler::start(vec![site.address.clone()], 0);
    proxy.refuse_over(300_000);
    site.write(
        "scavenger.toml",
        site.read("scavenger.toml").replace(&site.address, &proxy.address),
    );
    let (scavenger, gate) = (site.start_scavenger(), site.path("gate"));
    let prints = format!("echo up; until [ -e {gate:?} ]; do sleep 0.1; done; seq $0");
    let jobs = ["30000", "160000"]
        .map(|count| submit(&site, "-n 1 --time 9min", &["sh", "-c", &prints, count]));
    let stuck = submit(
        &site,
        "-n 1 --time 9min --restarts 2",
        &["sh", "-c", "touch half; echo up; exec sleep 999"],
    );
    for job in [jobs[0], jobs[1], stuck] {
        wait_until("its output", || site.gleaner(&format!("logs {job}")).text().contains("up"));
    }
    drop(scavenger);
    site.write("gate", "");
    site.ask(&format!("cancel {stuck}"));
    for record in files_in(&site.path("state/mpi")).iter().filter(|it| it.ends_with("record.json"))
    {
        std::fs::write(record, "{\"order\": ").unwrap();
    }

    let _scavenger = site.start_scavenger();
    let [small, large] = jobs.map(|job| site.finish(job).remove(0));
    assert!(small["state"] == "done" && small["stdout_truncated"] == false, "{small}");
    let size = 3 + (1..=160_000).map(|n| format!("{n}\n").len()).sum::<usize>();
    assert!(large["state"] == "done" && large["outputs"][0]["size"] == size, "{large}");
    wait_until("all to go", || site.own_jobs().is_empty() && is_empty(&site.path("state/mpi")));
    assert_eq!(site.rows(stuck)[0]["outputs"][0]["path"], "half");
}

#[test]
fn a_silent_job_is_ended_as_hung_and_webhooks_are_called() {
    let (mut site, listener) = (Standin::pbs(2, LISTED), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    site.kill_server();
    site.start_server_with(&format!("--webhook-host {address}"));
    let (_scavenger, _worker) = (site.start_scavenger(), site.worker(1));
    let options =
        format!("-n 1 --time 9min --pulse 5s --restarts 3 --webhook http://{address}/secret");
    let hung = submit(
        &site,
        &options,
        &["sh", "-c", "for n in 1 2 3 4 5 6 7 8; do echo >>log; sleep 1; done; exec sleep 999"],
    );
    let row = &site.finish(hung)[0];
    assert!(
        row["reason"] == "hung: it wrote nothing for 5s"
            && row["outputs"][0]["size"] == 8
            && row["attempts"] == 1,
        "{row}"
    );
    assert_eq!(hooks(&listener, 1)[0]["event"], "hung");
    wait_for_event(&site, hung, "server webhook");

    let units = site.submit("1", "true", &format!("webhook = 'http://{address}/'"));
    let body = &hooks(&listener, 1)[0];
    assert!(body["id"] == units && body["state"] == "done", "{body}");
    assert!(!site.read("state/scavenger.log").contains("secret"));
}

#[test]
fn output_is_followed_live_and_a_cancel_reaches_the_queue() {
    let site = Standin::pbs(1, LISTED);
    let _scavenger = site.start_scavenger();
    let running = submit(
        &site,
        "-n 2 --nodes 1 --time 9min",
        &["sh", "-c", "echo 1 >energy; echo early; exec sleep 999"],
    );
    wait_until("its output", || site.gleaner("logs 1").text().contains("early"));
    let queued = submit(&site, "-n 1 --time 9min", &["true"]);
    wait_for_event(&site, queued, "alpha queued");
    assert!(
        site.gleaner("status 2").text().contains("waiting: it is in the queue of cluster alpha")
    );
    assert_eq!(site.ask("status 1")["state"], "running");
    site.gleaner("pause 1").is_refused("can only be cancelled");
    for job in [queued, running] {
        site.ask(&format!("cancel {job}"));
        assert_eq!(events(&site, job).last().unwrap(), "admin cancelled");
    }
    wait_until("both to go", || site.own_jobs().is_empty() && is_empty(&site.path("state/mpi")));
    site.gleaner("results 1 --out back").text();
    assert_eq!((site.read("back/0/energy"), site.rows(queued).len()), ("1\n".into(), 0));
    let status = site.ask("status 1");
    assert!(status["state"] == "cancelled" && status["units"]["cancelled"] == 1, "{status}");
}

#[test]
fn a_scavenger_killed_during_a_submit_queues_the_job_once() {
    let site = Standin::pbs(1, &format!("commands.qsub = 'slow-qsub'\n{LISTED}"));
    let (qsub, root) = (site.command_path("qsub"), site.root());
    let wrapper = format!(
        "#!/bin/sh\ncd {root:?}; echo >>submits\nuntil [ -e go ]; do sleep 0.1; done; exec {qsub:?} \"$@\""
    );
    Command::new("install").arg(site.write("wrapper", wrapper)).arg(site.path("slow-qsub")).text();
    let scavenger = site.start_scavenger();
    let job = submit(&site, "-n 1 --time 1min", &["echo", "once"]);
    wait_until("the submit", || site.path("submits").exists());
    drop(scavenger);

    // The orphan has not yet reached the batch system when the next scavenger looks.
    let _scavenger = site.start_scavenger();
    site.wait_for_polls(4);
    site.write("go", "");
    assert_eq!(site.finish(job)[0]["stdout"], "once\n");
    assert_eq!(site.read("submits"), "\n");
}

#[test]
fn jobs_leave_a_silent_cluster_only_where_that_is_safe_or_allowed() {
    let (mut alpha, beta) = two_clusters(LISTED);
    alpha.shorten_leases();
    let (owner, first) = (alpha.owner_submits(1, false), alpha.start_scavenger());
    let [stays, moves] = ["", "--may-move"]
        .map(|option| submit(&alpha, &format!("-n 1 --time 1min {option}"), &["true"]));
    wait_for_event(&alpha, moves, "alpha queued");
    wait_for_event(&alpha, stays, "alpha queued");
    drop(first);
    let unplaced = submit(&alpha, "-n 1 --time 1min", &["true"]);

    let _second = beta.start_scavenger();
    for job in [unplaced, moves] {
        assert_eq!(alpha.finish(job)[0]["clusters"], json!(["beta"]));
    }
    assert!(alpha.gleaner("status 1").text().contains("cluster alpha has it, and is silent"));
    assert_eq!(alpha.own_jobs().len(), 2);
    let _first = alpha.start_scavenger();
    wait_until("the stale copy to go", || alpha.own_jobs().len() == 1);
    alpha.owner_cancels(&owner);
    assert_eq!(alpha.finish(stays)[0]["clusters"], json!(["alpha"]));
}

#[test]
fn a_dry_run_prints_each_system_s_script() {
    let home = Home::new();
    let dry = |line: &str| home.gleaner(&format!("mpi submit --here --dry-run --scheduler {line}"));
    let cases = [
        (
            "slurm",
            "#SBATCH --ntasks=8\n#SBATCH --time=01:31:00\n#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=4\n",
        ),
        (
            "pbs",
            "#PBS -l walltime=01:31:00\n#PBS -l select=2:ncpus=4:mpiprocs=4\n#PBS -l place=scatter\n",
        ),
        ("torque", "#PBS -l nodes=2:ppn=4\n#PBS -q long\n"),
        ("cleo", "cleo-client -q long -n 8 -l 5460 "),
        ("suppz", "mpirun -s long -np 8 -ppn 4 -maxtime 91 "),
    ];
    for (system, part) in cases {
        let script =
            dry(&format!("{system} -n 8 --nodes 2 --time 90min1s --partition long -- model 7"))
                .text();
        assert!(script.contains(part) && script.contains(" model 7"), "{script}");
    }
    home.write("job.sh", "#!/bin/sh\n#SBATCH -n4 -t5 --mail-type=END -C fast\nsrun ./a");
    let own = dry("slurm job.sh --after 7 --time 1h").ran();
    let command = "# sbatch --time=01:00:00 --dependency=afterok:7 THIS_FILE";
    assert_eq!(
        (own.stdout.trim(), &*own.stderr),
        (&*format!("{}\n{command}", home.read("job.sh")), "")
    );
    dry("pbs job.sh").is_refused("`#SBATCH -C fast` cannot be carried over to PBS");
    dry("cleo -n 2 --time 1h --restarts 1 -- a").is_refused("only through the server");
}
