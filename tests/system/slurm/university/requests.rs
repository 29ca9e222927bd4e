use super::QUICK_BACKFILL;
use crate::support::{Run, Site, Testbed, wait_for, wait_until};

/// With so much patience, no job starts because the scavenger has given up on it.
const PATIENT: &str = "patience = '1h'";

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_request_that_the_forecast_gets_wrong_still_gets_its_nodes() {
    let bed = Testbed::site(
        &[QUICK_BACKFILL],
        &format!("{PATIENT}\nsubmit.partitions = ['bigmem', 'gpu']"),
    );
    bed.run("colleague", "-p gpu --gres=gpu:a100:1");
    bed.slurm("scontrol create reservation reservation=course users=owner nodes=c1 starttime=now duration=120 flags=flex");
    let _scavenger = bed.scavenge();
    // Each seems to fit on nodes that are idle, and needs one that a placeholder has.
    for options in [
        "-p gpu --gres=gpu:v100:1",
        "-p gpu --gpus=3",
        "-C (intel&bigmem)",
        "-N2 -C [amd*1&bigmem*1]",
        "-N1 -n2 --sockets-per-node=2",
        "--hint=nomultithread -n16",
        "-n2 : -n2 : -n2 : -n2",
        "--reservation=course -N5 -t 10",
    ] {
        bed.wait_to_hold(2);
        bed.owner_cancels(&bed.run("owner", options));
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_job_that_the_forecast_passes_over_gets_its_nodes_if_slurm_lets_it_pass() {
    let no_reservation = ("SITE_SCHED", "bf_continue,bf_interval=2,bf_min_age_reserve=3600");
    let bed = Testbed::site(&[no_reservation], PATIENT);
    bed.run("colleague", "-w m1 --exclusive -t 120");
    let _scavenger = bed.scavenge();
    bed.wait_to_hold(4);
    bed.queue("colleague", "-N5 --exclusive --qos=high");
    for options in ["-p condo -N2 --exclusive -t 300", "-N2 --exclusive -t 300"] {
        bed.wait_to_hold(4);
        bed.owner_cancels(&bed.run("owner", options));
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_plain_job_costs_one_node_and_one_that_cannot_start_costs_none_for_long() {
    let bed = Testbed::site(&[QUICK_BACKFILL], "");
    let _scavenger = bed.scavenge();
    bed.wait_to_hold(5);
    let all = bed.placeholders("R");
    bed.run("owner", "-n2 -x m1");
    bed.wait_for_polls(3);
    assert_eq!(bed.placeholders("R").intersection(&all).count(), 4);

    // It looks as if any node would do, but only m1 has two sockets.
    bed.run("owner", "-w m1 --exclusive");
    bed.queue("colleague", "-N1 -n8 --sockets-per-node=2");
    wait_until("every node to be offered", || bed.placeholders("R").is_disjoint(&all));
    bed.wait_to_hold(3);
    bed.slurm("scancel --user=colleague");
    let measured = wait_for("the doubt to show", || {
        Some(bed.scavenger("status --json").json()["measured"].take())
            .filter(|it| it["doubtful_jobs"] == 1)
    });
    assert_eq!(measured["held_jobs"], 2);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_hold_that_outlasts_patience_is_measured() {
    let bed =
        Testbed::site(&[("SITE_EPILOG", "12")], "patience = '2s'\nsubmit.partitions = ['bigmem']");
    let _scavenger = bed.scavenge();
    bed.wait_to_hold(1);
    bed.run("owner", "-p bigmem -n2");
    wait_until("the whole hold", || {
        bed.scavenger("status --json").json()["measured"]["held_max_s"].as_u64() >= Some(12)
    });
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_quiet_cluster_costs_the_controller_few_requests() {
    let count = |bed: &Testbed| {
        let report = bed.slurm("sdiag");
        let line = report.lines().find(|line| line.trim_start().starts_with("grid ")).unwrap();
        line.split_once("count:").unwrap().1.split(' ').next().unwrap().parse::<u32>().unwrap()
    };
    let sites = ["", "PrivateData=jobs"].map(|conf| {
        let bed = Testbed::site(&[("SITE_CONF", conf)], "");
        bed.manage("account physics set GrpTRES=cpu=999");
        bed.use_the_default_poll();
        (bed.scavenge(), bed)
    });
    let first = sites.each_ref().map(|(_, bed)| {
        bed.wait_to_hold(5);
        bed.wait_for_polls(2);
        (bed.heartbeat().unwrap(), count(bed))
    });
    for ((_, bed), (began, before)) in sites.iter().zip(first) {
        let passed = wait_for("a minute of polls", || {
            Some(bed.heartbeat()? - began).filter(|&it| it >= 60_000)
        });
        let each_minute = f64::from(count(bed) - before) * 60_000.0 / passed as f64;
        assert!(each_minute <= 35.0, "{each_minute} requests a minute");
    }
}
