//! The grid's log.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::events::{EventsQuery, JobEvent};
use gleaner_protocol::jobs::PageQuery;

use crate::api::{App, Query};
use crate::error::Result;
use crate::web::paging::{Listing, one_page};
use crate::web::show;
use crate::web::visit::{Visit, page};

#[derive(Template)]
#[template(path = "admin/events.html")]
struct EventsPage {
    visit: Visit,
    events: Listing<JobEvent>,
}

pub async fn list(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let (app, user) = (&app, visit.user()?);
    let events =
        one_page(query, async |it| app.all_events(user, EventsQuery::default(), &it).await).await?;
    page(StatusCode::OK, &EventsPage { visit, events })
}
