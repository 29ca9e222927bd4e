//! Workers that are not trusted, on machines whose owners do not trust the units.

mod confinement;
mod quorum;
mod when_idle;

use std::process::Command;

use crate::support::{Grid, Run};

/// Its project `default` allows volunteers. Each one's token is in `NAME.token`.
fn grid_with(volunteers: &[&str]) -> Grid {
    let grid = Grid::new();
    grid.ask("project set default --volunteers");
    for name in volunteers {
        let added = grid.ask(&format!("volunteer add {name}"));
        assert_eq!(added["name"], *name);
        grid.write(&format!("{name}.token"), added["token"].as_str().unwrap());
    }
    grid
}

/// The worker finds its own programs in the folder `NAME`.
fn worker_of(grid: &Grid, name: &str) -> Command {
    let (mut worker, own) = (grid.worker_command(1), grid.path(name));
    std::fs::create_dir_all(&own).unwrap();
    worker.args(["--token-file", &format!("{name}.token"), "--readable", name]);
    worker.env("PATH", format!("{}:/usr/bin:/bin", own.display()));
    worker
}

/// Gives a volunteer a program `compute`.
fn install(grid: &Grid, name: &str, script: &str) {
    let source = grid.write(&format!("{name}/source"), format!("#!/bin/bash\n{script}\n"));
    Command::new("install").arg(source).arg(grid.path(&format!("{name}/compute"))).text();
}

/// `gleaner` under another program.
fn under(wrapper: &[&str], gleaner: &Command, grid: &Grid) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(gleaner.get_program()).args(gleaner.get_args()).env_clear();
    command.envs(gleaner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(grid.root()).stderr(grid.log("worker"));
    command
}
