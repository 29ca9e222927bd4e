//! The loop: observe, decide, act.

use std::sync::Mutex;
use std::time::Duration;

use gleaner_policy::outlook::outlook;
use gleaner_policy::snapshot::{Queue, Snapshot};
use gleaner_policy::{Action, ActionKind, Decision, Hindrance, Now};
use gleaner_protocol::cluster::{ClusterReport, Payload, Profile};
use gleaner_protocol::outlook::Outlook;
use gleaner_transport::client::Client;
use gleaner_workunits::InstallationId;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::{Scavenger, now, until, with};
use crate::boinc::BoincFolders;
use crate::placeholder::{self, PlaceholderSpec, Template};
use crate::run::server_sync::{Answer, ServerSync};
use crate::state::lock::Lock;
use crate::state::{Note, SavedState};
use crate::{Error, about};

const RECENT_ACTIONS: usize = 20;
const TIDY_EVERY: u32 = 50;
/// The scheduler is kept busy for at most one part in this many.
const DUTY: u32 = 5;
/// The poll while an owner may be owed more nodes, unless the usual one is over [`UNHURRIED`].
const URGENT: Duration = Duration::from_secs(2);
const UNHURRIED: Duration = Duration::from_secs(5);
const FIRST_ANSWER: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub struct PollLoop<'a> {
    scavenger: &'a mut Scavenger,
    lock: &'a Mutex<Lock>,
    server: ServerSync,
    saved: SavedState,
    /// The reading of the scavenger's clock at an instant.
    clock: (Duration, Instant),
    polls: u32,
}

fn cluster_report(
    Scavenger { config, folder, .. }: &Scavenger,
    saved: &SavedState,
) -> ClusterReport {
    let placeholders = saved
        .policy
        .phases_of(Payload::Units)
        .filter_map(|(tag, phase)| Some((tag.parse().ok()?, phase)));
    let mpi = config.mpi.admission(config.scheduler, config.off(folder).is_some());
    ClusterReport {
        projects: config.projects.clone(),
        profile: Profile { platform: config.platform(), mpi, ..saved.profile.clone() },
        placeholders: placeholders.collect(),
    }
}

impl<'a> PollLoop<'a> {
    pub fn start(scavenger: &'a mut Scavenger, lock: &'a Mutex<Lock>, client: Client) -> Self {
        let saved = scavenger.folder.load();
        let report = cluster_report(scavenger, &saved);
        let server = ServerSync::start(client, &scavenger.folder, report, &scavenger.config);
        Self { scavenger, lock, server, clock: (saved.clock(), Instant::now()), saved, polls: 0 }
    }

    /// `ends`: when it may hand over, and when it must.
    pub async fn run(&mut self, ends: Option<(Instant, Instant)>, quit: &CancellationToken) {
        let _ = timeout(FIRST_ANSWER, self.server.first_news()).await;
        let lock = self.lock;
        let mut next = self.first_poll();
        if next.0 <= Instant::now() {
            next = self.poll().await;
        }
        let handed_over = async {
            until(ends.map(|(may, _)| may)).await;
            while ends.is_some_and(|(_, must)| Instant::now() < must)
                && !with(lock, |lock| lock.is_wanted())
            {
                sleep(LOOK_EVERY).await;
            }
        };
        tokio::pin!(handed_over);
        loop {
            let (soonest, latest) = next;
            let answer = &mut self.server.answer;
            let has_work = |it: &Answer| it.demand().is_some_and(|it| !it.waiting.is_empty());
            let had_work = has_work(&answer.borrow());
            let work_appears = async {
                sleep_until(soonest).await;
                let _ = answer.wait_for(|answer| !had_work && has_work(answer)).await;
            };
            tokio::select! {
                biased;
                () = quit.cancelled() => return,
                () = self.scavenger.superseded.cancelled() => return,
                () = &mut handed_over => return,
                () = sleep_until(latest) => {}
                () = work_appears => {}
            }
            // A lock that cannot be read is no reason to stop watching over owners.
            if !with(lock, |lock| lock.is_held()).unwrap_or(true) {
                return tracing::info!("the lock was taken from this run, so it ends");
            }
            next = self.poll().await;
        }
    }

