"""Jobs, as the commands have them."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._bridge import Bridge, GleanerError, Json, binary, keys_in, log
from ._feed import ENDED, Feed, is_idle

if TYPE_CHECKING:
    import pandas

LOOK_EVERY = 0.5
ADDED_AT_ONCE = 1000
ROW_COLUMNS = ("state", "reason", "exit_code", "stdout", "attempts", "resumes", "cpu_seconds")
# As JSON has them, so `007` is none. Longer whole numbers would not fit a column of integers.
NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")


class Client:
    """Speaks to the server of your login, or else to your account's own queue."""

    def __init__(self) -> None:
        self._open = Bridge()

    @property
    def _bridge(self) -> Bridge:
        # Ctrl-C in the middle of a request closes it.
        if not self._open.is_open:
            self._open = Bridge()
        return self._open

    def submit(self, job: str | os.PathLike[str] | Mapping[str, Any]) -> Job:
        """Takes a job file, or a dict of its keys, whose paths start in the current folder."""
        if isinstance(job, Mapping):
            keys = json.loads(json.dumps(dict(job), default=_plain))
            return self.job(self._bridge.submit(keys_in(os.getcwd(), keys)))
        return self.job(self._bridge.submit({"file": os.path.abspath(job)}))

    def job(self, id: int) -> Job:
        """A job that was submitted earlier."""
        return Job(self, id)


class Job:
    def __init__(self, client: Client, id: int) -> None:
        self._client = client
        self.id = id

    def __repr__(self) -> str:
        return f"<Gleaner job {self.id}>"

    def status(self) -> Json:
        """As `gleaner status --json` prints it."""
        return Feed(self.id).status(self._client._bridge)

    def wait(self, timeout: float | None = None, *, check: bool = True) -> Job:
        """Shows progress until the job ends or pauses itself. With `check`, it must then be done."""
        from tqdm.auto import tqdm

        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        with tqdm(desc=f"job {self.id}", unit="unit", disable=not is_watched) as bar:
            for _, status in self._statuses(timeout):
                units = status["units"]
                bar.total = units["total"]
                bar.set_postfix(running=units["running"], failed=units["failed"], refresh=False)
                bar.update(units["done"] + units["failed"] - bar.n)
        if check and status["state"] != "done":
            first = [
                f"unit {it['index']}: {it['reason']}\n{it['stderr']}" for it in status["failures"]
            ]
            counts = f"{units['done']} of {units['total']} units are done"
            raise GleanerError(
                "\n".join([f"job {self.id} is {status['state']}; {counts}", *first[:1]])
            )
        return self

    def stream(self, timeout: float | None = None) -> Iterator[Json]:
        """Each row as it comes, until the job ends or pauses itself."""
        for feed, _ in self._statuses(timeout):
            yield from feed.rows(self._client._bridge)

    def results(self) -> list[Json]:
        """The rows so far, in index order, as in `gleaner results --format jsonl`."""
        return [json.loads(line) for line in self._results("--format=jsonl").splitlines()]

    def table(self) -> pandas.DataFrame:
        """The same, with a column for each parameter and field. It needs pandas."""
        import pandas

        rows = self.results()
        columns = {name: [row[name] for row in rows] for name in ROW_COLUMNS}
        for part, origin in [("params", "params"), ("fields", "stdout")]:
            for name in dict.fromkeys(name for row in rows for name in row[part]):
                values = [row[part].get(name) for row in rows]
                is_taken = name in columns or name == "index"
                title = f"{origin}.{name}" if is_taken else name
                columns[title] = _as_numbers(values) if part == "params" else values
        return pandas.DataFrame(
            columns, index=pandas.Index([it["index"] for it in rows], name="index")
        )

    def download(self, folder: str | os.PathLike[str]) -> Path:
        """Fetches each unit's output files into `folder/INDEX/`."""
        self._results(f"--out={os.fspath(folder)}")
        return Path(folder)

    def add(self, units: Iterable[Mapping[str, Any]]) -> list[int]:
        """Gives an open job a unit for each set of parameters, and returns their indices."""
        indices: list[int] = []
        rest = ({"params": json.loads(json.dumps(dict(it), default=_plain))} for it in units)
        while some := list(islice(rest, ADDED_AT_ONCE)):
            added = self._client._bridge.post(f"jobs/{self.id}/units", {"units": some})
            for warning in added.get("warnings", []):
                log.warning("warning: %s", warning)
            indices += range(added["first"], added["first"] + added["count"])
        return indices

    def close(self) -> Job:
        """Says that an open job gets no more units."""
        self._client._bridge.post(f"jobs/{self.id}/close")
        return self

    def cancel(self) -> Job:
        self._client._bridge.post(f"jobs/{self.id}/cancel")
        return self

    def _statuses(self, timeout: float | None) -> Iterator[tuple[Feed, Json]]:
        feed, began = Feed(self.id), time.monotonic()
        while True:
            status = feed.status(self._client._bridge)
            if status["replaced_by"]:
                self.id, feed = status["replaced_by"], Feed(status["replaced_by"])
                continue
            yield feed, status
            has_sampled = status["estimate"] and status["state"] == "paused"
            if status["state"] in ENDED or status["paused_itself"] or has_sampled:
                return
            if timeout is not None and time.monotonic() - began >= timeout:
                is_forgotten = status["open"] and is_idle(status)
                raise TimeoutError(
                    f"job {self.id} is still {'open' if is_forgotten else status['state']}"
                )
            time.sleep(LOOK_EVERY)

    def _results(self, option: str) -> bytes:
        ran = subprocess.run(
            [binary(), "results", str(self.id), option], capture_output=True, check=False
        )
        if ran.returncode:
            raise GleanerError(ran.stderr.decode(errors="replace").strip().removeprefix("error: "))
        return ran.stdout


def _plain(value: Any) -> object:
    """For JSON: paths, ranges, and NumPy's arrays and numbers."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a job cannot hold a {type(value).__name__}")


def _as_numbers(texts: list[Any]) -> list[Any]:
    """Parameters are text, but a column that has only numbers is of more use as such."""
    if all(text is None or NUMBER.fullmatch(text) for text in texts):
        return [text and json.loads(text) for text in texts]
    return texts
