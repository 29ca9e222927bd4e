use crate::support::{Home, Run};

const LOG: &str = "; MaxProcs: 8\n; MaxNodes: 4\n\
    1 0 -1 900 2 -1 -1 2 1000\n\
    2 3001 -1 900 8 -1 -1 8 1000\n\
    3 x\n\
    4 9000 -1 900 2 -1 -1 2 1000\n";

#[test]
fn a_log_gives_a_report_and_a_chart_and_says_what_was_dropped() {
    let home = Home::new();
    home.write("<b>.swf", LOG);
    let ran = home.gleaner("simulate <b>.swf --html chart.html --jitter 2").ran();
    assert_eq!(ran.stderr, "dropped 1 record: 1 with a wrong number of fields\n");
    assert!(ran.stdout.contains("2 in a node") && ran.stdout.contains("9 s at most"), "{ran:?}");
    let page = home.read("chart.html");
    assert!(page.contains("<svg") && page.contains("2 jittered replays") && !page.contains("<b>"));

    let report =
        home.gleaner("simulate <b>.swf --policy none --scheduler fcfs --jobs 2 --json").json();
    assert!(report["jobs"] == 2 && report["dropped"] == 1, "{report}");
    let fields = "total_wait_s mean_wait_s harvest_pct held_mean_s held_p99_s held_over_60s_pct submits_per_hour";
    assert!(fields.split(' ').all(|field| report[field].as_f64() == Some(0.0)), "{report}");
}

#[test]
fn the_report_says_for_which_work_it_holds_and_where_the_rest_went() {
    let home = Home::new();
    home.write("log", LOG);
    let text = home.gleaner("simulate log --node-size 4 --unit-time 20min").text();
    for words in [
        "units of 20min that cannot checkpoint, on whole nodes",
        "%: partly used nodes",
        "%: lost work",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let report = home.gleaner("simulate log --node-size 4 --share-nodes --json").json();
    assert!(
        report["rest_pct"]["partly_used_nodes"] == 0.0
            && report["harvest_pct"].as_f64() > Some(97.0)
    );
}

#[test]
fn what_cannot_be_replayed_is_refused() {
    let home = Home::new();
    home.write("log", LOG.replace("3 x\n", ""));
    home.write("letter", "Dear administrator,\n");
    home.gleaner("simulate letter").is_refused("letter: it is not a workload log");
    home.gleaner("simulate absent").is_refused("absent: cannot read it");
    home.gleaner("simulate log --node-size 9").is_refused("8 processors");
    home.gleaner("simulate log --poll 0s").is_refused("at least 1s");
    home.gleaner("simulate log --placeholder-time 50s").is_refused("whole minutes");
    home.gleaner("simulate log --unit-time 0s").is_refused("from 1s to 7 days");
    home.gleaner("simulate log --policy naive --share-nodes").is_refused("only the policy gleaner");
    home.gleaner("simulate log --html log").is_refused("is the log itself");
    home.gleaner("simulate log --html no/folder").is_refused("cannot write no/folder");
}
