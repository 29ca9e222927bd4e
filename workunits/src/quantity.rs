//! Durations and sizes as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use utoipa::ToSchema;

use crate::{Invalid, invalid, serde_as_text};

/// A length of time, in whole milliseconds: `90s`, `1h30m`, `01:30:00` or `3-00:00:00`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct Span(u64);

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

impl Span {
    pub const ZERO: Self = Self(0);
    /// A century: short enough that sums of spans and instants cannot overflow.
    pub const MAX: Self = Self(36_500 * DAY);

    pub const fn from_millis(millis: u64) -> Self {
        if millis > Self::MAX.0 { Self::MAX } else { Self(millis) }
    }

    pub const fn from_secs(seconds: u64) -> Self {
        Self::from_millis(seconds.saturating_mul(SECOND))
    }

    pub const fn millis(self) -> u64 {
        self.0
    }

    pub const fn duration(self) -> Duration {
        Duration::from_millis(self.0)
    }

    pub fn seconds(self) -> f64 {
        self.0 as f64 / SECOND as f64
    }

    /// Without its fraction of a second, for display.
    pub const fn whole_seconds(self) -> Self {
        Self(self.0 / SECOND * SECOND)
    }

    /// For people: its two largest units, such as `3 h 20 min`.
    pub fn roughly(self) -> String {
        let scales = [(DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (SECOND, "s")];
        let pairs = scales.iter().zip(&scales[1..]);
        match pairs.into_iter().find(|((large, _), _)| self.0 >= *large) {
            Some(((large, name), (small, _))) if self.0 % large < *small => {
                format!("{} {name}", self.0 / large)
            }
            Some(((large, name), (small, unit))) => {
                format!("{} {name} {} {unit}", self.0 / large, self.0 % large / small)
            }
            None => format!("{} s", (self.0 + SECOND / 2) / SECOND),
        }
    }
}

/// These stop at [`Span::MAX`] and at zero.
impl std::ops::Add for Span {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self::from_millis(self.0 + other.0)
    }
}

impl std::ops::AddAssign for Span {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl std::ops::Sub for Span {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self::from_millis(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX))
    }
}

/// Takes a number and its unit off the front of `text`.
fn take_term(text: &str) -> Option<(f64, &str, &str)> {
    fn split(text: &str, belongs: fn(char) -> bool) -> (&str, &str) {
        let text = text.trim_start();
        text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
    }
    let (number, rest) = split(text, |c| c.is_ascii_digit() || c == '.');
    let (unit, rest) = split(rest, |c| c.is_ascii_alphabetic());
    Some((number.parse().ok().filter(|_| number.trim_matches('.') == number)?, unit, rest))
}

