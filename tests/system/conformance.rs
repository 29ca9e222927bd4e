//! One suite for every adapter. Slurm is real; the others have stand-in commands.

use gleaner_adapters::System;

use crate::mpi::{self, AWKWARD, LISTED, PRINT_ARGUMENTS};
use crate::standin::{Kind, Standin};
use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Run, Site, Testbed, processes_in, wait_for, wait_until};

/// Makes a cluster of so many nodes of two cores, with these settings in the scavenger's file.
type Maker<S> = fn(usize, &str) -> S;

fn a_new_user_gets_going<S: Site>(make: Maker<S>) {
    let site = make(3, "");
    site.wait_to_run(&site.owner_submits(1, false));
    let file = site.folder().join("first/scavenger.toml");
    let first = |line: &str| {
        let mut command =
            site.as_user(&format!("scavenger {line} --json --config {}", file.display()));
        // The default state folder would be in the test user's real home, which outlasts the test.
        command.env("XDG_STATE_HOME", site.folder().join("first"));
        command
    };
    assert_eq!(first("init").json()["scheduler"], site.system().name());
    first("init").is_refused("exists already");

    // A count of hidden jobs may still include the one that has just started.
    let plan = wait_for("a plan", || {
        Some(first("plan").json()).filter(|plan| plan["hindrance"].is_null())
    });
    let in_state = |state: &str| {
        plan["nodes"].as_array().unwrap().iter().filter(|it| it["state"] == state).count()
    };
    assert_eq!(
        (in_state("idle"), in_state("owner"), &plan["actions"][0]["kind"]),
        (2, 1, &"submit".into())
    );
    assert!(
        first("capture").json()["commands"].as_u64() > Some(1)
            && site.folder().join("gleaner-capture.tar.gz").exists()
    );

    let check = site.scavenger("check --json").json();
    let trial =
        check["findings"].as_array().unwrap().iter().find(|it| it["topic"] == "placeholder");
    assert_eq!(trial.unwrap()["verdict"], "ok", "{check}");
    wait_until("the trial to go", || site.own_jobs().is_empty());
}

fn an_owner_gets_nodes_and_the_results_are_exact<S: Site>(make: Maker<S>) {
    // With so few jobs, one placeholder is three nodes wide.
    let site = make(4, "max_jobs = 3");
    let gate = site.write("gate", "");
    let job = submit_walk(&site, WALKS[0], 8, 0.2);
    let _scavenger = site.start_scavenger();
    site.wait_for_sleepers(8);
    let all = site.own_jobs();
    if site.lists_jobs() {
        site.owner_submits(1, true);
        site.wait_for_polls(3);
        assert_eq!(site.own_jobs(), all, "a held job causes no yield");
    }

    let owner = site.owner_submits(3, false);
    site.wait_to_run(&owner);
    if site.lists_jobs() {
        assert!(
            site.own_jobs().iter().any(|id| all.contains(id)),
            "more were yielded than it needs"
        );
    }
    site.owner_cancels(&owner);
    std::fs::remove_file(gate).unwrap();
    let resumed = site.finish(job).iter().filter(|row| row["resumes"] != 0).count();
    assert!(resumed >= 6, "only {resumed} units saved at the yield");
    assert_exact(&site, job, WALKS[0].0, 8);
    wait_until("every placeholder to go", || site.own_jobs().is_empty());
}

fn when_it_cannot_see_it_gives_back_even_a_stubborn_program<S: Site>(make: Maker<S>) {
    let site = make(1, "grace = '2s'");
    let _scavenger = site.start_scavenger();
    site.submit("1-9", "trap '' TERM INT HUP\nsleep 9999", "");
    site.wait_for_sleepers(2);
    site.wait_for_polls(2);
    let eyes = if site.system() == System::Pbs || site.system() == System::Torque {
        "pbsnodes"
    } else {
        site.system().commands()[0]
    };
    site.write(
        "scavenger.toml",
        format!("{}\ncommands.{eyes} = '/bin/false'", site.read("scavenger.toml")),
    );
    wait_until("every placeholder to go", || site.own_jobs().is_empty());
    wait_until("the programs to go", || processes_in(&site.folder().join("scratch")).is_empty());
    wait_until("the reason", || {
        site.scavenger("status").text().contains("the queue cannot be seen")
    });
}

