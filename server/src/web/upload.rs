//! A form with files, which go straight to a folder.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::Multipart;
use axum::extract::multipart::{Field, MultipartError};
use axum::http::StatusCode;
use gleaner_workunits::files::{InnerPath, MAX_FILES};
use gleaner_workunits::{Invalid, Size, invalid, packing};
use tempfile::TempDir;
use tokio::fs::{self, File};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::form::Form;
use super::visit::Visit;
use crate::error::{Error, Result};
use crate::service::Service;

pub const MAX_UPLOAD: usize = 2000 << 20;
/// The field whose files each get a unit, and their folder.
pub const EACH_FILE: &str = "inputs";
const MAX_TEXT: usize = 2 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(180);

pub struct Upload {
    pub form: Form,
    pub staging: TempDir,
    /// Where the job's paths start.
    pub root: PathBuf,
    /// Each with the field that it came in.
    files: Vec<(String, InnerPath)>,
}

async fn in_time<T>(step: impl Future<Output = Result<T, MultipartError>>) -> Result<T> {
    let late = |_| Error::Http(StatusCode::REQUEST_TIMEOUT, "the upload broke off".into());
    timeout(LONGEST_PAUSE, step).await.map_err(late)?.map_err(|error| match error.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => Error::Http(
            status,
            format!("a form takes at most {}; use `gleaner submit`", Size(MAX_UPLOAD as u64)),
        ),
        status => Error::Http(status, error.body_text()),
    })
}

async fn text_of(field: &mut Field<'_>, room: &mut usize) -> Result<String> {
    let mut text = Vec::new();
    while let Some(chunk) = in_time(field.chunk()).await? {
        *room =
            room.checked_sub(chunk.len()).ok_or_else(|| invalid!("the form has too much text"))?;
        text.extend(chunk);
    }
    Ok(String::from_utf8_lossy(&text).replace("\r\n", "\n"))
}

/// Says whether the name was free. Browsers send no permissions, so a program is known by its start.
async fn save(field: &mut Field<'_>, path: &Path) -> Result<bool> {
    let created = async {
        fs::create_dir_all(path.with_file_name("")).await?;
        File::create_new(path).await
    };
    let mut file = match created.await {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::AlreadyExists
                    | io::ErrorKind::NotADirectory
                    | io::ErrorKind::InvalidFilename
            ) =>
        {
            return Ok(false);
        }
        file => file?,
    };
    while let Some::<Bytes>(chunk) = in_time(field.chunk()).await? {
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    if packing::is_runnable(&packing::start_of(path)?) {
        file.set_permissions(Permissions::from_mode(0o700)).await?;
    }
    Ok(true)
}

impl Upload {
    /// The form's first field must be its `csrf`, so that nothing is stored for a forged one.
    pub async fn receive(service: &Service, visit: &Visit, mut parts: Multipart) -> Result<Self> {
        let staging = service.staging(visit.user()?)?;
        let (mut upload, mut room) = (
            Self {
                form: Form::default(),
                root: staging.path().to_owned(),
                staging,
                files: Vec::new(),
            },
            MAX_TEXT,
        );
        for _ in 0..MAX_FILES {
            let Some(mut field) = in_time(parts.next_field()).await? else {
                return visit.check_csrf(upload.form.raw("csrf")).map(|()| upload);
            };
            let name = field.name().unwrap_or_default().to_owned();
            let Some(file_name) = field.file_name().map(|name| name.replace("%22", "\"")) else {
                upload.form.put(name, text_of(&mut field, &mut room).await?);
                continue;
            };
            visit.check_csrf(upload.form.raw("csrf"))?;
            upload.form.put(&name, "");
            let folder = if name == EACH_FILE { EACH_FILE } else { "." };
            let path = (!file_name.is_empty()).then(|| {
                upload.form.check("files", format!("{folder}/{file_name}").parse::<InnerPath>())
            });
            let Some(Some(path)) = path else { continue };
            match save(&mut field, &upload.staging.path().join(&path)).await? {
                true => upload.files.push((name, path)),
                false => upload
                    .form
                    .refuse("files", format!("the name {path} is used twice, or is too long")),
            }
        }
        Err(invalid!("a form takes at most {MAX_FILES} files; use `gleaner submit`").into())
    }

    /// Where the server keeps the files means nothing to their sender.
    pub fn without_folder(&self, Invalid(text, field): Invalid) -> Invalid {
        let hide = |text: String, folder: &Path| {
            let folder = folder.display().to_string();
            text.replace(&format!("{folder}/"), "").replace(&folder, "the uploaded files")
        };
        Invalid([&self.root, self.staging.path()].into_iter().fold(text, hide), field)
    }

    pub fn has_files(&self) -> bool {
        !self.files.is_empty()
    }

    pub fn files_in<'a>(&'a self, field: &'a str) -> impl Iterator<Item = &'a InnerPath> {
        self.files.iter().filter(move |(name, _)| name == field).map(|(_, path)| path)
    }
}
