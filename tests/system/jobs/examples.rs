//! The examples give their known answers.

use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Grid, Home, Run, files_in, wait_until};

pub fn copy(example: &str, home: &Home) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(example).join(".");
    Command::new("cp").arg("-r").arg(folder).arg(home.root()).text();
}

pub fn run(home: &Home, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", line]).current_dir(home.root());
    command
}

#[test]
#[ignore = "needs cadical and Python: use tests/run"]
fn the_recovered_state_of_bivium_reproduces_the_keystream() {
    let home = Home::new();
    copy("bivium", &home);
    run(&home, "./bivium.py generate").text();
    let status = home.gleaner("run job.toml --json").json();
    assert!(status["stopped_by"].is_u64() && status["exit_codes"]["10"] == 1, "{status}");
    assert!(run(&home, "./bivium.py verify results/results.csv").text().contains("reproduces"));
}

#[test]
fn basin_hopping_finds_the_known_minima_although_it_is_interrupted() {
    let home = Home::new();
    copy("lennard-jones", &home);
    Command::new(env!("CARGO").replace("bin/cargo", "bin/rustc"))
        .args(["-O", "--edition", "2024", "hop.rs"])
        .current_dir(home.root())
        .text();
    home.write("job.toml", home.read("job.toml").replace("[13, 38]", "[38, 13]"));
    let mut first = home.gleaner("run job.toml --scratch scratch").stderr(home.log("run")).start();
    let files = || files_in(&home.path("scratch"));
    wait_until("a checkpoint", || files().iter().any(|file| file.ends_with("state")));
    first.signal(Signal::SIGINT);
    first.ended();
    home.gleaner("run job.toml").text();

    let readme = home.read("README.md");
    let best = run(&home, readme.lines().find(|line| line.starts_with("cut ")).unwrap()).text();
    assert!(best.ends_with("13,-44.326801\n38,-173.928427\n"), "{best}");
    assert!(home.read("results/results.csv").contains(",false,2,1,"));
}

#[test]
#[ignore = "needs Python: use tests/run"]
fn a_script_steers_an_open_job_through_the_api() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    copy("open-job", &grid);
    let mut search = run(&grid, "./search.py");
    search.env("GLEANER_URL", grid.url()).env("GLEANER_TOKEN", grid.token()).env("no_proxy", "*");
    assert_eq!(search.text(), "0.7390851332\n");
    assert_eq!(grid.ask("status 1")["state"], "done");
}
