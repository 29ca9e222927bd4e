//! Finds the files that a job names for all its units.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::Result;
use super::named_files::Neighbours;
use crate::files::InnerPath;
use crate::job::JobFile;
use crate::pattern::{Found, Kind, Pattern, unreadable};
use crate::{Field, Size, digest, expression, invalid, script};

expression!(SCRIPT = r"(?i)\.(?:bash|jl|js|lua|m|pl|py|r|rb|sh|tcl)$");
/// Of a larger program in place, only a digest is kept.
const NOTED_WHOLE: Size = Size::mebibytes(1);

pub struct Inputs<'a> {
    pub job: &'a JobFile,
    pub folder: &'a Path,
    /// A folder that is never among the job's files.
    pub skip: Option<&'a Path>,
}

impl Inputs<'_> {
    pub fn missing(&self, pattern: &Pattern) -> crate::Invalid {
        let is_misplaced = self.job.shared.contains(pattern) && pattern.as_str().contains('{');
        let hint = if is_misplaced { "; a path with a parameter belongs in `files`" } else { "" };
        invalid!("there is no {:?} in {}{hint}", pattern.as_str(), self.folder.display())
    }

    fn find(&self, pattern: &Pattern) -> Result<Found> {
        let find = if self.job.in_place { Pattern::find_in_place } else { Pattern::find };
        let found = find(pattern, self.folder, self.skip)?;
        if found.is_empty() { Err(self.missing(pattern)) } else { Ok(found) }
    }

    /// As in a shell, hidden files such as `.DS_Store` match only a pattern that names some.
    pub fn each_file(&self, pattern: &Pattern) -> Result<Found> {
        let dots = |path: &str| {
            path.split('/').filter(|part| part.len() > 1 && part.starts_with('.')).count()
        };
        let mut found = self.find(pattern)?;
        found.retain(|path, kind| {
            *kind != Kind::Folder && dots(path.as_str()) <= dots(pattern.as_str())
        });
        Ok(found)
    }

    /// In place, a wildcard or a folder may well come to hold what units write, so those need only exist.
    fn under(&self, key: &str, patterns: &[Pattern]) -> Result<Found> {
        let find = |pattern: &Pattern| match self.job.in_place
            && !self.folder.join(pattern.as_str()).is_file()
        {
            true if pattern.matching_paths(self.folder)?.is_empty() => Err(self.missing(pattern)),
            true => Ok(Found::new()),
            false => self.find(pattern),
        };
        let found = patterns.iter().map(find).collect::<Result<Vec<_>>>();
        Ok(found
            .map_err(|error| error.within(key).about(Field::Files))?
            .into_iter()
            .flatten()
            .collect())
    }

    /// Those that each unit gets a copy of, with the job's own program, and those that units share.
    /// In place, only the files whose change makes it another job.
    pub fn for_all_units(&self) -> Result<(Found, Found)> {
        let job = self.job;
        let (mut files, mut shared) =
            (self.under("files", &job.files)?, self.under("shared", &job.shared)?);
        files.retain(|path, _| !shared.contains_key(path));
        if job.in_place {
            let script = job.command.get(1).filter(|it| job.array.is_none() && SCRIPT.is_match(it));
            let script =
                script.and_then(|it| it.parse().ok()).filter(|it| self.folder.join(it).is_file());
            files.extend(script.map(|path: InnerPath| (path, Kind::File)));
            shared.clear();
        }
        let is_given =
            |name: &str| files.keys().chain(shared.keys()).any(|file| file.as_str() == name);
        if let Some(program) = job.own_program()? {
            if !self.folder.join(&program).is_file() {
                let folder = self.folder.display();
                return Err(
                    invalid!(Command: "command: there is no program {:?} in {folder}", job.program()),
                );
            }
            shared.remove(&program);
            files.append(&mut self.find(&Pattern::literal(program))?);
        } else if is_given(job.program()) && which::which(job.program()).is_err() {
            let program = job.program();
            return Err(
                invalid!(Command: "command: write \"./{program}\" to run the job's own file of that name"),
            );
        }
        Ok((files, shared))
    }

    /// Those beside the others that are sent since every unit's command names them.
    pub fn named(&self, files: &Found, shared: &Found) -> Result<Found> {
        if self.job.in_place {
            Ok(Found::new())
        } else {
            Neighbours::new(self).named(&[files, shared])
        }
    }

    /// What an update needs to know of a file in place.
    pub fn note_on(&self, path: &InnerPath) -> Result<Vec<u8>> {
        let file = self.folder.join(path);
        let is_run = self.job.command.iter().take(2).any(|word| word.parse().as_ref() == Ok(path));
        if is_run && script::is_from_windows(&file) {
            return Err(invalid!(Command:
                "{path} has Windows line ends or a byte-order mark, and in place it runs as it is; `dos2unix` mends it"
            ));
        }
        let note = file.metadata().and_then(|about| match about.len() > NOTED_WHOLE.0 {
            true => Ok(digest::measure(File::open(&file)?)?.0.to_string().into_bytes()),
            false => fs::read(&file),
        });
        note.map_err(|error| unreadable(path.as_ref(), &error))
    }

    /// With all that single units may name, so that no table need be read.
    pub fn all_that_may_count(&self) -> Result<Vec<PathBuf>> {
        let (mut found, mut shared) = self.for_all_units()?;
        found.append(&mut self.named(&found, &shared)?);
        found.append(&mut shared);
        for pattern in self.job.unit_files.iter().filter(|_| !self.job.in_place) {
            let start = pattern.as_str().split(['{', '*', '?', '[']).next().unwrap_or_default();
            let above = start.rsplit_once('/').map_or(".", |(above, _)| above).parse()?;
            found.append(&mut Pattern::literal(above).find_in_place(self.folder, self.skip)?);
        }
        if let Some(pattern) = self.job.split.each_file() {
            found.append(&mut self.each_file(pattern)?);
        }
        let lists =
            self.job.split.files().into_iter().filter(|_| self.job.split.each_file().is_none());
        let paths = found.keys().map(InnerPath::as_str).chain(lists.map(Pattern::as_str));
        Ok(paths.map(|path| self.folder.join(path)).collect())
    }
}
