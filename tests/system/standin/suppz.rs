//! SUPPZ, as far as it is known. It speaks CP1251, has no priorities, and kills at a cancel.

use std::time::Duration;

use gleaner_simulator::live::{Job, JobRequest, Signal};

use super::{Answer, CORES, Call, Model, bash, printed};

pub fn answer(model: &Model, call: &Call) -> Answer {
    let jobs = model.cluster.jobs();
    let own = jobs.iter().filter(|job| job.request.user == model.user);
    let preamble = format!(
        "Trying localhost 127.0.0.1\nCount of cpu is {}\n",
        model.cluster.nodes as u32 * CORES
    );
    match call.line()[..] {
        ["mps"] => {
            let row = |(place, job): (usize, &Job)| {
                format!(
                    "{}. {}{}\n",
                    place + 1,
                    id(job),
                    if job.has_started() { "" } else { " queued" }
                )
            };
            printed(format!(
                "{preamble}Current run task list:\n\n{}",
                own.enumerate().map(row).collect::<String>()
            ))
        }
        ["pult", "t"] => (0, encoding_rs::WINDOWS_1251.encode(&pult(model, &jobs)).0.into()),
        ["mqinfo"] => {
            let rows = |started| {
                jobs.iter().filter(|job| job.has_started() == started).map(row).collect::<String>()
            };
            printed(format!(
                "Current schedule: 2\n\n--- 22.03.00 07:30: R=1\n{}--queue --\n{}",
                rows(true),
                rows(false)
            ))
        }
        ["mpirun", .., program] => {
            let (each, minutes) = (
                call.all("-ppn").next().map_or(CORES, |it| it.parse().unwrap()),
                call.number("-maxtime"),
            );
            let (width, name) =
                ((call.number("-np") / each) as usize, program.rsplit('/').next().unwrap());
            let request = JobRequest::new(
                &model.user,
                width,
                Duration::from_secs(60) * minutes,
                bash(call, &["-c", program], width, each),
            );
            model.cluster.submit(JobRequest { name: name.into(), ..request });
            printed(format!("{preamble}Task \"{name}.1\" queued successfully\n"))
        }
        ["mcancel", which] => {
            let cancelled = own
                .filter(|job| id(job) == which)
                .filter(|job| model.cluster.cancel(job.id, Signal::SIGKILL));
            (i32::from(cancelled.count() == 0), Vec::new())
        }
        _ => (2, Vec::new()),
    }
}

fn id(job: &Job) -> String {
    format!("{}.1", job.request.name)
}

fn minutes(time: Duration) -> u64 {
    time.as_secs().div_ceil(60)
}

fn row(job: &Job) -> String {
    let (cores, limit) = (job.request.width as u32 * CORES, minutes(job.request.limit));
    let (class, forecast) = match job.has_started() {
        true => ("", format!("{} >:", minutes(job.time_left()))),
        false => ("1* ", format!("{} <:", if job.request.is_held { "A~~~" } else { "~16" })),
    };
    format!(
        "{} : {} 6.3 {class}{cores} {limit}/{limit} {forecast} 22.03.02 13:22\n",
        id(job),
        job.request.user
    )
}

fn pult(model: &Model, jobs: &[Job]) -> String {
    let running = || jobs.iter().filter(|job| job.has_started());
    let own = running().filter(|job| job.request.user == model.user).map(|job| {
        let (cores, left) = (job.request.width as u32 * CORES, minutes(job.time_left()));
        format!(
            "* задача: {}\nЗаказано процессоров: {cores}\nОсталось до окончания: {left} мин\n\n",
            id(job)
        )
    });
    let size = |nodes: usize| format!(" {} проц. (узлов {nodes})", nodes as u32 * CORES);
    format!(
        "\n Сведения о задачах, запущенных пользователем {}\n\nСЧЕТ:\n{}ОЧЕРЕДЬ:\n\n---------------\n\
         Очередь: открыта\nВсего: {}\nСвободно: {}\nЗакрыто: {}\n\n---------------\n\
         Задач в счете: {}\nЗадач в очереди: {}\n\n",
        model.user,
        own.collect::<String>(),
        size(model.cluster.nodes),
        size(model.cluster.nodes - running().map(|job| job.nodes.len()).sum::<usize>()),
        size(0),
        running().count(),
        jobs.len() - running().count(),
    )
}
