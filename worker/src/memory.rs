//! How much memory a unit uses. An ordinary account has no cgroups, and a limit on address space
//! would break programs that only reserve it, so the worker looks.

use std::fs;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gleaner_workunits::Size;
use gleaner_workunits::job::Needs;
use gleaner_workunits::lifecycle::Ending;
use nix::unistd::Pid;
use procfs::process::Process;

use crate::allocation::Allocation;
use crate::keeper::ProcessTree;
use crate::lock;

pub const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy)]
pub enum Limit {
    Declared(Size),
    /// On a shared node, for a unit that declares none. It may use more than the `share` of its cores
    /// while all units together keep within the `whole` of the placeholder's memory.
    Shared {
        share: Size,
        whole: Size,
    },
}

impl Limit {
    pub fn new(needs: &Needs, allocation: &Allocation) -> Self {
        let (whole, cores) = (allocation.memory, u64::from(allocation.cores.max(1)));
        let share = Size((whole.0 / cores).saturating_mul(needs.cores.into()));
        needs.memory.map_or(Self::Shared { share, whole }, Self::Declared)
    }

    pub fn ending(self, Size(used): Size) -> Ending {
        let used = Size::mebibytes(used.div_ceil(1 << 20));
        match self {
            Self::Declared(limit) => Ending::Failed {
                reason: format!("it used {used} of memory, over its `needs.memory` of {limit}"),
            },
            Self::Shared { whole, .. } => Ending::NodeFault {
                reason: format!(
                    "it used {used} of memory, and all units have only {whole} of this shared node; set `needs.memory`"
                ),
            },
        }
    }
}

/// One scan of `/proc` serves every slot.
#[derive(Debug, Default)]
pub struct MemoryMonitor(Mutex<Option<(ProcessTree, Instant)>>);

impl MemoryMonitor {
    /// What the processes below `keeper` use, if that is over `limit`. It blocks.
    pub fn excess(&self, keeper: Pid, limit: Limit) -> Option<Size> {
        match limit {
            Limit::Declared(limit) => over(&self.below(keeper), limit),
            Limit::Shared { share, whole } => over(&self.below(keeper), share)
                .filter(|_| over(&self.below(Pid::this()), whole).is_some()),
        }
    }

    /// The same, if several processes together use clearly more than `peak`. The kernel keeps the
    /// peak of a single one.
    pub fn new_peak(&self, keeper: Pid, Size(peak): Size) -> Option<Size> {
        over(&Some(self.below(keeper)).filter(|tree| tree.len() > 1)?, Size(peak + peak / 20))
    }

    fn below(&self, keeper: Pid) -> Vec<Pid> {
        let mut latest = lock(&self.0);
        latest.take_if(|(_, taken)| taken.elapsed() > LOOK_EVERY);
        latest.get_or_insert_with(|| (ProcessTree::scan(), Instant::now())).0.below(keeper)
    }
}

fn over(tree: &[Pid], limit: Size) -> Option<Size> {
    let over = |measure: fn(Pid) -> Option<u64>| {
        Some(Size(tree.iter().copied().filter_map(measure).sum())).filter(|&used| used > limit)
    };
    // The quick measure counts pages that a fork shares once for each process.
    over(resident).and_then(|_| over(|pid| proportional(pid).or_else(|| resident(pid))))
}

/// Less the pages of mapped files, which the system can drop.
fn resident(pid: Pid) -> Option<u64> {
    let pages = Process::new(pid.as_raw()).ok()?.statm().ok()?;
    Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
}

/// Old kernels give only the sum with mapped files, and only mapping by mapping.
fn proportional(pid: Pid) -> Option<u64> {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
    let maps = read("smaps_rollup").or_else(|| read("smaps"))?;
    let key = if maps.contains("\nPss_Anon:") { "Pss_Anon:" } else { "Pss:" };
    let kib =
        |line: &str| line.strip_prefix(key)?.trim_end_matches("kB").trim().parse::<u64>().ok();
    Some(resident(pid)?.min(maps.lines().filter_map(kib).sum::<u64>() << 10))
}
