//! Moves MPI jobs' files to the cluster and back. That may take many runs of the scavenger, so it goes
//! on beside the rounds, and keeps what it has done.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::mpi::MpiAssignment;
use gleaner_protocol::work::{End, Save};
use gleaner_transport::client::{self, BlobSource, Client};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{AttemptId, invalid};
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::folder::{Folder, MpiJobRecord};
use super::lifecycle::{self, Phase};
use super::start::Start;
use crate::Error;

const AT_ONCE: usize = 4;
/// How much work is lost at the most when a run ends, beside that on one file.
const SLICE: Duration = Duration::from_secs(5);
/// Work that so many runs in a row have cut short will never end.
const MOST_TRIES: u32 = 10;

type Transfer = AbortOnDropHandle<(MpiJobRecord, Result<(), Error>)>;

pub struct Transfers {
    client: Client,
    /// Each works on a copy of its start, and alone saves its record meanwhile.
    under_way: HashMap<AttemptId, Transfer>,
    room: Arc<Semaphore>,
    progress: Arc<Notify>,
}

impl Transfers {
    pub fn new(client: Client) -> Self {
        let (under_way, progress) = Default::default();
        Self { client, under_way, room: Arc::new(Semaphore::new(AT_ONCE)), progress }
    }

    /// Returns when one has succeeded. One that has failed waits for the next poll.
    pub async fn progress(&self) {
        self.progress.notified().await;
    }

    /// For a start that is preparing or returning: begins its transfer, or takes in what came of it.
    pub async fn tend(&mut self, start: &mut Start) {
        let attempt = start.record.assignment.attempt;
        if self.under_way.get(&attempt).is_some_and(|task| task.is_finished())
            && let Some(task) = self.under_way.remove(&attempt)
            && let Ok((record, outcome)) = task.await
        {
            let MpiJobRecord { phase, outputs, uploaded, cut_short, .. } = record;
            start.record =
                MpiJobRecord { phase, outputs, uploaded, cut_short, ..start.record.clone() };
            start.note(outcome);
        }
        if self.under_way.contains_key(&attempt) || !needs_one(start) {
            return;
        }
        let (client, room, progress) =
            (self.client.clone(), self.room.clone(), self.progress.clone());
        let mut start = start.clone();
        let transfer = async move {
            let _turn = room.acquire().await;
            let outcome = match start.record.phase.clone() {
                Phase::Returning(end) => bring_back(&client, &mut start, end).await,
                _ => lay_out(&client, &mut start).await,
            };
            if outcome.is_ok() {
                progress.notify_one();
            }
            (start.record, outcome)
        };
        self.under_way.insert(attempt, AbortOnDropHandle::new(tokio::spawn(transfer)));
    }

    pub fn is_under_way(&self, start: &Start) -> bool {
        self.under_way.contains_key(&start.record.assignment.attempt)
    }

    pub async fn stop(&mut self, start: &Start) {
        if let Some(task) = self.under_way.remove(&start.record.assignment.attempt) {
            task.abort();
            let _ = task.await;
        }
    }
}

fn needs_one(Start { folder, record, .. }: &Start) -> bool {
    match record.phase {
        Phase::Preparing => !folder.work().exists(),
        Phase::Returning(_) => true,
        _ => false,
    }
}

/// For work on files that the end of a run may cut short.
async fn try_on_files<T: Send + 'static>(
    start: &mut Start,
    work: impl FnOnce(&Folder, &MpiJobRecord) -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    if start.record.cut_short >= MOST_TRIES {
        return Err(invalid!("its files take longer than one run of the scavenger").into());
    }
    start.record.cut_short += 1;
    let _ = start.save().await;
    let outcome = start.on_files(work).await;
    start.record.cut_short -= 1;
    outcome
}

async fn lay_out(client: &Client, start: &mut Start) -> Result<(), Error> {
    let laid_out = match fetch(client, start).await {
        Ok(()) => try_on_files(start, |folder, it| folder.lay_out(&it.assignment)).await,
        Err(error) if error.is_transient() => return Err(error.into()),
        Err(error) => Err(error.into()),
    };
    match laid_out {
        Ok(()) => {
            start.record.cut_short = 0;
            Ok(())
        }
        Err(error) => start.end(lifecycle::refused(error.to_string()), None).await,
    }
}

async fn fetch(client: &Client, Start { folder, record, .. }: &Start) -> Result<(), client::Error> {
    let MpiAssignment { spec, inputs, checkpoint, .. } = &record.assignment;
    let saved = checkpoint.iter().map(|file| &file.sha256);
    for &blob in Vec::from_iter(spec.files.iter().chain(&**inputs).chain(saved)) {
        let (whole, partial) = (folder.blob(blob), folder.blob(blob).with_extension("partial"));
        if !whole.exists() {
            client.download(blob, &partial).await?;
            tokio::fs::rename(partial, whole).await?;
        }
    }
    Ok(())
}

/// What a start that failed or was cancelled wrote comes back too, as a checkpoint.
async fn bring_back(client: &Client, start: &mut Start, mut end: End) -> Result<(), Error> {
    let is_done = matches!(end.ending, Ending::Finished { .. });
    if let Err(error) = measure(start, is_done).await {
        return start.give_up_files(end, error.to_string()).await;
    }
    match upload(client, start).await {
        Ok(()) => {}
        Err(Error::Server(error)) if error.is_transient() => return Err(error.into()),
        Err(error) => return start.give_up_files(end, error.to_string()).await,
    }
    let (mut files, missing) = start.record.outputs.clone().unwrap_or_default();
    files.sort_by(|a, b| a.path.cmp(&b.path));
    if let Some(path) = missing.filter(|_| is_done) {
        let reason = format!("the output {:?} was not written", path.as_str());
        end.ending = Ending::Failed { reason };
    }
    if let Ending::Finished { outputs } = &mut end.ending {
        *outputs = files;
        return start.end(end, None).await;
    }
    let save = Save { sequence: 1, time: end.time, contents: files.into() };
    start.end(end, Some(save)).await
}

/// Adds to the record each of its outputs that is not there yet.
async fn measure(start: &mut Start, is_done: bool) -> Result<(), Error> {
    let (mut paths, missing) =
        try_on_files(start, move |folder, it| folder.new_outputs(it, is_done)).await?;
    start.record.outputs.get_or_insert_default().1 = missing;
    while !paths.is_empty() {
        let some = move |folder: &Folder, _: &MpiJobRecord| {
            let (began, mut files) = (Instant::now(), Vec::new());
            while let Some(path) = paths.pop_if(|_| began.elapsed() < SLICE) {
                files.push(folder.measure(path)?);
            }
            Ok((files, paths))
        };
        let files;
        (files, paths) = try_on_files(start, some).await?;
        start.record.outputs.get_or_insert_default().0.extend(files);
        start.record.cut_short = 0;
    }
    let _ = start.save().await;
    Ok(())
}

async fn upload(client: &Client, start: &mut Start) -> Result<(), Error> {
    let ((files, _), mut saved) =
        (start.record.outputs.clone().unwrap_or_default(), Instant::now());
    for file in files.iter().skip(start.record.uploaded) {
        let path = start.folder.work().join(&file.path);
        client
            .upload(&BlobSource { digest: file.sha256, size: file.size, path, offset: 0 })
            .await?;
        start.record.uploaded += 1;
        if saved.elapsed() >= SLICE {
            let _ = start.save().await;
            saved = Instant::now();
        }
    }
    Ok(())
}
