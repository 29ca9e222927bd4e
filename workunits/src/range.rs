//! The `range` splitter. A range is expanded lazily: its cost does not depend on its length.

use std::fmt;
use std::str::FromStr;
use utoipa::ToSchema;

use crate::{Invalid, UnitIndex, invalid, serde_as_text};

pub const MAX_UNITS: i64 = 1_000_000_000_000;
const MAX_PARTS: usize = 10_000;

/// Distinct whole numbers, written as `1-1000`, `0-99:5` or `1,4,9-12`.
#[derive(Debug, Clone, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
pub struct Range(Vec<Part>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Part {
    first: i64,
    last: i64,
    step: i64,
}

impl Range {
    /// Only 0.
    pub fn single() -> Self {
        Self(vec![Part { first: 0, last: 0, step: 1 }])
    }

    pub fn count(&self) -> i64 {
        self.0.iter().map(Part::count).fold(0, i64::saturating_add)
    }

    /// Its least and its greatest value, and the step of its first part.
    pub fn extent(&self) -> [i64; 3] {
        let greatest = self.0.iter().map(|it| it.first + (it.count() - 1) * it.step).max();
        let (least, step) =
            (self.0.iter().map(|it| it.first).min(), self.0.first().map(|it| it.step));
        [least, greatest, step].map(Option::unwrap_or_default)
    }

    /// How many values are written before this one.
    pub fn position(&self, UnitIndex(value): UnitIndex) -> Option<i64> {
        let holds = |part: &Part| {
            (part.first..=part.last).contains(&value) && (value - part.first) % part.step == 0
        };
        let at = self.0.iter().position(holds)?;
        let (before, part) = (self.0[..at].iter().map(Part::count).sum::<i64>(), self.0[at]);
        Some(before + (value - part.first) / part.step)
    }

    /// The values from `position` on, in the order written.
    pub fn starting_at(&self, position: i64) -> impl Iterator<Item = UnitIndex> + '_ {
        let mut to_skip = position;
        self.0.iter().flat_map(move |part| {
            let skipped = to_skip.min(part.count());
            to_skip -= skipped;
            (skipped..part.count()).map(|k| UnitIndex(part.first + k * part.step))
        })
    }
}

impl Part {
    fn count(&self) -> i64 {
        ((self.last - self.first) / self.step).saturating_add(1)
    }

    /// The smallest value in both parts, by the Chinese remainder theorem.
    fn first_shared(&self, other: &Self) -> Option<i128> {
        let low = i128::from(self.first.max(other.first));
        let high = i128::from(self.last.min(other.last));
        if low > high {
            return None;
        }
        let (step, other_step) = (i128::from(self.step), i128::from(other.step));
        let (divisor, inverse) = extended_gcd(step, other_step);
        let gap = i128::from(other.first - self.first);
        if gap % divisor != 0 {
            return None;
        }
        let steps = (gap / divisor * inverse).rem_euclid(other_step / divisor);
        let period = step / divisor * other_step;
        let shared = low + (i128::from(self.first) + steps * step - low).rem_euclid(period);
        (shared <= high).then_some(shared)
    }
}

/// The greatest common divisor `g`, and an `x` with `a * x = g` modulo `b`.
fn extended_gcd(a: i128, b: i128) -> (i128, i128) {
    let (mut current, mut next) = ((a, 1), (b, 0));
    while next.0 != 0 {
        let quotient = current.0 / next.0;
        (current, next) = (next, (current.0 - quotient * next.0, current.1 - quotient * next.1));
    }
    current
}

impl FromStr for Part {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = |digits: &str| {
            digits.trim().parse().ok().filter(|&value: &i64| value >= 0).ok_or_else(|| {
                invalid!("{text:?} is not a range such as \"1-1000\", \"0-99:5\" or \"1,4,9-12\"")
            })
        };
        let (bounds, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = bounds.split_once(['-', '–']).unwrap_or((bounds, bounds));
        let part = Self { first: number(first)?, last: number(last)?, step: number(step)? };
        let is_padded = |digits: &str| digits.trim().len() > 1 && digits.trim().starts_with('0');
        if is_padded(first) || is_padded(last) {
            Err(invalid!(
                "the range has {text:?}, with a leading zero. Write 100000, not 100,000; and for \
                 leading zeros in a command, write {{index:03d}}"
            ))
        } else if part.last < part.first {
            Err(invalid!("the range {text:?} runs backwards"))
        } else if part.step == 0 {
            Err(invalid!("the range {text:?} has a step of 0"))
        } else if bounds.len() == first.len() && bounds.len() < text.len() {
            Err(invalid!("{text:?} has a step but no end: write FIRST-LAST or FIRST-LAST:STEP"))
        } else {
            Ok(part)
        }
    }
}

impl FromStr for Range {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.split(',').count() > MAX_PARTS {
            return Err(invalid!("a range may have at most {MAX_PARTS} parts"));
        }
        let range = Self(text.split(',').map(str::parse).collect::<Result<_, _>>()?);
        if range.count() > MAX_UNITS {
            return Err(invalid!("the range has more than {MAX_UNITS} values"));
        }
        for (at, part) in range.0.iter().enumerate() {
            if let Some(value) = range.0[..at].iter().find_map(|other| part.first_shared(other)) {
                return Err(invalid!("the range repeats the value {value}"));
            }
        }
        Ok(range)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = self.0.iter().map(|&Part { first, last, step }| match step {
            _ if first == last => first.to_string(),
            1 => format!("{first}-{last}"),
            _ => format!("{first}-{last}:{step}"),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(","))
    }
}

serde_as_text!(Range, "a range in quotes, such as \"1-1000\"");

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn values(text: &str, from: i64) -> Vec<i64> {
        text.parse::<Range>().unwrap().starting_at(from).map(|index| index.0).take(9).collect()
    }

    #[test]
    fn ranges_are_inclusive() {
        assert_eq!(values("1, 4, 9 - 12", 0), [1, 4, 9, 10, 11, 12]);
        assert_eq!(values("0-10:5,99", 1), [5, 10, 99]);
        assert_eq!(values("1-100000000", 99_999_999), [100_000_000]);
    }

    #[test]
    fn mistakes_are_named() {
        let error = |text: &str| text.parse::<Range>().unwrap_err().0;
        assert!(error("5-1").contains("backwards"));
        assert!(error("1-5:0").contains("step of 0"));
        assert!(error("1:100").contains("no end"));
        assert!(error("1-5,3").contains("repeats the value 3"));
        assert!(error("0-9223372036854775807").contains("more than"));
        assert!(error("1-100,000").contains("100000") && error("008-011").contains("{index:03d}"));
        assert!(error("").contains("not a range"));
    }

    proptest! {
        #[test]
        fn repeats_are_found_exactly(parts in prop::collection::vec((0..60i64, 0..60i64, 1..9i64), 1..4)) {
            let text: Vec<_> = parts.iter().map(|(a, n, s)| format!("{a}-{}:{s}", a + n)).collect();
            let all: Vec<_> =
                parts.iter().flat_map(|&(a, n, s)| (a..=a + n).step_by(s as usize)).collect();
            let distinct = all.iter().collect::<BTreeSet<_>>().len() == all.len();
            let parsed = text.join(",").parse::<Range>();
            prop_assert_eq!(parsed.is_ok(), distinct);
            if let Ok(range) = parsed {
                let reread: Range = range.to_string().parse().unwrap();
                prop_assert_eq!(reread.starting_at(0).map(|i| i.0).collect::<Vec<_>>(), all);
            }
        }
    }
}
