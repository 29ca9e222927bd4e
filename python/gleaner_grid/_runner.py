"""Runs one unit's calls on a node. It travels with them, and needs nothing but cloudpickle.

All that it reads and writes lies in `FOLDER`. Any other file in the unit's folder is the user's.
"""

from __future__ import annotations

import functools
import inspect
import io
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Union

import cloudpickle

FOLDER = "_gleaner"
BATCH, RESULTS, STATE = (f"{FOLDER}/{name}" for name in ("batch", "results", "state"))
# It saves at most once a second, and for at most a twentieth of the time.
SAVE_EVERY, SAVING_SHARE = 1.0, 0.05

Classes = dict[str, type]
Source = Union[bytes, str]
"""A pickle, or the name of a file with one."""
Call = tuple[Source, Source, dict[Union[int, str], str]]
"""The function; its arguments; and by position or keyword, those that are files of their own."""
Outcome = tuple[bytes, Union[str, None], float]
"""The pickle of a result or an exception; the latter's traceback; and the seconds."""


def dumps(value: object, classes: Classes) -> bytes:
    """Classes that came by value go back by name, so that results are instances of the originals."""
    names = {id(it): name for name, it in classes.items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, obj: object) -> str | None:
            return names.get(id(obj))

    file = io.BytesIO()
    (Pickler if names else cloudpickle.Pickler)(file).dump(value)
    return file.getvalue()


def loads(data: bytes, classes: Classes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: str) -> type:
            return classes[pid]

    return (Unpickler if classes else pickle.Unpickler)(io.BytesIO(data)).load()


def steps_of(function: object) -> Callable[..., Any] | None:
    """The generator behind a checkpointing function, with any arguments that are bound to it."""
    if isinstance(function, functools.partial):
        steps = steps_of(function.func)
        return steps and functools.partial(steps, *function.args, **function.keywords)
    if inspect.ismethod(function):
        steps = steps_of(function.__func__)
        return steps and functools.partial(steps, function.__self__)
    steps = getattr(function, "gleaner_steps", None) if inspect.isfunction(function) else None
    # Another decorator copies the attribute, and must not be left out.
    return steps if getattr(function, "__wrapped__", None) is steps else None


def _receive(source: Source, classes: Classes) -> Any:
    with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
        unpickler = pickle.Unpickler(file)
        value = unpickler.load()
        classes.update(unpickler.load())
    return value


def _step_through(running: Iterator[object], file: Path, classes: Classes) -> Any:
    """A stop ends the process at once. The step under way may have lost helpers to the same signal."""
    due = 0.0

    while True:
        try:
            state = next(running)
        except StopIteration as end:
            return end.value
        if (began := time.monotonic()) >= due:
            sys.stdout.flush()
            draft = file.with_suffix(".new")
            draft.write_bytes(dumps(state, classes))
            draft.replace(file)
            due = began + max(SAVE_EVERY, (time.monotonic() - began) / SAVING_SHARE)


def _apply(
    function: Any, args: list[Any], kwargs: dict[str, Any], file: Path, classes: Classes
) -> Any:
    steps = steps_of(function)
    if steps is None:
        return function(*args, **kwargs)
    call = inspect.signature(steps).bind(*args, **kwargs)
    if file.exists():
        call.arguments["state"] = loads(file.read_bytes(), classes)
    return _step_through(steps(*call.args, **call.kwargs), file, classes)


def _explain(error: BaseException) -> None:
    if isinstance(error, ModuleNotFoundError):
        where = f"{sys.executable} on {socket.gethostname()}"
        error.msg = (
            f"{error.msg} for {where}; install it there, or give the Executor another `python`"
        )
        error.args = (error.msg,)


def _run(call: Call, state: Path) -> Outcome:
    began = time.monotonic()
    classes: Classes = {}
    try:
        # Each call gets its own copies, so that none depends on what it is batched with.
        function, (args, kwargs) = _receive(call[0], classes), _receive(call[1], classes)
        for place, file in call[2].items():
            (args if isinstance(place, int) else kwargs)[place] = _receive(file, classes)
        result = _apply(function, args, kwargs, state, classes)
        return dumps(result, classes), None, time.monotonic() - began
    except BaseException as error:  # noqa: BLE001
        _explain(error)
        try:
            data = dumps(error, classes)
        except Exception:  # noqa: BLE001
            data = b""
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        return (
            data,
            "".join(traceback.format_exception(type(error), error, frames)),
            time.monotonic() - began,
        )


def main() -> None:
    home = Path.cwd()
    seconds, modules, calls = pickle.loads((home / BATCH).read_bytes())
    sys.path[1:1] = [tempfile.mkdtemp(), str(home)]
    sys.dont_write_bytecode = True
    for archive in modules:
        with zipfile.ZipFile(archive) as file:
            file.extractall(sys.path[1])
    outcomes: list[Outcome] = []
    end = time.monotonic() + seconds
    for call in calls:
        outcomes.append(_run(call, home / STATE))
        os.chdir(home)
        # They are slower than was thought. The rest is sent again, in smaller batches.
        if time.monotonic() > end:
            break
    (home / RESULTS).write_bytes(pickle.dumps(outcomes))
    (home / STATE).unlink(missing_ok=True)
