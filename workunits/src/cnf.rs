//! Formulas in DIMACS CNF or iCNF. They are read as streams, since they can outgrow memory.

use std::io::{self, BufRead, Write};
use std::path::Path;

use crate::text::{Encoding, Lines};
use crate::{Invalid, Size, invalid};

pub const MAX_LINE: Size = Size::mebibytes(16);
const MAX_CLAUSE: usize = 4 << 20;

/// A variable's number, with a minus sign if it is false.
pub type Literal = i32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub variables: u32,
    pub clauses: u64,
}

impl Header {
    /// An iCNF file promises nothing.
    const OPEN: Self = Self { variables: Literal::MAX.unsigned_abs(), clauses: u64::MAX };

    fn parse(line: &str) -> Option<Self> {
        let (variables, clauses) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["p", "cnf", variables, clauses] => (variables, clauses),
            ["p", "inccnf", ..] => return Some(Self::OPEN),
            _ => return None,
        };
        let variables = u32::try_from(variables.parse::<Literal>().ok()?).ok()?;
        Some(Self { variables, clauses: clauses.parse().ok()? })
    }

    /// `None` for the 0 that ends a clause.
    pub fn literal(self, word: &str) -> Result<Option<Literal>, Invalid> {
        match word.parse::<Literal>() {
            Ok(literal) if literal.unsigned_abs() <= self.variables => {
                Ok((literal != 0).then_some(literal))
            }
            Ok(_) => Err(invalid!("{word} is beyond the formula's {} variables", self.variables)),
            Err(_) => Err(invalid!("{word:.40?} is not a literal")),
        }
    }

    fn write(self, to: &mut impl Write) -> io::Result<()> {
        writeln!(to, "p cnf {} {}", self.variables, self.clauses)
    }
}

pub fn as_text(literals: &[Literal]) -> String {
    Vec::from_iter(literals.iter().map(Literal::to_string)).join(" ")
}

/// Reads what [`as_text`] wrote.
pub fn literals(text: &str) -> Vec<Literal> {
    text.split_whitespace().flat_map(str::parse).collect()
}

