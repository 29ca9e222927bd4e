//! Where a value lies on an axis, from 0 to 100.

use plotters::coord::ranged1d::Ranged;
use plotters::coord::types::{RangedCoordf64, RangedCoordi64};

use super::Axis;
use super::sample::Series;

const MOST_TICKS: usize = 6;
const LONGEST_LABEL: usize = 10;
/// Of the span, at each end, so that no point lies on the frame.
const MARGIN: f64 = 0.04;

pub struct Tick {
    pub place: f64,
    pub label: String,
}

/// The shortest text that reads back as the same number.
pub fn exact(number: f64) -> String {
    match number.abs() {
        0.0 | 1e-4..1e7 => number.to_string(),
        _ if number.fract() == 0.0 && number.abs() < 1e15 && number % 1e4 != 0.0 => {
            number.to_string()
        }
        _ => format!("{number:e}"),
    }
}

pub fn rounded(number: f64) -> String {
    exact(format!("{number:.5e}").parse().unwrap_or(number))
}

/// At most `MOST_TICKS` of the values, at even steps.
fn some_of(series: &Series, values: &[f64], place: impl Fn(usize) -> f64) -> Vec<Tick> {
    let most = if values.len() <= 10 && values.iter().all(|&it| series.text(it).len() <= 3) {
        10
    } else {
        MOST_TICKS
    };
    let tick = |(at, &value)| Tick {
        place: place(at),
        label: if series.is_numeric() { rounded(value) } else { series.text(value) },
    };
    values.iter().enumerate().step_by(values.len().div_ceil(most)).map(tick).collect()
}

fn distinct(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_unstable_by(f64::total_cmp);
    values.dedup();
    values
}

pub struct Scale {
    /// As exponents, if it is logarithmic.
    ends: [f64; 2],
    is_log: bool,
    is_whole: bool,
    /// The places of its words, if it has no numbers.
    words: Vec<f64>,
}

impl Scale {
    /// Absent with no values. It is logarithmic if most of them would crowd at one end.
    pub fn new(series: &Series, values: Vec<f64>) -> Option<Self> {
        let values = distinct(values);
        let (&least, &most, middle) =
            (values.first()?, values.last()?, values[(values.len() - 1) / 2]);
        let is_log =
            series.is_numeric() && least > 0.0 && most >= 1000.0 * least && most > 20.0 * middle;
        let [low, high] = [least, most].map(|it| if is_log { it.log10() } else { it });
        let is_whole = values.iter().all(|it| it.fract() == 0.0 && it.abs() < 1e15);
        let margin = match (high - low) * MARGIN {
            _ if !series.is_numeric() => 0.5,
            0.0 if is_whole => 1.0,
            0.0 => (high.abs() / 10.0).max(1e-290),
            // Floats are too coarse for anything narrower.
            margin => margin.max(high.abs() * 1e-11).max(1e-290),
        };
        let words = if series.is_numeric() { Vec::new() } else { values };
        Some(Self { ends: [low - margin, high + margin], is_log, is_whole, words })
    }

    pub fn of_counts(most: usize) -> Self {
        let ends = [0.0, most as f64 * (1.0 + MARGIN)];
        Self { ends, is_log: false, is_whole: true, words: Vec::new() }
    }

    pub fn place(&self, value: f64) -> f64 {
        let (value, [low, high]) = (if self.is_log { value.log10() } else { value }, self.ends);
        f64::from(RangedCoordf64::from(low..high).map(&value, (0, 10_000))) / 100.0
    }

