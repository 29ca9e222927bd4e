//! The adapters against recorded output: the project's captures, and `$GLEANER_SAMPLES/samples`.
#![allow(clippy::unwrap_used, clippy::panic, reason = "all of this is a test")]

mod cleo;
mod pbs;
mod suppz;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use gleaner_adapters::command::Commands;
use gleaner_adapters::{Error, Settings, System};
use gleaner_policy::snapshot::{Condition, Obstacle, Queue, Snapshot, WaitingJob};
use proptest::prelude::*;

/// Every command is this script. It prints the file that its name and arguments name, or else the
/// one for its name and first argument.
const COMMAND: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/replay/command");

/// What each command line prints.
#[derive(Debug, Clone)]
struct Recording {
    system: System,
    user: &'static str,
    outputs: BTreeMap<&'static str, Vec<u8>>,
}

fn captures(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures").join(path)
}

fn samples() -> PathBuf {
    PathBuf::from(std::env::var_os("GLEANER_SAMPLES").unwrap()).join("samples")
}

impl Recording {
    fn with(mut self, line: &'static str, output: impl Into<Vec<u8>>) -> Self {
        self.outputs.insert(line, output.into());
        self
    }

    fn without(mut self, line: &str) -> Self {
        self.outputs.remove(line);
        self
    }

    /// The text must be there.
    fn replacing(self, line: &'static str, from: &str, to: &str) -> Self {
        let text = String::from_utf8_lossy(&self.outputs[line]).into_owned();
        assert!(text.contains(from), "{from:?} is not in {line}");
        self.with(line, text.replace(from, to))
    }

    fn settings(&self, folder: &Path) -> Settings {
        let names = [self.system.commands(), self.system.optional_commands()].concat();
        names
            .iter()
            .for_each(|name| std::os::unix::fs::symlink(COMMAND, folder.join(name)).unwrap());
        self.outputs.iter().for_each(|(line, output)| {
            fs::write(folder.join(format!("{line}.out")), output).unwrap()
        });
        let commands =
            Commands::new(names.iter().map(|&name| (name.into(), folder.join(name))).collect());
        let (tag_prefix, user, folder) = ("own".into(), self.user.into(), folder.into());
        Settings { tag_prefix, user, folder, commands, ..Settings::default() }
    }

    fn poll(&self) -> Result<Snapshot, Error> {
        let folder = tempfile::tempdir().unwrap();
        wait(self.system.open(self.settings(folder.path())).poll())
    }

    /// No cut of any output shows more idle nodes or less demand than the whole.
    fn assert_no_cut_misleads(&self) {
        let whole = self.poll().unwrap();
        for (line, output) in &self.outputs {
            let ends = (0..output.len()).filter(|&end| end % 97 == 0 || output[end - 1] == b'\n');
            let ends: Vec<usize> = ends.collect();
            let is_between_records = |end: &&usize| output[..**end].ends_with(b"\n\n");
            for &end in ends.iter().step_by(7).chain(ends.iter().filter(is_between_records)) {
                let Ok(cut) = self.clone().with(line, &output[..end]).poll() else { continue };
                assert!(
                    idle(&cut).iter().all(|node| idle(&whole).contains(node)),
                    "{line} cut at {end}"
                );
                assert!(
                    cut.queue.has_waiting() >= whole.queue.has_waiting(),
                    "{line} cut at {end}"
                );
            }
        }
    }

    /// Some outputs have a stretch overwritten with one of the kinds of text that break parsers.
    fn damaged(self) -> impl Strategy<Value = Self> {
        let text = "-?[0-9]{1,21}|4294967295|\n\n?|\n\t|[=:/,+\\[\\]() -]|\\PC{0,3}";
        let edit = (any::<prop::sample::Index>(), any::<prop::sample::Index>(), 0..6usize, text);
        prop::collection::vec(edit, 1..40).prop_map(move |edits| {
            let mut damaged = self.clone();
            for (which, place, length, text) in edits {
                let output =
                    damaged.outputs.values_mut().nth(which.index(self.outputs.len())).unwrap();
                // Numbers are where the arithmetic is.
                let start = (place.index(output.len() + 1)..output.len())
                    .find(|&at| output[at].is_ascii_digit());
                let start = start.unwrap_or(output.len());
                output.splice(start..output.len().min(start + length), text.bytes());
            }
            damaged
        })
    }

    /// The policy relies on this, and a login node on the bound on memory.
    fn assert_sound_or_refused(&self) {
        let mut polled = None;
        let peak = allocation_counter::measure(|| polled = self.poll().ok()).bytes_max;
        let input: usize = self.outputs.values().map(Vec::len).sum();
        assert!(peak as usize <= (1 << 20) + 100 * input, "{peak} bytes for an input of {input}");
        let Some(Snapshot { nodes, pools, partitions, placeholders, queue, .. }) = polled else {
            return;
        };
        let mut named: Vec<usize> = pools.concat();
        named.extend(placeholders.into_iter().flat_map(|own| own.nodes));
        if let Queue::Listed { running, waiting } = queue {
            named.extend(running.into_iter().flat_map(|job| job.shares).map(|share| share.0));
            assert!(waiting.iter().flat_map(|job| &job.pools).all(|&pool| pool < pools.len()));
            named.extend(waiting.into_iter().flat_map(|job| job.required));
        }
        assert!(named.iter().all(|&node| node < nodes.len()));
        assert!(partitions.iter().all(|partition| partition.pool < pools.len()));
        assert!(nodes.iter().all(|node| node.used.cores <= node.capacity.cores));
    }
}

fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn idle(snapshot: &Snapshot) -> Vec<&str> {
    let started = snapshot
        .placeholders
        .iter()
        .filter(|own| own.state != gleaner_policy::snapshot::PlaceholderState::Waiting);
    let ours: Vec<usize> = started.flat_map(|own| own.nodes.clone()).collect();
    let nodes = snapshot.nodes.iter().enumerate();
    let idle = nodes.filter(|(id, node)| {
        node.used.cores == 0 && node.condition == Condition::Up && !ours.contains(id)
    });
    idle.map(|(_, node)| node.name.as_str()).collect()
}

/// The jobs that a yield could help.
fn demand(snapshot: &Snapshot) -> Vec<&WaitingJob> {
    let Queue::Listed { waiting, .. } = &snapshot.queue else { panic!("{:?}", snapshot.queue) };
    waiting.iter().filter(|job| job.obstacle != Obstacle::Other).collect()
}
