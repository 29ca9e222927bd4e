//! What `GLEANER_LOG` shows.

use crate::standin::Standin;
use crate::support::{Home, Run, Site, files_in, wait_until};

#[test]
fn debug_shows_commands_and_decisions_and_reaches_the_workers() {
    let site = Standin::pbs(1, "");
    let job = site.submit("7", "true", "");
    let _scavenger =
        site.scavenger("run").env("GLEANER_LOG", "debug").stderr(site.log("scavenger")).start();
    site.finish(job);
    let log = site.read("state/scavenger.log");
    for words in ["running qsub", "qstat ended with exit status: 0", "decided: ", "; take node01"] {
        assert!(log.contains(words), "no {words:?} in {log}");
    }
    assert!(!log.contains(site.read("cluster.token").trim()));
    wait_until("the worker's log", || {
        let logs = files_in(&site.path("state/placeholders"))
            .into_iter()
            .flat_map(std::fs::read_to_string);
        logs.collect::<String>().contains("starting job 1, unit 7")
    });
}

#[test]
fn the_filter_chooses_what_is_shown() {
    let log = |filter: &str| {
        let home = Home::new();
        home.job("7", "true", "");
        home.gleaner("run job.toml").env("GLEANER_LOG", filter).ran().stderr
    };
    let shows = |filter| {
        let log = log(filter);
        ["leased job 1, unit 7", "starting job 1, unit 7", "[sqlx", "is ignored"]
            .map(|it| log.contains(it))
    };
    assert_eq!(shows(""), [false, false, false, false]);
    assert_eq!(shows("debug"), [true, true, false, false]);
    assert_eq!(shows("gleaner_worker=debug,sqlx=debug"), [false, true, true, false]);
    assert_eq!(shows("debgu"), [false, false, false, true]);
}
