use gleaner_protocol::jobs::{Columns, UnitResult};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::*;

/// Each row has the parameters `a` and `b`, and the field `e`.
fn sample(rows: impl IntoIterator<Item = [String; 3]>) -> Sample {
    let columns = Columns {
        params: vec!["a".into(), "b".into()],
        fields: vec!["e".into()],
        has_versions: false,
    };
    let mut sample = Sample::new(&columns, Choice::default()).unwrap();
    let blank = json!({
        "index": 0, "params": {}, "state": "done", "stdout": "", "stdout_truncated": false, "fields": {},
        "attempts": 1, "resumes": 0, "clusters": [], "cpu_seconds": 0, "usage": { "wall_seconds": 1 },
        "job_version": 1, "outputs": [], "failure_files": [],
    });
    let mut row: UnitResult = serde_json::from_str(&blank.to_string()).unwrap();
    for (index, [a, b, e]) in (0..).zip(rows) {
        row.index = UnitIndex(index);
        row.params = [("a".to_owned(), a), ("b".to_owned(), b)].into_iter().collect();
        row.fields.insert("e".into(), serde_json::value::to_raw_value(&e).unwrap());
        sample.offer(&row);
    }
    sample
}

fn plots(rows: &[[&str; 3]]) -> Vec<Plot> {
    sample(rows.iter().map(|row| row.map(String::from))).chosen_plots()
}

fn labels(axis: &Axis) -> String {
    Vec::from_iter(axis.ticks.iter().map(|tick| tick.label.as_str())).join(" ")
}

#[test]
fn a_sweep_gets_its_plots_and_each_mark_leads_to_its_rows() {
    let all = plots(&[
        ["1", "x", "10"],
        ["2", "x", "20"],
        ["2", "y", "1"],
        ["2", "y", "5"],
        ["1", "y", "NaN"],
    ]);
    let titles = Vec::from_iter(all.iter().map(|plot| plot.title.as_str()));
    assert_eq!(
        titles,
        ["e against a", "mean e over a and b", "units by e", "units by wall_seconds"]
    );
    let best = all[0].marks.iter().max_by(|a, b| a.y.total_cmp(&b.y)).unwrap();
    assert_eq!((&*best.title, &best.target), ("unit 2: a 2, e 1", &Target::Unit(UnitIndex(2))));
    assert_eq!((all[0].left_out, labels(&all[1].up)), (1, "x y".into()));
    let Mark { x, y, title, target, colour: shade, .. } = &all[1].marks[2];
    assert_eq!((*x, *y, &**title), (50.0, 0.0, "2 units: a 2, b y, mean e 3"));
    assert_eq!(*target, Target::Rows(["a=2", "b=y"].map(|it| it.parse().unwrap()).into()));
    assert_eq!((shade, &all[1].key), (&Some(colour(0.0)), &Some(["3".into(), "20".into()])));
}

#[test]
fn axes_have_round_labels_at_any_magnitude_and_go_by_decades_where_values_do() {
    let axis = |values: &[&str]| {
        let rows = Vec::from_iter(values.iter().map(|it| [*it, "", *it]));
        labels(&plots(&rows)[0].across)
    };
    assert_eq!(axis(&["0.1", "0.7"]), "0.2 0.4 0.6");
    assert_eq!(axis(&["-2e-20", "2e-20"]), "-2e-20 -1e-20 0 1e-20 2e-20");
    assert_eq!(axis(&["1e-5", "1e-4", "1e-3", "1e-2"]), "1e-5 0.0001 0.001 0.01");
    assert_eq!(axis(&["1", "2"]), "1 2");
    assert_eq!(axis(&["-76.40000001", "-76.40000003"]), "0 5e-9 1e-8 1.5e-8 2e-8");
}

#[test]
fn evenly_spread_whole_numbers_get_even_bars() {
    let all = sample((0..44).map(|it| [it, 0, it].map(|it| it.to_string()))).chosen_plots();
    assert!(
        all[1].marks.len() == 22 && all[1].marks.iter().all(|bar| bar.title.starts_with("2 units"))
    );
}

#[test]
fn a_large_grid_is_thinned_without_losing_a_parameter_s_values() {
    let sample = sample((0..140_000).map(|it| [it / 2, it % 2, it % 7].map(|it| it.to_string())));
    let all = sample.chosen_plots();
    assert!((68_000..72_000).contains(&sample.rows()), "{}", sample.rows());
    assert!(all[0].marks.len() < 500 && labels(&all[1].up) == "0 1");
}

#[test]
fn any_cells_give_marks_inside_the_frame() {
    let cells = [
        "0",
        "-0",
        "1",
        "-1",
        "0.1",
        "1e300",
        "-1e300",
        "1e308",
        "5e-324",
        "1e-300",
        "inf",
        "NaN",
        "",
        "word",
        "9007199254740993",
        "9007199254740995",
        "1.0000000000000002",
        "999999999999999",
        "-999999999999999",
    ];
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..3000 {
        let count = random.random_range(0..5);
        let rows =
            Vec::from_iter((0..count).map(|_| [0; 3].map(|_| *cells.choose(&mut random).unwrap())));
        for plot in plots(&rows) {
            let marks = plot.marks.iter().flat_map(|mark| [mark.x, mark.y]);
            let ticks = plot.across.ticks.iter().chain(&plot.up.ticks).map(|tick| tick.place);
            assert!(marks.chain(ticks).all(|place| (-0.01..=100.01).contains(&place)), "{rows:?}");
        }
    }
}
