//! The time and memory of `scavenger plan` for 10,000 nodes and 100,000 waiting jobs. A real Slurm
//! prints one of each, and its rows are multiplied. It needs root: `tests/run --bench long_queue`.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use support::{Run, Site, Testbed};

const NODES: u32 = 10_000;
const WAITING: u32 = 100_000;

/// What job `i` excludes, in awk.
const EXCLUSIONS: [(&str, &str); 4] = [
    ("nothing", r#""""#),
    ("one node each, in a tenth", r#"(i % 10 ? "" : "m" (i / 10))"#),
    ("two nodes each", r#""m[" (i % 9973) "," (i % 9967) "]""#),
    ("thousands each", r#""m[" (i % 997) "-" (5000 + i % 4999) "]""#),
];

fn wrap(bed: &Testbed, name: &str, cases: &str) {
    let script =
        format!("#!/bin/sh\ncase \"$*\" in\n{cases}\n*) exec /usr/bin/{name} \"$@\";;\nesac\n");
    Command::new("install")
        .arg("-D")
        .arg(bed.write("script", script))
        .arg(bed.path("bin").join(name))
        .text();
}

fn main() {
    let bed = Testbed::new(1, "");
    bed.sbatch("owner", "");
    let waiting = bed.sbatch("owner", "");
    support::wait_until("a reason", || {
        bed.slurm("squeue --noheader --format=%r").contains("Resources")
    });
    let nodes = format!(r#"{{ for (i = 0; i < {NODES}; i++) {{ $1 = "m" i; print }} }}"#);
    wrap(
        &bed,
        "sinfo",
        &format!("*--Node*) /usr/bin/sinfo \"$@\" | awk -F'|' -v OFS='|' '{nodes}';;"),
    );
    println!(
        "{NODES} nodes and {WAITING} waiting jobs.\n{:28} seconds  peak MiB",
        "the jobs exclude"
    );
    for (name, excluded) in EXCLUSIONS {
        let each = format!("for (i = 100; i < 100 + {WAITING}; i++)");
        let jobs = format!(
            r#"split($0, part, "[|]{waiting}[|]N/A[|]") == 2 {{ {each} print part[1] "|" i "|N/A|" part[2] }}"#
        );
        let cases = format!(
            "*%x*) awk 'BEGIN {{ {each} print i \"|\" {excluded} }}';;\n\
             *--Format*) /usr/bin/squeue \"$@\" | awk '{jobs}';;"
        );
        wrap(&bed, "squeue", &cases);
        let mut plan = bed.scavenger("plan");
        plan.env("PATH", format!("{}:/usr/bin:/bin", bed.path("bin").display()));
        let (began, mut plan, mut peak) = (Instant::now(), plan.stdout(Stdio::null()).start(), 0.0);
        while let Some(so_far) = plan.peak_so_far() {
            peak = so_far;
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(plan.ended().success());
        println!("{name:28} {:7.1} {peak:9.0}", began.elapsed().as_secs_f64());
    }
}
