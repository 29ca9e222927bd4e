//! `gleaner project`.

use anyhow::Result;
use gleaner_link::projects::{NewProject, ProjectChange, ProjectStatus};
use gleaner_workunits::ids::Name;

use crate::account;
use crate::terminal::{self, Printer, say};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Add a project
    Add {
        name: Name,
        /// Projects with work get core time in the ratio of their weights [default: 1]
        #[arg(long, value_name = "W", value_parser = weight)]
        weight: Option<f64>,
    },
    /// Change a project's weight
    Set {
        name: Name,
        #[arg(long, value_name = "W", value_parser = weight)]
        weight: f64,
    },
    /// List the projects, with what each has had lately
    List,
}

/// JSON would turn any other into null, which means no weight at all.
fn weight(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|weight: &f64| weight.is_finite()).ok_or("it must be a number")
}

fn table(projects: &[ProjectStatus]) -> String {
    let heading = ["PROJECT", "WEIGHT", "RECENT CORE-HOURS"].map(String::from);
    let rows = projects.iter().map(|ProjectStatus { name, weight, recent_core_hours }| {
        [name.to_string(), weight.to_string(), format!("{recent_core_hours:.3}")]
    });
    terminal::table(&Vec::from_iter([heading].into_iter().chain(rows)))
}

pub async fn run(command: Command, printer: Printer) -> Result<()> {
    let client = account::client()?;
    let project = match command {
        Command::Add { name, weight } => {
            let project = client.add_project(&NewProject { name, weight }).await?;
            say!("a cluster runs its units once its scavenger's `projects` names it");
            project
        }
        Command::Set { name, weight } => {
            client.change_project(&name, &ProjectChange { weight: Some(weight) }).await?
        }
        Command::List => {
            let projects = client.projects().await?;
            return Ok(printer.result(&projects, table(&projects))?);
        }
    };
    Ok(printer.result(&project, table(std::slice::from_ref(&project)))?)
}
