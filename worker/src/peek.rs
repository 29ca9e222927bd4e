//! Answers a question for the end of a file, while its program runs.

use std::io;
use std::path::Path;

use gleaner_protocol::peek::{PEEK_BYTES, PeekAnswer, PeekQuestion};
use gleaner_workunits::output::Output;

use crate::scratch::open_inside;

const NAMES_SHOWN: usize = 20;

/// It blocks.
pub fn answer(folder: &Path, PeekQuestion { ticket, file, .. }: &PeekQuestion) -> PeekAnswer {
    let content = open_inside(folder, file).and_then(|file| Output::end_of(file, PEEK_BYTES));
    let cause = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => format!("there is none yet; the folder has {}", listing(folder)),
        _ => error.to_string(),
    };
    PeekAnswer { ticket: *ticket, content: content.map_err(cause) }
}

fn listing(folder: &Path) -> String {
    let entries = folder.read_dir().into_iter().flatten().flatten().take(NAMES_SHOWN + 1);
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().display().to_string()));
    names.sort();
    match names.len() {
        0 => "nothing".to_owned(),
        1..=NAMES_SHOWN => names.join(", "),
        _ => names[..NAMES_SHOWN].join(", ") + " and more",
    }
}
