//! OpenPBS, and Torque with Maui.

use std::time::Duration;

use chrono::Utc;
use gleaner_adapters::System;
use gleaner_simulator::live::{Job, JobRequest, Signal, node_name};
use gleaner_workunits::Span;

use super::{Answer, CORES, Call, Model, bash, printed};

pub fn answer(model: &Model, call: &Call) -> Answer {
    let is_pro = model.kind.system == System::Pbs;
    let all = model.cluster.jobs();
    let shown = all.iter().filter(|job| !model.kind.hides_jobs || job.request.user == model.user);
    let count = |wanted| all.iter().filter(|job| state(job) == wanted).count();
    match call.line()[..] {
        ["qstat", "--version"] if is_pro => printed("pbs_version = 23.06.06\n"),
        ["qstat", "--version"] => printed("Version: 6.1.3\n"),
        ["qselect"] => printed(shown.map(|job| format!("{}.head\n", job.id)).collect::<String>()),
        ["qselect", "-u", user] => printed(String::from_iter(
            all.iter().filter(|it| it.request.user == user).map(|it| format!("{}.head\n", it.id)),
        )),
        ["qstat", "-f", ref ids @ ..] if !matches!(ids, [] | ["-t"]) => printed(String::from_iter(
            shown
                .filter(|it| ids.iter().any(|id| id.trim_end_matches(".head") == it.id.to_string()))
                .map(|it| record(it, is_pro)),
        )),
        ["qstat", "-f", ..] => printed(shown.map(|job| record(job, is_pro)).collect::<String>()),
        ["qstat", "-Qf"] => printed(
            "Queue: workq\n    queue_type = Execution\n    enabled = True\n    started = True\n\n",
        ),
        ["qstat", "-Bf"] => printed(format!(
            "Server: head\n    state_count = Transit:0 Queued:{} Held:{} Waiting:0 Running:{} Exiting:0 {}\n    \
             default_queue = workq\n{}\n",
            count("Q"),
            count("H"),
            count("R"),
            if is_pro { "Begun\n\t:0 " } else { "Comp\n\tlete:0 " },
            if model.kind.hides_jobs { "" } else { "    query_other_jobs = True\n" },
        )),
        ["pbsnodes", _] => {
            printed((0..model.cluster.nodes).map(|id| node(id, &all, is_pro)).collect::<String>())
        }
        ["showq"] => printed(showq(&all)),
        ["qsub", ref options @ .., script]
            if script.starts_with('/') && !options.contains(&"--") =>
        {
            qsub(model, &with_directives(call, options, script))
        }
        ["qsub", ..] => qsub(model, call),
        ["qdel", ref ids @ ..] => {
            let signal = if is_pro { Signal::SIGTERM } else { Signal::SIGKILL };
            let cancel = |id: &&&str| {
                model.cluster.cancel(id.trim_end_matches(".head").parse().unwrap(), signal)
            };
            (if ids.iter().filter(cancel).count() == ids.len() { 0 } else { 153 }, Vec::new())
        }
        _ => (2, b"usage\n".into()),
    }
}

fn state(job: &Job) -> &'static str {
    match job.has_started() {
        true => "R",
        false if job.request.is_held => "H",
        false => "Q",
    }
}

fn clock(time: Duration) -> String {
    format!(
        "{:02}:{:02}:{:02}",
        time.as_secs() / 3600,
        time.as_secs() / 60 % 60,
        time.as_secs() % 60
    )
}

fn record(job: &Job, is_pro: bool) -> String {
    let JobRequest { user, name, width, named, limit, is_low_priority, .. } = &job.request;
    let chunk = |node: &usize| match is_pro {
        true => format!("1:ncpus={CORES}:host={}", node_name(*node)),
        false => format!("{}:ppn={CORES}", node_name(*node)),
    };
    let spec = match named.is_empty() {
        true => format!("{width}:{}={CORES}", if is_pro { "ncpus" } else { "ppn" }),
        false => named.iter().map(chunk).collect::<Vec<_>>().join("+"),
    };
    let mut lines = vec![
        ("Job_Name", name.clone()),
        ("Job_Owner", format!("{user}@head")),
        ("job_state", state(job).into()),
        ("queue", "workq".into()),
        ("Priority", if *is_low_priority { "-1024" } else { "0" }.into()),
        (if is_pro { "Resource_List.select" } else { "Resource_List.nodes" }, spec),
        ("Resource_List.walltime", clock(*limit)),
    ];
    if is_pro {
        let place = if *is_low_priority { "scatter:exclhost" } else { "scatter" };
        lines.extend([("Resource_List.place", place.into()), ("substate", "10".into())]);
    }
    let start = (Utc::now() - job.elapsed).format("%a %b %e %T %Y").to_string();
    lines.extend(job.has_started().then_some((if is_pro { "stime" } else { "start_time" }, start)));
    let folded = lines.iter().map(|(key, value)| {
        let line = format!("    {key} = {value}");
        line.as_bytes().chunks(79).map(String::from_utf8_lossy).collect::<Vec<_>>().join("\n\t")
            + "\n"
    });
    format!("Job Id: {}.head\n{}\n", job.id, folded.collect::<String>())
}

