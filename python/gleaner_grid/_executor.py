"""A `concurrent.futures.Executor` whose calls are Gleaner's units."""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from ._batching import Pace
from ._bridge import Bridge, GleanerError
from ._calls import Call, Piece
from ._dispatcher import Dispatcher, fail
from ._folder import Folder
from ._units import Settings, Units, literal, literal_path

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    P = ParamSpec("P")
T = TypeVar("T")

ON_A_CLUSTER = Pace(seconds=20, slots=32)
SECONDS_HERE = 2

# The bridges of this process's Executors, by their folders.
_made: dict[Path, list[Bridge]] = collections.defaultdict(list)


class Executor(concurrent.futures.Executor):
    """Runs calls where `gleaner submit` would: on the server of your login, or on your own queue.

    With neither, or with `local=True`, it runs them on this machine. With `folder`, a script that is
    run again takes finished calls from there, and joins those that are under way. `max_workers` is the
    most calls of one function that run at a time. `python` is the interpreter on the nodes. The other
    arguments are as in a job file, and what they say of a unit holds for each call.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        local: bool = False,
        cores: int = 1,
        memory: str | None = None,
        gpus: int = 0,
        expected_time: str | None = None,
        time_limit: str | None = None,
        provides: Sequence[str] = (),
        clusters: Sequence[str] = (),
        files: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        project: str | None = None,
        priority: int = 0,
        python: str | None = None,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        times = {"expected_time": expected_time, "time_limit": time_limit}
        needs = {
            "cores": cores,
            "memory": memory,
            "gpus": gpus,
            "provides": provides,
            "clusters": clusters,
        }
        keys = {
            "needs": needs | times,
            "files": [literal_path(os.fspath(it)) for it in _listed(files)],
            "env": {name: literal(str(value)) for name, value in (env or {}).items()},
            "priority": priority,
            "project": project,
            "max_running": max_workers,
        }
        home = None if folder is None else Path(folder).resolve()
        earlier = _made[home] if home else []
        if any(it.place == "here" and it.is_open for it in earlier):
            raise GleanerError(
                f"another Executor runs calls in {home}; call its `shutdown()` first"
            )
        kept, self._outlives = Folder(home) if home else None, home is not None
        self._bridge = Bridge(
            f"--here={home / 'queue'}" if home else "--here", *["--local"] * local
        )
        try:
            units = Units(self._bridge, Settings(keys, python, home, stage=len(earlier)))
        except BaseException:
            self._bridge.close()
            raise
        earlier.append(self._bridge)
        here = Pace(SECONDS_HERE, max(1, self._bridge.cores // cores))
        pace = here if self._bridge.place == "here" else ON_A_CLUSTER
        self._packer, self._dispatcher = units.packer, Dispatcher(self._bridge, units, kept, pace)
        self._lock = threading.Lock()
        self._open: dict[Call, None] = {}
        self._refusal: RuntimeError | None = None
        self._thread = threading.Thread(target=self._dispatch, name="gleaner", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Sends the function and its arguments as they are now. `cancel` also stops a call that runs."""
        return self._submit(lambda: self._packer.call(self._packer.function(fn), args, kwargs, {}))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """`chunksize` is ignored, since calls are batched by the time that they take."""
        end = None if timeout is None else time.monotonic() + timeout
        function, futures = self._packer.function(fn), collections.deque[Future[T]]()
        # A generator could change an argument between two calls.
        is_inert = all(type(it) in (list, tuple, range, itertools.repeat) for it in iterables)
        known: dict[int, Piece] = {}
        for args in zip(*iterables):
            futures.append(
                self._submit(
                    partial(self._packer.call, function, args, {}, known if is_inert else {})
                )
            )

        def results() -> Iterator[T]:
            try:
                while futures:
                    yield futures[0].result(None if end is None else end - time.monotonic())
                    futures.popleft()
            finally:
                # With a folder, the next run of the script can still use them.
                for future in [] if self._outlives else futures:
                    future.cancel()

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._refusal = self._refusal or RuntimeError(
                "cannot schedule new futures after shutdown"
            )
            self._dispatcher.inbox.put(None)
            calls = list(self._open) if cancel_futures else []
        for call in calls:
            call.future.cancel()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        """After an exception it does not wait: calls go on for the folder, or else are cancelled."""
        try:
            if kind is None:
                self.shutdown()
        finally:
            self._bridge.close()
            self.shutdown()

    def _at_exit(self) -> None:
        has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self.__exit__(Exception if has_failed else None, None, None)

    def _submit(self, pack: Callable[[], Call]) -> Future[Any]:
        self._check()
        try:
            call = pack()
        except Exception as error:  # noqa: BLE001
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        with self._lock:
            self._check()
            self._open[call] = None
            call.future.add_done_callback(lambda _: self._ended(call))
            self._dispatcher.inbox.put(call)
        return call.future

    def _check(self) -> None:
        if self._refusal:
            raise type(self._refusal)(*self._refusal.args)

    def _ended(self, call: Call) -> None:
        with self._lock:
            del self._open[call]
        if call.future.cancelled():
            # Only this tells `wait` and `as_completed`.
            call.future.set_running_or_notify_cancel()

    def _dispatch(self) -> None:
        cause = None
        try:
            self._dispatcher.run()
        except BaseException as error:  # noqa: BLE001
            cause = error
        broken = BrokenExecutor(f"the Executor has stopped: {cause}")
        broken.__cause__ = cause
        with self._lock:
            self._refusal, calls = self._refusal or broken, list(self._open)
        for call in calls:
            fail(call, broken)
        self._bridge.close()

        atexit.unregister(self._at_exit)


def _listed(paths: Sequence[str | os.PathLike[str]]) -> Sequence[str | os.PathLike[str]]:
    return [paths] if isinstance(paths, (str, os.PathLike)) else paths
