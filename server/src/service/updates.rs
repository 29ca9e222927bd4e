//! Replaces a job by a changed one. The new job gets a copy of what still belongs to it, and the
//! attempts that are under way. It all happens in one commit, so a crash leaves one job or the other.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::Arc;

use gleaner_protocol::events::EventKind;
use gleaner_protocol::update::{Changeover, UpdateRequest, Updated};
use gleaner_workunits::bundle::Inventory;
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::params::INDEX_VARIABLE;
use gleaner_workunits::split::Split;
use gleaner_workunits::{Digest, JobId, JobSpec, UnitIndex, counted, invalid};
use tokio::task::spawn_blocking;

use super::inheritance::Inheritance;
use super::submission::{Author, Draft, repeated};
use super::transaction::LeaseTransaction;
use super::{Service, dependencies, events, in_place, job_for};
use crate::error::{Error, Result};
use crate::model::{Job, Origin, UnitRecord};
use crate::rules::rights::Right;
use crate::rules::updates::{self, Files, Likeness, Pair, Signature, Worth};
use crate::store::{Bulk, Db};

/// What an update is going to do.
pub struct Plan {
    pub likeness: Likeness,
    /// By the old index. Each says whether it keeps anything, which a part of a cube may not.
    pub pairs: Vec<(Pair, bool)>,
    pub parts: i64,
    changeover: Changeover,
    remarks: Vec<String>,
}

impl Service {
    /// It goes on if the request is dropped.
    pub async fn update(
        self: &Arc<Self>,
        author: Author,
        id: JobId,
        request: UpdateRequest,
    ) -> Result<Updated> {
        let service = self.clone();
        tokio::spawn(async move { service.take_update(author, id, request).await }).await?
    }

    async fn take_update(
        &self,
        author: Author,
        id: JobId,
        request: UpdateRequest,
    ) -> Result<Updated> {
        let UpdateRequest { job: spec, keep_done, dry_run, not_inputs } = request;
        let (mut db, spec) = (self.store.read().await?, spec.of_units()?);
        let old = job_for(&mut db, &author.account, Right::Work, id).await?;
        if let Some(id) = repeated(&mut db, &author, &spec).await? {
            let changeover = db.job(id).await?.metadata.origin.map(|it| it.changeover);
            return Ok(Updated {
                id: Some(id),
                changeover: changeover.unwrap_or_default(),
                warnings: Vec::new(),
            });
        }
        check(&mut db, &old, &spec).await?;
        drop(db);
        let by = author.clone();
        let finish = |draft: Draft| async move {
            let inventories =
                (self.inventory(&old.spec).await?, self.inventory(&draft.spec).await?);
            let files = Files::compare(&inventories.0, &inventories.1, &not_inputs);
            let mut warnings = draft.warnings.clone();
            let (id, Plan { changeover, mut remarks, .. }) = if dry_run {
                let (mut db, mut new) = (self.store.read().await?, draft.into_job());
                reuse_inputs(&mut db, &old, &mut new).await?;
                (
                    None,
                    plan(&mut db, &old, &new, Likeness::new(&old, &new, &files, keep_done)).await?,
                )
            } else {
                let replaced = self.transaction_in_bulk(Bulk::Huge, move |transaction| {
                    Box::pin(transaction.replace(by, id, draft, files, keep_done))
                });
                replaced.await.map(|(id, plan)| (Some(id), plan))?
            };
            warnings.append(&mut remarks);
            Ok(Updated { id, changeover, warnings })
        };
        let mut updated = self.with_draft(&author, spec, finish).await?;
        if let Some(id) = updated.id {
            updated.warnings = self.announce(id, updated.warnings).await?.warnings;
        }
        Ok(updated)
    }

    /// The units' own files are only searched, since each is compared by itself.
    async fn inventory(&self, spec: &JobSpec) -> Result<Inventory> {
        let add = async |mut inventory: Inventory, bundle: Digest| {
            let file = File::open(self.blobs.local(bundle).await?.path())?;
            let added =
                spawn_blocking(move || inventory.add(file, INDEX_VARIABLE).map(|()| inventory));
            Result::<_>::Ok(added.await??)
        };
        let mut inventory = Inventory::default();
        // An earlier job's bundle of them is removed once they are blobs.
        for &bundle in spec.bundles_for_single_units() {
            if self.blobs.size(bundle).await.is_ok() {
                inventory =
                    Inventory { files: Default::default(), ..add(inventory, bundle).await? };
            }
        }
        for &bundle in spec.files.iter().chain(&spec.shared) {
            inventory = add(inventory, bundle).await?;
        }
        Ok(inventory)
    }
}

