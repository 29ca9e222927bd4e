//! Inputs that pass from one unit to the next with no copy.

use std::collections::HashSet;

use gleaner_workunits::Digest;

use crate::support::{Grid, Process, Run};

/// `/tmp` may be a tmpfs, where each unit gets a copy.
fn worker_on_a_disk(grid: &Grid) -> (Process, tempfile::TempDir) {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    (grid.gleaner("worker --cores 1 --scratch").arg(scratch.path()).start(), scratch)
}

fn printed(grid: &Grid, job: u64) -> Vec<String> {
    grid.finish(job).iter().map(|row| row["stdout"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn an_input_that_stays_unchanged_is_not_copied_again() {
    let grid = Grid::new();
    let _worker = worker_on_a_disk(&grid);
    grid.write("in/large", vec![7; 2 << 20]);
    grid.write("t.csv", format!("name\n{}", "in/large\n".repeat(40)));
    for files in ["in", "{name}"] {
        let job = format!("command = ['stat', '-c', '%i %w', '{{name}}']\nfiles = ['{files}']");
        let job = crate::jobs::submit(&grid, &format!("{job}\nsplit.table = 't.csv'"));
        let copies = HashSet::<_>::from_iter(printed(&grid, job));
        assert!(copies.len() < 20, "{copies:?}");
    }
}

#[test]
fn whatever_a_unit_does_to_its_input_the_next_gets_the_original() {
    let (grid, content) = (Grid::new(), vec![7; 2 << 20]);
    let _worker = worker_on_a_disk(&grid);
    grid.write("in/large", &content);
    let mapped =
        "import mmap; f = open('in/large', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = m[0] + 1";
    let script = format!(
        r#"stat -c %a in/large; sha256sum in/large
        case $(($1 % 7)) in
        1) touch -r in/large time; printf x 1<>in/large; touch -r time in/large ;;
        2) chmod 700 in/large ;;
        3) python3 -c "{mapped}" ;;
        4) mv in $TEST/moved$1; ln -s $TEST/moved$1 in ;;
        5) ln in/large $TEST/linked$1; [[ ! -e $TEST/linked5 ]] || printf y 1<>$TEST/linked5 ;;
        6) rm in/large ;;
        esac; true"#
    );
    let seen =
        HashSet::<_>::from_iter(printed(&grid, grid.submit("1-28", &script, "files = ['in']")));
    assert_eq!(Vec::from_iter(seen), [format!("644\n{}  in/large\n", Digest::of(&content))]);
    assert!(grid.path("moved4/large").exists(), "what it has moved away is the user's");
}
