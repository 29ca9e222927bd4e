//! `gleaner token`.

use anyhow::Result;
use gleaner_protocol::accounts::{NewToken, TokenStatus};
use gleaner_transport::client::Client;
use gleaner_workunits::{Name, Span};
use serde_json::json;

use super::hand_over;
use crate::terminal::{self, Printer, local_time};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make another token, and print it
    Add {
        /// For this user [default: you]
        #[arg(long, value_name = "NAME")]
        user: Option<Name>,
        /// For this cluster's scavenger
        #[arg(long, value_name = "NAME", conflicts_with = "user")]
        cluster: Option<Name>,
        /// For this volunteer's workers
        #[arg(long, value_name = "NAME", conflicts_with_all = ["user", "cluster"])]
        volunteer: Option<Name>,
        /// What it is for, such as "laptop"
        #[arg(long, value_name = "TEXT")]
        label: Option<String>,
        /// How long it works [default: until it is revoked]
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<Span>,
    },
    /// List your tokens; an administrator sees all
    List,
    /// End a token, by its id in the list, and log its owner's browsers out
    Revoke { id: i64 },
}

pub async fn run(command: Command, client: &Client, printer: Printer) -> Result<()> {
    match command {
        Command::Add { user, cluster, volunteer, label, expires_in } => {
            let added = client
                .add_token(&NewToken {
                    user,
                    cluster,
                    volunteer,
                    label: label.unwrap_or_default(),
                    expires_in,
                })
                .await?;
            hand_over(&added, &format!("added token {} for {}", added.id, added.name), printer)
        }
        Command::List => {
            let tokens = client.tokens().await?;
            let row =
                |TokenStatus { id, owner, role, label, created_at, expires_at }: &TokenStatus| {
                    let expiry = expires_at.map_or("never".into(), local_time);
                    [
                        id.to_string(),
                        owner.to_string(),
                        role.to_string(),
                        local_time(*created_at),
                        expiry,
                        label.clone(),
                    ]
                };
            let heading = ["ID", "OWNER", "ROLE", "MADE", "EXPIRES", "LABEL"];
            Ok(printer.result(&tokens, terminal::headed(heading, tokens.iter().map(row)))?)
        }
        Command::Revoke { id } => {
            client.revoke_token(id).await?;
            Ok(printer.result(&json!({ "id": id }), format!("revoked token {id}"))?)
        }
    }
}
