//! Every line that a stand-in prints has the form of one that the real system printed.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use gleaner_adapters::System;
use regex::Regex;

use super::{Call, Kind, Standin};
use crate::support::{Site, wait_until};

/// A line's key with the form of each item of its value, in which names and numbers are blurred.
fn forms(output: &[u8]) -> HashSet<String> {
    let text = String::from_utf8(output.to_vec());
    let text = text
        .unwrap_or_else(|_| encoding_rs::WINDOWS_1251.decode(output).0.into())
        .replace("\n\t", "");
    let blurs = [("[A-Za-z][A-Za-z0-9]*", "a"), ("[0-9]+", "0"), ("-{3,}", "---"), (" +", " ")];
    let blurs = blurs.map(|(pattern, blur)| (Regex::new(pattern).unwrap(), blur));
    let blurred = |text: &str| {
        blurs
            .iter()
            .fold(text.trim().to_owned(), |text, (from, to)| from.replace_all(&text, *to).into())
    };
    let keyed = Regex::new(r"^( *[\w.]+ = |[A-Z][\w ]*[:=])(.*)").unwrap();
    let forms =
        text.lines().flat_map(|line| match keyed.captures(line).map(|found| found.extract()) {
            Some((_, [key, value])) => {
                value.split([',', '+']).map(|item| format!("{key}{}", blurred(item))).collect()
            }
            None => vec![blurred(line)],
        });
    forms.collect()
}

fn assert_alike(system: System, real: &Path, lines: &[&str]) {
    let files =
        walkdir::WalkDir::new(real).into_iter().flatten().filter(|it| it.file_type().is_file());
    let real: HashSet<String> =
        files.flat_map(|file| forms(&std::fs::read(file.path()).unwrap())).collect();

    let site = Standin::new(Kind { system, hides_jobs: false, has_helper: true }, 3, "");
    let running = site.owner_submits(2, false);
    site.owner_submits(3, false);
    site.owner_submits(1, true);
    wait_until("the job to start", || site.runs(&running));
    for line in lines {
        let words = line.split(' ').map(String::from).collect();
        let (status, output) =
            site.model.answer(&Call { folder: site.folder(), input: String::new(), words });
        let unlike: Vec<String> = forms(&output).difference(&real).cloned().collect();
        assert!(status == 0 && unlike.is_empty(), "{line}: {unlike:?}");
    }
}

#[test]
fn the_stand_ins_print_what_the_real_systems_do() {
    let captures = Path::new(env!("CARGO_MANIFEST_DIR")).join("adapters/tests/captures");
    let shared = ["qstat --version", "qstat -f", "qstat -Qf", "qstat -Bf", "pbsnodes -a"];
    assert_alike(System::Pbs, &captures.join("openpbs"), &shared);
    assert_alike(System::Torque, &captures.join("torque"), &[&shared[..], &["showq"]].concat());
    let cleo = ["cleo-client -R -V o", "cleo-client -n 2 -l 60 -c true", "tasks -q main -d 2"];
    assert_alike(System::Cleo, &captures.join("cleo"), &cleo);
    match std::env::var_os("GLEANER_SAMPLES").filter(|folder| !folder.is_empty()) {
        Some(folder) => {
            let lines = ["mpirun -np 2 -ppn 1 -maxtime 1 true", "mps", "pult t"];
            assert_alike(System::Suppz, &Path::new(&folder).join("samples/suppz"), &lines);
        }
        None => drop(writeln!(
            std::io::stderr(),
            "skipped the likeness of SUPPZ: GLEANER_SAMPLES is unset"
        )),
    }
}
