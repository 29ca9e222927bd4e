//! Says why a job's units wait.

use gleaner_workunits::ids::Name;
use gleaner_workunits::job::JobSpec;
use gleaner_workunits::resources::counted;

use crate::model::{Cluster, Machine, SetAside};

/// Who could run units now.
pub struct Grid {
    pub clusters: Vec<Cluster>,
    /// Workers in no placeholder, by the cluster they count as.
    pub standalone: Vec<(Name, Machine)>,
}

/// Empty while the units merely wait their turn.
pub fn reasons(spec: &JobSpec, grid: &Grid, asides: &[SetAside], running: bool) -> Vec<String> {
    let mut reasons = Vec::new();
    if let Some(SetAside { node, cluster, reason, .. }) = asides.first() {
        let others = match asides.len() - 1 {
            0 => String::new(),
            more => format!(" and {}", counted(more, "other node")),
        };
        reasons.push(format!("it cannot run on {node} ({cluster}){others}: {reason}"));
    }
    if running {
        return reasons;
    }

    let need = spec.needs.resources();
    let clusters = grid.clusters.iter().filter(|cluster| spec.needs.allows(&cluster.name));
    let workers: Vec<_> = grid.standalone.iter().filter(|(at, _)| spec.needs.allows(at)).collect();
    if clusters.clone().next().is_none() && workers.is_empty() {
        reasons.push("no cluster or worker that may run it is connected".into());
    }
    if !workers.is_empty() && workers.iter().all(|(_, it)| it.capacity.fits(need) == 0) {
        reasons.push(format!("no connected worker has {need}"));
    }
    let lacks: Option<Vec<String>> =
        workers.iter().map(|(_, it)| it.platform.lack(&spec.needs)).collect();
    reasons.extend(lacks.iter().flatten().next().map(|lack| format!("a connected worker: {lack}")));
    reasons.extend(clusters.filter_map(|cluster| {
        Some(format!("cluster {}: {}", cluster.name, obstacle(spec, cluster)?))
    }));
    reasons
}

fn obstacle(spec: &JobSpec, cluster: &Cluster) -> Option<String> {
    let (need, profile) = (spec.needs.resources(), &cluster.profile);
    let too_small = profile.node_kinds.iter().all(|node| node.fits(need) == 0);
    Some(match cluster.silence {
        None => "its scavenger has never called".into(),
        Some(silence) if cluster.is_silent() => {
            format!("its scavenger has been silent for {}", silence.whole_seconds())
        }
        _ if !cluster.projects.contains(&spec.project) => {
            format!("it does not accept the project {}", spec.project)
        }
        _ if too_small && !profile.node_kinds.is_empty() => format!("no node has {need}"),
        _ if spec.unbroken_time() > profile.longest => format!(
            "a unit needs {} and cannot checkpoint, but the longest placeholder gives {}",
            spec.unbroken_time(),
            profile.longest
        ),
        _ => return profile.platform.lack(&spec.needs).or(profile.hindrance.clone()),
    })
}

#[cfg(test)]
mod tests {
    use gleaner_link::cluster::Profile;
    use gleaner_workunits::quantity::Span;
    use gleaner_workunits::resources::Resources;

    use super::*;

    #[test]
    fn each_cluster_says_what_is_in_the_way() {
        let profile = Profile {
            node_kinds: vec![Resources { cores: 4, ..Resources::default() }],
            longest: Span::from_secs(3600),
            ..Profile::default()
        };
        let (name, projects) = ("alpha".parse().unwrap(), vec![Name::default_project()]);
        let cluster = Cluster { id: 1, name, projects, profile, silence: Some(Span::ZERO) };
        let grid = Grid { clusters: vec![cluster], standalone: Vec::new() };
        let why = |change: fn(&mut JobSpec)| {
            let mut spec = JobSpec::new(vec!["a".into()], "1".parse().unwrap());
            change(&mut spec);
            reasons(&spec, &grid, &[], false).concat()
        };
        assert_eq!(why(|_| ()), "");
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
