//! Runs one text of SQL on either database.

use std::fmt::Write;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::{join, lazy};
use gleaner_workunits::{Digest, InstallationId, JobId, UnitIndex, VolunteerId, WorkerId};
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Postgres, Sqlite};
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::Db;
use crate::error::{Error, Result};
use crate::model::UnitListId;

/// The most rows that one statement lists. Fewer go by powers of four, so that few statements
/// are ever prepared.
const MOST_ROWS: usize = 64;

pub enum Connection {
    Sqlite(PoolConnection<Sqlite>),
    Postgres(PoolConnection<Postgres>),
}

impl Connection {
    pub fn is_sqlite(&self) -> bool {
        matches!(self, Self::Sqlite(_))
    }

    /// A server that has vanished may never close its connections.
    fn patience(&self) -> Duration {
        if self.is_sqlite() { Duration::MAX } else { Duration::from_secs(60) }
    }

    pub fn give_up(&mut self) {
        either!(self, Connection(it) => it.close_on_drop());
    }

    fn judge<T>(&mut self, outcome: Result<Result<T>, Elapsed>) -> Result<T> {
        outcome.unwrap_or_else(|_| {
            self.give_up();
            *super::pools::last_silence() = Some(std::time::Instant::now());
            Err(Error::Database("it does not answer".into()))
        })
    }
}

pub enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

/// Evaluates the same expression for either variant.
macro_rules! either {
    ($value:expr, $type:ident($inner:pat) => $body:expr) => {
        match $value {
            $type::Sqlite($inner) => $body,
            $type::Postgres($inner) => $body,
        }
    };
}
pub(super) use either;

impl From<SqliteRow> for Row {
    fn from(row: SqliteRow) -> Self {
        Self::Sqlite(row)
    }
}

impl From<PgRow> for Row {
    fn from(row: PgRow) -> Self {
        Self::Postgres(row)
    }
}

/// A null has a type too, since PostgreSQL needs one.
#[derive(Debug)]
pub enum Value {
    Integer(Option<i64>),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

macro_rules! values {
    ($($type:ty: $convert:expr;)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )*};
}

values! {
    i64: |it| Value::Integer(Some(it));
    Option<i64>: Value::Integer;
    u32: |it: u32| i64::from(it).into();
    i32: |it: i32| i64::from(it).into();
    bool: |it: bool| i64::from(it).into();
    JobId: |JobId(it)| Value::from(it);
    UnitIndex: |UnitIndex(it)| Value::from(it);
    UnitListId: |UnitListId(it)| Value::from(it);
    VolunteerId: |VolunteerId(it)| Value::from(it);
    Digest: as_text;
    InstallationId: as_text;
    WorkerId: as_text;
    String: |it| Value::Text(Some(it));
    Option<String>: Value::Text;
    &str: |it: &str| Value::Text(Some(it.to_owned()));
    &String: |it: &String| Value::Text(Some(it.clone()));
    Option<&str>: |it: Option<&str>| Value::Text(it.map(str::to_owned));
    Vec<u8>: Value::Bytes;
}

fn as_text(value: impl ToString) -> Value {
    value.to_string().into()
}

/// PostgreSQL's text cannot hold a NUL.
fn without_nul(text: String) -> String {
    if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }
}

/// The values of `$1`, `$2` and so on.
macro_rules! params {
    ($($value:expr),* $(,)?) => { vec![$($crate::store::sql::Value::from($value)),*] };
}
pub(super) use params;

