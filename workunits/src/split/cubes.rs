//! The `cubes` splitter: a formula, and a unit for each assignment of some of its variables.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::cover::Cover;
use super::weights::Weights;
use crate::cnf::{self, Header, Item, Literal, MAX_LINE, as_text};
use crate::params;
use crate::text::{Encoding, Lines};
use crate::{Invalid, Span, invalid, is_default};

/// The parameter that holds a unit's literals.
pub const CUBE: &str = "cube";
/// The parameter that names the formula with the cube fixed, and that file.
pub const CNF: &str = "cnf";
pub const CNF_FILE: &str = "cube.cnf";
/// With one more there would be more units than a job may have.
const MAX_FIXED: usize = 39;
/// Choosing among more would take too much memory.
const MAX_CANDIDATES: u32 = 10_000_000;
const USUAL_DEPTH: u32 = 8;
const MAX_DEPTH: u32 = 100;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Cubes<F> {
    pub cnf: F,
    pub variables: Option<Variables>,
    pub file: Option<F>,
    /// The cubes of `file` need not cover every assignment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial: bool,
    /// A cube that has run for this long is replaced by smaller ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resplit_after: Option<Span>,
    /// How often that may happen on the way to one cube; 8 by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resplit_depth: Option<u32>,
}

impl<F> Cubes<F> {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let cause = match (self.resplit_after, self.resplit_depth) {
            _ if self.variables.is_some() == self.file.is_some() => {
                "needs either `variables` or `file`"
            }
            (Some(Span::ZERO), _) => "needs a `resplit_after` above 0",
            (None, Some(_)) => "has `resplit_depth`, which needs `resplit_after`",
            (_, Some(depth)) if depth > MAX_DEPTH => {
                &format!("may have a `resplit_depth` of at most {MAX_DEPTH}")
            }
            _ => return Ok(()),
        };
        Err(invalid!("split.cubes {cause}"))
    }

    /// How long a cube may run that has come of so many splits. Absent if it is split no further.
    pub fn time_at(&self, depth: u32) -> Option<Span> {
        self.resplit_after.filter(|_| depth < self.resplit_depth.unwrap_or(USUAL_DEPTH))
    }
}

/// What a job's cubes are part of, as it is submitted.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Space {
    /// How many the formula has.
    pub variables: u32,
    /// The sum of 2^-length over the cubes, as a power of two, since it may be far too small for
    /// a float. It is 0 unless cubes overlap or leave gaps.
    pub log_volume: f64,
}

impl Space {
    fn add(&mut self, cube: &[Literal]) {
        let (old, new) = (self.log_volume, -f64::from(fixed_by(cube)));
        self.log_volume = old.max(new) + (1.0 + (-(old - new).abs()).exp2()).log2();
    }

    /// Of a cube that fixes so many variables, from 0 to 1.
    pub fn share(self, fixed: u32) -> f64 {
        (-f64::from(fixed) - self.log_volume).exp2()
    }
}

/// How many variables the cube fixes.
pub fn fixed_by(cube: &[Literal]) -> u32 {
    HashSet::<u32>::from_iter(cube.iter().map(|it| it.unsigned_abs())).len() as u32
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "`variables` must be a number, or a list of variables' numbers")]
pub enum Variables {
    Count(usize),
    These(Vec<u32>),
}

impl Variables {
    /// Reads the formula through, so that it is checked as well.
    pub fn choose(&self, formula: &Path) -> Result<(Vec<u32>, Space), Invalid> {
        let count = match self {
            Self::Count(count) => *count,
            Self::These(variables) => variables.len(),
        };
        if count > MAX_FIXED {
            return Err(invalid!("`variables`: at most {MAX_FIXED} can be fixed"));
        }
        let whole = |variables| Space { variables, log_volume: 0.0 };
        let Self::These(variables) = self else {
            let (variables, header) = most_constraining(formula, count)?;
            return Ok((variables, whole(header.variables)));
        };
        let (most, mut seen) = (Formula::read(formula)?.header.variables, HashSet::new());
        match variables.iter().find(|&&it| !(1..=most).contains(&it) || !seen.insert(it)) {
            Some(wrong) => {
                Err(invalid!("`variables`: {wrong} is repeated, or not from 1 to {most}"))
            }
            None => Ok((variables.clone(), whole(most))),
        }
    }
}

/// The same for the same clauses, in any order.
#[derive(Default, PartialEq, Eq)]
struct Checksum(u64);

impl Checksum {
    fn add(&mut self, clause: &[Literal]) {
        let (mut clause, mut hasher) = (clause.to_vec(), DefaultHasher::new());
        clause.sort_unstable();
        clause.hash(&mut hasher);
        self.0 = self.0.wrapping_add(hasher.finish());
    }
}

