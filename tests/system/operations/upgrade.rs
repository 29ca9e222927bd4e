//! What one version has stored opens in every later one.

use std::fs::{self, File};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use crate::standin::Standin;
use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Grid, Process, Run, Site, wait_until};
use crate::web::Visitor;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const KEPT: [&str; 3] = ["data", "state", "cluster.token"];

/// With `GLEANER_NEW_FIXTURE=NAME`, it keeps what it made for later versions to open.
#[test]
fn what_this_version_stores_opens_again() {
    let mut site = Standin::pbs(1, "");
    site.gleaner("project add physics --weight 3 --quota 1GiB").text();
    site.gleaner("user add ada --project physics").text();
    site.api("PUT", "users/ada/password", r#"{"password": "long enough"}"#);
    site.write("table.csv", "x\n0\n3\n");
    let ends = "echo '{\"y\": {x}}' | tee out; exit {x}";
    site.write(
        "table.toml",
        format!("command = ['sh', '-c', {ends:?}]\noutputs = ['out']\nsplit.table = 'table.csv'"),
    );
    site.gleaner("submit table.toml").text();
    let scavenger = site.start_scavenger();
    site.finish(1);
    site.write("gate", "");
    submit_walk(&site, WALKS[0], 2, 0.05);
    site.wait_for_sleepers(2);
    site.ask("project set physics --volunteers");
    site.submit("1", "echo agreed", "project = 'physics'");
    let ann = volunteer(&site, "ann");
    wait_until("a vote", || site.gleaner("status 3").text().contains("must confirm"));
    drop(ann);

    // Their checkpoints stay in the spool.
    site.kill_server();
    drop(scavenger);
    site.scavenger("stop").text();
    site.scavenger("start").text();
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::best()));
    for name in KEPT {
        match site.path(name) {
            path if path.is_dir() => archive.append_dir_all(name, path).unwrap(),
            path => archive.append_path_with_name(path, name).unwrap(),
        }
    }
    let made = site.write("made.tar.gz", archive.into_inner().unwrap().finish().unwrap());
    fs::remove_file(site.path("gate")).unwrap();
    opens(&made);
    if let Ok(name) = std::env::var("GLEANER_NEW_FIXTURE") {
        fs::copy(made, format!("{FIXTURES}/{name}.tar.gz")).unwrap();
    }
}

#[test]
fn what_earlier_versions_stored_opens_whole() {
    let fixtures = Path::new(FIXTURES).read_dir().unwrap();
    assert!(fixtures.map(|fixture| opens(&fixture.unwrap().path())).count() > 0);
}

fn opens(fixture: &Path) {
    let mut site = Standin::pbs(1, "");
    site.kill_server();
    fs::remove_dir_all(site.path("data")).unwrap();
    let mut archive = tar::Archive::new(GzDecoder::new(File::open(fixture).unwrap()));
    archive.unpack(site.root()).unwrap();
    site.start_server_with("--lease-time 60s");
    site.gleaner(&format!("login {} --token-file data/admin.token", site.url())).text();

    let table = site.gleaner("results 1 --out out").text();
    assert!(
        table.contains("\n0,0,done,") && table.contains("\n1,3,failed,exit code 3,"),
        "{table}"
    );
    assert_eq!(site.read("out/0/out"), "{\"y\": 0}\n");
    assert_eq!(site.ask("project list")[1]["quota"], "1GiB");
    assert_eq!(
        Visitor::nobody(&site)
            .post("/login", &[("name", "ada"), ("password", "long enough")])
            .status(),
        303
    );
    assert!(Visitor::admin(&site).read("/clusters/alpha?period=year").contains("Latest decisions"));
    let status = site.scavenger("status --json").json();
    assert!(
        status["unsent_parcels"] != 0 && status["core_hours_spent"].as_f64() > Some(0.0),
        "{status}"
    );

    // The stored leases may have run out by now, so no worker may come before the checkpoints do.
    let (owner, _scavenger) = (site.owner_submits(1, false), site.start_scavenger());
    wait_until("the spool to be sent", || {
        site.scavenger("status --json").json()["unsent_parcels"] == 0
    });
    site.owner_cancels(&owner);
    assert!(site.finish(2).iter().all(|row| row["resumes"] == 1));
    assert_exact(&site, 2, WALKS[0].0, 2);
    let _bob = volunteer(&site, "bob");
    assert_eq!(site.finish(3)[0]["stdout"], "agreed\n");
}

fn volunteer(grid: &Grid, name: &str) -> Process {
    let token = grid.gleaner(&format!("volunteer add {name}")).text();
    grid.worker_command(1).env("GLEANER_TOKEN", token).start()
}

#[tokio::test]
async fn a_newer_database_or_a_folder_in_use_is_refused() {
    let mut grid = Grid::local();
    let second = |grid: &Grid| grid.gleaner("server --listen 127.0.0.1:0 --data data");
    second(&grid).is_refused("another Gleaner has it open");
    grid.kill_server();
    let database =
        sqlx::SqlitePool::connect(grid.path("data/gleaner.db").to_str().unwrap()).await.unwrap();
    let newer =
        "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
                 VALUES (9999, '', TRUE, x'00', 0)";
    sqlx::query(newer).execute(&database).await.unwrap();
    database.close().await;
    second(&grid).is_refused("a newer Gleaner has written it");
}

#[test]
fn a_server_that_comes_back_empty_costs_no_checkpoint() {
    let mut site = Standin::pbs(1, "");
    let gate = site.write("gate", "");
    let (job, scavenger) = (submit_walk(&site, WALKS[0], 2, 0.05), site.start_scavenger());
    site.wait_for_sleepers(2);
    site.kill_server();
    fs::rename(site.path("data"), site.path("real")).unwrap();
    site.start_server();
    let parcels = |site: &Standin| site.scavenger("status --json").json()["unsent_parcels"].clone();
    wait_until("the workers to leave", || site.own_jobs().is_empty() && parcels(&site) != 0);
    site.wait_for_polls(2);

    site.kill_server();
    fs::remove_dir_all(site.path("data"))
        .and_then(|()| fs::rename(site.path("real"), site.path("data")))
        .unwrap();
    fs::remove_file(gate).unwrap();
    site.start_server_with("--lease-time 60s");
    assert!(site.finish(job).iter().all(|row| row["resumes"] == 1));
    drop(scavenger);
}
