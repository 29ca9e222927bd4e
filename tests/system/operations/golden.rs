//! The names that each release showed, on which people's programs rely, are still there.

use std::process::Command;

use gleaner_golden::{assert_names_stay, files, leaves};
use regex::Regex;

use crate::standin::Standin;
use crate::support::{Grid, Home, Run, Site, wait_until};

/// The command, its options with their choices, and the same for the commands below it.
fn usage(home: &Home, command: &str) -> Vec<String> {
    let help = home.gleaner(command).arg("-h").env("COLUMNS", "100").text();
    let mut names = vec![format!("gleaner{command}")];
    let entry = Regex::new(r"(?m)^  (?:(-\w), |    )(--[\w-]+)( <)?(.*(?:\n {8,}\S.*)*)").unwrap();
    let choices = Regex::new(r"\[possible\s+values:([^\]]*)\]").unwrap();
    for found in entry.captures_iter(&help) {
        let value = found.get(3).map_or("", |_| " VALUE");
        for flag in [found.get(1), found.get(2)].into_iter().flatten() {
            names.push(format!("gleaner{command} {}{value}", flag.as_str()));
        }
        let listed = choices.captures(&found[4]).map(|it| it[1].to_owned()).unwrap_or_default();
        let choices = listed.split(',').map(str::trim).filter(|choice| !choice.is_empty());
        names.extend(choices.map(|choice| format!("gleaner{command} {} {choice}", &found[2])));
    }
    let listed = help.split("\n\n").find(|part| part.starts_with("Commands:")).unwrap_or_default();
    for found in Regex::new(r"(?m)^  (\S+)").unwrap().captures_iter(listed) {
        if &found[1] != "help" {
            names.extend(usage(home, &format!("{command} {}", &found[1])));
        }
    }
    names
}

#[test]
fn released_commands_and_options_stay() {
    let home = Home::new();
    assert_names_stay("commands.txt", usage(&home, ""));
    // Crontabs hold this hidden option.
    let line = "run absent.toml --scavenge --installed --out results --for 1m --config absent";
    home.gleaner(line).is_refused("cannot read absent.toml");
}

#[test]
fn the_released_api_stays() {
    let (_, document) = Grid::local().api("GET", "openapi.json", "");
    let is_prose = |keys: &str| {
        let (parent, key) = keys.rsplit_once('.').unwrap_or_default();
        ["description", "summary", "version"].contains(&key) && !parent.ends_with("properties")
    };
    // The workers' protocol may change with any release.
    let facts =
        leaves(&document).filter(|(keys, _)| !is_prose(keys) && !keys.starts_with("paths./work/"));
    assert_names_stay("api.txt", facts.map(|(keys, value)| format!("{keys} = {value}")));
}

/// What the commands print beyond the API's own objects.
#[test]
fn released_fields_columns_and_variables_stay() {
    let site = Standin::pbs(1, "");
    site.job("1", "env | grep -o '^GLEANER_[A-Z]*'", "");
    site.write("log", "; MaxProcs: 8\n1 0 -1 900 2 -1 -1 2 1000\n2 3001 -1 900 8 -1 -1 8 1000\n");
    let mut names = Vec::new();
    let mut note = |lines: &[&str]| {
        for line in lines {
            let own = line
                .strip_prefix("scavenger ")
                .map(|rest| site.scavenger(&format!("--json {rest}")));
            let mut command = own.unwrap_or_else(|| site.as_user(&format!("--json {line}")));
            let printed = serde_json::from_str(&command.ran().stdout).unwrap();
            names.extend(leaves(&printed).map(|(keys, _)| format!("{line} --json: {keys}")));
        }
    };
    note(&["scavenger plan", "scavenger check", "submit job.toml --dry-run"]);
    note(&["submit job.toml", "simulate log --jitter 2", "login-link"]);
    let scavenger = site.start_scavenger();
    let variables = site.finish(1)[0]["stdout"].as_str().unwrap().to_owned();
    wait_until("a poll", || site.scavenger("status --json").json()["measured"].is_object());
    drop(scavenger);
    note(&["scavenger status", "scavenger stop", "scavenger start", "logs 1"]);
    note(&["mpi submit --here --dry-run -n 1 --time 1h -- true", "run job.toml"]);

    names.extend(variables.lines().map(|name| format!("a unit's variable: {name}")));
    for line in ["results 1", "report --format csv"] {
        let table = site.gleaner(line).text();
        let columns = table.lines().next().unwrap().split(',').zip(1..);
        names.extend(columns.map(|(name, place)| format!("{line}: column {place} is {name}")));
    }
    let metrics = site.http("GET /metrics", &format!("Authorization: Bearer {}", site.token()), "");
    let metrics = metrics.1.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    names.extend(metrics.map(|name| format!("a metric: {name}")));
    assert_names_stay("outputs.txt", names);
}

#[test]
fn a_released_run_continues_from_its_checkpoint() {
    for archive in files("run.tar.gz") {
        let home = Home::new();
        Command::new("tar").arg("-xzf").arg(archive).current_dir(home.root()).text();
        let mut run = home.gleaner("run job.toml").stderr(home.log("run")).start();
        assert!(run.ended().success());
        let table = home.read("results/results.csv");
        assert!(table.contains("\n1,done,,0,first,false,1,0,"), "{table}");
        assert!(table.contains("\n2,done,,0,saved,false,2,1,"), "{table}");
    }
}

#[test]
fn a_released_login_works() {
    for login in files("login.toml") {
        let grid = Grid::local();
        let text = std::fs::read_to_string(login).unwrap();
        let text = text.replace("https://grid.example.org", &grid.url());
        grid.write(".config/gleaner/login.toml", text.replace("gl_0123", &grid.token()));
        assert_eq!(grid.ask("user list")[0]["name"], "admin");
    }
}
