//! Replays the logs in `$GLEANER_SAMPLES/traces` under the standard conditions, and times them.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

use std::path::Path;
use std::time::Instant;

use gleaner_simulator::figures::Figures;
use gleaner_simulator::replay::{Conditions, replay};
use gleaner_simulator::workload::Workload;

/// Each log with its node size, and a cap on placeholders.
const REPLAYS: [(&str, u32, Option<u32>); 5] = [
    ("KTH-SP2-1996-2", 1, None),
    ("COARE-Saliksik-2020-cln", 72, None),
    ("RICC-2010-2", 8, None),
    ("ALCF-Theta-2022", 1, None),
    ("ALCF-Theta-2022", 1, Some(200)),
];

fn main() {
    let Some(samples) = std::env::var_os("GLEANER_SAMPLES").filter(|it| !it.is_empty()) else {
        return println!("skipped the replays: GLEANER_SAMPLES is unset");
    };
    println!("{:24} max_jobs  harvest  held mean  p99  over 60 s  replayed in", "log");
    for (log, node_size, max_jobs) in REPLAYS {
        let (began, path) =
            (Instant::now(), Path::new(&samples).join(format!("traces/{log}.swf.gz")));
        let mut workload = Workload::open(&path, None).unwrap();
        workload.jobs.truncate(40_000);
        let conditions = Conditions { max_jobs, ..Conditions::standard(node_size) };
        let Figures { harvest_pct, held_mean_s, held_p99_s, held_over_60s_pct, .. } =
            replay(&workload, &conditions, &|_| ()).unwrap().figures;
        let (cap, took) = (
            max_jobs.map_or("none".into(), |most| most.to_string()),
            began.elapsed().as_secs_f64(),
        );
        println!(
            "{log:24} {cap:>8} {harvest_pct:7.1}% {held_mean_s:8.1} s {held_p99_s:2} s \
             {held_over_60s_pct:9.3}% {took:10.0} s"
        );
    }
}
