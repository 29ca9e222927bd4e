//! The messages between Gleaner's parts and of its HTTP API, as plain data.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod accounts;
pub mod cluster;
pub mod events;
pub mod jobs;
pub mod mpi;
pub mod outlook;
pub mod peek;
pub mod projects;
pub mod search;
pub mod table;
pub mod transcript;
pub mod trouble;
pub mod units;
pub mod update;
pub mod usage;
pub mod volunteers;
pub mod work;
pub mod workers;

use std::fmt;

use gleaner_workunits::{Invalid, invalid};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The version of the messages of workers and scavengers.
pub const PROTOCOL: u32 = 2;
pub const PROTOCOL_HEADER: &str = "gleaner-protocol";
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";

/// A secret. It has no `Display`, and its `Debug` hides it, so that it stays out of logs.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct Token(String);

impl Token {
    pub fn new(text: &str) -> Result<Self, Invalid> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid!(
                "a token is one word of letters and digits, with nothing around it"
            ));
        }
        Ok(Self(text.to_owned()))
    }

    pub fn random() -> Self {
        Self(format!("gl_{}", gleaner_workunits::random_hex(24)))
    }

    /// One that also tells its holder which certificate is the server's own.
    pub fn for_server(fingerprint: gleaner_workunits::Digest) -> Self {
        Self(format!("{}_{fingerprint}", Self::random().0))
    }

    pub fn fingerprint(&self) -> Option<gleaner_workunits::Digest> {
        self.0.rsplit_once('_')?.1.parse().ok()
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// A piece of a large upload.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, IntoParams)]
pub struct Piece {
    pub offset: u64,
    /// Of the whole blob.
    pub size: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UploadProgress {
    pub received: u64,
    pub stored: bool,
}

/// An error, as `application/problem+json`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub title: String,
    pub status: u16,
    pub detail: String,
}
