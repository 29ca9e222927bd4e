//! A user's folder, and a server on loopback.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gleaner_adapters::System;
use gleaner_workunits::random_hex;
use serde_json::Value;
use tempfile::TempDir;

use super::{Process, Run, files_in, free_ports, note, wait_for, wait_until};

/// Outlasts a stall of a loaded machine, and the silence of a fake worker.
const LEASE_TIME: &str = "--lease-time 30s";
/// Only a program that ignores its signal uses it up.
const GRACE: &str = "10s";

pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        // Short, since Slurm's sockets live in it, and open, since other users' jobs do.
        let mut builder = tempfile::Builder::new();
        builder.prefix("gleaner-test-").permissions(Permissions::from_mode(0o755));
        Self(builder.tempdir_in("/tmp").unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        let text = fs::read_to_string(self.path(name));
        note(|| format!("{name}: {text:?}"));
        text.unwrap_or_default()
    }

    /// A log that is shown if the test fails.
    pub fn log(&self, name: &str) -> File {
        File::options().create(true).append(true).open(self.path(&format!("{name}.log"))).unwrap()
    }

    /// `line` is split at spaces.
    pub fn gleaner(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gleaner"));
        command.args(line.split_whitespace()).current_dir(self.root()).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", self.root()).env("TEST", self.root());
        command
    }

    /// Puts a `sendmail` into `bin`, which adds its arguments and its letter to the file `mail`.
    pub fn install_sendmail(&self) {
        let script = format!("#!/bin/sh\n{{ echo \"$@\"; cat; }} >>{:?}\n", self.path("mail"));
        let script = self.write("script", script);
        Command::new("install").arg("-D").arg(script).arg(self.path("bin/sendmail")).text();
    }

    /// Writes `job.toml`, whose units run `script` in bash with their index as `$1`.
    pub fn job(&self, range: &str, script: &str, more: &str) {
        self.write("program", format!("#!/bin/bash\n{script}\n"));
        let text = format!("command = ['./program', '{{index}}']\nsplit.range = '{range}'\n{more}");
        self.write("job.toml", text);
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let files = self.root().read_dir().into_iter().flatten().flatten().map(|file| file.path());
        for log in files.filter(|path| path.extension().is_some_and(|end| end == "log")) {
            eprintln!("--- {}\n{}", log.display(), fs::read_to_string(&log).unwrap_or_default());
        }
    }
}

pub struct Grid {
    server: Option<Process>,
    pub home: Home,
    pub address: String,
    /// The server's options for them.
    stores: String,
    lease_time: &'static str,
    /// That of the workers and scavengers that are set up from now on.
    pub grace: &'static str,
}

impl Deref for Grid {
    type Target = Home;
    fn deref(&self) -> &Home {
        &self.home
    }
}

impl Grid {
    /// The home's user is logged in as the administrator. Where `tests/run` has named a PostgreSQL
    /// and a bucket, the server uses those.
    pub fn new() -> Self {
        Self::on(Self::new_stores().unwrap_or_default())
    }

    /// A server's options for an empty database and bucket, where `tests/run` has started those.
    pub fn new_stores() -> Option<String> {
        let named = ["GLEANER_TEST_DATABASE", "GLEANER_TEST_BLOBS"].map(std::env::var);
        let [Ok(server), Ok(bucket)] = named else { return None };
        let name = format!("t{}", random_hex(8));
        Command::new("psql")
            .args([&format!("{server}/postgres"), "-c", &format!("CREATE DATABASE {name}")])
            .text();
        Some(format!("--database {server}/{name} --blobs {bucket}/{name}"))
    }

    /// With all its data in its own folder.
    pub fn local() -> Self {
        Self::on(String::new())
    }

    #[track_caller]
    pub fn replica(&self) -> Self {
        assert!(!self.stores.is_empty(), "replicas need PostgreSQL and S3: use tests/run");
        Self::on(self.stores.clone())
    }

    fn on(stores: String) -> Self {
        let address = format!("127.0.0.1:{}", free_ports(1));
        let (home, lease_time) = (Home::new(), LEASE_TIME);
        let mut grid = Self { server: None, home, address, stores, lease_time, grace: GRACE };
        grid.start_server();
        grid.gleaner(&format!("login {} --token-file data/admin.token", grid.url())).text();
        grid
    }

    /// The address of its PostgreSQL.
    pub fn database(&self) -> &str {
        self.stores.split_whitespace().nth(1).unwrap()
    }

