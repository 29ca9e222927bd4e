"""Short calls through Gleaner's Executor and through Python's own: `tests/run --bench executor`."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Executor as AnyExecutor
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

from gleaner_grid import Executor

CALLS, SECONDS = 10_000, 0.01


def work(number: int) -> int:
    end = time.process_time() + SECONDS
    while time.process_time() < end:
        pass
    return number


def timed(make: Callable[[], AnyExecutor]) -> float:
    began = time.monotonic()
    with make() as pool:
        assert list(pool.map(work, range(CALLS))) == list(range(CALLS))
    return time.monotonic() - began


def main() -> None:
    print(f"map over {CALLS} calls of {SECONDS} s, on {len(os.sched_getaffinity(0))} cores")
    yardstick = timed(ProcessPoolExecutor)
    print(f"{'ProcessPoolExecutor':26}{yardstick:6.1f} s")
    with TemporaryDirectory() as folder:
        for name, keep in [("Executor", None), ("Executor with a folder", folder)]:
            seconds = timed(lambda: Executor(local=True, folder=keep))  # noqa: B023
            print(f"{name:26}{seconds:6.1f} s {seconds / yardstick:5.2f} times as long")
            assert seconds <= 1.5 * yardstick


if __name__ == "__main__":
    main()
