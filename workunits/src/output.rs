//! A program's standard output or error, capped by dropping its middle.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// How much is kept at each end of standard output.
pub const STDOUT_END: usize = 512 << 10;
/// How much is kept at each end of standard error.
pub const STDERR_END: usize = 32 << 10;

/// A stream as `head`, then `skipped` bytes that were dropped, then `tail`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Output {
    #[serde(default, with = "base64_text", skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = String, content_encoding = "base64")]
    pub head: Vec<u8>,
    #[serde(default)]
    pub skipped: u64,
    #[serde(default, with = "base64_text", skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = String, content_encoding = "base64")]
    pub tail: Vec<u8>,
}

impl Output {
    /// Only the last `count` bytes of a file.
    pub fn end_of(mut file: File, count: usize) -> io::Result<Self> {
        let (skipped, mut tail) = (file.metadata()?.len().saturating_sub(count as u64), Vec::new());
        file.seek(SeekFrom::Start(skipped))?;
        file.take(count as u64).read_to_end(&mut tail)?;
        Ok(Self { head: Vec::new(), skipped, tail })
    }

    /// At most its last `count` bytes, from the start of a line if any are left out.
    pub fn last_lines(&self, count: usize) -> Vec<u8> {
        let start = self.written().saturating_sub(count as u64);
        let start =
            start.max(if self.skipped > 0 { self.written() - self.tail.len() as u64 } else { 0 });
        let mut end = self.after(start);
        let second_line = end.iter().position(|&byte| byte == b'\n').map(|at| at + 1);
        end.split_off(second_line.filter(|&at| start > 0 && at < end.len()).unwrap_or(0))
    }

    /// How many bytes the program wrote.
    pub fn written(&self) -> u64 {
        self.skipped.saturating_add(self.kept() as u64)
    }

    pub fn kept(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    /// Whether [`Self::text`] is the stream, byte for byte.
    pub fn is_exact(&self) -> bool {
        self.skipped == 0 && str::from_utf8(&self.after(0)).is_ok()
    }

    /// What follows the first `offset` bytes of the stream, with a line in place of any gap.
    pub fn after(&self, offset: u64) -> Vec<u8> {
        let from = |bytes: &[u8], start: u64| {
            let skip = usize::try_from(offset.saturating_sub(start)).unwrap_or(usize::MAX);
            bytes.get(skip..).unwrap_or_default().to_vec()
        };
        let tail_start = self.skipped.saturating_add(self.head.len() as u64);
        let missed = self.skipped.min(tail_start.saturating_sub(offset));
        let gap = if missed > 0 { format!("\n[{missed} bytes left out]\n") } else { String::new() };
        [from(&self.head, 0), gap.into_bytes(), from(&self.tail, tail_start)].concat()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.after(0)).into_owned()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Streams {
    pub stdout: Output,
    pub stderr: Output,
}

impl Streams {
    pub fn kept(&self) -> usize {
        self.stdout.kept() + self.stderr.kept()
    }
}

/// Collects a stream in bounded memory.
#[derive(Debug, Clone)]
pub struct Capture {
    end: usize,
    head: Vec<u8>,
    skipped: u64,
    tail: VecDeque<u8>,
}

impl Capture {
    /// Keeps `end` bytes at each end.
    pub fn new(end: usize) -> Self {
        Self { end, head: Vec::new(), skipped: 0, tail: VecDeque::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(self.end - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(self.end);
        self.tail.drain(..excess);
        self.skipped += excess as u64;
    }

    /// Whether this many more bytes would leave it whole.
    pub fn has_room_for(&self, count: usize) -> bool {
        self.skipped == 0 && self.head.len() + self.tail.len() + count <= 2 * self.end
    }

    /// Like pushing all of it, but its middle is not read.
    pub fn push_file(&mut self, mut file: File) -> io::Result<()> {
        let (length, end, mut bytes) = (file.metadata()?.len(), self.end as u64, Vec::new());
        (&mut file).take(end).read_to_end(&mut bytes)?;
        self.push(&std::mem::take(&mut bytes));
        if length > 2 * end {
            self.skipped += length - 2 * end + std::mem::take(&mut self.tail).len() as u64;
            file.seek(SeekFrom::Start(length - end))?;
        }
        file.take(end).read_to_end(&mut bytes)?;
        self.push(&bytes);
        Ok(())
    }

    /// Only the last `count` bytes, for a look at a running program.
    pub fn latest(&self, count: usize) -> Output {
        let unbroken_head = if self.skipped == 0 { &self.head[..] } else { &[] };
        let recent = unbroken_head.iter().chain(&self.tail);
        let mut tail: Vec<u8> = recent.rev().take(count).copied().collect();
        tail.reverse();
        let skipped = self.skipped + (self.head.len() + self.tail.len() - tail.len()) as u64;
        Output { head: Vec::new(), skipped, tail }
    }

    pub fn finish(self) -> Output {
        Output { head: self.head, skipped: self.skipped, tail: self.tail.into() }
    }
}

pub(crate) mod base64_text {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capture(text: &str) -> Capture {
        let mut capture = Capture::new(4);
        text.as_bytes().chunks(3).for_each(|piece| capture.push(piece));
        capture
    }

    #[test]
    fn head_and_tail_are_kept() {
        assert_eq!(capture("01234567").finish().text(), "01234567");
        let long = capture("0123456789abc").finish();
        assert_eq!(long.text(), "0123\n[5 bytes left out]\n9abc");
        assert_eq!(long.written(), 13);

        let (file, mut joined) = (tempfile::NamedTempFile::new().unwrap(), capture("01"));
        std::fs::write(&file, "23456789abc").unwrap();
        joined.push_file(file.reopen().unwrap()).unwrap();
        assert_eq!(joined.finish(), long);
    }

    #[test]
    fn a_follower_gets_each_byte_once() {
        let long = capture("0123456789abc").finish();
        assert_eq!(long.after(7), b"\n[2 bytes left out]\n9abc");
        assert_eq!(long.after(11), b"bc");
        assert_eq!(long.after(99), b"");
        assert_eq!(capture("012345").latest(3).after(4), b"45");
        assert_eq!(capture("0123456789").latest(6).after(6), b"6789");
    }

    #[test]
    fn the_last_lines_are_whole_where_that_leaves_any() {
        let last =
            |text, count| String::from_utf8(capture(text).finish().last_lines(count)).unwrap();
        assert_eq!([last("a\nbc\nd\n", 9), last("a\nbc\nd\n", 4)], ["a\nbc\nd\n", "d\n"]);
        assert_eq!([last("0123456789\nb\n", 99), last("0123456789\n", 99)], ["b\n", "789\n"]);
    }
}
