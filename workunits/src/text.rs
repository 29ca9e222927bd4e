//! Text files as people save them: with any line ends, and perhaps packed. No encoding is guessed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::str::FromStr;
use std::{fmt, mem};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use utoipa::ToSchema;

use crate::{Invalid, Size, invalid, serde_as_text};

/// Past this size, a packed file may expand only [`MAX_EXPANSION`] times. Real tables do 3 to 30.
const ANY_EXPANSION: Size = Size::mebibytes(64);
pub const MAX_EXPANSION: u64 = 200;
pub const GZIP: [u8; 2] = [0x1f, 0x8b];
const NOT_TEXT: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a workbook or zip file; save it as CSV, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV"),
    (b"\xfd7zXZ", "packed with xz; unpack it"),
    (b"BZh91AY", "packed with bzip2; unpack it"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Encoding {
    pub const UTF8: Self = Self(encoding_rs::UTF_8);

    /// A byte-order mark goes before it. What cannot be decoded becomes U+FFFD.
    pub fn decode(self, bytes: impl Read) -> impl Read {
        DecodeReaderBytesBuilder::new()
            .encoding(Some(self.0))
            .bom_override(true)
            .strip_bom(true)
            .build(bytes)
    }
}

/// What bytes of another encoding become.
pub const UNDECODED: [char; 2] = ['\u{fffd}', '\0'];

impl FromStr for Encoding {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let known = encoding_rs::Encoding::for_label_no_replacement(text.as_bytes());
        known.map(Self).ok_or_else(|| invalid!("{text:?} is not an encoding such as \"cp1251\""))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.name().to_lowercase())
    }
}

serde_as_text!(Encoding, "an encoding, such as \"cp1251\"");

pub fn unreadable(error: io::Error) -> Invalid {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid!("the compressed file is cut off"),
        _ => invalid!("cannot read it: {error}"),
    }
}

/// Refuses a small file that would keep its reader busy for minutes.
struct Unpacking {
    /// Its limit counts down what has been read.
    gzip: MultiGzDecoder<io::Take<BufReader<File>>>,
    given: u64,
}

impl Read for Unpacking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.gzip.read(buffer)?;
        self.given += count as u64;
        let packed = u64::MAX - self.gzip.get_ref().limit();
        if self.given > ANY_EXPANSION.0.max(packed.saturating_mul(MAX_EXPANSION)) {
            let advice = "unpack it, and give the plain file";
            return Err(invalid!("it expands over {MAX_EXPANSION} times; {advice}").into());
        }
        Ok(count)
    }
}

/// A file's bytes, unpacked if it is gzip.
pub(crate) fn bytes_of(path: &Path) -> Result<Box<dyn BufRead>, Invalid> {
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let start = file.fill_buf().map_err(unreadable)?;
    if let Some((_, what)) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(invalid!("it is {what}"));
    }
    Ok(match start {
        _ if start.starts_with(&GZIP) => {
            let gzip = MultiGzDecoder::new(file.take(u64::MAX));
            Box::new(BufReader::new(Unpacking { gzip, given: 0 }))
        }
        _ => Box::new(file),
    })
}

/// A file's lines, whether LF, CRLF or CR ends them.
pub struct Lines {
    text: Box<dyn BufRead>,
    encoding: Encoding,
    longest: Size,
    /// Of the latest line, from 1.
    pub number: usize,
    /// The latest line had a line end.
    pub is_ended: bool,
    after_cr: bool,
}

impl Lines {
    pub fn open(path: &Path, encoding: Encoding, longest: Size) -> Result<Self, Invalid> {
        let text = Box::new(BufReader::new(encoding.decode(bytes_of(path)?)));
        Ok(Self { text, encoding, longest, number: 0, is_ended: true, after_cr: false })
    }

    /// Refuses a line that does not decode, with `advice`.
    pub fn read_strictly(&mut self, advice: &str) -> Result<Option<String>, Invalid> {
        match self.read()? {
            Some(line) if line.contains(UNDECODED) => Err(invalid!(
                "line {} is damaged, or is not {}; {advice}",
                self.number,
                self.encoding
            )),
            line => Ok(line),
        }
    }

    pub fn read(&mut self) -> Result<Option<String>, Invalid> {
        let mut line = Vec::new();
        self.is_ended = false;
        while !self.is_ended {
            let buffer = self.text.fill_buf().map_err(unreadable)?;
            if mem::take(&mut self.after_cr) && buffer.starts_with(b"\n") {
                self.text.consume(1);
                continue;
            }
            match (buffer.is_empty(), line.is_empty()) {
                (true, true) => return Ok(None),
                (true, false) => break,
                (false, _) => {}
            }
            let end = buffer.iter().position(|byte| b"\r\n".contains(byte));
            let length = end.unwrap_or(buffer.len());
            line.extend(&buffer[..length]);
            (self.is_ended, self.after_cr) = (end.is_some(), buffer.get(length) == Some(&b'\r'));
            self.text.consume(length + usize::from(self.is_ended));
            if line.len() as u64 > self.longest.0 {
                return Err(invalid!("line {} is longer than {}", self.number + 1, self.longest));
            }
        }
        self.number += 1;
        // Files that were joined have marks in the middle, and DOS leaves a Ctrl-Z.
        Ok(Some(String::from_utf8_lossy(&line).trim_matches(['\u{feff}', '\u{1a}']).to_owned()))
    }
}
