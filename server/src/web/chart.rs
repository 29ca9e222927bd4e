//! Stacked charts over time, as outlines in a square of 100 by 100.

use std::fmt::Write;

use gleaner_protocol::outlook::{Booking, PastLoad};

use super::show;
use crate::rules::loads;

const COLUMNS: i64 = 240;
const TIME_TICKS: i64 = 4;
const DAY: i64 = 24 * 3600;
const LAYERS: [(&str, &str); 5] = [
    ("owner", "Owners"),
    ("mpi", "MPI jobs through Gleaner"),
    ("placeholder", "Gleaner"),
    ("idle", "Free"),
    ("unavailable", "Unavailable"),
];

pub struct Chart {
    pub layers: Vec<Layer>,
    pub line: Option<Line>,
    /// Labels from the top down.
    pub scale: Vec<String>,
    /// Unix times from left to right, and how exactly to name them.
    pub ticks: Vec<i64>,
    pub precision: &'static str,
}

pub struct Layer {
    pub kind: &'static str,
    pub label: String,
    /// From the bottom to this layer's top, so they are drawn last to first.
    pub outline: String,
}

pub struct Line {
    pub label: &'static str,
    pub path: String,
    /// Empty if it goes by the chart's own.
    pub scale: Vec<String>,
}

/// A step for each value, broken where one is missing. A filled run is closed along the bottom.
fn steps(values: &[Option<f64>], top: f64, is_filled: bool) -> String {
    let (mut path, mut place) = (String::new(), 0);
    let across = |place: usize| 100.0 * place as f64 / values.len() as f64;
    let mut is_open = false;
    for run in values.chunk_by(|one, next| one == next) {
        let (left, right) = (across(place), across(place + run.len()));
        place += run.len();
        let height = run[0].map(|value| 100.0 - 100.0 * value / top);
        let _ = match (height, std::mem::replace(&mut is_open, height.is_some())) {
            (Some(y), true) => write!(path, "V{y:.1}H{right:.2}"),
            (Some(y), false) if is_filled => write!(path, "M{left:.2} 100V{y:.1}H{right:.2}"),
            (Some(y), false) => write!(path, "M{left:.2} {y:.1}H{right:.2}"),
            (None, true) if is_filled => write!(path, "V100"),
            (None, _) => Ok(()),
        };
    }
    path + if is_open && is_filled { "V100" } else { "" }
}

fn scale(top: f64, like: f64) -> Vec<String> {
    let parts = [4, 3, 5, 2].into_iter().find(|&parts| like % f64::from(parts) == 0.0).unwrap_or(1);
    (0..=parts)
        .rev()
        .map(|part| show::count((top * f64::from(part) / f64::from(parts)).round()))
        .collect()
}

