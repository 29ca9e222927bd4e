use encoding_rs::{WINDOWS_1251, WINDOWS_1252};
use proptest::prelude::*;

use super::*;

/// The names and the rows, joined by `|` and `/`; and the notes.
fn read_as(bytes: &[u8], format: Format, wanted: &[&str]) -> Result<(String, String), Invalid> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let wanted: Vec<String> = wanted.iter().map(|name| name.to_string()).collect();
    let mut table = Table::open(file.path(), format, &wanted)?;
    let mut rows = vec![table.names.join("|")];
    while let Some(row) = table.next_row()? {
        rows.push(row.join("|"));
    }
    Ok((rows.join("/"), table.notes().concat()))
}

fn read(text: impl AsRef<[u8]>, wanted: &[&str]) -> String {
    read_as(text.as_ref(), Format::default(), wanted).map_or_else(|error| error.0, |read| read.0)
}

#[test]
fn every_way_of_saving_gives_the_same_units() {
    let saved = [
        "id,note\n007,\"a, b\"\n1.50,c\n",
        "\u{feff}id,note\r\n007,\"a, b\"\r\n1.50,c",
        "id;note\r007;a, b\r1.50;c\r",
        "id\tnote\n007\ta, b\n1.50\tc\n",
        " id , note \n 007 , \"a, b\" \n\n  \n,\n1.50,\u{a0}c\n,\n\u{1a}",
        "id,note,,\n007,\"a, b\",,\n1.50,c\n",
        "id,note\n007,\"a, b\",\n1.50,c,\n",
        "My sweep;\n;\nid;note\n007;a, b\n1.50;c\n",
        "Sweep, May 2026\n\nid;note\n007;a, b\n1.50;c\n",
        "sep=|\nid|note\n007|a, b\n1.50|c\n",
        ",id,note\n0,007,\"a, b\"\n1,1.50,c\n",
        "Unnamed: 0,id,note\n0,007,\"a, b\"\n1,1.50,c\n",
        "\"\",\"id\",\"note\"\n\"1\",007,\"a, b\"\n\"2\",1.50,\"c\"\n",
        "\"id\" \"note\"\n\"1\" 007 \"a, b\"\n\"2\" 1.50 \"c\"\n",
        "# id,note\n007,\"a, b\"\n1.50,c\n",
        "id,note\n007,\"a, b\"\n\u{feff}id,note\n1.50,c\n",
        "{\"id\": \"007\", \"note\": \"a, b\"}\n\n{\"note\": \"c\", \"id\": 1.50}\n",
    ];
    for text in saved {
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for (bytes, wanted) in [(text.as_bytes(), &[][..]), (&little, &["id"]), (&big, &["note"])] {
            assert_eq!(read(bytes, wanted), "id|note/007|a, b/1.50|c", "{text:?} for {wanted:?}");
        }
    }
}

#[test]
fn old_encodings_are_told_apart_and_named() {
    for (encoding, word) in [(WINDOWS_1251, "проба"), (WINDOWS_1252, "Größe")] {
        let text = format!("a;b\n1;{word}\n");
        let (rows, notes) = read_as(&encoding.encode(&text).0, Format::default(), &[]).unwrap();
        assert!(rows == format!("a|b/1|{word}") && notes.contains(encoding.name()), "{notes}");
    }
}

#[test]
fn values_stay_as_typed() {
    assert_eq!(
        read("a,b\n\" x \",5\" disk\n\"1\r\n\"\"2\"\"\",\n", &[]),
        "a|b/ x |5\" disk/1\n\"2\"|"
    );
    assert_eq!(read("\"name\"\nNew York\nLos Angeles\n", &["name"]), "name/New York/Los Angeles");
    assert_eq!(read("file name\nmy a\nmy b\n", &["file"]), "file name/my a/my b");
    assert_eq!(read("# a b\n1.0e+00 2.0\n", &[]), "a|b/1.0e+00|2.0");
    assert_eq!(read("a\n0,5\n1,5\n", &[]), "a/0,5/1,5");
    assert_eq!(read("name\nSmith, J\nDoe, K\n", &["name"]), "name/Smith, J/Doe, K");
    assert_eq!(read("{\"a\": [1, 2], \"b\": null}", &[]), "a|b/[1, 2]|");
}

