//! `gleaner volunteer`.

use anyhow::Result;
use gleaner_protocol::volunteers::{VolunteerChange, VolunteerStatus};
use gleaner_transport::client::Client;
use gleaner_workunits::Name;

use super::hand_over;
use crate::terminal::{self, Printer};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Add a volunteer, and print the token for all their machines
    Add { name: Name },
    /// List the volunteers, the most credit first; a volunteer sees only their own
    List,
    /// Stop a volunteer's tokens from working, and their unconfirmed results from counting
    Disable { name: Name },
    /// Let a disabled or barred volunteer work again
    Enable { name: Name },
}

fn table(volunteers: &[VolunteerStatus]) -> String {
    let row = |it: &VolunteerStatus| {
        let [agreed, disagreed] = [it.agreed, it.disagreed].map(|count| count.to_string());
        let credit = format!("{:.3}", it.credit_core_hours);
        [it.name.to_string(), it.state.to_string(), credit, agreed, disagreed]
    };
    let heading = ["VOLUNTEER", "STATE", "CORE-HOURS", "AGREED", "DISAGREED"];
    terminal::headed(heading, volunteers.iter().map(row))
}

pub async fn run(command: Command, client: &Client, printer: Printer) -> Result<()> {
    let (name, disabled) = match command {
        Command::Add { name } => {
            let advice = format!(
                "added {name}, who needs this token for `gleaner login`, and then runs \
                 `gleaner worker --when-idle`"
            );
            return hand_over(&client.add_volunteer(name).await?, &advice, printer);
        }
        Command::List => {
            let volunteers = client.volunteers().await?;
            return Ok(printer.result(&volunteers, table(&volunteers))?);
        }
        Command::Disable { name } => (name, Some(true)),
        Command::Enable { name } => (name, Some(false)),
    };
    let volunteer = client.change_volunteer(&name, VolunteerChange { disabled }).await?;
    Ok(printer.result(&volunteer, table(std::slice::from_ref(&volunteer)))?)
}
