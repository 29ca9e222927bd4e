//! Finds the way for a process's calls: it takes the lock if it can, and else finds who has it.

use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use gleaner_scavenger::state::lock::{Holder, TICK, Watch};
use gleaner_transport::spool::CallBox;
use gleaner_workunits::durable;
use tokio::time::{sleep, timeout};

use super::{Desk, Stay, Way, hosting};

/// A holder that loses the lock only becomes a caller, so a short silence is enough.
const STALE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// Long enough for whoever has asked for the lock to see it free.
const COURTESY: Duration = Duration::from_millis(500);

struct Attendant<'a> {
    desk: &'a Desk,
    watch: Watch,
    has_made_the_folder: bool,
}

/// Returns when the desk closes.
pub async fn attend(desk: &Desk) {
    let watch = Watch::new(&desk.folder.join("lock"));
    let (mut attendant, mut calls) =
        (Attendant { desk, watch, has_made_the_folder: false }, desk.calls.subscribe());
    while !desk.closing.is_cancelled() {
        let is_needed = *calls.borrow_and_update() > 0;
        let barred =
            |error| Way::Barred(format!("cannot use {}: {error:#}", desk.folder.display()));
        let way = attendant.find_a_way(is_needed).await.unwrap_or_else(barred);
        desk.way.send_if_modified(|known| match (std::mem::replace(known, way.clone()), &way) {
            (Way::Others(old), Way::Others(new)) => old != *new,
            (Way::Unknown, Way::Unknown) => false,
            _ => true,
        });
        let pause = if *calls.borrow() > 0 { LOOK_EVERY } else { TICK };
        desk.closing.run_until_cancelled(timeout(pause, calls.changed())).await;
    }
}

impl Attendant<'_> {
    /// Having taken the lock, it returns only when it has let go again.
    async fn find_a_way(&mut self, is_needed: bool) -> Result<Way> {
        if !is_needed {
            // So that a silence is known by the time of the first call.
            let _ = self.watch.look();
            return Ok(Way::Unknown);
        }
        if !self.has_made_the_folder {
            durable::private_folder(&self.desk.folder.join("lock"))?;
            self.has_made_the_folder = true;
        }
        let sight = match self.watch.look() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => bail!("it has been removed"),
            sight => sight?,
        };
        if sight.is_free
            || sight.silence >= STALE
            || sight.holder.as_ref().is_some_and(Holder::is_suspended)
        {
            if let Some(lock) = sight.take_next()?
                && hosting::host(self.desk, lock).await?
            {
                self.desk.closing.run_until_cancelled(sleep(COURTESY)).await;
            }
            return Ok(Way::Unknown);
        }
        Ok(match self.desk.stay {
            Stay::Visit => Way::Others(CallBox(sight.turn.folder())),
            // Its long polls would keep a visitor from ever leaving.
            Stay::Work => {
                sight.ask_for_it();
                Way::Unknown
            }
        })
    }
}
