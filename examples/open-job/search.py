#!/usr/bin/env python3
"""Solves cos(x) = x with an open job: each round's results choose the next round's units.

It needs only the HTTP API, with GLEANER_URL and GLEANER_TOKEN set.
"""

import json
import os
import sys
import tomllib
import urllib.request
import uuid
from pathlib import Path
from typing import Any

POINTS = 7
TOLERANCE = 1e-12


def call(route: str, body: object = None, key: str = "") -> Any:
    """A POST if there is a body. With the same key, it can be sent again without harm."""
    request = urllib.request.Request(f"{os.environ['GLEANER_URL']}/api/v1/{route}")
    request.add_header("Authorization", f"Bearer {os.environ['GLEANER_TOKEN']}")
    if key:
        request.add_header("Idempotency-Key", key)
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(request, data, timeout=60) as reply:
        return json.load(reply)


def main() -> None:
    spec = tomllib.loads(Path(__file__).with_name("job.toml").read_text())
    job = f"jobs/{call('jobs', spec, key=str(uuid.uuid4()))['id']}"
    low, high, cursor = 0.0, 1.0, ""
    while high - low > TOLERANCE:
        points = [low + (high - low) * n / (POINTS + 1) for n in range(1, POINTS + 1)]
        call(f"{job}/units", {"units": [{"params": {"x": x}} for x in points]}, f"{low}-{high}")
        rows: list[Any] = []
        while len(rows) < POINTS:
            page = call(f"{job}/results?wait=20s&after={cursor}")
            rows, cursor = rows + page["items"], page["cursor"]
            if not page["items"] and not call(job)["open"]:
                sys.exit("the job was cancelled or closed")
        for row in rows:
            if row["state"] != "done":
                sys.exit(f"unit {row['index']} failed: {row['reason']}")
            x = float(row["params"]["x"])
            low, high = (max(low, x), high) if row["fields"]["y"] > 0 else (low, min(high, x))
    call(f"{job}/close", {})
    print(f"{low:.10f}")


if __name__ == "__main__":
    main()
