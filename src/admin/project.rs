//! `gleaner project`.

use anyhow::Result;
use gleaner_protocol::projects::{NewProject, ProjectChange, ProjectStatus, Quota};
use gleaner_transport::client::Client;
use gleaner_workunits::{Name, Size};

use super::{Retirement, yes_or_no};
use crate::terminal::{self, Printer, say};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Add a project; by default it has the weight 1 and no quota, and is private
    Add(ProjectArguments),
    /// Change a project
    Set(ProjectArguments),
    /// Have a project run no more jobs; those that it had are kept
    Retire(Retirement),
    /// List the projects, with what each has had lately
    List,
}

#[derive(Debug, clap::Args)]
pub struct ProjectArguments {
    name: Name,
    /// Projects with work get core time in the ratio of their weights
    #[arg(long, value_name = "W", value_parser = weight)]
    weight: Option<f64>,
    /// The most that its jobs may store, such as 500GiB, or `unlimited`
    #[arg(long, value_name = "SIZE")]
    quota: Option<Quota>,
    /// Show its progress, and nothing else, without login
    #[arg(long)]
    public: bool,
    /// Show nothing of it without login
    #[arg(long, conflicts_with = "public")]
    private: bool,
    /// Let volunteers run its units, and so read their files
    #[arg(long)]
    volunteers: bool,
    /// Give volunteers no more of its units
    #[arg(long, conflicts_with = "volunteers")]
    no_volunteers: bool,
}

impl ProjectArguments {
    fn change(&self) -> ProjectChange {
        let Self { weight, quota, public, private, volunteers, no_volunteers, .. } = *self;
        let either = |yes: bool, no: bool| (yes || no).then_some(yes);
        let (public, volunteers) = (either(public, private), either(volunteers, no_volunteers));
        ProjectChange { weight, quota, public, volunteers, retired: None }
    }
}

/// JSON would turn any other into null, which means no weight at all.
fn weight(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|weight: &f64| weight.is_finite()).ok_or("it must be a number")
}

fn table(projects: &[ProjectStatus]) -> String {
    let row = |it: &ProjectStatus| {
        let (hours, stored) =
            (format!("{:.3}", it.recent_core_hours), Size(it.stored_bytes).roughly());
        [
            it.name.to_string(),
            it.weight.to_string(),
            hours,
            stored,
            it.quota.to_string(),
            yes_or_no(it.public),
            yes_or_no(it.volunteers),
            yes_or_no(it.retired),
        ]
    };
    let heading = [
        "PROJECT",
        "WEIGHT",
        "RECENT CORE-HOURS",
        "STORED",
        "QUOTA",
        "PUBLIC",
        "VOLUNTEERS",
        "RETIRED",
    ];
    terminal::headed(heading, projects.iter().map(row))
}

pub async fn run(command: Command, client: &Client, printer: Printer) -> Result<()> {
    let project = match command {
        Command::Add(given) => {
            let ProjectChange { weight, quota, public, volunteers, .. } = given.change();
            let new = NewProject { name: given.name, weight, quota, public, volunteers };
            let project = client.add_project(&new).await?;
            say!("a cluster runs its units once its scavenger's `projects` names it");
            project
        }
        Command::Set(given) => client.change_project(&given.name, &given.change()).await?,
        Command::Retire(Retirement { name, undo }) => {
            let change = ProjectChange { retired: Some(!undo), ..ProjectChange::default() };
            client.change_project(&name, &change).await?
        }
        Command::List => {
            let projects = client.projects().await?;
            return Ok(printer.result(&projects, table(&projects))?);
        }
    };
    Ok(printer.result(&project, table(std::slice::from_ref(&project)))?)
}
