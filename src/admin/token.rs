//! `gleaner token`.

use anyhow::Result;
use gleaner_protocol::accounts::{NewToken, TokenStatus};
use gleaner_transport::client::Client;
use gleaner_workunits::{Name, Span};
use serde_json::json;

use super::hand_over;
use crate::terminal::{self, Printer, local_time, say};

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
        /// It can only run units, as on a PC, and cannot submit jobs or read results
        #[arg(long, conflicts_with_all = ["cluster", "volunteer"])]
        worker: bool,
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
    /// After a restore, admit the backup's tokens and users again; revoke the unwanted ones first
    Confirm,
}

pub async fn run(command: Command, client: &Client, printer: Printer) -> Result<()> {
    match command {
        Command::Add { user, cluster, volunteer, worker, label, expires_in } => {
            let added = client
                .add_token(&NewToken {
                    user,
                    cluster,
                    volunteer,
                    label: label.unwrap_or_default(),
                    expires_in,
                    worker,
                })
                .await?;
            hand_over(&added, &format!("added token {} for {}", added.id, added.name), printer)
        }
        Command::List => {
            let tokens = client.tokens().await?;
            let row = |token: &TokenStatus| {
                let [made, expiry, used] =
                    [Some(token.created_at), token.expires_at, token.last_used_at]
                        .map(|time| time.map_or("never".into(), local_time));
                let role = if token.worker { "worker" } else { token.role.as_str() };
                let (id, owner) = (token.id.to_string(), token.owner.to_string());
                let role =
                    if token.suspended { format!("{role}, shut out") } else { role.to_owned() };
                [id, owner, role, made, expiry, used, token.label.clone()]
            };
            if let Some(last) = tokens.iter().rfind(|token| token.unconfirmed) {
                say!(
                    "those up to {} are from the backup, and wait for `gleaner token confirm`",
                    last.id
                );
            }
            let heading = ["ID", "OWNER", "ROLE", "MADE", "EXPIRES", "LAST USED", "LABEL"];
            Ok(printer.result(&tokens, terminal::headed(heading, tokens.iter().map(row)))?)
        }
        Command::Confirm => {
            client.confirm_tokens().await?;
            Ok(printer
                .result(&json!({ "confirmed": true }), "all tokens and users are admitted")?)
        }
        Command::Revoke { id } => {
            client.revoke_token(id).await?;
            Ok(printer.result(&json!({ "id": id }), format!("revoked token {id}"))?)
        }
    }
}
