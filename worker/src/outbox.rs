//! What the server has not yet acknowledged. An attempt has one entry, into which its news is
//! merged, so the outbox cannot outgrow the leases.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use gleaner_protocol::trouble::Trouble;
use gleaner_protocol::work::{Event, Receipt};
use gleaner_transport::client::{self, BlobSource};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{AttemptId, Digest};
use tempfile::TempPath;
use tokio::sync::Notify;

use crate::lock;

/// Roughly the most that one report or parcel header holds.
const BATCH_BYTES: usize = 8 << 20;
const BYTES_PER_RECORD: usize = 1200;
/// With this much unsent, the worker asks for no more units.
const FULL_BYTES: usize = 64 << 20;
const FULL_BLOB_BYTES: u64 = 4 << 30;

/// A private copy of a file, removed when the last holder lets go.
#[derive(Debug, Clone)]
pub struct Staged {
    pub source: BlobSource,
    _file: Arc<TempPath>,
}

impl Staged {
    pub fn new(file: TempPath, digest: Digest, size: u64) -> Self {
        let source = BlobSource { digest, size, path: file.to_path_buf(), offset: 0 };
        Self { source, _file: Arc::new(file) }
    }
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub event: Event,
    /// Those of the event's files that the server does not have yet.
    pub blobs: Vec<Staged>,
    version: u64,
}

impl Entry {
    fn merge(&mut self, news: Event, blobs: Vec<Staged>) {
        let event = &mut self.event;
        event.started |= news.started;
        event.streams = news.streams.or(event.streams.take());
        event.progress = news.progress.or(event.progress);
        event.end = news.end.or(event.end.take());
        let is_past =
            |old: &Trouble| news.save.is_some() || news.troubles.iter().any(|new| new.is_like(old));
        event.troubles.retain(|old| !is_past(old));
        event.troubles.extend(news.troubles);
        event.small_outputs.extend(news.small_outputs);
        event.failure_files.extend(news.failure_files);
        event.save = news.save.or(event.save.take());
        if event.outputs().is_some() {
            event.save = None;
        }
        self.blobs.extend(blobs);
        self.keep_needed_blobs();
        self.version += 1;
    }

    fn keep_needed_blobs(&mut self) {
        let mut needed: HashSet<Digest> = self.event.blobs().collect();
        self.blobs.retain(|blob| needed.remove(&blob.source.digest));
    }

    fn weight(&self) -> usize {
        let streams = self.event.streams.as_ref().map_or(0, |streams| streams.kept());
        let saved = self.event.save.as_ref().map_or(0, |save| save.contents.weight());
        let files = self.event.outputs().unwrap_or(&self.event.failure_files).len();
        let small: usize = self.event.small_outputs.iter().map(|file| file.0.len()).sum();
        streams + saved + small + BYTES_PER_RECORD * (1 + files)
    }
}

#[derive(Debug, Default)]
struct State {
    /// Leases whose end the server has not acknowledged.
    open: HashSet<AttemptId>,
    entries: HashMap<AttemptId, Entry>,
    uploading: HashSet<Digest>,
    /// The latest that calls attempts off or back.
    receipt: Option<Receipt>,
    /// Attempts whose latest checkpoint was given up.
    dropped_saves: HashSet<AttemptId>,
}

#[derive(Debug, Default)]
pub struct Outbox {
    state: Mutex<State>,
    changed: Notify,
}

