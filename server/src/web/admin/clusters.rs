//! Adding and retiring clusters.

use askama::Template;
use axum::response::Response;
use gleaner_protocol::accounts::{ClusterChange, Role};
use gleaner_protocol::jobs::PageQuery;
use gleaner_protocol::outlook::{ClusterState, ClusterStatus};
use gleaner_workunits::Name;

use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::rules::rights::Rank;
use crate::web::form::{Form, Posted};
use crate::web::paging::{Listing, one_page};
use crate::web::visit::{Visit, page};
use crate::web::{show, tokens};

#[derive(Template)]
#[template(path = "admin/clusters.html")]
struct ClustersPage {
    visit: Visit,
    clusters: Listing<ClusterStatus>,
    retired: Vec<Name>,
    form: Form,
}

async fn render(app: &App, visit: Visit, query: PageQuery, form: Form) -> Result<Response> {
    let user = visit.user()?;
    user.require(Rank::Admin)?;
    let mut clusters = one_page(query, async |it| app.clusters(user, &it).await).await?;
    let retired = clusters.items.extract_if(.., |it| it.state == ClusterState::Retired);
    let retired = retired.map(|it| it.name).collect();
    page(form.status(), &ClustersPage { visit, clusters, retired, form })
}

pub async fn list(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    render(&app, visit, query, Form::default()).await
}

pub async fn add(app: App, visit: Visit, Posted(mut form): Posted) -> Result<Response> {
    if let Some(name) = form.required("name")
        && let Some(added) = form.blame(app.add_cluster(visit.user()?.clone(), name).await)?
    {
        return tokens::hand_over(visit, added, Role::Cluster, "admin/clusters".into());
    }
    render(&app, visit, PageQuery::default(), form).await
}

pub async fn change(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Posted(form): Posted,
) -> Result<Response> {
    app.change_cluster(visit.user()?, &name, ClusterChange { retired: form.has("retired", "on") })
        .await?;
    Ok(visit.go("admin/clusters"))
}
