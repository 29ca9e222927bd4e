//! Each splitter, from its files to the table of results.

use gleaner_workunits::Digest;
use serde_json::{Value, json};

use super::{blobs, column, submit};
use crate::standin::Standin;
use crate::support::{Grid, Home, Run, Site, wait_until};

#[test]
fn a_table_from_a_spreadsheet_comes_back_beside_its_results() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let table = "Опыт 7;;\r\n;;\r\n;имя;state\r\n0; 007 ;=1+1\r\n1;50%{index} $(id);-44.3\r\n";
    grid.write("p.csv", encoding_rs::WINDOWS_1251.encode(table).0);
    let script = r#"printf '{\n"got": "%s",\n"state": -1.50, "n": [%s,\n2]}' "$1" $GLEANER_INDEX"#;
    grid.write(
        "run.sh",
        format!("\u{feff}#!/bin/sh\r\n{script}\r\necho $GLEANER_PARAM_STATE >out\r\n"),
    );
    grid.write(
        "job.toml",
        "command = ['./run.sh', '{имя}']\r\noutputs = ['out']\r\nsplit.table = 'p.csv'\r\nsplit.encoding = 'cp1251'",
    );
    grid.gleaner("submit job.toml --wait").text();

    let rows = grid.rows(1);
    assert_eq!(rows[1]["params"], json!({ "имя": "50%{index} $(id)", "state": "-44.3" }));
    assert_eq!(rows[0]["fields"], json!({ "got": "007", "state": -1.5, "n": [0, 2] }));
    assert_eq!(grid.gleaner("results 1 --format jsonl").text().lines().count(), 2);
    let csv = grid.gleaner("results 1 --out got").text();
    assert!(csv.starts_with("index,имя,params.state,state,"), "{csv}");
    for part in [
        ",got,stdout.state,n\n0,007,'=1+1,done,",
        ",007,-1.50,\"[0,2]\"\n1,50%{index} $(id),-44.3,",
    ] {
        assert!(csv.contains(part), "{csv}");
    }
    assert_eq!([grid.read("got/0/out"), grid.read("got/1/out")], ["=1+1\n", "-44.3\n"]);
}

#[test]
fn a_dry_run_needs_no_server_and_a_huge_grid_costs_nothing() {
    let (home, grid) = (Home::new(), Grid::new());
    let job = "command = ['echo', '{a} x', '{n}', 'data']\nsplit.grid = { n = '1-100000000', a = [0.10, 1e3] }";
    home.write("job.toml", job);
    home.write("data", "");
    let dry = home.gleaner("submit job.toml --dry-run").ran();
    assert!(
        dry.stdout.starts_with("echo '0.10 x' 1 data\necho '1e3 x' 1 data\necho '0.10 x' 2 data\n")
    );
    let end = "\ndata is sent too, since the command names it\n200000000 units\n";
    assert!(dry.stdout.ends_with(end), "{dry:?}");

    let (job, _worker) = (submit(&grid, job), grid.worker(1));
    wait_until("three results", || grid.units(job, "done") >= 3);
    grid.ask("cancel 1");
    assert_eq!(grid.rows(job)[2]["stdout"], "0.10 x 2 data\n");
}

#[test]
fn each_unit_gets_only_its_own_file_and_cube_also_through_the_spool() {
    let site = Standin::pbs(1, "link = 'spool'");
    for name in ["a b.dat", "c.dat", ".c.dat", "d.txt"] {
        site.write(&format!("in/{name}"), name);
    }
    let formula = "c small\r\np cnf 3 2\r\n1 -2\r\n0 2 3 0\r\n%\r\n0\r\n";
    site.write("f.cnf", formula);
    let files = submit(
        &site,
        "command = ['sh', '-c', 'ls -A in; cat \"$0\"', '{file}']\nsplit.each_file = 'in/*.dat'",
    );
    let cubes = submit(
        &site,
        "command = ['cat', '{cnf}']\nsuccess = [0]\nsplit.cubes = { cnf = 'f.cnf', variables = [3, 1] }",
    );
    let _scavenger = site.start_scavenger();

    assert_eq!(column(&site.finish(files), "stdout"), json!(["a b.dat\na b.dat", "c.dat\nc.dat"]));
    let rows = site.finish(cubes);
    assert_eq!((rows.len(), &rows[1]["params"]), (4, &json!({ "cube": "-3 1" })));
    assert_eq!(rows[1]["stdout"], "p cnf 3 4\n-3 0\n1 0\nc small\n1 -2 0\n2 3 0\n");
    let formulas =
        blobs(&site).into_iter().filter(|blob| String::from_utf8_lossy(blob).contains("p cnf"));
    assert_eq!(Vec::from_iter(formulas), [formula.as_bytes()]);
}