impl Chart {
    /// Each column has a value for each of `names`.
    fn stacked<const N: usize>(
        names: [(&'static str, String); N],
        columns: &[Option<[f64; N]>],
        [from, until]: [i64; 2],
    ) -> (Self, f64) {
        let top = columns.iter().flatten().map(|it| it.iter().sum()).fold(1.0, f64::max).round();
        let layer = |(place, (kind, label)): (usize, _)| {
            let sums = columns.iter().map(|column| Some(column.as_ref()?[..=place].iter().sum()));
            Layer { kind, label, outline: steps(&Vec::from_iter(sums), top, true) }
        };
        let chart = Self {
            layers: names.into_iter().enumerate().map(layer).collect(),
            line: None,
            scale: scale(top, top),
            ticks: (0..=TIME_TICKS).map(|tick| from + (until - from) * tick / TIME_TICKS).collect(),
            precision: match until - from {
                ..600 => "second",
                length if length < 4 * DAY => "minute",
                _ => "day",
            },
        };
        (chart, top)
    }

    /// Absent if nothing is known of the period. It begins no earlier than what is known.
    pub fn of_loads(loads: &[PastLoad], from: i64, until: i64) -> Option<Self> {
        let (from, whole) = (from.max(loads.first()?.at), loads::mean(loads, from, until)?);
        let step = (until - from) / COLUMNS + 1;
        let (from, count) = (from / step * step, (until - 1) / step - from / step + 1);
        let means = loads::columns(loads, from, step, count);
        let cores = |load: &PastLoad| {
            [load.owner - load.mpi, load.mpi, load.placeholder, load.idle, load.unavailable]
        };
        let share = |layer: usize| {
            100.0 * cores(&whole)[layer] / cores(&whole).iter().sum::<f64>().max(1.0)
        };
        let names =
            std::array::from_fn(|at| (LAYERS[at].0, format!("{} {:.0}%", LAYERS[at].1, share(at))));
        let columns = Vec::from_iter(means.iter().map(|load| load.as_ref().map(cores)));
        let (mut chart, top) = Self::stacked(names, &columns, [from, from + count * step]);
        chart.layers.retain(|layer| layer.kind != "mpi" || whole.mpi > 0.0);

        let is_listed = whole.waiting_cores.is_some();
        let demand =
            |load: &PastLoad| if is_listed { load.waiting_cores } else { Some(load.waiting_jobs) };
        let waiting = Vec::from_iter(means.iter().map(|load| demand(load.as_ref()?)));
        let most = waiting.iter().flatten().copied().fold(1.0, f64::max);
        let unit = if is_listed { top } else { (chart.scale.len() - 1) as f64 };
        let line_top = (most / unit).ceil() * unit;
        let line = Line {
            label: if is_listed { "Cores that owners wait for" } else { "Owners' waiting jobs" },
            path: steps(&waiting, line_top, false),
            scale: if is_listed && line_top == top { Vec::new() } else { scale(line_top, top) },
        };
        Some(Self { line: Some(line), ..chart })
    }

    /// The schedule from a poll on, on a cluster with so many cores. Absent if it is empty.
    pub fn of_schedule(bookings: &[Booking], cores: f64, polled_at: i64) -> Option<Self> {
        let last = bookings
            .iter()
            .map(|it| it.ends_in.unwrap_or(it.starts_in).seconds())
            .reduce(f64::max)?;
        let length = (last * 1.1).clamp(10.0, 14.0 * DAY as f64);
        let column = |place: i64| {
            let time = length * (place as f64 + 0.5) / COLUMNS as f64;
            let holds = |it: &&Booking| {
                it.starts_in.seconds() <= time && it.ends_in.is_none_or(|end| time < end.seconds())
            };
            let [running, waiting] = [false, true].map(|waits| {
                bookings
                    .iter()
                    .filter(holds)
                    .filter(|it| it.job.is_some() == waits)
                    .map(|it| it.cores as f64)
                    .sum()
            });
            Some([running, waiting, f64::max(0.0, cores - running - waiting)])
        };
        let names =
            [("owner", "Running now"), ("booked", "Waiting now"), ("idle", "Open to Gleaner")];
        let columns = Vec::from_iter((0..COLUMNS).map(column));
        Some(
            Self::stacked(
                names.map(|(kind, label)| (kind, label.into())),
                &columns,
                [polled_at, polled_at + length as i64],
            )
            .0,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_leaves_a_gap_and_great_demand_gets_its_own_scale() {
        let load = |at, owner, waiting| PastLoad {
            at,
            until: at + 1,
            owner,
            placeholder: 8.0 - owner,
            waiting_cores: Some(waiting),
            ..PastLoad::default()
        };
        let chart =
            Chart::of_loads(&[load(10, 4.0, 0.0), load(11, 8.0, 12.0), load(13, 0.0, 0.0)], 0, 14)
                .unwrap();
        assert_eq!(
            chart.layers[0].outline,
            "M0.00 100V50.0H25.00V0.0H50.00V100M75.00 100V100.0H100.00V100"
        );
        assert_eq!(chart.layers[1].label, "Gleaner 50%");
        assert_eq!(
            (chart.ticks[0], &chart.scale[0], &chart.line.unwrap().scale[0]),
            (10, &"8".into(), &"16".into())
        );
    }
}
