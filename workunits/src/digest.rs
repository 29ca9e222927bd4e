//! Blobs are named by their SHA-256.

use std::fmt;
use std::io::{self, Read, Write};
use std::str::FromStr;

use sha2::{Digest as _, Sha256};
use utoipa::ToSchema;

use crate::{Invalid, invalid, serde_as_text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Half of it, which is as good for telling things apart in memory.
    pub fn half(self) -> [u8; 16] {
        std::array::from_fn(|place| self.0[place])
    }
}

impl FromStr for Digest {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes)
            .map_err(|_| invalid!("{text:?} is not a SHA-256 of 64 hexadecimal digits"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

serde_as_text!(Digest, "a SHA-256");

/// Computes a digest piece by piece.
#[derive(Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

/// Copies a stream, and gives its digest and length. Gives up once `abandon` says so.
pub fn copy(
    mut from: impl Read,
    mut to: impl Write,
    abandon: impl Fn() -> bool,
) -> io::Result<(Digest, u64)> {
    let (mut hasher, mut size) = (Hasher::default(), 0);
    let mut buffer = vec![0; 128 << 10];
    loop {
        if abandon() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "the copy was abandoned"));
        }
        match from.read(&mut buffer) {
            Ok(0) => return Ok((hasher.finish(), size)),
            Ok(count) => {
                hasher.update(&buffer[..count]);
                to.write_all(&buffer[..count])?;
                size += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// The digest and length of a stream.
pub fn measure(from: impl Read) -> io::Result<(Digest, u64)> {
    copy(from, io::sink(), || false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_are_plain_sha256() {
        let known = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(measure(&b"abc"[..]).unwrap(), (known.parse().unwrap(), 3));
        assert_eq!(Digest::of("abc").to_string(), known);
    }
}
