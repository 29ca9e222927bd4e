import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

PATIENCE = 90


def wait_for(condition):
    end = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
    return value


def gleaner(*words):
    command = ["gleaner", "--json", *map(str, words)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout or "null")


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def run_script(name, *arguments):
    """Gives what it printed."""
    command = [sys.executable, "-B", name, *map(str, arguments)]
    ran = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=PATIENCE)
    return ran.stdout.strip()


class Processes:
    def __init__(self):
        self._all = []

    def start(self, *command, **options):
        self._all.append(subprocess.Popen(command, **options))
        return self._all[-1]

    def end(self):
        while self._all:
            with self._all.pop() as process:
                process.terminate()
