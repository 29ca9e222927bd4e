//! Draws a job's sample. Its units get their rows at once, and no other unit starts until a resume.

use gleaner_protocol::search::MAX_SAMPLE;
use gleaner_workunits::{Invalid, Span, invalid};
use rand::{Rng, RngExt};

use super::counters;
use crate::error::{Error, Result};
use crate::model::{Job, UnitRecord};

pub fn check_size(size: u32) -> Result<(), Invalid> {
    match size {
        1..=MAX_SAMPLE => Ok(()),
        _ => Err(invalid!("a sample may have from 1 to {MAX_SAMPLE} units")),
    }
}

/// Makes the sample as large as `size`, or as the job, and gives the units that it adds.
pub fn draw(job: &mut Job, size: u32, random: &mut impl Rng) -> Result<Vec<UnitRecord>> {
    check_size(size)?;
    let (progress, mut drawn) = (&job.progress, Vec::new());
    let refusal = |why| Err(Error::Conflict(format!("cannot sample the job: {why}")));
    if progress.is_cut_short() {
        return refusal(format!("it is {}", progress.state()));
    } else if progress.open || progress.mpi.is_some() {
        return refusal("it has no fixed set of units to draw from".into());
    } else if progress.sample.is_none() && progress.unexpanded() < progress.total {
        return refusal("it has gone on with all of its units; leave out --sample".into());
    }
    let (total, earlier) = (progress.total, progress.sample.unwrap_or_default());
    let more = i64::from(size.saturating_sub(earlier)).min(progress.unexpanded());
    while (drawn.len() as i64) < more {
        let position = random.random_range(0..total);
        let index = job.spec.split.indices(position, total).next();
        if let Some(index) = index.filter(|_| !job.progress.has_row(position)) {
            let mut unit = UnitRecord::new(job.id, index);
            counters::change(job, &mut unit, |unit| unit.tally.cost = Some(Span::ZERO));
            drawn.push(unit);
        }
    }
    job.progress.sample = Some(earlier + drawn.len() as u32);
    Ok(drawn)
}
