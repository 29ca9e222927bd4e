"""The tests run the real `gleaner`, which must be on the PATH."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import Processes, gleaner, wait_for

TESTBED = Path(__file__).parents[2] / "tests/slurm-testbed"


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell's background job ignores SIGINT, and the scripts under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An account with no login and no queue."""
    for name in ("CONFIG", "DATA", "STATE", "CACHE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(tmp_path / f".{name.lower()}"))
    for name in ("GLEANER_URL", "GLEANER_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def processes():
    started = Processes()
    yield started
    started.end()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def server(home, processes, monkeypatch):
    """With no worker."""
    url = f"127.0.0.1:{free_port()}"
    processes.start("gleaner", "server", "--data", ".server", "--listen", url)
    token = home / ".server/admin.token"
    wait_for(token.exists)
    monkeypatch.setenv("GLEANER_URL", f"http://{url}")
    monkeypatch.setenv("GLEANER_TOKEN", token.read_text().strip())
    wait_for(lambda: subprocess.run(["gleaner", "status"], check=False).returncode == 0)


@pytest.fixture
def grid(server, processes):
    """A server with a worker of two cores."""
    processes.start("gleaner", "worker", "--cores", "2")


@pytest.fixture(params=["here", "grid"])
def anywhere(request):
    if request.param == "grid":
        request.getfixturevalue("grid")


class Cluster:
    def take_every_node(self):
        """As an owner's job, which ends at once."""
        job = ["sbatch", "--wait", "--exclusive", "--nodes=2", "--time=1", "--output=/dev/null"]
        subprocess.run([*job, "--wrap=true"], check=True, timeout=120)

    def attempts(self):
        jobs = gleaner("status")
        return [attempt for job in jobs for attempt in gleaner("logs", job["id"])]


@pytest.fixture
def cluster(home, processes, monkeypatch):
    """The account's own queue, on a real Slurm with two nodes of two cores."""
    if os.geteuid() != 0:
        pytest.skip("needs Slurm and root: use tests/run")
    folder = Path(f"/tmp/gleaner-test-{os.getpid()}-{time.monotonic_ns() % 10**6}")
    monkeypatch.setenv("TESTBED_PORT", str(18000 + os.getpid() % 1000 * 3))
    subprocess.run([TESTBED, "up", folder, "2", "2"], check=True, stdout=sys.stderr)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    file = home / ".config/gleaner/scavenger.toml"
    file.parent.mkdir(parents=True)
    file.write_text("scheduler = 'slurm'\nbudget = 'unlimited'\npoll = '1s'\ngrace = '10s'\n")
    processes.start("gleaner", "scavenger", "run")
    yield Cluster()
    processes.end()
    subprocess.run([TESTBED, "down", folder], check=True)
    subprocess.run(["rm", "-r", folder], check=True)
