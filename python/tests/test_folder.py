"""A script that is run again."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE, gleaner, lines, run_script, wait_for, write

from gleaner_grid import Executor, GleanerError
from gleaner_grid._pickling import key_of

SCRIPT = """
import os, sys
from dataclasses import dataclass
from typing import TypeVar
import helper
from gleaner_grid import Executor

LOG, SCALE = os.path.abspath("log"), 2

@dataclass
class Point:
    x: int

def f(point: TypeVar("T"), names, data):
    with open(LOG, "a") as log:
        print(point.x, file=log)
    assert point.x < 9 or os.path.exists(LOG + ".ok")
    return Point(SCALE * point.x + len(names) + helper.g() + data[-1] + 0)

with Executor(folder="run") as pool:
    data = bytes(100_000) + b"\\0"
    calls = [pool.submit(f, Point(x), {"a", "b", "c"}, data) for x in (1, 1, 2, 9)]
print([it.result().x for it in calls if not it.exception() and isinstance(it.result(), Point)])
"""

WALK = """
import os, sys, time
from gleaner_grid import Executor, checkpointing

HERE = os.getcwd()

@checkpointing
def walk(seed, state=None):
    with open(f"{HERE}/starts", "a") as file:
        print(seed, state is not None, file=file)
    state = state or {"steps": 0, "first": seed, "second": seed}
    while not os.path.exists(f"{HERE}/go"):
        state["first"] += 1
        time.sleep(0.02)
        state["second"] += 1
        state["steps"] += 1
        yield state
        open(f"{HERE}/saved-{seed}", "w").close()
    return state["first"] + state["second"] - 2 * state["steps"]

with Executor(folder="run") as pool:
    print(list(pool.map(walk, [1, 2])))
