//! Times of the week, written as in a crontab.

use std::str::FromStr;

use chrono::{Datelike, NaiveDateTime, Timelike};
use cron::{Schedule, TimeUnitSpec};

use crate::{Invalid, invalid, serde_as_text};

#[derive(Debug, Clone, PartialEq)]
pub struct Times {
    text: String,
    dates: Schedule,
    /// From Sunday.
    weekdays: [bool; 7],
    /// Crontab's rule: when both kinds of day are given, either is enough.
    either_day: bool,
}

impl Times {
    pub fn include(&self, time: NaiveDateTime) -> bool {
        let of_month = self.dates.days_of_month().includes(time.day());
        let of_week = self.weekdays[time.weekday().num_days_from_sunday() as usize];
        self.dates.minutes().includes(time.minute())
            && self.dates.hours().includes(time.hour())
            && self.dates.months().includes(time.month())
            && if self.either_day { of_month || of_week } else { of_month && of_week }
    }
}

/// The `cron` crate counts Sunday as 1 where crontab has 0 or 7, so the field is read as if it were
/// the minutes, which start at 0.
fn weekdays(field: &str) -> Option<[bool; 7]> {
    let mut field = field.to_ascii_lowercase().replace("-sun", "-7").replace('*', "0-7");
    for (number, name) in ["sun", "mon", "tue", "wed", "thu", "fri", "sat"].into_iter().enumerate()
    {
        field = field.replace(name, &number.to_string());
    }
    let mut days = [false; 7];
    for day in Schedule::from_str(&format!("0 {field} * * * *")).ok()?.minutes().iter() {
        *days.get_mut(if day == 7 { 0 } else { day as usize })? = true;
    }
    Some(days)
}

impl FromStr for Times {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let [minute, hour, day, month, weekday] =
                text.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some(Self {
                text: text.to_owned(),
                dates: format!("0 {minute} {hour} {day} {month} *").parse().ok()?,
                weekdays: weekdays(weekday)?,
                either_day: !day.starts_with('*') && !weekday.starts_with('*'),
            })
        };
        let times = parse().ok_or_else(|| {
            invalid!("{text:?} is not five crontab fields such as \"* 8-20 * * 1-5\"")
        })?;
        let minutes = times.dates.minutes();
        match minutes.iter().any(|minute| minutes.includes(minute + 1)) {
            true => Ok(times),
            false => Err(invalid!(
                "{text:?} holds only for single minutes; for whole hours, make its first field *"
            )),
        }
    }
}

impl std::fmt::Display for Times {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

serde_as_text!(Times, "five crontab fields");

#[cfg(test)]
mod tests {
    use chrono::NaiveDate;

    use super::*;

    /// The days of the first week of March 2026, which began on a Sunday, that match at 09:30.
    fn days(text: &str) -> Vec<u32> {
        let times: Times = text.parse().unwrap();
        let at =
            |day| NaiveDate::from_ymd_opt(2026, 3, day).unwrap().and_hms_opt(9, 30, 0).unwrap();
        (1..=7).filter(|&day| times.include(at(day))).collect()
    }

    #[test]
    fn weekdays_are_numbered_as_in_crontab() {
        assert_eq!(days("* 8-20 * * 1-5"), [2, 3, 4, 5, 6]);
        for sunday in ["0", "7", "Sun"] {
            assert_eq!(days(&format!("* * * * {sunday}")), [1]);
        }
        assert_eq!(days("* * * * fri-sun"), [1, 6, 7]);
        assert_eq!(days("* * 3 * 6"), [3, 7]);
        assert!(days("* 10-20 * * *").is_empty());
        assert_eq!(days("30-59 9 * * 1"), [2]);
        assert!("0 8-22 * * *".parse::<Times>().unwrap_err().0.contains("single minutes"));
        assert!("* * * * 8".parse::<Times>().is_err() && "* * * *".parse::<Times>().is_err());
    }
}
