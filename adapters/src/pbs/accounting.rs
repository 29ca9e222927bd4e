//! What PBS has allocated to one of the account's jobs.

use std::collections::HashSet;

use super::jobs::Job;
use super::records::{self, Record, short_id};
use super::{Dialect, JOB, Pbs};
use crate::{Allocation, Error};

impl Pbs {
    /// A site that keeps no history knows a job only while it runs.
    pub(super) async fn allocated(&self, id: &str) -> Result<Option<Allocation>, Error> {
        let mut output = self.call("qstat -f").args([id]).output().await;
        if output.is_err() && self.dialect == Dialect::Pro {
            output = self.call("qstat -x -f").args([id]).output().await;
        }
        let found = records::parse("qstat", &output?, JOB, |it| short_id(it) == short_id(id))?;
        let Some(job) = found.first() else { return Ok(None) };
        let request = Job(job).request(1);
        let held = match request.exclusive {
            true => cores_held(job, &self.records(self.dialect.node_list(), "").await?),
            false => 0,
        };
        let time = records::duration(job.text("resources_used.walltime")).unwrap_or_default();
        Ok(Some(Allocation { cores: held.max(request.cores.into()), time }))
    }
}

/// By an exclusive job. `excl` takes only its vnodes, and the other ways whole hosts.
fn cores_held(job: &Record, vnodes: &[Record]) -> u64 {
    let names = |key| {
        let parts = job.text(key).split('+').map(|it| it.trim_matches(['(', ')']));
        HashSet::<_>::from_iter(parts.filter_map(|it| it.split([':', '/']).next()))
    };
    let (own_vnodes, own_hosts) = (names("exec_vnode"), names("exec_host"));
    let takes_hosts = job.text("Resource_List.place").split(':').all(|it| it != "excl");
    let is_held = |vnode: &&Record| match takes_hosts {
        true => own_hosts.contains(vnode.get("resources_available.host").unwrap_or(&vnode.name)),
        false => own_vnodes.contains(&*vnode.name),
    };
    let cores = |vnode: &Record| vnode.number("resources_available.ncpus").or(vnode.number("np"));
    vnodes.iter().filter(is_held).filter_map(cores).map(u64::from).sum()
}
