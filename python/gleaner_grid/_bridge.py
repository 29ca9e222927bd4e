"""The `gleaner` command, which makes every call: to a server, to your own queue, or to this machine."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import logging
import os
import shutil
import subprocess
import threading
import weakref
from pathlib import Path
from typing import Any

Json = dict[str, Any]

log = logging.getLogger("gleaner_grid")


class GleanerError(RuntimeError):
    """Gleaner has refused a request, or could not run a call."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """That of the HTTP API, if it was the server that refused."""


@functools.cache
def binary() -> str:
    """The one that was installed with this package, whether or not its environment is active."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("gleaner-grid") or []:
            if file.parts[-2:] == ("bin", "gleaner"):
                return os.path.normpath(str(file.locate()))
    return shutil.which("gleaner") or "gleaner"


def _given(keys: Json) -> Json:
    return {
        name: _given(it) if isinstance(it, dict) else it
        for name, it in keys.items()
        if it is not None
    }


def keys_in(folder: str | Path, job: Json, skip: Path | None = None) -> Json:
    """A job whose paths start in `folder`. Nothing in `skip` is among its files."""
    return {"keys": {"job": _given(job), "folder": str(folder), "skip": skip and str(skip)}}


class Bridge:
    """One `gleaner bridge`, which answers a line of JSON with another, and ends with its input."""

    def __init__(self, *options: str) -> None:
        self._lock = threading.Lock()
        # In a session of its own, Ctrl-C leaves it the time to cancel or save.
        self._process = subprocess.Popen(
            [binary(), "bridge", *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        _all.add(self)
        greeting = self._exchange(None)
        self.place: str = greeting["place"]
        """`server`, `queue` or `here`."""
        self.installation: str = greeting["installation"]
        self.cores: int = greeting["cores"]
        self.spool = Path(greeting["spool"])
        """A private folder, which goes when the bridge ends."""

    @property
    def is_open(self) -> bool:
        return self._process.returncode is None

    def ask(self, op: str, **arguments: object) -> Any:
        return self._exchange(json.dumps({op: arguments}, allow_nan=False) + "\n")

    def get(self, route: str) -> Any:
        return self.ask("get", route=route)

    def post(self, route: str, body: object = None) -> Any:
        return self.ask("post", route=route, body=body)

    def submit(self, source: Json) -> int:
        """Takes `{"file": PATH}`, or what `keys_in` gives."""
        submitted = self.ask("submit", **source)
        for warning in submitted.get("warnings", []):
            log.warning("warning: %s", warning)
        return int(submitted["id"])

    def close(self) -> None:
        """Returns when it has done what was left for its end."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.wait()

    def _exchange(self, request: str | None) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                if request:
                    self._process.stdin.write(request.encode())
                    self._process.stdin.flush()
                reply = json.loads(self._process.stdout.readline())
            except (OSError, ValueError):
                self.close()
                raise GleanerError("`gleaner bridge` has ended") from None
            except BaseException:
                # The next request would get this one's reply.
                self.close()
                raise
        if "error" in reply:
            if request is None:
                self.close()
            raise GleanerError(reply["error"], reply["status"])
        return reply["value"]

    def __del__(self) -> None:
        if hasattr(self, "_process"):
            self.close()
            assert self._process.stdout
            self._process.stdout.close()


def _disown() -> None:
    """A forked child would keep their input open, so that they could not end."""
    for bridge in _all:
        if bridge._process.stdin and not bridge._process.stdin.closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), bridge._process.stdin.fileno(), inheritable=False)


_all: weakref.WeakSet[Bridge] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown)
