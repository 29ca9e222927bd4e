use gleaner_protocol::work::{Batch, Lease, Sender};
use gleaner_workunits::{AttemptId, InstallationId, JobId, JobSpec, UnitIndex, WorkerId};

use super::*;

fn spool_with_a_parcel(folder: &Path, abandon: bool) -> (Spool, Report, io::Result<()>) {
    let sender = Sender {
        installation: InstallationId::random(),
        worker: WorkerId::random(),
        node: "n1".into(),
        placeholder: Some("tag-1".parse().unwrap()),
    };
    let report = Report {
        sender,
        events: Vec::new(),
        holding: Vec::new(),
        farewell: true,
        peeks: Vec::new(),
    };
    let path = folder.join("blob");
    fs::write(&path, "state").unwrap();
    let blob = BlobSource { digest: Digest::of("state"), size: 5, path, offset: 0 };
    let spool = Spool::new(folder.join("spool"));
    let outcome = spool.put(1, report.clone(), &[blob], || abandon);
    (spool, report, outcome)
}

#[test]
fn a_parcel_is_read_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let (spool, report, outcome) = spool_with_a_parcel(folder.path(), false);
    outcome.unwrap();
    let path = &spool.list().unwrap()[0];
    let (parcel, bytes) = (Parcel::open(path).unwrap(), fs::read(path).unwrap());
    assert!(matches!(parcel.message, Message::Report(read) if read == report));
    assert_eq!(placeholder_of(path), report.sender.placeholder);
    let blob_at = parcel.blobs[0].offset as usize;
    assert_eq!(&bytes[blob_at..], b"state");

    for at in 0..bytes.len() {
        fs::write(path, &bytes[..at]).unwrap();
        assert!(Parcel::open(path).is_err(), "cut at {at}");
    }
    for at in 0..blob_at {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x10;
        fs::write(path, flipped).unwrap();
        assert!(Parcel::open(path).is_err(), "flipped at {at}");
    }
}

proptest::proptest! {
    #[test]
    fn no_number_in_a_parcel_causes_a_panic_or_takes_much_memory(
        length in proptest::option::of("[0-9]{1,21}"),
        size in "-?[0-9]{1,21}",
    ) {
        let folder = tempfile::tempdir().unwrap();
        let path = &spool_with_a_parcel(folder.path(), false).0.list().unwrap()[0];
        let text = fs::read_to_string(path).unwrap();
        let header = text.split_once('\n').unwrap().1.strip_suffix("state").unwrap();
        let header = header.replace(",5]", &format!(",{size}]"));
        let (sum, length) = (Digest::of(&header), length.unwrap_or(header.len().to_string()));
        fs::write(path, format!("gleaner-parcel 1 {sum} {length}\n{header}state")).unwrap();
        let read = || assert!(Parcel::open(path).is_err() || size.parse() == Ok(5));
        assert!(allocation_counter::measure(read).bytes_max < 64 << 10);
    }
}

#[test]
fn an_abandoned_parcel_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    assert!(spool_with_a_parcel(folder.path(), true).2.is_err());
    assert_eq!(fs::read_dir(folder.path().join("spool")).unwrap().count(), 0);
}

/// Of one unit with these files.
fn lease(
    spool: &Spool,
    sender: &Sender,
    sequence: u32,
    holding: Vec<AttemptId>,
    files: Vec<Digest>,
) -> AttemptId {
    let (attempt, (params, checkpoint, time_left, split_after)) =
        (AttemptId::random(), Default::default());
    let leases = vec![Lease {
        attempt,
        index: UnitIndex(1),
        params,
        files: Vec::new(),
        starts: 0,
        checkpoint,
        time_left,
        split_after,
    }];
    let spec = JobSpec { files, ..JobSpec::new(Vec::new(), "1".parse().unwrap()) }.into();
    let batches = vec![Batch {
        job: JobId(1),
        first_version: JobId(1),
        spec,
        inputs: [].into(),
        is_own: true,
        leases,
    }];
    let (sender, offer, wait) = (sender.clone(), Default::default(), Default::default());
    let request = LeaseRequest { sender, sequence, holding, offer, wait };
    spool.keep_blobs(&request, &LeaseReply { batches }).unwrap();
    attempt
}

#[test]
fn a_blob_stays_only_while_a_lease_needs_it() {
    let folder = tempfile::tempdir().unwrap();
    let (spool, Report { sender, .. }, _) = spool_with_a_parcel(folder.path(), false);
    let blobs = ["ended", "held", "new"].map(Digest::of);
    let ended = lease(&spool, &sender, 1, Vec::new(), vec![blobs[0]]);
    let held = lease(&spool, &sender, 2, vec![ended], vec![blobs[1]]);
    lease(&spool, &sender, 3, vec![held], vec![blobs[2]]);
    // The second request again, and late.
    lease(&spool, &sender, 2, vec![ended], Vec::new());
    blobs.iter().for_each(|&blob| fs::write(spool.blob(blob), "").unwrap());
    spool.sweep(|_| true).unwrap();
    assert_eq!(blobs.map(|blob| spool.blob(blob).exists()), [false, true, true]);
}

#[test]
fn a_sweep_leaves_only_what_the_living_need_and_what_the_server_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let (spool, Report { sender, .. }, _) = spool_with_a_parcel(folder.path(), false);
    let [shared, own] = ["shared", "own"].map(Digest::of);
    let alive = Sender { placeholder: Some("alive".parse().unwrap()), ..sender.clone() };
    lease(&spool, &alive, 1, Vec::new(), vec![shared]);
    lease(&spool, &sender, 1, Vec::new(), vec![shared, own]);
    let refusal = Reply::Refused { status: 409, detail: String::new() };
    for tag in ["alive", "tag-1"] {
        spool.answer(Path::new(&format!("{tag}+1.request")), &refusal).unwrap();
        durable::draft(&spool.folder.join(format!("{tag}+2.request"))).unwrap().keep().unwrap();
    }
    for blob in [spool.blob(shared), spool.blob(own), spool.partial_blob(own)] {
        fs::write(blob, "").unwrap();
    }
    let left = |alive: &str| {
        spool.sweep(|tag| tag.as_str() == alive).unwrap();
        let folders = [spool.folder.clone(), spool.replies(), spool.blobs()];
        folders.map(|folder| files_in(&folder).unwrap().iter().filter(|it| it.is_file()).count())
    };
    assert_eq!((left("alive"), spool.blob(shared).exists()), ([2, 1, 2], true));
    assert_eq!((left("none"), spool.list().unwrap().len()), ([1, 0, 0], 1));
}

#[test]
fn released_messages_read_back_equal() {
    use gleaner_golden::{assert_reads_back, round_trip};
    // Only the worker that asked ever reads a reply, and one that cannot gives its leases back.
    let never_read: gleaner_golden::RoundTrip = |stored| Ok(stored.clone());
    assert_reads_back(
        "spool.json",
        &[
            ("parcel or request", round_trip::<parcel::Header>),
            ("reply", never_read),
            // The process that holds a queue may be of an earlier release than its caller.
            ("ID.call", round_trip::<(crate::client::Call, Digest)>),
            ("ID.answer", round_trip::<(u16, Digest)>),
        ],
    );
}
