//! Empties the outbox: to the server while the worker stays, and into the spool when it leaves.

use std::convert::Infallible;
use std::mem::take;
use std::time::Duration;

use gleaner_protocol::peek::{PeekAnswer, PeekQuestion};
use gleaner_protocol::work::Report;
use gleaner_transport::blocking;
use gleaner_transport::client::{self, BlobSource};
use gleaner_transport::spool::Spool;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::outbox::Entry;
use crate::shutdown::{Cause, ShutdownStart};
use crate::{Worker, fence, lock, peek};

/// Lets the results of very short units gather, so that they share a request.
const PACE: Duration = Duration::from_millis(10);
/// A report costs the server something for each lease, and with many in hand none is in a hurry.
const PACE_PER_LEASE: Duration = Duration::from_micros(300);
/// The same through the spool, where each request is a file; and the least time between empty ones.
const SPOOL_PACE: Duration = Duration::from_millis(500);
const SPOOL_HEARTBEAT: Duration = Duration::from_secs(10);
/// How long after `grace` copies to the spool may go on.
const SPOOL_TIME: Duration = Duration::from_millis(1500);
/// How long after `grace` a worker that nobody is waiting for goes on sending.
const LINGER: Duration = Duration::from_secs(20);

/// Returns when the worker has left.
pub async fn run(worker: &Worker) -> ShutdownStart {
    let Worker { shutdown, settings, .. } = worker;
    let spool = settings.placeholder.as_ref().map(|placeholder| &placeholder.spool);
    let sending = async {
        let uploads = || upload(worker);
        tokio::join!(report(worker), uploads(), uploads(), uploads(), uploads())
    };
    let sent_all = async {
        let leave = shutdown.begun().await;
        let until = leave.at + settings.grace + LINGER;
        let direct = timeout_at(until, say_farewell(worker));
        match (&leave.cause, &settings.placeholder) {
            _ if worker.link.direct().is_none() => false,
            // An owner never waits for the wide-area network.
            (Cause::Signal | Cause::Deadline, Some(_)) | (Cause::TurnedAway(_), _) => false,
            (_, Some(placeholder)) => tokio::select! {
                outcome = direct => outcome.unwrap_or(false),
                _ = shutdown.signalled() => false,
                () = tokio::time::sleep_until(placeholder.deadline) => false,
            },
            (_, None) => direct.await.unwrap_or(false),
        }
    };
    let sent_all = tokio::select! {
        (never, ..) = sending => match never {},
        sent_all = sent_all => sent_all,
    };

    let leave = shutdown.begun().await;
    match spool {
        _ if sent_all => {}
        Some(spool) => {
            let until = (leave.at + settings.grace).max(Instant::now()) + SPOOL_TIME;
            if timeout_at(until, hand_over(worker, spool, until)).await.is_err() {
                tracing::warn!("out of time; some units continue from an earlier checkpoint");
            }
        }
        None if worker.outbox.is_empty() => {}
        None => tracing::warn!("some work could not be sent, and will be done again"),
    }
    leave
}

fn report_of(worker: &Worker, batch: &[Entry], farewell: bool) -> Report {
    let events = batch.iter().map(|entry| entry.event.clone()).collect();
    let (sender, holding) = (worker.sender.clone(), worker.outbox.holding());
    Report { sender, events, holding, farewell, peeks: Vec::new() }
}

async fn answers(worker: &Worker, questions: Vec<PeekQuestion>) -> Vec<PeekAnswer> {
    let mut answers = Vec::new();
    for question in questions {
        // One that has not begun is asked again.
        let Some(folder) = lock(&worker.places).get(&question.attempt).cloned() else { continue };
        answers.extend(blocking(move || Ok(peek::answer(&folder, &question))).await);
    }
    answers
}

fn blobs_of(batch: &[Entry]) -> Vec<BlobSource> {
    batch.iter().flat_map(|entry| &entry.blobs).map(|blob| blob.source.clone()).collect()
}

