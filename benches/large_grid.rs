//! The largest grid that one server keeps up with. Simulated nodes and scavengers speak the real protocol
//! as often as real ones would.
//!
//! `GLEANER_CORES` lists the sizes to try. Each kind of work stops at the first that is too much.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gleaner_protocol::cluster::{ClusterReport, PlaceholderPhase, Profile};
use gleaner_protocol::work::{Event, LeaseRequest, Offer, Report, Save};
use gleaner_transport::client::{BlobSource, Client};
use gleaner_workunits::files::SmallFile;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{AttemptId, Digest, Name, Resources, Span, StoredFile, WorkerId};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rand::random_range;
use support::{FakeWorker, Grid, Run};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

const SIZES: &str = "32000 64000 96000 128000 256000 512000 1024000";
const NODE_CORES: u32 = 128;
const PLACEHOLDER_NODES: u32 = 4;
const CLUSTER_NODES: u32 = 1000;
/// These three are the defaults.
const HEARTBEAT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_secs(5);
const PLACEHOLDER_SECONDS: f64 = 1800.0;
const CHECKPOINT_BYTES: usize = 64 << 10;
/// Longer than a lease lasts.
const WATCHED: Duration = Duration::from_secs(70);

#[derive(Clone, Copy)]
struct Work {
    name: &'static str,
    unit_seconds: f64,
    /// Infinite for units that do not save.
    copy_every_seconds: f64,
}

const KINDS: [Work; 2] = [
    Work { name: "10 min, no checkpoints", unit_seconds: 600.0, copy_every_seconds: f64::INFINITY },
    Work { name: "1 h, saved every 5 min", unit_seconds: 3600.0, copy_every_seconds: 300.0 },
];

/// Seconds from when a request was due until its answer.
#[derive(Default)]
struct Delays {
    leases: Vec<f64>,
    heartbeats: Vec<f64>,
    checkpoints: Vec<f64>,
    polls: Vec<f64>,
    lost_leases: usize,
}

struct Scene {
    work: Work,
    /// Each checkpoint is a stretch of it.
    noise: (PathBuf, Vec<u8>),
    delays: Mutex<Delays>,
}

impl Scene {
    fn note(&self, list: fn(&mut Delays) -> &mut Vec<f64>, due: Instant) {
        list(&mut self.delays.lock().unwrap()).push(due.elapsed().as_secs_f64());
    }
}

struct Node {
    worker: FakeWorker,
    scene: Arc<Scene>,
    /// With the number of its checkpoints.
    units: Vec<(AttemptId, u32)>,
}

impl Node {
    fn holding(&self) -> Vec<AttemptId> {
        self.units.iter().map(|unit| unit.0).collect()
    }

    async fn fill_up(&mut self) {
        self.worker.sequence += 1;
        let cores = |cores| Resources { cores, ..Resources::default() };
        let free = cores(NODE_CORES - self.units.len() as u32);
        let request = LeaseRequest {
            sender: self.worker.sender.clone(),
            sequence: self.worker.sequence,
            holding: self.holding(),
            offer: Offer { capacity: cores(NODE_CORES), free, ..Offer::default() },
            wait: Span::ZERO,
        };
        let batches = self.worker.client.lease(&request).await.unwrap_or_default().batches;
        self.units.extend(batches.iter().flat_map(|it| &it.leases).map(|it| (it.attempt, 0)));
    }

    async fn report(&self, events: Vec<Event>, farewell: bool) {
        let (sender, holding) = (self.worker.sender.clone(), self.holding());
        let report = Report { sender, events, holding, farewell, peeks: Vec::new() };
        let receipt = self.worker.client.report(&report).await;
        let lost = receipt.map_or(self.units.len(), |receipt| receipt.revoked.len());
        self.scene.delays.lock().unwrap().lost_leases += lost;
    }

