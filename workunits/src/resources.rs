//! What a node offers and a unit takes.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Size;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub cores: u32,
    pub memory: Size,
    pub gpus: u32,
}

impl Resources {
    /// How many units that each take `need` fit in here.
    pub fn fits(self, need: Self) -> u32 {
        let by_cores = self.cores / need.cores.max(1);
        let by_memory = self.memory.0.checked_div(need.memory.0).unwrap_or(u64::MAX);
        let by_gpus = self.gpus.checked_div(need.gpus).unwrap_or(u32::MAX);
        by_cores.min(by_gpus).min(u32::try_from(by_memory).unwrap_or(u32::MAX))
    }

    /// What is left beside `count` units that each take `need`.
    #[must_use]
    pub fn less(self, need: Self, count: u32) -> Self {
        Self {
            cores: self.cores.saturating_sub(need.cores.saturating_mul(count)),
            memory: Size(self.memory.0.saturating_sub(need.memory.0.saturating_mul(count.into()))),
            gpus: self.gpus.saturating_sub(need.gpus.saturating_mul(count)),
        }
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&counted(self.cores, "core"))?;
        if self.memory.0 > 0 {
            write!(f, ", {} of memory", self.memory)?;
        }
        if self.gpus > 0 {
            write!(f, ", {}", counted(self.gpus, "GPU"))?;
        }
        Ok(())
    }
}

/// `1 core`, `2 cores`.
pub fn counted(count: impl fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scarcest_resource_decides() {
        let node = Resources { cores: 8, memory: Size::gibibytes(16), gpus: 1 };
        let need = |cores, gib, gpus| Resources { cores, memory: Size::gibibytes(gib), gpus };
        assert_eq!(node.fits(need(3, 0, 0)), 2);
        assert_eq!(node.fits(need(1, 5, 0)), 3);
        assert_eq!(node.fits(need(1, 0, 1)), 1);
        assert_eq!(node.less(need(3, 5, 1), 2), need(2, 6, 0));
    }
}
