//! Real processes on a real Slurm, with everything going wrong at random.
//!
//! `GLEANER_CHAOS=SEED,ROUNDS` chooses another run, or a longer one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use super::meddler::Meddler;
use crate::support::{Process, Run, Site, Testbed, files_in, processes_in, wait_until};

const STEPS: u64 = 20;
/// Its checkpoint and its output are large enough to travel in pieces.
const PROGRAM: &str = r#"step=0 sum=$1
[[ -f state ]] && read -r _ step sum <state
while ((step < 20)); do
    sleep 0.1
    step=$((step + 1)) sum=$(((sum * 31 + step) % 1000003))
    { echo "state $step $sum"; seq 20000; } >new && mv new state
done
seq "$sum" $((sum + 20000)) >out
echo "$sum""#;

#[derive(Debug, Clone, Copy)]
enum Fault {
    KillServer,
    KillScavenger,
    KillWorker,
    FillServersDisk,
    FillClustersDisk,
    FlipAByte,
    OwnerComes,
}

/// A small file system of its own, over a folder whose content it takes along.
struct Disk(PathBuf);

impl Disk {
    fn under(folder: PathBuf) -> Self {
        let script = r#"cd "$1" && mount -t tmpfs -o size=256m tmpfs "$1" && cp -a . "$1""#;
        Command::new("sh").args(["-c", script, "-"]).arg(&folder).text();
        Self(folder)
    }

    fn while_full(&self, wait: impl FnOnce()) {
        let ballast = self.0.join("ballast");
        assert!(
            std::io::copy(&mut std::io::repeat(0), &mut File::create(&ballast).unwrap()).is_err()
        );
        wait();
        fs::remove_file(ballast).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).ran();
    }
}

struct Stage {
    disks: [Disk; 2],
    scavenger: Process,
    bed: Testbed,
    random: StdRng,
}

impl Stage {
    fn strike(&mut self, fault: Fault) {
        // The pause chooses the moment of the next fault.
        let time = Duration::from_millis(self.random.random_range(300..2500));
        let (pause, bed) = (|| std::thread::sleep(time), &mut self.bed);
        match fault {
            Fault::KillServer => {
                bed.kill_server();
                pause();
                bed.start_server();
            }
            Fault::KillScavenger => {
                self.scavenger.signal(Signal::SIGKILL);
                self.scavenger = bed.start_scavenger();
            }
            Fault::KillWorker => {
                let mut workers = processes_in(&bed.folder().join("state"));
                workers.retain(|(_, line)| line.contains(" worker --placeholder "));
                workers.choose(&mut self.random).map(|(pid, _)| kill(*pid, Signal::SIGKILL));
            }
            Fault::FillServersDisk => self.disks[0].while_full(pause),
            Fault::FillClustersDisk => self.disks[1].while_full(|| owner_comes(bed, pause)),
            Fault::FlipAByte => {
                let mut checkpoints = files_in(&bed.path("data/blobs"));
                checkpoints
                    .retain(|path| fs::read(path).is_ok_and(|bytes| bytes.starts_with(b"state")));
                checkpoints.iter().filter(|_| self.random.random()).for_each(|path| flip(path));
            }
            Fault::OwnerComes => owner_comes(bed, pause),
        }
        pause();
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

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn whatever_goes_wrong_each_unit_has_one_right_result_and_nothing_is_left() {
    use Fault::*;
    let choice =
        std::env::var("GLEANER_CHAOS").ok().filter(|it| !it.is_empty()).unwrap_or("1,2".into());
    let (seed, rounds): (u64, u64) =
        choice.split_once(',').map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap();
    let (mut bed, units) = (Testbed::new(3, ""), 25 * rounds);
    bed.shorten_leases();
    let meddler = Meddler::start(vec![bed.address.clone()], seed);
    bed.write("scavenger.toml", bed.read("scavenger.toml").replace(&bed.address, &meddler.address));
    bed.submit(
        &format!("1-{units}"),
        PROGRAM,
        "outputs = ['out']\ncheckpoint = { files = ['state'], copy_every = '400ms' }",
    );
    bed.kill_server();
    bed.command("grid", "mkdir").arg("state").text();
    let disks = [bed.path("data"), bed.folder().join("state")].map(Disk::under);
    bed.start_server();
    let mut stage =
        Stage { disks, scavenger: bed.start_scavenger(), bed, random: StdRng::seed_from_u64(seed) };

    meddler.meddle(15);
    let mut acknowledged = Vec::new();
    for _ in 0..rounds {
        let mut faults = [
            KillServer,
            KillScavenger,
            KillWorker,
            FillServersDisk,
            FillClustersDisk,
            FlipAByte,
            OwnerComes,
        ];
        faults.shuffle(&mut stage.random);
        for fault in faults {
            stage.strike(fault);
            let now = committed(&stage.bed);
            assert!(now.starts_with(&acknowledged), "after {fault:?}");
            acknowledged = now;
        }
    }
    let bed = &mut stage.bed;
    while !bed.is_over(1) {
        let done = bed.units(1, "done");
        wait_until("progress", || bed.is_over(1) || bed.units(1, "done") > done);
    }
    let all = committed(bed);
    assert!(all.starts_with(&acknowledged) && all.len() as u64 == units);
    bed.gleaner("results 1 --out out").text();
    for (index, row) in (1..).zip(bed.rows(1)) {
        let sum = (1..=STEPS).fold(index, |sum, step| (sum * 31 + step) % 1_000_003);
        assert!(row["index"] == index && row["stdout"] == format!("{sum}\n"), "{row}");
        assert!(
            bed.read(&format!("out/{index}/out"))
                == String::from_iter((sum..=sum + 20_000).map(|n| format!("{n}\n")))
        );
    }

    bed.wait_for_no_placeholders();
    assert_eq!(processes_in(&bed.folder().join("scratch")), []);
    wait_until("the spool to empty", || files_in(&bed.folder().join("state/spool")).is_empty());
    bed.kill_server();
    bed.start_server_with("--sweep");
    assert_eq!(bed.blob_count() as u64, units + 1, "the results and the program");
}
