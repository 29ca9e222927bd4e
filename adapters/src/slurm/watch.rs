//! Keeps what is known of the cluster up to date, with few requests to the controller.
//!
//! Each poll makes one cheap look at the queue. Everything else is asked for when a job has
//! changed, or when it is half a minute old.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gleaner_policy::snapshot::{Condition, digest};

use super::assemble::Observed;
use super::backlog::{Backlog, Sdiag};
use super::jobs::{self, JobRow, JobState, Layout};
use super::site::Site;
use super::{Slurm, nodes, reservations};
use crate::Error;

const REFRESH: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Watch {
    /// When the reservations were read, and all else with them.
    refreshed: Option<Instant>,
    /// The digest of the jobs when the nodes were read.
    jobs: u64,
    /// Where jobs are hidden: their count, what `sdiag` last said, and when the jobs' times held.
    pub hidden: Option<(Backlog, Sdiag, Instant)>,
}

/// Leaves out what changes only with time.
fn digest_of(jobs: &[JobRow]) -> u64 {
    let each =
        jobs.iter().map(|job| digest((&job.id, job.state, &job.nodes, &job.reason, job.tasks)));
    each.fold(0, u64::wrapping_add)
}

impl Slurm {
    pub(super) async fn update(&mut self) -> Result<(), Error> {
        self.update_site().await?;
        // After a failure, nothing that is known is trusted.
        let refreshed = self.watch.refreshed.take().filter(|then| then.elapsed() < REFRESH);
        let began = Instant::now();
        if refreshed.is_none() {
            let output = self.ask("scontrol --oneliner show reservation").await?;
            self.observed.reservations = reservations::parse(&output)?;
        }
        let is_clearing = self.observed.nodes.iter().any(|it| it.condition == Condition::Clearing);
        let is_stale = refreshed.is_none() || is_clearing;
        match self.observed.site.config.hides_jobs {
            true => self.update_hidden(is_stale).await?,
            false => self.update_listed(is_stale).await?,
        }
        self.watch.refreshed = refreshed.or(Some(began));
        Ok(())
    }

    pub(super) async fn update_site(&mut self) -> Result<(), Error> {
        let (site, cache) = (&mut self.observed.site, self.settings.cache.as_deref());
        if !site.is_fresh()
            && let Some(kept) = cache.and_then(Site::load)
        {
            *site = kept;
        }
        if !site.is_fresh() {
            *site = Site::read(&self.settings, self.user, site).await?;
            cache.into_iter().for_each(|file| site.save(file));
        }
        Ok(())
    }

    async fn update_listed(&mut self, is_stale: bool) -> Result<(), Error> {
        self.observed.hidden = None;
        self.read_jobs().await?;
        let jobs = digest_of(&self.observed.jobs);
        if std::mem::replace(&mut self.watch.jobs, jobs) != jobs || is_stale {
            self.read_nodes().await?;
            self.read_usage().await?;
        }
        self.read_exclusions().await
    }

    /// `squeue` shows little here, so the cheaper `sdiag` tells whether anything has happened.
    async fn update_hidden(&mut self, is_stale: bool) -> Result<(), Error> {
        let mut own = self.observed.jobs.iter().filter(|it| it.is_own(&self.settings, self.user));
        let is_settled =
            own.all(|it| it.state == JobState::Running && it.time_left > Some(REFRESH));
        if let Some((_, earlier, then)) = self.watch.hidden.filter(|_| !is_stale && is_settled) {
            let sdiag = Sdiag::parse(&self.ask("sdiag").await?)?;
            if !sdiag.has_news(earlier) {
                for job in &mut self.observed.jobs {
                    job.time_left = job.time_left.map(|left| left.saturating_sub(then.elapsed()));
                }
                self.count_hidden(sdiag);
                return Ok(());
            }
        }
        // Nodes first, so that a placeholder which starts meanwhile is not taken for a hidden job.
        self.read_nodes().await?;
        self.read_jobs().await?;
        self.count_hidden(Sdiag::parse(&self.ask("sdiag").await?)?);
        self.read_usage().await
    }

