use gleaner_protocol::work::Sender;
use gleaner_workunits::{InstallationId, WorkerId};

use super::*;

fn spool_with_a_parcel(folder: &Path, abandon: bool) -> (Spool, Report, io::Result<()>) {
    let sender = Sender {
        installation: InstallationId::random(),
        worker: WorkerId::random(),
        node: "n1".into(),
        placeholder: Some("tag-1".parse().unwrap()),
    };
    let report = Report { sender, events: Vec::new(), holding: Vec::new(), farewell: true };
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

#[test]
fn an_abandoned_parcel_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    assert!(spool_with_a_parcel(folder.path(), true).2.is_err());
    assert_eq!(fs::read_dir(folder.path().join("spool")).unwrap().count(), 0);
}

#[test]
fn a_sweep_leaves_only_what_the_living_need_and_what_the_server_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let (spool, _, _) = spool_with_a_parcel(folder.path(), false);
    let [shared, own] = ["shared", "own"].map(Digest::of);
    spool.keep_blobs("alive", &[shared].into()).unwrap();
    spool.keep_blobs("tag-1", &[shared, own].into()).unwrap();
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
    assert_reads_back(
        "spool.json",
        &[("parcel or request", round_trip::<parcel::Header>), ("reply", round_trip::<Reply>)],
    );
}
