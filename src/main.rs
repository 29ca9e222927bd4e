//! The `gleaner` command: parse, call a crate, print.

mod account;
mod admin;
mod bridge;
mod control;
mod demo;
mod events;
mod job_file;
mod log;
mod logs;
mod manual;
mod mpi;
mod peek;
mod progress;
mod report;
mod results;
mod run;
mod scavenger;
mod server;
mod simulate;
mod submit;
mod target;
mod terminal;
mod worker;
mod workers;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use gleaner_worker::{confinement, keeper};

use crate::target::Target;
use crate::terminal::{Printer, say};

/// The system's allocator takes a fifth of a busy server's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const AS_IF_BY_SIGPIPE: u8 = 141;

/// Turns the idle nodes of batch clusters into one grid
#[derive(Debug, Parser)]
#[command(name = "gleaner", version, max_term_width = 100)]
struct CommandLine {
    /// Print one JSON value and nothing else
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show the whole system on this machine, with a model cluster
    Demo(demo::Arguments),
    /// Run a job on this machine or on its cluster's idle nodes, with no server to set up
    Run(run::Arguments),
    /// Send a job to the server, or to your account's own queue
    Submit(submit::Arguments),
    /// Submit ordinary MPI jobs
    #[command(subcommand)]
    Mpi(mpi::Command),
    /// Show a job's progress and why its units wait, or list all jobs
    Status {
        /// Its number, or a run's folder
        job: Option<Target>,
    },
    /// Wait for a job to end; exits 0 only if it is done
    Wait {
        /// Its number, or a run's folder
        job: Target,
    },
    /// Print a row for each unit that is done or failed
    Results(results::Arguments),
    /// Print the standard output and error of every attempt
    Logs(logs::Arguments),
    /// Print the end of a running unit's output, or of a file in its folder
    Peek(peek::Arguments),
    #[command(flatten)]
    Control(control::Command),
    /// Save the server's address and a token
    Login(account::LoginArguments),
    /// Print a link that logs a browser in to the web page, once
    LoginLink,
    /// Run the project server
    Server(server::Arguments),
    /// Copy a server's data to a folder, while it runs
    Backup(server::BackupArguments),
    /// Move a stopped server's data to PostgreSQL and S3, and check the copy
    Migrate(server::MigrateArguments),
    #[command(flatten)]
    Admin(admin::Command),
    /// Print the grid's log: what jobs and people did, and the grid's own troubles
    Events(events::Arguments),
    /// List the machines that run units
    Workers,
    /// Print core-hours by project, user and cluster
    Report(report::Arguments),
    /// Run units on this machine
    Worker(Box<worker::Arguments>),
    /// Take a cluster's idle nodes, and give them back
    Scavenger(scavenger::Arguments),
    /// Replay a cluster's workload log, to see what Gleaner would gain and what owners would lose
    Simulate(simulate::Arguments),
    #[command(flatten)]
    Manual(manual::Command),
    /// Serves the Python package.
    #[command(hide = true)]
    Bridge(bridge::Arguments),
    /// Tries a server from a compute node, for `scavenger check`.
    #[command(hide = true)]
    Reach(account::LoginArguments),
    /// Says whether programs can be confined here, for `scavenger check`.
    #[command(hide = true)]
    TryConfinement,
    #[command(name = keeper::SUBCOMMAND, hide = true)]
    Keeper {
        #[arg(long)]
        isolated: bool,
    },
    #[command(name = gleaner_local::demo::PROGRAM, hide = true)]
    DemoProgram(latin_squares::Arguments),
}

/// How a command ended that was given good input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Success,
    WorkFailed,
}

fn main() -> ExitCode {
    let CommandLine { json, command } = CommandLine::parse();
    let outcome = match command {
        Command::Keeper { isolated } => {
            keeper::keep(isolated).map(|()| Outcome::Success).map_err(Into::into)
        }
        Command::Simulate(arguments) => {
            simulate::run(&arguments, Printer { json }).map(|()| Outcome::Success)
        }
        Command::DemoProgram(arguments) => return latin_squares::main(&arguments),
        command => on_a_runtime(command, Printer { json }),
    };
    match outcome {
        Ok(Outcome::Success) => ExitCode::SUCCESS,
        Ok(Outcome::WorkFailed) => ExitCode::from(1),
        Err(error) if reader_has_gone(&error) => ExitCode::from(AS_IF_BY_SIGPIPE),
        Err(error) => {
            say!("{}{error:#}", gleaner_scavenger::state::log::ERROR);
            ExitCode::from(2)
        }
    }
}

/// As in `gleaner results 7 | head`.
fn reader_has_gone(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn on_a_runtime(command: Command, printer: Printer) -> anyhow::Result<Outcome> {
    // A thread for each core of a login node would run into its limit on processes.
    let mut builder = match command {
        Command::Server(_) => tokio::runtime::Builder::new_multi_thread(),
        Command::Run(ref run) if !run.scavenge => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build()?;
    log::start();
    let outcome = runtime.block_on(execute(command, printer));
    // An abandoned copy on a hung file system must not keep a node from its owner.
    runtime.shutdown_background();
    outcome
}

async fn execute(command: Command, printer: Printer) -> anyhow::Result<Outcome> {
    match command {
        Command::Demo(arguments) => return demo::run(&arguments, printer).await,
        Command::Run(arguments) => return run::run(arguments, printer).await,
        Command::Submit(arguments) => return submit::run(arguments, printer).await,
        Command::Wait { job } => return progress::wait(&job, printer).await,
        Command::Status { job: Some(job) } => progress::status(&job, printer).await?,
        Command::Status { job: None } => progress::list(&account::client()?, printer).await?,
        Command::Control(command) => return control::run(command, printer).await,
        Command::Mpi(command) => return mpi::run(command, printer).await,
        Command::Admin(command) => admin::run(command, printer).await?,
        Command::Events(arguments) => events::run(arguments, printer).await?,
        Command::Workers => workers::run(printer).await?,
        Command::Report(arguments) => report::run(&arguments, printer).await?,
        Command::Manual(command) => manual::run(command, CommandLine::command())?,
        Command::Results(arguments) => results::run(arguments, printer).await?,
        Command::Logs(arguments) => logs::run(arguments, printer).await?,
        Command::Peek(arguments) => peek::run(arguments, printer).await?,
        Command::Login(arguments) => account::login(arguments, printer).await?,
        Command::LoginLink => account::login_link(printer).await?,
        Command::Server(arguments) => server::run(arguments, printer).await?,
        Command::Backup(arguments) => return server::back_up(arguments, printer).await,
        Command::Migrate(arguments) => return server::migrate(arguments, printer).await,
        Command::Worker(arguments) => worker::run(*arguments).await?,
        Command::Scavenger(arguments) => return scavenger::run(arguments, printer).await,
        Command::Bridge(arguments) => bridge::run(arguments).await?,
        Command::Reach(arguments) => account::reach(arguments).await?,
        Command::TryConfinement if confinement::is_available() => {}
        Command::TryConfinement => return Ok(Outcome::WorkFailed),
        // `main` runs these with no runtime, so that they start fast and stay small.
        Command::Keeper { .. } | Command::DemoProgram(_) | Command::Simulate(_) => {}
    }
    Ok(Outcome::Success)
}
