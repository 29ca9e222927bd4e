//! Group commit: one task runs the writes of many requests in one transaction, and answers them all
//! after one sync. Each but the first has a savepoint of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::{Backlog, Db, Pool, SpecCache, params};
use crate::LockCheck;
use crate::error::{Error, Result};

const QUEUE: usize = 1024;
const GROUP: usize = 128;

/// Answers a request, given the cause if its group could not be committed.
type Reply = Box<dyn FnOnce(Option<&Error>) + Send>;
/// Runs a request's writes, and says whether to keep them.
type Change = Box<dyn for<'a> FnOnce(&'a mut Db) -> BoxFuture<'a, (bool, Reply)> + Send>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bulk {
    Usual,
    /// It goes first, since under a savepoint SQLite's time grows with the square of the rows.
    Huge,
}

pub struct Writer {
    queue: mpsc::Sender<(Bulk, Change)>,
    is_failing: Arc<AtomicBool>,
}

impl Writer {
    pub fn start(pool: Pool, specs: Arc<SpecCache>, has_the_lock: Option<LockCheck>) -> Self {
        let (queue, mut changes) = mpsc::channel(QUEUE);
        let writer = Self { queue, is_failing: Arc::default() };
        let is_failing = writer.is_failing.clone();
        tokio::spawn(async move {
            let mut waiting: Vec<(Bulk, Change)> = Vec::new();
            while !waiting.is_empty() || changes.recv_many(&mut waiting, GROUP).await > 0 {
                let mut replies = Vec::new();
                let later =
                    waiting.iter().skip(1).take_while(|(bulk, _)| *bulk == Bulk::Usual).count();
                let group = waiting.drain(..=later).map(|(_, change)| change).collect();
                let is_ousted = || has_the_lock.as_ref().is_some_and(|has_it| !has_it());
                // Another process may be copying the database, so it must come to rest.
                if is_ousted() {
                    return;
                }
                let failure = commit(&pool, &specs, group, &mut replies).await.err();
                if is_ousted() {
                    return;
                }
                is_failing.store(failure.is_some(), Ordering::Relaxed);
                if let Some(error) = &failure {
                    tracing::error!("{error}");
                }
                replies.into_iter().for_each(|reply| reply(failure.as_ref()));
            }
        });
        writer
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }

    pub async fn submit<T: Send + 'static>(
        &self,
        bulk: Bulk,
        change: impl for<'a> FnOnce(&'a mut Db) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        let change: Change = Box::new(move |db| {
            Box::pin(async move {
                let outcome = match change(db).await {
                    Ok(value) => db.flush().await.map(|_| value),
                    failure => failure,
                };
                db.backlog = Backlog::default();
                let keep = outcome.is_ok();
                let reply: Reply = Box::new(move |failure| {
                    let outcome = match failure {
                        Some(error) if keep => Err(Error::Database(format!("not saved: {error}"))),
                        _ => outcome,
                    };
                    // The request may have been dropped meanwhile.
                    let _ = answer.send(outcome);
                });
                (keep, reply)
            })
        });
        let unsaved = || Error::Database("the change was not saved; see the server's log".into());
        self.queue.send((bulk, change)).await.map_err(|_| unsaved())?;
        answered.await.map_err(|_| unsaved())?
    }
}

async fn commit(
    pool: &Pool,
    specs: &Arc<SpecCache>,
    group: Vec<Change>,
    replies: &mut Vec<Reply>,
) -> Result<()> {
    let mut db = Db::from(pool, specs).await?;
    let outcome = async {
        db.begin().await?;
        let mut group = group.into_iter();
        for first in group.by_ref() {
            let (keep, reply) = first(&mut db).await;
            replies.push(reply);
            if keep {
                break;
            }
            db.execute("ROLLBACK", params![]).await?;
            db.begin().await?;
        }
        for change in group {
            db.execute("SAVEPOINT change", params![]).await?;
            let (keep, reply) = change(&mut db).await;
            replies.push(reply);
            if !keep {
                db.execute("ROLLBACK TO change", params![]).await?;
            }
            db.execute("RELEASE change", params![]).await?;
        }
        db.execute("COMMIT", params![]).await
    };
    let outcome = outcome.await;
    if outcome.is_err() {
        db.roll_back().await;
    }
    outcome
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use gleaner_protocol::accounts::Role;

    use crate::error::Error;
    use crate::store::Store;

    #[tokio::test]
    async fn a_failed_change_is_undone_and_its_group_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::for_a_test(folder.path()).await.unwrap();
        let add = |name: &'static str| {
            store.write(move |db| {
                Box::pin(async move {
                    db.add_account(&name.parse().unwrap(), Role::Cluster).await?;
                    if name.starts_with('b') { Err(Error::Forbidden("no".into())) } else { Ok(()) }
                })
            })
        };
        let outcomes = join_all(["b1", "a", "b2", "c"].map(add)).await;
        assert!(matches!(
            outcomes[..],
            [Err(Error::Forbidden(_)), Ok(()), Err(Error::Forbidden(_)), Ok(())]
        ));
        let clusters = store.read().await.unwrap().clusters(0).await.unwrap();
        assert_eq!(clusters.iter().map(|c| c.name.as_str()).collect::<Vec<_>>(), ["a", "c"]);
    }
}
