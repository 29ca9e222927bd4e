//! When two results that differ still count as the same.

use std::io::{self, BufRead};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A longer word is no number, and is compared in pieces.
const LONGEST_WORD: usize = 400;

/// Two numbers agree if they differ by at most one of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, expecting = "{ relative = 1e-9 } or { absolute = 1e-9 }")]
pub struct Tolerance {
    /// As a share of the smaller of the two.
    pub relative: f64,
    pub absolute: f64,
}

/// A job with a NaN here is refused.
impl Eq for Tolerance {}

impl Tolerance {
    pub(super) fn is_sound(self) -> bool {
        (0.0..1.0).contains(&self.relative) && (0.0..f64::INFINITY).contains(&self.absolute)
    }

    /// Whether two texts differ only in numbers that agree, and in the spaces that pad those. A NUL
    /// shows that they are not text, and then the answer is no.
    pub fn covers(self, mut one: impl BufRead, mut other: impl BufRead) -> io::Result<bool> {
        let (mut a, mut b) = (Vec::new(), Vec::new());
        let is_json = one.fill_buf()?.trim_ascii_start().starts_with(b"{");
        loop {
            let is_padded_alike = next_token(&mut one, &mut a)? == next_token(&mut other, &mut b)?;
            if a == [0]
                || (!(a == b && is_padded_alike)
                    && self.covers_numbers(&a, &b, is_json) != Some(true))
            {
                return Ok(false);
            } else if a.is_empty() {
                return Ok(true);
            }
        }
    }

    /// Either result may become the accepted one, so what can read one must be able to read the
    /// other: `1D3` is only for Fortran, and `+1` is no JSON.
    fn covers_numbers(self, a: &[u8], b: &[u8], is_json: bool) -> Option<bool> {
        let (a, b) = (str::from_utf8(a).ok()?, str::from_utf8(b).ok()?);
        let style =
            |it: &str| (it.contains('D'), is_json && serde_json::from_str::<f64>(it).is_ok());
        let is_written_alike = style(a) == style(b);
        // A sentence may end with a number.
        let (a, b) = a.strip_suffix('.').zip(b.strip_suffix('.')).unwrap_or((a, b));
        let (a, b) = (a.replace('D', "e"), b.replace('D', "e"));
        let (x, y) = (a.parse::<f64>().ok()?, b.parse::<f64>().ok()?);
        let gap = match (a.parse::<i128>(), b.parse::<i128>()) {
            (Ok(a), Ok(b)) => a.abs_diff(b) as f64,
            _ => (x - y).abs(),
        };
        let most = self.absolute.max(self.relative * x.abs().min(y.abs()));
        Some(is_written_alike && gap.is_finite() && gap <= most)
    }
}

/// Reads a word or one other byte, and at the end nothing. Gives how many spaces came before it.
fn next_token(text: &mut impl BufRead, token: &mut Vec<u8>) -> io::Result<u64> {
    let mut spaces = 0;
    token.clear();
    while let Some(&byte) = text.fill_buf()?.first() {
        let is_in_a_word = byte.is_ascii_alphanumeric() || b"+-._".contains(&byte);
        if token.len() == LONGEST_WORD || (!token.is_empty() && !is_in_a_word) {
            break;
        }
        text.consume(1);
        if byte == b' ' {
            spaces += 1;
        } else {
            token.push(byte);
            if !is_in_a_word {
                break;
            }
        }
    }
    Ok(spaces)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbers_and_their_padding_may_differ() {
        let tolerance = Tolerance { relative: 1e-6, absolute: 1e-12 };
        let cases = [
            ("{\"e\": -44.326801}\n", "{\"e\": -44.326799}\n", true),
            ("x,  1e-17,1.0D+3", "x, -2e-17,1.0000001D+3", true),
            ("it is 0.5.", "it is 0.50000001.", true),
            ("nan inf", "nan inf", true),
            ("1.0", "1.00001", false),
            ("1.0", "nan", false),
            ("1e308", "inf", false),
            ("a 1", "b 1", false),
            ("1 2", "12", false),
            ("a b", "a  b", false),
            ("1\t\t2", "1\t2\t", false),
            ("1.5", "1.5D0", false),
            ("1.5", "1.5.", false),
            ("{\"x\": 1.5}", "{\"x\": +1.5}", false),
            ("[1. +1e-17]", "[0.99999999 -1e-17]", true),
            ("1\n2", "1 2", false),
            ("1", "1 0", false),
            ("run1.0", "run1.00000001", false),
            ("\0 1.0", "\0 1.00000001", false),
        ];
        for (one, other, agree) in cases {
            for (a, b) in [(one, other), (other, one)] {
                assert_eq!(tolerance.covers(a.as_bytes(), b.as_bytes()).unwrap(), agree, "{a} {b}");
            }
        }
    }

    #[test]
    fn large_whole_numbers_keep_their_last_digit() {
        let tolerance = Tolerance { relative: 0.0, absolute: 0.5 };
        assert!(!tolerance.covers(&b"9007199254740993"[..], &b"9007199254740992"[..]).unwrap());
    }
}