    /// Where the site wants few polls, the pace holds from one of cron's runs to the next.
    fn first_poll(&self) -> (Instant, Instant) {
        let Scavenger { config, folder, .. } = &*self.scavenger;
        let poll = config.poll.duration();
        let age = self.saved.age().filter(|_| poll > UNHURRIED && config.off(folder).is_none());
        let first = Instant::now() + age.map_or(Duration::ZERO, |age| poll.saturating_sub(age));
        (first, first)
    }

    /// Gives the earliest and the latest instant for the next poll.
    async fn poll(&mut self) -> (Instant, Instant) {
        let began = Instant::now();
        let snapshot = self
            .scavenger
            .batch
            .poll()
            .await
            .unwrap_or_else(|error| Snapshot::unknown(error.to_string()));
        let took = began.elapsed();

        self.read_state_again();
        let Scavenger { config, folder, batch, .. } = &*self.scavenger;
        self.saved.policy.excuse_preempted(|tag| batch.tells_of_preemption(&folder.ending(tag)));
        let mut settings = config.policy(folder, batch.abilities());
        settings.off = settings.off.or(self.saved.fault.clone());
        let (poll, heartbeat_timeout) =
            (config.poll.duration(), config.heartbeat_timeout.duration());
        let answer = self.server.answer.borrow().clone();
        let clock = self.clock.0 + self.clock.1.elapsed();
        let policy = std::mem::take(&mut self.saved.policy);
        let demand = self.server.demand(&answer, &policy);
        let (demand, now) = (demand.as_ref(), now(clock));
        if let Some(latest) = answer.demand() {
            self.saved.restraint = latest.restraint;
            self.saved.has_helpers_to_spare = latest.has_helpers_to_spare;
        }
        settings.notice = config.notice(batch.abilities(), self.saved.has_helpers_to_spare);
        settings.restrain(self.saved.restraint);
        let decision = gleaner_policy::decide(&snapshot, demand, &settings, policy, now);
        tracing::debug!("{decision}");
        let sees = !matches!(snapshot.queue, Queue::Unknown(_));
        if sees {
            let meter = &mut self.saved.meter;
            meter.observe(&snapshot, demand, &decision, now);
            if let Some(answer) = answer.demand() {
                meter.count_kept(Payload::Units, answer.kept_core_ms, now);
            }
            if let Some(boinc_folders) = &*self.server.boinc_folders.borrow() {
                meter.count_kept(Payload::Boinc, boinc_folders.core_milliseconds(), now);
            }
        }
        let urgent = poll.min(URGENT.max(config.site.min_poll.duration()));
        let wanted = if decision.is_urgent && poll <= UNHURRIED { urgent } else { poll };
        let period = wanted.max((took * DUTY).min(heartbeat_timeout / 3));
        let pace = decision.pace(period);
        let Decision { actions, hindrance, state: policy, next, .. } = decision;
        self.saved.policy = policy;

        // Owners first: this needs no new file, so a full disk cannot hold it up.
        self.give_back(&actions).await;
        self.release(&actions).await;
        let installation = demand.and_then(|demand| demand.installation);
        let is_out_of_budget = hindrance == Some(Hindrance::BudgetIsSpent);
        let hindrance = self.explain(hindrance, &answer);
        if !sees {
            self.saved.profile.hindrance = hindrance;
        } else {
            self.saved.profile = gleaner_policy::profile(&snapshot, &settings, hindrance);
            if let Err(error) = self.scavenger.folder.beat(clock) {
                tracing::error!("cannot write the heartbeat, so the workers will leave: {error}");
            }
        }
        self.saved.profile.is_out_of_budget = is_out_of_budget;
        self.saved.profile.is_backing_off = !sees || self.saved.policy.last_failure.is_some();
        self.take(&actions, installation, began + wanted).await;

        let report = cluster_report(self.scavenger, &self.saved);
        self.server
            .report
            .send_if_modified(|earlier| std::mem::replace(earlier, report.clone()) != report);
        if sees {
            let (decisions, measured) = (self.saved.decisions(), self.saved.meter.total());
            let mpi = &self.scavenger.config.mpi;
            let seen = outlook(&snapshot, (!mpi.users.is_empty()).then_some(&mpi.partitions));
            self.server.show(Outlook { decisions, measured, ..seen }, began);
        }
        if self.polls.is_multiple_of(TIDY_EVERY) {
            self.scavenger.folder.tidy(&self.saved.policy);
        }
        self.polls = self.polls.wrapping_add(1);

        let alarm = next.map_or(Duration::MAX, |next| next.saturating_sub(clock));
        let cancel =
            self.saved.policy.next_cancel().map(|due| Instant::now() + due.saturating_sub(clock));
        [period, alarm.clamp(period, pace)]
            .map(|time| cancel.map_or(began + time, |due| due.min(began + time)))
            .into()
    }

