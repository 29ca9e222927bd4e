//! Puts what the commands printed together into a snapshot.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use gleaner_policy::snapshot::{
    Bar, Capacity, Condition, Limit, Node, NodeId, Obstacle, Partition, Parts, Placeholder,
    PlaceholderState, PoolId, Queue, Remark, RunningJob, Snapshot, WaitingJob,
};

use super::jobs::{JobRow, JobState, Sharing};
use super::limits::{Standing, share};
use super::machine::Machine;
use super::nodes::NodeRow;
use super::preemption::{self, Class, Strangers};
use super::reasons::{self, Shared};
use super::requests::{self, Context};
use super::reservations::{self, Reservation};
use super::site::Site;
use crate::limits::bar;
use crate::settings::all_partitions;
use crate::{Error, NAME_PREFIX, Settings};

/// Backfill works in whole minutes.
const HOLE_MARGIN: Duration = Duration::from_secs(60);

/// What the commands last printed.
#[derive(Debug, Default)]
pub struct Observed {
    pub site: Site,
    pub nodes: Vec<NodeRow>,
    pub jobs: Vec<JobRow>,
    /// Where jobs are hidden: how many wait, and a number that changes when one more does.
    pub hidden: Option<(u32, i64)>,
    /// The nodes that each waiting job excludes, which only a second `squeue` can tell.
    pub exclusions: HashMap<String, String>,
    pub reservations: Vec<Reservation>,
}

/// The same, as one scavenger sees it.
pub struct View<'a> {
    pub observed: &'a Observed,
    pub settings: &'a Settings,
    user: u32,
    pub machine: Machine<'a>,
    own: Vec<&'a JobRow>,
    others: Vec<&'a JobRow>,
}

impl Observed {
    pub fn view<'a>(&'a self, settings: &'a Settings, user: u32) -> View<'a> {
        let (own, others) = self.jobs.iter().partition(|job| job.is_own(settings, user));
        View { observed: self, settings, user, machine: Machine::new(&self.nodes), own, others }
    }
}

impl<'a> View<'a> {
    /// `now` is Unix time.
    pub fn snapshot(mut self, now: u64) -> Result<Snapshot, Error> {
        self.sort_as_the_scheduler_does();
        let placeholders = self.own.iter().map(|job| self.placeholder(job));
        let mut placeholders = placeholders.collect::<Result<Vec<_>, _>>()?;
        let mut running = self.running()?;
        let nodes = self.nodes(&running, &placeholders, now);
        fit_shares(&mut running, &nodes);

        let (mut partitions, limits) = self.usable(&placeholders)?;
        let waiting = self.waiting(&partitions);
        self.bar_unshared(&mut partitions)?;
        if !self.settings.risk_preemption {
            self.spare_strangers(&mut partitions, &mut placeholders, &nodes)?;
        }
        // Slurm marks the idle nodes that it keeps for a job.
        let may_be_held = !self.machine.rows.iter().any(|row| row.is_planned);
        let queue = match self.observed.hidden {
            Some((waiting, it)) => Queue::Counted { waiting, may_be_held, arrivals: Some(it) },
            None => Queue::Listed { running, waiting },
        };
        let mut all_partitions = all_partitions(self.machine.offered());
        for (partition, _) in &mut all_partitions {
            let settings = self.observed.site.partition(&partition.name);
            (partition.min_nodes, partition.max_nodes) = (settings.min_nodes, settings.max_nodes);
        }
        Ok(Snapshot {
            nodes,
            all_partitions,
            pools: self.machine.pools,
            partitions,
            placeholders,
            queue,
            hole_margin: HOLE_MARGIN,
            passes: self.observed.site.config.passes(),
            limits,
        })
    }

    fn sort_as_the_scheduler_does(&mut self) {
        let tier = |name: &String| self.observed.site.partitions.get(name).map(|it| it.tier);
        for jobs in [&mut self.own, &mut self.others] {
            jobs.sort_by_cached_key(|&job| {
                let rank = (job.partitions.iter().map(tier).max(), job.priority);
                (Reverse(rank), job.id.len(), &job.id)
            });
        }
    }

