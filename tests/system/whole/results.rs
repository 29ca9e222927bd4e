//! What comes back from a unit that has ended.

use super::run;
use crate::support::{Grid, Home, Run, files_in};

fn files(home: &Home, folder: &str) -> String {
    let folder = home.path(folder);
    let names = files_in(&folder)
        .into_iter()
        .map(|it| it.strip_prefix(&folder).unwrap().display().to_string());
    let mut names = Vec::from_iter(names);
    names.sort();
    names.join(" ")
}

#[test]
fn standard_output_is_a_file_whenever_the_column_is_not_all_of_it() {
    let home = Home::new();
    let script = r"case $1 in
        1) echo short ;;
        2) seq 400000 ;;
        3) printf '\377\0\n' ;;
        4) [[ -e state ]] || { echo before; touch state; exit 75; }; echo after ;;
        5) printf '\377'; echo own >stdout ;;
        esac; touch out";
    home.job("1-5", script, "outputs = ['*out']\ncheckpoint.files = ['state']");
    run(&home, 0);
    assert_eq!(files(&home, "results/1"), "out");
    assert!(home.read("results/2/stdout").lines().eq((1..=400_000).map(|it| it.to_string())));
    assert_eq!(std::fs::read(home.path("results/3/stdout")).unwrap(), b"\xff\0\n");
    assert_eq!(home.read("results/4/stdout"), "before\nafter\n");
    assert!(home.read("results/results.csv").contains("\n4,done,,0,after,false,2,1,"));
    assert_eq!(
        (&*files(&home, "results/5"), &*home.read("results/5/stdout")),
        ("out stdout stdout.1", "own\n")
    );
}

#[test]
fn stop_when_sees_the_middle_of_a_long_output_and_what_came_before_a_resume() {
    let scripts = [
        "seq 200000; (($1 == 2)) && echo FOUND; seq 200000",
        "[[ -e state ]] || { (($1 == 2)) && echo FOUND; touch state; exit 75; }",
    ];
    for script in scripts {
        let home = Home::new();
        home.job("1-3", script, "stop_when.stdout = '^FOUND$'\ncheckpoint.files = ['state']");
        assert_eq!(
            home.gleaner("run job.toml --cores 1 --json").json()["stopped_by"],
            2,
            "{script}"
        );
    }
}

#[test]
fn a_file_that_came_with_the_job_is_a_result_only_if_the_unit_wrote_it() {
    let home = Home::new();
    let script = "case $1 in\n\
                  1) echo old >answer ;;\n\
                  2) chmod +x answer; [[ -e state ]] || { touch state; exit 75; } ;;\n\
                  esac; echo new >a.txt; ln -s nowhere b.txt";
    let keys = "files = ['answer', 'given.txt']\noutputs = ['answer', '*.txt']\nretries = 0\n\
                checkpoint.files = ['state']";
    home.job("1-3", script, keys);
    ["answer", "given.txt"].iter().for_each(|name| drop(home.write(name, "old\n")));
    run(&home, 1);
    assert_eq!(files(&home, "results/1"), "a.txt answer");
    assert_eq!(
        home.read("results/results.csv").matches(r#"""answer"" was not written"#).count(),
        2
    );
}

#[test]
fn outputs_that_match_nothing_bring_back_all_that_was_written() {
    let home = Home::new();
    let script = "mkdir out; touch out/table.csv scratch log; (($1 == 1)) || touch a.csv";
    home.job("1-2", script, "files = ['given']\noutputs = ['log', '*.csv']");
    home.write("given", "");
    assert!(run(&home, 0).contains(r#"warning: unit 1 wrote no file that matches "*.csv""#));
    assert_eq!(
        [files(&home, "results/1"), files(&home, "results/2")],
        ["log out/table.csv scratch", "a.csv log"]
    );
}

#[test]
fn what_comes_back_instead_of_outputs_is_never_taken_for_more_than_it_is() {
    let home = Home::new();
    let script = "mkdir -p out; echo $GLEANER_RESUMED | tee -a state >>table; (($GLEANER_RESUMED)) || exit 75";
    home.job("1", script, "outputs = ['out']\ncheckpoint.files = ['state']");
    run(&home, 0);
    assert_eq!(files(&home, "results/1"), "last-attempt/table state");
}

#[test]
fn neither_a_link_to_nothing_nor_a_file_of_the_job_says_that_a_unit_is_done() {
    let home = Home::new();
    let script =
        "ln -sf run/x final.link; echo >>state; (($(wc -l <state) < 3)) || touch final.real";
    home.job(
        "1",
        script,
        "files = ['final.old']\ndone_when.file = 'final.*'\ncheckpoint.files = ['state']",
    );
    home.write("final.old", "");
    run(&home, 0);
    assert!(home.read("results/results.csv").contains("\n1,done,,0,,false,3,2,"));
}

#[test]
fn a_child_that_is_still_at_work_finishes_or_fails_its_unit() {
    let home = Home::new();
    let script = "touch out; case $1 in\n\
                  1) { sleep 3; echo late >out; } & ;;\n\
                  2) while :; do echo more >>out; sleep 0.2; done & ;;\n\
                  3) sleep 999 >>out & ;;\n\
                  4) sleep 999 >log & ;;\n\
                  5) mkfifo idle; { read -t 5 <>idle; echo late >out; } & ;;\n\
                  esac";
    home.job("1-5", script, "outputs = ['out']\nretries = 0");
    let said = home.gleaner("run job.toml --cores 5").ran().stderr;
    assert!(
        said.contains("3 of 5 units done, 2 failed") && said.contains("still at work"),
        "{said}"
    );
    assert!(
        home.read("results/1/out") + &home.read("results/5/out") == "late\nlate\n"
            && home.path("results/4/out").exists()
    );
}

#[test]
fn a_failed_units_files_can_be_had_apart_from_the_results_until_it_is_done() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = "echo why >log; echo more >notes; truncate -s 100M core; [[ -e $TEST/mended ]]";
    let job = grid.submit("1", script, "outputs = ['log']\nretries = 1");
    assert_eq!(grid.finish(job)[0]["outputs"], serde_json::json!([]));
    grid.gleaner("results 1 --out got").text();
    assert_eq!(
        (&*files(&grid, "got/failed/1"), &*grid.read("got/failed/1/log")),
        ("log notes", "why\n")
    );

    grid.write("mended", "");
    grid.gleaner("retry 1").text();
    let row = &grid.finish(job)[0];
    assert!(
        row["failure_files"] == serde_json::json!([]) && row["outputs"][0]["path"] == "log",
        "{row}"
    );
}

#[test]
fn a_cleaner_of_old_files_neither_wants_nor_spoils_the_cache() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    grid.write("inputs/a", "1");
    grid.write("inputs/b", "2");
    let seen =
        || grid.finish(grid.submit("1", "cat inputs/*", "files = ['inputs']"))[0]["stdout"].clone();
    assert_eq!(seen(), "12");
    let mut cached = files_in(&grid.path("scratch"));
    let age = |file: &std::path::PathBuf| file.metadata().ok()?.modified().ok()?.elapsed().ok();
    assert!(cached.iter().filter_map(age).all(|age| age.as_secs() < 3600));
    cached.retain(|file| file.ends_with("inputs/a"));
    assert!(cached.iter().filter(|file| std::fs::remove_file(file).is_ok()).count() > 0);
    assert_eq!(seen(), "12");
}
