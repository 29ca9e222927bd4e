//! `gleaner server`, `gleaner backup` and `gleaner migrate`.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use gleaner_scavenger::config::xdg_folder;
use gleaner_server::{
    DEFAULT_LEASE_TIME, Encryption, Options, Recipient, Server, TlsFiles, admin_token_file,
};
use gleaner_workunits::{Digest, Span, counted};
use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};
use serde_json::json;

use crate::terminal::{self, Printer, say};
use crate::{Outcome, log};

#[derive(Debug, clap::Args)]
struct Data {
    /// The server's folder, with its database and blobs [default: ~/.local/share/gleaner/server]
    #[arg(long = "data", value_name = "DIR")]
    folder: Option<PathBuf>,
    /// The place for its blobs in S3, as in s3://BUCKET/FOLDER; the AWS_… variables give the rest
    #[arg(long, value_name = "URL")]
    blobs: Option<String>,
}

impl Data {
    fn folder(&self) -> Result<PathBuf> {
        let usual = || Ok(xdg_folder("XDG_DATA_HOME", ".local/share")?.join("server"));
        self.folder.clone().map_or_else(usual, Ok)
    }
}

#[derive(Debug, clap::Args)]
pub struct BackupArguments {
    /// A new folder, or that of an earlier backup. To restore it, start a server with it as --data
    #[arg(value_name = "DIR")]
    into: PathBuf,
    #[command(flatten)]
    data: Data,
}

#[derive(Debug, clap::Args)]
pub struct MigrateArguments {
    /// An empty PostgreSQL database, as in postgres://USER@HOST/NAME; PGPASSWORD gives the password
    #[arg(long, value_name = "URL")]
    database: String,
    #[command(flatten)]
    data: Data,
}

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Data,
    /// Its database is PostgreSQL, as in postgres://USER@HOST/NAME; PGPASSWORD gives the password
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// The address and port to listen on. Beyond loopback it serves HTTPS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8640")]
    listen: String,
    /// Serve HTTPS with this certificate and its chain, in PEM form [default: one of its own]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, as behind a proxy that adds TLS
    #[arg(long, conflicts_with = "tls_cert")]
    plain_http: bool,
    /// How long a silent worker keeps its units
    #[arg(long, value_name = "DURATION", default_value_t = DEFAULT_LEASE_TIME)]
    lease_time: Span,
    /// A host that jobs' webhooks may reach [default: none]
    #[arg(long = "webhook-host", value_name = "HOST[:PORT]", value_delimiter = ',')]
    webhook_hosts: Vec<String>,
    /// Send the grid's own troubles to this webhook or mail address; may be repeated
    #[arg(long = "alert", value_name = "URL-OR-MAIL")]
    alerts: Vec<Recipient>,
    /// First remove every blob that is not in use, however new. Only for a grid that is at rest
    #[arg(long)]
    sweep: bool,
    /// End when standard input closes, so that the server cannot outlive the demo.
    #[arg(long, hide = true)]
    tied: bool,
}

pub async fn run(arguments: Arguments, printer: Printer) -> Result<()> {
    let Arguments {
        data,
        database,
        listen,
        tls_cert,
        tls_key,
        plain_http,
        lease_time,
        webhook_hosts,
        alerts,
        sweep,
        tied,
    } = arguments;
    // Each worker keeps two connections, and the usual limit is 1024 files.
    let _ = getrlimit(RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(RLIMIT_NOFILE, most, most));
    let (data, blobs) = (data.folder()?, data.blobs);
    let shutdown = terminal::interruption()?;
    if tied {
        log::warnings_only();
        let guard = shutdown.clone().drop_guard();
        std::thread::spawn(move || drop((io::copy(&mut io::stdin(), &mut io::sink()), guard)));
    }

    let token_file = admin_token_file(&data);
    let encryption = match tls_cert.zip(tls_key) {
        Some((certificate, key)) => Encryption::Given(TlsFiles { certificate, key }),
        None if plain_http => Encryption::Plain,
        None => Encryption::Own,
    };
    let options =
        Options { data, database, blobs, listen, encryption, lease_time, webhook_hosts, alerts };
    let server = Server::open(&options).await?;
    if sweep {
        server.sweep_thoroughly().await?;
    }
    let url = server.url()?;
    tracing::info!("listening on {url}");
    tracing::info!(
        "to log in: gleaner login {url} --token-file {}",
        shlex::try_quote(&token_file.to_string_lossy())?
    );
    if matches!(options.encryption, Encryption::Own) && url.starts_with("https:") {
        tracing::info!("its certificate has the SHA-256 fingerprint {}", server.fingerprint());
    }
    printer.result(&json!({ "url": url }), "")?;
    Ok(server.serve(shutdown).await?)
}

pub async fn back_up(
    BackupArguments { into, data }: BackupArguments,
    printer: Printer,
) -> Result<Outcome> {
    let backup = gleaner_server::back_up(&data.folder()?, data.blobs.as_deref(), &into).await?;
    let text = format!(
        "{} holds the database and {} ({} new)",
        into.display(),
        counted(backup.blobs, "blob"),
        backup.new_blobs
    );
    printer.result(&backup, text)?;
    Ok(tell_of(&backup.damaged))
}

pub async fn migrate(
    MigrateArguments { database, data }: MigrateArguments,
    printer: Printer,
) -> Result<Outcome> {
    let moved = gleaner_server::migrate(&data.folder()?, &database, data.blobs.as_deref()).await?;
    let text = format!(
        "the new stores have {} and {}, all checked; start the server with these same options",
        counted(moved.rows, "row"),
        counted(moved.blobs, "blob")
    );
    printer.result(&moved, text)?;
    Ok(tell_of(&moved.damaged))
}

fn tell_of(damaged: &[Digest]) -> Outcome {
    for blob in damaged {
        say!("warning: the server's blob {blob} is damaged or missing, so the copy lacks it");
    }
    if damaged.is_empty() { Outcome::Success } else { Outcome::WorkFailed }
}
