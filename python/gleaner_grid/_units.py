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
from urllib.parse import quote

from ._bridge import Bridge, GleanerError, Json, keys_in, log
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
    python: str | None
    folder: Path | None
    """The Executor's."""
    stage: int
    """How many Executors this process has had in that folder before."""


class Units:
    def __init__(self, bridge: Bridge, settings: Settings) -> None:
        self._bridge, self._settings, self._start = bridge, settings, Path.cwd()
        self._uploaded: dict[str, Json] = {}
        self._has_told_of_files = False
        name = settings.keys["project"] or "default"
        if any(it["volunteers"] for it in self._projects() if it["name"] == name):
            raise GleanerError(
                f"the project {name} takes volunteers' results, and reading a result can run any code; "
                "give the Executor another `project`"
            )
        self._files = self._check()
        context = (
            sys.version_info[:2],
            settings.python,
            sorted(settings.keys["env"].items()),
            self._files,
        )
        self.packer = Packer(bridge.spool, repr(context) if settings.folder else None)

    def _projects(self) -> list[Json]:
        projects: list[Json] = []
        query = ""
        while (
            self._bridge.place == "server"
            and (page := self._bridge.get(f"projects{query}"))["items"]
        ):
            projects, query = projects + page["items"], f"?after={quote(page['cursor'], safe='')}"
        return projects

    def _source(self, kind: Kind) -> Json:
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
        return keys_in(self._start, job, skip=self._settings.folder)

    def _check(self) -> list[str]:
        """Refuses wrong settings, and gives the digests of the files as they would be sent."""
        digests: list[str] = self._bridge.ask(
            "check", **self._source(Kind("check", checkpoints=False))
        )
        return digests

    def open_job(self, kind: Kind) -> int:
        if self._settings.folder and self._files and self._check() != self._files:
            raise GleanerError("the Executor's `files` have changed since it was made")
        id = self._bridge.submit(self._source(kind))
        self.leave(id, outlives=self._settings.folder is not None)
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
            batch = self._bridge.spool / BATCH
            batch.write_bytes(
                pickle.dumps((seconds, calls[0].modules, [call.pieces for call in calls]))
            )
            files = {BATCH: self._bridge.ask("upload", path=str(batch))}
            files[RUNNER] = self._upload(self.packer.runner)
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
                self.purpose(calls[0].kind),
                [it.key for it in calls],
            )
            for index, calls in enumerate(batches, first)
        ]

    def purpose(self, kind: Kind) -> str:
        """The same for the calls of the script's next run that take the place of these."""
        return f"{self._settings.stage} {kind.name}"

    def _upload(self, name: str) -> Json:
        if name not in self._uploaded:
            self._uploaded[name] = self._bridge.ask("upload", path=str(self._bridge.spool / name))
            (self._bridge.spool / name).unlink()
        return self._uploaded[name]

    def fetch(self, row: Json) -> list[Outcome]:
        """Of a unit that is done. Its last calls may not have run."""
        if VOLUNTEERS in row["clusters"]:
            raise GleanerError("a volunteer has run this call, so its result is not read")
        if row["exit_code"] == WRONG_PYTHON:
            raise GleanerError(row["stdout"].strip())
        with contextlib.suppress(OSError, ValueError):
            print(row["stdout"], end="")
        results = self._bridge.spool / RESULTS
        results.unlink(missing_ok=True)
        for file in row["outputs"]:
            if file["path"] == RESULTS:
                self._bridge.ask("download", sha256=file["sha256"], path=str(results))
        if not results.exists():
            raise GleanerError("the call has ended its process, and left no result")
        outcomes: list[Outcome] = pickle.loads(results.read_bytes())
        return outcomes

    def keep_files(self, row: Json, name: str) -> bool:
        """Says whether the unit's last call has written any."""
        files = (it for it in row["outputs"] if not it["path"].startswith(f"{FOLDER}/"))
        written = [it for it in files if it["path"] != row["stdout_file"]]
        home = self._settings.folder
        for file in written:
            self._keep(file, (home / "files" if home else self._start / "gleaner-files") / name)
        return bool(written)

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
