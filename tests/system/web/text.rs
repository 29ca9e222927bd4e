//! What users and their programs write stays text, and comes back whole.

use std::io::Read;

use super::{Visitor, found_in, header};
use crate::support::{Grid, Run};

const NASTY: &str = "<img src=x onerror=alert(1)>\"'\r\nX-Forged: yes\u{1b}[2J";

#[test]
fn names_parameters_logs_and_file_names_stay_text() {
    let grid = Grid::new();
    let (_worker, admin, quoted) =
        (grid.worker(2), Visitor::admin(&grid), serde_json::to_string(NASTY).unwrap());
    grid.write("program", "#!/bin/bash\necho \"$1\" | tee \"$1.html\" >&2; echo \"$1\"; exit $2\n");
    let job = format!(
        "name = {quoted}\ncommand = ['./program', '{{p}}', '{{code}}', {quoted}]\nretries = 0\noutputs = ['*.html']\nsplit.grid = {{ p = [{quoted}], code = [0, 1] }}"
    );
    grid.write("job.toml", job);
    grid.gleaner("submit job.toml").text();
    grid.finish(1);

    for path in ["/", "/jobs", "/jobs/1", "/jobs/1/units/0", "/jobs/1/units/1"] {
        let page = admin.read(path);
        assert!(page.contains("&#60;img src=x") && !page.contains("<img src=x"), "{path}: {page}");
    }
    for line in ["status", "status 1", "wait 1"] {
        let ran = grid.gleaner(line).ran();
        let text = ran.stdout + &ran.stderr;
        assert!(
            text.contains("<img")
                && !text.contains(['\u{1b}', '\r'])
                && !text.contains("\nX-Forged"),
            "{text}"
        );
    }

    let link = found_in(&admin.read("/jobs/1/units/0"), r#"(/blobs/[^"]*)"#);
    assert_eq!(admin.status(&format!("GET {}", link.replace("blobs", "pictures"))), 415);
    for path in [&link, "/jobs/1/units/0/attempts/1/stdout", "/jobs/1/downloads/results.csv"] {
        let response = admin.ask(&format!("GET {path}")).send().unwrap();
        let [kind, sniffing, forged] =
            ["content-type", "x-content-type-options", "x-forged"].map(|it| header(&response, it));
        assert_eq!([kind, sniffing, forged], ["application/octet-stream", "nosniff", ""]);
        assert!(header(&response, "content-disposition").starts_with("attachment; filename=\""));
        assert!(response.text().unwrap().contains("X-Forged: yes\u{1b}[2J"));
    }
}

#[test]
fn downloads_equal_the_command_s_and_a_damaged_file_breaks_them_off() {
    let grid = Grid::local();
    let (_worker, admin, long) = (grid.worker(2), Visitor::admin(&grid), "n".repeat(150));
    let rows = grid.finish(grid.submit(
        "1-2",
        &format!("echo =$1; seq ${{1}}00000 >{long}"),
        "outputs = ['n*']",
    ));
    assert_eq!(
        admin.read("/jobs/1/downloads/results.csv"),
        grid.gleaner("results 1 --out out").text()
    );
    assert_eq!(
        admin.read("/jobs/1/downloads/results.jsonl"),
        grid.gleaner("results 1 --format jsonl").text()
    );
    let fetch = || admin.ask("GET /jobs/1/downloads/files.tar").send()?.bytes();
    let archive = fetch().unwrap();
    let is_the_same = |entry: std::io::Result<tar::Entry<_>>| {
        let (mut entry, mut text) = (entry.unwrap(), String::new());
        entry.read_to_string(&mut text).unwrap();
        text == grid.read(&entry.path().unwrap().to_str().unwrap().replace("job-1", "out"))
    };
    assert_eq!(
        Vec::from_iter(tar::Archive::new(&archive[..]).entries().unwrap().map(is_the_same)),
        [true; 2]
    );

    let blob = rows[1]["outputs"][0]["sha256"].as_str().unwrap();
    let stored = format!("data/blobs/{}/{blob}", &blob[..2]);
    grid.write(&stored, grid.read(&stored).replacen('7', "8", 1));
    assert!(fetch().is_err());
    assert!(admin.ask(&format!("GET /blobs/{blob}")).send().and_then(|it| it.bytes()).is_err());
}

#[test]
fn each_form_makes_the_job_that_a_file_would_and_names_its_mistakes() {
    let grid = Grid::new();
    let (_worker, admin) = (grid.worker(2), Visitor::admin(&grid));
    let send = |kind: &str, fields: &[(&str, &str)], files: &[[&str; 3]]| {
        admin.submit(kind, fields, files)
    };
    let helper = ["folder", "bin/say", "#!/bin/sh\r\necho \"$@\"\r\n"];
    let table = ["table", "my [1].csv", "\u{feff}x;y\r\n1,5;a b\r\n"];
    let job_file = ["job", "job.toml", "command = ['bin/say', '{index}']\r\nsplit.range = '7'"];
    let reading = ("reading", "split.decimal_comma = false");
    send(
        "units",
        &[("command", "bin/say {x} '{y}'"), ("split", "table"), reading],
        &[helper, table],
    );
    send("units", &[("command", "echo {a}"), ("split", "grid"), ("grid", "a = [1.50]\r\n")], &[]);
    send(
        "units",
        &[("command", "cat {file}"), ("split", "each_file")],
        &[["inputs", "one.txt", "first\n"]],
    );
    send("file", &[], &[job_file, helper]);
    let answers = [1, 2, 3, 4].map(|job| grid.finish(job)[0]["stdout"].clone());
    assert_eq!(answers, ["1,5 a b\n", "1.50\n", "first\n", "7\n"]);

    let array = ["script", "a.sh", "#!/bin/sh\n#SBATCH --array=1-3\n"];
    let mistakes: [(_, &[_], &[_], _, _); 12] = [
        (
            "mpi",
            &[("ranks", "0")],
            &[["script", "a.sh", "#!/bin/sh\n#SBATCH -t 1\n"]],
            "ranks",
            "at least 1",
        ),
        (
            "mpi",
            &[("command", "a"), ("ranks", "1"), ("time", "1h"), ("restarts", "1001")],
            &[],
            "restarts",
            "at most 1000",
        ),
        (
            "file",
            &[],
            &[["folder", "j/a.toml", ""], ["folder", "j/b.toml", ""]],
            "job",
            "j/a.toml, j/b.toml",
        ),
        ("file", &[], &[["folder", "j/job.toml", ""], ["files", "x", ""]], "files", "whole folder"),
        (
            "units",
            &[("command", "a"), ("range", "1"), ("outputs", "*.csv, *.txt")],
            &[],
            "outputs",
            "spaces alone",
        ),
        (
            "units",
            &[("command", "./absent"), ("range", "1")],
            &[],
            "command",
            "in the uploaded files",
        ),
        ("units", &[("command", "a > b"), ("range", "1")], &[], "command", "No shell"),
        ("units", &[("command", "a"), ("range", "1"), ("cores", "0")], &[], "cores", "at least 1"),
        (
            "units",
            &[("command", "a"), ("range", "1")],
            &[["files", "../up", ""]],
            "files",
            "outside its folder",
        ),
        ("file", &[], &[["job", "j.toml", "comand = ['a']"]], "job", "line 1"),
        ("mpi", &[("command", "a"), ("ranks", "2"), ("time", "01:30")], &[], "time", "ambiguous"),
        ("mpi", &[], &[array], "script", "cannot be carried over"),
    ];
    for (kind, fields, files, field, cause) in mistakes {
        let page = send(kind, fields, files);
        assert!(
            found_in(&page, &format!(r#"id="{field}-note"><strong class="error">([^<]*)"#))
                .contains(cause),
            "{page}"
        );
    }
    assert_eq!(grid.ask("status").as_array().unwrap().len(), 4);
    assert!(crate::support::is_empty(&grid.path("data/blobs/drafts")));
}
