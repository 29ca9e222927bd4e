"""Calls as units of an open job: making the job, sending batches, and fetching what they give."""

from __future__ import annotations

import contextlib
import pickle
import re
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ._bridge import Bridge, GleanerError, Json, log
from ._calls import WRONG_PYTHON, Call, Kind, Packer
from ._folder import Sent
from ._runner import BATCH, FOLDER, RESULTS, STATE, Outcome

VOLUNTEERS = "volunteers"
RUNNER = f"{FOLDER}/runner.pyz"
FIND_PYTHON = (
    f'for python; do command -v "$python" >/dev/null && exec "$python" {RUNNER}; done; '
    f'echo "$(hostname) has none of: $*; give the Executor another \\`python\\`"; exit {WRONG_PYTHON}'
)


def literal(text: str) -> str:
    """For a job file, in which braces name parameters."""
    return re.sub(r"\{[^{}]+\}", r"{\g<0>}", text)


def literal_path(path: str) -> str:
    """The same where there are wildcards too."""
    return re.sub(r"[*?\[{}]", r"[\g<0>]", path)


@dataclass(frozen=True)
class Settings:
    keys: Json
    """Of each job file."""
    folder: Path
    """Where its paths start."""
    python: str | None
    files: Path
    """For the files that calls write."""
    outlives: bool


class Units:
    def __init__(self, bridge: Bridge, packer: Packer, settings: Settings) -> None:
        self._bridge, self._packer, self._settings = bridge, packer, settings
        self._uploaded: dict[str, Json] = {}
        self._has_told_of_files = False
        name = settings.keys["project"] or "default"
        if any(it["volunteers"] for it in self._projects() if it["name"] == name):
            raise GleanerError(
                f"the project {name} takes volunteers' results, and reading a result can run any code; "
                "give the Executor another `project`"
            )

    def _projects(self) -> list[Json]:
        projects: list[Json] = []
        query = ""
        while (
            self._bridge.place == "server"
            and (page := self._bridge.get(f"projects{query}"))["items"]
        ):
            projects, query = projects + page["items"], f"?after={page['cursor']}"
        return projects

    def open_job(self, kind: Kind) -> int:
        python = self._settings.python
        usual = [sys.executable, f"python{sys.version_info[0]}.{sys.version_info[1]}", "python3"]
        job = {
            "name": kind.name,
            "command": [
                "sh",
                "-c",
                FIND_PYTHON,
                "sh",
                *map(literal, [python] if python else usual),
            ],
            "outputs": ["."],
            "success": [0, WRONG_PYTHON],
            "split": {"open": True},
            "checkpoint": {"files": [STATE]} if kind.checkpoints else None,
            **self._settings.keys,
        }
        id = self._bridge.submit(job, str(self._settings.folder))
        self.leave(id, self._settings.outlives)
        return id

    def leave(self, job: int, outlives: bool) -> None:
        """Says what becomes of the job when this process ends, however it does."""
        # On this machine, it must not take the next script's cores unless that wants it.
        kept = ["close", "pause"] if self._bridge.place == "here" else ["close"]
        self._bridge.ask("at_end", job=job, actions=kept if outlives else ["cancel"])

    def join(self, job: int) -> None:
        """For an earlier run's job, which may have ended or been deleted."""
        self.leave(job, outlives=True)
        if self._bridge.place == "here":
            with contextlib.suppress(GleanerError):
                self._bridge.post(f"jobs/{job}/resume")

    def send(self, job: int, batches: Sequence[Sequence[Call]], seconds: float) -> list[Sent]:
        """A unit runs no further call once it has taken `seconds`."""
        units = []
        for calls in batches:
            modules = sorted({name for call in calls for name in call.modules})
            batch = self._packer.spool / BATCH
            batch.write_bytes(pickle.dumps((seconds, modules, [call.pieces for call in calls])))
            files = {BATCH: self._bridge.ask("upload", path=str(batch))}
            files[RUNNER] = self._upload(self._packer.runner)
            files |= {name: self._upload(name) for call in calls for name in call.files}
            own = [{"path": path, "executable": False, **blob} for path, blob in files.items()]
            units.append({"params": {"calls": len(calls)}, "files": own})
        first = self._bridge.post(f"jobs/{job}/units", {"units": units})["first"]
        installation = self._bridge.installation
        return [
            Sent(
                secrets.token_hex(8),
                installation,
                job,
                index,
                calls[0].kind.name,
                [it.key for it in calls],
            )
            for index, calls in enumerate(batches, first)
        ]

    def _upload(self, name: str) -> Json:
        if name not in self._uploaded:
            self._uploaded[name] = self._bridge.ask("upload", path=str(self._packer.spool / name))
            (self._packer.spool / name).unlink()
        return self._uploaded[name]

    def fetch(self, sent: Sent, row: Json) -> list[Outcome]:
        """Of a unit that is done. Its last calls may not have run."""
        if VOLUNTEERS in row["clusters"]:
            raise GleanerError("a volunteer has run this call, so its result is not read")
        if row["exit_code"] == WRONG_PYTHON:
            raise GleanerError(row["stdout"].strip())
        with contextlib.suppress(OSError, ValueError):
            print(row["stdout"], end="")
        results = self._packer.spool / RESULTS
        results.unlink(missing_ok=True)
        for file in row["outputs"]:
            if file["path"] == RESULTS:
                self._bridge.ask("download", sha256=file["sha256"], path=str(results))
            elif not file["path"].startswith(f"{FOLDER}/") and file["path"] != row["stdout_file"]:
                self._keep(file, self._settings.files / sent.name)
        if not results.exists():
            raise GleanerError("the call has ended its process, and left no result")
        outcomes: list[Outcome] = pickle.loads(results.read_bytes())
        return outcomes

    def _keep(self, file: Json, folder: Path) -> None:
        path = folder / file["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        self._bridge.ask("download", sha256=file["sha256"], path=str(path))
        if not self._has_told_of_files:
            self._has_told_of_files = True
            log.warning(
                "calls run in folders of their own; the files that they wrote are in %s",
                folder.parent,
            )
