use super::*;
use crate::job::JobFile;

/// Each unit's values, joined by `|` and `/`.
fn units(split: &str, files: &[(&str, &str)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let expand = || {
        let job = JobFile::parse(&format!("command = ['a', '{{index}}']\n[split]\n{split}"))?;
        let split = job.split.with_files(|_, _, file| {
            Ok::<_, Invalid>(Source {
                name: file.to_string(),
                path: folder.path().join(file.as_str()),
            })
        })?;
        let mut units = Vec::new();
        let found = summarise(&job, &split, |unit| {
            units.push(unit.values.join("|"));
            Ok(())
        })?;
        for index in split.indices(0, found.units).take(9).filter(|_| !split.is_listed()) {
            units.push(
                Vec::from_iter(split.computed(&found.variables, index).into_values()).join("|"),
            );
        }
        Ok::<_, Invalid>(units.join("/"))
    };
    expand().unwrap_or_else(|error| error.0)
}

#[test]
fn a_grid_keeps_its_order_and_its_numbers_as_typed() {
    let grid = "grid = { z = [1.50, 1e-3], a = '7-8', big = 1_000, s = ['x y'] }";
    assert_eq!(units(grid, &[]), "1.50|7|1000|x y/1.50|8|1000|x y/1e-3|7|1000|x y/1e-3|8|1000|x y");
    let json = r#"{"grid": {"z": [0.1, 2.0, true], "a": "1-2"}}"#;
    let split: Split<String> = serde_json::from_str(json).unwrap();
    assert_eq!(Vec::from_iter(split.computed(&[], UnitIndex(3)).into_values()), ["2.0", "2"]);
    assert_eq!(
        serde_json::from_str::<Split<String>>(&serde_json::to_string(&split).unwrap()).unwrap(),
        split
    );
}

#[test]
fn each_line_that_is_not_empty_is_a_unit() {
    let lines = |text| units("lines = 'f'", &[("f", text)]);
    assert_eq!(lines("\u{feff}a, 'b' \r\n\r\n  \t\n# c\rd"), "a, 'b'/# c/d");
    assert_eq!(lines("\n \n"), "f: it gives no units");
    assert!(lines("a\nb\0").starts_with("f: line 2 is damaged"));
}

#[test]
fn any_rule_can_be_repeated() {
    let files = [("t", "x,y\n1,2\n3,4\n"), ("r", "repeat\n1\n")];
    let cases = [
        ("range = '7,9'", "7|1/7|2/9|1/9|2"),
        ("grid.a = ['p', 'q']", "p|1/p|2/q|1/q|2"),
        ("table = 't'", "1|2|1/1|2|2/3|4|1/3|4|2"),
        ("lines = 'r'", "repeat|1/repeat|2/1|1/1|2"),
        ("table = 'r'", "collide"),
        ("open = true", "does not go with"),
        ("range = '1-60000000'", "it has over"),
    ];
    for (rule, expected) in cases {
        let found = units(&format!("{rule}\nrepeat = 2"), &files);
        assert!(
            found == expected || (!expected.contains('|') && found.contains(expected)),
            "{found}"
        );
    }
}

const FORMULA: (&str, &str) = ("f", "p cnf 5 6\n1 0\n1 2 0\n-1 3 0\n-3 4 0\n3 4 5 0\n-4 -5 2 0\n");

#[test]
fn cubes_fix_the_variables_that_constrain_most_or_those_given() {
    let cubes = |how: &str, file: &str| {
        units(&format!("cubes = {{ cnf = 'f', {how} }}"), &[FORMULA, ("c", file)])
    };
    assert_eq!(cubes("variables = 2", ""), "-3 -4/-3 4/3 -4/3 4");
    assert_eq!(cubes("variables = [5]", ""), "-5/5");
    let icnf = FORMULA.1.replace("p cnf 5 6\n1 0", "p inccnf").replace("-1 3 0", "3 -1 0\n1 0")
        + "a 1 -2 0\na 3 0\n";
    for file in ["1 -2\n3\n", "c x\r\na 1 -2 0\r\n\r\na 3 0", "p inccnf\na 1 -2 0\na 3 0\n", &icnf]
    {
        assert_eq!(cubes("file = 'c', partial = true", file), "1 -2/3");
    }
    assert_eq!(cubes("file = 'c'", "1 2\n-1\n1 -2\n"), "1 2/-1/1 -2");
    assert!(cubes("file = 'c'", "-1\n1 -2\n").contains("no cube covers the assignment 1 2,"));
    assert!(
        cubes("file = 'c'", "p inccnf\n4 5 0\na 1 0\na -1 0\n").contains("its clauses are not")
    );
    assert_eq!(
        units("cubes = { cnf = 'c', file = 'c' }", &[("c", "p inccnf\n1 0\na 2 0\na -2 0")]),
        "2/-2"
    );
    assert!(cubes("file = 'c'", "a 1 2 0\na 1").starts_with("c: line 2"));
}

#[test]
fn mistakes_are_named() {
    let cases = [
        ("", "exactly one"),
        ("range = '1'\nopen = true", "exactly one"),
        ("range = '1'\nseparator = ';'", "only goes with `table`"),
        ("tabel = 't'", "nearest known key is `table`"),
        ("grid = { a = 'x' }", "go in a list"),
        ("grid = { a = [] }", "`a` has no values"),
        ("grid = { a = '1-9999999', b = '1-9999999' }", "more than"),
        ("grid = { index = [1] }", "collides"),
        ("grid = { a-b = [1], A_B = [2] }", "GLEANER_PARAM_A_B"),
        ("table = 't'", "\"a\" and \"a\" collide"),
        ("table = 'absent'", "absent: cannot read it"),
        ("cubes = { cnf = 'f' }", "either"),
        ("cubes = { cnf = 'f', variables = 5 }", "only 4 free"),
        ("cubes = { cnf = 'f', variables = 40 }", "at most 39"),
        ("cubes = { cnf = 'f', variables = [6] }", "not from 1 to 5"),
        ("cubes = { cnf = 'f', file = 'empty' }", "empty: it gives no units"),
    ];
    for (split, cause) in cases {
        let error = units(split, &[FORMULA, ("t", "a,a\n1,2\n"), ("empty", "")]);
        assert!(error.contains(cause), "{split}: {error}");
    }
}
