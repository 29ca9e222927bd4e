//! Workers that share nothing with the scavenger but a folder.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::standin::Standin;
use crate::support::walk::{WALKS, assert_exact, submit_walk, walk_alone, write_walk};
use crate::support::{Run, Site, files_in, processes_in, wait_until};

/// A network file system at its worst: each side has a copy of the spool, and each change reaches
/// the other after a random time, at first only in half. No lock can span the two.
struct Laggard {
    sides: [PathBuf; 2],
    /// By name: the side that wrote it, and when it next moves on.
    known: HashMap<PathBuf, (usize, Stage, Instant)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Hidden,
    Half,
    Whole,
}

impl Laggard {
    /// It works until the value is dropped. Workers are given their own copy through the prologue.
    fn start(site: &Standin) -> Arc<()> {
        let sides = [site.path("state/spool"), site.path("far/spool")];
        fs::create_dir_all(&sides[1]).unwrap();
        for shared in ["heartbeat", "placeholders"] {
            std::os::unix::fs::symlink(
                site.path("state").join(shared),
                site.path("far").join(shared),
            )
            .unwrap();
        }
        let (alive, mut laggard) = (Arc::new(()), Self { sides, known: HashMap::new() });
        let watched: Weak<()> = Arc::downgrade(&alive);
        std::thread::spawn(move || {
            while watched.strong_count() > 0 {
                laggard.step();
                std::thread::sleep(Duration::from_millis(30));
            }
        });
        alive
    }

    fn step(&mut self) {
        let later = || Instant::now() + Duration::from_millis(rand::random_range(0..1200));
        for (side, root) in self.sides.iter().enumerate() {
            let is_message = |path: &PathBuf| {
                !path.to_string_lossy().contains(".part")
                    && !path.to_string_lossy().ends_with("uses")
            };
            for path in files_in(root).into_iter().filter(is_message) {
                let name = path.strip_prefix(root).unwrap().to_owned();
                self.known.entry(name).or_insert_with(|| (side, Stage::Hidden, later()));
            }
        }
        self.known.retain(|name, (side, stage, due)| {
            let [from, to] = [*side, 1 - *side].map(|side| self.sides[side].join(name));
            let bytes = fs::read(&from).ok().filter(|_| *stage != Stage::Whole || to.exists());
            let Some(bytes) = bytes else {
                let _ = [from, to].map(fs::remove_file);
                return false;
            };
            if *stage != Stage::Whole && Instant::now() >= *due {
                let length = if *stage == Stage::Hidden { bytes.len() / 2 } else { bytes.len() };
                let _ = fs::create_dir_all(to.parent().unwrap())
                    .and_then(|()| fs::write(to, &bytes[..length]));
                (*stage, *due) = (
                    if *stage == Stage::Hidden { Stage::Half } else { Stage::Whole },
                    Instant::now() + Duration::from_millis(200),
                );
            }
            true
        });
    }
}

/// The worker's command goes through this function, which points it at the far copy.
const FAR: &str = r#"link = 'spool'
submit.prologue = '''exec() { builtin exec "${@/%\/state//far}"; }'''"#;

#[test]
fn a_job_finishes_although_files_are_late_and_the_server_is_away() {
    let mut site = Standin::pbs(2, FAR);
    site.shorten_leases();
    let _laggard = Laggard::start(&site);
    let gate = site.write("gate", "");
    let job = submit_walk(&site, WALKS[2], 6, 0.2);
    let _scavenger = site.start_scavenger();
    wait_until("checkpoints", || {
        site.attempts(job).iter().filter(|it| it["kept_seconds"] != 0.0).count() >= 4
    });
    let workers = processes_in(site.root()).into_iter().filter(|it| it.1.contains(" worker "));
    assert!(workers.map(|it| it.1).all(|line| line.contains("/far ") && !line.contains("http")));

    site.kill_server();
    let owner = site.owner_submits(1, false);
    site.wait_to_run(&owner);
    site.wait_for_polls(5);
    site.start_server();
    site.owner_cancels(&owner);
    fs::remove_file(gate).unwrap();
    assert!(site.finish(job).iter().any(|row| row["resumes"] != 0));
    assert_exact(&site, job, WALKS[2].0, 6);
    wait_until("the spool to clean itself", || files_in(&site.path("state/spool")).is_empty());
}

