//! What the API says about a long search: its answer, its cost, and what yields have taken from it.

use std::fmt;

use gleaner_workunits::{Span, UnitIndex, counted, states};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub const MAX_SAMPLE: u32 = 10_000;

states!(SatVerdict {
    /// A cube is done and satisfiable.
    Satisfiable = "satisfiable",
    /// Cubes that cover every assignment are done and unsatisfiable.
    Unsatisfiable = "unsatisfiable",
    #[default]
    Incomplete = "incomplete",
});

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
pub struct SampleQuery {
    /// Run only so many units, drawn at random, and then pause.
    pub sample: Option<u32>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SampleSize {
    /// With those that were drawn before.
    pub units: u32,
}

/// The whole job's cost, from a sample. Time that is lost to yields comes on top.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CostEstimate {
    pub core_hours: f64,
    /// The ends of a 95% confidence interval.
    pub low: f64,
    pub high: f64,
    /// How many units it rests on.
    pub units: u32,
    /// The heaviest first.
    pub heaviest: Vec<UnitCost>,
    /// Why the interval cannot be trusted, in words.
    pub doubts: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UnitCost {
    pub index: UnitIndex,
    pub core_hours: f64,
}

/// A unit that has lost its work again and again, and has saved nothing in between.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LosingUnit {
    pub index: UnitIndex,
    pub times: u32,
    pub seconds: f64,
}

/// Core-hours for people: three digits, and no exponent.
pub struct CoreHours(pub f64);

impl fmt::Display for CoreHours {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let decimals = if self.0 > 0.0 { 2.0 - self.0.log10().floor() } else { 0.0 };
        let step = 10f64.powf(-decimals);
        write!(f, "{:.*}", decimals.clamp(0.0, 9.0) as usize, (self.0 / step).round() * step)
    }
}

impl fmt::Display for CostEstimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [all, low, high] = [self.core_hours, self.low, self.high].map(CoreHours);
        let units = counted(self.units, "unit");
        write!(
            f,
            "{all} core-hours in all (95% interval: {low} to {high}), from a sample of {units}"
        )
    }
}

impl fmt::Display for LosingUnit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} times, {}", self.times, Span::from_secs(self.seconds as u64).roughly())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn core_hours_have_three_digits() {
        let shown = [0.0, 0.000_123_4, 1.0, 12.34, 1_234_567.0].map(|it| CoreHours(it).to_string());
        assert_eq!(shown, ["0", "0.000123", "1.00", "12.3", "1230000"]);
    }
}
