//! Projects and their shares.

use gleaner_protocol::projects::Quota;
use gleaner_workunits::{JobId, Name, Size};

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::{Error, Result};
use crate::rules::share::Share;

pub struct Project {
    pub name: Name,
    pub share: Share,
    pub quota: Quota,
    /// In bytes.
    pub stored: i64,
    pub public: bool,
    pub volunteers: bool,
    pub retired: bool,
}

fn project(row: &Row) -> Result<Project> {
    Ok(Project {
        name: row.word("name")?,
        share: row.json("share")?,
        quota: Quota(row.optional_integer("quota")?.map(|it| Size(it.unsigned_abs()))),
        stored: row.integer("stored")?,
        public: row.flag("public")?,
        volunteers: row.flag("volunteers")?,
        retired: row.flag("retired")?,
    })
}

impl Db {
    /// Adds the project if it is new.
    pub async fn put_share(&mut self, project: &Name, share: &Share) -> Result<()> {
        let insert = "INSERT INTO projects (name, share) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET share = $2";
        self.execute(insert, params![project.as_str(), json(share)?]).await
    }

    pub async fn project_id(&mut self, name: &Name) -> Result<Option<i64>> {
        let select = "SELECT id FROM projects WHERE name = $1";
        self.fetch_optional(select, params![name.as_str()])
            .await?
            .map(|row| row.integer("id"))
            .transpose()
    }

    pub async fn share(&mut self, project: &Name) -> Result<Share> {
        let select = "SELECT share FROM projects WHERE name = $1";
        let row = self.fetch_optional(select, params![project.as_str()]).await?;
        row.ok_or_else(|| Error::NotFound(format!("project {project}")))?.json("share")
    }

    /// By name.
    pub async fn projects(&mut self) -> Result<Vec<Project>> {
        self.fetch_all("SELECT * FROM projects ORDER BY name", params![])
            .await?
            .iter()
            .map(project)
            .collect()
    }

    pub async fn project(&mut self, name: &Name) -> Result<Project> {
        let select = "SELECT * FROM projects WHERE name = $1";
        let row = self.fetch_optional(select, params![name.as_str()]).await?;
        project(&row.ok_or_else(|| Error::NotFound(format!("project {name}")))?)
    }

    /// Comes before the job's own row says that it stores this much.
    pub(super) async fn count_as_stored(&mut self, job: JobId, bytes: i64) -> Result<()> {
        let update = "UPDATE projects SET stored = projects.stored + $2 - j.stored
             FROM jobs j WHERE j.id = $1 AND j.stored <> $2 AND projects.id = j.project_id";
        self.execute(update, params![job, bytes]).await
    }

    pub async fn put_project(&mut self, project: &Project) -> Result<()> {
        self.put_share(&project.name, &project.share).await?;
        let update = "UPDATE projects SET quota = $2, public = $3, volunteers = $4, retired = $5 WHERE name = $1";
        self.execute(
            update,
            params![
                project.name.as_str(),
                project.quota.0.map(|size| size.0.cast_signed()),
                project.public,
                project.volunteers,
                project.retired
            ],
        )
        .await
    }

    pub async fn public_projects(&mut self) -> Result<Vec<Name>> {
        let select = "SELECT name FROM projects WHERE public = 1 ORDER BY name";
        self.fetch_all(select, params![]).await?.iter().map(|row| row.word("name")).collect()
    }

    pub async fn full_projects(&mut self) -> Result<Vec<Name>> {
        let rows = self.fetch_all("SELECT name FROM full_projects", params![]).await?;
        rows.iter().map(|row| row.word("name")).collect()
    }
}
