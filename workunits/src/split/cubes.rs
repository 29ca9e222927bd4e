//! The `cubes` splitter: a formula, and a unit for each assignment of some of its variables.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::cover::Cover;
use crate::cnf::{self, Header, Item, Literal, MAX_LINE};
use crate::params;
use crate::text::{Encoding, Lines};
use crate::{Invalid, invalid, is_default};

/// The parameter that holds a unit's literals.
pub const CUBE: &str = "cube";
/// The parameter that names the formula with the cube fixed, and that file.
pub const CNF: &str = "cnf";
pub const CNF_FILE: &str = "cube.cnf";
/// With one more there would be more units than a job may have.
const MAX_FIXED: usize = 39;
/// Choosing among more would take too much memory.
const MAX_CANDIDATES: u32 = 10_000_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Cubes<F> {
    pub cnf: F,
    pub variables: Option<Variables>,
    pub file: Option<F>,
    /// The cubes of `file` need not cover every assignment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "`variables` must be a number, or a list of variables' numbers")]
pub enum Variables {
    Count(usize),
    These(Vec<u32>),
}

impl Variables {
    /// Reads the formula through, so that it is checked as well.
    pub fn choose(&self, formula: &Path) -> Result<Vec<u32>, Invalid> {
        let count = match self {
            Self::Count(count) => *count,
            Self::These(variables) => variables.len(),
        };
        if count > MAX_FIXED {
            return Err(invalid!("`variables`: at most {MAX_FIXED} can be fixed"));
        }
        let Self::These(variables) = self else { return most_constraining(formula, count) };
        let (most, mut seen) = (Formula::read(formula)?.header.variables, HashSet::new());
        match variables.iter().find(|&&it| !(1..=most).contains(&it) || !seen.insert(it)) {
            Some(wrong) => {
                Err(invalid!("`variables`: {wrong} is repeated, or not from 1 to {most}"))
            }
            None => Ok(variables.clone()),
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

/// Jeroslow and Wang weigh a literal by 2^-length for each clause that holds it. The product of a
/// variable's two weights is high when both of its branches are much simpler than the formula.
fn most_constraining(formula: &Path, count: usize) -> Result<Vec<u32>, Invalid> {
    let mut weights: Vec<[f32; 2]> = Vec::new();
    cnf::read(formula, |item| {
        match item {
            Item::Comment(_) => {}
            Item::Clause(literals)
                if literals.iter().any(|it| it.unsigned_abs() > MAX_CANDIDATES) =>
            {
                return Err(invalid!("it has over {MAX_CANDIDATES} variables; list those to fix"));
            }
            Item::Clause(literals) => {
                // Half the cubes of a variable that is fixed already would be empty.
                let weight = match literals.len() {
                    1 => f32::NAN,
                    length => 0.5f32.powi(length.min(60) as i32),
                };
                for &literal in literals {
                    let variable = literal.unsigned_abs() as usize;
                    weights.resize(weights.len().max(variable + 1), [0.0; 2]);
                    weights[variable][usize::from(literal > 0)] += weight;
                }
            }
        }
        Ok(())
    })?;
    let score = |&variable: &u32| {
        let [no, yes] = weights[variable as usize].map(f64::from);
        (no * yes, no + yes)
    };
    let mut free: Vec<u32> = (1..weights.len() as u32).filter(|it| score(it).1 > 0.0).collect();
    if free.len() < count {
        return Err(invalid!("`variables`: the formula has only {} free ones", free.len()));
    }
    free.sort_unstable_by(|a, b| {
        let (first, second) = (score(a), score(b));
        second.0.total_cmp(&first.0).then(second.1.total_cmp(&first.1)).then(a.cmp(b))
    });
    Ok(free[..count].to_vec())
}

/// The last variable varies fastest, and false comes before true.
pub fn cube_at(variables: &[u32], position: i64) -> String {
    let literal = |(variable, bit): (&u32, usize)| {
        format!("{}{variable}", if position >> bit & 1 == 1 { "" } else { "-" })
    };
    variables.iter().zip((0..variables.len()).rev()).map(literal).collect::<Vec<_>>().join(" ")
}

/// A cube a line, as `1 -2`, `1 -2 0` or `a 1 -2 0`. In an iCNF file, the other lines are clauses.
pub fn read_file(
    path: &Path,
    formula: &Formula,
    is_partial: bool,
    mut keep: impl FnMut(String) -> Result<(), Invalid>,
) -> Result<(), Invalid> {
    let mut lines = Lines::open(path, Encoding::UTF8, MAX_LINE)?;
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
        None => Ok(()),
    }
}

fn as_text(cube: &[Literal]) -> String {
    Vec::from_iter(cube.iter().map(Literal::to_string)).join(" ")
}
