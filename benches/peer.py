"""Prints how many seconds HyperQueue takes for COUNT runs of /bin/true on two slots.

Usage: python peer.py COUNT, with the `hyperqueue` package installed. It keeps no output,
and uses the current folder.
"""

import importlib
import os
import signal
import sys
import time
from typing import Any


class Pending(Exception):
    """The job has not ended."""


def check(statuses: dict[int, dict[str, int]]) -> None:
    if not all(status["completed"] for status in statuses.values()):
        raise Pending


def wait(client: Any, job: int) -> None:
    """The client's own wait sleeps a whole second between its looks."""
    while True:
        try:
            client.connection.wait_for_jobs([job], check)
            return
        except Pending:
            time.sleep(0.05)


def main() -> None:
    signal.alarm(300)
    hyperqueue = importlib.import_module("hyperqueue")
    job = hyperqueue.Job()
    for _ in range(int(sys.argv[1])):
        job.program(["/bin/true"], stdout=None, stderr=None)
    cluster = hyperqueue.LocalCluster(os.getcwd())
    cluster.start_worker(hyperqueue.cluster.WorkerConfig(cores=2))
    client = cluster.client()
    began = time.monotonic()
    wait(client, client.submit(job).id)
    print(time.monotonic() - began, flush=True)
    # Its own shutdown can hang.
    os._exit(0)


if __name__ == "__main__":
    main()
