//! Which units of a job stand for which of its update, and what each of them keeps.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

use gleaner_protocol::search::MAX_SAMPLE;
use gleaner_workunits::bundle::Inventory;
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::params::{INDEX_VARIABLE, Params, RowHasher};
use gleaner_workunits::split::Split;
use gleaner_workunits::split::cubes::{self, CUBE};
use gleaner_workunits::{JobSpec, Name, StoredFile, UnitIndex};

use super::counters;
use super::search::Part;
use crate::model::{Job, ListedUnit, Tally, UnitRecord};

const FILES_NAMED: usize = 5;

type Key = [u8; 16];

/// What the files of two versions say of all their units.
#[derive(Debug, Clone, Default)]
pub struct Files {
    changed: Vec<InnerPath>,
    /// One of those that mention the index's variable.
    with_the_index: Option<InnerPath>,
}

impl Files {
    pub fn compare(old: &Inventory, new: &Inventory, not_inputs: &[InnerPath]) -> Self {
        let is_an_input = |path: &&InnerPath| !not_inputs.contains(path);
        let all = BTreeSet::from_iter(old.files.keys().chain(new.files.keys()).filter(is_an_input));
        let changed = all.into_iter().filter(|path| old.files.get(*path) != new.files.get(*path));
        let with_the_index = new.with_the_word.iter().find(is_an_input).cloned();
        Self { changed: changed.cloned().collect(), with_the_index }
    }
}

/// What a unit of the earlier job has to give.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    Result,
    /// The smaller cubes that it was split into.
    Parts,
    /// A checkpoint, or an attempt whose worker may yet report.
    Progress,
    /// It has half done its work in place, and must go on waiting for its user's word.
    Halt,
    Nothing,
}

/// A unit of either job, as far as matching needs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    /// With its own files, which no `--keep-done` may pass over.
    pub params: Key,
    pub index: UnitIndex,
    /// Of all else that it computes from, as far as that differs between units.
    work: Key,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pair {
    pub old: UnitIndex,
    pub new: UnitIndex,
    /// Otherwise only their parameters are the same.
    pub is_same: bool,
}

/// How two versions compare.
#[derive(Debug, Clone)]
pub struct Likeness {
    keep_done: bool,
    /// In words: what has changed for every unit.
    difference: Option<String>,
    /// An answer for another formula is none, whatever the user asks.
    has_another_formula: bool,
    is_worded_alike: bool,
    /// In words: how units get to know their index.
    index_use: Option<String>,
    keeps_checkpoints: bool,
    pub keeps_attempts: bool,
    keeps_votes: bool,
}

fn key<'a>(texts: impl IntoIterator<Item = &'a String>) -> Key {
    let mut hasher = RowHasher::default();
    hasher.add(texts);
    hasher.finish().half()
}

fn named(paths: &[InnerPath]) -> String {
    let first = Vec::from_iter(paths.iter().take(FILES_NAMED).map(InnerPath::as_str)).join(", ");
    first + if paths.len() > FILES_NAMED { " and more" } else { "" }
}

impl Likeness {
    pub fn new(old: &Job, new: &Job, files: &Files, keep_done: bool) -> Self {
        let (was, is) = (&*old.spec, &*new.spec);
        let has_another_formula = was.split.formula() != is.split.formula();
        let has_other_inputs =
            (&was.inputs_from, &old.metadata.inputs) != (&is.inputs_from, &new.metadata.inputs);
        let differences = [
            (has_another_formula, "the formula has changed".to_owned()),
            (was.in_place != is.in_place, "`in_place` has changed".into()),
            (!files.changed.is_empty(), format!("files have changed ({})", named(&files.changed))),
            (has_other_inputs, "`inputs_from` gives other results".into()),
            (
                is.done_when.is_some() && was.done_when != is.done_when,
                "`done_when` has changed".into(),
            ),
            (was.kind != is.kind, "`kind` has changed".into()),
            (was.script_meaning() != is.script_meaning(), "the script has changed".into()),
        ];
        let shows_it = is.shows_the_index(&new.metadata.columns.params);
        let in_a_file =
            files.with_the_index.as_ref().map(|it| format!("{it} has {INDEX_VARIABLE}"));
        let checks = |spec: &JobSpec| (spec.quorum, spec.tolerance, spec.compare_stdout);
        Self {
            keep_done,
            difference: differences.into_iter().find(|it| it.0).map(|it| it.1),
            has_another_formula,
            is_worded_alike: (&was.command, &was.env) == (&is.command, &is.env),
            index_use: shows_it.then(|| "the job uses the index".to_owned()).or(in_a_file),
            keeps_checkpoints: was.saves_like(is),
            keeps_attempts: was.saves_like(is) && was.ends_like(is),
            keeps_votes: checks(was) == checks(is),
        }
    }

