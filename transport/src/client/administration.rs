//! The calls about users, tokens, projects, clusters, workers, volunteers and the grid's log.

use gleaner_protocol::accounts::{
    ClusterChange, Credentials, Identity, LoginLink, NewCluster, NewPassword, NewToken, NewUser,
    TokenStatus, User, UserChange,
};
use gleaner_protocol::cluster::Restraint;
use gleaner_protocol::events::{EventsQuery, JobEvent};
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::outlook::ClusterStatus;
use gleaner_protocol::projects::{NewProject, ProjectChange, ProjectStatus};
use gleaner_protocol::usage::{Usage, UsageQuery};
use gleaner_protocol::volunteers::{NewVolunteer, VolunteerChange, VolunteerStatus};
use gleaner_protocol::workers::WorkerStatus;
use gleaner_workunits::Name;
use reqwest::Method;

use super::{Client, Error};

impl Client {
    pub async fn identity(&self) -> Result<Identity, Error> {
        self.json(self.call(Method::GET, "identity")).await
    }

    /// An address that logs a browser in, once.
    pub async fn login_link(&self) -> Result<String, Error> {
        let link: LoginLink = self.json(self.call(Method::POST, "login-links")).await?;
        Ok(format!("{}{}", self.url, link.path))
    }

    pub async fn users(&self) -> Result<Vec<User>, Error> {
        self.every("users", &()).await
    }

    pub async fn add_user(&self, new: &NewUser) -> Result<Credentials, Error> {
        self.json(self.call(Method::POST, "users").json(new)).await
    }

    pub async fn change_user(&self, name: &Name, change: &UserChange) -> Result<User, Error> {
        self.json(self.call(Method::PATCH, &format!("users/{name}")).json(change)).await
    }

    pub async fn set_password(&self, name: &Name, new: &NewPassword) -> Result<(), Error> {
        self.send(self.call(Method::PUT, &format!("users/{name}/password")).json(new))
            .await
            .map(drop)
    }

    pub async fn tokens(&self) -> Result<Vec<TokenStatus>, Error> {
        self.every("tokens", &()).await
    }

    pub async fn add_token(&self, new: &NewToken) -> Result<Credentials, Error> {
        self.json(self.call(Method::POST, "tokens").json(new)).await
    }

    pub async fn revoke_token(&self, id: i64) -> Result<(), Error> {
        self.send(self.call(Method::DELETE, &format!("tokens/{id}"))).await.map(drop)
    }

    pub async fn confirm_tokens(&self) -> Result<(), Error> {
        self.send(self.call(Method::POST, "tokens/confirm")).await.map(drop)
    }

    pub async fn workers(&self) -> Result<Vec<WorkerStatus>, Error> {
        self.every("workers", &()).await
    }

    /// From a Unix time on, oldest first.
    pub async fn events(&self, since: i64, page: &PageQuery) -> Result<Page<JobEvent>, Error> {
        let call = self.call(Method::GET, "events").query(&EventsQuery { since: Some(since) });
        self.json(call.query(page)).await
    }

    pub async fn projects(&self) -> Result<Vec<ProjectStatus>, Error> {
        self.every("projects", &()).await
    }

    pub async fn add_project(&self, new: &NewProject) -> Result<ProjectStatus, Error> {
        self.json(self.call(Method::POST, "projects").json(new)).await
    }

    pub async fn change_project(
        &self,
        name: &Name,
        change: &ProjectChange,
    ) -> Result<ProjectStatus, Error> {
        self.json(self.call(Method::PATCH, &format!("projects/{name}")).json(change)).await
    }

    pub async fn clusters(&self) -> Result<Vec<ClusterStatus>, Error> {
        self.every("clusters", &()).await
    }

    pub async fn cluster(&self, name: &Name) -> Result<ClusterStatus, Error> {
        self.json(self.call(Method::GET, &format!("clusters/{name}"))).await
    }

    pub async fn add_cluster(&self, name: Name) -> Result<Credentials, Error> {
        self.json(self.call(Method::POST, "clusters").json(&NewCluster { name })).await
    }

    pub async fn change_cluster(
        &self,
        name: &Name,
        change: ClusterChange,
    ) -> Result<ClusterStatus, Error> {
        self.json(self.call(Method::PATCH, &format!("clusters/{name}")).json(&change)).await
    }

    pub async fn restrain(
        &self,
        name: &Name,
        restraint: Restraint,
    ) -> Result<ClusterStatus, Error> {
        self.json(self.call(Method::PUT, &format!("clusters/{name}/restraint")).json(&restraint))
            .await
    }

    pub async fn volunteers(&self) -> Result<Vec<VolunteerStatus>, Error> {
        self.every("volunteers", &()).await
    }

    pub async fn add_volunteer(&self, name: Name) -> Result<Credentials, Error> {
        self.json(self.call(Method::POST, "volunteers").json(&NewVolunteer { name })).await
    }

    pub async fn change_volunteer(
        &self,
        name: &Name,
        change: VolunteerChange,
    ) -> Result<VolunteerStatus, Error> {
        self.json(self.call(Method::PATCH, &format!("volunteers/{name}")).json(&change)).await
    }

    pub async fn usage(&self, query: &UsageQuery) -> Result<Vec<Usage>, Error> {
        self.every("usage", query).await
    }
}
