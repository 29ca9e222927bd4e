//! What a bridge can be asked. The package and the binary are installed together, so this can change.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use gleaner_protocol::jobs::Submitted;
use gleaner_transport::blocking;
use gleaner_transport::client::{BlobSource, Client, DOWNTIME, retry};
use gleaner_workunits::packing::{JobSource, Packed, job_of};
use gleaner_workunits::{Digest, Invalid, JobId, digest, random_hex};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use tokio::task::spawn_blocking;

use super::place::Place;

/// How long its last calls wait for a server that is away.
const LAST_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Get {
        route: String,
    },
    Post {
        route: String,
        body: Box<RawValue>,
    },
    Submit(Source),
    /// Gives the digests of the job's files, and sends nothing.
    Check(Source),
    Upload {
        path: PathBuf,
    },
    Download {
        sha256: Digest,
        path: PathBuf,
    },
    /// What to do with a job when the input ends, as it does when the caller is killed.
    AtEnd {
        job: JobId,
        actions: Vec<String>,
    },
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    File(PathBuf),
    Keys { job: toml::Table, folder: PathBuf, skip: Option<PathBuf> },
}

pub struct Session<'a> {
    place: &'a Place,
    client: Client,
    farewells: BTreeMap<JobId, Vec<String>>,
}

impl<'a> Session<'a> {
    pub fn new(place: &'a Place, client: Client) -> Self {
        Self { place, client, farewells: BTreeMap::new() }
    }

    /// It rides out an outage of the server. Numbers and the order of keys pass as they are.
    pub async fn answer(&mut self, request: Request) -> Result<Box<RawValue>> {
        let (client, key) = (&self.client, random_hex(16));
        Ok(match request {
            Request::Get { route } => retry(DOWNTIME, || client.get(&route)).await?,
            Request::Post { route, body } => {
                retry(DOWNTIME, || client.post(&route, &body, &key)).await?
            }
            Request::Submit(source) => to_raw_value(&self.submit(source, &key).await?)?,
            Request::Check(source) => to_raw_value(&self.pack(source).await?.spec.files)?,
            Request::Upload { path } => {
                let file =
                    File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
                let (digest, size) = blocking(move || digest::measure(file)).await?;
                let blob = BlobSource { digest, size, path, offset: 0 };
                retry(DOWNTIME, || client.upload(&blob)).await?;
                to_raw_value(&json!({ "sha256": digest, "size": size }))?
            }
            Request::Download { sha256, path } => {
                retry(DOWNTIME, || client.download(sha256, &path)).await?;
                Box::default()
            }
            Request::AtEnd { job, actions } => {
                self.farewells.insert(job, actions);
                Box::default()
            }
        })
    }

    async fn pack(&self, source: Source) -> Result<Packed> {
        let is_for_a_server = matches!(self.place, Place::Server);
        let mut packed = spawn_blocking(move || source.pack(is_for_a_server)).await??;
        let adopted = self.place.adopt(&mut packed)?;
        packed.remarks.extend(adopted);
        Ok(packed)
    }

    async fn submit(&self, source: Source, key: &str) -> Result<Submitted> {
        let packed = self.pack(source).await?;
        let mut submitted = retry(DOWNTIME, || self.client.send_job(&packed, None, key)).await?;
        submitted.warnings.extend(packed.remarks);
        Ok(submitted)
    }

    pub async fn end(&self) {
        let all = self
            .farewells
            .iter()
            .flat_map(|(&job, actions)| actions.iter().map(move |it| (job, it)));
        for (job, action) in all {
            let route = format!("jobs/{job}/{action}");
            // Any other refusal means that the job is over.
            if let Err(error) =
                retry(LAST_PATIENCE, || self.client.post(&route, RawValue::NULL, "end")).await
                && error.is_transient()
            {
                tracing::warn!("{error}; use `gleaner {action} {job}`");
            }
        }
    }
}

impl Source {
    fn pack(self, is_for_a_server: bool) -> Result<Packed> {
        match self {
            Self::File(path) => {
                Ok(Packed::read(&JobSource { is_for_a_server, ..JobSource::new(path) }, None)?)
            }
            Self::Keys { job, folder, skip } => {
                let text = toml::to_string(&job)?;
                Ok(Packed::new(
                    job_of(&text, false).map_err(without_its_line)?,
                    &folder,
                    skip.as_deref(),
                )?)
            }
        }
    }
}

/// Nobody has seen the file.
fn without_its_line(Invalid(message, field): Invalid) -> Invalid {
    let rest = message.strip_prefix("line ").and_then(|it| it.split_once(": "));
    Invalid(rest.map_or(&*message, |it| it.1).to_owned(), field)
}
