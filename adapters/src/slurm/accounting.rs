//! What Slurm has allocated to one of the account's jobs.

use std::cmp::max_by_key;
use std::time::Duration;

use super::{Slurm, text};
use crate::{Allocation, Error, OwnJob};

fn rows(output: &[u8]) -> Vec<Vec<String>> {
    let fields = |line: &str| line.split('|').map(|it| it.trim().to_owned()).collect();
    String::from_utf8_lossy(output).lines().map(fields).collect()
}

impl Slurm {
    /// The controller answers at once, but knows only a job's last run, and for minutes only.
    pub(super) async fn allocated(&self, job: &OwnJob) -> Result<Vec<Allocation>, Error> {
        let (OwnJob { id, name }, mut was_requeued) = (job, false);
        let line = format!(
            "squeue --all --noheader --noconvert --states=all --jobs={id} --name={name} \
             --Format=NumCPUs:|,TimeUsed:|,RestartCnt:|"
        );
        let last_run = |row: &Vec<String>| {
            was_requeued |= row.get(2)? != "0";
            Some(Allocation { cores: row[0].parse().ok()?, time: text::time(&row[1])? })
        };
        let known = rows(&self.ask(&line).await.unwrap_or_default());
        let known = Vec::from_iter(known.iter().filter_map(last_run));
        if !known.is_empty() && !was_requeued {
            return Ok(known);
        }
        let line = format!(
            "sacct --allocations --duplicates --noheader --noconvert --parsable2 --jobs={id} \
             --name={name} --format=AllocCPUS,ElapsedRaw"
        );
        let run = |row: &Vec<String>| {
            let time = Duration::from_secs(row.get(1)?.parse().ok()?);
            Some(Allocation { cores: row[0].parse().ok()?, time })
        };
        match self.ask(&line).await {
            Err(_) if !known.is_empty() => Ok(known),
            // The database may lag behind the controller.
            output => {
                let all = Vec::from_iter(rows(&output?).iter().filter_map(run));
                let total =
                    |runs: &Vec<Allocation>| runs.iter().map(|it| it.time).sum::<Duration>();
                Ok(max_by_key(known, all, total))
            }
        }
    }
}
