//! Blobs in a folder of this machine.

use std::fs::{self, File};
use std::io::{self, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Bytes;
use gleaner_workunits::durable;
use tempfile::NamedTempFile;
use tokio::io::AsyncSeekExt;
use tokio_util::io::ReaderStream;

use super::{BlobBackend, Chunks, Local, Partial};

const CHUNK: usize = 256 << 10;

pub struct Folder(pub PathBuf);

impl Folder {
    async fn on<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = self.0.join(key);
        tokio::task::spawn_blocking(move || work(&path)).await?
    }
}

fn make_room_for(path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|folder| !folder.exists()) else { return Ok(()) };
    durable::private_folder(folder)?;
    folder.parent().into_iter().try_for_each(durable::sync_folder)
}

#[async_trait]
impl BlobBackend for Folder {
    async fn put(&self, key: &str, draft: NamedTempFile) -> io::Result<()> {
        self.on(key, |path| make_room_for(path).and_then(|()| durable::publish(draft, path))).await
    }

    async fn size(&self, key: &str) -> io::Result<u64> {
        self.on(key, |path| Ok(path.metadata()?.len())).await
    }

    async fn read(&self, key: &str, from: u64) -> io::Result<Chunks> {
        let mut file = tokio::fs::File::open(self.0.join(key)).await?;
        file.seek(SeekFrom::Start(from)).await?;
        Ok(Box::pin(ReaderStream::with_capacity(file, CHUNK)))
    }

    async fn local(&self, key: &str, _: &Path) -> io::Result<Local> {
        self.size(key).await.map(|_| Local::Stored(self.0.join(key)))
    }

    async fn remove(&self, key: &str) -> io::Result<()> {
        self.on(key, durable::remove).await
    }

    async fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        self.on(folder, |path| {
            path.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
        })
        .await
    }

    async fn add_piece(&self, partial: Partial, offset: u64, bytes: Bytes) -> io::Result<u64> {
        let add = move |path: &Path| {
            make_room_for(path)?;
            let file = File::options().create(true).truncate(false).write(true).open(path)?;
            if offset <= file.metadata()?.len() {
                file.write_all_at(&bytes, offset)?;
            }
            Ok(file.metadata()?.len())
        };
        self.on(&partial.to_string(), add).await
    }

    async fn join_pieces(&self, partial: Partial, into: &NamedTempFile) -> io::Result<()> {
        let mut into = into.reopen()?;
        self.on(&partial.to_string(), move |path| {
            io::copy(&mut File::open(path)?, &mut into).map(drop)
        })
        .await
    }

    async fn remove_pieces(&self, partial: Partial) -> io::Result<()> {
        self.remove(&partial.to_string()).await
    }

    async fn remove_old_pieces(&self, age: Duration) -> io::Result<()> {
        let is_old = move |entry: &fs::DirEntry| {
            Some(entry.metadata().ok()?.modified().ok()?.elapsed().ok()? >= age)
        };
        let remove = move |folder: &Path| {
            let entries = folder.read_dir()?.flatten();
            entries
                .filter(|entry| is_old(entry) == Some(true))
                .try_for_each(|it| durable::remove(&it.path()))
        };
        self.on("partial", remove).await
    }
}