fn millis_from_units(mut text: &str) -> Option<f64> {
    let mut total = 0.0;
    loop {
        let (number, unit, rest) = take_term(text)?;
        let scale = match unit.to_ascii_lowercase().as_str() {
            "ms" => 1,
            "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
            "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
            "h" | "hour" | "hours" => HOUR,
            "d" | "day" | "days" => DAY,
            _ => return None,
        };
        total += number * scale as f64;
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

fn millis_from_clock(text: &str) -> Option<f64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts: Option<Vec<u32>> = clock.split(':').map(|part| part.parse().ok()).collect();
    let (days, &[hours, minutes @ 0..60, seconds @ 0..60]) = (days.parse().ok()?, &parts?[..])
    else {
        return None;
    };
    let terms = [(days, DAY), (hours, HOUR), (minutes, MINUTE), (seconds, SECOND)];
    Some(terms.iter().map(|&(count, scale)| f64::from(count) * scale as f64).sum())
}

impl FromStr for Span {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let millis = match text.matches(':').count() {
            0 => millis_from_units(text),
            1 => {
                return Err(invalid!(
                    "the duration {text:?} is ambiguous: write hours, minutes and seconds \
                     (\"01:30:00\") or a unit (\"90s\", \"90min\")"
                ));
            }
            _ => millis_from_clock(text),
        };
        match millis {
            Some(millis) if millis <= Self::MAX.0 as f64 => Ok(Self(millis.round() as u64)),
            Some(_) => Err(invalid!("the duration {text:?} is longer than a century")),
            None => Err(invalid!(
                "{text:?} is not a duration such as \"90s\", \"30min\", \"2h\" or \"01:30:00\""
            )),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (mut rest, mut text) = (self.0, String::new());
        for (scale, unit) in [(DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (SECOND, "s"), (1, "ms")] {
            if rest >= scale {
                text += &format!("{}{unit}", rest / scale);
                rest %= scale;
            }
        }
        f.pad(if text.is_empty() { "0s" } else { &text })
    }
}

serde_as_text!(Span, "a duration in quotes, such as \"90s\" or \"30min\"");

/// A number of bytes: `512MiB`, `2GB`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct Size(pub u64);

impl Size {
    pub const fn mebibytes(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    pub const fn gibibytes(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// For people, such as `1.5 GiB`.
    pub fn roughly(self) -> String {
        match (self.0.max(1).ilog2() / 10).min(4) {
            0 => format!("{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
                format!("{:.1} {unit}", self.0 as f64 / (1u64 << (10 * power)) as f64)
            }
        }
    }
}

fn bytes_per(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_lowercase();
    if unit == "b" {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let power = u32::try_from("kmgt".find(prefix)?).ok()? + 1;
    match rest {
        "b" => Some(1000u64.pow(power)),
        // A bare `G` is binary, as it is to every batch system.
        "ib" | "" => Some(1024u64.pow(power)),
        _ => None,
    }
}

impl FromStr for Size {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        take_term(text.trim())
            .filter(|(_, _, rest)| rest.is_empty())
            .and_then(|(number, unit, _)| Some(number * bytes_per(unit)? as f64))
            .filter(|&bytes| bytes <= (1u64 << 53) as f64)
            .map(|bytes| Self(bytes.round() as u64))
            .ok_or_else(|| invalid!("{text:?} is not a size such as \"512MiB\" or \"2GB\""))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let exact = ["TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB"]
            .into_iter()
            .filter_map(|unit| Some((bytes_per(unit)?, unit)))
            .find(|&(scale, _)| self.0 >= scale && self.0.is_multiple_of(scale));
        let (scale, unit) = exact.unwrap_or((1, "B"));
        write!(f, "{}{unit}", self.0 / scale)
    }
}

serde_as_text!(Size, "a size in quotes, such as \"512MiB\" or \"2GB\"");

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations_in_every_spelling() {
        let cases = [
            ("90s", 90),
            ("30m", 1800),
            ("30min", 1800),
            (" 30 min ", 1800),
            ("1.5h", 5400),
            ("1h 30m", 5400),
            ("3d", 259_200),
            ("01:30:00", 5400),
            ("72:00:00", 259_200),
            ("3-00:00:01", 259_201),
        ];
        for (text, seconds) in cases {
            assert_eq!(text.parse(), Ok(Span::from_secs(seconds)), "{text}");
        }
    }

    #[test]
    fn doubtful_durations_are_refused() {
        assert!("01:30".parse::<Span>().unwrap_err().0.contains("ambiguous"));
        for text in ["", "90", "-5s", "5 parsecs", "1:99:00", "1:2:3:4", "99999999999d"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_binary_or_decimal_as_written() {
        assert_eq!("512MiB".parse(), Ok(Size(512 << 20)));
        assert_eq!("2GB".parse(), Ok(Size(2_000_000_000)));
        assert_eq!("1.5 g".parse(), Ok(Size(3 << 29)));
        assert!("512".parse::<Size>().is_err());
    }

    proptest! {
        #[test]
        fn quantities_survive_text(millis in 0..Span::MAX.0, bytes in 0..1u64 << 53) {
            prop_assert_eq!(Span(millis).to_string().parse(), Ok(Span(millis)));
            prop_assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        }

        #[test]
        fn whatever_parses_is_in_bounds(text in "[0-9:.a-zé -]{0,24}") {
            prop_assert!(text.parse::<Span>().unwrap_or_default() <= Span::MAX);
            prop_assert!(text.parse::<Size>().unwrap_or_default() <= Size(1 << 53));
        }
    }
}
