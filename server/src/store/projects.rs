//! Projects and their shares.

use gleaner_workunits::ids::Name;
use sqlx::query;

use super::Db;
use super::columns::{Columns, json};
use crate::error::{Error, Result};
use crate::rules::share::Share;

impl Db {
    /// Adds the project if it is new.
    pub async fn put_share(&mut self, project: &Name, share: &Share) -> Result<()> {
        query("INSERT INTO projects (name, share) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET share = $2")
            .bind(project.as_str())
            .bind(json(share)?)
            .execute(&mut *self.connection)
            .await?;
        Ok(())
    }

    pub async fn project_id(&mut self, name: &Name) -> Result<Option<i64>> {
        let select = query("SELECT id FROM projects WHERE name = $1").bind(name.as_str());
        select.fetch_optional(&mut *self.connection).await?.map(|row| row.integer("id")).transpose()
    }

    pub async fn share(&mut self, project: &Name) -> Result<Share> {
        let select = query("SELECT share FROM projects WHERE name = $1").bind(project.as_str());
        let row = select.fetch_optional(&mut *self.connection).await?;
        row.ok_or_else(|| Error::NotFound(format!("project {project}")))?.json("share")
    }

    pub async fn shares(&mut self) -> Result<Vec<(Name, Share)>> {
        let rows =
            query("SELECT * FROM projects ORDER BY name").fetch_all(&mut *self.connection).await?;
        rows.iter().map(|row| Ok((row.word("name")?, row.json("share")?))).collect()
    }
}
