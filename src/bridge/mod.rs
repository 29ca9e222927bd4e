//! `gleaner bridge`: answers each line of JSON on its input with one on its output, and ends with
//! that input. Through it the Python package reaches a server, the account's queue or this machine.

mod place;
mod requests;

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;
use gleaner_transport::client;
use gleaner_worker::{Cause, Shutdown};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::place::Place;
use self::requests::Session;
use crate::{log, worker};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// With no server and no queue, units run on this machine, with their queue in this folder or a
    /// temporary one
    #[arg(long, value_name = "DIR")]
    here: Option<Option<PathBuf>>,
    /// They do so in any case
    #[arg(long, requires = "here")]
    local: bool,
    #[command(flatten)]
    machine: worker::Machine,
}

pub async fn run(Arguments { here, local, machine }: Arguments) -> Result<()> {
    log::warnings_only();
    let opened = async {
        let spool = tempfile::Builder::new()
            .prefix("gleaner-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let here = here.map(|folder| folder.unwrap_or_else(|| spool.path().join("queue")));
        let place = Place::find(here, local, &machine.limits()).await?;
        let client = place.client()?;
        let installation = client.identity().await?.installation;
        anyhow::Ok((spool, place, client, installation))
    };
    let (spool, place, client, installation) = match opened.await {
        Ok(opened) => opened,
        Err(error) => return reply(Err(error)),
    };
    let greeting = json!({ "place": place.name(), "installation": installation, "cores": place.cores(), "spool": spool.path().to_str() });
    reply(Ok(to_raw_value(&greeting)?))?;

    let (shutdown, mut session) = (Shutdown::on_signals()?, Session::new(&place, client));
    let serving = async {
        let (lines, closed) = input();
        let served = tokio::select! {
            served = serve(&mut session, lines) => served,
            () = closed.cancelled() => Ok(()),
            _ = shutdown.begun() => Ok(()),
        };
        session.end().await;
        shutdown.begin(Cause::NoWork);
        served
    };
    let working = async {
        let worked = place.work(shutdown.clone()).await;
        worked.inspect_err(|error| shutdown.begin(Cause::TurnedAway(error.to_string())))
    };
    let (served, worked) = tokio::join!(serving, working);
    worked.and(served)
}

/// Its end is seen at once, also in the middle of a long request.
fn input() -> (mpsc::UnboundedReceiver<String>, CancellationToken) {
    let ((sender, lines), closed) = (mpsc::unbounded_channel(), CancellationToken::new());
    let guard = closed.clone().drop_guard();
    std::thread::spawn(move || {
        let _guard = guard;
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    (lines, closed)
}

async fn serve(
    session: &mut Session<'_>,
    mut lines: mpsc::UnboundedReceiver<String>,
) -> Result<()> {
    while let Some(line) = lines.recv().await {
        reply(async { session.answer(serde_json::from_str(&line)?).await }.await)?;
    }
    Ok(())
}

fn reply(answer: Result<Box<RawValue>>) -> Result<()> {
    let reply = match answer {
        Ok(value) => format!(r#"{{"value":{value}}}"#).replace('\n', " "),
        Err(error) => {
            let status = match error.downcast_ref() {
                Some(client::Error::Refused { status, .. }) => Some(status),
                _ => None,
            };
            json!({ "error": format!("{error:#}"), "status": status }).to_string()
        }
    };
    Ok(writeln!(io::stdout(), "{reply}")?)
}
