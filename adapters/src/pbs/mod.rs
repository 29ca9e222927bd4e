//! OpenPBS and PBS Pro, and Torque with or without Maui.
//!
//! All of it is read as text: any user's job can spoil the JSON and the XML for everyone. In text,
//! a job's environment can imitate other jobs' records, so ids are confirmed with `qselect`.

mod accounting;
mod assemble;
mod hosts;
mod jobs;
mod limits;
mod maui;
mod qsub;
mod records;

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use gleaner_policy::snapshot::Snapshot;

use self::assemble::Observed;
use self::jobs::Job;
use self::records::{Record, array_of, short_id};
use crate::command::{Call, Commands};
use crate::settings::unix_time;
use crate::{
    Abilities, Allocation, BatchSystem, Error, Launch, MpiJob, OwnJob, Settings, Submission,
    Survey, System, async_trait,
};

/// Dates are printed in the client's zone and language.
const PLAIN_DATES: &[(&str, &str)] = &[("TZ", "UTC"), ("LC_ALL", "C")];
const REFRESH: Duration = Duration::from_secs(30);
const JOB: &str = "Job Id: ";
const UNKNOWN_JOB: i32 = 153;
const GUIDE: &str = "\
# A queue of the lowest priority. The scheduler starts every other job first.
qmgr -c 'create queue scavenge queue_type = execution'
qmgr -c 'set queue scavenge priority = -1000'
qmgr -c 'set queue scavenge enabled = true'
qmgr -c 'set queue scavenge started = true'
qmgr -c 'set server query_other_jobs = true'
# To preempt its jobs too, PBS needs the other queues' priority at or above the scheduler's
# preempt_queue_prio, and Maui needs QFLAGS=PREEMPTEE for this class and PREEMPTOR for the others.
# The user then sets `submit.partitions = [\"scavenge\"]`.
";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Pro,
    Torque,
}

impl Dialect {
    pub fn system(self) -> System {
        match self {
            Self::Pro => System::Pbs,
            Self::Torque => System::Torque,
        }
    }

    fn node_list(self) -> &'static str {
        if self == Self::Pro { "pbsnodes -av" } else { "pbsnodes -a" }
    }

    /// The exit statuses that mean that a job is gone or going.
    fn gone(self) -> &'static [i32] {
        match self {
            Self::Pro => &[0, UNKNOWN_JOB, 35, 168],
            Self::Torque => &[0, UNKNOWN_JOB, 170],
        }
    }
}

pub async fn dialect(commands: &Commands) -> Result<Dialect, Error> {
    let reply = commands.call("qstat --version").reply().await?;
    let words = String::from_utf8_lossy(&[reply.stdout, reply.stderr].concat()).to_lowercase();
    match words.trim_start() {
        words if words.starts_with("pbs_version") => Ok(Dialect::Pro),
        words if words.starts_with("version:") => Ok(Dialect::Torque),
        _ => Err(Error::unreadable("qstat --version", "it is neither PBS nor Torque")),
    }
}

#[derive(Debug)]
pub struct Pbs {
    dialect: Dialect,
    settings: Settings,
    queues: Vec<Record>,
    reservations: Vec<Record>,
    /// When those two were read.
    refreshed: Option<Instant>,
}

impl Pbs {
    pub fn new(dialect: Dialect, settings: Settings) -> Self {
        Self { dialect, settings, queues: Vec::new(), reservations: Vec::new(), refreshed: None }
    }

    fn call(&self, line: &str) -> Call {
        self.settings.commands.call(line).env(PLAIN_DATES)
    }

    async fn records(&self, line: &'static str, heading: &str) -> Result<Vec<Record>, Error> {
        records::parse(line, &self.call(line).output().await?, heading, |_| true)
    }

    /// Each dialect takes the other's options without complaint, and does something else.
    async fn check_dialect(&self) -> Result<(), Error> {
        match dialect(&self.settings.commands).await? {
            found if found == self.dialect => Ok(()),
            found => Err(Error::Misconfigured(format!(
                "this cluster runs the other kind of PBS; set `scheduler = \"{}\"`",
                found.system().name()
            ))),
        }
    }

    /// `booked`: the reservations that nodes name.
    async fn refresh(&mut self, booked: HashSet<&str>) -> Result<(), Error> {
        let known: HashSet<&str> = self.reservations.iter().map(|it| short_id(&it.name)).collect();
        match self.refreshed {
            Some(then) if then.elapsed() < REFRESH && booked.is_subset(&known) => return Ok(()),
            Some(_) => {}
            None => self.check_dialect().await?,
        }
        self.queues = self.records("qstat -Qf", "Queue: ").await?;
        self.reservations = match booked.is_empty() {
            true => Vec::new(),
            false => self.records("pbs_rstat -f", "Resv ID: ").await?,
        };
        self.refreshed = Some(Instant::now());
        Ok(())
    }

