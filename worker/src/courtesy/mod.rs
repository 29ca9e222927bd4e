//! Watches what the owner of a machine does with it, for a worker that may use only what is left.

mod rule;

use std::convert::Infallible;
use std::time::{Duration, Instant};
use std::{fs, io};

use gleaner_transport::blocking;
use gleaner_workunits::times::Times;
use nix::errno::Errno;
use nix::libc;
use nix::unistd::getpid;
use tokio::sync::watch;

pub use self::rule::Stance;
use self::rule::{Memory, Reading};
use crate::keeper::Family;

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Manners {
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
    let own = Family::scan().clock_ticks(getpid()) as f64;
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

pub async fn watch(manners: Manners, stance: watch::Sender<Stance>) -> Infallible {
    let (began, mut memory, mut earlier) = (Instant::now(), Memory::default(), None::<Ticks>);
    loop {
        let (ticks, free) = blocking(|| Ok((ticks(), free_percent()))).await.unwrap_or_default();
        if let Some((now, then)) = ticks.zip(earlier).filter(|(now, then)| now.all > then.all) {
            let time = chrono::Local::now().naive_local();
            let reading = Reading {
                busy_percent: (100.0 * (now.others - then.others) / (now.all - then.all))
                    .min(100.0),
                free_percent: free.unwrap_or(100.0),
                is_in_a_window: manners.windows.is_empty()
                    || manners.windows.iter().any(|window| window.include(time)),
            };
            let new = memory.decide(&manners, reading, began.elapsed());
            if stance.send_if_modified(|old| std::mem::replace(old, new) != new) {
                match new {
                    Stance::Work => tracing::info!("the machine is idle, so units run"),
                    Stance::Pause(why) => tracing::info!("pausing: {why}"),
                    Stance::Vacate(why) => tracing::info!("holding no units: {why}"),
                }
            }
        }
        earlier = ticks;
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Waits until the stance is another. Safe to drop before then.
pub async fn change(stances: &watch::Sender<Stance>, from: Stance) -> Stance {
    // The sender is borrowed, so the channel stays open.
    stances.subscribe().wait_for(|stance| *stance != from).await.map_or(from, |stance| *stance)
}
