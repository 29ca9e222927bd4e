//! Where a bridge's jobs go.

use std::path::PathBuf;

use anyhow::Result;
use gleaner_local::account::AccountQueue;
use gleaner_local::machine::MachineQueue;
use gleaner_transport::client::Client;
use gleaner_worker::{Limits, Shutdown};
use gleaner_workunits::packing::Packed;

use crate::account;

pub enum Place {
    Server,
    Queue(Box<AccountQueue>),
    Here(Box<MachineQueue>),
}

impl Place {
    pub async fn find(here: Option<PathBuf>, is_local: bool, limits: &Limits) -> Result<Self> {
        let queue = if is_local { None } else { account::own_queue()? };
        Ok(match (queue, here) {
            (Some(queue), _) => Self::Queue(queue.into()),
            (None, Some(folder)) if is_local || !account::knows_a_server()? => {
                Self::Here(MachineQueue::open(&folder, limits).await?.into())
            }
            (None, _) => Self::Server,
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Queue(_) => "queue",
            Self::Here(_) => "here",
        }
    }

    pub fn cores(&self) -> u32 {
        if let Self::Here(machine) = self { machine.cores() } else { 0 }
    }

    pub fn client(&self) -> Result<Client> {
        match self {
            Self::Server => account::server(),
            Self::Queue(queue) => queue.client(),
            Self::Here(machine) => machine.client(),
        }
    }

    /// Fits a job to it, and gives warnings.
    pub fn adopt(&self, packed: &mut Packed) -> Result<Vec<String>> {
        match self {
            Self::Server => Ok(Vec::new()),
            Self::Queue(queue) => {
                packed.spec.check_requeue()?;
                let hindrance = queue.hindrance().map(str::to_owned);
                Ok(AccountQueue::adopt(packed).into_iter().chain(hindrance).collect())
            }
            Self::Here(machine) => machine.adopt(packed),
        }
    }

    /// Elsewhere than here, others do the work.
    pub async fn work(&self, shutdown: Shutdown) -> Result<()> {
        if let Self::Here(machine) = self { machine.work(shutdown).await } else { Ok(()) }
    }
}
