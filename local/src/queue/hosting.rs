//! One turn with the lock: the server is open, for this process and for those that call it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use gleaner_scavenger::state::lock::{Lock, TICK, Turn};
use gleaner_server::PersonalServer;
use gleaner_transport::blocking;
use gleaner_transport::client::{Answer, Call};
use gleaner_transport::spool::CallBox;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::{Desk, Stay, Way, database};

/// A visitor stays so long after its last call, since another mostly follows.
const LINGER: Duration = Duration::from_millis(200);
/// How often the call box is looked into: soon after a call, and otherwise.
const BUSY_LOOKS: Duration = Duration::from_millis(5);
const QUIET_LOOKS: Duration = Duration::from_millis(200);
/// A caller that has not seen its answer when the turn ends makes its call again.
const COLLECTING_TIME: Duration = Duration::from_secs(2);
const CLOSING_TIME: Duration = Duration::from_secs(20);

/// Says whether another process has asked for the lock.
pub async fn host(desk: &Desk, lock: Lock) -> Result<bool> {
    let (turn, lock) = (lock.turn.clone(), RefCell::new(lock));
    let lost = async {
        // A lock that cannot be written goes stale, and is then seen to be lost.
        while turn.lasts() {
            let _ = lock.borrow_mut().tick();
            sleep(TICK).await;
        }
    };
    let served = tokio::select! {
        biased;
        () = lost => Ok(false),
        served = serve(desk, &lock, &turn) => served,
    };
    desk.way.send_replace(Way::Unknown);
    let mut lock = lock.into_inner();
    // A lock that is left to go stale has the next holder work on a copy.
    if !turn.lasts() || matches!(served, Ok(false)) {
        return Ok(true);
    }
    let is_wanted = lock.is_wanted();
    lock.release();
    served.map(|_| is_wanted)
}

/// Says whether the database has come to rest.
async fn serve(desk: &Desk, lock: &RefCell<Lock>, turn: &Turn) -> Result<bool> {
    let (folder, own, is_taking_over) =
        (desk.folder.clone(), turn.clone(), lock.borrow().is_taking_over());
    let database = blocking(move || database::take(&folder, &own, is_taking_over)).await?;
    lock.borrow_mut().end_takeover()?;
    let own = turn.clone();
    let server = Arc::new(
        PersonalServer::open(&desk.folder, &database, Arc::new(move || own.lasts())).await?,
    );
    desk.way.send_replace(Way::Own(server.clone(), turn.clone()));
    let answering = async {
        answer_calls(desk, lock, &server).await;
        desk.way.send_replace(Way::Unknown);
        server.begin_closing();
    };
    let chores = async {
        if desk.stay == Stay::Work {
            server.do_chores().await;
        }
    };
    tokio::join!(answering, chores);
    Ok(timeout(CLOSING_TIME, server.close()).await.is_ok())
}

/// Returns when it is time to let go, and nobody waits for an answer.
async fn answer_calls(desk: &Desk, lock: &RefCell<Lock>, server: &Arc<PersonalServer>) {
    let turn = lock.borrow().turn.clone();
    let (call_box, mut own_calls) = (CallBox(turn.folder()), desk.calls.subscribe());
    let (mut taken, mut answers) = (HashSet::new(), JoinSet::new());
    let (mut own_at, mut others_at) = (Instant::now(), None::<Instant>);
    loop {
        while answers.try_join_next().is_some() {}
        let is_visiting = desk.stay == Stay::Visit;
        let is_idle = is_visiting && *own_calls.borrow_and_update() == 0;
        let is_done = is_idle && (own_at.elapsed() >= LINGER || lock.borrow().is_wanted());
        let is_leaving = is_done || desk.closing.is_cancelled();
        if (is_leaving && answers.is_empty()) || !turn.lasts() {
            return;
        }
        let listed = call_box.list().unwrap_or_default();
        taken.retain(|path| listed.contains(path));
        // The next holder gets those, or a stream of callers could keep this one for ever.
        for path in listed.into_iter().filter(|_| !is_leaving) {
            // One that NFS shows only in part is read again.
            if let Some(Ok(call)) = (!taken.contains(&path)).then(|| CallBox::open(&path)) {
                taken.insert(path.clone());
                answers.spawn(answer(server.clone(), turn.clone(), path, call));
            }
        }
        others_at = if answers.is_empty() { others_at } else { Some(Instant::now()) };
        let is_busy = others_at.is_some_and(|at| at.elapsed() < LINGER);
        tokio::select! {
            _ = own_calls.changed(), if is_visiting => own_at = Instant::now(),
            () = desk.closing.cancelled(), if answers.is_empty() => {}
            () = sleep(if is_busy { BUSY_LOOKS } else { QUIET_LOOKS }) => {}
        }
    }
}

async fn answer(server: Arc<PersonalServer>, turn: Turn, path: PathBuf, call: Call) {
    let answer = server.answer(call).await.unwrap_or_else(|error| refusal(&error));
    if !turn.lasts() {
        return;
    }
    // Its caller would wait for as long as this turn lasts, and a short answer may still fit.
    let written =
        CallBox::answer(&path, &answer).or_else(|error| CallBox::answer(&path, &refusal(&error)));
    if let Err(error) = written {
        return tracing::warn!("cannot answer a command: {error}");
    }
    let collected = async {
        while path.exists() {
            sleep(BUSY_LOOKS).await;
        }
    };
    let _ = timeout(COLLECTING_TIME, collected).await;
}

fn refusal(error: &dyn std::fmt::Display) -> Answer {
    let problem =
        serde_json::json!({ "title": "Error", "status": 500, "detail": error.to_string() });
    Answer { status: 500, body: problem.to_string().into() }
}
