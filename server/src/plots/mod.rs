//! Pictures of a job's results, as marks in a square of 100 by 100. Nothing here does I/O.

mod sample;
mod scale;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};

use gleaner_protocol::table::Condition;
use gleaner_workunits::UnitIndex;
use plotters::style::colors::colormaps::ViridisRGB;

use self::sample::Series;
pub use self::sample::{Choice, Sample};
use self::scale::{Bands, Scale, Tick};

/// Beyond so many points, one stands for all in its square of this side.
const MOST_POINTS: usize = 2000;
const OVERLAP: f64 = 1.6;
const HEAT_BANDS: usize = 50;
const BARS: usize = 30;

pub struct Plot {
    pub kind: &'static str,
    pub title: String,
    pub across: Axis,
    pub up: Axis,
    pub marks: Vec<Mark>,
    /// What the first and the last colour stand for.
    pub key: Option<[String; 2]>,
    /// The rows that lack a value for it.
    pub left_out: usize,
}

pub struct Axis {
    pub label: String,
    pub ticks: Vec<Tick>,
}

/// A point, or with a size a rectangle from its top left corner.
pub struct Mark {
    pub x: f64,
    pub y: f64,
    pub size: Option<[f64; 2]>,
    pub colour: Option<String>,
    pub title: String,
    pub target: Target,
}

#[derive(Debug, PartialEq)]
pub enum Target {
    Unit(UnitIndex),
    Rows(Vec<Condition>),
}

/// `share` is from 0 to 1.
pub fn colour(share: f64) -> String {
    let shade = ViridisRGB::get_color(share.clamp(0.0, 1.0));
    format!("#{:02x}{:02x}{:02x}", shade.0, shade.1, shade.2)
}

/// The rows that have a value in each series.
fn rows<const N: usize>(units: &[UnitIndex], series: [&Series; N]) -> Vec<(UnitIndex, [f64; N])> {
    let values = series.map(Series::values);
    let whole = |(row, &unit): (usize, _)| {
        let cells = values.each_ref().map(|it| it[row]);
        cells.iter().all(|it| !it.is_nan()).then_some((unit, cells))
    };
    units.iter().enumerate().filter_map(whole).collect()
}

fn column<const N: usize>(rows: &[(UnitIndex, [f64; N])], place: usize) -> Vec<f64> {
    rows.iter().map(|row| row.1[place]).collect()
}

/// The rows in one bar or one square of a heat map.
struct Group<const N: usize> {
    first: UnitIndex,
    count: usize,
    bounds: [[f64; 2]; N],
    /// Of the last series.
    mean: f64,
}

impl<const N: usize> Group<N> {
    fn all<K: Ord>(
        rows: &[(UnitIndex, [f64; N])],
        key: impl Fn([f64; N]) -> K,
    ) -> BTreeMap<K, Self> {
        let mut groups = BTreeMap::new();
        for &(first, cells) in rows {
            let new = Self { first, count: 0, bounds: cells.map(|it| [it; 2]), mean: 0.0 };
            let group = groups.entry(key(cells)).or_insert(new);
            group.count += 1;
            group.mean += (cells[N - 1] - group.mean) / group.count as f64;
            for ([least, most], cell) in group.bounds.iter_mut().zip(cells) {
                (*least, *most) = (least.min(cell), most.max(cell));
            }
        }
        groups
    }

    /// `series` are those that it was grouped by.
    fn describe(&self, series: &[&Series]) -> (String, Target) {
        let spans = || series.iter().zip(self.bounds);
        let place = Vec::from_iter(spans().map(|(it, bounds)| it.in_words(bounds))).join(", ");
        match self.count {
            1 => (format!("unit {}: {place}", self.first), Target::Unit(self.first)),
            count => {
                let conditions = spans().flat_map(|(it, bounds)| it.conditions(bounds));
                (format!("{count} units: {place}"), Target::Rows(conditions.collect()))
            }
        }
    }
}

