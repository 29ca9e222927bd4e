//! Watches what the owner of a machine does with it, for a worker that may use only what is left.

mod rule;

use std::convert::Infallible;
use std::time::{Duration, Instant};
use std::{fs, io};

use gleaner_transport::blocking;
use gleaner_workunits::times::Times;
use nix::errno::Errno;
use nix::libc;
use nix::unistd::{Pid, getpid};
use tokio::sync::watch;

pub use self::rule::RunMode;
use self::rule::{History, Reading};
use crate::keeper::ProcessTree;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const LONGEST_EXTRA_GRACE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub struct IdleSettings {
    /// In percent of all processors.
    pub busy_above: u8,
    /// In percent of all memory.
    pub free_below: u8,
    pub resume_after: Duration,
    /// With none, any time will do.
    pub windows: Vec<Times>,
}

/// Puts this thread, and all that it starts, last in line for the processor and the disk, and first
/// for the kernel's killer when memory runs out.
#[expect(unsafe_code, reason = "no safe wrapper has these calls")]
pub fn take_lowest_priority() -> io::Result<()> {
    const IOPRIO_WHO_PROCESS: libc::c_int = 1;
    const IOPRIO_IDLE: libc::c_int = 3 << 13;
    // SAFETY: the calls take numbers, and one reference to plain data that outlives it.
    unsafe {
        Errno::result(libc::setpriority(libc::PRIO_PROCESS, 0, 19))?;
        // A container may forbid these two.
        libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed());
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_IDLE);
    }
    fs::write("/proc/self/oom_score_adj", "1000")
}

/// At the lowest priority a program may get no turn in which to save, so its grace is counted in
/// processor time for as long as it is busy.
#[derive(Debug, Clone, Copy)]
pub struct ExtraGrace {
    keeper: Pid,
    used_up_at_ticks: u64,
    until: Instant,
}

impl ExtraGrace {
    /// It blocks, as does `lasts`.
    pub fn begin(keeper: Pid, grace: Duration) -> Self {
        let ticks = grace.as_secs_f64() * procfs::ticks_per_second() as f64;
        let used_up_at_ticks = ProcessTree::scan().clock_ticks(keeper) + ticks as u64;
        Self { keeper, used_up_at_ticks, until: Instant::now() + grace + LONGEST_EXTRA_GRACE }
    }

    pub fn lasts(&self) -> bool {
        let tree = ProcessTree::scan();
        Instant::now() < self.until
            && tree.is_busy(self.keeper)
            && tree.clock_ticks(self.keeper) < self.used_up_at_ticks
    }
}

/// Clock ticks since the machine started.
#[derive(Debug, Clone, Copy)]
struct Ticks {
    all: f64,
    /// Those that went to other programs.
    others: f64,
}

fn numbers(text: &str) -> impl Iterator<Item = f64> {
    text.split_whitespace().map(|word| word.parse().unwrap_or_default())
}

fn ticks() -> Option<Ticks> {
    let own = ProcessTree::scan().clock_ticks(getpid()) as f64;
    let stat = fs::read_to_string("/proc/stat").ok()?;
    let times = Vec::from_iter(numbers(stat.lines().next()?).skip(1).take(8));
    let &[user, nice, system, ..] = &times[..] else { return None };
    Some(Ticks { all: times.iter().sum(), others: user + nice + system - own })
}

fn free_percent() -> Option<f64> {
    let memory = fs::read_to_string("/proc/meminfo").ok()?;
    let amount = |name| numbers(memory.lines().find_map(|line| line.strip_prefix(name))?).next();
    Some(100.0 * amount("MemAvailable:")? / amount("MemTotal:")?)
}

pub async fn watch(idle_settings: IdleSettings, mode: watch::Sender<RunMode>) -> Infallible {
    let (began, mut history, mut earlier) = (Instant::now(), History::default(), None::<Ticks>);
    loop {
        let (ticks, free) = blocking(|| Ok((ticks(), free_percent()))).await.unwrap_or_default();
        if let Some((now, then)) = ticks.zip(earlier).filter(|(now, then)| now.all > then.all) {
            let time = chrono::Local::now().naive_local();
            let reading = Reading {
                busy_percent: (100.0 * (now.others - then.others) / (now.all - then.all))
                    .min(100.0),
                free_percent: free.unwrap_or(100.0),
                is_in_a_window: idle_settings.windows.is_empty()
                    || idle_settings.windows.iter().any(|window| window.include(time)),
            };
            let new = history.decide(&idle_settings, reading, began.elapsed());
            if mode.send_if_modified(|old| std::mem::replace(old, new) != new) {
                match new {
                    RunMode::Work => tracing::info!("the machine is idle, so units run"),
                    RunMode::Pause(why) => tracing::info!("pausing: {why}"),
                    RunMode::Vacate(why) => tracing::info!("holding no units: {why}"),
                }
            }
        }
        earlier = ticks;
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Waits until the mode is another. Safe to drop before then.
pub async fn change(modes: &watch::Sender<RunMode>, from: RunMode) -> RunMode {
    // The sender is borrowed, so the channel stays open.
    modes.subscribe().wait_for(|mode| *mode != from).await.map_or(from, |mode| *mode)
}