    async fn save(&mut self, slot: usize) -> Event {
        let (path, noise) = &self.scene.noise;
        let offset = random_range(..noise.len() - CHECKPOINT_BYTES);
        let (sha256, size) =
            (Digest::of(&noise[offset..][..CHECKPOINT_BYTES]), CHECKPOINT_BYTES as u64);
        let blob = BlobSource { digest: sha256, size, path: path.clone(), offset: offset as u64 };
        let _ = self.worker.client.upload(&blob).await;
        let file = StoredFile { path: "state".parse().unwrap(), sha256, size, executable: false };
        let (attempt, saves) = &mut self.units[slot];
        *saves += 1;
        let save =
            Save { sequence: *saves, time: Span::from_secs(300), contents: vec![file].into() };
        Event { save: Some(save), ..Event::started(*attempt) }
    }

    async fn finish(&mut self, slot: usize) {
        let (attempt, _) = self.units.swap_remove(slot);
        let content = attempt.to_string().repeat(10).into_bytes();
        let (sha256, size) = (Digest::of(&content), content.len() as u64);
        let outputs =
            vec![StoredFile { path: "out".parse().unwrap(), sha256, size, executable: false }];
        let ended = FakeWorker::end_of(attempt, Ending::Finished { outputs }, Span::from_secs(600));
        self.report(vec![Event { small_outputs: vec![SmallFile(content)], ..ended }], false).await;
    }

    /// Its placeholder ends, and another takes its place.
    async fn leave(&mut self) {
        let mut events = Vec::new();
        for slot in 0..self.units.len() {
            let ended =
                FakeWorker::end_of(self.units[slot].0, Ending::Yielded, Span::from_secs(300));
            let saves = self.scene.work.copy_every_seconds.is_finite();
            events.push(Event {
                save: if saves { self.save(slot).await.save } else { None },
                ..ended
            });
        }
        self.units.clear();
        self.report(events, true).await;
        self.worker.sender.worker = WorkerId::random();
    }

    /// Until the grid is complete it only keeps its leases.
    async fn run(mut self, watch: tokio::sync::watch::Receiver<Option<Instant>>) {
        let Work { unit_seconds, copy_every_seconds, .. } = self.scene.work;
        let [results, saves] =
            [unit_seconds, copy_every_seconds].map(|it| f64::from(NODE_CORES) / it);
        let rate = results + saves + 1.0 / PLACEHOLDER_SECONDS;
        let pause = || Duration::from_secs_f64(-random_range(f64::MIN_POSITIVE..1.0).ln() / rate);
        let mut due = loop {
            sleep(HEARTBEAT.mul_f64(random_range(1.0..3.0))).await;
            self.report(Vec::new(), false).await;
            if watch.borrow().is_some() {
                break Instant::now() + pause();
            }
        };
        let end = watch.borrow().unwrap();
        while Instant::now() < end {
            let heartbeat = Instant::now() + HEARTBEAT;
            sleep_until(due.min(heartbeat)).await;
            if heartbeat < due {
                self.report(Vec::new(), false).await;
                self.scene.note(|it| &mut it.heartbeats, heartbeat);
                continue;
            }
            let (draw, slot) = (random_range(0.0..rate), random_range(..self.units.len().max(1)));
            if draw < saves && !self.units.is_empty() {
                let event = self.save(slot).await;
                self.report(vec![event], false).await;
                self.scene.note(|it| &mut it.checkpoints, due);
                due += pause();
                continue;
            } else if draw < saves + results && !self.units.is_empty() {
                self.finish(slot).await;
            } else {
                self.leave().await;
                due = Instant::now();
            }
            let (asked, before) = (Instant::now(), self.units.len());
            self.fill_up().await;
            self.scene.note(|it| &mut it.leases, asked);
            // A real worker says that its programs have started.
            self.report(
                self.units[before..].iter().map(|it| Event::started(it.0)).collect(),
                false,
            )
            .await;
            due += pause();
        }
    }
}

fn tag(node: u32) -> Name {
    format!("p{}", node / PLACEHOLDER_NODES).parse().unwrap()
}

