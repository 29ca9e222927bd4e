"""The Executor's thread: it sends calls, and gives their futures what comes back."""

from __future__ import annotations

import collections
import contextlib
import queue
import time
from concurrent.futures import InvalidStateError
from dataclasses import dataclass, field

from ._batching import ALONE, MOST_BYTES, Measure, Pace, batch_size, most_units
from ._bridge import Bridge, GleanerError, Json
from ._calls import Call, Kind
from ._feed import ENDED, Feed, is_idle, tell_of_failure
from ._folder import Folder, Sent
from ._pickling import with_sources
from ._runner import Outcome, loads
from ._units import Units

# A unit whose calls are this many times slower than was thought hands the rest back.
OVERRUN = 3
UNITS_AT_ONCE = 40
FILES_OF_A_UNIT = 200
# Calls that follow each other so closely are sent together, unless that takes too long.
QUIET, GATHERING = 0.01, 0.25
QUICKEST_LOOKS = 0.01
# After so many seconds with no new call, the script is taken to have asked for all that it wants.
SETTLED = 30.0


class RemoteTraceback(Exception):
    def __str__(self) -> str:
        return f"\n{self.args[0]}"


@dataclass
class Unit:
    sent: Sent
    calls: dict[int, Call] = field(default_factory=dict)
    """By their places in the batch. An earlier run's unit has none until they are asked for again."""


@dataclass
class Job:
    feed: Feed
    kind: Kind | None = None
    """Absent for an earlier run's."""
    units: dict[int, Unit] = field(default_factory=dict)


@dataclass
class Line:
    """The calls of one kind that are yet to be sent."""

    calls: collections.deque[Call] = field(default_factory=collections.deque)
    job: Job | None = None
    measure: Measure | None = None
    busy_since: float | None = None
    busy_for: float = 0.0
    """For how long its units were seen to run. A wait for nodes says nothing of a call's length."""

    def see(self, running: int) -> None:
        now = time.monotonic()
        self.busy_since = (self.busy_since or now) if running else None
        self.busy_for = max(self.busy_for, now - (self.busy_since or now))


def fail(call: Call, error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):
        call.future.set_exception(error)


def settle(call: Call, data: bytes, trace: str | None = None) -> None:
    try:
        value = loads(data, call.classes)
    except Exception as error:  # noqa: BLE001
        if trace is None:
            return fail(call, error)
        value = GleanerError(f"the call's exception cannot be unpickled:\n{trace}")
    if trace is not None:
        value.__cause__ = RemoteTraceback(with_sources(trace, call.codes))
        return fail(call, value)
    with contextlib.suppress(InvalidStateError):
        call.future.set_result(value)
    return None


