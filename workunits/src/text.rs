//! Text files as people save them: in any common encoding, with any line ends.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::str::FromStr;
use std::{fmt, mem};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1251, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use utoipa::ToSchema;

use crate::{Invalid, Size, invalid, serde_as_text};

/// How many times the evidence for one encoding must outweigh that for the other.
const CLEAR_LEAD: usize = 4;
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
    pub const UTF8: Self = Self(UTF_8);
    pub const CYRILLIC: Self = Self(WINDOWS_1251);
    pub const WESTERN: Self = Self(WINDOWS_1252);

    pub fn is_single_byte(self) -> bool {
        self.0.is_single_byte()
    }

    pub fn decode(self, bytes: &[u8]) -> String {
        self.0.decode(bytes).0.into_owned()
    }
}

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

/// What a file's bytes say of its encoding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guess {
    Known(Encoding),
    /// The first line that is not UTF-8.
    Doubtful(usize),
}

#[derive(Debug, Default)]
struct Evidence {
    /// Characters beyond ASCII that are good UTF-8, and bytes that are not.
    utf8: usize,
    strays: usize,
    /// Words of several letters, all beyond ASCII; and words with both kinds.
    cyrillic: usize,
    western: usize,
    /// Some byte means different things in the two.
    differs: bool,
}

impl Evidence {
    fn weigh(&mut self, line: &[u8]) {
        for chunk in line.utf8_chunks() {
            self.utf8 += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
            self.strays += chunk.invalid().len();
        }
        if str::from_utf8(line).is_ok() {
            return;
        }
        self.differs |= Encoding::CYRILLIC.decode(line) != Encoding::WESTERN.decode(line);
        for word in line.split(|&byte| !byte.is_ascii_alphabetic() && byte < 0xC0) {
            match word.iter().filter(|byte| !byte.is_ascii()).count() {
                0 => {}
                high if high >= 3 && 2 * high > word.len() => self.cyrillic += 1,
                // In "5x3" between Latin letters, or alone, a letter could be either.
                high if high < word.len() && word.len() > 2 => self.western += 1,
                _ => {}
            }
        }
    }

    fn verdict(&self) -> Option<Encoding> {
        match *self {
            Self { strays: 0, .. } => Some(Encoding::UTF8),
            Self { utf8, strays, .. } if utf8 * CLEAR_LEAD > strays => None,
            Self { differs: false, .. } => Some(Encoding::WESTERN),
            Self { cyrillic, western, .. } if cyrillic > western * CLEAR_LEAD => {
                Some(Encoding::CYRILLIC)
            }
            Self { cyrillic, western, .. } => {
                (western > cyrillic * CLEAR_LEAD).then_some(Encoding::WESTERN)
            }
        }
    }
}

/// By its mark, or by the NULs that ASCII has in it.
fn unicode_at(start: &[u8]) -> Option<Encoding> {
    match start {
        [1..=255, 0, 1..=255, 0, ..] => Some(Encoding(UTF_16LE)),
        [0, 1..=255, 0, 1..=255, ..] => Some(Encoding(UTF_16BE)),
        _ => encoding_rs::Encoding::for_bom(start).map(|(encoding, _)| Encoding(encoding)),
    }
}

/// Reads to the end, since a file's only accent may be in its last line.
pub fn guess(mut bytes: impl BufRead) -> io::Result<Guess> {
    const PIECE: u64 = 16 << 20;
    if let Some(encoding) = unicode_at(bytes.fill_buf()?) {
        return Ok(Guess::Known(encoding));
    }
    let (mut evidence, mut line, mut clean_lines) = (Evidence::default(), Vec::new(), 0);
    while (&mut bytes).take(PIECE).read_until(b'\n', &mut line)? > 0 {
        if !line.is_ascii() {
            evidence.weigh(&line);
        }
        clean_lines += usize::from(evidence.strays == 0);
        line.clear();
    }
    Ok(evidence.verdict().map_or(Guess::Doubtful(clean_lines + 1), Guess::Known))
}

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
pub fn bytes_of(path: &Path) -> Result<Box<dyn BufRead>, Invalid> {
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

/// A file's lines, whether LF, CRLF or CR ends them. What cannot be decoded becomes U+FFFD.
pub struct Lines {
    text: Box<dyn BufRead>,
    longest: Size,
    /// Of the latest line, from 1.
    pub number: usize,
    /// The latest line had a line end.
    pub is_ended: bool,
    after_cr: bool,
}

impl Lines {
    /// The file's own mark goes before `encoding`.
    pub fn open(path: &Path, encoding: Encoding, longest: Size) -> Result<Self, Invalid> {
        let mut bytes = bytes_of(path)?;
        let Encoding(encoding) =
            unicode_at(bytes.fill_buf().map_err(unreadable)?).unwrap_or(encoding);
        let mut decoder = DecodeReaderBytesBuilder::new();
        let text = decoder.encoding(Some(encoding)).strip_bom(true).build(bytes);
        let text = Box::new(BufReader::new(text));
        Ok(Self { text, longest, number: 0, is_ended: true, after_cr: false })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_encoding_is_told_by_its_words_or_not_at_all() {
        let guessed = |encoding: Encoding, text| guess(&*encoding.0.encode(text).0).unwrap();
        let known = [
            (Encoding::UTF8, "a\nтест é"),
            (Encoding::CYRILLIC, "name\nпроба и ещё,x"),
            (Encoding::CYRILLIC, "файл_a.txt"),
            (Encoding::WESTERN, "Größe,à côté"),
            (Encoding::WESTERN, "5 µm ± 1°"),
        ];
        for (encoding, text) in known {
            assert_eq!(guessed(encoding, text), Guess::Known(encoding), "{text}");
        }
        assert_eq!(guessed(Encoding::CYRILLIC, "name\nя\n"), Guess::Doubtful(2));
        assert_eq!(guess(&b"caf\xc3\xa9\nok\ncaf\xe9"[..]).unwrap(), Guess::Doubtful(3));
    }
}
