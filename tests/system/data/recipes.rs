//! The manual's recipes, from its own text.

use std::process::Command;

use nix::sys::signal::Signal;

use super::tree;
use crate::jobs::examples::run as shell;
use crate::support::{Home, Run, files_in, wait_until};

/// Each file is the block that its name leads into.
fn home_with(files: &[&str]) -> Home {
    let (home, manual) = (Home::new(), include_str!("../../../docs/recipes.md"));
    for name in files {
        let (_, rest) = manual.split_once(&format!("`{name}`:\n\n```")).unwrap();
        home.write(name, rest.split_once('\n').unwrap().1.split_once("```").unwrap().0);
    }
    home
}

/// Interrupts a run once it has written a file that ends so, and then finishes it.
fn run_in_two_parts(home: &Home, job: &str, file: &str) {
    let line = format!("run {job} --cores 1 --scratch scratch");
    let mut first = home.gleaner(&line).stderr(home.log("run")).start();
    let is_begun =
        |it: &std::path::PathBuf| it.ends_with(file) && it.metadata().is_ok_and(|it| it.len() > 0);
    wait_until("some work", || files_in(&home.path("scratch")).iter().any(is_begun));
    first.signal(Signal::SIGINT);
    first.ended();
    home.gleaner(&line).text();
    assert_eq!(home.gleaner("results results --json").json()[0]["resumes"], 1);
}

#[test]
#[ignore = "needs GNU parallel: use tests/run"]
fn scripts_and_lines_leave_what_their_own_tools_do() {
    let (home, other) = (home_with(&["fold.sh", "lines.toml", "pack.toml"]), Home::new());
    for index in 1..=6 {
        home.write(&format!("samples/{index}.txt"), format!("b\n{index}\n"));
    }
    home.write(
        "commands.txt",
        "wc -l samples/1.txt >made/a\n\nfor i in 1 2; do echo \"$i {}\"; done >made/b\n",
    );
    shell(&home, &format!("mkdir made packed; cp -a . {:?}", other.root())).text();
    let parallel =
        "parallel <commands.txt && parallel 'gzip -c {} > packed/{/.}.gz' ::: samples/*.txt";
    shell(&other, parallel).env("HOME", other.root()).text();
    for job in ["fold.sh", "lines.toml", "pack.toml"] {
        home.gleaner(&format!("run {job} --out {job}-results")).text();
    }
    for folder in ["made", "packed"] {
        Command::new("diff").arg("-r").args([home.path(folder), other.path(folder)]).text();
    }
    assert_eq!(
        [home.read("folds/6.txt"), home.read("logs/fold-6.out")],
        ["6\nb\n", "fold 6 is done\n"]
    );
}

#[test]
#[ignore = "needs GROMACS: use tests/run"]
fn gromacs_continues_with_each_frame_once() {
    let home = home_with(&["md.toml"]);
    let includes = "#include \"oplsaa.ff/forcefield.itp\"\n#include \"oplsaa.ff/spce.itp\"";
    home.write("topol.top", format!("{includes}\n[ system ]\nwater\n[ molecules ]\nSOL 216\n"));
    home.write(
        "grompp.mdp",
        "nsteps = 20000\nnstxout-compressed = 100\nrvdw = 0.7\nrcoulomb = 0.7\n",
    );
    shell(&home, "mkdir runs && gmx grompp -c /usr/share/gromacs/top/spc216.gro -o runs/water.tpr")
        .text();
    run_in_two_parts(&home, "md.toml", "md.xtc");
    let frames =
        shell(&home, "gmx dump -f results/0/md.xtc | grep -o 'step= *[0-9]*' | tr -dc '0-9\n'")
            .text();
    assert_eq!(frames, String::from_iter((0..=200).map(|frame| format!("{}\n", frame * 100))));
}

#[test]
#[ignore = "needs LAMMPS: use tests/run"]
fn lammps_continues_with_each_frame_once() {
    let home = home_with(&["melt.lmp", "start.lmp", "melt.toml"]);
    // Between two saves.
    run_in_two_parts(&home, "melt.toml", "000000700.dump");
    let dump = home.read("results/1/melt.dump");
    let steps = dump
        .split("ITEM: TIMESTEP\n")
        .skip(1)
        .map(|frame| (frame.lines().next().unwrap().to_owned(), frame.lines().count()));
    assert_eq!(
        Vec::from_iter(steps),
        Vec::from_iter((0..=50).map(|it| ((it * 100).to_string(), 8 + 864)))
    );
}

#[test]
#[ignore = "needs BLAST: use tests/run"]
fn blast_finds_each_query_in_the_shared_database() {
    let home = home_with(&["blast.toml"]);
    let protein = |seed: usize| {
        String::from_iter(
            (1..90).map(|at| &"ACDEFGHIKLMNPQRSTVWY"[(at * at * seed + at) % 97 % 20..][..1]),
        )
    };
    home.write(
        "proteins.fa",
        String::from_iter((1..=9).map(|seed| format!(">p{seed}\n{}\n", protein(seed)))),
    );
    [3, 7].iter().for_each(|&seed| {
        drop(home.write(&format!("queries/q{seed}.fa"), format!(">q\n{}\n", protein(seed))))
    });
    home.write("samples.csv", "query\nqueries/q3.fa\nqueries/q7.fa\n");
    // BLAST would otherwise report its use to its makers.
    shell(
        &home,
        "BLAST_USAGE_REPORT=false makeblastdb -in proteins.fa -dbtype prot -out db/proteins",
    )
    .text();
    home.gleaner("run blast.toml").env("BLAST_USAGE_REPORT", "false").text();
    home.gleaner("results results --out hits --flat").text();
    let hits = tree(&home.path("hits"));
    assert!(
        hits["q3.tsv"].starts_with("q\tp3\t100.000")
            && hits["q7.tsv"].starts_with("q\tp7\t100.000"),
        "{hits:?}"
    );
}
