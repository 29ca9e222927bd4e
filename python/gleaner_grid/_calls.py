"""Makes calls ready to travel, as they are at the moment of `submit`."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

from . import _runner
from ._modules import BROUGHT, Module, Modules, files_in, settings_of, zipped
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


@dataclass(frozen=True)
class Surroundings:
    """What a call gets of the modules that it needs."""

    archives: list[str]
    settings: Piece
    key: str


@dataclass(frozen=True)
class Function:
    """As it was at `submit`, or at the start of `map`."""

    kind: Kind
    piece: Piece
    surroundings: dict[frozenset[str], Surroundings] = field(default_factory=dict)


@dataclass(eq=False)
class Call:
    number: int
    """In the order of submission."""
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
        *whole, large = self.pieces
        return {it for it in (*whole, *large.values(), *self.modules) if isinstance(it, str)}

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces[:-1]))


class Packer:
    """`context` is all else that results depend on. Without it, calls get no keys."""

    def __init__(self, spool: Path, context: str | None) -> None:
        self.spool, self._context = spool, context
        self._modules = Modules()
        self._lock = threading.RLock()
        self._keys: dict[str, str] = {}
        self._archives: dict[Module, str] = {}
        self._numbers = itertools.count()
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

    def function(self, function: Callable[..., object]) -> Function:
        piece, checkpoints = self.piece(function), _runner.steps_of(function) is not None
        while isinstance(function, functools.partial):
            function = function.func
        name = str(getattr(function, "__name__", type(function).__name__))
        return Function(Kind(name[:60], checkpoints), piece)

    def _surroundings(self, names: frozenset[str]) -> Surroundings:
        modules = self._modules.needed_by(names).values()
        for module in modules:
            if module.archive and module not in self._archives:
                self._archives[module] = self.file(module.archive)
        archives = [self._archives[it] for it in modules if it.archive]
        settings = self.piece(settings_of(modules))
        keys = (it.key for it in modules if self._context is not None)
        return Surroundings(archives, settings, digest(settings.key, *keys))

    def call(
        self,
        function: Function,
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
        pieces = [function.piece, arguments, *large.values()]
        names, key = frozenset(name for piece in pieces for name in piece.modules), ""
        with self._lock:
            if names not in function.surroundings:
                function.surroundings[names] = self._surroundings(names)
            around = function.surroundings[names]
            if self._context is not None:
                key = digest(
                    self._context, around.key, repr(list(large)), *(it.key for it in pieces)
                )
                # Like calls are as many samples, each with its own result.
                self._seen[key] += 1
                key = f"{key}-{self._seen[key]}"
        files = {place: str(piece.source) for place, piece in large.items()}
        return Call(
            number=next(self._numbers),
            kind=function.kind,
            key=key,
            pieces=(around.settings.source, function.piece.source, arguments.source, files),
            modules=around.archives,
            classes={
                name: it
                for piece in [*pieces, around.settings]
                for name, it in piece.classes.items()
            },
            codes=[it for piece in pieces for it in piece.codes],
        )
