//! What a machine is, and what software it has.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::job::Needs;
use crate::{Invalid, Name, invalid, serde_as_text};

/// Each architecture's names, ours first, and its number in an ELF header.
const ARCHITECTURES: [(&[&str], u16); 4] = [
    (&["x86_64", "amd64", "x86-64"], 62),
    (&["aarch64", "arm64"], 183),
    (&["ppc64le", "powerpc64", "ppc64el"], 21),
    (&["riscv64"], 243),
];

/// A processor architecture, or `any`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
pub struct Arch(&'static str);

impl Arch {
    const ANY: Self = Self("any");

    /// Absent on an architecture that has no name here.
    pub fn here() -> Option<Self> {
        std::env::consts::ARCH.parse().ok()
    }

    /// Of a 64-bit program, from its first 20 bytes.
    pub fn of_program(start: &[u8]) -> Option<Self> {
        let [0x7f, b'E', b'L', b'F', 2, 1, .., low, high] = *start.first_chunk::<20>()? else {
            return None;
        };
        let machine = u16::from_le_bytes([low, high]);
        ARCHITECTURES.iter().find(|(_, number)| *number == machine).map(|(names, _)| Self(names[0]))
    }
}

impl FromStr for Arch {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let all = || ARCHITECTURES.iter().map(|(names, _)| *names).chain([&[Self::ANY.0][..]]);
        let known = all().find(|names| names.contains(&text.to_ascii_lowercase().as_str()));
        known.map(|names| Self(names[0])).ok_or_else(|| {
            invalid!(
                "{text:?} is not one of: {}",
                all().map(|names| names[0]).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

serde_as_text!(Arch, "a processor architecture, such as \"x86_64\"");

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Platform {
    pub arch: Option<Arch>,
    pub provides: BTreeSet<Name>,
}

impl Platform {
    pub fn here(provides: impl IntoIterator<Item = Name>) -> Self {
        Self { arch: Arch::here(), provides: provides.into_iter().collect() }
    }

    /// Why units with these needs cannot run here, if they cannot.
    pub fn lack(&self, needs: &Needs) -> Option<String> {
        if let Some(arch) = needs.arch.filter(|&arch| arch != Arch::ANY && Some(arch) != self.arch)
        {
            return Some(format!("it has no {arch} processors"));
        }
        let absent = needs.provides.iter().find(|name| !self.provides.contains(*name))?;
        Some(format!("it does not provide {absent}"))
    }
}

/// How to get at software or data that a machine has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Provision {
    /// Shell lines. Units get the variables that they leave.
    pub setup: String,
    pub env: std::collections::BTreeMap<String, String>,
}

/// This machine's name.
pub fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_names_its_architecture_and_a_script_does_not() {
        let own = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        assert_eq!(Arch::of_program(&own), Arch::here());
        assert_eq!(Arch::of_program(b"#!/bin/sh\necho a long enough script"), None);
        assert_eq!("ARM64".parse::<Arch>().unwrap().to_string(), "aarch64");
    }
}
