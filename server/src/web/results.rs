//! The results and plots on a job's page. The view is all in the address.

use std::num::NonZero;

use gleaner_protocol::jobs::{Columns, JobStatus};
use gleaner_protocol::table::{Column, Table, TableQuery};
use gleaner_workunits::results::INDEX;

use super::form::{self, Form};
use super::visit::Visit;
use crate::api::App;
use crate::error::{Error, Result};
use crate::plots::{Choice, Target};
use crate::service::{Excerpt, View};

const ROWS: NonZero<usize> = NonZero::new(15).unwrap();
const TABLE_KEYS: [&str; 4] = ["sort", "reverse", "where", "limit"];
const PLOT_KEYS: [&str; 3] = ["plot", "x", "y"];

/// All that the CSV has with its usage, but the answer comes before the circumstances.
pub fn columns(columns: &Columns) -> Vec<(String, Column)> {
    let mut all = Table::new(columns).with_usage().columns().to_vec();
    all.sort_by_key(|(name, column)| match column {
        Column::Own(_) => !(name == INDEX || (name == "stdout" && columns.fields.is_empty())),
        _ => false,
    });
    all
}

pub struct Results {
    /// The address's query, without the place in it.
    pub form: Form,
    pub query: TableQuery,
    pub columns: Vec<(String, Column)>,
    pub from: i64,
    pub excerpt: Excerpt,
}

impl Results {
    pub async fn read(app: &App, visit: &Visit, job: &JobStatus) -> Result<Self> {
        let mut address = visit.query();
        let from = address.optional::<i64>("from").unwrap_or(0).max(0);
        let is_known = |key: &str| TABLE_KEYS.contains(&key) || PLOT_KEYS.contains(&key);
        let known =
            address.pairs().iter().filter(|(key, value)| is_known(key) && !value.trim().is_empty());
        let mut form = Form::with(known.cloned());
        let [value, x, y] = PLOT_KEYS.map(|key| form.all(key).next().map(String::from));
        let query = TableQuery::from_pairs(form.pairs());
        let query = form.check("where", query).unwrap_or_default();
        let mut excerpt = Excerpt::default();
        if form.is_sound() {
            let view = View { query: query.clone(), choice: Choice { value, x, y } };
            match app.0.excerpt(visit.user()?, job.id, view, (from, ROWS)).await {
                Err(Error::Invalid(error)) => form.refuse("where", error),
                read => excerpt = read?,
            }
        }
        Ok(Self { form, query, columns: columns(&job.columns), from, excerpt })
    }

    /// Whether it is sorted or filtered.
    pub fn is_picked(&self) -> bool {
        self.query != TableQuery::default()
    }

    pub fn pairs_but(&self, keys: &[&str]) -> Vec<(String, String)> {
        self.form.pairs().iter().filter(|(key, _)| !keys.contains(&key.as_str())).cloned().collect()
    }

    fn link(
        &self,
        dropped: &[&str],
        added: impl IntoIterator<Item = (&'static str, String)>,
    ) -> String {
        let mut pairs = self.pairs_but(dropped);
        pairs.extend(added.into_iter().map(|(key, value)| (key.to_owned(), value)));
        format!("?{}#results", form::encode(&pairs))
    }

    pub fn order_of(&self, name: &str) -> Option<&'static str> {
        let is_sorted = self.query.sort.as_deref().unwrap_or(INDEX) == name;
        is_sorted.then_some(if self.query.reverse { "descending" } else { "ascending" })
    }

    /// The smallest first, unless that is how it is.
    pub fn sorted_by(&self, name: &str) -> String {
        let reverse =
            (self.order_of(name) == Some("ascending")).then(|| ("reverse", "true".to_owned()));
        self.link(&["sort", "reverse"], [("sort", name.to_owned())].into_iter().chain(reverse))
    }

    pub fn first(&self) -> String {
        self.page_from(0)
    }

    pub fn next(&self) -> Option<String> {
        self.excerpt.next.map(|from| self.page_from(from))
    }

    fn page_from(&self, from: i64) -> String {
        self.link(&[], (from > 0).then(|| ("from", from.to_string())))
    }

    pub fn previous(&self) -> Option<String> {
        let from = self.from - ROWS.get() as i64;
        (self.is_picked() && from > 0).then(|| self.page_from(from))
    }

    pub fn cleared(&self) -> String {
        self.link(&TABLE_KEYS, [])
    }

    /// What follows a download's path.
    pub fn download_query(&self) -> String {
        let pairs = self.pairs_but(&PLOT_KEYS);
        if pairs.is_empty() { String::new() } else { format!("?{}", form::encode(&pairs)) }
    }

    /// From the job's page.
    pub fn link_to(&self, target: &Target) -> String {
        match target {
            Target::Unit(index) => format!("?unit={index}"),
            Target::Rows(conditions) => {
                self.link(&[], conditions.iter().map(|it| ("where", it.to_string())))
            }
        }
    }
}