macro_rules! bound {
    ($sql:expr, $params:expr) => {
        $params.into_iter().fold(sqlx::query(AssertSqlSafe($sql)), |query, value| match value {
            Value::Integer(integer) => query.bind(integer),
            Value::Text(text) => query.bind(text.map(without_nul)),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    };
}

/// These leave the backlog unwritten, so they are not for its tables.
impl Connection {
    /// Gives how many rows it changed.
    pub async fn execute(&mut self, sql: &str, params: Vec<Value>) -> Result<u64> {
        let patience = self.patience();
        let run = async {
            either!(&mut *self, Connection(it) => {
                Ok(bound!(sql, params).execute(&mut **it).await?.rows_affected())
            })
        };
        let outcome = timeout(patience, run).await;
        self.judge(outcome)
    }

    async fn fetch_while(
        &mut self,
        sql: &str,
        params: Vec<Value>,
        mut take: impl FnMut(Row) -> Result<bool>,
    ) -> Result<()> {
        let patience = self.patience();
        let run = async {
            either!(&mut *self, Connection(it) => {
                let mut rows = bound!(sql, params).fetch(&mut **it);
                while let Some(row) = rows.try_next().await?
                    && take(row.into())?
                {}
            });
            Ok(())
        };
        let outcome = timeout(patience, run).await;
        self.judge(outcome)
    }

    pub async fn fetch_all(&mut self, sql: &str, params: Vec<Value>) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        let keep = |row| {
            rows.push(row);
            Ok(true)
        };
        self.fetch_while(sql, params, keep).await.map(|()| rows)
    }
}

/// Each of these writes the backlog first.
impl Db {
    pub async fn execute(&mut self, sql: &str, params: Vec<Value>) -> Result<()> {
        self.count_changes(sql, params).await.map(drop)
    }

    pub async fn count_changes(&mut self, sql: &str, params: Vec<Value>) -> Result<u64> {
        self.flush().await?.execute(sql, params).await
    }

    /// Passes each row to `take`, for as long as that wants more.
    pub async fn fetch_while(
        &mut self,
        sql: &str,
        params: Vec<Value>,
        take: impl FnMut(Row) -> Result<bool>,
    ) -> Result<()> {
        self.flush().await?.fetch_while(sql, params, take).await
    }

    pub async fn fetch_all(&mut self, sql: &str, params: Vec<Value>) -> Result<Vec<Row>> {
        self.flush().await?.fetch_all(sql, params).await
    }

    pub async fn fetch_optional(&mut self, sql: &str, params: Vec<Value>) -> Result<Option<Row>> {
        Ok(self.fetch_all(sql, params).await?.pop())
    }

    pub async fn fetch_one(&mut self, sql: &str, params: Vec<Value>) -> Result<Row> {
        let row = self.fetch_optional(sql, params).await?;
        row.ok_or_else(|| Error::Database("a row is missing".into()))
    }
}

pub trait Rows<const COLUMNS: usize>:
    ExactSizeIterator<Item = Result<[Value; COLUMNS]>> + Send
{
}

impl<const COLUMNS: usize, I: ExactSizeIterator<Item = Result<[Value; COLUMNS]>> + Send>
    Rows<COLUMNS> for I
{
}

/// A statement with a list of rows in the middle, such as that of `VALUES`.
pub struct Listing {
    pub before: &'static str,
    pub after: &'static str,
}

impl Listing {
    /// A statement for the next of these rows, if there are any.
    pub fn next<const COLUMNS: usize>(
        &self,
        rows: &mut impl Rows<COLUMNS>,
        is_sqlite: bool,
    ) -> Result<Option<(String, Vec<Value>)>> {
        let Some(power) = rows.len().min(MOST_ROWS).checked_ilog(4) else { return Ok(None) };
        let (count, mut sql) = (4usize.pow(power), self.before.to_owned());
        for place in 0..count * COLUMNS {
            sql += if place == 0 {
                " ("
            } else if place % COLUMNS == 0 {
                "),("
            } else {
                ","
            };
            // SQLite searches all its numbered parameters for each one.
            let _ = if is_sqlite { sql.write_char('?') } else { write!(sql, "${}", place + 1) };
        }
        let mut values = Vec::with_capacity(count * COLUMNS);
        for row in rows.take(count) {
            values.extend(row?);
        }
        Ok(Some((format!("{sql}) {}", self.after), values)))
    }

    /// Each statement is put together while the database works on the one before.
    pub async fn execute<const COLUMNS: usize>(
        &self,
        mut rows: impl Rows<COLUMNS>,
        connection: &mut Connection,
    ) -> Result<()> {
        let is_sqlite = connection.is_sqlite();
        let mut next = self.next(&mut rows, is_sqlite)?;
        while let Some((sql, values)) = next {
            let (done, built) =
                join(connection.execute(&sql, values), lazy(|_| self.next(&mut rows, is_sqlite)))
                    .await;
            next = done.and(built)?;
        }
        Ok(())
    }
}
