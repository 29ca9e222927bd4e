//! A client's token. One that came from a file follows that file, so that it can be replaced under
//! a scavenger or worker that runs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gleaner_protocol::Token;
use gleaner_workunits::{Invalid, durable, invalid};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

const TOKENS_KEPT: usize = 3;
const READ_EVERY: Duration = Duration::from_secs(10);
/// A file system that hangs must not hold a request up for longer.
const READING_TIME: Duration = Duration::from_secs(5);

pub fn read_token(path: &Path) -> Result<Token, Invalid> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| invalid!("cannot read the token file {}: {error}", path.display()))?;
    let token = Token::new(&text).map_err(|error| error.within(path.display()))?;
    // A file on a read-only disk is still of use.
    let _ = durable::make_private(path);
    Ok(token)
}

#[derive(Debug, Clone)]
pub struct Credential {
    file: Option<PathBuf>,
    known: Arc<Mutex<Known>>,
}

#[derive(Debug)]
struct Known {
    newest: Token,
    /// Oldest first. They serve on while the file holds a wrong one.
    earlier: Vec<Token>,
    has_warned: bool,
    /// Absent while the file is being read.
    read_at: Option<Instant>,
}

impl From<Token> for Credential {
    fn from(token: Token) -> Self {
        let known = Known {
            newest: token,
            earlier: Vec::new(),
            has_warned: false,
            read_at: Some(Instant::now()),
        };
        Self { file: None, known: Arc::new(Mutex::new(known)) }
    }
}

impl Credential {
    pub fn from_file(path: &Path) -> Result<Self, Invalid> {
        Ok(Self { file: Some(path.to_owned()), ..read_token(path)?.into() })
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn token(&self) -> Token {
        self.known().newest.clone()
    }

    fn read_again(&self) -> Option<JoinHandle<()>> {
        let (file, this) = (self.file.clone()?, self.clone());
        Some(spawn_blocking(move || {
            let (token, mut known) = (read_token(&file), this.known());
            known.read_at = Some(Instant::now());
            // The file is empty for a moment while a shell replaces it.
            if let Some(token) = token.ok().filter(|token| *token != known.newest) {
                tracing::info!("{} holds another token now", file.display());
                known.has_warned = false;
                let replaced = std::mem::replace(&mut known.newest, token);
                known.earlier.push(replaced);
                let excess = known.earlier.len().saturating_sub(TOKENS_KEPT);
                known.earlier.drain(..excess);
            }
        }))
    }

    /// The token to send first.
    pub(super) fn first(&self) -> Token {
        if self.known().read_at.take_if(|time| time.elapsed() > READ_EVERY).is_some() {
            self.read_again();
        }
        self.token()
    }

    /// Another to send, after these were refused.
    pub(super) async fn instead_of(&self, refused: &[Token]) -> Option<Token> {
        let _ = timeout(READING_TIME, self.read_again()?).await;
        let mut known = self.known();
        let next =
            known.earlier.iter().chain([&known.newest]).rfind(|it| !refused.contains(it))?.clone();
        if next != known.newest && !std::mem::replace(&mut known.has_warned, true) {
            tracing::warn!("the server refuses the token in its file; trying the one before");
        }
        Some(next)
    }
}
