//! Keeps the server and the MPI jobs on this cluster in step. It runs beside the polls, and may be
//! killed between any two steps. One job's trouble never holds up the others.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;

use gleaner_protocol::mpi::{MpiAssignment, News, Round, RoundReply};
use gleaner_transport::client::Client;
use gleaner_workunits::{AttemptId, InstallationId, JobId};
use tokio::time::{Instant, sleep};

use super::RAREST_ROUND;
use super::folder::{Folder, MpiJobRecord};
use super::lifecycle::Phase;
use super::steps::{Start, Steps, TRANSFER_TIME};
use crate::config::Config;
use crate::state::StateFolder;
use crate::state::log::Complaint;
use crate::{Error, batch_system};

/// In bytes, unless one job's news is larger.
const REQUEST_SIZE: usize = 4 << 20;

pub struct MpiRunner {
    steps: Steps,
    root: PathBuf,
    installation: Option<InstallationId>,
    jobs: BTreeMap<JobId, Start>,
    /// The first that the last round had no time for.
    turn: JobId,
    /// How much of each start's output the server has.
    shown: HashMap<AttemptId, (u64, u64)>,
    looked: Instant,
}

/// What the server has made of a round's news.
#[derive(Default)]
struct Answer {
    assignments: Vec<MpiAssignment>,
    /// The starts whose ends it has.
    ended: HashSet<AttemptId>,
}

