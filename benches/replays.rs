//! Replays the logs in `$GLEANER_SAMPLES/traces` under the standard conditions, and times them.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

use std::path::Path;
use std::time::Instant;

use gleaner_simulator::figures::Figures;
use gleaner_simulator::replay::{Conditions, replay};
use gleaner_simulator::workload::Workload;

/// Each log with its node size.
const LOGS: [(&str, u32); 4] = [
    ("KTH-SP2-1996-2", 1),
    ("COARE-Saliksik-2020-cln", 72),
    ("RICC-2010-2", 8),
    ("ALCF-Theta-2022", 1),
];

fn variants(node_size: u32) -> Vec<(&'static str, Conditions)> {
    let standard = Conditions::standard(node_size);
    let unsaved = Conditions { unit_time: Some(3600), ..standard.clone() };
    let shared = (node_size > 1)
        .then(|| ("shared nodes", Conditions { share_nodes: true, ..standard.clone() }));
    [("standard", standard), ("units of 1h", unsaved)].into_iter().chain(shared).collect()
}

fn main() {
    let Some(samples) = std::env::var_os("GLEANER_SAMPLES").filter(|it| !it.is_empty()) else {
        return println!("skipped the replays: GLEANER_SAMPLES is unset");
    };
    println!("{:37} harvest  held mean  p99  over 60 s  replayed in", "log");
    for (log, node_size) in LOGS {
        let path = Path::new(&samples).join(format!("traces/{log}.swf.gz"));
        let mut workload = Workload::open(&path, None).unwrap();
        workload.jobs.truncate(40_000);
        for (variant, conditions) in variants(node_size) {
            let began = Instant::now();
            let Figures { harvest_pct, held_mean_s, held_p99_s, held_over_60s_pct, .. } =
                replay(&workload, &conditions, &|_| ()).unwrap().figures;
            let took = began.elapsed().as_secs_f64();
            println!(
                "{log:24} {variant:12} {harvest_pct:6.1}% {held_mean_s:8.1} s {held_p99_s:2} s \
                 {held_over_60s_pct:9.3}% {took:10.0} s"
            );
        }
    }
}
