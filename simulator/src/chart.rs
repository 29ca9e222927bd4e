//! A replay as one web page, with its load over time.

use std::fmt::Write;

use askama::Template;

use crate::figures::{Level, Tally};

const DAY: f64 = 24.0 * 3600.0;

#[derive(Template)]
#[template(path = "replay.html")]
struct Page<'a> {
    title: &'a str,
    rows: &'a [[String; 2]],
    processors: u32,
    most_waiting: u64,
    /// Outlines in a square of 100 by 100.
    owned: String,
    in_use: String,
    waiting: String,
    /// Labels at even steps of time.
    ticks: Vec<String>,
}

/// `rows` are the lines of the report, each a label and a text.
pub fn page(title: &str, rows: &[[String; 2]], processors: u32, tally: &Tally) -> String {
    let means = |part: fn(&Level) -> u64| -> Vec<f64> {
        let starts = tally.window.clone().step_by(tally.stretch as usize);
        let lengths = starts.map(|start| tally.stretch.min(tally.window.end - start));
        tally.load.iter().zip(lengths).map(|(sum, time)| part(sum) as f64 / time as f64).collect()
    };
    let waiting = means(|level| level.waiting);
    let most_waiting = waiting.iter().copied().fold(1.0, f64::max).ceil();
    let days = (tally.window.end - tally.window.start) as f64 / DAY;
    let (length, unit) = if days < 4.0 { (days * 24.0, "hour") } else { (days, "day") };
    let page = Page {
        title,
        rows,
        processors,
        most_waiting: most_waiting as u64,
        owned: outline(&means(|level| level.owned), processors.into()),
        in_use: outline(&means(|level| level.owned + level.gleaned), processors.into()),
        waiting: outline(&waiting, most_waiting),
        ticks: (0..=4)
            .map(|tick| format!("{unit} {:.1}", length * f64::from(tick) / 4.0))
            .collect(),
    };
    page.to_string()
}

/// An SVG path around the area under a step for each value.
fn outline(values: &[f64], top: f64) -> String {
    let mut path = "M0 100".to_owned();
    for (step, value) in (1..).zip(values) {
        let (height, right) = (100.0 * value / top, 100.0 * f64::from(step) / values.len() as f64);
        let _ = write!(path, "V{:.2}H{right:.2}", 100.0 - height);
    }
    path + "V100Z"
}
