//! The cells that plots are drawn from, and which plots a job gets unasked.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use gleaner_protocol::jobs::{Columns, UnitResult};
use gleaner_protocol::table::{Column, Comparison, Condition, RUN_TIME, Table};
use gleaner_workunits::results::INDEX;
use gleaner_workunits::{Invalid, UnitIndex};

use super::scale::exact;
use super::{Plot, heat_map, histogram, scatter};

/// Beyond so many rows, every other one is dropped at random.
const MOST_ROWS: usize = 1 << 17;
/// Of parameters, and of fields: how many are candidates for the plots that nobody has chosen.
const CANDIDATES: usize = 6;
const MOST_WORDS: usize = 40;
const LONGEST_WORD: usize = 200;
/// Beyond it, the difference of two numbers may not be one.
const LARGEST: f64 = 1e300;

/// The columns to plot, by name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Choice {
    pub value: Option<String>,
    pub x: Option<String>,
    /// The second axis of a heat map.
    pub y: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Number(f64),
    Word(usize),
    Other,
}

pub struct Series {
    pub name: String,
    column: Column,
    cells: Vec<Cell>,
    words: Vec<String>,
    /// How many more of its cells were numbers than words.
    lead: i64,
}

impl Series {
    fn push(&mut self, row: &UnitResult) {
        let text = self.column.of(row);
        let cell = match text.trim().parse::<f64>() {
            Ok(number) if number.abs() <= LARGEST => Cell::Number(number + 0.0),
            Err(_) if (1..=LONGEST_WORD).contains(&text.len()) => {
                let place =
                    self.words.iter().position(|it| *it == text).unwrap_or(self.words.len());
                if place == self.words.len() && place < MOST_WORDS {
                    self.words.push(text);
                }
                if place < MOST_WORDS { Cell::Word(place) } else { Cell::Other }
            }
            _ => Cell::Other,
        };
        self.lead +=
            i64::from(matches!(cell, Cell::Number(_))) - i64::from(matches!(cell, Cell::Word(_)));
        self.cells.push(cell);
    }

    pub fn is_numeric(&self) -> bool {
        self.lead > 0
    }

    /// A word is its place among the words. What is not of the series' kind is NaN.
    pub fn values(&self) -> Vec<f64> {
        let value = |cell: &Cell| match (*cell, self.is_numeric()) {
            (Cell::Number(number), true) => number,
            (Cell::Word(place), false) => place as f64,
            _ => f64::NAN,
        };
        self.cells.iter().map(value).collect()
    }

    /// It varies, and no row is lost for having one word too many.
    fn is_telling(&self) -> bool {
        let mut values = self.values().into_iter().filter(|it| !it.is_nan());
        (self.is_numeric() || self.words.len() < MOST_WORDS)
            && values.next().is_some_and(|first| values.any(|it| it != first))
    }

    pub fn text(&self, value: f64) -> String {
        let word = self.words.get(value as usize).filter(|_| !self.is_numeric());
        word.cloned().unwrap_or_else(|| exact(value))
    }

    pub fn in_words(&self, [least, most]: [f64; 2]) -> String {
        let end = if most > least { format!(" to {}", self.text(most)) } else { String::new() };
        format!("{} {}{end}", self.name, self.text(least))
    }

    pub fn conditions(&self, [least, most]: [f64; 2]) -> Vec<Condition> {
        let condition = |comparison, value| Condition {
            column: self.name.clone(),
            comparison,
            value: self.text(value),
        };
        match most > least {
            true => {
                vec![condition(Comparison::AtLeast, least), condition(Comparison::AtMost, most)]
            }
            false => vec![condition(Comparison::Equal, least)],
        }
    }
}

pub struct Sample {
    series: Vec<Series>,
    run_time: String,
    choice: Choice,
    units: Vec<UnitIndex>,
    halvings: u32,
}

/// By a hash, since every other row of a grid would lose half the values of one parameter.
fn survives(unit: UnitIndex, halvings: u32) -> bool {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(unit).trailing_zeros() >= halvings
}

