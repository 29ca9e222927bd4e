//! Finds what this worker may use: no more than its batch job, affinity mask and cgroup allow.

use std::fs;
use std::path::Path;

use gleaner_workunits::{Resources, Size};
use nix::unistd::{SysconfVar, sysconf};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allocation {
    pub cores: u32,
    pub memory: Size,
    pub gpus: Vec<Gpu>,
}

/// By its name in `CUDA_VISIBLE_DEVICES`, or in `ROCR_VISIBLE_DEVICES`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Gpu {
    Nvidia(String),
    Amd(String),
}

/// The variables that show a program these GPUs and no others.
pub(crate) fn showing(gpus: &[Gpu]) -> [(&'static str, String); 2] {
    let (mut cuda, mut rocr) = (Vec::new(), Vec::new());
    for gpu in gpus {
        match gpu {
            Gpu::Nvidia(name) => cuda.push(name.clone()),
            // HIP reads CUDA's variable too, as places in ROCr's list.
            Gpu::Amd(name) => {
                cuda.push(rocr.len().to_string());
                rocr.push(name.clone());
            }
        }
    }
    [(CUDA, cuda.join(",")), (ROCR, rocr.join(","))]
}

/// What the kernel says.
#[derive(Debug, Clone, Copy)]
struct Machine {
    online_cores: u32,
    /// Within the affinity mask and the cgroup's quota.
    usable_cores: u32,
    memory: Size,
    nvidia_gpus: usize,
    has_amd_gpus: bool,
}

impl Allocation {
    pub fn detect() -> Self {
        Self::within(Machine::detect(), &|name| std::env::var(name).ok())
    }

    pub fn resources(&self) -> Resources {
        let gpus = u32::try_from(self.gpus.len()).unwrap_or(u32::MAX);
        Resources { cores: self.cores, memory: self.memory, gpus }
    }

    fn within(machine: Machine, variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let number = |name: &str| variable(name)?.parse::<u32>().ok().filter(|&number| number > 0);
        let confined = machine.usable_cores < machine.online_cores;
        let cores =
            match ["SLURM_CPUS_ON_NODE", "NCPUS", "PBS_NUM_PPN"].into_iter().find_map(number) {
                Some(granted) if confined => granted.min(machine.usable_cores),
                granted => granted.unwrap_or(machine.usable_cores),
            };
        let per_core = number("SLURM_MEM_PER_CPU").map(|each| each.saturating_mul(cores));
        let granted =
            number("SLURM_MEM_PER_NODE").or(per_core).map(|mib| Size::mebibytes(mib.into()));
        // Unless it is told the make, Slurm sets both variables.
        let is_amd = machine.has_amd_gpus && machine.nvidia_gpus == 0;
        let gpus = match (variable(CUDA), variable(ROCR)) {
            (cuda, Some(list)) if cuda.is_none() || is_amd => visible_gpus(&list, Gpu::Amd),
            (Some(list), _) => visible_gpus(&list, Gpu::Nvidia),
            (None, _) if is_batch_job(variable) => Vec::new(),
            (None, _) => (0..machine.nvidia_gpus).map(|gpu| Gpu::Nvidia(gpu.to_string())).collect(),
        };
        Self { cores, memory: granted.unwrap_or(machine.memory).min(machine.memory), gpus }
    }
}

pub fn in_batch_job() -> bool {
    is_batch_job(&|name| std::env::var(name).ok())
}

fn is_batch_job(variable: &dyn Fn(&str) -> Option<String>) -> bool {
    ["SLURM_JOB_ID", "PBS_JOBID", "CLEO_JOBID"].into_iter().any(|name| variable(name).is_some())
}

/// CUDA stops at the first entry that names no device, such as `-1` or `NoDevFiles`.
fn visible_gpus(list: &str, make: fn(String) -> Gpu) -> Vec<Gpu> {
    let names_device = |entry: &&str| {
        entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    list.split(',').map(str::trim).take_while(names_device).map(str::to_owned).map(make).collect()
}

impl Machine {
    fn detect() -> Self {
        let system =
            |name| sysconf(name).ok().flatten().and_then(|value| u64::try_from(value).ok());
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let usable_cores = u32::try_from(usable).unwrap_or(u32::MAX);
        let online = system(SysconfVar::_NPROCESSORS_ONLN).and_then(|cores| cores.try_into().ok());
        let pages = system(SysconfVar::_PHYS_PAGES).zip(system(SysconfVar::PAGE_SIZE));
        let installed = pages.map_or(0, |(count, size)| count.saturating_mul(size));
        let own_groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let limit = cgroup_memory(Path::new("/sys/fs/cgroup"), &own_groups).unwrap_or(u64::MAX);
        Self {
            online_cores: online.unwrap_or(usable_cores),
            usable_cores,
            memory: Size::mebibytes(installed.min(limit) >> 20),
            nvidia_gpus: fs::read_dir("/proc/driver/nvidia/gpus").map_or(0, Iterator::count),
            has_amd_gpus: Path::new("/dev/kfd").exists(),
        }
    }
}

/// The lowest limit on this process's cgroups and those above them, in version 1 or 2.
fn cgroup_memory(mount: &Path, own_groups: &str) -> Option<u64> {
    let limits = own_groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (tree, file) = match controllers {
            "" => ("", "memory.max"),
            "memory" => ("memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(mount.join(tree).join(group).join(file)).ok();
        Path::new(group).ancestors().filter_map(|group| read(group)?.trim().parse().ok()).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocation(usable_cores: u32, variables: &[(&str, &str)]) -> (u32, u64, String) {
        let (memory, has_amd_gpus) = (Size::mebibytes(9000), false);
        let machine =
            Machine { online_cores: 64, usable_cores, memory, nvidia_gpus: 2, has_amd_gpus };
        let variable = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        let allocation = Allocation::within(machine, &variable);
        let [(_, cuda), (_, rocr)] = showing(&allocation.gpus);
        (allocation.cores, allocation.memory.0 >> 20, format!("{cuda} {rocr}").trim().to_owned())
    }

    #[test]
    fn a_worker_by_itself_has_the_machine() {
        assert_eq!(allocation(64, &[]), (64, 9000, "0,1".into()));
        assert_eq!(allocation(3, &[("CUDA_VISIBLE_DEVICES", "-1")]), (3, 9000, String::new()));
    }

    #[test]
    fn a_batch_job_has_only_what_it_was_granted() {
        let job =
            [("SLURM_JOB_ID", "7"), ("SLURM_CPUS_ON_NODE", "8"), ("SLURM_MEM_PER_CPU", "100")];
        assert_eq!(allocation(64, &job), (8, 800, String::new()));
        assert_eq!(allocation(4, &job), (4, 400, String::new()));
        assert_eq!(allocation(64, &[("PBS_JOBID", "7"), ("CUDA_VISIBLE_DEVICES", "1")]).2, "1");
    }

    #[test]
    fn amd_gpus_are_named_in_their_own_variable() {
        assert_eq!(allocation(64, &[("SLURM_JOB_ID", "7"), (ROCR, "2,5")]).2, "0,1 2,5");
        assert_eq!(allocation(64, &[(CUDA, "2,5"), (ROCR, "2,5")]).2, "2,5");
    }

    #[test]
    fn a_limit_on_any_cgroup_above_counts() {
        let mount = tempfile::tempdir().unwrap();
        fs::create_dir_all(mount.path().join("job/step")).unwrap();
        fs::write(mount.path().join("job/memory.max"), "4096\n").unwrap();
        fs::write(mount.path().join("job/step/memory.max"), "max\n").unwrap();
        assert_eq!(cgroup_memory(mount.path(), "0::/job/step\n"), Some(4096));
        assert_eq!(cgroup_memory(mount.path(), "0::/\n"), None);
    }
}
