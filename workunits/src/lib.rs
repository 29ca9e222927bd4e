//! Gleaner's shared language: jobs, units and their files. It knows no network or database.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod bundle;
pub mod cnf;
pub mod digest;
pub mod files;
pub mod ids;
pub mod job;
pub mod lifecycle;
pub mod mpi;
pub mod output;
pub mod params;
pub mod pattern;
pub mod platform;
pub mod quantity;
pub mod range;
pub mod resources;
pub mod script;
pub mod split;
pub mod template;
pub mod text;
pub mod toml_file;

/// Serialises a type as the text of its `Display`, and reads it back with `FromStr`.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty, $expected:literal) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Text;
                impl serde::de::Visitor<'_> for Text {
                    type Value = $type;
                    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                        f.write_str($expected)
                    }
                    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<$type, E> {
                        text.parse().map_err(E::custom)
                    }
                }
                deserializer.deserialize_str(Text)
            }
        }
    };
}

/// Input that cannot be used, with the cause in words for the person who wrote it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    /// Says which key or file the problem is in.
    #[must_use]
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self(format!("{place}: {}", self.0))
    }
}

impl From<Invalid> for std::io::Error {
    fn from(invalid: Invalid) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, invalid)
    }
}

/// Formats an [`Invalid`].
#[macro_export]
macro_rules! invalid {
    ($($format:tt)*) => { $crate::Invalid(format!($($format)*)) };
}
