//! Gleaner's shared language: jobs, units and their files. It knows no network or database.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod answer;
pub mod bundle;
pub mod checkpoint;
pub mod cnf;
pub mod digest;
pub mod durable;
mod error;
pub mod files;
mod ids;
pub mod job;
pub mod lifecycle;
mod mail;
pub mod mpi;
pub mod output;
pub mod packing;
pub mod params;
pub mod pattern;
pub mod platform;
mod quantity;
pub mod range;
mod resources;
pub mod results;
pub mod script;
mod shell;
pub mod split;
pub mod template;
pub mod text;
pub mod times;
pub mod toml_file;

pub use crate::digest::Digest;
pub use crate::error::{Field, Invalid};
pub use crate::files::StoredFile;
pub use crate::ids::*;
pub use crate::job::JobSpec;
pub use crate::mail::MailAddress;
pub use crate::quantity::{Size, Span};
pub use crate::resources::{Resources, counted};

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

/// Declares a regular expression, which is compiled when it is first used.
macro_rules! expression {
    ($(#[$doc:meta])* $name:ident = $pattern:literal) => {
        $(#[$doc])*
        static $name: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("a valid pattern"));
    };
}
pub(crate) use expression;

/// Declares an enum of states that are stored and shown as fixed words.
#[macro_export]
macro_rules! states {
    ($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $state:ident = $word:tt,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        pub enum $name {
            $($(#[$attribute])* #[serde(rename = $word)] $state,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$state),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$state => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;
            fn from_str(text: &str) -> Result<Self, $crate::Invalid> {
                match text {
                    $($word => Ok(Self::$state),)*
                    _ => Err($crate::invalid!("{text:?} is not one of: {}", [$($word),*].join(", "))),
                }
            }
        }
    };
}

/// For fields that are left out of records that are stored by the million.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
