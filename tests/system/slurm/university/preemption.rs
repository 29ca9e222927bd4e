use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{Run, Site, Testbed, wait_until};

const NO_GRACE: (&str, &str) = ("SITE_GRACE", "0");

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn nodes_stay_free_while_a_preemptible_job_is_near() {
    let bed = Testbed::site(&[NO_GRACE], "");
    let _scavenger = bed.scavenge();
    bed.wait_to_hold(5);
    let stranger = bed.run("colleague", "-p scavenge -w c1 -n2");
    bed.wait_for_no_placeholders();
    wait_until("the reason", || bed.scavenger("status").text().contains("risk_preemption"));
    bed.run("owner", "-N1 --exclusive");
    assert!(bed.is_undisturbed(&stranger));
    bed.owner_cancels(&stranger);
    bed.wait_to_hold(4);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_preemptible_job_that_comes_between_a_poll_and_a_submission_is_spared() {
    let bed =
        Testbed::site(&[NO_GRACE], "submit.partitions = ['bigmem']\ncommands.sbatch = 'sbatch'");
    let began = bed.folder().join("began");
    let [before, after] = ["before", "after"]
        .map(|gate| format!("until [ -e {:?} ]; do sleep 0.1; done", bed.path(gate)));
    let waits = format!("#!/bin/sh\ntouch {began:?}\n{before}\nsbatch \"$@\"\n{after}\n");
    Command::new("install").arg(bed.write("wrapper", waits)).arg(bed.path("sbatch")).text();
    let _scavenger = bed.scavenge();
    wait_until("a submission", || began.exists());
    let stranger = bed.run("colleague", "-p scavenge -w m1 -n2");
    bed.write("before", "");
    // No poll can withdraw it meanwhile.
    wait_until("Slurm to have its way", || {
        bed.slurm("squeue --noheader --user=grid --format=%r") == "JobHeldUser"
            || !bed.is_undisturbed(&stranger)
    });
    bed.write("after", "");
    wait_until("it to be withdrawn", || !bed.placeholders("CANCELLED").is_empty());
    assert!(bed.is_undisturbed(&stranger));
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_placeholder_that_is_preempted_does_not_stay_for_its_grace_time() {
    let bed = Testbed::site(&[("SITE_GRACE", "900")], "submit.partitions = ['scavenge']");
    let scavenger = bed.scavenge();
    bed.wait_to_hold(7);
    // Or it might yield before Slurm has seen the owner's job.
    scavenger.signal(Signal::SIGSTOP);
    let owner = bed.queue("owner", "-N1 -n2 --sockets-per-node=2");
    wait_until("Slurm to preempt", || {
        bed.slurm("squeue --noheader --user=grid --Format=PreemptTime").contains(':')
    });
    scavenger.signal(Signal::SIGCONT);
    wait_until("the owner's job", || bed.state_of(&owner) == "RUNNING");
    assert!(bed.read("scavenger.log").contains("it is being preempted"));
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn init_chooses_where_placeholders_give_way_and_check_names_the_risk_of_the_default() {
    for (by, partitions, qos) in
        [("partition", json!(["scavenge"]), json!(null)), ("qos", json!([]), json!("scavenge"))]
    {
        let bed = Testbed::site(&[("SITE_PREEMPT", by)], "");
        let found = bed.as_user("scavenger init --json --config first.toml").json();
        assert_eq!(
            (&found["partitions"], &found["qos"], &found["risks"]),
            (&partitions, &qos, &json!([]))
        );
        let chosen = bed.as_user("scavenger check --config first.toml").text();
        assert!(chosen.contains("it ran on") && !chosen.contains("owners:"), "{chosen}");
        let default = bed.scavenger("check").text();
        assert!(
            default.contains("it ran on") && default.contains("outrank preemptible jobs"),
            "{default}"
        );
        assert!(bed.as_user("scavenger site-guide").text().contains("needs no change"));
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn the_site_guide_makes_a_plain_site_harmless() {
    let guide = Testbed::new(1, "").scavenger("site-guide").text();
    let bed = Testbed::with_slurm_conf(1, "", &guide);
    let found = bed.as_user("scavenger init --json --config first.toml").json();
    assert_eq!((&found["partitions"], &found["risks"]), (&json!(["scavenge"]), &json!([])));
}
