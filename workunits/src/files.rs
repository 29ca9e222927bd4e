//! The files of a unit's folder, as they travel.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Digest, Invalid, Size, invalid, serde_as_text};

pub const MAX_BLOB: Size = Size::gibibytes(256);
/// The most files in one checkpoint or result.
pub const MAX_FILES: usize = 10_000;

/// The content of a file for which a request and a sync of its own would cost more than its bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(value_type = String, content_encoding = "base64")]
pub struct SmallFile(#[serde(with = "crate::output::base64_text")] pub Vec<u8>);

impl SmallFile {
    pub const LARGEST: u64 = 4 << 10;
    /// The most that one request may ask for.
    pub const MOST_ASKED: usize = 1000;
}

/// A path that cannot leave the folder it is joined to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct InnerPath(String);

impl InnerPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its last part.
    pub fn file_name(&self) -> &str {
        self.as_str().rsplit('/').next().unwrap_or_default()
    }

    /// The folder itself, written `.`.
    pub fn is_root(&self) -> bool {
        self.0 == "."
    }

    pub fn from_path(path: &Path) -> Result<Self, Invalid> {
        path.to_str().ok_or_else(|| invalid!("the file name {path:?} is not UTF-8"))?.parse()
    }
}

impl AsRef<Path> for InnerPath {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl FromStr for InnerPath {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.is_empty() || text.len() > 1024 || text.contains('\0') {
            let start = &text[..text.floor_char_boundary(200)];
            return Err(invalid!(
                "the path {start:?} is empty, is over 1024 bytes, or holds a NUL"
            ));
        }
        let parts: Vec<&str> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
        if text.starts_with('/') {
            Err(invalid!("the path {text:?} is absolute; it must be relative to the folder"))
        } else if parts.contains(&"..") {
            Err(invalid!("the path {text:?} goes outside its folder with `..`"))
        } else if parts.is_empty() {
            Ok(Self(".".into()))
        } else {
            Ok(Self(parts.join("/")))
        }
    }
}

impl fmt::Display for InnerPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(InnerPath, "a relative path");

/// One file of a result, which is a blob of its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StoredFile {
    pub path: InnerPath,
    pub sha256: Digest,
    pub size: u64,
    pub executable: bool,
}

/// The files of one result, in path order.
pub type Manifest = Vec<StoredFile>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_tidied_and_stay_inside() {
        assert_eq!("./a//b/".parse::<InnerPath>().unwrap().as_str(), "a/b");
        assert!("./".parse::<InnerPath>().unwrap().is_root());
        for text in ["/etc/passwd", "a/../../b", "..", "", "a\0"] {
            assert!(text.parse::<InnerPath>().is_err(), "{text:?}");
        }
    }
}
