//! Real processes on a real Slurm, with everything going wrong at random.
//!
//! `GLEANER_CHAOS=SEED,ROUNDS` chooses another run, or a longer one.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use super::meddler::Meddler;
use crate::support::{Disk, Process, Run, Site, Testbed, files_in, processes_in, wait_until};

const STEPS: u64 = 20;
/// Its checkpoint and its output are large enough to travel in pieces. It takes its steps from a
/// folder that came with the job, and prints each. A copy between the two lines at a step's end may
/// repeat one, and nothing may drop one.
const PROGRAM: &str = r#"step=0 sum=$1
[[ -f state ]] && read -r _ step sum <state
while ((step < 20)); do
    sleep 0.1
    step=$((step + 1)) sum=$(((sum * 31 + step) % 1000003))
    { echo "state $step $sum"; seq 20000; } >new || exit
    [[ ! -e todo/$((step - 2)) ]] || echo "step $((step - 2)) came back"
    rm -f "todo/$((step - 1))" "todo/$step" || exit
    echo "$step"
    mv new state || exit
done
seq "$sum" $((sum + 20000)) >out || exit
echo "sum $sum""#;

#[derive(Debug, Clone, Copy)]
enum Fault {
    KillServer,
    KillScavenger,
    KillWorker,
    KillKeeper,
    SuspendServer,
    SuspendScavenger,
    SuspendWorker,
    SuspendKeeper,
    CleanScratch,
    FillServersDisk,
    FillClustersDisk,
    FlipAByte,
    OwnerComes,
}

use Fault::*;
const FAULTS: [Fault; 13] = [
    KillServer,
    KillScavenger,
    KillWorker,
    KillKeeper,
    SuspendServer,
    SuspendScavenger,
    SuspendWorker,
    SuspendKeeper,
    CleanScratch,
    FillServersDisk,
    FillClustersDisk,
    FlipAByte,
    OwnerComes,
];

struct Stage {
    disks: [Disk; 2],
    scavenger: Process,
    bed: Testbed,
    random: StdRng,
}

impl Stage {
    fn any(&mut self, folder: &str, words: &str) -> Option<Pid> {
        let mut found = processes_in(&self.bed.folder().join(folder));
        found.retain(|(_, line)| line.contains(words));
        found.choose(&mut self.random).map(|(pid, _)| *pid)
    }

    /// Says whether it found something to strike.
    fn strike(&mut self, fault: Fault) -> bool {
        // The pause chooses the moment of the next fault.
        let time = Duration::from_millis(self.random.random_range(50..800));
        let pause = || std::thread::sleep(time);
        let suspend = |pid: Pid| {
            let _ = kill(pid, Signal::SIGSTOP);
            pause();
            let _ = kill(pid, Signal::SIGCONT);
        };
        let (worker, keeper) =
            (self.any("state", " worker --placeholder "), self.any("scratch", "unit-keeper"));
        let send = |pid: Option<Pid>, signal| pid.is_some_and(|pid| kill(pid, signal).is_ok());
        let (bed, mut has_struck) = (&mut self.bed, true);
        match fault {
            KillServer => {
                bed.kill_server();
                pause();
                bed.start_server();
            }
            KillScavenger => {
                self.scavenger.signal(Signal::SIGKILL);
                self.scavenger = bed.start_scavenger();
            }
            KillWorker => has_struck = send(worker, Signal::SIGKILL),
            KillKeeper => has_struck = send(keeper, Signal::SIGKILL),
            SuspendServer => suspend(Pid::from_raw(bed.server().id().cast_signed())),
            SuspendScavenger => suspend(Pid::from_raw(self.scavenger.id().cast_signed())),
            SuspendWorker => has_struck = worker.map(suspend).is_some(),
            SuspendKeeper => has_struck = send(keeper, Signal::SIGSTOP),
            CleanScratch => {
                let mut cached = files_in(&bed.folder().join("scratch"));
                let is_cached = |path: &str| path.contains("/.tmp") && path.contains("/todo/");
                cached.retain(|path| is_cached(path.to_str().unwrap()) && self.random.random());
                has_struck = cached.iter().filter(|path| fs::remove_file(path).is_ok()).count() > 0;
            }
            FillServersDisk => self.disks[0].while_full(pause),
            FillClustersDisk => self.disks[1].while_full(|| owner_comes(bed, pause)),
            FlipAByte => {
                let mut checkpoints = files_in(&bed.path("data/blobs"));
                let is_recent = |path: &Path| {
                    Some(path.metadata().ok()?.modified().ok()?.elapsed().ok()?.as_secs() < 30)
                };
                checkpoints.retain(|path| is_recent(path) == Some(true) && self.random.random());
                checkpoints
                    .retain(|path| fs::read(path).is_ok_and(|bytes| bytes.starts_with(b"state")));
                checkpoints.iter().for_each(|path| flip(path));
                has_struck = !checkpoints.is_empty();
            }
            OwnerComes => owner_comes(bed, pause),
        }
        pause();
        has_struck
    }
}

fn owner_comes(bed: &Testbed, pause: impl FnOnce()) {
    let owner = bed.owner_submits(1, false);
    bed.wait_to_run(&owner);
    pause();
    bed.owner_cancels(&owner);
}

