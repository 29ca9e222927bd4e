use proptest::prelude::*;

use super::*;

/// The names and the rows, joined by `|` and `/`.
fn read_as(bytes: &[u8], format: Format, wanted: &[&str]) -> Result<String, Invalid> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let wanted = wanted.iter().map(|name| params::variable(name)).collect();
    let mut table = Table::open(file.path(), format, &wanted)?;
    let mut rows = vec![table.names.join("|")];
    while let Some(row) = table.next_row()? {
        rows.push(row.join("|"));
    }
    Ok(rows.join("/"))
}

fn read(text: impl AsRef<[u8]>, wanted: &[&str]) -> String {
    read_as(text.as_ref(), Format::default(), wanted).unwrap_or_else(|error| error.0)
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
        "# Ann's \"sweep\nid|note\n# 1|off\n007|a, b\n#later\n1.50|c\n",
        "# made by hand\n{\"id\": \"007\", \"note\": \"a, b\"}\n{\"note\": \"c\", \"id\": 1.50}\n",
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
        let marked = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for (bytes, wanted) in [(text.as_bytes(), &[][..]), (&little, &["id"]), (&big, &["note"])] {
            assert_eq!(read(bytes, wanted), "id|note/007|a, b/1.50|c", "{text:?} for {wanted:?}");
        }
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
    assert_eq!(read("a;b\n1;0,5\n2;#N/A\n", &["a"]), "a|b/1|0,5/2|#N/A");
    assert_eq!(read("a   b\nx   y.fq\nz   w.fq\n", &["a", "b"]), "a|b/x|y.fq/z|w.fq");
    assert_eq!(read("{\"a\": NaN, \"b\": \"NaN\"}", &[]), "a|b/NaN|NaN");
    let units = [
        "a,b\n#ff0000,1\n#00ff00,2",
        "a,b,c\nx,1,2\ny,fast,3\nz,NA,NA\nw,4,5",
        "a,b\ntotal,5\nfree,2\nbound,3",
        "a,b\nx,1\ny,2\nz,3\nw,6",
        "a,b\n1,10\n2,20\n3,30\n6,60",
        "a,b\nx,1\nTotal RNA,15",
        "a\nfast\n1\n2",
        "a,b\n192.168.100.200,1\n10.0.0.1,2",
    ];
    for text in units {
        assert_eq!(read(text, &["a", "b"]), text.replace(',', "|").replace('\n', "/"));
    }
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
            Format { encoding: "cp1251".parse().ok(), ..plain },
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
        let message = read_as(bytes, plain, &[]).unwrap_err().0;
        assert!(message.contains(key), "{rows}: {message}");
        assert_eq!(read_as(bytes, format, &[]).unwrap(), rows);
    }
    assert_eq!(read("Title\na\n1\n2\n", &["a"]), "a/1/2");
}

