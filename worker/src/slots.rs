//! Shares a worker's cores, memory and GPUs among units.

use gleaner_workunits::{Resources, Size};

use crate::allocation::Allocation;

/// What is not in use.
#[derive(Debug)]
pub struct Slots(Allocation);

impl Slots {
    pub fn new(allocation: Allocation) -> Self {
        Self(allocation)
    }

    pub fn free(&self) -> Resources {
        self.0.resources()
    }

    pub fn take(&mut self, need: Resources) -> Option<Allocation> {
        if self.free().fits(need) == 0 {
            return None;
        }
        let left = self.free().less(need, 1);
        (self.0.cores, self.0.memory) = (left.cores, left.memory);
        let gpus = self.0.gpus.drain(..need.gpus as usize).collect();
        Some(Allocation { cores: need.cores, memory: need.memory, gpus })
    }

    pub fn give_back(&mut self, slot: Allocation) {
        self.0.cores += slot.cores;
        self.0.memory = Size(self.0.memory.0 + slot.memory.0);
        self.0.gpus.extend(slot.gpus);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_gpu_is_given_out_twice() {
        let gpu = |name: &str| crate::allocation::Gpu::Nvidia(name.into());
        let mut slots =
            Slots::new(Allocation { cores: 8, memory: Size(9), gpus: vec![gpu("2"), gpu("5")] });
        let need = Resources { cores: 1, memory: Size(4), gpus: 1 };
        let (first, second) = (slots.take(need).unwrap(), slots.take(need).unwrap());
        assert_eq!((&first.gpus[0], &second.gpus[0]), (&gpu("2"), &gpu("5")));
        assert_eq!(slots.take(need), None);
        slots.give_back(second);
        assert_eq!(slots.take(need).unwrap().gpus, [gpu("5")]);
    }
}
