//! The processes that a program leaves behind. One that is killed at work may leave half a result,
//! while a helper that only waits, such as an X server, has nothing to lose.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nix::unistd::Pid;
use procfs::process::{FDPermissions, FDTarget, Process};

use crate::keeper::ProcessTree;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Straggler {
    name: String,
    /// Its processor time and the bytes that it has written. They change while it works.
    effort: (u64, u64),
    /// It runs, or waits for a child or a timer, and so has more to do.
    has_plans: bool,
    /// The files that it has open for writing.
    writing: Vec<PathBuf>,
}

pub type Stragglers = BTreeMap<Pid, Straggler>;

/// It blocks.
pub fn below(keeper: Pid) -> Stragglers {
    let tree = ProcessTree::scan();
    let describe = |pid: Pid| {
        let process = Process::new(pid.as_raw()).ok()?;
        let stat = process.stat().ok().filter(|stat| !"ZX".contains(stat.state))?;
        let is_napping = process.wchan().is_ok_and(|call| call.contains("nanosleep"));
        let files = process.fd().into_iter().flatten().flatten();
        let writing = files.filter(|file| file.mode().contains(FDPermissions::WRITE));
        let writing = writing.filter_map(|file| match file.target {
            FDTarget::Path(path) => Some(path),
            _ => None,
        });
        let straggler = Straggler {
            effort: (stat.utime + stat.stime, process.io().map_or(0, |io| io.wchar)),
            has_plans: stat.state != 'S'
                || tree.living_below(pid) > 0
                || (is_napping && stat.comm != "sleep"),
            writing: writing.collect(),
            name: stat.comm,
        };
        Some((pid, straggler))
    };
    tree.below(keeper).into_iter().filter_map(describe).collect()
}

/// The name of one that could still add to the result, as two looks show.
pub fn at_work<'a>(
    before: &Stragglers,
    now: &'a Stragglers,
    outputs: &[PathBuf],
) -> Option<&'a str> {
    let works = |(pid, straggler): &(&Pid, &Straggler)| {
        straggler.has_plans
            || before.get(pid).is_none_or(|earlier| earlier.effort != straggler.effort)
            || straggler.writing.iter().any(|file| outputs.contains(file))
    };
    now.iter().find(works).map(|(_, straggler)| straggler.name.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_that_has_done_nothing_and_holds_no_output_may_be_killed() {
        let idle = Straggler { writing: vec!["log".into()], ..Straggler::default() };
        let alone =
            |straggler: &Straggler| Stragglers::from([(Pid::from_raw(7), straggler.clone())]);
        let works = |now: &Straggler, output: &str| {
            at_work(&alone(&idle), &alone(now), &[output.into()]).is_some()
        };
        assert!(!works(&idle, "out") && works(&idle, "log"));
        assert!(works(&Straggler { effort: (0, 1), ..idle.clone() }, "out"));
        assert!(works(&Straggler { has_plans: true, ..idle.clone() }, "out"));
        assert!(at_work(&Stragglers::new(), &alone(&idle), &[]).is_some());
    }
}