#[test]
fn a_row_that_may_be_no_unit_is_refused_by_its_line() {
    let cases = [
        ("a,b\nx,y\n#z,w\nv,u", "line 3 may be a comment"),
        ("a,b,c\nx,y,z\na,C,b\nu,v,w", "line 3 looks like a second header"),
        ("a\nx\na\ny", "line 3 looks like a second header"),
        ("a,b\nm,kg\n1,2\n3,4", "line 2 has words"),
        ("a,b\n,mg\nx,2\ny,4", "line 2 has words"),
        ("a,b\nx,1\ny,2\nTotal:,7", "line 4 looks like a total"),
        ("a,b\nx,1\ny,2\nTOTAL,", "line 4 looks like a total"),
        ("a,b\n-,K\nx,1\ny,2", "line 2 has words"),
        ("a,b\nx,1\ny,2\nSubtotal,3\nz,4", "line 4 looks like a total"),
        ("a,b\nx,1\ny,2\nAverage,1.5", "line 4 looks like a total"),
        ("a,b,c\nx,1,5\ny,2,5\nz,4,1\nRazem,7,11", "line 5 looks like a total"),
        ("a,b\nx,1\ny,2\nz,4\n,7", "line 5 looks like a total"),
        ("a,b\nx,1\ny,#DIV/0!", "line 3 has the spreadsheet's error"),
        ("a,b\nx,f\ny,\"\nz,\"\nw,v", "line 3 has ditto marks"),
    ];
    for (text, cause) in cases {
        assert!(read(text, &["a", "b"]).starts_with(cause), "{text}: {}", read(text, &["a", "b"]));
        let every_row = Format { every_row: true, ..Format::default() };
        assert!(read_as(text.as_bytes(), every_row, &["a", "b"]).is_ok(), "{text}");
    }
    for text in ["h,1\nl,3\na,b\ns,2", "h,x\na,b\ns,y", "heart\na\nspleen", "h,1\n\na,b\ns,2"] {
        assert!(read(text, &["a"]).contains("line 1 above it may be a row"), "{text}");
    }
    assert!(read("SRR01\nSRR02\nSRR03", &[]).contains("line 1 looks like a row"));
    let commas = Format { decimal_comma: Some(true), ..Format::default() };
    assert!(read_as(b"a;b\n0,5;1.200", commas, &[]).unwrap_err().0.contains("\"1.200\""));
    for number in [
        "0,5",
        "1 200,5",
        "(3.25)",
        "3.25-",
        "０．５",
        "1,200",
        "1,250.75",
        "1.250,75",
        "−2.5",
        "1\u{a0}200",
    ] {
        assert!(
            read(format!("a;b\nx;1\ny;{number}"), &["b"]).starts_with("line 3: most"),
            "{number}"
        );
    }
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
        ("a\0,\0b\0\n\0", "line 1 is damaged, or is not utf-8; set `split.encoding`"),
        ("a,b\n1,\"x \\\"y\\\"\"\n", "line 2: write a quote"),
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
        let format = Format { every_row: true, ..Format::default() };
        prop_assert_eq!(read_as(text.as_bytes(), format, &["n"]), Ok(format!("n|text{expected}")));
    }

    #[test]
    fn no_file_causes_a_panic(bytes in prop::collection::vec(prop::sample::select(&b"a1,#;\t \"\r\n{\xe9\xc3\0"[..]), 0..40)) {
        prop_assert!(!read(bytes, &["a"]).is_empty());
    }
}

const OUTCOME: &str =
    "state,reason,exit_code,stdout,stdout_truncated,attempts,resumes,clusters,cpu_seconds";

#[test]
fn a_jobs_results_give_its_parameters_whatever_it_printed() {
    let noise = format!("\"\"\"a\\\"\"\r\u{fffd}\0\n# total\n{}\"", "x".repeat(200_000));
    let csv = format!(
        "index,cube,params.state,{OUTCOME},energy\n\
         7,'-3 1,on,failed,exit code 1,1,{noise},false,3,0,a b,0.5,\n\
         9,3,''=x,failed,killed,,,false,1,0,a,0,\n"
    );
    let json = |index, cube, state| {
        let rest = r#""state":"failed","stdout":"\"\u0000\n","fields":{},"outputs":[]"#;
        format!(
            "{{\"index\":{index},\"params\":{{\"cube\":\"{cube}\",\"state\":\"{state}\"}},{rest}}}\n"
        )
    };
    let twice = format!("{csv}{}\n", csv.lines().next().unwrap());
    let resaved = format!("\u{feff}{}", csv.replace(',', ";").replace('\n', "\r\n"));
    for text in [csv, twice, resaved, json(7, "-3 1", "on") + "\n" + &json(9, "3", "'=x")] {
        assert_eq!(read(text, &["cube"]), "index|cube|state/7|-3 1|on/9|3|'=x");
    }
}

#[test]
fn results_also_give_their_fields_and_what_is_named() {
    let csv = format!("index,{OUTCOME},energy\n1,failed,,1,,,,,,,\n2,done,,0,ok,,,,,,-1.5\n");
    assert_eq!(read(&csv, &["stdout"]), "index|stdout|energy/1||/2|ok|-1.5");
    let edited = ",x,index,state,reason,stdout,attempts,resumes\n0,'-v,7,failed,,,1,0\n";
    assert_eq!(read(edited, &[]), "index|x/7|-v");
    assert_eq!(read(csv.lines().next().unwrap(), &["x"]), "it has no rows below its header");
    assert!(read(&csv[..csv.len() - 9], &[]).starts_with("line 3: it has 7 cells"));
    assert!(read(csv + "Total,,,,,,,,,,-1.5\n", &[]).starts_with("line 4 has no unit's index"));
}