async fn check(db: &mut Db, old: &Job, new: &JobSpec) -> Result<()> {
    let (id, newest) = (old.id, db.newest_version(old.id).await?);
    if old.spec.mpi.is_some() || [&old.spec.split, &new.split].contains(&&Split::Open) {
        return Err(
            invalid!("an MPI job or an open job cannot be updated; submit a new one").into()
        );
    } else if newest != id {
        return Err(Error::Conflict(format!(
            "job {newest} has taken the place of job {id}; update that one"
        )));
    }
    for earlier in new.earlier_jobs() {
        if db.newest_version(earlier).await? == id {
            return Err(invalid!(
                "an update of job {id} cannot wait for job {earlier}, which it replaces"
            )
            .into());
        }
    }
    Ok(())
}

/// As for a rerun, inputs that were packed serve again, unless their jobs have been updated since.
async fn reuse_inputs(db: &mut Db, old: &Job, new: &mut Job) -> Result<()> {
    let mut are_current =
        old.progress.dependency.is_none() && old.spec.inputs_from == new.spec.inputs_from;
    for earlier in old.spec.inputs_from.iter().map(|&named| old.earlier_job(named)) {
        are_current &= db.newest_version(earlier).await? == earlier;
    }
    if are_current {
        new.metadata.inputs = old.metadata.inputs.clone();
        new.metadata.stand_ins = old.metadata.stand_ins.clone();
        new.progress.dependency.take_if(|_| old.spec.after == new.spec.after);
    }
    Ok(())
}

async fn signature(
    db: &mut Db,
    likeness: &Likeness,
    job: &Job,
    index: UnitIndex,
) -> Result<Signature> {
    let unit = UnitRecord::new(job.id, index);
    let row = db.params_row(job, &unit).await?;
    let files = db.files_of(job, &unit, row.as_ref()).await?;
    Ok(likeness.signature(job, index, row, &files))
}

/// Pairs the units of the split rule that are named, which must be sorted.
async fn pair(
    db: &mut Db,
    (old, indices): (&Job, Vec<UnitIndex>),
    new: &Job,
    likeness: &Likeness,
) -> Result<Vec<Pair>> {
    let (mut was, mut is, find) = (Vec::new(), Vec::<Signature>::new(), updates::finder(new));
    for index in indices {
        if new.listed_units().is_none() {
            let unit = UnitRecord::new(old.id, index);
            let params = old.params(&unit, db.params_row(old, &unit).await?);
            for place in find(index, &params) {
                is.push(signature(db, likeness, new, place).await?);
            }
        }
        was.push(signature(db, likeness, old, index).await?);
        // A personal server's one thread also keeps its lock alive.
        tokio::task::consume_budget().await;
    }
    if new.listed_units().is_some() && !was.is_empty() {
        let wanted = HashSet::<_>::from_iter(was.iter().map(|it| it.params));
        for index in (0..new.progress.total).map(UnitIndex) {
            let signature = signature(db, likeness, new, index).await?;
            is.extend(wanted.contains(&signature.params).then_some(signature));
        }
    }
    Ok(likeness.pair(was, is))
}

