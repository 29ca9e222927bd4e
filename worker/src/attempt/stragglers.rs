//! The processes that a program leaves behind. One that is killed at work may leave half a result,
//! while a daemon that only waits, such as `ssh-agent`, has nothing to lose.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nix::unistd::{Pid, getsid};
use procfs::process::{FDPermissions, FDTarget, Process};

use crate::keeper::ProcessTree;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Straggler {
    name: String,
    /// Its processor time and the bytes that it has written. They change while it works.
    effort: (u64, u64),
    /// It is asleep with no children, and is a daemon or a mere `sleep`. Any other may only be
    /// waiting for a timer.
    is_resting: bool,
    /// It has a pipe to write to, which may be the unit's output.
    prints: bool,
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
        let files = process.fd().into_iter().flatten().flatten();
        let (mut prints, mut writing) = (false, Vec::new());
        for file in files.filter(|file| file.mode().contains(FDPermissions::WRITE)) {
            match file.target {
                FDTarget::Path(path) => writing.push(path),
                FDTarget::Pipe(_) => prints |= file.fd != 2,
                _ => {}
            }
        }
        let is_a_daemon =
            getsid(Some(keeper)).is_ok_and(|session| session.as_raw() != stat.session);
        let straggler = Straggler {
            effort: (stat.utime + stat.stime, process.io().map_or(0, |io| io.wchar)),
            is_resting: stat.state == 'S'
                && tree.living_below(pid) == 0
                && (is_a_daemon || stat.comm == "sleep"),
            prints,
            writing,
            name: stat.comm,
        };
        Some((pid, straggler))
    };
    tree.below(keeper).into_iter().filter_map(describe).collect()
}

/// The name of one that could still add to the result, as two looks show. `outputs` is absent if
/// the job keeps no files.
pub fn at_work<'a>(
    before: &Stragglers,
    now: &'a Stragglers,
    outputs: Option<&[PathBuf]>,
) -> Option<&'a str> {
    let works = |(pid, straggler): &(&Pid, &Straggler)| {
        let is_idle = straggler.is_resting
            && before.get(pid).is_some_and(|earlier| earlier.effort == straggler.effort)
            && !outputs.unwrap_or_default().iter().any(|file| straggler.writing.contains(file));
        !is_idle && (outputs.is_some() || straggler.prints)
    };
    now.iter().find(works).map(|(_, straggler)| straggler.name.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_that_is_idle_or_has_no_way_into_the_result_may_be_killed() {
        let idle =
            Straggler { is_resting: true, writing: vec!["log".into()], ..Default::default() };
        let alone =
            |straggler: &Straggler| Stragglers::from([(Pid::from_raw(7), straggler.clone())]);
        let works = |now: &Straggler, output: Option<&str>| {
            let outputs = output.map(|output| [output.into()]);
            at_work(&alone(&idle), &alone(now), outputs.as_ref().map(|it| &it[..])).is_some()
        };
        assert!(!works(&idle, Some("out")) && works(&idle, Some("log")));
        assert!(works(&Straggler { effort: (0, 1), ..idle.clone() }, Some("out")));
        let awake = Straggler { is_resting: false, ..idle.clone() };
        assert!(works(&awake, Some("out")) && !works(&awake, None));
        assert!(works(&Straggler { prints: true, ..awake }, None));
    }
}