    pub fn standing(&self, partition: &'a str) -> Standing<'a> {
        Standing::new(&self.observed.site, self.settings, partition)
    }

    pub fn class(&self, partition: &'a str) -> Class<'a> {
        Class { partition, qos: self.standing(partition).qos.unwrap_or_default() }
    }

    /// Whether a job could come that a placeholder in this partition would outrank.
    pub fn could_outrank(&self, class: Class) -> bool {
        let (site, machine) = (&self.observed.site, &self.machine);
        let Some(pool) = machine.partition(class.partition) else { return false };
        let bars = class.bars(&preemption::imaginable(|_| true, machine, site), machine, site);
        machine.pools[pool].iter().any(|&node| bars.iter().any(|bar| bar.covers(node)))
    }

    /// Where placeholders may go, fitted to the site's limits; and the limits on all together.
    pub fn usable(&self, own: &[Placeholder]) -> Result<(Vec<Partition>, Vec<Limit>), Error> {
        let (mut partitions, mut limits) = (self.settings.usable(&self.machine.offered())?, vec![]);
        let sleepers = self.machine.sleepers(&self.observed.site);
        for partition in &mut partitions {
            let standing = self.standing(&self.machine.partitions[partition.pool].name);
            partition.parts = self.parts(partition.pool);
            standing.apply(partition, &self.machine, &mut limits);
            let reason =
                "idle nodes power down here, or are rented; `keep_awake` takes them anyway";
            let sleepers = sleepers.iter().copied().filter(|_| !self.settings.keep_awake);
            bar(partition, sleepers, reason.into());
        }
        Ok((partitions, limits.into_iter().map(|limit| share(limit, own)).collect()))
    }

    /// Absent unless jobs of several users can have cores of their own on one node.
    fn parts(&self, pool: PoolId) -> Option<Parts> {
        let (site, row) = (&self.observed.site, self.machine.partitions[pool]);
        let is_possible = !(site.config.whole_nodes
            || row.exclusive
            || row.shares_cores
            || site.partition(&row.name).parts_users);
        let parts = Parts { counts_memory: site.config.counts_memory, ..Parts::default() };
        (self.settings.share_nodes && is_possible).then_some(parts)
    }

    /// A job that shares its nodes only with some others leaves cores that look free.
    fn bar_unshared(&self, partitions: &mut [Partition]) -> Result<(), Error> {
        let mut nodes = Vec::new();
        for job in self.others.iter().filter(|job| job.size.sharing == Sharing::Unknown) {
            nodes.extend(self.machine.find(&job.nodes)?);
        }
        nodes.sort_unstable();
        for partition in partitions.iter_mut().filter(|it| it.parts.is_some() && !nodes.is_empty())
        {
            let reason = "a job there does not share it with other users".into();
            partition.bars.push(Bar { nodes: nodes.clone(), reason, is_lasting: false });
        }
        Ok(())
    }

    /// Bars the nodes whose use could get another job preempted, and sends placeholders off them.
    fn spare_strangers(
        &self,
        partitions: &mut [Partition],
        placeholders: &mut [Placeholder],
        nodes: &[Node],
    ) -> Result<(), Error> {
        let (site, machine) = (&self.observed.site, &self.machine);
        let strangers = match self.observed.hidden {
            Some(_) => preemption::imaginable(|node| nodes[node].used.cores > 0, machine, site),
            None => self.strangers()?,
        };
        for partition in partitions {
            let class = self.class(&machine.partitions[partition.pool].name);
            partition.bars.extend(class.bars(&strangers, machine, site));
            let own = self.own.iter().zip(&mut *placeholders);
            for (_, own) in own.filter(|(job, _)| job.partitions == [class.partition]) {
                let mut bars = own.nodes.iter().flat_map(|&node| partition.bars_on(node));
                if let Some(bar) = bars.find(|bar| !bar.is_lasting) {
                    own.remark = Some(Remark::MustLeave(bar.reason.clone()));
                }
            }
        }
        Ok(())
    }

    fn strangers(&self) -> Result<Strangers<'a>, Error> {
        let (mut strangers, mut waiting) = (Strangers::new(), HashSet::new());
        for job in &self.others {
            for class in job.partitions.iter().map(|partition| Class { partition, qos: &job.qos }) {
                let nodes = strangers.entry(class).or_default();
                if job.state != JobState::Waiting {
                    nodes.extend(self.machine.find(&job.nodes)?);
                } else if job.eligible.is_some()
                    && !reasons::is_beyond_help(&job.reason)
                    && waiting.insert(class)
                {
                    nodes.extend(
                        self.machine
                            .partition(class.partition)
                            .iter()
                            .flat_map(|&it| &self.machine.pools[it]),
                    );
                }
            }
        }
        Ok(strangers)
    }

    fn placeholder(&self, job: &JobRow) -> Result<Placeholder, Error> {
        let (state, nodes) = match job.state {
            JobState::Waiting => (PlaceholderState::Waiting, &job.required),
            // Its worker is frozen, and it waits for nodes that an owner has.
            JobState::Suspended => (PlaceholderState::Waiting, &job.nodes),
            JobState::Running => (PlaceholderState::Running, &job.nodes),
            JobState::Ending => (PlaceholderState::Leaving, &job.nodes),
        };
        let remark = match job.state {
            JobState::Waiting if job.reason == "JobHeldUser" => Some(Remark::Held),
            JobState::Waiting => Some(Remark::Waits(job.reason.clone())),
            _ => job.is_preempted.then(|| Remark::MustLeave("it is being preempted".into())),
        };
        Ok(Placeholder {
            id: job.id.clone(),
            tag: job.name.strip_prefix(NAME_PREFIX).unwrap_or(&job.name).to_owned(),
            state,
            nodes: self.machine.find(nodes)?,
            part: job.part(),
            time_left: job.time_left.unwrap_or(Duration::ZERO),
            remark,
        })
    }

    fn running(&self) -> Result<Vec<RunningJob>, Error> {
        let has_nodes =
            |job: &&&JobRow| matches!(job.state, JobState::Running | JobState::Suspended);
        let running = self.others.iter().filter(has_nodes).map(|job| {
            let each = job.size.cores.div_ceil(job.size.nodes).min(1 << 16);
            let shares = self.machine.find(&job.nodes)?.into_iter().map(|it| (it, each)).collect();
            Ok(RunningJob { shares, elapsed: job.elapsed, time_left: job.time_left })
        });
        running.collect()
    }

    fn nodes(&self, running: &[RunningJob], placeholders: &[Placeholder], now: u64) -> Vec<Node> {
        let mut listed_use = vec![None; self.machine.rows.len()];
        for &(node, cores) in running.iter().flat_map(|job| &job.shares) {
            listed_use[node] = Some(cores.saturating_add(listed_use[node].unwrap_or(0)));
        }
        let mut ours = HashMap::<NodeId, Capacity>::new();
        for own in placeholders.iter().filter(|own| own.state != PlaceholderState::Waiting) {
            for &node in &own.nodes {
                let sum = ours.entry(node).or_default();
                *sum = sum.plus(own.part.unwrap_or(self.machine.rows[node].capacity));
            }
        }
        let closings = reservations::closings(&self.observed.reservations, now);
        let rows = self.machine.rows.iter().zip(listed_use).enumerate();
        let nodes = rows.map(|(id, (row, cores))| Node {
            closes_in: closings.get(row.name.as_str()).copied(),
            ..node(
                row,
                (cores, ours.get(&id).copied().unwrap_or_default()),
                self.observed.hidden.is_some(),
            )
        });
        nodes.collect()
    }

    fn waiting(&mut self, usable: &[Partition]) -> Vec<WaitingJob> {
        let Observed { site, jobs, exclusions, reservations, .. } = self.observed;
        let names = usable.iter().map(|it| self.machine.partitions[it.pool].name.as_str());
        let standings = Vec::from_iter(names.map(|name| self.standing(name)));
        let qoses = HashSet::<&str>::from_iter(standings.iter().flat_map(Standing::qoses));
        let last_pass = jobs.iter().filter_map(|job| job.evaluated).max();
        let started = self.own.iter().filter(|job| job.state == JobState::Running);
        let ends = HashSet::<u64>::from_iter(started.filter_map(|job| job.ends));

        let others = self.others.iter().filter(|job| job.state == JobState::Waiting);
        let others = Vec::from_iter(others.filter(|job| !job.is_a_placeholder()));
        let waiting = others.into_iter().map(|job| {
            let of_partitions =
                job.partitions.iter().filter_map(|it| site.partitions.get(it)?.qos.as_ref());
            let shared = Shared {
                user: job.user == self.user,
                account: standings.iter().any(|it| it.could_share_an_account_with(&job.account)),
                qos: qoses.is_empty()
                    || of_partitions.chain([&job.qos]).any(|it| qoses.contains(it.as_str())),
            };
            // Reserved nodes are closed to placeholders anyway.
            let is_confined = |name: &String| reservations.iter().any(|it| it.confines(name));
            let obstacle = match reasons::obstacle(&job.reason, job.partitions.len(), shared) {
                _ if job.reservation.as_ref().is_some_and(is_confined) => Obstacle::Other,
                Obstacle::Nodes if !job.is_eligible(last_pass) => Obstacle::Other,
                obstacle => obstacle,
            };
            let context = Context {
                config: &site.config,
                obstacle,
                excluded: exclusions.get(&job.id).map_or("", String::as_str),
                follows_a_placeholder: job.starts.is_some_and(|time| ends.contains(&time)),
            };
            requests::waiting_job(job, &context, &mut self.machine)
        });
        waiting.collect()
    }
}

/// `squeue` does not say how a job is spread over its nodes, so even shares are only a guess. The
/// job that ends last on a node is taken to hold whatever the others do not.
fn fit_shares(running: &mut [RunningJob], nodes: &[Node]) {
    running.sort_by_key(|job| job.time_left.unwrap_or(Duration::MAX));
    let mut jobs_on = vec![0u32; nodes.len()];
    running.iter().flat_map(|job| &job.shares).for_each(|&(node, _)| jobs_on[node] += 1);
    let mut unexplained: Vec<u32> = nodes.iter().map(|node| node.used.cores).collect();
    for (node, cores) in running.iter_mut().flat_map(|job| &mut job.shares) {
        jobs_on[*node] -= 1;
        *cores = match jobs_on[*node] {
            0 => unexplained[*node],
            later => (*cores).min(unexplained[*node].saturating_sub(later)),
        };
        unexplained[*node] -= *cores;
    }
}

/// `listed_cores` is what the listed owner jobs take of the node, if any is on it, and `ours` is what
/// placeholders have.
fn node(row: &NodeRow, (listed_cores, ours): (Option<u32>, Capacity), hides_jobs: bool) -> Node {
    let theirs = row.allocated.less(ours);
    let allocated = theirs.cores > 0;
    let (used, condition) = match listed_cores {
        Some(_) if allocated => (theirs, row.condition),
        // The job started between the two commands.
        Some(cores) => (Capacity::cores(cores.max(1)), row.condition),
        None if allocated && hides_jobs => (theirs, row.condition),
        // Its job ended between the two commands.
        None if allocated && row.condition == Condition::Up => {
            (Capacity::default(), Condition::Clearing)
        }
        None => (Capacity::default(), row.condition),
    };
    Node { used, condition, ..Node::idle(row.name.clone(), row.capacity) }
}
