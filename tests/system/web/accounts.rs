//! Passwords, sessions, tokens, quotas and public projects.

use std::fs::File;

use super::{Visitor, header};
use crate::support::{Grid, Run, wait_until};

const PASSWORD: &str = "kůň a 3 <b>";

fn with_password(grid: &Grid) -> Visitor {
    let ada = Visitor::made_by(grid, "user add ada");
    let typed = File::open(grid.write("password", format!("{PASSWORD}\r\n"))).unwrap();
    ada.gleaner(grid, "user password").stdin(typed).text();
    ada
}

#[test]
fn a_password_gives_a_guarded_cookie_and_wrong_ones_are_slowed() {
    let grid = Grid::local();
    let (nobody, _) = (Visitor::nobody(&grid), with_password(&grid));
    let log_in = |name, password, next| {
        nobody.post("/login", &[("name", name), ("password", password), ("next", next)])
    };
    let entered = log_in("ada", PASSWORD, "//elsewhere.example/");
    assert!(header(&entered, "set-cookie").ends_with("; HttpOnly; SameSite=Lax"));
    assert_eq!(header(&entered, "location"), ".///elsewhere.example/");
    let browser = nobody.with_cookie_of(&entered);
    let from_elsewhere = browser
        .ask("POST /logout")
        .header("sec-fetch-site", "cross-site")
        .form(&[("csrf", browser.csrf())]);
    assert_eq!(from_elsewhere.send().unwrap().status(), 403);
    assert_eq!(browser.post("/logout", &[]).status(), 303);
    assert_eq!(browser.status("GET /"), 401);

    for name in ["ada", "nobody-of-that-name"] {
        let statuses = [0; 6].map(|_| log_in(name, "wrong", "").status().as_u16());
        assert_eq!(statuses, [401, 401, 401, 401, 401, 429]);
    }
    assert_eq!(log_in("ada", PASSWORD, "").status(), 429);
    let stored = ["gleaner.db", "gleaner.db-wal"]
        .map(|name| std::fs::read(grid.path("data").join(name)).unwrap())
        .concat();
    let stored = String::from_utf8_lossy(&stored);
    assert!(
        stored.contains("$argon2id$")
            && !stored.contains(PASSWORD)
            && !stored.contains(&grid.token())
    );
}

#[test]
fn whatever_is_taken_away_stops_working_at_once() {
    let grid = Grid::new();
    let (ada, laptop) =
        (with_password(&grid), Visitor::made_by(&grid, "token add --user ada --label laptop"));
    let link = ada.gleaner(&grid, "login-link").text().trim().replace(&grid.url(), "GET ");
    assert_eq!([0; 2].map(|_| Visitor::nobody(&grid).status(&link)), [303, 401]);

    let browser = laptop.in_a_browser();
    assert_eq!(ada.gleaner(&grid, "token list --json").json()[1]["label"], "laptop");
    ada.gleaner(&grid, "token revoke 3").text();
    assert_eq!([&laptop, &browser, &ada].map(|it| it.status("GET /")), [401, 401, 200]);

    let (changer, other) = (ada.in_a_browser(), ada.in_a_browser());
    let change = |current, new| {
        changer.post("/account", &[("current", current), ("password", new), ("again", new)])
    };
    assert!(change(PASSWORD, "short").text().unwrap().contains("from 10"));
    assert_eq!((change("", "another one").status().as_u16(), other.status("GET /")), (400, 200));
    change(PASSWORD, "another one");
    assert_eq!([&changer, &other].map(|it| it.status("GET /")), [200, 401]);

    grid.gleaner("user set ada --no-project").text();
    ada.gleaner(&grid, "submit --range 1 -- true").is_refused("no member of the project default");
    grid.gleaner("user disable ada").text();
    assert_eq!([&changer, &ada].map(|it| it.status("GET /")), [401, 401]);
    grid.gleaner("user enable ada").text();
    assert_eq!([&changer, &ada].map(|it| it.status("GET /")), [401, 200]);
    grid.gleaner("user disable admin").is_refused("stays an administrator");
    let brief = Visitor::made_by(&grid, "token add --expires-in 1s");
    wait_until("the token to expire", || brief.status("GET /") == 401);
    let log = Visitor::admin(&grid).read("/api/v1/events");
    assert!(log.contains("token 3 of ada") && log.contains("user ada: member, disabled"), "{log}");
}

#[test]
fn what_is_retired_keeps_its_history_and_its_name_and_does_nothing_more() {
    let grid = Grid::new();
    let ada = Visitor::made_by(&grid, "user add ada");
    let alpha = Visitor::made_by(&grid, "cluster add alpha");
    grid.job("1", "sleep 0.1; exit 1", "retries = 0");
    ada.gleaner(&grid, "submit job.toml").text();
    grid.gleaner("project retire default").is_refused("job 1 of default has not ended");
    let _worker = grid.worker(1);
    let rows = grid.finish(1);
    let retire = |undo| {
        for it in ["user retire ada", "cluster retire alpha", "project retire default"] {
            grid.gleaner(&format!("{it} {undo}")).text();
        }
        [&ada, &alpha].map(|it| it.status("GET /api/v1/identity"))
    };

    assert_eq!(retire(""), [401; 2]);
    for line in ["submit job.toml", "retry 1", "rerun 1"] {
        grid.gleaner(line).is_refused("default is retired");
    }
    for line in ["user add Ada", "cluster add ALPHA", "project add Default"] {
        grid.gleaner(line).is_refused("exists already");
    }
    grid.gleaner("user retire admin").is_refused("stays an administrator");
    assert_eq!((grid.rows(1), &grid.ask("report")[0]["user"]), (rows, &"ada".into()));

    assert_eq!(retire("--undo"), [200; 2]);
    ada.gleaner(&grid, "retry 1").text();
}

#[test]
fn a_full_project_starts_nothing_new_and_loses_nothing() {
    let grid = Grid::new();
    grid.gleaner("project set default --quota 100KiB").text();
    let _worker = grid.worker(1);
    let job = grid.submit("1-6", "sleep 1; head -c 60000 /dev/urandom >out", "outputs = ['out']");
    let is_stuck = || {
        let status = grid.ask(&format!("status {job}"));
        status["state"] == "waiting"
            && status["waiting_reasons"].to_string().contains("over its storage quota")
    };
    wait_until("the quota to be reached", is_stuck);
    assert!((2..6).contains(&grid.rows(job).len()));
    grid.gleaner("submit job.toml").is_refused("over its quota of 100KiB");

    grid.gleaner("project set default --quota 1MiB").text();
    grid.finish(job);
    let stored = || grid.ask("project list")[0]["stored_bytes"].as_u64().unwrap();
    assert!((360_000..361_000).contains(&stored()));
    grid.gleaner("delete 1").text();
    assert_eq!(stored(), 0);
}

#[test]
fn a_public_project_shows_its_progress_and_nothing_else() {
    let grid = Grid::new();
    let nobody = Visitor::nobody(&grid);
    grid.submit("1-1234", "true", "name = 'secret'");
    assert_eq!(
        ["default", "absent"].map(|name| nobody.status(&format!("GET /projects/{name}"))),
        [401; 2]
    );
    grid.gleaner("project set default --public").text();
    let page = nobody.read("/projects/default");
    assert!(
        page.contains("0 of 1,234")
            && ["secret", "program", "admin"].iter().all(|it| !page.contains(it))
    );
    assert_eq!(
        ["/jobs/1", "/jobs/1/downloads/results.csv", "/api/v1/jobs/1"]
            .map(|it| nobody.status(&format!("GET {it}"))),
        [401; 3]
    );
}
