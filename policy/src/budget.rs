//! How much of the account's allocation placeholders may spend.

use std::collections::BTreeMap;

use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

/// Enough for the longest period.
const DAYS_KEPT: usize = 366;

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
    const ALL: [Self; 5] = [Self::Day, Self::Week, Self::Month, Self::Quarter, Self::Year];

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
    /// The budget's current period, and what was spent in it.
    pub period: String,
    pub core_seconds: f64,
    /// So that a budget with another period still knows what was spent in it.
    #[serde(default)]
    days: BTreeMap<NaiveDate, f64>,
    #[serde(skip)]
    today: NaiveDate,
}

impl Spending {
    /// With no budget, spending is still counted, by the month.
    pub fn turn_to(&mut self, today: NaiveDate, budget: Option<Budget>) {
        if self.days.is_empty() && self.core_seconds > 0.0 {
            // Release 0.1.0 stored only the sum, which now counts for the last day that it could be of.
            let is_in_it =
                |&day: &NaiveDate| Period::ALL.iter().any(|per| per.containing(day) == self.period);
            let day = std::iter::successors(Some(today), NaiveDate::pred_opt)
                .take(DAYS_KEPT)
                .find(is_in_it);
            self.days.extend(day.map(|day| (day, self.core_seconds)));
        }
        let per = budget.map_or(Period::Month, |budget| budget.per);
        let period = per.containing(today);
        if period != self.period {
            let days = self.days.iter().filter(|(day, _)| per.containing(**day) == period);
            self.core_seconds = days.fold(0.0, |sum, (_, spent)| sum + spent);
        }
        (self.period, self.today) = (period, today);
    }

    pub fn charge(&mut self, core_seconds: f64) {
        self.core_seconds += core_seconds;
        *self.days.entry(self.today).or_default() += core_seconds;
        if self.days.len() > DAYS_KEPT {
            self.days.pop_first();
        }
    }

    pub fn core_seconds_left(&self, budget: Option<Budget>) -> f64 {
        budget.map_or(f64::INFINITY, |budget| budget.core_hours * 3600.0 - self.core_seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spent(spending: &mut Spending, day: &str, per: Period) -> f64 {
        spending.turn_to(day.parse().unwrap(), Some(Budget { core_hours: 1.0, per }));
        spending.core_seconds
    }

    #[test]
    fn another_period_keeps_what_was_spent() {
        let mut spending = Spending::default();
        for (day, core_seconds) in
            [("2026-02-28", 1.0), ("2026-03-01", 20.0), ("2026-03-02", 300.0)]
        {
            spent(&mut spending, day, Period::Day);
            spending.charge(core_seconds);
        }
        let periods = [Period::Month, Period::Week, Period::Year, Period::Day];
        let sums = periods.map(|per| spent(&mut spending, "2026-03-02", per));
        assert_eq!(sums, [320.0, 300.0, 321.0, 300.0]);
    }

    #[test]
    fn a_sum_with_no_days_stays_in_its_period() {
        let stored =
            || serde_json::from_str(r#"{"period": "2026-02", "core_seconds": 7}"#).unwrap();
        let cases = [
            ("2026-02-10", Period::Month),
            ("2026-03-01", Period::Month),
            ("2026-03-01", Period::Year),
        ];
        assert_eq!(cases.map(|(day, per)| spent(&mut stored(), day, per)), [7.0, 0.0, 7.0]);
    }
}
