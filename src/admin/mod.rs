//! `gleaner user`, `token`, `project`, `cluster` and `volunteer`.

mod cluster;
mod project;
mod token;
mod user;
mod volunteer;

use anyhow::Result;
use gleaner_protocol::accounts::Credentials;
use gleaner_workunits::{Name, durable};

use crate::account;
use crate::terminal::{Printer, say};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Manage the server's users and their passwords
    #[command(subcommand)]
    User(user::Command),
    /// Make, list and revoke tokens
    #[command(subcommand)]
    Token(token::Command),
    /// Manage the server's projects, their shares and their quotas
    #[command(subcommand)]
    Project(project::Command),
    /// Manage the server's clusters
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Manage the people who lend machines that are not trusted, and see their credit
    #[command(subcommand)]
    Volunteer(volunteer::Command),
}

#[derive(Debug, clap::Args)]
pub struct Retirement {
    name: Name,
    /// Take it back into use
    #[arg(long)]
    undo: bool,
}

pub async fn run(command: Command, printer: Printer) -> Result<()> {
    let client = account::server()?;
    match command {
        Command::User(command) => user::run(command, &client, printer).await,
        Command::Token(command) => token::run(command, &client, printer).await,
        Command::Project(command) => project::run(command, &client, printer).await,
        Command::Cluster(command) => cluster::run(command, &client, printer).await,
        Command::Volunteer(command) => volunteer::run(command, &client, printer).await,
    }
}

/// The token alone goes to standard output, so that it can be sent to a file.
fn hand_over(credentials: &Credentials, advice: &str, printer: Printer) -> Result<()> {
    // The shell made any such file with its umask.
    let _ = durable::make_private("/dev/stdout".as_ref());
    if !printer.json {
        say!("{advice}");
    }
    Ok(printer.result(credentials, credentials.token.expose())?)
}

fn listed(names: &[Name]) -> String {
    Vec::from_iter(names.iter().map(Name::as_str)).join(",")
}

fn yes_or_no(value: bool) -> String {
    if value { "yes" } else { "no" }.to_owned()
}
