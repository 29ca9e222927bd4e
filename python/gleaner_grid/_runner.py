"""Runs one unit's calls on a node. It travels with them, and needs nothing but cloudpickle.

All that it reads and writes lies in `FOLDER`. Any other file in the unit's folder is the user's.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
import traceback
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Union

import cloudpickle

FOLDER = "_gleaner"
BATCH, RESULTS, STATE = (f"{FOLDER}/{name}" for name in ("batch", "results", "state"))
# The seconds for which threads that calls have left may go on.
LINGER = 2.0
# It saves at most once a second, and for at most a twentieth of the time.
SAVE_EVERY, SAVING_SHARE = 1.0, 0.05

Classes = dict[str, type]
Source = Union[bytes, str]
"""A pickle, or the name of a file with one."""
Call = tuple[Source, Source, Source, dict[Union[int, str], str]]
"""The variables of modules; the function; its arguments; and those that are files of their own."""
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


def _configure(settings: dict[str, dict[str, object]], home: str) -> None:
    """A path that a module makes of its own place must lead to its copy in `home`."""
    for module, values in settings.items():
        variables = vars(importlib.import_module(module))
        variables.update(
            {name: it for name, it in values.items() if home not in str(variables.get(name))}
        )


def _explain(error: BaseException) -> None:
    if isinstance(error, ModuleNotFoundError):
        where = f"{sys.executable} on {socket.gethostname()}"
        advice = "install it there, list it in the Executor's `files`, or choose another `python`"
        error.msg = f"{error.msg} for {where}; {advice}"
        error.args = (error.msg,)
    elif isinstance(error, (AttributeError, pickle.PicklingError)) and "__main__" in str(error):
        error.args = (
            f"{error}; the script does not run here, so move that into a module beside it",
        )


def _run(call: Call, state: Path, modules: str) -> Outcome:
    began = time.monotonic()
    classes: Classes = {}
    try:
        # Each call gets its own copies, so that none depends on what it is batched with.
        _configure(_receive(call[0], classes), modules)
        function, (args, kwargs) = _receive(call[1], classes), _receive(call[2], classes)
        for place, file in call[3].items():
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
        trace = "".join(traceback.format_exception(type(error), error, frames))
        return data, trace, time.monotonic() - began


def _users_files() -> list[tuple[str, int]]:
    found = []
    for folder, inner, names in os.walk("."):
        inner[:] = [it for it in inner if it != FOLDER]
        paths = (os.path.join(folder, it) for it in inner + names)
        found += [(it, os.lstat(it).st_ctime_ns) for it in paths]
    return found


def main() -> None:
    home, modules = Path.cwd(), tempfile.mkdtemp()
    seconds, archives, calls = pickle.loads((home / BATCH).read_bytes())
    sys.path[1:1] = [modules, str(home)]
    sys.dont_write_bytecode = True
    for archive in archives:
        with zipfile.ZipFile(archive) as file:
            file.extractall(modules)
    outcomes: list[Outcome] = []
    end, given = time.monotonic() + seconds, _users_files()
    for call in calls:
        outcomes.append(_run(call, home / STATE, modules))
        os.chdir(home)
        # The rest is sent again: calls are slower than was thought, or the folder is no longer fresh.
        if time.monotonic() > end or _users_files() != given:
            break
    (home / RESULTS).write_bytes(pickle.dumps(outcomes))
    (home / STATE).unlink(missing_ok=True)
    sys.stdout.flush()
    last = threading.Timer(LINGER, os._exit, [0])
    last.daemon = True
    last.start()
