import asyncio
import functools
import itertools
import os
import sys
import threading
import time
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import gleaner, lines, run_script, wait_for, write

from gleaner_grid import Executor, GleanerError, checkpointing


def sleeper(mark):
    """It notes its process, and never ends."""

    def sleep():
        with open(mark, "a") as file:
            print(os.getpid(), file=file)
        time.sleep(9999)

    return sleep


def test_it_runs_lambdas_closures_and_classes_of_the_callers(anywhere):
    @dataclass
    class Point:
        x: int

    offset = 10
    with Executor() as pool:
        assert list(pool.map(lambda a, b: a * b + offset, range(5), [2] * 9)) == [
            10,
            12,
            14,
            16,
            18,
        ]
        assert pool.submit(lambda point, by: Point(point.x + by), Point(1), by=2).result() == Point(
            3
        )
        calls = {pool.submit(pow, 2, n): n for n in range(20)}
        assert all(it.result() == 2 ** calls[it] for it in futures.as_completed(calls))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_it_serves_asyncio():
    async def gather(pool):
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, abs, -n) for n in range(3)))

    with Executor() as pool:
        assert asyncio.run(gather(pool)) == [0, 1, 2]


def test_an_exception_comes_back_with_its_traceback():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def divide(n):
        if n == 2:
            raise Odd("cannot be", "unpickled")
        return 1 / n

    with Executor() as pool:
        zero, one, odd = (pool.submit(divide, n) for n in range(3))
        assert isinstance(pool.submit(sys.exit, 3).exception(), SystemExit)
        assert "pickle" in str(pool.submit(abs, threading.Lock()).exception())
        assert "pickle" in str(pool.submit(lambda: threading.Lock()).exception())
    assert isinstance(zero.exception(), ZeroDivisionError) and one.result() == 1
    assert "in divide\n    return 1 / n" in str(zero.exception().__cause__)
    assert "Odd: cannot be unpickled" in str(odd.exception())


def test_short_calls_are_batched_and_do_not_see_each_other(grid):
    seen = []

    def count(n, shared):
        seen.append(n)
        shared.append(n)
        return len(seen) + len(shared)

    with Executor() as pool:
        assert set(pool.map(count, range(3000), itertools.repeat([]))) == {2}
    status = gleaner("status", 1)
    assert status["units"]["total"] < 500 and (status["name"], status["state"]) == ("count", "done")


def test_a_wait_for_a_worker_does_not_make_calls_go_singly(server, monkeypatch, caplog):
    monkeypatch.setattr("gleaner_grid._batching.DOUBLING", 0.01)
    with Executor() as pool:
        pool.map(abs, range(300))
        wait_for(lambda: "is waiting" in caplog.text)
        pool.shutdown(cancel_futures=True)
    assert gleaner("status", 1)["units"]["total"] == 64


def test_a_crash_fails_only_its_own_call():
    with Executor() as pool:
        calls = [pool.submit(lambda n: os.abort() if n == 30 else n, n) for n in range(50)]
    assert "SIGABRT" in str(calls.pop(30).exception())
    assert [it.result() for it in calls] == [n for n in range(50) if n != 30]


def test_calls_that_all_crash_do_not_pause_the_rest():
    with Executor() as pool:
        calls = [pool.submit(os._exit, 3) for _ in range(12)] + [pool.submit(os._exit, 0)]
    assert all("exit code 3" in str(it.exception()) for it in calls[:-1])
    assert "left no result" in str(calls[-1].exception())


def test_a_batch_that_turns_out_slow_hands_the_rest_back():
    def work(n):
        time.sleep(7 if n == 100 else 0)
        return os.environ["GLEANER_INDEX"]

    with Executor() as pool:
        units = list(pool.map(work, range(200)))
    assert units[99] == units[100] != units[101]


def test_a_large_argument_travels_once_and_as_it_was(grid):
    data = bytearray(os.urandom(4 << 20))
    with Executor() as pool:
        calls = [pool.submit(lambda n, data: data[n], n, data=data) for n in range(80)]
        expected = list(data[:80])
        data[0] ^= 1
        assert pool.submit(lambda n, data: data[n], 0, data).result() == data[0]
        assert [it.result() for it in calls] == expected
    assert 8 << 20 < gleaner("status", 1)["stored_bytes"] < 10 << 20


def test_cancelling_stops_a_call_and_wakes_those_who_wait(anywhere, home):
    with Executor() as pool:
        call = pool.submit(sleeper(home / "mark"))
        process = Path("/proc", wait_for(lambda: lines("mark"))[0])
        assert call.cancel() and futures.wait([call]).done == {call}
        wait_for(lambda: not process.exists())
        calls = [pool.submit(sleeper(home / "mark")) for _ in range(200)]
        pool.shutdown(cancel_futures=True)
    assert all(it.cancelled() for it in calls)


def test_a_job_that_somebody_cancels_fails_its_calls_and_no_later_ones(grid, home):
    with Executor() as pool:
        call = pool.submit(time.sleep, 9999)
        wait_for(lambda: gleaner("status") and gleaner("status", 1)["units"]["total"])
        gleaner("cancel", 1)
        assert "cancelled" in str(call.exception())
        assert pool.submit(time.sleep, 0).result() is None


