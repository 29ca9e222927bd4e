"""Makes calls ready to travel, as they are at the moment of `submit`."""

from __future__ import annotations

import collections
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

from . import _runner
from ._modules import BROUGHT, Modules, files_in, zipped
from ._pickling import Pickle, TooLarge, digest, key_of, pickled
from ._runner import FOLDER, Classes, Source

# A larger pickle is a file of its own, which travels once however many calls share it.
SMALL = 32 << 10
WRONG_PYTHON = 78
# Any Python can read this.
LAUNCHER = f"""import socket, sys
if tuple(sys.version_info[:2]) != {tuple(sys.version_info[:2])}:
    print("the call comes from Python {sys.version_info[0]}.{sys.version_info[1]}, but %s on %s is Python %d.%d; "
          "give the Executor a `python` of the same version"
          % ((sys.executable, socket.gethostname()) + tuple(sys.version_info[:2])))
    sys.exit({WRONG_PYTHON})
import _runner
_runner.main()
"""


@dataclass(frozen=True)
class Kind:
    """The calls of one kind share a job, and are taken to need about the same time."""

    name: str
    checkpoints: bool


@dataclass(frozen=True)
class Piece:
    source: Source
    key: str
    modules: frozenset[str]
    classes: Classes
    codes: list[CodeType]


@dataclass(eq=False)
class Call:
    kind: Kind
    key: str
    """The same in the next run of the script, unless its result could be another."""
    pieces: _runner.Call
    modules: list[str]
    classes: Classes
    codes: list[CodeType]
    future: Future[Any] = field(default_factory=Future)
    is_suspect: bool = False
    """It was in a batch that crashed, and now goes alone."""

    @property
    def files(self) -> set[str]:
        function, arguments, large = self.pieces
        return {
            it
            for it in (function, arguments, *large.values(), *self.modules)
            if isinstance(it, str)
        }

    @property
    def size(self) -> int:
        return len(self.pieces[1])


class Packer:
    """`context` is all else that results depend on. Without it, calls get no keys."""

    def __init__(self, spool: Path, context: str | None) -> None:
        self.spool, self._context = spool, context
        self._modules = Modules()
        self._lock = threading.RLock()
        self._keys: dict[str, str] = {}
        self._archives: dict[str, str] = {}
        self._seen: collections.Counter[str] = collections.Counter()
        (spool / FOLDER).mkdir()
        packages = [Path(str(sys.modules[name].__file__)).parent for name in BROUGHT]
        sources = {
            f"{it.parent.name}/{it.name}": it.read_bytes()
            for path in packages
            for it in files_in(path)
        }
        sources |= {
            "__main__.py": LAUNCHER.encode(),
            "_runner.py": Path(_runner.__file__).read_bytes(),
        }
        self.runner = self.file(zipped(sources))

    def file(self, data: bytes) -> str:
        """Its path in the spool, and in a unit's folder."""
        name = f"{FOLDER}/{digest(data)}"
        with self._lock:
            if name not in self._keys:
                (self.spool / name).write_bytes(data)
                self._keys[name] = ""
        return name

    def piece(self, value: object, pickle: Pickle | None = None) -> Piece:
        pickle = pickle or pickled(value)
        is_small = len(pickle.data) <= SMALL
        source: Source = pickle.data if is_small else self.file(pickle.data)
        key = ""
        if self._context is not None:
            name = source if isinstance(source, str) else digest(source)
            key = self._keys[name] = self._keys.get(name) or key_of(value)
        return Piece(source, key, pickle.modules, pickle.classes, pickle.codes)

    def call(
        self,
        kind: Kind,
        function: Piece,
        args: Iterable[object],
        kwargs: Mapping[str, object],
        known: dict[int, Piece],
    ) -> Call:
        """`known` has large arguments by their ids, for as long as they cannot change."""
        rest: tuple[list[object], dict[str, object]] = (list(args), dict(kwargs))
        large: dict[int | str, Piece] = {}
        try:
            arguments = self.piece(rest, pickled(rest, SMALL))
        except TooLarge:
            places: list[tuple[Any, Any]] = [*enumerate(rest[0]), *kwargs.items()]
            for place, value in places:
                piece = known.get(id(value)) or self.piece(value)
                if isinstance(piece.source, str):
                    large[place] = known[id(value)] = piece
                    rest[isinstance(place, str)][place] = None
            arguments = self.piece(rest)
        pieces = [function, arguments, *large.values()]
        files = {place: str(piece.source) for place, piece in large.items()}
        with self._lock:
            modules = self._modules.needed_by(name for piece in pieces for name in piece.modules)
            for name, module in modules.items():
                if module.archive and name not in self._archives:
                    self._archives[name] = self.file(module.archive)
            key = ""
            if self._context is not None:
                parts = [
                    *(it.key for it in pieces),
                    repr(list(large)),
                    *(it.key for it in modules.values()),
                ]
                key = digest(self._context, *parts)
                # Like calls are as many samples, each with its own result.
                self._seen[key] += 1
                key = f"{key}-{self._seen[key]}"
        archives = [self._archives[name] for name in modules if name in self._archives]
        classes = {name: it for piece in pieces for name, it in piece.classes.items()}
        codes = [it for piece in pieces for it in piece.codes]
        return Call(kind, key, (function.source, arguments.source, files), archives, classes, codes)


def kind_of(function: Callable[..., object]) -> Kind:
    checkpoints = _runner.steps_of(function) is not None
    while isinstance(function, functools.partial):
        function = function.func
    return Kind(str(getattr(function, "__name__", type(function).__name__))[:60], checkpoints)
