//! A job's results as CSV: each unit's parameters, outcome and fields side by side.

use std::borrow::Cow;
use std::io;

use gleaner_workunits::Name;
use gleaner_workunits::params::as_text;

use crate::jobs::{Columns, UnitResult};

const OUTCOME: [&str; 9] = [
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

impl Columns {
    /// A name that is taken gets its origin in front, as in `params.state`.
    pub fn write_header(&self, to: impl io::Write) -> io::Result<()> {
        let is_ours = |name: &str| name == "index" || OUTCOME.contains(&name);
        let mut names = vec!["index".to_owned()];
        names.extend(self.params.iter().map(|name| match is_ours(name) {
            true => format!("params.{name}"),
            false => name.clone(),
        }));
        names.extend(OUTCOME.map(String::from));
        for mut name in self.fields.iter().cloned() {
            while names.contains(&name) {
                name.insert_str(0, "stdout.");
            }
            names.push(name);
        }
        write_record(&names, to)
    }

    pub fn write_row(&self, row: &UnitResult, to: impl io::Write) -> io::Result<()> {
        let params = self.params.iter().map(|name| row.params.get(name).cloned());
        let outcome: [String; OUTCOME.len()] = [
            row.state.to_string(),
            row.reason.clone().unwrap_or_default(),
            row.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            row.stdout.trim_end_matches(['\r', '\n']).to_owned(),
            row.stdout_truncated.to_string(),
            row.attempts.to_string(),
            row.resumes.to_string(),
            Vec::from_iter(row.clusters.iter().map(Name::as_str)).join(" "),
            row.cpu_seconds.to_string(),
        ];
        let fields = self.fields.iter().map(|name| row.fields.get(name).map(|it| as_text(it)));
        let mut cells = vec![row.index.to_string()];
        cells.extend(params.map(Option::unwrap_or_default).chain(outcome));
        cells.extend(fields.map(Option::unwrap_or_default));
        write_record(&cells, to)
    }
}

pub(crate) fn write_record(cells: &[String], to: impl io::Write) -> io::Result<()> {
    let mut writer = csv::WriterBuilder::new().buffer_capacity(256).from_writer(to);
    cells.iter().try_for_each(|cell| writer.write_field(as_cell(cell).as_bytes()))?;
    writer.write_record(None::<&[u8]>)?;
    writer.flush()
}

/// Text that a spreadsheet would take for a formula stays text, and a number stays a number.
fn as_cell(text: &str) -> Cow<'_, str> {
    let bare = text.trim();
    let is_number = bare.contains(|c: char| c.is_ascii_digit())
        && bare.replacen(',', ".", 1).parse::<f64>().is_ok();
    match bare.starts_with(['=', '+', '-', '@']) && !is_number {
        true => format!("'{text}").into(),
        false => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_stay_text_and_numbers_stay_numbers() {
        for plain in ["-44.3", "-44,3", "+1e-9", " -7", "a=b", ""] {
            assert_eq!(as_cell(plain), plain);
        }
        for formula in ["=1+1", "-1+1", "@SUM(A1)", "\t=A1", "-inf", "+cmd|'x'!A0"] {
            assert_eq!(as_cell(formula), format!("'{formula}"));
        }
    }

    #[test]
    fn no_two_columns_share_a_name() {
        let [params, fields] = [["state", "x"], ["x", "=y"]].map(|it| it.map(String::from).into());
        let mut header = Vec::new();
        Columns { params, fields }.write_header(&mut header).unwrap();
        let expected = format!("index,params.state,x,{},stdout.x,'=y\n", OUTCOME.join(","));
        assert_eq!(String::from_utf8(header).unwrap(), expected);
    }
}
