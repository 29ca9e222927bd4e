//! What only one of the databases needs or can do.

use std::path::Path;
use std::time::Duration;

use gleaner_workunits::invalid;
use sqlx::postgres::PgListener;
use tokio::time::{sleep, timeout};

use super::columns::Columns;
use super::pools::{Pool, Pools};
use super::sql::{Connection, params};
use super::{Db, Store};
use crate::error::Result;
use crate::model::now;

const QUIET_TIME: Duration = Duration::from_secs(120);
const CHANNEL: &str = "gleaner";

/// What every writer to PostgreSQL selects first.
macro_rules! write_lock {
    () => {
        "pg_advisory_xact_lock(8640)"
    };
}
pub(super) use write_lock;

impl Db {
    /// Writes are serial, also across replicas.
    pub(super) async fn begin(&mut self) -> Result<()> {
        let statements: &[_] = match self.connection {
            Connection::Sqlite(_) => &["BEGIN IMMEDIATE"],
            // A replica that hangs must not keep the others from writing. These are set for each
            // transaction, since a pooler such as PgBouncer refuses them when a connection starts.
            // Tables outgrow their statistics in seconds, so the planner is kept to the indexes.
            Connection::Postgres(_) => &[
                "BEGIN ISOLATION LEVEL READ COMMITTED",
                concat!("SELECT set_config('idle_in_transaction_session_timeout', '30s', true),
                        set_config('synchronous_commit', 'on', true), set_config('jit', 'off', true),
                        set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
                        set_config('enable_mergejoin', 'off', true), ", write_lock!()),
            ],
        };
        for statement in statements {
            self.execute(statement, params![]).await?;
        }
        Ok(())
    }

    pub(super) async fn begin_reading(&mut self) -> Result<()> {
        let begin = match self.connection {
            Connection::Sqlite(_) => "BEGIN",
            Connection::Postgres(_) => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        };
        self.execute(begin, params![]).await
    }

    pub(super) async fn roll_back(&mut self) {
        if self.execute("ROLLBACK", params![]).await.is_err() {
            self.connection.give_up();
        }
    }

    /// It changes something, since SQLite would otherwise write nothing.
    pub async fn try_a_write(&mut self) -> Result<()> {
        self.execute("UPDATE installation SET ticked_at = ticked_at + 1", params![]).await
    }

    /// Unix time in milliseconds, by the one clock that all replicas have.
    pub async fn now(&mut self) -> Result<i64> {
        if self.connection.is_sqlite() {
            return Ok(now());
        }
        let select = "SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT) AS now";
        self.fetch_one(select, params![]).await?.integer("now")
    }

    /// Gives some of SQLite's unused room back to the disk, and says whether there is more.
    pub async fn shrink(&mut self) -> Result<bool> {
        if !self.connection.is_sqlite() {
            return Ok(false);
        }
        Ok(!self.fetch_all("PRAGMA incremental_vacuum(2000)", params![]).await?.is_empty())
    }
}

impl Store {
    /// Copies a SQLite database as it is at one instant, while its server goes on.
    pub async fn snapshot(file: &Path, to: &Path) -> Result<()> {
        let to = to.to_str().ok_or_else(|| invalid!("{} is not UTF-8", to.display()))?;
        let pool = Pools::sqlite_to_read(file).await?;
        let copied = pool.acquire().await?.execute("VACUUM INTO $1", params![to]).await;
        pool.close().await;
        copied.map(drop)
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.pools.readers, Pool::Postgres(_))
    }

    /// Tells every replica that listens, also this one.
    pub async fn broadcast(&self, message: String) -> Result<()> {
        self.read().await?.execute("SELECT pg_notify($1, $2)", params![CHANNEL, message]).await
    }

    /// Never returns. `None` stands for messages that may have been missed.
    pub async fn listen(&self, mut hear: impl FnMut(Option<&str>)) {
        let Pool::Postgres(pool) = &self.pools.readers else { return std::future::pending().await };
        loop {
            let listening = async {
                let mut listener = PgListener::connect_with(pool).await?;
                listener.listen(CHANNEL).await?;
                hear(None);
                // A quiet connection may be dead, and is replaced.
                while let Some(message) =
                    timeout(QUIET_TIME, listener.try_recv()).await.unwrap_or(Ok(None))?
                {
                    hear(Some(message.payload()));
                }
                sqlx::Result::<()>::Ok(())
            };
            if let Err(error) = listening.await {
                tracing::warn!("cannot listen to the other replicas: {error}");
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}
