//! Says why a job's units wait.

use std::collections::BTreeSet;

use gleaner_protocol::jobs::NOBODY;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::{JobId, JobSpec, Name, counted};

use crate::model::{Cluster, Dependency, Machine, Pause, Progress, SetAside};

/// Who could run units now.
pub struct Grid {
    pub clusters: Vec<Cluster>,
    /// Workers in no placeholder, by the cluster they count as.
    pub standalone: Vec<(Name, Machine)>,
    /// Those that are over their quota.
    pub full_projects: Vec<Name>,
    pub is_out_of_room: bool,
}

/// For a job that asks for no workers. `awaited`: earlier jobs that are not done.
pub fn own_reasons(id: JobId, progress: &Progress, awaited: &[(JobId, JobState)]) -> Vec<String> {
    let mut reasons = Vec::from_iter(progress.pause.map(|pause| match pause {
        Pause::Asked => "it is paused".to_owned(),
        Pause::FirstUnitsFailed => "it paused itself, since its first units all failed".to_owned(),
    }));
    reasons.extend(progress.has_run_its_sample().then(|| "it has run its sample".to_owned()));
    if progress.awaits_earlier_attempts {
        reasons.push("units of its earlier version may still be at work in its folder".to_owned());
    } else if progress.room() == 0 && progress.counts().waiting > 0 {
        reasons.push(format!(
            "`max_running` lets only {} run at a time",
            counted(progress.running, "unit")
        ));
    }
    reasons.extend(awaited.iter().map(|(earlier, state)| match state {
        JobState::Failed => {
            format!("it needs job {earlier}, which failed; `gleaner retry {earlier}` may mend that")
        }
        JobState::Cancelled => format!("it needs job {earlier}, which was cancelled"),
        _ => format!("it needs job {earlier}, which is {state}"),
    }));
    reasons.extend(match &progress.dependency {
        Some(Dependency::Failed(cause)) => {
            Some(format!("its inputs cannot be packed: {cause}; `gleaner resume {id}` tries again"))
        }
        Some(Dependency::Retrying(cause)) => {
            Some(format!("its inputs cannot be packed: {cause}; the server keeps trying"))
        }
        Some(Dependency::Waiting) if awaited.is_empty() => {
            Some("its inputs are being packed".to_owned())
        }
        None if progress.open && progress.state() == JobState::Waiting => {
            Some(format!("it is open for more units, until `gleaner close {id}`"))
        }
        _ => None,
    });
    reasons
}

impl Grid {
    fn clusters_for<'a>(&'a self, spec: &'a JobSpec) -> impl Iterator<Item = &'a Cluster> {
        self.clusters.iter().filter(|cluster| spec.needs.allows(&cluster.name))
    }

    /// What the workers lack, or `None` for each that fits.
    fn workers_for(&self, spec: &JobSpec) -> Vec<Option<String>> {
        let need = spec.needs.resources();
        let accepts = |worker: &Machine| worker.accepts(&spec.project);
        let lack = |(_, worker): &(Name, Machine)| match worker.capacity.fits(need) {
            _ if !accepts(worker) => {
                Some(format!("volunteers do not work for the project {}", spec.project))
            }
            0 => Some(format!("no connected worker has {need}")),
            _ => worker
                .platform
                .lack(&spec.needs)
                .map(|lack| lack.replacen("it ", "a connected worker ", 1)),
        };
        // Where nobody else could run it, the volunteers are worth a word.
        let is_missed =
            |at: &Name| *at == Name::volunteers() && self.clusters_for(spec).count() == 0;
        self.standalone
            .iter()
            .filter(|(at, it)| spec.needs.allows(at) && (accepts(it) || is_missed(at)))
            .map(lack)
            .collect()
    }
}

/// A warning if no cluster or worker that the server knows of could ever run the units.
pub fn nothing_fits(spec: &JobSpec, grid: &Grid) -> Option<String> {
    let named =
        |cluster: &Cluster| Some(format!("cluster {}: {}", cluster.name, misfit(spec, cluster)?));
    let lacks = grid.clusters_for(spec).map(named).chain(grid.workers_for(spec));
    let lacks = Vec::from_iter(lacks.collect::<Option<BTreeSet<String>>>()?);
    Some(match lacks.is_empty() {
        true => format!("{NOBODY} yet"),
        false => format!("nothing that the server knows of can run it: {}", lacks.join("; ")),
    })
}

