//! The files that each release's scavenger wrote, or that people wrote for it, still open whole.

use gleaner_golden::{assert_reads_back, files, round_trip};
use gleaner_scavenger::config::Config;
use gleaner_scavenger::state::lock;
use gleaner_scavenger::{mpi, state};
use gleaner_worker::boinc::folder::{ClientConfig, ClientStatus};
use gleaner_workunits::toml_file;

#[test]
fn released_state_folders_read_back_equal() {
    assert_reads_back(
        "scavenger.json",
        &[
            ("state.json", round_trip::<state::SavedState>),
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
