//! Shared files, a unit's own files, and the new ways to split.

use std::collections::BTreeSet;

use serde_json::json;

use crate::jobs::{column, submit};
use crate::support::{FakeWorker, Grid, Home, Run, wait_until};

#[test]
fn shared_files_are_one_read_only_copy_that_never_comes_back() {
    let home = Home::new();
    home.write("db/a/index", "data\n");
    let script = "stat -c '%i %a' db/a/index; cat db/a/index >out; touch db/a/own; \
                  [ $GLEANER_RESUMED = 1 ] || exit 75";
    home.job(
        "1-6",
        script,
        "files = ['db']\nshared = ['db/']\noutputs = ['out', 'db']\ncheckpoint.files = ['.']",
    );
    home.gleaner("run job.toml --cores 2").text();
    let rows = home.gleaner("results results --json").json();
    let printed = column(rows.as_array().unwrap(), "stdout");
    let lines = BTreeSet::from_iter(
        printed.as_array().unwrap().iter().flat_map(|it| it.as_str().unwrap().lines()),
    );
    assert!(lines.len() == 1 && lines.first().unwrap().ends_with(" 444"), "{lines:?}");
    assert_eq!(home.read("results/6/out"), "data\n");
    assert!(
        home.path("results/6/db/a/own").exists() && !home.path("results/6/db/a/index").exists()
    );
}

#[test]
fn a_unit_that_changes_a_shared_file_fails_and_harms_no_later_one() {
    let home = Home::new();
    home.write("db", "good");
    home.job(
        "1-3",
        "[ $1 = 2 ] && chmod +w db && printf evil >db; cat db",
        "shared = ['db']\nretries = 0",
    );
    assert_eq!(home.gleaner("run job.toml --cores 1").ran().code, Some(1));
    let rows = home.gleaner("results results --json").json();
    assert_eq!(column(rows.as_array().unwrap(), "state"), json!(["done", "failed", "done"]));
    assert!(rows[1]["reason"].as_str().unwrap().contains("wrote to the shared file \"db\""));
    assert_eq!([&rows[2]["stdout"], &json!(home.read("db"))], ["good", "good"]);
}

const OWN: &str = "command = ['sh', '-c', 'cat $(find . -type f | sort) >{reads.stem}.out; cat *.out']
    files = ['{reads}', 'extra/{sample}_?.txt']\noutputs = ['{reads.stem}.out']\nsplit.table = 't.csv'";

fn write_samples(home: &Home) {
    for name in [
        "in/a.fq",
        "in/a.fq.bak",
        "in/b/1",
        "in/b/2",
        "extra/s_1.txt",
        "extra/s_2.txt",
        "extra/ss_1.txt",
    ] {
        home.write(name, format!("{name} "));
    }
    home.write("t.csv", "sample,reads\ns,in/a.fq\nss,./in/b/\nss,in/a.fq\n");
}

#[test]
fn a_rows_files_travel_only_with_it_and_an_update_follows_them() {
    let grid = Grid::new();
    let token = grid.gleaner("cluster add alpha").text();
    let _worker = grid
        .worker_command(2)
        .env("GLEANER_URL", grid.url())
        .env("GLEANER_TOKEN", token.trim())
        .start();
    write_samples(&grid);
    let expected = [
        "extra/s_1.txt extra/s_2.txt in/a.fq ",
        "extra/ss_1.txt in/b/1 in/b/2 ",
        "extra/ss_1.txt in/a.fq ",
    ];
    let rows = grid.finish(submit(&grid, OWN));
    assert_eq!(column(&rows, "stdout"), json!(expected));
    assert_eq!(rows[1]["outputs"][0]["path"], "b.out");

    grid.write("in/b/2", "new ");
    let update = grid.ask("submit job.toml --update 1");
    assert_eq!([&update["kept"], &update["to_run"]], [2, 1]);
    assert_eq!(grid.finish(2)[1]["stdout"], "extra/ss_1.txt in/b/1 new ");
    grid.ask("rerun 2");
    ["delete 1", "delete 2"].iter().for_each(|line| drop(grid.ask(line)));
    assert_eq!(grid.finish(3)[0]["stdout"], expected[0]);
    grid.ask("delete 3");
    assert_eq!(grid.blob_count(), 0);
}

