//! Core-hours for a period, as a page and as CSV.

use askama::Template;
use axum::extract::RawQuery;
use axum::response::Response;
use chrono::NaiveDate;
use gleaner_protocol::jobs::PageQuery;
use gleaner_protocol::usage::{self, Grouping, Usage, UsageQuery};
use gleaner_workunits::invalid;

use super::form::Form;
use super::visit::{self, Visit};
use super::{downloads, show};
use crate::api::App;
use crate::error::Result;

#[derive(Template)]
#[template(path = "report.html")]
struct ReportPage {
    visit: Visit,
    form: Form,
    by: Grouping,
    rows: Vec<Usage>,
}

impl ReportPage {
    fn totals(&self) -> [f64; 3] {
        std::array::from_fn(|column| self.rows.iter().map(|row| row.hours()[column]).sum())
    }
}

fn day(form: &mut Form, name: &'static str) -> Option<NaiveDate> {
    let day = form.optional::<String>(name)?.parse();
    form.check(name, day.map_err(|_| "write a day as 2027-01-31"))
}

async fn read(app: App, visit: Visit, query: Option<String>) -> Result<ReportPage> {
    let mut form = Form::with(form_urlencoded::parse(query.unwrap_or_default().as_bytes()));
    let by = form.optional("by").unwrap_or_default();
    let period = UsageQuery { from: day(&mut form, "from"), to: day(&mut form, "to"), by };
    let (user, mut rows, mut next) = (visit.user()?, Vec::new(), PageQuery::default());
    while form.is_sound()
        && let Some(page) = form.blame(app.usage(user, period, &next).await)?
        && !page.items.is_empty()
    {
        rows.extend(page.items);
        next.after = Some(page.cursor);
    }
    Ok(ReportPage { visit, form, by, rows })
}

pub async fn page(app: App, visit: Visit, RawQuery(query): RawQuery) -> Result<Response> {
    let report = read(app, visit, query).await?;
    visit::page(report.form.status(), &report)
}

pub async fn csv(app: App, visit: Visit, RawQuery(query): RawQuery) -> Result<Response> {
    let (ReportPage { form, by, rows, .. }, mut text) =
        (read(app, visit, query).await?, Vec::new());
    if let Some(error) = ["from", "to", "by"].iter().find_map(|name| form.error(name)) {
        return Err(invalid!("{error}").into());
    }
    usage::write_csv(&rows, by, &mut text)?;
    Ok(downloads::attachment("core-hours.csv", text))
}