fn scatter(units: &[UnitIndex], [x, value]: [&Series; 2]) -> Option<Plot> {
    let rows = rows(units, [x, value]);
    let (across, up) = (Scale::new(x, column(&rows, 0))?, Scale::new(value, column(&rows, 1))?);
    let (mut marks, mut taken) = (Vec::new(), HashSet::new());
    for &(unit, [a, b]) in &rows {
        let place = [across.place(a), 100.0 - up.place(b)];
        if rows.len() <= MOST_POINTS || taken.insert(place.map(|it| (it / OVERLAP) as u8)) {
            let title = format!("unit {unit}: {}, {}", x.in_words([a; 2]), value.in_words([b; 2]));
            let ([x, y], target) = (place, Target::Unit(unit));
            marks.push(Mark { x, y, size: None, colour: None, title, target });
        }
    }
    Some(Plot {
        kind: "scatter",
        title: format!("{} against {}", value.name, x.name),
        across: across.axis(x),
        up: up.axis(value),
        marks,
        key: None,
        left_out: units.len() - rows.len(),
    })
}

fn heat_map(units: &[UnitIndex], [x, y, value]: [&Series; 3]) -> Option<Plot> {
    let rows = Some(rows(units, [x, y, value])).filter(|_| value.is_numeric())?;
    let across = Bands::of_a_parameter(x, column(&rows, 0), HEAT_BANDS)?;
    let up = Bands::of_a_parameter(y, column(&rows, 1), HEAT_BANDS)?;
    let groups = Group::all(&rows, |[a, b, _]| [across.band(a), up.band(b)]);
    let means = || groups.values().map(|group| group.mean);
    let (least, most) = (means().reduce(f64::min)?, means().reduce(f64::max)?);
    let [width, height] = [across.width(), up.width()];
    let square = |(&[column, row], group): (&[usize; 2], &Group<3>)| {
        let (place, target) = group.describe(&[x, y]);
        let share = if most > least { (group.mean - least) / (most - least) } else { 0.5 };
        let mean = if group.count > 1 { "mean " } else { "" };
        Mark {
            x: column as f64 * width,
            y: 100.0 - (row + 1) as f64 * height,
            size: Some([width, height]),
            colour: Some(colour(share)),
            title: format!("{place}, {mean}{} {}", value.name, scale::rounded(group.mean)),
            target,
        }
    };
    let mean = if groups.len() < rows.len() { "mean " } else { "" };
    Some(Plot {
        kind: "heat",
        title: format!("{mean}{} over {} and {}", value.name, x.name, y.name),
        across: across.axis(x),
        up: up.axis(y),
        marks: groups.iter().map(square).collect(),
        key: Some([least, most].map(scale::rounded)),
        left_out: units.len() - rows.len(),
    })
}

fn histogram(units: &[UnitIndex], value: &Series) -> Option<Plot> {
    let rows = rows(units, [value]);
    let across = Bands::of_a_histogram(value, column(&rows, 0), BARS)?;
    let groups = Group::all(&rows, |[it]| across.band(it));
    let up = Scale::of_counts(groups.values().map(|group| group.count).max()?);
    let bar = |(&band, group): (&usize, &Group<1>)| {
        // A lone unit among thousands is what people look for.
        let height = up.place(group.count as f64).max(1.5);
        let ((title, target), size) = (group.describe(&[value]), Some([across.width(), height]));
        Mark {
            x: band as f64 * across.width(),
            y: 100.0 - height,
            size,
            colour: None,
            title,
            target,
        }
    };
    Some(Plot {
        kind: "histogram",
        title: format!("units by {}", value.name),
        across: across.axis(value),
        up: Axis { label: "units".into(), ticks: up.ticks() },
        marks: groups.iter().map(bar).collect(),
        key: None,
        left_out: units.len() - rows.len(),
    })
}
