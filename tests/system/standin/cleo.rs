//! Cleo, with a launcher that starts a copy for each processor.

use std::time::Duration;

use gleaner_simulator::live::{Job, JobRequest, Signal, node_name};

use super::{Answer, CORES, Call, Model, bash, printed};

pub fn answer(model: &Model, call: &Call) -> Answer {
    match call.line()[..] {
        ["cleo-client", "-R", "-V", _] => printed(listing(model)),
        ["cleo-client", .., "-c", program] => {
            let (width, limit) = (
                call.number("-n").div_ceil(CORES) as usize,
                Duration::from_secs(call.number("-l").into()),
            );
            let request = JobRequest::new(
                &model.user,
                width,
                limit,
                bash(call, &["-c", program], width, CORES),
            );
            let (name, is_low_priority) =
                (program.rsplit('/').next().unwrap().into(), call.all("-P").eq(["1"]));
            let id = model.cluster.submit(JobRequest { name, is_low_priority, ..request });
            printed(format!("Using queue main\nSuccessfully added to queue main (ID={id})\n\n"))
        }
        ["tasks", "-q", "main", "-d", ids] => {
            match ids
                .split(',')
                .filter(|id| model.cluster.cancel(id.parse().unwrap(), Signal::SIGTERM))
                .count()
            {
                0 => (5, format!("Del {ids}\nError: No such task(s) found.\n").into()),
                count => printed(format!("Del {ids}\nDeleted {count} task(s).\n")),
            }
        }
        _ => (2, Vec::new()),
    }
}

fn cpus(nodes: impl Iterator<Item = usize>) -> String {
    let cpus =
        nodes.flat_map(|node| (1..=CORES).map(move |cpu| format!("{}:{cpu}", node_name(node))));
    cpus.collect::<Vec<_>>().join(",")
}

fn listing(model: &Model) -> String {
    let mut jobs = model.cluster.jobs();
    jobs.sort_by_key(|job| (!job.has_started(), job.request.is_low_priority));
    let free = cpus(
        (0..model.cluster.nodes).filter(|node| jobs.iter().all(|job| !job.nodes.contains(node))),
    );
    let running = jobs.iter().filter(|job| job.has_started()).count();
    format!(
        "Use recursion\nQueue: main\nFree_own: {free}\nFree_shared=\nMax_timelimit: 86400\nMax_queue: 16\n\
         Max_tasks: 20\nBlocked: 0\nNorun: 0\nBlocked_pe: \nRunning: {running}\nQueued: {}\n{}\n\n",
        jobs.len() - running,
        jobs.iter().map(row).collect::<String>(),
    )
}

fn row(job: &Job) -> String {
    let JobRequest { user, name, width, limit, is_held, is_low_priority, .. } = &job.request;
    let start = chrono::Utc::now().timestamp().unsigned_abs() - job.elapsed.as_secs();
    let (state, time, limit) = match job.has_started() {
        true => ("run", start.to_string(), start + limit.as_secs()),
        false => ("queued", String::new(), limit.as_secs()),
    };
    format!(
        "Id: {}\nState: {state}\nUser: {user}\nNp: {}\nTime: {time}\nOwner_id: \nShort_exe: {name}\n\
         Priority: {}\nTimelimit: {limit}\nBlocks: {}\nCpus: {}\n",
        job.id,
        *width as u32 * CORES,
        if *is_low_priority { 1 } else { 10 },
        if *is_held { "user1:wish" } else { "" },
        cpus(job.nodes.iter().copied()),
    )
}
