//! What the writer of a job's results shares with the reader that takes them for a table.

use std::borrow::Cow;

pub const INDEX: &str = "index";
/// The columns between a unit's parameters and its fields.
pub const OUTCOME: [&str; 9] = [
    "state",
    "reason",
    "exit_code",
    "stdout",
    "stdout_truncated",
    "attempts",
    "resumes",
    "clusters",
    "cpu_seconds",
];
/// In front of a parameter whose name is taken.
pub const PARAMS_PREFIX: &str = "params.";

pub fn is_taken(name: &str) -> bool {
    name == INDEX || OUTCOME.contains(&name)
}

/// Also with marks in front already, so that [`from_cell`] can tell its own from the text's.
fn needs_a_mark(text: &str) -> bool {
    let bare = text.trim();
    let is_number = bare.contains(|c: char| c.is_ascii_digit())
        && bare.replacen(',', ".", 1).parse::<f64>().is_ok();
    text.trim_start_matches('\'').trim_start().starts_with(['=', '+', '-', '@']) && !is_number
}

/// Text that a spreadsheet would take for a formula stays text, and a number stays a number.
pub fn as_cell(text: &str) -> Cow<'_, str> {
    if needs_a_mark(text) { format!("'{text}").into() } else { text.into() }
}

pub fn from_cell(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| needs_a_mark(text)).unwrap_or(cell)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn formulas_stay_text_and_numbers_stay_numbers() {
        for plain in ["-44.3", "-44,3", "+1e-9", " -7", "a=b", "'a", ""] {
            assert_eq!(as_cell(plain), plain);
        }
        for formula in ["=1+1", "-1+1", "@SUM(A1)", "\t=A1", "-inf", "+cmd|'x'!A0"] {
            assert_eq!(as_cell(formula), format!("'{formula}"));
        }
    }

    proptest! {
        #[test]
        fn a_cell_gives_its_text_back(text in "[-' =1a]{0,5}") {
            let cell = as_cell(&text);
            prop_assert_eq!(from_cell(&cell), &text);
        }
    }
}
