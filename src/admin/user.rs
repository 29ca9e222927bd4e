//! `gleaner user`.

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use gleaner_protocol::accounts::{NewPassword, NewUser, Role, User, UserChange};
use gleaner_transport::client::Client;
use gleaner_workunits::Name;
use serde_json::json;

use super::{Retirement, hand_over, listed, yes_or_no};
use crate::terminal::{self, Printer};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Add a user, and print their token; by default a member of the project `default`
    Add(UserArguments),
    /// Change a user's role or projects
    Set(UserArguments),
    /// Set a password for the web page, from the terminal or standard input
    Password {
        /// [default: your own]
        name: Option<Name>,
    },
    /// Keep a user's password and tokens from working; their jobs go on
    Disable { name: Name },
    /// Let a disabled user in again
    Enable { name: Name },
    /// Shut out a user who has left; their jobs and their history are kept
    Retire(Retirement),
    /// List the users
    List,
}

#[derive(Debug, clap::Args)]
pub struct UserArguments {
    name: Name,
    /// What they may do
    #[arg(long, value_parser = role())]
    role: Option<Role>,
    /// All the projects that they are in
    #[arg(long = "project", value_name = "NAME", value_delimiter = ',')]
    projects: Option<Vec<Name>>,
    /// They are in no project
    #[arg(long, conflicts_with = "projects")]
    no_project: bool,
}

fn role() -> impl TypedValueParser<Value = Role> {
    let roles = Role::ALL.iter().filter(|role| role.is_a_users()).map(|role| role.as_str());
    PossibleValuesParser::new(roles).try_map(|role| role.parse::<Role>())
}

impl UserArguments {
    fn projects(&self) -> Option<Vec<Name>> {
        self.projects.clone().or(self.no_project.then(Vec::new))
    }
}

fn table(users: &[User]) -> String {
    let row = |user: &User| {
        let [password, disabled] = [user.has_password, user.disabled].map(yes_or_no);
        let disabled = if user.retired { "retired".to_owned() } else { disabled };
        [user.name.to_string(), user.role.to_string(), password, disabled, listed(&user.projects)]
    };
    terminal::headed(["USER", "ROLE", "PASSWORD", "DISABLED", "PROJECTS"], users.iter().map(row))
}

pub async fn run(command: Command, client: &Client, printer: Printer) -> Result<()> {
    let disabled = |disabled| UserChange { disabled: Some(disabled), ..UserChange::default() };
    let (name, change) = match command {
        Command::Add(user) => {
            let new = NewUser {
                projects: user.projects(),
                role: user.role.unwrap_or_default(),
                name: user.name,
            };
            let advice = format!(
                "added {}, who gives this token to `gleaner login {}`",
                new.name,
                client.url()
            );
            return hand_over(&client.add_user(&new).await?, &advice, printer);
        }
        Command::Password { name } => return set_password(name, client, printer).await,
        Command::List => {
            let users = client.users().await?;
            return Ok(printer.result(&users, table(&users))?);
        }
        Command::Set(user) => {
            let change =
                UserChange { role: user.role, projects: user.projects(), ..UserChange::default() };
            (user.name, change)
        }
        Command::Retire(Retirement { name, undo }) => {
            (name, UserChange { retired: Some(!undo), ..UserChange::default() })
        }
        Command::Disable { name } => (name, disabled(true)),
        Command::Enable { name } => (name, disabled(false)),
    };
    let user = client.change_user(&name, &change).await?;
    Ok(printer.result(&user, table(std::slice::from_ref(&user)))?)
}

async fn set_password(name: Option<Name>, client: &Client, printer: Printer) -> Result<()> {
    let name = name.unwrap_or(client.identity().await?.name);
    let password = terminal::read_secret(&format!("New password for {name}"))
        .context("cannot read the password")?;
    if terminal::is_interactive() {
        ensure!(terminal::read_secret("Once more")? == password, "the two passwords differ");
    }
    client.set_password(&name, &NewPassword { password }).await?;
    Ok(printer
        .result(&json!({ "name": name }), format!("{name} can now log in at {}", client.url()))?)
}
