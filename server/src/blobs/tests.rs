//! The same suite for a folder and a bucket. `GLEANER_TEST_BLOBS` names a real bucket.

use futures_util::TryStreamExt;
use gleaner_workunits::random_hex;

use super::*;

async fn stores() -> (TempDir, [Blobs; 2]) {
    let folder = tempfile::tempdir().unwrap();
    let real =
        std::env::var("GLEANER_TEST_BLOBS").ok().map(|url| format!("{url}/{}", random_hex(8)));
    let mut stores = [("a", None), ("b", real.as_deref())]
        .map(|(name, url)| Blobs::at(&folder.path().join(name), url).unwrap());
    if real.is_none() {
        stores[1].backend = Arc::new(Bucket::on(object_store::memory::InMemory::new()));
    }
    for store in &stores {
        store.claim("1".parse().unwrap()).await.unwrap();
    }
    (folder, stores)
}

async fn content(store: &Blobs, blob: Digest, from: u64) -> Vec<u8> {
    store.read(blob, from).await.unwrap().try_collect::<Vec<_>>().await.unwrap().concat()
}

#[tokio::test]
async fn a_blob_is_kept_only_under_its_own_digest_until_it_is_removed() {
    let (folder, stores) = stores().await;
    let file = folder.path().join("file");
    for (store, size) in stores.iter().flat_map(|store| [0, 5, 9 << 20].map(|size| (store, size))) {
        let bytes = Vec::from_iter((0..size).map(|n| (n % 251) as u8));
        let (blob, wrong) = (Digest::of(&bytes), Digest::of("other"));
        std::fs::write(&file, &bytes).unwrap();
        assert!(matches!(store.keep_copy(&file, wrong).await, Err(Error::Invalid(_))));
        assert!(matches!(store.size(wrong).await, Err(Error::NotFound(_))));
        store.keep_copy(&file, blob).await.unwrap();
        assert!(
            store.is_sound(blob).await.unwrap()
                && content(store, blob, size / 2).await == bytes[size as usize / 2..]
        );
        let first = u8::from_str_radix(&key(blob)[..2], 16).unwrap();
        assert_eq!(store.list(first).await.unwrap(), [blob]);
        store.remove(blob).await.and(store.remove(blob).await).unwrap();
        assert!(store.confirm(blob).await.is_err() && !store.is_sound(blob).await.unwrap());
        assert_eq!(store.drafts.read_dir().unwrap().count(), 0);
    }
}

#[tokio::test]
async fn pieces_may_repeat_and_overlap_but_not_leave_a_gap_or_lie() {
    let (_folder, stores) = stores().await;
    let partial = Partial { account: 1, blob: Digest::of("0123456789") };
    for store in &stores {
        let add = async |offset, text: &'static str| {
            store.add_piece(partial, offset, text.into()).await.unwrap()
        };
        assert_eq!(
            [add(0, "").await, add(0, "012").await, add(0, "01").await, add(0, "").await],
            [0, 3, 3, 3]
        );
        add(7, "789").await;
        assert!(!store.keep_pieces(partial, 10).await.unwrap());
        assert_eq!([add(0, "").await, add(0, "0123456780").await], [0, 10]);
        assert!(matches!(store.keep_pieces(partial, 10).await, Err(Error::Invalid(_))));

        assert_eq!([add(0, "01234").await, add(3, "3456789").await], [5, 10]);
        store.remove_old_pieces(Duration::from_secs(600)).await.unwrap();
        assert!(store.keep_pieces(partial, 10).await.unwrap());
        assert_eq!(content(store, partial.blob, 0).await, b"0123456789");
        add(0, "0").await;
        store.remove_old_pieces(Duration::ZERO).await.unwrap();
        assert_eq!(add(0, "").await, 0);
    }
}

#[tokio::test]
async fn a_store_serves_only_one_database() {
    for store in &stores().await.1 {
        assert!(
            store
                .claim("2".parse().unwrap())
                .await
                .unwrap_err()
                .to_string()
                .contains("another database")
        );
        store.claim("1".parse().unwrap()).await.unwrap();
    }
}