#[test]
fn a_range_has_files_of_its_own_too_and_a_run_sees_them_change() {
    let home = Home::new();
    (8..=10).for_each(|index| drop(home.write(&format!("in/{index:02}.dat"), index.to_string())));
    home.job("8-10", "cat in/*", "files = ['in/{index:02d}.dat']");
    home.gleaner("run job.toml").text();
    let rows = home.gleaner("results results --json").json();
    assert_eq!(column(rows.as_array().unwrap(), "stdout"), json!(["8", "9", "10"]));
    home.write("in/09.dat", "nine");
    home.gleaner("run job.toml").is_refused("have changed");
    assert_eq!(home.gleaner("run job.toml --update --dry-run --json").json()["to_run"], 1);
}

#[test]
fn a_file_that_a_late_row_lacks_is_named_before_anything_runs() {
    let home = Home::new();
    write_samples(&home);
    let refused = |job: &str, row: &str, cause: &str| {
        home.write("t.csv", format!("sample,reads\n{}{row}\n", "s,in/a.fq\n".repeat(20)));
        home.write("job.toml", job);
        home.gleaner("submit job.toml --dry-run").is_refused(cause);
    };
    refused(OWN, "s,in/c.fq", "job.toml: unit 20: files: there is no \"in/c.fq\"");
    refused(OWN, "x,in/a.fq", "unit 20: files: there is no \"extra/x_?.txt\"");
    refused(OWN, "s,../a.fq", "outside its folder");
    refused(&OWN.replace("['{reads}'", "['{raeds}'"), "", "did you mean {reads}?");
    refused("command = ['wc', '{reads}']\nsplit.table = 't.csv'", "", "Listed as \"{reads}\"");
}

#[test]
fn repeats_share_their_file_and_keep_a_ranges_value() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    ["a", "b"].iter().for_each(|name| drop(grid.write(&format!("in/{name}"), name)));
    grid.write("list", "x y\r\n\r\n-z\r\n");
    let cases = [
        ("each_file = 'in/*'", "cat {file}", ["a1", "a2", "b1", "b2"]),
        ("range = '5,9'", "printf {index}", ["51", "52", "91", "92"]),
        ("lines = 'list'", "printf %s {line}", ["x y1", "x y2", "-z1", "-z2"]),
    ];
    for (rule, line, expected) in cases {
        let job = format!(
            "command = ['sh', '-c', '{line}; printf {{repeat}}']\n[split]\n{rule}\nrepeat = 2"
        );
        assert_eq!(column(&grid.finish(submit(&grid, &job)), "stdout"), json!(expected));
    }
}

#[tokio::test]
async fn max_running_holds_over_all_workers_and_in_what_a_cluster_is_asked_for() {
    let grid = Grid::new();
    let job = grid.submit("1-9", "", "max_running = 3");
    let (mut first, mut second) =
        (FakeWorker::new(&grid, "a").await, FakeWorker::new(&grid, "b").await);
    let report = gleaner_protocol::cluster::ClusterReport {
        projects: vec!["default".parse().unwrap()],
        profile: Default::default(),
        placeholders: Default::default(),
    };
    let leases = first.next_leases(2, None).await;
    assert_eq!(first.client.demand(&report).await.unwrap().waiting[0].count, 1);
    assert_eq!([leases.len(), second.next_leases(8, None).await.len()], [2, 1]);
    assert!(first.client.demand(&report).await.unwrap().waiting.is_empty());
    assert!(
        grid.gleaner(&format!("status {job}"))
            .text()
            .contains("`max_running` lets only 3 units run")
    );

    let mut third = FakeWorker::new(&grid, "c").await;
    let (lease, finished) = tokio::join!(third.await_lease(), first.finish(&leases[0].1, "", &[]));
    assert!(lease.is_some() && finished.is_ok());
    wait_until("the counts", || grid.units(job, "running") == 3);
}
