//! Blobs in an S3 bucket. Each piece of an upload is an object, so that any replica can take the next.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Bytes;
use futures_util::TryStreamExt;
use gleaner_workunits::{Invalid, invalid};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::path::Path as Key;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, GetOptions, GetRange, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig,
};
use tempfile::NamedTempFile;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};

use super::{BlobBackend, Chunks, Local, Partial};

const SMALLEST_PART: u64 = 8 << 20;
/// Below S3's limit of 10,000.
const MOST_PARTS: u64 = 9000;

pub struct Bucket(Arc<dyn ObjectStore>);

impl Bucket {
    /// The endpoint, region and keys come from the usual `AWS_…` variables.
    pub fn at(url: &str) -> Result<Self, Invalid> {
        let place = url
            .strip_prefix("s3://")
            .ok_or_else(|| invalid!("the blobs' address must be like s3://BUCKET/FOLDER"))?;
        let (bucket, folder) = place.split_once('/').unwrap_or((place, ""));
        let _ = gleaner_transport::client::cryptography().install_default();
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(20),
            ..RetryConfig::default()
        };
        // A download lasts for as long as its reader takes.
        let builder = AmazonS3Builder::from_env()
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "6h");
        let builder =
            builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), "3m");
        let store = builder.with_bucket_name(bucket).with_retry(retry).build();
        Ok(Self::on(PrefixStore::new(
            store.map_err(|error| invalid!("cannot use {url}: {error}"))?,
            folder,
        )))
    }

    pub fn on(store: impl ObjectStore) -> Self {
        Self(Arc::new(store))
    }

    /// Each with its offset, in order, from `from` on.
    async fn pieces(&self, partial: Partial, from: u64) -> io::Result<Vec<(u64, ObjectMeta)>> {
        let (folder, before) =
            (Key::from(partial.to_string()), Key::from(format!("{partial}/{from:020}")));
        let objects: Vec<_> = self.0.list_with_offset(Some(&folder), &before).try_collect().await?;
        let placed = |object: ObjectMeta| {
            Some((object.location.filename()?.split_once('-')?.0.parse().ok()?, object))
        };
        let mut pieces = Vec::from_iter(objects.into_iter().filter_map(placed));
        pieces.sort_by_key(|piece| piece.0);
        Ok(pieces)
    }

    async fn copy_to(&self, key: &str, file: &mut File) -> io::Result<()> {
        let mut chunks = self.read(key, 0).await?;
        while let Some(chunk) = chunks.try_next().await? {
            file.write_all(&chunk).await?;
        }
        file.flush().await
    }
}

#[async_trait]
impl BlobBackend for Bucket {
    async fn put(&self, key: &str, draft: NamedTempFile) -> io::Result<()> {
        let mut file = File::from_std(draft.reopen()?);
        let part = SMALLEST_PART.max(file.metadata().await?.len() / MOST_PARTS) as usize;
        let mut object =
            BufWriter::with_capacity(self.0.clone(), key.into(), part).with_max_concurrency(2);
        match tokio::io::copy(&mut file, &mut object).await {
            Ok(_) => object.shutdown().await,
            Err(error) => object.abort().await.map_err(io::Error::from).and(Err(error)),
        }
    }

    async fn size(&self, key: &str) -> io::Result<u64> {
        Ok(self.0.head(&key.into()).await?.size)
    }

    async fn read(&self, key: &str, from: u64) -> io::Result<Chunks> {
        let options = GetOptions {
            range: (from > 0).then_some(GetRange::Offset(from)),
            ..GetOptions::default()
        };
        Ok(Box::pin(
            self.0.get_opts(&key.into(), options).await?.into_stream().map_err(io::Error::from),
        ))
    }

    async fn local(&self, key: &str, drafts: &Path) -> io::Result<Local> {
        let (file, path) = NamedTempFile::new_in(drafts)?.into_parts();
        self.copy_to(key, &mut file.into()).await.map(|()| Local::Copied(path))
    }

    async fn remove(&self, key: &str) -> io::Result<()> {
        Ok(self.0.delete(&key.into()).await?)
    }

    async fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let name = |object: ObjectMeta| object.location.filename().unwrap_or_default().to_owned();
        Ok(self.0.list(Some(&folder.into())).map_ok(name).try_collect().await?)
    }

    /// What comes before the piece is taken on trust; a gap shows when they are joined.
    async fn add_piece(&self, partial: Partial, offset: u64, bytes: Bytes) -> io::Result<u64> {
        if !bytes.is_empty() {
            self.0
                .put(&format!("{partial}/{offset:020}-{}", bytes.len()).into(), bytes.into())
                .await?;
        }
        let reach = |end: u64, (start, piece): (u64, ObjectMeta)| {
            if start <= end { end.max(start + piece.size) } else { end }
        };
        Ok(self.pieces(partial, offset).await?.into_iter().fold(offset, reach))
    }

    async fn join_pieces(&self, partial: Partial, into: &NamedTempFile) -> io::Result<()> {
        let mut file = File::from_std(into.reopen()?);
        for (start, piece) in self.pieces(partial, 0).await? {
            if start <= file.metadata().await?.len() {
                file.seek(io::SeekFrom::Start(start)).await?;
                self.copy_to(piece.location.as_ref(), &mut file).await?;
            }
        }
        Ok(())
    }

    async fn remove_pieces(&self, partial: Partial) -> io::Result<()> {
        for (_, piece) in self.pieces(partial, 0).await? {
            self.0.delete(&piece.location).await?;
        }
        Ok(())
    }

    async fn remove_old_pieces(&self, age: Duration) -> io::Result<()> {
        let mut pieces = self.0.list(Some(&"partial".into()));
        while let Some(piece) = pieces.try_next().await? {
            if (chrono::Utc::now() - piece.last_modified).to_std().unwrap_or_default() >= age {
                self.0.delete(&piece.location).await?;
            }
        }
        Ok(())
    }
}