impl Outbox {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_waiters();
    }

    async fn wait_for<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready(&mut lock(&self.state)) {
                return value;
            }
            changed.await;
        }
    }

    /// Says whether the lease is new.
    pub fn open(&self, attempt: AttemptId) -> bool {
        lock(&self.state).open.insert(attempt)
    }

    pub fn holding(&self) -> Vec<AttemptId> {
        lock(&self.state).open.iter().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.state).open.is_empty()
    }

    pub async fn emptied(&self) {
        self.wait_for(|state| state.open.is_empty().then_some(())).await;
    }

    pub fn is_full(&self) -> bool {
        let state = lock(&self.state);
        let ended = || state.entries.values().filter(|entry| entry.event.end.is_some());
        ended().map(Entry::weight).sum::<usize>() > FULL_BYTES
            || ended().flat_map(|e| &e.blobs).map(|blob| blob.source.size).sum::<u64>()
                > FULL_BLOB_BYTES
    }

    pub fn has_unsent_save(&self, attempt: AttemptId) -> bool {
        lock(&self.state).entries.get(&attempt).is_some_and(|entry| entry.event.save.is_some())
    }

    /// Says so once. The next checkpoint cannot then rely on the files of the last.
    pub fn has_dropped_save(&self, attempt: AttemptId) -> bool {
        lock(&self.state).dropped_saves.remove(&attempt)
    }

    pub fn post(&self, event: Event, blobs: Vec<Staged>) {
        let empty = Entry { event: Event::new(event.attempt), blobs: Vec::new(), version: 0 };
        self.change(|state| {
            state.entries.entry(event.attempt).or_insert(empty).merge(event, blobs)
        });
    }

    /// Waits for entries that `select` picks, and gives a batch of them.
    pub async fn batch(&self, select: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        self.wait_for(|state| {
            let mut bytes = 0;
            let fits = |entry: &&Entry| {
                let has_room = bytes < BATCH_BYTES;
                bytes += entry.weight();
                has_room
            };
            let batch = state.entries.values().filter(|entry| select(entry)).take_while(fits);
            Some(batch.cloned().collect::<Vec<_>>()).filter(|batch| !batch.is_empty())
        })
        .await
    }

    /// Forgets entries that are safe elsewhere, unless news came meanwhile.
    pub fn delivered(&self, batch: &[Entry]) {
        self.change(|state| {
            for sent in batch {
                let attempt = sent.event.attempt;
                if state.entries.get(&attempt).is_some_and(|entry| entry.version == sent.version) {
                    state.entries.remove(&attempt);
                    if sent.event.end.is_some() {
                        state.open.remove(&attempt);
                        state.dropped_saves.remove(&attempt);
                    }
                }
            }
        });
    }

    /// Waits for a blob that no other uploader has.
    pub async fn claim_blob(&self) -> Staged {
        self.wait_for(|State { entries, uploading, .. }| {
            let mut blobs = entries.values().flat_map(|entry| &entry.blobs);
            blobs.find(|blob| uploading.insert(blob.source.digest)).cloned()
        })
        .await
    }

    /// Ends a claim. If the blob cannot be sent, what needs it is given up.
    pub fn release_blob(&self, digest: Digest, failure: Option<&client::Error>) {
        self.change(|state| {
            state.uploading.remove(&digest);
            for entry in state.entries.values_mut() {
                let Some(at) = entry.blobs.iter().position(|blob| blob.source.digest == digest)
                else {
                    continue;
                };
                entry.blobs.swap_remove(at);
                if let Some(error) = failure {
                    if entry.event.save.is_some() && entry.event.end.is_none() {
                        state.dropped_saves.insert(entry.event.attempt);
                    }
                    if error.is_too_large() {
                        client::give_up_as_too_large(
                            &mut entry.event,
                            |blob| blob == digest,
                            error,
                        );
                    } else {
                        let reason = format!("a file could not be uploaded: {error}");
                        entry.event.give_up_files(
                            |blob| blob == digest,
                            &reason,
                            |reason| Ending::NodeFault { reason },
                        );
                    }
                    entry.keep_needed_blobs();
                }
            }
        });
    }

    pub fn pass_on(&self, receipt: Receipt) {
        if !receipt.unsaved.is_empty() {
            self.change(|State { open, dropped_saves, .. }| {
                dropped_saves.extend(receipt.unsaved.iter().filter(|it| open.contains(it)));
            });
        }
        if !receipt.revoked.is_empty() || !receipt.recalled.is_empty() {
            self.change(|state| state.receipt = Some(receipt));
        }
    }

    /// Waits for the server to call attempts off or back.
    pub async fn calls(&self) -> Receipt {
        self.wait_for(|state| state.receipt.take()).await
    }
}

#[cfg(test)]
mod tests {
    use gleaner_protocol::work::Save;
    use gleaner_workunits::StoredFile;

    use super::*;

    fn save(attempt: AttemptId, sequence: u32, contents: &[&str]) -> Event {
        let file = |content: &&str| StoredFile {
            path: content.parse().unwrap(),
            sha256: Digest::of(content),
            size: 1,
            executable: false,
        };
        Event {
            save: Some(Save {
                sequence,
                time: Default::default(),
                contents: Vec::from_iter(contents.iter().map(file)).into(),
            }),
            ..Event::new(attempt)
        }
    }

    fn staged(content: &str) -> Staged {
        let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        Staged::new(file, Digest::of(content), 1)
    }

    #[tokio::test]
    async fn a_newer_checkpoint_keeps_the_unsent_files_it_shares() {
        let (outbox, attempt) = (Outbox::default(), AttemptId::random());
        outbox.post(save(attempt, 1, &["same", "old"]), vec![staged("same"), staged("old")]);
        outbox.post(save(attempt, 2, &["same", "new"]), vec![staged("new")]);
        let blobs = &outbox.batch(|_| true).await[0].blobs;
        let digests: Vec<_> = blobs.iter().map(|blob| blob.source.digest).collect();
        assert_eq!(digests, [Digest::of("same"), Digest::of("new")]);
    }

    #[test]
    fn a_checkpoint_that_cannot_be_sent_is_not_built_on() {
        let (outbox, attempt) = (Outbox::default(), AttemptId::random());
        outbox.post(save(attempt, 1, &["a"]), vec![staged("a")]);
        outbox.release_blob(Digest::of("a"), Some(&client::Error::Damaged("refused".into())));
        assert!(!outbox.has_unsent_save(attempt) && outbox.has_dropped_save(attempt));
    }

    #[tokio::test]
    async fn news_that_comes_during_a_send_is_not_lost() {
        let (outbox, attempt) = (Outbox::default(), AttemptId::random());
        outbox.open(attempt);
        outbox.post(Event::started(attempt), Vec::new());
        let sent = outbox.batch(|_| true).await;
        outbox.post(Event::unstarted(attempt, Ending::Yielded), Vec::new());
        outbox.delivered(&sent);
        assert_eq!(outbox.holding(), [attempt]);
        outbox.delivered(&outbox.batch(|_| true).await);
        assert!(outbox.is_empty());
    }
}
