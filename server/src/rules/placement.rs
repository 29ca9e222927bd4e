//! Which cluster can start an MPI job first.

use std::collections::BTreeMap;

use gleaner_protocol::mpi::{Estimate, Feasibility, MpiAdmission};
use gleaner_protocol::outlook::{Outlook, Prospect};
use gleaner_workunits::job::Needs;
use gleaner_workunits::mpi::Mpi;
use gleaner_workunits::{JobId, Name, Span};

use crate::model::Cluster;

/// A cluster, with all that is known of it.
pub struct Site {
    pub cluster: Cluster,
    pub is_silent: bool,
    pub outlook: Option<Outlook>,
    pub unseen: Vec<Unseen>,
}

/// A job that a cluster has picked up, and that its outlook does not yet show.
#[derive(Clone, Copy)]
pub struct Unseen {
    pub job: JobId,
    pub cores: u64,
    pub time: Span,
}

impl Unseen {
    pub fn new(job: JobId, mpi: &Mpi) -> Self {
        Self { job, cores: mpi.cores(), time: mpi.time }
    }
}

impl Site {
    /// How long a job in its queue has to wait. PBS's ids come with and without their server.
    pub fn start_of(&self, batch_id: &str) -> Option<Span> {
        let (outlook, number) = (self.outlook.as_ref()?, batch_id.split('.').next());
        let is_its = |id: &String| id.split('.').next() == number;
        let booking =
            outlook.schedule.iter().flatten().find(|it| it.job.as_ref().is_some_and(is_its))?;
        Some(booking.starts_in.duration().saturating_sub(outlook.age.duration()).into())
    }

    /// What its batch system would be asked, and what would run.
    pub fn script(
        &self,
        mpi: &Mpi,
        title: &str,
        command: &[String],
        partition: Option<&str>,
    ) -> Option<String> {
        let admission = self.cluster.profile.mpi.as_ref()?;
        Some(admission.request(mpi, title, partition).ok()?.shown(admission.family, mpi, command))
    }
}

pub struct Wish<'a> {
    pub user: &'a Name,
    pub mpi: &'a Mpi,
    pub needs: &'a Needs,
    pub refusals: &'a BTreeMap<Name, String>,
}

type Obstacle = (Feasibility, String);

/// The best first. Among equals, the one with more free cores goes first.
pub fn estimates(wish: &Wish, sites: &[Site]) -> Vec<Estimate> {
    let mut sites =
        Vec::from_iter(sites.iter().filter(|site| wish.needs.allows(&site.cluster.name)));
    let free =
        |outlook: &Outlook| outlook.load.cores.idle.saturating_add(outlook.load.cores.placeholder);
    sites.sort_by_key(|site| std::cmp::Reverse(site.outlook.as_ref().map(free)));
    let mut estimates = Vec::from_iter(sites.into_iter().map(|site| estimate(wish, site)));
    estimates.sort_by_key(|it| (it.verdict, it.starts_in.unwrap_or(Span::MAX)));
    estimates
}

fn estimate(wish: &Wish, site: &Site) -> Estimate {
    let admission = site.cluster.profile.mpi.as_ref();
    let (verdict, starts_in, partition, reason) = match best_partition(wish, site) {
        Ok((time, partition)) => {
            let reason = time.is_none().then(|| "its start cannot be foreseen".to_owned());
            (Feasibility::Fits, time, Some(partition), reason)
        }
        Err((verdict, reason)) => (verdict, None, None, Some(reason)),
    };
    let account = wish
        .mpi
        .account
        .as_ref()
        .map(Name::to_string)
        .or(admission.and_then(|it| it.account.clone()));
    let (cluster, login) = (site.cluster.name.clone(), admission.map(|it| it.login.clone()));
    Estimate { cluster, verdict, starts_in, partition, login, account, reason, script: None }
}