fn mpi_jobs_run_by_both_routes_and_can_be_cancelled<S: Site>(make: Maker<S>) {
    // The launcher starts one rank, and a system with its own launcher starts four.
    let site = make(2, LISTED);
    let copies = if matches!(site.system(), System::Cleo | System::Suppz) { 4 } else { 1 };
    let expected = String::from_iter(AWKWARD.iter().map(|it| format!("<{it}>"))).repeat(copies);
    let (shape, config) = ("-n 4 --nodes 2 --time 9min", site.path("scavenger.toml"));
    let line = format!("mpi submit --here --config {} {shape} -- bash -c", config.display());
    site.as_user(&line)
        .args(["printf %s \"$(printf '<%s>' \"$@\")\" >>got", "-"])
        .args(AWKWARD)
        .text();
    let got = || site.read(site.folder().join("got").to_str().unwrap());
    wait_until("the job to run in its folder", || got().len() >= expected.len());
    assert_eq!(got(), expected);

    let _scavenger = site.start_scavenger();
    let job = mpi::submit(&site, shape, &[&PRINT_ARGUMENTS[..], &AWKWARD].concat());
    let row = &site.finish(job)[0];
    assert!(row["state"] == "done" && row["stdout"] == expected, "{row}");

    let job = mpi::submit(&site, shape, &["sleep", "9999"]);
    wait_until("the job to start", || site.units(job, "running") == 1);
    let owner = site.owner_submits(2, false);
    site.ask(&format!("cancel {job}"));
    site.wait_to_run(&owner);
}

macro_rules! conforms {
    ($($(#[$attribute:meta])* $name:ident: $make:expr;)*) => {$(
        conforms!(@one $name, $make, [$(#[$attribute])*]);
    )*};
    (@one $name:ident, $make:expr, $attributes:tt) => {
        mod $name {
            use super::*;
            conforms!(@test a_new_user_gets_going, $make, $attributes);
            conforms!(@test an_owner_gets_nodes_and_the_results_are_exact, $make, $attributes);
            conforms!(@test when_it_cannot_see_it_gives_back_even_a_stubborn_program, $make, $attributes);
            conforms!(@test mpi_jobs_run_by_both_routes_and_can_be_cancelled, $make, $attributes);
        }
    };
    (@test $test:ident, $make:expr, [$($attribute:tt)*]) => {
        #[test]
        $($attribute)*
        fn $test() {
            super::$test($make);
        }
    };
}

fn standin(
    system: System,
    hides_jobs: bool,
    has_helper: bool,
    nodes: usize,
    settings: &str,
) -> Standin {
    Standin::new(Kind { system, hides_jobs, has_helper }, nodes, settings)
}

conforms! {
    pbs: Standin::pbs;
    pbs_with_hidden_jobs: |nodes, settings| standin(System::Pbs, true, false, nodes, settings);
    torque_with_maui: |nodes, settings| standin(System::Torque, true, true, nodes, settings);
    cleo: |nodes, settings| standin(System::Cleo, false, false, nodes, settings);
    suppz: |nodes, settings| standin(System::Suppz, true, false, nodes, settings);
    suppz_with_mqinfo: |nodes, settings| standin(System::Suppz, true, true, nodes, settings);
    #[ignore = "needs Slurm and root: use tests/run"]
    slurm: |nodes, settings| Testbed::new(nodes as u16, settings);
    #[ignore = "needs Slurm and root: use tests/run"]
    slurm_with_hidden_jobs: |nodes, settings| Testbed::with_slurm_conf(nodes as u16, settings, "PrivateData=jobs");
}
