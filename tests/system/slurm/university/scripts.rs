//! People's scripts ask for what they would under `sbatch`, and are counted as Slurm counts them.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use regex::Regex;

use crate::mpi::submit;
use crate::support::{Ran, Run, Site, Testbed, wait_until};

/// Each with its other spellings and values, after a `|`.
const DIRECTIVES: [&str; 26] = [
    "-N2|--nodes 1-3|--nodes=1|-N 2 --use-min-nodes",
    "-n 4|--ntasks=2|--ntasks-per-node=2|--ntasks-per-socket=1",
    "-c2|--cpus-per-task 4|--mincpus=4",
    "-t 5|--time=1-0|--time=10:30 --time-min=2|--time=0",
    "--mem=2G|--mem-per-cpu 500|--mem=0",
    "-J anneal_copper_slab_300K|--job-name=\"two words\"|--job-n=a\\#b # why",
    "-o %x.log|--output='a b-%j.out' -e err|--open-mode=append",
    "-C intel|--constraint='intel&ib'|--prefer=amd",
    "-p debug|--partition=batch,bigmem|-p gpu --gres=gpu:v100:2|-p gpu -G 2 --ntasks-per-gpu=1",
    "-A physics|--qos=high",
    "--exclusive|--exclusive=user|-s|-O",
    "-m cyclic|--distribution=block:block|--spread-job|--contiguous",
    "--threads-per-core=1|--hint=nomultithread|--cores-per-socket=2",
    "--export=NONE|--export=ALL,A=1",
    "-D /tmp|--chdir=..",
    "--signal=B:USR1@60|--signal=TERM",
    "--requeue|--no-requeue",
    "--mail-type=END --mail-user=a@example.org",
    "-L matlab:1",
    "-w c2|-x c[3-4]",
    "--nice=10|-H",
    "--comment=\"it's so\"",
    "--begin=2035-01-01|-d singleton",
    "--array=1-3%2",
    "--switches=1|--tmp=0|-k",
    "hetjob\n#SBATCH -n 1 -c 2",
];
/// As Gleaner and as `sbatch` takes each. `--env` needs the wrapper.
const OVERRIDES: [(&str, &str); 8] = [
    ("", ""),
    ("--env B=2", ""),
    ("--pulse 1h --time 7min", "--time=7"),
    ("-n 3", "-n 3"),
    ("--nodes 2 --env B=2", "--nodes=2"),
    ("--threads 2", "-c 2"),
    ("--name other --exclusive", "-J other --exclusive"),
    ("--partition bigmem --account physics --env B=2", "-p bigmem -A physics"),
];

/// What was asked for, or nothing if it was refused.
fn request(bed: &Testbed, ran: &Ran) -> Option<String> {
    let id = Some(ran.stdout.trim()).filter(|_| ran.code == Some(0))?;
    let shown = bed.slurm(&format!("scontrol show job {id}"));
    bed.slurm(&format!("scancel {id}"));
    let varies = r"\b(\w*JobId\w*|Priority|Reason|\w+Sched\w*|Scheduler|AllocNode:Sid|Command|(Submit|Eligible|Accrue|Start|End)Time)=\S+|-\d+(_\d+)?\.out";
    Some(Regex::new(varies).unwrap().replace_all(&shown, "").into_owned())
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_script_asks_for_the_same_as_under_sbatch() {
    let (bed, mut random, mut accepted) = (Testbed::site(&[], ""), StdRng::seed_from_u64(18), 0);
    for partition in ["batch", "bigmem", "gpu", "debug"] {
        bed.slurm(&format!("scontrol update PartitionName={partition} State=DOWN"));
    }
    for _ in 0..120 {
        let count = random.random_range(1..=6);
        let kinds = Vec::from_iter(DIRECTIVES.sample(&mut random, count));
        let line = |kind: &&str| {
            format!("#SBATCH {}\n", Vec::from_iter(kind.split('|')).choose(&mut random).unwrap())
        };
        let text =
            format!("#!/bin/bash\n{}srun true\n", String::from_iter(kinds.into_iter().map(line)));
        let (script, (ours, theirs)) =
            (bed.write("job.sh", &text), OVERRIDES.choose(&mut random).unwrap());
        let mut sbatch = bed.command("grid", "sbatch");
        let wanted = request(
            &bed,
            &sbatch.arg("--parsable").args(theirs.split_whitespace()).arg(&script).ran(),
        );
        let ran = bed.as_user(&format!("mpi submit --here {ours}")).arg(&script).ran();
        assert_eq!(request(&bed, &ran), wanted, "{ours}\n{text}{ran:?}");
        accepted += u32::from(wanted.is_some());
    }
    assert!(accepted >= 80, "only {accepted} were accepted");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn the_report_agrees_with_sacct() {
    let bed = Testbed::site(&[], "[mpi]\nusers = ['admin']");
    let _scavenger = bed.start_scavenger();
    bed.write(
        "mixed.sh",
        "#!/bin/sh\n#SBATCH -t 5 -n 3\n#SBATCH hetjob\n#SBATCH -n 1 -c 4\nsleep 2",
    );
    let sleeps = ["sh", "-c", "echo up; sleep $0; exit $1"];
    let kinds = [
        ("done", "-n 3", "3", "0"),
        ("failed", "-n 1", "2", "1"),
        ("cancelled", "-n 5", "999", "0"),
        ("exclusive", "-n 1 --exclusive", "2", "0"),
    ];
    let jobs = kinds.map(|(project, shape, seconds, code)| {
        bed.gleaner(&format!("project add {project}")).text();
        let options = format!("{shape} --time 5min --launcher srun --project {project}");
        (project, submit(&bed, &options, &[&sleeps[..], &[seconds, code]].concat()))
    });
    let mixed = ("default", bed.ask("mpi submit mixed.sh")["id"].as_u64().unwrap());
    wait_until("it to run for a while", || {
        bed.slurm("squeue --noheader --format=%M").lines().any(|time| ("0:08".."1").contains(&time))
    });
    bed.gleaner("cancel 3").text();
    for (project, job) in jobs.into_iter().chain([mixed]) {
        wait_until("its row", || !bed.rows(job).is_empty());
        let id = bed.ask(&format!("status {job}"))["mpi"]["batch_id"].as_str().unwrap().to_owned();
        let sacct = |column| bed.slurm(&format!("sacct -X -n -P -j {id} -o {column}"));
        wait_until("its account", || !sacct("End").is_empty() && !sacct("End").contains("Unknown"));
        let charged: f64 = sacct("CPUTimeRAW").lines().map(|it| it.parse::<f64>().unwrap()).sum();
        let report = bed.ask("report");
        let row = report.as_array().unwrap().iter().find(|it| it["project"] == project).unwrap();
        let counted = row["mpi_core_hours"].as_f64().unwrap() * 3600.0;
        println!("{project}: {counted:.1} core-seconds, and {charged} in sacct");
        assert!(charged > 0.0 && (counted / charged - 1.0).abs() < 0.01, "{project}");
    }
}
