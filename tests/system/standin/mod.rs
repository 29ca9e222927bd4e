//! Commands that stand in for a batch system, with the model cluster behind them.

mod cleo;
mod likeness;
mod pbs;
mod suppz;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gleaner_adapters::System;
use gleaner_simulator::live::{Job, JobRequest, LiveCluster, Payload, Signal};

use crate::support::{Grid, Run, Site, note};

const COMMAND: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/standin/command");
const CORES: u32 = 2;

#[derive(Debug, Clone, Copy)]
pub struct Kind {
    pub system: System,
    pub hides_jobs: bool,
    /// Maui's `showq`, or SUPPZ's `mqinfo`.
    pub has_helper: bool,
}

pub struct Model {
    kind: Kind,
    cluster: LiveCluster,
    user: String,
}

pub struct Call {
    folder: PathBuf,
    input: String,
    /// The command's name comes first.
    words: Vec<String>,
}

/// An exit status, and what is printed.
type Answer = (i32, Vec<u8>);

impl Call {
    fn line(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).collect()
    }

    /// The values of an option.
    fn all(&self, option: &str) -> impl Iterator<Item = &str> {
        self.words.windows(2).filter(move |pair| pair[0] == option).map(|pair| pair[1].as_str())
    }

    fn number(&self, option: &str) -> u32 {
        self.all(option).last().unwrap().parse().unwrap()
    }
}

impl Model {
    fn answer(&self, call: &Call) -> Answer {
        match self.kind.system {
            System::Pbs | System::Torque => pbs::answer(self, call),
            System::Cleo => cleo::answer(self, call),
            System::Suppz => suppz::answer(self, call),
            System::Slurm => panic!("Slurm is real"),
        }
    }

    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let mut words =
            BufReader::new(&stream).split(0).map(|word| String::from_utf8(word.ok()?).ok());
        let count: usize = words.next()??.parse().ok()?;
        let (folder, input) = (words.next()??.into(), words.next()??);
        let words = words.take(count - 2).collect::<Option<_>>()?;
        let (status, output) = self.answer(&Call { folder, input, words });
        stream.write_all(&[format!("{status}\n").as_bytes(), &output].concat()).ok()
    }

    /// Until the test drops it.
    fn run(model: &Weak<Self>, listener: &TcpListener) {
        listener.set_nonblocking(true).unwrap();
        while let Some(model) = model.upgrade() {
            model.cluster.cycle().unwrap();
            match listener.accept() {
                Ok((stream, _)) => drop(model.serve(stream)),
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}

pub struct Standin {
    grid: Grid,
    model: Arc<Model>,
}

impl Deref for Standin {
    type Target = Grid;
    fn deref(&self) -> &Grid {
        &self.grid
    }
}

impl DerefMut for Standin {
    fn deref_mut(&mut self) -> &mut Grid {
        &mut self.grid
    }
}

impl Standin {
    pub fn new(kind: Kind, nodes: usize, settings: &str) -> Self {
        let (grid, listener) = (Grid::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        grid.write("bin/port", listener.local_addr().unwrap().port().to_string());
        let helpers = kind.system.optional_commands().iter().filter(|_| kind.has_helper);
        for name in kind.system.commands().iter().chain(helpers) {
            std::os::unix::fs::symlink(COMMAND, grid.path("bin").join(name)).unwrap();
        }
        let user = Command::new("id").arg("-un").text().trim().to_owned();
        let model = Arc::new(Model { kind, cluster: LiveCluster::new(nodes, CORES, &[]), user });
        let running = Arc::downgrade(&model);
        std::thread::spawn(move || Model::run(&running, &listener));
        grid.write_scavenger_file("alpha", kind.system, ".", settings);
        Self { grid, model }
    }

    pub fn pbs(nodes: usize, settings: &str) -> Self {
        Self::new(
            Kind { system: System::Pbs, hides_jobs: false, has_helper: true },
            nodes,
            settings,
        )
    }

    fn jobs(&self) -> Vec<Job> {
        let jobs = self.model.cluster.jobs();
        let line = |Job { id, request, nodes, is_cancelled, .. }: &Job| {
            let cancelled = if *is_cancelled { ", cancelled" } else { "" };
            format!("\n{id} of {} on {nodes:?}{cancelled}", request.user)
        };
        note(|| format!("the cluster's jobs:{}", String::from_iter(jobs.iter().map(line))));
        jobs
    }
}

impl Site for Standin {
    fn system(&self) -> System {
        self.model.kind.system
    }

    fn lists_jobs(&self) -> bool {
        !self.model.kind.hides_jobs || self.model.kind.has_helper
    }

    fn folder(&self) -> PathBuf {
        self.root().to_owned()
    }

    fn as_user(&self, line: &str) -> Command {
        let mut command = self.gleaner(line);
        command.env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()));
        command
    }

    fn command_path(&self, name: &str) -> PathBuf {
        self.path("bin").join(name)
    }

    fn owner_submits(&self, nodes: usize, is_held: bool) -> String {
        let time = Duration::from_secs(3600);
        let request = JobRequest::new("owner", nodes, time, Payload::Occupy(time));
        self.model.cluster.submit(JobRequest { is_held, ..request }).to_string()
    }

    fn runs(&self, job: &str) -> bool {
        self.jobs().iter().any(|it| it.id.to_string() == job && it.has_started())
    }

    fn owner_cancels(&self, job: &str) {
        self.model.cluster.cancel(job.parse().unwrap(), Signal::SIGKILL);
    }

    fn own_jobs(&self) -> Vec<String> {
        let own = self.jobs().into_iter().filter(|job| job.request.user == self.model.user);
        own.map(|job| job.id.to_string()).collect()
    }
}

fn bash(call: &Call, args: &[&str], nodes: usize, copies: u32) -> Payload {
    let args = args.iter().map(|&arg| arg.to_owned()).collect();
    Payload::Bash { args, folder: call.folder.clone(), nodes, copies }
}

fn printed(text: impl Into<String>) -> Answer {
    (0, text.into().into_bytes())
}
