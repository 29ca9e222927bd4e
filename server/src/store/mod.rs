//! The database. All SQL lives here.
//!
//! Queries keep to what SQLite and PostgreSQL share: `$1` parameters, `ON CONFLICT`, `RETURNING`,
//! and only integers, text and bytes. Writes are serial, so a service may read, decide and write.

mod accounts;
mod alarms;
mod attempts;
mod backlog;
mod blobs;
mod classes;
mod clusters;
mod columns;
mod deletion;
mod dependencies;
mod events;
#[cfg(test)]
mod golden;
mod jobs;
mod loads;
mod messages;
mod moving;
mod outlooks;
mod peeks;
mod pools;
mod projects;
mod restores;
mod sql;
mod tokens;
mod unit_lists;
mod units;
mod upkeep;
mod usage;
mod volunteers;
mod workers;
mod writer;

use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;

pub use self::attempts::AttemptCursor;
use self::backlog::Backlog;
pub use self::classes::{JobClass, JobRank};
use self::jobs::SpecCache;
pub use self::messages::Message;
pub use self::moving::Move;
use self::pools::{Pool, Pools};
pub use self::projects::Project;
use self::sql::{Connection, Row, params};
pub use self::tokens::Bearer;
pub use self::units::ResultRow;
pub use self::workers::Crew;
pub use self::writer::Bulk;
use self::writer::Writer;
use crate::LockCheck;
use crate::error::Result;

/// A page of results or logs ends early once it holds this many bytes.
pub const PAGE_BYTES: usize = 8 << 20;

pub struct Store {
    pools: Pools,
    writer: Writer,
    specs: Arc<SpecCache>,
}

#[derive(Clone)]
pub struct Readers {
    pool: Pool,
    specs: Arc<SpecCache>,
}

impl Readers {
    pub async fn one(&self) -> Result<Db> {
        Db::from(&self.pool, &self.specs).await
    }
}

/// A connection. The queries are its methods.
pub struct Db {
    connection: Connection,
    specs: Arc<SpecCache>,
    backlog: Backlog,
}

impl Db {
    async fn from(pool: &Pool, specs: &Arc<SpecCache>) -> Result<Self> {
        Ok(Self {
            connection: pool.acquire().await?,
            specs: specs.clone(),
            backlog: Backlog::default(),
        })
    }
}

impl Store {
    pub async fn sqlite(file: &Path) -> Result<Self> {
        Ok(Self::start(Pools::sqlite(file, false).await?, None))
    }

    /// For a folder that may be on NFS or Lustre.
    pub async fn lodging(file: &Path, has_the_lock: LockCheck) -> Result<Self> {
        Ok(Self::start(Pools::sqlite(file, true).await?, Some(has_the_lock)))
    }

    pub async fn postgres(url: &str) -> Result<Self> {
        Ok(Self::start(Pools::postgres(url).await?, None))
    }

    fn start(pools: Pools, has_the_lock: Option<LockCheck>) -> Self {
        let specs = Arc::new(SpecCache::new(jobs::CACHED_SPECS));
        Self {
            writer: Writer::start(pools.writer.clone(), specs.clone(), has_the_lock),
            pools,
            specs,
        }
    }

    pub async fn read(&self) -> Result<Db> {
        self.readers().one().await
    }

    pub fn readers(&self) -> Readers {
        Readers { pool: self.pools.readers.clone(), specs: self.specs.clone() }
    }

    /// All of its queries see the data of one instant.
    pub async fn read_at_once<T: Send + 'static>(
        &self,
        queries: impl for<'a> FnOnce(&'a mut Db) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let mut db = self.read().await?;
        // In a task of its own, so that a dropped request leaves no connection within a transaction.
        let reading = tokio::spawn(async move {
            db.begin_reading().await?;
            let outcome = queries(&mut db).await;
            db.roll_back().await;
            outcome
        });
        reading.await?
    }

    /// Runs `change` whole or not at all, and returns once it is durable.
    pub async fn write<T: Send + 'static>(
        &self,
        change: impl for<'a> FnOnce(&'a mut Db) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.write_in_bulk(Bulk::Usual, change).await
    }

    pub async fn write_in_bulk<T: Send + 'static>(
        &self,
        bulk: Bulk,
        change: impl for<'a> FnOnce(&'a mut Db) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(bulk, change).await
    }

    /// Whether the latest commit failed.
    pub fn is_failing(&self) -> bool {
        self.writer.is_failing()
    }

    pub async fn close(&self) {
        self.pools.readers.close().await;
        self.pools.writer.close().await;
    }

    /// A new one in `folder`, or on the PostgreSQL server that `GLEANER_TEST_DATABASE` names.
    #[cfg(test)]
    pub async fn for_a_test(folder: &Path) -> Result<Self> {
        let Ok(server) = std::env::var("GLEANER_TEST_DATABASE") else {
            return Self::sqlite(&folder.join("db")).await;
        };
        let name = format!("t{}", gleaner_workunits::random_hex(8));
        let pool = sqlx::PgPool::connect(&format!("{server}/postgres")).await?;
        sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}")))
            .execute(&pool)
            .await?;
        Self::postgres(&format!("{server}/{name}")).await
    }
}
