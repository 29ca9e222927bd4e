//! What the server shows and reports of jobs and clusters.

use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;
use serde_json::{Value, json};

use super::{Visitor, found_in, header};
use crate::standin::Standin;
use crate::support::{FakeWorker, Grid, Home, Run, Site, wait_until};

#[test]
fn an_operator_limits_and_pauses_a_cluster_from_its_page() {
    let site = Standin::pbs(3, crate::mpi::LISTED);
    let operator = Visitor::made_by(&site, "user add olga --role operator").in_a_browser();
    let _scavenger = site.start_scavenger();
    site.submit("1-6", "exec sleep 9999", "");
    site.wait_for_sleepers(6);
    for (button, sleepers) in [("limit", 2), ("pause", 0), ("resume", 2)] {
        assert_eq!(
            operator.post("/clusters/alpha", &[("do", button), ("max_nodes", "1")]).status(),
            303
        );
        site.wait_for_sleepers(sleepers);
    }
    wait_until("the page to say why", || {
        operator.read("/clusters/alpha").contains("an operator has paused it")
    });
    assert_eq!(
        site.ask("cluster limit alpha")["restraint"],
        json!({ "paused": false, "max_nodes": null })
    );
    site.wait_for_sleepers(6);
    let metrics = operator.read("/metrics");
    assert!(
        metrics.contains("gleaner_units{project=\"default\",state=\"running\"} 6\n"),
        "{metrics}"
    );

    let script =
        ["script", "a.sh", "#!/bin/sh\n#SBATCH -n 1 -t 1 --mail-type=END\necho from a form"];
    let preview = Visitor::admin(&site).submit("mpi", &[], &[script]);
    assert!(preview.contains("--mail-type=END` is left out on PBS"));
    site.finish(2);
    assert!(operator.read("/jobs/2").contains("<pre>from a form"));
    assert_eq!(header(&operator.post("/jobs/1", &[("do", "cancel")]), "location"), "./../jobs/1");
    let admin = Visitor::admin(&site);
    assert!(admin.post("/jobs/2", &[("do", "delete")]).text().unwrap().contains("for good?"));
    assert_eq!(admin.post("/jobs/2", &[("do", "delete"), ("confirmed", "on")]).status(), 303);
}

