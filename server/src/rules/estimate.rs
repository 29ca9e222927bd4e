//! A whole job's cost, from that of a random sample of its units.

use std::collections::BTreeMap;

use gleaner_protocol::search::{CostEstimate, UnitCost};
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::{UnitIndex, counted};

use crate::model::{UnitRecord, hours, millis};

const HEAVIEST_NAMED: usize = 5;
/// Fewer show too little of the spread.
const SMALLEST_TRUSTED: usize = 10;
/// A few units dominate if a tenth of the sample, and at most this many, have this share of its cost.
const FEW: usize = 10;
const DOMINANT_SHARE: f64 = 0.6;

/// What the units that were drawn have cost, each with all that it was split into.
#[derive(Default)]
pub struct Costs {
    hours: BTreeMap<UnitIndex, f64>,
    unfinished: usize,
}

impl Costs {
    pub fn add(&mut self, unit: &UnitRecord) {
        let Some(cost) = unit.tally.cost else { return };
        let root = unit.tally.part.as_ref().map_or(unit.index, |part| part.root);
        *self.hours.entry(root).or_default() += hours(millis(cost));
        self.unfinished +=
            usize::from(!matches!(unit.lifecycle.state(), UnitState::Done | UnitState::Split));
    }

    /// For a job of `total` units, each with so many cores.
    pub fn estimate(self, total: i64, cores: u32) -> CostEstimate {
        let cost = |(index, hours)| UnitCost { index, core_hours: hours * f64::from(cores) };
        let mut units = Vec::from_iter(self.hours.into_iter().map(cost));
        units.sort_by(|a, b| b.core_hours.total_cmp(&a.core_hours));
        let costs = Vec::from_iter(units.iter().map(|unit| unit.core_hours));
        let [low, core_hours, high] = interval(&costs, total as f64);
        let mut doubts = Vec::from_iter(doubt(&costs).filter(|_| (costs.len() as i64) < total));
        doubts.extend((self.unfinished > 0).then(|| {
            let units = counted(self.unfinished, "unit");
            format!("{units} of the sample did not finish, so the job may cost far more")
        }));
        units.truncate(HEAVIEST_NAMED);
        CostEstimate { core_hours, low, high, units: costs.len() as u32, heaviest: units, doubts }
    }
}

/// The total, between the ends of its 95% interval. Run times are skewed, which puts Student's
/// interval too low, so this is Hall's (1992) cubic transformation of it.
fn interval(costs: &[f64], total: f64) -> [f64; 3] {
    let (count, sum) = (costs.len() as f64, costs.iter().sum::<f64>());
    let mean = sum / count.max(1.0);
    let moment = |power| costs.iter().map(|it| (it - mean).powi(power)).sum::<f64>() / count;
    let (variance, unseen) = (moment(2), 1.0 - count / total);
    if !variance.is_normal() || unseen <= 0.0 {
        return [mean * total; 3];
    }
    let error = (variance / (count - 1.0) * unseen).sqrt();
    let end = |t: f64, skewness: f64| {
        let a = skewness / (3.0 * count.sqrt());
        let t = if a.abs() < 1e-6 { t } else { ((1.0 + 3.0 * a * (t - a / 2.0)).cbrt() - 1.0) / a };
        (mean - error * t) * total
    };
    let (t, skewness) = (student(count - 1.0), moment(3) / variance.powf(1.5));
    // A sample that has missed the tail shows too little skew: take at least a gamma distribution's.
    let least_skewness = 2.0 * variance.sqrt() / mean;
    [end(t, skewness).max(sum), mean * total, end(-t, skewness.max(least_skewness))]
}

/// The 97.5th percentile of Student's distribution, by its Cornish–Fisher series.
fn student(freedom: f64) -> f64 {
    [1.5895, 2.5558, 2.8225, 2.3723, 1.96].into_iter().fold(0.0, |sum, term| sum / freedom + term)
}

/// `costs` has the heaviest first.
fn doubt(costs: &[f64]) -> Option<String> {
    let few = costs.len().div_ceil(10).min(FEW);
    let share = costs[..few].iter().sum::<f64>() / costs.iter().sum::<f64>();
    let cause = if share > DOMINANT_SHARE && costs.len() > 2 {
        let (units, percent) = (counted(few, "unit"), (100.0 * share).floor());
        format!("a few units dominate: {percent}% of the sample's cost is that of {units}")
    } else if costs.len() < SMALLEST_TRUSTED {
        format!("the sample has fewer than {SMALLEST_TRUSTED} units")
    } else {
        return None;
    };
    Some(format!("{cause}, so the interval cannot be trusted"))
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::model::Job;
    use crate::rules::sample;

    const TOTAL: usize = 2000;

    fn log_normal(random: &mut StdRng, sigma: f64) -> f64 {
        let [radius, angle] = [random.random::<f64>(), random.random()];
        let normal = (-2.0 * (1.0 - radius).ln()).sqrt() * (std::f64::consts::TAU * angle).cos();
        (sigma * normal).exp()
    }

    /// Of 200 samples: those whose interval holds the total, and those that are doubted.
    fn trials(size: u32, sigma: f64) -> (usize, usize) {
        let trial = |seed| {
            let mut random = StdRng::seed_from_u64(seed);
            let mut all = Vec::from_iter((0..TOTAL).map(|_| log_normal(&mut random, sigma)));
            // So that a sample from any one part of the job would miss.
            all.sort_by(f64::total_cmp);
            let mut job = Job::for_a_test("command = ['a']\nsplit.range = '0-1999'", TOTAL as i64);
            let drawn = sample::draw(&mut job, size, &mut random).unwrap();
            let hours = drawn.iter().map(|it| (it.index, all[it.index.0 as usize])).collect();
            let estimate = Costs { hours, unfinished: 0 }.estimate(TOTAL as i64, 1);
            assert_eq!(estimate.units, size);
            let holds = (estimate.low..=estimate.high).contains(&all.iter().sum());
            (usize::from(holds), estimate.doubts.len())
        };
        (0..200).map(trial).fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
    }

    #[test]
    fn the_interval_holds_the_total_about_as_often_as_it_claims() {
        for (size, sigma) in [(30, 0.5), (30, 1.0), (100, 1.0), (1000, 1.0)] {
            let (held, doubted) = trials(size, sigma);
            println!("{size} units, sigma {sigma}: held {held}, doubted {doubted}");
            assert!(
                (182..=197).contains(&held) && doubted <= 10,
                "{size} {sigma}: {held} {doubted}"
            );
        }
    }

    #[test]
    fn a_sample_that_few_units_dominate_is_doubted() {
        let (held, doubted) = trials(50, 3.0);
        println!("50 units, sigma 3: held {held}, doubted {doubted}");
        assert!(doubted >= 190, "{doubted}");
    }

    #[test]
    fn a_sample_with_no_spread_or_no_rest_gives_one_figure() {
        assert_eq!(interval(&[2.0], 10.0), [20.0; 3]);
        assert_eq!(interval(&[0.0; 3], 10.0), [0.0; 3]);
        assert_eq!(interval(&[1.0, 5.0], 2.0), [6.0; 3]);
        assert_eq!(interval(&[], 2.0), [0.0; 3]);
    }
}
