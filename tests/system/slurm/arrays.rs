//! Array scripts, units in place and shared files, on idle nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use nix::sys::signal::{Signal, kill};

use crate::data::tree;
use crate::support::{Account, Run, Site, Testbed, processes_in, wait_for, wait_until};

const HOME: &str = "slurm/home/grid";
const SCRIPT: &str = "#!/bin/bash
#SBATCH --array=1-11:2%5 --job-name=fold --cpus-per-task=1 --mem=100 --time=5 --requeue
#SBATCH --output=logs/%x-%A-%3a.out --error=logs/%a.err
echo $SLURM_ARRAY_TASK_{ID,COUNT,MIN,MAX,STEP} $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE
echo $SLURM_JOB_NUM_NODES $SLURM_PROCID ${SLURM_NTASKS-unset} \"$1\" $MINE >&2
[ \"$SLURM_SUBMIT_DIR\" = \"$PWD\" ] && echo first half >part-$SLURM_ARRAY_TASK_ID
while [ -e ../gate ]; do sleep 0.1; done
srun sh -c 'echo second half; echo task $SLURM_ARRAY_TASK_ID >&2' >>part-$SLURM_ARRAY_TASK_ID
";

fn as_grid(bed: &Testbed, line: &str) {
    bed.command("grid", "sh").args(["-c", line]).text();
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn an_array_script_leaves_the_same_files_as_under_sbatch_through_yields() {
    let bed = Testbed::new(3, "");
    let (account, script) = (Account::on(&bed), bed.write("fold.sh", SCRIPT).display().to_string());
    as_grid(
        &bed,
        &format!(
            "mkdir -p slurm/logs gleaner && cd slurm && MINE=mine sbatch --wait {script} 'a b'; touch ../gate"
        ),
    );

    let mut run = account.gleaner(&format!("run {script} --scavenge"));
    let folder = bed.path(HOME).join("gleaner");
    let mut run =
        run.arg("a b").env("MINE", "mine").current_dir(&folder).stderr(bed.log("run")).start();
    let sleepers =
        || processes_in(&folder).iter().filter(|it| it.1.contains("batch-script")).count();
    for _ in 0..2 {
        wait_until("five tasks", || sleepers() == 5);
        let owner = bed.owner_submits(3, false);
        bed.wait_to_run(&owner);
        assert_eq!(sleepers(), 0);
        bed.owner_cancels(&owner);
    }
    std::fs::remove_file(bed.path(HOME).join("gate")).unwrap();
    assert!(run.ended().success());

    let [by_slurm, by_gleaner] = ["slurm", "gleaner"].map(|name| {
        let without_its_id = |path: String| match Vec::from_iter(path.split('-'))[..] {
            [start, _, end] => format!("{start}-{end}"),
            _ => path,
        };
        BTreeMap::from_iter(
            tree(&bed.path(HOME).join(name))
                .into_iter()
                .map(|(path, text)| (without_its_id(path), text)),
        )
    });
    assert_eq!((by_gleaner.len(), &by_gleaner), (18, &by_slurm));
    let rows = account.ask(&format!("results {HOME}/gleaner/results"));
    assert!(
        rows.as_array().unwrap().iter().any(|row| row["attempts"].as_u64() > Some(1)),
        "{rows}"
    );
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_worker_that_is_cut_off_never_overlaps_with_its_successor() {
    let bed = Testbed::new(2, "heartbeat_timeout = '15s'\ngrace = '1s'");
    let (account, log) = (Account::on(&bed), format!("{HOME}/work/log"));
    as_grid(&bed, "mkdir work");
    let line = "echo start $$ >>log; while [ ! -e stop ]; do echo $$ >>log; sleep 0.1; done";
    bed.write(
        &format!("{HOME}/work/job.toml"),
        format!(
            "command = ['sh', '-c', '{line}']\nsplit.range = '1'\nin_place = true\nrequeue = true"
        ),
    );
    account.ask(&format!("submit {HOME}/work/job.toml"));
    let _scavenger = account.start_scavenger();
    let starts = || bed.read(&log).matches("start").count();
    wait_until("the first attempt", || starts() == 1);

    // The node stops answering: Slurm gives its job up, and nothing tells its programs.
    let processes = processes_in(bed.root());
    let worker = processes.iter().find(|it| it.1.contains(" worker ")).unwrap().0;
    let stat = std::fs::read_to_string(format!("/proc/{worker}/stat")).unwrap();
    let step = nix::unistd::Pid::from_raw(stat.split(' ').nth(3).unwrap().parse().unwrap());
    [worker, step].iter().for_each(|&pid| kill(pid, Signal::SIGSTOP).unwrap());
    let node = account.ask("logs 1")[0]["node"].as_str().unwrap().to_owned();
    bed.slurm(&format!("scontrol update nodename={node} state=down reason=cut"));
    wait_until("the node to be named", || account.ask("status 1")["cut_off"][0]["node"] == *node);
    assert_eq!(starts(), 1);

    wait_until("the second attempt", || starts() == 2);
    [worker, step].iter().for_each(|&pid| kill(pid, Signal::SIGCONT).unwrap());
    wait_until("the first worker to go", || kill(worker, None).is_err());
    bed.write(&format!("{HOME}/work/stop"), "");
    assert_eq!(account.finish(1)[0]["state"], "done");
    let text = bed.read(&log);
    let attempts =
        Vec::from_iter(text.split("start ").skip(1).map(|it| Vec::from_iter(it.lines())));
    assert!(
        attempts.len() == 2 && attempts.iter().all(|lines| lines.iter().all(|it| *it == lines[0])),
        "{text}"
    );
    // Or it was Slurm that ended it.
    assert!(attempts[0].len() > 100, "{text}");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn two_hundred_units_write_a_shared_gibibyte_once_on_each_node() {
    const GIBIBYTE: u64 = 1 << 30;
    let bed = Testbed::new(2, "");
    let mut file = std::fs::File::create(bed.write("db/large", "")).unwrap();
    file.write_all(b"begin").and_then(|()| file.set_len(GIBIBYTE)).unwrap();
    let gate = bed.write("gate", "");
    let script = format!(
        "touch {:?}/at-$1; while [ -e {gate:?} ]; do sleep 0.1; done; stat -c '%i %s' db/large; head -c 5 db/large",
        bed.path(HOME)
    );
    bed.job("1-200", &script, "shared = ['db/']");
    let account = Account::on(&bed);
    account.ask("submit job.toml");
    let _scavenger = account.start_scavenger();
    wait_until("both nodes", || {
        (1..=200).filter(|it| bed.path(HOME).join(format!("at-{it}")).exists()).count() == 4
    });
    let workers =
        Vec::from_iter(processes_in(bed.root()).into_iter().filter(|it| it.1.contains(" worker ")));
    std::fs::remove_file(gate).unwrap();

    let mut written = BTreeMap::new();
    let rows = wait_for("the job's end", || {
        for (pid, _) in &workers {
            let counts = bed.command("grid", "cat").arg(format!("/proc/{pid}/io")).ran().stdout;
            written.extend(
                counts.split_whitespace().nth(3).map(|it| (*pid, it.parse::<u64>().unwrap())),
            );
        }
        (account.ask("status 1")["units"]["done"] == 200).then(|| account.finish(1))
    });
    let copies = BTreeSet::from_iter(
        rows.iter().map(|row| (row["usage"]["node"].to_string(), row["stdout"].to_string())),
    );
    assert!(
        copies.len() == 2 && copies.iter().all(|it| it.1.ends_with(" 1073741824\\nbegin\"")),
        "{copies:?}"
    );
    assert!(
        written.len() == 2
            && written.values().all(|it| (GIBIBYTE..GIBIBYTE / 10 * 11).contains(it)),
        "{written:?}"
    );
}
