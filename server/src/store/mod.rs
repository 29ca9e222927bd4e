//! The database. All SQL lives here.
//!
//! Queries keep to what SQLite and PostgreSQL share: `$1` parameters, `ON CONFLICT`, `RETURNING`,
//! and only integers, text and bytes. Writes are serial, so a service may read, decide and write.

mod accounts;
mod attempts;
mod blobs;
mod clusters;
mod columns;
mod deletion;
mod events;
mod gates;
mod jobs;
mod loads;
mod outlooks;
mod projects;
mod sheets;
mod tokens;
mod units;
mod usages;
mod workers;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::pool::PoolConnection;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteLockingMode, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection};

pub use self::attempts::AttemptCursor;
pub use self::events::Delivery;
use self::jobs::SpecCache;
pub use self::projects::Project;
pub use self::units::ResultRow;
use self::writer::Writer;
use crate::error::{Error, Result};

type Database = sqlx::Sqlite;
type Row = <Database as sqlx::Database>::Row;
type Pool = sqlx::Pool<Database>;

const READERS: u32 = 4;
/// A page of results or logs ends early once it holds this many bytes.
const PAGE_BYTES: usize = 8 << 20;

pub struct Store {
    readers: Pool,
    writers: Pool,
    writer: Writer,
    specs: Arc<SpecCache>,
}

/// A connection. The queries are its methods.
pub struct Db {
    connection: PoolConnection<Database>,
    specs: Arc<SpecCache>,
}

/// A write-ahead log needs shared memory and locks, which network file systems may lack. With a
/// plain journal, this process's connections take turns by a lock folder.
async fn without_system_locks(
    file: &Path,
    options: SqliteConnectOptions,
) -> sqlx::Result<SqliteConnectOptions> {
    // One that is there was left by a killed process.
    let _ = std::fs::remove_dir(file.with_added_extension("lock"));
    let options = options.journal_mode(SqliteJournalMode::Truncate).vfs("unix-dotfile");
    // Only an exclusive connection can take in a log that an ordinary server has left.
    let alone = options.clone().create_if_missing(true).locking_mode(SqliteLockingMode::Exclusive);
    alone.connect().await?.close().await?;
    Ok(options)
}

impl Store {
    pub async fn open(file: &Path, on_shared_disk: bool) -> Result<Self> {
        let mut options = SqliteConnectOptions::new()
            .filename(file)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(30));
        let pool =
            |size| sqlx::pool::PoolOptions::new().max_connections(size).test_before_acquire(false);
        let unusable = |error: &dyn std::fmt::Display| {
            Error::Database(format!("cannot open {}: {error}", file.display()))
        };
        if on_shared_disk {
            options =
                without_system_locks(file, options).await.map_err(|error| unusable(&error))?;
        }
        let writers = pool(1).connect_with(options.clone().create_if_missing(true)).await;
        let writers = writers.map_err(|error| unusable(&error))?;
        sqlx::migrate!("migrations/sqlite").run(&writers).await.map_err(|error| match error {
            sqlx::migrate::MigrateError::VersionMissing(_) => {
                unusable(&"a newer Gleaner has written it; upgrade this one")
            }
            error => unusable(&error),
        })?;
        let readers = pool(READERS).connect_lazy_with(options.pragma("query_only", "on"));
        let specs = Arc::<SpecCache>::default();
        let writer = Writer::start(writers.clone(), specs.clone());
        Ok(Self { readers, writers, writer, specs })
    }

    pub async fn read(&self) -> Result<Db> {
        Ok(Db { connection: self.readers.acquire().await?, specs: self.specs.clone() })
    }

    /// Runs `change` whole or not at all, and returns once it is durable.
    pub async fn write<T: Send + 'static>(
        &self,
        change: impl for<'a> FnOnce(&'a mut Db) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(change).await
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writers.close().await;
    }
}