fn node(id: usize, jobs: &[Job], is_pro: bool) -> String {
    let (name, job) = (node_name(id), jobs.iter().find(|job| job.nodes.contains(&id)));
    let state = if job.is_some() { "job-exclusive" } else { "free" };
    let size = match is_pro {
        true => {
            format!("resources_available.host = {name}\n     resources_available.ncpus = {CORES}")
        }
        false => format!("np = {CORES}"),
    };
    let jobs = job.map_or(String::new(), |job| match is_pro {
        true => format!("     jobs = {0}.head/0, {0}.head/1\n", job.id),
        false => format!("     jobs = 0-1/{}.head\n", job.id),
    });
    format!("{name}\n     state = {state}\n{jobs}     {size}\n\n")
}

fn showq(jobs: &[Job]) -> String {
    let sections = [("ACTIVE", "R", "Running"), ("IDLE", "Q", "Idle"), ("BLOCKED", "H", "Hold")];
    let [active, idle, blocked] =
        sections.map(|(_, letter, _)| jobs.iter().filter(|job| state(job) == letter).count());
    let section = |(title, letter, word): (&str, &str, &str)| {
        let rows = jobs.iter().filter(|job| state(job) == letter).map(|job| {
            let (cores, date) = (
                job.request.width as u32 * CORES,
                (Utc::now() - job.elapsed).format("%a %b %e %T"),
            );
            format!(
                "{:<18} {:>8} {word:>10} {cores:5} {:>11}  {date}\n",
                job.id,
                job.request.user,
                clock(job.time_left())
            )
        });
        format!("{title} JOBS----------------\n\n{}\n", rows.collect::<String>())
    };
    let totals = format!(
        "Total Jobs: {}   Active Jobs: {active}   Idle Jobs: {idle}   Blocked Jobs: {blocked}\n",
        jobs.len()
    );
    sections.map(section).concat() + &totals
}

/// The same call, with the script as its input and the script's directives before its options.
fn with_directives(call: &Call, given: &[&str], script: &str) -> Call {
    let input = std::fs::read_to_string(script).unwrap();
    let options = input
        .lines()
        .take_while(|line| line.starts_with('#'))
        .filter_map(|line| line.strip_prefix("#PBS "));
    Call {
        words: options
            .flat_map(|it| it.split(' '))
            .chain(given.iter().copied())
            .map(String::from)
            .collect(),
        folder: call.folder.clone(),
        input,
    }
}

fn qsub(model: &Model, call: &Call) -> Answer {
    if call.all("-A").any(|account| account != "paid") {
        return (159, b"qsub: Unauthorized Request MSG=no such account\n".into());
    }
    let resource = |name: &str| {
        call.all("-l").filter_map(|item| item.strip_prefix(name)?.strip_prefix('=')).last()
    };
    let spec = resource(if model.kind.system == System::Pbs { "select" } else { "nodes" });
    let spec = spec.or(resource("procs")).unwrap();
    let named: Vec<usize> =
        spec.split(['+', ':', '=']).filter_map(|word| model.cluster.node_named(word)).collect();
    let width = if named.is_empty() {
        spec.split(':').next().unwrap().parse().unwrap()
    } else {
        named.len()
    };

    // The model itself starts the copies that `pbsdsh` would.
    let nodes =
        if call.input.contains("pbsdsh") || call.words.iter().any(|it| it.ends_with("pbsdsh")) {
            width
        } else {
            1
        };
    let script = match call.input.split_once("pbsdsh' -u ") {
        Some((_, command)) => format!("exec {command}"),
        None if call.input.is_empty() => format!("exec /bin/bash '{}'", call.words.last().unwrap()),
        None => call.input.clone(),
    };
    let limit = resource("walltime").unwrap().parse::<Span>().unwrap().duration();
    let request =
        JobRequest::new(&model.user, width, limit, bash(call, &["-c", &script], nodes, 1));
    let (name, is_low_priority) =
        (call.all("-N").last().unwrap().into(), call.all("-p").any(|it| it.starts_with('-')));
    printed(format!(
        "{}.head\n",
        model.cluster.submit(JobRequest { name, named, is_low_priority, ..request })
    ))
}