fn best_partition(wish: &Wish, site: &Site) -> Result<(Option<Span>, String), Obstacle> {
    let (Wish { mpi, needs, .. }, profile) = (wish, &site.cluster.profile);
    let (never, away) =
        (|why: String| (Feasibility::Never, why), |why: &str| (Feasibility::Away, why.to_owned()));
    wish.refusals.get(&site.cluster.name).map_or(Ok(()), |why| Err(never(why.clone())))?;
    let unknown = || away("its scavenger has not yet shown its nodes");
    let outlook = site.outlook.as_ref().ok_or_else(unknown)?;
    let admission = profile
        .mpi
        .as_ref()
        .ok_or_else(|| never("its file lists nobody in `[mpi] users`".into()))?;
    admission.admit(wish.user, mpi).map_err(|error| never(error.0))?;
    profile.platform.lack(needs).map_or(Ok(()), |lack| Err(never(lack)))?;
    let down = || away("no partition that could take it is up");
    if outlook.partitions.is_empty() {
        return Err(down());
    }

    let mpi = &mpi.least_on(admission.family);
    let is_meant = |it: &&Prospect| {
        mpi.partition.as_ref().map_or(it.is_default, |name| name.as_str() == it.name)
    };
    let mut partitions = Vec::from_iter(outlook.partitions.iter().filter(is_meant));
    if partitions.is_empty() {
        let names = Vec::from_iter(outlook.partitions.iter().map(|it| &*it.name)).join(", ");
        return Err(never(format!("the partition must be one of: {names}")));
    }
    partitions.retain(|it| mpi.fits(it.nodes.iter().copied()));
    let Some(&Prospect { ref name, min_nodes, max_nodes, .. }) = partitions.first().copied() else {
        return Err(never(format!("no partition has {}", mpi.size())));
    };
    partitions.retain(|it| {
        let is_wide_enough = mpi.nodes.unwrap_or(mpi.ranks) >= it.min_nodes;
        is_wide_enough
            && mpi.fits_on_at_most(it.max_nodes.unwrap_or(u32::MAX), it.nodes.iter().copied())
    });
    let longest = partitions.iter().map(|it| it.max_time.unwrap_or(Span::MAX)).max();
    let longest = longest.ok_or_else(|| {
        let most = max_nodes.map_or("or more".to_owned(), |most| format!("to {most}"));
        never(format!("{name} takes jobs of {} {most} nodes", min_nodes.max(1)))
    })?;
    partitions.retain(|it| mpi.time <= it.max_time.unwrap_or(Span::MAX));
    if partitions.is_empty() {
        return Err(never(format!("its longest time is {longest}")));
    }
    let starts = partitions
        .iter()
        .filter(|it| !it.is_down)
        .map(|it| (start(mpi, it, outlook, &site.unseen), it.name.clone()));
    let best = starts.min_by_key(|(time, _)| time.unwrap_or(Span::MAX));
    let best = best.ok_or_else(down)?;
    match admission {
        _ if site.is_silent => Err(away("its scavenger is silent")),
        _ if site.cluster.restraint.paused => Err(away("an operator has paused it")),
        MpiAdmission { is_off: true, .. } => Err(away("its scavenger is stopped")),
        _ => Ok(best),
    }
}

fn start(mpi: &Mpi, partition: &Prospect, outlook: &Outlook, unseen: &[Unseen]) -> Option<Span> {
    let fits_now = mpi.fits(partition.free_now.iter().copied());
    let mut steps = partition.free_cores.clone();
    if steps.is_empty() && outlook.load.waiting_jobs == 0 {
        let cores = partition
            .free_now
            .iter()
            .map(|(each, count)| u64::from(each.cores) * u64::from(*count));
        steps.push((Span::ZERO, cores.sum()));
    }
    for &Unseen { cores, time, .. } in unseen {
        book(&mut steps, cores, time);
    }
    // Cores that are free now may lie on the wrong nodes.
    let first = earliest(&steps[usize::from(!fits_now).min(steps.len())..], mpi.cores(), mpi.time)?;
    Some(first.duration().saturating_sub(outlook.age.duration()).into())
}

fn end_of(start: Span, time: Span) -> Span {
    (start.duration() + time.duration()).into()
}

fn earliest(steps: &[(Span, u64)], cores: u64, time: Span) -> Option<Span> {
    let fits_from = |&place: &usize| {
        let end = end_of(steps[place].0, time);
        steps[place..].iter().take_while(|(from, _)| *from < end).all(|&(_, free)| free >= cores)
    };
    (0..steps.len()).find(fits_from).map(|place| steps[place].0)
}

fn book(steps: &mut Vec<(Span, u64)>, cores: u64, time: Span) {
    let Some(start) = earliest(steps, cores, time) else { return };
    let end = end_of(start, time);
    let place = steps.partition_point(|(from, _)| *from <= end);
    steps.extend(place.checked_sub(1).map(|before| (end, steps[before].1)));
    steps.sort_by_key(|(from, _)| *from);
    let during = steps.iter_mut().filter(|(from, _)| (start..end).contains(from));
    during.for_each(|(_, free)| *free = free.saturating_sub(cores));
}

/// One line for each cluster that cannot take the job now.
pub fn obstacles(estimates: &[Estimate]) -> Vec<String> {
    let unfit = estimates.iter().filter(|it| it.verdict != Feasibility::Fits);
    unfit
        .map(|it| format!("cluster {}: {}", it.cluster, it.reason.as_deref().unwrap_or_default()))
        .collect()
}

#[cfg(test)]
mod tests {
    use gleaner_protocol::cluster::Profile;
    use gleaner_workunits::Resources;
    use gleaner_workunits::mpi::SchedulerFamily;

    use super::*;

    fn minutes(count: u64) -> Span {
        Span::from_secs(60 * count)
    }