pub struct Formula {
    header: Header,
    clauses: Checksum,
}

impl Formula {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let mut clauses = Checksum::default();
        let header = cnf::read(path, |item| {
            if let Item::Clause(clause) = item {
                clauses.add(clause);
            }
            Ok::<_, Invalid>(())
        })?;
        Ok(Self { header, clauses })
    }
}

fn most_constraining(formula: &Path, count: usize) -> Result<(Vec<u32>, Header), Invalid> {
    let mut weights = Weights::default();
    let header = cnf::read(formula, |item| {
        match item {
            Item::Comment(_) => {}
            Item::Clause(literals)
                if literals.iter().any(|it| it.unsigned_abs() > MAX_CANDIDATES) =>
            {
                return Err(invalid!("it has over {MAX_CANDIDATES} variables; list those to fix"));
            }
            Item::Clause(literals) => {
                for &literal in literals {
                    weights.add(literal.unsigned_abs(), literal > 0, literals.len());
                }
            }
        }
        Ok(())
    })?;
    let mut free = Vec::from_iter(weights.free());
    if free.len() < count {
        return Err(invalid!("`variables`: the formula has only {} free ones", free.len()));
    }
    free.sort_unstable_by(|&a, &b| weights.compare(a, b));
    Ok((free[..count].to_vec(), header))
}

/// The last variable varies fastest, and false comes before true.
pub fn cube_at(variables: &[u32], position: i64) -> String {
    let literal = |(variable, bit): (&u32, usize)| {
        format!("{}{variable}", if position >> bit & 1 == 1 { "" } else { "-" })
    };
    variables.iter().zip((0..variables.len()).rev()).map(literal).collect::<Vec<_>>().join(" ")
}

/// Where [`cube_at`] has a cube with these signs.
pub fn position_of(cube: &str) -> i64 {
    cube.split(' ')
        .fold(0, |position, literal| position << 1 | i64::from(!literal.starts_with('-')))
}

/// A cube a line, as `1 -2`, `1 -2 0` or `a 1 -2 0`. In an iCNF file, the other lines are clauses.
pub fn read_file(
    path: &Path,
    formula: &Formula,
    is_partial: bool,
    mut keep: impl FnMut(String) -> Result<(), Invalid>,
) -> Result<Space, Invalid> {
    let mut lines = Lines::open(path, Encoding::UTF8, MAX_LINE)?;
    let mut space = Space { variables: formula.header.variables, log_volume: f64::NEG_INFINITY };
    let (mut is_icnf, mut has_clauses, mut ends_with_zero) = (false, false, false);
    let mut cover = None::<Cover>;
    while let Some(line) = lines.read()? {
        let at = |error: Invalid| error.within(format!("line {}", lines.number));
        let words: Vec<&str> = line.split_whitespace().collect();
        let words = match &words[..] {
            ["a", rest @ ..] => rest,
            ["p", "inccnf", ..] => {
                is_icnf = true;
                continue;
            }
            [first, ..] if !first.starts_with('c') => {
                has_clauses |= is_icnf;
                if is_icnf { continue } else { &words }
            }
            _ => continue,
        };
        let literals = words.iter().map(|word| formula.header.literal(word));
        let mut literals = literals.collect::<Result<Vec<_>, _>>().map_err(at)?;
        let has_zero = literals.pop_if(|last| last.is_none()).is_some();
        let cube = literals.into_iter().collect::<Option<Vec<_>>>();
        let cube = cube.filter(|_| has_zero || !ends_with_zero);
        let cube =
            cube.ok_or_else(|| at(invalid!("it must hold one cube, with a 0 only at its end")))?;
        let text = as_text(&cube);
        params::check_values([&text]).map_err(at)?;
        keep(text)?;
        space.add(&cube);
        if !is_partial {
            cover.get_or_insert_default().add(&cube)?;
        }
        ends_with_zero = has_zero;
    }
    if has_clauses && Formula::read(path)?.clauses != formula.clauses {
        return Err(invalid!(
            "its clauses are not those of `cnf`; give this file as `cnf` too, or keep only its cubes"
        ));
    }
    match cover.map(Cover::gap).transpose()?.flatten() {
        Some(gap) => Err(invalid!(
            "no cube covers the assignment {:.200}, so they cannot prove the formula unsatisfiable. \
             If that is meant, set `partial = true` in split.cubes",
            as_text(&gap)
        )),
        // So that cubes which fill the space exactly have exact shares.
        None if space.log_volume.abs() < 1e-9 => Ok(Space { log_volume: 0.0, ..space }),
        None => Ok(space),
    }
}
