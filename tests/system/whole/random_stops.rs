//! A seeded program does random things to its files and its output, and is stopped at random.

use nix::sys::signal::Signal;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::{Grid, Run, wait_until};

const UNITS: u64 = 8;
const STEPS: usize = 45;
const NAMES: [&str; 9] = ["a", "b", "c", "given", "in", "in/1", "in/2", "c/d", "c/d/e f"];

/// A stop takes effect between two steps. The step's own `stop` is taken only once.
const PROGRAM: &str = r#"trap 'asked=1' TERM
mapfile -t steps <"steps-$1"
for ((n = $(cat step 2>/dev/null || echo 0); n < ${#steps[@]}; n++)); do
    (trap '' TERM; cd w && eval "${steps[n]#* }"; sleep 0.012) 2>/dev/null
    echo $((n + 1)) >step
    [[ $asked ]] && exit 75
    [[ $STOPS ]] && (set -C; : >"$TEST/stopped-$1-$n") 2>/dev/null && case ${steps[n]%% *} in
        again) exit 75 ;;
        fail) exit 1 ;;
        vanish) kill -KILL $PPID $$ ;;
    esac
done
{
    find w -printf '%p %y %m %n %l\n' | sed "s|$PWD|HERE|" | sort
    find w -type f -exec cksum {} + | sort
    find w -type f -printf '%T@ %p\n' | sort -n | cut -d ' ' -f 2-
} >tree"#;

fn step(random: &mut StdRng) -> String {
    let [a, b] = [(); 2].map(|()| format!("'{}'", NAMES.choose(random).unwrap()));
    let (number, size) = (random.random_range(0..1000), random.random_range(1..9_000_000));
    let deed = match random.random_range(0..18) {
        0 | 1 => format!("echo {number} >{a}"),
        2 => format!("echo {number} >>{a}"),
        3 => format!("seq {number} 2000000 | head -c {size} >>{a}"),
        4 => format!("[[ -f {a} ]] && truncate -s {size} {a}"),
        5 => format!("rm -rf {a}"),
        6 | 7 => format!("mkdir -p {a}"),
        8 => format!("mv -T {a} {b}"),
        9 => format!("ln -sfnT {b} {a}"),
        10 => format!("ln -sfnT \"$PWD\"/{b} {a}"),
        11 => format!("ln -T {a} {b}"),
        12 => format!("chmod 7{:02o} {a}", number % 64),
        13 => format!("touch -c {a}"),
        14 => format!("cp -pT {a} {b}"),
        15 => format!("printf 'step {number} \\377'"),
        16 => format!("seq {}", size / 40),
        _ => "ls".to_owned(),
    };
    let stop = match random.random_range(0..25) {
        0..5 => "again",
        5 => "fail",
        6 => "vanish",
        _ => "on",
    };
    format!("{stop} {deed}\n")
}

#[test]
fn a_program_that_is_stopped_at_random_ends_as_one_that_never_was() {
    let (grid, mut random) = (Grid::new(), StdRng::seed_from_u64(16));
    for unit in 1..=UNITS {
        grid.write(
            &format!("steps-{unit}"),
            String::from_iter((0..STEPS).map(|_| step(&mut random))),
        );
    }
    ["given", "in/1", "in/2", "in/3"]
        .iter()
        .for_each(|it| drop(grid.write(&format!("w/{it}"), it)));
    let keys = "files = ['w', 'steps-*']\noutputs = ['tree']\nretries = 20\n\
                checkpoint = { files = ['w', 'step'], copy_every = '1h' }";
    let submit = |more| grid.submit(&format!("1-{UNITS}"), PROGRAM, &format!("{keys}\n{more}"));

    let stopped = submit("env.STOPS = 'yes'");
    for _ in 0..3 {
        let (mut worker, more) = (grid.worker(3), random.random_range(3..12));
        let enough = grid.attempts(stopped).len() + more;
        wait_until("attempts", || grid.attempts(stopped).len() >= enough || grid.is_over(stopped));
        worker.signal(Signal::SIGTERM);
        worker.ended();
    }
    let (_worker, plain) = (grid.worker(3), submit(""));
    let [stopped, plain] = [stopped, plain].map(|job| {
        let rows = grid.finish(job);
        grid.gleaner(&format!("results {job} --out {job}")).text();
        let whole = |row: &serde_json::Value| {
            let folder = grid.path(&format!("{job}/{}", row["index"]));
            assert_eq!(row["state"], "done", "{}", row["reason"]);
            let stdout = match row["stdout_file"].as_str() {
                Some(file) => std::fs::read(folder.join(file)).unwrap(),
                None => row["stdout"].as_str().unwrap().into(),
            };
            let tree = std::fs::read_to_string(folder.join("tree")).unwrap();
            (tree, stdout, row["resumes"].as_u64().unwrap())
        };
        Vec::from_iter(rows.iter().map(whole))
    });
    for (unit, (stopped, plain)) in (1..).zip(stopped.iter().zip(&plain)) {
        assert!(stopped.2 > 0 && plain.2 == 0);
        assert_eq!(stopped.0, plain.0, "unit {unit}:\n{}", grid.read(&format!("steps-{unit}")));
        assert!(stopped.1 == plain.1, "the output of unit {unit} differs");
    }
}