#[test]
fn a_doubt_names_the_key_that_settles_it() {
    let plain = Format::default();
    let cases: [(&[u8], _, _, _); 5] = [
        (
            b"a\n\xff\n",
            "`split.encoding`",
            Format { encoding: Some(Encoding::CYRILLIC), ..plain },
            "a/я",
        ),
        (
            b"a,b;c\n1,2;3\n",
            "`split.separator`",
            Format { separator: Some(','), ..plain },
            "a|b;c/1|2;3",
        ),
        (
            b"Title\na\n1\n2\n",
            "`split.header_line`",
            Format { header_line: Some(2), ..plain },
            "a/1/2",
        ),
        (b"a,1\nb,2\n", "`split.header_line`", Format { header_line: Some(1), ..plain }, "a|1/b|2"),
        (
            b"a;b\n0,5;x\n",
            "`split.decimal_comma`",
            Format { decimal_comma: Some(true), ..plain },
            "a|b/0.5|x",
        ),
    ];
    for (bytes, key, format, rows) in cases {
        let message = read_as(bytes, plain, &[]).map_or_else(|error| error.0, |read| read.1);
        assert!(message.contains(key), "{rows}: {message}");
        assert_eq!(read_as(bytes, format, &[]).unwrap(), (rows.into(), String::new()));
    }
    assert_eq!(read("Title\na\n1\n2\n", &["a"]), "a/1/2");
}

#[test]
fn the_odd_value_among_numbers_gets_a_warning() {
    let notes = |text: &str| read_as(text.as_bytes(), Format::default(), &["a"]).unwrap().1;
    assert!(notes("a,b\nm,kg\n1,2\n3,4\n").starts_with("line 2: a is \"m\", in a column"));
    assert!(notes("a,b\nx,1\ny,2\nz,−3\n").starts_with("line 4: b is \"−3\""));
    assert_eq!(notes("a,b\nx,1\ny,2\n7,3\n"), "");
    assert!(notes("a,b\nx,y\ny,\"\nz,\"\nw,v\n").contains("line 3: a value in quotes"));
    assert!(read("m,k\nx,1\nx,2\nx,3\na,y\nq,w\n", &["a"]).contains("could be the header"));
}

#[test]
fn no_row_is_lost_without_an_error() {
    let long = format!("a,b\n1,2\n3,{}\n", "x".repeat(200_000));
    let cases = [
        ("a,b\nv,w\nx\ny,z\nq,r\n", "line 3: it has 1 cells"),
        ("a,b\n1,2\n3,4,5\n", "line 3: it has 3 cells"),
        ("a,b\n1,2,3\n", "line 2: it has 3 cells"),
        ("a\tb\nH2O\t300\tx\nCO2\t250\ty\n", "line 2: it has 3 cells"),
        ("\"a\",\"b\"\n1,0,5\n2,0,7\n", "line 2: it has 3 cells"),
        ("a,b\n1,2\n3,4\n\na,b,c\n1,2,3\n4,5,6\n7,8,9\n1,1,1\n", "could be the header"),
        ("a,,c\n1,,3\n4,5,6\n", "column 2 has a value"),
        ("a,b\n1,2\n3,\"x\n5,6\n", "line 3: a quote is never closed"),
        ("a,b\n1,\"x\n2,y\n3,\"z\"\n", "line 2: a quote is never closed"),
        ("a,b\n1,x\0\n", "NUL"),
        ("a,b\n", "no rows"),
        ("\n \n", "empty"),
        ("{\"a\": 1}\n{\"b\": 1}\n", "line 2: its keys must be a"),
        ("[{\"a\": 1}]", "JSON array"),
        ("PK\x03\x04", "workbook"),
        (&long, "line 3 is longer than 120KiB"),
    ];
    for (text, cause) in cases {
        assert!(read(text, &[]).contains(cause), "{cause}: {}", read(text, &[]));
    }
}

proptest! {
    #[test]
    fn any_rows_come_back(
        rows in prop::collection::vec(("[1-9]{1,3}", "[a-c;,\"\t\n é]{0,6}"), 1..6),
        separator in prop::sample::select(&[",", ";", "\t"][..]),
    ) {
        let line = |(n, text): &(String, String)| format!("{n}{separator}\"{}\"\n", text.replace('"', "\"\""));
        let text = format!("n{separator}text\n{}", rows.iter().map(line).collect::<String>());
        let expected: String = rows.iter().map(|(n, text)| format!("/{n}|{text}")).collect();
        prop_assert_eq!(read(text, &["n"]), format!("n|text{expected}"));
    }

    #[test]
    fn no_file_causes_a_panic(bytes in prop::collection::vec(prop::sample::select(&b"a1,;\t \"\r\n{\xe9\xc3\0"[..]), 0..40)) {
        prop_assert!(!read(bytes, &["a"]).is_empty());
    }
}