    /// A state file that could not be read may have been restored, or deleted.
    fn read_state_again(&mut self) {
        let again = self.saved.fault.is_some().then(|| self.scavenger.folder.load());
        if let Some(saved) = again.filter(|saved| saved.fault.is_none()) {
            (self.clock, self.saved) = ((saved.clock(), Instant::now()), saved);
        }
    }

    /// Adds what only the loop knows to the policy's reason, and logs it when it changes.
    fn explain(&self, hindrance: Option<Hindrance>, answer: &Answer) -> Option<String> {
        let (hindrance, last_failure) = (hindrance?, self.saved.policy.last_failure.as_ref());
        let last_words = last_failure
            .and_then(|last_failure| self.scavenger.folder.last_words(&last_failure.tag));
        let text = match (&hindrance, answer, last_words) {
            (Hindrance::NoAnswer, Answer::Failed(error), _) => error.clone(),
            (Hindrance::Off(_), ..) | (.., None) => hindrance.to_string(),
            (.., Some(words)) => format!("{hindrance} ({words})"),
        };
        let is_news = self.saved.profile.hindrance.as_ref() != Some(&text);
        if is_news && !matches!(hindrance, Hindrance::NoIdleNode { .. } | Hindrance::NoneLeft) {
            tracing::info!("taking no nodes: {text}");
        }
        Some(text)
    }

    fn note(&mut self, action: &Action) {
        tracing::info!("{action}");
        let (Now { clock, local }, recent) =
            (now(self.saved.policy.clock()), &mut self.saved.recent);
        recent.push(Note {
            local,
            clock,
            action: action.kind.to_string(),
            reason: action.reason.clone(),
        });
        recent.drain(..recent.len().saturating_sub(RECENT_ACTIONS));
    }

    async fn give_back(&mut self, actions: &[Action]) {
        let (mut withdrawn, mut yielded, mut asked) = (Vec::new(), Vec::new(), Vec::new());
        for action in actions {
            match &action.kind {
                ActionKind::Withdraw { job, .. } => withdrawn.push(job.clone()),
                ActionKind::Yield { job, asked: Some(tag), .. } => {
                    asked.push((job.clone(), tag.clone()))
                }
                ActionKind::Yield { job, .. } => yielded.push(job.clone()),
                ActionKind::Release { .. } | ActionKind::Submit { .. } => {}
            }
        }
        let Scavenger { batch, folder, .. } = &mut *self.scavenger;
        yielded.extend(placeholder::ask_to_leave(&mut **batch, folder, asked).await);
        for ids in [withdrawn, yielded].iter().filter(|ids| !ids.is_empty()) {
            // The next poll sees what is still there, and tries again.
            if let Err(error) = self.scavenger.batch.cancel(ids).await {
                tracing::error!("{error}");
            }
        }
        actions
            .iter()
            .filter(|action| {
                matches!(action.kind, ActionKind::Withdraw { .. } | ActionKind::Yield { .. })
            })
            .for_each(|action| self.note(action));
    }

