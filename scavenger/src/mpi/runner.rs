//! Keeps the server and the MPI jobs on this cluster in step. It runs beside the polls, and may be
//! killed between any two steps. One job's trouble never holds up the others.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use gleaner_protocol::mpi::{MpiAssignment, News, Round, RoundReply};
use gleaner_protocol::peek::{PeekAnswer, PeekQuestion};
use gleaner_transport::client::Client;
use gleaner_worker::peek;
use gleaner_workunits::{AttemptId, InstallationId, JobId};
use tokio::time::{Instant, timeout};

use super::RAREST_ROUND;
use super::folder::{Folder, MpiJobRecord};
use super::start::Start;
use super::steps::Steps;
use super::transfers::Transfers;
use crate::config::Config;
use crate::state::StateFolder;
use crate::state::log::Complaint;
use crate::{Error, batch_system};

/// In bytes, unless one job's news is larger. Proxies take this much.
const REQUEST_SIZE: usize = 1_000_000;
/// Of jobs that still run, in one round.
const LIVE_LOGS: usize = 16;
/// After this much time with a slow batch system, the server hears of the jobs so far.
const STEPS_TIME: Duration = Duration::from_secs(20);

pub struct MpiRunner {
    client: Client,
    steps: Steps,
    root: PathBuf,
    installation: Option<InstallationId>,
    jobs: BTreeMap<JobId, Start>,
    /// How much of each start's output the server has.
    shown: HashMap<AttemptId, u64>,
    /// For the next request.
    peeks: Vec<PeekAnswer>,
    looked: Instant,
}

fn written(news: &News) -> Option<u64> {
    news.event.streams.as_ref().map(|all| all.stdout.written() + all.stderr.written())
}

/// There is always one, since its answer has the assignments. The smallest news goes first, so that a
/// run that is cut short, or a request that cannot pass, holds up the least.
fn requests(mut all: Vec<News>, shown: &HashMap<AttemptId, u64>) -> VecDeque<Vec<News>> {
    let unshown = |news: &News| {
        written(news).unwrap_or(0).abs_diff(shown.get(&news.event.attempt).copied().unwrap_or(0))
    };
    all.sort_by_key(|news| Reverse(unshown(news)));
    for (place, news) in all.iter_mut().filter(|news| news.event.end.is_none()).enumerate() {
        if place >= LIVE_LOGS || unshown(news) == 0 {
            news.event.streams = None;
        }
    }
    let with_size = |news: News| (serde_json::to_vec(&news).map_or(0, |bytes| bytes.len()), news);
    let mut all = Vec::from_iter(all.into_iter().map(with_size));
    all.sort_by_key(|(size, News { event, .. })| {
        (event.end.is_none() && event.streams.is_some(), *size)
    });
    let (mut requests, mut last, mut size) = (VecDeque::new(), Vec::new(), 0);
    for (more, news) in all {
        if size + more > REQUEST_SIZE && size > 0 {
            requests.push_back(std::mem::take(&mut last));
            size = 0;
        }
        size += more;
        last.push(news);
    }
    requests.push_back(last);
    requests
}

impl MpiRunner {
    /// Absent if it neither takes jobs nor may have some left.
    pub fn new(client: Client, config: &Config, state: &StateFolder) -> Option<Self> {
        let root = state.root().join("mpi");
        (!config.mpi.users.is_empty() || root.exists()).then(|| Self {
            steps: Steps {
                config: config.clone(),
                batch: batch_system(config, state),
                transfers: Transfers::new(client.clone()),
            },
            client,
            root,
            installation: None,
            jobs: BTreeMap::new(),
            shown: HashMap::new(),
            peeks: Vec::new(),
            looked: Instant::now(),
        })
    }

    pub async fn run(mut self) -> Infallible {
        let mut complaint = Complaint::default();
        loop {
            if complaint.note("MPI jobs", self.round().await) != Some(true) {
                let pause = self.steps.config.poll.duration().min(RAREST_ROUND);
                let _ = timeout(pause, self.steps.transfers.progress()).await;
            }
        }
    }

    /// A folder names its server, so that another server's job of that number cannot get it.
    fn folder(&self, job: JobId) -> Folder {
        let installation = self.installation.map(|it| it.to_string()).unwrap_or_default();
        Folder(self.root.join(format!("{installation:.8}-{job}")))
    }

