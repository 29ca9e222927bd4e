//! Forms do what they say.

use std::time::Duration;

use fantoccini::actions::{InputSource, MOUSE_BUTTON_LEFT, MouseActions, PointerAction};
use serde_json::json;

use super::{Browser, PASSWORD, give_password};
use crate::support::{Grid, Run};
use crate::web::Visitor;

impl Browser {
    /// With time between the clicks for the next page to come.
    async fn double_click(&self, id: &str) {
        let element = self.find(&format!("//*[@id='{id}']")).await;
        self.run(&format!("document.getElementById('{id}').scrollIntoView()")).await;
        let (button, duration) = (MOUSE_BUTTON_LEFT, Duration::from_millis(300));
        let steps = [
            PointerAction::MoveToElement { element, duration: None, x: 0.0, y: 0.0 },
            PointerAction::Down { button },
            PointerAction::Up { button },
            PointerAction::Pause { duration },
            PointerAction::Down { button },
            PointerAction::Up { button },
        ];
        let actions = steps.into_iter().fold(MouseActions::new("mouse".into()), MouseActions::then);
        self.client.perform_actions(actions).await.unwrap();
    }
}

/// A `Visitor` blocks, which it may not on a runtime's thread.
fn aside<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn may_log_in(grid: &Grid, name: &str, password: &str) -> bool {
    let nobody = Visitor::nobody(grid);
    aside(|| nobody.post("/login", &[("name", name), ("password", password)]).status()) == 303
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_stale_form_undoes_nothing_and_a_refused_one_changes_nothing() {
    let grid = Grid::new();
    for line in ["user add ada", "project set default --public"] {
        grid.gleaner(line).text();
    }
    give_password(&grid, "ada");
    let browser = Browser::of_the_admin(&grid, "/admin/users/ada").await;
    grid.gleaner("user set ada --role read-only --no-project").text();
    browser.fill("New password", "another password").await;
    browser.choose("role", "operator").await;
    browser.click("Save").await;
    browser.sees("Somebody has just changed it to read-only").await;
    assert!(may_log_in(&grid, "ada", PASSWORD));

    browser.click("Save and make a token").await;
    browser.sees("A token for ada").await;
    let ada = &grid.ask("user list")[0];
    assert_eq!([&ada["role"], &ada["projects"]], [&json!("operator"), &json!([])]);
    assert!(may_log_in(&grid, "ada", "another password"));

    browser.open("/admin/projects/default").await;
    grid.gleaner("project set default --private").text();
    browser.fill("Weight", "1,000").await;
    browser.click("Save").await;
    browser.find("//*[@id='weight'][@aria-invalid][@value='1,000']").await;
    browser.fill("Weight", "1000").await;
    browser.click("Save").await;
    browser.sees("Add a project").await;
    let project = &grid.ask("project list")[0];
    assert_eq!([&project["weight"], &project["public"]], [&json!(1000.0), &json!(false)]);
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_double_click_acts_once_and_a_button_keeps_the_limit_beside_it() {
    let grid = Grid::new();
    grid.gleaner("cluster add alpha").text();
    grid.submit("1-3", "true", "");
    let browser = Browser::of_the_admin(&grid, "/jobs/1").await;
    browser.double_click("pause").await;
    browser.find("//h1/*[.='paused']").await;
    assert_eq!(browser.texts("#events td:last-child").await, json!(["paused", "submitted"]));

    browser.open("/clusters/alpha?period=hour").await;
    browser.double_click("pause").await;
    browser.sees("It has not heard of this yet").await;
    browser.fill("At most", "1").await;
    browser.click("Resume").await;
    browser.sees("limited it to 1 node").await;
    browser.find("//a[@aria-current][.='Hour']").await;
    assert_eq!(
        grid.ask("cluster list")[0]["restraint"],
        json!({ "paused": false, "max_nodes": 1 })
    );

    browser.fill("At most", "8").await;
    grid.gleaner("cluster limit alpha 0").text();
    browser.sees("limited it to 0 nodes").await;
    browser.click("Set the limit").await;
    browser.sees("somebody has just changed it to 0").await;
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_form_outlasts_its_login_and_a_job_starts_only_after_its_preview() {
    let grid = Grid::new();
    let (_worker, browser) = (grid.worker(1), Browser::of_the_admin(&grid, "/submit/units").await);
    browser.fill("Command", "./say '<b>' {index}").await;
    browser.fill("Files", grid.write("say", "#!/bin/sh\necho $@").to_str().unwrap()).await;
    browser.fill("Range", "1-12").await;
    browser.fill("Cores", "999").await;
    // This ends the login.
    give_password(&grid, "admin");
    browser.click("Preview").await;
    browser.type_login("admin").await;
    browser.sees("The form has not been sent yet").await;

    browser.double_click("send").await;
    browser.find("//*[@id='preview'][contains(., '12 units')]/*[@class='notice']").await;
    assert_eq!(browser.texts("#preview code").await[9], "./say '<b>' 10");
    browser.fill("Cores", "1").await;
    assert_eq!((browser.texts("#start").await, grid.ask("status")), (json!([]), json!([])));
    browser.click("Preview").await;
    browser.double_click("start").await;
    browser.find("//h1/*[.='done']").await;
    assert_eq!(
        (&grid.rows(1)[0]["stdout"], grid.ask("status").as_array().unwrap().len()),
        (&json!("<b> 1\n"), 1)
    );
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_job_s_whole_folder_is_uploaded() {
    let grid = Grid::new();
    grid.write(
        "sweep/job.toml",
        "command = ['bin/show', '{f}']\nfiles = ['data']\nsplit.table = 'rows.csv'",
    );
    grid.write("sweep/bin/show", "#!/bin/sh\ncat data/$1");
    grid.write("sweep/rows.csv", "f\none\n");
    grid.write("sweep/data/one", "found");
    let (_worker, browser) = (grid.worker(1), Browser::of_the_admin(&grid, "/submit/file").await);
    browser.fill("A folder", grid.path("sweep").to_str().unwrap()).await;
    // The folder stays chosen.
    for _ in 0..2 {
        browser.run("document.getElementById('preview')?.remove()").await;
        browser.click("Preview").await;
        browser.find("//*[@id='preview']").await;
    }
    browser.click("Start the job").await;
    browser.find("//*[@id='rows']//td[normalize-space()='found']").await;
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn one_s_own_password_needs_the_current_one_and_ends_other_logins() {
    let grid = Grid::new();
    let browser = Browser::of_the_admin(&grid, "/account").await;
    let admin = Visitor::admin(&grid);
    let other = aside(|| admin.in_a_browser());
    assert_eq!(
        aside(|| other.post("/admin/users/admin", &[("password", "a way round it")]).status()),
        400
    );
    for (label, text) in [
        ("Current password", "a guess"),
        ("New password", "a better one"),
        ("Once more", "a better one"),
    ] {
        browser.fill(label, text).await;
    }
    browser.click("Set the password").await;
    browser.sees("This is not your password").await;
    browser.fill("Current password", PASSWORD).await;
    browser.click("Set the password").await;
    browser.sees("Your password is set").await;
    assert!(aside(|| other.status("GET /")) == 401 && may_log_in(&grid, "admin", "a better one"));
}
