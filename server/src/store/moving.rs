//! Copies every table of a SQLite database into an empty PostgreSQL, in one transaction.
//!
//! It goes by the schema that it finds, so a new table or column needs no word here.

use futures_util::TryStreamExt;
use gleaner_workunits::{Digest, invalid};
use sqlx::{AssertSqlSafe, PgConnection, Postgres, Row as _, SqlitePool, Transaction};

use super::pools::Pool;
use super::sql::either;
use super::{Row, Store};
use crate::error::{Error, Result};

/// Of PostgreSQL's binary format for `COPY`: its signature, flags and extension; and its end.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const TRAILER: [u8; 2] = (-1i16).to_be_bytes();
const PIECE: usize = 1 << 20;

struct Table {
    name: String,
    /// Each name with its type in SQLite.
    columns: Vec<(String, String)>,
}

/// The same for the same rows in any order.
#[derive(Debug, Default, PartialEq, Eq)]
struct Checksum {
    rows: u64,
    sum: u128,
}

impl Checksum {
    fn add(&mut self, row: &[u8]) {
        self.rows += 1;
        self.sum = self.sum.wrapping_add(u128::from_be_bytes(Digest::of(row).half()));
    }
}

impl Table {
    fn names(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|(name, _)| format!("\"{name}\""))).join(", ")
    }

    fn select(&self) -> AssertSqlSafe<String> {
        AssertSqlSafe(format!("SELECT {} FROM {}", self.names(), self.name))
    }

    fn encode(&self, row: &Row) -> Result<Vec<u8>> {
        let mut bytes = Vec::from((self.columns.len() as i16).to_be_bytes());
        for (at, (_, kind)) in self.columns.iter().enumerate() {
            let value = either!(row, Row(row) => match kind.as_str() {
                "BLOB" => row.try_get::<Option<Vec<u8>>, _>(at)?,
                "TEXT" => row.try_get::<Option<String>, _>(at)?.map(String::into_bytes),
                _ => row.try_get::<Option<i64>, _>(at)?.map(|it| it.to_be_bytes().into()),
            });
            bytes.extend(value.as_ref().map_or(-1, |it| it.len() as i32).to_be_bytes());
            bytes.extend(value.unwrap_or_default());
        }
        Ok(bytes)
    }

    async fn copy(&self, from: &SqlitePool, to: &mut PgConnection) -> Result<Checksum> {
        let statement = format!("COPY {} ({}) FROM STDIN BINARY", self.name, self.names());
        let (mut sink, mut piece) = (to.copy_in_raw(&statement).await?, HEADER.to_vec());
        let (mut rows, mut checksum) =
            (sqlx::query(self.select()).fetch(from), Checksum::default());
        while let Some(row) = rows.try_next().await? {
            let row = self.encode(&row.into())?;
            checksum.add(&row);
            piece.extend(row);
            if piece.len() >= PIECE {
                sink.send(std::mem::take(&mut piece)).await?;
            }
        }
        piece.extend(TRAILER);
        sink.send(piece).await?;
        sink.finish().await?;
        Ok(checksum)
    }

    async fn read_back(&self, from: &mut PgConnection) -> Result<Checksum> {
        let (mut rows, mut checksum) =
            (sqlx::query(self.select()).fetch(from), Checksum::default());
        while let Some(row) = rows.try_next().await? {
            checksum.add(&self.encode(&row.into())?);
        }
        Ok(checksum)
    }
}

/// As they were made, so each comes after those that it refers to.
async fn tables(database: &SqlitePool) -> Result<Vec<Table>> {
    let select = "SELECT name FROM sqlite_schema
         WHERE type = 'table' AND name NOT LIKE 'sqlite%' AND name <> '_sqlx_migrations' ORDER BY rowid";
    let mut tables = Vec::new();
    for name in sqlx::query_scalar::<_, String>(select).fetch_all(database).await? {
        let columns = sqlx::query_as("SELECT name, type FROM pragma_table_info($1)").bind(&name);
        tables.push(Table { columns: columns.fetch_all(database).await?, name });
    }
    Ok(tables)
}

/// A copy that has been checked, and that nobody can see yet.
pub struct Move {
    transaction: Transaction<'static, Postgres>,
    pub rows: u64,
}

impl Move {
    pub async fn prepare(from: &Store, to: &Store) -> Result<Self> {
        let (Pool::Sqlite(from), Pool::Postgres(to)) = (&from.pools.readers, &to.pools.writer)
        else {
            return Err(invalid!("data can move only from SQLite to PostgreSQL").into());
        };
        let (mut transaction, mut rows) = (to.begin().await?, 0);
        // A server that starts meanwhile waits, and then finds the copy.
        sqlx::query(concat!("SELECT ", super::upkeep::write_lock!()))
            .execute(&mut *transaction)
            .await?;
        for table in tables(from).await? {
            let sent = table.copy(from, &mut transaction).await?;
            if table.read_back(&mut transaction).await? != sent {
                return Err(Error::Database(format!(
                    "its copy of the table {} differs",
                    table.name
                )));
            }
            rows += sent.rows;
        }
        // The number of a deleted job must never mean another.
        let counters = sqlx::query_as::<_, (String, i64)>(
            "SELECT name, seq FROM sqlite_sequence WHERE seq > 0",
        );
        for (table, last) in counters.fetch_all(from).await? {
            let set = sqlx::query("SELECT setval(pg_get_serial_sequence($1, 'id'), $2)");
            set.bind(table).bind(last).execute(&mut *transaction).await?;
        }
        // Nothing is lost in a move, so it must not pass for a restore.
        sqlx::query("UPDATE installation SET origin = NULL").execute(&mut *transaction).await?;
        sqlx::query("ANALYZE").execute(&mut *transaction).await?;
        Ok(Self { transaction, rows })
    }

    pub async fn commit(self) -> Result<()> {
        Ok(self.transaction.commit().await?)
    }
}
