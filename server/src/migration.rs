//! Moves a stopped server's data from SQLite and a folder to PostgreSQL and S3.

use std::collections::HashSet;
use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use gleaner_workunits::{Digest, InstallationId, durable, invalid};
use serde::Serialize;

use crate::blobs::Blobs;
use crate::error::{Error, Result};
use crate::store::{Move, Store};
use crate::{BLOBS, DATABASE, Options, backup, lock_folder};

/// Keeps a server off the old stores, where it would put results that the new ones never get. It
/// holds the options that a server now needs.
const MARK: &str = "was-migrated";
const TRANSFERS: usize = 8;

#[derive(Debug, Serialize)]
pub struct Migration {
    pub rows: u64,
    pub blobs: u64,
    /// Those that were not whole before the move either.
    pub damaged: Vec<Digest>,
}

pub fn has_moved(data: &Path) -> bool {
    data.join(MARK).exists()
}

pub fn check_stores(Options { data, database, blobs, .. }: &Options) -> Result<()> {
    if !has_moved(data) {
        return Ok(());
    }
    let (mark, place) = (data.join(MARK), data.display());
    let needed = std::fs::read_to_string(&mark)?;
    if database.is_some() && (blobs.is_some() || !needed.contains("--blobs")) {
        return Ok(());
    }
    let back = format!("To go back to the data as it was at the move, remove {}", mark.display());
    Err(invalid!("the data in {place} has moved; give {needed} as to `gleaner migrate`. {back}")
        .into())
}

/// With no `bucket`, the blobs stay where they are. After a failure it can be run again.
pub async fn migrate(data: &Path, database: &str, bucket: Option<&str>) -> Result<Migration> {
    let place = data.display();
    if !data.join(DATABASE).is_file() {
        return Err(invalid!("there is no {DATABASE} in {place}; give the server's --data").into());
    } else if data.join(backup::MARK).exists() {
        return Err(
            invalid!("{place} is a backup; restore it first, by starting a server on it").into()
        );
    }
    let _lock = lock_folder(data, false)
        .map_err(|error| invalid!("cannot use {place}: {error}; stop the server first"))?;
    if has_moved(data) {
        return Err(invalid!(
            "the data in {place} has moved already; to move it anew, remove its file {MARK}"
        )
        .into());
    }
    let (old, new) = (Store::sqlite(&data.join(DATABASE)).await?, Store::postgres(database).await?);
    let outcome = move_all(data, [&old, &new], bucket).await;
    old.close().await;
    new.close().await;
    outcome
}

async fn move_all(data: &Path, [old, new]: [&Store; 2], bucket: Option<&str>) -> Result<Migration> {
    if new.read().await?.installation().await?.is_some() {
        return Err(invalid!("that database has a grid already; give a new, empty one").into());
    }
    let installation = old.read().await?.installation().await?;
    let installation = installation.ok_or_else(|| invalid!("the server has never started"))?;
    let used = old.read().await?.used_blobs().await?;
    let (blobs, damaged) = move_blobs(&data.join(BLOBS), bucket, installation, used).await?;

    let copy = Move::prepare(old, new).await?;
    let rows = copy.rows;
    // In this order, so that at no time both can be served.
    durable::write(
        &data.join(MARK),
        if bucket.is_some() { "--database and --blobs" } else { "--database" },
    )?;
    copy.commit().await?;
    Ok(Migration { rows, blobs, damaged })
}

/// Gives how many there are, and those that are in use and not whole.
async fn move_blobs(
    folder: &Path,
    bucket: Option<&str>,
    installation: InstallationId,
    used: HashSet<Digest>,
) -> Result<(u64, Vec<Digest>)> {
    let (old, new) = (Blobs::at(folder, None)?, Blobs::at(folder, bucket)?);
    if ![old.owner().await?, new.owner().await?].contains(&Some(installation)) {
        return Err(invalid!(
            "the server's blobs are not there; give the same --blobs as to the server"
        )
        .into());
    }
    new.claim(installation).await?;
    // The others are uploads that a job or a report may yet name.
    let mut all = used.clone();
    for first in 0..=u8::MAX {
        all.extend(old.list(first).await?);
    }
    let move_one = async |blob: Digest| match new.take_from(&old, blob).await {
        Ok(true) if !new.is_sound(blob).await? => {
            Err(invalid!("the bucket does not give back the blob {blob} as it was sent").into())
        }
        Ok(_) => Ok((blob, true)),
        Err(Error::NotFound(_) | Error::Invalid(_)) => Ok((blob, false)),
        Err(error) => Err(error),
    };
    let mut moves = stream::iter(all).map(move_one).buffer_unordered(TRANSFERS);
    let (mut count, mut damaged) = (0, Vec::new());
    while let Some((blob, is_whole)) = moves.try_next().await? {
        count += u64::from(is_whole);
        damaged.extend((!is_whole && used.contains(&blob)).then_some(blob));
    }
    damaged.sort();
    Ok((count, damaged))
}