#[test]
fn slots_do_not_wait_for_the_ferry() {
    let site = Standin::pbs(1, FAR);
    let _laggard = Laggard::start(&site);
    let job = site.submit(
        "1-9999",
        "echo $1 >>$TEST_LOG; sleep 0.3",
        &format!("env.TEST_LOG = {:?}", site.path("started")),
    );
    let scavenger = site.start_scavenger();
    wait_until("the worker to know its units", || site.units(job, "done") > 10);

    // With no ferry at all, it goes on with what it has in hand: more than a round trip's worth.
    scavenger.signal(nix::sys::signal::Signal::SIGSTOP);
    let before = site.read("started").lines().count();
    wait_until("more units to start", || site.read("started").lines().count() >= before + 10);
}

#[test]
fn units_of_a_cluster_that_owners_fill_go_to_others() {
    let site = Standin::pbs(1, "link = 'spool'");
    let job = site.submit("1-8", "[[ $HOSTNAME != node01 ]] || sleep 9999", "");
    let _scavenger = site.start_scavenger();
    wait_until("units to wait on the node", || site.units(job, "running") > 2);
    site.wait_to_run(&site.owner_submits(1, false));
    let _elsewhere = site.worker(2);
    assert!(site.finish(job).iter().all(|row| row["state"] == "done"));
}

#[test]
fn a_spool_that_cannot_be_written_loses_nothing() {
    let mut site = Standin::pbs(1, "link = 'spool'");
    site.shorten_leases();
    let gate = site.write("gate", "");
    let job = submit_walk(&site, WALKS[2], 2, 0.05);
    let lead_spool_to = |target: &str| {
        std::os::unix::fs::symlink(site.path(target), site.path("link")).unwrap();
        fs::rename(site.path("link"), site.path("state/spool")).unwrap();
    };
    ["state", "disk"].iter().for_each(|folder| fs::create_dir(site.path(folder)).unwrap());
    lead_spool_to("disk");
    let _scavenger = site.start_scavenger();
    site.wait_for_sleepers(2);

    // Like a full disk, a file in the folder's place fails every write, and does so for root too.
    lead_spool_to("walk");
    fs::remove_file(gate).unwrap();
    let programs =
        || processes_in(&site.path("scratch")).into_iter().filter(|it| it.1.contains("./walk"));
    wait_until("the programs to end", || programs().count() == 0);
    site.wait_for_polls(8);
    assert_eq!(site.units(job, "done"), 0);
    lead_spool_to("disk");
    assert!(site.finish(job).iter().all(|row| row["attempts"] == 1));
    assert_exact(&site, job, WALKS[2].0, 2);
}

/// With no server, on any site. The run is killed twice, and once ends by `--for`.
pub fn a_run_that_is_killed_continues(site: &impl Site) {
    let gate = site.write("gate", "");
    write_walk(site, WALKS[0], 6, 0.1);
    let (root, folder) = (site.root().display(), site.folder());
    let only_two_keys = format!("scheduler = '{}'\nbudget = 'unlimited'\n", site.system().name());
    site.write(
        "alone.toml",
        format!(
            "{only_two_keys}poll = '1s'\nstate_dir = {:?}\nscratch = {:?}",
            folder.join("state"),
            folder.join("scratch")
        ),
    );
    let run = |more: &str| {
        site.as_user(&format!(
            "run {root}/walk.toml --scavenge --config {root}/alone.toml --out out {more}"
        ))
    };

    let first = run("").stderr(site.log("run")).start();
    site.wait_for_sleepers(4);
    drop(first);
    let placeholders = site.own_jobs();
    assert_eq!(run("--for 3s --json").json()["state"], "running");
    assert!(site.own_jobs() == placeholders && !folder.join("out/results.csv").exists());

    let second = run("").stderr(site.log("run")).start();
    let owner = site.owner_submits(1, false);
    site.wait_to_run(&owner);
    drop(second);
    site.owner_cancels(&owner);
    fs::remove_file(gate).unwrap();
    assert_eq!(run("--json").json()["state"], "done");
    let table = fs::read_to_string(folder.join("out/results.csv")).unwrap();
    assert!((1..=6).all(|index| table.contains(walk_alone(index, "term").0.trim())), "{table}");
    assert!(site.own_jobs().is_empty() && !folder.join("out/.gleaner/gleaner.db-shm").exists());
}

#[test]
fn a_run_with_no_server_continues_after_it_is_killed() {
    a_run_that_is_killed_continues(&Standin::pbs(2, ""));
}