    pub fn blob_count(&self) -> usize {
        files_in(&self.path("data/blobs")).iter().filter(|it| !it.ends_with("installation")).count()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn token(&self) -> String {
        self.read("data/admin.token").trim().to_owned()
    }

    pub fn server_mut(&mut self) -> &mut Process {
        self.server.as_mut().unwrap()
    }

    pub fn server(&self) -> &Process {
        self.server.as_ref().unwrap()
    }

    pub fn kill_server(&mut self) {
        self.server = None;
    }

    /// For a test in which leases are to expire. It must bear that any of them may.
    pub fn shorten_leases(&mut self) {
        self.lease_time = "--lease-time 4s";
        self.kill_server();
        self.start_server();
    }

    /// After a restore.
    pub fn confirm_tokens(&self) {
        self.gleaner("token confirm").env("GLEANER_TOKEN", self.token()).text();
    }

    pub fn start_server(&mut self) {
        self.start_server_with("");
    }

    pub fn start_server_with(&mut self, options: &str) {
        let leases = if options.contains("--lease-time") { "" } else { self.lease_time };
        let Self { address, stores, .. } = self;
        let line =
            format!("server --json --data data {leases} --listen {address} {stores} {options}");
        let (mut server, ready) = (self.gleaner(&line), File::create(self.path("ready")).unwrap());
        server.envs(std::env::vars().filter(|(name, _)| name.starts_with("AWS_")));
        // A test may put a `sendmail` there.
        server.env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()));
        self.server = Some(server.stdout(ready).stderr(self.log("server")).start());
        wait_until("the server", || self.read("ready").ends_with('\n'));
    }

    /// Adds the cluster too. Its `state` and `scratch` are in `folder`.
    pub fn write_scavenger_file(&self, name: &str, system: System, folder: &str, settings: &str) {
        let token =
            self.write("cluster.token", self.gleaner(&format!("cluster add {name}")).text());
        fs::set_permissions(token, Permissions::from_mode(0o600)).unwrap();
        let [state, scratch] = ["state", "scratch"]
            .map(|name| self.root().join(folder).join(name).components().collect::<PathBuf>());
        let grace = if settings.contains("grace =") {
            String::new()
        } else {
            format!("grace = '{}'\n", self.grace)
        };
        let file = format!(
            "server = '{}'\ntoken_file = 'cluster.token'\nprojects = ['default']\n\
             scheduler = '{}'\nbudget = 'unlimited'\npoll = '1s'\n{grace}\
             state_dir = {state:?}\nscratch = {scratch:?}\n{settings}",
            self.url(),
            system.name(),
        );
        self.write("scavenger.toml", file);
    }

    pub fn worker_command(&self, cores: u32) -> Command {
        let mut command =
            self.gleaner(&format!("worker --cores {cores} --grace {} --scratch", self.grace));
        command.arg(self.path("scratch")).stdout(Stdio::null()).stderr(self.log("worker"));
        command
    }

    pub fn worker(&self, cores: u32) -> Process {
        self.worker_command(cores).start()
    }

    pub fn submit(&self, range: &str, script: &str, more: &str) -> u64 {
        self.job(range, script, more);
        self.gleaner("submit job.toml --json").json()["id"].as_u64().unwrap()
    }

    pub fn ask(&self, line: &str) -> Value {
        self.gleaner(line).arg("--json").json()
    }

    pub fn units(&self, job: u64, state: &str) -> u64 {
        self.ask(&format!("status {job}"))["units"][state].as_u64().unwrap()
    }

    pub fn rows(&self, job: u64) -> Vec<Value> {
        self.ask(&format!("results {job}")).as_array().unwrap().clone()
    }

    /// With those that a worker fetched ahead or handed back, whose number is a matter of timing.
    pub fn leases(&self, job: u64) -> Vec<Value> {
        self.ask(&format!("logs {job}")).as_array().unwrap().clone()
    }

    /// The leases whose program is known to have started.
    pub fn attempts(&self, job: u64) -> Vec<Value> {
        self.leases(job).into_iter().filter(|it| it["started"] == true).collect()
    }

    pub fn is_over(&self, job: u64) -> bool {
        let units = &self.ask(&format!("status {job}"))["units"];
        units["waiting"] == 0 && units["running"] == 0
    }

    /// Gives the job's rows.
    #[track_caller]
    pub fn finish(&self, job: u64) -> Vec<Value> {
        wait_for("the job to end", || self.is_over(job).then(|| self.rows(job)))
    }

    /// Gives the status code and the whole reply.
    pub fn http(&self, request: &str, header: &str, body: impl AsRef<[u8]>) -> (u16, String) {
        let (mut stream, body) = (TcpStream::connect(&self.address).unwrap(), body.as_ref());
        let length = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        let head = format!("{request} HTTP/1.0\r\n{header}\r\n{length}\r\n\r\n");
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        note(|| format!("{request}: {reply}"));
        (reply[9..12].parse().unwrap(), reply)
    }

    pub fn submit_copies(&self, count: usize, job: &Value) {
        const SENDERS: usize = 16;
        let send = |first| {
            for _ in (first..count).step_by(SENDERS) {
                let (status, answer) = self.api("POST", "jobs", job.to_string());
                assert!(status < 300, "{answer}");
            }
        };
        std::thread::scope(|scope| {
            for first in 0..SENDERS {
                scope.spawn(move || send(first));
            }
        });
    }

    /// As the administrator.
    pub fn api(&self, method: &str, route: &str, body: impl AsRef<[u8]>) -> (u16, Value) {
        let header = format!("Authorization: Bearer {}", self.token());
        let (status, reply) = self.http(&format!("{method} /api/v1/{route}"), &header, body);
        (status, serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap_or_default())
    }
}