    pub fn ticks(&self) -> Vec<Tick> {
        let [low, high] = self.ends;
        let whole =
            || RangedCoordi64::from(low.ceil() as i64..high.floor() as i64).key_points(MOST_TICKS);
        // They are made as text, so that no label shows a float's error.
        let numbers: Vec<String> = if self.is_log {
            whole().iter().map(|exponent| format!("1e{exponent}")).collect()
        } else if self.is_whole && high - low < MOST_TICKS as f64 {
            (low.ceil() as i64..=high.floor() as i64).map(|it| it.to_string()).collect()
        } else {
            // The library's tolerances are absolute, so it gets a span from 1 to 10.
            let exponent = (high - low).log10().floor();
            let unit = 10f64.powf(exponent);
            let points = RangedCoordf64::from(low / unit..high / unit).key_points(MOST_TICKS);
            points.iter().map(|point| format!("{point:.1}e{exponent}")).collect()
        };
        let tick = |number: f64| Tick { place: self.place(number), label: exact(number + 0.0) };
        let ticks = numbers.iter().flat_map(|it| it.parse()).map(tick);
        ticks.filter(|tick| (0.0..=100.0).contains(&tick.place)).collect()
    }

    pub fn axis(&self, series: &Series) -> Axis {
        let label = series.name.clone();
        if !self.words.is_empty() {
            return Axis {
                label,
                ticks: some_of(series, &self.words, |at| self.place(self.words[at])),
            };
        }
        let mut ticks = self.ticks();
        if self.is_log {
            return Axis { label: label + " (log scale)", ticks };
        } else if ticks.iter().all(|tick| tick.label.len() <= LONGEST_LABEL) {
            return Axis { label, ticks };
        }
        // Values that differ only in their last digits are labelled by that difference.
        let number = |tick: &Tick| tick.label.parse().unwrap_or(0.0);
        let base: f64 = number(&ticks[0]);
        for tick in &mut ticks {
            tick.label = exact(format!("{:.2e}", number(tick) - base).parse().unwrap_or(0.0));
        }
        Axis { label: format!("{label}, minus {}", exact(base)), ticks }
    }
}

/// An axis in parts of equal width.
pub enum Bands {
    OneForEach(Vec<f64>),
    Even(Scale, usize),
}

impl Bands {
    pub fn of_a_parameter(series: &Series, values: Vec<f64>, most: usize) -> Option<Self> {
        match distinct(values) {
            values if (1..=most).contains(&values.len()) => Some(Self::OneForEach(values)),
            values => Self::of_a_histogram(series, values, most),
        }
    }

    pub fn of_a_histogram(series: &Series, values: Vec<f64>, most: usize) -> Option<Self> {
        let values = distinct(values);
        let [least, greatest] = [*values.first()?, *values.last()?];
        if !series.is_numeric() {
            return Some(Self::OneForEach(values));
        }
        let scale = Scale::new(series, values)?;
        if scale.is_log || !scale.is_whole {
            let [low, high] = scale.ends;
            let margin = (high - low) * MARGIN / (1.0 + 2.0 * MARGIN);
            return Some(Self::Even(Scale { ends: [low + margin, high - margin], ..scale }, most));
        }
        // Each band must hold as many whole numbers as the next, or the bars would zigzag.
        let numbers = greatest - least + 1.0;
        let each = (numbers / most as f64).ceil();
        let count = (numbers / each).ceil();
        let ends = [least - 0.5, least - 0.5 + each * count];
        Some(Self::Even(Scale { ends, ..scale }, count as usize))
    }

    pub fn width(&self) -> f64 {
        match self {
            Self::OneForEach(values) => 100.0 / values.len() as f64,
            Self::Even(_, count) => 100.0 / *count as f64,
        }
    }

    pub fn band(&self, value: f64) -> usize {
        match self {
            Self::OneForEach(values) => values.partition_point(|&it| it < value),
            Self::Even(scale, count) => {
                ((scale.place(value) / self.width()) as usize).min(count - 1)
            }
        }
    }

    pub fn axis(&self, series: &Series) -> Axis {
        match self {
            Self::OneForEach(values) => {
                let ticks = some_of(series, values, |at| (at as f64 + 0.5) * self.width());
                Axis { label: series.name.clone(), ticks }
            }
            Self::Even(scale, _) => scale.axis(series),
        }
    }
}
