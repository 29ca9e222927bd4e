//! Typed identifiers.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Invalid, invalid, serde_as_text};

macro_rules! numbered_id {
    ($(#[$doc:meta])* $name:ident, $noun:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
        #[serde(transparent)]
        pub struct $name(pub i64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = Invalid;
            fn from_str(text: &str) -> Result<Self, Invalid> {
                text.parse().map(Self).map_err(|_| invalid!("{text:?} is not {}", $noun))
            }
        }
    };
}

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
        #[schema(value_type = String)]
        pub struct $name(u128);

        impl $name {
            pub fn random() -> Self {
                Self(rand::random())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "{:032x}", self.0)
            }
        }

        impl FromStr for $name {
            type Err = Invalid;
            fn from_str(text: &str) -> Result<Self, Invalid> {
                u128::from_str_radix(text, 16).map(Self).map_err(|_| invalid!("{text:?} is not an id"))
            }
        }

        serde_as_text!($name, "an id of 32 hexadecimal digits");
    };
}

numbered_id!(
    /// A job's number. Numbers are never reused within an installation.
    JobId,
    "a job number"
);
numbered_id!(
    /// A unit's `{index}`, unique within its job.
    UnitIndex,
    "a unit index"
);
numbered_id!(
    /// The account of a person whose machines are not trusted.
    VolunteerId,
    "a volunteer's number"
);
random_id!(
    /// One worker's lease on one unit. Random, so that a stale message cannot hit another lease.
    AttemptId
);
random_id!(
    /// One run of a worker process.
    WorkerId
);

impl AttemptId {
    /// It begins with a time in milliseconds, so that new ids lie together in an index.
    pub fn random_at(millis: i64) -> Self {
        Self(u128::from(millis.cast_unsigned()) << 80 | Self::random().0 >> 48)
    }

    /// The time that it begins with.
    pub fn millis(self) -> i64 {
        (self.0 >> 80) as i64
    }
}

impl WorkerId {
    /// Stands for a cluster's scavenger where it, and no worker, holds an attempt.
    pub fn of_cluster(account: i64) -> Self {
        Self(account.unsigned_abs().into())
    }

    pub fn is_of_a_cluster(self) -> bool {
        self.0 >> u64::BITS == 0
    }
}

random_id!(
    /// One server's data. Messages name it, so that an old spool cannot feed a new server.
    InstallationId
);

/// `bytes` random bytes from a cryptographic generator, in hexadecimal.
pub fn random_hex(bytes: usize) -> String {
    let mut secret = vec![0u8; bytes];
    rand::fill(secret.as_mut_slice());
    hex::encode(secret)
}

/// The name of a project, cluster, user or placeholder: safe in a path, a URL and a shell.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct Name(String);

impl Name {
    pub fn default_project() -> Self {
        Self("default".into())
    }

    /// What stands for the cluster of a worker that belongs to none.
    pub fn no_cluster() -> Self {
        Self("local".into())
    }

    /// What stands for the cluster of a volunteer's worker.
    pub fn volunteers() -> Self {
        Self("volunteers".into())
    }

    pub fn stands_for_no_cluster(&self) -> bool {
        [Self::no_cluster(), Self::volunteers()].contains(self)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::borrow::Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        if starts_well && text.len() <= 64 && text.chars().all(plain) {
            Ok(Self(text.into()))
        } else {
            Err(invalid!(
                "{text:?} is not a usable name: use up to 64 letters, digits, `-`, `_` and `.`, \
                 starting with a letter or digit"
            ))
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Name, "a name");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_ids_survive_text() {
        let id = AttemptId::random();
        assert_eq!(id.to_string().parse(), Ok(id));
    }

    #[test]
    fn names_cannot_be_paths_or_flags() {
        assert!("alpha-2.a_b".parse::<Name>().is_ok());
        for text in ["", "..", "-x", "a/b", "a b", "a\n", &"x".repeat(65)] {
            assert!(text.parse::<Name>().is_err(), "{text:?}");
        }
    }
}
