//! `gleaner server`.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use gleaner_scavenger::config::xdg_folder;
use gleaner_server::{DEFAULT_LEASE_TIME, Options, Server, TlsFiles, admin_token_file};
use gleaner_workunits::quantity::Span;
use serde::{Deserialize, Serialize};

use crate::terminal::{self, Printer};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The folder for the database and blobs [default: ~/.local/share/gleaner/server]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The address and port to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8640")]
    listen: String,
    /// Serve HTTPS with this certificate and its chain, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long a silent worker keeps its units
    #[arg(long, value_name = "DURATION", default_value_t = DEFAULT_LEASE_TIME)]
    lease_time: Span,
    /// A host that jobs' webhooks may reach [default: none]
    #[arg(long = "webhook-host", value_name = "HOST[:PORT]", value_delimiter = ',')]
    webhook_hosts: Vec<String>,
    /// End when standard input closes, so that the server cannot outlive the demo.
    #[arg(long, hide = true)]
    tied: bool,
}

/// What `--json` prints once the server is ready.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ready {
    pub url: String,
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<()> {
    let Arguments { data, listen, tls_cert, tls_key, lease_time, webhook_hosts, tied } = arguments;
    let data = match data {
        Some(data) => data,
        None => xdg_folder("XDG_DATA_HOME", ".local/share")?.join("server"),
    };
    let shutdown = terminal::interruption()?;
    if tied {
        terminal::log_warnings_only();
        let guard = shutdown.clone().drop_guard();
        std::thread::spawn(move || drop((io::copy(&mut io::stdin(), &mut io::sink()), guard)));
    }

    let token_file = admin_token_file(&data);
    let tls = tls_cert.zip(tls_key).map(|(certificate, key)| TlsFiles { certificate, key });
    let options = Options { data, listen, tls, lease_time, on_shared_disk: false, webhook_hosts };
    let server = Server::open(&options).await?;
    let url = server.url()?;
    tracing::info!("listening on {url}");
    tracing::info!(
        "to log in: gleaner login {url} --token-file {}",
        shlex::try_quote(&token_file.to_string_lossy())?
    );
    if options.tls.is_none() && !server.address()?.ip().to_canonical().is_loopback() {
        tracing::warn!(
            "it listens beyond loopback without TLS, so passwords, tokens and results travel \
             unencrypted; use --tls-cert and --tls-key, or a proxy that adds TLS"
        );
    }
    printer.result(&Ready { url }, "")?;
    Ok(server.serve(shutdown).await?)
}
