//! Pages say what is so, at any size.

use serde_json::json;

use super::{Browser, give_password};
use crate::support::{Grid, Run, wait_until};

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn totals_cover_all_jobs_and_no_list_leads_to_an_empty_page() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    grid.submit("1-2", "exec sleep 9999", "");
    wait_until("both to run", || grid.units(1, "running") == 2);
    grid.submit_copies(
        199,
        &json!({ "command": ["true"], "split": { "range": "1" }, "needs": { "cores": 9 } }),
    );
    let browser = Browser::of_the_admin(&grid, "/").await;
    assert_eq!(
        browser.texts(".figures dd").await.as_array().unwrap()[2..],
        [json!("2"), json!("199")]
    );
    browser.find("//tbody/tr[1][@id='job-1']").await;
    browser.click("170 jobs").await;
    browser.sees("This page has 100 of a longer list").await;
    browser.click("Earlier →").await;
    browser.find("//*[@id='job-1']").await;
    assert_eq!(browser.texts("#paging a").await, json!(["First"]));
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn the_retired_leave_the_lists_and_volunteers_get_new_tokens() {
    let grid = Grid::new();
    for line in ["user add ada", "project add old", "cluster add alpha", "cluster limit alpha 0"] {
        grid.gleaner(line).text();
    }
    let browser = Browser::of_the_admin(&grid, "/").await;
    browser.sees("at most 0 nodes").await;
    for (path, name) in [("users", "ada"), ("projects", "old")] {
        browser.open(&format!("/admin/{path}/{name}")).await;
        browser.press("//*[@name='retired']").await;
        browser.click("Save").await;
        browser.sees(&format!("Retired: {name}")).await;
    }
    browser.open("/admin/clusters").await;
    browser.click("Retire").await;
    browser.client.accept_alert().await.unwrap();
    browser.sees("Retired: alpha").await;
    browser.open("/").await;
    assert_eq!(browser.texts(".columns td:first-child").await, json!(["default"]));
    browser.open("/clusters/alpha").await;
    browser.click("Take it back into use").await;
    browser.find("//table//a[.='alpha']").await;

    browser.open("/volunteers").await;
    grid.gleaner("volunteer add ann").text();
    browser.click("Make a token").await;
    browser.sees("A token for ann").await;
    browser.click("Go on").await;
    browser.sees("Add a volunteer").await;
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_user_with_no_project_is_told_why_nothing_shows() {
    let grid = Grid::new();
    grid.gleaner("user add ada --no-project").text();
    give_password(&grid, "ada");
    let browser = Browser::start(&grid, json!({})).await;
    browser.log_in("/", "ada").await;
    for path in ["/", "/jobs", "/submit/mpi", "/report"] {
        browser.open(path).await;
        browser.sees("You are in no project").await;
    }
    browser.open("/report.csv?from=2027-01-02&to=2027-01-01").await;
    browser.find("//*[@id='to'][@aria-invalid]").await;
}