    /// Whether units with the same parameters compute the same in both.
    pub fn changes_nothing(&self) -> bool {
        self.difference.is_none() && self.is_worded_alike
    }

    /// `new` is the update's.
    pub fn worth(&self, unit: &UnitRecord, new: &JobSpec) -> Worth {
        let life = &unit.lifecycle;
        let is_a_success = unit.tally.exit_code.is_none_or(|code| new.is_success(code));
        let has_saved = life.checkpoints_for(None).next().is_some();
        let is_trusted = self.keeps_votes || !unit.tally.clusters.contains(&Name::volunteers());
        match life.state() {
            _ if self.has_another_formula => Worth::Nothing,
            UnitState::Done if is_a_success && is_trusted => Worth::Result,
            UnitState::Done => Worth::Nothing,
            UnitState::Split => Worth::Parts,
            UnitState::Failed | UnitState::Cancelled
                if new.runs_once() && life.latest_attempt() > 0 =>
            {
                Worth::Halt
            }
            _ if has_saved && self.keeps_checkpoints => Worth::Progress,
            UnitState::Running | UnitState::Waiting
                if self.keeps_attempts && life.latest_attempt() > 0 =>
            {
                Worth::Progress
            }
            _ => Worth::Nothing,
        }
    }

    pub fn signature(
        &self,
        job: &Job,
        index: UnitIndex,
        row: Option<ListedUnit>,
        files: &[StoredFile],
    ) -> Signature {
        let file = Vec::from_iter(files.iter().map(|it| format!("{} {}", it.sha256, it.path)));
        let params = job.params(&UnitRecord::new(job.id, index), row);
        let mut sorted = params.clone();
        sorted.sort_keys();
        // A range's units have nothing else to tell them apart.
        let number = params.is_empty().then(|| index.to_string());
        let named = sorted.iter().flat_map(<[&String; 2]>::from);
        Signature {
            params: key(named.chain(&number).chain(&file)),
            index,
            work: self.work(job, index, &params),
        }
    }

    fn work(&self, job: &Job, index: UnitIndex, params: &Params) -> Key {
        let knows_its_index =
            self.index_use.is_some() || params.values().any(|it| it.contains(INDEX_VARIABLE));
        let own = format!("{:?}", knows_its_index.then_some(index));
        let meaning = (!self.is_worded_alike).then(|| job.spec.meaning(index, params)).flatten();
        key(meaning.iter().flatten().chain([&own]))
    }

    /// Units with the same parameters pair off: first those that have kept their place, and then in
    /// their order. Sorted by the old index.
    pub fn pair(&self, mut old: Vec<Signature>, mut new: Vec<Signature>) -> Vec<Pair> {
        old.sort_unstable();
        new.sort_unstable();
        new.dedup();
        let mut pairs = Vec::new();
        let mut join = |a: &Signature, b: &Signature| {
            let is_same = a.work == b.work && self.difference.is_none();
            pairs.push(Pair { old: a.index, new: b.index, is_same });
        };
        for was in old.chunk_by(|a, b| a.params == b.params) {
            let from = &new[new.partition_point(|it| it.params < was[0].params)..];
            let is = &from[..from.partition_point(|it| it.params == was[0].params)];
            let place = |among: &[Signature], unit: &Signature| {
                among.binary_search_by_key(&unit.index, |it| it.index).ok()
            };
            let mut free = is.iter().filter(|unit| place(was, unit).is_none());
            for unit in was {
                place(is, unit)
                    .map(|at| &is[at])
                    .or_else(|| free.next())
                    .inspect(|it| join(unit, it));
            }
        }
        pairs.sort_unstable();
        pairs
    }

    /// Whether the update takes the unit over.
    pub fn takes(&self, pair: Pair, worth: Worth) -> bool {
        match worth {
            Worth::Result | Worth::Parts => pair.is_same || self.keep_done,
            Worth::Progress | Worth::Halt => pair.is_same,
            Worth::Nothing => false,
        }
    }