impl Sample {
    pub fn new(columns: &Columns, choice: Choice) -> Result<Self, Invalid> {
        let table = Table::whole(columns);
        let names = |is_meant: fn(&Column) -> bool| {
            table.columns().iter().filter(move |it| is_meant(&it.1)).map(|it| it.0.as_str())
        };
        // A field may have taken the plain name.
        let run_time = names(|it| matches!(it, Column::Own(_))).find(|it| it.ends_with(RUN_TIME));
        let run_time = run_time.unwrap_or(RUN_TIME);
        let wanted = names(|it| matches!(it, Column::Param(_)))
            .take(CANDIDATES)
            .chain(names(|it| matches!(it, Column::Field(_))).take(CANDIDATES))
            .chain(columns.fields.is_empty().then_some("stdout"))
            .chain([INDEX, run_time])
            .chain([&choice.value, &choice.x, &choice.y].into_iter().flatten().map(String::as_str));
        let mut series = Vec::<Series>::new();
        for name in wanted {
            if series.iter().all(|it| it.name != name) {
                let (name, column) = (name.to_owned(), table.column(name)?);
                series.push(Series { name, column, cells: Vec::new(), words: Vec::new(), lead: 0 });
            }
        }
        Ok(Self { series, run_time: run_time.to_owned(), choice, units: Vec::new(), halvings: 0 })
    }

    pub fn offer(&mut self, row: &UnitResult) {
        if self.units.len() == MOST_ROWS {
            self.halvings += 1;
            for series in &mut self.series {
                let mut stays = self.units.iter().map(|&unit| survives(unit, self.halvings));
                series.cells.retain(|_| stays.next() == Some(true));
            }
            self.units.retain(|&unit| survives(unit, self.halvings));
        }
        if survives(row.index, self.halvings) {
            self.units.push(row.index);
            self.series.iter_mut().for_each(|series| series.push(row));
        }
    }

    pub fn rows(&self) -> usize {
        self.units.len()
    }

    fn named(&self, name: Option<&String>) -> Option<&Series> {
        self.series.iter().find(|series| Some(&series.name) == name)
    }

    /// Those that the program printed and that are worth a plot, the numbers first.
    fn answers(&self) -> Vec<&Series> {
        let is_printed =
            |it: &&Series| matches!(it.column, Column::Field(_)) || it.name == "stdout";
        // Programs often repeat their parameters.
        let is_an_echo = |it: &Series| self.params().any(|param| param.values() == it.values());
        let mut all =
            Vec::from_iter(self.series.iter().filter(is_printed).filter(|it| it.is_telling()));
        all.sort_by_cached_key(|it| (is_an_echo(it), !it.is_numeric()));
        all
    }

    fn params(&self) -> impl Iterator<Item = &Series> {
        self.series.iter().filter(|it| matches!(it.column, Column::Param(_)) && it.is_telling())
    }

    /// What was chosen, with the rest filled in.
    pub fn choice(&self) -> Choice {
        let Choice { value, x, y } = self.choice.clone();
        let answer = || self.answers().first().map_or(&self.run_time, |it| &it.name).clone();
        let param = |but: &Option<String>| {
            self.params().map(|it| it.name.clone()).find(|it| Some(it) != but.as_ref())
        };
        let x = x.or_else(|| param(&y)).or(Some(INDEX.to_owned()));
        Choice { value: Some(value.unwrap_or_else(answer)), y: y.or_else(|| param(&x)), x }
    }

    fn draw(&self, values: Vec<&Series>) -> Vec<Plot> {
        let (Choice { x, y, .. }, units, mut plots) = (self.choice(), &self.units, Vec::new());
        let (x, y) = (self.named(x.as_ref()), self.named(y.as_ref()));
        for &value in &values {
            plots.extend(x.and_then(|x| scatter(units, [x, value])));
            plots.extend(x.zip(y).and_then(|(x, y)| heat_map(units, [x, y, value])));
            plots.extend(histogram(units, value));
        }
        let run_time = self.named(Some(&self.run_time));
        let run_time = run_time.filter(|it| values.iter().all(|value| value.name != it.name));
        plots.extend(run_time.and_then(|it| histogram(units, it)));
        plots
    }

    pub fn is_blank(&self) -> bool {
        let value = self.named(self.choice().value.as_ref());
        value.is_none_or(|series| series.values().iter().all(|it| it.is_nan()))
    }

    pub fn chosen_plots(&self) -> Vec<Plot> {
        self.draw(Vec::from_iter(self.named(self.choice().value.as_ref())))
    }

    /// For a reader who cannot choose.
    pub fn all_plots(&self) -> Vec<Plot> {
        Some(self.answers())
            .filter(|it| !it.is_empty())
            .map_or_else(|| self.chosen_plots(), |it| self.draw(it))
    }
}
