//! `scavenger check` names each cause and its fix, and units go only where they can run.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use gleaner_adapters::System;
use serde_json::{Value, json};

use crate::standin::{Kind, Standin};
use crate::support::{Run, Site, wait_until};

fn said(stdout: &str, topic: &str) -> String {
    let report: Value = serde_json::from_str(stdout).unwrap();
    let finding = report["findings"].as_array().unwrap().iter().rfind(|it| it["topic"] == topic);
    finding.map_or_else(|| format!("nothing of {topic} in {report}"), Value::to_string)
}

#[track_caller]
fn assert_finds(site: &Standin, topic: &str, words: &[&str]) {
    let ran = site.scavenger("check --json").ran();
    let finding = said(&ran.stdout, topic);
    assert!(words.iter().all(|word| finding.contains(word)), "{finding}");
    assert!(!finding.contains("\"failure\"") || ran.code == Some(1));
}

#[test]
fn check_names_what_is_wrong_on_the_login_node() {
    let site = Standin::pbs(3, "max_nodes = 2");
    assert_finds(&site, "commands", &["is not on cron's PATH", "scavenger install"]);
    assert_finds(&site, "cost", &["96 core-hours a day", "budget"]);
    std::fs::set_permissions(site.path("cluster.token"), PermissionsExt::from_mode(0o644)).unwrap();
    assert_finds(&site, "token", &["failure", "chmod 600"]);
    let bare = site.gleaner("scavenger check --json --config scavenger.toml").ran();
    assert!(said(&bare.stdout, "commands").contains("commands.qstat"));

    assert_finds(
        &Standin::pbs(1, "submit.partitions = ['wrokq']"),
        "queue",
        &["failure", "some of: workq"],
    );
    assert_finds(
        &Standin::pbs(1, "submit.account = 'none'"),
        "placeholder",
        &["no such account", "submit.account"],
    );
    let hidden =
        Standin::new(Kind { system: System::Torque, hides_jobs: true, has_helper: false }, 1, "");
    assert_finds(&hidden, "queue", &["hidden", "showq"]);
}

/// A site whose scavenger gets this answer in place of the server's.
fn answered_with(response: String) -> Standin {
    let (site, listener) = (Standin::pbs(1, ""), TcpListener::bind("127.0.0.1:0").unwrap());
    site.write(
        "scavenger.toml",
        site.read("scavenger.toml")
            .replace(&site.address, &listener.local_addr().unwrap().to_string()),
    );
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
        stream.write_all(response.as_bytes()).unwrap();
    });
    site
}

#[test]
fn check_names_a_server_of_another_version() {
    let body = json!({ "installation": "1", "version": "9.0.0", "protocol": 9, "name": "alpha", "role": "cluster" });
    let site = answered_with(format!("HTTP/1.0 200 OK\r\n\r\n{body}"));
    assert_finds(&site, "server", &["protocol 9 (Gleaner 9.0.0)", "upgrade this binary"]);
}

#[test]
fn a_proxy_that_finds_a_request_too_large_has_refused_it() {
    let site = answered_with("HTTP/1.0 413 Too Large\r\n\r\n<html>nginx</html>".into());
    assert_finds(&site, "server", &["refused the request as too large"]);
}

#[test]
fn check_names_what_a_compute_node_lacks() {
    // Each prologue takes something away from the node.
    let no_folder = Standin::pbs(1, "submit.prologue = 'rm -f *.log'");
    assert_finds(&no_folder, "state folder", &["failure", "state_dir"]);
    let binary = env!("CARGO_BIN_EXE_gleaner");
    let no_binary = Standin::pbs(
        1,
        &format!("submit.prologue = '''function {binary} {{ echo No such file; return 127; }}'''"),
    );
    assert_finds(&no_binary, "binary", &["No such file", "compute nodes share"]);
    assert_finds(
        &Standin::pbs(1, "provides.x.setup = 'cat /no/module'"),
        "provides",
        &["/no/module", "provides.x.setup"],
    );

    let mut no_route = Standin::pbs(
        1,
        "submit.prologue = 'touch ../../../began; until [ -e ../../../cut ]; do sleep 0.1; done'",
    );
    let mut check = no_route.scavenger("check --json").stdout(no_route.log("check")).start();
    wait_until("the trial", || no_route.path("began").exists());
    no_route.kill_server();
    no_route.write("cut", "");
    assert_eq!(check.ended().code(), Some(1));
    assert!(said(&no_route.read("check.log"), "route").contains("spool"));
}

#[test]
fn units_go_only_where_their_software_and_processor_are() {
    let provides = "provides.gromacs = { setup = 'export TOOL=gmx-$DATA', env.DATA = 'ff' }\n\
                    provides.broken.setup = 'cat /no/module'";
    let site = Standin::pbs(1, provides);
    let needing = |needs: &str| site.submit("1-2", "echo $TOOL $DATA", needs);
    let foreign = if cfg!(target_arch = "riscv64") { "aarch64" } else { "riscv64" };
    let stuck = [
        (needing("needs.provides = ['vasp']"), "does not provide vasp".to_owned()),
        (needing(&format!("needs.arch = '{foreign}'")), format!("no {foreign} processors")),
        (needing("needs.provides = ['broken']"), "the setup of broken failed".to_owned()),
    ];
    let (gromacs, _lacks_it) = (needing("needs.provides = ['gromacs']"), site.worker(1));
    let _scavenger = site.start_scavenger();
    assert!(
        site.finish(gromacs)
            .iter()
            .all(|row| row["stdout"] == "gmx-ff ff\n" && row["clusters"] == json!(["alpha"]))
    );
    for (job, reason) in stuck {
        wait_until(&reason, || site.gleaner(&format!("status {job}")).text().contains(&reason));
        assert!(site.rows(job).is_empty());
    }

    let mut program = std::fs::read("/bin/true").unwrap();
    program[18] = if cfg!(target_arch = "riscv64") { 183 } else { 243 };
    site.write("program", program);
    site.write("job.toml", "command = ['./program']\nsplit.range = '1'");
    site.gleaner("run job.toml").is_refused(&format!("no {foreign} processors"));
}