    /// The jobs that are shown, or `None` if some record is imitated by a user's text.
    async fn jobs(&self) -> Result<Option<Vec<Record>>, Error> {
        // Only with `-t` does Torque show that parts of an array wait.
        let list = if self.dialect == Dialect::Pro { "qstat -f" } else { "qstat -f -t" };
        let before = records::ids(&self.call("qselect").output().await?)?;
        let output = self.call(list).output().await?;
        let after = records::ids(&self.call("qselect").output().await?)?;
        let is_real = |id: &str| [&before, &after].iter().any(|ids| ids.contains(&*array_of(id)));
        let jobs = records::parse("qstat", &output, JOB, is_real)?;

        let shown: HashSet<_> = jobs.iter().map(|job| array_of(&job.name)).collect();
        if before.intersection(&after).any(|id| !shown.contains(id.as_str())) {
            let cause = "it lacks a job that `qselect` lists; if it is served from a cache, set \
                         `commands.qstat` to the real one";
            return Err(Error::unreadable("qstat", cause));
        }
        let distinct: HashSet<&str> = jobs.iter().map(|job| short_id(&job.name)).collect();
        // `qselect` cannot confirm a part of an array, and PBS Pro prints none here.
        let is_part = |id: &&str| self.dialect == Dialect::Pro && array_of(id) != **id;
        let is_genuine = distinct.len() == jobs.len() && !distinct.iter().any(is_part);
        Ok(is_genuine.then_some(jobs))
    }

    /// No other user's text is in these.
    async fn own_records(&self) -> Result<Vec<Record>, Error> {
        let selected = self.call("qselect -u").args([&self.settings.user]).output().await?;
        let mut ids = records::ids(&selected)?;
        ids.retain(|id| !id.contains('['));
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let output =
            self.call("qstat -f").args(&ids).reply().await?.accepting(self.dialect.gone())?;
        records::parse("qstat", &output, JOB, |id| ids.contains(short_id(id)))
    }

    /// Maui is a help, and the poll can do without it.
    async fn showq(&self) -> Option<maui::Showq> {
        let has_maui =
            self.dialect == Dialect::Torque && self.settings.commands.find("showq").is_ok();
        maui::parse(&has_maui.then(|| self.call("showq"))?.output().await.ok()?, unix_time())
    }
}

#[async_trait]
impl BatchSystem for Pbs {
    /// Torque kills at once, and PBS kills a job's other nodes as soon as `pbsdsh` has died.
    fn abilities(&self) -> Abilities {
        Abilities {
            chooses_nodes: true,
            lowers_priority: false,
            cancels_gently: false,
            launch: Launch::Once,
            node_variable: "HOSTNAME",
        }
    }

    async fn poll(&mut self) -> Result<Snapshot, Error> {
        if self.refreshed.is_none() {
            self.refresh(HashSet::new()).await?;
        }
        // In this order, a placeholder that starts or ends meanwhile is never taken for an owner's
        // job, and one that starts is never counted as a waiting job that is not ours.
        let listed = self.jobs().await?;
        let is_genuine = listed.is_some();
        let jobs = if let Some(jobs) = listed { jobs } else { self.own_records().await? };
        let server = self.records("qstat -Bf", "Server: ").await?.into_iter().next();
        let server = server.ok_or(Error::cut_off("qstat -Bf"))?;
        let showq = self.showq().await;
        let hosts = hosts::parse(&self.call(self.dialect.node_list()).output().await?)?;
        self.refresh(
            hosts.iter().flat_map(|host| &host.reservations).map(String::as_str).collect(),
        )
        .await?;

        let is_complete = is_genuine && server.is_true("query_other_jobs");
        let (Self { settings, queues, reservations, .. }, now) = (&*self, unix_time());
        let dialect = self.dialect;
        Observed {
            dialect,
            settings,
            server,
            queues,
            reservations,
            hosts,
            jobs,
            is_complete,
            showq,
            now,
        }
        .snapshot()
    }

    async fn submit(&mut self, submission: &Submission) -> Result<(), Error> {
        let (args, input) = qsub::placeholder(self.dialect, submission, &self.settings)?;
        let call = self.settings.commands.call("qsub").args(args).input(input);
        call.in_folder(&self.settings.folder).output().await.map(drop)
    }

    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error> {
        self.call("qdel").args(ids).reply().await?.accepting(self.dialect.gone()).map(drop)
    }

    async fn own_jobs(&mut self) -> Result<Vec<OwnJob>, Error> {
        let records = self.own_records().await?;
        let alive = records.iter().map(Job).filter(|job| !matches!(job.state(), "C" | "F" | "X"));
        Ok(alive.map(|job| OwnJob { id: job.id().into(), name: job.name().into() }).collect())
    }

    async fn survey(&mut self) -> Result<Survey, Error> {
        Ok(Survey { guide: GUIDE.into(), ..Survey::default() })
    }

    async fn submit_mpi(&mut self, job: &MpiJob, script: &Path) -> Result<String, Error> {
        let call =
            self.settings.commands.call("qsub").args(&job.args).args([script.to_string_lossy()]);
        let output = call.personal(job.is_personal).in_folder(&job.folder).output().await?;
        let id = qsub::submitted_id(&String::from_utf8_lossy(&output)).map(str::to_owned);
        id.ok_or(Error::unreadable("qsub", "it gives no id"))
    }

    async fn allocations(&mut self, job: &OwnJob) -> Result<Vec<Allocation>, Error> {
        Ok(Vec::from_iter(self.allocated(&job.id).await?))
    }
}
