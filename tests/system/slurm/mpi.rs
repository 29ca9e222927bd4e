//! MPI jobs, with a real Open MPI and MPICH.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::mpi::{AWKWARD, PRINT_ARGUMENTS, events, submit};
use crate::support::{Run, Site, Testbed, files_in, wait_for, wait_until};

/// Every node is this machine, where Open MPI's shared memory would collide.
const MPI: &str = "[mpi]\nusers = ['admin']\nprologue = 'export OMPI_MCA_btl=self,tcp \
                   OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo \
                   OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1'";
const ANSWER: &str = "{\"primes\": 78498, \"ranks\": 4}\n";

fn build_the_example(bed: &Testbed, compiler: &str) {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/mpi-primes");
    let mut build = Command::new(compiler);
    build
        .args(["-O2", "-Wall", "-Werror", "-o", "primes"])
        .arg(example.join("primes.c"))
        .current_dir(bed.root())
        .text();
    Command::new("cp").arg(example.join("primes.pbs")).arg(bed.root()).text();
}

/// Gives what the owner's job printed.
fn here(bed: &Testbed, line: &str, arguments: &[&str]) -> String {
    let mut command = bed.command("owner", bed.path("gleaner"));
    command.args(["mpi", "submit", "--here", "--config"]).arg(bed.path("scavenger.toml"));
    let id = command.args(line.split(' ')).args(arguments).text().trim().to_owned();
    wait_until("the job to end", || {
        !["PENDING", "RUNNING", "COMPLETING"].contains(&&*bed.state_of(&id))
    });
    let output = bed.read(&format!("slurm/home/owner/slurm-{id}.out"));
    assert_eq!(bed.state_of(&id), "COMPLETED", "{output}");
    output
}

#[test]
#[ignore = "needs Slurm, Open MPI and root: use tests/run"]
fn a_real_program_runs_by_both_routes_while_placeholders_hold_every_node() {
    let bed = Testbed::new(2, MPI);
    build_the_example(&bed, "mpicc.openmpi");
    let _scavenger = bed.start_scavenger();
    bed.occupy(2, "exec sleep 9999");
    let estimate = &bed.ask("mpi estimate -n 4 --nodes 2 --time 5min")[0];
    assert!(estimate["starts_in"] == "0s" && estimate["login"] == "grid", "{estimate}");
    let job = submit(&bed, "-n 4 --nodes 2 --time 5min", &["./primes", "1000000"]);
    assert_eq!(bed.finish(job)[0]["stdout"], ANSWER, "{:?}", bed.leases(job));
    let id = bed.ask(&format!("status {job}"))["mpi"]["batch_id"].as_str().unwrap().to_owned();
    assert_eq!(bed.slurm(&format!("squeue -h --states=all -o %u,%D,%y -j {id}")), "grid,2,0");

    bed.wait_for_sleepers(4);
    let line = format!("-n 4 --nodes 2 --time 5min -- {} 1000000", bed.path("primes").display());
    assert_eq!(here(&bed, &line, &[]), ANSWER);
}

#[test]
#[ignore = "needs Slurm, MPICH and root: use tests/run"]
fn a_real_program_runs_under_mpich_too() {
    // As `module load mpich` would, this puts its `mpiexec` first.
    let prologue = "mkdir -p bin; ln -sf /usr/bin/hydra_pmi_proxy bin; \
                    ln -sf /usr/bin/mpiexec.mpich bin/mpiexec; PATH=$PWD/bin:$PATH";
    let bed = Testbed::new(2, &format!("[mpi]\nusers = ['admin']\nprologue = '{prologue}'"));
    build_the_example(&bed, "mpicc.mpich");
    let _scavenger = bed.start_scavenger();
    let shape = "-n 4 --nodes 2 --time 5min --launcher mpich";
    let job = submit(&bed, shape, &["./primes", "1000000"]);
    assert_eq!(bed.finish(job)[0]["stdout"], ANSWER, "{:?}", bed.leases(job));
    let primes = bed.path("primes");
    assert_eq!(here(&bed, &format!("{shape} -- {} 1000000", primes.display()), &[]), ANSWER);
    let script =
        bed.write("a.sh", format!("#!/bin/sh\n#SBATCH -N2 -n4\nmpiexec {primes:?} 1000000"));
    assert_eq!(here(&bed, script.to_str().unwrap(), &[]), ANSWER);
}

