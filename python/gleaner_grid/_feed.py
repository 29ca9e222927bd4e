"""Follows a job: its rows as they come, and why its units wait."""

from __future__ import annotations

import base64
import re
import time
from collections.abc import Iterator
from urllib.parse import quote

from ._bridge import Bridge, Json, log

ENDED = ("done", "failed", "cancelled")
# A reason for waiting is shown once it has held for so many seconds.
STEADY = 5.0
LAST_LINES = 30


def is_idle(status: Json) -> bool:
    """No more rows can come, unless units are added."""
    return not (status["units"]["waiting"] or status["units"]["running"])


def tell_of_failure(bridge: Bridge, job: int, row: Json) -> str:
    """A failed unit's reason, and the end of its standard error."""
    attempts = bridge.get(f"jobs/{job}/attempts?unit={row['index']}")["items"]
    parts = (
        attempt["stderr"].get(part, "") for attempt in attempts[-1:] for part in ("head", "tail")
    )
    end = b"".join(map(base64.b64decode, parts)).decode(errors="replace").splitlines()[-LAST_LINES:]
    return "\n".join([f"{row['reason']}, in unit {row['index']} of job {job}", *end])


class Feed:
    def __init__(self, job: int) -> None:
        self.job = job
        self._after = ""
        self._reasons = ""
        self._reasons_since: float | None = None

    def status(self, bridge: Bridge) -> Json:
        """Also logs the reasons for waiting, once."""
        status: Json = bridge.get(f"jobs/{self.job}")
        # A growing time is no news.
        reasons = re.sub(r"\d", "", "".join(status["waiting_reasons"]))
        if reasons != self._reasons:
            self._reasons, self._reasons_since = reasons, time.monotonic()
        elif self._reasons_since and time.monotonic() - self._reasons_since >= STEADY:
            self._reasons_since = None
            for reason in status["waiting_reasons"] if not status["units"]["running"] else []:
                log.warning("job %d is waiting: %s", self.job, reason)
        return status

    def keep_going(self, bridge: Bridge) -> Json:
        """The status of a job whose units are unrelated, so that early failures must not pause it."""
        status = self.status(bridge)
        if status["paused_itself"]:
            bridge.post(f"jobs/{self.job}/resume")
        return status

    def rows(self, bridge: Bridge) -> Iterator[Json]:
        """Those that have come since the last call."""
        while (page := bridge.get(f"jobs/{self.job}/results{self._after}"))["items"]:
            self._after = f"?after={quote(page['cursor'], safe='')}"
            yield from page["items"]
