//! Array scripts, as they are.

use serde_json::json;

use super::tree;
use crate::jobs::column;
use crate::support::{Grid, Home, Run};

const SLURM: &str = "#!/bin/bash
#SBATCH --array=2-8:3%1 -J fold -c 2 --mem=100M
#SBATCH -o logs/%x-%2a.out -e logs/%a.err --export=ALL,MODE={fast}
#SBATCH -p big
mkdir lock || exit
PATH=/usr/bin:/bin
srun -n1 echo $SLURM_ARRAY_TASK_{ID,COUNT,MIN,MAX,STEP} $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $MODE $MINE \"$@\"
echo \"$SLURM_SUBMIT_DIR ${SLURM_NTASKS-unset}\" >&2
rmdir lock
";

#[test]
fn a_slurm_script_gets_its_variables_and_leaves_its_files() {
    let home = Home::new();
    home.write("bin/fold.sh", format!("\u{feff}{}", SLURM.replace('\n', "\r\n")));
    let ran = home.gleaner("run bin/fold.sh --cores 4 {a} -- -b").env("MINE", "mine").ran();
    assert!(
        ran.code == Some(0) && ran.stderr.contains("line 4: `#SBATCH -p big` has no effect"),
        "{ran:?}"
    );
    let files = tree(&home.path("logs"));
    assert_eq!(
        Vec::from_iter(files.keys()),
        ["2.err", "5.err", "8.err", "fold-02.out", "fold-05.out", "fold-08.out"]
    );
    assert_eq!(files["fold-05.out"], "5 3 2 8 3 2 100 {fast} mine {a} -b\n");
    assert_eq!(files["8.err"], format!("{} unset\n", home.root().display()));
    assert_eq!(home.gleaner("results results --json").json()[1]["stdout"], files["fold-05.out"]);
}

#[test]
fn it_ends_as_under_sbatch_whatever_its_code_and_its_helpers() {
    let home = Home::new();
    let body = "echo $OMP_NUM_THREADS >>n$SLURM_ARRAY_TASK_ID; while :; do date >>watch; sleep 0.2; done &\nexit $SLURM_ARRAY_TASK_ID";
    home.write("a.sh", format!("#!/bin/sh\n#SBATCH -a 0,75 -c2 --requeue\n{body}"));
    home.gleaner("run a.sh --cores 4").env("OMP_NUM_THREADS", "1").ran();
    let rows = home.gleaner("results results --json").json();
    assert_eq!(column(rows.as_array().unwrap(), "state"), json!(["done", "failed"]));
    assert_eq!([home.read("n0"), home.read("n75")], ["1\n", "1\n"]);
}

#[test]
fn a_pbs_script_gets_its_own() {
    let home = Home::new();
    let body = "cd $PBS_O_WORKDIR; echo $PBS_ARRAY_INDEX $PBS_ARRAYID $NCPUS $(wc -l <$PBS_NODEFILE); echo e >&2";
    for (folder, directives, log) in
        [("pro", "-J 3-4 -o o^array_index^", "o4"), ("torque", "-t 3,4 -o o", "o-4")]
    {
        home.write(
            &format!("{folder}/a.pbs"),
            format!("#PBS {directives} -j oe -l nodes=1:ppn=2\n{body}\n"),
        );
        home.gleaner("run a.pbs --cores 2").current_dir(home.path(folder)).text();
        let files = tree(&home.path(folder));
        assert_eq!((files.len(), &*files[log]), (3, "4 4 2 2\ne\n"));
    }
}

#[test]
fn a_longer_range_runs_only_the_new_tasks_and_a_failed_one_waits() {
    let home = Home::new();
    let write = |word: &str| {
        let task = "$SLURM_ARRAY_TASK_ID";
        home.write("a.sh", format!("#!/bin/sh\n#SBATCH -a 1-2\necho {word} >>results/{task}; [ {task} != 3 ] || ! echo why"))
    };
    write("a");
    home.write("results/mine", "");
    home.gleaner("run a.sh").text();
    let ran = home.gleaner("run a.sh --array 1-4 --update").ran();
    assert!(ran.stderr.contains("unit 3 failed: exit code 1\n    why"), "{ran:?}");
    let own = || {
        Vec::from_iter(
            crate::support::files_in(&home.path("results"))
                .iter()
                .map(|it| std::fs::read(it).unwrap().len()),
        )
    };
    assert_eq!((own().len(), own().iter().sum::<usize>()), (5, 8));
    home.gleaner("run a.sh --array 1-5 --update").ran();
    assert_eq!([home.read("results/3"), home.read("results/5")], ["a\n", "a\n"]);
    let logs =
        tree(home.root()).into_keys().filter_map(|it| Some(it.split_once('_')?.0.to_owned()));
    assert_eq!(std::collections::BTreeSet::from_iter(logs).len(), 1, "the array keeps its id");
    write("b");
    let plan = home.gleaner("run a.sh --array 1-4 --update --dry-run --json").json();
    assert!(
        plan["to_run"] == 4
            && plan["warnings"][0].as_str().unwrap().contains("the script has changed"),
        "{plan}"
    );
    assert!(home.path("gleaner-results/results.csv").exists());
}

#[test]
fn through_a_server_it_runs_in_copies_unless_it_names_other_places() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    ["in/1", "in/2", "common"].iter().for_each(|name| drop(grid.write(name, name)));
    let write = |to: &str| {
        grid.write(
            "a.sh",
            format!(
                "#!/bin/sh\n#SBATCH -a 1-2 -o log\ncat common in/$SLURM_ARRAY_TASK_ID | tee -a {to}"
            ),
        )
    };
    write("all");
    grid.gleaner("submit a.sh").is_refused("Listed as \"in/{index}\"");
    grid.ask("submit a.sh --file in/{index}");
    assert_eq!(column(&grid.finish(1), "stdout"), json!(["commonin/1", "commonin/2"]));
    grid.ask("results 1 --out out");
    assert_eq!(Vec::from_iter(tree(&grid.path("out/2")).keys()), ["all", "log"]);
    assert!(!grid.path("all").exists());

    grid.write("list", "in/1\nin/2\n");
    for (line, cause) in [
        ("cat $(head -1 list)", "list names \"in/1\""),
        ("cat in/$sample", "which is here and is not sent"),
    ] {
        grid.write("b.sh", format!("#!/bin/sh\n{line}"));
        grid.gleaner("submit b.sh -a 1").is_refused(cause);
        grid.ask("submit b.sh -a 1 --file in --dry-run");
    }

    write("$HOME/all");
    grid.gleaner("submit a.sh").is_refused("line 2: `#SBATCH -o log` names one file");
    let refusal = grid.gleaner("submit a.sh -a 2").ran().stderr;
    assert!(
        refusal.contains("names \"$HOME\"") && refusal.contains("add `#SBATCH --requeue`"),
        "{refusal}"
    );
    grid.ask("submit a.sh -a 2 --requeue");
    grid.finish(2);
    assert_eq!(grid.read("all"), "commonin/2");
}