pub enum Item<'a> {
    Comment(&'a str),
    Clause(&'a [Literal]),
}

/// Refuses a formula that is cut off, which a solver could wrongly call satisfiable.
pub fn read<E: From<Invalid>>(
    path: &Path,
    mut visit: impl FnMut(Item) -> Result<(), E>,
) -> Result<Header, E> {
    let mut lines = Lines::open(path, Encoding::UTF8, MAX_LINE)?;
    let (mut header, mut clause, mut count, mut is_ended) = (None, Vec::new(), 0, true);
    let (mut highest, mut has_cubes) = (0, false);
    while let Some(line) = lines.read()? {
        let (line, at) =
            (line.trim(), |error: Invalid| error.within(format!("line {}", lines.number)));
        match (line.chars().next(), header) {
            (None, _) => {}
            (Some('c'), _) => visit(Item::Comment(line))?,
            // SATLIB's files end with this and a stray 0.
            (Some('%'), Some(_)) => break,
            (_, None) => {
                let expected = "this is not DIMACS CNF in UTF-8: `p cnf N M` must come first";
                header = Some(Header::parse(line).ok_or_else(|| at(invalid!("{expected}")))?);
            }
            (Some('a'), Some(Header::OPEN)) => {
                has_cubes = true;
                let literals = line.split_whitespace().flat_map(str::parse::<Literal>);
                highest = literals.map(Literal::unsigned_abs).fold(highest, u32::max);
            }
            _ if has_cubes => {
                return Err(at(invalid!(
                    "a clause follows a cube, so the cubes share no one formula"
                ))
                .into());
            }
            (_, Some(header)) => {
                is_ended = lines.is_ended;
                for word in line.split_whitespace().take_while(|word| *word != "c") {
                    match header.literal(word).map_err(at)? {
                        Some(_) if clause.len() == MAX_CLAUSE => {
                            return Err(
                                at(invalid!("a clause has over {MAX_CLAUSE} literals")).into()
                            );
                        }
                        Some(literal) => {
                            highest = highest.max(literal.unsigned_abs());
                            clause.push(literal);
                        }
                        None => {
                            visit(Item::Clause(&clause))?;
                            count += 1;
                            clause.clear();
                        }
                    }
                }
            }
        }
    }
    let header =
        header.ok_or_else(|| invalid!("this is not DIMACS CNF: it has no `p cnf` line"))?;
    // The format lets the last clause go without its 0.
    if !clause.is_empty() && is_ended {
        visit(Item::Clause(&clause))?;
        count += 1;
    }
    let header =
        if header == Header::OPEN { Header { variables: highest, clauses: count } } else { header };
    if count != header.clauses || (!clause.is_empty() && !is_ended) {
        let promised = header.clauses;
        return Err(invalid!(
            "its `p cnf` line promises {promised} clauses, but it has {count} whole ones; \
             it is cut off, or that line is wrong"
        )
        .into());
    }
    Ok(header)
}

/// Writes the formula as the strictest solver wants it: the header first, and a clause a line.
/// Comments are kept, since some solvers take options from them.
pub fn tidy(path: &Path, mut to: impl Write) -> io::Result<()> {
    read(path, |_| Ok::<_, io::Error>(()))?.write(&mut to)?;
    read(path, |item| match item {
        Item::Comment(line) => writeln!(to, "{line}"),
        Item::Clause(literals) => {
            literals.iter().try_for_each(|literal| write!(to, "{literal} "))?;
            writeln!(to, "0")
        }
    })?;
    to.flush()
}

/// Copies what [`tidy`] wrote, with a clause for each literal of the cube.
pub fn with_cube(mut tidy: impl BufRead, cube: &str, mut to: impl Write) -> io::Result<()> {
    let mut line = String::new();
    tidy.read_line(&mut line)?;
    let mut header = Header::parse(&line).ok_or(io::ErrorKind::InvalidData)?;
    header.clauses += cube.split_whitespace().count() as u64;
    header.write(&mut to)?;
    cube.split_whitespace().try_for_each(|literal| writeln!(to, "{literal} 0"))?;
    io::copy(&mut tidy, &mut to)?;
    to.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tidied(bytes: &[u8]) -> Result<String, String> {
        let (file, mut text) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
        std::fs::write(&file, bytes).unwrap();
        tidy(file.path(), &mut text).map_err(|error| error.to_string())?;
        Ok(String::from_utf8(text).unwrap())
    }

    #[test]
    fn every_way_of_saving_gives_the_same_formula() {
        let clean = "p cnf 3 2\n1 -2 0\n2 3 0\n";
        let saved: [&[u8]; 6] = [
            b"\xef\xbb\xbfp cnf 3 2\r\n1 -2 0\r\n2 3 0",
            b"p  cnf 3  2 \n 1\n-2\n0 2\t3 0\n\n",
            b"p cnf 3 2\n1 -2 0\n2 3 0\n%\n0\n\n",
            b"p cnf 3 2\n1 -2 0 c why\n2 3\n",
            b"p inccnf\n1 -2 0\n2 3 0\na 1 0\na -1 0\n",
            &Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes)),
        ];
        for bytes in saved {
            assert_eq!(tidied(bytes).unwrap(), clean);
        }
        let commented = tidied(b"c caf\xe9\np cnf 3 1\n1\nc ind 1 0\n2 0\n").unwrap();
        assert_eq!(commented, "p cnf 3 1\nc caf\u{fffd}\nc ind 1 0\n1 2 0\n");

        let mut cube = Vec::new();
        with_cube(clean.as_bytes(), "-1 3", &mut cube).unwrap();
        assert_eq!(cube, b"p cnf 3 4\n-1 0\n3 0\n1 -2 0\n2 3 0\n");
    }

    #[test]
    fn a_damaged_formula_is_refused() {
        let cases = [
            ("p cnf 3 2\n1 -2 0\n", "cut off"),
            ("p cnf 3 2\n1 -2 0\n2", "cut off"),
            ("p cnf 3 1\n1 0\n2 0\n", "promises 1 clauses, but it has 2"),
            ("p cnf 3 1\n1 4 0\n", "line 2: 4 is beyond"),
            ("p cnf 3 1\n1 x 0\n", "not a literal"),
            ("1 2 0\n", "must come first"),
            ("p inccnf\n1 0\na 1 0\n2 0\n", "line 4: a clause follows a cube"),
            ("", "no `p cnf`"),
        ];
        for (text, cause) in cases {
            assert!(tidied(text.as_bytes()).unwrap_err().contains(cause), "{text}");
        }
    }
}
