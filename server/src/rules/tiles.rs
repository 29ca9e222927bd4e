//! The map of a job's units. It is kept as they change, so that drawing it reads none of them.

use std::collections::BTreeMap;

use gleaner_protocol::jobs::UnitCounts;
use gleaner_workunits::is_default;
use gleaner_workunits::lifecycle::UnitState;
use serde::{Deserialize, Serialize};

use crate::model::Progress;

const MOST_TILES: i64 = 1200;

type Counts<const STATES: usize> = BTreeMap<i64, [i64; STATES]>;

/// Nearly all the units that have a row are done, so only the others are counted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    size: i64,
    /// By tile: the units that wait again, that run, and that have failed.
    unfinished: Counts<3>,
    /// And those that were cancelled, and split.
    #[serde(default, skip_serializing_if = "is_default")]
    closed: Counts<2>,
}

/// 1, 5, 10, 50 …: each divides the next, so that tiles can merge as an open job grows.
fn tile_size(total: i64) -> i64 {
    let sizes = (0..18).flat_map(|power| [1, 5].map(|digit| digit * 10i64.pow(power)));
    sizes.into_iter().find(|&size| (total - 1) / size < MOST_TILES).unwrap_or(i64::MAX)
}

fn add<const STATES: usize>(counts: &mut Counts<STATES>, tile: i64, more: [i64; STATES]) {
    let before = counts.remove(&tile).unwrap_or([0; STATES]);
    let sums = std::array::from_fn(|state| before[state] + more[state]);
    counts.extend((sums != [0; STATES]).then_some((tile, sums)));
}

fn merge<const STATES: usize>(counts: &mut Counts<STATES>, old: i64, new: i64) {
    std::mem::take(counts).into_iter().for_each(|(tile, it)| add(counts, tile * old / new, it));
}

impl Tiles {
    /// Counts a unit that has a row in, or with a `sign` of -1 out.
    pub fn count(&mut self, position: i64, total: i64, state: UnitState, sign: i64) {
        use UnitState::{Cancelled, Failed, Running, Split, Waiting};
        self.fit(total);
        let (tile, share) = (position / self.size, |it| sign * i64::from(it == state));
        add(&mut self.unfinished, tile, [Waiting, Running, Failed].map(share));
        add(&mut self.closed, tile, [Cancelled, Split].map(share));
    }

    fn fit(&mut self, total: i64) {
        let (old, new) = (self.size, tile_size(total));
        if std::mem::replace(&mut self.size, new) != new {
            merge(&mut self.unfinished, old, new);
            merge(&mut self.closed, old, new);
        }
    }
}

/// Each tile with the position of its first unit, and how many of its units were split.
pub fn map(progress: &Progress) -> Vec<(i64, UnitCounts, i64)> {
    let (mut tiles, places) = (progress.tiles.clone(), progress.places());
    tiles.fit(places);
    let describe = |start: i64| {
        let (tile, end) = (start / tiles.size, places.min(start + tiles.size));
        let [requeued, running, failed] = tiles.unfinished.get(&tile).copied().unwrap_or_default();
        let [dropped, split] = tiles.closed.get(&tile).copied().unwrap_or_default();
        let unexpanded = (end.min(progress.total) - start.max(progress.expanded)).max(0)
            - progress.ahead.range(start..end).count() as i64;
        let (total, waiting) = (end - start - split, requeued + unexpanded);
        let done = total - waiting - running - failed - dropped;
        let ended = UnitCounts { total, done, failed, ..UnitCounts::default() };
        match progress.is_cut_short() {
            true => (start, UnitCounts { cancelled: total - done - failed, ..ended }, split),
            false => (start, UnitCounts { waiting, running, cancelled: dropped, ..ended }, split),
        }
    };
    (0..).map(|tile| tile * tiles.size).take_while(|&start| start < places).map(describe).collect()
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
            (6, UnitCounts { total: 1, running: 1, ..Default::default() }, 0)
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
        assert_eq!((tiles.len(), tiles[0], tiles[1000].1.total), (1001, (0, first, 0), 1));
        progress.tiles.count(6, progress.total, UnitState::Running, -1);
        assert_eq!(map(&progress)[0].1.done, 7);
    }
}
