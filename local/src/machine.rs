//! A queue in a folder, whose units run on this machine for as long as this process lasts.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gleaner_transport::Link;
use gleaner_transport::client::Client;
use gleaner_worker::{Limits, Settings, Shutdown};
use gleaner_workunits::JobSpec;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::platform::Platform;
use tokio::time::timeout;

use crate::make_personal;
use crate::queue::{Queue, Stay};

/// The last process may still be saving its units.
const HANDOVER_TIME: Duration = Duration::from_secs(30);

pub struct MachineQueue {
    queue: Queue,
    settings: Settings,
}

/// Refuses a job whose units would wait for ever.
pub(crate) fn check_fit(spec: &JobSpec, settings: &Settings) -> Result<()> {
    let (needs, program) = (&spec.needs, spec.program());
    let (need, here) = (needs.resources(), settings.allocation.resources());
    ensure!(
        here.fits(need) > 0,
        "a unit needs {need}, but only {here} can be used here; ask for less, or run it on a cluster"
    );
    if let Some(lack) = Platform::here(needs.provides.clone()).lack(needs) {
        bail!("this machine cannot run the job: {lack}");
    }
    ensure!(!spec.program_is_absent(), "the program {program:?} is not installed here");
    Ok(())
}

impl MachineQueue {
    pub async fn open(folder: &Path, limits: &Limits) -> Result<Self> {
        let queue = Queue::new(folder.to_owned(), Stay::Work)?;
        let taken = || format!("cannot use {}: another Gleaner has it open", folder.display());
        let server = timeout(HANDOVER_TIME, queue.server()).await.ok().with_context(taken)??;
        server.dismiss_workers(gleaner_worker::living_attempts()).await?;
        Ok(Self { queue, settings: limits.settings() })
    }

    pub fn client(&self) -> Result<Client> {
        self.queue.client()
    }

    pub fn cores(&self) -> u32 {
        self.settings.allocation.cores
    }

    /// Gives warnings. Whoever runs it here has set up what it needs.
    pub fn adopt(&self, packed: &mut Packed) -> Result<Vec<String>> {
        check_fit(&packed.spec, &self.settings)?;
        packed.spec.needs.provides.clear();
        Ok(Vec::from_iter(make_personal(&mut packed.spec)))
    }

    /// Returns when its units have saved and gone back.
    pub async fn work(&self, shutdown: Shutdown) -> Result<()> {
        gleaner_worker::run(self.settings.clone(), Link::Direct(self.client()?), shutdown).await?;
        Ok(())
    }
}

impl Drop for MachineQueue {
    fn drop(&mut self) {
        self.queue.close();
    }
}
