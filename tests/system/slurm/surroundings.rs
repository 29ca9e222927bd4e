//! A unit on a compute node finds what it found in its user's shell, and Slurm spares it.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{Run, Site, Testbed, files_in, wait_until};

const SHOW: &str = "echo ${BASIS:-minimal} $(solver) ${HOSTNAME/login/wrong} >out";

/// As the user `grid`, in a shell with a variable, a loaded module and a strict umask.
fn in_a_shell(bed: &Testbed, line: &str) -> Command {
    bed.write("module/solver", "#!/bin/sh\necho new");
    // A crontab in a file, since another test has the real one.
    bed.write(
        "module/crontab",
        "#!/bin/sh\ncase $1 in -l) cat table 2>/dev/null; true ;; *) cat >table ;; esac",
    );
    Command::new("chmod").args(["-R", "+x"]).arg(bed.path("module")).text();
    let (root, mut shell) = (bed.root().display(), bed.command("grid", "bash"));
    let setup = format!("umask 027; export BASIS=triple HOSTNAME=login PATH={root}/module:$PATH");
    let line = line.replace("JOB", &format!("{root}/job.toml"));
    shell.args(["-c", &format!("{setup}; {root}/gleaner {line} --config {root}/scavenger.toml")]);
    shell
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_run_takes_its_shell_along_to_the_nodes_also_from_cron() {
    let bed = Testbed::new(1, "submit.prologue = 'BASIS+=-zeta'");
    bed.job("1", SHOW, "outputs = ['out']");
    in_a_shell(&bed, "run JOB --scavenge --out shell").text();
    in_a_shell(&bed, "scavenger install --run JOB --out cron").text();
    let line = bed.read("slurm/home/grid/table").replace("* * * * * ", "");
    wait_until("cron's runs to finish the job", || {
        bed.command("grid", "sh").env_remove("SLURM_CONF").args(["-c", &line]).ran();
        bed.folder().join("cron/results.csv").exists()
    });
    let state = files_in(&bed.folder().join("state"));
    assert!(!state.iter().any(|file| file.to_str().unwrap().contains("/environment")));
    for folder in ["shell", "cron"].map(|name| bed.folder().join(name)) {
        let seen = std::fs::read_to_string(folder.join("1/out")).unwrap();
        assert!(seen.starts_with("triple-zeta new ") && !seen.contains("wrong"), "{seen}");
        let mode = |name| folder.join(name).metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!([".", "results.csv", "1/out"].map(mode), [0o750, 0o640, 0o640]);
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn no_srun_in_a_unit_submits_a_job_and_the_scavengers_own_folder_may_go() {
    let bed = Testbed::new(2, "");
    std::fs::create_dir(bed.path("gone")).unwrap();
    let _scavenger =
        bed.scavenger("run").current_dir(bed.path("gone")).stderr(bed.log("scavenger")).start();
    bed.wait_for_polls(1);
    std::fs::remove_dir(bed.path("gone")).unwrap();
    let real = format!("SLURM_CONF={} /usr/bin/srun", bed.path("slurm/slurm.conf").display());
    let job = bed.submit("1", &format!("srun echo here; {real} -J stray true 2>&1; true"), "");
    let stdout = bed.finish(job)[0]["stdout"].to_string();
    assert!(stdout.starts_with("\"here\\n") && stdout.contains("in a Gleaner unit"), "{stdout}");
    assert_eq!(bed.slurm("squeue --noheader --states=all --name=stray"), "");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_yield_spares_the_helpers_of_a_program_that_asks_for_that() {
    // With one job for two nodes, the workers are the tasks of a step.
    for (nodes, settings) in [(1, ""), (2, "max_jobs = 1")] {
        let bed = Testbed::new(nodes, settings);
        let script = "[[ -e state ]] && exec cat state; (($GLEANER_RESUMED)) && exit 1\n\
                      trap 'touch please; wait; exit 75' TERM\n\
                      { until [[ -e please ]]; do sleep 0.1; done; echo saved >state; } &\n\
                      touch began; wait";
        let keys = "needs.cores = 2\ncheckpoint = { files = ['state'], signal_to = 'main' }";
        let (job, _scavenger) =
            (bed.submit(&format!("1-{nodes}"), script, keys), bed.start_scavenger());
        let began = || {
            files_in(&bed.folder().join("scratch"))
                .iter()
                .filter(|it| it.ends_with("began"))
                .count()
        };
        wait_until("the units", || began() == usize::from(nodes));
        let owner = bed.owner_submits(nodes.into(), false);
        bed.wait_to_run(&owner);
        bed.owner_cancels(&owner);
        assert!(
            bed.finish(job).iter().all(|row| row["stdout"] == "saved\n" && row["attempts"] == 2)
        );
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_placeholder_that_is_preempted_before_it_works_causes_no_backing_off() {
    let conf = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n\
                PartitionName=scavenge Nodes=ALL PriorityTier=0 PreemptMode=CANCEL State=UP";
    let prologue = "cd $(dirname $0); touch loading; until [ -e loaded ]; do sleep 0.1; done";
    let settings = format!("submit = {{ partitions = ['scavenge'], prologue = '{prologue}' }}");
    let bed = Testbed::with_slurm_conf(1, &settings, conf);
    let (job, _scavenger) = (bed.submit("1", "true", ""), bed.start_scavenger());
    wait_until("the prologue", || bed.folder().join("state/placeholders/loading").exists());
    bed.command("owner", "srun").args(["--exclusive", "true"]).text();
    bed.write("slurm/home/grid/state/placeholders/loaded", "");
    bed.finish(job);
    assert!(!bed.read("scavenger.log").contains("backing off"));
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_shell_that_has_moved_its_home_can_stop_the_scavenger_that_it_installed() {
    let bed = Testbed::new(1, "");
    let state = format!("{:?}", bed.folder().join("state"));
    bed.write("scavenger.toml", bed.read("scavenger.toml").replace(&state, "'~/state'"));
    assert!(bed.read("scavenger.toml").contains("state_dir = '~/state'"));
    let at_home = |line| in_a_shell(&bed, line).env("HOME", bed.folder()).text();
    at_home("scavenger install");
    let line = bed.read("slurm/home/grid/table").replace("* * * * *", "exec env");
    let _from_cron = bed.command("grid", "sh").args(["-c", &line]).start();
    bed.occupy(1, "sleep 9999");
    at_home("scavenger stop");
    assert_eq!(bed.placeholders("PD,R,CG").len(), 0);
}