/// For a job that asks for workers. Empty while some of its units run.
pub fn reasons(
    spec: &JobSpec,
    progress: &Progress,
    grid: &Grid,
    asides: &[SetAside],
) -> Vec<String> {
    let mut reasons = Vec::new();
    if let Some(SetAside { node, cluster, reason, .. }) = asides.first() {
        let others = match asides.len() - 1 {
            0 => String::new(),
            more => format!(" and {}", counted(more, "other node")),
        };
        reasons.push(format!("it cannot run on {node} ({cluster}){others}: {reason}"));
    }
    if progress.running > 0 {
        return reasons;
    }
    if progress.unconfirmed > 0 {
        reasons.push(format!(
            "another volunteer or a cluster must confirm {}, since its `quorum` is {}",
            counted(progress.unconfirmed, "unit"),
            spec.quorum
        ));
    }

    let (workers, clusters) = (grid.workers_for(spec), Vec::from_iter(grid.clusters_for(spec)));
    if clusters.is_empty() && workers.is_empty() {
        reasons.push(NOBODY.into());
    }
    reasons.extend(workers.into_iter().collect::<Option<BTreeSet<String>>>().unwrap_or_default());
    reasons.extend(clusters.iter().filter_map(|cluster| {
        Some(format!("cluster {}: {}", cluster.name, obstacle(spec, cluster)?))
    }));
    if reasons.is_empty() {
        reasons.push("other jobs have the workers, or a placeholder is yet to start".into());
    }
    reasons
}

fn obstacle(spec: &JobSpec, cluster: &Cluster) -> Option<String> {
    match cluster.silence {
        None => Some("its scavenger has never called".into()),
        Some(silence) if cluster.is_silent() => {
            Some(format!("its scavenger has been silent for {}", silence.whole_seconds()))
        }
        _ => misfit(spec, cluster).or(cluster.profile.hindrance.clone()),
    }
}

/// What time will not mend. Nothing is known of a cluster that has never called.
fn misfit(spec: &JobSpec, cluster: &Cluster) -> Option<String> {
    let (need, profile) = (spec.needs.resources(), cluster.silence.map(|_| &cluster.profile)?);
    if !cluster.projects.contains(&spec.project) {
        Some(format!("it does not accept the project {}", spec.project))
    } else if profile.node_kinds.iter().map(|node| node.fits(need)).max() == Some(0) {
        Some(format!("no node has {need}"))
    } else if spec.unbroken_time() > profile.longest {
        Some(format!(
            "a unit needs {} and cannot checkpoint, but the longest placeholder gives {}",
            spec.unbroken_time(),
            profile.longest
        ))
    } else {
        profile.platform.lack(&spec.needs)
    }
}

#[cfg(test)]
mod tests {
    use gleaner_protocol::cluster::Profile;
    use gleaner_workunits::{Resources, Span};

    use super::*;

    #[test]
    fn each_cluster_says_what_is_in_the_way() {
        let profile = Profile {
            node_kinds: vec![Resources { cores: 4, ..Resources::default() }],
            longest: Span::from_secs(3600),
            ..Profile::default()
        };
        let (name, projects) = ("alpha".parse().unwrap(), vec![Name::default_project()]);
        let cluster = Cluster {
            id: 1,
            name,
            projects,
            profile,
            silence: Some(Span::ZERO),
            restraint: Default::default(),
            kept: 0,
            retired: false,
        };
        let grid = Grid {
            clusters: vec![cluster],
            standalone: Vec::new(),
            full_projects: Vec::new(),
            is_out_of_room: false,
        };
        let why = |change: fn(&mut JobSpec)| {
            let mut spec = JobSpec::new(vec!["a".into()], "1".parse().unwrap());
            change(&mut spec);
            reasons(&spec, &Progress::default(), &grid, &[]).concat()
        };
        assert!(why(|_| ()).starts_with("other jobs"));
        assert_eq!(why(|spec| spec.needs.cores = 64), "cluster alpha: no node has 64 cores");
        assert!(why(|spec| spec.project = "other".parse().unwrap()).contains("does not accept"));
        assert!(
            why(|spec| spec.needs.expected_time = Some(Span::MAX)).contains("longest placeholder")
        );
        assert!(
            why(|spec| spec.needs.clusters = vec![Name::no_cluster()]).contains("is connected")
        );
    }
}
