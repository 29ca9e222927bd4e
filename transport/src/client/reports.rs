//! Gets a worker's report to the server. What is too large ever to arrive is left out, and its unit
//! says so, since sending it again would hold up all the others for good.

use std::collections::HashSet;

use gleaner_protocol::work::{Event, Receipt, Report};
use gleaner_workunits::Digest;
use gleaner_workunits::lifecycle::Ending;
use reqwest::Method;

use super::{BlobSource, CALL_TIMEOUT, Client, Error, TRANSFER_TIMEOUT};

/// Running the unit elsewhere would not make its files any smaller.
pub fn give_up_as_too_large(event: &mut Event, is_lost: impl Fn(Digest) -> bool, error: &Error) {
    let reason = format!("what it wrote cannot be sent: {error}");
    event.give_up_files(is_lost, &reason, |reason| Ending::Failed { reason });
}

impl Client {
    pub async fn report(&self, report: &Report) -> Result<Receipt, Error> {
        let limit = if report.events.is_empty() { CALL_TIMEOUT } else { TRANSFER_TIMEOUT };
        self.json(self.request(Method::POST, "work/report").timeout(limit).json(report)).await
    }

    /// Uploads the report's files first.
    pub async fn report_with(
        &self,
        report: &Report,
        blobs: &[BlobSource],
    ) -> Result<Receipt, Error> {
        let (mut refused, mut refusal) = (HashSet::new(), None);
        for blob in blobs {
            match self.upload(blob).await {
                Err(error) if error.is_too_large() => {
                    refused.insert(blob.digest);
                    refusal = Some(error);
                }
                outcome => outcome?,
            }
        }
        let refusal = match refusal {
            Some(refusal) => refusal,
            None => match self.report(report).await {
                Err(error) if error.is_too_large() => error,
                outcome => return outcome,
            },
        };

        let mut unsaved = Vec::new();
        for event in &report.events {
            let mut event = event.clone();
            let had_save = event.save.is_some();
            if event.blobs().any(|blob| refused.contains(&blob)) {
                give_up_as_too_large(&mut event, |blob| refused.contains(&blob), &refusal);
            }
            let is_saved = self.report_alone(report, event.clone()).await?;
            unsaved.extend((had_save && !is_saved).then_some(event.attempt));
        }
        let rest = Report { events: Vec::new(), ..report.clone() };
        Ok(Receipt { unsaved, ..self.report(&rest).await? })
    }

    /// Says whether the event had a checkpoint that is now kept.
    async fn report_alone(&self, among: &Report, event: Event) -> Result<bool, Error> {
        let (sender, holding) = (among.sender.clone(), among.holding.clone());
        let mut report =
            Report { sender, holding, events: vec![event], farewell: false, peeks: Vec::new() };
        let receipt = match self.report(&report).await {
            Err(error) if error.is_too_large() => {
                give_up_as_too_large(&mut report.events[0], |_| true, &error);
                report.events[0].streams = None;
                self.report(&report).await?
            }
            outcome => outcome?,
        };
        Ok(report.events[0].save.is_some() && receipt.unsaved.is_empty())
    }
}