/// There is always one, since its answer has the assignments.
fn requests(all: Vec<News>) -> VecDeque<Vec<News>> {
    let (mut requests, mut last, mut size) = (VecDeque::new(), Vec::new(), 0);
    for news in all {
        let more = serde_json::to_vec(&news).map_or(0, |bytes| bytes.len());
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

fn written(news: &News) -> Option<(u64, u64)> {
    news.event.streams.as_ref().map(|all| (all.stdout.written(), all.stderr.written()))
}

impl MpiRunner {
    /// Absent if it neither takes jobs nor may have some left.
    pub fn new(client: Client, config: &Config, state: &StateFolder) -> Option<Self> {
        let root = state.root().join("mpi");
        (!config.mpi.users.is_empty() || root.exists()).then(|| Self {
            steps: Steps { client, config: config.clone(), batch: batch_system(config, state) },
            root,
            installation: None,
            jobs: BTreeMap::new(),
            turn: JobId(0),
            shown: HashMap::new(),
            looked: Instant::now(),
        })
    }

    pub async fn run(mut self) -> Infallible {
        let mut complaint = Complaint::default();
        loop {
            if complaint.note("MPI jobs", self.round().await) != Some(true) {
                sleep(self.steps.config.poll.duration().min(RAREST_ROUND)).await;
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
        let identity = self.steps.client.identity().await?;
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
        let has_time_run_out = self.advance_all().await;
        let mut all = Vec::new();
        for start in self.jobs.values() {
            let mut news = start.news().await;
            if news.event.end.is_none()
                && self.shown.get(&news.event.attempt).copied() == written(&news)
            {
                news.event.streams = None;
            }
            all.push(news);
        }
        let answer = self.tell(installation, all).await?;
        Ok(self.obey(answer).await || has_time_run_out)
    }

    /// Says whether some have to wait for the next round.
    async fn advance_all(&mut self) -> bool {
        if self.jobs.is_empty() {
            return false;
        }
        let listing = self.steps.batch.own_jobs().await;
        let passed =
            std::mem::replace(&mut self.looked, Instant::now()).elapsed().min(RAREST_ROUND);
        let mut starts = Vec::from_iter(&mut self.jobs);
        starts.sort_by_key(|(job, _)| **job < self.turn);
        for (&job, start) in starts {
            if self.looked.elapsed() >= TRANSFER_TIME {
                self.turn = job;
                return true;
            }
            let outcome = match &listing {
                Ok(listing) => self.steps.advance(start, listing, passed).await,
                Err(error) => Err(error.clone().into()),
            };
            start.note(outcome);
        }
        false
    }

    /// A request that the server or a proxy finds too large is halved, until one job is to blame.
    async fn tell(
        &mut self,
        installation: InstallationId,
        all: Vec<News>,
    ) -> Result<Answer, Error> {
        let (mut requests, mut answer) = (requests(all), Answer::default());
        while let Some(news) = requests.pop_front() {
            let mut round = Round { installation, news };
            let RoundReply { assignments, unknown } =
                match self.steps.client.mpi_round(&round).await {
                    Err(error) if error.is_too_large() && !round.news.is_empty() => {
                        let second_half = round.news.split_off(round.news.len() / 2);
                        if !round.news.is_empty() {
                            requests.push_back(second_half);
                        } else if let Some(start) = self.start_of(second_half[0].event.attempt) {
                            let outcome = start.say_less(&error).await;
                            start.note(outcome);
                        }
                        requests.push_back(round.news);
                        continue;
                    }
                    reply => reply?,
                };
            for attempt in unknown {
                if let Some(Start { record, .. }) = self.start_of(attempt) {
                    // Its user has let go of the files of one that was to stop, and was then deleted.
                    record.is_unknown |= !record.is_stopping();
                }
            }
            for news in &round.news {
                self.shown.extend(written(news).map(|sizes| (news.event.attempt, sizes)));
                answer.ended.extend(news.event.end.as_ref().map(|_| news.event.attempt));
            }
            answer.assignments = assignments;
        }
        Ok(answer)
    }

    fn start_of(&mut self, attempt: AttemptId) -> Option<&mut Start> {
        self.jobs.values_mut().find(|start| start.record.assignment.attempt == attempt)
    }

    /// A start that has no assignment any more must have ended before another takes its folder. Says
    /// whether there are new ones.
    async fn obey(&mut self, Answer { assignments, ended }: Answer) -> bool {
        let mut assignments: BTreeMap<JobId, MpiAssignment> =
            assignments.into_iter().map(|it| (it.job, it)).collect();
        for (job, mut start) in std::mem::take(&mut self.jobs) {
            let (record, next) = (&mut start.record, assignments.get(&job));
            let attempt = record.assignment.attempt;
            let own = next.filter(|it| it.attempt == attempt);
            if own.is_some() || !(ended.contains(&attempt) || record.phase == Phase::Preparing) {
                record.is_dismissed = own.is_none();
                record.assignment.is_cancelled |= own.is_some_and(|it| it.is_cancelled);
                assignments.remove(&job);
                self.jobs.insert(job, start);
                continue;
            }
            self.shown.remove(&attempt);
            if next.is_none() || record.is_unknown {
                let removed = start.on_files(Folder::remove).await;
                start.note(removed);
            }
        }
        let has_new = !assignments.is_empty();
        for (job, assignment) in assignments {
            let mut start = Start::new(self.folder(job), MpiJobRecord::new(assignment));
            let outcome = start.begin().await;
            start.note(outcome);
            self.jobs.insert(job, start);
        }
        has_new
    }
}

#[cfg(test)]
mod tests {
    use gleaner_protocol::work::Event;
    use gleaner_workunits::output::Streams;

    use super::*;

    #[test]
    fn every_job_s_news_goes_in_a_request_of_bounded_size() {
        let with_logs = |size: usize| {
            let mut streams = Streams::default();
            streams.stdout.head = vec![b'x'; size];
            let event = Event { streams: Some(streams), ..Event::started(AttemptId::random()) };
            News { batch_id: None, event, trouble: None }
        };
        let sizes = [5 << 20, 1 << 20, 1 << 20, 10, 1 << 20];
        let counts = requests(sizes.map(with_logs).into()).into_iter().map(|it| it.len());
        assert_eq!(Vec::from_iter(counts), [1, 3, 1]);
        assert_eq!(requests(Vec::new()), [[]]);
    }
}
