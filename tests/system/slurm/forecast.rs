use gleaner_workunits::Span;
use serde_json::json;

use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Run, Site, Testbed, wait_for, wait_until};

/// Only the backfill scheduler lets a job past a waiting one, and by default it runs every 30 s.
const QUICK_BACKFILL: &str = "KillWait=900\nSchedulerParameters=bf_interval=2";

/// The time limits of the placeholders that run, in minutes.
fn limits(bed: &Testbed) -> Vec<u64> {
    let limit = |job: String| bed.slurm(&format!("squeue --noheader --format=%l --jobs={job}"));
    let minutes = |limit: String| {
        format!("00:{limit}").parse::<Span>().map_or(0, |time| time.millis() / 60_000)
    };
    bed.placeholders("R").into_iter().map(limit).map(minutes).collect()
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn the_hole_in_front_of_a_wide_job_is_filled_and_given_back_early() {
    let bed = Testbed::with_slurm_conf(4, "", QUICK_BACKFILL);
    let running = bed.sbatch("owner", "--nodes=2 --time=20");
    bed.wait_to_run(&running);
    let wide = bed.sbatch("owner", "--nodes=4");
    let _scavenger = bed.start_scavenger();
    bed.occupy(2, "sleep 9999");
    assert!(matches!(limits(&bed)[..], [15..20, 15..20]), "{:?}", limits(&bed));

    let outlook = wait_for("the server to hear of it", || {
        let outlook = bed.api("GET", "clusters/alpha", "").1["outlook"].take();
        (outlook["load"]["cores"]["placeholder"] == 4).then_some(outlook)
    });
    let booking = &outlook["schedule"][1];
    let starts_in: Span = booking["starts_in"].as_str().unwrap().parse().unwrap();
    assert!(
        booking["job"] == wide && booking["cores"] == 8 && starts_in > Span::from_secs(900),
        "{outlook}"
    );
    let loads = bed.api("GET", "clusters/alpha/loads", "").1;
    assert_eq!(loads["items"].as_array().unwrap().last().unwrap()["waiting_jobs"], 1.0);

    // The placeholders have a quarter of an hour left, so only a yield can let it start.
    bed.slurm(&format!("scancel {running}"));
    bed.wait_to_run(&wide);
    let measured = wait_for("the scavenger to measure it", || {
        let measured = bed.scavenger("status --json").json()["measured"].take();
        (measured["held_jobs"] == 1).then_some(measured)
    });
    assert!(measured["held_max_s"].as_u64() > Some(0), "{measured}");
    assert!(bed.scavenger("status").text().contains("s at the 99th percentile"));
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn placeholders_end_before_maintenance() {
    let bed = Testbed::with_slurm_conf(2, "", QUICK_BACKFILL);
    bed.slurm("scontrol create reservation starttime=now+10minutes duration=60 user=root flags=maint nodes=n1");
    let _scavenger = bed.start_scavenger();
    bed.occupy(2, "sleep 9999");
    let mut limits = limits(&bed);
    limits.sort_unstable();
    assert!(matches!(limits[..], [5..10, 30]), "{limits:?}");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_wide_placeholder_works_on_every_node_and_saves_at_a_yield() {
    let bed = Testbed::new(3, "max_jobs = 1");
    bed.write("gate", "");
    let job = submit_walk(&bed, WALKS[0], 6, 0.4);
    let _scavenger = bed.start_scavenger();
    bed.wait_for_sleepers(6);
    assert_eq!(bed.placeholders("PD,R").len(), 1);

    let owner = bed.sbatch("owner", "");
    bed.wait_to_run(&owner);
    bed.slurm(&format!("scancel {owner}"));
    std::fs::remove_file(bed.path("gate")).unwrap();
    assert!(bed.finish(job).iter().all(|row| row["resumes"] != json!(0)));
    assert_exact(&bed, job, WALKS[0].0, 6);
    wait_until("a harvest", || {
        bed.scavenger("status --json").json()["measured"]["harvest_pct"].as_f64() > Some(0.0)
    });
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_running_scavenger_follows_its_file() {
    let bed = Testbed::new(3, "");
    let _scavenger = bed.start_scavenger();
    let (_, all) = bed.occupy(3, "sleep 9999");
    let file = bed.read("scavenger.toml");
    bed.write("scavenger.toml", format!("{file}\nmax_node = 1"));
    wait_until("the mistake to be named", || bed.read("scavenger.log").contains("`max_nodes`"));
    bed.write(
        "scavenger.toml",
        format!("{}\nmax_nodes = 1", file.replace("['default']", "['default', 'typo']")),
    );
    wait_until("the new limit", || bed.placeholders("PD,R,CG").len() == 1);
    assert!(bed.placeholders("R").is_subset(&all));
    bed.gleaner("cancel 1").text();
    wait_until("the unknown project to be named", || {
        bed.scavenger("status").text().contains("names typo")
    });
}
