"""A rule's threads and resources as a unit's needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# Placeholders last up to 4 h by default. A longer `runtime` is mostly a profile's wide margin.
LONGEST_EXPECTED = 180


def needs_of(threads: int, resources: Mapping[str, Any]) -> dict[str, object]:
    def number(*names: str) -> int:
        """A resource that depends on a file yet to be made is a word."""
        values = (resources.get(name) for name in names)
        return next((int(it) for it in values if isinstance(it, (int, float)) and it > 0), 0)

    needs: dict[str, object] = {
        "cores": max(threads, 1),
        "gpus": number("gpu", "gpus", "nvidia_gpu"),
    }
    if memory := number("mem_mb"):
        needs["memory"] = f"{memory}MB"
    elif memory := number("mem_mib"):
        needs["memory"] = f"{memory}MiB"
    if minutes := number("runtime"):
        needs["time_limit"] = f"{minutes}min"
        if minutes <= LONGEST_EXPECTED:
            needs["expected_time"] = f"{minutes}min"
    return needs