/// Over HTTP a report waits until its files are uploaded. Through the spool it carries them.
async fn report(worker: &Worker) -> Infallible {
    let is_spooled = worker.link.direct().is_none();
    let (pace, least) =
        if is_spooled { (SPOOL_PACE, SPOOL_HEARTBEAT) } else { (PACE, Duration::ZERO) };
    let (mut heartbeat, mut peeks) = (least, Vec::new());
    loop {
        let batch = worker.outbox.batch(|entry| is_spooled || entry.blobs.is_empty());
        let mut batch = timeout(heartbeat, batch).await.unwrap_or_default();
        keep_smallest(&mut batch);
        let report = Report { peeks: take(&mut peeks), ..report_of(worker, &batch, false) };
        let blobs = blobs_of(&batch);
        let send = || async {
            let sent = worker.fence.as_ref().map(|it| (it, fence::uptime()));
            worker.link.report(&report, &blobs).await.map(|receipt| (receipt, sent))
        };
        match client::retry(Duration::MAX, send).await {
            Ok((mut receipt, sent)) => {
                if let Some((fence, sent)) = sent.filter(|_| !receipt.is_dismissed) {
                    fence.move_on(sent);
                }
                peeks = answers(worker, take(&mut receipt.peeks)).await;
                heartbeat = match peeks.is_empty() {
                    true => receipt.heartbeat.duration().max(least),
                    false => Duration::ZERO,
                };
                // In this order, so that no copy builds on a checkpoint that was not kept.
                worker.outbox.pass_on(receipt);
                worker.outbox.delivered(&batch);
            }
            Err(error) => {
                worker.shutdown.begin(Cause::TurnedAway(error.to_string()));
                heartbeat = LINGER;
                sleep(LINGER).await;
            }
        }
        sleep(pace.max(PACE_PER_LEASE * report.holding.len() as u32).min(SPOOL_PACE)).await;
    }
}

async fn upload(worker: &Worker) -> Infallible {
    let Some(client) = worker.link.direct() else { return std::future::pending().await };
    loop {
        let blob = worker.outbox.claim_blob().await;
        let failure = match client::retry(Duration::MAX, || client.upload(&blob.source)).await {
            Ok(()) => None,
            // The file is not at fault, and stays for the spool.
            Err(error @ client::Error::Refused { status: 401, .. }) => {
                worker.shutdown.begin(Cause::TurnedAway(error.to_string()));
                continue;
            }
            Err(error) => Some(error),
        };
        failure.iter().for_each(|error| tracing::warn!("a file could not be uploaded: {error}"));
        worker.outbox.release_blob(blob.source.digest, failure.as_ref());
    }
}

async fn say_farewell(worker: &Worker) -> bool {
    worker.outbox.emptied().await;
    worker.link.report(&report_of(worker, &[], true), &[]).await.is_ok()
}

/// Writes parcels as the attempts end, so that a slow one cannot cost the others their work.
async fn hand_over(worker: &Worker, spool: &Spool, until: Instant) {
    for sequence in 0.. {
        let mut batch = tokio::select! {
            batch = worker.outbox.batch(|entry| entry.event.end.is_some()) => batch,
            () = worker.outbox.emptied() => Vec::new(),
        };
        keep_smallest(&mut batch);
        worker.outbox.delivered(&batch);
        let farewell = worker.outbox.is_empty();
        let report = Report { holding: Vec::new(), ..report_of(worker, &batch, farewell) };
        let spool = spool.clone();
        let put = blocking(move || {
            spool.put(sequence, report, &blobs_of(&batch), || Instant::now() >= until)
        });
        if let Err(error) = put.await {
            tracing::error!("cannot write to the spool, so some work will be done again: {error}");
        }
        if farewell {
            return;
        }
    }
}

/// Cuts a batch down to what is quick to write, since an unfinished parcel is lost whole.
fn keep_smallest(batch: &mut Vec<Entry>) {
    const PARCEL_BYTES: u64 = 64 << 20;
    let size = |entry: &Entry| entry.blobs.iter().map(|blob| blob.source.size).sum::<u64>();
    batch.sort_by_key(size);
    let totals = batch.iter().scan(0, |total, entry| {
        *total += size(entry);
        Some(*total)
    });
    let quick = totals.take_while(|&total| total <= PARCEL_BYTES).count();
    batch.truncate(quick.max(1));
}
