//! A cluster's load over time. Old stretches are merged, so that the history stays small.

use gleaner_protocol::outlook::{Load, PastLoad};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// From each age on, a stretch of each length. All times here are in seconds.
pub const THINNING: [(i64, i64); 3] = [(3 * HOUR, 300), (7 * DAY, HOUR), (90 * DAY, DAY)];
pub const KEPT_FOR: i64 = 3650 * DAY;
/// A scavenger that works sends its load more often than this.
pub const LONGEST_GAP: i64 = 330;

pub fn instant(Load { cores, waiting_jobs, waiting_cores }: Load, at: i64) -> PastLoad {
    PastLoad {
        at,
        until: at,
        owner: cores.owner.into(),
        mpi: 0.0,
        placeholder: cores.placeholder.into(),
        idle: cores.idle.into(),
        unavailable: cores.unavailable.into(),
        waiting_jobs: waiting_jobs.into(),
        waiting_cores: waiting_cores.map(|cores| cores as f64),
    }
}

/// The stretches to write when a load is seen: the last one lasted until then, unless there was silence.
pub fn follow(last: Option<PastLoad>, seen: PastLoad) -> Vec<PastLoad> {
    let Some(last) = last.filter(|last| seen.at - last.until <= LONGEST_GAP) else {
        return vec![seen];
    };
    let at = seen.at.max(last.until);
    let (last, seen) = (PastLoad { until: at, ..last }, PastLoad { at, until: at, ..seen });
    match seen == (PastLoad { at, ..last }) {
        true => vec![last],
        false => vec![last, seen],
    }
}

/// The mean of what these stretches cover from `at` to `until`. Absent if they cover none of it.
pub fn mean(loads: &[PastLoad], at: i64, until: i64) -> Option<PastLoad> {
    let time = |load: &PastLoad| (load.until.min(until) - load.at.max(at)).max(0) as f64;
    let mean = |part: fn(&PastLoad) -> Option<f64>| {
        let known = loads.iter().filter_map(|load| Some((part(load)?, time(load))));
        let (sum, total) =
            known.fold((0.0, 0.0), |(sum, total), (it, time)| (sum + it * time, total + time));
        (total > 0.0).then(|| sum / total)
    };
    Some(PastLoad {
        at,
        until,
        owner: mean(|load| Some(load.owner))?,
        mpi: mean(|load| Some(load.mpi.min(load.owner)))?,
        placeholder: mean(|load| Some(load.placeholder))?,
        idle: mean(|load| Some(load.idle))?,
        unavailable: mean(|load| Some(load.unavailable))?,
        waiting_jobs: mean(|load| Some(load.waiting_jobs))?,
        waiting_cores: mean(|load| load.waiting_cores),
    })
}

/// Merges the stretches that begin within the same `step`.
pub fn thin(loads: &[PastLoad], step: i64) -> Vec<PastLoad> {
    let merged = |group: &[PastLoad]| mean(group, group.first()?.at, group.last()?.until);
    loads.chunk_by(|one, next| one.at / step == next.at / step).filter_map(merged).collect()
}

/// The means over equal parts of a period. `loads` are in order.
pub fn columns(loads: &[PastLoad], at: i64, step: i64, count: i64) -> Vec<Option<PastLoad>> {
    let column = |start: i64| {
        let loads = &loads[loads.partition_point(|load| load.until <= start)..];
        mean(&loads[..loads.partition_point(|load| load.at < start + step)], start, start + step)
    };
    (0..count).map(|place| column(at + place * step)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owned(at: i64, until: i64, owner: f64) -> PastLoad {
        PastLoad { at, until, owner, ..PastLoad::default() }
    }

    #[test]
    fn a_load_lasts_until_the_next_but_not_through_silence() {
        let last = Some(owned(0, 10, 4.0));
        assert_eq!(follow(last, owned(200, 200, 4.0)), [owned(0, 200, 4.0)]);
        assert_eq!(follow(last, owned(200, 200, 8.0)), [owned(0, 200, 4.0), owned(200, 200, 8.0)]);
        assert_eq!(follow(last, owned(900, 900, 4.0)), [owned(900, 900, 4.0)]);
    }

    #[test]
    fn thinning_keeps_the_core_time() {
        let loads = Vec::from_iter((0..DAY / 5).map(|n| owned(n * 5, n * 5 + 5, (n % 7) as f64)));
        let area = |loads: &[PastLoad]| {
            loads.iter().map(|it| it.owner * (it.until - it.at) as f64).sum::<f64>()
        };
        let thinned = THINNING.iter().fold(loads.clone(), |loads, &(_, step)| thin(&loads, step));
        assert!(thinned.len() == 1 && (area(&thinned) - area(&loads)).abs() < 1e-3);
    }

    #[test]
    fn columns_weigh_by_time_and_show_gaps() {
        let loads = [owned(0, 15, 4.0), owned(15, 20, 8.0), owned(35, 40, 1.0)];
        let owners = columns(&loads, 0, 10, 4).into_iter().map(|load| Some(load?.owner));
        assert_eq!(Vec::from_iter(owners), [Some(4.0), Some(6.0), None, Some(1.0)]);
    }
}