class Dispatcher:
    def __init__(self, bridge: Bridge, units: Units, folder: Folder | None, pace: Pace) -> None:
        self.inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        """`None` says that no more calls come."""
        self._bridge, self._units, self._folder, self._pace = bridge, units, folder, pace
        self._lines: dict[Kind, Line] = collections.defaultdict(Line)
        self._jobs: dict[int, Job] = {}
        self._earlier: dict[str, tuple[Unit, int]] = {}
        self._joined: set[int] = set()
        self._is_closing = False
        self._asked_at = time.monotonic()
        for sent in folder.under_way(bridge.installation) if folder else []:
            unit = self._jobs.setdefault(sent.job, Job(Feed(sent.job))).units[sent.index] = Unit(
                sent
            )
            self._earlier.update((key, (unit, place)) for place, key in enumerate(sent.keys))

    def run(self) -> None:
        """Returns when it is closing, and every call has ended."""
        slowest_looks, pause = (0.1 if self._bridge.place == "here" else 1.0), QUICKEST_LOOKS
        while True:
            has_news = self._gather(pause)
            if not self._bridge.is_open:
                raise GleanerError("it was left before its calls had ended")
            for kind, line in self._lines.items():
                self._send(kind, line)
            self._cancel_the_unwanted()
            for job in list(self._jobs.values()):
                if any(unit.calls for unit in job.units.values()):
                    has_news |= self._collect(job)
            if self._is_closing and not self._has_work():
                break
            pause = QUICKEST_LOOKS if has_news else min(2 * pause, slowest_looks)
        self._cancel_the_unwanted()
        for id in self._jobs:
            self._units.leave(id, outlives=True)

    def _has_work(self) -> bool:
        units = (unit for job in self._jobs.values() for unit in job.units.values())
        return any(line.calls for line in self._lines.values()) or any(unit.calls for unit in units)

    def _gather(self, pause: float) -> bool:
        """Says whether any call has come."""
        began = None
        with contextlib.suppress(queue.Empty):
            while began is None or not self.inbox.empty() or time.monotonic() < began + GATHERING:
                call = self.inbox.get(timeout=pause if began is None else QUIET)
                self._asked_at = time.monotonic()
                began = began or self._asked_at
                if call is None:
                    self._is_closing = True
                    break
                self._take(call)
        return began is not None

    def _take(self, call: Call) -> None:
        data = self._folder.result(call.key) if self._folder else None
        if data is not None:
            settle(call, data)
        elif call.key in self._earlier:
            unit, place = self._earlier.pop(call.key)
            unit.calls[place] = call
            if unit.sent.job not in self._joined:
                self._joined.add(unit.sent.job)
                self._units.join(unit.sent.job)
        else:
            self._lines[call.kind].calls.append(call)

    def _send(self, kind: Kind, line: Line) -> None:
        while line.calls:
            measure = ALONE if kind.checkpoints else line.measure
            under_way = len(line.job.units) if line.job else 0
            room = most_units(measure, line.busy_for, self._pace) - under_way
            size = batch_size(len(line.calls), measure, self._pace)
            batches: list[list[Call]] = []
            while len(batches) < min(room, UNITS_AT_ONCE) and (
                batch := _next_batch(line.calls, size)
            ):
                batches.append(batch)
            if not batches:
                return
            try:
                if line.job is None:
                    line.job = Job(Feed(self._units.open_job(kind)), kind)
                    self._jobs[line.job.feed.job] = line.job
                all_sent = self._units.send(
                    line.job.feed.job, batches, OVERRUN * self._pace.seconds
                )
            except GleanerError as error:
                if error.status in (404, 409) and line.job:
                    # Somebody has ended the job, so these calls get a new one.
                    line.job = None
                    line.calls.extendleft(
                        call for batch in reversed(batches) for call in reversed(batch)
                    )
                    continue
                for call in [*(call for batch in batches for call in batch), *line.calls]:
                    fail(call, error)
                return line.calls.clear()
            for sent, batch in zip(all_sent, batches):
                line.job.units[sent.index] = Unit(sent, dict(enumerate(batch)))
                if self._folder:
                    self._folder.note(sent)
        return None

    def _cancel_the_unwanted(self) -> None:
        """An earlier run's unit is unwanted if its function's calls are now others."""
        is_settled = self._is_closing or time.monotonic() - self._asked_at > SETTLED
        replaced = {
            self._units.purpose(it.kind) for it in self._jobs.values() if it.kind and is_settled
        }
        for job in self._jobs.values():
            self._cancel_in(job, replaced)

    def _cancel_in(self, job: Job, replaced: set[str]) -> None:
        unwanted = [
            unit
            for unit in job.units.values()
            if all(call.future.cancelled() for call in unit.calls.values())
            and (unit.calls or unit.sent.purpose in replaced)
        ][:10_000]
        if unwanted:
            # They may have ended meanwhile.
            with contextlib.suppress(GleanerError):
                indices = [unit.sent.index for unit in unwanted]
                self._bridge.post(f"jobs/{job.feed.job}/units/cancel", {"units": indices})
            for unit in unwanted:
                self._forget(job, unit, {})

    def _collect(self, job: Job) -> bool:
        """Says whether any unit has ended."""
        before = len(job.units)
        try:
            status = job.feed.keep_going(self._bridge)
        except GleanerError as error:
            if error.status != 404:
                raise
            status = None
        if status and job.kind:
            self._lines[job.kind].see(status["units"]["running"])
        for row in job.feed.rows(self._bridge) if status else []:
            if unit := job.units.get(row["index"]):
                self._receive(job, unit, row)
        if status is None or status["state"] in ENDED or is_idle(status):
            for unit in list(job.units.values()):
                self._forget(job, unit, {})
                for call in unit.calls.values():
                    if job.kind:
                        fail(call, GleanerError(f"job {job.feed.job} or its unit was cancelled"))
                    else:
                        self._lines[call.kind].calls.append(call)
        return len(job.units) < before

    def _receive(self, job: Job, unit: Unit, row: Json) -> None:
        outcomes: list[Outcome] = []
        failure, has_files = None, False
        try:
            if row["state"] != "done":
                raise GleanerError(
                    f"the call has failed: {tell_of_failure(self._bridge, job.feed.job, row)}"
                )
            outcomes = self._units.fetch(row)
            last = unit.calls.get(len(outcomes) - 1)
            name = f"call-{last.number}-{unit.sent.name}" if last else unit.sent.name
            has_files = self._units.keep_files(row, name)
        except GleanerError as error:
            if not self._bridge.is_open:
                raise
            failure = error
        results = {
            key: data for key, (data, trace, _) in zip(unit.sent.keys, outcomes) if trace is None
        }
        self._forget(job, unit, results)
        if outcomes and job.kind:
            seconds, size = sum(it[2] for it in outcomes), sum(len(it[0]) for it in outcomes)
            self._lines[job.kind].measure = Measure(
                seconds / len(outcomes), size / len(outcomes), is_alone=has_files
            )
        for place, call in unit.calls.items():
            if place < len(outcomes):
                settle(call, *outcomes[place][:2])
            elif failure and len(unit.sent.keys) == 1 and job.kind:
                fail(call, failure)
            else:
                call.is_suspect = failure is not None
                self._lines[call.kind].calls.append(call)

    def _forget(self, job: Job, unit: Unit, results: dict[str, bytes]) -> None:
        if self._folder:
            self._folder.finish(unit.sent, results)
        del job.units[unit.sent.index]
        for key in unit.sent.keys:
            self._earlier.pop(key, None)


def _next_batch(calls: collections.deque[Call], size: int) -> list[Call]:
    batch: list[Call] = []
    files: set[str] = set()
    taken = 0
    while calls and len(batch) < size and taken < MOST_BYTES and len(files) < FILES_OF_A_UNIT:
        if batch and (
            batch[0].is_suspect or calls[0].is_suspect or calls[0].modules != batch[0].modules
        ):
            break
        call = calls.popleft()
        if not call.future.cancelled():
            batch.append(call)
            files, taken = files | call.files, taken + call.size
    return batch
