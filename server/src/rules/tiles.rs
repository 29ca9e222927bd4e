//! The map of a job's units. It is kept as they change, so that drawing it reads none of them.

use std::collections::BTreeMap;

use gleaner_protocol::jobs::UnitCounts;
use gleaner_workunits::lifecycle::UnitState;
use serde::{Deserialize, Serialize};

use crate::model::Progress;

const MOST_TILES: i64 = 1200;

/// Units are first leased in order, and nearly all of those are done. So only the others are counted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    size: i64,
    /// By tile: the units that wait again, that run, and that have failed.
    unfinished: BTreeMap<i64, [i64; 3]>,
}

/// 1, 5, 10, 50 …: each divides the next, so that tiles can merge as an open job grows.
fn tile_size(total: i64) -> i64 {
    let sizes = (0..18).flat_map(|power| [1, 5].map(|digit| digit * 10i64.pow(power)));
    sizes.into_iter().find(|&size| (total - 1) / size < MOST_TILES).unwrap_or(i64::MAX)
}

impl Tiles {
    /// Counts a unit that has been leased in, or with a `sign` of -1 out.
    pub fn count(&mut self, position: i64, total: i64, state: UnitState, sign: i64) {
        let states = [UnitState::Waiting, UnitState::Running, UnitState::Failed];
        self.fit(total);
        self.add(position / self.size, states.map(|it| sign * i64::from(it == state)));
    }

    fn add(&mut self, tile: i64, more: [i64; 3]) {
        let counts = self.unfinished.remove(&tile).unwrap_or_default();
        let sums = std::array::from_fn(|state| counts[state] + more[state]);
        self.unfinished.extend((sums != [0; 3]).then_some((tile, sums)));
    }

    fn fit(&mut self, total: i64) {
        let (old, new) = (self.size, tile_size(total));
        if std::mem::replace(&mut self.size, new) != new {
            for (tile, counts) in std::mem::take(&mut self.unfinished) {
                self.add(tile * old / new, counts);
            }
        }
    }
}

/// Each tile with the position of its first unit.
pub fn map(progress: &Progress) -> Vec<(i64, UnitCounts)> {
    let (mut tiles, is_cut_short) = (progress.tiles.clone(), progress.counts().cancelled > 0);
    tiles.fit(progress.total);
    let describe = |start: i64| {
        let total = tiles.size.min(progress.total - start);
        let leased = (progress.expanded - start).clamp(0, total);
        let [requeued, running, failed] =
            tiles.unfinished.get(&(start / tiles.size)).copied().unwrap_or_default();
        let ended = UnitCounts {
            total,
            failed,
            done: leased - requeued - running - failed,
            ..UnitCounts::default()
        };
        let rest = total - ended.done - failed;
        match is_cut_short {
            true => (start, UnitCounts { cancelled: rest, ..ended }),
            false => (start, UnitCounts { waiting: rest - running, running, ..ended }),
        }
    };
    (0..)
        .map(|tile| tile * tiles.size)
        .take_while(|&start| start < progress.total)
        .map(describe)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_merge_as_a_job_grows_and_stay_few() {
        let mut progress = Progress { total: 10, expanded: 9, ..Progress::default() };
        for (position, state) in
            [(1, UnitState::Failed), (6, UnitState::Running), (7, UnitState::Waiting)]
        {
            progress.tiles.count(position, progress.total, state, 1);
        }
        assert_eq!(
            map(&progress)[6],
            (6, UnitCounts { total: 1, running: 1, ..Default::default() })
        );

        progress.total = 100_000_001;
        let tiles = map(&progress);
        let first = UnitCounts {
            total: 100_000,
            waiting: 99_992,
            running: 1,
            done: 6,
            failed: 1,
            cancelled: 0,
        };
        assert_eq!((tiles.len(), tiles[0], tiles[1000].1.total), (1001, (0, first), 1));
        progress.tiles.count(6, progress.total, UnitState::Running, -1);
        assert_eq!(map(&progress)[0].1.done, 7);
    }
}
