"""`snakemake --executor gleaner`: each of a workflow's jobs is a unit that runs in its folder."""

from __future__ import annotations

import json
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings

from gleaner_grid._bridge import Bridge, GleanerError, Json, keys_in
from gleaner_grid._feed import ENDED, Feed, is_idle, tell_of_failure
from gleaner_grid._units import literal

from ._needs import needs_of

LOOK_EVERY = 1

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_default_storage_provider_args=True,
    pass_default_resources_args=True,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


@dataclass
class Job:
    """It has the units of one rule that have the same needs."""

    feed: Feed
    units: dict[int, SubmittedJobInfo]


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        self.next_seconds_between_status_checks = LOOK_EVERY
        self._jobs: dict[str, Job] = {}
        self._jobs_lock = threading.Lock()
        try:
            self._bridge = Bridge("--here")
        except GleanerError as error:
            raise WorkflowError(f"Gleaner: {error}") from None
        if self._bridge.place == "here":
            self.logger.warning(
                "Gleaner knows no server and no queue of yours, so jobs run on this machine."
            )

    def run_job(self, job: Any) -> None:
        keys = {
            "name": job.name,
            "command": ["sh", "-c", "{line}"],
            "split": {"open": True},
            "in_place": True,
            # Snakemake removes a job's outputs before it runs it, and does its own retrying.
            "requeue": True,
            "retries": 0,
            "needs": needs_of(job.threads, dict(job.resources.items())),
            "env": {name: literal(value) for name, value in self.envvars().items()},
            "project": job.resources.get("gleaner_project"),
        }
        info = SubmittedJobInfo(job)
        try:
            with self._jobs_lock:
                ours = self._job_for(keys)
                unit = {"params": {"line": f"exec {self.format_job_exec(job)}"}}
                index = self._bridge.post(f"jobs/{ours.feed.job}/units", {"units": [unit]})["first"]
                info.external_jobid = f"{ours.feed.job} {index}"
                self.report_job_submission(info)
                ours.units[index] = info
        except GleanerError as error:
            raise WorkflowError(f"Gleaner has refused the rule {job.name}: {error}") from None

    def _job_for(self, keys: Json) -> Job:
        name = json.dumps(keys, sort_keys=True)
        if name not in self._jobs:
            id = self._bridge.submit(keys_in(self.workflow.workdir_init, keys))
            # If Snakemake is killed, nobody would notice what its jobs write.
            self._bridge.ask("at_end", job=id, actions=["cancel"])
            self._jobs[name] = Job(Feed(id), {})
        return self._jobs[name]

    async def check_active_jobs(
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        if not active_jobs:
            return
        with self._jobs_lock:
            for name, job in list(self._jobs.items()):
                if job.units and self._collect(job):
                    del self._jobs[name]
            running = {id(info) for job in self._jobs.values() for info in job.units.values()}
        for info in active_jobs:
            if id(info) in running:
                yield info

    def _collect(self, job: Job) -> bool:
        """Says whether somebody else has ended it."""
        status = job.feed.keep_going(self._bridge)
        for row in job.feed.rows(self._bridge):
            info = job.units.pop(row["index"], None)
            if info and row["state"] == "done":
                self.report_job_success(info)
            elif info:
                self.report_job_error(
                    info, msg=f"{tell_of_failure(self._bridge, job.feed.job, row)}\n"
                )
        while job.units and (status["state"] in ENDED or is_idle(status)):
            self.report_job_error(job.units.popitem()[1], msg="It was cancelled in Gleaner. ")
        return status["state"] in ENDED

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        # That list lacks the jobs whose status is just being checked.
        with self._jobs_lock:
            for job in self._jobs.values():
                if job.units:
                    self._bridge.post(f"jobs/{job.feed.job}/cancel")
                    job.units.clear()

    def shutdown(self) -> None:
        with self._jobs_lock:
            for job in self._jobs.values() if self._bridge.is_open else []:
                self._bridge.ask(
                    "at_end", job=job.feed.job, actions=["cancel" if job.units else "close"]
                )
            self._jobs.clear()
            self._bridge.close()
        super().shutdown()