#[test]
fn an_mpi_job_is_told_from_owners_and_its_failure_is_no_progress() {
    let site = Standin::pbs(3, crate::mpi::LISTED);
    let (admin, _scavenger) = (Visitor::admin(&site), site.start_scavenger());
    wait_until("the cluster", || site.api("GET", "clusters/alpha", "").1["outlook"].is_object());
    let wrong = [("command", "a"), ("ranks", "1"), ("time", "1h"), ("partition", "absent")];
    let page = admin.submit("mpi", &wrong, &[]);
    assert!(page.contains("the partition must be"), "{page}");
    assert!(!page.contains("aria-invalid"));

    let waits = format!(
        "#!/bin/sh\n#PBS -l select=1:ncpus=2 -l walltime=0:05:00\nuntil [ -e {:?} ]; do sleep 0.1; done; exit 3",
        site.path("go")
    );
    admin.submit("mpi", &[], &[["script", "a.sh", &waits]]);
    wait_until("its cores in the load", || {
        admin.read("/clusters/alpha").contains("MPI jobs through Gleaner")
    });
    site.gleaner("cluster retire alpha").is_refused("has work of job 1");
    site.write("go", "");
    site.finish(1);
    assert!(!found_in(&admin.read("/"), r#"(?s)id="job-1"(.*?)</tr>"#).contains("100%"));
    assert!(admin.read("/jobs/1").contains("<title>failed"));
}

#[tokio::test]
async fn the_report_and_the_map_count_what_workers_did() {
    let grid = Grid::new();
    let mut worker = FakeWorker::new(&grid, "alpha").await;
    grid.submit("2-200000000:2", "true", "retries = 0\nneeds.cores = 2");
    let failed = |code| Ending::Failed { reason: format!("exit code {code}") };
    let endings = [
        Ending::Finished { outputs: Vec::new() },
        failed(1),
        failed(2),
        failed(2),
        Ending::Yielded,
    ];
    let leases = worker.next_leases(12, None).await;
    let ended = leases
        .iter()
        .zip(endings)
        .map(|((_, lease), ending)| FakeWorker::ended(lease, ending, Span::from_secs(1800)));
    let ended = Vec::from_iter(ended);
    for _ in 0..2 {
        worker.report(ended.clone()).await.unwrap();
    }

    let map = grid.api("GET", "jobs/1/map", "").1;
    let units = json!({ "total": 100_000, "waiting": 99_995, "running": 1, "done": 1, "failed": 3, "cancelled": 0 });
    assert_eq!((&map[0]["units"], &map[999]["first"]), (&units, &json!(199_800_002)));
    let causes = grid.api("GET", "jobs/1/failures", "").1;
    assert_eq!(
        [&causes["items"][0]["units"], &causes["items"][1]["units"]],
        [&json!([6, 8]), &json!([4])]
    );

    grid.gleaner("cancel 1").text();
    grid.gleaner("delete 1").text();
    let table = "project,user,cluster,core_hours,kept_core_hours,mpi_core_hours\ndefault,admin,alpha,5.000000,1.000000,0.000000\n";
    assert_eq!(grid.gleaner("report --format csv").text(), table);
    assert_eq!(grid.ask("report --by user --from 2020-01-01")[0]["core_hours"], 5.0);
    let row = &grid.ask("report --by project,cluster")[0];
    assert_eq!(
        [&row["project"], &row["user"], &row["cluster"]],
        [&json!("default"), &json!(null), &json!("alpha")]
    );
    assert_eq!(grid.ask("report --to 2020-01-01"), json!([]));
    grid.gleaner("report --from 2021-01-01 --to 2020-01-01").is_refused("ends before it begins");
}

fn references(value: &Value) -> Vec<&str> {
    match value {
        Value::Object(object) => object
            .get("$ref")
            .and_then(Value::as_str)
            .into_iter()
            .chain(object.values().flat_map(references))
            .collect(),
        Value::Array(items) => items.iter().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn the_api_s_description_is_whole_and_true() {
    let grid = Grid::new();
    let document = grid.api("GET", "openapi.json", "").1;
    assert!(references(&document).len() > 100);
    for reference in references(&document) {
        assert!(document.pointer(&reference[1..]).is_some(), "{reference}");
    }
    let status = grid.ask(&format!("status {}", grid.submit("1", "true", "")));
    let keys = |value: &Value| Vec::from_iter(value.as_object().unwrap().keys().cloned());
    assert_eq!(keys(&document["components"]["schemas"]["JobStatus"]["properties"]), keys(&status));
    assert!(
        document["components"]["schemas"]["JobState"]["enum"]
            .as_array()
            .unwrap()
            .contains(&status["state"])
    );
    let paths = document["paths"].as_object().unwrap();
    for (path, item) in paths {
        let named = item["parameters"].as_array().unwrap().iter();
        let filled = named.fold(path.clone(), |path, it| {
            path.replace(&format!("{{{}}}", it["name"].as_str().unwrap()), "")
        });
        assert!(!filled.contains('{'), "{path}");
    }
    let operations =
        paths.values().flat_map(|it| it.as_object().unwrap().values()).filter(|it| it.is_object());
    assert!(
        operations
            .flat_map(|it| it["responses"].as_object().unwrap().values())
            .all(|it| it["description"].is_string())
    );
    let parameters =
        document["paths"]["/jobs/{id}/results"]["get"]["parameters"].as_array().unwrap();
    assert!(
        parameters.iter().any(|it| it["name"] == "after" && it["in"] == "query"),
        "{parameters:?}"
    );
}

#[test]
fn completions_and_the_manual_page_know_every_command() {
    let home = Home::new();
    home.write("completions", home.gleaner("completions bash").text());
    let complete = ". ./completions; COMP_WORDS=(gleaner token rev); COMP_CWORD=2; _gleaner gleaner rev token; echo $COMPREPLY";
    assert_eq!(
        std::process::Command::new("bash").args(["-c", complete]).current_dir(home.root()).text(),
        "revoke\n"
    );
    let page = home.gleaner("manual").text();
    assert!(
        page.contains(".SS \"gleaner scavenger check\"")
            && page.contains(r"\-\-tls\-cert")
            && !page.contains("keeper")
    );
}
