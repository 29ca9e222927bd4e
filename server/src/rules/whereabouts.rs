//! Where an MPI job is, and what it waits for.

use gleaner_protocol::mpi::{Estimate, Feasibility, MpiLocation};
use gleaner_workunits::Span;

use super::placement::{self, Site};
use crate::model::{Job, Progress};

#[derive(Default)]
pub struct Wait {
    pub reasons: Vec<String>,
    pub starts_in: Option<Span>,
}

/// While a cluster has the job.
fn holder<'a>(progress: &'a Progress, sites: &'a [Site]) -> Option<(&'a Site, &'a MpiLocation)> {
    let place = progress.mpi.as_ref().filter(|_| progress.running > 0)?;
    Some((sites.iter().find(|it| Some(&it.cluster.name) == place.cluster.as_ref())?, place))
}

fn expectation(starts_in: Option<Span>) -> String {
    match starts_in.map(Span::whole_seconds) {
        None => "its start cannot be foreseen".to_owned(),
        Some(Span::ZERO) => "it is expected to start now".to_owned(),
        Some(time) => format!("it is expected to start in {}", time.roughly()),
    }
}

/// For a job that wants a cluster, or that one has.
pub fn wait(progress: &Progress, estimates: &[Estimate], sites: &[Site]) -> Wait {
    let one = |reason: String, starts_in| Wait { reasons: vec![reason], starts_in };
    let Some((site, MpiLocation { batch_id, started, .. })) = holder(progress, sites) else {
        return match estimates.first().filter(|it| it.verdict == Feasibility::Fits) {
            Some(&Estimate { ref cluster, starts_in, .. }) => one(
                format!("cluster {cluster} is about to pick it up; {}", expectation(starts_in)),
                starts_in,
            ),
            None => Wait { reasons: placement::obstacles(estimates), starts_in: None },
        };
    };
    let (cluster, starts_in) =
        (&site.cluster.name, batch_id.as_ref().and_then(|id| site.start_of(id)));
    let starts_in =
        starts_in.or_else(|| estimates.iter().find(|it| it.cluster == *cluster)?.starts_in);
    let reason = match (&progress.mpi_trouble, batch_id) {
        _ if site.is_silent => format!("cluster {cluster} has it, and is silent"),
        (Some(trouble), _) => format!("cluster {cluster} gets no further with it: {trouble}"),
        _ if progress.cancelled => {
            format!("cluster {cluster} is stopping it; any files then come back")
        }
        _ if *started => return Wait::default(),
        (_, Some(id)) => {
            let queue = format!("it is in the queue of cluster {cluster}, as job {id}");
            return one(format!("{queue}; {}", expectation(starts_in)), starts_in);
        }
        (_, None) => format!("cluster {cluster} is preparing it"),
    };
    one(reason, None)
}

/// As its cluster has it, or as the best one would.
pub fn script(job: &Job, estimates: &[Estimate], sites: &[Site]) -> Option<String> {
    let (Job { spec, metadata, progress, .. }, mpi) = (job, job.spec.mpi.as_ref()?);
    let own = progress.mpi.as_ref()?.cluster.as_ref().map(|it| (it, &metadata.partition));
    let place = own.or(estimates.first().map(|best| (&best.cluster, &best.partition)));
    let there = place.and_then(|(cluster, partition)| {
        let site = sites.iter().find(|it| it.cluster.name == *cluster)?;
        site.script(mpi, spec.title(), &spec.command, partition.as_deref())
    });
    there.or(mpi.script.clone())
}
