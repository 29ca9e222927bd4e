use std::path::Path;

use super::*;
use crate::{InstallationId, JobId, UnitIndex};

fn job(lines: &str) -> Result<JobFile, Invalid> {
    let text = format!("#!/bin/sh\n{lines}\n");
    let script = ArrayScript::read(&text)?;
    let (job, _) = script.job("fold.sh", &[], None)?;
    script.check_logs(&job).map(|()| job)
}

/// Of task 7, with its array's id as `ID`: its folder, and then its two files.
fn places(lines: &str) -> String {
    let job = job(lines).unwrap();
    let split = job.split.with_files(|_, _, _| Err(())).unwrap();
    let spec = job.with_files(Vec::new(), Vec::new(), split);
    let task = Task {
        installation: InstallationId::random(),
        job: JobId(1),
        index: UnitIndex(7),
        restarts: 0,
        host: "n1.example.org",
        user: "me",
        folder: Path::new("/w"),
        home: Some(Path::new("/h")),
        spool: Path::new("/s"),
    };
    let launch = spec.array.as_ref().unwrap().launch(&spec, &task).unwrap();
    let all = [launch.folder, launch.stdout, launch.stderr].map(|it| it.display().to_string());
    regex::Regex::new(r"\d{9,}").unwrap().replace_all(&all.join(" "), "ID").into_owned()
}

#[test]
fn directives_become_needs() {
    let cases = [
        (
            "#SBATCH -a 001-010:3%2 -c4 --mem=2G -t 90 --gres=gpu:2",
            "1-10:3 Some(2) 4 2GiB 2 1h30min",
        ),
        ("#SBATCH --array=[0-3] -n2 -c3 --mem-per-cpu=100\nmpirun a", "0-3 None 6 600MiB 0 0s"),
        ("#SBATCH -a 1,5%0 -N1 -G2 --mem-per-gpu=1G -t infinite", "1,5 None 1 2GiB 2 0s"),
        ("#SBATCH -a 1 -n2 --gpus-per-task=2\nsrun -n1 a & srun --ntasks=1 b", "1 None 2 0B 4 0s"),
        (
            "#PBS -J 1-9:2\n#PBS -l select=1:ncpus=8:mem=4gb:ngpus=1,walltime=2:00:00",
            "1-9:2 None 8 4GiB 1 2h",
        ),
        ("#PBS -t 1-9%3 -l nodes=1:ppn=2,pmem=1gb", "1-9 Some(3) 2 2GiB 0 0s"),
    ];
    for (lines, expected) in cases {
        let JobFile { split: Split::Range(range), max_running, needs, .. } = job(lines).unwrap()
        else {
            unreachable!()
        };
        let (memory, time) =
            (needs.memory.unwrap_or_default(), needs.time_limit.unwrap_or_default());
        assert_eq!(
            format!("{range} {max_running:?} {} {memory} {} {time}", needs.cores, needs.gpus),
            expected
        );
    }
}

#[test]
fn only_its_authors_word_lets_it_start_again() {
    let cases = [
        ("#SBATCH -a 1", false),
        ("#SBATCH -a 1 --requeue", true),
        ("#SBATCH -a 1 --requeue --no-requeue", false),
        ("#SBATCH -a 1\ntrue\n#SBATCH --requeue", false),
        ("#PBS -J 1-2 -r y", true),
        ("#PBS -t 1 -r n", false),
    ];
    cases.iter().for_each(|(lines, may)| assert_eq!(job(lines).unwrap().requeue, *may, "{lines}"));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_and_line() {
    let slurm = "--constraint=avx --exclusive --dependency=afterok:1 --signal=B:USR1@60 --export=NONE --nodes=2 \
                 --gres=gpu:a100:1 --gpus=v100:1 --mem=0 --begin=now --time=soon --output=all.log --error=%x_%A";
    let pbs =
        ["-l select=2:ncpus=4:mpiprocs=4", "-l place=excl", "-W depend=afterok:1", "-o all.log"];
    let directives = slurm
        .split(' ')
        .map(|it| ("#SBATCH", "-a 1-2", it))
        .chain(pbs.map(|it| ("#PBS", "-J 1-2", it)));
    for (prefix, array, directive) in directives {
        let error = job(&format!("{prefix} {array}\n{prefix} {directive}")).unwrap_err().0;
        assert!(error.starts_with(&format!("line 3: `{prefix} {directive}` ")), "{error}");
    }
    let cases = [
        ("#SBATCH -a 1 -n4\nsrun ./a", "`#SBATCH -n4` cannot"),
        ("#SBATCH -a 5-1", "runs backwards"),
        ("#SBATCH -a 1-2%x", "must follow the %"),
        ("#SBATCH -n1", "give --array"),
    ];
    cases
        .iter()
        .for_each(|(lines, cause)| assert!(job(lines).unwrap_err().0.contains(cause), "{lines}"));
}

#[test]
fn a_task_writes_where_its_system_would() {
    let cases = [
        ("#SBATCH -a 7", "/w /w/slurm-ID_7.out /w/slurm-ID_7.out"),
        ("#SBATCH -a 7 -J f -o l/%x-%3a-%%-%q -e /e/%u.%N.%j", "/w /w/l/f-007-%-%q /e/me.n1.ID"),
        (
            "#SBATCH -a 1-7 -D sub -o all --open-mode=append -e /dev/null",
            "/w/sub /w/sub/all /dev/null",
        ),
        ("#PBS -J 1-7", "/w /w/fold.sh.oID.7 /w/fold.sh.eID.7"),
        ("#PBS -J 1-7 -j oe -o login:l.^array_index^\ncd $PBS_O_WORKDIR", "/h /w/l.7 /w/l.7"),
        ("#PBS -t 1-7 -N f -o out -e logs/", "/w /w/out-7 /w/logs/f.eID-7"),
    ];
    cases.iter().for_each(|(lines, expected)| assert_eq!(places(lines), *expected));
}

#[test]
fn a_script_that_names_other_places_needs_its_own_disk() {
    let leaves = |line: &str| {
        ArrayScript::read(&format!("#!/bin/sh\n{line}")).unwrap().place_outside().is_some()
    };
    for line in [
        "cd /scratch/me",
        "a >>~/log",
        "cp x \"$HOME\"",
        "cd ..",
        "A=${A:-/x/y}",
        "cd /scratch",
        "a -o/lustre-fs/me",
        "#SBATCH -o /l/%a",
        "#SBATCH -D x",
    ] {
        assert!(leaves(line), "{line}");
    }
    for line in [
        "/usr/bin/env a 2>/dev/null # /a/b",
        "cd $SLURM_SUBMIT_DIR/in",
        "sed s/a/b/ {1..3} \"$A\"/b $((n / 2)) https://example.org/a",
    ] {
        assert!(!leaves(line), "{line}");
    }
}
