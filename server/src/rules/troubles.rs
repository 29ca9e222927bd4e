//! A job's troubles: the latest of each kind, until they are seen to be over.

use gleaner_protocol::trouble::Trouble;
use gleaner_workunits::UnitIndex;
use serde::{Deserialize, Serialize};

const LONGEST_REASON: usize = 500;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Troubles(Vec<(UnitIndex, Trouble)>);

impl Troubles {
    pub fn note(&mut self, unit: UnitIndex, mut trouble: Trouble) {
        if let Trouble::CopyFailed { reason } | Trouble::BadNode { reason, .. } = &mut trouble {
            reason.truncate(reason.floor_char_boundary(LONGEST_REASON));
        }
        self.0.retain(|(_, known)| !known.is_like(&trouble));
        self.0.push((unit, trouble));
    }

    /// Any unit's checkpoint shows that the job's names are right, but says nothing of another's copies.
    pub fn note_save(&mut self, saver: UnitIndex) {
        self.0.retain(|(unit, trouble)| match trouble {
            Trouble::UnmatchedCheckpoint { .. } => false,
            Trouble::CopyFailed { .. } => *unit != saver,
            _ => true,
        });
    }

    pub fn acquit(&mut self, node: &str) {
        self.0.retain(|it| !matches!(&it.1, Trouble::BadNode { node: named, .. } if named == node));
    }

    pub fn in_words(&self) -> Vec<String> {
        self.0.iter().map(|(unit, trouble)| format!("unit {unit} {trouble}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_ends_only_the_troubles_that_it_disproves() {
        let mut troubles = Troubles::default();
        let pattern = "state".parse().unwrap();
        troubles.note(UnitIndex(1), Trouble::UnmatchedCheckpoint { pattern });
        troubles.note(UnitIndex(1), Trouble::copy_failed("first"));
        troubles.note(UnitIndex(2), Trouble::copy_failed("second"));
        troubles.note_save(UnitIndex(1));
        assert!(matches!(&troubles.in_words()[..], [only] if only.ends_with("second")));
        troubles.note_save(UnitIndex(2));
        assert_eq!(troubles, Troubles::default());
    }
}
