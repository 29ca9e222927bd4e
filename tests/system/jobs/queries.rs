//! `results` picks, sorts and flattens.

use serde_json::{Value, json};

use super::column;
use crate::support::{FakeWorker, Grid, Run, is_empty};

#[test]
fn rows_are_picked_and_sorted_by_any_column() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let script = r#"(($1 != 3)) && echo "{\"energy\": $((($1 - 4) * ($1 - 4) * 4 - 5))}""#;
    grid.finish(grid.submit("1-6", script, "retries = 0"));
    let indices =
        |query: &str| column(grid.ask(&format!("results 1 {query}")).as_array().unwrap(), "index");
    assert_eq!(indices("--sort energy"), json!([4, 5, 2, 6, 1, 3]));
    assert_eq!(indices("--sort energy --reverse --limit 2"), json!([1, 2]));
    assert_eq!(indices("--where energy>=-1 --where index!=6 --sort energy"), json!([5, 2, 1]));
    assert_eq!(indices("--state failed --where wall_seconds<999"), json!([3]));
    grid.gleaner("results 1 --sort enrgy").is_refused("did you mean `energy`?");
    grid.gleaner("results 1 --where energy").is_refused("is no condition");

    let (status, page) =
        grid.api("GET", "jobs/1/table?sort=energy&where=energy%3C0&reverse=true", "");
    assert_eq!((status, column(page["items"].as_array().unwrap(), "index")), (200, json!([5, 4])));
    assert_eq!(grid.api("GET", "jobs/1/table?after=1.2", "").0, 400);
}

#[tokio::test]
async fn pages_show_the_results_as_they_were_at_the_first() {
    let mut grid = Grid::new();
    let mut worker = FakeWorker::at(&grid.url(), &grid.token()).await;
    grid.submit("1-2500", "true", "");
    let mut finish = async |count| {
        let leases = worker.next_leases(count, None).await;
        let ending = || gleaner_workunits::lifecycle::Ending::Finished { outputs: Vec::new() };
        let events = leases.iter().map(|it| FakeWorker::ended(&it.1, ending(), Default::default()));
        worker.report(events.collect()).await.unwrap();
    };
    for _ in 0..4 {
        finish(500).await;
    }
    let (mut seen, mut after, mut is_restarted) = (Vec::new(), String::new(), false);
    loop {
        let page = grid.api("GET", &format!("jobs/1/table?reverse=true&after={after}"), "").1;
        let items = page["items"].as_array().unwrap();
        if items.is_empty() {
            break;
        }
        seen.extend(items.iter().map(|row| row["index"].clone()));
        after = page["cursor"].as_str().unwrap().to_owned();
        if seen.len() < 2000 && !is_restarted {
            finish(100).await;
            grid.kill_server();
            grid.start_server();
            is_restarted = true;
        }
    }
    assert!(is_restarted);
    assert_eq!(seen, Vec::from_iter((1..=2000).rev().map(Value::from)));
}

#[test]
fn flat_files_need_names_of_their_own() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let script = "mkdir d; echo $1 >d/$(($1 % 2)).txt";
    grid.finish(grid.submit("1-3", script, "outputs = ['d']"));
    grid.gleaner("results 1 --out flat --flat").is_refused("1/d/1.txt and 3/d/1.txt");
    assert!(is_empty(&grid.path("flat")));
    grid.gleaner("results 1 --out flat --flat --where index>1").text();
    assert_eq!([grid.read("flat/0.txt"), grid.read("flat/1.txt")], ["2\n", "3\n"]);
    assert_eq!(grid.gleaner("results 1 --out flat --flat --limit 1").ran().code, Some(2));
    assert_eq!(grid.read("flat/1.txt"), "3\n");
}
