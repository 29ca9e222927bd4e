"""How many calls go into one unit, and how many units are sent."""

from __future__ import annotations

import math
from dataclasses import dataclass

# Below this many seconds of work, a unit's own start would cost more than a tenth.
SHORTEST = 1.0
MOST_CALLS = 10_000
MOST_BYTES = 16 << 20
# Until a call has ended, the number of units doubles in so many seconds of running.
DOUBLING = 5.0
MOST_UNMEASURED = 10_000


@dataclass(frozen=True)
class Pace:
    seconds: float
    """The work that a unit should have."""
    slots: int
    """How many units may well run at once."""


@dataclass(frozen=True)
class Measure:
    """Of one call, by the latest unit."""

    seconds: float
    result_bytes: float
    is_alone: bool
    """It writes files or checkpoints, and so needs a folder to itself."""


ALONE = Measure(0, 0, is_alone=True)


def batch_size(pending: int, measure: Measure | None, pace: Pace) -> int:
    if measure is None or measure.is_alone:
        return 1
    seconds = max(measure.seconds, 1e-6)
    for_all_slots = max(pending / (2 * pace.slots), SHORTEST / seconds)
    most = min(pace.seconds / seconds, MOST_BYTES / max(measure.result_bytes, 1), MOST_CALLS)
    return max(1, int(min(for_all_slots, most)))


def most_units(measure: Measure | None, busy_for: float, pace: Pace) -> float:
    """Unmeasured calls go singly. They are likely to be long if they run for a while, and none ends."""
    if measure is not None:
        return math.inf
    return min(2 * pace.slots * 2 ** min(busy_for // DOUBLING, 20), MOST_UNMEASURED)