async fn scavenge(client: Client, nodes: std::ops::Range<u32>, scene: Arc<Scene>, end: Instant) {
    let placeholders = nodes.map(|node| (tag(node), PlaceholderPhase::Live)).collect();
    let (projects, profile) = (vec![Name::default_project()], Profile::default());
    let report = ClusterReport { projects, profile, placeholders };
    sleep(POLL.mul_f64(random_range(0.0..1.0))).await;
    while Instant::now() < end {
        let asked = Instant::now();
        let _ = client.demand(&report).await;
        scene.note(|it| &mut it.polls, asked);
        sleep_until(asked + POLL).await;
    }
}

fn percentile_99(delays: &mut [f64]) -> f64 {
    delays.sort_by(f64::total_cmp);
    delays.get(delays.len() * 99 / 100).copied().unwrap_or(0.0)
}

/// Says whether the server kept up.
async fn try_out(work: Work, cores: u32) -> bool {
    let mut grid = Grid::local();
    grid.kill_server();
    grid.start_server_with("--lease-time 60s");
    let saves =
        if work.copy_every_seconds.is_finite() { "checkpoint.files = ['state']" } else { "" };
    grid.submit("1-100000000", "", &format!("outputs = ['out']\n{saves}"));
    let noise = Vec::from_iter((0..16 << 20).map(|_| rand::random::<u8>()));
    let noise = (grid.write("noise", &noise), noise);
    let scene = Arc::new(Scene { work, noise, delays: Mutex::default() });

    let (mut all, mut clusters, end) =
        (JoinSet::new(), Vec::new(), tokio::sync::watch::Sender::new(None));
    for first in (0..cores / NODE_CORES).step_by(CLUSTER_NODES as usize) {
        let token = grid.gleaner(&format!("cluster add c{first}")).text();
        let nodes = first..(first + CLUSTER_NODES).min(cores / NODE_CORES);
        for number in nodes.clone() {
            let mut worker = FakeWorker::at(&grid.url(), &token).await;
            (worker.sender.node, worker.sender.placeholder) =
                (format!("n{number}"), Some(tag(number)));
            let mut node = Node { worker, scene: scene.clone(), units: Vec::new() };
            node.fill_up().await;
            all.spawn(node.run(end.subscribe()));
        }
        clusters.push((FakeWorker::at(&grid.url(), &token).await.client, nodes));
    }
    let (began, busy_before) = (Instant::now(), grid.server().processor_seconds()[0]);
    end.send_replace(Some(began + WATCHED));
    for (client, nodes) in clusters {
        all.spawn(scavenge(client, nodes, scene.clone(), began + WATCHED));
    }
    all.join_all().await;

    let load = (grid.server().processor_seconds()[0] - busy_before) / began.elapsed().as_secs_f64();
    let Delays { mut leases, mut heartbeats, mut checkpoints, mut polls, lost_leases } =
        std::mem::take(&mut *scene.delays.lock().unwrap());
    let lost = lost_leases + grid.read("server.log").matches("fell silent").count();
    let [lease, heartbeat, checkpoint, poll] =
        [&mut leases, &mut heartbeats, &mut checkpoints, &mut polls].map(|it| percentile_99(it));
    println!(
        "{:24} {cores:8} {lost:5} {lease:6.3} {heartbeat:9.3} {checkpoint:10.3} {poll:6.3} {load:6.2} {:5.0}",
        work.name,
        grid.server().peak_mebibytes()
    );
    lost == 0 && lease < 1.0
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    println!("Seconds at the 99th percentile, and the server's load in cores and its peak in MiB.");
    println!("{:24}    cores  lost  lease heartbeat checkpoint   poll   load  peak", "units");
    let sizes = std::env::var("GLEANER_CORES").unwrap_or(SIZES.into());
    for work in KINDS {
        for cores in sizes.split_whitespace() {
            if !try_out(work, cores.parse().unwrap()).await {
                break;
            }
        }
    }
}
