//! Simple scavengers to compare with. Both use placeholders of one node.

use super::Scavenger;
use crate::Seconds;
use crate::machine::{Machine, PlaceholderSpec, Who};
use crate::replay::Conditions;
use crate::scheduler::Ask;

fn has_waiting_placeholder(machine: &Machine) -> bool {
    // The newest are the ones that wait.
    machine.placeholders.values().next_back().is_some_and(|model| model.run.is_none())
}

/// Takes every node that the scheduler would give it at once, and keeps it to the time limit.
pub struct Naive<'a>(pub &'a Conditions);

impl Scavenger for Naive<'_> {
    fn first_poll_from(&self, change: Seconds) -> Seconds {
        change.next_multiple_of(self.0.poll)
    }

    fn poll(&mut self, machine: &mut Machine) -> Option<Seconds> {
        let Conditions { node_size, placeholder_time: limit, start_up, leave, .. } = *self.0;
        if has_waiting_placeholder(machine) {
            return None;
        }
        let (ask, new) = (Ask { width: node_size, limit }, Who::Placeholder(0));
        let idle = std::iter::repeat_n((new, ask), machine.idle_nodes(node_size));
        let spec = PlaceholderSpec {
            ask,
            runs: limit,
            overhead: (start_up, leave),
            unit: self.0.unit_time,
            is_low_priority: true,
        };
        for _ in machine.pass(idle).into_iter().filter(|&who| who == new) {
            machine.submit(spec, Vec::new());
        }
        None
    }
}

/// CluBORun's script for PBS, without the defects of the published one.
pub struct Cluborun<'a>(pub &'a Conditions);

impl Cluborun<'_> {
    const POLL: Seconds = 300;
    const WORKS: Seconds = 3600;
    const LIMIT: Seconds = 4200;
    /// How often a placeholder looks for its stop flag, and how long it then takes to go.
    const FLAG_POLL: Seconds = 15;
    const LEAVE: Seconds = 30;
    const START_UP: Seconds = 5;
}

impl Scavenger for Cluborun<'_> {
    fn first_poll_from(&self, change: Seconds) -> Seconds {
        change.next_multiple_of(Self::POLL)
    }

    fn poll(&mut self, machine: &mut Machine) -> Option<Seconds> {
        let (now, free) = (machine.now, machine.idle_nodes(self.0.node_size));
        let first = machine.waiting().next().map_or(0, |(_, ask)| ask.width);
        let lacking = first.saturating_sub(machine.free).div_ceil(self.0.node_size) as usize;
        let running =
            machine.placeholders.iter().filter_map(|(&id, model)| Some((id, model.run?.0)));
        let released: Vec<_> = running.take(lacking).collect();
        if lacking > 0 && released.len() == lacking {
            for (id, began) in released {
                let sees_flag = began + (now + 1 - began).next_multiple_of(Self::FLAG_POLL);
                machine.stop(id, sees_flag + Self::LEAVE);
            }
        } else if !has_waiting_placeholder(machine) {
            let spec = PlaceholderSpec {
                ask: Ask { width: self.0.node_size, limit: Self::LIMIT },
                runs: Self::WORKS + Self::LEAVE,
                overhead: (Self::START_UP, Self::LEAVE),
                unit: self.0.unit_time,
                is_low_priority: false,
            };
            for _ in 0..free {
                machine.submit(spec, Vec::new());
            }
        }
        Some(now + Self::POLL)
    }
}