def test_with_no_folder_a_killed_script_leaves_nothing_running(grid, processes):
    write(
        "driver.py",
        "import time, gleaner_grid; gleaner_grid.Executor().submit(time.sleep, 9999).result()",
    )
    driver = processes.start(sys.executable, "driver.py")
    wait_for(lambda: gleaner("status") and gleaner("status", 1)["units"]["running"])
    driver.kill()
    wait_for(lambda: gleaner("status", 1)["state"] == "cancelled")


def test_the_users_own_modules_and_files_travel(anywhere):
    write("physics/__init__.py", "from . import laws")
    write("physics/laws.py", "def force(m):\n    import constants\n    return m * constants.G")
    write("constants.py", "G = 10")
    write("in {put}.txt", "7")
    write(
        "driver.py",
        """
        import physics, gleaner_grid
        with gleaner_grid.Executor(files=["in {put}.txt"], env={"A": "{b} {{c}: {1}}"}) as pool:
            print(pool.submit(physics.laws.force, 2).result())
            print(pool.submit(lambda: open("in {put}.txt").read()).result())
            pool.submit(lambda: print(__import__("os").environ["A"]))
        """,
    )
    assert run_script("driver.py") == "20\n7\n{b} {{c}: {1}}"


def test_each_call_has_a_fresh_folder_and_what_it_writes_is_kept(caplog):
    def append(n):
        if n >= 20:
            with open("log", "a") as file:
                print(n, file=file)

    with Executor() as pool:
        pool.map(append, range(30))
    kept = {it.parent.name.split("-")[1]: lines(it) for it in Path().glob("gleaner-files/*/log")}
    assert kept == {str(n): [str(n)] for n in range(20, 30)} and "gleaner-files" in caplog.text


def test_a_module_is_as_the_script_has_set_or_reloaded_it(anywhere):
    write("model/data", "2")
    write(
        "model/__init__.py",
        "RATE, DATA = 1, __path__[0] + '/data'\ndef f(): return RATE * int(open(DATA).read())",
    )
    write(
        "driver.py",
        """
        import importlib, model, gleaner_grid
        with gleaner_grid.Executor(folder="model/run") as pool:
            for model.RATE in (3, 5):
                print(pool.submit(model.f).result())
            open("model/data", "w").write("9")
            print(pool.submit(model.f).result())
            print(pool.submit(importlib.reload(model).f).result())
        """,
    )
    assert run_script("driver.py").split() == ["6", "10", "10", "9"]


def test_neither_a_forked_child_nor_a_thread_that_a_call_leaves_holds_it_up():
    write(
        "driver.py",
        """
        import os, threading, time, gleaner_grid
        with gleaner_grid.Executor() as pool:
            gone, there = os.pipe()
            if not os.fork():
                os.close(there), os.read(gone, 1), os._exit(0)
            print(pool.submit(lambda: threading.Thread(target=time.sleep, args=[9999]).start()).result())
        """,
    )
    assert run_script("driver.py") == "None"


def test_what_a_node_lacks_is_named(home, monkeypatch):
    write("site-packages/only_here.py", "def f(): pass")
    monkeypatch.syspath_prepend(home / "site-packages")
    with Executor() as pool:
        error = pool.submit(__import__("only_here").f).exception()
    assert isinstance(error, ModuleNotFoundError) and "'only_here' for /" in str(error)

    pretend = "import sys, runpy; sys.version_info = (3, 6); runpy.run_path(sys.argv[1])"
    write("old", f'#!/bin/sh\nexec {sys.executable} -c "{pretend}" "$@"').chmod(0o755)
    for python, words in [(home / "old", "is Python 3.6;"), ("absent", "has none of: absent")]:
        with Executor(python=str(python)) as pool, pytest.raises(GleanerError, match=words):
            pool.submit(abs, 1).result()


def test_needs_reach_the_unit_or_are_refused():
    with Executor(cores=2) as pool:
        assert pool.submit(os.getenv, "OMP_NUM_THREADS").result() == "2"
    for needs, words in [({"cores": 9999}, "9999 cores"), ({"memory": "lots"}, "lots")]:
        with pytest.raises(GleanerError, match=words):
            Executor(**needs)


def test_a_project_with_volunteers_is_refused_unless_calls_stay_here(server):
    gleaner("project", "add", "open", "--volunteers")
    with pytest.raises(GleanerError, match="volunteers"):
        Executor(project="open")
    with Executor(project="open", local=True) as pool:
        assert pool.submit(abs, -1).result() == 1
    assert gleaner("status") == []


def test_a_checkpointing_function_is_also_an_ordinary_one():
    @checkpointing
    def count(end, by, state=0):
        while state < end:
            state += by
            yield state
        return state

    with Executor() as pool:
        assert pool.submit(functools.partial(count, 10), 4).result() == count(10, 4) == 12
    with pytest.raises(TypeError, match="`state`"):
        checkpointing(lambda: (yield))
