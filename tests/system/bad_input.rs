//! Bad input gets one error that names the cause, and changes nothing.

use std::os::unix::fs::symlink;

use flate2::Compression;
use flate2::write::GzEncoder;
use gleaner_workunits::Digest;
use serde_json::json;
use tar::EntryType;

use crate::support::{Grid, Run, free_ports};

#[test]
fn a_wrong_job_file_is_refused_by_submit_and_run_alike() {
    let grid = Grid::new();
    symlink("/etc", grid.path("outside")).unwrap();
    grid.write("solver", "");
    let cases = [
        ("command = ['true']\nretrys = 1", "line 3: unknown key `retrys`"),
        ("command = ['true'", "line 2"),
        ("command = 'true'", "line 2"),
        ("", "`command` is missing"),
        ("command = ['./absent']", "no program \"./absent\""),
        ("command = ['solver']\nfiles = ['solver']", "\"./solver\""),
        ("command = ['true', '{indx}']", "{indx}"),
        ("command = ['true']\nfiles = ['absent/']", "no \"absent\""),
        ("command = ['true']\nfiles = ['../secret']", "`..`"),
        ("command = ['true']\nfiles = ['outside']", "points outside"),
        ("command = ['true']\nneeds.expected_time = '01:30'", "ambiguous"),
    ];
    for (text, cause) in cases {
        grid.write("job.toml", format!("split.range = '1-3'\n{text}"));
        grid.gleaner("submit job.toml").is_refused(cause);
        grid.gleaner("run job.toml").is_refused(cause);
    }
    grid.gleaner("submit absent.toml").is_refused("absent.toml");
    grid.gleaner("submit --range 1,1 -- true").is_refused("1");
    grid.job("1", "true", "project = 'physics'");
    grid.gleaner("submit job.toml").is_refused("no project physics");
    assert_eq!(grid.ask("status"), json!([]));
    assert!(!grid.path("results").exists());
}

#[test]
fn a_wrong_server_token_or_job_is_named() {
    let grid = Grid::new();
    let (nowhere, login) =
        (format!("http://127.0.0.1:{}", free_ports(1)), grid.read(".config/gleaner/login.toml"));
    grid.job("1", "true", "");
    let lines = [
        "submit job.toml",
        "status",
        "wait 1",
        "results 1",
        "logs 1",
        "cancel 1",
        "worker",
        "cluster add a",
    ];
    for line in lines {
        grid.gleaner(line)
            .envs([("GLEANER_URL", &nowhere), ("GLEANER_TOKEN", &grid.token())])
            .is_refused(&format!("cannot reach the server at {nowhere}"));
        grid.gleaner(line).env("GLEANER_TOKEN", "gl_wrong").is_refused("refused the token");
        grid.gleaner(line).env("XDG_CONFIG_HOME", grid.path("none")).is_refused("gleaner login");
    }
    for line in lines.iter().filter(|line| line.ends_with(" 1")) {
        grid.gleaner(line).is_refused("no job 1");
    }
    grid.gleaner(&format!("login {}", grid.url()))
        .env("GLEANER_TOKEN", "gl_wrong")
        .is_refused("token");
    grid.gleaner(&format!("login {}", grid.url())).is_refused("no token was given");
    assert_eq!(grid.read(".config/gleaner/login.toml"), login);

    grid.gleaner("cluster add a").text();
    grid.gleaner("cluster add a").is_refused("already");
    grid.gleaner("server --data data --listen 127.0.0.1:0")
        .is_refused("another Gleaner has it open");
    grid.gleaner(&format!("server --data other --listen {}", grid.address))
        .is_refused("cannot listen");
    assert!(!grid.path("other").exists());
}

#[test]
fn a_wrong_scavenger_file_installs_nothing() {
    let grid = Grid::new();
    let file = |token: &str, more: &str| {
        let required = format!("server = '{}'\ntoken_file = '{token}'", grid.url());
        grid.write(
            "s.toml",
            format!("{required}\nprojects = ['default']\nscheduler = 'slurm'\n{more}"),
        );
        grid.gleaner("scavenger install --config s.toml")
    };
    file("absent", "").is_refused("`budget` is missing");
    file("absent", "budget = 'unlimited'").is_refused("cannot read the token file");
    file("data/admin.token", "budget = 'unlimited'").is_refused("gleaner cluster add");
    grid.write("cluster.token", grid.gleaner("cluster add alpha").text());
    file("cluster.token", "budget = 'unlimited'")
        .env("PATH", grid.root())
        .is_refused("not on the PATH");
    grid.gleaner("scavenger plan").is_refused("scavenger.toml");
    assert!(!grid.path(".local").exists());
}

/// Written byte by byte, since the `tar` crate refuses to make these.
fn bundle(name: &str, kind: EntryType, target: &str) -> Vec<u8> {
    let mut header = tar::Header::new_old();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_cksum();
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    archive.append(&header, std::io::empty()).unwrap();
    archive.into_inner().unwrap().finish().unwrap()
}

#[test]
fn a_bundle_that_reaches_outside_makes_no_job() {
    let grid = Grid::new();
    let cases = [
        (bundle("a/../../b", EntryType::Regular, ""), "`..`"),
        (bundle("link", EntryType::Symlink, "../../b"), "points outside"),
        (bundle("link", EntryType::Link, "/b"), "points outside"),
        (b"plain text".to_vec(), "not a whole tar.gz"),
    ];
    for (bytes, cause) in cases {
        let blob = Digest::of(&bytes);
        assert!(grid.api("PUT", &format!("blobs/{blob}"), &bytes).0 < 300);
        let job = json!({ "command": ["true"], "files": [blob], "split": { "range": "1" } });
        let (status, problem) = grid.api("POST", "jobs", job.to_string());
        assert!(
            (400..500).contains(&status) && problem["detail"].to_string().contains(cause),
            "{problem}"
        );
    }
    let (status, _) = grid.api("PUT", &format!("blobs/{}", Digest::of("named")), "sent");
    assert!((400..500).contains(&status));
    assert_eq!(grid.ask("status"), json!([]));
}
