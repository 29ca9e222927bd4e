//! How much of the account's allocation placeholders may spend.

use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Budget {
    pub core_hours: f64,
    pub per: Period,
}

/// A calendar period in the cluster's local time. Weeks start on Monday.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Day,
    Week,
    Month,
    Quarter,
    Year,
}

impl Period {
    fn containing(self, date: NaiveDate) -> String {
        match self {
            Self::Day => date.to_string(),
            Self::Week => format!("{:?}", date.iso_week()),
            Self::Month => format!("{}-{:02}", date.year(), date.month()),
            Self::Quarter => format!("{}-Q{}", date.year(), date.month0() / 3 + 1),
            Self::Year => date.year().to_string(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spending {
    pub period: String,
    pub core_seconds: f64,
}

impl Spending {
    /// With no budget, spending is still counted, by the month.
    pub fn add(&mut self, core_seconds: f64, budget: Option<Budget>, date: NaiveDate) {
        let period = budget.map_or(Period::Month, |budget| budget.per).containing(date);
        if period != self.period {
            *self = Self { period, core_seconds: 0.0 };
        }
        self.core_seconds += core_seconds;
    }

    pub fn core_seconds_left(&self, budget: Option<Budget>) -> f64 {
        budget.map_or(f64::INFINITY, |budget| budget.core_hours * 3600.0 - self.core_seconds)
    }
}
