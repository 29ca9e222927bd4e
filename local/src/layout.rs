//! Writes a job's results into its run's folder, and moves those of earlier versions aside.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use gleaner_protocol::jobs::{
    AttemptLog, AttemptsQuery, EARLIER_FOLDER, FAILED_FOLDER, JobStatus, UnitResult,
};
use gleaner_protocol::table::Table;
use gleaner_protocol::transcript::Transcript;
use gleaner_server::ResultsFile;
use gleaner_transport::client::{Client, Downloads};
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::{Digest, JobId, digest, durable};
use tempfile::NamedTempFile;

use crate::{Console, RunFolder};

const FIRST_JOB: JobId = JobId(1);

/// Absent if the unit has no output files.
fn files_of(row: &UnitResult) -> Option<Digest> {
    (!row.outputs.is_empty()).then(|| Digest::of(format!("{:?}", row.outputs)))
}

fn move_if_there(from: &Path, to: &Path) -> io::Result<()> {
    if from.exists() && !to.exists() { fs::rename(from, to) } else { Ok(()) }
}

impl RunFolder {
    pub fn failed_log(&self) -> PathBuf {
        self.0.join("failed.log")
    }

    fn page(&self) -> PathBuf {
        self.0.join("results.html")
    }

    /// Writes the table, the output files, and the attempts of the units that failed. A page that an
    /// earlier run has written is kept up to date.
    pub(crate) async fn write_results(
        &self,
        client: &Client,
        status: &JobStatus,
        with_page: bool,
        console: &dyn Console,
    ) -> Result<()> {
        let mut shown = client.status(self.notes()?.shown.unwrap_or(FIRST_JOB), None).await?;
        while let Some(next) = shown.replaced_by.filter(|_| shown.id != status.id) {
            let place = self.set_aside(client, &shown, next).await?;
            console.say(&format!(
                "the results of version {} are in {}",
                shown.version,
                place.display()
            ));
            self.note(|notes| notes.shown = Some(next))?;
            shown = client.status(next, None).await?;
        }

        let mut downloads = Downloads::open(&self.0, self.state().join("written"));
        let (mut table, mut failed) = (durable::draft(&self.table())?, Vec::new());
        let (columns, mut obstacle) = (Table::new(&status.columns), None);
        columns.write_header(&mut table)?;
        let with_page = with_page || downloads.is_replaceable(&self.page());
        let mut page = with_page.then(|| ResultsFile::new(status)).transpose()?;
        let write_page = async |rows: Vec<UnitResult>| {
            let mut text = Vec::new();
            downloads.fetch_ahead(client, &rows).await?;
            for row in rows {
                columns.write_row(&row, &mut text)?;
                page.iter_mut().for_each(|page| page.offer(&row));
                // A file that is in the way holds up no other.
                let saved = downloads.save(client, &row).await;
                obstacle = obstacle.take().or(saved.err());
                failed.extend((row.state == UnitState::Failed).then_some(row.index));
            }
            anyhow::Ok(table.write_all(&text)?)
        };
        client.each_result(status.id, write_page).await?;
        self.publish(table, &self.table(), &mut downloads, console)?;
        if let Some(page) = page {
            let mut draft = durable::draft(&self.page())?;
            draft.write_all(page.to_string().as_bytes())?;
            self.publish(draft, &self.page(), &mut downloads, console)?;
            console.say(&format!("the table and its plots are in {}", self.page().display()));
        }
        if let Some(error) = obstacle {
            bail!("{error}. The table is written, and the same command fetches what is missing");
        }

        if failed.is_empty() {
            let _ = fs::remove_dir(self.0.join(FAILED_FOLDER));
            if downloads.is_replaceable(&self.failed_log()) {
                fs::remove_file(self.failed_log())?;
            }
            return Ok(());
        }
        let (mut log, mut text) = (durable::draft(&self.failed_log())?, Transcript::default());
        let mut write = |it: &AttemptLog| anyhow::Ok(log.write_all(&text.news(it)?)?);
        for unit in failed {
            let mut query = AttemptsQuery { unit: Some(unit), ..AttemptsQuery::default() };
            client.each_attempt(status.id, &mut query, &mut write).await?;
        }
        self.publish(log, &self.failed_log(), &mut downloads, console)
    }

    /// Gives a version a folder of its own, with its table and the units' folders that its update
    /// does not have under the same index. It can be done again after a crash.
    async fn set_aside(&self, client: &Client, old: &JobStatus, update: JobId) -> Result<PathBuf> {
        let mut staying = HashMap::new();
        let note = async |rows: Vec<UnitResult>| {
            staying.extend(rows.iter().filter_map(|row| Some((row.index, files_of(row)?))));
            anyhow::Ok(())
        };
        client.each_result(update, note).await?;

        let place = RunFolder(self.0.join(EARLIER_FOLDER).join(old.version.to_string()));
        fs::create_dir_all(&place.0)?;
        move_if_there(&self.0.join(FAILED_FOLDER), &place.0.join(FAILED_FOLDER))?;
        move_if_there(&self.failed_log(), &place.failed_log())?;
        let mut downloads = Downloads::open(&place.0, self.state().join("written"));
        let (columns, mut table) = (Table::new(&old.columns), durable::draft(&place.table())?);
        columns.write_header(&mut table)?;
        let write_page = async |rows: Vec<UnitResult>| {
            let mut text = Vec::new();
            for mut row in rows {
                columns.write_row(&row, &mut text)?;
                let (name, files) = (row.index.to_string(), files_of(&row));
                let is_displaced = files.is_some() && files.as_ref() != staying.get(&row.index);
                if !is_displaced {
                    continue;
                }
                let folder = place.0.join(&name);
                move_if_there(&self.0.join(&name), &folder)?;
                row.outputs.retain(|file| !folder.join(&file.path).exists());
                downloads.save(client, &row).await?;
            }
            anyhow::Ok(table.write_all(&text)?)
        };
        client.each_result(old.id, write_page).await?;
        place.put(table, &place.table())?;
        Ok(place.0)
    }

    /// A run from cron must be able to end, so a version that is not the run's own is kept beside it.
    fn publish(
        &self,
        draft: NamedTempFile,
        path: &Path,
        downloads: &mut Downloads,
        console: &dyn Console,
    ) -> Result<()> {
        downloads.note(path, digest::measure(File::open(&draft)?)?.0)?;
        if path.exists() && !downloads.is_replaceable(path) {
            let end = path.extension().unwrap_or_default().display();
            let mut names =
                (1..).map(|number| path.with_extension(format!("earlier-{number}.{end}")));
            let kept = names.find(|it| !it.exists()).unwrap_or_default();
            fs::rename(path, &kept)?;
            console.say(&format!(
                "{} may hold changes of yours, and is kept as {}",
                path.display(),
                kept.display()
            ));
        }
        Ok(self.put(draft, path)?)
    }

    /// A draft is private, but the file is as open as its folder.
    fn put(&self, draft: NamedTempFile, path: &Path) -> io::Result<()> {
        let mode = fs::metadata(&self.0)?.permissions().mode();
        draft.as_file().set_permissions(PermissionsExt::from_mode(mode & 0o666))?;
        durable::publish(draft, path)
    }
}
