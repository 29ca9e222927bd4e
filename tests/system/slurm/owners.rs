use crate::support::{Run, Site, Testbed, processes_in, wait_until};

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn an_owner_gets_exactly_what_can_help() {
    let bed = Testbed::new(5, "");
    let _scavenger = bed.start_scavenger();
    let (_, all) = bed.occupy(5, "sleep 9999");

    let held = bed.sbatch("owner", "--nodes=2 --hold");
    bed.sbatch("owner", &format!("--nodes=2 --dependency=afterok:{held}"));
    bed.sbatch("owner", "--nodes=2 --begin=now+1hour");
    bed.wait_for_polls(5);
    assert_eq!(bed.placeholders("R"), all);

    bed.slurm(&format!("scontrol release {held}"));
    bed.wait_to_run(&held);
    bed.wait_for_polls(3);
    let left = bed.placeholders("PD,R,CG");
    assert!(left.len() == 3 && left.is_subset(&all), "{left:?} of {all:?}");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn the_accounts_other_jobs_are_owners_and_are_never_cancelled() {
    let bed = Testbed::new(3, "");
    let _scavenger = bed.start_scavenger();
    let (_, all) = bed.occupy(3, "sleep 9999");
    let name = bed.slurm(&format!("squeue --noheader --format=%j --jobs={}", all.first().unwrap()));

    let own = bed.sbatch("grid", "--job-name=thesis");
    bed.wait_to_run(&own);
    assert_eq!(bed.placeholders("R").len(), 2);

    bed.scavenger("stop").text();
    assert!(bed.placeholders("PD,R,CG").is_empty());
    let namesakes = ["grid", "owner"].map(|user| bed.sbatch(user, &format!("--job-name={name}")));
    namesakes.iter().for_each(|job| bed.wait_to_run(job));
    bed.scavenger("stop").text();
    bed.wait_for_polls(2);
    assert!(namesakes.iter().chain([&own]).all(|job| bed.state_of(job) == "RUNNING"));

    bed.slurm(&format!("scancel {own}"));
    bed.wait_for_polls(2);
    assert!(bed.placeholders("PD,R,CG").is_empty(), "a stopped scavenger stays off");
    bed.scavenger("start").text();
    wait_until("the node to be taken again", || bed.placeholders("R").len() == 1);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_program_that_ignores_signals_does_not_keep_the_node() {
    let bed = Testbed::new(1, "grace = '2s'");
    let _scavenger = bed.start_scavenger();
    let (job, _) = bed.occupy(1, "trap '' TERM INT HUP USR1\n(setsid sleep 9999 &)\nsleep 9999");
    let scratch = bed.path("slurm/home/grid/scratch");
    let sleepers =
        || processes_in(&scratch).iter().filter(|(_, line)| line.starts_with("sleep")).count();
    wait_until("the programs", || sleepers() == 4);

    bed.wait_to_run(&bed.sbatch("owner", ""));
    assert_eq!(processes_in(&scratch), []);
    wait_until("the units to be released", || bed.units(job, "waiting") == 100);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn the_plan_needs_no_server_and_changes_nothing() {
    let mut bed = Testbed::new(3, "");
    bed.kill_server();
    bed.wait_to_run(&bed.sbatch("owner", "--nodelist=n1"));
    bed.slurm("scontrol update nodename=n2 state=drain reason=repair");

    let plan = bed.scavenger("plan --json").json();
    let states: Vec<_> = plan["nodes"].as_array().unwrap().iter().map(|n| &n["state"]).collect();
    assert_eq!(states, ["owner", "unavailable", "idle"]);
    let [action] = &plan["actions"].as_array().unwrap()[..] else { panic!("{plan}") };
    assert!(action["kind"] == "submit" && action["nodes"][0] == "n3", "{action}");
    assert!(bed.scavenger("plan").text().contains("would take n3"));
    assert!(bed.placeholders("all").is_empty() && !bed.path("slurm/home/grid/state").exists());
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn placeholders_that_die_at_once_are_explained_and_tried_again() {
    let bed = Testbed::new(2, "submit.prologue = 'cat ../../licence'");
    let job = bed.submit("1-4", "true", "");
    let _scavenger = bed.start_scavenger();
    wait_until("the cause to reach the user", || {
        bed.gleaner(&format!("status {job}")).text().contains("the prologue failed")
    });
    bed.write("slurm/home/grid/licence", "");
    assert!(bed.finish(job).iter().all(|row| row["state"] == "done" && row["attempts"] == 1));
}
