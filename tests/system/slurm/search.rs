//! A search goes through owners and a crash to its verdict.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::Value;

use crate::jobs::examples::{copy, run};
use crate::support::{Run, Site, Testbed, wait_until};

#[test]
#[ignore = "needs Slurm, cadical and root: use tests/run"]
fn a_van_der_waerden_number_is_proved_both_ways() {
    let mut bed = Testbed::new(3, "");
    copy("van-der-waerden", &bed);
    // The first attempts wait to be stopped, so that on any machine some work is lost to a yield.
    let gate = bed.write("gate", "");
    let solver = format!(
        "\"sh\", \"-c\", \"while [ -e {} ]; do sleep 0.1; done; cadical -q {{cnf}}\"",
        gate.display()
    );
    let job = bed.read("job.toml").replace(r#""cadical", "-q", "{cnf}""#, &solver);
    bed.write("job.toml", job.replace("\"1s\"", "\"5s\""));
    for numbers in [114, 113] {
        run(&bed, &format!("./waerden.py generate 3 11 {numbers}")).text();
        bed.gleaner("submit job.toml").text();
    }
    let _scavenger = bed.start_scavenger();
    let (mut random, mut owner) = (StdRng::seed_from_u64(19), None);
    let mut change_owners = |bed: &Testbed| {
        owner.take().into_iter().for_each(|earlier: String| bed.owner_cancels(&earlier));
        let node = ["n1", "n2", "n3"].choose(&mut random).unwrap();
        bed.wait_to_run(owner.insert(bed.sbatch("owner", &format!("--nodelist={node}"))));
        bed.wait_for_polls(4);
    };
    let status = |bed: &Testbed, job: u64| -> Value { bed.ask(&format!("status {job}")) };
    wait_until("a loss and a split", || {
        change_owners(&bed);
        let status = status(&bed, 1);
        status["lost_core_hours"] != 0.0 && status["cubes_split"] != 0
    });
    std::fs::remove_file(gate).unwrap();
    wait_until("a result", || bed.units(1, "done") > 0);
    assert_eq!(status(&bed, 1)["verdict"], "incomplete");
    bed.kill_server();
    change_owners(&bed);
    bed.start_server();

    for job in [1, 2] {
        // Each wait is for the next result, since the whole takes as long as the machine is slow.
        while !bed.is_over(job) {
            let done = bed.units(job, "done");
            wait_until("more results", || {
                change_owners(&bed);
                bed.is_over(job) || bed.units(job, "done") > done
            });
        }
    }
    let [refuted, coloured] = [1, 2].map(|job| status(&bed, job));
    println!("{refuted}\n{coloured}");
    assert!(refuted["verdict"] == "unsatisfiable" && refuted["progress"] == 1.0, "{refuted}");
    assert_eq!(coloured["verdict"], "satisfiable");
    bed.write("results.csv", bed.gleaner("results 2").text());
    let proof = run(&bed, "./waerden.py verify 3 11 113 results.csv").text();
    assert!(proof.ends_with("w(2; 3, 11) > 113\n"), "{proof}");
}
