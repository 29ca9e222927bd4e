use std::collections::BTreeSet;

use crate::support::{Run, Site, Testbed, wait_until};

const OWN_LINES: &str = "MAILTO=\"\"\n# 100% mine\n0 3 29 2 * true\n";

/// Puts the user's crontab back, however the test ends.
struct Crontab<'a>(&'a Testbed, Option<String>);

impl Drop for Crontab<'_> {
    fn drop(&mut self) {
        let mut crontab = self.0.command("grid", "crontab");
        match &self.1 {
            Some(earlier) => crontab.arg(self.0.write("crontab", earlier)).ran(),
            None => crontab.arg("-r").ran(),
        };
    }
}

#[test]
#[ignore = "needs Slurm, cron and root: use tests/run"]
fn cron_gets_a_result_and_leaves_no_minute_unwatched() {
    let bed = Testbed::new(2, "");
    let listed = || bed.command("grid", "crontab").arg("-l").ran();
    let _restore =
        Crontab(&bed, Some(listed()).filter(|ran| ran.code == Some(0)).map(|ran| ran.stdout));
    bed.command("grid", "crontab").arg(bed.write("crontab", OWN_LINES)).text();

    bed.scavenger("install").text();
    bed.scavenger("install").text();
    let table = listed().stdout;
    assert_eq!(table.strip_prefix(OWN_LINES).unwrap().lines().count(), 1, "{table}");

    let first = bed.submit("7", "echo $(($1 * 6))", "");
    assert_eq!(bed.finish(first)[0]["stdout"], "42\n");

    let (_, placeholders) = bed.occupy(2, "sleep 9999");
    let (mut runs, mut polls) = (BTreeSet::new(), BTreeSet::new());
    wait_until("the next minute's run", || {
        polls.extend(bed.heartbeat());
        runs.extend(bed.scavenger("status --json").json()["running"].as_str().map(String::from));
        runs.len() == 2
    });
    bed.wait_for_polls(1);
    polls.extend(bed.heartbeat());
    // A run that found the lock taken and gave up would leave a whole minute.
    let gaps = polls.iter().zip(polls.iter().skip(1)).map(|(before, after)| after - before);
    assert!(gaps.max() < Some(15_000), "{polls:?}");
    assert_eq!(bed.placeholders("R"), placeholders);

    bed.scavenger("uninstall").text();
    assert_eq!(listed().stdout, OWN_LINES);
    assert!(bed.placeholders("PD,R,CG").is_empty());
    wait_until("the last run to end", || {
        crate::support::processes_in(&bed.path("scavenger.toml")).is_empty()
    });
}
