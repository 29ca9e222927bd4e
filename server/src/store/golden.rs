//! The columns that hold JSON or fixed words read back as each release wrote them.

use gleaner_golden::{assert_reads_back, round_trip};
use gleaner_protocol::accounts::Role;
use gleaner_protocol::cluster::{Profile, Restraint};
use gleaner_protocol::events::{Alert, EventKind, Notification};
use gleaner_protocol::jobs::Added;
use gleaner_protocol::outlook::{Outlook, PastLoad};
use gleaner_protocol::peek::PeekAnswer;
use gleaner_workunits::job::Needs;
use gleaner_workunits::lifecycle::{JobState, SaveOrder, Unit, UnitState};
use gleaner_workunits::{JobSpec, Name, StoredFile};

use crate::model;
use crate::rules::blame::Streak;
use crate::rules::share::Share;

#[test]
fn released_columns_read_back_equal() {
    assert_reads_back(
        "database.json",
        &[
            ("accounts.restraint", round_trip::<Restraint>),
            ("accounts.role", round_trip::<Role>),
            ("additions.added", round_trip::<Added>),
            ("alarms.kind", round_trip::<EventKind>),
            ("attempts.outcome", round_trip::<model::Outcome>),
            ("attempts.resumed_from", round_trip::<SaveOrder>),
            ("blob_uses.purpose", round_trip::<model::BlobPurpose>),
            ("cluster_reports.profile", round_trip::<Profile>),
            ("deliveries.body", round_trip::<Notification>),
            ("events.kind", round_trip::<EventKind>),
            ("job_specs.spec", round_trip::<JobSpec>),
            ("jobs.class", round_trip::<(Name, Needs)>),
            ("jobs.layout", round_trip::<model::JobMetadata>),
            ("jobs.progress", round_trip::<model::Progress>),
            ("jobs.state", round_trip::<JobState>),
            ("loads.load", round_trip::<PastLoad>),
            ("messages.body of a mail or alert", round_trip::<Alert>),
            ("messages.body of a webhook", round_trip::<Notification>),
            ("outlooks.outlook", round_trip::<Outlook>),
            ("peeks.answer", round_trip::<PeekAnswer>),
            ("projects.share", round_trip::<Share>),
            ("sheet_rows.cells", round_trip::<model::Cells>),
            ("sheet_rows.file", round_trip::<StoredFile>),
            ("tokens.purpose", round_trip::<model::TokenPurpose>),
            ("units.life", round_trip::<Unit>),
            ("units.state", round_trip::<UnitState>),
            ("units.tally", round_trip::<model::Tally>),
            ("workers.machine", round_trip::<model::Machine>),
            ("workers.state", round_trip::<model::WorkerState>),
            ("workers.streak", round_trip::<Streak>),
        ],
    );
}