async fn plan(db: &mut Db, old: &Job, new: &Job, likeness: Likeness) -> Result<Plan> {
    let (mut units, mut parts) = (Vec::new(), Vec::new());
    let note = |unit: UnitRecord| {
        let is_under_way = unit.lifecycle.state() == UnitState::Running
            || !unit.lifecycle.checkpoints().is_empty();
        units.push((unit.index, likeness.worth(&unit, &new.spec), is_under_way));
        parts.extend(unit.tally.part.map(|part| (unit.index, part.root)));
    };
    db.each_unit(old.id, note).await?;
    units.sort_unstable();
    parts.sort_unstable();
    let unit = |pair: &Pair| units[units.partition_point(|it| it.0 < pair.old)];
    let worth = |pair: &Pair| unit(pair).1;
    let is_a_part = |index| parts.binary_search_by_key(&index, |it| it.0).is_ok();
    let worthy = units.iter().filter(|it| it.1 != Worth::Nothing && !is_a_part(it.0));
    let mut pairs = pair(db, (old, worthy.map(|it| it.0).collect()), new, &likeness).await?;

    let done = pairs.iter().copied().filter(|pair| worth(pair) == Worth::Result);
    let mut remarks = Vec::from_iter(likeness.remark(done));
    pairs.retain(|pair| likeness.takes(*pair, worth(pair)));
    let roots = pairs.iter().filter(|pair| worth(pair) == Worth::Parts);
    let roots = HashMap::from_iter(roots.map(|pair| (pair.old, *pair)));
    let parts = likeness.pair_parts(&roots, &parts, new.progress.total);
    let with_verdict = |pair: &Pair| (*pair, likeness.takes(*pair, worth(pair)));
    let pairs = Vec::from_iter(pairs.iter().chain(&parts).map(with_verdict));

    let taken =
        |kind| pairs.iter().filter(move |(pair, is_taken)| *is_taken && worth(pair) == kind);
    let (kept, parts) = (taken(Worth::Result).count() as i64, parts.len() as i64);
    let halted = taken(Worth::Halt).count() as i64;
    let changeover = Changeover {
        kept,
        to_run: new.progress.total + parts - taken(Worth::Parts).count() as i64 - kept - halted,
        continued: taken(Worth::Progress).filter(|(pair, _)| unit(pair).2).count() as i64,
        set_aside: old.progress.done - kept,
    };
    for earlier in new.spec.inputs_from.iter().map(|&named| new.earlier_job(named)) {
        let remark = format!(
            "job {earlier} is deleted, so the inputs stay as they were; name a newer job for others"
        );
        remarks.extend(db.job_if_there(earlier).await?.is_none().then_some(remark));
    }
    let waiting = format!(
        "{} that failed or were stopped in place still wait for `retry`",
        counted(halted, "unit")
    );
    remarks.extend((halted > 0).then_some(waiting));
    if old.spec.runs_once() && old.progress.running > changeover.continued {
        return Err(Error::Conflict(format!(
            "the update would stop units of job {} halfway, in place; pause or cancel the job, and \
             let them end first",
            old.id
        )));
    }
    if let Some((place, _)) =
        old.spec.place.as_ref().zip(new.spec.place.as_ref()).filter(|it| it.0 != it.1)
    {
        remarks.extend(
            (kept > 0).then(|| format!("kept units wrote their files in {}", place.folder)),
        );
    }
    if kept > 0 && old.spec.outputs != new.spec.outputs && !new.spec.in_place {
        remarks.push(
            "`outputs` has changed, but kept units have only the files that came back then".into(),
        );
    }
    Ok(Plan { likeness, pairs, parts, changeover, remarks })
}

impl LeaseTransaction<'_> {
    /// For a job that is deleted, so that its earlier versions still lead to the newest.
    pub(super) async fn join_versions_around(&mut self, id: JobId) -> Result<()> {
        let Job { metadata, progress, .. } = self.db.job(id).await?;
        let Some((origin, next)) = metadata.origin.zip(progress.successor) else { return Ok(()) };
        if let Some(mut earlier) = self.db.job_if_there(origin.job).await? {
            earlier.progress.successor = Some(next);
            self.db.put_job(&earlier).await?;
        }
        if let Some(mut later) = self.db.job_if_there(next).await? {
            later.metadata.origin.iter_mut().for_each(|its| its.job = origin.job);
            self.db.put_job(&later).await?;
        }
        Ok(())
    }

    async fn replace(
        &mut self,
        author: Author,
        id: JobId,
        draft: Draft,
        files: Files,
        keep_done: bool,
    ) -> Result<(JobId, Plan)> {
        let (mut old, mut new) = (self.db.job(id).await?, draft.into_job());
        check(self.db, &old, &new.spec).await?;
        reuse_inputs(self.db, &old, &mut new).await?;
        let plan = plan(self.db, &old, &new, Likeness::new(&old, &new, &files, keep_done)).await?;
        let (version, changeover) = (old.version() + 1, plan.changeover);
        let first =
            (changeover.kept > 0 || plan.likeness.changes_nothing()).then(|| old.first_version());
        new.metadata.origin = Some(Origin { job: id, version, changeover, first });
        new.metadata.columns.has_versions = true;
        let id = super::submission::add_job(self.db, &author, new, None).await?;
        let mut new = self.db.job(id).await?;
        Inheritance::new(&mut old, &mut new, &plan).carry_out(self).await?;

        let actor = author.account.name.as_str();
        self.db
            .log(new.id, actor, EventKind::Updated, &format!("job {}: it {changeover}", old.id))
            .await?;
        self.db.log(old.id, actor, EventKind::Updated, &format!("it, as job {}", new.id)).await?;
        old.progress.cancelled |= !old.progress.state().is_over();
        old.progress.successor = Some(new.id);
        self.db.remove_dependencies(old.id).await?;
        events::save(self.db, &mut old, actor).await?;
        new.progress.awaits_earlier_attempts =
            in_place::has_earlier_attempts(self.db, &new).await?;
        events::save(self.db, &mut new, actor).await?;
        for later in self.db.later_jobs(old.id).await? {
            let mut later = self.db.job(later).await?;
            dependencies::record(self.db, &mut later).await?;
            self.db.put_job(&later).await?;
        }
        Ok((new.id, plan))
    }
}
