use crate::support::{Run, Site, Testbed, wait_until};

fn wait_for_reason(bed: &Testbed, words: &str) {
    wait_until(words, || bed.scavenger("status").text().contains(words));
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_limit_on_the_parent_account_has_room_left_and_more_is_made_in_any_partition() {
    let bed = Testbed::site(&[], "patience = '1h'");
    bed.manage("account science set GrpTRES=cpu=32");
    let _scavenger = bed.scavenge();
    bed.wait_to_hold(3);
    wait_for_reason(&bed, "GrpTRES=cpu=32 of the account science");
    bed.run("owner", "-p gpu -G1 -n16");
    bed.wait_to_hold(1);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_colleagues_jobs_are_never_refused_for_want_of_room() {
    let bed = Testbed::site(&[], "");
    bed.manage("account physics set GrpSubmitJobs=4");
    let _scavenger = bed.scavenge();
    wait_until("two placeholders", || bed.placeholders("R").len() == 2);
    for left in [1, 1, 0, 0] {
        bed.queue("colleague", "--hold");
        wait_until("room to be made", || bed.own_jobs().len() == left);
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn half_of_the_accounts_minutes_are_never_touched() {
    let bed = Testbed::site(&[], "");
    bed.manage("account physics set GrpTRESMins=cpu=400");
    let _scavenger = bed.scavenge();
    wait_for_reason(&bed, "GrpTRESMins=cpu=400");
    bed.wait_to_hold(1);
    assert_eq!(bed.slurm("squeue --noheader --user=grid --format=%C,%l"), "8,25:00");
    let first = bed.own_jobs();
    bed.wait_for_polls(5);
    assert_eq!(bed.own_jobs(), first);

    bed.manage("account physics set GrpTRESMins=cpu=10");
    let check = bed.scavenger("check").ran();
    assert!(
        check.code == Some(1) && check.stdout.contains("no node can ever be taken"),
        "{check:?}"
    );
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn placeholders_fit_the_limits_on_each_job_and_pass_a_node_that_is_refused() {
    let filter = tempfile::NamedTempFile::new().unwrap();
    let refuses_c1 = "function slurm_job_submit(job)\n\
                      return string.find(job.req_nodes or '', 'c1') and slurm.ERROR or slurm.SUCCESS end\n\
                      function slurm_job_modify() return slurm.SUCCESS end\n";
    std::fs::write(&filter, refuses_c1).unwrap();
    let bed = Testbed::site(&[("SITE_JOB_SUBMIT", filter.path().to_str().unwrap())], "");
    bed.manage("qos normal set MaxWall=00:20:00");
    bed.slurm("scontrol update PartitionName=batch MaxMemPerNode=12000");
    let _scavenger = bed.scavenge();
    bed.wait_to_hold(4);
    let running = bed.slurm("squeue --noheader --user=grid --states=R --format=%l,%m");
    assert!(running.lines().all(|line| line == "20:00,12000M"), "{running}");
}
