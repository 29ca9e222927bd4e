//! Where the grid's troubles and a job's news are sent: to a webhook, or by the machine's `sendmail`.

use std::fmt;
use std::path::PathBuf;
use std::process::Stdio;
use std::str::FromStr;
use std::time::Duration;

use gleaner_protocol::events::Alert;
use gleaner_workunits::{Invalid, JobId, MailAddress, invalid};
use reqwest::Url;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

use crate::webhook;

const MAIL_TIMEOUT: Duration = Duration::from_secs(15);
/// Where it is installed, and a service's `PATH` may not lead.
const SENDMAIL_FOLDERS: &str = "/usr/sbin:/usr/lib";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Recipient {
    Webhook(Url),
    Mail(MailAddress),
}

impl FromStr for Recipient {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some(url) = webhook::parse(text) {
            return Ok(Self::Webhook(url));
        }
        let advice = "give one address, such as https://example.org/hook or me@example.org";
        text.parse().map(Self::Mail).map_err(|_| invalid!("{advice}"))
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Webhook(url) => url.fmt(f),
            Self::Mail(address) => address.fmt(f),
        }
    }
}

impl Recipient {
    /// A server that cannot send its alerts should say so while somebody is watching.
    pub fn check(&self) -> Result<(), Invalid> {
        if let Self::Mail(_) = self { sendmail().map(drop) } else { Ok(()) }
    }

    /// `job` is the one whose own news this is.
    pub async fn send(self, alert: &Alert, job: Option<JobId>) -> Result<(), String> {
        match self {
            Self::Webhook(url) => webhook::call(url, alert).await,
            Self::Mail(address) => timeout(MAIL_TIMEOUT, mail(&address.to_string(), alert, job))
                .await
                .unwrap_or_else(|_| Err("sendmail did not end".into())),
        }
    }
}

pub fn sendmail() -> Result<PathBuf, Invalid> {
    which::which("sendmail")
        .or_else(|_| which::which_in("sendmail", Some(SENDMAIL_FOLDERS), "/"))
        .map_err(|_| invalid!("a mail needs `sendmail`, which is not installed"))
}

async fn mail(
    address: &str,
    Alert { event, text, .. }: &Alert,
    job: Option<JobId>,
) -> Result<(), String> {
    // Users' words stay out of the header.
    let job = job.map(|id| format!("job {id} ")).unwrap_or_default();
    let subject = job + &event.to_string().replace('_', " ");
    let letter = format!(
        "To: {address}\nSubject: Gleaner: {subject}\nAuto-Submitted: auto-generated\n\
         MIME-Version: 1.0\nContent-Type: text/plain; charset=utf-8\n\
         Content-Transfer-Encoding: 8bit\n\n{text}\n"
    );
    let mut command = Command::new(sendmail().map_err(|error| error.0)?);
    command.args(["-i", address]).stdin(Stdio::piped()).stdout(Stdio::null()).kill_on_drop(true);
    let sent = async {
        let mut child = command.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            input.write_all(letter.as_bytes()).await?;
        }
        child.wait().await
    };
    match sent.await {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("sendmail failed with {status}")),
        Err(error) => Err(format!("cannot run sendmail: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_never_an_option_a_header_or_a_program() {
        for good in ["me@example.org", "mailto:o'neil+grid@example.org", "https://a.test/b@c"] {
            let recipient: Recipient = good.parse().unwrap();
            assert_eq!(recipient.to_string().parse(), Ok(recipient));
        }
        for bad in ["", "me", "-Cx@y", "a@b\nBcc: c@d", "a@b, c@d", "|/bin/x@y", "ftp://a@b"] {
            assert!(bad.parse::<Recipient>().is_err(), "{bad}");
        }
    }
}