    fn backlog_file(&self) -> PathBuf {
        self.settings.folder.join("backlog")
    }

    /// So that a placeholder is not taken for a hidden job that has just come.
    pub(super) fn count_submission(&mut self) {
        let file = self.backlog_file();
        if let Some((backlog, ..)) = &mut self.watch.hidden {
            backlog.submitted();
            backlog.save(&file);
        }
    }

    fn count_hidden(&mut self, sdiag: Sdiag) {
        let file = self.backlog_file();
        let own = self.observed.jobs.iter().filter(|job| job.is_own(&self.settings, self.user));
        let before = self.watch.hidden.map_or_else(|| Backlog::load(&file), |(it, ..)| it);
        let mut backlog = before;
        let waiting = backlog.update(sdiag, &Vec::from_iter(own));
        self.observed.hidden = Some((waiting, backlog.arrivals(sdiag)));
        if backlog != before {
            backlog.save(&file);
        }
        self.watch.hidden = Some((backlog, sdiag, Instant::now()));
    }

    async fn read_jobs(&mut self) -> Result<(), Error> {
        let folder = self.settings.folder.to_string_lossy();
        let layout = Layout::new(&folder, &self.observed.site.config);
        // A long queue would otherwise be in memory twice.
        self.observed.jobs.retain(|job| job.is_own(&self.settings, self.user));
        self.observed.jobs.shrink_to_fit();
        let (call, mut rows) =
            (self.call(&format!("squeue --all --noheader {}", layout.format())), Vec::new());
        let take = |part: &mut Vec<u8>| {
            let used = jobs::add_whole_rows(&mut rows, part, layout);
            part.drain(..used);
        };
        let rest = call.reply_in_parts(take).await?.accepting(&[0])?;
        self.observed.jobs = jobs::parse(rows, &rest, layout)?;
        let Observed { site, jobs, .. } = &mut self.observed;
        let own = jobs.iter().filter(|job| job.is_own(&self.settings, self.user));
        let newest = own.min_by_key(|job| (job.elapsed, Reverse(job.id.parse::<u32>().ok())));
        if newest.is_some_and(|job| site.learn_from(job, &self.settings)) {
            self.settings.cache.iter().for_each(|file| site.save(file));
        }
        Ok(())
    }

    pub(super) async fn read_nodes(&mut self) -> Result<(), Error> {
        let output = self.ask(&format!("sinfo --all --noheader --Node {}", nodes::FORMAT)).await?;
        self.observed.nodes = nodes::parse(&output)?;
        Ok(())
    }

    /// Asks only where some limit counts the placeholders together with other jobs.
    async fn read_usage(&mut self) -> Result<(), Error> {
        if !self.observed.site.config.enforces_limits {
            return Ok(());
        }
        let view = self.observed.view(&self.settings, self.user);
        let (partitions, limits) = view.usable(&[])?;
        let (mut accounts, mut qoses) = (Vec::new(), Vec::new());
        for standing in partitions.iter().map(|partition| view.standing(&partition.name)) {
            accounts.extend(standing.accounts());
            qoses.extend(standing.qoses());
        }
        let only = [format!("accounts={}", accounts.join(",")), format!("qos={}", qoses.join(","))];
        match limits.is_empty() {
            true => Ok(()),
            false => self.observed.site.read_usage(&self.settings, self.user, Some(only)).await,
        }
    }

    /// Asks only when a job has joined the queue.
    async fn read_exclusions(&mut self) -> Result<(), Error> {
        let Observed { jobs, exclusions, .. } = &self.observed;
        let mut others =
            jobs.iter().filter(|job| job.state == JobState::Waiting && !job.is_a_placeholder());
        if others.any(|job| !exclusions.contains_key(&job.id)) {
            let output =
                self.ask("squeue --all --noheader --states=PENDING --format=%A|%x").await?;
            let output = String::from_utf8_lossy(&output);
            let rows = output.lines().filter_map(|line| line.split_once('|'));
            self.observed.exclusions = rows.map(|(id, nodes)| (id.into(), nodes.into())).collect();
        }
        Ok(())
    }
}