    /// Four nodes of four cores, with these free from these minutes on.
    fn site(name: &str, free: &[(u64, u64)]) -> Site {
        let (users, launchers) = (vec!["ann".parse().unwrap()], vec!["openmpi".parse().unwrap()]);
        let admission = MpiAdmission {
            users,
            family: SchedulerFamily::Slurm,
            launchers,
            login: "grid".into(),
            account: None,
            args: Vec::new(),
            is_off: false,
        };
        let node = Resources { cores: 4, ..Resources::default() };
        let partition = Prospect {
            name: "main".into(),
            is_default: true,
            max_time: Some(minutes(600)),
            nodes: vec![(node, 4)],
            free_now: vec![(node, free.first().map_or(0, |it| it.1 as u32 / 4))],
            free_cores: free.iter().map(|&(from, cores)| (minutes(from), cores)).collect(),
            ..Prospect::default()
        };
        let profile = Profile { mpi: Some(admission), ..Profile::default() };
        Site {
            cluster: Cluster {
                restraint: Default::default(),
                kept: 0,
                retired: false,
                id: 0,
                name: name.parse().unwrap(),
                projects: Vec::new(),
                profile,
                silence: None,
            },
            is_silent: false,
            outlook: Some(Outlook { partitions: vec![partition], ..Outlook::default() }),
            unseen: Vec::new(),
        }
    }

    fn table(user: &str, mpi: &Mpi, sites: &[Site]) -> Vec<String> {
        let wish = Wish {
            user: &user.parse().unwrap(),
            mpi,
            needs: &Needs::default(),
            refusals: &BTreeMap::new(),
        };
        let line = |it: Estimate| {
            format!(
                "{} {}",
                it.cluster,
                it.reason.or(it.starts_in.map(|it| it.to_string())).unwrap()
            )
        };
        estimates(&wish, sites).into_iter().map(line).collect()
    }

    #[test]
    fn the_soonest_start_goes_first() {
        let mut sites = [
            site("hidden", &[]),
            site("hole", &[(0, 8), (20, 0), (90, 16)]),
            site("busy", &[(0, 0), (40, 16)]),
        ];
        let job = |time| Mpi { ranks: 8, time: minutes(time), ..Mpi::default() };
        assert_eq!(
            table("ann", &job(20), &sites),
            ["hole 0s", "busy 40min", "hidden its start cannot be foreseen"]
        );
        assert_eq!(table("ann", &job(21), &sites)[..2], ["busy 40min", "hole 1h30min"]);
        sites[2].unseen = vec![Unseen { job: JobId(1), cores: 16, time: minutes(60) }];
        assert_eq!(table("ann", &job(21), &sites)[..2], ["hole 1h30min", "busy 1h40min"]);
        sites[1].is_silent = true;
        assert_eq!(table("ann", &job(20), &sites)[2], "hole its scavenger is silent");
    }

    #[test]
    fn a_partition_s_bounds_are_for_good_and_its_being_down_is_not() {
        let verdict = |nodes, change: fn(&mut Prospect)| {
            let mut sites = [site("a", &[(0, 16)])];
            change(&mut sites[0].outlook.as_mut().unwrap().partitions[0]);
            table("ann", &Mpi { ranks: 4, nodes, time: minutes(5), ..Mpi::default() }, &sites)
                .remove(0)
        };
        assert_eq!(verdict(Some(1), |it| it.min_nodes = 2), "a main takes jobs of 2 or more nodes");
        assert_eq!(
            verdict(Some(4), |it| it.max_nodes = Some(2)),
            "a main takes jobs of 1 to 2 nodes"
        );
        assert_eq!(verdict(None, |it| it.min_nodes = 2), "a 0s");
        let narrow = |it: &mut Prospect| (it.nodes[0].0.cores, it.max_nodes) = (1, Some(2));
        assert_eq!(verdict(None, narrow), "a main takes jobs of 1 to 2 nodes");
        assert_eq!(
            verdict(None, |it| it.is_down = true),
            "a no partition that could take it is up"
        );
    }

    #[test]
    fn a_cluster_that_can_never_run_it_says_why() {
        let (sites, fine) =
            ([site("a", &[(0, 16)])], Mpi { ranks: 8, time: minutes(5), ..Mpi::default() });
        let cases = [
            ("bob", fine.clone(), "does not list bob"),
            ("ann", Mpi { nodes: Some(1), ..fine.clone() }, "no partition has 8 cores on 1 node"),
            ("ann", Mpi { gpus: 1, ..fine.clone() }, "1 GPU a node"),
            ("ann", Mpi { time: minutes(601), ..fine.clone() }, "longest time is 10h"),
            ("ann", Mpi { launcher: "mpich".parse().ok(), ..fine.clone() }, "no launcher mpich"),
            ("ann", Mpi { partition: "gpu".parse().ok(), ..fine }, "one of: main"),
        ];
        for (user, mpi, reason) in cases {
            assert!(table(user, &mpi, &sites)[0].contains(reason), "{reason}");
        }
    }
}
