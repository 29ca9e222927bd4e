//! A server that is a folder: the account's own queue, or a run's state. Any process on any login
//! node may call it.
//!
//! Only the holder of the folder's lock opens the database, which makes that safe on NFS. A process
//! that finds the lock free takes it, and answers its own calls and those that others leave in its
//! call box. It does so on a thread of its own, so that neither the server nor its caller, such as a
//! scavenger or a command whose output nobody reads, can hold up the other.

mod attendant;
mod database;
mod hosting;

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use anyhow::Result;
use gleaner_scavenger::state::lock::Turn;
use gleaner_server::PersonalServer;
use gleaner_transport::client::{Answer, Call, Carrier, Client};
use gleaner_transport::spool::CallBox;
use gleaner_workunits::Digest;
use tokio::runtime::{self, Handle};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// What a process has come for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stay {
    /// A command. It lets go of the lock as soon as it has no call to make.
    Visit,
    /// A scavenger or a run. It waits for the lock, keeps it, and does the server's chores.
    Work,
}

/// Where calls go now.
#[derive(Clone, Default)]
enum Way {
    #[default]
    Unknown,
    Own(Arc<PersonalServer>, Turn),
    Others(CallBox),
    Barred(String),
}

/// What the calls and the attendant share.
struct Desk {
    folder: PathBuf,
    stay: Stay,
    way: watch::Sender<Way>,
    /// How many are under way.
    calls: watch::Sender<usize>,
    closing: CancellationToken,
}

/// Counts as a call for as long as it lives.
struct Need<'a>(&'a Desk);

impl Drop for Need<'_> {
    fn drop(&mut self) {
        self.0.calls.send_modify(|calls| *calls -= 1);
    }
}

impl Desk {
    fn need(&self) -> Need<'_> {
        self.calls.send_modify(|calls| *calls += 1);
        Need(self)
    }

    /// Starts again whenever the lock changes hands.
    async fn carry(&self, call: Call) -> io::Result<Answer> {
        let (_need, mut ways) = (self.need(), self.way.subscribe());
        loop {
            let way = ways.borrow_and_update().clone();
            let answer = async {
                match way {
                    Way::Unknown => None,
                    Way::Own(server, turn) => {
                        let answer = server.answer(call.clone()).await.map_err(io::Error::other);
                        turn.lasts().then_some(answer)
                    }
                    Way::Others(calls) => Some(calls.ask(&call).await),
                    Way::Barred(cause) => Some(Err(io::Error::other(cause))),
                }
            };
            tokio::select! {
                Some(answer) = answer => return answer,
                _ = ways.changed() => {}
            }
        }
    }
}

struct Attended {
    desk: Arc<Desk>,
    runtime: Handle,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Attended {
    fn close(&self) {
        self.desk.closing.cancel();
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        let _ = thread.map(JoinHandle::join);
    }
}

impl Drop for Attended {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Attended {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.desk.folder.fmt(f)
    }
}

impl Carrier for Attended {
    fn carry(&self, call: Call) -> Pin<Box<dyn Future<Output = io::Result<Answer>> + Send>> {
        let desk = self.desk.clone();
        let task =
            AbortOnDropHandle::new(self.runtime.spawn(async move { desk.carry(call).await }));
        Box::pin(async move { task.await? })
    }

    fn blob(&self, digest: Digest) -> PathBuf {
        PersonalServer::blob(&self.desk.folder, digest)
    }

    fn may_wait(&self) -> bool {
        self.desk.stay == Stay::Work
    }
}

/// It closes when it and its clients are dropped.
pub struct Queue(Arc<Attended>);

impl Queue {
    /// The first call makes the folder.
    pub fn new(folder: PathBuf, stay: Stay) -> io::Result<Self> {
        let (way, calls, closing) = Default::default();
        let desk = Arc::new(Desk { folder, stay, way, calls, closing });
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, attended) = (runtime.handle().clone(), desk.clone());
        let thread = thread::Builder::new().spawn(move || {
            runtime.block_on(attendant::attend(&attended));
            runtime.shutdown_background();
        })?;
        Ok(Self(Arc::new(Attended { desk, runtime: handle, thread: Mutex::new(Some(thread)) })))
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client::through(self.0.clone(), false)?)
    }

    pub fn clusters_client(&self) -> Result<Client> {
        Ok(Client::through(self.0.clone(), true)?)
    }

    /// For a stay of work, and what no call can ask.
    pub async fn server(&self) -> io::Result<Arc<PersonalServer>> {
        let (_need, mut ways) = (self.0.desk.need(), self.0.desk.way.subscribe());
        loop {
            match &*ways.borrow_and_update() {
                Way::Own(server, _) => return Ok(server.clone()),
                Way::Barred(cause) => return Err(io::Error::other(cause.clone())),
                Way::Unknown | Way::Others(_) => {}
            }
            ways.changed().await.map_err(io::Error::other)?;
        }
    }

    /// Blocks until others' calls have their answers, and the lock is free.
    pub fn close(&self) {
        self.0.close();
    }
}