#[test]
#[ignore = "needs Slurm, Open MPI and root: use tests/run"]
fn a_pbs_script_runs_on_slurm_and_arguments_arrive_unchanged() {
    let bed = Testbed::new(2, MPI);
    build_the_example(&bed, "mpicc.openmpi");
    let _scavenger = bed.start_scavenger();
    let script = bed.read("primes.pbs").replace("#PBS -N", "#PBS -q workq\n#PBS -N");
    bed.write("primes.pbs", script.replace('\n', "\r\n"));
    let ran = bed.gleaner("mpi submit --wait --file primes primes.pbs").ran();
    assert!(ran.code == Some(0) && ran.stderr.contains("`#PBS -q workq` is left out"), "{ran:?}");
    assert_eq!(bed.rows(1)[0]["stdout"], ANSWER);

    let command = [&PRINT_ARGUMENTS[..], &AWKWARD].concat();
    let expected: String = AWKWARD.iter().map(|it| format!("<{it}>")).collect();
    for launcher in ["openmpi", "srun"] {
        let job = submit(&bed, &format!("-n 1 --time 1min --launcher {launcher}"), &command);
        assert_eq!(bed.finish(job)[0]["stdout"], expected);
    }
    assert_eq!(here(&bed, "-n 1 --time 1min --launcher openmpi --", &command), expected);

    let flaky = ["sh", "-c", "[ -e once ] || { touch once; exit 3; }; echo second"];
    assert!(here(&bed, "-n 1 --time 1min --restarts 1 --", &flaky).ends_with("again\nsecond\n"));
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_script_on_its_own_system_keeps_its_input_folder_account_and_signals() {
    let bed = Testbed::new(1, "[mpi]\naccount = 'site'");
    let (input, folder) = (bed.write("in.dat", "fed\n"), bed.path("slurm/home/owner"));
    let lines = format!(
        "#!/bin/bash\n#SBATCH -n 1 -t 1 -A mine -J my-run --inp={} --chdir=/ -o {}/slurm-%j.out\n\
         trap 'echo saved; exit 0' USR1\necho $(cat) $PWD $SLURM_JOB_ACCOUNT $SLURM_JOB_NAME\n\
         scancel --batch --signal=USR1 $SLURM_JOB_ID; sleep 50 & wait; exit 1",
        input.display(),
        folder.display()
    );
    let script = bed.write("own.sh", lines);
    for with_the_wrapper in [&[][..], &["--pulse", "1h"]] {
        let output = here(&bed, script.to_str().unwrap(), with_the_wrapper);
        assert_eq!(output, "fed / mine my-run\nsaved\n");
    }

    let chain =
        "#!/bin/bash\r\necho $status >>stretches\r\n(($(wc -l <stretches) == 3)) || sbatch \"$0\"";
    let script = bed.write("chain.sh", chain);
    here(&bed, &format!("--time 1min --env status=mine {}", script.display()), &[]);
    wait_until("the chain", || bed.read("slurm/home/owner/stretches") == "mine\nmine\nmine\n");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn through_a_server_a_script_keeps_its_placement_log_signal_and_requeue() {
    let bed = Testbed::new(2, "[mpi]\nusers = ['admin']\naccount = 'site'");
    let _scavenger = bed.start_scavenger();
    let script = r#"#!/bin/bash
#SBATCH -t 5 -A mine -J anneal_copper_slab_300K --distribution=cyclic -N 2 -n 4
#SBATCH -o logs/%x.log -e /dev/null --open-mode=append --requeue --signal=B:USR1@60
if [[ ! -e saved ]]; then
    trap 'touch saved; scontrol requeue $SLURM_JOB_ID' USR1
    echo "$SLURM_JOB_ACCOUNT $SLURM_JOB_NAME $PBS_NP"
    scancel --batch --signal=USR1 $SLURM_JOB_ID; sleep 99 & wait; exec sleep 99
fi
srun bash -c 'echo $SLURM_PROCID $SLURMD_NODENAME' | sort | xargs
echo "$(wc -l <logs/$SLURM_JOB_NAME.log) lines, $(grep -c '^#SBATCH' "$0") directives"
echo aside >&2
"#;
    bed.write("own.sh", script);
    wait_until("a cluster for it", || bed.ask("mpi estimate own.sh")[0]["verdict"] == "fits");
    assert!(
        bed.gleaner("mpi submit own.sh").ran().stderr.contains("`#SBATCH -A mine` is left out")
    );
    // Slurm would keep a requeued job back for two minutes.
    wait_until("it to be requeued", || bed.slurm("squeue -h -o %r") == "BeginTime");
    bed.slurm(&format!("scontrol update JobId={} StartTime=now", bed.slurm("squeue -h -o %i")));
    let printed = "site anneal_copper_slab_300K 4\n0 n1 1 n2 2 n1 3 n2\n2 lines, 2 directives\n";
    let row = &bed.finish(1)[0];
    assert!(row["state"] == "done" && row["stdout"] == printed, "{row}");
    bed.gleaner("results 1 --out back").text();
    assert_eq!(bed.read("back/0/logs/anneal_copper_slab_300K.log"), printed);
    assert!(bed.gleaner("logs 1").ran().stdout.contains("aside"));
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn nothing_that_a_job_wrote_goes_with_its_folder_by_a_slip() {
    let bed = Testbed::new(1, MPI);
    let _scavenger = bed.start_scavenger();
    let writes = "echo 1 >r.csv; echo 2 >state; ln -s state latest";
    let cases = [
        ("*.cvs", "true", 3),
        ("*.csv", "false", 3),
        ("*.csv", "true", 1),
        ("*.csv", "seq 400000", 2),
    ];
    let jobs = cases.map(|(output, last, _)| {
        submit(
            &bed,
            &format!("-n 1 --time 1min --output {output}"),
            &["sh", "-c", &format!("{writes}; {last}")],
        )
    });
    let outputs = jobs.map(|job| bed.finish(job)[0]["outputs"].as_array().unwrap().clone());
    assert_eq!(outputs.each_ref().map(Vec::len), cases.map(|it| it.2));
    assert_eq!(outputs[3][0]["size"], (1..=400_000).map(|n| format!("{n}\n").len()).sum::<usize>());
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn of_two_clusters_the_free_one_gets_the_job() {
    let (alpha, beta) = (Testbed::new(2, MPI), Testbed::new(2, MPI));
    beta.write("cluster.token", alpha.gleaner("cluster add beta").text());
    beta.write(
        "scavenger.toml",
        beta.read("scavenger.toml").replace(&beta.address, &alpha.address),
    );
    let _scavengers = [alpha.start_scavenger(), beta.start_scavenger()];
    for (busy, free) in [(&alpha, "beta"), (&beta, "alpha")] {
        let owner = busy.owner_submits(1, false);
        wait_for("the estimates", || {
            let table = alpha.ask("mpi estimate -n 4 --time 1min");
            let is_later = table[1]["starts_in"].as_str().is_some_and(|it| it.contains("min"));
            (table[0]["cluster"] == free && table[0]["starts_in"] == "0s" && is_later).then_some(())
        });
        let job = submit(&alpha, "-n 4 --time 1min --launcher srun", &["true"]);
        assert_eq!(alpha.finish(job)[0]["clusters"], json!([free]));
        busy.owner_cancels(&owner);
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_program_that_exits_0_when_slurm_stops_it_has_not_finished() {
    let bed = Testbed::new(1, MPI);
    let _scavenger = bed.start_scavenger();
    let saves = "trap 'echo half >state; exit 0' TERM; echo up; while :; do sleep 0.1; done";
    let job = submit(&bed, "-n 1 --time 5min", &["bash", "-c", saves]);
    wait_until("its output", || bed.gleaner("logs 1").text().contains("up\n"));
    bed.slurm("scancel --user=grid");
    let row = &bed.finish(job)[0];
    assert!(
        row["reason"] == "the batch system stopped it" && row["outputs"][0]["path"] == "state",
        "{row}"
    );
    assert_eq!(events(&bed, job).last().unwrap(), "alpha failed");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn an_exported_variable_arrives_and_a_restore_spares_what_the_job_wrote() {
    let mut bed = Testbed::new(1, MPI);
    let _scavenger = bed.start_scavenger();
    bed.wait_for_polls(1);
    bed.gleaner("backup --data data backup").text();
    bed.write(
        "a.sh",
        "#!/bin/bash\n#SBATCH -t 5 --export=STEPS\necho ${STEPS:-10} >steps\nsleep 999\n",
    );
    wait_until("a cluster for it", || {
        bed.gleaner("mpi submit a.sh").env("STEPS", "5000").ran().code == Some(0)
    });
    let folder = bed.folder().join("state/mpi");
    let holds = |part: &str| {
        let is_it = |it: &PathBuf| it.ends_with("steps") && it.to_str().unwrap().contains(part);
        files_in(&folder)
            .into_iter()
            .filter(is_it)
            .any(|it| std::fs::read(it).is_ok_and(|it| it == b"5000\n"))
    };
    wait_until("the job's file", || holds("/work/"));
    bed.kill_server();
    std::fs::remove_dir_all(bed.path("data")).unwrap();
    std::fs::rename(bed.path("backup"), bed.path("data")).unwrap();
    bed.start_server();
    bed.confirm_tokens();
    wait_until("its folder to be set aside", || holds("/kept-"));
}
