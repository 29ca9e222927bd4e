//! Core-hours for a period, as a page and as CSV.

use askama::Template;

use axum::response::Response;
use chrono::NaiveDate;

use gleaner_protocol::usage::{self, Grouping, Usage, UsageQuery};

use super::form::Form;
use super::paging::all_pages;
use super::visit::{self, Visit};
use super::{downloads, show};
use crate::api::App;
use crate::error::Result;

const HOURS: [&str; 3] = ["In units", "Of those, kept", "In MPI jobs"];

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

async fn read(app: App, visit: Visit) -> Result<ReportPage> {
    let mut form = visit.query();
    let by = form.optional("by").unwrap_or_default();
    let period = UsageQuery { from: day(&mut form, "from"), to: day(&mut form, "to"), by };
    let rows = all_pages(async |it| app.usage(visit.user()?, period, &it).await).await;
    let rows = form.blame(rows)?.filter(|_| form.is_sound()).unwrap_or_default();
    Ok(ReportPage { visit, form, by, rows })
}

pub async fn page(app: App, visit: Visit) -> Result<Response> {
    let report = read(app, visit).await?;
    visit::page(report.form.status(), &report)
}

pub async fn csv(app: App, visit: Visit) -> Result<Response> {
    let (report, mut text) = (read(app, visit).await?, Vec::new());
    if !report.form.is_sound() {
        return visit::page(report.form.status(), &report);
    }
    usage::write_csv(&report.rows, report.by, &mut text)?;
    Ok(downloads::attachment("core-hours.csv", text))
}
