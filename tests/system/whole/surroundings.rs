//! What a unit sees of the world.

use std::process::Command;

use super::run;
use crate::support::{Home, Run};

#[test]
fn each_unit_has_its_own_temporary_folder_and_as_many_threads_as_cores() {
    let home = Home::new();
    let script = "echo $1 >$TMPDIR/fort.10; touch $TEST/wrote$1\n\
                  until [[ -e $TEST/wrote1 && -e $TEST/wrote2 ]]; do sleep 0.05; done\n\
                  echo $(<$TMPDIR/fort.10) $(nproc) ${MKL_NUM_THREADS:-follows} $RAYON_NUM_THREADS";
    home.job("1-2", script, "needs.cores = 3\nenv.RAYON_NUM_THREADS = '7'");
    let mut run = home.gleaner("run job.toml --cores 6");
    run.envs([("OMP_NUM_THREADS", "64"), ("MKL_NUM_THREADS", "64")]).text();
    let table = home.read("results/results.csv");
    assert!(
        table.contains("\n1,done,,0,1 3 follows 7,")
            && table.contains("\n2,done,,0,2 3 follows 7,"),
        "{table}"
    );
}

#[test]
fn srun_runs_within_the_unit_whatever_its_path() {
    let home = Home::new();
    home.write("bin/srun", "#!/bin/sh\necho submitted");
    Command::new("chmod").arg("+x").arg(home.path("bin/srun")).text();
    let keys = format!("env.PATH = '{}:/usr/bin:/bin'\nretries = 0", home.path("bin").display());
    home.job("1-2", "srun -n $1 echo here", &keys);
    assert!(run(&home, 1).contains("srun: -n 2 asks for more than one"));
    assert!(home.read("results/results.csv").contains("\n1,done,,0,here,"));
}

#[test]
fn it_runs_under_a_library_that_takes_memory_from_the_c_library() {
    let home = Home::new();
    let source = "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <stdlib.h>\n\
                  __attribute__((constructor)) static void begin(void) {\n\
                  void *(*take)(size_t) = dlsym(RTLD_NEXT, \"malloc\"); free(realloc(take(64), 4096)); }";
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-fno-builtin", "-o"]).arg(home.path("site.so"));
    compiler.arg(home.write("site.c", source)).arg("-ldl").text();
    home.job("1", "true", "");
    home.gleaner("run job.toml").env("LD_PRELOAD", home.path("site.so")).text();
}

#[test]
fn a_dry_run_shows_the_values_that_reach_a_unit_only_as_variables() {
    let home = Home::new();
    home.write("t.csv", "organ,dose,seed\nleft lung,0.25,7\n");
    home.write(
        "job.toml",
        "command = ['echo', '{seed}']\nenv.DOSE = '{dose}'\nsplit.table = 't.csv'",
    );
    let shown = home.gleaner("submit job.toml --dry-run").text();
    assert_eq!(shown, "DOSE=0.25 GLEANER_PARAM_ORGAN='left lung' echo 7\n1 unit\n");
}
