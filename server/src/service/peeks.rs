//! Asks a running unit's worker for the end of a file.

use gleaner_protocol::jobs::Selection;
use gleaner_protocol::peek::{Peek, PeekAnswer, PeekRequest};
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::{JobId, Span, UnitIndex};

use super::results::{ROWS_PER_PAGE, check_unit};
use super::{Service, job_for};
use crate::error::{Error, Result};
use crate::model::{Account, millis, now};
use crate::rules::rights::Right;

/// Longer than a message takes through any spool.
const KEPT_FOR: Span = Span::from_secs(600);

impl Service {
    /// It needs the right to run programs there, since a unit's folder may hold anything.
    pub async fn peek(
        &self,
        caller: &Account,
        (id, index): (JobId, UnitIndex),
        PeekRequest { file, ticket }: PeekRequest,
    ) -> Result<Peek> {
        check_unit(&job_for(&mut self.store.read().await?, caller, Right::Work, id).await?, index)?;
        let Some(ticket) = ticket else {
            return Ok(Peek { ticket: self.ask_for(id, index, file).await?, content: None });
        };
        match self.store.read().await?.peek(id, ticket).await? {
            None => {
                Err(Error::Conflict(format!("unit {index} stopped before its worker answered")))
            }
            Some(None) => Ok(Peek { ticket, content: None }),
            Some(Some(PeekAnswer { content, .. })) => match content {
                Ok(content) => Ok(Peek { ticket, content: Some(content) }),
                Err(cause) => Err(Error::Conflict(format!("cannot read {file}: {cause}"))),
            },
        }
    }

    async fn ask_for(&self, id: JobId, index: UnitIndex, file: InnerPath) -> Result<i64> {
        let asked = self.store.write(move |db| {
            Box::pin(async move {
                let running =
                    db.logs(id, index..=index, Selection::Running, (-1, 0), ROWS_PER_PAGE).await?;
                let Some((attempt, _)) = running.last().filter(|(attempt, _)| attempt.started)
                else {
                    let advice = "once it has ended, `gleaner results --out` fetches its files";
                    return Err(Error::Conflict(format!("unit {index} is not running; {advice}")));
                };
                if attempt.volunteer().is_some() {
                    return Err(Error::Conflict(format!(
                        "unit {index} runs on a volunteer's machine"
                    )));
                }
                db.forget_peeks(now() - millis(KEPT_FOR)).await?;
                db.add_peek(attempt, &file, now()).await
            })
        });
        asked.await
    }
}
