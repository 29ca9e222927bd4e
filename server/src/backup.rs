//! Copies a live server's data into a folder from which a server can start.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use gleaner_workunits::{Digest, durable, invalid};
use serde::Serialize;

use crate::blobs::Blobs;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::{BLOBS, DATABASE, admin_token_file, lock_folder, migration};

/// A server removes it, so that a later backup cannot overwrite what that server has done.
pub const MARK: &str = "is-a-backup";
const DRAFT: &str = "draft.db";
/// A job that is deleted meanwhile takes its blobs away, and the copy begins again.
const MOST_TRIES: u32 = 5;

#[derive(Debug, Default, Serialize)]
pub struct Backup {
    pub blobs: u64,
    /// Those that the folder did not have yet.
    pub new_blobs: u64,
    /// Those that the server no longer has whole.
    pub damaged: Vec<Digest>,
}

/// `bucket` holds the server's blobs, if its folder does not.
pub async fn back_up(data: &Path, bucket: Option<&str>, into: &Path) -> Result<Backup> {
    if !data.join(DATABASE).is_file() {
        return Err(invalid!(
            "there is no {DATABASE} in {}; give the server's --data, or for PostgreSQL use pg_dump",
            data.display()
        )
        .into());
    }
    if migration::has_moved(data) {
        return Err(invalid!(
            "the data in {} has moved to PostgreSQL; use pg_dump",
            data.display()
        )
        .into());
    }
    if into.read_dir().is_ok_and(|mut entries| entries.next().is_some())
        && !into.join(MARK).exists()
    {
        return Err(invalid!(
            "{} is neither empty nor an earlier backup that no server has used",
            into.display()
        )
        .into());
    }
    durable::private_folder(into)
        .and_then(|()| durable::write(&into.join(MARK), ""))
        .map_err(|error| invalid!("cannot write to {}: {error}", into.display()))?;
    let _lock = lock_folder(into, true)
        .map_err(|error| invalid!("cannot use {}: {error}", into.display()))?;
    let (source, copies) =
        (Blobs::at(&data.join(BLOBS), bucket)?, Blobs::at(&into.join(BLOBS), None)?);

    let (mut backup, mut used) = (Backup::default(), HashSet::new());
    for tries in 1.. {
        used = snapshot(data, into, [&source, &copies]).await?;
        let earlier = std::mem::take(&mut backup.damaged);
        for &blob in &used {
            match copies.take_from(&source, blob).await {
                Ok(is_new) => backup.new_blobs += u64::from(is_new),
                Err(Error::NotFound(_) | Error::Invalid(_)) => backup.damaged.push(blob),
                Err(error) => return Err(error),
            }
        }
        backup.damaged.sort();
        if backup.damaged == earlier {
            break;
        } else if tries == MOST_TRIES {
            return Err(invalid!(
                "the server's blobs keep going while they are copied; try again later"
            )
            .into());
        }
    }
    std::fs::File::open(into.join(DRAFT))?.sync_all()?;
    std::fs::rename(into.join(DRAFT), into.join(DATABASE))?;
    // Release 0.1.0 put a copy there. A restored server makes a new one.
    durable::remove(&admin_token_file(into))?;
    durable::sync_folder(into)?;
    for first in 0..=u8::MAX {
        for blob in copies.list(first).await?.into_iter().filter(|blob| !used.contains(blob)) {
            copies.remove(blob).await?;
        }
    }
    Ok(Backup { blobs: used.len() as u64, ..backup })
}

/// Gives the blobs that the copy uses.
async fn snapshot(
    data: &Path,
    into: &Path,
    [source, copies]: [&Blobs; 2],
) -> Result<HashSet<Digest>> {
    let draft = into.join(DRAFT);
    for suffix in ["", "-wal", "-shm", "-journal"] {
        durable::remove(&into.join(format!("{DRAFT}{suffix}")))?;
    }
    durable::private_file(&draft)?;
    Store::snapshot(&data.join(DATABASE), &draft).await?;
    // With no write-ahead log, the one file is always the whole.
    let store = Store::lodging(&draft, Arc::new(|| true)).await?;
    let read = store.write(|db| {
        Box::pin(async move {
            db.make_independent().await?;
            Ok((db.installation().await?, db.used_blobs().await?))
        })
    });
    let read = read.await;
    store.close().await;
    durable::remove(&into.join(format!("{DRAFT}-journal")))?;
    let (installation, used) = read?;
    let installation = installation.ok_or_else(|| invalid!("the server has never started"))?;
    if source.owner().await? != Some(installation) {
        return Err(invalid!(
            "the server's blobs are not there; give the same --blobs as to the server"
        )
        .into());
    }
    copies.claim(installation).await.map_err(|error| {
        invalid!("{} cannot take this server's backup: {error}", into.display())
    })?;
    Ok(used)
}
