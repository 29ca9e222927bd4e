//! Machines with few files, little memory and no locks.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use crate::standin::Standin;
use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Grid, Home, Run, Site, wait_until};

/// Makes every lock fail, or with `SAY` do nothing, as on some network file systems.
const NO_LOCKS: &str = r#"#include <errno.h>
#include <sys/syscall.h>
#include <stdlib.h>
long syscall(long, ...);
int flock(int file, int what) { errno = ENOLCK; return getenv("SAY") ? 0 : -1; }
int fcntl(int file, int what, long how) {
    return what == 6 || what == 7 /* F_SETLK, F_SETLKW */ ? flock(0, 0) : syscall(SYS_fcntl, file, what, how);
}
int fcntl64(int file, int what, long how) { return fcntl(file, what, how); }"#;

/// Gives the library to preload.
pub fn without_locks(home: &Home) -> PathBuf {
    let (source, library) = (home.write("locks.c", NO_LOCKS), home.path("locks.so"));
    Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).text();
    library
}

/// The same command, under a shell's `ulimit`.
pub fn limited(limits: &str, command: &Command) -> Command {
    wrapped(&format!("ulimit {limits} && exec \"$@\""), command)
}

/// The same command, as the arguments of a script.
pub fn wrapped(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("/bin/bash");
    shell.args(["-c", script, "-"]).arg(command.get_program());
    shell
        .args(command.get_args())
        .env_clear()
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(command.get_current_dir().unwrap());
    shell
}

#[test]
fn the_server_takes_more_connections_than_its_soft_limit_on_files() {
    let mut grid = Grid::local();
    grid.kill_server();
    let _server =
        limited("-Sn 128", &grid.gleaner(&format!("server --data data --listen {}", grid.address)))
            .start();
    wait_until("the server", || TcpStream::connect(&grid.address).is_ok());
    let _idle = [0; 200].map(|_| TcpStream::connect(&grid.address).unwrap());
    grid.gleaner("status").text();
}

#[test]
fn a_scavenger_works_within_a_login_node_s_limits_and_a_prologue_cannot_fill_the_disk() {
    let site = Standin::pbs(1, "submit.prologue = 'yes | head -c 100000000'");
    let job = submit_walk(&site, WALKS[0], 2, 0.0);
    let mut scavenger = limited("-n 64 -t 30 -d 262144", &site.scavenger("run"));
    let _scavenger = scavenger.stderr(site.log("scavenger")).start();
    site.finish(job);
    assert_exact(&site, job, WALKS[0].0, 2);
    let logs = crate::support::files_in(&site.path("state"));
    assert!(logs.iter().all(|file| file.metadata().map_or(0, |it| it.len()) < 1 << 20));
}

#[test]
fn a_cluster_needs_no_locks() {
    let home = Home::new();
    let library = without_locks(&home);
    for variable in ["FAIL", "SAY"] {
        let site = Standin::pbs(
            1,
            &format!(
                "link = 'spool'\nsubmit.prologue = 'export LD_PRELOAD={} {variable}=1'",
                library.display()
            ),
        );
        let job = submit_walk(&site, WALKS[2], 2, 0.0);
        let _scavenger =
            site.scavenger("run").env("LD_PRELOAD", &library).env(variable, "1").start();
        site.finish(job);
        assert_exact(&site, job, WALKS[2].0, 2);
    }
}