    async fn release(&mut self, actions: &[Action]) {
        let ids = Vec::from_iter(actions.iter().filter_map(Action::released));
        // One that stays held is released at the next poll, or withdrawn in the end.
        if !ids.is_empty()
            && let Err(error) = self.scavenger.batch.release(&ids).await
        {
            tracing::error!("{error}");
        }
    }

    /// Stops at `next_poll`, since an owner may be waiting by then.
    async fn take(
        &mut self,
        actions: &[Action],
        installation: Option<InstallationId>,
        next_poll: Instant,
    ) {
        // The tags are on disk first, so that a run that is killed here leaves no stranger behind.
        let mut going = self.save();
        let (mut submitted, mut boinc_folders) = (0, None);
        for action in actions {
            let Some((spec @ PlaceholderSpec { tag, .. }, payload)) = PlaceholderSpec::of(action)
            else {
                continue;
            };
            going &= submitted == 0 || Instant::now() < next_poll;
            going = going && with(self.lock, |lock| lock.is_held()).unwrap_or(false);
            if !going {
                self.saved.policy.not_submitted(tag);
                continue;
            }
            submitted += 1;
            let folders = match self.lend_folders(&spec, payload, &mut boinc_folders) {
                Ok(folders) => folders,
                Err(error) => {
                    self.saved.policy.boinc_failed(tag, error.to_string());
                    continue;
                }
            };
            match self.submit(&spec, &folders, installation).await {
                Ok(()) => {
                    self.saved.policy.submitted(tag);
                    self.note(action);
                }
                Err(error) => {
                    tracing::error!("{error}");
                    self.saved.policy.submit_failed(tag, error.to_string());
                    going = false;
                }
            }
        }
        if submitted > 0 {
            self.save();
        }
    }

    /// The latest reading may not show the latest loans, so each poll that lends takes its own.
    fn lend_folders(
        &self,
        spec: &PlaceholderSpec,
        payload: Payload,
        boinc_folders: &mut Option<BoincFolders>,
    ) -> Result<Vec<u32>, Error> {
        let Scavenger { config, folder, .. } = &*self.scavenger;
        let Some(boinc) = config.boinc.as_ref().filter(|_| payload == Payload::Boinc) else {
            return Ok(Vec::new());
        };
        let (root, client_config) = (folder.shared().boinc(), boinc.client_config()?);
        let taken = boinc_folders
            .take()
            .map_or_else(|| BoincFolders::read(&root), Ok)
            .map_err(about(&root))?;
        let borrower = (spec.tag, spec.nodes.len());
        boinc_folders
            .insert(taken)
            .lend(borrower, &client_config, &self.saved.policy)
            .map_err(about(root))
    }

    async fn submit(
        &mut self,
        spec: &PlaceholderSpec<'_>,
        boinc_folders: &[u32],
        installation: Option<InstallationId>,
    ) -> Result<(), Error> {
        let Scavenger { config, folder, batch, binary, .. } = &mut *self.scavenger;
        let (abilities, longest) = (batch.abilities(), self.saved.profile.longest);
        let template = Template { config, folder, binary, abilities, longest, installation };
        let submission =
            spec.prepare(&template.worker_command(spec, boinc_folders)?, config, folder)?;
        Ok(batch.submit(&submission).await?)
    }

    fn save(&mut self) -> bool {
        if self.saved.fault.is_some() {
            return false;
        }
        let saved = self.scavenger.folder.save(&mut self.saved);
        saved
            .inspect_err(|error| {
                tracing::error!("cannot save the state, so no nodes are taken: {error}")
            })
            .is_ok()
    }
}
