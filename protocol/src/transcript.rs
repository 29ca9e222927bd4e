//! Attempts' output as one text, for people.

use std::collections::HashMap;
use std::io::{self, Write};

use gleaner_workunits::UnitIndex;

use crate::jobs::AttemptLog;

/// Turns repeated looks at attempts into text that shows each byte once.
#[derive(Debug, Default)]
pub struct Transcript {
    /// How much of each running attempt's two streams has been shown.
    shown: HashMap<(UnitIndex, u32), [u64; 2]>,
    /// The heading under which the last text stands.
    heading: String,
    line_is_open: bool,
}

impl Transcript {
    pub fn news(&mut self, attempt: &AttemptLog) -> io::Result<Vec<u8>> {
        let AttemptLog { index, number, cluster, node, resumed, outcome, streams, .. } = attempt;
        let from = if *resumed { ", from a checkpoint" } else { "" };
        let name = format!("unit {index}, attempt {number} on {node} ({cluster}){from}");
        let (mut text, mut shown) =
            (Vec::new(), self.shown.remove(&(*index, *number)).unwrap_or_default());
        let streams = [("stdout", &streams.stdout), ("stderr", &streams.stderr)];
        for ((stream, output), shown) in streams.into_iter().zip(&mut shown) {
            if output.written() > *shown {
                self.head(format!("{name}: {stream}"), &mut text)?;
                text.extend(output.after(std::mem::replace(shown, output.written())));
                self.line_is_open = !text.ends_with(b"\n");
            }
        }
        match outcome {
            Some(outcome) => self.head(format!("{name}: {outcome}"), &mut text)?,
            None => drop(self.shown.insert((*index, *number), shown)),
        }
        Ok(text)
    }

    fn head(&mut self, heading: String, text: &mut Vec<u8>) -> io::Result<()> {
        if heading != self.heading {
            let line_end = if std::mem::take(&mut self.line_is_open) { "\n" } else { "" };
            writeln!(text, "{line_end}==> {heading} <==")?;
            self.heading = heading;
        }
        Ok(())
    }
}
