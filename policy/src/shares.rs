//! How the grid's units and BOINC share the nodes: as projects do on the server, the one that has
//! had least for its weight goes first.

use std::time::Duration;

use gleaner_protocol::cluster::Payload;
use serde::{Deserialize, Serialize};

const HALF_LIFE: Duration = Duration::from_secs(12 * 3600);

/// In core-seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares {
    units: f64,
    boinc: f64,
}

impl Shares {
    pub fn charge(&mut self, payload: Payload, core_seconds: f64) {
        match payload {
            Payload::Units => self.units += core_seconds,
            Payload::Boinc => self.boinc += core_seconds,
        }
    }

    pub fn decay(&mut self, time: Duration) {
        let left = 0.5f64.powf(time.div_duration_f64(HALF_LIFE));
        (self.units, self.boinc) = (self.units * left, self.boinc * left);
    }

    /// Who gets the next node, if it can use it.
    pub fn order(&self, units_weight: f64, boinc_weight: f64) -> [Payload; 2] {
        match self.units * boinc_weight <= self.boinc * units_weight {
            true => [Payload::Units, Payload::Boinc],
            false => [Payload::Boinc, Payload::Units],
        }
    }
}
