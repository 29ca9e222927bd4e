use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

fn job(command: &str, more: &str) -> Job {
    let mut job = Job::for_a_test(&format!("command = {command}\nsplit.table = 't'\n{more}"), 9);
    job.metadata.columns.params = vec!["x".into()];
    job
}

/// Each letter is a row.
fn pairs(old: (&Job, &str), new: (&Job, &str), files: &Files) -> Vec<(i64, i64, bool)> {
    let likeness = Likeness::new(old.0, new.0, files, false);
    let signatures = |(job, rows): (&Job, &str)| {
        let row = |letter: char| {
            Some(ListedUnit { values: [letter.into()].into_iter().collect(), file: None })
        };
        let sign = |(index, letter)| likeness.signature(job, UnitIndex(index), row(letter), &[]);
        Vec::from_iter((0..).zip(rows.chars()).map(sign))
    };
    let pairs = likeness.pair(signatures(old), signatures(new));
    pairs.into_iter().map(|pair| (pair.old.0, pair.new.0, pair.is_same)).collect()
}

#[test]
fn a_unit_is_the_same_if_it_computes_the_same() {
    let is_kept = |old: &Job, new: &Job| pairs((old, "a"), (new, "a"), &Files::default())[0].2;
    let old = job("['p', '{x}', '{cores:02}']", "env.A = '{gpus}'");
    let same = [
        job(
            "['p', '{x}', '{cores:02}']",
            "env.A = '{gpus}'\nneeds = { cores = 4, gpus = 1 }\nretries = 9",
        ),
        job("['p', 'a', '{cores:02}']", "env.A = '{gpus}'\nneeds.cores = 4\npriority = 1"),
    ];
    assert!(same.iter().all(|new| is_kept(&old, new)));
    let others = [
        job("['p', '{x}', '01']", "env.A = '{gpus}'"),
        job("['p', '{x}', '{cores:02}']", "env.B = '{gpus}'"),
        job("['p', '{x}', '{cores:02}']", ""),
        job("['p', '{x}', '{cores:02}']", "env.A = '{gpus}'\nkind = 'boinc-app'"),
    ];
    assert!(!others.iter().any(|new| is_kept(&old, new)));
}

#[test]
fn a_row_that_has_moved_is_another_unit_only_where_the_index_is_known() {
    let moved = |job: &Job, files: &Files| pairs((job, "abb"), (job, "cba"), files);
    let plain = job("['p', '{x}']", "");
    assert_eq!(moved(&plain, &Files::default()), [(0, 2, true), (1, 1, true)]);
    let in_a_file = Files { with_the_index: "p".parse().ok(), ..Files::default() };
    assert_eq!(moved(&plain, &in_a_file), [(0, 2, false), (1, 1, true)]);
    for seeded in [job("['p', '{index:03}']", ""), job("['sh', '-c', 'p $GLEANER_INDEX']", "")] {
        assert_eq!(moved(&seeded, &Files::default()), [(0, 2, false), (1, 1, true)]);
    }
}

#[test]
fn as_many_rows_as_possible_pair_off_and_none_twice() {
    let (job, mut random) = (job("['p', '{x}']", ""), StdRng::seed_from_u64(20));
    for _ in 0..300 {
        let mut table = || {
            String::from_iter(
                (0..random.random_range(0..12)).map(|_| random.random_range('a'..'e')),
            )
        };
        let (old, new) = (table(), table());
        let pairs = pairs((&job, &old), (&job, &new), &Files::default());
        let most: usize =
            ('a'..'e').map(|it| old.matches(it).count().min(new.matches(it).count())).sum();
        let [olds, news]: [BTreeSet<i64>; 2] =
            [pairs.iter().map(|it| it.0).collect(), pairs.iter().map(|it| it.1).collect()];
        assert_eq!([pairs.len(), olds.len(), news.len()], [most; 3], "{old} {new}");
        assert!(
            pairs.iter().all(|&(a, b, _)| old.as_bytes()[a as usize] == new.as_bytes()[b as usize])
        );
    }
}

#[test]
fn a_unit_is_found_in_a_grid_of_any_size() {
    let job = Job::for_a_test(
        "command = ['p']\nsplit.grid = { a = '1-1000000', b = ['x', 'y'] }",
        2_000_000,
    );
    let params = Params::from_iter([("b".into(), "y".into()), ("a".into(), "900000".into())]);
    let found = finder(&job)(UnitIndex(7), &params);
    assert_eq!(job.spec.split.computed(&[], found[1]), params);
}