#[test]
fn an_open_job_takes_each_request_once_and_gives_each_result_once() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let job = submit(&grid, "command = ['echo', '{x}']\nsplit.open = true");
    let add = |key: &str, units: &str| {
        let header = format!("Authorization: Bearer {}\r\nIdempotency-Key: {key}", grid.token());
        grid.http("POST /api/v1/jobs/1/units", &header, format!(r#"{{"units": [{units}]}}"#))
    };
    let two = r#"{"params": {"x": 1.50}}, {"params": {"x": 123456789012345678901234567890}}"#;
    for _ in 0..2 {
        assert!(add("a", two).1.ends_with(r#"{"first":0,"count":2}"#));
    }
    assert_eq!(add("a", r#"{"params": {"x": 1}}"#).0, 409);
    assert!(
        add("b", r#"{"params": {"x": 1}}, {"params": {"y": 1}}"#)
            .1
            .contains("units[1]: the job uses {x}")
    );
    assert!(
        add("b", r#"{"params": {"x": "z", "note": "late"}}"#)
            .1
            .ends_with(r#"{"first":2,"count":1}"#)
    );

    let (mut seen, mut cursor) = (Vec::new(), String::new());
    wait_until("three results", || {
        let (_, page) = grid.api("GET", &format!("jobs/1/results?wait=20s&after={cursor}"), "");
        seen.extend(page["items"].as_array().unwrap().iter().map(|row| row["stdout"].to_string()));
        cursor = page["cursor"].as_str().unwrap().to_owned();
        seen.len() >= 3
    });
    seen.sort();
    assert_eq!(seen.concat(), r#""1.50\n""123456789012345678901234567890\n""z\n""#);
    assert!(grid.gleaner("status 1").text().contains("open for more units"));
    assert_eq!(grid.ask("close 1")["state"], "done");
    assert_eq!((add("c", two).0, add("a", two).0), (409, 201));
    assert!(grid.gleaner("results 1").text().contains("\n2,z,late,done,"));
    grid.gleaner("rerun 1 --wait").text();
    assert_eq!(column(&grid.rows(2), "params"), column(&grid.rows(job), "params"));
}

#[test]
fn the_server_checks_what_comes_through_the_api_and_names_its_limits() {
    let grid = Grid::new();
    let table = |text: &str| {
        grid.api("PUT", &format!("blobs/{}", Digest::of(text)), text);
        grid.api(
            "POST",
            "jobs",
            json!({ "command": ["true"], "split": { "table": Digest::of(text) } }).to_string(),
        )
    };
    let good = format!("a;b\n{}", "1;2\n".repeat(5000));
    let open = json!({ "command": ["true"], "split": { "open": true } }).to_string();
    let add = |units: serde_json::Value| {
        grid.api("POST", "jobs/1/units", json!({ "units": units }).to_string())
    };
    assert_eq!((grid.api("POST", "jobs", open).0, table(&good).0), (201, 201));
    let refusals = [
        (table(&format!("{good}3\n")), "split.table: line 5002"),
        (table(&format!("{good}3;{}\n", "x".repeat(200_000))), "longer than 120KiB"),
        (add(vec![json!({}); 10_001].into()), "at most 10000"),
        (add(json!([{ "params": { "x": "x".repeat(200_000) } }])), "longer than 120KiB"),
        (add(json!([{ "params": { "x": "x".repeat(16 << 20) } }])), "over 16MiB"),
        (
            grid.api(
                "PATCH",
                &format!("blobs/{}?offset=0&size={}", Digest::of(""), 1u64 << 40),
                "",
            ),
            "over 256GiB",
        ),
    ];
    for ((status, problem), cause) in refusals {
        assert!(
            status < 500 && problem["detail"].to_string().contains(cause),
            "{cause}: {problem}"
        );
    }
    let totals = column(
        &column(grid.ask("status").as_array().unwrap(), "units").as_array().unwrap()[..],
        "total",
    );
    assert_eq!(totals, json!([0, 5000]));

    std::fs::File::create(grid.path("vast")).unwrap().set_len(1 << 40).unwrap();
    grid.gleaner("submit --range 1 --file vast -- true").is_refused("over 256GiB");
}

#[test]
fn a_unit_that_lacks_some_of_an_open_jobs_columns_keeps_its_own() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let job = submit(&grid, "command = ['true']\nsplit.open = true");
    let params =
        json!([{"a": "1", "b": "2", "c": "3"}, {"c": "4"}, {}, {"a": "5"}, {"d": "6", "b": "7"}]);
    let units = Vec::from_iter(params.as_array().unwrap().iter().map(|it| json!({"params": it})));
    assert!(grid.api("POST", "jobs/1/units", json!({"units": units}).to_string()).0 < 300);
    assert_eq!(column(&grid.finish(job), "params"), params);
}

#[test]
fn a_unit_of_an_open_job_can_bring_files_of_its_own() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    grid.write("job.toml", "command = ['sh', '-c', 'cat in/*']\nsplit.open = true");
    grid.ask("submit job.toml");
    let file = |path: &str, text: &str| json!({ "path": path, "sha256": Digest::of(text), "size": text.len(), "executable": false });
    let add = |units: &[Vec<Value>]| {
        let units = Vec::from_iter(units.iter().map(|files| json!({ "files": files })));
        grid.api("POST", "jobs/1/units", json!({ "units": units }).to_string())
    };
    for text in ["a", "b"] {
        grid.api("PUT", &format!("blobs/{}", Digest::of(text)), text);
    }
    for (files, words) in [
        (vec![file("in/1", "a"), file("in/2", "c")], "has not been uploaded"),
        (vec![file("in", "a"), file("in.txt", "a"), file("in/2", "b")], "collide"),
    ] {
        let (status, answer) = add(&[files]);
        assert!(status >= 400 && answer.to_string().contains(words), "{answer}");
    }
    // The index 1 begins the index 10.
    let mut units = vec![vec![file("in/1", "a")]; 11];
    units[10] = vec![file("in/2", "b"), file("in/3", "a")];
    assert!(add(&units[..4]).0 < 300 && add(&units[4..]).0 < 300);
    grid.ask("close 1");
    let printed =
        |job| String::from_iter(grid.finish(job).iter().filter_map(|row| row["stdout"].as_str()));
    assert_eq!(printed(1), "aaaaaaaaaaba");
    grid.ask("rerun 1");
    grid.ask("delete 1");
    assert_eq!(printed(2), "aaaaaaaaaaba");
}
