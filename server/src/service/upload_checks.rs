//! Checks of large uploads. They outlive their requests, since a proxy cuts one that is silent for a
//! minute, and a check that began again with each try would never end.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::blobs::Partial;
use crate::error::{Error, Result};

/// How long a request waits for a check before it says that this goes on.
const ANSWER_TIME: Duration = Duration::from_secs(20);
/// Checks whose senders never came back are forgotten when there are this many.
const MOST_KEPT: usize = 1000;

/// Whether the blob is stored and sound, or the status and words of a failure.
type Verdict = Result<bool, (axum::http::StatusCode, String)>;

#[derive(Default)]
pub struct Checks(Mutex<HashMap<Partial, watch::Receiver<Option<Verdict>>>>);

impl Checks {
    fn all(&self) -> std::sync::MutexGuard<'_, HashMap<Partial, watch::Receiver<Option<Verdict>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has(&self, upload: Partial) -> bool {
        self.all().contains_key(&upload)
    }

    /// Does nothing while the upload has a check.
    pub fn begin(
        &self,
        upload: Partial,
        check: impl Future<Output = Result<bool>> + Send + 'static,
    ) {
        let mut all = self.all();
        if all.len() >= MOST_KEPT {
            all.retain(|_, verdict| verdict.borrow().is_none());
        }
        all.entry(upload).or_insert_with(|| {
            let (sender, verdict) = watch::channel(None);
            tokio::spawn(async move {
                let verdict = check.await.map_err(|error| (error.status(), error.to_string()));
                sender.send_replace(Some(verdict));
            });
            verdict
        });
    }

    /// `None` while the check goes on.
    pub async fn verdict(&self, upload: Partial) -> Result<Option<bool>> {
        let Some(mut verdict) = self.all().get(&upload).cloned() else { return Ok(None) };
        let Ok(given) = timeout(ANSWER_TIME, verdict.wait_for(Option::is_some)).await else {
            return Ok(None);
        };
        let given = given.ok().and_then(|given| given.clone()).unwrap_or(Ok(false));
        self.all().remove(&upload);
        given.map(Some).map_err(|(status, words)| Error::Http(status, words))
    }
}

#[cfg(test)]
mod tests {
    use gleaner_workunits::Digest;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_check_is_made_once_and_no_request_waits_for_all_of_it() {
        let (checks, upload) = (Checks::default(), Partial { account: 1, blob: Digest::of("") });
        let mut verdicts = Vec::new();
        for _ in 0..3 {
            checks.begin(upload, async {
                tokio::time::sleep(ANSWER_TIME * 5 / 2).await;
                Ok(true)
            });
            verdicts.push(checks.verdict(upload).await.unwrap());
        }
        assert_eq!((verdicts, checks.has(upload)), (vec![None, None, Some(true)], false));
    }
}