    /// The parts of the cubes that are taken over get the indices from `first` on. `parts` are
    /// sorted, each with its root.
    pub fn pair_parts(
        &self,
        roots: &HashMap<UnitIndex, Pair>,
        parts: &[(UnitIndex, UnitIndex)],
        first: i64,
    ) -> Vec<Pair> {
        let taken = parts.iter().filter_map(|(part, root)| Some((*part, roots.get(root)?)));
        let pair = |((old, root), new): ((UnitIndex, &Pair), UnitIndex)| Pair {
            old,
            new,
            is_same: root.is_same && (old == new || self.index_use.is_none()),
        };
        taken.zip((first..).map(UnitIndex)).map(pair).collect()
    }

    /// For pairs that have a result: why some run again, or what may be wrong with keeping them.
    pub fn remark(&self, mut done: impl Iterator<Item = Pair> + Clone) -> Option<String> {
        let has_moved = done.clone().any(|pair| pair.old != pair.new);
        let moved = self.index_use.as_ref().filter(|_| has_moved);
        if self.has_another_formula {
            return Some("the formula has changed, so all cubes run again".to_owned());
        } else if self.keep_done {
            return moved.map(|it| {
                format!("rows that have moved keep the results of their old index, though {it}")
            });
        }
        done.find(|pair| !pair.is_same)?;
        let cause = match (&self.difference, moved) {
            (Some(difference), _) => difference.clone(),
            _ if !self.is_worded_alike => "the command or `env` has changed".to_owned(),
            (_, Some(index_use)) => format!("their rows have moved, and {index_use}"),
            _ => "their indices have changed".to_owned(),
        };
        Some(format!("done units run again, since {cause}; --keep-done would keep them"))
    }
}

/// Where a job whose units are computed may have the unit that was at `old`.
pub fn finder(job: &Job) -> impl Fn(UnitIndex, &Params) -> Vec<UnitIndex> {
    let in_grid = if let Split::Grid(grid) = &job.spec.split { Some(grid.finder()) } else { None };
    move |old, params| {
        let found = match &in_grid {
            Some(find) => find(params),
            None => params.get(CUBE).map(|cube| cubes::position_of(cube)),
        };
        let places = [old].into_iter().chain(found.map(UnitIndex));
        places
            .filter(|&index| job.spec.split.position(index, job.progress.total).is_some())
            .collect()
    }
}

/// Gives the update its unit for `unit`. A part that keeps nothing still gets one, to cover its cube.
pub fn inherit(
    (old, unit): (&Job, &UnitRecord),
    (new, index): (&mut Job, UnitIndex),
    part: Option<Part>,
    is_taken: bool,
) -> UnitRecord {
    let mut heir = UnitRecord::new(new.id, index);
    if let Some(part) = part {
        heir.tally.part = Some(part);
        counters::count(new, &heir, 1);
    }
    let (is_done, runs_once) = (unit.lifecycle.state() == UnitState::Done, new.spec.runs_once());
    counters::change(new, &mut heir, |heir| {
        if is_taken {
            heir.lifecycle = unit.lifecycle.inherited(runs_once);
            let (failed_at, losses, cost, is_held) = Default::default();
            let version = is_done.then(|| unit.tally.version.unwrap_or(old.version()));
            let part = heir.tally.part.take();
            heir.tally =
                Tally { failed_at, losses, cost, version, part, is_held, ..unit.tally.clone() };
            if !heir.lifecycle.state().is_settled() {
                (heir.tally.exit_code, heir.tally.witness, heir.tally.spent) =
                    (None, None, heir.tally.kept);
            }
        }
    });
    heir
}

/// The positions that must get a row though they keep nothing, so that the job's counters, which
/// list the rows beyond the first gap, stay small.
pub fn gaps(job: &Job) -> std::ops::Range<i64> {
    let progress = &job.progress;
    progress.expanded..progress.ahead.iter().nth_back(MAX_SAMPLE as usize).copied().unwrap_or(0)
}

/// Absent if the unit there has a row already.
pub fn fill(job: &mut Job, position: i64) -> Option<UnitRecord> {
    let index = job.spec.split.indices(position, job.progress.total).next()?;
    let mut unit =
        Some(UnitRecord::new(job.id, index)).filter(|_| !job.progress.has_row(position))?;
    counters::change(job, &mut unit, |_| ());
    Some(unit)
}
