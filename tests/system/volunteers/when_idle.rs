use std::cell::Cell;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::{grid_with, under, worker_of};
use crate::support::{Grid, Run, processes_in, wait_until};

/// Other tests keep the real machine busy, so the worker is shown the kernel's figures for another.
/// An isolated unit gets a `/proc` only if a whole one is still to be seen.
const SHOW_FIGURES: &str = "mkdir proc && mount -t proc proc proc && \
    mount --bind stat /proc/stat && mount --bind meminfo /proc/meminfo && exec \"$@\"";

struct Machine<'a> {
    grid: &'a Grid,
    /// Busy and idle.
    ticks: Cell<[u64; 2]>,
}

impl Machine<'_> {
    #[track_caller]
    fn shows(&self, busy_percent: u64, free_percent: u64, until: &str, holds: impl Fn() -> bool) {
        let overwrite = |name, text: String| {
            let mut options = std::fs::File::options();
            let file = options.create(true).write(true).truncate(false).open(self.grid.path(name));
            file.unwrap().write_all_at(format!("{text:99}").as_bytes(), 0).unwrap();
        };
        wait_until(until, || {
            let [busy, idle] = self.ticks.get();
            self.ticks.set([busy + 100 * busy_percent, idle + 100 * (100 - busy_percent)]);
            overwrite("stat", format!("cpu  {busy} 0 0 {idle} 0 0 0 0 0 0\n"));
            overwrite("meminfo", format!("MemTotal: 100 kB\nMemAvailable: {free_percent} kB\n"));
            holds()
        });
    }

    /// The fields of the unit's process in `/proc`, from its state on.
    fn unit(&self) -> Vec<String> {
        let processes = processes_in(&self.grid.path("scratch"));
        let pid = processes.iter().find(|it| it.1.starts_with("sleep")).map(|it| it.0);
        let stat = pid.and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).ok());
        stat.unwrap_or_default().split(' ').skip(2).map(String::from).collect()
    }

    fn unit_is(&self, state: &str) -> bool {
        self.unit().first().is_some_and(|it| it == state)
    }
}

fn share_a_processor(processes: [i32; 2]) {
    let (allowed, mut one) = (sched_getaffinity(Pid::this()).unwrap(), CpuSet::new());
    one.set((0..).find(|&processor| allowed.is_set(processor).unwrap()).unwrap()).unwrap();
    processes.iter().for_each(|&pid| sched_setaffinity(Pid::from_raw(pid), &one).unwrap());
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_worker_makes_way_for_its_machines_owner() {
    let mut grid = grid_with(&["ann"]);
    grid.grace = "1s";
    let machine = Machine { grid: &grid, ticks: Cell::default() };
    let script = "[[ -e state ]] && exec cat state\n\
                  trap ': >asked; until [[ -e go ]]; do :; done; echo saved >state; exit' TERM\n\
                  sleep 9999 & wait";
    let job = grid.submit("1-2", script, "quorum = 1\ncheckpoint.files = ['state']");
    machine.shows(0, 80, "its figures", || true);
    let mut worker = worker_of(&grid, "ann");
    worker.args(["--when-idle", "--resume-after", "1s"]);
    let _worker =
        under(&["unshare", "--mount", "sh", "-c", SHOW_FIGURES, "-"], &worker, &grid).start();

    machine.shows(20, 80, "a unit to run", || machine.unit_is("S"));
    let (nice, policy) = (machine.unit()[16].clone(), machine.unit()[38].clone());
    assert_eq!((&nice[..], &policy[..], grid.units(job, "running")), ("19", "5", 1));
    machine.shows(60, 80, "it to be frozen", || machine.unit_is("T"));
    machine.shows(0, 80, "it to go on", || machine.unit_is("S"));
    machine.shows(60, 80, "it to be frozen again", || machine.unit_is("T"));
    assert_eq!(grid.attempts(job).len(), 1);

    // The owner's program leaves it next to no processor time, for far longer than its grace.
    let owner = Command::new("sh").args(["-c", "while :; do :; done"]).start();
    let script = machine.unit()[1].parse().unwrap();
    share_a_processor([script, owner.id().cast_signed()]);
    let folder = Path::new("/proc").join(script.to_string()).join("cwd").canonicalize().unwrap();
    machine.shows(60, 5, "it to be asked to save", || folder.join("asked").exists());
    let asked = Instant::now();
    machine.shows(60, 5, "three times its grace", || asked.elapsed().as_secs() >= 3);
    std::fs::write(folder.join("go"), "").expect("it was killed before it could save");
    drop(owner);

    machine.shows(60, 5, "it to be given back", || grid.units(job, "running") == 0);
    assert!(machine.unit().is_empty());
    machine.shows(0, 80, "it to continue", || grid.units(job, "done") == 1);
    assert_eq!(grid.rows(job)[0]["stdout"], "saved\n");
}

#[test]
fn a_worker_takes_nothing_outside_its_windows() {
    let grid = grid_with(&["ann"]);
    let job = grid.submit("1", "true", "quorum = 1");
    let start = |windows: &[&str]| {
        let mut worker = worker_of(&grid, "ann");
        worker.args(["--when-idle", "--busy-above", "100", "--free-below", "0"]);
        worker.args(windows.iter().flat_map(|window| ["--window", window])).start()
    };
    let never = "* * 31 2 *";
    let _outside = start(&[never]);
    wait_until("its word", || grid.read("worker.log").contains("outside its windows"));
    assert!(grid.attempts(job).is_empty());
    let _inside = start(&[never, "* * * * *"]);
    assert_eq!(grid.finish(job)[0]["state"], "done");
}