/// The step's last digit, which a program would take for true.
fn flip(checkpoint: &Path) {
    let Ok(mut bytes) = fs::read(checkpoint) else { return };
    bytes[6] ^= 1;
    fs::write(checkpoint, bytes).unwrap();
}

/// In the order in which the server committed them.
fn committed(bed: &Testbed) -> Vec<[Value; 3]> {
    let (mut rows, mut cursor) = (Vec::new(), String::new());
    loop {
        let page = bed.api("GET", &format!("jobs/1/results?after={cursor}"), "").1;
        let items = page["items"].as_array().unwrap();
        if items.is_empty() {
            return rows;
        }
        rows.extend(
            items.iter().map(|row| ["index", "stdout", "outputs"].map(|key| row[key].clone())),
        );
        cursor = page["cursor"].as_str().unwrap().to_owned();
    }
}

fn assert_right(bed: &Testbed, index: u64, row: &Value) {
    let sum = (1..=STEPS).fold(index, |sum, step| (sum * 31 + step) % 1_000_003);
    assert!(row["index"] == index && row["state"] == "done", "{row}");
    let printed = match row["stdout_file"].as_str() {
        Some(file) => bed.read(&format!("out/{index}/{file}")),
        None => row["stdout"].as_str().unwrap().to_owned(),
    };
    let mut lines = Vec::from_iter(printed.lines());
    lines.dedup();
    let wanted = (1..=STEPS).map(|step| step.to_string()).chain([format!("sum {sum}")]);
    assert!(wanted.eq(lines), "unit {index} printed {printed:?}");
    let out = String::from_iter((sum..=sum + 20_000).map(|n| format!("{n}\n")));
    assert!(bed.read(&format!("out/{index}/out")) == out, "the output of unit {index}");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn whatever_goes_wrong_each_unit_has_one_right_result_and_nothing_is_left() {
    let choice =
        std::env::var("GLEANER_CHAOS").ok().filter(|it| !it.is_empty()).unwrap_or("1,2".into());
    let (seed, rounds): (u64, u64) =
        choice.split_once(',').map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap();
    let (mut bed, units) = (Testbed::new(3, ""), 50 * rounds);
    bed.shorten_leases();
    let meddler = Meddler::start(vec![bed.address.clone()], seed);
    bed.write("scavenger.toml", bed.read("scavenger.toml").replace(&bed.address, &meddler.address));
    (1..=STEPS).for_each(|step| drop(bed.write(&format!("todo/{step}"), "")));
    bed.submit(
        &format!("1-{units}"),
        PROGRAM,
        "files = ['todo']\noutputs = ['out']\ncheckpoint = { files = ['state', 'todo'], copy_every = '400ms' }",
    );
    bed.kill_server();
    bed.command("grid", "mkdir").arg("state").text();
    // Replaced checkpoints stay for an hour.
    let size = format!("{}m", 512 + units);
    let disks =
        [Disk::under(bed.path("data"), &size), Disk::under(bed.folder().join("state"), "512m")];
    bed.start_server();
    let mut stage =
        Stage { disks, scavenger: bed.start_scavenger(), bed, random: StdRng::seed_from_u64(seed) };

    meddler.meddle(15);
    let (mut acknowledged, mut struck) = (Vec::new(), 0);
    for _ in 0..rounds {
        let mut faults = FAULTS;
        faults.shuffle(&mut stage.random);
        for fault in faults {
            let has_work = acknowledged.len() as u64 != units;
            struck += u32::from(stage.strike(fault) && has_work);
            let now = committed(&stage.bed);
            assert!(now.starts_with(&acknowledged), "after {fault:?}");
            acknowledged = now;
        }
    }
    let (bed, during) = (&mut stage.bed, acknowledged.len());
    while !bed.is_over(1) {
        let done = bed.units(1, "done");
        wait_until("progress", || bed.is_over(1) || bed.units(1, "done") > done);
    }
    let all = committed(bed);
    assert!(all.starts_with(&acknowledged) && all.len() as u64 == units);
    let rows = bed.rows(1);
    bed.gleaner("results 1 --out out").text();
    (1..).zip(&rows).for_each(|(index, row)| assert_right(bed, index, row));
    let sum = |key: &str| rows.iter().map(|row| row[key].as_u64().unwrap()).sum::<u64>();
    println!(
        "{struck} faults and {} broken requests; {units} units, {during} of them done meanwhile, \
         in {} attempts with {} resumes",
        meddler.faults_made(),
        sum("attempts"),
        sum("resumes")
    );

    bed.wait_for_no_placeholders();
    assert_eq!(processes_in(&bed.folder().join("scratch")), []);
    wait_until("the spool to empty", || files_in(&bed.folder().join("state/spool")).is_empty());
    bed.kill_server();
    bed.start_server_with("--sweep");
    let files = rows.iter().flat_map(|row| row["outputs"].as_array().unwrap());
    let results = HashSet::<_>::from_iter(files.map(|file| file["sha256"].as_str()));
    let mut others = files_in(&bed.path("data/blobs"));
    others.retain(|it| {
        !results.contains(&it.file_name().unwrap().to_str()) && !it.ends_with("installation")
    });
    let start =
        |it: &PathBuf| format!("{it:?}: {:.80}", fs::read(it).unwrap().escape_ascii().to_string());
    assert_eq!(
        others.len(),
        1,
        "only the program: {:#?}",
        Vec::from_iter(others.iter().map(start))
    );
}
