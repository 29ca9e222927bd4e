//! The files that each release's scavenger wrote, or that people wrote for it, still open whole.

use gleaner_golden::{assert_reads_back, files, round_trip};
use gleaner_scavenger::config::Config;
use gleaner_scavenger::state::lock;
use gleaner_scavenger::{mpi, state};
use gleaner_worker::boinc::folder::{ClientConfig, ClientStatus};
use gleaner_workunits::toml_file;
use serde_json::Value;

/// What the policy expects of waiting jobs is found again within a poll, so its form may change.
fn but_for_expectations(stored: &Value) -> Result<Value, String> {
    let mut read = round_trip::<state::SavedState>(stored)?;
    read["memory"]["expectations"] = stored["memory"]["expectations"].clone();
    Ok(read)
}

#[test]
fn released_state_folders_read_back_equal() {
    assert_reads_back(
        "scavenger.json",
        &[
            ("state.json", but_for_expectations),
            ("lock/N/holder", round_trip::<lock::Holder>),
            ("mpi/JOB/record.json", round_trip::<mpi::MpiJobRecord>),
            ("mpi/JOB/sent.json", round_trip::<mpi::Stamps>),
            ("boinc/N/standing.json", round_trip::<ClientStatus>),
            ("boinc/N/lent-TAG/orders.json", round_trip::<ClientConfig>),
        ],
    );
}

/// An unknown key is an error.
#[test]
fn released_keys_are_known() {
    for file in files("scavenger.toml") {
        let site = toml_file::read(&file.with_file_name("site.toml")).unwrap();
        Config::load_within(&file, site).unwrap();
    }
}