    async fn installation(&mut self) -> Result<InstallationId, Error> {
        if let Some(installation) = self.installation {
            return Ok(installation);
        }
        let identity = self.client.identity().await?;
        let installation = *self.installation.insert(identity.installation);
        for entry in std::fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let folder = Folder(entry.path());
            let record = match folder.load() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                record => Complaint::default().note(
                    &format!("the record in {} is made anew from the server's", folder.0.display()),
                    record,
                ),
            };
            let own = record.filter(|it| self.folder(it.assignment.job).0 == folder.0);
            self.jobs.extend(own.map(|it| (it.assignment.job, Start::new(folder, it))));
        }
        Ok(installation)
    }

    /// Says whether there is more to do at once.
    async fn round(&mut self) -> Result<bool, Error> {
        let installation = self.installation().await?;
        let (mut has_more, mut all) = (self.advance_all().await, Vec::new());
        for start in self.jobs.values() {
            all.push(start.news().await);
        }
        let mut requests = requests(all, &self.shown);
        while let Some(news) = requests.pop_front() {
            let mut round = Round { installation, news, peeks: std::mem::take(&mut self.peeks) };
            match self.client.mpi_round(&round).await {
                // It is halved, until one job is to blame.
                Err(error) if error.is_too_large() && !round.news.is_empty() => {
                    let second_half = round.news.split_off(round.news.len() / 2);
                    match &second_half[..] {
                        [news] if round.news.is_empty() => {
                            self.say_less(news, error.to_string()).await
                        }
                        _ => requests.push_front(second_half),
                    }
                    requests.push_front(round.news);
                }
                reply => has_more |= self.obey(&round.news, reply?).await,
            }
        }
        Ok(has_more)
    }

    /// Says whether some have to wait for the next round.
    async fn advance_all(&mut self) -> bool {
        if self.jobs.is_empty() {
            return false;
        }
        let listing = self.steps.batch.own_jobs().await;
        let passed =
            std::mem::replace(&mut self.looked, Instant::now()).elapsed().min(RAREST_ROUND);
        for start in self.jobs.values_mut() {
            if self.looked.elapsed() >= STEPS_TIME {
                return true;
            }
            self.steps.advance(start, &listing, passed).await;
        }
        false
    }

    async fn say_less(&mut self, news: &News, cause: String) {
        let is_its = |start: &&mut Start| start.record.assignment.attempt == news.event.attempt;
        if let Some(start) = self.jobs.get_mut(&news.job).filter(is_its) {
            self.steps.transfers.stop(start).await;
            let outcome = start.say_less(cause).await;
            start.note(outcome);
        }
    }

    /// A start that has no assignment any more must have told of its end before another takes its
    /// folder. Says whether there are new ones, or answers to send.
    async fn obey(&mut self, told: &[News], reply: RoundReply) -> bool {
        let RoundReply { assignments, unknown, lacking_files, peeks } = reply;
        self.answer(peeks).await;
        self.shown
            .extend(told.iter().filter_map(|news| Some((news.event.attempt, written(news)?))));
        let mut assignments: BTreeMap<JobId, MpiAssignment> =
            assignments.into_iter().map(|it| (it.job, it)).collect();
        for (job, mut start) in std::mem::take(&mut self.jobs) {
            let (record, next) = (&mut start.record, assignments.get(&job));
            let attempt = record.assignment.attempt;
            let own = next.filter(|it| it.attempt == attempt);
            let news = told.iter().find(|news| news.event.attempt == attempt);
            record.is_unknown |= unknown.contains(&attempt);
            if own.is_none() && news.is_some_and(|news| news.event.end.is_some()) {
                self.shown.remove(&attempt);
                if next.is_none() || record.is_unknown {
                    let removed = start.on_files(Folder::remove).await;
                    start.note(removed);
                }
                continue;
            }
            // Only the answer to its own news says whether the server still knows it.
            record.is_dismissed = own.is_none() && (news.is_some() || record.is_dismissed);
            record.assignment.is_cancelled |= own.is_some_and(|it| it.is_cancelled);
            if lacking_files.contains(&attempt) {
                let outcome = start.send_files_again().await;
                start.note(outcome);
            }
            assignments.remove(&job);
            self.jobs.insert(job, start);
        }
        let has_new = !assignments.is_empty();
        for (job, assignment) in assignments {
            let mut start = Start::new(self.folder(job), MpiJobRecord::new(assignment));
            let outcome = start.begin().await;
            start.note(outcome);
            self.jobs.insert(job, start);
        }
        has_new || !self.peeks.is_empty()
    }

    async fn answer(&mut self, questions: Vec<PeekQuestion>) {
        for question in questions {
            let is_meant = |start: &&Start| start.record.assignment.attempt == question.attempt;
            if let Some(start) = self.jobs.values().find(is_meant) {
                let look = start.on_files(move |it, _| Ok(peek::answer(&it.work(), &question)));
                self.peeks.extend(look.await);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use gleaner_protocol::work::{End, Event};
    use gleaner_workunits::Span;
    use gleaner_workunits::lifecycle::Ending;
    use gleaner_workunits::output::Streams;

    use super::*;

    #[test]
    fn every_end_is_told_in_a_request_of_bounded_size_and_before_any_live_log() {
        let with_logs = |size: usize, end: Option<End>| {
            let mut streams = Streams::default();
            streams.stdout.head = vec![b'x'; size];
            let event =
                Event { streams: Some(streams), end, ..Event::started(AttemptId::random()) };
            News { job: JobId(1), batch_id: None, event, trouble: None }
        };
        let ended = [2 << 20, 300_000, 300_000, 10, 300_000]
            .map(|size| with_logs(size, Some(End::new(Ending::Revoked, Span::ZERO))));
        let all = (0..50).map(|_| with_logs(1, None)).chain(ended).collect();
        let sent = requests(all, &HashMap::new());
        let logs =
            |request: &Vec<News>| request.iter().filter(|it| it.event.streams.is_some()).count();
        assert_eq!(Vec::from_iter(sent.iter().map(logs)), [3, 1, 1, LIVE_LOGS]);
        assert_eq!(sent.iter().flatten().filter(|it| it.event.started).count(), 55);
        assert_eq!(requests(Vec::new(), &HashMap::new()), [[]]);
    }
}
