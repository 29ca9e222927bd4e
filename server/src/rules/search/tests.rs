use std::collections::BTreeMap;

use gleaner_protocol::work::End;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Streams;
use gleaner_workunits::split::cubes::{self, CUBE};
use gleaner_workunits::{AttemptId, Name, WorkerId};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::model::Attempt;
use crate::rules::counters::Entry;
use crate::rules::{sample, tiles};

const VARIABLES: u32 = 6;

/// What the database holds.
struct World {
    job: Job,
    units: BTreeMap<UnitIndex, UnitRecord>,
    attempts: Vec<Attempt>,
}

impl World {
    fn new() -> Self {
        let cubes = "cnf = 'f', variables = [1, 2], resplit_after = '1min', resplit_depth = 2";
        let mut job = Job::for_a_test(&format!("command = ['a']\nsplit.cubes = {{ {cubes} }}"), 4);
        job.metadata.variables = vec![1, 2];
        job.metadata.space = Some(Space { variables: VARIABLES, log_volume: 0.0 });
        Self { job, units: BTreeMap::new(), attempts: Vec::new() }
    }

    fn unit(&self, index: i64) -> UnitRecord {
        let index = UnitIndex(index);
        self.units.get(&index).cloned().unwrap_or(UnitRecord::new(self.job.id, index))
    }

    fn cube(&self, unit: &UnitRecord) -> Vec<Literal> {
        cnf::literals(&self.job.params(unit, None)[CUBE])
    }

    fn keep(&mut self, units: impl IntoIterator<Item = UnitRecord>) {
        self.units.extend(units.into_iter().map(|unit| (unit.index, unit)));
    }

    fn lease(&mut self, mut unit: UnitRecord) {
        unit.tally.fixed = cubes::fixed_by(&self.cube(&unit));
        let number = counters::lease(&mut self.job, &mut unit, None).number;
        let (id, worker, cluster) = (AttemptId::random(), WorkerId::random(), Name::no_cluster());
        let (job, index, started) = (unit.job, unit.index, true);
        let (account, node, lease_sequence, resumed_from, kept) = Default::default();
        let (safe_tick, charged_from, ended, outcome) = Default::default();
        #[rustfmt::skip]
        self.attempts.push(Attempt {
            id, job, index, number, worker, account, cluster, node, lease_sequence, resumed_from,
            started, kept, safe_tick, charged_from, ended, outcome,
        });
        self.keep([unit]);
    }

    /// Any attempt may speak, however late, or be taken for lost.
    fn hear(&mut self, random: &mut StdRng) {
        let place = random.random_range(0..self.attempts.len());
        let mut unit = self.unit(self.attempts[place].index.0);
        let (cube, attempt) = (self.cube(&unit), &mut self.attempts[place]);
        let branching = Branching(std::array::from_fn(|_| random.random_range(0..VARIABLES + 2)));
        let endings = [
            Ending::Split { branching },
            Ending::Finished { outputs: Vec::new() },
            Ending::Failed { reason: String::new() },
            Ending::Yielded,
        ];
        let (ending, number) = (endings.choose(random).unwrap().clone(), attempt.number);
        let time = Span::from_secs(random.random_range(0..120));
        let mut entry = Entry { job: &mut self.job, unit: &mut unit, attempt, tick: 0 };
        if entry.attempt.outcome.is_none() && random.random_ratio(1, 4) {
            entry.presume_since(Ending::Lost, 30_000);
        } else {
            let is_split = ending == endings[0];
            entry.end(End { exit_code: Some(20), ..End::new(ending, time) }, &Streams::default());
            self.attempts.swap_remove(place);
            if is_split {
                let parts = split(&mut self.job, &mut unit, &cube, branching, (number, time));
                self.keep(parts);
            }
        }
        self.keep([unit]);
    }

    fn step(&mut self, random: &mut StdRng) {
        let mut unit = self.unit(random.random_range(0..self.job.progress.places()));
        let change = match random.random_range(0..20) {
            0 => counters::cancel,
            1 => counters::start_over,
            2 | 3 => counters::retry,
            4..12 if unit.lifecycle.state() == UnitState::Waiting => return self.lease(unit),
            _ if self.attempts.is_empty() => return,
            _ => return self.hear(random),
        };
        change(&mut self.job, &mut unit);
        self.keep([unit]);
    }

    /// Gives the verdict.
    fn check(&self) -> SatVerdict {
        let units = Vec::from_iter((0..self.job.progress.places()).map(|index| self.unit(index)));
        let leaves = units.iter().filter(|it| it.lifecycle.state() != UnitState::Split);
        let leaves = Vec::from_iter(leaves.map(|it| (self.cube(it), it.lifecycle.state())));
        let mut done = 0.0;
        for bits in 0..1 << VARIABLES {
            let holds = |it: &Literal| (bits >> (it.abs() - 1) & 1 == 1) == (*it > 0);
            let covering = Vec::from_iter(leaves.iter().filter(|it| it.0.iter().all(holds)));
            assert_eq!(covering.len(), 1, "{bits:b} in {leaves:?}");
            done += f64::from(covering[0].1 == UnitState::Done) / f64::from(1 << VARIABLES);
        }
        let count = |state| leaves.iter().filter(|it| it.1 == state).count() as i64;
        let counts = self.job.progress.counts();
        assert_eq!(
            [counts.waiting, counts.running, counts.done, counts.failed, counts.cancelled],
            [0, 1, 2, 3, 4].map(|state| count(UnitState::ALL[state]))
        );
        for ((_, tile, split), unit) in tiles::map(&self.job.progress).into_iter().zip(&units) {
            let shown = [tile.waiting, tile.running, tile.done, tile.failed, tile.cancelled, split];
            assert_eq!(
                shown,
                [0, 1, 2, 3, 4, 5]
                    .map(|it| i64::from(UnitState::ALL[it] == unit.lifecycle.state()))
            );
        }
        assert!((self.job.fraction() - done).abs() < 1e-9);
        let (verdict, _) = verdict(&self.job).unwrap();
        assert_eq!(verdict == SatVerdict::Unsatisfiable, done == 1.0);
        verdict
    }
}

#[test]
fn the_leaves_cover_the_space_exactly_and_the_counters_agree() {
    let (mut splits, mut refuted) = (0, 0);
    for seed in 0..100 {
        let (mut world, mut random) = (World::new(), StdRng::seed_from_u64(seed));
        if seed % 2 == 1 {
            let drawn = sample::draw(&mut world.job, 2, &mut random).unwrap();
            world.keep(drawn);
        }
        for _ in 0..150 {
            world.step(&mut random);
            refuted += u32::from(world.check() == SatVerdict::Unsatisfiable);
        }
        splits += world.job.progress.search.split;
    }
    assert!(splits > 100 && refuted > 10, "{splits} {refuted}");
}