"""


def rerun():
    """What it prints, and how many calls have run."""
    Path("log").unlink(missing_ok=True)
    return run_script("script.py"), len(lines("log"))


def test_only_finished_calls_that_are_unchanged_are_taken_from_the_folder():
    write("helper.py", "import deeper\ndef g(): return deeper.ZERO")
    write("deeper.py", "ZERO = 0")
    write("script.py", SCRIPT)
    assert rerun() == ("[5, 5, 7]", 4)
    write("script.py", f"# Its lines have moved.\n{SCRIPT}")
    write("log.ok", "")
    assert rerun() == ("[5, 5, 7, 21]", 1)
    for old, new, expected in [
        ("+ 0)", "+ 1)", ("[6, 6, 8, 22]", 4)),
        ('"log"), 2', '"log"), 3', ("[6, 6, 9, 30]", 4)),
        ('"c"}', '"c", "d"}', ("[6, 6, 8, 22]", 4)),
        ('b"\\0"', 'b"\\1"', ("[6, 6, 8, 22]", 4)),
        ("(1, 1, 2, 9)", "(2, 1, 1, 1)", ("[7, 5, 5, 5]", 1)),
    ]:
        assert old in SCRIPT
        write("script.py", SCRIPT.replace(old, new))
        assert rerun() == expected, new
    write("script.py", SCRIPT)
    write("deeper.py", "ZERO = 10")
    assert rerun() == ("[15, 15, 17, 31]", 4)

    for file in Path("run").glob("*/*.done"):
        file.write_bytes(file.read_bytes()[:-2] + b"\0.")
    printed, count = rerun()
    assert printed == "[15, 15, 17, 31]" and count > 0


def test_a_reinstalled_package_is_a_changed_function(monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", f"{Path('site-packages').absolute()}:{os.environ.get('PYTHONPATH', '')}"
    )
    write("site-packages/mine/__init__.py", "from .inner import value\ndef f(): return value")
    write(
        "script.py",
        "import mine, gleaner_grid\nprint(gleaner_grid.Executor(folder='run').submit(mine.f).result())",
    )
    for value in ("1", "22"):
        write("site-packages/mine/inner.py", f"value = {value}")
        write("site-packages/mine-1.dist-info/RECORD", f"mine/inner.py,sha256={value},9")
        assert run_script("script.py") == value


def test_all_that_files_sends_counts_but_not_the_folder_itself():
    def read():
        with Executor(folder="run", files=["."]) as pool:
            with pytest.raises(GleanerError, match="shutdown"):
                Executor(folder="run")
            return pool.submit(lambda: (Path("data/.hidden").read_text(), os.urandom(8))).result()

    write("data/.hidden", "1")
    assert read() == read()
    write("data/.hidden", "2")
    assert read()[0] == "2"


def test_values_that_differ_have_keys_that_differ():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        [1],
        (1,),
        {1},
        frozenset([1]),
        ["set", 1],
        {1: 2, 3: 4},
        {3: 4, 1: 2},
    ]
    values += [0.0, -0.0, lambda: 1, lambda: 1.0, lambda x=1: x, lambda x=2: x, lambda *x: x]
    assert len(set(map(key_of, values))) == len(values)


def test_a_script_that_was_killed_joins_the_calls_that_are_under_way(grid, processes):
    write("walk.py", WALK)
    driver = processes.start(sys.executable, "walk.py")
    wait_for(lambda: len(lines("starts")) == 2 == len(list(Path("run").glob("*/*.sent"))))
    driver.kill()
    wait_for(lambda: not gleaner("status", 1)["open"])
    write("go", "")
    assert run_script("walk.py") == "[2, 4]"
    assert len(lines("starts")) == 2 and len(gleaner("status")) == 1


def test_the_units_of_a_function_that_has_changed_are_cancelled(grid, processes):
    processes.start("gleaner", "worker", "--cores", "2")
    write("walk.py", WALK)
    driver = processes.start(sys.executable, "walk.py")
    wait_for(lambda: len(lines("starts")) == 2 == len(list(Path("run").glob("*/*.sent"))))
    driver.kill()
    write("walk.py", WALK.replace("while not", "while"))
    assert run_script("walk.py") == "[2, 4]"
    assert gleaner("status", 1)["units"]["cancelled"] == 2


def test_a_changed_stage_leaves_the_next_executors_calls_alone(grid, processes):
    stage = "with Executor(folder='run') as pool:\n    pool.submit(lambda: FIRST)\n"
    last = "with Executor(folder='run') as pool:\n    print(pool.submit(lambda: walk(1)).result())"
    script = WALK.split("with Executor")[0] + stage + last
    write("walk.py", script.replace("FIRST", "1"))
    driver = processes.start(sys.executable, "walk.py")
    wait_for(lambda: lines("starts") and list(Path("run").glob("*/*.sent")))
    driver.kill()
    write("walk.py", script.replace("FIRST", "2"))
    again = processes.start(sys.executable, "walk.py")
    wait_for(lambda: [it["state"] for it in gleaner("status")][2:3] == ["done"])
    write("go", "")
    assert again.wait() == 0 and len(lines("starts")) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_on_this_machine_calls_save_when_their_script_ends(processes, how):
    write("walk.py", WALK.replace("[1, 2]", "[1]"))
    driver = processes.start(sys.executable, "walk.py")
    wait_for(Path("saved-1").exists)
    driver.send_signal(how)
    driver.wait(PATIENCE)
    again = processes.start(sys.executable, "walk.py", stdout=subprocess.PIPE, text=True)
    wait_for(lambda: len(lines("starts")) == 2)
    write("go", "")
    assert again.communicate()[0] == "[2]\n" and lines("starts") == ["1 False", "1 True"]


def test_a_long_step_costs_only_itself(processes):
    write("walk.py", WALK.replace("[1, 2]", "[1]").replace("0.02", '9999 * state["steps"]'))
    driver = processes.start(sys.executable, "walk.py")
    wait_for(Path("saved-1").exists)
    driver.kill()
    again = processes.start(sys.executable, "walk.py", stdout=subprocess.PIPE, text=True)
    wait_for(lambda: len(lines("starts")) == 2)
    again.kill()
    assert lines("starts") == ["1 False", "1 True"]


def test_on_slurm_the_answer_is_exact_through_yields_and_a_killed_script(cluster, processes):
    write("walk.py", WALK)
    driver = processes.start(sys.executable, "walk.py")
    for round in (1, 2):
        wait_for(lambda: len(list(Path().glob("saved-*"))) == 2)
        cluster.take_every_node()
        driver.kill()
        wait_for(lambda round=round: len(lines("starts")) >= 2 * (round + 1))
        for mark in Path().glob("saved-*"):
            mark.unlink()
    write("go", "")
    assert run_script("walk.py") == "[2, 4]"
    assert sum("False" in it for it in lines("starts")) == 2 and len(gleaner("status")) == 1
