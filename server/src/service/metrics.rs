//! The grid's state in Prometheus's text format. Labels are `Name`s, which need no escaping.

use std::collections::BTreeMap;
use std::fmt::Write;

use gleaner_protocol::cluster::ByState;
use gleaner_protocol::jobs::{JobFilter, PageQuery, UnitCounts};

use super::Service;
use crate::error::Result;
use crate::model::{Account, now};

const JOBS_COUNTED: i64 = 100_000;

/// By name and help, and then by labels.
#[derive(Default)]
struct Metrics(BTreeMap<(&'static str, &'static str), BTreeMap<String, f64>>);

impl Metrics {
    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &str,
        value: impl Into<Option<f64>>,
    ) {
        if let Some(value) = value.into() {
            *self.0.entry((name, help)).or_default().entry(labels.to_owned()).or_default() += value;
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for ((name, help), samples) in &self.0 {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(text, "# HELP gleaner_{name} {help}\n# TYPE gleaner_{name} {kind}");
            text.extend(
                samples
                    .iter()
                    .map(|(labels, value)| format!("gleaner_{name}{{{labels}}} {value}\n")),
            );
        }
        text
    }
}

impl Service {
    pub async fn metrics(&self, caller: &Account) -> Result<String> {
        let mut metrics = Metrics::default();
        metrics.add(
            "build_info",
            "The server's version.",
            concat!("version=\"", env!("CARGO_PKG_VERSION"), "\""),
            1.0,
        );
        for project in self.projects(caller, &PageQuery::default()).await?.items {
            let labels = format!("project=\"{}\"", project.name);
            metrics.add(
                "stored_bytes",
                "What counts toward the quota.",
                &labels,
                project.stored_bytes as f64,
            );
            metrics.add(
                "quota_bytes",
                "The storage quota.",
                &labels,
                project.quota.0.map(|size| size.0 as f64),
            );
        }

        let (mut db, filter) =
            (self.store.read().await?, JobFilter { project: None, ended: Some(false) });
        for job in db.jobs_before(i64::MAX, &filter, caller.scope(), JOBS_COUNTED).await? {
            let labels =
                |state: &str| format!("project=\"{}\",state=\"{state}\"", job.spec.project);
            metrics.add(
                "jobs",
                "Jobs that have not ended.",
                &labels(job.progress.state().as_str()),
                1.0,
            );
            let UnitCounts { waiting, running, done, failed, .. } = job.progress.counts();
            for (state, count) in
                [("waiting", waiting), ("running", running), ("done", done), ("failed", failed)]
            {
                metrics.add(
                    "units",
                    "The units of jobs that have not ended.",
                    &labels(state),
                    count as f64,
                );
            }
        }

        for cluster in db.clusters(now()).await? {
            let labels = format!("cluster=\"{}\"", cluster.name);
            let ByState { idle, owner, placeholder, unavailable } = cluster.profile.nodes;
            for (state, count) in [
                ("idle", idle),
                ("owner", owner),
                ("placeholder", placeholder),
                ("unavailable", unavailable),
            ] {
                metrics.add(
                    "nodes",
                    "Nodes at the latest poll.",
                    &format!("{labels},state=\"{state}\""),
                    f64::from(count),
                );
            }
            let held = db.outlook(cluster.id, now()).await?.and_then(|outlook| outlook.measured);
            let mut add = |name, help, value: Option<f64>| metrics.add(name, help, &labels, value);
            add(
                "silence_seconds",
                "Since the scavenger last called.",
                cluster.silence.map(|it| it.seconds()),
            );
            add(
                "backing_off",
                "1 while the scavenger is in trouble.",
                Some(cluster.profile.is_backing_off.into()),
            );
            add(
                "harvested_core_seconds_total",
                "Core time that was kept.",
                Some(cluster.kept as f64 / 1000.0),
            );
            add("held_mean_seconds", "Owner jobs' mean held time.", held.map(|it| it.held_mean_s));
        }
        Ok(metrics.text())
    }
}
