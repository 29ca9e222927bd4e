//! Compares what a job asks for with what its done units have used.

use gleaner_protocol::work::End;
use gleaner_workunits::job::Needs;
use gleaner_workunits::{JobSpec, Size, Span, counted};
use serde::{Deserialize, Serialize};

/// Fewer say little of the rest.
const ENOUGH_UNITS: i64 = 3;
/// Below this, a program's start outweighs its work.
const ENOUGH_TIME: Span = Span::from_secs(1);
/// Smaller differences cost no node a unit.
const MEMORY_THAT_MATTERS: Size = Size::mebibytes(256);
const TIME_THAT_MATTERS: Span = Span::from_secs(60);
/// What a core's share of a node commonly is.
const USUAL_MEMORY: Size = Size::gibibytes(2);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Use {
    units: i64,
    /// Sums over the attempts that made results.
    time: Span,
    cpu: Span,
    longest: Span,
    peak_memory: Size,
}

impl Use {
    /// `peak_memory` is that of the unit, over all its resumes.
    pub fn note(&mut self, end: &End, peak_memory: Option<Size>) {
        self.units += 1;
        (self.time, self.cpu) = (self.time + end.time, self.cpu + end.cpu);
        self.longest = self.longest.max(end.time);
        self.peak_memory = self.peak_memory.max(peak_memory.unwrap_or_default());
    }

    /// Each `needs` that is far off, with its fix.
    pub fn advice(&self, spec: &JobSpec, total: i64) -> Vec<String> {
        if spec.mpi.is_some() || self.units < total.clamp(1, ENOUGH_UNITS) {
            return Vec::new();
        }
        let time = self.on_time(spec.unbroken_time());
        [self.on_cores(&spec.needs), self.on_memory(&spec.needs), time]
            .into_iter()
            .flatten()
            .collect()
    }

    fn on_cores(&self, needs: &Needs) -> Option<String> {
        let used = (self.time >= ENOUGH_TIME).then(|| self.cpu.seconds() / self.time.seconds())?;
        let (enough, asked) = ((used - 0.1).ceil().max(1.0), f64::from(needs.cores));
        let fix = match () {
            () if 2.0 * enough <= asked => format!("with {enough}, more would run at a time"),
            () if used > 1.5 * asked => {
                format!("raise it to {enough}, or they slow each other down")
            }
            () => return None,
        };
        let asked = counted(needs.cores, "core");
        Some(format!(
            "units keep {used:.1} cores busy, but `needs.cores` gives each {asked}; {fix}"
        ))
    }

    fn on_memory(&self, needs: &Needs) -> Option<String> {
        let Size(peak) = Some(self.peak_memory).filter(|peak| peak.0 > 0)?;
        let ample = Size::mebibytes(peak.saturating_add(peak / 2).div_ceil(64 << 20) * 64);
        let fix = match needs.memory {
            Some(asked) if asked.0 / 4 >= peak && asked.0 - peak >= MEMORY_THAT_MATTERS.0 => {
                format!("but `needs.memory` is {asked}; with {ample}, more may fit on a node")
            }
            Some(asked) if peak > asked.0 / 10 * 9 => {
                format!("and fail above their `needs.memory` of {asked}; {ample} would be safer")
            }
            None if peak / u64::from(needs.cores) > USUAL_MEMORY.0 => {
                format!("so too many may share a node; set `needs.memory` to {ample}")
            }
            _ => return None,
        };
        Some(format!("units use up to {} of memory, {fix}", self.peak_memory.roughly()))
    }

    /// `expected` is zero where it chooses no placeholder.
    fn on_time(&self, expected: Span) -> Option<String> {
        let mean = Span::from_millis(self.time.millis() / self.units.unsigned_abs());
        let is_far_above =
            |a: Span, b: Span| a.millis() / 3 >= b.millis() && a - b >= TIME_THAT_MATTERS;
        let fix = match () {
            () if expected == Span::ZERO => return None,
            () if is_far_above(expected, self.longest) => "lower it, and they can use shorter gaps",
            () if is_far_above(mean, expected) => "raise it, or they start where they cannot end",
            () => return None,
        };
        let longest = self.longest.roughly();
        Some(format!("units take up to {longest}, but `needs.expected_time` is {expected}; {fix}"))
    }
}

#[cfg(test)]
mod tests {
    use gleaner_workunits::lifecycle::Ending;

    use super::*;
    use crate::model::Job;

    /// After so many units of 100 s.
    fn advice(needs: &str, units: usize, cores: f64, mebibytes: u64) -> String {
        let job =
            Job::for_a_test(&format!("command = ['a']\nsplit.range = '1-9'\n[needs]\n{needs}"), 9);
        let cpu = Span::from_millis((cores * 1e5) as u64);
        let (end, mut used) =
            (End { cpu, ..End::new(Ending::Lost, Span::from_secs(100)) }, Use::default());
        (0..units).for_each(|_| used.note(&end, Some(Size::mebibytes(mebibytes))));
        used.advice(&job.spec, 9).join("\n")
    }

    #[test]
    fn only_needs_that_are_far_off_are_named() {
        let cases = [
            ("cores = 8", 1.02, 10, "with 1, more would run"),
            ("cores = 8", 3.5, 10, "with 4, more"),
            ("cores = 1", 3.9, 10, "raise it to 4"),
            ("memory = '8GiB'", 1.0, 100, "with 192MiB, more may fit"),
            ("memory = '1GiB'", 1.0, 1000, "1536MiB would be safer"),
            ("", 1.0, 4096, "set `needs.memory` to 6GiB"),
            ("expected_time = '1h'", 1.0, 10, "lower it"),
            ("expected_time = '10s'", 1.0, 10, "raise it"),
        ];
        for (needs, cores, mebibytes, fix) in cases {
            let said = advice(needs, 3, cores, mebibytes);
            assert!(said.contains(fix) && !said.contains('\n'), "{needs}: {said}");
            assert_eq!(advice(needs, 2, cores, mebibytes), "");
        }
        assert_eq!(advice("cores = 8\nmemory = '1GiB'\nexpected_time = '3min'", 9, 6.0, 400), "");
        assert_eq!(advice("memory = '200MiB'", 9, 0.0, 5), "");
    }
}
