//! A result is whole and right, or its unit is not done.

mod random_stops;
mod results;
mod resumes;
mod surroundings;
mod warnings;

use crate::support::{Home, Run};

/// Runs the home's job here, and gives what it says.
#[track_caller]
fn run(home: &Home, code: i32) -> String {
    let ran = home.gleaner("run job.toml").ran();
    assert_eq!(ran.code, Some(code), "{ran:?}{}", home.read("results/failed.log"));
    ran.stderr
}
