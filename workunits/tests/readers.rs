//! Whatever the readers are given, they do not panic, and their memory is in proportion to it.
#![allow(clippy::unwrap_used, reason = "all of this is a test")]

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use gleaner_workunits::checkpoint::Contents;
use gleaner_workunits::params::Params;
use gleaner_workunits::range::Range;
use gleaner_workunits::{JobSpec, UnitIndex, bundle};
use proptest::prelude::*;
use proptest::sample::Index;
use tar::{EntryType, Header};

/// `fixed` is what the reader may take for any input.
#[track_caller]
fn assert_in_proportion(input: usize, fixed: usize, read: impl FnOnce()) {
    let peak = allocation_counter::measure(read).bytes_max;
    assert!(peak <= (fixed + 100 * input) as u64, "{peak} bytes for an input of {input}");
}

/// Each with its kind, its name, the size that it claims and the size that it has.
fn entries() -> impl Strategy<Value = Vec<(u8, String, u64, usize)>> {
    let kind = prop::sample::select(&b"00012557LKxgS"[..]);
    let size = prop_oneof![0..2000u64, any::<u64>(), Just(3 << 20)];
    prop::collection::vec(
        (kind, "[ab./]{0,8}", size, prop_oneof![0..2000usize, Just(3 << 20)]),
        0..5,
    )
}

proptest! {
    #[test]
    fn ranges(text in "([0-9]{1,20}|[-,: ]|9223372036854775807|\\PC){0,60}", position in 0..i64::MAX) {
        assert_in_proportion(text.len(), 4 << 10, || {
            let Ok(range) = text.parse::<Range>() else { return };
            for position in [0, range.count() - 1, position % range.count()] {
                let index = range.starting_at(position).next().unwrap();
                assert_eq!(range.position(index), Some(position));
            }
        });
    }

    #[test]
    fn templates(text in "(\\{x\\}|[{}$x]|index|\\PC){0,40}", times in 1..500usize, length in 0..100_000usize) {
        let spec = JobSpec::new(vec![text.repeat(times)], Range::single());
        let params = Params::from([("x".to_owned(), "{x}".repeat(length / 3))]);
        // A command has 4 MiB at most, and a text that grows may take twice its length.
        assert_in_proportion(text.len() * times, 13 << 20, || {
            let _ = spec.invocation(UnitIndex(1), &params);
        });
    }

    #[test]
    fn checkpoints(edits in prop::collection::vec((any::<Index>(), "-?[0-9]{1,20}|[a./\"]"), 0..4)) {
        let blob = "0".repeat(64);
        let mut text = format!(
            r#"{{"files":[{{"path":"a/a","sha256":"{blob}","more":["{blob}"],"size":5000000,"executable":false,"modified":7}}],
            "folders":[{{"path":"a","mode":7,"modified":-3}}],"links":[{{"path":"b","target":{{"hard":"a/a"}},"modified":9}}]}}"#
        );
        for (place, new) in edits {
            let values = Vec::from_iter(text.match_indices(':').map(|(at, _)| at + 2));
            let at = *place.get(&values);
            text.insert_str(at, &new);
        }
        assert_in_proportion(text.len(), 4 << 10, || {
            let Ok(contents) = serde_json::from_str::<Contents>(&text) else { return };
            if contents.check().is_ok() {
                assert!(contents.timeline(i64::MAX / 2).values().is_sorted() && contents.weight() > 0);
            }
        });
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn bundles(entries in entries(), cut in any::<Option<Index>>()) {
        let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
        for (kind, name, claimed, size) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(name.chars().rev().collect::<String>()).unwrap();
            header.set_entry_type(EntryType::new(kind));
            header.set_mode(0o644);
            header.set_size(claimed);
            header.set_cksum();
            packed.write_all(header.as_bytes()).unwrap();
            packed.write_all(&vec![b'a'; size.next_multiple_of(512)]).unwrap();
        }
        let mut packed = packed.finish().unwrap();
        packed.truncate(cut.map_or(usize::MAX, |cut| cut.index(packed.len())));
        // A header has 1 MiB at most, however well it packs.
        assert_in_proportion(0, 3 << 20, || drop(bundle::inspect(&packed[..])));
    }
}
