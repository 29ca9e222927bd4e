//! Puts a job's files into a folder of the user's, and replaces only what it has put there itself.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gleaner_protocol::jobs::{EARLIER_FOLDER, FAILED_FOLDER, UnitResult};
use gleaner_workunits::files::SmallFile;
use gleaner_workunits::{Digest, StoredFile, digest, durable, invalid};
use walkdir::WalkDir;

use super::{Client, Error, PATIENCE, retry};

pub struct Downloads {
    root: PathBuf,
    /// A file with a mark for each file that the job may yet replace, such as a failed unit's.
    ledger: PathBuf,
    marks: HashSet<Digest>,
    fetched_ahead: HashMap<Digest, SmallFile>,
    /// All outputs go into the root, under their file names.
    pub is_flat: bool,
}

fn content(path: &Path) -> io::Result<Digest> {
    Ok(digest::measure(File::open(path)?)?.0)
}

impl Downloads {
    pub fn open(root: &Path, ledger: PathBuf) -> Self {
        let marks =
            fs::read_to_string(&ledger).unwrap_or_default().lines().flat_map(str::parse).collect();
        Self { root: root.to_owned(), ledger, marks, fetched_ahead: HashMap::new(), is_flat: false }
    }

    fn mark(&self, path: &Path, content: Digest) -> Digest {
        Digest::of(format!("{content} {}", path.strip_prefix(&self.root).unwrap_or(path).display()))
    }

    /// Whether the file is just as this job once wrote it.
    pub fn is_replaceable(&self, path: &Path) -> bool {
        content(path).is_ok_and(|content| self.marks.contains(&self.mark(path, content)))
    }

    /// Before the file is written, so that none is ever there without its mark.
    pub fn note(&mut self, path: &Path, content: Digest) -> io::Result<()> {
        let mark = self.mark(path, content);
        if !self.marks.insert(mark) {
            return Ok(());
        }
        fs::create_dir_all(self.ledger.with_file_name(""))?;
        let mut ledger = File::options().create(true).append(true).open(&self.ledger)?;
        ledger.write_all(format!("{mark}\n").as_bytes())
    }

    /// Spares the saving of these units a request for each small output.
    pub async fn fetch_ahead(
        &mut self,
        client: &Client,
        units: &[UnitResult],
    ) -> Result<(), Error> {
        let outputs = units.iter().flat_map(|unit| unit.outputs.iter().map(move |it| (unit, it)));
        let wanted = outputs.filter(|(unit, file)| {
            file.size <= SmallFile::LARGEST && !self.place(unit, file).exists()
        });
        let wanted = Vec::from_iter(wanted.map(|(_, file)| file.sha256));
        self.fetched_ahead.clear();
        for some in wanted.chunks(SmallFile::MOST_ASKED) {
            self.fetched_ahead.extend(retry(PATIENCE, || client.small_blobs(some)).await?);
        }
        Ok(())
    }

    pub async fn save(&mut self, client: &Client, unit: &UnitResult) -> Result<(), Error> {
        let failed = self.root.join(FAILED_FOLDER).join(unit.index.to_string());
        let outputs = unit.outputs.iter().map(|file| (self.place(unit, file), file));
        let files = Vec::from_iter(
            outputs.chain(unit.failure_files.iter().map(|it| (failed.join(&it.path), it))),
        );
        self.set_discarded_aside(unit)?;
        if !self.marks.is_empty() {
            self.clear(
                &failed,
                files.iter().map(|(path, it)| self.mark(path, it.sha256)).collect(),
            );
        }
        for (path, file) in files {
            if path.starts_with(&failed) {
                self.note(&path, file.sha256)?;
            }
            fetch(client, file, self.fetched_ahead.get(&file.sha256), &path)
                .await
                .map_err(|error| Error::Download(path, error.into()))?;
        }
        Ok(())
    }

    fn place(&self, unit: &UnitResult, file: &StoredFile) -> PathBuf {
        match self.is_flat {
            true => self.root.join(file.path.file_name()),
            false => self.root.join(unit.index.to_string()).join(&file.path),
        }
    }

    /// Moves the files of a result from before a retry out of the way.
    fn set_discarded_aside(&self, unit: &UnitResult) -> io::Result<()> {
        for file in unit.discarded_files.iter().filter(|file| !unit.outputs.contains(file)) {
            let path = self.place(unit, file);
            if content(&path).is_ok_and(|found| found == file.sha256) {
                let earlier = self.root.join(EARLIER_FOLDER);
                let places = (1..)
                    .map(|it| earlier.join(format!("retry-{it}/{}/{}", unit.index, file.path)));
                let place = places.into_iter().find(|it| !it.exists()).unwrap_or_default();
                fs::create_dir_all(place.with_file_name(""))?;
                fs::rename(path, place)?;
            }
        }
        Ok(())
    }

    /// Removes what an earlier failure left, but for the files with these marks.
    fn clear(&self, folder: &Path, current: HashSet<Digest>) {
        let entries = Vec::from_iter(WalkDir::new(folder).into_iter().flatten());
        for path in entries.iter().rev().map(|entry| entry.path()) {
            let mark =
                path.is_file().then(|| content(path).map(|it| self.mark(path, it)).ok()).flatten();
            let _ = match mark.filter(|it| self.marks.contains(it) && !current.contains(it)) {
                Some(_) => fs::remove_file(path),
                None => fs::remove_dir(path),
            };
        }
    }
}

/// The file appears whole or not at all. One that is there already is not fetched again.
async fn fetch(
    client: &Client,
    file: &StoredFile,
    at_hand: Option<&SmallFile>,
    path: &Path,
) -> Result<(), Error> {
    if path.is_file() && content(path)? == file.sha256 {
        return Ok(());
    } else if path.symlink_metadata().is_ok() {
        let advice = "move it away, or choose another folder";
        return Err(
            invalid!("a file is there that is not this job's, or was edited; {advice}").into()
        );
    }
    let partial = path.with_file_name(format!("{}{}", durable::UNPUBLISHED, file.sha256));
    fs::create_dir_all(path.with_file_name(""))?;
    match at_hand {
        Some(SmallFile(content)) => fs::write(&partial, content)?,
        None => retry(PATIENCE, || client.download(file.sha256, &partial)).await?,
    }
    if file.executable {
        let mode = fs::metadata(&partial)?.permissions().mode();
        fs::set_permissions(&partial, PermissionsExt::from_mode(mode | (mode & 0o444) >> 2))?;
    }
    Ok(fs::rename(partial, path)?)
}
